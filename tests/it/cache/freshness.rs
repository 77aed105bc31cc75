//! What is stored, and for how long.

use std::time::SystemTime;

use http::Method;
use httpdate::fmt_http_date;
use tower_coalesce::Counter;

use super::*;
use crate::http_layer::support::{build_get_with_headers, build_request, send_staggered_requests};

#[tokio::test(start_paused = true)]
async fn hit_has_the_stored_head_its_age_and_nothing_of_the_leaders() {
    let fields = [
        ("cache-control", "max-age=60"),
        ("x-colour", "red"),
        ("x-request-id", "a"),
        ("connection", "x-hop"),
        ("x-hop", "1"),
        ("keep-alive", "timeout=5"),
    ];
    let layer = create_caching_layer().cache_status("api");
    let app = layer.layer(Backend::with_response(200, &fields));
    let first = send_request(&app, 0, build_get_request("/x")).await;
    assert_eq!(first.get_header("cache-status"), Some("\"api\"; fwd=miss; stored"));

    let hit = send_request(&app, 2_500, build_get_request("/x")).await;
    assert_eq!((hit.get_call_and_time(), get_role(&hit)), ((1, 2_500), Role::Hit));
    assert_eq!([hit.get_header("x-colour"), hit.get_header("age")], [Some("red"), Some("2")]);
    assert_eq!(hit.get_header("cache-status"), Some("\"api\"; hit; ttl=57"));
    for name in ["x-request-id", "connection", "x-hop", "keep-alive"] {
        assert_eq!(hit.get_header(name), None, "{name}");
    }
    let counts = layer.handle().snapshot();
    assert_eq!(
        [Counter::Requests, Counter::Calls, Counter::CacheHits].map(|it| counts.count(it)),
        [2, 1, 1]
    );
}

