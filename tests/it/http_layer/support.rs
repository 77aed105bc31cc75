//! A mock backend, callers that record what they got and when, and servers on loopback.
//!
//! Times are in milliseconds. Run what counts them under `#[tokio::test(start_paused = true)]`.

use std::{
    convert::Infallible,
    error::Error,
    fmt::Debug,
    hash::Hash,
    net::{Ipv4Addr, SocketAddr},
    sync::{Arc, Mutex},
    task::{Context, Poll},
    time::Duration,
};

use axum::{body::Body, response::IntoResponse};
use bytes::Bytes;
use futures_util::{
    FutureExt,
    future::{BoxFuture, join_all},
};
use http::{
    Extensions, HeaderMap, HeaderName, HeaderValue, Method, Request, Response, StatusCode, Version,
};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper_util::{
    client::legacy::{self, connect::HttpConnector},
    rt::{TokioExecutor, TokioIo},
    server::conn::auto,
    service::TowerToHyperService,
};
use tokio::{
    net::{TcpListener, TcpSocket},
    task::{JoinHandle, JoinSet},
    time::{Instant, sleep, timeout},
};
use tower::{BoxError, Layer, Service, ServiceExt};
use tower_coalesce::{CoalesceLayer, Gauge, Handle};

/// Header names and values. A name may repeat.
pub type Fields<'a> = &'a [(&'a str, &'a str)];

pub const fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

pub fn get_elapsed_millis(start: Instant) -> u64 {
    start.elapsed().as_millis() as u64
}

/// The layer with its defaults and one key for all.
pub fn create_layer<B>() -> CoalesceLayer<(), B> {
    CoalesceLayer::new(|_| Some(()))
}

pub fn build_headers(fields: Fields) -> HeaderMap {
    let parse = |&(name, value): &(&str, &str)| {
        (HeaderName::try_from(name).unwrap(), HeaderValue::try_from(value).unwrap())
    };
    fields.iter().map(parse).collect()
}

pub fn build_request(method: Method, uri: &str, fields: Fields) -> Request<Body> {
    let mut request = Request::builder().method(method).uri(uri).body(Body::empty()).unwrap();
    *request.headers_mut() = build_headers(fields);
    request
}

pub fn build_get_request(uri: &str) -> Request<Body> {
    build_request(Method::GET, uri, &[])
}

/// `GET /x` with these headers.
pub fn build_get_with_headers(fields: Fields) -> Request<Body> {
    build_request(Method::GET, "/x", fields)
}

/// One call of a [`Backend`].
pub struct Call {
    /// Counts from 1.
    pub number: usize,
    pub head: http::request::Parts,
}

impl Call {
    /// A 200 whose body is the call's number, `delay` from now.
    pub async fn respond_after(&self, delay: u64) -> Response<Body> {
        sleep(ms(delay)).await;
        self.number.to_string().into_response()
    }
}

type Handler<E> = dyn Fn(Call) -> BoxFuture<'static, Result<Response<Body>, E>> + Send + Sync;

/// A service for any request body, which records when each call starts.
pub struct Backend<E = Infallible> {
    handler: Arc<Handler<E>>,
    created_at: Instant,
    starts: Arc<Mutex<Vec<u64>>>,
}

