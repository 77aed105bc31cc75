//! The canonical forms of the inputs that are lists.

use http::{
    HeaderName,
    header::{ACCEPT, ACCEPT_CHARSET, ACCEPT_ENCODING, ACCEPT_LANGUAGE, COOKIE},
};

use super::coverage::{KeyCoverage, PublicSharing};
use crate::http::header::{
    classify::{HeaderClass, is_hop_by_hop},
    parse::{contains_byte, has_prefix, has_unbalanced_quotes, split_cookies, split_trimmed},
};

/// How an input's value is encoded.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Format {
    /// Each line as it is, without surrounding whitespace.
    Verbatim,
    /// Byte for byte.
    Binary,
    /// The members that name other headers. A proxy inside the layer strips those headers.
    Connection,
    /// The members other than Sentry's trace context.
    Baggage,
    /// Every parameter of `Forwarded` except the proxy's address.
    Forwarded,
    /// Every parameter of `Forwarded` except the addresses of the proxy and the client.
    ForwardedSite,
    /// The cookies that are not ignored.
    Cookies,
    /// The query parameters that are not ignored.
    Query,
    /// `Accept`, without optional whitespace.
    MediaRanges,
    /// A case-insensitive list with weights, in lower case and without optional whitespace.
    WeightedTokens,
}

impl Format {
    /// The format of the request header `name`, whose class is `class`.
    #[inline]
    pub(super) fn for_header(
        name: &HeaderName,
        class: HeaderClass,
        coverage: &KeyCoverage,
    ) -> Self {
        match *name {
            _ if class == HeaderClass::Connection => Self::Connection,
            _ if class == HeaderClass::Baggage => Self::Baggage,
            COOKIE if !coverage.ignored_cookies.is_empty() => Self::Cookies,
            _ if coverage.public_sharing == PublicSharing::Disabled => Self::Verbatim,
            ACCEPT => Self::MediaRanges,
            ACCEPT_CHARSET | ACCEPT_ENCODING | ACCEPT_LANGUAGE => Self::WeightedTokens,
            _ => Self::Verbatim,
        }
    }

    /// Appends the canonical form of `lines` to `buffer`. Returns `false` if it is equivalent to an
    /// absent input.
    pub(super) fn write_list<'a>(
        self,
        lines: impl Iterator<Item = &'a [u8]>,
        coverage: &KeyCoverage,
        buffer: &mut Vec<u8>,
    ) -> bool {
        let members = |line| split_trimmed(line, b',');
        match self {
            Self::Connection => {
                let is_option = |member: &[u8]| {
                    is_hop_by_hop(member)
                        || member.eq_ignore_ascii_case(b"close")
                        || member.eq_ignore_ascii_case(b"http2-settings")
                };
                write_joined(buffer, b',', lines.flat_map(members).filter(|it| !is_option(it)))
            }
            Self::Baggage => {
                let members = lines.flat_map(members);
                write_joined(buffer, b',', members.filter(|it| !has_prefix(it, "sentry-")))
            }
            Self::Forwarded => write_forwarded(buffer, lines, &["by="]),
            Self::ForwardedSite => write_forwarded(buffer, lines, &["by=", "for="]),
            Self::Cookies => {
                let cookies = lines.flat_map(split_cookies);
                write_joined(buffer, b';', cookies.filter(|it| !coverage.ignores_cookie(it)))
            }
            Self::Query => {
                let parameters = lines.flat_map(|query| query.split(|&byte| byte == b'&'));
                write_joined(
                    buffer,
                    b'&',
                    parameters.filter(|it| !coverage.ignores_query_param(it)),
                )
            }
            Self::MediaRanges | Self::WeightedTokens | Self::Verbatim | Self::Binary => {
                let start = buffer.len();
                let mut has_quote = false;
                for (index, line) in lines.enumerate() {
                    buffer.extend((index > 0).then_some(b','));
                    // Whitespace counts in a quoted string, which may extend over later lines.
                    has_quote |= contains_byte(line, |byte| byte == b'"');
                    if has_quote {
                        buffer.extend_from_slice(line.trim_ascii());
                    } else {
                        write_without_optional_whitespace(buffer, line);
                    }
                }
                if self == Self::WeightedTokens {
                    buffer[start..].make_ascii_lowercase();
                }
                true
            }
        }
    }
}

/// Returns whether there was any member.
fn write_joined<'a>(
    buffer: &mut Vec<u8>,
    separator: u8,
    members: impl Iterator<Item = &'a [u8]>,
) -> bool {
    let mut has_members = false;
    for member in members {
        if std::mem::replace(&mut has_members, true) {
            buffer.push(separator);
        }
        buffer.extend_from_slice(member);
    }
    has_members
}

/// Writes each hop's parameters, except those with `ignored_prefixes`. The position of a hop counts,
/// because a server may read only the first.
fn write_forwarded<'a>(
    buffer: &mut Vec<u8>,
    lines: impl Iterator<Item = &'a [u8]>,
    ignored_prefixes: &[&str],
) -> bool {
    let is_ignored = |parameter: &[u8]| {
        ignored_prefixes.iter().any(|prefix| has_prefix(parameter, prefix))
            && !has_unbalanced_quotes(parameter)
    };
    let (start, mut end) = (buffer.len(), buffer.len());
    for hop in lines.flat_map(|line| line.split(|&byte| byte == b',')) {
        if write_joined(buffer, b';', split_trimmed(hop, b';').filter(|it| !is_ignored(it))) {
            end = buffer.len();
        }
        buffer.push(b',');
    }
    buffer.truncate(end);
    end > start
}

/// Appends `line` without the whitespace around its commas and semicolons.
fn write_without_optional_whitespace(buffer: &mut Vec<u8>, line: &[u8]) {
    let (mut start, mut index) = (0, 0);
    let line = line.trim_ascii();
    // No other byte of a header value is below a space.
    while let Some(offset) = line[index..].iter().position(|&byte| byte <= b' ') {
        let run_start = index + offset;
        index = run_start + line[run_start..].iter().take_while(|&&byte| byte <= b' ').count();
        let is_separator = |index| matches!(line.get(index), Some(b',' | b';'));
        if is_separator(run_start.wrapping_sub(1)) || is_separator(index) {
            buffer.extend_from_slice(&line[start..run_start]);
            start = index;
        }
    }
    buffer.extend_from_slice(&line[start..]);
}
