//! The header names that most requests have. Each has an index, so that it can be classified,
//! ordered and encoded without reading its text.

use http::{HeaderName, header};

/// The index of a name in [`COMMON_NAMES`].
#[derive(Clone, Copy, PartialEq, Eq)]
pub(in crate::http) struct CommonHeader(pub(in crate::http) u8);

macro_rules! common_headers {
    (standard: $($constant:ident $standard:literal),+; custom: $($custom:literal),+) => {
        pub(in crate::http) const COMMON_NAMES: &[&str] = &[$($standard,)+ $($custom),+];

        impl CommonHeader {
            /// A standard name is matched by its discriminant, and any other by its text.
            #[inline]
            pub(in crate::http) fn from_name(name: &HeaderName) -> Option<Self> {
                match *name {
                    $(header::$constant => Some(const { Self::from_text($standard) }),)+
                    _ => match name.as_str() {
                        $($custom => Some(const { Self::from_text($custom) }),)+
                        _ => None,
                    },
                }
            }
        }
    };
}

common_headers! {
    standard: HOST "host", CONNECTION "connection", ACCEPT "accept",
        ACCEPT_ENCODING "accept-encoding", ACCEPT_LANGUAGE "accept-language",
        AUTHORIZATION "authorization", CACHE_CONTROL "cache-control",
        CONTENT_LENGTH "content-length", CONTENT_TYPE "content-type", COOKIE "cookie",
        IF_NONE_MATCH "if-none-match", ORIGIN "origin", REFERER "referer", TE "te",
        UPGRADE_INSECURE_REQUESTS "upgrade-insecure-requests", USER_AGENT "user-agent", VIA "via";
    custom: "grpc-accept-encoding", "priority", "sec-ch-ua", "sec-ch-ua-mobile",
        "sec-ch-ua-platform", "sec-fetch-dest", "sec-fetch-mode", "sec-fetch-site",
        "sec-fetch-user", "traceparent", "x-forwarded-for", "x-forwarded-host", "x-forwarded-proto",
        "x-real-ip", "x-request-id"
}

impl CommonHeader {
    pub(in crate::http) const COUNT: usize = COMMON_NAMES.len();
    pub(in crate::http) const MAX_NAME_LENGTH: usize = 32;
    pub(in crate::http) const HOST: Self = Self::from_text("host");
    pub(in crate::http) const COOKIE: Self = Self::from_text("cookie");
    pub(in crate::http) const CONNECTION: Self = Self::from_text("connection");

    const fn from_text(name: &str) -> Self {
        let mut index = 0;
        while !COMMON_NAMES[index].eq_ignore_ascii_case(name) {
            index += 1;
        }
        Self(index as u8)
    }

    #[inline]
    pub(in crate::http) fn get_index(self) -> usize {
        self.0.into()
    }

    #[inline]
    pub(in crate::http) fn get_name(self) -> &'static str {
        COMMON_NAMES[self.get_index()]
    }
}

/// A set of [`CommonHeader`]s, which it iterates in the order of their indexes.
#[derive(Clone, Copy, Default)]
pub(in crate::http) struct CommonHeaderSet(u32);

const _: () = assert!(CommonHeader::COUNT <= u32::BITS as usize);

impl CommonHeaderSet {
    #[inline]
    pub(in crate::http) fn contains(self, header: CommonHeader) -> bool {
        self.0 & 1 << header.0 != 0
    }

    #[inline]
    pub(in crate::http) fn insert(&mut self, header: CommonHeader) {
        self.0 |= 1 << header.0;
    }

    #[inline]
    pub(in crate::http) fn remove(&mut self, header: CommonHeader) {
        self.0 &= !(1 << header.0);
    }

    #[inline]
    pub(in crate::http) fn get_intersection(self, other: Self) -> Self {
        Self(self.0 & other.0)
    }
}

impl Iterator for CommonHeaderSet {
    type Item = CommonHeader;

    #[inline]
    fn next(&mut self) -> Option<CommonHeader> {
        let header = (self.0 != 0).then(|| CommonHeader(self.0.trailing_zeros() as u8))?;
        self.0 &= self.0 - 1;
        Some(header)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_name_has_its_own_index() {
        for name in COMMON_NAMES {
            let header = CommonHeader::from_name(&HeaderName::from_static(name));
            assert!(name.len() <= CommonHeader::MAX_NAME_LENGTH, "{name}");
            assert_eq!(header.map(CommonHeader::get_name), Some(*name));
        }
        assert!(CommonHeader::from_name(&HeaderName::from_static("x-request-ids")).is_none());
    }
}
