//! What a write can name.

use std::borrow::Cow;

use percent_encoding::percent_decode;

/// The most prefix tags that a path has. A longer prefix is purged as its first this many segments.
const MAX_PREFIX_DEPTH: usize = 16;

/// A property of a request or a result that a write can invalidate.
///
/// Paths exclude the query, and all but [`Path`](Self::Path) are percent-decoded before hashing.
#[derive(Clone, Copy)]
pub(crate) enum InvalidationTag<'a> {
    /// A path on any host, exactly as given. Use [`get_path_tags`].
    Path(&'a [u8]),
    /// A path on any host. Equal to the `Path` of its decoded form.
    DecodedPath(&'a [u8]),
    /// Every path below this one, which has no trailing slash. Use [`get_path_prefix_tags`].
    PathPrefix(&'a [u8]),
    /// A normalized host, and a path on it.
    HostPath(&'a str, &'a [u8]),
    /// A gRPC service.
    Service(&'a str),
    /// A header's name, and its value or one of its cookies.
    Credential(&'a str, &'a [u8]),
    /// A tag that a response or a value declares, on any host.
    Custom(&'a [u8]),
    /// Written with every `Custom` tag, and listed by flights, whose custom tags are not yet known.
    AnyCustom,
    /// A normalized host, and a tag that a response from it declares.
    HostCustom(&'a str, &'a [u8]),
}

/// The hashed form of an [`InvalidationTag`]. Processes of different versions must agree on it.
#[derive(Debug, PartialEq, Hash)]
pub(crate) struct TagParts<'a> {
    pub(crate) kind: &'static str,
    pub(crate) qualifier: Option<&'a str>,
    pub(crate) value: Cow<'a, [u8]>,
}

impl<'a> InvalidationTag<'a> {
    pub(crate) fn to_parts(self) -> TagParts<'a> {
        let (kind, qualifier, value) = match self {
            Self::Path(path) => ("path", None, path.into()),
            Self::DecodedPath(path) => ("path", None, decode_path(path)),
            Self::PathPrefix(path) => ("path-prefix", None, decode_path(path)),
            Self::HostPath(host, path) => ("host-path", Some(host), decode_path(path)),
            Self::Service(service) => ("service", None, service.as_bytes().into()),
            Self::Credential(name, value) => ("credential", Some(name), value.into()),
            Self::Custom(tag) => ("custom", None, tag.into()),
            Self::AnyCustom => ("any-custom", None, Cow::default()),
            Self::HostCustom(host, tag) => ("host-custom", Some(host), tag.into()),
        };
        TagParts { kind, qualifier, value }
    }
}

fn decode_path(path: &[u8]) -> Cow<'_, [u8]> {
    if path.contains(&b'%') { percent_decode(path).into() } else { path.into() }
}

/// Converts a hashed tag into the one that expires its entries instead of purging them.
///
/// The two differ only in a bit that selects no stripe of an [`EpochTable`](super::EpochTable). So
/// both close the same flights, and a process of version 0.1.0 treats both as a purge.
pub(crate) fn to_expiry_tag(tag: u64) -> u64 {
    tag ^ (1 << 63)
}

/// Bits that select no stripe of an [`EpochTable`](super::EpochTable). A flight tag has them all set.
const FLIGHT_TAG_BITS: u64 = 0x7fff_8000_ffff_8000;

/// Derives a tag that flights observe and cache entries do not, so that no log has to keep it.
pub(crate) fn to_flight_tag(tag: u64) -> u64 {
    (tag.rotate_left(21) ^ 0x6a09_e667_f3bc_c908) | FLIGHT_TAG_BITS
}

/// Also true of one other tag in 2^33.
pub(super) fn is_flight_tag(tag: u64) -> bool {
    tag & FLIGHT_TAG_BITS == FLIGHT_TAG_BITS
}

/// The tags of `path` on any host, for both reads and writes: the percent-decoded one and, if
/// `path` has an escape, the literal one that processes of version 0.1.0 use.
pub(crate) fn get_path_tags(path: &str) -> impl Iterator<Item = InvalidationTag<'_>> {
    let path = path.as_bytes();
    let literal = path.contains(&b'%').then_some(InvalidationTag::Path(path));
    [InvalidationTag::DecodedPath(path)].into_iter().chain(literal)
}

/// The prefix tags that a read of `path` must list: those of `/a` and `/a/b` for `/a/b/c`.
pub(crate) fn get_path_prefix_tags(path: &str) -> impl Iterator<Item = InvalidationTag<'_>> {
    let path = path.as_bytes();
    (1..path.len())
        .filter(|&index| matches!(path[index..], [b'/', ..] | [b'%', b'2', b'f' | b'F', ..]))
        .take(MAX_PREFIX_DEPTH)
        .map(|index| InvalidationTag::PathPrefix(&path[..index]))
}

/// The tags to write in order to invalidate the paths below `prefix`, and `prefix` itself. `None`
/// if `prefix` is the root, which has no tag.
pub(crate) fn get_tags_to_purge_prefix(
    prefix: &str,
) -> Option<impl Iterator<Item = InvalidationTag<'_>>> {
    let directory = ["/", "%2F", "%2f"].iter().find_map(|slash| prefix.strip_suffix(slash));
    let directory = Some(directory.unwrap_or(prefix)).filter(|path| !path.is_empty())?;
    let tag = get_path_prefix_tags(directory)
        .nth(MAX_PREFIX_DEPTH - 1)
        .unwrap_or(InvalidationTag::PathPrefix(directory.as_bytes()));
    Some(get_path_tags(prefix).chain([tag]))
}

/// What a write invalidates.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Invalidation<'a> {
    /// Results of the tracker's `hash_tag` and `hash_key_tag`.
    /// Each purges its entries, or expires them if it is from [`to_expiry_tag`].
    Tags(&'a [u64]),
    /// Purges every entry.
    All,
    /// Expires every entry.
    ExpireAll,
}
