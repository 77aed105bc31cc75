//! A targeted cache-control header, as in RFC 9213.

use super::*;

fn create_targeted_layer() -> CoalesceLayer<(), Body> {
    create_caching_layer().cache_control_header("CDN-Cache-Control")
}

#[tokio::test(start_paused = true)]
async fn targeted_header_replaces_cache_control_and_expires() {
    let targeted = ("cdn-cache-control", "max-age=5");
    let others = [("cache-control", "no-store"), ("cache-control", "max-age=60"), ("expires", "0")];
    for other in others {
        assert!(
            is_cached_after(create_targeted_layer(), 200, &[targeted, other], 4_999).await,
            "{other:?}"
        );
        assert!(
            !is_cached_after(create_targeted_layer(), 200, &[targeted, other], 5_000).await,
            "{other:?}"
        );
    }
    for value in ["no-store", "private", "no-cache"] {
        let fields = [("cdn-cache-control", value), MAX_AGE_60[0]];
        assert!(!is_cached_after(create_targeted_layer(), 200, &fields, 0).await, "{value}");
    }
}

#[tokio::test(start_paused = true)]
async fn cache_control_applies_without_the_header_or_without_the_setting() {
    assert!(is_cached_after(create_targeted_layer(), 200, MAX_AGE_60, 59_000).await);
    assert!(
        !is_cached_after(create_caching_layer(), 200, &[("cdn-cache-control", "max-age=5")], 0)
            .await
    );
}

#[tokio::test(start_paused = true)]
async fn hit_keeps_the_cache_control_that_is_meant_for_browsers() {
    let fields = [("cdn-cache-control", "max-age=60"), ("cache-control", "no-cache")];
    let app = create_targeted_layer().layer(Backend::with_response(200, &fields));
    send_request(&app, 0, build_get_request("/x")).await;
    let hit = send_request(&app, 0, build_get_request("/x")).await;
    assert_eq!((get_role(&hit), hit.get_header("cache-control")), (Role::Hit, Some("no-cache")));
}
