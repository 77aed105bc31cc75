//! The layer in front of a `reqwest::Client`, as `docs/streams.md` shows it.

use std::sync::Arc;

use axum::{Router, routing};
use bytes::Bytes;
use futures_util::future::join_all;
use http::{HeaderMap, Request};
use http_body_util::{BodyExt, Full};
use reqwest::{Body, Client};
use tower::{ServiceBuilder, ServiceExt};
use tower_coalesce::{CoalesceLayer, Counter};
use tower_reqwest::HttpClientLayer;

use crate::http_layer::support::{
    Server, bind_socket, build_headers, create_layer, wait_for_followers,
};

async fn fetch_five_times(
    layer: &CoalesceLayer<(), Body>,
    token: &str,
    url: &str,
) -> Vec<Result<String, Arc<reqwest::Error>>> {
    let client =
        Client::builder().no_proxy().default_headers(build_headers(&[("authorization", token)]));
    let client = ServiceBuilder::new()
        .layer(layer)
        .map_err(Arc::new)
        .layer(HttpClientLayer)
        .service(client.build().unwrap());
    join_all((0..5).map(async |_| {
        let request = Request::get(url).body(Body::default()).unwrap();
        let body = client.clone().oneshot(request).await?.into_body().collect().await.unwrap();
        Ok(String::from_utf8(body.to_bytes().into()).unwrap())
    }))
    .await
}

#[tokio::test]
async fn clients_with_different_default_credentials_never_mix_responses() {
    let layer = create_layer();
    let (handle, both) = (layer.handle(), Arc::new(tokio::sync::Barrier::new(2)));
    let echo = async move |headers: HeaderMap| {
        wait_for_followers(&handle, 8).await;
        both.wait().await;
        headers["authorization"].as_bytes().to_vec()
    };
    let server = Server::start_axum(Router::new().route("/me", routing::get(echo)));
    let (tokens, url) = (["Bearer ann", "Bearer bob"], server.build_url("/me"));
    let responses = join_all(tokens.map(|token| fetch_five_times(&layer, token, &url))).await;
    for (token, responses) in tokens.into_iter().zip(responses) {
        assert_eq!(responses.into_iter().map(Result::unwrap).collect::<Vec<_>>(), [token; 5]);
    }
    assert_eq!(layer.handle().snapshot().count(Counter::Calls), 2);
}

#[tokio::test]
async fn every_caller_gets_reqwests_own_error() {
    let (layer, socket) = (create_layer(), bind_socket());
    let url = format!("http://{}/", socket.local_addr().unwrap());
    for response in fetch_five_times(&layer, "Bearer ann", &url).await {
        assert!(response.unwrap_err().is_connect());
    }
    assert_eq!(layer.handle().snapshot().count(Counter::Calls), 1);
}

#[tokio::test]
async fn read_only_posts_share_with_a_body_that_can_be_rebuilt() {
    let server = Server::start_axum(Router::new().fallback(async |body: Bytes| body));
    let layer = create_layer().read_only(|_| true);
    let client = ServiceBuilder::new()
        .layer(&layer)
        .map_request(|request: Request<Full<Bytes>>| request.map(Body::wrap))
        .map_err(Arc::new)
        .layer(HttpClientLayer)
        .service(Client::builder().no_proxy().build().unwrap());
    join_all(["tea", "pea", "tea"].map(async |text| {
        let request = Request::post(server.build_url("/search")).body(text.into()).unwrap();
        let response = client.clone().oneshot(request).await.unwrap();
        assert_eq!(response.into_body().collect().await.unwrap().to_bytes(), text);
    }))
    .await;
    assert_eq!(layer.handle().snapshot().count(Counter::Calls), 2);
}
