//! How the cost of a request follows the size of the input.

use std::time::Duration;

use harness::{Bench, Entry, Goal, Role, Sampler, TableRun, wait::Wait};
use http_bench::{
    CACHE_BYTES, HttpLayer, create_caching_layer, create_default_layer,
    requests::Requests,
    workloads::{Shape, Traffic},
};
use tower::Layer;
use tower_coalesce::{Group, cache::Cache};
use values::{
    contenders::{Backend, Key, Layered, create_generic_layer},
    workloads::{Alone, Herd, Hits, Workload, create_number_keys, create_string_keys},
};

use crate::SAMPLE_TIME;

const UNIT: &str =
    "Nanoseconds for each request above the bare call of that size, and the ratio to the smallest";

/// Other requests should not add to the cost of one. The factor allows for the processor's caches,
/// which a million of anything outgrows.
const FLAT: Goal = Goal::Flat(2.0);
/// Each byte of a request has to be hashed or compared, so its own size has no such goal.
const PER_BYTE: Goal = Goal::Cost;

const CALLER_COUNTS: [(&str, usize); 3] =
    [("1,000", 1_000), ("30,000", 30_000), ("1,000,000", 1_000_000)];
const HERD_SIZE: usize = 100;

pub fn run(bench: &mut Bench) {
    bench.add_table("Key length", UNIT, SAMPLE_TIME, |table| {
        let sizes = &[("8 B", 8), ("64 B", 64), ("512 B", 512), ("4 KiB", 4096)];
        let mut rows = Rows { table, goal: PER_BYTE, sizes };
        rows.add_value_rows("alone", |length| Alone {
            keys: create_string_keys(256, length),
            wait: Wait::ONCE,
        });
        rows.add_value_rows("herd of 100", |length| Herd {
            keys: create_string_keys(1, length),
            callers: HERD_SIZE,
        });
        rows.add_lone_and_herd_rows(create_default_layer, Requests::with_path_length);
    });
    bench.add_table("Headers", UNIT, SAMPLE_TIME, |table| {
        let sizes = &[("12", 12), ("25", 25), ("50", 50), ("100", 100)];
        Rows { table, goal: PER_BYTE, sizes }
            .add_lone_and_herd_rows(create_default_layer, Requests::with_header_count);
    });
    bench.add_table("Read-only POST bodies", UNIT, SAMPLE_TIME, |table| {
        let sizes = &[("100 B", 100), ("4 KiB", 4 << 10), ("64 KiB", 64 << 10), ("1 MiB", 1 << 20)];
        let mut rows = Rows { table, goal: PER_BYTE, sizes };
        let layer = || create_default_layer().read_only(|_| true);
        rows.add_http_row("alone", layer, |size| {
            (Requests::browser(64).with_post_body(size), Shape::Alone)
        });
        // A larger herd of the largest bodies would pass the layer's default bound on their memory.
        rows.add_http_row("herd of 50", layer, |size| {
            (Requests::browser(1).with_post_body(size), Shape::herd(50))
        });
    });
    // One header each, so that a million requests are quick to make.
    let create_small_requests = |paths| Requests::browser(paths).with_header_count(1);
    bench.add_table("Live keys", UNIT, SAMPLE_TIME, |table| {
        let mut rows = Rows { table, goal: FLAT, sizes: &CALLER_COUNTS };
        let name = "one caller each";
        rows.add_value_rows(name, |callers| Herd { keys: create_number_keys(callers), callers });
        rows.add_http_row(name, create_default_layer, |keys| {
            (create_small_requests(keys), Shape::herd(keys).to_unshared())
        });
    });
    bench.add_table("Herd size", UNIT, SAMPLE_TIME, |table| {
        let mut rows = Rows { table, goal: FLAT, sizes: &CALLER_COUNTS };
        rows.add_value_rows("one key", |callers| Herd { keys: create_number_keys(1), callers });
        rows.add_http_row("one key", create_default_layer, |callers| {
            (create_small_requests(1), Shape::herd(callers))
        });
    });
    // The diagnostics sample these requests, because they overlap and do not share.
    bench.add_table("Users of one URL", UNIT, SAMPLE_TIME, |table| {
        let sizes = &[("100", 100), ("1,000", 1_000), ("10,000", 10_000)];
        let mut rows = Rows { table, goal: FLAT, sizes };
        let create_requests = |user_count| Requests::browser(1).with_users(user_count);
        let all_at_once =
            |user_count| (create_requests(user_count), Shape::herd(user_count).to_unshared());
        rows.add_http_row("all at once", create_default_layer, all_at_once);
        rows.add_http_row("all at once, dry_run", || create_default_layer().dry_run(), all_at_once);
        rows.add_http_row(
            "all at once, share_public_responses",
            || create_default_layer().share_public_responses(),
            |user_count| (create_requests(user_count), Shape::herd(user_count)),
        );
        rows.add_http_row("cache hits", create_caching_layer, |user_count| {
            (create_requests(user_count), Shape::Hits)
        });
    });
    bench.add_table("Cache hits", UNIT, SAMPLE_TIME, |table| {
        let sizes = &[("1,000 entries", 1_000), ("10,000", 10_000), ("100,000", 100_000)];
        let mut rows = Rows { table, goal: FLAT, sizes };
        let cache = || Cache::for_values(CACHE_BYTES, Duration::from_secs(3600), |_| 0);
        rows.add_row("Group", |entries| {
            let hits = Hits(create_number_keys(entries));
            (hits.create_sampler(Backend), hits.create_sampler(Group::new().cache(cache())))
        });
        rows.add_row("generic", |entries| {
            let (hits, layer) =
                (Hits(create_number_keys(entries)), create_generic_layer().cache(cache()));
            (hits.create_sampler(Backend), hits.create_sampler(Layered(layer.layer(Backend))))
        });
        rows.add_http_row("13 headers", create_caching_layer, |paths| {
            (Requests::browser(paths), Shape::Hits)
        });
    });
}

