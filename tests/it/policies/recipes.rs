//! Policies that another crate supplies, placed inside the flight.

use backon::{ExponentialBuilder, Retryable};
use futures_util::{FutureExt, future::BoxFuture};
use tower::{
    Service, ServiceBuilder, ServiceExt,
    retry::{
        Policy,
        backoff::{Backoff, ExponentialBackoff, ExponentialBackoffMaker, MakeBackoff},
    },
    util::rng::HasherRng,
};
use tower_coalesce::{Group, generic};

use crate::flights::fixture::{
    Backend, KEY, MockBehavior, MockBehavior::*, RequestOutcome, RequestOutcome::*, TimedOutcome,
    count_outcomes, ms,
};

/// Checks that a hundred callers, each made by `send_request`, share one call and its two retries, which
/// back off by 100 and 200 ms plus a jitter of at most as much again.
async fn check_retries<A>(stack: impl Fn(Backend) -> A)
where
    A: Fn() -> BoxFuture<'static, TimedOutcome>,
{
    let recovers: (&[MockBehavior], RequestOutcome) =
        (&[Fails(0), Fails(0), Succeeds(0)], Success(3));
    for (script, outcome) in [recovers, (&[Fails(0)], Failure(3))] {
        let backend = Backend::new();
        backend.set_script(script);
        let send_request = stack(backend.clone());
        let outcomes = count_outcomes((0..100).map(|_| send_request())).await;
        let [0, second, third] = backend.get_start_times()[..] else {
            panic!("the calls began at {:?}", backend.get_start_times());
        };
        assert!((100..=201).contains(&second) && (200..=401).contains(&(third - second)));
        assert_eq!(outcomes, [((outcome, third), 100)]);
    }
}

#[derive(Clone)]
struct RetryErrors {
    left: u32,
    backoff: ExponentialBackoff,
}

impl<Req: Clone, T, E> Policy<Req, T, E> for RetryErrors {
    type Future = <ExponentialBackoff as Backoff>::Future;

    fn retry(&mut self, _: &mut Req, result: &mut Result<T, E>) -> Option<Self::Future> {
        self.left = self.left.checked_sub(1).filter(|_| result.is_err())?;
        Some(self.backoff.next_backoff())
    }

    fn clone_request(&mut self, request: &Req) -> Option<Req> {
        Some(request.clone())
    }
}

#[tokio::test(start_paused = true)]
async fn tower_retry_inside_the_layer_retries_once_for_all() {
    check_retries(|backend| {
        let mut maker =
            ExponentialBackoffMaker::new(ms(100), ms(1_000), 0.5, HasherRng::default()).unwrap();
        let inner = backend.clone();
        let service = ServiceBuilder::new()
            .layer(generic::CoalesceLayer::new(|&key: &u32| Some(key)))
            .retry(RetryErrors { left: 2, backoff: maker.make_backoff() })
            .service_fn(move |_| inner.call());
        move || backend.spawn_request(0, service.clone().oneshot(KEY))
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn backon_inside_the_closure_retries_once_for_all() {
    check_retries(|backend| {
        let group = Group::new();
        let backoff =
            ExponentialBuilder::new().with_min_delay(ms(100)).with_max_times(2).with_jitter();
        move || {
            let (group, inner) = (group.clone(), backend.clone());
            let call = move || (move || inner.call()).retry(backoff);
            backend.spawn_request(0, async move { group.run(KEY, call).await })
        }
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn rate_limit_behind_a_buffer_is_spent_on_flights_only() {
    let backend = Backend::new();
    let inner = backend.clone();
    let mut service = ServiceBuilder::new()
        .layer(generic::CoalesceLayer::new(|&key: &u32| Some(key)))
        .buffer(1)
        .rate_limit(1, ms(1_000))
        .service_fn(move |_| inner.call());
    let mut callers = Vec::new();
    for key in [0, 1, 2].repeat(100) {
        let result = service.ready().await.unwrap().call(key);
        callers
            .push(backend.spawn_request(key.into(), result.map(|result| Success(result.unwrap()))));
    }
    let outcomes = [(Success(1), 100), (Success(2), 1_100), (Success(3), 2_100)];
    assert_eq!(count_outcomes(callers).await, outcomes.map(|outcome| (outcome, 100)));
    assert_eq!(backend.get_start_times(), [0, 1_000, 2_000]);
}
