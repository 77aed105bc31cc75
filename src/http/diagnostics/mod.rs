//! Tells the user what the layer does not share, and why. No value of a request is ever logged.

mod advice;
mod dry_run;
mod inputs;
mod mismatch_log;
mod near_miss;
mod round;

use std::sync::Once;

use crate::{Bypass, telemetry::LOG_TARGET};

pub(super) use self::{
    dry_run::{DryRun, count_dry_run_results},
    mismatch_log::MismatchLogger,
    near_miss::{NearMissDetector, OverlapProbe, group_by_target},
    round::{Evaluation, Round, Sample},
};

#[derive(Default)]
pub(super) struct Diagnostics {
    pub(super) near_misses: NearMissDetector,
    pub(super) advisor: advice::Advisor,
    pub(super) dry_run: DryRun,
    pub(super) mismatch_logger: MismatchLogger,
    pub(super) undeclared_grpc: WarnOnce,
    unknown_uri: WarnOnce,
    session: WarnOnce,
    unknown_client: WarnOnce,
    pub(super) nested_predicate: WarnOnce,
    pub(super) dry_run_mismatch: WarnOnce,
}

impl Diagnostics {
    /// Warns once of each reason to pass requests through that a setting can remove.
    pub(super) fn warn_of_bypass(&self, layer: &str, reason: Bypass) {
        let (warning, message) = match reason {
            Bypass::UnknownUri => (
                &self.unknown_uri,
                "not coalescing: axum's original URI cannot be read; enable the feature `axum` and use axum 0.8",
            ),
            Bypass::Session => (
                &self.session,
                "not coalescing: a request carries a session or cookie jar from an outer layer; move that layer \
                 inside this one, or see \"Sessions\" in docs/keys.md",
            ),
            Bypass::UnknownClient => (
                &self.unknown_client,
                "not coalescing: a request's connection info cannot be read; enable the feature `tonic` or `axum`, \
                 or put what the response needs of it in the key and add `key_covers_client()`",
            ),
            _ => return,
        };
        warning.log_warning(layer, message);
    }
}

/// A warning that a layer logs once.
pub(super) struct WarnOnce(Once);

impl Default for WarnOnce {
    fn default() -> Self {
        Self(Once::new())
    }
}

impl WarnOnce {
    pub(super) fn log_warning(&self, layer: &str, message: &str) {
        self.0.call_once_force(|_| tracing::warn!(target: LOG_TARGET, layer, "{message}"));
    }

    pub(super) fn is_logged(&self) -> bool {
        self.0.is_completed()
    }
}
