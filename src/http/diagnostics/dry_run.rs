//! Tracks the flights that a dry run would have had, and compares their callers' responses.

use std::{
    collections::HashMap,
    sync::{Arc, Weak},
};

use super::round::{Evaluation, Round, Sample};
use crate::{http::identity::Audience, invalidation::Epoch, sync::Mutex};

/// Of a longer body, only this many bytes are compared.
const MAX_BODY_SIZE: u64 = 16 << 20;

/// A flight keeps a sample for each caller until its leader ends, so a larger one is split.
const MAX_CALLER_COUNT: usize = 4096;

/// The most different audiences that are followed up in one flight.
const MAX_AUDIENCE_COUNT: usize = 8;

/// The flights that are open, by their hashes.
type OpenFlights = Arc<Mutex<HashMap<u64, OpenFlight>>>;

struct OpenFlight {
    round: Weak<Round>,
    started: Epoch,
    caller_count: usize,
}

#[derive(Default)]
pub(in crate::http) struct DryRun(OpenFlights);

/// Dropping it closes the flight, as the end of the leader's call does.
pub(in crate::http) struct LeaderGuard {
    flights: OpenFlights,
    hash: u64,
    round: Weak<Round>,
}

impl DryRun {
    /// Joins the flight with `hash`, unless it started before `last_write`, or else leads a new one.
    pub(in crate::http) fn join_flight(
        &self,
        hash: u64,
        (epoch, last_write): (Epoch, Epoch),
        evaluation: Evaluation,
    ) -> (Arc<Round>, Option<LeaderGuard>) {
        let mut flights = self.0.lock();
        if let Some(flight) = flights.get_mut(&hash)
            && flight.started >= last_write
            && flight.caller_count < MAX_CALLER_COUNT
            && let Some(round) = flight.round.upgrade()
        {
            flight.caller_count += 1;
            return (round, None);
        }
        let round = Round::new(MAX_BODY_SIZE, evaluation);
        flights.insert(
            hash,
            OpenFlight { round: Arc::downgrade(&round), started: epoch, caller_count: 1 },
        );
        let guard = LeaderGuard { flights: self.0.clone(), hash, round: Arc::downgrade(&round) };
        (round, Some(guard))
    }
}

impl Drop for LeaderGuard {
    fn drop(&mut self) {
        let mut flights = self.flights.lock();
        if flights.get(&self.hash).is_some_and(|flight| flight.round.ptr_eq(&self.round)) {
            flights.remove(&self.hash);
        }
    }
}

/// Of the callers that would have got another's response, how many got an equal one from their own
/// calls, and how many a different one.
pub(in crate::http) fn count_dry_run_results(samples: &[Sample]) -> (usize, usize) {
    let (mut match_count, mut mismatch_count) = (0, 0);
    let mut digests = HashMap::new();
    let mut audiences: Vec<&Audience> = Vec::new();
    for sample in samples {
        let get_variant = |index: usize, audience: &Audience| {
            (index, audience.get_variant(sample.identity.get_or_encode_head()).into_owned())
        };
        let mut variants =
            audiences.iter().enumerate().map(|(index, audience)| get_variant(index, audience));
        match variants.find_map(|variant| digests.get(&variant)) {
            Some(&digest) if digest == sample.digest => match_count += 1,
            Some(_) => mismatch_count += 1,
            None => {
                let Some(audience) = &sample.audience else { continue };
                let index = audiences
                    .iter()
                    .position(|known| *known == audience)
                    .unwrap_or(audiences.len());
                if index < MAX_AUDIENCE_COUNT {
                    audiences.extend((index == audiences.len()).then_some(audience));
                    digests.insert(get_variant(index, audience), sample.digest);
                }
            }
        }
    }
    (match_count, mismatch_count)
}
