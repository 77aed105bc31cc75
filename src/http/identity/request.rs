//! The identity of one request.

use std::{
    hash::{BuildHasher, Hasher},
    sync::{Arc, OnceLock, atomic::AtomicU64},
    time::Duration,
};

use bytes::Bytes;
use foldhash::fast::RandomState;
use tokio::time::Instant;

use super::{
    audience::{Audience, is_equal},
    coverage::{KeyCoverage, PublicSharing, Section},
    encode::{HeadEncoder, UNFILTERED_COOKIE},
    head::EncodedHead,
    raw_head::RawHead,
    record::{Record, list_records},
    slots::SlotTable,
};
use crate::{http::grpc::Protocol, scope::Scope};

/// The service that a request is for. It means nothing in another process.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(in crate::http) struct ServiceId {
    pub(in crate::http) scope: Scope,
    /// Distinguishes the routers within `scope`, or is 0.
    pub(in crate::http) route_id: u64,
}

/// What the identities of one layer share.
pub(in crate::http) struct IdentityContext {
    pub(super) encoder: HeadEncoder,
    pub(in crate::http) hasher: RandomState,
    pub(super) slots: SlotTable<RequestIdentity>,
}

impl IdentityContext {
    pub(in crate::http) fn new(coverage: KeyCoverage) -> Arc<Self> {
        let hasher = RandomState::default();
        Arc::new(Self { encoder: HeadEncoder::new(coverage), hasher, slots: SlotTable::default() })
    }
}

/// The hashes that need no header.
#[derive(Clone, Copy)]
pub(in crate::http) struct RequestHashes {
    /// Of the user's key.
    pub(in crate::http) key: u64,
    /// Of the service, method and path.
    pub(in crate::http) path: u64,
    /// Of all the above, the query and the body.
    pub(super) headerless: u64,
}

/// Everything that distinguishes a request, except the user's key.
pub(in crate::http) struct RequestIdentity {
    pub(in crate::http) service: ServiceId,
    pub(in crate::http) body: Bytes,
    pub(in crate::http) protocol: Protocol,
    /// The earliest deadline in any header, and the time from the request's arrival to it. It is never compared.
    pub(in crate::http) deadline: Option<(Instant, Duration)>,
    pub(in crate::http) hashes: RequestHashes,
    /// The epoch of its user's last write, if that may be later than the start of its flight.
    pub(in crate::http) last_own_write: AtomicU64,
    pub(super) head: HeadForm,
    pub(super) slot_role: SlotRole,
}

pub(super) enum HeadForm {
    Canonical(CanonicalHead),
    /// With the canonical encoding, once that has been needed.
    Raw(RawHead, OnceLock<Box<CanonicalHead>>),
}

pub(super) struct CanonicalHead {
    head: EncodedHead,
    /// The hash of everything that is always compared.
    primary_hash: u64,
}

impl CanonicalHead {
    #[inline]
    pub(super) fn new(head: EncodedHead, headerless_hash: u64, hasher: &RandomState) -> Self {
        let mut state = hasher.build_hasher();
        state.write_u64(headerless_hash);
        state.write(head.get_sections(Section::Target, Section::Required));
        Self { head, primary_hash: state.finish() }
    }
}

/// A request's relation to its [slot](super::slots), which decides the hash of its flight.
pub(super) enum SlotRole {
    /// The layer uses no slots, or the identity is still being built.
    None,
    /// It found the slot vacant, and uses the headerless hash.
    Owner(SlotGuard),
    /// It is equivalent to a former owner that has reserved the slot, and so uses the headerless hash too.
    EquivalentToFormer(SlotGuard),
    /// It is equivalent to this owner, and so uses the headerless hash too.
    Equivalent(Arc<RequestIdentity>),
    /// It uses its canonical hash.
    Distinct(SlotGuard),
}

/// Releases a slot when it is dropped.
pub(super) struct SlotGuard {
    context: Arc<IdentityContext>,
    headerless_hash: u64,
}

impl SlotGuard {
    /// The slot must have been acquired. The guard must not be dropped while its slot is locked.
    #[inline]
    pub(super) fn new(context: &Arc<IdentityContext>, headerless_hash: u64) -> Self {
        Self { context: context.clone(), headerless_hash }
    }
}

impl Drop for SlotGuard {
    #[inline]
    fn drop(&mut self) {
        self.context.slots.lock_slot(self.headerless_hash).release_slot();
    }
}

impl RequestIdentity {
    /// `None` if the layer uses no slots.
    fn get_context(&self) -> Option<&IdentityContext> {
        match &self.slot_role {
            SlotRole::None => None,
            SlotRole::Owner(guard)
            | SlotRole::EquivalentToFormer(guard)
            | SlotRole::Distinct(guard) => Some(&guard.context),
            SlotRole::Equivalent(owner) => owner.get_context(),
        }
    }

    #[inline]
    pub(super) fn uses_headerless_hash(&self) -> bool {
        !matches!(self.slot_role, SlotRole::None | SlotRole::Distinct(_))
    }

    #[inline]
    fn get_canonical_head(&self) -> &CanonicalHead {
        match &self.head {
            HeadForm::Canonical(canonical) => canonical,
            HeadForm::Raw(raw_head, canonical) => canonical.get_or_init(|| {
                let context = self.get_context().expect("a request with a raw head uses a slot");
                let head = raw_head.encode_head(&context.encoder);
                Box::new(CanonicalHead::new(head, self.hashes.headerless, &context.hasher))
            }),
        }
    }

