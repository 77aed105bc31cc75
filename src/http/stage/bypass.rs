//! Forwards a request outside any flight and any policy.

use http::Request;
use tower::ServiceExt;

use crate::{
    ResponseBody,
    http::{
        ShareError,
        bounds::{HttpResult, HttpService},
        cache_status::{CacheOutcome, CacheStatus},
        header::get_body_length,
        invalidation::InvalidationGuard,
    },
};

/// Dropping the future cancels the call, and then invalidates what `write` may have changed.
pub(in crate::http) async fn forward_request<S: HttpService<B>, B>(
    write: Option<InvalidationGuard>,
    service: S,
    request: Request<B>,
    cache_status: Option<CacheStatus>,
) -> HttpResult<S, B> {
    let result = service.oneshot(request).await;
    let mut result =
        result.map(|response| response.map(ResponseBody::from_inner)).map_err(ShareError::keep);
    if let (Ok(response), Some(cache_status)) = (&mut result, cache_status) {
        cache_status.append_header(response.headers_mut(), CacheOutcome::Bypassed);
    }
    let Some(mut write) = write else { return result };
    let tracker = write.get_tracker().clone();
    if let Ok(response) = &result {
        write.record_response(response.status(), response.headers());
    }
    match &mut result {
        Ok(response) if get_body_length(response.headers(), response.body()).is_none() => {
            // The caller may act on the head, and the write may go on until the body ends.
            write.invalidate_tags();
            response.body_mut().add_observer(write);
        }
        _ => drop(write),
    }
    // The caller's next request may go to another process.
    if let Some(delivery) = tracker.wait_for_delivery() {
        delivery.await;
    }
    result
}
