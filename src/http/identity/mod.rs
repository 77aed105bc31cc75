//! Decides which requests are equivalent.
//!
//! A request's head has a canonical encoding, in sections that say when each input is compared. Flights,
//! the cache and Redis all derive their keys from that and an [`Audience`]. It is computed at most once
//! for a [`RequestIdentity`], and [`identify`] avoids it for an uncontended request and its followers.
//!
//! A [`RequestHead`] borrows from the request, `raw_head` copies it, and `head` holds its canonical
//! encoding. Besides the headers, each has *pseudo-headers*: the method, the URI's parts and what is
//! known of the peer.

mod audience;
mod coverage;
pub(super) mod encode;
mod flight_key;
mod head;
mod hints;
mod identify;
mod inputs;
mod limits;
mod normalize;
mod raw_head;
mod record;
mod request;
mod request_head;
mod slots;

#[cfg(feature = "cache")]
pub(super) use self::audience::is_equal;
pub(crate) use self::flight_key::FlightKey;
pub(super) use self::{
    audience::Audience,
    coverage::{KeyCoverage, NamePatterns, PublicSharing, Section},
    flight_key::Grouping,
    hints::{Hint, HintTable},
    identify::{
        EncodingMode, Identified, RequestInputs, create_unaliased_identity, identify_request,
    },
    limits::exceeds_limits,
    request::{IdentityContext, RequestIdentity, ServiceId},
    request_head::RequestHead,
};
