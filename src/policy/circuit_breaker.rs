//! A circuit breaker that takes one sample per flight.

use std::{collections::VecDeque, sync::Arc, time::Duration};

use tokio::time::Instant;

use crate::{
    sync::Mutex,
    time::{clamp_interval, extend_by_retry_after},
};

/// How long a probe's stream must last to count as a success. Its trailers may be hours away.
const PROBE_SUCCESS_DELAY: Duration = Duration::from_secs(1);

/// When a circuit breaker opens, and for how long.
///
/// It opens when enough of the latest flights have failed. While it is open, a request that would
/// start a flight fails at once. After [`open_for`](Self::open_for), one flight is let through as a
/// probe: its success closes the breaker, and its failure opens it again. A gRPC stream counts as a
/// success once it has lasted a second.
///
/// A failure is an error, a timeout, a 5xx, or gRPC `UNKNOWN`, `DEADLINE_EXCEEDED`, `INTERNAL`,
/// `UNAVAILABLE` or `DATA_LOSS`.
///
/// ```
/// use std::time::Duration;
/// use tower_coalesce::{CircuitBreaker, Group};
///
/// let breaker = CircuitBreaker::default().opens_at(5, 10).open_for(Duration::from_secs(2));
/// let users: Group<u64, String, std::io::Error> = Group::new().circuit_breaker(breaker);
/// ```
#[derive(Clone, Copy, Debug)]
pub struct CircuitBreaker {
    failure_threshold: usize,
    window_size: usize,
    open_duration: Duration,
}

impl Default for CircuitBreaker {
    fn default() -> Self {
        Self { failure_threshold: 10, window_size: 20, open_duration: Duration::from_secs(5) }
    }
}

impl CircuitBreaker {
    /// Opens when `failures` (at least 1) of the last `flights` have failed. The default is 10 of 20.
    #[must_use]
    pub fn opens_at(self, failures: u16, flights: u16) -> Self {
        let failure_threshold = usize::from(failures.max(1));
        Self { failure_threshold, window_size: usize::from(flights).max(failure_threshold), ..self }
    }

    /// Sets how long the breaker stays open before each probe. The default is 5 seconds.
    ///
    /// If the failure that opens it has a longer `Retry-After`, that applies, up to 60 seconds.
    #[must_use]
    pub fn open_for(self, duration: Duration) -> Self {
        Self { open_duration: clamp_interval(duration), ..self }
    }

    pub(crate) fn build_breaker(self) -> Arc<Breaker> {
        Arc::new(Breaker { config: self, circuit: Mutex::default() })
    }
}

pub(crate) struct Breaker {
    config: CircuitBreaker,
    circuit: Mutex<Circuit>,
}

#[derive(Default)]
struct Circuit {
    /// `Some` while the circuit is open. Starting a probe advances it, so that a probe that hangs
    /// or is cancelled is followed by another.
    next_probe_at: Option<Instant>,
    /// When a probe whose response is still streaming closes the circuit.
    closes_at: Option<Instant>,
    /// Incremented when the circuit opens or closes. Permits of earlier generations are ignored.
    generation: u64,
    /// `true` for each failure among the latest flights.
    recent_results: VecDeque<bool>,
    failure_count: usize,
}

impl Circuit {
    /// Opens the circuit until `next_probe_at`, or closes it.
    fn reset_circuit(&mut self, next_probe_at: Option<Instant>) {
        *self = Self { next_probe_at, generation: self.generation + 1, ..Self::default() };
    }
}

/// Lets one call record its result.
pub(super) struct Permit {
    breaker: Arc<Breaker>,
    generation: u64,
    is_probe: bool,
}

impl Breaker {
    /// Returns `None` if the circuit is open and no probe is due.
    pub(super) fn try_acquire_permit(self: &Arc<Self>, now: Instant) -> Option<Permit> {
        let mut circuit = self.circuit.lock();
        if circuit.closes_at.is_some_and(|closes_at| now >= closes_at) {
            circuit.reset_circuit(None);
        }
        match &mut circuit.next_probe_at {
            Some(probe_at) if now < *probe_at => return None,
            Some(probe_at) => *probe_at = now + self.config.open_duration,
            None => {}
        }
        Some(self.create_permit(&circuit))
    }