/// Rows with a column for each size.
struct Rows<'a, 'b> {
    table: &'a mut TableRun<'b>,
    goal: Goal,
    sizes: &'a [(&'a str, usize)],
}

impl Rows<'_, '_> {
    /// `samplers` makes the bare work and the contender for one size.
    fn add_row(&mut self, name: &str, samplers: impl Fn(usize) -> (Sampler, Sampler)) {
        let entry = |(index, &(heading, size))| {
            let (bare, subject) = samplers(size);
            Entry::with_baseline(heading, Role::against_first(index), bare, subject)
        };
        self.table.add_row(name, self.goal, || self.sizes.iter().enumerate().map(entry).collect());
    }

    fn add_value_rows<K: Key, W: Workload<K>>(
        &mut self,
        name: &str,
        workload: impl Fn(usize) -> W,
    ) {
        self.add_row(&format!("Group, {name}"), |size| {
            let workload = workload(size);
            (workload.create_sampler(Backend), workload.create_sampler(Group::new()))
        });
        self.add_row(&format!("generic, {name}"), |size| {
            let workload = workload(size);
            (
                workload.create_sampler(Backend),
                workload.create_sampler(Layered(create_generic_layer().layer(Backend))),
            )
        });
    }

    fn add_http_row(
        &mut self,
        name: &str,
        layer: fn() -> HttpLayer,
        workload: impl Fn(usize) -> (Requests, Shape),
    ) {
        self.add_row(&format!("HTTP, {name}"), |size| {
            let (requests, shape) = workload(size);
            let traffic = Traffic::from(requests);
            (
                traffic.create_bare_sampler(shape),
                traffic.create_sampler(shape, |backend| layer().layer(backend)),
            )
        });
    }

    fn add_lone_and_herd_rows(
        &mut self,
        layer: fn() -> HttpLayer,
        resize: fn(Requests, usize) -> Requests,
    ) {
        self.add_http_row("alone", layer, |size| {
            (resize(Requests::browser(256), size), Shape::Alone)
        });
        self.add_http_row("herd of 100", layer, |size| {
            (resize(Requests::browser(1), size), Shape::herd(HERD_SIZE))
        });
    }
}
