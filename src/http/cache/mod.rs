//! The data and rules of the HTTP cache. Two stages use them: `cache_lookup` and `cache_fill`.

pub(super) mod conditional;
mod entry;
pub(super) mod policy;

use std::{
    hash::{BuildHasher, Hash},
    mem,
    sync::Arc,
};

use foldhash::fast::RandomState;
use http::Request;
use tokio::time::Instant;

use self::entry::copy_request_buffers;
pub(super) use self::entry::{
    CachedResponse, HttpEntry, build_response, get_ttl, normalize_stored_head, strip_hop_by_hop,
};
use super::{
    identity::{Audience, KeyCoverage, RequestIdentity, Section},
    invalidation::{TaggedRequest, Tags},
    retained_key::SharedKey,
};
use crate::{
    cache::{Cache, Responses, Store},
    invalidation::{InvalidationTracker, Validity},
    quota::Quota,
};

pub(super) struct HttpCache<K> {
    pub(super) store: Store<CachedResponse>,
    pub(super) responses: Responses,
    /// Bounds the bodies that are being collected for the store.
    pub(super) collection_quota: Quota,
    /// Erases the bound `K: Sync`, which only a layer with a cache has.
    erase_key: fn(K) -> SharedKey,
    hasher: RandomState,
}

impl<K: Hash + Send + Sync + 'static> HttpCache<K> {
    pub(super) fn new(Cache { config, kind }: Cache) -> Self {
        Self {
            collection_quota: Quota::new((config.max_bytes / 4).max(config.max_entry_size)),
            store: Store::new(config),
            responses: kind,
            erase_key: |key| Arc::new(key),
            hasher: RandomState::default(),
        }
    }
}

impl<K> HttpCache<K> {
    /// The key of an entry for `request`. A key may hold a part of a header value or of the URI, so
    /// those are first copied out of the connection's buffer.
    pub(super) fn compute_shared_key<B>(
        &self,
        request: &mut Request<B>,
        compute_key: impl Fn(&Request<B>) -> Option<K>,
    ) -> Option<SharedKey> {
        if mem::needs_drop::<K>() {
            copy_request_buffers(request);
        }
        compute_key(request).map(self.erase_key)
    }
}

/// A request as the cache sees it.
pub(super) struct CacheRequest<'a, K> {
    pub(super) key: &'a K,
    pub(super) identity: &'a RequestIdentity,
    pub(super) tagged: TaggedRequest<'a>,
    /// Browsers replace their usual `Accept-Encoding` by `identity` in a range request.
    pub(super) is_identity_range: bool,
    pub(super) coverage: &'a KeyCoverage,
}

impl<K: Hash + Eq + 'static> HttpCache<K> {
    /// The entry for `request`, however old, unless it has been purged. A resource can have a public
    /// and a non-public entry. The public one is chosen, unless only the other is fresh and it is newer.
    #[inline]
    pub(super) fn find_entry(
        &self,
        request: &CacheRequest<'_, K>,
        tracker: &InvalidationTracker,
        now: Instant,
    ) -> Option<Arc<HttpEntry>> {
        let find_valid = |is_public| {
            let entry = self.find_variant(request, is_public)?;
            let is_valid = entry.version.get_validity(tracker) != Validity::Purged;
            (is_valid && !self.misses_own_write(&entry, request, tracker)).then_some(entry)
        };
        let Some(public) = find_valid(true) else { return find_valid(false) };
        if !public.is_fresh(tracker, now)
            && let Some(non_public) = find_valid(false)
            && non_public.is_fresh(tracker, now)
            && non_public.version.is_newer_than(&public.version)
        {
            return Some(non_public);
        }
        Some(public)
    }

    /// The first variant of a resource is stored under the resource's own hash, so that most hits
    /// take one lookup. Its audience tells how to hash the others.
    #[inline]
    fn find_variant(
        &self,
        request: &CacheRequest<'_, K>,
        is_public: bool,
    ) -> Option<Arc<HttpEntry>> {
        let CacheRequest { key, identity, is_identity_range, .. } = *request;
        let get_entry = |hash| {
            self.store.get_entry(hash).filter(|entry| entry.value.has_primary_key(key, identity))
        };
        let resource_hash = self.hash_resource(identity, is_public);
        let first = get_entry(resource_hash)?;
        let audience = &first.value.audience;
        let variant = audience.get_variant(identity.get_or_encode_head());
        if first.value.has_variant(audience, &variant)
            || (is_identity_range && first.value.matches_any_encoding(identity))
        {
            return Some(first);
        }
        get_entry(self.hasher.hash_one((resource_hash, &variant)))
            .filter(|entry| entry.value.has_variant(audience, &variant))
    }

    #[inline]
    fn hash_resource(&self, identity: &RequestIdentity, is_public: bool) -> u64 {
        match is_public {
            true => identity.get_primary_hash(),
            false => self.hasher.hash_one((
                identity.get_primary_hash(),
                identity.get_or_encode_head().get_section(Section::Private),
            )),
        }
    }

    /// The hash under which [`find_entry`](Self::find_entry) looks for the response to `identity`.
    pub(super) fn hash_entry(&self, identity: &RequestIdentity, audience: &Audience) -> u64 {
        let (resource_hash, variant) = (
            self.hash_resource(identity, audience.is_public),
            audience.get_variant(identity.get_or_encode_head()),
        );
        let is_other_variant = |first: Arc<HttpEntry>| {
            first.value.audience == *audience && !first.value.has_variant(audience, &variant)
        };
        match self.store.get_entry(resource_hash).is_some_and(is_other_variant) {
            true => self.hasher.hash_one((resource_hash, &variant)),
            false => resource_hash,
        }
    }

    /// Where the key covers a path or a credential, this request may have to see writes that the
    /// entry's own request did not.
    #[inline]
    fn misses_own_write(
        &self,
        entry: &HttpEntry,
        request: &CacheRequest<'_, K>,
        tracker: &InvalidationTracker,
    ) -> bool {
        request.coverage.shares_across_writers() && tracker.get_epoch() != entry.version.epoch && {
            let mut tags = self.get_common_tags(request, tracker);
            if !entry.value.audience.is_public {
                tags.extend(self.get_user_tags(request, tracker));
            }
            tags.retain(|tag| !entry.version.tags.contains(tag));
            tracker.get_validity(&tags, entry.version.epoch) != Validity::Valid
        }
    }

    /// The tags of any entry for `request`.
    pub(super) fn get_common_tags(
        &self,
        request: &CacheRequest<'_, K>,
        tracker: &InvalidationTracker,
    ) -> Tags {
        let mut tags = request.tagged.get_location_tags();
        tags.push(tracker.hash_key_tag(request.key));
        tags.extend(
            request.tagged.get_service_tag().filter(|_| !self.responses.purge_by_path_only),
        );
        tags
    }

    /// The further tags of an entry that is not public.
    pub(super) fn get_user_tags(
        &self,
        request: &CacheRequest<'_, K>,
        tracker: &InvalidationTracker,
    ) -> Tags {
        match self.responses.purge_by_path_only {
            true => Tags::new(),
            false => request.tagged.get_reader_tags(
                super::invalidation::get_user_key_tag(tracker, request.key),
                request.coverage,
            ),
        }
    }
}
