//! A router that sends each request's body back, and requests with scripted bodies.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::SeqCst},
};

use axum::{Router, body::Body};
use http::{Method, Request};
use http_body_util::BodyExt;
use tokio::time::sleep;
use tower_coalesce::CoalesceLayer;

use crate::{
    bodies::source::{Source, Step},
    http_layer::support::{ReceivedResponse, build_get_request, create_layer, ms},
};

/// The layer with `/search` declared.
pub fn create_search_layer() -> CoalesceLayer<(), Body> {
    create_layer().read_only(|request| request.uri().path() == "/search")
}

/// Responds 100 ms after a request's body has ended, with its data. The header `call` has the call's
/// number, `length` the body's exact size hint, and `end` what followed the data.
pub fn create_echo_router(layer: CoalesceLayer<(), Body>) -> Router {
    let calls = Arc::new(AtomicUsize::new(0));
    let handler = async move |mut body: Body| {
        let call = calls.fetch_add(1, SeqCst) + 1;
        let length = format!("{:?}", http_body::Body::size_hint(&body).exact());
        let (mut data, mut end) = (Vec::new(), String::new());
        while let Some(frame) = body.frame().await {
            match frame.map(|frame| frame.into_data()) {
                Ok(Ok(more)) => data.extend_from_slice(&more),
                Ok(Err(frame)) => {
                    end = format!("checksum {:?}", frame.trailers_ref().unwrap()["checksum"])
                }
                Err(error) => end = error.to_string(),
            }
        }
        sleep(ms(100)).await;
        ([("call", call.to_string()), ("length", length), ("end", end)], data)
    };
    Router::new().fallback(handler).layer(layer)
}

pub fn create_request(method: Method, path: &str, body: impl Into<Body>) -> Request<Body> {
    let mut request = build_get_request(path).map(|_| body.into());
    *request.method_mut() = method;
    request
}

pub fn create_search_request(body: impl Into<Body>) -> Request<Body> {
    create_request(Method::POST, "/search", body)
}

pub fn create_scripted_request(steps: &[Step]) -> Request<Body> {
    create_search_request(Body::new(Source::new(steps.to_vec())))
}

/// The number of the call that produced each response.
pub fn get_call_numbers(responses: &[ReceivedResponse]) -> Vec<usize> {
    responses.iter().map(|response| response.get_header("call").unwrap().parse().unwrap()).collect()
}
