//! Which requests with a body are the same.

use http::Method;
use tower_coalesce::CoalesceLayer;

use super::echo::*;
use crate::{
    bodies::source::{Step::*, get_content},
    http_layer::support::{create_layer, send_request, send_staggered_requests},
};

#[tokio::test(start_paused = true)]
async fn equal_bodies_share_and_others_of_the_same_length_do_not() {
    for method in [Method::POST, Method::QUERY] {
        let bodies = ["tea", "pea", "tea", "pea", "", ""];
        let requests = bodies.map(|body| create_request(method.clone(), "/search", body));
        let responses =
            send_staggered_requests(&create_echo_router(create_search_layer()), requests).await;
        assert_eq!(get_call_numbers(&responses), [1, 2, 1, 2, 3, 3]);
        assert_eq!(
            responses.iter().map(|response| response.get_text()).collect::<Vec<_>>(),
            bodies
        );
    }
}

#[tokio::test(start_paused = true)]
async fn body_counts_whatever_the_key_covers() {
    let app = create_echo_router(create_search_layer().key_covers_all_headers().key_covers_uri());
    assert_eq!(
        get_call_numbers(
            &send_staggered_requests(&app, ["tea", "pea", "tea"].map(create_search_request)).await
        ),
        [1, 2, 1]
    );
}

#[tokio::test(start_paused = true)]
async fn split_into_frames_makes_no_difference() {
    let requests = [
        create_scripted_request(&[Data(4), Data(6)]),
        create_scripted_request(&[Data(0), Data(9), Pause(30), Data(1), Data(0)]),
        create_scripted_request(&[Data(1); 10]),
        create_search_request(get_content(0, 10)),
    ];
    let responses =
        send_staggered_requests(&create_echo_router(create_search_layer()), requests).await;
    assert_eq!(get_call_numbers(&responses), [1; 4]);
    assert_eq!(responses[0].body, get_content(0, 10));
}

#[tokio::test(start_paused = true)]
async fn only_declared_posts_and_queries_share() {
    let cases = [
        (create_layer(), Method::POST, "/search"),
        (create_layer(), Method::QUERY, "/search"),
        (create_search_layer(), Method::POST, "/order"),
        (create_search_layer(), Method::PUT, "/search"),
        (create_search_layer(), Method::DELETE, "/search"),
        (create_search_layer(), Method::GET, "/search"),
        (CoalesceLayer::new(|_| None).read_only(|_| true), Method::POST, "/search"),
    ];
    for (layer, method, path) in cases {
        let responses = send_staggered_requests(
            &create_echo_router(layer),
            [(); 2].map(|()| create_request(method.clone(), path, "tea")),
        )
        .await;
        assert_eq!(get_call_numbers(&responses), [1, 2], "{method} {path}");
        assert_eq!(responses[1].get_text(), "tea");
    }
}

#[tokio::test(start_paused = true)]
async fn post_and_query_are_different_requests() {
    let requests =
        [Method::POST, Method::QUERY].map(|method| create_request(method, "/search", "tea"));
    assert_eq!(
        get_call_numbers(
            &send_staggered_requests(&create_echo_router(create_search_layer()), requests).await
        ),
        [1, 2]
    );
}

const QUERY: &str = "query { tea }";
const MUTATION: &str = "mutation { buy }";

fn create_graphql_layer() -> CoalesceLayer<(), axum::body::Body> {
    create_search_layer()
        .read_only_body(|_, body| body.starts_with(b"query"))
        .request_body_limit(20)
}

#[tokio::test(start_paused = true)]
async fn graphql_queries_share_and_mutations_on_the_same_path_do_not() {
    let responses = send_staggered_requests(
        &create_echo_router(create_graphql_layer()),
        [MUTATION, MUTATION, QUERY, QUERY].map(create_search_request),
    )
    .await;
    assert_eq!(get_call_numbers(&responses), [1, 2, 3, 3]);
    assert_eq!(responses[1].get_text(), MUTATION);
}

/// Whether a query joins one that began before `between` completed.
async fn joins_after(layer: CoalesceLayer<(), axum::body::Body>, between: &'static str) -> bool {
    let app = create_echo_router(layer);
    let callers = [(0, between), (50, QUERY), (110, QUERY)]
        .map(|(at, body)| send_request(&app, at, create_search_request(body)));
    get_call_numbers(&futures_util::future::join_all(callers).await) == [1, 2, 2]
}

#[tokio::test(start_paused = true)]
async fn mutation_closes_the_queries_in_flight_and_a_read_does_not() {
    assert!(!joins_after(create_graphql_layer(), MUTATION).await);
    assert!(joins_after(create_graphql_layer(), "query { pea }").await);
}

#[tokio::test(start_paused = true)]
async fn body_that_the_predicate_never_saw_counts_as_a_write() {
    let long = "query { more than twenty bytes }";
    assert!(!joins_after(create_graphql_layer(), long).await);
    assert!(joins_after(create_search_layer().request_body_limit(20), long).await);
}

#[tokio::test(start_paused = true)]
async fn read_only_body_works_without_read_only() {
    let app = create_echo_router(create_layer().read_only_body(|_, body| body == b"read"));
    let requests = ["read", "read", "write", "write"].map(create_search_request);
    assert_eq!(get_call_numbers(&send_staggered_requests(&app, requests).await), [1, 1, 2, 3]);
}

#[tokio::test(start_paused = true)]
async fn second_read_only_adds_to_the_first() {
    let layer = create_search_layer().read_only(|request| request.uri().path() == "/other");
    let paths = ["/search", "/search", "/other", "/other"];
    let requests = paths.map(|path| create_request(Method::POST, path, "tea"));
    let responses = send_staggered_requests(&create_echo_router(layer), requests).await;
    assert_eq!(get_call_numbers(&responses), [1, 1, 2, 2]);
}
