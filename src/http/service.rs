//! Classifies a request, buffers its body and identifies it, for the first stage.

use std::{
    fmt,
    hash::{BuildHasher, Hash},
    mem,
    sync::Arc,
    task::{Context, Poll},
};

use bytes::Bytes;
use http::{
    Method, Request, Response,
    header::{COOKIE, UPGRADE},
};
use http_body::Body;
use tower::Service;

use super::{
    ResponseFuture, ShareError, axum,
    bounds::HttpService,
    call::IdentifiedRequest,
    context::{HttpContext, select_encoding_mode},
    extensions::inspect_extensions,
    grpc::{self, Protocol},
    identity::{Identified, RequestHead, RequestInputs, ServiceId, identify_request},
    invalidation::{InvalidationGuard, get_user_key_tag},
    stage::{bypass, cache_lookup, dry_run},
};
use crate::{
    ResponseBody,
    event::{Bypass, Counter, Event, EventLabels},
    flight::FlightContext as _,
    scope::Scope,
    telemetry::{LOG_TARGET, compute_fingerprint},
};

/// Serves identical concurrent HTTP requests from one call. [`CoalesceLayer`](crate::CoalesceLayer)
/// creates and describes it.
///
/// The inner service must be an [`HttpService`]. This service is always ready: only a request that
/// is forwarded waits for the inner service, on a clone.
#[derive_where::derive_where(Clone; S)]
pub struct Coalesce<S, K, B> {
    pub(super) inner: S,
    pub(super) context: Arc<HttpContext<K, B>>,
    pub(super) scope: Scope,
    /// Whether the inner service is an axum route, whose URI may have lost a prefix.
    pub(super) is_route: bool,
}

/// Whether a request that passes through may change something.
#[derive(Clone, Copy, PartialEq, Eq)]
enum SideEffects {
    None,
    /// Its method decides.
    Unknown,
}

impl<S, K, B> Coalesce<S, K, B> {
    /// Returns a reference to the inner service.
    pub fn get_ref(&self) -> &S {
        &self.inner
    }

    /// Returns a mutable reference to the inner service. Its clones still share its flights.
    pub fn get_mut(&mut self) -> &mut S {
        &mut self.inner
    }

    /// Returns the inner service.
    pub fn into_inner(self) -> S {
        self.inner
    }
}

impl<S, K, B> Service<Request<B>> for Coalesce<S, K, B>
where
    S: HttpService<B>,
    K: Hash + Eq + Send + 'static,
    B: Body + Send + 'static,
{
    type Response = Response<ResponseBody<S::Body>>;
    type Error = <S::Error as ShareError>::Shared;
    type Future = ResponseFuture<S, K, B>;

    #[inline]
    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Self::Error>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<B>) -> Self::Future {
        if request.method() == Method::CONNECT || request.headers().contains_key(UPGRADE) {
            return self.bypass_request(request, Bypass::Upgrade, SideEffects::Unknown);
        }
        if axum::is_original_uri_unknown(self.is_route, &request) {
            return self.bypass_request(request, Bypass::UnknownUri, SideEffects::Unknown);
        }
        if !matches!(*request.method(), Method::GET | Method::HEAD) {
            return self.dispatch_other_method(request);
        }
        if !request.body().is_end_stream() && request.body().size_hint().exact() != Some(0) {
            return self.bypass_request(request, Bypass::Body, SideEffects::None);
        }
        match (self.context.options.key)(&request) {
            Some(key) => self.serve_shareable(key, request, Bytes::new(), Protocol::Http),
            None => self.bypass_request(request, Bypass::NoKey, SideEffects::None),
        }
    }
}

