//! Looks in the cache once more, revalidates an expired entry, and stores the response.

use std::{hash::Hash, mem, sync::Arc};

use futures_util::future::Either;
use http::{Method, Request, StatusCode, header::ETAG};
use http_body::Body;
use tokio::time::{Instant, timeout};
use tower::BoxError;

use super::redis;
pub(super) use super::redis::CallFuture;
use crate::{
    ResponseBody,
    cache::{EntryState, Lookup},
    event::{Counter, Event},
    flight::{CallInfo, CallKind, FlightContext as _},
    http::{
        ShareError,
        bounds::HttpService,
        cache::{self, HttpEntry, policy},
        cache_status::{CacheOutcome, ForwardReason},
        cache_write::{PendingEntry, prepare_entry, read_body, store_response},
        call::{HttpCall, RequestInfo, may_miss_followers_writes},
        context::{HttpContext, get_cache},
        follower_view::FollowerView,
        header::get_retry_after,
        output::{HttpOutput, OutputKind, OutputOrigin, OutputParts},
        replay::try_create_empty_body,
    },
    sync,
};

#[inline]
pub(super) fn start_call<S: HttpService<B>, K: Hash + Eq + Send + 'static, B: Send + 'static>(
    call: Box<HttpCall<S, K, B>>,
    context: &Arc<HttpContext<K, B>>,
    call_info: CallInfo,
) -> CallFuture<S, K, B> {
    if get_cache(context).is_some() {
        return Either::Right(Box::pin(run_call(call, context.clone(), call_info)));
    }
    redis::start_call(call, context, call_info)
}

async fn run_call<S: HttpService<B>, K: Hash + Eq + Send + 'static, B: Send + 'static>(
    mut call: Box<HttpCall<S, K, B>>,
    context: Arc<HttpContext<K, B>>,
    call_info: CallInfo,
) -> HttpOutput<S::Body, S::Error> {
    let context = &context;
    let Some(pending) = prepare_entry(&mut call, context) else {
        return redis::start_call(call, context, call_info).await;
    };
    if call_info.kind == CallKind::Background {
        return fetch_and_store(pending, ForwardReason::Stale, call, context, call_info).await;
    }
    let (tracker, now) = (&context.state.tracker, Instant::now());
    let mut reason = ForwardReason::Miss;
    // Another call may have stored the entry, or failed to replace it, since this request missed.
    if let Some(entry) = &pending.old_entry {
        let is_fresh = entry.get_state(tracker, now) == EntryState::Fresh;
        let is_backing_off = || {
            matches!(
                pending.cache.store.classify_entry(Some(entry.clone()), tracker, now),
                Lookup::StaleIfError(_, None)
            )
        };
        let is_accepted = pending.directives.accepts_entry(&entry.freshness, now)
            && !may_miss_followers_writes(context, entry.version.epoch);
        if is_accepted && (is_fresh || is_backing_off()) {
            let ttl = cache::get_ttl(&entry.freshness, now);
            let outcome = if is_fresh {
                CacheOutcome::Hit { ttl }
            } else {
                CacheOutcome::StaleIfError { ttl }
            };
            if is_fresh {
                context.record_events(call_info.labels, [Event::Increment(Counter::CacheHits)]);
            }
            let response = cache::build_response(entry, &pending.directives, now);
            return OutputParts::from_found_response(response, outcome, call.info, context);
        }
        reason = if is_fresh { ForwardReason::Request } else { ForwardReason::Stale };
    }
    // The caller may leave, or need only the head or a part of the body.
    let reads_in_background =
        context.flight_config.finish_abandoned || call.cache_flags.is_made_unconditional;
    let cache = pending.cache.clone();
    let mut output = fetch_and_store(pending, reason, call, context, call_info).await;
    if let Some((_, body, report)) = output.get_own_response()
        && reads_in_background
        && report.is_stored
        && !body.is_buffered()
    {
        let view =
            FollowerView::new(context, &report.request.identity, &report.shareability.audience);
        let handle;
        (*body, handle) = mem::take(body).share_body(view);
        if let Some(reader) = handle.create_reader().map(ResponseBody::<S::Body>::from_follower) {
            let config = &cache.store.config;
            let abandoned_timeout = context.flight_config.abandoned_timeout.unwrap_or_default();
            let read = timeout(
                config.refresh_timeout.max(abandoned_timeout),
                read_body(reader, config.max_entry_size),
            );
            sync::spawn(async move { _ = read.await });
        }
    }
    output
}

