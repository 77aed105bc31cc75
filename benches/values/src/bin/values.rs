//! The time that `Group`, the generic layer and their peers add to a call.

use std::time::Duration;

use harness::{Bench, Goal, wait::Wait};
use values::{
    cached::{create_hit_entries, create_hit_ratio_entries, create_scan_keys},
    workloads::{
        Alone, Herd, TwoThreads, Workload, Zipf, create_number_keys, create_string_keys,
        draw_zipf_keys,
    },
};

const KEYS: usize = 1024;

fn main() {
    let unit = "Nanoseconds for each call above the bare future, and the ratio to the best peer";
    Bench::main(|bench| {
        bench.add_table("Values", unit, Duration::from_millis(30), |table| {
            for (name, wait) in [("ready", Wait::READY), ("pending once", Wait::ONCE)] {
                table.add_row(&format!("Alone, u64 key, {name}"), Goal::HALF, || {
                    Alone { keys: create_number_keys(KEYS), wait }.create_entries()
                });
            }
            table.add_row("Alone, 60-byte String key", Goal::HALF, || {
                Alone { keys: create_string_keys(KEYS, 60), wait: Wait::READY }.create_entries()
            });
            table.add_row("Two threads, different keys", Goal::HALF, || {
                TwoThreads(create_number_keys(2 * KEYS)).create_entries()
            });
            for (name, callers) in [("10", 10), ("1,000", 1_000), ("100,000", 100_000)] {
                table.add_row(&format!("Herd of {name} on one key"), Goal::HALF, || {
                    Herd { keys: create_number_keys(1), callers }.create_entries()
                });
            }
            table.add_row("Zipf, one thread", Goal::HALF, || Zipf::new(0).create_entries());
            table.add_row("Zipf, two workers", Goal::HALF, || Zipf::new(2).create_entries());
        });
        let unit = "Nanoseconds for each hit, and the ratio to the named peer";
        bench.add_table("Cached values", unit, Duration::from_millis(30), |table| {
            for (name, entry_count) in [("1,000", 1_000), ("100,000", 100_000)] {
                for (peer, goal) in [("moka", Goal::HALF), ("quick_cache", Goal::AtMost(1.25))] {
                    table.add_row(&format!("{name} entries, against {peer}"), goal, || {
                        create_hit_entries(entry_count, peer)
                    });
                }
            }
        });
        let unit = "Percent of requests, with space for 2,000 entries";
        bench.add_table("Hit ratio", unit, Duration::ZERO, |table| {
            table.add_row("Zipf over 100,000 keys", Goal::Rate, || {
                create_hit_ratio_entries(2_000, draw_zipf_keys(100_000, 100_000))
            });
            table.add_row("500 hot keys during a scan; 9.1 at best", Goal::Rate, || {
                create_hit_ratio_entries(2_000, create_scan_keys())
            });
        });
    });
}
