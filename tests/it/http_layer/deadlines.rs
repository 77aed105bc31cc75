//! Deadlines in request headers.

use http::{Method, StatusCode};
use tower::Layer;
use tower_coalesce::CircuitBreaker;

use super::support::*;

#[tokio::test(start_paused = true)]
async fn follower_waits_as_long_as_its_timeout_says_and_a_malformed_one_says_nothing() {
    const CALL: u64 = 10_000_000;
    let valid = [
        ("2H", 7_200_000),
        ("3M", 180_000),
        ("45S", 45_000),
        (" 00000678m\t", 678),
        ("9000u", 9),
        ("12000000n", 12),
    ];
    let malformed = ["", "S", "5", "5s", "+5S", "1.5S", "000000005S"].map(|value| (value, CALL));
    for (timeout, waits) in valid.into_iter().chain(malformed) {
        let layer = create_layer().read_only(|_| true).extra_call_after(ms(2 * CALL));
        let app = layer.layer(Backend::from_script(&[(CALL, 200)]));
        let grpc = ("content-type", "application/grpc");
        let send = |fields: Fields| {
            send_request(&app, 0, build_request(Method::POST, "/shop.Items/Get", fields))
        };
        let (_leader, follower) = (send(&[grpc]), send(&[grpc, ("grpc-timeout", timeout)]).await);
        assert_eq!(follower.at, waits, "{timeout:?}");
        assert_eq!(
            follower.get_header("grpc-status"),
            (waits < CALL).then_some("4"),
            "{timeout:?}"
        );
    }
}

const DEADLINE_HEADERS: [(&str, &str); 3] =
    [("connect-timeout-ms", "1"), ("grpc-timeout", "1m"), ("x-envoy-expected-rq-timeout-ms", "1")];

/// Responds after 100 ms, with 504 if the request has the header `name`.
fn create_enforcing_backend(name: &'static str) -> Backend {
    Backend::new(move |call| async move {
        let status = if call.head.headers.contains_key(name) { 504 } else { 200 };
        let fields = [("cache-control", "max-age=60")];
        (StatusCode::from_u16(status).unwrap(), fields, call.respond_after(100).await)
    })
}

#[tokio::test(start_paused = true)]
async fn leaders_deadline_fails_no_follower() {
    for field in DEADLINE_HEADERS {
        let app = create_layer().layer(create_enforcing_backend(field.0));
        let leader = send_request(&app, 0, build_get_with_headers(&[field]));
        let followers = send_concurrent_requests(&app, 10, 20).await;
        assert_eq!(leader.await.status, 504, "{field:?}");
        let outcomes =
            count_outcomes(followers.iter().map(|it| (it.status, it.get_call_and_time())));
        assert_eq!(outcomes, [((200, (2, 200)), 20)], "{field:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn callers_deadlines_do_not_open_the_breaker() {
    for field in DEADLINE_HEADERS {
        let layer = create_layer().circuit_breaker(CircuitBreaker::default());
        let app = layer.layer(create_enforcing_backend(field.0));
        for _ in 0..30 {
            assert_eq!(send_request(&app, 0, build_get_with_headers(&[field])).await.status, 504);
        }
        assert_eq!(send_request(&app, 0, build_get_request("/x")).await.status, 200, "{field:?}");
    }
}

#[cfg(feature = "cache")]
#[tokio::test(start_paused = true)]
async fn failure_after_a_callers_deadline_is_not_stored() {
    for field in DEADLINE_HEADERS {
        let cache = tower_coalesce::cache::Cache::new(1 << 20).negative_lifetime(ms(5_000));
        let app = create_layer().cache(cache).layer(create_enforcing_backend(field.0));
        assert_eq!(send_request(&app, 0, build_get_with_headers(&[field])).await.status, 504);
        assert_eq!(send_request(&app, 0, build_get_request("/x")).await.status, 200, "{field:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn failure_shortly_before_the_leaders_deadline_fails_no_follower() {
    let app = create_layer().layer(Backend::from_script(&[(4_500, 503), (100, 200)]));
    let _leader = send_request(&app, 0, build_get_with_headers(&[("connect-timeout-ms", "5000")]));
    assert_eq!(
        count_calls_and_times(&send_concurrent_requests(&app, 10, 2).await),
        [((2, 4_600), 2)]
    );
}

#[tokio::test(start_paused = true)]
async fn failures_long_before_the_deadline_open_the_breaker() {
    for (timeout, status) in [("15000", 504), ("15000", 500), ("0", 500)] {
        let backend = Backend::with_response(status, &[]);
        let app = create_layer().circuit_breaker(CircuitBreaker::default()).layer(backend.clone());
        for _ in 0..30 {
            send_request(
                &app,
                0,
                build_get_with_headers(&[("x-envoy-expected-rq-timeout-ms", timeout)]),
            )
            .await;
        }
        assert_eq!(backend.get_call_count(), 10, "{timeout}, {status}");
    }
}
