//! When an entry may be refreshed: ahead of its expiry, and after a failure.

use std::{
    sync::atomic::{AtomicU32, Ordering::Relaxed},
    time::Duration,
};

use tokio::time::Instant;

use super::Freshness;
use crate::sync::Mutex;

/// The delay after a refresh that did not replace its entry, and after the first failure.
const MIN_RETRY_DELAY: Duration = Duration::from_secs(1);

/// The delay doubles with each consecutive failure, this many times at most.
const MAX_BACKOFF_EXPONENT: u32 = 4;

const MAX_RETRY_AFTER: Duration = Duration::from_mins(5);

/// For this long after a backoff period, a request gets the stale entry and starts the next call in
/// the background. A later one waits for the call, because the backend may have recovered long ago.
const BACKGROUND_RETRY_WINDOW: Duration = Duration::from_secs(1);

pub(super) struct RefreshState {
    /// Stops at `refresh_min_hits`, so that a hit on a hot entry writes nothing.
    hit_count: AtomicU32,
    /// When an entry with `refresh_min_hits` hits is refreshed.
    refresh_at: Instant,
    attempts: Mutex<Attempts>,
}

struct Attempts {
    /// The earliest start of the next refresh.
    retry_at: Instant,
    is_running: bool,
    /// The number of consecutive failures.
    failure_count: u32,
}

impl RefreshState {
    pub(super) fn new(freshness: &Freshness, call_started: Instant) -> Self {
        let fresh_duration = freshness.get_fresh_duration();
        let call_duration = freshness.received - call_started;
        let min_lead_time = (fresh_duration / 10).max(call_duration * 2).min(fresh_duration / 4);
        let lead_time = min_lead_time.mul_f64(1.0 + fastrand::f64());
        let attempts = Attempts { retry_at: call_started, is_running: false, failure_count: 0 };
        Self {
            hit_count: AtomicU32::new(0),
            refresh_at: freshness.received + fresh_duration.saturating_sub(lead_time),
            attempts: Mutex::new(attempts),
        }
    }

    /// Counts a hit on a fresh entry, and returns whether to refresh it ahead of its expiry.
    pub(super) fn record_hit(&self, min_hits: u32, now: Instant) -> bool {
        let is_popular = self.hit_count.load(Relaxed) >= min_hits
            || self.hit_count.fetch_add(1, Relaxed) >= min_hits - 1;
        is_popular && now >= self.refresh_at
    }

    /// Calls `acquire` if a refresh may start, and marks it as running if that returns a value.
    pub(super) fn try_start<T>(
        &self,
        now: Instant,
        acquire: impl FnOnce() -> Option<T>,
    ) -> Option<T> {
        let mut attempts = self.attempts.lock();
        if attempts.is_running || now < attempts.retry_at {
            return None;
        }
        acquire().inspect(|_| attempts.is_running = true)
    }

    /// Ends the refresh that [`try_start`](Self::try_start) started.
    pub(super) fn finish_refresh(&self, now: Instant) {
        let mut attempts = self.attempts.lock();
        attempts.is_running = false;
        // A failure would have moved `retry_at` into the future.
        if attempts.retry_at <= now {
            (attempts.retry_at, attempts.failure_count) = (now + MIN_RETRY_DELAY, 0);
        }
    }

    pub(super) fn record_failure(&self, retry_after: Option<Duration>, now: Instant) {
        let mut attempts = self.attempts.lock();
        // Concurrent calls that fail within one period count once.
        if attempts.retry_at <= now || attempts.failure_count == 0 {
            attempts.failure_count = attempts.failure_count.saturating_add(1);
        }
        let delay = match retry_after {
            Some(delay) => delay.clamp(MIN_RETRY_DELAY, MAX_RETRY_AFTER),
            None => MIN_RETRY_DELAY * (1 << (attempts.failure_count - 1).min(MAX_BACKOFF_EXPONENT)),
        };
        attempts.retry_at = attempts.retry_at.max(now + delay);
    }

    /// Whether the last call failed so recently that callers should not wait for another.
    pub(super) fn is_backing_off(&self, now: Instant) -> bool {
        let attempts = self.attempts.lock();
        attempts.failure_count > 0
            && (attempts.is_running || now < attempts.retry_at + BACKGROUND_RETRY_WINDOW)
    }
}