    #[inline]
    pub(super) fn get_raw_head(&self) -> Option<&RawHead> {
        if let HeadForm::Raw(raw_head, _) = &self.head { Some(raw_head) } else { None }
    }

    /// The canonical encoding. The first call may have to compute it.
    #[inline]
    pub(in crate::http) fn get_or_encode_head(&self) -> &EncodedHead {
        &self.get_canonical_head().head
    }

    /// The hash of everything that is always compared. It needs the canonical encoding.
    #[inline]
    pub(in crate::http) fn get_primary_hash(&self) -> u64 {
        self.get_canonical_head().primary_hash
    }

    /// The inputs of the head that are always compared.
    #[inline]
    pub(in crate::http) fn get_primary_sections(&self) -> &[u8] {
        self.get_or_encode_head().get_sections(Section::Target, Section::Required)
    }

    /// The header lines in any order, without encoding the head. Those that may hold a credential are
    /// as they were sent. A canonical head may also yield filtered cookies, and pseudo-headers outside
    /// [`Section::Target`], whose names start with a colon.
    pub(in crate::http) fn list_inputs(&self) -> impl Iterator<Item = Record<'_>> {
        let records = match self.get_raw_head() {
            Some(raw_head) => raw_head.get_header_records(),
            None => self.get_or_encode_head().get_sections(Section::Required, Section::Covered),
        };
        list_records(records).map(|(name, value)| {
            let name = if name == UNFILTERED_COOKIE.as_bytes() { b"cookie" } else { name };
            (name, value.trim_ascii())
        })
    }

    /// Removes the inputs of [`Section::Conditions`] whose names `is_removed` selects. The head must
    /// have been encoded from the start.
    #[cfg_attr(not(feature = "cache"), expect(dead_code))]
    pub(in crate::http) fn remove_conditions(&mut self, is_removed: impl Fn(&[u8]) -> bool) {
        let HeadForm::Canonical(canonical) = &mut self.head else {
            unreachable!("the cache has every head encoded")
        };
        canonical.head.remove_conditions(is_removed);
    }

    /// The hash of the request's flight, if that groups its callers by `audience` alone.
    pub(super) fn compute_canonical_hash(&self, hasher: &RandomState, audience: &Audience) -> u64 {
        let CanonicalHead { head, primary_hash } = self.get_canonical_head();
        if head.get_sections(Section::Private, Section::Conditions).is_empty()
            && *audience == Audience::default()
        {
            return *primary_hash;
        }
        let conditions = head.get_section(Section::Conditions);
        hasher.hash_one((primary_hash, conditions, audience.get_variant(head), audience.is_public))
    }

    /// The identity that represents all that are known to be equivalent to this one.
    #[inline]
    fn get_representative(&self) -> &Self {
        if let SlotRole::Equivalent(owner) = &self.slot_role { owner } else { self }
    }

    /// The two identities to compare in the inputs of `audience`, or `None` if they are known to agree.
    #[inline]
    fn select_for_comparison<'a>(
        &'a self,
        other: &'a Self,
        audience: &Audience,
    ) -> Option<(&'a Self, &'a Self)> {
        // Equivalent requests may differ in what `Vary` lists.
        let pair = match audience.get_vary_names() {
            [] => (self.get_representative(), other.get_representative()),
            _ => (self, other),
        };
        (!std::ptr::eq(pair.0, pair.1)).then_some(pair)
    }

    /// Whether two callers of one flight are both in `audience`.
    pub(in crate::http) fn shares_audience(&self, other: &Self, audience: &Audience) -> bool {
        self.select_for_comparison(other, audience).is_none_or(|(a, b)| {
            audience.includes_both(a.get_or_encode_head(), b.get_or_encode_head())
        })
    }

    /// Whether the two requests agree in all that a flight for `audience` compares, except the key.
    #[inline]
    pub(super) fn is_equivalent(&self, other: &Self, audience: &Audience) -> bool {
        self.select_for_comparison(other, audience).is_none_or(|(a, b)| {
            let [a_conditions, b_conditions] =
                [a, b].map(|it| it.get_or_encode_head().get_section(Section::Conditions));
            a.service == b.service
                && a.get_primary_sections() == b.get_primary_sections()
                && is_equal(&a.body, &b.body)
                && is_equal(a_conditions, b_conditions)
                && audience.includes_both(a.get_or_encode_head(), b.get_or_encode_head())
        })
    }

    /// Whether a response to this request that is not public may be an authenticated variant of a public resource.
    #[inline]
    pub(in crate::http) fn may_be_public_for_others(&self, coverage: &KeyCoverage) -> bool {
        coverage.public_sharing == PublicSharing::AcrossUsers
            && !Audience::for_user().get_variant(self.get_or_encode_head()).is_empty()
    }

    /// Makes later equivalent requests use this one's flight hash, under which the engine has
    /// recorded an unshareable response.
    #[cold]
    pub(in crate::http) fn reserve_slot(&self) {
        let Some(context) = self.get_context() else { return };
        let owner_hash = self.uses_headerless_hash().then(|| {
            self.get_representative().compute_canonical_hash(&context.hasher, &Audience::default())
        });
        context.slots.lock_slot(self.hashes.headerless).reserve_slot(owner_hash);
    }
}
