//! Only a request that is forwarded uses the inner service's capacity.

use std::{
    sync::Arc,
    task::{Context, Poll, Waker},
};

use futures_util::future::join_all;
use tokio::{join, time::timeout};
use tower::{Layer, Service, ServiceExt, limit::ConcurrencyLimit, service_fn, util::ServiceFn};
use tower_coalesce::generic::{Coalesce, CoalesceLayer};

use super::fixture::{Backend, CallFuture, RequestOutcome::*, count_outcomes, ms};

type Limited<F> = Coalesce<ConcurrencyLimit<ServiceFn<F>>, char, char>;

fn create_limited_service(
    backend: &Backend,
    limit: usize,
) -> Limited<impl Fn(char) -> CallFuture + Clone + use<>> {
    let backend = backend.clone();
    let inner = ConcurrencyLimit::new(service_fn(move |_| backend.call()), limit);
    CoalesceLayer::new(|&key| Some(key)).layer(inner)
}

#[tokio::test(start_paused = true)]
async fn followers_hold_no_capacity() {
    let backend = Backend::new();
    let service = create_limited_service(&backend, 2);
    let mut clones = vec![service.clone(); 100];
    let mut callers = Vec::new();
    for clone in &mut clones {
        callers.push(backend.spawn_request(0, clone.ready().await.unwrap().call('x')));
    }
    assert_eq!(backend.spawn_request(10, service.oneshot('y')).await, (Success(2), 110));
    assert_eq!(count_outcomes(callers).await, [((Success(1), 100), 100)]);
    assert_eq!(backend.get_start_times(), [0, 10]);
}

#[tokio::test(start_paused = true)]
async fn layer_is_ready_while_the_inner_service_is_full() {
    let backend = Backend::new();
    let mut service = create_limited_service(&backend, 1);
    let _busy = backend.spawn_request(0, service.clone().oneshot('x'));
    backend.sleep_until(10).await;
    assert_eq!(service.poll_ready(&mut Context::from_waker(Waker::noop())), Poll::Ready(Ok(())));
    assert_eq!(backend.spawn_request(10, service.call('y')).await, (Success(2), 200));
}

#[tokio::test(start_paused = true)]
async fn follower_is_served_when_the_leader_leaves_while_waiting_for_readiness() {
    let backend = Backend::new();
    let service = create_limited_service(&backend, 1);
    let send_request = |key, at| backend.spawn_request(at, service.clone().oneshot(key));
    let (busy, follower) = (send_request('y', 0), send_request('x', 20));
    backend.sleep_until(10).await;
    timeout(ms(20), service.clone().oneshot('x')).await.unwrap_err();
    assert_eq!(join!(busy, follower), ((Success(1), 100), (Success(2), 200)));
    assert_eq!(backend.get_start_times(), [0, 100]);
}

#[tokio::test(start_paused = true)]
async fn load_shedding_inside_sheds_flights_and_not_followers() {
    let backend = Backend::new();
    let service = tower::ServiceBuilder::new()
        .layer(CoalesceLayer::new(|&key: &char| Some(key)))
        .load_shed()
        .concurrency_limit(1)
        .service_fn(move |_| backend.call());
    let results = join_all(['x', 'x', 'y', 'x'].map(|key| service.clone().oneshot(key))).await;
    let is_overloaded =
        |error: Arc<tower::BoxError>| error.is::<tower::load_shed::error::Overloaded>();
    let outcomes = results.into_iter().map(|result| {
        result.map_err(
            |error| matches!(error, tower_coalesce::Error::Inner(it) if is_overloaded(it.clone())),
        )
    });
    assert_eq!(outcomes.collect::<Vec<_>>(), [Ok(1), Ok(1), Err(true), Ok(1)]);
}
