//! The entries under one lock, within a bound on their bytes.
//!
//! `quick_cache` chooses what to evict. It protects entries that have been used again from a scan
//! of keys that are used once, but knows nothing of time or writes. So each insertion also examines
//! the oldest few entries, and evicts an expired or purged one in preference.

use std::{
    collections::VecDeque,
    hash::{BuildHasherDefault, Hasher},
    marker::PhantomData,
    sync::Arc,
};

use quick_cache::{Lifecycle, OptionsBuilder, Weighter, unsync::Cache};
use smallvec::SmallVec;
use tokio::time::Instant;

use super::{Entry, EntryState};
use crate::invalidation::InvalidationTracker;

/// The items of the sweep queue that one insertion examines. It adds one item, so any number above
/// 1 keeps the queue's length proportional to the number of entries.
const SWEEP_BATCH_SIZE: usize = 4;

pub(super) struct Shard<V: ?Sized> {
    entries: Cache<u64, Slot<V>, EntryWeighter, BuildHasherDefault<IdentityHasher>, Collector<V>>,
    /// The key hash and sequence number of each entry, least recently examined first. The item of
    /// an entry that has been replaced or removed is dropped when it reaches the front.
    sweep_queue: VecDeque<(u64, u32)>,
    next_sequence_number: u32,
}

struct Slot<V: ?Sized> {
    entry: Arc<Entry<V>>,
    sequence_number: u32,
}

/// Entries that have left a shard. They hold users' values, so they are dropped after unlocking.
pub(super) type RemovedEntries<V> = SmallVec<Arc<Entry<V>>, 4>;

impl<V: ?Sized> Shard<V> {
    pub(super) fn new(max_bytes: u64) -> Self {
        // The longest history of evicted keys, so that a hot key is recognized during a scan.
        let options = OptionsBuilder::new()
            .weight_capacity(max_bytes)
            .ghost_allocation(1.0)
            .build()
            .expect("`weight_capacity` is set");
        let (hasher, collector) = (BuildHasherDefault::new(), Collector(PhantomData));
        Self {
            entries: Cache::with_options(options, EntryWeighter, hasher, collector),
            sweep_queue: VecDeque::new(),
            next_sequence_number: 0,
        }
    }

    #[inline]
    pub(super) fn get_entry(&self, key_hash: u64) -> Option<&Arc<Entry<V>>> {
        self.entries.get(&key_hash).map(|slot| &slot.entry)
    }

    /// As [`get_entry`](Self::get_entry), but does not count as a use.
    pub(super) fn peek_entry(&self, key_hash: u64) -> Option<&Arc<Entry<V>>> {
        self.entries.peek(&key_hash).map(|slot| &slot.entry)
    }

    pub(super) fn remove_entry(&mut self, key_hash: u64) -> Option<Arc<Entry<V>>> {
        self.entries.remove(&key_hash).map(|(_, slot)| slot.entry)
    }

    /// Inserts `entry`, and returns the entries that it replaced or evicted.
    pub(super) fn insert_entry(
        &mut self,
        entry: Arc<Entry<V>>,
        tracker: &InvalidationTracker,
        now: Instant,
    ) -> RemovedEntries<V> {
        let mut removed = self.sweep_entries(&entry, tracker, now);
        let (key_hash, sequence_number) = (entry.key_hash, self.next_sequence_number);
        self.next_sequence_number = sequence_number.wrapping_add(1);
        self.sweep_queue.push_back((key_hash, sequence_number));
        self.entries.insert_with_lifecycle(key_hash, Slot { entry, sequence_number }, &mut removed);
        removed
    }

    /// Examines the front of the sweep queue, and evicts what has expired until `new` fits.
    fn sweep_entries(
        &mut self,
        new: &Entry<V>,
        tracker: &InvalidationTracker,
        now: Instant,
    ) -> RemovedEntries<V> {
        let replaced_weight = self.peek_entry(new.key_hash).map_or(0, |old| old.weight);
        let added_weight = new.weight.saturating_sub(replaced_weight);
        let mut removed = RemovedEntries::new();
        for _ in 0..SWEEP_BATCH_SIZE.min(self.sweep_queue.len()) {
            let is_full =
                self.entries.weight().saturating_add(added_weight) > self.entries.capacity();
            // While there is space, the queue only has to be kept short.
            if !is_full && self.sweep_queue.len() <= 2 * self.entries.len() {
                break;
            }
            let Some((key_hash, sequence_number)) = self.sweep_queue.pop_front() else { break };
            let slot = self.entries.peek(&key_hash);
            let Some(slot) = slot.filter(|slot| slot.sequence_number == sequence_number) else {
                continue;
            };
            let is_unusable = || {
                matches!(
                    slot.entry.get_state(tracker, now),
                    EntryState::Expired | EntryState::Purged
                )
            };
            if is_full && key_hash != new.key_hash && is_unusable() {
                removed.extend(self.remove_entry(key_hash));
            } else {
                self.sweep_queue.push_back((key_hash, sequence_number));
            }
        }
        removed
    }
}

struct EntryWeighter;

impl<V: ?Sized> Weighter<u64, Slot<V>> for EntryWeighter {
    fn weight(&self, _: &u64, slot: &Slot<V>) -> u64 {
        slot.entry.weight
    }
}

/// Collects what `quick_cache` evicts or replaces.
struct Collector<V: ?Sized>(PhantomData<fn(&V)>);

impl<V: ?Sized> Lifecycle<u64, Slot<V>> for Collector<V> {
    type RequestState = RemovedEntries<V>;

    fn on_evict(&self, removed: &mut RemovedEntries<V>, _: u64, slot: Slot<V>) {
        removed.push(slot.entry);
    }
}

/// The keys are hashes already.
#[derive(Default)]
struct IdentityHasher(u64);

impl Hasher for IdentityHasher {
    fn write(&mut self, _: &[u8]) {
        unreachable!("the key type is `u64`");
    }

    #[inline]
    fn write_u64(&mut self, hash: u64) {
        self.0 = hash;
    }

    #[inline]
    fn finish(&self) -> u64 {
        self.0
    }
}
