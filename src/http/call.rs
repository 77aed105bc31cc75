//! A request on its way through the stages.

use std::{hash::Hash, marker::PhantomData, mem, sync::Arc};

use http::Request;
use tokio::time::Instant;

use super::{
    context::{HttpContext, get_cache},
    diagnostics::{Evaluation, OverlapProbe, group_by_target},
    grpc::Protocol,
    header::deadline::remove_deadline_headers,
    identity::{Audience, FlightKey, Grouping, RequestIdentity, create_unaliased_identity},
    invalidation::{FlightTags, TaggedRequest},
    retained_key::{RetainedKey, SharedKey},
};
use crate::{
    event::{Event, EventLabels},
    flight::FlightContext as _,
    invalidation::Epoch,
};

/// A request that may share, before anything is allocated for its call.
pub(super) struct IdentifiedRequest<'a, S, K, B> {
    pub(super) service: &'a S,
    pub(super) context: &'a Arc<HttpContext<K, B>>,
    pub(super) labels: EventLabels,
    pub(super) key: K,
    pub(super) request: Request<B>,
    pub(super) identity: Arc<RequestIdentity>,
    pub(super) is_identity_aliased: bool,
}

impl<S: Clone, K, B> IdentifiedRequest<'_, S, K, B> {
    /// Returns the key and the call, grouped as the last response to such a request suggests.
    #[inline]
    pub(super) fn into_call(self) -> (K, Box<HttpCall<S, K, B>>) {
        let audience = self.context.options.predict_audience(&self.identity);
        let info = RequestInfo::new(self.identity, audience);
        let mut call = HttpCall::new(self.service.clone(), self.request, info);
        call.is_identity_aliased = self.is_identity_aliased;
        if call.info.grouping != Grouping::default() {
            call.ensure_unaliased_identity();
        }
        (self.key, call)
    }
}

/// A request that may share, and the service that it would be sent to.
pub(super) struct HttpCall<S, K, B> {
    pub(super) service: S,
    pub(super) request: Request<B>,
    pub(super) info: RequestInfo,
    /// Whether `info` has the identity of an equivalent request, whose ignored headers may differ.
    is_identity_aliased: bool,
    /// How many shared responses were not valid for this request.
    pub(super) regroup_count: u8,
    pub(super) cache_flags: CacheFlags,
    /// Set by the first call of [`get_or_compute_key`](Self::get_or_compute_key), if the cache is on.
    pub(super) shared_key: Option<SharedKey>,
    key_type: PhantomData<fn() -> K>,
}

/// What the cache lookup tells the later stages of a request that it has not served.
#[derive(Default)]
#[cfg_attr(not(feature = "cache"), expect(dead_code))]
pub(super) struct CacheFlags {
    /// Whether it accepts a response that is being stored in the cache, whatever its age.
    pub(super) accepts_pending_entry: bool,
    /// Whether the cache has removed its preconditions, so that it may not read the response's body.
    pub(super) is_made_unconditional: bool,
    /// Whether it was sent with `Range` and `Accept-Encoding: identity`.
    pub(super) is_identity_range: bool,
}

/// What is still known of a request after it has been sent.
pub(super) struct RequestInfo {
    pub(super) identity: Arc<RequestIdentity>,
    /// The grouping of its flight.
    pub(super) grouping: Grouping,
    /// Whether it is sent with the caller's deadline headers.
    pub(super) sends_deadline: bool,
    /// The number of writes when its call started. `stream_registration` records it, if it runs.
    pub(super) start_epoch: Epoch,
    pub(super) overlap_probe: OverlapProbe,
}

impl RequestInfo {
    #[inline]
    pub(super) fn new(identity: Arc<RequestIdentity>, audience: Audience) -> Self {
        let grouping = Grouping { audience, omits_deadlines: false };
        Self {
            identity,
            grouping,
            sends_deadline: true,
            start_epoch: 0,
            overlap_probe: OverlapProbe::None,
        }
    }

    /// The deadline that is sent to the backend.
    #[inline]
    pub(super) fn get_deadline(&self) -> Option<Instant> {
        self.identity.deadline.filter(|_| self.sends_deadline).map(|(deadline, _)| deadline)
    }

    /// The `grpc-timeout` that is sent to the backend, if the request is gRPC.
    pub(super) fn get_grpc_deadline(&self) -> Option<Instant> {
        self.identity.protocol.get_grpc_deadline().filter(|_| self.sends_deadline)
    }

    #[inline]
    pub(super) fn get_protocol(&self) -> Protocol {
        self.identity.protocol
    }
}

impl<S, K, B> HttpCall<S, K, B> {
    #[inline]
    pub(super) fn new(service: S, request: Request<B>, info: RequestInfo) -> Box<Self> {
        Box::new(Self {
            service,
            request,
            info,
            is_identity_aliased: false,
            regroup_count: 0,
            cache_flags: CacheFlags::default(),
            shared_key: None,
            key_type: PhantomData,
        })
    }

