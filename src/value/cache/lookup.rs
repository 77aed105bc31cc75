//! The stage before the flight: serves hits, starts refreshes, and falls back to a stale value.

use std::{
    hash::Hash,
    panic::{self, AssertUnwindSafe},
    sync::Arc,
    task::Context,
};

use futures_util::{FutureExt, future::BoxFuture};
use tokio::time::Instant;

use super::{
    FillCall, FillOutput, ValueCache,
    entries::{Erased, ValueEntry, clone_result, get_matching_result},
};
use crate::{
    Cause, Error, Role,
    cache::{Lookup, RefreshPermit},
    event::{Counter, Event, EventLabels},
    flight::{FlightContext as _, FlightFuture},
    scope::ScopedKey,
    time::LazyTimer,
    value::{MakeFuture, Outcome, RequestKey, ValueContext, into_outcome, redis},
};

/// Where a request refreshes an entry that can still be served.
#[derive(Clone, Copy, PartialEq)]
pub(in crate::value) enum Refresh {
    InBackground,
    /// The request is treated as a miss, while others are served from the entry.
    InCaller,
}

pub(in crate::value) enum CacheLookup<T, E> {
    Hit(Outcome<T, E>, Option<BackgroundRefresh>),
    Miss(CacheMiss),
}

#[derive(Default)]
pub(in crate::value) struct CacheMiss {
    /// The entry to serve if the call fails.
    fallback: Option<Arc<ValueEntry>>,
    refresh: Option<Box<CallerRefresh>>,
}

/// A refresh that its request waits for.
struct CallerRefresh {
    permit: RefreshPermit<Erased>,
    deadline: Instant,
    timer: LazyTimer,
}

#[inline]
pub(in crate::value) fn look_up<K, Req, T, E>(
    context: &ValueContext<K, Req>,
    key: &impl RequestKey<K>,
    labels: EventLabels,
    refresh: Refresh,
) -> CacheLookup<T, E>
where
    K: Hash + Eq + Send + 'static,
    Req: 'static,
    T: Clone + Send + Sync + 'static,
    E: Send + Sync + 'static,
{
    let Some(cache) = super::get_cache(context) else {
        return CacheLookup::Miss(CacheMiss::default());
    };
    let now = Instant::now();
    let clone_value =
        |entry: &ValueEntry| get_matching_result::<K, T>(entry, key)?.as_ref().ok().cloned();
    match cache.store.read_fresh(now, context, labels, clone_value) {
        Ok(value) => CacheLookup::Hit(build_cached_outcome(Ok(value), Role::Hit), None),
        Err(entry) => {
            let entry = entry.filter(|entry| get_matching_result::<K, T>(entry, key).is_some());
            serve_entry(cache, entry, now, context, labels, refresh)
        }
    }
}

#[inline(never)]
fn serve_entry<K, Req, T, E>(
    cache: &ValueCache<K>,
    entry: Option<Arc<ValueEntry>>,
    now: Instant,
    context: &ValueContext<K, Req>,
    labels: EventLabels,
    refresh: Refresh,
) -> CacheLookup<T, E>
where
    K: Hash + Eq + Send + 'static,
    Req: 'static,
    T: Clone + Send + Sync + 'static,
    E: Send + Sync + 'static,
{
    let lookup = cache.store.classify_entry(entry, &context.state.tracker, now);
    let events = lookup.get_hit_events();
    let (entry, role, mut permit) = match lookup {
        Lookup::Fresh(entry, permit) => (entry, Role::Hit, permit),
        Lookup::Stale(entry, permit) | Lookup::StaleIfError(entry, permit) => {
            (entry, Role::Stale, permit)
        }
        Lookup::Expired(entry) => {
            return CacheLookup::Miss(CacheMiss { fallback: Some(entry), refresh: None });
        }
        Lookup::Miss => return CacheLookup::Miss(CacheMiss::default()),
    };
    if let Some(permit) = permit.take_if(|_| refresh == Refresh::InCaller) {
        context.record_events(labels, [Event::Increment(Counter::Refreshes)]);
        let deadline = now + cache.store.config.refresh_timeout;
        let refresh = Box::new(CallerRefresh { permit, deadline, timer: LazyTimer::default() });
        return CacheLookup::Miss(CacheMiss { fallback: Some(entry), refresh: Some(refresh) });
    }
    let (Some(result), Some(events)) = (clone_result::<K, T, E>(&entry), events) else {
        return CacheLookup::Miss(CacheMiss::default());
    };
    context.record_events(labels, events);
    CacheLookup::Hit(build_cached_outcome(result, role), permit.map(BackgroundRefresh))
}

