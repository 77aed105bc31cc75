//! Compares the cache with `http-cache-semantics`, on the headers that both read alike.

use std::time::SystemTime;

use http::Response;
use http_cache_semantics::{CacheOptions, CachePolicy};

use super::*;

#[tokio::test(start_paused = true)]
async fn freshness_agrees_with_http_cache_semantics() {
    let lifetimes = [
        "",
        "max-age=0",
        "max-age=10",
        "s-maxage=10",
        "max-age=30, s-maxage=10",
        "max-age=10, s-maxage=30",
    ];
    let others = ["", "public", "private", "no-store", "no-cache"];
    let (mut kept, mut cases) = (0, 0);
    for (lifetime, other) in lifetimes.iter().flat_map(|it| others.map(|other| (it, other))) {
        for (status, age) in [(200, "0"), (200, "4"), (200, "40"), (301, "4"), (404, "0")] {
            let control = format!("{lifetime}, {other}");
            let fields = [("cache-control", control.as_str()), ("age", age)];
            let mut response = Response::builder().status(status).body(()).unwrap();
            *response.headers_mut() = build_headers(&fields);
            let now = SystemTime::now();
            let options = CacheOptions { cache_heuristic: 0.0, ..CacheOptions::default() };
            let policy =
                CachePolicy::new_options(&build_get_request("/x"), &response, now, options);
            for after in [1, 7, 11, 27, 31] {
                let expected = policy.is_storable() && !policy.is_stale(now + secs(after));
                let found =
                    is_cached_after(create_caching_layer(), status, &fields, after * 1000).await;
                assert_eq!(found, expected, "{status} {fields:?} after {after} s");
                kept += usize::from(found);
                cases += 1;
            }
        }
    }
    assert!(kept > 0 && kept < cases);
}
