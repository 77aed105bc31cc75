//! Many threads on few keys, with callers that leave and calls that fail or panic.

use std::{
    panic::{AssertUnwindSafe, resume_unwind},
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
};

use futures_util::{FutureExt, future::try_join_all};
use tokio::{task::yield_now, time::timeout};
use tower_coalesce::{AfterWait, Cause, Counter, LeaderDrop};

use super::fixture::{MockError, RequestOutcome, Subject, ms, subjects};

const KEY_COUNT: usize = 3;
const CALLER_COUNT: u64 = 16;
const REQUEST_COUNT: u64 = 500;

#[derive(Clone, Copy, PartialEq)]
enum Freshness {
    AfterForget,
    Strict,
}

async fn yield_times(times: u8) {
    for _ in 0..times {
        yield_now().await;
    }
}

/// Each call reads a version of its key. A caller that raises the version must not get an older
/// one, and no caller may get another key's.
async fn run_caller(
    subject: Subject,
    versions: Arc<[AtomicUsize; KEY_COUNT]>,
    seed: u64,
    freshness: Freshness,
) {
    let mut random = fastrand::Rng::with_seed(seed);
    for _ in 0..REQUEST_COUNT {
        let key = random.usize(..KEY_COUNT);
        let mut min_version = 0;
        if random.u8(..10) == 0 {
            min_version = versions[key].fetch_add(1, SeqCst) + 1;
            if freshness == Freshness::AfterForget {
                subject.handle.forget(&(key as u32));
            }
        }
        let (versions, length, behavior) = (versions.clone(), random.u8(..6), random.u8(..20));
        let request = subject.run_request(key as u32, move || async move {
            let read = versions[key].load(SeqCst) * KEY_COUNT + key;
            yield_times(length).await;
            match behavior {
                0 => resume_unwind(Box::new("a panic that prints nothing")),
                1 => Err(MockError(read)),
                _ => Ok(read),
            }
        });
        let outcome = tokio::select! {
            result = AssertUnwindSafe(request).catch_unwind() => result.map_or(RequestOutcome::Panic, RequestOutcome::from),
            () = yield_times(random.u8(..6)), if random.u8(..4) == 0 => RequestOutcome::Cancelled,
        };
        match outcome {
            RequestOutcome::Success(read) | RequestOutcome::Failure(read) => {
                assert_eq!(read % KEY_COUNT, key, "another key's result");
                assert!(read / KEY_COUNT >= min_version, "a stale result");
            }
            RequestOutcome::Panic => assert_eq!(behavior, 0, "another caller's panic"),
            RequestOutcome::Rejected(cause) => {
                assert!(matches!(cause, Cause::Lost | Cause::WaitTimeout))
            }
            RequestOutcome::Cancelled => {}
        }
    }
}

async fn run_stress_test(subjects: [Subject; 2], freshness: Freshness) {
    for subject in subjects {
        let versions = Arc::default();
        let callers = (0..CALLER_COUNT).map(|seed| {
            tokio::spawn(run_caller(subject.clone(), Arc::clone(&versions), seed, freshness))
        });
        let all = async {
            try_join_all(callers).await.unwrap();
            subject.handle.drain().await;
            while subject.read_gauges() != (0, 0) {
                yield_now().await;
            }
        };
        // Shorter than the wait for an extra call, which would hide a lost wake-up.
        timeout(ms(25_000), all).await.expect("a caller or a flight is stuck");
        assert!(subject.get_count(Counter::Followers) > 0, "nobody shared");
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 4)]
async fn default_settings_pass_under_load() {
    run_stress_test(subjects!(), Freshness::AfterForget).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 4)]
async fn restarts_and_hedges_pass_under_load() {
    let subjects = subjects!(on_leader_drop(LeaderDrop::Restart), hedge(ms(1), 2));
    run_stress_test(subjects, Freshness::AfterForget).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 4)]
async fn abandoned_calls_and_holds_pass_under_load() {
    let subjects = subjects!(finish_abandoned(ms(60_000)), hold_failures(ms(1)));
    run_stress_test(subjects, Freshness::AfterForget).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 4)]
async fn strict_freshness_passes_under_load() {
    run_stress_test(subjects!(strict_freshness()), Freshness::Strict).await;
    let with_max_wait =
        subjects!(strict_freshness(), max_wait(ms(0), AfterWait::Call { max_calls: 2 }));
    run_stress_test(with_max_wait, Freshness::Strict).await;
}
