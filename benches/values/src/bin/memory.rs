//! The memory that `Group`, the generic layer and their peers use.
//!
//! This is a program of its own because counting allocations would distort the timings.

use std::{alloc::System, time::Duration};

use harness::{
    Bench, Entry, Goal, Role,
    drive::{self, Herd, Task},
    wait::Wait,
};
use stats_alloc::{INSTRUMENTED_SYSTEM, StatsAlloc};
use tokio::task::{coop::unconstrained, yield_now};
use values::{
    contenders::{Contender, Request, Visitor, visit_all},
    workloads::{Alone, create_number_keys},
};

#[global_allocator]
static HEAP: &StatsAlloc<System> = &INSTRUMENTED_SYSTEM;

const BURST: usize = 100_000;

#[derive(Clone, Copy)]
enum Measure {
    Allocations,
    FollowerBytes,
    KibLeft,
}

fn main() {
    let unit = "Above the bare future, with `u64` keys";
    Bench::main(|bench| {
        bench.add_table("Memory", unit, Duration::ZERO, |table| {
            let rows = [
                ("Allocations for a call that nobody joins", 2.0, Measure::Allocations),
                ("Bytes for each waiting follower, future and heap", 128.0, Measure::FollowerBytes),
                ("KiB left after 100,000 flights at once", 512.0, Measure::KibLeft),
            ];
            for (name, limit, measure) in rows {
                table.add_row(name, Goal::Limit(limit), || {
                    let mut collect = EntryCollector(measure, Vec::new());
                    visit_all(&mut collect);
                    collect.1
                });
            }
        });
    });
}

struct EntryCollector(Measure, Vec<Entry>);

impl Visitor<u64> for EntryCollector {
    fn visit<C: Contender<u64>>(&mut self, name: &str, role: Role, new: fn() -> C) {
        let (measure, keys) = (self.0, create_number_keys(BURST));
        // The bound on a follower is promised for `Group`. A layer's also holds its service.
        let is_exempt = name == "generic" && matches!(measure, Measure::FollowerBytes);
        let role = if is_exempt { Role::Context } else { role };
        self.1.push(Entry::new(name, role, move |_| {
            drive::create_runtime().block_on(unconstrained(async {
                match measure {
                    Measure::Allocations => count_allocations(new(), &keys[..1024]),
                    Measure::FollowerBytes => measure_follower_bytes(new(), &keys[..1]).await,
                    Measure::KibLeft => measure_bytes_left(new(), keys).await / 1024.0,
                }
            }))
        }));
    }
}

fn count_allocations(mut contender: impl Contender<u64>, keys: &'static [u64]) -> f64 {
    let (alone, task, mut caller_id) = (Alone { keys, wait: Wait::ONCE }, Task::default(), 0);
    alone.run_pass(&mut contender, &task, &mut caller_id);
    let before = HEAP.stats();
    let calls = alone.run_pass(&mut contender, &task, &mut caller_id);
    let change = HEAP.stats() - before;
    (change.allocations + change.reallocations) as f64 / calls as f64
}

/// The bare future is as large as a follower's closure, so subtracting it leaves the closure out.
async fn measure_follower_bytes(contender: impl Contender<u64>, key: &'static [u64]) -> f64 {
    run_burst(contender, key).await.0 / BURST as f64
}

async fn measure_bytes_left(contender: impl Contender<u64>, keys: &'static [u64]) -> f64 {
    run_burst(contender, keys).await.1
}

/// Returns the bytes in use while all callers wait, and after all have left.
async fn run_burst<C: Contender<u64>>(contender: C, keys: &'static [u64]) -> (f64, f64) {
    let herd = Herd::new(BURST);
    // The gate's own list of wakers grows here, before the count starts.
    herd.start_calls((0..BURST).map(|_| Wait::GATE)).complete_calls(|_, ()| ()).await;
    let mut handles = vec![contender; BURST];
    let leaders = if C::SHARES { keys.len() } else { BURST };

    let before = get_bytes_in_use();
    let calls =
        (handles.iter_mut().zip(keys.iter().cycle()).zip(0..)).map(|((handle, key), caller_id)| {
            handle.send_request(Request { key, caller_id, wait: Wait::GATE })
        });
    let waiting = herd.start_calls(calls);
    let during = get_bytes_in_use();
    waiting
        .complete_calls(|caller, result| assert_eq!(result.unwrap(), (caller % leaders) as u64))
        .await;
    yield_now().await;
    (during - before, get_bytes_in_use() - before)
}

fn get_bytes_in_use() -> f64 {
    let stats = HEAP.stats();
    stats.bytes_allocated as f64 - stats.bytes_deallocated as f64
}
