//! The `Coalesced` extension and the `Cache-Status` header.

use http::Method;
use tower::Layer;
use tower_coalesce::{Coalesced, Role};

use super::support::*;

fn get_role_and_wait(response: &ReceivedResponse) -> Option<(Role, u128)> {
    response.extensions.get().map(|how: &Coalesced| (how.role, how.waited.as_millis()))
}

fn get_cache_statuses(response: &ReceivedResponse) -> Vec<&str> {
    response.headers.get_all("cache-status").iter().map(|value| value.to_str().unwrap()).collect()
}

#[tokio::test(start_paused = true)]
async fn extension_tells_each_callers_role_and_wait() {
    let requests = [
        build_get_request("/x"),
        build_get_request("/x"),
        build_get_request("/x"),
        build_request(Method::POST, "/y", &[]),
    ];
    let responses = send_staggered_requests(
        &create_layer().layer(Backend::with_numbered_responses()),
        requests,
    )
    .await;
    assert_eq!(
        Vec::from_iter(responses.iter().map(get_role_and_wait)),
        [Some((Role::Leader, 0)), Some((Role::Follower, 90)), Some((Role::Follower, 80)), None]
    );
    assert!(responses.iter().all(|response| get_cache_statuses(response).is_empty()));
}

#[tokio::test(start_paused = true)]
async fn cache_status_follows_the_upstreams_and_says_who_was_collapsed() {
    let backend = Backend::with_response(200, &[("cache-status", "origin; hit")]);
    let requests =
        [build_get_request("/x"), build_get_request("/x"), build_request(Method::POST, "/y", &[])];
    let responses =
        send_staggered_requests(&create_layer().cache_status("api").layer(backend), requests).await;
    let own = ["\"api\"; fwd=miss", "\"api\"; fwd=miss; collapsed", "\"api\"; fwd=bypass"];
    for (response, own) in responses.iter().zip(own) {
        assert_eq!(get_cache_statuses(response), ["origin; hit", own]);
    }
}

#[tokio::test(start_paused = true)]
async fn follower_that_had_to_make_its_own_call_is_told_so() {
    let backend = Backend::with_response(200, &[("cache-control", "private")]);
    let app = create_layer().cache_status("api").layer(backend);
    let responses =
        send_staggered_requests(&app, [build_get_request("/x"), build_get_request("/x")]).await;
    assert_eq!(get_cache_statuses(&responses[1]), ["\"api\"; fwd=miss; collapsed=?0"]);
    assert_eq!(get_role_and_wait(&responses[1]).unwrap().0, Role::Leader);
}

#[tokio::test(start_paused = true)]
async fn layers_own_response_has_no_cache_status() {
    let app = create_layer()
        .cache_status("api")
        .call_timeout(ms(50))
        .layer(Backend::with_numbered_responses());
    for response in send_concurrent_requests(&app, 0, 2).await {
        assert_eq!((response.status, response.get_header("cache-status")), (504, None));
    }
}

#[tokio::test(start_paused = true)]
async fn name_in_cache_status_stays_text() {
    for (name, written) in [
        (r#"a"; hit, "b\"#, r#""a\"; hit, \"b\\""#),
        ("a\r\nset-cookie: é\0", r#""a??set-cookie: ??""#),
        ("", r#""""#),
    ] {
        let response = send_request(
            &create_layer().cache_status(name).layer(Backend::with_numbered_responses()),
            0,
            build_get_request("/x"),
        )
        .await;
        assert_eq!(get_cache_statuses(&response), [format!("{written}; fwd=miss")]);
    }
}

#[tokio::test(start_paused = true)]
async fn followers_response_has_no_extension_of_its_request() {
    let requests = [1_u32, 2].map(|number| {
        let mut request = build_get_request("/x");
        request.extensions_mut().insert(number);
        request
    });
    let app = create_layer().layer(Backend::with_numbered_responses());
    let follower = &send_staggered_requests(&app, requests).await[1];
    assert_eq!(get_role_and_wait(follower), Some((Role::Follower, 90)));
    assert_eq!(follower.extensions.len(), 1);
}
