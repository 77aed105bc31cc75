//! What each policy costs while it is on and does not have to act.

use std::time::Duration;

use harness::Bench;
use http_bench::create_default_layer;
use tower_coalesce::{AfterWait, CircuitBreaker, Group, LeaderDrop};
use values::contenders::create_generic_layer;

use crate::{
    SAMPLE_TIME,
    variants::{Generic, HERD_SIZE, UNIT, Values, Variant, add_rows},
};

const LONG_TIMEOUT: Duration = Duration::from_secs(10);

/// The policies of every interface. A macro, because the interfaces share no trait.
macro_rules! policies {
    ($new:expr) => {
        vec![
            Variant::new("defaults", $new),
            Variant::new("call_timeout", $new.call_timeout(LONG_TIMEOUT)),
            Variant::new("finish_abandoned", $new.finish_abandoned(LONG_TIMEOUT)),
            Variant::new("max_wait", $new.max_wait(LONG_TIMEOUT, AfterWait::Fail)),
            Variant::new("hedge", $new.hedge(LONG_TIMEOUT, 2)),
            Variant::new("hold_failures", $new.hold_failures(LONG_TIMEOUT)),
            Variant::new("circuit_breaker", $new.circuit_breaker(CircuitBreaker::default())),
            Variant::new("max_flights", $new.max_flights(10_000)),
            Variant::new("on_leader_drop", $new.on_leader_drop(LeaderDrop::Restart)),
            Variant::new("strict_freshness", $new.strict_freshness()).with_call_count(2),
        ]
    };
}

pub fn run(bench: &mut Bench) {
    bench.add_table("Policies", UNIT, SAMPLE_TIME, |table| {
        add_rows::<Values>(table, || policies!(Group::new()));
        add_rows::<Generic>(table, || policies!(create_generic_layer()));
        add_rows(table, || policies!(create_default_layer()));
    });
    bench.add_table("Settings of the HTTP layer", UNIT, SAMPLE_TIME, |table| {
        add_rows(table, || {
            vec![
                Variant::new("defaults", create_default_layer()),
                Variant::new("retry", create_default_layer().retry(2, LONG_TIMEOUT)),
                Variant::new("join_streaming", create_default_layer().join_streaming()),
                Variant::new("cache_status", create_default_layer().cache_status("bench")),
                Variant::new(
                    "key_covers_all_headers",
                    create_default_layer().key_covers_all_headers(),
                ),
            ]
        });
    });
    bench.add_table("Settings of what is shared", UNIT, SAMPLE_TIME, |table| {
        add_rows(table, || {
            let layer = create_default_layer;
            vec![
                Variant::new("defaults", layer()),
                Variant::new("key_covers_client", layer().key_covers_client()),
                Variant::new("ignore_cookies", layer().ignore_cookies(["_ga*", "_fbp"])),
                Variant::new("ignore_query_params", layer().ignore_query_params(["utm_*"])),
                Variant::new("share_public_responses", layer().share_public_responses()),
                Variant::new("share_private_responses", layer().share_private_responses()),
                Variant::new("classify_failures", layer().classify_failures(|_, _| None)),
                Variant::new(
                    "cache_control_header",
                    layer().cache_control_header("cdn-cache-control"),
                ),
                Variant::new("dry_run", layer().dry_run()).with_call_count(HERD_SIZE),
            ]
        });
    });
}
