//! The servers that the socket benchmarks start, each in a process of its own.

mod grpc;
mod handler;

use std::{convert::Infallible, error::Error, net::Ipv4Addr, sync::Arc};

use axum::{Router, extract::Path, routing::get, serve::ListenerExt};
use bytes::Bytes;
use clap::{Parser, ValueEnum};
use http::{HeaderMap, HeaderValue, Response, header::CACHE_CONTROL};
use http_body_util::Full;
use hyper::{server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use sockets::{CALLS_PATH, HOT_BODY};
use tokio::net::TcpListener;
use tower_coalesce::CoalesceLayer;

use self::handler::Handler;

type ServeResult = Result<(), Box<dyn Error>>;

/// Serves on loopback until it is stopped.
#[derive(Parser)]
struct Arguments {
    kind: Kind,
    #[arg(long)]
    port: u16,
    /// Puts the layer, with its default settings, around the axum or tonic handler.
    #[arg(long)]
    coalesce: bool,
    /// The origin's `Cache-Control`.
    #[arg(long)]
    cache_control: Option<HeaderValue>,
    #[command(flatten)]
    handler: Handler,
}

#[derive(Clone, ValueEnum)]
enum Kind {
    /// What the proxies forward to.
    Origin,
    /// The origin's body straight from memory: the most that a proxy on hyper could do.
    Hyper,
    /// Responds to `/items/{id}` with the id.
    Axum,
    /// Responds to `GetItem` with the id and the number of the call.
    Tonic,
}

#[tokio::main]
async fn main() -> ServeResult {
    let Arguments { kind, port, coalesce, cache_control, handler } = Arguments::parse();
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, port)).await?;
    let handler = Arc::new(handler);
    let app = match kind {
        Kind::Origin => build_origin_router(handler.clone(), cache_control),
        Kind::Axum if coalesce => {
            build_item_router(handler.clone()).layer(CoalesceLayer::new(|_| Some(())))
        }
        Kind::Axum => build_item_router(handler.clone()),
        Kind::Hyper => return serve_with_hyper(listener).await,
        Kind::Tonic => return grpc::serve(listener, handler, coalesce).await,
    };
    let app = app.route(CALLS_PATH, get(async move || handler.get_call_count().to_string()));
    let listener = listener.tap_io(|stream| stream.set_nodelay(true).expect("a TCP socket"));
    // As a make-service, the router builds its routes once and not for each connection.
    Ok(axum::serve(listener, app.into_make_service()).await?)
}

fn build_origin_router(handler: Arc<Handler>, cache_control: Option<HeaderValue>) -> Router {
    let headers = HeaderMap::from_iter(cache_control.map(|value| (CACHE_CONTROL, value)));
    let respond = async move || {
        handler.run_call().await;
        (headers, HOT_BODY)
    };
    Router::new().route("/hot", get(respond))
}

fn build_item_router(handler: Arc<Handler>) -> Router {
    let respond = async move |Path(id): Path<String>| {
        handler.run_call().await;
        id
    };
    Router::new().route("/items/{id}", get(respond))
}

async fn serve_with_hyper(listener: TcpListener) -> ServeResult {
    let respond = service_fn(async |_| {
        Ok::<_, Infallible>(Response::new(Full::new(Bytes::from_static(HOT_BODY))))
    });
    loop {
        let (stream, _) = listener.accept().await?;
        stream.set_nodelay(true)?;
        tokio::spawn(http1::Builder::new().serve_connection(TokioIo::new(stream), respond));
    }
}
