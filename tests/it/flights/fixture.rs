//! Runs one scenario through both front ends for values, against a scripted backend.
//!
//! Times are milliseconds since the scenario began. Calls are numbered from 1, and each succeeds or
//! fails with its own number, so a result shows which call it came from.

use std::{
    fmt, future,
    sync::{Arc, Mutex, MutexGuard},
    time::Duration,
};

use futures_util::{
    FutureExt,
    future::{BoxFuture, join_all},
    poll,
};
use tokio::{
    runtime,
    time::{Instant, sleep, sleep_until, timeout, timeout_at},
};
use tower::{Layer, ServiceExt, service_fn};
use tower_coalesce::{Cause, Counter, Error, Gauge, Group, Handle, generic};

pub(crate) const KEY: u32 = 7;

pub(crate) const fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

/// The backend's error. It is not `Clone`.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct MockError(pub(crate) usize);

impl fmt::Display for MockError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "call {} failed", self.0)
    }
}

impl std::error::Error for MockError {}

pub(crate) type CallFuture = BoxFuture<'static, Result<usize, MockError>>;
pub(crate) type CallResult = Result<usize, Error<MockError>>;

/// What a call does, and after how long.
#[derive(Clone, Copy)]
pub(crate) enum MockBehavior {
    Succeeds(u64),
    Fails(u64),
    Panics(u64),
    Hangs,
}

/// How a request ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum RequestOutcome {
    Success(usize),
    Failure(usize),
    Rejected(Cause),
    Panic,
    /// The caller was dropped first.
    Cancelled,
}

impl From<CallResult> for RequestOutcome {
    fn from(result: CallResult) -> Self {
        match result {
            Ok(call) => Self::Success(call),
            Err(Error::Layer(cause)) => Self::Rejected(cause),
            Err(error) => Self::Failure(error.inner().expect("the error is the call's").0),
        }
    }
}

/// How a request ended, and when.
pub(crate) type TimedOutcome = (RequestOutcome, u64);

#[derive(Clone)]
pub(crate) struct Backend {
    started_at: Instant,
    log: Arc<Mutex<CallLog>>,
}

#[derive(Default)]
struct CallLog {
    script: Vec<MockBehavior>,
    start_times: Vec<u64>,
    cancellations: Vec<(usize, u64)>,
    running_count: usize,
    peak_concurrency: usize,
}

impl Backend {
    /// Its calls succeed after 100 ms, until a script says otherwise.
    pub(crate) fn new() -> Self {
        let log = CallLog { script: vec![MockBehavior::Succeeds(100)], ..CallLog::default() };
        Self { started_at: Instant::now(), log: Arc::new(Mutex::new(log)) }
    }

    /// Sets the behavior of each call. The last one repeats.
    pub(crate) fn set_script(&self, behaviors: impl Into<Vec<MockBehavior>>) {
        self.lock_log().script = behaviors.into();
    }

    pub(crate) fn call(&self) -> CallFuture {
        let mut log = self.lock_log();
        log.start_times.push(self.get_elapsed_ms());
        log.running_count += 1;
        log.peak_concurrency = log.peak_concurrency.max(log.running_count);
        let number = log.start_times.len();
        let behavior = log.script[number.min(log.script.len()) - 1];
        let running = MockCall { backend: self.clone(), number, has_ended: false };
        running.execute_behavior(behavior).boxed()
    }

    /// When each call began.
    pub(crate) fn get_start_times(&self) -> Vec<u64> {
        self.lock_log().start_times.clone()
    }

    /// The calls that were dropped before their end, and when.
    pub(crate) fn get_cancellations(&self) -> Vec<(usize, u64)> {
        let mut cancellations = self.lock_log().cancellations.clone();
        cancellations.sort_unstable();
        cancellations
    }

    /// The most calls that ran at once.
    pub(crate) fn get_peak_concurrency(&self) -> usize {
        self.lock_log().peak_concurrency
    }

    pub(crate) fn get_elapsed_ms(&self) -> u64 {
        self.started_at.elapsed().as_millis() as u64
    }

