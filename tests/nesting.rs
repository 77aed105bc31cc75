//! Nested routers. This is a small program of its own, so that it is quick to build once more
//! without the feature `axum`.

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
    time::Duration,
};

use axum::{Router, body::Body, routing::get};
use futures_util::future::join_all;
use http::Request;
use http_body_util::BodyExt;
use tower::{Layer, ServiceExt, util::BoxCloneSyncService};
use tower_coalesce::CoalesceLayer;

/// Responds with the number of its call.
fn build_report_router() -> Router {
    let calls = Arc::new(AtomicUsize::new(0));
    let handler = async move || {
        let call = calls.fetch_add(1, Ordering::Relaxed) + 1;
        tokio::time::sleep(Duration::from_millis(100)).await;
        call.to_string()
    };
    Router::new().route("/report", get(handler))
}

/// The router's URI has lost its prefix, whether or not the layer can read the original.
#[tokio::test(start_paused = true)]
async fn tenants_in_a_stripped_prefix_stay_apart() {
    let layer = CoalesceLayer::new(|_| Some(()));
    for layer in [layer.clone(), layer.key_covers_uri()] {
        for app in [
            Router::new().nest("/tenants/{id}", build_report_router().layer(layer.clone())),
            Router::new().nest_service("/tenants/{id}", layer.layer(build_report_router())),
            Router::new().nest_service(
                "/tenants/{id}",
                layer.layer(BoxCloneSyncService::new(build_report_router())),
            ),
        ] {
            let responses = join_all(["a", "b", "a"].map(async |id| {
                let request = Request::get(format!("/tenants/{id}/report")).body(Body::empty());
                let response = app.clone().oneshot(request.unwrap()).await.unwrap();
                response.collect().await.unwrap().to_bytes()
            }));
            let third = if cfg!(feature = "axum") { "1" } else { "3" };
            assert_eq!(responses.await, ["1", "2", third]);
        }
    }
}
