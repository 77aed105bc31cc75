//! What other processes get of an HTTP call.

use std::convert::Infallible;

use axum::{Router, body::Body};
use bytes::Bytes;
use futures_util::stream;
use http::{HeaderMap, HeaderValue, Request, Response};
use http_body::Frame;
use http_body_util::StreamBody;
use tower::ServiceExt;
use tower_coalesce::{Coalesced, Counter, Role};

use crate::{
    fixture::*,
    servers::{Server, wait_until},
};

#[tokio::test]
async fn every_caller_gets_the_status_headers_body_and_trailers_of_one_call() {
    let redis = Server::start().await;
    let trailers = HeaderMap::from_iter([("digest".parse().unwrap(), HeaderValue::from(7))]);
    let sent = trailers.clone();
    let origin = Origin::new(move |_, _| {
        let data = ["one ", "two"].map(|text| Frame::data(Bytes::from(text)));
        let frames = data.into_iter().chain([Frame::trailers(sent.clone())]);
        let body = StreamBody::new(stream::iter(frames.map(Ok::<_, Infallible>)));
        let head = Response::builder().status(203).header("link", "b").header("link", "a");
        Ok(head.header("x-request-id", "the leader's").body(Body::new(body))?)
    });
    let processes: [_; 3] = origin.connect_processes(redis.get_url(), create_layer).await;

    let leader = origin.start_leader(&processes[0], build_get()).await;
    let followers: Vec<_> = (processes.iter())
        .flat_map(|process| {
            (0..10).map(|id| process.spawn_request(build_get().header("x-request-id", id)))
        })
        .collect();
    wait_for_waiters(&redis, 2).await;
    origin.backend.release_all_calls();

    assert_eq!(
        join_with_timeout(leader).await.unwrap().head.headers["x-request-id"],
        "the leader's"
    );
    for response in join_all_with_timeout(followers).await {
        let CollectedResponse { head, body, trailers: actual } = response.unwrap();
        assert_eq!((head.status.as_u16(), &body[..]), (203, &b"one two"[..]));
        assert_eq!(head.headers.get_all("link").iter().collect::<Vec<_>>(), ["b", "a"]);
        assert!(!head.headers.contains_key("x-request-id"));
        assert_eq!(actual.as_ref(), Some(&trailers));
        assert_eq!(head.extensions.get::<Coalesced>().unwrap().role, Role::Follower);
    }
    assert_eq!(origin.backend.get_call_count(), 1);
    assert_eq!(
        processes.each_ref().map(Process::get_remote_counts),
        [[0, 0, 0], [1, 0, 0], [1, 0, 0]]
    );
    assert_eq!(processes.each_ref().map(|process| process.get_count(Counter::Calls)), [1, 0, 0]);
}

#[tokio::test]
async fn a_request_after_publication_makes_a_new_call() {
    let (redis, origin) = (Server::start().await, Origin::with_status_ok());
    let [a, b, c] = origin.connect_processes(redis.get_url(), create_layer).await;
    let responses = origin.share_call([&a, &b], &[&redis], build_get).await;
    assert_eq!(responses.map(|response| response.body), ["call 1", "call 1"]);

    origin.backend.release_all_calls();
    assert_eq!(c.send_request(build_get()).await.body, "call 2");
    // The holder's own callers do not wait for the publication.
    assert_eq!(c.send_request(build_get()).await.body, "call 3");
}

#[tokio::test]
async fn axum_reports_the_length_for_a_head_request_in_every_process() {
    let (redis, backend) = (Server::start().await, Backend::default());
    let mut callers = Vec::new();
    for _ in 0..2 {
        let (fleet, backend) = (
            wait_until_available(create_long_timeout_fleet(redis.get_url())).await,
            backend.clone(),
        );
        let handler = async move || format!("call {}", backend.call().await);
        let app = Router::new()
            .route("/x", axum::routing::get(handler))
            .route("/y", axum::routing::get(async || "another route"))
            .layer(create_layer().redis(&fleet, "app"));
        callers.push(tokio::spawn(app.oneshot(Request::head("/x").body(Body::empty()).unwrap())));
    }
    wait_for_waiters(&redis, 1).await;
    backend.release_all_calls();
    for response in join_all_with_timeout(callers).await {
        assert_eq!(response.unwrap().headers()["content-length"], "6");
    }
    assert_eq!(backend.get_call_count(), 1);
}

#[tokio::test]
async fn a_large_response_goes_to_redis_only_if_a_process_waits_for_it() {
    let redis = Server::start().await;
    let origin = Origin::new(|_, _| Ok(Response::new(vec![7; 1 << 20].into())));
    let [a, b] = origin.connect_processes(redis.get_url(), create_layer).await;

    let lone_caller = origin.start_leader(&a, build_get()).await;
    origin.backend.release_started_calls();
    join_with_timeout(lone_caller).await.unwrap();
    wait_until("the flight to end", || redis.find_keys("*}").is_empty()).await;
    let stats: redis::InfoDict = redis.send_command(&["INFO", "stats"]);
    assert!(stats.get::<usize>("total_net_input_bytes").unwrap() < 1 << 20);

    let [_, copy] = origin.share_call([&a, &b], &[&redis], build_get).await;
    assert!(copy.body == vec![7; 1 << 20]);
    assert_eq!(origin.backend.get_call_count(), 2);
}
