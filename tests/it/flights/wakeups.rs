//! Waiting costs no CPU.

use std::{
    future::poll_fn,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

use futures_util::{FutureExt, future::BoxFuture};
use tokio::time::{sleep, timeout};
use tower_coalesce::LeaderDrop;

use super::fixture::{
    CallResult, Fixture, KEY, MockBehavior::*, RequestOutcome::*, count_outcomes, ms, run_scenario,
    subjects,
};

/// A request whose polls are added to `poll_count`.
fn count_polls(fixture: &Fixture, poll_count: &Arc<AtomicUsize>) -> BoxFuture<'static, CallResult> {
    let (mut request, poll_count) = (fixture.create_request(KEY), poll_count.clone());
    Box::pin(poll_fn(move |cx| {
        poll_count.fetch_add(1, Relaxed);
        request.poll_unpin(cx)
    }))
}

#[test]
fn followers_are_polled_twice_however_often_the_call_wakes() {
    // After a hand-over, the one follower that adopts the call is polled with it.
    for (leader_timeout, expected) in [(20_000, 100), (30, 99)] {
        run_scenario(subjects!(), async |fixture| {
            let leader = fixture.subject.run_request(KEY, || async {
                for _ in 0..1_000 {
                    sleep(ms(10)).await;
                }
                Ok(1)
            });
            let polls: [_; 100] = std::array::from_fn(|_| Arc::default());
            let callers = count_outcomes(
                polls
                    .iter()
                    .map(|polls| fixture.backend.spawn_request(10, count_polls(&fixture, polls))),
            );
            let _ = timeout(ms(leader_timeout), leader).await;
            assert_eq!(callers.await, [((Success(1), 10_000), 100)]);
            assert_eq!(polls.iter().filter(|polls| polls.load(Relaxed) == 2).count(), expected);
        });
    }
}

#[test]
fn lone_leader_is_woken_only_by_its_call_and_spawns_nothing() {
    run_scenario(subjects!(), async |fixture| {
        fixture.backend.set_script([Succeeds(60_000)]);
        let polls = Arc::default();
        let leader = fixture.backend.spawn_request(0, count_polls(&fixture, &polls));
        fixture.backend.sleep_until(100).await;
        assert_eq!(tokio::runtime::Handle::current().metrics().num_alive_tasks(), 1);
        assert_eq!(leader.await, (Success(1), 60_000));
        assert_eq!(polls.load(Relaxed), 2);
    });
}

#[test]
fn follower_that_moves_to_another_task_is_woken_there() {
    run_scenario(subjects!(), async |fixture| {
        let _leader = fixture.send_request(0);
        fixture.backend.sleep_until(10).await;
        assert_eq!(
            fixture.backend.spawn_request(20, fixture.start_request().await).await,
            (Success(1), 100)
        );
    });
}

#[test]
fn lone_leader_that_moves_to_another_task_spawns_nothing() {
    run_scenario(subjects!(), async |fixture| {
        let leader = fixture.backend.spawn_request(10, fixture.start_request().await);
        fixture.backend.sleep_until(20).await;
        assert_eq!(tokio::runtime::Handle::current().metrics().num_alive_tasks(), 1);
        assert_eq!(leader.await, (Success(1), 100));
    });
}

#[test]
fn callers_that_time_out_in_turn_cost_a_constant_number_of_polls_each() {
    const CALLER_COUNT: u64 = 4_000;
    for action in [LeaderDrop::Restart, LeaderDrop::HandOver] {
        // The call moves once if the oldest caller leaves first, and every time if the newest does.
        for is_newest_first in [false, true] {
            run_scenario(subjects!(on_leader_drop(action)), async |fixture| {
                fixture.backend.set_script([Hangs]);
                let poll_count = Arc::default();
                let callers = (0..CALLER_COUNT).map(|index| {
                    let rank =
                        if is_newest_first && index > 0 { CALLER_COUNT - index } else { index };
                    let request = timeout(ms(1 + rank), count_polls(&fixture, &poll_count));
                    fixture.backend.spawn_request(
                        0,
                        request.map(|result| result.map_or(Cancelled, Into::into)),
                    )
                });
                count_outcomes(callers).await;
                let poll_count = poll_count.load(Relaxed) as u64;
                assert!(poll_count <= 4 * CALLER_COUNT, "{poll_count} polls");
            });
        }
    }
}