async fn fetch_and_store<S: HttpService<B>, K: Hash + Eq + Send + 'static, B: Send + 'static>(
    pending: PendingEntry<K>,
    reason: ForwardReason,
    mut call: Box<HttpCall<S, K, B>>,
    context: &Arc<HttpContext<K, B>>,
    call_info: CallInfo,
) -> HttpOutput<S::Body, S::Error> {
    // With other methods, a matching validator means 412.
    let can_add_validators = matches!(*call.request.method(), Method::GET | Method::HEAD)
        && !pending.directives.is_conditional();
    let mut revalidated = pending
        .old_entry
        .clone()
        .filter(|old| can_add_validators && policy::can_revalidate(&old.value.head));
    let mut unconditional_call = None;
    if let Some(old) = &revalidated {
        unconditional_call =
            old.value.head.headers.contains_key(ETAG).then(|| try_clone_call(&call)).flatten();
        old.value.add_validators(call.request.headers_mut());
    }
    let mut output = loop {
        let mut output = redis::start_call(call, context, call_info).await;
        let not_modified = output
            .get_own_response()
            .map(|(head, ..)| &*head)
            .filter(|head| head.status == StatusCode::NOT_MODIFIED);
        let Some((old, head)) = revalidated.take().zip(not_modified) else { break output };
        if old.value.is_validated_by(&head.headers) {
            break merge_not_modified(output, revalidated.insert(old), context);
        }
        // The 304 is about another representation, so it must not renew the entry.
        pending.cache.store.remove_entry(&old);
        match unconditional_call.take() {
            Some(next) => call = next,
            // The caller did not ask for a 304, and the origin has accepted the entry's validator.
            None => return merge_not_modified(output, &old, context),
        }
    };

    if let (Some(old), Some(report)) = (&pending.old_entry, output.get_report()) {
        let head = if let OutputKind::Response(head, _) = &output.kind { Some(head) } else { None };
        if report.is_failure
            || head.is_some_and(|head| head.status == StatusCode::TOO_MANY_REQUESTS)
        {
            old.record_failure(head.and_then(|head| get_retry_after(&head.headers)));
        }
    }
    let is_stored = store_response(pending, &mut output, revalidated.as_deref(), context);
    if let CacheOutcome::Forwarded { .. } = output.cache_outcome {
        output.cache_outcome =
            CacheOutcome::Forwarded { reason, is_revalidated: revalidated.is_some(), is_stored };
    }
    output
}

/// A copy of a call without a body, if an empty body of its type can be made.
fn try_clone_call<S: Clone, K, B: 'static>(
    call: &HttpCall<S, K, B>,
) -> Option<Box<HttpCall<S, K, B>>> {
    let (original, mut request) = (&call.request, Request::new(try_create_empty_body()?));
    (*request.method_mut(), *request.uri_mut()) =
        (original.method().clone(), original.uri().clone());
    (*request.version_mut(), *request.headers_mut()) =
        (original.version(), original.headers().clone());
    *request.extensions_mut() = original.extensions().clone();
    let mut info =
        RequestInfo::new(call.info.identity.clone(), call.info.grouping.audience.clone());
    (info.grouping.omits_deadlines, info.sends_deadline, info.start_epoch) =
        (call.info.grouping.omits_deadlines, call.info.sends_deadline, call.info.start_epoch);
    let mut copy = HttpCall::new(call.service.clone(), request, info);
    copy.shared_key = call.shared_key.clone();
    Some(copy)
}

/// Replaces a 304 by the response of `entry`, and classifies that.
fn merge_not_modified<K, B, R, E>(
    output: HttpOutput<R, E>,
    entry: &HttpEntry,
    context: &HttpContext<K, B>,
) -> HttpOutput<R, E>
where
    R: Body<Error: Into<BoxError>> + Send + 'static,
    E: ShareError,
{
    let OutputParts {
        kind: OutputKind::Response(mut head, _),
        cache_outcome,
        origin: OutputOrigin::Own(report),
    } = *output
    else {
        return output;
    };
    entry.value.merge_not_modified(&mut head);
    let kind = OutputKind::Response(head, ResponseBody::from_buffered(entry.value.body.clone()));
    OutputParts::new(kind, report.request, report.recorder, context)
        .with_cache_outcome(cache_outcome)
}
