//! Calls that send a request to their own layer.

use futures_util::future::BoxFuture;
use tokio::{join, time::sleep};
use tower_coalesce::Bypass;

use super::fixture::{CallResult, Fixture, KEY, RequestOutcome::*, ms, run_scenario, subjects};

/// A request whose call takes 20 ms and then returns the result of `inner`.
fn create_nested_request(
    fixture: &Fixture,
    key: u32,
    inner: BoxFuture<'static, CallResult>,
) -> BoxFuture<'static, CallResult> {
    fixture.subject.run_request(key, || async {
        sleep(ms(20)).await;
        Ok(inner.await.unwrap())
    })
}

#[test]
fn call_that_requests_its_own_key_passes_through() {
    run_scenario(subjects!(), async |fixture| {
        let leader = fixture
            .backend
            .spawn_request(0, create_nested_request(&fixture, KEY, fixture.create_request(KEY)));
        assert_eq!(fixture.send_concurrent_requests(10).await, [((Success(1), 120), 100)]);
        assert_eq!(leader.await, (Success(1), 120));
        assert_eq!(fixture.subject.handle.snapshot().bypassed(Bypass::Reentrant), 1);
    });
}

#[test]
fn call_that_was_handed_over_passes_through_too() {
    run_scenario(subjects!(), async |fixture| {
        let (leader, callers) = (
            create_nested_request(&fixture, KEY, fixture.create_request(KEY)),
            fixture.send_concurrent_requests(10),
        );
        tokio::time::timeout(ms(15), leader).await.unwrap_err();
        assert_eq!(callers.await, [((Success(1), 120), 100)]);
    });
}

#[test]
fn call_does_not_queue_behind_itself_under_strict_freshness() {
    run_scenario(subjects!(strict_freshness()), async |fixture| {
        let leader = fixture
            .backend
            .spawn_request(0, create_nested_request(&fixture, KEY, fixture.create_request(KEY)));
        assert_eq!(join!(leader, fixture.send_request(10)), ((Success(1), 120), (Success(2), 220)));
    });
}

#[test]
fn call_that_returns_to_its_key_by_way_of_another_passes_through() {
    run_scenario(subjects!(), async |fixture| {
        let cycle = create_nested_request(
            &fixture,
            1,
            create_nested_request(&fixture, 2, fixture.create_request(1)),
        );
        assert_eq!(fixture.backend.spawn_request(0, cycle).await, (Success(1), 140));
    });
}

#[test]
fn call_that_requests_another_key_shares_as_usual() {
    run_scenario(subjects!(), async |fixture| {
        let outer = fixture
            .backend
            .spawn_request(0, create_nested_request(&fixture, 1, fixture.create_request(2)));
        assert_eq!(
            join!(outer, fixture.send_request_for(2, 10)),
            ((Success(1), 110), (Success(1), 110))
        );
    });
}

#[test]
fn cycle_across_tasks_ends_with_an_extra_call() {
    run_scenario(subjects!(), async |fixture| {
        let a = fixture
            .backend
            .spawn_request(0, create_nested_request(&fixture, 1, fixture.create_request(2)));
        let b = fixture
            .backend
            .spawn_request(10, create_nested_request(&fixture, 2, fixture.create_request(1)));
        assert_eq!(join!(a, b), ((Success(1), 30_120), (Success(1), 30_120)));
    });
}
