//! A panic unwinds in one caller, and nobody hangs.

use std::{
    future::Ready,
    hash::{Hash, Hasher},
    panic::AssertUnwindSafe,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    task::{Context, Poll, ready},
};

use futures_util::{FutureExt, TryFutureExt, future::BoxFuture};
use tokio::{join, time::sleep};
use tower::{Layer, Service, ServiceExt, service_fn};
use tower_coalesce::{Cause, Counter, Gauge, Group, Handle, generic};

use super::fixture::{
    Backend, CallFuture, CallResult, KEY, MockBehavior::*, MockError, RequestOutcome::*,
    count_outcomes, ms, run_scenario, subjects,
};

#[test]
fn one_follower_calls_again_after_a_panic() {
    run_scenario(subjects!(), async |fixture| {
        fixture.backend.set_script([Panics(100), Succeeds(100)]);
        let (leader, callers) = (fixture.send_request(0), fixture.send_concurrent_requests(10));
        assert_eq!(leader.await, (Panic, 100));
        assert_eq!(callers.await, [((Success(2), 200), 100)]);
        assert_eq!(fixture.subject.get_count(Counter::Takeovers), 1);
    });
}

#[test]
fn second_panic_is_final_and_the_next_request_starts_a_new_flight() {
    run_scenario(subjects!(), async |fixture| {
        fixture.backend.set_script([Panics(100), Panics(100), Succeeds(100)]);
        let (_leader, callers) = (fixture.send_request(0), fixture.send_concurrent_requests(10));
        assert_eq!(callers.await, [((Panic, 200), 1), ((Rejected(Cause::Lost), 200), 99)]);
        assert_eq!(fixture.send_request(210).await, (Success(3), 310));
    });
}

#[test]
fn failure_after_a_panic_is_final() {
    run_scenario(subjects!(), async |fixture| {
        fixture.backend.set_script([Panics(100), Fails(100)]);
        let (_leader, callers) = (fixture.send_request(0), fixture.send_concurrent_requests(10));
        assert_eq!(callers.await, [((Failure(2), 200), 100)]);
    });
}

#[test]
fn panic_after_a_hand_over_unwinds_in_no_follower() {
    run_scenario(subjects!(), async |fixture| {
        fixture.backend.set_script([Panics(100), Succeeds(100)]);
        let (_leader, callers) =
            (fixture.send_and_cancel(0, 30), fixture.send_concurrent_requests(10));
        assert_eq!(callers.await, [((Success(2), 200), 100)]);
    });
}

#[test]
fn followers_are_notified_of_a_panic_while_the_leader_is_kept() {
    run_scenario(subjects!(), async |fixture| {
        fixture.backend.set_script([Panics(100), Succeeds(100)]);
        let (mut leader, follower) = (fixture.create_request(KEY), fixture.send_request(10));
        assert!(AssertUnwindSafe(&mut leader).catch_unwind().await.is_err());
        assert_eq!(follower.await, (Success(2), 200));
    });
}

#[test]
fn panic_in_the_closure_or_in_call_frees_the_key() {
    run_scenario(subjects!(), async |fixture| {
        fixture.backend.set_script([Succeeds(100), Panics(100), Succeeds(100)]);
        let send_panicking_request = |at| {
            let request = fixture
                .subject
                .run_request(KEY, || -> Ready<_> { panic!("the call cannot start") });
            fixture.backend.spawn_request(at, request)
        };
        assert_eq!(
            join!(send_panicking_request(0), fixture.send_request(10)),
            ((Panic, 0), (Success(1), 110))
        );
        // The same, as the call that replaces one that panicked.
        assert_eq!(
            join!(fixture.send_request(200), send_panicking_request(210)),
            ((Panic, 300), (Panic, 300))
        );
        assert_eq!(fixture.send_request(310).await, (Success(3), 410));
    });
}

/// Panics as many times as it has been armed.
#[derive(Clone, Default)]
struct PanicTrigger(Arc<AtomicUsize>);

impl PanicTrigger {
    fn arm_trigger(&self, count: usize) {
        self.0.store(count, Relaxed);
    }

    fn panic_if_armed(&self) {
        let is_armed =
            self.0.try_update(Relaxed, Relaxed, |remaining| remaining.checked_sub(1)).is_ok();
        assert!(!is_armed, "the trigger is armed");
    }
}

/// A service that takes 50 ms to become ready, and then panics if its trigger is armed.
struct SlowReadyService(Backend, PanicTrigger, Option<BoxFuture<'static, ()>>);

impl Clone for SlowReadyService {
    fn clone(&self) -> Self {
        Self(self.0.clone(), self.1.clone(), None)
    }
}

impl Service<()> for SlowReadyService {
    type Response = usize;
    type Error = MockError;
    type Future = CallFuture;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), MockError>> {
        ready!(self.2.get_or_insert_with(|| sleep(ms(50)).boxed()).poll_unpin(cx));
        self.1.panic_if_armed();
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, (): ()) -> CallFuture {
        self.0.call()
    }
}

#[tokio::test(start_paused = true)]
async fn one_follower_calls_again_after_a_panic_in_poll_ready() {
    let (backend, trigger) = (Backend::new(), PanicTrigger::default());
    trigger.arm_trigger(1);
    let inner = SlowReadyService(backend.clone(), trigger, None);
    let service = generic::CoalesceLayer::new(|(): &()| Some(())).layer(inner);
    let callers = [0, 10, 20].map(|at| backend.spawn_request(at, service.clone().oneshot(())));
    assert_eq!(count_outcomes(callers).await, [((Panic, 50), 1), ((Success(1), 200), 2)]);
}

