//! A task can await the layer. The compiler forgets lifetimes when it checks that an `async` block
//! is `Send`, so each stack here has one in its types, and no generic function hides them.

use axum::body::Body;
use futures_util::FutureExt;
use http::{Request, Response};
use tower::{
    BoxError, Layer, Service, ServiceBuilder, ServiceExt, service_fn, util::BoxCloneService,
};
use tower_coalesce::{CoalesceLayer, Group, generic};

use super::support::*;

macro_rules! in_a_task {
    ($service:expr, $request:expr) => {{
        let mut service = $service;
        let task = async move { service.ready().await.unwrap().call($request).await.is_ok() };
        assert!(tokio::spawn(task).await.unwrap());
    }};
}

async fn handle_fallibly(_: Request<Body>) -> Result<Response<Body>, BoxError> {
    Ok(Response::default())
}

#[tokio::test(start_paused = true)]
async fn over_a_boxed_service() {
    in_a_task!(
        create_layer().layer(BoxCloneService::new(service_fn(handle_fallibly))),
        build_get_request("/x")
    );
}

#[tokio::test(start_paused = true)]
async fn over_a_buffer_of_boxed_futures_once_the_future_is_boxed_too() {
    let stack = ServiceBuilder::new().layer(create_layer()).buffer(8).rate_limit(5, ms(500));
    let service = stack.service(Backend::with_numbered_responses());
    let task = async move { service.oneshot(build_get_request("/x")).boxed().await.is_ok() };
    assert!(tokio::spawn(task).await.unwrap());
}

#[tokio::test(start_paused = true)]
async fn with_a_borrowed_key_and_error() {
    let inner = service_fn(async |_| Ok::<_, &'static str>(Response::new(String::new())));
    in_a_task!(CoalesceLayer::new(|_| Some("key")).layer(inner), build_get_request("/x"));
}

#[tokio::test(start_paused = true)]
async fn with_a_response_body_whose_error_is_boxed() {
    use http_body_util::combinators::BoxBody;

    type Boxed = BoxBody<bytes::Bytes, BoxError>;
    let inner = service_fn(async |_| Ok::<_, BoxError>(Response::<Boxed>::default()));
    in_a_task!(create_layer().layer(inner), build_get_request("/x"));
}

#[tokio::test(start_paused = true)]
async fn front_ends_for_values() {
    let inner = BoxCloneService::new(service_fn(async |_: u32| Ok::<_, BoxError>("ann")));
    in_a_task!(generic::CoalesceLayer::new(|_| Some("key")).layer(inner), 7);

    let group = Group::<&'static str, &'static str, BoxError>::new();
    let task = async move { group.run("ann", async || Ok("ann")).await.is_ok() };
    assert!(tokio::spawn(task).await.unwrap());
}