#[tokio::test(start_paused = true)]
async fn lifetime_is_what_the_headers_say() {
    let (sent, expires) = ("Fri, 01 Jan 2100 00:00:00 GMT", "Fri, 01 Jan 2100 00:00:05 GMT");
    let cases: &[Fields] = &[
        &[("cache-control", "max-age=5")],
        &[("cache-control", "MAX-AGE=\"005\"")],
        &[("cache-control", "max-age=60"), ("cache-control", "s-maxage=5")],
        &[("cache-control", "x=\"a\\\", max-age=1\", max-age=5, max-age=60")],
        &[("cache-control", "max-age=5"), ("expires", "0"), ("pragma", "no-cache")],
        &[("date", sent), ("expires", expires)],
        &[("date", sent), ("expires", "FRI, 01 JAN 2100 00:00:05 gmt")],
        &[("date", sent), ("expires", "Fri Jan  1 00:00:05 2100")],
        &[("cache-control", "max-age=5"), ("age", "abc")],
        &[("cache-control", "max-age=5"), ("age", "1.0")],
    ];
    for fields in cases {
        assert!(is_cached_after(create_caching_layer(), 200, fields, 4_999).await, "{fields:?}");
        assert!(!is_cached_after(create_caching_layer(), 200, fields, 5_000).await, "{fields:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn age_from_another_cache_includes_the_time_on_the_way() {
    let fields = [("cache-control", "max-age=60"), ("age", "55")];
    assert!(is_cached_after(create_caching_layer(), 200, &fields, 4_899).await);
    assert!(!is_cached_after(create_caching_layer(), 200, &fields, 4_900).await);
}

#[tokio::test(start_paused = true)]
async fn first_member_of_age_counts() {
    let cases: [Fields; 2] = [&[("age", "55, 7200")], &[("age", "55"), ("age", "7200")]];
    for age in cases {
        let fields = [MAX_AGE_60, age].concat();
        assert!(is_cached_after(create_caching_layer(), 200, &fields, 4_899).await, "{age:?}");
        assert!(!is_cached_after(create_caching_layer(), 200, &fields, 4_900).await, "{age:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn call_that_takes_longer_than_its_lifetime_is_still_reused() {
    let app = create_caching_layer().layer(Backend::new(async |call| {
        ([("cache-control", "max-age=2")], call.respond_after(5_000).await)
    }));
    send_request(&app, 0, build_get_request("/x")).await;
    let hit = send_request(&app, 1_999, build_get_request("/x")).await;
    assert_eq!((get_role(&hit), hit.get_header("age")), (Role::Hit, Some("1")));
}

#[tokio::test(start_paused = true)]
async fn headers_that_forbid_reuse_override_every_setting() {
    let old = fmt_http_date(SystemTime::now() - secs(3600));
    let cases: &[Fields] = &[
        &[("cache-control", "max-age=60, no-cache")],
        &[("cache-control", "max-age=60, No-Store")],
        &[("cache-control", "max-age=60; private")],
        &[("cache-control", "max-age=60, x=\"open")],
        &[("cache-control", "max-age=-1, must-revalidate")],
        &[("cache-control", "max-age=60"), ("set-cookie", "sid=1")],
        &[("cache-control", "max-age=60"), ("vary", "accept, *")],
        &[("cache-control", "max-age=60"), ("age", "7200, 0")],
        &[("cache-control", "max-age=60"), ("date", &old)],
        &[("expires", "soon"), ("cache-control", "proxy-revalidate")],
        &[("pragma", "No-Cache")],
    ];
    for fields in cases {
        let cache =
            create_cache().lifetime(StatusCode::OK, secs(60)).stale_while_revalidate(secs(60));
        let layer = create_layer().share_when(|_, _| true).cache(cache);
        assert!(!is_cached_after(layer, 200, fields, 0).await, "{fields:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn nothing_is_stored_without_a_lifetime() {
    let fields = [("cache-control", "public"), ("last-modified", "Wed, 01 Jan 2020 00:00:00 GMT")];
    assert!(!is_cached_after(create_caching_layer(), 200, &fields, 0).await);
    assert!(!is_cached_after(create_caching_layer(), 404, &[], 0).await);
}

#[tokio::test(start_paused = true)]
async fn any_status_is_stored_unless_it_is_about_its_request() {
    for status in [203, 301, 302, 404, 499, 500, 503] {
        assert!(is_cached_after(create_caching_layer(), status, MAX_AGE_60, 0).await, "{status}");
    }
    for status in [206, 304, 408, 412, 416, 428, 429, 431, 511] {
        assert!(!is_cached_after(create_caching_layer(), status, MAX_AGE_60, 0).await, "{status}");
    }
}

#[tokio::test(start_paused = true)]
async fn lifetime_in_code_is_by_status_and_yields_to_headers() {
    let layer = || create_layer().cache(create_cache().lifetime(StatusCode::OK, secs(5)));
    assert!(is_cached_after(layer(), 200, &[], 4_999).await);
    assert!(!is_cached_after(layer(), 200, &[], 5_000).await);
    assert!(!is_cached_after(layer(), 201, &[], 0).await);
    assert!(!is_cached_after(layer(), 200, &[("cache-control", "max-age=1")], 1_000).await);
}

#[tokio::test(start_paused = true)]
async fn negative_result_is_stored_briefly_and_never_stale() {
    let layer = || {
        create_layer()
            .cache(create_cache().negative_lifetime(secs(1)).stale_while_revalidate(secs(9)))
    };
    for status in [404, 410, 503] {
        assert!(is_cached_after(layer(), status, &[], 999).await, "{status}");
        assert!(!is_cached_after(layer(), status, &[], 1_000).await, "{status}");
    }
    assert!(!is_cached_after(layer(), 403, &[], 0).await);
    assert!(!is_cached_after(layer(), 503, &[("cache-control", "no-store")], 0).await);
}

#[tokio::test(start_paused = true)]
async fn user_specific_responses_reach_only_their_own_callers() {
    for personal in [("cache-control", "private"), ("set-cookie", "sid=1")] {
        let app =
            create_caching_layer().layer(Backend::with_response(200, &[MAX_AGE_60[0], personal]));
        let responses = send_staggered_requests(
            &app,
            [build_get_request("/x"), build_get_request("/x"), build_get_request("/x")],
        )
        .await;
        let mut calls: Vec<_> =
            responses.iter().map(|response| response.get_call_and_time().0).collect();
        calls.sort_unstable();
        assert_eq!(calls, [1, 2, 3]);
        assert_eq!(send_sequentially(&app, [build_get_request("/x")]).await, [4]);
    }
}

#[tokio::test(start_paused = true)]
async fn request_can_ask_for_a_fresher_response() {
    let cases = [
        (("cache-control", "no-cache"), [2, 2]),
        (("pragma", "no-cache"), [2, 2]),
        (("cache-control", "max-age=0"), [2, 2]),
        (("cache-control", "min-fresh=61"), [2, 2]),
        (("cache-control", "no-store"), [2, 1]),
        (("cache-control", "max-age=5, min-fresh=5"), [1, 1]),
    ];
    for (field, calls) in cases {
        let app = create_caching_layer().layer(Backend::with_response(200, MAX_AGE_60));
        let responses = send_sequentially(
            &app,
            [build_get_request("/x"), build_get_with_headers(&[field]), build_get_request("/x")],
        )
        .await;
        assert_eq!(responses[1..], calls, "{field:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn strict_freshness_is_never_served_from_the_cache() {
    assert!(!is_cached_after(create_caching_layer().strict_freshness(), 200, MAX_AGE_60, 0).await);
}

#[cfg(feature = "axum")]
#[tokio::test(start_paused = true)]
async fn head_in_axum_is_stored_with_its_length_and_apart_from_get() {
    let backend = Backend::with_response(200, MAX_AGE_60);
    let app = axum::Router::new()
        .route("/x", axum::routing::get_service(backend.clone()))
        .layer(create_caching_layer());
    for _ in 0..2 {
        let head = send_request(&app, 0, build_request(Method::HEAD, "/x", &[])).await;
        assert_eq!((head.get_header("content-length"), head.get_text()), (Some("1"), ""));
    }
    assert_eq!(
        send_sequentially(&app, [build_get_request("/x"), build_get_request("/x")]).await,
        [2, 2]
    );
}
