//! The headers in which a caller states its deadline.

use std::time::Duration;

use http::{HeaderMap, HeaderName, HeaderValue};
use smallvec::SmallVec;
use tokio::time::Instant;

use super::{
    classify::{HeaderClass, classify_header},
    parse::{parse_decimal, parse_grpc_timeout},
};
use crate::time::clamp_duration;

/// Lowers `timeout` to the one that a header of class [`HeaderClass::Deadline`] states, if any.
pub(in crate::http) fn shorten_timeout(timeout: &mut Option<Duration>, name: &str, value: &[u8]) {
    *timeout = timeout.iter().copied().chain(parse_timeout(name, value)).min();
}

/// A malformed value counts as expired, so that the backend's rejection of it reaches nobody else.
fn parse_timeout(name: &str, value: &[u8]) -> Option<Duration> {
    let amount = || parse_decimal(value.trim_ascii());
    let timeout = match name {
        "grpc-timeout" => parse_grpc_timeout(value),
        "request-timeout" => amount().map(Duration::from_secs),
        // Envoy's way to say that there is no timeout.
        "x-envoy-expected-rq-timeout-ms" if amount() == Some(0) => return None,
        _ => amount().map(Duration::from_millis),
    };
    Some(clamp_duration(timeout.unwrap_or_default()))
}

pub(in crate::http) fn remove_deadline_headers(headers: &mut HeaderMap) {
    let names = headers.keys().filter(|name| classify_header(name) == HeaderClass::Deadline);
    for name in names.cloned().collect::<SmallVec<HeaderName, 2>>() {
        headers.remove(name);
    }
}

/// The `grpc-timeout` that ends at `deadline`, rounded up to the eight digits that it may have.
pub(in crate::http) fn encode_grpc_timeout(deadline: Instant) -> HeaderValue {
    let micros = deadline.saturating_duration_since(Instant::now()).as_micros();
    let (amount, unit) = [(1, 'u'), (1_000, 'm'), (1_000_000, 'S'), (60_000_000, 'M')]
        .into_iter()
        .map(|(size, unit)| (micros.div_ceil(size), unit))
        .find(|&(amount, _)| amount < 100_000_000)
        .expect("a deadline is at most ten years away");
    format!("{amount}{unit}").try_into().expect("digits and a letter are a valid header value")
}
