//! The workloads. Each reads and checks every response, and yields nanoseconds for each request.

use std::{
    fmt::Debug,
    future::poll_fn,
    pin::pin,
    task::{Context, Poll, Waker},
};

use bytes::Bytes;
use harness::{
    Sampler,
    drive::{self, Task, measure_nanoseconds},
    wait::Wait,
};
use http::{Request, Response, StatusCode};
use http_body::Body;
use tower::Service;

use crate::{
    backend::{Backend, ResponseShape},
    requests::Requests,
};

/// A service over the [`Backend`].
pub trait Stack: Clone + 'static {
    type Body: Body<Data = Bytes, Error: Debug>;
    type Error: Debug;
    type Future: Future<Output = Result<Response<Self::Body>, Self::Error>>;

    fn send(&mut self, request: Request<axum::body::Body>) -> Self::Future;
}

impl<S, B> Stack for S
where
    S: Service<Request<axum::body::Body>, Response = Response<B>, Error: Debug> + Clone + 'static,
    B: Body<Data = Bytes, Error: Debug>,
{
    type Body = B;
    type Error = S::Error;
    type Future = S::Future;

    fn send(&mut self, request: Request<axum::body::Body>) -> S::Future {
        let readiness = self.poll_ready(&mut Context::from_waker(Waker::noop()));
        assert!(matches!(readiness, Poll::Ready(Ok(()))), "the backend is always ready");
        self.call(request)
    }
}

/// Reads a whole response as hyper does, checks it, and returns which call made it, modulo 256.
///
/// It yields between frames, as a socket makes a reader do, so a herd reads in step.
pub async fn read_response<B>(response: Response<B>, size: usize) -> u8
where
    B: Body<Data = Bytes, Error: Debug>,
{
    let (head, body) = response.into_parts();
    assert!(head.status == StatusCode::OK && head.headers.len() >= 3, "{head:?}");
    drop(head);
    let mut body = pin!(body);
    let (mut received_size, mut call) = (0, None);
    while let Some(frame) = poll_fn(|cx| body.as_mut().poll_frame(cx)).await {
        let data = frame.unwrap().into_data().expect("the backend sends no trailers");
        call = call.or(data.first().copied());
        received_size += data.len();
        if body.is_end_stream() {
            break;
        }
        Wait::ONCE.await;
    }
    assert_eq!(received_size, size);
    call.expect("the body is not empty")
}

/// Sends a request and reads its response, in one future that holds one stage at a time.
async fn fetch_response(
    stack: &mut impl Stack,
    request: Request<axum::body::Body>,
    size: usize,
) -> u8 {
    let response = stack.send(request).await.unwrap();
    read_response(response, size).await
}

/// Requests, and the backend's response to them.
#[derive(Clone)]
pub struct Traffic {
    pub requests: Requests,
    pub response_shape: ResponseShape,
}

impl From<Requests> for Traffic {
    fn from(requests: Requests) -> Self {
        Self { requests, response_shape: ResponseShape::SMALL }
    }
}

/// How requests arrive, and how many calls they must cause.
#[derive(Clone, Copy)]
pub enum Shape {
    /// One after another, each with a call that is pending once.
    Alone,
    /// One after another, after one for each path. None may cause a call.
    Hits,
    /// All at once. The first `calls` make a call, and the rest share the last of these.
    Herd { callers: usize, calls: usize },
}

impl Shape {
    /// A herd that shares one call.
    pub fn herd(callers: usize) -> Self {
        Self::Herd { callers, calls: 1 }
    }

    /// The same arrivals, with a call for each.
    pub fn to_unshared(self) -> Self {
        match self {
            Self::Alone | Self::Hits => Self::Alone,
            Self::Herd { callers, .. } => Self::Herd { callers, calls: callers },
        }
    }
}

impl Traffic {
    /// The backend with nothing around it.
    pub fn create_bare_sampler(&self, shape: Shape) -> Sampler {
        self.create_sampler(shape.to_unshared(), |backend| backend)
    }

    pub fn create_sampler<S: Stack>(
        &self,
        shape: Shape,
        wrap: impl FnOnce(Backend) -> S,
    ) -> Sampler {
        let wait = if matches!(shape, Shape::Herd { .. }) { Wait::GATE } else { Wait::ONCE };
        let backend = Backend::new(self.response_shape, wait);
        let run = Run { stack: wrap(backend.clone()), backend, requests: self.requests.clone() };
        match shape {
            Shape::Alone => run.measure_lone_calls(),
            Shape::Hits => run.measure_hits(),
            Shape::Herd { callers, calls } => run.measure_herd(callers, calls),
        }
    }
}

struct Run<S> {
    stack: S,
    backend: Backend,
    requests: Requests,
}

impl<S: Stack> Run<S> {
    /// Requests each path once, and expects the responses of the calls from number `first` on.
    fn request_each_path(&mut self, task: &Task, first: usize) -> usize {
        let (size, paths) =
            (self.backend.get_response_shape().get_size(), self.requests.get_path_count());
        for (call, request) in (first..first + paths).zip(self.requests.cycle()) {
            assert_eq!(
                task.run_to_completion(fetch_response(&mut self.stack, request, size)),
                call as u8
            );
        }
        assert_eq!(self.backend.get_call_count(), first + paths);
        paths
    }

    fn measure_lone_calls(mut self) -> Sampler {
        let (runtime, task) = (drive::create_runtime(), Task::default());
        Box::new(move |time| {
            measure_nanoseconds(&runtime, time, async || {
                self.request_each_path(&task, self.backend.get_call_count())
            })
        })
    }

    fn measure_hits(mut self) -> Sampler {
        let (runtime, task) = (drive::create_runtime(), Task::default());
        let size = self.backend.get_response_shape().get_size();
        runtime.block_on(async {
            for request in self.requests.cycle().take(self.requests.get_path_count()) {
                fetch_response(&mut self.stack, request, size).await;
            }
        });
        Box::new(move |time| {
            measure_nanoseconds(&runtime, time, async || self.request_each_path(&task, 0))
        })
    }

    fn measure_herd(self, callers: usize, calls: usize) -> Sampler {
        let (runtime, herd) = (drive::create_runtime(), drive::Herd::new(callers));
        let Self { stack, backend, requests } = self;
        let mut stacks = vec![stack; callers];
        let size = backend.get_response_shape().get_size();
        Box::new(move |time| {
            measure_nanoseconds(&runtime, time, async || {
                let first = backend.get_call_count();
                let sent = (stacks.iter_mut().zip(requests.cycle()))
                    .map(|(stack, request)| fetch_response(stack, request, size));
                let check = |caller: usize, call| {
                    assert_eq!(call, (first + caller.min(calls - 1)) as u8);
                };
                herd.start_calls(sent).complete_calls(check).await;
                assert_eq!(backend.get_call_count(), first + calls);
                callers
            })
        })
    }
}
