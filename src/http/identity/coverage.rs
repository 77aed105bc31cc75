//! Which inputs of a request the identity compares, according to a layer's settings.

use http::HeaderName;

use crate::http::header::{
    classify::HeaderClass,
    parse::{has_unbalanced_quotes, split_once},
};

/// When an input of a request is compared. An [`EncodedHead`](super::head::EncodedHead) stores its inputs
/// in this order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::http) enum Section {
    /// Always. The method, scheme, authority and path.
    Target,
    /// Always.
    Required,
    /// Unless the response is public and its `Vary` does not list the input.
    Private,
    /// As `Private`. It is `Accept-Encoding`, which browsers change for a range request.
    Encoding,
    /// Among the callers of a flight. The cache evaluates these inputs instead.
    Conditions,
    /// Only if the response's `Vary` lists the input.
    Ignored,
    /// Never, because the key covers the input.
    Covered,
}

impl Section {
    pub(super) const ALL: [Self; 7] = {
        use Section::*;
        [Target, Required, Private, Encoding, Conditions, Ignored, Covered]
    };
}

/// The callers who may get a response that says `public` or `s-maxage`.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(in crate::http) enum PublicSharing {
    /// Those who may get any other response.
    #[default]
    Disabled,
    /// Callers with equal credentials, whatever their clients. The cache enables this.
    AcrossClients,
    /// All callers.
    AcrossUsers,
}

#[derive(Clone, Default)]
pub(in crate::http) struct KeyCoverage {
    pub(in crate::http) headers: Vec<HeaderName>,
    pub(in crate::http) all_headers: bool,
    pub(in crate::http) client: bool,
    pub(in crate::http) uri: bool,
    pub(in crate::http) ignored_cookies: NamePatterns,
    pub(in crate::http) ignored_query_params: NamePatterns,
    pub(in crate::http) public_sharing: PublicSharing,
}

impl KeyCoverage {
    /// The section of the request header `name`, whose class is `class`.
    #[inline]
    pub(in crate::http) fn get_section(&self, name: &HeaderName, class: HeaderClass) -> Section {
        use HeaderClass::*;
        match class {
            Host => Section::Required,
            _ if !self.headers.is_empty() && self.headers.contains(name) => Section::Covered,
            RequestId | Transport | Deadline => Section::Ignored,
            Client => self.get_client_section(),
            Protocol | Connection => Section::Required,
            Precondition => Section::Conditions,
            AcceptEncoding if self.public_sharing == PublicSharing::Disabled => Section::Required,
            AcceptEncoding => Section::Encoding,
            _ if self.all_headers => Section::Covered,
            Site | Forwarded => Section::Required,
            CacheDirective => Section::Conditions,
            Negotiation => self.get_private_section(PublicSharing::AcrossClients),
            Cookie | Baggage | Unknown => self.get_private_section(PublicSharing::AcrossUsers),
        }
    }

    /// The section of the inputs that describe the client.
    #[inline]
    pub(in crate::http) fn get_client_section(&self) -> Section {
        match self.client {
            true => Section::Ignored,
            false => self.get_private_section(PublicSharing::AcrossClients),
        }
    }

    #[inline]
    fn get_private_section(&self, required_level: PublicSharing) -> Section {
        if self.public_sharing >= required_level { Section::Private } else { Section::Required }
    }

    pub(in crate::http) fn covers_header(&self, name: &HeaderName) -> bool {
        self.all_headers || self.headers.contains(name)
    }

    /// Whether callers who share a response may differ in their paths or credentials, and so in the
    /// writes that they must see.
    pub(in crate::http) fn shares_across_writers(&self) -> bool {
        self.uri
            || self.all_headers
            || !self.headers.is_empty()
            || self.public_sharing == PublicSharing::AcrossUsers
    }

    /// Whether the `name=value` pair `cookie` is left out of the identity. A pair that a lenient
    /// parser could read as several cookies is not.
    pub(in crate::http) fn ignores_cookie(&self, cookie: &[u8]) -> bool {
        split_once(cookie, b'=').is_some_and(|(name, value)| {
            let mut later_parts = value.split(|byte| b", \t".contains(byte)).skip(1);
            self.ignored_cookies.matches_name(name.trim_ascii())
                && !has_unbalanced_quotes(value)
                && !later_parts.any(|part| part.contains(&b'='))
        })
    }

    /// Whether `parameter` is left out of the identity. Some parsers also split a query at
    /// semicolons, so a parameter that contains one is not.
    pub(super) fn ignores_query_param(&self, parameter: &[u8]) -> bool {
        let name = split_once(parameter, b'=').map_or(parameter, |(name, _)| name);
        self.ignored_query_params.matches_name(name) && !parameter.contains(&b';')
    }
}

/// Case-sensitive names. A trailing `*` matches any suffix.
#[derive(Clone, Default)]
pub(in crate::http) struct NamePatterns(pub(in crate::http) Vec<Box<str>>);

impl NamePatterns {
    /// # Panics
    ///
    /// If a pattern cannot match a name. The message names `setting`.
    #[track_caller]
    pub(in crate::http) fn parse(
        setting: &str,
        patterns: impl IntoIterator<Item: AsRef<str>>,
    ) -> Self {
        let mut parsed = Vec::new();
        for pattern in patterns {
            let pattern = pattern.as_ref();
            let name = pattern.strip_suffix('*').unwrap_or(pattern);
            assert!(
                !pattern.is_empty()
                    && !name.contains(|it: char| it.is_whitespace() || "*=;&".contains(it)),
                "invalid pattern {pattern:?} in `{setting}`: expected a name without whitespace, \
                 `=`, `;` or `&`, and with `*` only at its end",
            );
            parsed.push(pattern.into());
        }
        Self(parsed)
    }

    pub(in crate::http) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    fn matches_name(&self, name: &[u8]) -> bool {
        self.0.iter().any(|pattern| match pattern.strip_suffix('*') {
            Some(prefix) => name.starts_with(prefix.as_bytes()),
            None => name == pattern.as_bytes(),
        })
    }
}
