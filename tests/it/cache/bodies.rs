//! Bodies that stream into the cache.

use std::io;

use bytes::Bytes;
use futures_util::{StreamExt, stream};
use http_body_util::BodyExt;
use tokio::time::sleep;
use tower::{Service, ServiceExt};

use super::*;
use crate::http_layer::support::ms;

/// Sends its head at once, and then a frame every 100 ms. `None` is an error.
fn create_streaming_backend(fields: Fields, frames: &'static [Option<&'static str>]) -> Backend {
    let fields = build_headers(fields);
    Backend::new(move |_| {
        let frames = stream::iter(frames).then(async |frame| {
            sleep(ms(100)).await;
            frame.map(Bytes::from).ok_or_else(|| io::Error::other("cut"))
        });
        std::future::ready((fields.clone(), Body::from_stream(frames)))
    })
}

const FRAMES: &[Option<&str>] = &[Some("ab"), Some("cd"), Some("ef")];

#[tokio::test(start_paused = true)]
async fn response_is_joined_while_it_streams_and_stored_at_its_end() {
    for layer in [create_caching_layer(), create_caching_layer().join_streaming()] {
        let backend = create_streaming_backend(MAX_AGE_60, FRAMES);
        let app = layer.layer(backend.clone());
        let [a, b, c] = [0, 150, 301].map(|at| send_request(&app, at, build_get_request("/x")));
        let responses = [a.await, b.await, c.await];
        assert_eq!(responses.each_ref().map(get_role), [Role::Leader, Role::Follower, Role::Hit]);
        assert_eq!(
            (responses.each_ref().map(ReceivedResponse::get_text), backend.get_call_count()),
            (["abcdef"; 3], 1)
        );
    }
}

#[tokio::test(start_paused = true)]
async fn response_that_is_joined_while_it_streams_has_its_age() {
    const SLOW: &[Option<&str>] = &[Some("x"); 30];
    for layer in [create_caching_layer(), create_caching_layer().join_streaming()] {
        for (age_fields, ages) in [(&[][..], ["0", "2", "3"]), (&[("age", "7")], ["7", "9", "10"])]
        {
            let app =
                layer.layer(create_streaming_backend(&[MAX_AGE_60, age_fields].concat(), SLOW));
            let [_leader, b, c, d] =
                [0, 150, 2500, 3500].map(|at| send_request(&app, at, build_get_request("/x")));
            let responses = [b.await, c.await, d.await];
            assert_eq!(
                responses.each_ref().map(get_role),
                [Role::Follower, Role::Follower, Role::Hit]
            );
            assert_eq!(
                responses.each_ref().map(|response| response.get_header("age")),
                ages.map(Some)
            );
        }
    }
}

#[tokio::test(start_paused = true)]
async fn request_that_misses_just_before_the_head_joins_the_stream() {
    let backend = create_streaming_backend(MAX_AGE_60, FRAMES);
    let mut app = create_caching_layer().layer(backend.clone());
    let late = app.call(build_get_request("/x"));
    let _first = app.call(build_get_request("/x")).await.unwrap();
    assert_eq!(late.await.unwrap().collect().await.unwrap().to_bytes(), "abcdef");
    assert_eq!(backend.get_call_count(), 1);
}

#[tokio::test(start_paused = true)]
async fn stream_that_has_expired_or_is_not_stored_cannot_be_joined() {
    for cache in [create_cache(), create_cache().lifetime(StatusCode::OK, ms(120))] {
        let backend = create_streaming_backend(&[], FRAMES);
        let app = create_layer().cache(cache).layer(backend.clone());
        tokio::join!(
            send_request(&app, 0, build_get_request("/x")),
            send_request(&app, 150, build_get_request("/x"))
        );
        assert_eq!(backend.get_call_count(), 2);
    }
}

#[tokio::test(start_paused = true)]
async fn body_over_the_cap_reaches_everyone_and_is_not_stored() {
    let backend = create_streaming_backend(MAX_AGE_60, FRAMES);
    let app = create_layer().cache(create_cache().max_entry_size(3)).layer(backend.clone());
    let [a, b, c] = [0, 150, 250].map(|at| send_request(&app, at, build_get_request("/x")));
    assert_eq!(
        [a.await, b.await, c.await].each_ref().map(ReceivedResponse::get_text),
        ["abcdef"; 3]
    );
    assert_eq!(backend.get_start_times(), [0, 250]);
    assert_eq!(get_role(&send_request(&app, 0, build_get_request("/x")).await), Role::Leader);
}

