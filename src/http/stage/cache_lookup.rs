//! Serves a request from the cache, or passes it on and completes its response.

use std::{hash::Hash, ops::Range, sync::Arc, time::Duration};

use futures_util::{StreamExt, stream};
use http::{Response, StatusCode};
use http_body::{Body, Frame};
use http_body_util::BodyExt;
use tokio::time::Instant;
use tower::BoxError;

use super::flight::{self, ResponseFuture};
use crate::{
    Cause, ResponseBody,
    cache::Lookup,
    event::{Counter, Event, EventLabels},
    flight::{CallInfo, FlightContext as _},
    http::{
        bounds::HttpService,
        cache::{
            self, CacheRequest, HttpCache, HttpEntry,
            conditional::{RequestDirectives, remove_preconditions},
        },
        cache_status::CacheOutcome,
        cache_write::read_body,
        call::{CacheFlags, HttpCall, IdentifiedRequest},
        context::{HttpContext, get_cache},
        header::get_body_length,
        invalidation::TaggedRequest,
        output::OutputKind,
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
    match get_cache(request.context) {
        Some(cache) => serve_with_cache(request, cache),
        None => flight::serve_request(request),
    }
}

fn serve_with_cache<S: HttpService<B>, K: Hash + Eq + Send + 'static, B: Send + 'static>(
    mut identified: IdentifiedRequest<'_, S, K, B>,
    cache: &HttpCache<K>,
) -> ResponseFuture<S, K, B> {
    let IdentifiedRequest { context, labels, ref key, ref request, ref identity, .. } = identified;
    let (tracker, headers, now) = (&context.state.tracker, request.headers(), Instant::now());
    let Some(directives) = RequestDirectives::from_request(request.method(), headers, identity)
    else {
        return flight::serve_request(identified);
    };
    let (tagged, is_identity_range) =
        (TaggedRequest::new(tracker, request), directives.is_identity_range());
    let entry = cache.find_entry(
        &CacheRequest {
            key,
            identity,
            tagged,
            is_identity_range,
            coverage: &context.options.coverage,
        },
        tracker,
        now,
    );
    let (has_entry, labels) =
        (entry.is_some(), EventLabels { hash: identity.get_primary_hash(), ..labels });
    let accepted = entry.filter(|entry| directives.accepts_entry(&entry.freshness, now));

    let (entry, permit, is_backing_off) =
        match cache.store.look_up_entry(accepted, now, context, labels) {
            Lookup::Fresh(entry, permit) | Lookup::Stale(entry, permit) => (entry, permit, false),
            Lookup::StaleIfError(entry, permit) => (entry, permit, true),
            Lookup::Expired(entry) => {
                return serve_miss(identified, cache, directives, Some(entry), true);
            }
            Lookup::Miss => return serve_miss(identified, cache, directives, None, has_entry),
        };
    if let Some(permit) = permit {
        if directives.is_conditional() {
            remove_preconditions(identified.request.headers_mut(), &mut identified.identity);
        }
        let (_, mut call) = identified.into_call();
        call.cache_flags.is_identity_range = is_identity_range;
        let max_size = cache.store.config.max_entry_size;
        permit.spawn_refresh(context, labels, |call_info| {
            refresh_entry(call, context.clone(), call_info, max_size)
        });
    }
    let (mut response, ttl) =
        (cache::build_response(&entry, &directives, now), cache::get_ttl(&entry.freshness, now));
    let outcome =
        if is_backing_off { CacheOutcome::StaleIfError { ttl } } else { CacheOutcome::Hit { ttl } };
    context.options.annotate_response(&mut response, outcome, Duration::ZERO);
    ResponseFuture::from_response(response)
}

/// Sends a request that the cache has already served, only to update the cache.
async fn refresh_entry<S: HttpService<B>, K: Hash + Eq + Send + 'static, B: Send + 'static>(
    mut call: Box<HttpCall<S, K, B>>,
    context: Arc<HttpContext<K, B>>,
    call_info: CallInfo,
    max_size: u64,
) {
    call.remove_deadline();
    if call.get_or_compute_key(&context).is_none() {
        return;
    }
    let output = flight::run_background_call(call, context, call_info).await;
    let is_stored = output.get_report().is_some_and(|report| report.is_stored);
    if let (true, OutputKind::Response(_, body)) = (is_stored, output.kind) {
        read_body(body, max_size).await;
    }
}

/// Sends the request to its flight. If that fails this caller, serves `fallback` where it may.
///
/// Each caller falls back for itself, so that the breaker, hedging and the counters see the failure.
#[inline(never)]
fn serve_miss<S: HttpService<B>, K: Hash + Eq + Send + 'static, B: Send + 'static>(
    mut identified: IdentifiedRequest<'_, S, K, B>,
    cache: &HttpCache<K>,
    directives: RequestDirectives,
    fallback: Option<Arc<HttpEntry>>,
    has_entry: bool,
) -> ResponseFuture<S, K, B> {
    let IdentifiedRequest { context, labels, ref identity, .. } = identified;
    let (protocol, arrived_at) = (identity.protocol, Instant::now());
    // The whole response fills the cache, and this stage then evaluates the preconditions.
    let may_be_storable = || {
        let is_unstorable =
            context.options.shared.hints.get_hint(identity).is_some_and(|hint| hint.is_unstorable);
        !is_unstorable && directives.starts_within(cache.store.config.max_entry_size)
    };
    let is_made_unconditional = directives.is_conditional() && (has_entry || may_be_storable());
    if is_made_unconditional {
        remove_preconditions(identified.request.headers_mut(), &mut identified.identity);
    }
    let (key, mut call) = identified.into_call();
    call.cache_flags = CacheFlags {
        accepts_pending_entry: directives.accepts_any_age(),
        is_made_unconditional,
        is_identity_range: directives.is_identity_range(),
    };
    let response = flight::serve_call(key, call, context, labels);
    let fallback =
        fallback.filter(|entry| entry.can_serve_on_error(&context.state.tracker, arrived_at));
    if fallback.is_none() && !is_made_unconditional {
        return response;
    }

    let context = context.clone();
    ResponseFuture::from_future(async move {
        let (result, now) = (response.await, Instant::now());
        let has_failed = result.as_ref().map_or(true, |response| {
            response.status() == StatusCode::TOO_MANY_REQUESTS
                || response.extensions().get::<Cause>().is_some()
                || context.options.sharing.is_failure(
                    response.status(),
                    response.headers(),
                    protocol,
                )
        });
        let Some(entry) = fallback
            .filter(|entry| has_failed && entry.can_serve_on_error(&context.state.tracker, now))
        else {
            return result.map(|response| {
                if is_made_unconditional {
                    apply_preconditions(response, &directives)
                } else {
                    response
                }
            });
        };
        context.record_events(labels, [Event::Increment(Counter::StaleHits)]);
        let mut response = cache::build_response(&entry, &directives, now);
        let outcome = CacheOutcome::StaleIfError { ttl: cache::get_ttl(&entry.freshness, now) };
        context.options.annotate_response(&mut response, outcome, now - arrived_at);
        Ok(response)
    })
}

fn apply_preconditions<R: Body<Error: Into<BoxError>> + Send + 'static>(
    response: Response<ResponseBody<R>>,
    directives: &RequestDirectives,
) -> Response<ResponseBody<R>> {
    let (mut head, body) = response.into_parts();
    let length = get_body_length(&head.headers, &body);
    let body = match directives.apply_preconditions(&mut head, length) {
        None => body,
        Some(part) if part.is_empty() => ResponseBody::default(),
        Some(part) => slice_body(body, part),
    };
    Response::from_parts(head, body)
}

/// The bytes of `body` within `part`. A body that ends before `part` does yields an error.
fn slice_body<R: Body<Error: Into<BoxError>> + Send + 'static>(
    body: ResponseBody<R>,
    part: Range<u64>,
) -> ResponseBody<R> {
    let Range { start, end } = part;
    let frames =
        stream::try_unfold((Box::pin(body), 0), move |(mut body, mut offset)| async move {
            while offset < end {
                let frame =
                    body.frame().await.transpose()?.and_then(|frame| frame.into_data().ok());
                let data = frame.ok_or_else(|| {
                    format!(
                        "the response body ended at byte {offset}, before the range's end {end}"
                    )
                })?;
                let to_index =
                    |position: u64| position.saturating_sub(offset).min(data.len() as u64) as usize;
                let selected = data.slice(to_index(start)..to_index(end));
                offset += data.len() as u64;
                if !selected.is_empty() {
                    return Ok::<_, BoxError>(Some((Frame::data(selected), (body, offset))));
                }
            }
            Ok(None)
        });
    ResponseBody::from_frames(frames.fuse().boxed())
}
