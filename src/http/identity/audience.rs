//! The set of requests that may get one response.

use std::{borrow::Cow, sync::Arc};

use http::{
    HeaderMap, HeaderName,
    header::{ACCEPT_ENCODING, AUTHORIZATION, CONTENT_ENCODING, COOKIE, VARY},
};

use super::{
    coverage::{KeyCoverage, PublicSharing, Section},
    head::EncodedHead,
    record::write_record,
};
use crate::http::header::{
    classify::{HeaderClass, classify_header},
    get_values,
    parse::split_tokens,
};

/// A `Vary` with more names than this is treated as `*`.
const MAX_VARY_COUNT: usize = 64;

static USER_HEADERS: [HeaderName; 2] = [AUTHORIZATION, COOKIE];

/// The inputs in which requests must agree, in addition to [`Section::Required`].
///
/// A response has an audience, and a flight groups its callers by the audience that it expects.
#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub(in crate::http) struct Audience {
    /// Whether requests may differ in [`Section::Private`] and [`Section::Encoding`].
    pub(in crate::http) is_public: bool,
    /// The sorted names in `Vary` that are not compared otherwise. `None` if there are none.
    vary: Option<Arc<[HeaderName]>>,
}

impl Audience {
    /// The largest audience that a response can have under `coverage`.
    #[inline]
    pub(in crate::http) fn get_least_restrictive(coverage: &KeyCoverage) -> Self {
        Self { is_public: coverage.public_sharing != PublicSharing::Disabled, vary: None }
    }

    /// Callers with equal standard credentials, whatever their clients.
    pub(in crate::http) fn for_user() -> Self {
        Self { is_public: true, vary: Some(USER_HEADERS.as_slice().into()) }
    }

    /// Whether it keeps callers with different standard credentials apart.
    pub(in crate::http) fn separates_users(&self) -> bool {
        !self.is_public || self.get_vary_names().iter().any(|name| USER_HEADERS.contains(name))
    }

    /// The audience of a response with `headers`, or `None` if no request can be known to match.
    pub(in crate::http) fn from_response(
        headers: &HeaderMap,
        is_public: bool,
        coverage: &KeyCoverage,
    ) -> Option<Self> {
        let mut names = Vec::new();
        let is_encoded = is_public && headers.contains_key(CONTENT_ENCODING);
        let implied = is_encoded.then_some(ACCEPT_ENCODING.as_str().as_bytes());
        for token in get_values(headers, VARY).flat_map(split_tokens).chain(implied) {
            let name = HeaderName::from_bytes(token).ok().filter(|name| name != "*")?;
            let class = classify_header(&name);
            let is_uncompared = match (coverage.get_section(&name, class), class) {
                _ if coverage.headers.contains(&name) => false,
                // The head keeps only some members of these lists.
                (_, HeaderClass::Connection | HeaderClass::Baggage) => return None,
                (_, HeaderClass::Forwarded) => true,
                (Section::Private | Section::Encoding, _) => is_public,
                (section, _) => matches!(section, Section::Conditions | Section::Ignored),
            };
            if is_uncompared && !names.contains(&name) {
                names.push(name);
            }
            if names.len() > MAX_VARY_COUNT {
                return None;
            }
        }
        names.sort_unstable_by(|a, b| a.as_str().cmp(b.as_str()));
        Some(Self { is_public, vary: (!names.is_empty()).then(|| names.into()) })
    }

    /// The part of `head` that requests with equal required sections must also have in common.
    #[inline]
    pub(in crate::http) fn get_variant<'a>(&self, head: &'a EncodedHead) -> Cow<'a, [u8]> {
        let private = if self.is_public {
            &[]
        } else {
            head.get_sections(Section::Private, Section::Encoding)
        };
        let Some(names) = &self.vary else { return private.into() };
        let mut variant = private.to_vec();
        let is_listed = |name: &[u8]| names.iter().any(|listed| listed.as_str().as_bytes() == name);
        for record in head.get_records(Section::Private, Section::Ignored) {
            if is_listed(record.0) {
                write_record(&mut variant, record);
            }
        }
        variant.into()
    }

    /// Whether two requests with equal required sections are in one audience.
    #[inline]
    pub(in crate::http) fn includes_both(&self, a: &EncodedHead, b: &EncodedHead) -> bool {
        is_equal(&self.get_variant(a), &self.get_variant(b))
    }

    /// Whether requests that agree under `self` always agree under `other`.
    #[inline]
    pub(in crate::http) fn is_subset_of(&self, other: &Self) -> bool {
        (other.is_public || !self.is_public) && (other.vary.is_none() || other.vary == self.vary)
    }

    pub(in crate::http) fn get_vary_names(&self) -> &[HeaderName] {
        self.vary.as_deref().unwrap_or_default()
    }
}

/// Most slices here are empty, and `memcmp` is very slow on the dangling pointer of an empty slice.
/// The callers of a large flight share one copy of their body, which needs no comparison.
#[inline]
pub(in crate::http) fn is_equal(a: &[u8], b: &[u8]) -> bool {
    a.len() == b.len() && (a.is_empty() || std::ptr::eq(a, b) || a == b)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Only a hash collision would show this from outside.
    #[test]
    fn slices_are_compared_in_full() {
        let body = b"query";
        assert!(is_equal(body, &Vec::from(body)));
        assert!(!is_equal(body, b"quern"));
        assert!(!is_equal(b"", body));
    }
}
