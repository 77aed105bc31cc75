//! All three front ends behind one signature, each with a scripted backend of its own.

use std::convert::Infallible;

use bytes::Bytes;
use futures_util::{FutureExt, future::BoxFuture};
use http::{Request, Response, StatusCode};
use http_body_util::Empty;
use tokio::task::JoinHandle;
use tower::{Layer, ServiceExt, service_fn};
use tower_coalesce::{CoalesceLayer, Group, Handle, generic};

use super::probe::{Probe, SeriesId};
use crate::flights::fixture::{Backend, MockError};

pub(super) type HttpLayer<K> = CoalesceLayer<K, Empty<Bytes>>;

pub(super) struct Subject {
    pub(super) name: &'static str,
    pub(super) backend: Backend,
    pub(super) handle: Handle<u32>,
    send: Box<dyn Fn(u32) -> BoxFuture<'static, ()>>,
}

/// The three front ends with the same settings, named for their kind and reporting to `$probe`.
macro_rules! subjects {
    ($probe:expr $(, $setting:ident($($argument:expr),*))*) => {{
        use $crate::telemetry::{subjects::{Subject, HttpLayer}, probe::with_exporters};
        let group = tower_coalesce::Group::new();
        let generic = tower_coalesce::generic::CoalesceLayer::new(|key: &u32| Some(*key));
        let http = HttpLayer::new(|request| request.extensions().get::<u32>().copied());
        [
            Subject::from_group(with_exporters!($probe, group$(.$setting($($argument),*))*)),
            Subject::from_generic_layer(with_exporters!($probe, generic$(.$setting($($argument),*))*)),
            Subject::from_http_layer(with_exporters!($probe, http$(.$setting($($argument),*))*)),
        ]
    }};
}
pub(super) use subjects;

impl Subject {
    fn new<F: Future + Send + 'static>(
        name: &'static str,
        handle: Handle<u32>,
        backend: Backend,
        send: impl Fn(u32) -> F + 'static,
    ) -> Self {
        Self { name, backend, handle, send: Box::new(move |key| send(key).map(drop).boxed()) }
    }

    pub(super) fn from_group(group: Group<u32, usize, MockError>) -> Self {
        let (group, backend) = (group.name("group"), Backend::new());
        Self::new("group", group.handle(), backend.clone(), move |key| {
            let (group, backend) = (group.clone(), backend.clone());
            async move { group.run(key, move || backend.call()).await }
        })
    }

    pub(super) fn from_generic_layer(layer: generic::CoalesceLayer<u32, u32>) -> Self {
        let (layer, backend) = (layer.name("generic"), Backend::new());
        let inner = backend.clone();
        let service = layer.layer(service_fn(move |_| inner.call()));
        Self::new("generic", layer.handle(), backend, move |key| service.clone().oneshot(key))
    }

    pub(super) fn from_http_layer(layer: HttpLayer<u32>) -> Self {
        let (layer, backend) = (layer.name("http"), Backend::new());
        let inner = backend.clone();
        let service = layer.layer(service_fn(move |_| {
            inner.call().map(|result| {
                let status = result.map_or(StatusCode::BAD_GATEWAY, |_| StatusCode::OK);
                let response = Response::builder().status(status).body(Empty::<Bytes>::new());
                Ok::<_, Infallible>(response.unwrap())
            })
        }));
        Self::new("http", layer.handle(), backend, move |key| {
            service.clone().oneshot(Request::builder().extension(key).body(Empty::new()).unwrap())
        })
    }

    /// A request that is not yet polled.
    pub(super) fn create_request(&self, key: u32) -> BoxFuture<'static, ()> {
        (self.send)(key)
    }

    /// Callers in tasks of their own, the first of which is the leader.
    pub(super) fn spawn_callers(&self, key: u32, count: usize) -> Vec<JoinHandle<()>> {
        (0..count).map(|_| tokio::spawn(self.create_request(key))).collect()
    }

    /// Runs `count` callers at once, until each returns or panics.
    pub(super) async fn send_concurrent_requests(&self, count: usize) {
        futures_util::future::join_all(self.spawn_callers(1, count)).await;
    }

    #[track_caller]
    pub(super) fn assert_values(&self, probe: &Probe, metrics: &[(SeriesId, u64)]) {
        for &(metric, value) in metrics {
            probe.assert_value(self.name, &self.handle, metric, value);
        }
    }
}

/// Sends `requests` at once to a service that responds after 100 ms with these headers.
pub(super) async fn send_requests<K: std::hash::Hash + Eq + Send + 'static>(
    layer: &HttpLayer<K>,
    requests: impl IntoIterator<Item = http::request::Builder>,
    headers: &'static [(&str, &str)],
) {
    let service = layer.layer(service_fn(move |_| async move {
        tokio::time::sleep(crate::flights::fixture::ms(100)).await;
        let head = headers.iter().fold(Response::builder(), |head, it| head.header(it.0, it.1));
        Ok::<_, Infallible>(head.body(Empty::<Bytes>::new()).unwrap())
    }));
    let send =
        |head: http::request::Builder| service.clone().oneshot(head.body(Empty::new()).unwrap());
    futures_util::future::join_all(requests.into_iter().map(send)).await;
}