    pub(crate) async fn sleep_until(&self, time: u64) {
        sleep_until(self.started_at + ms(time)).await;
    }

    /// Polls `request` from `at` on, in a task of its own.
    pub(crate) fn spawn_request<R>(&self, at: u64, request: R) -> BoxFuture<'static, TimedOutcome>
    where
        R: Future<Output: Into<RequestOutcome>> + Send + 'static,
    {
        let backend = self.clone();
        let task = tokio::spawn(async move {
            backend.sleep_until(at).await;
            let outcome = std::panic::AssertUnwindSafe(request).catch_unwind().await;
            (outcome.map_or(RequestOutcome::Panic, Into::into), backend.get_elapsed_ms())
        });
        task.map(|outcome| outcome.expect("the task catches its panics")).boxed()
    }

    fn lock_log(&self) -> MutexGuard<'_, CallLog> {
        self.log.lock().unwrap()
    }
}

struct MockCall {
    backend: Backend,
    number: usize,
    has_ended: bool,
}

impl MockCall {
    async fn execute_behavior(mut self, behavior: MockBehavior) -> Result<usize, MockError> {
        match behavior {
            MockBehavior::Succeeds(0) | MockBehavior::Fails(0) => {}
            MockBehavior::Succeeds(after)
            | MockBehavior::Fails(after)
            | MockBehavior::Panics(after) => sleep(ms(after)).await,
            MockBehavior::Hangs => future::pending().await,
        }
        self.has_ended = true;
        match behavior {
            MockBehavior::Succeeds(_) => Ok(self.number),
            MockBehavior::Fails(_) => Err(MockError(self.number)),
            _ => panic!("call {} panics, as scripted", self.number),
        }
    }
}

impl Drop for MockCall {
    fn drop(&mut self) {
        let mut log = self.backend.lock_log();
        log.running_count -= 1;
        if !self.has_ended {
            log.cancellations.push((self.number, self.backend.get_elapsed_ms()));
        }
    }
}

/// The generic layer's request: a key, and what the inner service is to do.
pub(crate) struct MockRequest {
    pub(crate) key: u32,
    make_call: Box<dyn FnOnce() -> CallFuture + Send>,
}

/// Either front end, behind one signature.
#[derive(Clone)]
pub(crate) struct Subject {
    pub(crate) name: &'static str,
    pub(crate) handle: Handle<u32>,
    send: Arc<dyn Fn(MockRequest) -> BoxFuture<'static, CallResult> + Send + Sync>,
}

impl Subject {
    pub(crate) fn from_group(group: Group<u32, usize, MockError>) -> Self {
        let handle = group.handle();
        let send = move |request: MockRequest| {
            let group = group.clone();
            async move { group.run(request.key, request.make_call).await }.boxed()
        };
        Self { name: "Group", handle, send: Arc::new(send) }
    }

    pub(crate) fn from_generic_layer(layer: generic::CoalesceLayer<u32, MockRequest>) -> Self {
        let service = layer.layer(service_fn(|request: MockRequest| (request.make_call)()));
        let send = move |request| service.clone().oneshot(request).boxed();
        Self { name: "generic", handle: layer.handle(), send: Arc::new(send) }
    }

    /// A request that does `make_call` if it has to make the call.
    pub(crate) fn run_request<W>(
        &self,
        key: u32,
        make_call: impl FnOnce() -> W + Send + 'static,
    ) -> BoxFuture<'static, CallResult>
    where
        W: Future<Output = Result<usize, MockError>> + Send + 'static,
    {
        (self.send)(MockRequest { key, make_call: Box::new(|| make_call().boxed()) })
    }

    pub(crate) fn get_count(&self, counter: Counter) -> u64 {
        self.handle.snapshot().count(counter)
    }

    /// The gauges of flights and of waiters.
    pub(crate) fn read_gauges(&self) -> (u64, u64) {
        let snapshot = self.handle.snapshot();
        (snapshot.gauge(Gauge::Flights), snapshot.gauge(Gauge::Waiters))
    }
}