/// Whether a body is stored when its reader leaves after `polls`.
async fn is_stored_after(
    polls: usize,
    fields: Fields<'_>,
    frames: &'static [Option<&str>],
) -> bool {
    let backend = create_streaming_backend(&[MAX_AGE_60, fields].concat(), frames);
    let app = create_caching_layer().layer(backend.clone());
    let mut body = app.clone().oneshot(build_get_request("/x")).await.unwrap().into_body();
    for _ in 0..polls {
        body.frame().await;
    }
    drop(body);
    app.oneshot(build_get_request("/x")).await.unwrap();
    backend.get_call_count() == 1
}

#[tokio::test(start_paused = true)]
async fn only_a_body_that_is_known_to_be_whole_is_stored() {
    assert!(is_stored_after(4, &[], FRAMES).await);
    assert!(is_stored_after(3, &[("content-length", "6")], FRAMES).await);
    assert!(!is_stored_after(3, &[], FRAMES).await);
    assert!(!is_stored_after(2, &[("content-length", "6")], FRAMES).await);
    assert!(!is_stored_after(4, &[("content-length", "7")], FRAMES).await);
    assert!(!is_stored_after(4, &[], &[Some("ab"), Some("cd"), None]).await);
}

#[tokio::test(start_paused = true)]
async fn bodies_being_collected_have_a_bound_of_their_own() {
    let size = 800_000;
    let backend =
        create_streaming_backend(MAX_AGE_60, vec![Some(&*"x".repeat(100_000).leak()); 8].leak());
    let app = create_layer().cache(Cache::new(4 * size).max_entry_size(size)).layer(backend);
    let (a, b) = tokio::join!(
        send_request(&app, 0, build_get_request("/a")),
        send_request(&app, 0, build_get_request("/b"))
    );
    assert_eq!([a.body.len() as u64, b.body.len() as u64], [size; 2]);
    let (a, b) = tokio::join!(
        send_request(&app, 0, build_get_request("/a")),
        send_request(&app, 0, build_get_request("/b"))
    );
    assert_eq!([a, b].iter().filter(|response| get_role(response) == Role::Hit).count(), 1);
}

#[tokio::test(start_paused = true)]
async fn stalled_readers_do_not_keep_a_small_body_out() {
    let app = create_caching_layer().layer(Backend::new(async |call| {
        let body = match call.head.uri.path().strip_prefix("/stalled/") {
            Some(size) => {
                let start = Ok::<_, io::Error>(vec![0; size.parse().unwrap()]);
                Body::from_stream(stream::iter([start]).chain(stream::pending()))
            }
            None => call.number.to_string().into(),
        };
        (build_headers(MAX_AGE_60), body)
    }));
    // Whatever room there is, one of these sizes takes the last byte of it.
    let mut stalled = Vec::new();
    for size in (0..=20).rev().map(|power| 1 << power) {
        let mut body =
            app.clone().oneshot(build_get_request(&format!("/stalled/{size}"))).await.unwrap();
        body.frame().await;
        stalled.push(body);
    }
    assert_eq!(
        send_sequentially(&app, [build_get_request("/x"), build_get_request("/x")]).await,
        [22, 22]
    );
}

#[cfg(all(feature = "axum", feature = "hyper"))]
#[tokio::test]
async fn proxy_stores_what_hyper_has_sent() {
    use crate::http_layer::support::{Server, create_client};

    let backend = create_streaming_backend(&[MAX_AGE_60[0], ("content-length", "6")], FRAMES);
    let app = create_layer().cache(create_cache()).layer(backend.clone());
    let server = Server::start_hyper(move || app.clone());
    for version in [http::Version::HTTP_11, http::Version::HTTP_2, http::Version::HTTP_11] {
        let response = create_client(version)
            .request(build_get_request(&server.build_url("/x")))
            .await
            .unwrap();
        assert_eq!(response.collect().await.unwrap().to_bytes(), "abcdef");
    }
    assert_eq!(backend.get_call_count(), 1);
}

/// A Connect stream reports its failure in its last message, under status 200.
#[tokio::test(start_paused = true)]
async fn connect_stream_is_not_stored() {
    for (content_type, expected) in
        [("application/connect+proto", false), ("application/proto", true)]
    {
        let layer = create_layer().cache(create_cache().lifetime(StatusCode::OK, secs(60)));
        assert_eq!(
            is_cached_after(layer, 200, &[("content-type", content_type)], 0).await,
            expected
        );
    }
}