    /// For a further call of a flight that has been admitted.
    pub(super) fn force_acquire_permit(self: &Arc<Self>) -> Permit {
        self.create_permit(&self.circuit.lock())
    }

    fn create_permit(self: &Arc<Self>, circuit: &Circuit) -> Permit {
        let is_probe = circuit.next_probe_at.is_some();
        Permit { breaker: self.clone(), generation: circuit.generation, is_probe }
    }

    /// The time until the next probe may start.
    pub(crate) fn get_retry_after(&self, now: Instant) -> Duration {
        let next_probe_at = self.circuit.lock().next_probe_at;
        next_probe_at.map_or(Duration::ZERO, |probe_at| probe_at.saturating_duration_since(now))
    }
}

impl Permit {
    /// Records that the response has begun. Its result may be known only when its stream ends.
    pub(super) fn record_response_head(&self) {
        if self.is_probe {
            self.update_circuit(|circuit| {
                circuit.closes_at.get_or_insert(Instant::now() + PROBE_SUCCESS_DELAY);
            });
        }
    }

    /// Records no result, and reverts [`record_response_head`](Self::record_response_head) unless
    /// the stream has already lasted long enough.
    pub(super) fn discard_call(self) {
        if self.is_probe {
            self.update_circuit(|circuit| {
                circuit.closes_at.take_if(|closes_at| Instant::now() < *closes_at);
            });
        }
    }

    pub(super) fn record_result(self, failed: bool, retry_after: Option<Duration>, now: Instant) {
        let config = self.breaker.config;
        self.update_circuit(|circuit| {
            if circuit.next_probe_at.is_none() {
                if circuit.recent_results.len() == config.window_size {
                    let oldest_failed = circuit.recent_results.pop_front() == Some(true);
                    circuit.failure_count -= usize::from(oldest_failed);
                }
                circuit.recent_results.push_back(failed);
                circuit.failure_count += usize::from(failed);
                if circuit.failure_count < config.failure_threshold {
                    return;
                }
            }
            let open_duration = extend_by_retry_after(config.open_duration, retry_after);
            circuit.reset_circuit(failed.then(|| now + open_duration));
        });
    }

    /// Does nothing if the circuit has opened or closed since this permit was created.
    fn update_circuit(&self, update: impl FnOnce(&mut Circuit)) {
        let mut circuit = self.breaker.circuit.lock();
        if circuit.generation == self.generation {
            update(&mut circuit);
        }
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::advance;

    use super::*;

    /// Returns a breaker that one failure with `retry_after` has just opened.
    fn create_open_breaker(retry_after: Option<Duration>) -> Arc<Breaker> {
        let (breaker, now) =
            (CircuitBreaker::default().opens_at(1, 1).build_breaker(), Instant::now());
        breaker.try_acquire_permit(now).unwrap().record_result(true, retry_after, now);
        breaker
    }

    #[tokio::test(start_paused = true)]
    async fn retry_after_extends_the_open_duration_up_to_a_minute() {
        for (retry_after, expected) in [(1, 5), (20, 20), (u64::MAX, 60)] {
            let breaker = create_open_breaker(Some(Duration::from_secs(retry_after)));
            assert_eq!(breaker.get_retry_after(Instant::now()), Duration::from_secs(expected));
        }
    }

    #[tokio::test(start_paused = true)]
    async fn discarded_probe_leaves_the_breaker_open() {
        for is_discarded in [false, true] {
            let breaker = create_open_breaker(None);
            advance(Duration::from_secs(5)).await;
            let probe = breaker.try_acquire_permit(Instant::now()).unwrap();
            probe.record_response_head();
            if is_discarded {
                probe.discard_call();
            }
            advance(PROBE_SUCCESS_DELAY).await;
            assert_eq!(breaker.try_acquire_permit(Instant::now()).is_none(), is_discarded);
        }
    }
}
