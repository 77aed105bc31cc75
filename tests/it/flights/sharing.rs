//! Who shares a call, and what they get from it.

use std::{
    error::Error as _,
    hash::{Hash, Hasher},
};

use futures_util::future::join_all;
use tokio::{join, time::error::Elapsed};
use tower::{BoxError, Layer, ServiceExt, service_fn};
use tower_coalesce::{Bypass, Counter, Error, Group, generic};

use super::fixture::{
    Backend, KEY, MockBehavior::*, MockError, RequestOutcome::*, ms, run_scenario, subjects,
};

#[test]
fn concurrent_callers_share_one_call() {
    run_scenario(subjects!(), async |fixture| {
        let (leader, callers) = (fixture.send_request(0), fixture.send_concurrent_requests(10));
        fixture.backend.sleep_until(50).await;
        assert_eq!(fixture.subject.read_gauges(), (1, 100));
        assert_eq!(leader.await, (Success(1), 100));
        assert_eq!(callers.await, [((Success(1), 100), 100)]);
        assert_eq!(fixture.backend.get_start_times(), [0]);
        let counters = [Counter::Requests, Counter::Calls, Counter::Followers];
        assert_eq!(counters.map(|counter| fixture.subject.get_count(counter)), [101, 1, 100]);
    });
}

#[test]
fn different_keys_run_concurrently() {
    run_scenario(subjects!(), async |fixture| {
        let outcomes = join!(
            fixture.send_request_for(1, 0),
            fixture.send_request_for(2, 10),
            fixture.send_request_for(1, 20)
        );
        assert_eq!(outcomes, ((Success(1), 100), (Success(2), 110), (Success(1), 100)));
    });
}

#[test]
fn flight_is_closed_before_anyone_sees_its_result() {
    run_scenario(subjects!(), async |fixture| {
        let send_twice = |at| {
            let (first, second) = (fixture.create_request(KEY), fixture.create_request(KEY));
            fixture.backend.spawn_request(at, async {
                assert_eq!(first.await, Ok(1));
                second.await
            })
        };
        assert_eq!(join!(send_twice(0), send_twice(10)), ((Success(2), 200), (Success(2), 200)));
    });
}

#[test]
fn forgotten_flight_does_not_remove_its_successor() {
    run_scenario(subjects!(), async |fixture| {
        fixture.backend.set_script([Succeeds(100), Succeeds(170)]);
        let (a, b, c) =
            (fixture.send_request(0), fixture.send_request(30), fixture.send_request(120));
        fixture.backend.sleep_until(20).await;
        fixture.subject.handle.forget(&KEY);
        assert_eq!(join!(a, b, c), ((Success(1), 100), (Success(2), 200), (Success(2), 200)));
        assert_eq!(fixture.backend.get_start_times(), [0, 30]);
    });
}

#[tokio::test(start_paused = true)]
async fn group_forgets_a_key() {
    let (group, backend) = (Group::<String, _, _>::new(), Backend::new());
    let send_request = || group.run("tea".to_owned(), || backend.call());
    let after_forget = async {
        backend.sleep_until(10).await;
        group.forget(&"tea".into());
        send_request().await
    };
    assert_eq!(join!(send_request(), after_forget), (Ok(1), Ok(2)));
}

#[tokio::test(start_paused = true)]
async fn keys_with_equal_hashes_stay_apart() {
    #[derive(PartialEq, Eq)]
    struct Colliding(usize);

    impl Hash for Colliding {
        fn hash<H: Hasher>(&self, _: &mut H) {}
    }

    let (group, backend) = (Group::new(), Backend::new());
    let send_request = |key| group.run(Colliding(key), || backend.call());
    assert_eq!(join_all([1, 2, 3, 2, 1].map(send_request)).await, [1, 2, 3, 2, 1].map(Ok));

    let layer = generic::CoalesceLayer::new(|&key: &usize| Some(Colliding(key)));
    let service = layer.layer(service_fn(move |_| backend.call()));
    let send_request = |key| service.clone().oneshot(key);
    assert_eq!(join_all([4, 5, 6, 5, 4].map(send_request)).await, [4, 5, 6, 5, 4].map(Ok));
}

