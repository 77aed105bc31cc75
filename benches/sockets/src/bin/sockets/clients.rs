//! A hyper client and a tonic client, with the layer and without.

use std::{
    cell::Cell,
    fmt::Debug,
    net::SocketAddr,
    time::{Duration, Instant},
};

use bytes::Bytes;
use futures_util::future::join_all;
use http::{HeaderMap, HeaderName, Request, Response};
use http_body_util::{BodyExt, Empty};
use hyper::body::Body;
use hyper_util::{client::legacy::Client, rt::TokioExecutor};
use tower::{Layer, Service, ServiceExt};
use tower_coalesce::{CoalesceLayer, grpc_methods};

use crate::load::{self, CALLER_COUNT, Keys};

/// Gets `/items/{id}` with a new id each time, for `time`. Returns the number of responses.
pub fn run_hyper_client(address: SocketAddr, has_layer: bool, time: Duration) -> u64 {
    let client = Client::builder(TokioExecutor::new()).build_http();
    match has_layer {
        true => get_items(CoalesceLayer::new(|_| Some(())).layer(client), address, time),
        false => get_items(client, address, time),
    }
}

/// Calls `GetItem` with a new id each time, for `time`. Returns the number of responses.
pub fn run_tonic_client(address: SocketAddr, has_layer: bool, time: Duration) -> u64 {
    let layer = CoalesceLayer::new(|_| Some(())).read_only(grpc_methods(["shop.Catalog/GetItem"]));
    let (request_count, call_count) = match has_layer {
        true => load::send_grpc_calls(address, Keys::Distinct, time, layer),
        false => load::send_grpc_calls(
            address,
            Keys::Distinct,
            time,
            tower::layer::util::Identity::new(),
        ),
    };
    assert_eq!(call_count, request_count);
    request_count
}

fn get_items<S, B>(client: S, address: SocketAddr, time: Duration) -> u64
where
    S: Service<Request<Empty<Bytes>>, Response = Response<B>, Error: Debug> + Clone,
    B: Body<Error: Debug>,
{
    let (request_count, end, headers) = (Cell::new(0), Instant::now() + time, build_headers());
    let run_caller = async |_| {
        while Instant::now() < end {
            let id = request_count.replace(request_count.get() + 1).to_string();
            let mut request = Request::new(Empty::new());
            *request.uri_mut() = format!("http://{address}/items/{id}").parse().unwrap();
            *request.headers_mut() = headers.clone();
            let response = client.clone().oneshot(request).await.unwrap();
            assert_eq!(response.into_body().collect().await.unwrap().to_bytes(), id);
        }
    };
    load::block_on(join_all((0..CALLER_COUNT).map(run_caller)));
    request_count.get()
}

/// The headers of an SDK's request. hyper adds the twelfth, `Host`.
fn build_headers() -> HeaderMap {
    let headers = [
        ("accept", "application/json"),
        ("accept-encoding", "gzip, br"),
        ("accept-language", "en-GB"),
        ("authorization", "Bearer 6f1c2d9e8b7a4c3d5e0f1a2b3c4d5e6f"),
        ("user-agent", "shop-sdk/4.2.0"),
        ("traceparent", "00-4bf92f3577b34da6a3ce929d0e0e4736-00f067aa0ba902b7-01"),
        ("x-request-id", "7d3f1e5a9c2b4f60"),
        ("x-api-version", "2026-11-01"),
        ("x-sdk-language", "rust"),
        ("x-sdk-platform", "linux"),
        ("x-tenant", "acme"),
    ];
    let parse_header =
        |(name, value): (_, &str)| (HeaderName::from_static(name), value.parse().unwrap());
    headers.into_iter().map(parse_header).collect()
}
