//! Reads with a body, in front of hyper's client and behind a real server.
#![cfg(feature = "hyper")]

use axum::Router;
use bytes::Bytes;
use futures_util::future::join_all;
use http::{Method, Request, Version};
use http_body_util::{BodyExt, Full};
use hyper_util::{client::legacy::Client, rt::TokioExecutor};
use tower::{Layer, ServiceExt};
use tower_coalesce::{Bypass, Counter};

use super::echo::*;
use crate::{
    bodies::source::{Step::*, get_content},
    http_layer::support::{
        Server, create_client, create_layer, ms, send_request, wait_for_followers,
    },
};

#[tokio::test]
async fn full_bodies_share_or_pass_through_intact() {
    let server = Server::start_axum(Router::new().fallback(async |body: Bytes| body));
    let layer = create_layer().read_only(|_| true).request_body_limit(20).request_body_memory(15);
    let client = layer.layer(Client::builder(TokioExecutor::new()).build_http::<Full<Bytes>>());
    let send_request = async |text: &'static str| {
        let request = Request::builder().method(Method::QUERY).uri(server.build_url("/search"));
        let response = client.clone().oneshot(request.body(text.into()).unwrap()).await.unwrap();
        assert_eq!(response.into_body().collect().await.unwrap().to_bytes(), text);
    };
    join_all(
        ["tea", "tea", "pea", "pea", "no room left", "more than twenty bytes"].map(send_request),
    )
    .await;
    let snapshot = layer.handle().snapshot();
    assert_eq!((snapshot.count(Counter::Calls), snapshot.bypassed(Bypass::Body)), (4, 2));
}

#[tokio::test]
async fn client_sends_on_the_trailers_of_a_body_that_it_has_read() {
    let server = Server::start_axum(create_echo_router(create_layer()));
    for version in [Version::HTTP_11, Version::HTTP_2] {
        let mut request = create_scripted_request(&[Data(4), Data(6), Trailers]);
        *request.uri_mut() = server.build_url("/search").parse().unwrap();
        request.headers_mut().insert("trailer", "checksum".parse().unwrap());
        let response =
            send_request(&create_search_layer().layer(create_client(version)), 0, request).await;
        assert_eq!(
            (&response.body[..], response.get_header("end")),
            (get_content(0, 10), Some("checksum \"10\""))
        );
    }
}

#[tokio::test]
async fn server_shares_one_body_however_it_was_framed_on_the_wire() {
    let layer = create_search_layer().request_body_timeout(ms(20_000));
    let handle = layer.handle();
    let handler = async move |body: Bytes| {
        wait_for_followers(&handle, 3).await;
        body
    };
    let server = Server::start_axum(Router::new().fallback(handler).layer(layer.clone()));
    let mut callers = Vec::new();
    for version in [Version::HTTP_11, Version::HTTP_2] {
        for mut request in [
            create_search_request(get_content(0, 10)),
            create_scripted_request(&[Data(4), Pause(5), Data(6)]),
        ] {
            *request.uri_mut() = server.build_url("/search").parse().unwrap();
            callers.push(send_request(&create_client(version), 0, request));
        }
    }
    assert!(join_all(callers).await.iter().all(|response| response.body == get_content(0, 10)));
    assert_eq!(layer.handle().snapshot().count(Counter::Calls), 1);
}