#[inline]
fn build_cached_outcome<T, E>(result: Result<T, Error<E>>, role: Role) -> Outcome<T, E> {
    Outcome { result, role, is_shared: true }
}

impl CacheMiss {
    pub(in crate::value) fn is_refresh(&self) -> bool {
        self.refresh.is_some()
    }

    /// Whether the request is a refresh that has just exceeded `refresh_timeout`, and can be served
    /// from its entry instead.
    pub(in crate::value) fn poll_refresh_timeout<K: Eq + Send + 'static, Req: 'static>(
        &mut self,
        cx: &mut Context<'_>,
        context: &ValueContext<K, Req>,
        labels: EventLabels,
    ) -> bool {
        let Some(refresh) =
            self.refresh.take_if(|it| it.timer.poll_until(it.deadline, cx).is_ready())
        else {
            return false;
        };
        let can_serve = |entry: &Arc<ValueEntry>| {
            entry.can_serve_on_error(&context.state.tracker, Instant::now())
        };
        let is_timed_out = self.fallback.as_ref().is_some_and(can_serve);
        if is_timed_out {
            refresh.permit.record_timeout(context, labels);
        }
        is_timed_out
    }

    /// Converts the output of the request's flight, and replaces a failure with the stale value.
    ///
    /// Each caller does this for itself, so the breaker, hedging and the counters see the failure.
    pub(in crate::value) fn convert_output<K, Req, T, E>(
        &mut self,
        output: Result<FillOutput<T, E>, Cause>,
        context: &ValueContext<K, Req>,
        labels: EventLabels,
    ) -> Outcome<T, E>
    where
        K: Eq + Send + 'static,
        Req: 'static,
        T: Clone + 'static,
        E: Send + Sync + 'static,
    {
        let Self { fallback, refresh: _refresh } = std::mem::take(self);
        let output = output.map(|filled| filled.output);
        if let Some(entry) = fallback
            && output.as_ref().ok().is_none_or(|output| context.options.is_failure(&output.result))
            && entry.can_serve_on_error(&context.state.tracker, Instant::now())
            && let Some(result) = clone_result::<K, T, E>(&entry)
        {
            context.record_events(labels, [Event::Increment(Counter::StaleHits)]);
            return build_cached_outcome(result, Role::Stale);
        }
        into_outcome(output)
    }
}

/// The obligation of a request that was served from an entry to refresh it.
pub(in crate::value) struct BackgroundRefresh(RefreshPermit<Erased>);

impl BackgroundRefresh {
    #[inline(never)]
    pub(in crate::value) fn spawn_refresh<K, Req, M, Fut, T, E>(
        self,
        context: &Arc<ValueContext<K, Req>>,
        key: impl RequestKey<K>,
        labels: EventLabels,
        call: M,
    ) where
        K: Hash + Eq + Send + 'static,
        Req: 'static,
        M: MakeFuture<Future = Fut>,
        Fut: Future<Output = Result<T, E>> + Send + 'static,
        T: Clone + Send + Sync + 'static,
        E: Send + Sync + 'static,
    {
        // A group's closure may borrow, so it runs here. Its panic must not reach the caller.
        if let Ok(future) = panic::catch_unwind(AssertUnwindSafe(|| call.make_future())) {
            self.spawn_flight(context, key.into_key(), labels, Box::pin(future));
        }
    }

    /// Runs the refresh as a flight, so that a request that misses meanwhile makes no second call.
    fn spawn_flight<K, Req, T, E>(
        self,
        context: &Arc<ValueContext<K, Req>>,
        key: ScopedKey<K>,
        labels: EventLabels,
        future: BoxFuture<'static, Result<T, E>>,
    ) where
        K: Hash + Eq + Send + 'static,
        Req: 'static,
        T: Clone + Send + Sync + 'static,
        E: Send + Sync + 'static,
    {
        let call = redis::create_background_call(context, &key, move || future);
        let call = FillCall::new(context, &key, true, call);
        // The request has been counted as a hit.
        let flight = FlightFuture::rejoin_flight(context.clone(), key, labels, call, None);
        self.0.spawn_refresh(context, labels, |_| flight.map(drop));
    }
}
