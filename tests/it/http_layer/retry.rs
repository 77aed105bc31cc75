//! `retry`.

use std::time::Duration;

use http::Method;
use tower::Layer;
use tower_coalesce::{Cause, CircuitBreaker, Counter};

use super::support::*;

/// The delays between the calls of a backend that responds at once.
fn get_backoffs(backend: &Backend) -> Vec<u64> {
    backend.get_start_times().windows(2).map(|pair| pair[1] - pair[0]).collect()
}

#[tokio::test(start_paused = true)]
async fn two_retries_make_three_calls_for_a_hundred_waiters() {
    for last in [200, 500] {
        let backend = Backend::from_script(&[(10, 503), (10, 502), (10, last)]);
        let layer = create_layer().retry(2, ms(100));
        let responses = send_concurrent_requests(&layer.layer(backend.clone()), 0, 100).await;
        let [0, 110..=160, third @ 320..=470] = backend.get_start_times()[..] else {
            panic!("{:?}", backend.get_start_times());
        };
        let ends = count_outcomes(
            responses.iter().map(|response| (response.status, response.get_call_and_time())),
        );
        assert_eq!(ends, [((last, (3, third + 10)), 100)]);
        let counts =
            [Counter::Calls, Counter::Retries].map(|it| layer.handle().snapshot().count(it));
        assert_eq!(counts, [3, 2]);
    }
}

#[tokio::test(start_paused = true)]
async fn error_is_retried_with_the_same_request_after_the_leader_has_left() {
    let backend = Backend::from_fallible_handler(async |call| {
        assert_eq!((call.head.uri.path(), call.head.extensions.get()), ("/x", Some(&7_u8)));
        if call.number == 1 { Err("refused") } else { Ok(call.respond_after(0).await) }
    });
    let inner = tower::ServiceBuilder::new()
        .layer(axum::Extension(7_u8))
        .layer(create_layer().retry(5, ms(100)))
        .service(backend.clone());
    send_and_cancel(&inner, 0, 20);
    assert_eq!(
        count_outcomes(
            send_concurrent_requests(&inner, 10, 100).await.iter().map(ReceivedResponse::get_text)
        ),
        [("2", 100)]
    );
    assert_eq!(backend.get_call_count(), 2);
}

#[tokio::test(start_paused = true)]
async fn client_errors_and_writes_are_not_retried() {
    for (retries, method, status) in
        [(2, Method::GET, 404), (2, Method::POST, 500), (0, Method::GET, 500)]
    {
        let layer = create_layer().retry(retries, ms(10));
        let app = layer.layer(Backend::with_response(status, &[]));
        assert_eq!(
            send_request(&app, 0, build_request(method, "/x", &[])).await.get_call_and_time(),
            (1, 100)
        );
    }
}

#[tokio::test(start_paused = true)]
async fn backoffs_double_up_to_a_bound_and_each_has_jitter() {
    let mut runs = Vec::new();
    for _ in 0..10 {
        let backend = Backend::from_script(&[(0, 500)]);
        send_request(
            &create_layer().retry(8, ms(1_000)).layer(backend.clone()),
            0,
            build_get_request("/x"),
        )
        .await;
        runs.push(get_backoffs(&backend));
    }
    for (index, base) in [1, 2, 4, 8, 16, 32, 64, 64].into_iter().enumerate() {
        let seen = count_outcomes(runs.iter().map(|run| run[index]));
        assert!(seen.iter().all(|(pause, _)| (base * 1_000..=base * 1_500).contains(pause)));
        assert!(seen.len() > 1, "pause {index} is always {seen:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn call_timeout_ends_the_retries() {
    for pause in [Duration::ZERO, Duration::MAX] {
        let layer = create_layer().retry(u32::MAX, pause).call_timeout(ms(50));
        let responses =
            send_concurrent_requests(&layer.layer(Backend::from_script(&[(0, 500)])), 0, 100).await;
        let ends = responses
            .iter()
            .map(|response| (response.status, response.extensions.get(), response.at));
        assert_eq!(count_outcomes(ends), [((504, Some(&Cause::CallTimeout), 50), 100)]);
    }
}

#[tokio::test(start_paused = true)]
async fn flight_with_retries_is_one_sample_for_the_breaker() {
    let layer =
        create_layer().retry(2, ms(10)).circuit_breaker(CircuitBreaker::default().opens_at(2, 2));
    let app = layer.layer(Backend::with_response(500, &[]));
    for status in [500, 500, 503] {
        assert_eq!(
            count_outcomes(
                send_concurrent_requests(&app, 0, 100).await.iter().map(|response| response.status)
            ),
            [(status, 100)]
        );
    }
}
