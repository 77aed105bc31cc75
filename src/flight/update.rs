//! Changes to a flight that affect its shard, its series or its timers.

use std::task::Waker;

use smallvec::SmallVec;
use tokio::time::Instant;

use super::{
    config::FlightConfig,
    key_state::KeyState,
    shard::{Flight, Shard},
    state::{DetachedCall, FlightResult, FlightState, StartCondition, WakeMode, timing},
};

/// What must wait until the shard is unlocked.
pub(super) struct DeferredActions<K> {
    pub(super) wakers: Vec<Waker>,
    /// Flights to account for and drop. Their remaining waiters are woken.
    pub(super) removed_flights: SmallVec<Flight<K>, 1>,
    pub(super) calls_to_spawn: Vec<DetachedCall>,
    pub(super) calls_to_drop: Vec<DetachedCall>,
}

/// A locked shard.
pub(super) struct ShardUpdate<'a, K> {
    pub(super) shard: &'a mut Shard<K>,
    pub(super) config: &'a FlightConfig,
    pub(super) deferred: &'a mut DeferredActions<K>,
}

impl<K> ShardUpdate<'_, K> {
    #[inline]
    pub(super) fn get_state(&mut self, index: u32) -> &mut FlightState {
        self.shard.get_or_create_state(index)
    }

    #[inline]
    pub(super) fn remove_flight(&mut self, index: u32) {
        self.deferred.removed_flights.push(self.shard.remove_flight(index));
    }

    /// Restores the invariants of a flight that is not complete, which may complete it.
    pub(super) fn ensure_progress(&mut self, index: u32, wake_mode: WakeMode) {
        let state = self.shard.get_or_create_state(index);
        match state.ensure_progress(self.config, wake_mode, &mut self.deferred.wakers) {
            Some(result) => self.complete_flight(index, result),
            None => {
                if state.is_abandoned() {
                    self.deferred.calls_to_spawn.append(&mut state.unadopted_calls);
                }
                self.release_queued_flight(index);
            }
        }
    }

    /// Sets the result of a flight that has none yet.
    #[inline]
    pub(super) fn complete_flight(&mut self, index: u32, result: FlightResult) {
        if self.get_state(index).series.id.is_some() {
            self.shard.close_flight(index);
            self.release_queued_flight(index);
        }
        let state = self.shard.get_or_create_state(index);
        state.result.get_or_init(|| result);
        if state.is_leader_unattached {
            self.deferred.wakers.extend(state.take_wakers());
            self.deferred.calls_to_drop.append(&mut state.unadopted_calls);
            self.shard.close_flight(index);
        } else {
            self.remove_flight(index);
        }
    }

    /// Lets the flight that is queued behind this one start, if the limit on calls allows it.
    fn release_queued_flight(&mut self, index: u32) {
        let queued = self.shard.get_series(index).into_iter().find(|(_, state)| state.is_queued());
        let Some((queued, _)) = queued else { return };
        if !self.shard.can_start_flight(queued, queued, self.config) {
            return;
        }
        let hash = self.shard.get_flight(queued).hash;
        let key_state = self.shard.key_states.get_state(hash);
        let condition = match key_state {
            Some((KeyState::Backoff, expires_at)) => StartCondition::At(expires_at),
            _ => StartCondition::Immediate,
        };
        self.shard.get_or_create_state(queued).allow_start(condition, &mut self.deferred.wakers);
        match key_state {
            Some((KeyState::Unshareable, _)) => {
                self.complete_flight(queued, FlightResult::Unshared)
            }
            _ => self.ensure_progress(queued, WakeMode::All),
        }
    }

    /// Makes the transitions that are due. Returns when to do so next, unless the flight has ended.
    pub(super) fn process_timers(&mut self, index: u32, id: u64) -> Option<Instant> {
        let was_queued = self.shard.get_pending_state(index, id)?.is_queued();
        let (_, other_call_count) = self.shard.count_series_calls(index, index);
        let now = Instant::now();
        let allows_extra_call = self.shard.allows_extra_call(index, now, self.config);
        let state = self.shard.get_or_create_state(index);
        timing::process_timers(
            state,
            now,
            other_call_count,
            allows_extra_call,
            self.config,
            &mut self.deferred.wakers,
        );
        let wake_mode = timing::get_wake_mode(state, now);
        if was_queued && !state.is_queued() {
            for other in self.get_other_flights(index) {
                self.get_state(other).series.is_overdue = true;
            }
        }
        self.ensure_progress(index, wake_mode);
        Some(timing::get_next_deadline(self.shard.get_pending_state(index, id)?, now, self.config))
    }

    /// The indexes of the other flights in the series.
    pub(super) fn get_other_flights(&self, index: u32) -> Vec<u32> {
        let series = self.shard.get_series(index).into_iter();
        series.map(|(other, _)| other).filter(|&other| other != index).collect()
    }
}
