//! `join_streaming` and `share_event_streams`.

use std::iter;

use axum::body::Body;
use http::{Method, StatusCode};
use tokio::time::sleep;
use tower::{Layer, ServiceExt};
use tower_coalesce::{CoalesceLayer, Coalesced, Role};

use super::source::{Step::*, *};
use crate::http_layer::support::{
    Backend, build_get_request, build_get_with_headers, build_request, create_layer, ms,
    send_request, send_staggered_requests,
};

const SIZE: u64 = 10 * KIB;

/// Responds after 100 ms, and then sends a KiB every 100 ms for a second.
fn create_backend(status: u16, content_type: &'static str) -> Backend {
    Backend::new(move |_| async move {
        sleep(ms(100)).await;
        let source = Source::new(iter::repeat_n([Data(KIB), Pause(100)], 10).flatten());
        let status = StatusCode::from_u16(status).unwrap();
        (status, [("content-type", content_type), ("x-request-id", "1")], Body::new(source))
    })
}

fn create_download_backend() -> Backend {
    create_backend(200, "application/zip")
}

/// The calls that it takes to serve one request at 0 and one at `second`.
async fn count_calls(layer: CoalesceLayer<(), Body>, backend: Backend, second: u64) -> usize {
    let app = layer.layer(backend.clone());
    for caller in [0, second].map(|at| send_request(&app, at, build_get_request("/x"))) {
        assert_eq!(caller.await.body, get_content(0, SIZE));
    }
    assert_eq!(get_buffered_bytes(&layer.handle()), [0, 0]);
    backend.get_call_count()
}

#[tokio::test(start_paused = true)]
async fn late_subscriber_makes_its_own_call_by_default() {
    assert_eq!(count_calls(create_layer(), create_download_backend(), 550).await, 2);
}

#[tokio::test(start_paused = true)]
async fn late_subscriber_gets_the_body_from_its_start_and_catches_up() {
    let backend = create_download_backend();
    let app = create_layer().join_streaming().layer(backend.clone());
    let [a, b, late] = [0, 10, 550].map(|at| send_request(&app, at, build_get_request("/x")));
    let late = late.await;
    assert_eq!((late.at, &late.body[..]), (1100, get_content(0, SIZE)));
    assert_eq!(late.get_header("content-type"), Some("application/zip"));
    assert_eq!(late.get_header("x-request-id"), None);
    assert_eq!(late.extensions.get::<Coalesced>().unwrap().role, Role::Follower);
    assert_eq!([a.await.body, b.await.body], [get_content(0, SIZE); 2]);
    assert_eq!(backend.get_call_count(), 1);
}

#[tokio::test(start_paused = true)]
async fn body_that_has_ended_cannot_be_joined() {
    assert_eq!(
        count_calls(create_layer().join_streaming(), create_download_backend(), 1150).await,
        2
    );
}

#[tokio::test(start_paused = true)]
async fn failure_cannot_be_joined() {
    assert_eq!(
        count_calls(create_layer().join_streaming(), create_backend(500, "text/plain"), 550).await,
        2
    );
}

#[tokio::test(start_paused = true)]
async fn strict_freshness_turns_joining_off() {
    assert_eq!(
        count_calls(
            create_layer().join_streaming().strict_freshness(),
            create_download_backend(),
            550
        )
        .await,
        2
    );
}

#[cfg(feature = "spill")]
#[tokio::test(start_paused = true)]
async fn start_is_kept_on_disk() {
    assert_eq!(
        count_calls(
            create_layer().join_streaming().flight_memory(KIB),
            create_download_backend(),
            550
        )
        .await,
        1
    );
}

#[tokio::test(start_paused = true)]
async fn start_that_does_not_fit_is_discarded_without_delay() {
    let layer = create_layer().join_streaming().flight_memory(3 * KIB);
    #[cfg(feature = "spill")]
    let layer = layer.spill_limit(0);
    let backend = create_download_backend();
    let app = layer.layer(backend.clone());
    let [first, late] = [0, 550].map(|at| send_request(&app, at, build_get_request("/x")));
    assert_eq!(first.await.at, 1100);
    assert_eq!(late.await.body, get_content(0, SIZE));
    assert_eq!(backend.get_start_times(), [0, 550]);
}

#[tokio::test(start_paused = true)]
async fn different_request_does_not_join() {
    let backend = create_download_backend();
    let app = create_layer().join_streaming().layer(backend.clone());
    let ann = send_request(&app, 0, build_get_with_headers(&[("authorization", "ann")]));
    tokio::join!(ann, send_request(&app, 550, build_get_with_headers(&[("authorization", "bob")])));
    assert_eq!(backend.get_start_times(), [0, 550]);
}

#[tokio::test(start_paused = true)]
async fn write_closes_a_streaming_body() {
    let backend = create_download_backend();
    let app = create_layer().join_streaming().layer(backend.clone());
    let write = send_request(&app, 200, build_request(Method::PUT, "/x", &[]));
    tokio::join!(
        send_request(&app, 0, build_get_request("/x")),
        write,
        send_request(&app, 550, build_get_request("/x"))
    );
    assert_eq!(backend.get_start_times(), [0, 200, 550]);
}

#[tokio::test(start_paused = true)]
async fn joinable_body_is_dropped_with_its_last_reader() {
    let (layer, backend) = (create_layer().join_streaming(), create_download_backend());
    let app = layer.layer(backend.clone());
    let mut reader =
        Reader::new(app.clone().oneshot(build_get_request("/x")).await.unwrap().into_body());
    reader.read_to(3 * KIB).await;
    assert!(get_buffered_bytes(&layer.handle())[0] >= 3 * KIB);
    drop(reader);
    assert_eq!(get_buffered_bytes(&layer.handle()), [0, 0]);
    assert_eq!(send_request(&app, 0, build_get_request("/x")).await.body, get_content(0, SIZE));
    assert_eq!(backend.get_call_count(), 2);
}

#[tokio::test(start_paused = true)]
async fn event_stream_is_shared_only_on_request_and_among_concurrent_requests() {
    let events = || create_backend(200, "text/event-stream");
    assert_eq!(count_calls(create_layer(), events(), 10).await, 2);
    assert_eq!(count_calls(create_layer().join_streaming(), events(), 550).await, 2);
    assert_eq!(count_calls(create_layer().share_event_streams(), events(), 10).await, 1);
    assert_eq!(count_calls(create_layer().share_event_streams(), events(), 550).await, 2);

    let app = create_layer().share_event_streams().layer(events());
    assert!(
        send_staggered_requests(&app, ["/x"; 3].map(build_get_request))
            .await
            .iter()
            .all(|response| response.at == 1100)
    );
}
