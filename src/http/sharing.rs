//! Decides who may get a response, and whether it is a failure.

use std::sync::Arc;

use http::{
    Extensions, HeaderMap, HeaderName, StatusCode,
    header::{AUTHORIZATION, CACHE_CONTROL, CONTENT_TYPE, SET_COOKIE, VARY},
    response::Parts,
};
use smallvec::SmallVec;

use super::{
    grpc::{Code, Protocol},
    header::{
        cache_control::{Directives, Restrictions},
        get_values,
        parse::{contains_byte, has_prefix},
    },
    identity::{Audience, KeyCoverage, PublicSharing, RequestIdentity},
};
use crate::event::Unshared;

type SharePredicate = Arc<dyn Fn(&Parts, &[Unshared]) -> bool + Send + Sync>;
type FailureClassifier = Arc<dyn Fn(StatusCode, &HeaderMap) -> Option<bool> + Send + Sync>;

#[derive(Clone, Default)]
pub(super) struct SharingConfig {
    pub(super) predicate: Option<SharePredicate>,
    pub(super) failure_classifier: Option<FailureClassifier>,
    pub(super) shares_event_streams: bool,
    pub(super) shares_private: bool,
    /// Replaces `Cache-Control` in responses that have it (RFC 9213).
    pub(super) targeted_header: Option<HeaderName>,
    /// Each copies the extension of one type.
    pub(super) extension_copiers: Vec<fn(&Extensions, &mut Extensions)>,
}

/// Who may get a response.
#[derive(Clone, Default)]
pub(super) struct Shareability {
    /// Why only its own caller may, if so.
    pub(super) unshared_reason: Option<Unshared>,
    pub(super) audience: Audience,
    /// It says `private`, so it must not leave this process.
    #[cfg_attr(not(feature = "redis"), expect(dead_code))]
    pub(super) is_private: bool,
    /// A header forbids sharing it, although `share_when` may have overridden that.
    #[cfg_attr(not(feature = "cache"), expect(dead_code))]
    pub(super) has_sharing_restrictions: bool,
}

impl SharingConfig {
    /// Classifies the response with `head`, made for `request`.
    pub(super) fn get_shareability(
        &self,
        head: &Parts,
        is_failure: bool,
        request: &RequestIdentity,
        coverage: &KeyCoverage,
    ) -> Shareability {
        let (mut restrictions, mut has_vary) = (Restrictions::default(), false);
        let (mut sets_cookie, mut is_event_stream) = (false, false);
        for (name, value) in &head.headers {
            let value = value.as_bytes();
            match *name {
                CONTENT_TYPE => is_event_stream |= lists_event_stream(value),
                CACHE_CONTROL => restrictions.add_line(value),
                VARY => has_vary = true,
                _ => sets_cookie |= name == SET_COOKIE || name.as_str() == "set-cookie2",
            }
        }
        let mut is_public = false;
        if self.targeted_header.is_some() || coverage.public_sharing != PublicSharing::Disabled {
            let directives = self.get_directives(&head.headers);
            restrictions = directives.restrictions;
            is_public =
                directives.is_public() && coverage.public_sharing != PublicSharing::Disabled;
        }
        let audience = match has_vary || is_public {
            true => Audience::from_response(&head.headers, is_public, coverage),
            false => Some(Audience::default()),
        };

        let mut objections = SmallVec::<Unshared, 5>::new();
        let mut add_objection = |objection, applies: bool| {
            if applies {
                objections.push(objection);
            }
        };
        add_objection(Unshared::SetCookie, sets_cookie);
        let is_one_user = || self.shares_private || has_authorization(request, coverage);
        add_objection(Unshared::Private, restrictions.private && !is_one_user());
        let is_error_page = is_failure || head.status.is_server_error();
        // Error pages routinely say `no-store`, just when the backend most needs fewer calls.
        add_objection(Unshared::NoStore, restrictions.no_store && !is_error_page);
        add_objection(Unshared::Vary, audience.is_none());
        add_objection(Unshared::EventStream, is_event_stream && !self.shares_event_streams);

        let first_objection = objections.first().copied();
        let unshared_reason = match &self.predicate {
            _ if head.status == StatusCode::SWITCHING_PROTOCOLS => Some(Unshared::Upgrade),
            None => first_objection,
            Some(allows) if allows(head, &objections) => None,
            Some(_) => first_objection.or(Some(Unshared::Predicate)),
        };
        Shareability {
            unshared_reason,
            audience: audience.filter(|_| unshared_reason.is_none()).unwrap_or_default(),
            is_private: restrictions.private,
            has_sharing_restrictions: objections
                .iter()
                .any(|&objection| objection != Unshared::EventStream),
        }
    }

    /// The directives of the targeted header if the response has a valid one.
    pub(super) fn get_targeted_directives(&self, headers: &HeaderMap) -> Option<Directives> {
        Directives::parse_targeted(get_values(headers, self.targeted_header.as_ref()?))
    }

    /// The directives that a response addresses to this layer.
    pub(super) fn get_directives(&self, headers: &HeaderMap) -> Directives {
        self.get_targeted_directives(headers).unwrap_or_else(|| {
            let mut directives = Directives::parse(get_values(headers, CACHE_CONTROL));
            // A malformed targeted header grants nothing, but can still forbid.
            let targeted = self.targeted_header.iter().flat_map(|name| get_values(headers, name));
            targeted.for_each(|line| directives.restrictions.add_line(line));
            directives
        })
    }

    /// Whether a response is a backend failure. `fields` are its headers, or its gRPC trailers.
    #[inline]
    pub(super) fn is_failure(
        &self,
        status: StatusCode,
        fields: &HeaderMap,
        protocol: Protocol,
    ) -> bool {
        let classified =
            self.failure_classifier.as_ref().and_then(|classify| classify(status, fields));
        classified.unwrap_or_else(|| {
            status.is_server_error() || protocol.get_code(fields).is_some_and(Code::is_failure)
        })
    }
}

/// Of a list of types, a browser takes the last.
#[inline]
fn lists_event_stream(content_type: &[u8]) -> bool {
    // No common type has a `v`, and this test is vectorized.
    contains_byte(content_type, |byte| byte.eq_ignore_ascii_case(&b'v'))
        && content_type.split(|&byte| byte == b',').any(|it| has_prefix(it, "text/event-stream"))
}

/// Whether all callers like `request` have one `Authorization`, and so are one user.
fn has_authorization(request: &RequestIdentity, coverage: &KeyCoverage) -> bool {
    !coverage.covers_header(&AUTHORIZATION)
        && request
            .list_inputs()
            .any(|(name, value)| name == AUTHORIZATION.as_str().as_bytes() && !value.is_empty())
}
