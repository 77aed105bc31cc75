//! Sends a request through the stages that are configured.

use std::{convert::Infallible, future::poll_fn, hash::Hash, pin::Pin, sync::Arc, task::Poll};

use super::{
    MakeFuture, Outcome, RequestKey, ValueContext,
    cache::{self, CacheLookup, CacheMiss, FillCall, FillOutput},
    call::{CallFuture, DirectCall},
    output::ValueOutput,
    redis::{self, RedisCall},
};
use crate::{
    Cause,
    event::{EventLabels, LabelIndex},
    flight::FlightFuture,
    scope::ScopedKey,
};

/// The generic layer's flight without stages. Every parameter is spelled out, so that an `async`
/// block that holds it can be `Send`: see [`FlightFuture`].
pub(crate) type DirectFlight<K, Req, M, Fut, T, E> = FlightFuture<
    Arc<ValueContext<K, Req>>,
    DirectCall<K, Req, M, Fut>,
    ScopedKey<K>,
    CallFuture<Fut>,
    ValueOutput<T, E>,
    Infallible,
>;

/// A call with the stages that run inside a flight.
type StagedCall<K, Req, Q, M, Fut> = FillCall<Q, RedisCall<K, Req, M, Fut>>;

const POLLED_AFTER_COMPLETION: &str = "a request was polled after it completed";

/// Whether requests must go through [`Request::run_stages`].
#[inline]
pub(crate) fn has_stages<K, Req>(context: &ValueContext<K, Req>) -> bool {
    context.options.cache.is_some() || context.options.codecs.is_enabled()
}

/// A caller's key `Q` and its call `M`.
pub(crate) struct Request<Q, M> {
    key: Q,
    labels: EventLabels,
    call: M,
}

pub(crate) enum Served<T, E, Fut> {
    FromCache(Outcome<T, E>),
    ByFlight(Pin<Box<Fut>>),
}

impl<Q: Hash, M> Request<Q, M> {
    #[inline]
    pub(crate) fn new<K, Req>(
        context: &ValueContext<K, Req>,
        key: Q,
        class: LabelIndex,
        call: M,
    ) -> Self {
        let hash = context.state.registry.hash_key(&key);
        Self { key, labels: EventLabels { class, hash }, call }
    }

    /// Passes the request to `create_flight`, a constructor of [`FlightFuture`], with no stages.
    #[inline]
    pub(crate) fn into_direct_flight<H, K, Req, Fut, Flight>(
        self,
        context: H,
        create_flight: impl FnOnce(H, Q, EventLabels, DirectCall<K, Req, M, Fut>) -> Flight,
    ) -> Flight {
        create_flight(context, self.key, self.labels, DirectCall::new(self.call))
    }
}

impl<Q, M, Fut, T, E> Request<Q, M>
where
    M: MakeFuture<Future = Fut>,
    Fut: Future<Output = Result<T, E>>,
    T: Clone + Send + Sync + 'static,
    E: Send + Sync + 'static,
{
    /// Looks the request up in the cache now, and otherwise returns the future of its flight.
    ///
    /// It takes `request` only if it needs the call, because moving it would slow a hit down.
    #[inline]
    pub(crate) fn run_stages<K, Req>(
        request: &mut Option<Self>,
        context: &Arc<ValueContext<K, Req>>,
    ) -> Served<T, E, impl Future<Output = Outcome<T, E>> + use<Q, M, Fut, T, E, K, Req>>
    where
        K: Hash + Eq + Send + 'static,
        Req: 'static,
        Q: RequestKey<K>,
        Fut: Send + 'static,
    {
        let Self { key, labels, .. } = request.as_ref().expect(POLLED_AFTER_COMPLETION);
        match cache::look_up(context, key, *labels, cache::Refresh::InBackground) {
            CacheLookup::Hit(outcome, refresh) => {
                if let Some(refresh) = refresh
                    && let Some(Self { key, labels, call }) = request.take()
                {
                    refresh.spawn_refresh(context, key, labels, call);
                }
                Served::FromCache(outcome)
            }
            CacheLookup::Miss(miss) => {
                Served::ByFlight(Self::join_flight(request, context, miss, FlightFuture::new))
            }
        }
    }

    /// As [`run_stages`](Self::run_stages), for a call that cannot outlive its caller.
    #[inline]
    pub(crate) fn run_stages_borrowed<K, Req>(
        request: &mut Option<Self>,
        context: &Arc<ValueContext<K, Req>>,
    ) -> Served<T, E, impl Future<Output = Outcome<T, E>> + use<Q, M, Fut, T, E, K, Req>>
    where
        K: Hash + Eq + Send + 'static,
        Req: 'static,
        Q: RequestKey<K>,
    {
        let Self { key, labels, .. } = request.as_ref().expect(POLLED_AFTER_COMPLETION);
        match cache::look_up(context, key, *labels, cache::Refresh::InCaller) {
            CacheLookup::Hit(outcome, _) => Served::FromCache(outcome),
            CacheLookup::Miss(miss) => Served::ByFlight(Self::join_flight(
                request,
                context,
                miss,
                FlightFuture::new_borrowed,
            )),
        }
    }

    #[inline(never)]
    fn join_flight<K, Req, Flight, CreateFlight>(
        request: &mut Option<Self>,
        context: &Arc<ValueContext<K, Req>>,
        mut miss: CacheMiss,
        create_flight: CreateFlight,
    ) -> Pin<
        Box<
            impl Future<Output = Outcome<T, E>> + use<Q, M, Fut, T, E, K, Req, Flight, CreateFlight>,
        >,
    >
    where
        K: Hash + Eq + Send + 'static,
        Req: 'static,
        Q: RequestKey<K>,
        Flight: Future<Output = Result<FillOutput<T, E>, Cause>> + Unpin,
        CreateFlight: FnOnce(
            Arc<ValueContext<K, Req>>,
            Q,
            EventLabels,
            StagedCall<K, Req, Q, M, Fut>,
        ) -> Flight,
    {
        let Self { key, labels, call } = request.take().expect(POLLED_AFTER_COMPLETION);
        let (call, deferred_call) = redis::create_call(context, &key, call);
        let call = FillCall::new(context, &key, miss.is_refresh(), call);
        // In this order, so that a call that is handed over finds its caller's closure gone.
        let mut state = Some((deferred_call, create_flight(context.clone(), key, labels, call)));
        let context = context.clone();
        Box::pin(poll_fn(move |cx| {
            let (deferred_call, flight) = state.as_mut().expect(POLLED_AFTER_COMPLETION);
            let poll = Pin::new(flight).poll(cx);
            deferred_call.run_if_requested(poll.is_ready());
            let output = match poll {
                Poll::Ready(output) => output,
                Poll::Pending if miss.poll_refresh_timeout(cx, &context, labels) => {
                    Err(Cause::CallTimeout)
                }
                Poll::Pending => return Poll::Pending,
            };
            state = None;
            Poll::Ready(miss.convert_output(output, &context, labels))
        }))
    }
}