    /// Replaces an aliased identity, before the request is sent or its ignored headers are compared.
    #[inline]
    pub(super) fn ensure_unaliased_identity(&mut self) -> &Arc<RequestIdentity> {
        if mem::take(&mut self.is_identity_aliased) {
            self.info.identity = create_unaliased_identity(
                self.info.identity.clone(),
                self.request.headers(),
                self.info.get_protocol(),
            );
        }
        &self.info.identity
    }

    /// Prepares a call that serves callers with other deadlines.
    pub(super) fn remove_deadline(&mut self) {
        if self.info.get_deadline().is_some() {
            remove_deadline_headers(self.request.headers_mut());
            self.info.sends_deadline = false;
        }
    }

    /// The key, for a stage of the request's call. `None` if the key function returns `None` this time.
    pub(super) fn get_or_compute_key(
        &mut self,
        context: &HttpContext<K, B>,
    ) -> Option<RetainedKey<K>> {
        let compute_key = &*context.options.key;
        let Some(cache) = get_cache(context) else {
            return compute_key(&self.request).map(RetainedKey::Owned);
        };
        if self.shared_key.is_none() {
            self.shared_key = cache.compute_shared_key(&mut self.request, compute_key);
        }
        self.shared_key.clone().map(RetainedKey::Shared)
    }

    /// The key of the request's flight, and `labels` with its hash.
    #[inline]
    pub(super) fn build_flight_key(
        &self,
        key: K,
        context: &HttpContext<K, B>,
        labels: EventLabels,
    ) -> (FlightKey<K>, EventLabels) {
        let RequestInfo { identity, grouping, .. } = &self.info;
        let key = FlightKey { key, identity: identity.clone(), grouping: grouping.clone() };
        let hash = key.compute_hash(&context.options.identities.hasher);
        (key, EventLabels { hash, ..labels })
    }

    /// The name of the request's route for logs.
    pub(super) fn get_route(&self, context: &HttpContext<K, B>) -> Option<Box<str>> {
        let grpc_method = matches!(self.info.get_protocol(), Protocol::Grpc { .. })
            .then(|| self.request.uri().path());
        context.options.get_class(&self.request).or(grpc_method).map(Box::from)
    }

    /// Has the diagnostics note whether another call for this request's target is in progress.
    #[inline]
    pub(super) fn start_overlap_probe(
        &mut self,
        context: &Arc<HttpContext<K, B>>,
        labels: EventLabels,
    ) where
        K: Eq + Send + 'static,
        B: 'static,
    {
        let create_evaluation = || -> Evaluation {
            let (context, route) = (context.clone(), self.get_route(context));
            Box::new(move |mut samples| {
                let count = |cause| context.record_events(labels, [Event::NearMiss(cause)]);
                let advisor = &context.options.shared.diagnostics.advisor;
                for samples in group_by_target(&mut samples) {
                    advisor.evaluate_round(
                        context.telemetry.get_name(),
                        route.clone(),
                        samples,
                        &count,
                    );
                }
            })
        };
        let near_misses = &context.options.shared.diagnostics.near_misses;
        self.info.overlap_probe = near_misses.start_probe(&self.info.identity, create_evaluation);
    }

    /// The last writes that this request must see, if it is to share the call of `leader`.
    pub(super) fn find_last_writes(
        &self,
        context: &HttpContext<K, B>,
        key: &K,
        leader: &RequestIdentity,
    ) -> LastWrites
    where
        K: Hash + 'static,
    {
        let tracker = &context.state.tracker;
        let request = TaggedRequest::new(tracker, &self.request);
        let FlightTags { resource, user } =
            request.get_flight_tags(tracker.hash_key_tag(key), leader, &context.options.coverage);
        LastWrites {
            to_resource: tracker.get_last_write(resource),
            by_user: tracker.get_last_write(user),
        }
    }
}

pub(super) struct LastWrites {
    to_resource: Epoch,
    pub(super) by_user: Epoch,
}

impl LastWrites {
    /// The earliest epoch at which a suitable call can have started. As in the cache, a response that
    /// becomes a fresh public entry need not follow its user's writes to other resources.
    pub(super) fn get_required_epoch(&self, is_public_entry: bool) -> Epoch {
        if is_public_entry { self.to_resource } else { self.to_resource.max(self.by_user) }
    }
}

/// Whether a write since `epoch` may concern only some of the callers of one flight. A response
/// from that time that is valid for the leader may then not be for its followers.
pub(super) fn may_miss_followers_writes<K, B>(context: &HttpContext<K, B>, epoch: Epoch) -> bool {
    context.options.coverage.shares_across_writers() && context.state.tracker.get_epoch() != epoch
}
