//! Writes never raise a key's concurrent calls above two.

use std::{
    assert_matches,
    convert::Infallible,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

use futures_util::future::{BoxFuture, join_all, try_join_all};
use http::{Method, Request, Response};
use tokio::{join, time::sleep};
use tower::{Layer, ServiceExt, service_fn};
use tower_coalesce::{Bypass, CoalesceLayer};

use crate::flights::fixture::{
    Backend, Fixture, KEY, MockBehavior::*, RequestOutcome::*, TimedOutcome, ms, run_scenario,
    subjects,
};

/// A caller that invalidates the key at `at`, and then reads it.
fn write_and_read(fixture: &Fixture, at: u64) -> BoxFuture<'static, TimedOutcome> {
    let (handle, request) = (fixture.subject.handle.clone(), fixture.create_request(KEY));
    fixture.backend.spawn_request(at, async move {
        handle.forget(&KEY);
        request.await
    })
}

#[test]
fn later_readers_share_a_call_that_starts_when_either_running_call_ends() {
    for (script, start) in [([100, 200], 100), ([200, 50], 60)] {
        run_scenario(subjects!(), async |fixture| {
            fixture.backend.set_script([Succeeds(script[0]), Succeeds(script[1]), Succeeds(10)]);
            let [first, second, third, fourth] =
                [0, 10, 20, 30].map(|at| write_and_read(&fixture, at));
            let expected = (Success(3), start + 10);
            assert_eq!(join!(third, fourth), (expected, expected));
            assert_eq!(
                join!(first, second),
                ((Success(1), script[0]), (Success(2), 10 + script[1]))
            );
            assert_eq!(fixture.backend.get_peak_concurrency(), 2);
        });
    }
}

#[test]
fn slow_call_still_counts_after_its_successor_has_ended() {
    run_scenario(subjects!(), async |fixture| {
        fixture.backend.set_script([Succeeds(1_000), Succeeds(50)]);
        let [slow, .., last] = [0, 10, 100, 110].map(|at| write_and_read(&fixture, at));
        assert_eq!(join!(slow, last), ((Success(1), 1_000), (Success(4), 200)));
        assert_eq!(fixture.backend.get_peak_concurrency(), 2);
    });
}

#[test]
fn two_hung_calls_delay_readers_only_once() {
    run_scenario(subjects!(), async |fixture| {
        fixture.backend.set_script([Hangs, Hangs, Succeeds(100)]);
        let _first = fixture.send_and_cancel(0, 60_000);
        fixture.backend.sleep_until(5).await;
        fixture.subject.handle.forget(&KEY);
        let second = fixture.send_and_cancel(10, 60_000);
        assert_eq!(write_and_read(&fixture, 20).await, (Success(3), 30_120));
        assert_eq!(write_and_read(&fixture, 31_000).await, (Success(4), 31_100));
        assert_eq!(second.await, (Cancelled, 60_000));
    });
}

#[test]
fn slow_calls_under_writes_get_one_extra_call_per_key_every_30_seconds() {
    for (duration, expected) in [(10_000, 2), (90_000, 4), (300_000, 11)] {
        run_scenario(subjects!(), async |fixture| {
            fixture.backend.set_script([Succeeds(duration)]);
            let readers = (0..400).map(|second| write_and_read(&fixture, second * 1_000));
            join_all(readers).await;
            assert_eq!(fixture.backend.get_peak_concurrency(), expected);
        });
    }
}

#[test]
fn follower_of_a_superseded_hung_call_gets_an_extra_call_under_steady_writes() {
    run_scenario(subjects!(), async |fixture| {
        fixture.backend.set_script([Hangs, Succeeds(100)]);
        let (_leader, follower) = (fixture.send_request(0), fixture.send_request(10));
        join_all((1..1_000).map(|index| write_and_read(&fixture, index * 40))).await;
        assert_matches!(follower.await, (Success(_), 30_110));
    });
}

#[test]
fn reader_does_not_wait_for_calls_that_are_no_longer_polled() {
    run_scenario(subjects!(), async |fixture| {
        let _first = fixture.start_request().await;
        fixture.subject.handle.forget(&KEY);
        let _second = fixture.start_request().await;
        assert_eq!(write_and_read(&fixture, 10).await, (Success(3), 1_600));
    });
}

#[test]
fn hedges_count_towards_the_limit() {
    run_scenario(subjects!(hedge(ms(50), 2)), async |fixture| {
        fixture.backend.set_script([Succeeds(500)]);
        let readers = (0..100).flat_map(|index| {
            [write_and_read(&fixture, index * 70), fixture.send_request(index * 70 + 1)]
        });
        join_all(readers).await;
        assert_eq!(fixture.backend.get_peak_concurrency(), 2);
    });
}

#[test]
fn call_does_not_queue_behind_its_own_superseded_flight() {
    run_scenario(subjects!(), async |fixture| {
        let (handle, inner) = (fixture.subject.handle.clone(), fixture.create_request(KEY));
        let outer = fixture.subject.run_request(KEY, || async move {
            sleep(ms(20)).await;
            handle.forget(&KEY);
            Ok(inner.await.unwrap())
        });
        let outcomes = join!(fixture.backend.spawn_request(0, outer), write_and_read(&fixture, 10));
        assert_eq!(outcomes, ((Success(2), 120), (Success(1), 110)));
        assert_eq!(fixture.subject.handle.snapshot().bypassed(Bypass::Reentrant), 1);
    });
}

#[tokio::test(start_paused = true)]
async fn slow_get_under_writes_with_one_api_key_runs_twice_at_once_and_is_never_stale() {
    let (backend, version) = (Backend::new(), Arc::new(AtomicUsize::new(0)));
    backend.set_script([Succeeds(2_000)]);
    let state = (backend.clone(), version.clone());
    let inner = service_fn(move |request: Request<String>| {
        let (backend, version) = state.clone();
        async move {
            let response = Response::builder().header("x-version", version.load(Relaxed));
            match *request.method() {
                Method::GET => drop(backend.call().await),
                _ => drop(version.fetch_add(1, Relaxed)),
            }
            Ok::<_, Infallible>(response.body(String::new()).unwrap())
        }
    });
    let service = CoalesceLayer::new(|_| Some(())).layer(inner);
    let requests = (0..10_000).map(|index| {
        let (service, backend, version) = (service.clone(), backend.clone(), version.clone());
        tokio::spawn(async move {
            backend.sleep_until(index).await;
            let request =
                if index % 20 == 19 { Request::post("/events") } else { Request::get("/report") };
            let request = request.header("x-api-key", "secret").body(String::new()).unwrap();
            let expected = version.load(Relaxed);
            let response = service.oneshot(request).await.unwrap();
            let actual: usize = response.headers()["x-version"].to_str().unwrap().parse().unwrap();
            assert!(actual >= expected, "request {index} read version {actual} after {expected}");
        })
    });
    try_join_all(requests).await.unwrap();
    assert_eq!((backend.get_peak_concurrency(), backend.get_start_times().len()), (2, 11));
}