impl<E> Backend<E> {
    pub fn from_fallible_handler<F>(handler: impl Fn(Call) -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = Result<Response<Body>, E>> + Send + 'static,
    {
        let handler = Arc::new(move |call| handler(call).boxed());
        Self { handler, created_at: Instant::now(), starts: Arc::default() }
    }

    pub fn get_call_count(&self) -> usize {
        self.get_start_times().len()
    }

    /// When each call started, since the backend was made.
    pub fn get_start_times(&self) -> Vec<u64> {
        self.starts.lock().unwrap().clone()
    }
}

impl Backend {
    pub fn new<F>(handler: impl Fn(Call) -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output: IntoResponse> + Send + 'static,
    {
        Self::from_fallible_handler(move |call| {
            handler(call).map(|response| Ok(response.into_response()))
        })
    }

    /// Responds after 100 ms with the call's number.
    pub fn with_numbered_responses() -> Self {
        Self::with_response(200, &[])
    }

    /// As [`Self::with_numbered_responses`], with this status and these headers.
    pub fn with_response(status: u16, fields: Fields) -> Self {
        let head = (StatusCode::from_u16(status).unwrap(), build_headers(fields));
        Self::new(move |call| {
            let (status, headers) = head.clone();
            async move { (status, headers, call.respond_after(100).await) }
        })
    }

    /// Each call takes the next delay and status, and the last pair repeats.
    pub fn from_script(script: &[(u64, u16)]) -> Self {
        let script = script.to_vec();
        Self::new(move |call| {
            let (delay, status) = script[call.number.min(script.len()) - 1];
            async move { (StatusCode::from_u16(status).unwrap(), call.respond_after(delay).await) }
        })
    }
}

impl<E> Clone for Backend<E> {
    fn clone(&self) -> Self {
        Self {
            handler: self.handler.clone(),
            created_at: self.created_at,
            starts: self.starts.clone(),
        }
    }
}

impl<B, E> Service<Request<B>> for Backend<E> {
    type Response = Response<Body>;
    type Error = E;
    type Future = BoxFuture<'static, Result<Response<Body>, E>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), E>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<B>) -> Self::Future {
        let number = {
            let mut starts = self.starts.lock().unwrap();
            starts.push(get_elapsed_millis(self.created_at));
            starts.len()
        };
        (self.handler)(Call { number, head: request.into_parts().0 })
    }
}

/// A response that has been read to its end.
#[derive(Debug)]
pub struct ReceivedResponse {
    pub status: u16,
    pub headers: HeaderMap,
    pub extensions: Extensions,
    pub body: Bytes,
    pub trailers: Option<HeaderMap>,
    /// When it ended, since [`send_request`] was called.
    pub at: u64,
}

impl ReceivedResponse {
    pub fn get_text(&self) -> &str {
        str::from_utf8(&self.body).unwrap()
    }

    pub fn get_header(&self, name: &str) -> Option<&str> {
        self.headers.get(name).map(|value| value.to_str().unwrap())
    }

    /// Which call of a numbered backend served it, and when.
    pub fn get_call_and_time(&self) -> (usize, u64) {
        (self.get_text().parse().unwrap(), self.at)
    }
}

/// An HTTP service that a spawned caller can use.
pub trait App:
    Service<Request<Body>, Response = Response<Self::Body>, Error: Debug + Send, Future: Send>
    + Clone
    + Send
    + 'static
{
    type Body: http_body::Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static;
}

impl<S, R> App for S
where
    S: Service<Request<Body>, Response = Response<R>, Error: Debug + Send, Future: Send>,
    S: Clone + Send + 'static,
    R: http_body::Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
{
    type Body = R;
}

/// Spawns a caller that sends `request` in `delay` ms.
pub fn try_send_request<S: App>(
    app: &S,
    delay: u64,
    request: Request<Body>,
) -> JoinHandle<Result<ReceivedResponse, S::Error>> {
    let (app, start) = (app.clone(), Instant::now());
    let caller = async move {
        if delay > 0 {
            sleep(ms(delay)).await;
        }
        let (head, body) = app.oneshot(request).await?.into_parts();
        let body = Body::new(body).collect().await.unwrap();
        Ok(ReceivedResponse {
            status: head.status.as_u16(),
            headers: head.headers,
            extensions: head.extensions,
            trailers: body.trailers().cloned(),
            body: body.to_bytes(),
            at: get_elapsed_millis(start),
        })
    };
    tokio::spawn(caller.boxed())
}

/// [`try_send_request`] for a caller that expects a response. It runs whether or not it is awaited.
pub fn send_request<S: App>(
    app: &S,
    delay: u64,
    request: Request<Body>,
) -> BoxFuture<'static, ReceivedResponse> {
    try_send_request(app, delay, request).map(|result| result.unwrap().unwrap()).boxed()
}

/// Spawns a caller that requests `/x` at `from` and is dropped, still pending, at `until`.
pub fn send_and_cancel(app: &impl App, from: u64, until: u64) {
    let caller = try_send_request(app, from, build_get_request("/x"));
    tokio::spawn(sleep(ms(until)).map(move |()| caller.abort()));
}

/// Sends the requests 10 ms apart.
pub async fn send_staggered_requests(
    app: &impl App,
    requests: impl IntoIterator<Item = Request<Body>>,
) -> Vec<ReceivedResponse> {
    join_all((0..).zip(requests).map(|(index, request)| send_request(app, index * 10, request)))
        .await
}

/// How many calls these requests make when they overlap.
pub async fn count_calls<K: Hash + Eq + Send + 'static>(
    layer: CoalesceLayer<K, Body>,
    requests: impl IntoIterator<Item = Request<Body>>,
) -> usize {
    let backend = Backend::with_numbered_responses();
    send_staggered_requests(&layer.layer(backend.clone()), requests).await;
    backend.get_call_count()
}

