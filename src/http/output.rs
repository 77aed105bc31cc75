//! The output of an HTTP call: how it is classified, recorded and split among callers.

use std::{
    hash::Hash,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use futures_util::future::BoxFuture;
use http::{HeaderMap, Response, StatusCode, response::Parts};
use http_body::Body;
use tokio::time::Instant;
use tower::BoxError;

use super::{
    ShareError,
    cache_status::CacheOutcome,
    call::RequestInfo,
    context::{HttpContext, get_cache},
    diagnostics::{Round, Sample},
    follower_view::FollowerView,
    grpc::Code,
    header::{get_body_length, get_retry_after},
    identity::{Audience, Hint, RequestIdentity},
    restriction::Restriction,
    sharing::Shareability,
    streaming::PendingEntryLimits,
    truncation::{self, BodyDeadline, DeadlineEffect},
};
use crate::{
    ResponseBody,
    body::{BodyEnd, BodyHandle},
    event::{Cause, Event, EventLabels, Unshared},
    flight::{CallOutput, Disposition, FlightContext as _},
    policy::CallRecorder,
};

/// `X` only repeats what `E` says, for the reason that [`FlightFuture`](crate::flight::FlightFuture)
/// gives. It is boxed, because it is large and the engine moves it many times.
pub(super) type HttpOutput<R, E, X = <E as ShareError>::Shared> = Box<OutputParts<R, E, X>>;

pub(super) struct OutputParts<R, E, X = <E as ShareError>::Shared> {
    pub(super) kind: OutputKind<R, E, X>,
    pub(super) cache_outcome: CacheOutcome,
    pub(super) origin: OutputOrigin,
}

pub(super) enum OutputKind<R, E, X = <E as ShareError>::Shared> {
    Response(Parts, ResponseBody<R>),
    Error(E),
    SharedError(X),
    LayerError(Cause),
    /// The shared output may not be valid for this follower. The future yields one that is.
    Deferred(BoxFuture<'static, HttpOutput<R, E, X>>),
}

pub(super) enum OutputOrigin {
    /// The output was obtained for this caller's request.
    Own(CallReport),
    /// It is a copy of another caller's.
    Shared {
        /// The follower must check its request against it.
        restriction: Option<Arc<Restriction>>,
        /// When the flight completed. It ends every follower's wait, so that each reads the clock only once.
        completed_at: Option<Instant>,
    },
}

/// The classification of an output, and the request that it was obtained for.
pub(super) struct CallReport {
    pub(super) request: RequestInfo,
    pub(super) shareability: Shareability,
    /// Whether it is a backend failure. The result of the caller's own deadline is not.
    pub(super) is_failure: bool,
    /// Whether it may be due to this caller's deadline or quota.
    pub(super) is_caller_specific: bool,
    pub(super) is_caused_by_deadline: bool,
    /// Whether the response is in the cache, or is being stored there.
    pub(super) is_stored: bool,
    /// Whether its call is storing it as an entry that is fresh.
    pub(super) is_fresh_entry: bool,
    /// Present if requests may join the response while it is being stored.
    pub(super) pending_entry: Option<Box<PendingEntryLimits>>,
    /// Runs if this output completes its flight, which a failure does not while a hedge runs.
    pub(super) completion_hook: Option<Box<dyn FnOnce() + Send + Sync>>,
    pub(super) recorder: CallRecorder,
}

impl CallReport {
    /// Whether callers other than its own may get the response.
    pub(super) fn is_shareable(&self) -> bool {
        self.shareability.unshared_reason.is_none() && !self.is_caller_specific
    }
}

/// An output as followers find it.
pub(super) struct SharedOutput<X> {
    kind: SharedKind<X>,
    cache_outcome: CacheOutcome,
    restriction: Option<Arc<Restriction>>,
    completed_at: Instant,
}

enum SharedKind<X> {
    Response(Parts, BodyHandle),
    Error(Box<dyn Fn() -> X + Send + Sync>),
    Unshareable,
}

impl<X> SharedOutput<X> {
    pub(super) fn allows_follower(&self, follower: &RequestIdentity) -> bool {
        self.restriction.as_ref().is_none_or(|restriction| restriction.allows_follower(follower))
    }
}

impl<R: Body<Error: Into<BoxError>> + Send + 'static, E: ShareError> OutputParts<R, E> {
    /// Has the diagnostics compare this output with the others of `round`.
    #[inline(never)]
    pub(super) fn add_to_round(&mut self, round: Arc<Round>) {
        let OutputOrigin::Own(report) = &self.origin else { return };
        let audience = report.is_shareable().then(|| report.shareability.audience.clone());
        let sample = Sample::new(report.request.identity.clone(), audience);
        match &mut self.kind {
            OutputKind::Response(head, body) => round.observe_response(sample, head, body),
            _ => round.add_sample(sample),
        }
    }

    /// Classifies what was obtained for `request`.
    #[inline]
    pub(super) fn new<K, B>(
        kind: OutputKind<R, E>,
        request: RequestInfo,
        recorder: CallRecorder,
        context: &HttpContext<K, B>,
    ) -> Box<Self> {
        let (options, protocol) = (&context.options, request.get_protocol());
        let (mut shareability, mut is_failure, mut is_throttled) =
            (Shareability::default(), true, false);
        let mut response_head = None;
        if let OutputKind::Response(head, body) = &kind {
            response_head = Some(head);
            is_failure = options.sharing.is_failure(head.status, &head.headers, protocol);
            shareability = options.sharing.get_shareability(
                head,
                is_failure,
                &request.identity,
                &options.coverage,
            );
            let length =
                get_body_length(&head.headers, body).unwrap_or_else(|| body.size_hint().lower());
            if length > options.buffer_limits.get_capacity()
                && !body.is_end_stream()
                && !body.is_buffered()
            {
                shareability.unshared_reason.get_or_insert(Unshared::TooLarge);
            }
            is_throttled =
                matches!(head.status, StatusCode::REQUEST_TIMEOUT | StatusCode::TOO_MANY_REQUESTS)
                    || protocol.get_code(&head.headers) == Some(Code::RESOURCE_EXHAUSTED);
        }
        let deadline = (request.identity.deadline)
            .filter(|_| request.sends_deadline && !matches!(kind, OutputKind::LayerError(_)));
        let deadline_effect = deadline.map_or(DeadlineEffect::None, |deadline| {
            truncation::get_deadline_effect(response_head, is_failure, deadline, protocol)
        });
        let is_caused_by_deadline = deadline_effect == DeadlineEffect::Likely;
        let report = CallReport {
            request,
            shareability,
            is_failure: is_failure && !is_caused_by_deadline,
            is_caller_specific: is_throttled || deadline_effect != DeadlineEffect::None,
            is_caused_by_deadline,
            is_stored: false,
            is_fresh_entry: false,
            pending_entry: None,
            completion_hook: None,
            recorder,
        };
        Box::new(Self {
            kind,
            cache_outcome: CacheOutcome::MISS,
            origin: OutputOrigin::Own(report),
        })
    }

    /// Classifies a response that was found for `request` without a call.
    pub(super) fn from_found_response<K, B>(
        response: Response<ResponseBody<R>>,
        cache_outcome: CacheOutcome,
        mut request: RequestInfo,
        context: &HttpContext<K, B>,
    ) -> Box<Self> {
        let (head, body) = response.into_parts();
        request.sends_deadline = false;
        let mut output =
            Self::new(OutputKind::Response(head, body), request, CallRecorder::default(), context);
        if let OutputOrigin::Own(report) = &mut output.origin {
            report.is_stored = true;
        }
        output.with_cache_outcome(cache_outcome)
    }
}

impl<R, E: ShareError> OutputParts<R, E> {
    #[inline]
    pub(super) fn from_shared(kind: OutputKind<R, E>) -> Box<Self> {
        Box::new(Self {
            kind,
            cache_outcome: CacheOutcome::Collapsed,
            origin: OutputOrigin::Shared { restriction: None, completed_at: None },
        })
    }

    pub(super) fn with_cache_outcome(mut self: Box<Self>, outcome: CacheOutcome) -> Box<Self> {
        self.cache_outcome = outcome;
        self
    }

    /// The response and its report, if the output is a response to this caller's request.
    pub(super) fn get_own_response(
        &mut self,
    ) -> Option<(&mut Parts, &mut ResponseBody<R>, &mut CallReport)> {
        match (&mut self.kind, &mut self.origin) {
            (OutputKind::Response(head, body), OutputOrigin::Own(report)) => {
                Some((head, body, report))
            }
            _ => None,
        }
    }

    #[cfg_attr(not(feature = "cache"), expect(dead_code))]
    pub(super) fn get_report(&self) -> Option<&CallReport> {
        match &self.origin {
            OutputOrigin::Own(report) => Some(report),
            OutputOrigin::Shared { .. } => None,
        }
    }
}

impl<K, B, R, E> CallOutput<HttpContext<K, B>> for HttpOutput<R, E>
where
    K: Hash + Eq + Send + 'static,
    B: 'static,
    R: Body<Error: Into<BoxError>> + Send + 'static,
    E: ShareError,
{
    type Shared = SharedOutput<E::Shared>;

    #[inline]
    fn classify_output(&self, _: &HttpContext<K, B>) -> Disposition {
        let (OutputOrigin::Own(report), kind) = (&self.origin, &self.kind) else {
            return Disposition::Success;
        };
        match (kind, report.shareability.unshared_reason) {
            (OutputKind::LayerError(cause), _) => Disposition::LayerFailure(*cause),
            (_, Some(_)) if report.is_caused_by_deadline => Disposition::CallerSpecific,
            // Followers who differ from the leader may still share with each other, so they regroup.
            (_, Some(_)) if report.request.grouping.audience.is_public => Disposition::Success,
            (_, Some(reason)) => Disposition::Unshareable(reason),
            _ if report.is_caller_specific => Disposition::CallerSpecific,
            _ if report.is_failure => Disposition::BackendFailure,
            _ => Disposition::Success,
        }
    }

    fn get_retry_after(&self) -> Option<Duration> {
        match &self.kind {
            OutputKind::Response(head, _) => get_retry_after(&head.headers),
            _ => None,
        }
    }

    #[inline]
    fn record_completion(&mut self, context: &Arc<HttpContext<K, B>>, labels: EventLabels) {
        let OutputOrigin::Own(report) = &mut self.origin else { return };
        if let Some(hook) = report.completion_hook.take() {
            hook();
        }
        let mut recorder = report.recorder.take_recorder();
        let is_called = matches!(self.cache_outcome, CacheOutcome::Forwarded { .. });
        match &mut self.kind {
            OutputKind::LayerError(cause) => recorder.record_rejection(&**context, labels, *cause),
            _ if report.is_caused_by_deadline => recorder.discard_call(),
            OutputKind::Response(head, body)
                if is_called && report.request.get_protocol().has_status_in_trailers(head) =>
            {
                record_at_trailers(body, head, report, recorder, context, labels);
            }
            kind => {
                if let (OutputKind::Response(head, _), true) = (kind, report.is_failure) {
                    recorder.set_retry_after(get_retry_after(&head.headers));
                }
                recorder.record_result(&**context, labels, report.is_failure);
            }
        }
        if let OutputKind::Response(head, _) = &self.kind {
            record_hint(head, report, context);
            if let (Some(reason), true) =
                (report.shareability.unshared_reason, report.request.grouping.audience.is_public)
            {
                context.record_events(labels, [Event::Unshared(reason)]);
            }
        }
        // The engine has recorded the disposition by now, so the reservation outlasts that record.
        if report.shareability.unshared_reason.is_some() {
            report.request.identity.reserve_slot();
        }
        let (probe, identity) =
            (std::mem::take(&mut report.request.overlap_probe), &report.request.identity);
        if let Some(round) =
            context.options.shared.diagnostics.near_misses.finish_probe(probe, identity)
        {
            self.add_to_round(round);
        }
    }

    fn split_shared(mut self, context: &Arc<HttpContext<K, B>>) -> (Self, Self::Shared) {
        let (kind, cache_outcome) = (self.kind, self.cache_outcome);
        let OutputOrigin::Own(report) = &self.origin else {
            unreachable!("only the output of a call is shared");
        };
        let (request, Shareability { unshared_reason, audience, .. }) =
            (&report.request, &report.shareability);
        let body_deadline = match &kind {
            OutputKind::Response(head, body) if !body.is_buffered() => {
                BodyDeadline::new(request.get_deadline(), head, body)
            }
            _ => None,
        };
        let is_public_entry = audience.is_public && report.is_fresh_entry;
        let start_epoch = (request.grouping.audience.is_public
            && get_cache(context).is_some()
            && !is_public_entry)
            .then_some(request.start_epoch);
        let is_restricted = unshared_reason.is_some()
            || start_epoch.is_some()
            || body_deadline.is_some()
            || !request.grouping.audience.is_subset_of(audience);
        let restriction = is_restricted.then(|| {
            Arc::new(Restriction {
                leader: request.identity.clone(),
                audience: audience.clone(),
                is_shareable: unshared_reason.is_none(),
                start_epoch,
                body_deadline,
                is_truncated: AtomicBool::new(false),
            })
        });
        let (kind, shared_kind) = match kind {
            OutputKind::Response(head, mut body) if unshared_reason.is_none() => {
                if let (Some(deadline), Some(restriction)) = (body_deadline, restriction.clone()) {
                    body.add_observer(truncation::observe_end(move |end, trailers| {
                        let is_truncated = end != BodyEnd::Dropped
                            && deadline.may_have_truncated(end == BodyEnd::Failed, trailers);
                        restriction.is_truncated.store(is_truncated, Relaxed);
                    }));
                }
                let view = FollowerView::new(context, &request.identity, audience);
                let follower_head = view.build_head(&head);
                let (body, handle) = body.share_body(view);
                (OutputKind::Response(head, body), SharedKind::Response(follower_head, handle))
            }
            OutputKind::Error(error) => {
                let create_error = error.share();
                (OutputKind::SharedError(create_error()), SharedKind::Error(Box::new(create_error)))
            }
            kind => (kind, SharedKind::Unshareable),
        };
        let is_stale = matches!(cache_outcome, CacheOutcome::StaleIfError { .. });
        let shared_outcome = if is_stale { cache_outcome } else { CacheOutcome::Collapsed };
        self.kind = kind;
        (
            self,
            SharedOutput {
                kind: shared_kind,
                cache_outcome: shared_outcome,
                restriction,
                completed_at: Instant::now(),
            },
        )
    }

    #[inline]
    fn clone_from_shared(shared: &Self::Shared) -> Option<Self> {
        let kind = match &shared.kind {
            SharedKind::Response(head, handle) => OutputKind::Response(
                head.clone(),
                ResponseBody::from_follower(handle.create_reader()?),
            ),
            SharedKind::Error(create_error) => OutputKind::SharedError(create_error()),
            // The restriction rejects this placeholder, and tells the follower how to regroup.
            SharedKind::Unshareable => {
                shared.restriction.as_ref().filter(|restriction| !restriction.is_shareable)?;
                OutputKind::LayerError(Cause::Lost)
            }
        };
        Some(Box::new(OutputParts {
            kind,
            cache_outcome: shared.cache_outcome,
            origin: OutputOrigin::Shared {
                restriction: shared.restriction.clone(),
                completed_at: Some(shared.completed_at),
            },
        }))
    }
}

/// Records a gRPC call when its trailers state its result.
#[inline(never)]
fn record_at_trailers<
    K: Eq + Send + 'static,
    B: 'static,
    R: Body<Error: Into<BoxError>> + Send + 'static,
>(
    body: &mut ResponseBody<R>,
    head: &Parts,
    report: &CallReport,
    recorder: CallRecorder,
    context: &Arc<HttpContext<K, B>>,
    labels: EventLabels,
) {
    let (context, protocol) = (context.clone(), report.request.get_protocol());
    let deadline = BodyDeadline::new(report.request.get_deadline(), head, body);
    body.add_observer(truncation::observe_end(move |end, trailers: Option<&HeaderMap>| {
        let has_failed = end == BodyEnd::Failed;
        if end != BodyEnd::Dropped
            && deadline.is_some_and(|it| it.may_have_truncated(has_failed, trailers))
        {
            return recorder.discard_call();
        }
        let is_failure =
            |trailers| context.options.sharing.is_failure(StatusCode::OK, trailers, protocol);
        recorder.record_result(&*context, labels, has_failed || trailers.is_some_and(is_failure));
    }));
}

/// Remembers the response's audience for the next requests with this identity.
#[inline]
fn record_hint<K, B>(head: &Parts, report: &CallReport, context: &HttpContext<K, B>) {
    // These say nothing about the resource's usual response.
    if report.is_failure || report.is_caller_specific || matches!(head.status.as_u16(), 401 | 403) {
        return;
    }
    let (options, identity) = (&context.options, &report.request.identity);
    let hints = &options.shared.hints;
    let previous = hints.get_hint(identity);
    let mut audience = report.shareability.audience.clone();
    if !audience.is_public && identity.may_be_public_for_others(&options.coverage) {
        if previous.as_ref().is_some_and(|hint| hint.audience.separates_users()) {
            return;
        }
        audience = Audience::for_user();
    }
    let was_unstorable = previous.as_ref().is_some_and(|hint| hint.is_unstorable);
    let is_unstorable = match head.status.as_u16() {
        _ if options.cache.is_none() => false,
        // Such a response does not show whether the whole one could be stored.
        206 | 304 | 412 | 416 => was_unstorable,
        // Nor does a head: its body may prove too large.
        _ if report.pending_entry.is_some() => was_unstorable,
        _ => !report.is_stored,
    };
    let hint = (audience != Audience::get_least_restrictive(&options.coverage) || is_unstorable)
        .then_some(Hint { audience, is_unstorable });
    if hint != previous {
        hints.set_hint(identity, hint);
    }
}
