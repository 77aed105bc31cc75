//! JSON-RPC calls that differ only in `id`, served by jsonrpsee.

#[path = "snippets/json_rpc.rs"]
mod recipe;

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::SeqCst},
};

use axum::{Router, routing::post};
use futures_util::future::join_all;
use http::StatusCode;
use jsonrpsee_core::server::RpcModule;
use serde_json::{Value, json};
use tokio::time::sleep;

use super::create_json_request;
use crate::http_layer::support::{ReceivedResponse, ms, send_request};

/// Sends `bodies` concurrently. Returns the responses and the number of backend calls.
///
/// `get_balance` and `transfer` return the text of their parameters, and `get_block` is missing.
async fn send_calls(bodies: Vec<String>) -> (Vec<ReceivedResponse>, usize) {
    let mut module = RpcModule::new(());
    for method in ["get_balance", "transfer"] {
        module.register_method(method, |params, _, _| params.as_str().map(String::from)).unwrap();
    }
    let call_count = Arc::new(AtomicUsize::new(0));
    let handler = {
        let call_count = call_count.clone();
        async move |body: String| {
            call_count.fetch_add(1, SeqCst);
            sleep(ms(100)).await;
            let result = module.raw_json_request(&body, 1).await;
            result.map(|(json, _)| json.to_string()).map_err(|_| (StatusCode::BAD_REQUEST, body))
        }
    };
    let app = recipe::add_coalescing(Router::new().route("/", post(handler)));
    let requests = bodies.into_iter().map(|body| create_json_request("/", "ann", body));
    let responses = join_all(requests.map(|request| send_request(&app, 0, request))).await;
    (responses, call_count.load(SeqCst))
}

fn build_call(method: &str, params: &str, id: &Value) -> String {
    format!(r#"{{"jsonrpc":"2.0","id":{id},"method":"{method}","params":{params}}}"#)
}

fn parse_response(response: &ReceivedResponse) -> Value {
    let length = response.get_header("content-length").map(|length| length.parse().unwrap());
    assert!(length.is_none_or(|length: usize| length == response.body.len()));
    serde_json::from_slice(&response.body).unwrap()
}

#[tokio::test(start_paused = true)]
async fn fifty_calls_that_differ_in_id_make_one_and_each_gets_its_own_id() {
    let special_ids = [json!("a \"quoted\" id"), json!(u64::MAX), json!(null)];
    let ids: Vec<Value> = (0..47).map(Value::from).chain(special_ids).collect();
    for (method, member) in [("get_balance", "result"), ("get_block", "error")] {
        let calls = ids.iter().map(|id| build_call(method, "[7]", id));
        let (responses, call_count) = send_calls(calls.collect()).await;
        assert_eq!(call_count, 1);
        for (response, id) in responses.iter().map(parse_response).zip(&ids) {
            assert_eq!(response.get("id"), Some(id));
            assert!(response.get(member).is_some(), "{response}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn parameters_are_compared_and_forwarded_exactly() {
    let params = ["[100000000000000000000001]", "[100000000000000000000002]"];
    let calls = params.map(|params| build_call("get_balance", params, &json!(1)));
    let (responses, call_count) = send_calls(calls.into()).await;
    assert_eq!(call_count, 2);
    for (response, params) in responses.iter().zip(params) {
        assert_eq!(parse_response(response)["result"], params);
    }
}

#[tokio::test(start_paused = true)]
async fn other_methods_are_never_shared() {
    let (responses, call_count) =
        send_calls(vec![build_call("transfer", "[7]", &json!(5)); 3]).await;
    assert_eq!(call_count, 3);
    assert!(responses.iter().all(|response| parse_response(response)["id"] == 5));
}

#[tokio::test(start_paused = true)]
async fn notifications_batches_and_invalid_json_are_forwarded_unchanged() {
    let notification = r#"{"jsonrpc":"2.0", "method":"get_balance"}"#;
    let batch = format!("[{}]", build_call("get_balance", "[7]", &json!(1)));
    for body in [notification, &batch, "{"] {
        let (responses, call_count) = send_calls(vec![body.into(); 2]).await;
        assert_eq!(call_count, 2);
        assert!(responses.iter().all(|response| response.get_text() == body));
    }
}
