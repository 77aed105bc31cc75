//! The offsets of a buffer's readers, and which of them is evicted when a limit is reached.

use std::{
    collections::{BTreeMap, btree_map::Entry},
    time::Duration,
};

use tokio::time::Instant;

/// How long a reader with unread data may read nothing before it can be evicted.
pub(super) const READER_STALL_TIMEOUT: Duration = Duration::from_secs(30);

/// How long followers have to create their readers before their handle can be evicted.
const SUBSCRIBE_TIMEOUT: Duration = Duration::from_secs(1);

pub(super) struct Cursors {
    /// The readers, by the offset of their next byte.
    groups: BTreeMap<u64, CursorGroup>,
    /// Data before this offset is discarded. A reader before it has been evicted.
    min_offset: u64,
    handle_count: usize,
    /// Whether offset 0 is retained for late subscribers, as long as no limit is reached.
    retains_start: bool,
    /// When the buffer was created or received its first data, whichever was later.
    started_at: Instant,
}

/// The readers at one offset.
struct CursorGroup {
    reader_count: usize,
    /// When a reader last reached this offset, or its data arrived, whichever was later.
    active_at: Instant,
}

impl Cursors {
    /// Creates the cursors of a buffer whose leader is at offset 0.
    pub(super) fn new(now: Instant) -> Self {
        let mut cursors = Self {
            groups: BTreeMap::new(),
            min_offset: 0,
            handle_count: 0,
            retains_start: false,
            started_at: now,
        };
        cursors.add_cursor(0, now);
        cursors
    }

    pub(super) fn add_handle(&mut self) {
        self.handle_count += 1;
    }

    pub(super) fn remove_handle(&mut self) {
        // The handle may have been evicted.
        self.handle_count = self.handle_count.saturating_sub(1);
    }

    pub(super) fn set_retain_start(&mut self, retains_start: bool) {
        self.retains_start = retains_start;
    }

    /// Whether offset 0 is retained for readers that do not exist yet.
    pub(super) fn expects_readers(&self) -> bool {
        self.min_offset == 0 && (self.handle_count > 0 || self.retains_start)
    }

    pub(super) fn count_readers(&self) -> usize {
        self.groups.values().map(|group| group.reader_count).sum()
    }

    pub(super) fn is_discarded(&self, offset: u64) -> bool {
        offset < self.min_offset
    }

    pub(super) fn add_cursor(&mut self, offset: u64, now: Instant) {
        let group =
            self.groups.entry(offset).or_insert(CursorGroup { reader_count: 0, active_at: now });
        group.reader_count += 1;
        group.active_at = now;
    }

    pub(super) fn remove_cursor(&mut self, offset: u64) {
        if let Entry::Occupied(mut group) = self.groups.entry(offset) {
            group.get_mut().reader_count -= 1;
            if group.get().reader_count == 0 {
                group.remove();
            }
        }
    }

    /// Records that data arrived at `offset`. Waiting for the source does not count as a stall.
    pub(super) fn record_data(&mut self, offset: u64, now: Instant) {
        if offset == 0 {
            self.started_at = now;
        }
        if let Some(group) = self.groups.get_mut(&offset) {
            group.active_at = now;
        }
    }

    /// If there is no reader and none is expected, discards the whole body and returns `true`.
    pub(super) fn close_if_unused(&mut self) -> bool {
        let is_unused = self.groups.is_empty() && !self.expects_readers();
        if is_unused {
            self.min_offset = u64::MAX;
        }
        is_unused
    }

    /// Recomputes and returns the lowest offset that is still needed.
    pub(super) fn update_min_offset(&mut self) -> u64 {
        if !self.expects_readers()
            && let Some((&offset, _)) = self.groups.first_key_value()
        {
            self.min_offset = offset;
        }
        self.min_offset
    }

    /// Returns the earliest time at which [`evict_oldest`](Self::evict_oldest) has an effect, in a buffer whose
    /// data ends at `end_offset`.
    pub(super) fn get_eviction_time(&self, end_offset: u64, now: Instant) -> Instant {
        if self.expects_readers() {
            let timeout = if self.retains_start { Duration::ZERO } else { SUBSCRIBE_TIMEOUT };
            return self.started_at + timeout;
        }
        let slowest = self.groups.range(..end_offset).next();
        slowest.map_or(now, |(_, group)| group.active_at) + READER_STALL_TIMEOUT
    }

    /// Once its timeout has passed, removes whatever retains the oldest data: first the start
    /// that is retained for late subscribers, then the handles, and then the slowest readers.
    pub(super) fn evict_oldest(&mut self, end_offset: u64, now: Instant) {
        if now < self.get_eviction_time(end_offset, now) {
            return;
        }
        if !self.expects_readers() {
            self.groups.pop_first();
        } else if self.retains_start {
            self.retains_start = false;
        } else {
            self.handle_count = 0;
        }
    }
}