/// Both front ends, with the same settings.
macro_rules! subjects {
    ($($setting:ident($($argument:expr),*)),*) => {{
        use $crate::flights::fixture::{Subject, MockRequest};
        let layer = tower_coalesce::generic::CoalesceLayer::new(|request: &MockRequest| Some(request.key));
        [
            Subject::from_group(tower_coalesce::Group::new()$(.$setting($($argument),*))*),
            Subject::from_generic_layer(layer$(.$setting($($argument),*))*),
        ]
    }};
}
pub(crate) use subjects;

#[derive(Clone)]
pub(crate) struct Fixture {
    pub(crate) subject: Subject,
    pub(crate) backend: Backend,
}

impl Fixture {
    /// A request for the backend, not yet polled.
    pub(crate) fn create_request(&self, key: u32) -> BoxFuture<'static, CallResult> {
        let backend = self.backend.clone();
        self.subject.run_request(key, move || backend.call())
    }

    /// A request that is polled once, now, and then only if the test does so.
    pub(crate) async fn start_request(&self) -> BoxFuture<'static, CallResult> {
        let mut request = self.create_request(KEY);
        assert!(poll!(&mut request).is_pending());
        request
    }

    pub(crate) fn send_request(&self, at: u64) -> BoxFuture<'static, TimedOutcome> {
        self.send_request_for(KEY, at)
    }

    pub(crate) fn send_request_for(&self, key: u32, at: u64) -> BoxFuture<'static, TimedOutcome> {
        self.backend.spawn_request(at, self.create_request(key))
    }

    /// A caller that is dropped at `cancel_at`.
    pub(crate) fn send_and_cancel(
        &self,
        at: u64,
        cancel_at: u64,
    ) -> BoxFuture<'static, TimedOutcome> {
        let request = timeout_at(self.backend.started_at + ms(cancel_at), self.create_request(KEY));
        self.backend.spawn_request(
            at,
            request.map(|result| result.map_or(RequestOutcome::Cancelled, RequestOutcome::from)),
        )
    }

    /// 100 concurrent callers.
    pub(crate) fn send_concurrent_requests(
        &self,
        at: u64,
    ) -> BoxFuture<'static, Vec<(TimedOutcome, usize)>> {
        count_outcomes((0..100).map(|_| self.send_request(at)))
    }
}

/// How many callers had each outcome, earliest first, and at equal times the rarest first.
pub(crate) fn count_outcomes(
    callers: impl IntoIterator<Item = BoxFuture<'static, TimedOutcome>>,
) -> BoxFuture<'static, Vec<(TimedOutcome, usize)>> {
    let count = |outcomes: Vec<TimedOutcome>| {
        let mut counts: Vec<(TimedOutcome, usize)> = Vec::new();
        for outcome in outcomes {
            match counts.iter_mut().find(|(seen, _)| *seen == outcome) {
                Some((_, count)) => *count += 1,
                None => counts.push((outcome, 1)),
            }
        }
        counts.sort_by_key(|&((_, time), count)| (time, count));
        counts
    };
    join_all(callers).map(count).boxed()
}

/// Runs `scenario` through each front end on a paused clock, and checks that it leaks no
/// flight, waiter, call or task.
pub(crate) fn run_scenario(subjects: [Subject; 2], scenario: impl AsyncFn(Fixture)) {
    for subject in subjects {
        println!("through {}", subject.name);
        let runtime = runtime::Builder::new_current_thread()
            .enable_time()
            .start_paused(true)
            .build()
            .unwrap();
        runtime.block_on(async {
            let fixture = Fixture { subject, backend: Backend::new() };
            timeout(ms(3_600_000), scenario(fixture.clone())).await.expect("a caller hangs");
            sleep(ms(1)).await;
            assert_eq!(fixture.subject.read_gauges(), (0, 0), "flights and waiters have leaked");
            assert_eq!(fixture.backend.lock_log().running_count, 0, "calls have leaked");
            sleep(ms(1_000)).await;
            assert_eq!(runtime.metrics().num_alive_tasks(), 0, "tasks have leaked");
        });
    }
}
