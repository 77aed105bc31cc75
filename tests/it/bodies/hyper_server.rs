//! Shared bodies under hyper, which drops a body without a last poll whenever it can.

use axum::{Router, body::Body, routing};
use futures_util::future::join_all;
use http::{Method, Version};
use http_body_util::BodyExt;
use tower_coalesce::{Counter, Handle};

use super::source::{Step::*, *};
use crate::http_layer::support::{
    Fields, Server, build_get_request, build_headers, build_request, create_client, create_layer,
    send_request, wait_for_followers, wait_until,
};

const CALLERS: usize = 8;
const VERSIONS: [Version; 2] = [Version::HTTP_11, Version::HTTP_2];

/// A server whose handler responds when all callers have arrived.
fn start_server(fields: Fields, create_source: fn() -> Source) -> (Server, Handle<()>) {
    let layer = create_layer().flight_memory(256 * KIB);
    let (handle, headers) = (layer.handle(), build_headers(fields));
    let handler = async move || {
        wait_for_followers(&handle, CALLERS - 1).await;
        (headers, Body::new(create_source()))
    };
    let router = Router::new().route("/", routing::get(handler)).layer(layer.clone());
    (Server::start_axum(router), layer.handle())
}

async fn assert_one_call_and_empty_buffers(handle: Handle<()>) {
    wait_until(|| get_buffered_bytes(&handle) == [0, 0]).await;
    let snapshot = handle.snapshot();
    assert_eq!([Counter::Calls, Counter::Failures].map(|counter| snapshot.count(counter)), [1, 0]);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn body_dropped_at_its_content_length_is_complete_for_every_client() {
    for version in VERSIONS {
        let (server, handle) =
            start_server(&[("content-length", "1048576")], || Source::from_frames(64, 16 * KIB));
        let client = create_client(version);
        for response in join_all(
            (0..CALLERS)
                .map(|_| send_request(&client, 0, build_get_request(&server.build_url("/")))),
        )
        .await
        {
            assert!(response.body == get_content(0, MIB));
        }
        assert_one_call_and_empty_buffers(handle).await;
    }
}

#[tokio::test]
async fn trailers_reach_every_client() {
    for version in VERSIONS {
        let (server, handle) =
            start_server(&[("trailer", "checksum")], || Source::new([Data(10), Trailers]));
        let client = create_client(version);
        let request = || build_request(Method::GET, &server.build_url("/"), &[("te", "trailers")]);
        for response in join_all((0..CALLERS).map(|_| send_request(&client, 0, request()))).await {
            assert_eq!(response.trailers.unwrap()["checksum"], "10");
        }
        assert_one_call_and_empty_buffers(handle).await;
    }
}

#[tokio::test]
async fn head_has_the_length_of_a_body_that_nobody_reads() {
    for version in VERSIONS {
        let (server, handle) = start_server(&[], || Source::new([Panic]).with_length(77));
        let client = create_client(version);
        let request = || build_request(Method::HEAD, &server.build_url("/"), &[]);
        for response in join_all((0..CALLERS).map(|_| send_request(&client, 0, request()))).await {
            assert_eq!(response.get_header("content-length"), Some("77"));
        }
        assert_one_call_and_empty_buffers(handle).await;
    }
}

#[tokio::test]
async fn truncated_body_never_looks_complete_to_a_client() {
    for version in VERSIONS {
        let (server, _) = start_server(&[], || Source::new([Data(10), Data(10), Error]));
        let client = create_client(version);
        let is_complete =
            async |_| match client.request(build_get_request(&server.build_url("/"))).await {
                Ok(response) => response.into_body().collect().await.is_ok(),
                Err(_) => false,
            };
        assert_eq!(join_all((0..CALLERS).map(is_complete)).await, [false; CALLERS]);
    }
}

#[tokio::test]
async fn clients_that_disconnect_from_an_endless_body_free_its_buffer() {
    for version in VERSIONS {
        let (server, handle) = start_server(&[], || Source::create_endless(16 * KIB));
        let client = create_client(version);
        join_all((0..CALLERS).map(async |_| {
            let mut body = client
                .request(build_get_request(&server.build_url("/")))
                .await
                .unwrap()
                .into_body();
            let data = body.frame().await.unwrap().unwrap().into_data().unwrap();
            assert_eq!(data, get_content(0, data.len() as u64));
        }))
        .await;
        assert_one_call_and_empty_buffers(handle).await;
    }
}
