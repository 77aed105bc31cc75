//! The clients: wrk, single requests and gRPC callers.

use std::{
    cell::Cell,
    net::SocketAddr,
    time::{Duration, Instant},
};

use bytes::Bytes;
use futures_util::future::join_all;
use http_body_util::{BodyExt, Empty};
use hyper::body::Body;
use hyper_util::{client::legacy::Client, rt::TokioExecutor};
use servers::{Core, Server};
use sockets::{
    CALLS_PATH,
    generated::{ItemId, catalog_client::CatalogClient},
};
use tokio::runtime::Builder;
use tonic::{client::GrpcService, transport::Channel};
use tower::{BoxError, Layer};

pub const CALLER_COUNT: usize = 256;
const GRPC_CONNECTIONS: usize = 8;
const TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Clone, Copy, PartialEq)]
pub enum Keys {
    One,
    Distinct,
}

/// Runs wrk, in whole seconds, and returns the number of responses and of their bytes.
pub fn run_wrk(address: SocketAddr, path: &str, keys: Keys, time: Duration) -> (u64, u64) {
    let mut command = Core::Load.create_command("wrk");
    command.args(["--threads", "1", "--connections", &CALLER_COUNT.to_string()]);
    command.args(["--duration", &time.as_secs().max(1).to_string()]);
    command.args(["--script", concat!(env!("CARGO_MANIFEST_DIR"), "/config/wrk.lua")]);
    command.arg(format!("http://{address}{path}"));
    if keys == Keys::Distinct {
        command.env("DISTINCT", "1");
    }
    let output = command.output().expect("taskset can be run");
    let text = String::from_utf8_lossy(&output.stdout);
    let summary = text.lines().last().unwrap_or_default().split(' ').flat_map(str::parse);
    match summary.collect::<Vec<u64>>()[..] {
        [requests, bytes, 0] if requests > 0 => (requests, bytes),
        _ => panic!("wrk reported errors: {output:?}"),
    }
}

/// The body of one successful `GET`.
pub fn fetch_body(address: SocketAddr, path: &str) -> Bytes {
    block_on(async {
        let client = Client::builder(TokioExecutor::new()).build_http::<Empty<Bytes>>();
        let response =
            client.get(format!("http://{address}{path}").parse().unwrap()).await.unwrap();
        assert!(response.status().is_success(), "{response:?}");
        response.into_body().collect().await.unwrap().to_bytes()
    })
}

/// How often the handler of one of this package's HTTP servers has run.
pub fn fetch_call_count(server: &Server) -> u64 {
    String::from_utf8_lossy(&fetch_body(server.address, CALLS_PATH)).parse().unwrap()
}

/// Calls `GetItem` for `time`, and returns the number of responses and of the calls that made them.
/// `layer` wraps each connection.
pub fn send_grpc_calls<S>(
    address: SocketAddr,
    keys: Keys,
    time: Duration,
    layer: impl Layer<Channel, Service = S>,
) -> (u64, u64)
where
    S: GrpcService<
            tonic::body::Body,
            ResponseBody: Body<Data = Bytes, Error: Into<BoxError> + Send> + Send + 'static,
        > + Clone,
{
    let (requests, first_call, last_call) = (Cell::new(0), Cell::new(u64::MAX), Cell::new(0));
    block_on(async {
        let endpoint = Channel::from_shared(format!("http://{address}")).unwrap();
        let connect = async |_| CatalogClient::new(layer.layer(endpoint.connect().await.unwrap()));
        let clients = join_all((0..GRPC_CONNECTIONS).map(connect)).await;
        let end = Instant::now() + time;
        let caller = async |mut client: CatalogClient<_>| {
            while Instant::now() < end {
                requests.set(requests.get() + 1);
                let id = if keys == Keys::One { 1 } else { requests.get() };
                let item = client.get_item(ItemId { id }).await.unwrap().into_inner();
                assert_eq!(item.id, id);
                let call = item.name.parse().unwrap();
                first_call.set(first_call.get().min(call));
                last_call.set(last_call.get().max(call));
            }
        };
        let clients = clients.into_iter();
        join_all(clients.cycle().take(CALLER_COUNT).map(caller)).await;
    });
    (requests.get(), last_call.get() - first_call.get() + 1)
}

pub fn block_on<T>(work: impl Future<Output = T>) -> T {
    let runtime = Builder::new_current_thread().enable_all().build().unwrap();
    // The callers share this one task, so its budget of polls must not apply.
    let work = tokio::task::coop::unconstrained(work);
    runtime
        .block_on(async { tokio::time::timeout(TIMEOUT, work).await })
        .expect("the server responds within the timeout")
}