#[test]
fn error_reaches_every_waiter_and_the_next_request_calls_again() {
    run_scenario(subjects!(), async |fixture| {
        fixture.backend.set_script([Fails(100), Succeeds(100)]);
        let (leader, callers, next) = (
            fixture.send_request(0),
            fixture.send_concurrent_requests(10),
            fixture.send_request(101),
        );
        assert_eq!(leader.await, (Failure(1), 100));
        assert_eq!(callers.await, [((Failure(1), 100), 100)]);
        assert_eq!(next.await, (Success(2), 201));
        assert_eq!(fixture.subject.get_count(Counter::Failures), 1);
        assert_eq!(fixture.subject.get_count(Counter::FollowerFailures), 100);
    });
}

#[test]
fn shared_error_leads_to_the_original() {
    run_scenario(subjects!(), async |fixture| {
        fixture.backend.set_script([Fails(100)]);
        for result in join_all([fixture.create_request(KEY), fixture.create_request(KEY)]).await {
            assert_eq!(result.unwrap_err().source().unwrap().downcast_ref(), Some(&MockError(1)));
        }
    });
}

#[test]
fn caller_that_shared_with_nobody_owns_its_error() {
    run_scenario(subjects!(), async |fixture| {
        fixture.backend.set_script([Fails(100)]);
        let follower = fixture.send_and_cancel(10, 20);
        assert_eq!(fixture.create_request(KEY).await.unwrap_err().into_inner(), Ok(MockError(1)));
        assert_eq!(follower.await, (Cancelled, 20));
        assert_eq!(fixture.create_request(KEY).await.unwrap_err().into_inner(), Ok(MockError(2)));
    });
}

#[tokio::test(start_paused = true)]
async fn boxed_error_keeps_its_type_alone_and_its_source_when_shared() {
    let times_out = service_fn(|()| async {
        Ok::<(), BoxError>(tokio::time::timeout(ms(100), std::future::pending()).await?)
    });
    let service =
        generic::CoalesceLayer::new(|(): &()| Some(())).layer(times_out).map_err(Error::into_boxed);
    let send_request = || service.clone().oneshot(());

    assert!(send_request().await.unwrap_err().is::<Elapsed>());
    let (leader, _follower) = join!(send_request(), send_request());
    assert!(leader.unwrap_err().source().unwrap().is::<Elapsed>());
}

#[tokio::test(start_paused = true)]
async fn request_without_a_key_passes_through() {
    let backend = Backend::new();
    let layer = generic::CoalesceLayer::new(|(): &()| None::<u32>);
    let service = layer.layer(service_fn(move |()| backend.call()));
    assert_eq!(join!(service.clone().oneshot(()), service.oneshot(())), (Ok(1), Ok(2)));
    assert_eq!(layer.handle().snapshot().bypassed(Bypass::NoKey), 2);
}

/// The results when `layer` wraps two services and both are called at once.
async fn call_two_services(layer: generic::CoalesceLayer<(), ()>) -> (usize, usize) {
    let backend = Backend::new();
    let inner = service_fn(move |()| backend.call());
    let (a, b) = join!(layer.layer(inner.clone()).oneshot(()), layer.layer(inner).oneshot(()));
    (a.unwrap(), b.unwrap())
}

#[tokio::test(start_paused = true)]
async fn one_layer_keeps_two_services_apart() {
    assert_eq!(call_two_services(generic::CoalesceLayer::new(|()| Some(()))).await, (1, 2));
}

#[tokio::test(start_paused = true)]
async fn services_share_flights_on_request() {
    let layer = generic::CoalesceLayer::new(|()| Some(())).share_across_services();
    assert_eq!(call_two_services(layer).await, (1, 1));
}
