//! One cache: lookup, insertion and background refresh.

use std::{
    iter,
    sync::{
        Arc, PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use crossbeam_utils::CachePadded;
use tokio::{
    sync::{OwnedSemaphorePermit, Semaphore},
    time::{Instant, timeout},
};
use tracing::Instrument;

use super::{CacheConfig, Entry, EntryState, EntryVersion, shard::Shard};
use crate::{
    context::LayerContext,
    event::{Counter, Event, EventLabels},
    flight::{CallInfo, CallKind, FlightContext},
    invalidation::{InvalidationTracker, Validity},
    sync,
};

const MAX_SHARD_COUNT: u64 = 64;

/// A shard holds at least this many entries of `max_entry_size`, unless it is the only one.
const MIN_ENTRIES_PER_SHARD: u64 = 8;

/// The smallest shard, unless it is the only one. Smaller ones would fill unevenly.
const MIN_SHARD_BYTES: u64 = 1 << 20;

/// A larger value is cloned after unlocking, so that it does not delay an insertion.
const MAX_WEIGHT_UNDER_LOCK: u64 = 4096;

/// The tracker's log keeps one tag for this many of `max_bytes`, and so takes under 4% of them.
const BYTES_PER_LOGGED_TAG: u64 = 2048;

/// The bounds on that number of tags: the capacities of hash tables of 70 kB and of 9 MB.
const MIN_LOGGED_TAGS: u64 = 7 << 9;
const MAX_LOGGED_TAGS: u64 = 7 << 16;

/// Entries are indexed by the hash of their key, so a caller must compare the key in full.
pub(crate) struct Store<V: ?Sized> {
    pub(crate) config: CacheConfig,
    /// Its length is a power of two.
    shards: Box<[CachePadded<RwLock<Shard<V>>>]>,
    refresh_semaphore: Arc<Semaphore>,
    /// Padded, because every miss writes it and every hit reads the other fields.
    call_count: CachePadded<AtomicU64>,
}

/// How a request is served. With a permit, the request must also refresh the entry.
pub(crate) enum Lookup<V: ?Sized> {
    /// Serve it. There is a permit only with `refresh_ahead`.
    Fresh(Arc<Entry<V>>, Option<RefreshPermit<V>>),
    /// Serve it: it is within `stale_while_revalidate`.
    Stale(Arc<Entry<V>>, Option<RefreshPermit<V>>),
    /// Serve it: it is within `stale_if_error`, and the backend has just failed.
    StaleIfError(Arc<Entry<V>>, Option<RefreshPermit<V>>),
    /// Make a call. If that fails, serve this entry if [`Entry::can_serve_on_error`] then allows.
    Expired(Arc<Entry<V>>),
    Miss,
}

impl<V: ?Sized> Lookup<V> {
    /// The events that count the request, if it is served from the entry.
    #[inline]
    pub(crate) fn get_hit_events(&self) -> Option<[Event; 2]> {
        let counter = match self {
            Self::Fresh(..) => Counter::CacheHits,
            Self::Stale(..) | Self::StaleIfError(..) => Counter::StaleHits,
            Self::Expired(_) | Self::Miss => return None,
        };
        Some([Event::Increment(Counter::Requests), Event::Increment(counter)])
    }
}

impl<V: ?Sized> Store<V> {
    pub(crate) fn new(config: CacheConfig) -> Self {
        let min_shard_bytes =
            config.max_entry_size.saturating_mul(MIN_ENTRIES_PER_SHARD).max(MIN_SHARD_BYTES);
        let shard_count =
            1 << (config.max_bytes / min_shard_bytes).clamp(1, MAX_SHARD_COUNT).ilog2();
        // The cap keeps a sum of two weights from overflowing.
        let shard_bytes = (config.max_bytes / shard_count).min(u64::MAX / 4);
        let shards = iter::repeat_with(|| CachePadded::new(RwLock::new(Shard::new(shard_bytes))));
        Self {
            shards: shards.take(shard_count as usize).collect(),
            refresh_semaphore: Arc::new(Semaphore::new(config.max_refreshes)),
            call_count: CachePadded::default(),
            config,
        }
    }

    /// The entry with this hash, in any state. This counts as a use of it.
    #[inline]
    pub(crate) fn get_entry(&self, key_hash: u64) -> Option<Arc<Entry<V>>> {
        self.read_shard(key_hash).get_entry(key_hash).cloned()
    }

    /// A shortcut for [`get_entry`](Self::get_entry) and [`look_up_entry`](Self::look_up_entry) that does not change the
    /// entry's reference count.
    ///
    /// If the entry for `labels.hash` is small and fresh, and `refresh_ahead` is off, this calls
    /// `read` under the shard's read lock, and counts a hit if that returns a value. Otherwise it
    /// returns the result of `get_entry` as the error.
    #[inline]
    pub(crate) fn read_fresh<I, X, R>(
        &self,
        now: Instant,
        context: &LayerContext<I, X>,
        labels: EventLabels,
        read: impl FnOnce(&Entry<V>) -> Option<R>,
    ) -> Result<R, Option<Arc<Entry<V>>>>
    where
        LayerContext<I, X>: FlightContext,
    {
        let shard = self.read_shard(labels.hash);
        let entry = shard.get_entry(labels.hash).ok_or(None)?;
        let is_plain_hit = entry.weight <= MAX_WEIGHT_UNDER_LOCK
            && self.config.refresh_min_hits.is_none()
            && entry.is_fresh(&context.state.tracker, now);
        let value = if is_plain_hit { read(entry) } else { None };
        let value = value.ok_or_else(|| Some(entry.clone()))?;
        drop(shard);
        let events = [Event::Increment(Counter::Requests), Event::Increment(Counter::CacheHits)];
        context.record_events(labels, events);
        Ok(value)
    }

    /// Decides how to serve a request whose key matches `entry`.
    ///
    /// If the entry is to be served, this counts the request and the hit.
    #[inline]
    pub(crate) fn look_up_entry<I, X>(
        &self,
        entry: Option<Arc<Entry<V>>>,
        now: Instant,
        context: &LayerContext<I, X>,
        labels: EventLabels,
    ) -> Lookup<V>
    where
        LayerContext<I, X>: FlightContext,
    {
        let lookup = self.classify_entry(entry, &context.state.tracker, now);
        if let Some(events) = lookup.get_hit_events() {
            context.record_events(labels, events);
        }
        lookup
    }

    /// As [`look_up_entry`](Self::look_up_entry), but counts nothing.
    #[inline]
    pub(crate) fn classify_entry(
        &self,
        entry: Option<Arc<Entry<V>>>,
        tracker: &InvalidationTracker,
        now: Instant,
    ) -> Lookup<V> {
        let Some(entry) = entry else { return Lookup::Miss };
        match entry.get_state(tracker, now) {
            EntryState::Fresh => {
                let min_hits = self.config.refresh_min_hits;
                let is_due = min_hits.is_some_and(|hits| entry.refresh.record_hit(hits, now));
                let permit = if is_due { self.try_acquire_permit(&entry, now) } else { None };
                Lookup::Fresh(entry, permit)
            }
            EntryState::StaleWhileRevalidate => {
                let permit = self.try_acquire_permit(&entry, now);
                Lookup::Stale(entry, permit)
            }
            EntryState::Expired
                if entry.refresh.is_backing_off(now) && entry.can_serve_on_error(tracker, now) =>
            {
                let permit = self.try_acquire_permit(&entry, now);
                Lookup::StaleIfError(entry, permit)
            }
            EntryState::Expired => Lookup::Expired(entry),
            EntryState::Purged => Lookup::Miss,
        }
    }

    fn try_acquire_permit(&self, entry: &Arc<Entry<V>>, now: Instant) -> Option<RefreshPermit<V>> {
        let acquire = || self.refresh_semaphore.clone().try_acquire_owned().ok();
        let _permit = entry.refresh.try_start(now, acquire)?;
        Some(RefreshPermit { entry: entry.clone(), timeout: self.config.refresh_timeout, _permit })
    }

    /// The version of a result with `tags`. It must be created before the result's call starts.
    pub(crate) fn create_version(
        &self,
        tracker: &InvalidationTracker,
        tags: impl IntoIterator<Item = u64>,
    ) -> EntryVersion {
        let tag_count = self.config.max_bytes / BYTES_PER_LOGGED_TAG;
        tracker.raise_log_capacity(tag_count.clamp(MIN_LOGGED_TAGS, MAX_LOGGED_TAGS) as usize);
        let call_number = self.call_count.fetch_add(1, Relaxed);
        EntryVersion::new(call_number, tracker.get_epoch(), tags.into_iter().collect())
    }

    /// Stores `entry`, unless a write has invalidated it or the existing entry takes precedence:
    /// a success over a failure, and otherwise the one whose call started later.
    pub(crate) fn insert_entry<I, X>(&self, entry: Arc<Entry<V>>, context: &LayerContext<I, X>)
    where
        LayerContext<I, X>: FlightContext,
    {
        for _ in 0..self.replace_entry(entry, &context.state.tracker) {
            context.record_events(EventLabels::default(), [Event::Increment(Counter::Evictions)]);
        }
    }

    /// Returns the number of entries evicted.
    fn replace_entry(&self, entry: Arc<Entry<V>>, tracker: &InvalidationTracker) -> usize {
        // A write after this check leaves an entry that every lookup sees as invalidated.
        if entry.version.get_validity(tracker) != Validity::Valid {
            return 0;
        }
        let (key_hash, now) = (entry.key_hash, Instant::now());
        let mut shard = self.write_shard(key_hash);
        if shard
            .peek_entry(key_hash)
            .is_some_and(|old| old.takes_precedence_over(&entry, tracker, now))
        {
            return 0;
        }
        let removed = shard.insert_entry(entry, tracker, now);
        drop(shard);
        removed.iter().filter(|removed| removed.key_hash != key_hash).count()
    }

    /// Removes `entry`, unless it has been replaced.
    pub(crate) fn remove_entry(&self, entry: &Arc<Entry<V>>) {
        let mut shard = self.write_shard(entry.key_hash);
        if shard.peek_entry(entry.key_hash).is_some_and(|stored| Arc::ptr_eq(stored, entry)) {
            // The caller's reference keeps the value from being dropped under the lock.
            shard.remove_entry(entry.key_hash);
        }
    }

    /// As [`remove_entry`](Self::remove_entry), and requests that hold `entry` as a fallback no longer use it.
    pub(crate) fn purge_entry(&self, entry: &Arc<Entry<V>>) {
        entry.version.mark_purged();
        self.remove_entry(entry);
    }

    #[inline]
    fn get_shard(&self, key_hash: u64) -> &RwLock<Shard<V>> {
        // A shard's hash table uses the lowest and the highest bits.
        &self.shards[(key_hash >> 32) as usize & (self.shards.len() - 1)]
    }

    #[inline]
    fn read_shard(&self, key_hash: u64) -> RwLockReadGuard<'_, Shard<V>> {
        self.get_shard(key_hash).read().unwrap_or_else(PoisonError::into_inner)
    }

    fn write_shard(&self, key_hash: u64) -> RwLockWriteGuard<'_, Shard<V>> {
        self.get_shard(key_hash).write().unwrap_or_else(PoisonError::into_inner)
    }
}

