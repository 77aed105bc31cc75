//! `classify_failures`, and the accessors of the generic service.

use tokio::join;
use tower::{Layer, ServiceExt, service_fn};
use tower_coalesce::{Cause, CircuitBreaker, generic};

use super::*;

const NOT_FOUND: Result<u64, u64> = Err(404);
const THROTTLED: Result<u64, u64> = Ok(429);

fn is_failure(result: Result<&u64, &u64>) -> bool {
    matches!(result, Ok(429) | Err(500..))
}

fn create_group() -> NumberGroup {
    NumberGroup::new().classify_failures(is_failure)
}

/// Checks that three times `NOT_FOUND` leaves the breaker closed, and twice `THROTTLED` opens it.
async fn check_breaker(call: impl AsyncFn(Result<u64, u64>) -> Result<u64, Error<u64>>) {
    for _ in 0..3 {
        assert_eq!(call(NOT_FOUND).await, Err(Error::Inner(404.into())));
    }
    assert_eq!([call(THROTTLED).await, call(THROTTLED).await], [Ok(429), Ok(429)]);
    assert_eq!(call(Ok(1)).await, Err(Error::Layer(Cause::CircuitOpen)));
}

#[tokio::test(start_paused = true)]
async fn classification_decides_what_opens_the_breaker_and_is_counted() {
    let breaker = || CircuitBreaker::default().opens_at(2, 2);
    let group = create_group().circuit_breaker(breaker());
    check_breaker(async |result| run_static(&group, result).await.result).await;
    assert_eq!(get_count(&group, Counter::Failures), 2);

    let layer = generic::CoalesceLayer::new(|_: &Result<u64, u64>| Some(()))
        .classify_failures(is_failure)
        .circuit_breaker(breaker());
    let service = layer.layer(service_fn(load_value));
    check_breaker(async |result| service.clone().oneshot(result).await).await;
    assert_eq!(layer.handle().snapshot().count(Counter::Failures), 2);
}

#[tokio::test(start_paused = true)]
async fn only_a_failure_waits_for_a_hedge() {
    for (first, expected) in [(NOT_FOUND, Err(Error::Inner(404.into()))), (THROTTLED, Ok(1))] {
        let group = create_group().hedge(ms(30), 2);
        let (leader, hedge) = join!(run_static(&group, first), run_static(&group, Ok(1)));
        assert_eq!([&leader.result, &hedge.result], [&expected; 2]);
    }
}

#[tokio::test(start_paused = true)]
async fn only_a_failure_delays_the_next_call() {
    for (first, expected_millis) in [(NOT_FOUND, 100), (THROTTLED, 600)] {
        let group = create_group().hold_failures(ms(500));
        run_static(&group, first).await;
        assert_eq!(run_between(0, ms(9_000), run_static(&group, Ok(1))).await.1, expected_millis);
    }
}

#[cfg(feature = "cache")]
#[tokio::test(start_paused = true)]
async fn stale_value_replaces_only_a_failure() {
    let cache = tower_coalesce::cache::Cache::for_values(1 << 20, ms(10), |_| 0);
    let group = create_group().cache(cache.stale_if_error(ms(60_000)));
    let run_later = async |result| {
        sleep(ms(5_000)).await;
        run_static(&group, result).await.result
    };
    assert_eq!(run_later(Ok(1)).await, Ok(1));
    assert_eq!(run_later(THROTTLED).await, Ok(1));
    assert_eq!(run_later(NOT_FOUND).await, Err(Error::Inner(404.into())));
    // `NOT_FOUND` has removed the value, and `THROTTLED` is not stored.
    assert_eq!(run_later(THROTTLED).await, Ok(429));
    assert_eq!(group.get_value("key"), None);
}

#[tokio::test(start_paused = true)]
async fn generic_service_exposes_its_inner_service() {
    let add = |addend: u64| service_fn(move |value: u64| load_value(Ok(value + addend)));
    let mut service = generic::CoalesceLayer::new(|value: &u64| Some(*value)).layer(add(1));
    assert_eq!(service.get_ref().oneshot(10).await, Ok(11));
    *service.get_mut() = add(2);
    assert_eq!(service.into_inner().oneshot(10).await, Ok(12));
}
