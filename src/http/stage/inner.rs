//! Calls the inner service, under the circuit breaker, the call timeout and the retries.

use std::{
    hash::Hash,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
};

use futures_util::future::{BoxFuture, Either};
use http::Request;
use pin_project_lite::pin_project;
use tower::{Service, ServiceExt, util::Oneshot};

use super::retry::call_with_retries;
use crate::{
    ResponseBody,
    flight::CallInfo,
    http::{
        bounds::{BodyOf, ErrorOf, HttpService},
        call::{HttpCall, RequestInfo},
        context::HttpContext,
        output::{HttpOutput, OutputKind, OutputParts},
    },
    policy::PolicyFuture,
};

type RetryOrOneshot<S, B> = Either<
    Oneshot<S, Request<B>>,
    BoxFuture<
        'static,
        Result<<S as Service<Request<B>>>::Response, <S as Service<Request<B>>>::Error>,
    >,
>;

/// The future of any stage that runs once for each call. Only an optional stage boxes it.
pub(in crate::http) type CallFuture<S, K, B, O = HttpOutput<BodyOf<S, B>, ErrorOf<S, B>>> =
    Either<InnerCallFuture<S, K, B>, BoxFuture<'static, O>>;

pin_project! {
    pub(in crate::http) struct InnerCallFuture<S: HttpService<B>, K, B> {
        #[pin]
        call: PolicyFuture<RetryOrOneshot<S, B>>,
        info: Option<RequestInfo>,
        context: Arc<HttpContext<K, B>>,
    }
}

#[inline]
#[expect(clippy::boxed_local, reason = "the call is large, and every stage passes it boxed")]
pub(super) fn start_call<S: HttpService<B>, K: Hash + Eq + Send + 'static, B: Send + 'static>(
    call: Box<HttpCall<S, K, B>>,
    context: &Arc<HttpContext<K, B>>,
    call_info: CallInfo,
) -> CallFuture<S, K, B> {
    let HttpCall { service, request, info, .. } = *call;
    let call = context.policy.start_call(&**context, call_info, || match context.options.retry {
        None => Either::Left(service.oneshot(request)),
        Some(retry) => Either::Right(call_with_retries(
            service,
            request,
            &info,
            retry,
            context,
            call_info.labels,
        )),
    });
    Either::Left(InnerCallFuture { call, info: Some(info), context: context.clone() })
}

impl<S: HttpService<B>, K, B> Future for InnerCallFuture<S, K, B> {
    type Output = HttpOutput<S::Body, S::Error>;

    #[inline]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let this = self.project();
        let (result, recorder) = ready!(this.call.poll(cx));
        let kind = match result {
            Ok(Ok(response)) => {
                let (head, body) = response.into_parts();
                OutputKind::Response(head, ResponseBody::from_inner(body))
            }
            Ok(Err(error)) => OutputKind::Error(error),
            Err(cause) => OutputKind::LayerError(cause),
        };
        let info = this.info.take().expect("a call is not polled after it completes");
        Poll::Ready(OutputParts::new(kind, info, recorder, this.context))
    }
}