/// The exclusive right to refresh an entry. Dropping it starts the delay before the next refresh.
pub(crate) struct RefreshPermit<V: ?Sized> {
    entry: Arc<Entry<V>>,
    timeout: Duration,
    _permit: OwnedSemaphorePermit,
}

impl<V: ?Sized + Send + Sync + 'static> RefreshPermit<V> {
    /// Records that the refresh has exceeded `refresh_timeout`.
    pub(crate) fn record_timeout(&self, context: &impl FlightContext, labels: EventLabels) {
        context.record_events(labels, [Event::Increment(Counter::Timeouts)]);
        self.entry.record_failure(None);
    }

    /// Runs `refresh` in a new task, under `refresh_timeout`.
    pub(crate) fn spawn_refresh<Fut: Future<Output = ()> + Send + 'static>(
        self,
        context: &Arc<impl FlightContext>,
        labels: EventLabels,
        refresh: impl FnOnce(CallInfo) -> Fut,
    ) {
        context.record_events(labels, [Event::Increment(Counter::Refreshes)]);
        let (context, refresh) =
            (context.clone(), refresh(CallInfo { kind: CallKind::Background, labels }));
        let task = async move {
            if timeout(self.timeout, refresh).await.is_err() {
                self.record_timeout(&*context, labels);
            }
            drop(self);
        };
        sync::spawn(task.instrument(tracing::info_span!("cache_refresh")));
    }
}

impl<V: ?Sized> Drop for RefreshPermit<V> {
    fn drop(&mut self) {
        self.entry.refresh.finish_refresh(Instant::now());
    }
}