/// Spawns `count` callers of `GET /x` that start in `delay` ms.
pub fn send_concurrent_requests(
    app: &impl App,
    delay: u64,
    count: usize,
) -> BoxFuture<'static, Vec<ReceivedResponse>> {
    join_all(
        (0..count).map(|_| send_request(app, delay, build_get_request("/x"))).collect::<Vec<_>>(),
    )
    .boxed()
}

/// The distinct values, in order of first appearance, each with its count.
pub fn count_outcomes<T: PartialEq>(values: impl IntoIterator<Item = T>) -> Vec<(T, usize)> {
    let mut counts = Vec::<(T, usize)>::new();
    for value in values {
        match counts.iter_mut().find(|(seen, _)| *seen == value) {
            Some((_, count)) => *count += 1,
            None => counts.push((value, 1)),
        }
    }
    counts
}

/// A [`count_outcomes`] of [`ReceivedResponse::get_call_and_time`].
pub fn count_calls_and_times(responses: &[ReceivedResponse]) -> Vec<((usize, u64), usize)> {
    count_outcomes(responses.iter().map(ReceivedResponse::get_call_and_time))
}

/// The first `T` in the chain of `error` and its sources.
pub fn find_source<'a, T: Error + 'static>(error: &'a (dyn Error + 'static)) -> Option<&'a T> {
    std::iter::successors(Some(error), |&error| error.source()).find_map(<dyn Error>::downcast_ref)
}

/// Waits until `condition` holds, and panics if it does not within 20 seconds.
pub async fn wait_until(condition: impl Fn() -> bool) {
    let wait = async {
        while !condition() {
            sleep(ms(2)).await;
        }
    };
    timeout(Duration::from_secs(20), wait).await.expect("the condition never held");
}

/// Waits until `count` followers wait. A backend on real sockets delays its response with this.
pub async fn wait_for_followers<K>(handle: &Handle<K>, count: usize) {
    wait_until(|| handle.snapshot().gauge(Gauge::Waiters) == count as u64).await;
}

/// A socket on a free loopback port, which refuses connections until it listens.
pub fn bind_socket() -> TcpSocket {
    let socket = TcpSocket::new_v4().unwrap();
    socket.bind((Ipv4Addr::LOCALHOST, 0).into()).unwrap();
    socket
}

/// A server of HTTP/1.1 and cleartext HTTP/2 on loopback. Dropping it stops it accepting.
pub struct Server {
    pub address: SocketAddr,
    task: JoinHandle<()>,
}

impl Server {
    /// Runs `serve` on a listener whose backlog holds a whole burst.
    pub fn start_with<F: Future + Send + 'static>(serve: impl FnOnce(TcpListener) -> F) -> Self {
        let listener = bind_socket().listen(4096).unwrap();
        let address = listener.local_addr().unwrap();
        Self { address, task: tokio::spawn(serve(listener).map(drop)) }
    }

    pub fn start_axum(router: axum::Router) -> Self {
        Self::start_with(|listener| axum::serve(listener, router).into_future())
    }

    /// A plain hyper server, which calls `create_service` for each connection.
    pub fn start_hyper<S, R>(create_service: impl Fn() -> S + Send + 'static) -> Self
    where
        S: Service<Request<Incoming>, Response = Response<R>, Error: Into<BoxError>, Future: Send>,
        S: Clone + Send + 'static,
        R: http_body::Body<Data: Send, Error: Into<BoxError>> + Send + 'static,
    {
        Self::start_with(|listener| async move {
            let mut connections = JoinSet::new();
            loop {
                let stream = TokioIo::new(listener.accept().await.unwrap().0);
                let builder = auto::Builder::new(TokioExecutor::new());
                let service = TowerToHyperService::new(create_service());
                connections.spawn(builder.serve_connection(stream, service).into_owned());
            }
        })
    }

    pub fn build_url(&self, path: &str) -> String {
        format!("http://{}{path}", self.address)
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.task.abort();
    }
}

pub type Client = legacy::Client<HttpConnector, Body>;

/// Over HTTP/1.1 it opens a connection for each concurrent request, and over HTTP/2 one for all.
pub fn create_client(version: Version) -> Client {
    // Several hundred connections, with both ends in this process, pass the usual soft limit.
    rlimit::increase_nofile_limit(8192).unwrap();
    legacy::Client::builder(TokioExecutor::new())
        .http2_only(version == Version::HTTP_2)
        .build_http()
}
