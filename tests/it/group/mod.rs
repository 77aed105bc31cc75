//! What only `Group` and the generic layer have.

mod borrowed;
mod errors;
mod failures;

use std::time::Duration;

use futures_util::{FutureExt, future::LocalBoxFuture};
use tokio::time::{Instant, sleep, timeout};
use tower_coalesce::{Counter, Error, Group, Outcome};

use crate::http_layer::support::{get_elapsed_millis, ms};

type NumberGroup = Group<String, u64, u64>;

/// Returns `result` after 100 ms.
async fn load_value(result: Result<u64, u64>) -> Result<u64, u64> {
    sleep(ms(100)).await;
    result
}

/// Calls `run` with the key `key`.
fn run_static(
    group: &NumberGroup,
    result: Result<u64, u64>,
) -> LocalBoxFuture<'_, Outcome<u64, u64>> {
    group.run("key".to_owned(), move || load_value(result)).with_outcome().boxed_local()
}

/// Polls `future` from `start` ms, and drops it after `duration`. Also returns when it ended, in ms.
async fn run_between<T>(
    start: u64,
    duration: Duration,
    future: impl Future<Output = T>,
) -> (Option<T>, u64) {
    let started = Instant::now();
    sleep(ms(start)).await;
    (timeout(duration, future).await.ok(), get_elapsed_millis(started))
}

fn get_count(group: &NumberGroup, counter: Counter) -> u64 {
    group.handle().snapshot().count(counter)
}