#[derive(Clone, Default)]
struct PanicTriggers {
    hash: PanicTrigger,
    eq: PanicTrigger,
    clone: PanicTrigger,
}

struct Key(PanicTriggers);

impl Hash for Key {
    fn hash<H: Hasher>(&self, _: &mut H) {
        self.0.hash.panic_if_armed();
    }
}

impl PartialEq for Key {
    fn eq(&self, _: &Self) -> bool {
        self.0.eq.panic_if_armed();
        true
    }
}

impl Eq for Key {}

struct Value(usize, PanicTriggers);

impl Clone for Value {
    fn clone(&self) -> Self {
        self.1.clone.panic_if_armed();
        Self(self.0, self.1.clone())
    }
}

/// A front end whose keys and values panic on demand.
struct PanickingFixture {
    backend: Backend,
    triggers: PanicTriggers,
    handle: Handle<Key>,
    request: Box<dyn Fn() -> BoxFuture<'static, CallResult>>,
}

impl PanickingFixture {
    fn with_group() -> Self {
        let group = Group::new();
        Self::new(group.handle(), move |key, call| {
            let group = group.clone();
            async move { group.run(key, || call).await }.boxed()
        })
    }

    fn with_layer() -> Self {
        let layer = generic::CoalesceLayer::new(|(key, _): &(Key, _)| Some(Key(key.0.clone())));
        let service = layer.layer(service_fn(|(_, call): (Key, LazyCall)| call));
        Self::new(layer.handle(), move |key, call| service.clone().oneshot((key, call)).boxed())
    }

    fn new(handle: Handle<Key>, send: impl Fn(Key, LazyCall) -> ResponseFuture + 'static) -> Self {
        let (backend, triggers) = (Backend::new(), PanicTriggers::default());
        let parts = (backend.clone(), triggers.clone());
        let request = move || {
            let (backend, triggers) = parts.clone();
            let key = Key(triggers.clone());
            let call = async move { Ok(Value(backend.call().await?, triggers)) };
            send(key, call.boxed()).map_ok(|value| value.0).boxed()
        };
        Self { backend, triggers, handle, request: Box::new(request) }
    }

    fn send_request(&self, at: u64) -> BoxFuture<'static, super::fixture::TimedOutcome> {
        self.backend.spawn_request(at, (self.request)())
    }

    async fn run_with_each_subject(scenario: impl AsyncFn(&Self)) {
        for create_fixture in [Self::with_group, Self::with_layer] {
            let fixture = create_fixture();
            tokio::time::timeout(ms(1_000), scenario(&fixture)).await.expect("a caller hangs");
            let snapshot = fixture.handle.snapshot();
            assert_eq!([Gauge::Flights, Gauge::Waiters].map(|it| snapshot.gauge(it)), [0, 0]);
        }
    }
}

type LazyCall = BoxFuture<'static, Result<Value, MockError>>;
type ResponseFuture = BoxFuture<'static, Result<Value, tower_coalesce::Error<MockError>>>;

#[tokio::test(start_paused = true)]
async fn panic_in_hash_or_eq_affects_only_its_caller() {
    for arm_one in [
        |triggers: &PanicTriggers| triggers.hash.arm_trigger(1),
        |triggers: &PanicTriggers| triggers.eq.arm_trigger(1),
    ] {
        PanickingFixture::run_with_each_subject(async |fixture| {
            let (a, b, c, next) = (
                fixture.send_request(0),
                fixture.send_request(10),
                fixture.send_request(20),
                fixture.send_request(110),
            );
            fixture.backend.sleep_until(5).await;
            arm_one(&fixture.triggers);
            assert_eq!(join!(a, b, c), ((Success(1), 100), (Panic, 10), (Success(1), 100)));
            assert_eq!(next.await, (Success(2), 210));
        })
        .await;
    }
}

#[tokio::test(start_paused = true)]
async fn panic_in_the_leaders_clone_has_one_follower_call_again() {
    PanickingFixture::run_with_each_subject(async |fixture| {
        fixture.triggers.clone.arm_trigger(1);
        let callers = [0, 10, 20].map(|at| fixture.send_request(at));
        assert_eq!(count_outcomes(callers).await, [((Panic, 100), 1), ((Success(2), 200), 2)]);
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn clone_that_always_panics_blocks_no_caller() {
    PanickingFixture::run_with_each_subject(async |fixture| {
        fixture.triggers.clone.arm_trigger(usize::MAX);
        let callers = [0, 10, 20, 30].map(|at| fixture.send_request(at));
        let lost = Rejected(Cause::Lost);
        assert_eq!(
            count_outcomes(callers).await,
            [((Panic, 100), 1), ((Panic, 200), 1), ((lost, 200), 2)]
        );
        // A value that nobody shares is moved.
        assert_eq!(fixture.send_request(210).await, (Success(3), 310));
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn panic_in_a_followers_clone_affects_only_that_follower() {
    PanickingFixture::run_with_each_subject(async |fixture| {
        let followers = count_outcomes([10, 20, 30].map(|at| fixture.send_request(at)));
        assert_eq!((fixture.request)().await, Ok(1));
        fixture.triggers.clone.arm_trigger(1);
        assert_eq!(followers.await, [((Panic, 100), 1), ((Success(1), 100), 2)]);
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn value_is_not_cloned_for_followers_that_have_left() {
    PanickingFixture::run_with_each_subject(async |fixture| {
        fixture.triggers.clone.arm_trigger(usize::MAX);
        let leader = fixture.send_request(0);
        fixture.backend.sleep_until(10).await;
        assert_eq!((fixture.request)().now_or_never(), None);
        assert_eq!(leader.await, (Success(1), 100));
    })
    .await;
}
