//! The cache in front of an origin that stalls, fails or throttles.

use std::convert::Infallible;

use axum::response::IntoResponse;
use futures_util::{StreamExt, future::join_all, stream};
use tokio::time::{sleep, timeout};

use super::*;
use crate::http_layer::support::{
    count_calls_and_times, ms, send_and_cancel, send_concurrent_requests, try_send_request,
};

/// Sends its head after `head_delay`, then `a`, and then `b` after the call's entry in `body_delays`.
fn create_slow_origin(head_delay: u64, body_delays: [u64; 2]) -> Backend {
    Backend::new(move |call| async move {
        sleep(ms(head_delay)).await;
        let chunks = stream::iter([(0, "a"), (body_delays[call.number.min(2) - 1], "b")]).then(
            async |(delay, data)| {
                sleep(ms(delay)).await;
                Ok::<_, Infallible>(data)
            },
        );
        ([("cache-control", "max-age=3600")], Body::from_stream(chunks)).into_response()
    })
}

#[tokio::test(start_paused = true)]
async fn stalled_body_stops_taking_callers() {
    for base in [create_caching_layer(), create_layer().join_streaming()] {
        for (layer, first_served) in [
            (base.clone(), 31),
            (base.clone().call_timeout(secs(5)), 6),
            (base.hedge(secs(2), 2), 3),
        ] {
            let app = layer.layer(create_slow_origin(10, [u64::MAX >> 32, 10]));
            let results = join_all((0..40).map(async |second| {
                let mut caller = try_send_request(&app, second * 1_000, build_get_request("/x"));
                let is_served = timeout(secs(second + 10), &mut caller).await.is_ok();
                caller.abort();
                is_served
            }));
            assert_eq!(results.await, Vec::from_iter((0..40).map(|second| second >= first_served)));
        }
    }
}

#[tokio::test(start_paused = true)]
async fn abandoned_call_fills_the_cache_with_its_body() {
    for (head_delay, body_delay) in [(3_000, 100), (100, 3_000)] {
        let backend = create_slow_origin(head_delay, [body_delay; 2]);
        let app = create_caching_layer().finish_abandoned(secs(10)).layer(backend.clone());
        send_and_cancel(&app, 0, 1_000);
        let response = send_request(&app, 5_000, build_get_request("/x")).await;
        assert_eq!(
            (get_role(&response), response.get_text(), backend.get_call_count()),
            (Role::Hit, "ab", 1)
        );
    }
}

#[tokio::test(start_paused = true)]
async fn failure_of_a_hedge_does_not_displace_the_first_calls_success() {
    let cache = create_cache().lifetime(StatusCode::OK, secs(60)).negative_lifetime(secs(60));
    let app = create_layer()
        .cache(cache)
        .hedge(ms(50), 2)
        .layer(Backend::from_script(&[(200, 200), (10, 503)]));
    assert_eq!(count_calls_and_times(&send_concurrent_requests(&app, 0, 3).await), [((1, 200), 3)]);
    assert_eq!(send_request(&app, 0, build_get_request("/x")).await.get_call_and_time(), (1, 0));
}

#[tokio::test(start_paused = true)]
async fn throttling_origin_gets_one_call_for_each_retry_after() {
    for (status, layer) in [
        (429, create_caching_layer()),
        (503, create_caching_layer()),
        (503, create_caching_layer().hold_failures(secs(1))),
    ] {
        let entry = [("cache-control", "max-age=1, stale-if-error=600")];
        let backend = create_scripted_backend(&[(200, &entry), (status, &[("retry-after", "60")])]);
        let app = layer.layer(backend.clone());
        send_request(&app, 0, build_get_request("/x")).await;
        assert_eq!(
            count_calls_and_times(&send_concurrent_requests(&app, 1_000, 20).await),
            [((1, 1_100), 20)]
        );
        for _ in 0..20 {
            let response = send_request(&app, 2_000, build_get_request("/x")).await;
            assert_eq!(
                (response.get_call_and_time(), get_role(&response)),
                ((1, 2_000), Role::Stale)
            );
        }
        assert_eq!(backend.get_call_count(), 2);
        send_request(&app, 20_500, build_get_request("/x")).await;
        sleep(secs(1)).await;
        assert_eq!(backend.get_call_count(), 3);
    }
}

#[tokio::test(start_paused = true)]
async fn failure_of_a_hedge_is_no_hit_while_the_first_call_runs() {
    let backend = Backend::new(async |call| match call.number {
        1 => call.respond_after(200).await,
        _ => axum::response::IntoResponse::into_response(StatusCode::SERVICE_UNAVAILABLE),
    });
    let app = create_layer()
        .cache(create_cache().negative_lifetime(secs(60)))
        .hedge(ms(50), 2)
        .layer(backend);
    let _earlier = send_concurrent_requests(&app, 0, 2);
    assert_eq!(send_request(&app, 100, build_get_request("/x")).await.status, 200);
}

#[tokio::test(start_paused = true)]
async fn body_that_trickles_stops_taking_callers() {
    for layer in [create_caching_layer(), create_layer().join_streaming()] {
        let app = layer.layer(Backend::new(async |call| {
            let chunk_count = if call.number == 1 { 1_000 } else { 1 };
            let chunks = stream::iter(0..chunk_count).then(async |_| {
                sleep(secs(5)).await;
                Ok::<_, Infallible>("a")
            });
            ([MAX_AGE_60[0]], Body::from_stream(chunks))
        }));
        let _first = try_send_request(&app, 0, build_get_request("/x"));
        assert_eq!(send_request(&app, 31_000, build_get_request("/x")).await.at, 36_000);
    }
}

#[tokio::test(start_paused = true)]
async fn abandoned_body_is_read_for_as_long_as_finish_abandoned_says() {
    let backend = create_slow_origin(100, [40_000; 2]);
    let app = create_caching_layer().finish_abandoned(secs(60)).layer(backend);
    send_and_cancel(&app, 0, 1_000);
    assert_eq!(get_role(&send_request(&app, 41_000, build_get_request("/x")).await), Role::Hit);
}
