//! Whose flights a request may join.

use tokio::join;
use tower::Layer;

use super::support::*;

#[tokio::test(start_paused = true)]
async fn one_layer_keeps_two_services_apart_unless_told_otherwise() {
    for (layer, calls) in [(create_layer(), 2), (create_layer().share_across_services(), 1)] {
        let backend = Backend::with_numbered_responses();
        let [a, b] = [(); 2].map(|()| layer.layer(backend.clone()));
        join!(send_concurrent_requests(&a, 0, 10), send_concurrent_requests(&b, 10, 10));
        assert_eq!(backend.get_call_count(), calls);
    }
}

#[tokio::test(start_paused = true)]
async fn clones_of_a_layer_with_different_settings_do_not_share() {
    let (strict, backend) =
        (create_layer().share_across_services(), Backend::with_numbered_responses());
    let lax = strict.clone().share_when(|_, _| true);
    let (a, b) = (lax.layer(backend.clone()), strict.layer(backend.clone()));
    join!(send_concurrent_requests(&a, 0, 10), send_concurrent_requests(&b, 10, 10));
    assert_eq!(backend.get_call_count(), 2);
}

#[tokio::test(start_paused = true)]
async fn two_clients_do_not_share_for_a_request_forwarded_from_a_handler() {
    use axum::{Router, extract::Request, routing};
    use tower::ServiceExt;

    let (layer, backend) = (create_layer(), Backend::with_numbered_responses());
    let clients = [(); 2].map(|()| layer.layer(backend.clone()));
    let forward = async move |request: Request| {
        // Noise, so that the two requests are identical.
        let second = request.headers().contains_key("referer");
        clients[usize::from(second)].clone().oneshot(request).await
    };
    let app = Router::new().route("/x", routing::get(forward));
    let responses = send_staggered_requests(
        &app,
        [
            build_get_request("/x"),
            build_get_with_headers(&[("referer", "/")]),
            build_get_request("/x"),
        ],
    )
    .await;
    assert_eq!(count_calls_and_times(&responses), [((1, 100), 2), ((2, 110), 1)]);
}

#[tokio::test(start_paused = true)]
async fn axum_service_whose_original_uri_is_unknown_passes_through() {
    use axum::handler::HandlerWithoutStateExt;
    use tower::ServiceExt;

    // As with another version of axum, the request has neither this one's body nor its extension.
    let layer = create_layer::<String>();
    let app = layer.layer((async || "report").into_service());
    app.oneshot(build_get_request("/x").map(|_| String::new())).await.unwrap();
    assert_eq!(layer.handle().snapshot().bypassed(tower_coalesce::Bypass::UnknownUri), 1);
}
