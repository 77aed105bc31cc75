//! Joins a request to a response that is still streaming, or else to its flight.

use std::{hash::Hash, sync::Arc, time::Duration};

use super::flight::FlightStage;
use crate::{
    event::{Counter, Event, EventLabels},
    flight::FlightContext as _,
    http::{
        ResponseFuture,
        bounds::HttpService,
        cache_status::CacheOutcome,
        call::{HttpCall, IdentifiedRequest},
        context::HttpContext,
        stream_lookup::join_response,
    },
};

#[inline]
pub(in crate::http) fn serve_request<
    S: HttpService<B>,
    K: Hash + Eq + Send + 'static,
    B: Send + 'static,
>(
    request: IdentifiedRequest<'_, S, K, B>,
) -> ResponseFuture<S, K, B> {
    let (context, labels) = (request.context, request.labels);
    let (key, call) = request.into_call();
    serve_call(key, call, context, labels)
}

#[inline]
pub(super) fn serve_call<S: HttpService<B>, K: Hash + Eq + Send + 'static, B: Send + 'static>(
    key: K,
    call: Box<HttpCall<S, K, B>>,
    context: &Arc<HttpContext<K, B>>,
    labels: EventLabels,
) -> ResponseFuture<S, K, B> {
    let (key, labels) = call.build_flight_key(key, context, labels);
    if (context.options.joins_streaming || call.cache_flags.accepts_pending_entry)
        && let Some((mut response, _)) = join_response(&call, &key, labels.hash, context)
    {
        context.record_events(
            labels,
            [Event::Increment(Counter::Requests), Event::Increment(Counter::Followers)],
        );
        context.options.annotate_response(&mut response, CacheOutcome::Collapsed, Duration::ZERO);
        return ResponseFuture::from_response(response);
    }
    ResponseFuture::from_flight(FlightStage::new(call, key, context, labels))
}