impl<S, K, B> Coalesce<S, K, B>
where
    S: HttpService<B>,
    K: Hash + Eq + Send + 'static,
    B: Body + Send + 'static,
{
    /// Buffers the body of a request that is declared read-only, and bypasses any other.
    #[inline(never)]
    fn dispatch_other_method(&self, mut request: Request<B>) -> ResponseFuture<S, K, B> {
        let options = &self.context.options;
        let is_read_only = matches!(*request.method(), Method::POST | Method::QUERY)
            && options.read_only.matches_head(&request);
        let Some(buffer_body) = options.read_only.buffer_body.filter(|_| is_read_only) else {
            self.warn_if_undeclared(&mut request);
            return self.bypass_request(request, Bypass::Method, SideEffects::Unknown);
        };
        let effects_if_unread = if options.read_only.body_predicate.is_some() {
            SideEffects::Unknown
        } else {
            SideEffects::None
        };
        let Some(key) = (options.key)(&request) else {
            return self.bypass_request(request, Bypass::NoKey, effects_if_unread);
        };
        let (this, protocol) = (self.clone(), Protocol::from_headers(request.headers()));
        ResponseFuture::from_future(async move {
            let config = &this.context.options.read_only;
            let (head, body) = request.into_parts();
            let (body, data) = buffer_body(body, &config.limits).await;
            let request = Request::from_parts(head, body);
            let response = match data {
                None => this.bypass_request(request, Bypass::Body, effects_if_unread),
                Some(data)
                    if config
                        .body_predicate
                        .as_ref()
                        .is_none_or(|is_read_only| is_read_only(&request, &data)) =>
                {
                    this.serve_shareable(key, request, data, protocol)
                }
                Some(_) => this.bypass_request(request, Bypass::Method, SideEffects::Unknown),
            };
            response.await
        })
    }

    #[inline]
    fn serve_shareable(
        &self,
        key: K,
        request: Request<B>,
        body: Bytes,
        protocol: Protocol,
    ) -> ResponseFuture<S, K, B> {
        let Some(coordinator) = &self.context.coordinator else {
            return self.identify_and_serve(key, request, body, protocol);
        };
        let (this, invalidations) = (self.clone(), coordinator.yield_to_invalidations());
        ResponseFuture::from_future(async move {
            invalidations.await;
            let response = this.identify_and_serve(key, request, body, protocol);
            response.await
        })
    }

    #[inline]
    fn identify_and_serve(
        &self,
        key: K,
        request: Request<B>,
        body: Bytes,
        protocol: Protocol,
    ) -> ResponseFuture<S, K, B> {
        let (context, options) = (&self.context, &self.context.options);
        let coverage = &options.coverage;
        let connection = match inspect_extensions(
            request.extensions(),
            coverage.client,
            coverage.covers_header(&COOKIE),
        ) {
            Ok(connection) => connection,
            Err(reason) => return self.bypass_request(request, reason, SideEffects::None),
        };
        // All routes of a layer have one scope, even those of different routers.
        let route_id = if self.is_route && !options.across_services && !coverage.uri {
            axum::get_route_id(&request)
        } else {
            0
        };
        let identities = &options.identities;
        let identified = RequestHead::new(&request, &connection).as_ref().and_then(|head| {
            let service = ServiceId { scope: self.scope, route_id };
            let inputs = RequestInputs {
                service,
                key_hash: identities.hasher.hash_one(&key),
                body,
                protocol,
            };
            identify_request(identities, head, inputs, select_encoding_mode(context))
        });
        let Some(Identified { identity, is_aliased }) = identified else {
            return self.bypass_request(request, Bypass::HeaderLimit, SideEffects::None);
        };
        if tracing::enabled!(target: LOG_TARGET, tracing::Level::DEBUG) {
            let uri = compute_fingerprint((request.method(), axum::get_original_uri(&request)));
            options.shared.diagnostics.mismatch_logger.log_differences(
                context.telemetry.get_name(),
                uri,
                &identity,
            );
        }
        let labels = self.get_event_labels(&request);
        let request = IdentifiedRequest {
            service: &self.inner,
            context,
            labels,
            key,
            request,
            identity,
            is_identity_aliased: is_aliased,
        };
        if options.is_dry_run {
            dry_run::serve_request(request)
        } else {
            cache_lookup::serve_request(request)
        }
    }

    #[inline(never)]
    fn bypass_request(
        &self,
        request: Request<B>,
        reason: Bypass,
        effects: SideEffects,
    ) -> ResponseFuture<S, K, B> {
        let (context, options) = (&self.context, &self.context.options);
        let events = [
            Event::Increment(Counter::Requests),
            Event::Bypassed(reason),
            Event::Increment(Counter::Calls),
        ];
        context.record_events(self.get_event_labels(&request), events);
        options.shared.diagnostics.warn_of_bypass(context.telemetry.get_name(), reason);
        let write = (effects == SideEffects::Unknown && !request.method().is_safe()).then(|| {
            let tracker = &context.state.tracker;
            let key_tag = (options.key)(&request).and_then(|key| get_user_key_tag(tracker, &key));
            InvalidationGuard::new(tracker, &request, key_tag, &options.coverage)
        });
        ResponseFuture::from_future(bypass::forward_request(
            write,
            self.inner.clone(),
            request,
            options.cache_status.clone(),
        ))
    }

    /// Warns of a request that the user has probably meant to declare read-only.
    fn warn_if_undeclared(&self, request: &mut Request<B>) {
        let (config, layer) = (&self.context.options.read_only, self.context.telemetry.get_name());
        let diagnostics = &self.context.options.shared.diagnostics;
        if config.buffer_body.is_none() {
            if grpc::is_grpc(request.headers()) {
                let message =
                    "not coalescing gRPC: name the methods without side effects in `read_only`";
                diagnostics.undeclared_grpc.log_warning(layer, message);
            }
        } else if matches!(*request.method(), Method::POST | Method::QUERY)
            && !diagnostics.nested_predicate.is_logged()
            && axum::get_original_uri(request).path() != request.uri().path()
        {
            let original_uri = axum::get_original_uri(request).clone();
            let uri = mem::replace(request.uri_mut(), original_uri);
            if config.matches_head(request) {
                let message = "not coalescing: `read_only` matches a request's full path, but inside `nest` it sees \
                               the path without the prefix; remove the prefix from the predicate, or read `OriginalUri`";
                diagnostics.nested_predicate.log_warning(layer, message);
            }
            *request.uri_mut() = uri;
        }
    }

    #[inline]
    fn get_event_labels(&self, request: &Request<B>) -> EventLabels {
        let telemetry = &self.context.telemetry;
        let label =
            telemetry.is_exported().then(|| self.context.options.get_class(request)).flatten();
        EventLabels {
            class: label.map(|label| telemetry.intern_label(label)).unwrap_or_default(),
            hash: 0,
        }
    }
}

/// Lets a server take one wrapped service in `add_service`.
#[cfg(feature = "tonic")]
impl<S: tonic::server::NamedService, K, B> tonic::server::NamedService for Coalesce<S, K, B> {
    const NAME: &'static str = S::NAME;
}

impl<S: fmt::Debug, K, B> fmt::Debug for Coalesce<S, K, B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Coalesce").field("inner", &self.inner).finish_non_exhaustive()
    }
}
