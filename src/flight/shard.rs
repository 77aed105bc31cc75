//! The flights of one shard.

use std::{task::Waker, time::Duration};

use slab::Slab;
use smallvec::SmallVec;
use tokio::{sync::OwnedSemaphorePermit, time::Instant};

use super::{
    call::{Disposition, LookupKey},
    config::FlightConfig,
    index::FlightIndex,
    key_state::KeyStates,
    state::{CompletionAction, FlightState, StartCondition, timing},
    timer_set::TimerKey,
};
use crate::invalidation::Epoch;

/// An empty shard keeps capacity for this many flights.
const RETAINED_CAPACITY: usize = 64;

/// How many calls of one key may run at once because writes have superseded its flights.
const MAX_CALLS_AFTER_WRITES: u32 = 2;

pub(super) struct Flight<K> {
    pub(super) key: K,
    pub(super) hash: u64,
    /// The invalidation epoch when the first call began, or earlier.
    pub(super) epoch: Epoch,
    /// Set when the leader's call is first pending, and moved to `state` when that is created.
    pub(super) leader_waker: Option<Waker>,
    pub(super) state: Option<Box<FlightState>>,
    pub(super) permit: Option<OwnedSemaphorePermit>,
}

pub(super) struct Shard<K> {
    pub(super) flights: Slab<Flight<K>>,
    /// The indexes of the flights that no call has completed yet. Those with equal keys belong
    /// to one series, and all but the newest are superseded.
    index: FlightIndex,
    pub(super) key_states: KeyStates,
    /// The keys of the shard timers that have not fired yet.
    pub(super) timers: Vec<TimerKey>,
    last_state_id: u64,
}

impl<K> Default for Shard<K> {
    fn default() -> Self {
        Self {
            flights: Slab::new(),
            index: FlightIndex::default(),
            key_states: KeyStates::default(),
            timers: Vec::new(),
            last_state_id: 0,
        }
    }
}

impl<K> Shard<K> {
    #[inline]
    pub(super) fn get_flight(&mut self, index: u32) -> &mut Flight<K> {
        &mut self.flights[index as usize]
    }

    /// Finds any one of the key's flights.
    #[inline]
    pub(super) fn find_flight(&self, hash: u64, key: &impl LookupKey<K>) -> Option<u32> {
        self.index.find_index(hash, |index| key.matches_key(&self.flights[index as usize].key))
    }

    #[inline]
    pub(super) fn insert_flight(&mut self, flight: Flight<K>) -> u32 {
        let hash = flight.hash;
        let index = self.flights.insert(flight) as u32;
        self.index.insert_index(hash, index);
        index
    }

    /// Hides the flight from new callers. It matches by index, so it never hides another flight.
    #[inline]
    pub(super) fn close_flight(&mut self, index: u32) {
        let hash = self.get_flight(index).hash;
        self.index.remove_index(hash, index);
    }

    #[inline]
    pub(super) fn remove_flight(&mut self, index: u32) -> Flight<K> {
        self.close_flight(index);
        let flight = self.flights.remove(index as usize);
        if self.flights.capacity() > RETAINED_CAPACITY && self.flights.is_empty() {
            (self.flights, self.index) = (Slab::new(), FlightIndex::default());
        }
        flight
    }

    #[inline]
    pub(super) fn get_or_create_state(&mut self, index: u32) -> &mut FlightState {
        let flight = &mut self.flights[index as usize];
        flight.state.get_or_insert_with(|| {
            self.last_state_id += 1;
            FlightState::with_leader(self.last_state_id, flight.leader_waker.take())
        })
    }

    /// The state with this `id`, unless its flight is complete.
    pub(super) fn get_pending_state(&mut self, index: u32, id: u64) -> Option<&mut FlightState> {
        let state = self.flights.get_mut(index as usize)?.state.as_deref_mut()?;
        (state.id == id && !state.is_complete()).then_some(state)
    }

    /// Decides what to do with the output of a call, and closes the flight if that completes it.
    pub(super) fn complete_call(
        &mut self,
        index: u32,
        waiter_index: u32,
        (disposition, backoff): (Disposition, Option<Duration>),
        config: &FlightConfig,
    ) -> CompletionAction {
        let action =
            self.get_or_create_state(index).complete_call(waiter_index, disposition, config);
        if !matches!(action, CompletionAction::ReturnToCaller | CompletionAction::DeferFailure) {
            self.key_states.record_disposition(
                self.flights[index as usize].hash,
                disposition,
                backoff,
            );
            self.close_flight(index);
        }
        action
    }

