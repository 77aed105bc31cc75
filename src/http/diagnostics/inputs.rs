//! The named inputs of a request, for finding those in which two requests differ.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
};

use crate::{
    NearMiss,
    http::{
        header::{
            classify::{HeaderClass, classify_header},
            credentials::{self, Confidence},
            parse::{split_cookies, split_once},
        },
        identity::{
            RequestIdentity, Section,
            encode::{AUTHORITY, CERTIFICATE, PEER_ADDRESS, QUERY},
        },
    },
    telemetry::{Fingerprint, compute_fingerprint},
};

/// A longer name is truncated in logs.
const MAX_NAME_LENGTH: usize = 64;

/// One input of a request that is part of its identity.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) enum Input {
    Client(Box<str>),
    Header(Box<str>),
    Cookie(Box<str>),
    QueryParam(Box<str>),
    Key,
    Body,
}

impl Input {
    /// `None` if no setting could make requests that differ in this input share.
    pub(super) fn get_cause(&self) -> Option<NearMiss> {
        match self {
            Self::Client(_) => Some(NearMiss::Client),
            Self::Header(_) => Some(NearMiss::Header),
            Self::Cookie(_) => Some(NearMiss::Cookie),
            Self::QueryParam(_) => Some(NearMiss::Query),
            Self::Key => Some(NearMiss::Key),
            Self::Body => None,
        }
    }

    /// Whether its name suggests that it identifies a user.
    pub(super) fn is_credential(&self) -> bool {
        let confidence = match self {
            Self::Header(name) | Self::QueryParam(name) => credentials::get_confidence((name, b"")),
            Self::Cookie(name) => {
                credentials::get_confidence(("cookie", format!("{name}=").as_bytes()))
            }
            _ => Confidence::Unlikely,
        };
        confidence >= Confidence::Likely
    }

    /// The name of a cookie or parameter that clients may have chosen, and that so may be a secret.
    pub(super) fn has_free_name(&self) -> bool {
        matches!(self, Self::Cookie(name) | Self::QueryParam(name) if !name.is_empty())
    }

    pub(super) fn to_unnamed(&self) -> Self {
        match self {
            Self::Cookie(_) => Self::Cookie("".into()),
            Self::QueryParam(_) => Self::QueryParam("".into()),
            other => other.clone(),
        }
    }
}

impl fmt::Display for Input {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Client(name) | Self::Header(name) => f.write_str(name),
            Self::Cookie(name) if name.is_empty() => f.write_str("cookie"),
            Self::Cookie(name) => write!(f, "cookie {name}"),
            Self::QueryParam(name) if name.is_empty() => f.write_str("the query"),
            Self::QueryParam(name) => write!(f, "query parameter {name}"),
            Self::Key => f.write_str("the key"),
            Self::Body => f.write_str("the body"),
        }
    }
}

/// The fingerprint of each input's values.
#[derive(Default, Hash)]
pub(super) struct Inputs(pub(super) BTreeMap<Input, Fingerprint>);

impl Inputs {
    pub(super) fn new(identity: &RequestIdentity) -> Self {
        let mut inputs = Self::default();
        inputs.0.insert(Input::Key, compute_fingerprint(identity.hashes.key));
        inputs.0.insert(Input::Body, compute_fingerprint(&identity.body));
        let authority = identity
            .get_or_encode_head()
            .get_records(Section::Target, Section::Target)
            .filter(|it| it.0 == AUTHORITY.as_bytes());
        for (name, value) in authority.chain(
            identity.get_or_encode_head().get_records(Section::Required, Section::Conditions),
        ) {
            match str::from_utf8(name).unwrap_or_default() {
                QUERY => value
                    .split(|&byte| byte == b'&')
                    .for_each(|it| inputs.add_pair(Input::QueryParam, it)),
                "cookie" => split_cookies(value).for_each(|it| inputs.add_pair(Input::Cookie, it)),
                AUTHORITY => inputs.add_value(Input::Header("host".into()), value),
                PEER_ADDRESS => inputs.add_value(Input::Client("the peer's address".into()), value),
                CERTIFICATE => {
                    inputs.add_value(Input::Client("the client's certificate".into()), value)
                }
                "forwarded" => inputs.add_value(Input::Client("forwarded".into()), value),
                text => {
                    let is_client = text
                        .parse()
                        .is_ok_and(|name| classify_header(&name) == HeaderClass::Client);
                    let name = to_loggable_name(text.trim_start_matches(':').as_bytes());
                    inputs.add_value(
                        if is_client { Input::Client(name) } else { Input::Header(name) },
                        value,
                    );
                }
            }
        }
        inputs
    }

    /// A pair without `=` has no name, because all of it may be a value.
    fn add_pair(&mut self, to_input: fn(Box<str>) -> Input, pair: &[u8]) {
        let name = split_once(pair, b'=').map_or(&[][..], |(name, _)| name);
        self.add_value(to_input(to_loggable_name(name)), pair);
    }

    fn add_value(&mut self, input: Input, value: &[u8]) {
        let earlier = self.0.remove(&input);
        self.0.insert(input, compute_fingerprint((earlier, value)));
    }

    pub(super) fn find_differences(&self, other: &Self) -> BTreeSet<Input> {
        let inputs = self.0.keys().chain(other.0.keys());
        inputs.filter(|input| self.0.get(input) != other.0.get(input)).cloned().collect()
    }
}

/// Clients choose these names, so they are escaped.
fn to_loggable_name(name: &[u8]) -> Box<str> {
    name[..name.len().min(MAX_NAME_LENGTH)].escape_ascii().to_string().into()
}

pub(super) fn join_inputs<'a>(inputs: impl IntoIterator<Item = &'a Input>) -> String {
    inputs.into_iter().map(Input::to_string).collect::<Vec<_>>().join(", ")
}
