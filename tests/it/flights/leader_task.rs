//! Where a call runs, and what happens when that task stops polling it.

use std::sync::{Arc, Mutex};

use tokio::{join, task, time::sleep};
use tracing::{Instrument, Span, info_span};

use super::fixture::{
    Fixture, KEY, MockBehavior::*, RequestOutcome::*, TimedOutcome, ms, run_scenario, subjects,
};

tokio::task_local! {
    static USER: &'static str;
}

/// The task, task-local and span that a call sees.
#[derive(Clone, Debug, PartialEq)]
struct TaskContext {
    task: task::Id,
    user: Option<&'static str>,
    span: Option<task::Id>,
}

/// Where the call is at its start and at its end, and the tasks of the leader and the follower.
async fn trace_call(fixture: &Fixture, leader_cancel_at: u64) -> (Vec<TaskContext>, [task::Id; 2]) {
    let _subscriber = tracing::subscriber::set_default(tracing_subscriber::registry());
    let contexts = Arc::new(Mutex::new(Vec::new()));
    let callers = Arc::new(Mutex::new(Vec::<(task::Id, Span)>::new()));
    let send_request = |user, at, leaves| {
        let (contexts, known_callers, callers) =
            (contexts.clone(), callers.clone(), callers.clone());
        let record_context = move || {
            let known_callers = known_callers.lock().unwrap();
            let owner = known_callers.iter().find(|(_, span)| span.id() == Span::current().id());
            let (user, span) = (USER.try_get().ok(), owner.map(|(task, _)| *task));
            contexts.lock().unwrap().push(TaskContext { task: task::id(), user, span });
        };
        let request = fixture.subject.run_request(KEY, || async move {
            record_context();
            sleep(ms(100)).await;
            record_context();
            Ok(1)
        });
        let caller = async move {
            callers.lock().unwrap().push((task::id(), Span::current()));
            tokio::time::timeout(ms(leaves), request).await.map_or(Cancelled, Into::into)
        };
        fixture.backend.spawn_request(at, USER.scope(user, caller).instrument(info_span!("caller")))
    };
    let (_, follower): (_, TimedOutcome) =
        join!(send_request("leader", 0, leader_cancel_at), send_request("other", 10, 500));
    assert_eq!(follower, (Success(1), 100));
    let (contexts, callers) = (contexts.lock().unwrap(), callers.lock().unwrap());
    (contexts.clone(), [callers[0].0, callers[1].0])
}

#[test]
fn call_runs_in_the_leaders_task_and_span() {
    run_scenario(subjects!(), async |fixture| {
        let (contexts, [leader, _]) = trace_call(&fixture, 500).await;
        let expected = TaskContext { task: leader, user: Some("leader"), span: Some(leader) };
        assert_eq!(contexts, [expected.clone(), expected]);
    });
}

#[test]
fn handed_over_call_runs_in_a_followers_task_with_its_task_locals() {
    run_scenario(subjects!(), async |fixture| {
        let (contexts, [_, follower]) = trace_call(&fixture, 30).await;
        assert_eq!((contexts[1].task, contexts[1].user), (follower, Some("other")));
        // It has a span of its own, which the followers link to.
        assert_ne!(contexts[1].span, Some(follower));
    });
}

#[test]
fn followers_are_served_when_the_leader_is_no_longer_polled() {
    run_scenario(subjects!(), async |fixture| {
        let leader = fixture.start_request().await;
        assert_eq!(fixture.send_concurrent_requests(10).await, [((Success(2), 1_610), 100)]);
        assert_eq!(fixture.send_request(2_000).await, (Success(3), 2_100));
        assert_eq!(leader.await, Ok(2));
    });
}

#[test]
fn leader_that_stops_being_polled_after_a_while_is_noticed() {
    run_scenario(subjects!(), async |fixture| {
        fixture.backend.set_script([Succeeds(6_000), Succeeds(100)]);
        let (mut leader, callers) =
            (fixture.create_request(KEY), fixture.send_concurrent_requests(10));
        tokio::time::timeout(ms(5_000), &mut leader).await.unwrap_err();
        assert_eq!(callers.await, [((Success(2), 6_110), 100)]);
    });
}

#[test]
fn stalled_leader_that_resumes_can_still_finish_first() {
    run_scenario(subjects!(), async |fixture| {
        fixture.backend.set_script([Succeeds(100), Hangs]);
        let leader = fixture.backend.spawn_request(2_000, fixture.start_request().await);
        assert_eq!(fixture.send_concurrent_requests(10).await, [((Success(1), 2_000), 100)]);
        assert_eq!(leader.await, (Success(1), 2_000));
        assert_eq!(fixture.backend.get_cancellations(), [(2, 2_000)]);
    });
}

#[test]
fn leader_that_moves_to_another_task_is_still_probed_there() {
    run_scenario(subjects!(), async |fixture| {
        fixture.backend.set_script([Succeeds(10_000)]);
        let _leader = fixture.backend.spawn_request(5, fixture.start_request().await);
        assert_eq!(fixture.send_concurrent_requests(10).await, [((Success(1), 10_000), 100)]);
        assert_eq!(fixture.backend.get_start_times(), [0]);
    });
}
