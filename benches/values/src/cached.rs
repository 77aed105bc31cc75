//! Loading caches: the cost of a hit, and the hit ratio when the keys do not fit.

use std::{
    fmt::Debug,
    sync::Arc,
    time::{Duration, Instant},
};

use harness::{Entry, Role, drive, wait::Wait};
use tower_coalesce::{Group, cache::Cache};

use crate::{
    contenders::{BackendError, Contender, Request},
    workloads::{Hits, Workload, create_number_keys},
};

const LIFETIME: Duration = Duration::from_hours(1);

/// The size that each value claims, so that `Group`'s bound in bytes is one on the entry count.
const VALUE_BYTES: usize = 1 << 20;

fn create_group(capacity: usize) -> Group<u64, u64, BackendError> {
    let max_bytes = (capacity * VALUE_BYTES) as u64;
    Group::new().cache(Cache::for_values(max_bytes, LIFETIME, |_| VALUE_BYTES))
}

fn create_moka(capacity: usize) -> moka::future::Cache<u64, u64> {
    moka::future::Cache::builder().max_capacity(capacity as u64).time_to_live(LIFETIME).build()
}

/// `quick_cache` has no expiry, so each value is stored with its deadline.
#[derive(Clone)]
struct QuickCache(Arc<quick_cache::sync::Cache<u64, (u64, Instant)>>);

impl QuickCache {
    fn new(capacity: usize) -> Self {
        Self(Arc::new(quick_cache::sync::Cache::new(capacity)))
    }
}

impl Contender<u64> for QuickCache {
    #[inline]
    async fn send_request(&mut self, request: Request<u64>) -> Result<u64, impl Debug> {
        loop {
            let load = async { Ok((request.create_call().await?, Instant::now() + LIFETIME)) };
            let (value, deadline) = self.0.get_or_insert_async(request.key, load).await?;
            if Instant::now() < deadline {
                return Ok::<_, BackendError>(value);
            }
            self.0.remove(request.key);
        }
    }
}

/// Hits on `entry_count` keys. The peer named `reference` is the one that ratios refer to.
pub fn create_hit_entries(entry_count: usize, reference: &str) -> Vec<Entry> {
    let (hits, capacity) = (Hits(create_number_keys(entry_count)), 2 * entry_count);
    let create_peer = |name, sampler| {
        Entry::new(name, if name == reference { Role::Reference } else { Role::Context }, sampler)
    };
    let group =
        Group::<_, _, BackendError>::new().cache(Cache::for_values(1 << 30, LIFETIME, |_| 0));
    vec![
        Entry::new("Group", Role::Subject, hits.create_sampler(group)),
        create_peer("moka", hits.create_sampler(create_moka(capacity))),
        create_peer("quick_cache", hits.create_sampler(QuickCache::new(capacity))),
    ]
}

/// The percentage of the second half of `keys` that hits a cache of `capacity` entries.
pub fn create_hit_ratio_entries(capacity: usize, keys: &'static [u64]) -> Vec<Entry> {
    vec![
        Entry::new("Group", Role::Subject, move |_| {
            measure_hit_ratio(create_group(capacity), keys)
        }),
        Entry::new("moka", Role::Reference, move |_| {
            measure_hit_ratio(create_moka(capacity), keys)
        }),
        Entry::new("quick_cache", Role::Reference, move |_| {
            measure_hit_ratio(QuickCache::new(capacity), keys)
        }),
    ]
}

fn measure_hit_ratio(mut cache: impl Contender<u64>, keys: &'static [u64]) -> f64 {
    let (warm_up_count, mut hit_count) = (keys.len() as u64 / 2, 0);
    drive::create_runtime().block_on(async {
        for (key, caller_id) in keys.iter().zip(0..) {
            let value = cache.send_request(Request { key, caller_id, wait: Wait::READY }).await;
            hit_count += u32::from(value.unwrap() != caller_id && caller_id >= warm_up_count);
        }
    });
    100.0 * f64::from(hit_count) / warm_up_count as f64
}

/// Reads of 500 hot keys, each followed by ten keys that are read once. At most 9.1% can hit.
pub fn create_scan_keys() -> &'static [u64] {
    let mut random = fastrand::Rng::with_seed(1);
    let get_key =
        |index: u64| if index.is_multiple_of(11) { random.u64(..500) } else { 500 + index };
    (0..110_000).map(get_key).collect::<Vec<_>>().leak()
}
