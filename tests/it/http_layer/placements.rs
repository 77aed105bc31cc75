//! The layer compiles with a bare closure, and coalesces, wherever axum and tower let one go.

use axum::{
    Router,
    body::Body,
    extract::{Request, State},
    handler::Handler,
    middleware::{Next, from_fn},
    response::Response,
    routing,
};
use http::Method;
use tower::{BoxError, ServiceBuilder, ServiceExt};
use tower_coalesce::CoalesceLayer;
use tower_http::{compression::CompressionLayer, cors::CorsLayer, trace::TraceLayer};

use super::support::*;

async fn call_backend(State(backend): State<Backend>, request: Request) -> Response {
    backend.oneshot(request).await.unwrap()
}

async fn forward_request(request: Request, next: Next) -> Response {
    next.run(request).await
}

async fn assert_coalesces(app: impl App) {
    let requests =
        ["a", "a", "b", "a"].map(|tenant| build_get_with_headers(&[("x-tenant", tenant)]));
    assert_eq!(
        count_calls_and_times(&send_staggered_requests(&app, requests).await),
        [((1, 100), 3), ((2, 120), 1)]
    );
}

/// A macro, so that the closure's types are inferred afresh in each place.
macro_rules! coalesce {
    () => {
        CoalesceLayer::new(|req| req.headers().get("x-tenant").cloned())
    };
}

fn build_router(methods: routing::MethodRouter<Backend>) -> Router<Backend> {
    Router::new().route("/x", methods)
}

#[tokio::test(start_paused = true)]
async fn in_each_position_of_a_router() {
    let plain = || build_router(routing::get(call_backend));
    for router in [
        plain().layer(coalesce!()),
        plain().route_layer(coalesce!()),
        build_router(routing::get(call_backend).layer(coalesce!())),
        build_router(routing::get(call_backend).route_layer(coalesce!())),
        build_router(routing::get(call_backend.layer(coalesce!()))),
        Router::new().fallback(call_backend).layer(coalesce!()),
        Router::new().merge(plain().layer(coalesce!())),
        plain().layer(coalesce!()).layer(coalesce!()),
    ] {
        assert_coalesces(router.with_state(Backend::with_numbered_responses())).await;
    }
}

#[tokio::test(start_paused = true)]
async fn in_a_service_builder_among_other_middleware() {
    macro_rules! stack {
        () => {
            ServiceBuilder::new()
                .layer(TraceLayer::new_for_http())
                .layer(CompressionLayer::new())
                .layer(CorsLayer::permissive())
                .layer(from_fn(forward_request))
                .layer(coalesce!())
                .layer(from_fn(forward_request))
                .layer(TraceLayer::new_for_http())
        };
    }
    for router in [
        build_router(routing::get(call_backend)).layer(stack!()),
        build_router(routing::get(call_backend).route_layer(stack!())),
        build_router(routing::get(call_backend.layer(stack!()))),
    ] {
        assert_coalesces(router.with_state(Backend::with_numbered_responses())).await;
    }
}

#[tokio::test(start_paused = true)]
async fn over_a_route_whose_type_is_erased_if_told_to_share_across_services() {
    let stack = ServiceBuilder::new()
        .layer(coalesce!().share_across_services())
        .layer_fn(tower::util::BoxCloneSyncService::new);
    let router = build_router(routing::get(call_backend.layer(stack)));
    assert_coalesces(router.with_state(Backend::with_numbered_responses())).await;
}

#[tokio::test(start_paused = true)]
async fn around_a_whole_router() {
    let router =
        build_router(routing::get(call_backend)).with_state(Backend::with_numbered_responses());
    assert_coalesces(ServiceBuilder::new().layer(coalesce!()).service(router)).await;
}

#[tokio::test(start_paused = true)]
async fn over_a_service_whose_error_is_boxed() {
    let inner =
        Backend::<BoxError>::from_fallible_handler(async |call| Ok(call.respond_after(100).await));
    let stack = ServiceBuilder::new().timeout(ms(500)).layer(coalesce!()).timeout(ms(500));
    assert_coalesces(stack.service(inner)).await;
}

#[tokio::test(start_paused = true)]
async fn followers_of_head_get_the_length_and_no_body() {
    let app = build_router(routing::get(call_backend))
        .layer(create_layer())
        .with_state(Backend::with_numbered_responses());
    let responses =
        send_staggered_requests(&app, [(); 3].map(|()| build_request(Method::HEAD, "/x", &[])))
            .await;
    let seen = responses
        .iter()
        .map(|response| (response.get_header("content-length"), response.get_text(), response.at));
    assert_eq!(count_outcomes(seen), [((Some("1"), "", 100), 3)]);
}

#[tokio::test(start_paused = true)]
async fn write_to_another_route_or_method_of_the_layer_closes_flights() {
    let user = [("authorization", "ann")];
    for (path, fields) in [("/api/x", &[][..]), ("/api/x/cancel", &user)] {
        let api = build_router(routing::get(call_backend).post(async || ()))
            .route("/x/cancel", routing::post(async || ()))
            .route_layer(create_layer::<Body>());
        let app = Router::new().nest("/api", api).with_state(Backend::with_numbered_responses());
        let read = || build_request(Method::GET, "/api/x", &user);
        let responses = send_staggered_requests(
            &app,
            [read(), build_request(Method::POST, path, fields), read()],
        )
        .await;
        assert_eq!(responses[2].get_call_and_time(), (2, 120), "{path}");
    }
}
