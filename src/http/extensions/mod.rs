//! Finds the request extensions that affect sharing: sessions and connection info.
//!
//! `Extensions` cannot be iterated, but its `Debug` output lists the names of its types.

#[cfg_attr(feature = "tonic", path = "tonic.rs")]
#[cfg_attr(not(feature = "tonic"), path = "tonic_disabled.rs")]
mod tonic;

use std::{
    fmt::{self, Write},
    net::IpAddr,
};

use http::Extensions;

use super::axum;
use crate::Bypass;

/// What the server knows of a request's peer.
#[derive(Default)]
pub(super) struct ConnectionInfo {
    /// As an IPv6 address.
    pub(super) peer_address: Option<[u8; 16]>,
    /// The client's TLS certificates, concatenated. DER is self-delimiting.
    pub(super) certificates: Option<Vec<u8>>,
}

/// Reads a request's connection info, unless the key covers the client.
///
/// # Errors
///
/// If the request has an extension that makes it unsafe to share. An outer layer can turn a change
/// to a session or a cookie jar into a `Set-Cookie` that this layer never sees.
pub(super) fn inspect_extensions(
    extensions: &Extensions,
    covers_client: bool,
    covers_cookies: bool,
) -> Result<ConnectionInfo, Bypass> {
    let (mut has_session, mut connection_info_count) = (false, 0);
    if !(extensions.is_empty() || (covers_client && covers_cookies)) {
        let mut visitor = TypeNameVisitor(|name: &str| {
            if let Some(name) = name.strip_prefix("axum::") {
                connection_info_count +=
                    usize::from(name.starts_with("extract::connect_info::ConnectInfo<"));
            } else if name.starts_with("tonic::") {
                connection_info_count += usize::from(name.contains("ConnectInfo"));
            } else {
                has_session |= name.contains("Session") || name.contains("Cookie");
            }
        });
        write!(visitor, "{extensions:?}").expect("the visitor never fails");
    }
    if has_session && !covers_cookies {
        return Err(Bypass::Session);
    }
    if connection_info_count == 0 || covers_client {
        return Ok(ConnectionInfo::default());
    }
    let (axum_address, tonic_address) =
        (axum::get_peer_address(extensions), tonic::get_peer_address(extensions));
    let readable_count = usize::from(axum_address.is_some()) + tonic::count_readable(extensions);
    if readable_count < connection_info_count {
        return Err(Bypass::UnknownClient);
    }
    let certificates = tonic::get_certificates(extensions);
    let peer_address = axum_address.or(tonic_address).map(|address| match address {
        IpAddr::V4(address) => address.to_ipv6_mapped().octets(),
        IpAddr::V6(address) => address.octets(),
    });
    Ok(ConnectionInfo { peer_address, certificates })
}

/// Receives each type name in one call of `write_str`, without allocating.
struct TypeNameVisitor<F>(F);

impl<F: FnMut(&str)> Write for TypeNameVisitor<F> {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        // Shorter text is punctuation.
        if text.len() > 2 {
            self.0(text);
        }
        Ok(())
    }
}
