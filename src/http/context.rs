//! The settings and shared state of an HTTP layer. Nothing here depends on a stage.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use http::{Request, Response};

use super::{
    axum,
    cache::HttpCache,
    cache_status::{CacheOutcome, CacheStatus, Coalesced},
    diagnostics::Diagnostics,
    identity::{
        Audience, EncodingMode, FlightKey, Hint, HintTable, IdentityContext, KeyCoverage,
        PublicSharing, RequestIdentity,
    },
    read_only::ReadOnlyConfig,
    sharing::SharingConfig,
    streaming::StreamingResponses,
};
use crate::{body::BufferLimits, builder::RequestFn, context::LayerContext, quota::Quota};

pub(super) type HttpContext<K, B> = LayerContext<FlightKey<K>, HttpOptions<K, B>>;

#[derive_where::derive_where(Clone)]
pub(crate) struct HttpOptions<K, B> {
    pub(super) key: RequestFn<Request<B>, Option<K>>,
    pub(super) class: Option<RequestFn<Request<B>, &'static str>>,
    pub(super) across_services: bool,
    pub(super) coverage: KeyCoverage,
    /// Derived from `coverage`.
    pub(super) identities: Arc<IdentityContext>,
    pub(super) read_only: ReadOnlyConfig<B>,
    pub(super) sharing: SharingConfig,
    pub(super) buffer_limits: BufferLimits,
    pub(super) retry: Option<RetryConfig<B>>,
    pub(super) joins_streaming: bool,
    pub(super) is_dry_run: bool,
    pub(super) cache: Option<Arc<HttpCache<K>>>,
    pub(super) cache_status: Option<CacheStatus>,
    pub(super) shared: Arc<HttpState<K>>,
}

#[derive_where::derive_where(Clone, Copy)]
pub(super) struct RetryConfig<B> {
    pub(super) max_retries: u32,
    pub(super) initial_backoff: Duration,
    pub(super) rebuild_body: fn(Bytes) -> B,
}

/// The state that all clones of a layer share.
pub(super) struct HttpState<K> {
    pub(super) hints: HintTable,
    pub(super) streaming_responses: Arc<StreamingResponses<K>>,
    pub(super) diagnostics: Diagnostics,
    /// Bounds the bodies that are being collected for other processes.
    #[cfg_attr(not(feature = "redis"), expect(dead_code))]
    pub(super) publication_quota: Quota,
}

impl<K, B> HttpOptions<K, B> {
    pub(super) fn new(key: RequestFn<Request<B>, Option<K>>) -> Self {
        Self {
            key,
            class: None,
            across_services: false,
            coverage: KeyCoverage::default(),
            identities: IdentityContext::new(KeyCoverage::default()),
            read_only: ReadOnlyConfig::default(),
            sharing: SharingConfig::default(),
            buffer_limits: BufferLimits::default(),
            retry: None,
            joins_streaming: false,
            is_dry_run: false,
            cache: None,
            cache_status: None,
            shared: Arc::new(HttpState {
                hints: HintTable::default(),
                streaming_responses: Arc::default(),
                diagnostics: Diagnostics::default(),
                publication_quota: Quota::new(256 << 20),
            }),
        }
    }

    /// The `class` label of a request's metrics.
    pub(super) fn get_class<'a>(&self, request: &'a Request<B>) -> Option<&'a str> {
        match &self.class {
            Some(get_class) => Some(get_class(request)),
            None => axum::get_matched_route(request.extensions()),
        }
    }

    /// The audience of the last response to such a request, or else the widest that is allowed.
    #[inline]
    pub(super) fn predict_audience(&self, identity: &RequestIdentity) -> Audience {
        let hint = self.shared.hints.get_hint(identity);
        hint.map_or_else(|| Audience::get_least_restrictive(&self.coverage), |hint| hint.audience)
    }

    /// Remembers whether the body of the last response to such a request fitted in the cache.
    #[cfg_attr(not(feature = "cache"), expect(dead_code))]
    pub(super) fn record_storability(&self, identity: &RequestIdentity, is_storable: bool) {
        let hints = &self.shared.hints;
        if hints.get_hint(identity).is_some_and(|hint| hint.is_unstorable) == is_storable {
            let audience = self.predict_audience(identity);
            hints.set_hint(identity, Some(Hint { audience, is_unstorable: !is_storable }));
        }
    }

    /// Adds the [`Coalesced`] extension and, if it is enabled, `Cache-Status`.
    #[inline]
    pub(super) fn annotate_response<R>(
        &self,
        response: &mut Response<R>,
        outcome: CacheOutcome,
        waited: Duration,
    ) {
        response.extensions_mut().insert(Coalesced { role: outcome.get_role(), waited });
        if let Some(cache_status) = &self.cache_status {
            cache_status.append_header(response.headers_mut(), outcome);
        }
    }
}

/// The layer's cache, unless strict freshness turns it off.
#[inline]
pub(super) fn get_cache<K, B>(context: &HttpContext<K, B>) -> Option<&Arc<HttpCache<K>>> {
    context.options.cache.as_ref().filter(|_| !context.flight_config.strict_freshness)
}

/// When the layer encodes a request's head canonically.
#[inline]
pub(super) fn select_encoding_mode<K, B>(context: &HttpContext<K, B>) -> EncodingMode {
    let options = &context.options;
    // Each of these reads the encoding of every request, or keeps state under its flight's hash.
    // The cache is among them, because it enables public sharing.
    if options.coverage.public_sharing != PublicSharing::Disabled
        || options.coverage.uri
        || options.joins_streaming
        || options.is_dry_run
        || context.coordinator.is_some()
        || context.flight_config.failure_backoff.is_some()
    {
        EncodingMode::Eager
    } else if options.shared.hints.is_used() {
        // Looking up a hint needs the encoding, and the table is never known to be empty again.
        EncodingMode::EagerWithSlots
    } else {
        EncodingMode::Lazy
    }
}
