//! An origin that fails and stalls. Every response names the identity that it is for.

use std::{
    collections::BTreeSet,
    future::pending,
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher},
    io,
    net::SocketAddr,
    sync::{
        Arc, LazyLock, Mutex,
        atomic::{AtomicU64, Ordering::SeqCst},
    },
    time::Duration,
};

use bytes::Bytes;
use futures_util::{StreamExt, stream};
use http::{HeaderMap, Method, Request, Response, response::Builder};
use http_body::Frame;
use http_body_util::{BodyExt, StreamBody, combinators::UnsyncBoxBody};
use hyper::{body::Incoming, server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use tokio::{
    net::TcpListener,
    task::{JoinHandle, JoinSet},
    time::sleep,
};

/// All bytes of one block of a body are equal.
pub const BLOCK_BYTES: usize = 16 << 10;
const TINY_FRAME_BYTES: usize = 32;

/// More than the default `flight_memory`.
const LARGE_BLOCK_COUNT: usize = 1024;

/// Incremented by every write. A response carries the value from the start of its call.
static VERSION: AtomicU64 = AtomicU64::new(0);
pub static CALL_COUNT: AtomicU64 = AtomicU64::new(0);

/// The paths whose first call has stalled.
static STALLED_PATHS: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());
/// Each stalled call holds a clone.
static STALL_TOKEN: LazyLock<Arc<()>> = LazyLock::new(Arc::default);

/// Aborting the task closes every connection.
pub async fn start_origin() -> (SocketAddr, JoinHandle<()>) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap();
    let task = tokio::spawn(async move {
        let mut connections = JoinSet::new();
        loop {
            let (stream, _) = listener.accept().await.unwrap();
            stream.set_nodelay(true).unwrap();
            let (stream, service) = (TokioIo::new(stream), service_fn(handle_request));
            connections.spawn(http1::Builder::new().serve_connection(stream, service));
            while connections.try_join_next().is_some() {}
        }
    });
    (address, task)
}

pub fn get_header<'a>(headers: &'a HeaderMap, name: &str) -> &'a str {
    headers[name].to_str().unwrap()
}

/// Returns the byte at `offset`. It reveals a gap, a repeat or a block of another response.
pub fn get_fill_byte(identity: &str, call: u64, offset: usize) -> u8 {
    BuildHasherDefault::<DefaultHasher>::new().hash_one((identity, call, offset / BLOCK_BYTES))
        as u8
}

/// Returns the number of stalled calls whose connection is still open.
pub fn count_stalled_calls() -> usize {
    Arc::strong_count(&STALL_TOKEN) - 1
}

async fn stall_forever() {
    let _token = STALL_TOKEN.clone();
    pending().await
}

#[derive(Clone, Copy)]
struct BodyPlan {
    frame_count: usize,
    frame_bytes: usize,
    /// The index of the frame that is replaced by an error.
    error_index: Option<usize>,
    /// The index of the frame that is never sent.
    stall_index: Option<usize>,
}

impl BodyPlan {
    fn new(frame_count: usize) -> Self {
        Self { frame_count, frame_bytes: BLOCK_BYTES, error_index: None, stall_index: None }
    }
}

/// Chooses the status, cacheability, size and failure of an ordinary response.
fn plan_random_response(head: Builder, request_id: &str) -> io::Result<(Builder, BodyPlan)> {
    let mut plan = BodyPlan::new(match fastrand::u32(..1000) {
        0 => LARGE_BLOCK_COUNT,
        1..100 => 16,
        _ => 1,
    });
    let head = match fastrand::u32(..100) {
        0..3 => return Err(io::Error::other("the connection is dropped")),
        3..6 => {
            plan.error_index = Some(fastrand::usize(..plan.frame_count));
            head.header("cache-control", "max-age=1")
        }
        6..12 => head.status(500),
        12..14 => head.status(429),
        14..17 => head.header("cache-control", "no-store").header("x-only-for", request_id),
        17..60 => head.header("cache-control", "max-age=1, stale-while-revalidate=1"),
        _ => head,
    };
    Ok((head, plan))
}

async fn handle_request(
    request: Request<Incoming>,
) -> io::Result<Response<UnsyncBoxBody<Bytes, io::Error>>> {
    let call = CALL_COUNT.fetch_add(1, SeqCst);
    let is_write = request.method() == Method::PUT;
    let version = VERSION.fetch_add(is_write.into(), SeqCst) + u64::from(is_write);
    let path = request.uri().path();
    let identity = format!("{path} {}", get_header(request.headers(), "authorization"));
    let kind = path.split('/').nth(1).unwrap();
    let stalls = kind.starts_with("stalled") && STALLED_PATHS.lock().unwrap().insert(path.into());
    let is_random = matches!(kind, "hot" | "cold");
    sleep(Duration::from_millis(if is_random { fastrand::u64(..100) } else { 300 })).await;

    let head = Response::builder()
        .header("x-identity", &identity)
        .header("x-call", call)
        .header("x-version", version);
    let (head, plan) = match kind {
        "stalled-head" => {
            if stalls {
                stall_forever().await;
            }
            (head, BodyPlan::new(1))
        }
        "stalled-body" => {
            let plan = BodyPlan { stall_index: stalls.then_some(1), ..BodyPlan::new(2) };
            (head.header("cache-control", "max-age=600"), plan)
        }
        "tiny-frames" => (head, BodyPlan { frame_bytes: TINY_FRAME_BYTES, ..BodyPlan::new(4096) }),
        "large" => (head, BodyPlan::new(LARGE_BLOCK_COUNT)),
        _ => plan_random_response(head, get_header(request.headers(), "x-request-id"))?,
    };
    let frames = stream::iter(0..plan.frame_count).then(move |index| {
        let byte = get_fill_byte(&identity, call, index * plan.frame_bytes);
        async move {
            if plan.error_index == Some(index) {
                return Err(io::Error::other("the body is truncated"));
            } else if plan.stall_index == Some(index) {
                stall_forever().await;
            } else if plan.frame_bytes == TINY_FRAME_BYTES {
                // So that the proxy receives each frame in a separate read.
                sleep(Duration::from_micros(100)).await;
            }
            Ok(Frame::data(vec![byte; plan.frame_bytes].into()))
        }
    });
    let head = head.header("x-length", plan.frame_count * plan.frame_bytes);
    Ok(head.body(StreamBody::new(frames).boxed_unsync()).unwrap())
}