    /// Given any flight of a key, finds the one that a new caller may join. `Err` is a flight that
    /// it may not join, which is then superseded.
    #[cold]
    pub(super) fn select_flight(
        &mut self,
        mut index: u32,
        epoch: Epoch,
        get_last_write: &dyn Fn(&K) -> Epoch,
        config: &FlightConfig,
    ) -> Result<u32, u32> {
        if self.get_or_create_state(index).series.is_superseded {
            let mut series = self.get_series(index).into_iter();
            index = series.find(|(_, state)| !state.series.is_superseded).ok_or(index)?.0;
        }
        let has_started = self.get_or_create_state(index).has_started;
        let flight = self.get_flight(index);
        if !has_started {
            flight.epoch = epoch;
        } else if config.strict_freshness
            || (flight.epoch != epoch && flight.epoch < get_last_write(&flight.key))
        {
            let state = self.get_or_create_state(index);
            state.series.id.get_or_insert(state.id);
            state.series.is_superseded = true;
            return Err(index);
        }
        Ok(index)
    }

    /// Creates the state of a new flight that must wait for `condition`, or that follows the
    /// superseded flight `predecessor`. Returns whether its first call is delayed.
    #[cold]
    pub(super) fn schedule_flight(
        &mut self,
        index: u32,
        predecessor: Option<u32>,
        mut condition: StartCondition,
        config: &FlightConfig,
    ) -> bool {
        if predecessor.is_some_and(|it| !self.can_start_flight(it, index, config)) {
            condition = StartCondition::AfterPredecessors;
        }
        let is_delayed = condition != StartCondition::Immediate;
        if is_delayed {
            self.last_state_id += 1;
            let state = FlightState::without_leader(self.last_state_id, condition);
            self.get_flight(index).state = Some(state);
        }
        let series_id = predecessor.and_then(|it| self.get_or_create_state(it).series.id);
        self.get_or_create_state(index).series.id = series_id;
        is_delayed
    }

    /// The flights in the series of this one that are not closed. Empty if it has no series.
    pub(super) fn get_series(&self, index: u32) -> SmallVec<(u32, &FlightState), 4> {
        let flight = &self.flights[index as usize];
        let Some(id) = flight.state.as_ref().and_then(|state| state.series.id) else {
            return SmallVec::new();
        };
        (self.index.list_indexes(flight.hash))
            .filter_map(|index| Some((index, self.flights[index as usize].state.as_deref()?)))
            .filter(|(_, state)| state.series.id == Some(id))
            .collect()
    }

    /// Counts the calls in the series of `member`, except those of `excluded`. Returns the total,
    /// and the number that are not overdue.
    pub(super) fn count_series_calls(&self, member: u32, excluded: u32) -> (u32, u32) {
        let others = self.get_series(member).into_iter().filter(|&(index, _)| index != excluded);
        others.fold((0, 0), |(total, recent), (_, state)| {
            let count = state.count_active_calls();
            (total + count, recent + if state.series.is_overdue { 0 } else { count })
        })
    }

    /// Whether the series of the flight at `index` allows it an extra call at `now`. The joinable
    /// flight has priority, because all new callers depend on it.
    pub(super) fn allows_extra_call(
        &self,
        index: u32,
        now: Instant,
        config: &FlightConfig,
    ) -> bool {
        let mut others = self.get_series(index).into_iter().filter(|&(other, _)| other != index);
        others.all(|(_, state)| {
            state.series.extra_call_at.is_none_or(|at| now >= at + config.extra_call_delay)
                && (state.series.is_superseded
                    || !timing::needs_extra_call_soon(state, now, config))
        })
    }

    /// Whether the flight at `index` may start, given the series of `member`. Overdue calls alone
    /// never block it, or two hung calls would delay every later request.
    pub(super) fn can_start_flight(&self, member: u32, index: u32, config: &FlightConfig) -> bool {
        let (total, recent) = self.count_series_calls(member, index);
        recent == 0 || (!config.strict_freshness && total < MAX_CALLS_AFTER_WRITES)
    }
}
