//! The layer among tower-http's, in the order of `docs/layers.md`.

use axum::{
    Router,
    error_handling::HandleErrorLayer,
    extract::Request,
    middleware::{Next, from_fn},
    response::IntoResponse,
};
use http::StatusCode;
use tower::{BoxError, ServiceBuilder};
use tower_http::{
    catch_panic::CatchPanicLayer,
    compression::CompressionLayer,
    cors::CorsLayer,
    request_id::{MakeRequestUuid, PropagateRequestIdLayer, SetRequestIdLayer},
    timeout::TimeoutLayer,
    trace::TraceLayer,
};

use super::support::*;

const TOKEN: (&str, &str) = ("authorization", "valid");
const GZIP: (&str, &str) = ("accept-encoding", "gzip");

fn build_documented_stack(backend: Backend) -> Router {
    let authenticate = async |request: Request, next: Next| match request.headers().get(TOKEN.0) {
        Some(token) if token == TOKEN.1 => next.run(request).await,
        _ => StatusCode::UNAUTHORIZED.into_response(),
    };
    Router::new().fallback_service(backend).layer(
        ServiceBuilder::new()
            .layer(SetRequestIdLayer::x_request_id(MakeRequestUuid))
            .layer(PropagateRequestIdLayer::x_request_id())
            .layer(TraceLayer::new_for_http())
            .layer(CatchPanicLayer::new())
            .layer(CorsLayer::very_permissive())
            .layer(CompressionLayer::new())
            .layer(from_fn(authenticate))
            .layer(TimeoutLayer::with_status_code(StatusCode::GATEWAY_TIMEOUT, ms(1_000)))
            .layer(HandleErrorLayer::new(async |_: BoxError| StatusCode::SERVICE_UNAVAILABLE))
            .layer(create_layer().key_covers_all_headers())
            .load_shed()
            .concurrency_limit(1),
    )
}

/// Long enough to be compressed.
fn build_page() -> Backend {
    Backend::new(async |call| {
        call.respond_after(100).await;
        ([("x-request-id", call.head.headers["x-request-id"].clone())], "page ".repeat(100))
    })
}

#[tokio::test(start_paused = true)]
async fn layers_outside_treat_each_caller_as_itself() {
    let backend = build_page();
    let from = |id, origin| {
        build_get_with_headers(&[TOKEN, GZIP, ("x-request-id", id), ("origin", origin)])
    };
    let requests =
        [from("a", "http://a.test"), from("b", "http://b.test"), build_get_with_headers(&[GZIP])];
    let responses =
        send_staggered_requests(&build_documented_stack(backend.clone()), requests).await;
    for (response, (id, origin)) in
        responses.iter().zip([("a", "http://a.test"), ("b", "http://b.test")])
    {
        assert_eq!(response.get_header("x-request-id"), Some(id));
        assert_eq!(response.get_header("access-control-allow-origin"), Some(origin));
        assert_eq!((response.get_header("content-encoding"), response.at), (Some("gzip"), 100));
    }
    assert_eq!((responses[2].status, backend.get_call_count()), (401, 1));
}

#[tokio::test(start_paused = true)]
async fn limits_inside_count_flights() {
    let other = build_request(http::Method::GET, "/y", &[TOKEN]);
    let requests = [
        build_get_with_headers(&[TOKEN]),
        build_get_with_headers(&[TOKEN]),
        other,
        build_get_with_headers(&[TOKEN]),
    ];
    let responses = send_staggered_requests(&build_documented_stack(build_page()), requests).await;
    assert_eq!(
        Vec::from_iter(responses.iter().map(|response| response.status)),
        [200, 200, 503, 200]
    );
}

#[tokio::test(start_paused = true)]
async fn leaders_timeout_or_panic_is_its_own() {
    let panics = Backend::new(async |call| {
        let response = call.respond_after(100).await;
        assert!(call.number > 1, "the handler panics");
        response
    });
    let slow = Backend::from_script(&[(1_005, 200)]);
    for (backend, status, follower) in [(slow, 504, (1, 1_005)), (panics, 500, (2, 200))] {
        let responses = send_staggered_requests(
            &build_documented_stack(backend),
            [(); 2].map(|()| build_get_with_headers(&[TOKEN])),
        )
        .await;
        assert_eq!((responses[0].status, responses[1].get_call_and_time()), (status, follower));
    }
}

#[tokio::test(start_paused = true)]
async fn compression_inside_gives_plain_bytes_to_a_caller_that_accepts_only_them() {
    let backend = build_page();
    let stack = ServiceBuilder::new().layer(create_layer()).layer(CompressionLayer::new());
    let id = ("x-request-id", "a");
    let requests = [
        build_get_with_headers(&[id, GZIP]),
        build_get_with_headers(&[id]),
        build_get_with_headers(&[id, GZIP]),
    ];
    let responses = send_staggered_requests(&stack.service(backend.clone()), requests).await;
    assert_eq!(responses[1].get_text(), "page ".repeat(100));
    assert_eq!(responses[2].get_header("content-encoding"), Some("gzip"));
    assert_eq!((&responses[2].body, backend.get_call_count()), (&responses[0].body, 2));
}
