//! A body that cannot be part of an identity passes through intact.

use axum::body::Body;
use futures_util::future::join_all;
use tower::ServiceExt;
use tower_coalesce::Bypass;

use super::echo::*;
use crate::{
    bodies::source::{KIB, MIB, Source, Step::*, get_content},
    http_layer::support::{ms, send_request, send_staggered_requests},
};

#[tokio::test(start_paused = true)]
async fn default_limit_is_one_mib() {
    for (extra, expected) in [(0, [1, 1]), (1, [1, 2])] {
        let request = |()| create_scripted_request(&[Data(MIB - 1), Data(1), Data(extra)]);
        let responses = send_staggered_requests(
            &create_echo_router(create_search_layer()),
            [(); 2].map(request),
        )
        .await;
        assert_eq!(get_call_numbers(&responses), expected);
        assert!(responses.iter().all(|response| response.body == get_content(0, MIB + extra)));
    }
}

#[tokio::test(start_paused = true)]
async fn body_past_the_limit_passes_through_wherever_it_crosses_it() {
    let layer = create_search_layer().request_body_limit(10);
    let requests = [
        create_scripted_request(&[Data(30)]),
        create_scripted_request(&[Data(10), Data(1), Pause(500), Data(19)]),
        create_scripted_request(&[Data(1); 30]),
        create_search_request(get_content(0, 30)),
    ];
    let responses = send_staggered_requests(&create_echo_router(layer.clone()), requests).await;
    assert_eq!(get_call_numbers(&responses), [1, 2, 3, 4]);
    assert!(responses.iter().all(|response| response.body == get_content(0, 30)));
    assert_eq!(responses[3].get_header("length"), Some("Some(30)"));
    assert_eq!(layer.handle().snapshot().bypassed(Bypass::Body), 4);
}

#[tokio::test(start_paused = true)]
async fn body_that_does_not_end_in_time_passes_through_without_delay() {
    let cases = [
        (create_search_layer(), 45, [1, 1]),
        (create_search_layer(), 55, [1, 2]),
        (create_search_layer().request_body_timeout(ms(200)), 55, [1, 1]),
    ];
    for (layer, pause, expected) in cases {
        let request =
            |()| create_scripted_request(&[Data(3), Pause(pause), Data(3), Pause(pause), Data(4)]);
        let responses =
            send_staggered_requests(&create_echo_router(layer), [(); 2].map(request)).await;
        assert_eq!(get_call_numbers(&responses), expected);
        assert_eq!(responses[0].at, 2 * pause + 100);
        assert!(responses.iter().all(|response| response.body == get_content(0, 10)));
    }
}

#[tokio::test(start_paused = true)]
async fn body_that_was_read_in_part_keeps_its_exact_length() {
    let cases = [(create_search_layer(), 500), (create_search_layer().request_body_memory(5), 0)];
    for (layer, pause) in cases {
        let source = Source::new([Data(3), Pause(pause), Data(3), Data(4)]).with_length(10);
        let response =
            send_request(&create_echo_router(layer), 0, create_search_request(Body::new(source)))
                .await;
        assert_eq!(
            (response.get_header("length"), &response.body[..]),
            (Some("Some(10)"), get_content(0, 10))
        );
    }
}

#[tokio::test(start_paused = true)]
async fn trailers_and_errors_reach_the_handler_and_are_never_shared() {
    for (last, end) in [(Trailers, "checksum \"10\""), (Error, "connection reset")] {
        let request = |()| create_scripted_request(&[Data(4), Data(6), last]);
        let responses = send_staggered_requests(
            &create_echo_router(create_search_layer()),
            [(); 2].map(request),
        )
        .await;
        assert_eq!(get_call_numbers(&responses), [1, 2]);
        for response in responses {
            assert_eq!(
                (&response.body[..], response.get_header("end")),
                (get_content(0, 10), Some(end))
            );
            assert_eq!(response.get_header("length"), Some("None"));
        }
    }
}

#[tokio::test(start_paused = true)]
async fn endless_body_that_is_always_ready_reaches_the_handler() {
    for frame in [0, KIB] {
        let source = Source::create_endless(frame);
        let probe = source.create_probe();
        let app = axum::Router::new().fallback(async || "unread").layer(create_search_layer());
        assert_eq!(
            send_request(&app, 0, create_search_request(Body::new(source))).await.get_text(),
            "unread"
        );
        assert!(probe.get_produced_bytes() <= MIB + KIB);
    }
}

#[tokio::test(start_paused = true)]
async fn past_the_layers_memory_requests_pass_through_until_it_is_returned() {
    let app = create_echo_router(create_search_layer().request_body_memory(25));
    let bodies = [0, 0, 1, 2, 2].map(|offset| get_content(offset, 10));
    for expected in [[1, 1, 2, 3, 4], [5, 5, 6, 7, 8]] {
        let responses = send_staggered_requests(&app, bodies.map(create_search_request)).await;
        assert_eq!(get_call_numbers(&responses), expected);
        assert!(responses.iter().zip(bodies).all(|(response, body)| response.body == body));
    }
}

#[tokio::test(start_paused = true)]
async fn equal_bodies_that_together_exceed_the_layers_memory_still_share() {
    let app = create_echo_router(create_search_layer());
    let request = |_| send_request(&app, 0, create_scripted_request(&[Data(KIB), Data(MIB - KIB)]));
    let responses = join_all((0..100).map(request)).await;
    assert_eq!(get_call_numbers(&responses), [1; 100]);
    assert!(responses.iter().all(|response| response.body == get_content(0, MIB)));
}

#[tokio::test(start_paused = true)]
async fn cancelled_callers_return_their_memory() {
    let app = create_echo_router(create_search_layer().request_body_memory(20));
    // One is dropped while its body is read, and one in its flight.
    let requests =
        [create_scripted_request(&[Data(10), Pause(500)]), create_scripted_request(&[Data(10)])];
    let cancelled =
        requests.map(|request| tokio::time::timeout(ms(50), app.clone().oneshot(request)));
    assert!(join_all(cancelled).await.iter().all(Result::is_err));
    assert_eq!(
        get_call_numbers(
            &send_staggered_requests(&app, [get_content(0, 10); 2].map(create_search_request))
                .await
        ),
        [2, 2]
    );
}
