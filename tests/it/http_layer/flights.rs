//! The life of a flight, as HTTP callers see it.

use std::{
    convert::Infallible,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    task::{Context, Poll},
};

use axum::body::Body;
use futures_util::{FutureExt, poll};
use http::{Request, Response, StatusCode};
use tokio::time::{sleep, timeout};
use tower::{Layer, Service, ServiceBuilder, ServiceExt};
use tower_coalesce::{Cause, Coalesce, CoalesceLayer, Gauge};

use super::support::*;

#[tokio::test(start_paused = true)]
async fn one_call_serves_all_who_overlap_and_nobody_later() {
    let app = create_layer().layer(Backend::with_numbered_responses());
    let responses = send_staggered_requests(
        &app,
        [build_get_request("/x"), build_get_request("/x"), build_get_request("/x")],
    )
    .await;
    assert_eq!(count_calls_and_times(&responses), [((1, 100), 3)]);
    assert_eq!(send_request(&app, 0, build_get_request("/x")).await.get_call_and_time(), (2, 100));
}

#[tokio::test(start_paused = true)]
async fn flight_is_closed_once_its_head_is_seen() {
    let app = create_layer().layer(Backend::with_numbered_responses());
    let _unread = tokio::join!(
        app.clone().oneshot(build_get_request("/x")),
        app.clone().oneshot(build_get_request("/x"))
    );
    assert_eq!(send_request(&app, 0, build_get_request("/x")).await.get_call_and_time(), (2, 100));
}

#[tokio::test(start_paused = true)]
async fn follower_survives_leader_drop() {
    let app = create_layer().layer(Backend::with_numbered_responses());
    send_and_cancel(&app, 0, 30);
    assert_eq!(send_request(&app, 10, build_get_request("/x")).await.get_call_and_time(), (1, 100));
}

#[tokio::test(start_paused = true)]
async fn caller_that_is_never_polled_blocks_nobody() {
    let mut app = create_layer().layer(Backend::with_numbered_responses());
    let _unpolled = app.call(build_get_request("/x"));
    drop(app.call(build_get_request("/x")));
    let (leader, late) = (
        send_request(&app, 0, build_get_request("/x")),
        send_request(&app, 20, build_get_request("/x")),
    );
    sleep(ms(10)).await;
    let mut stalled = Box::pin(app.call(build_get_request("/x")));
    assert!(poll!(&mut stalled).is_pending());
    assert_eq!(count_calls_and_times(&[leader.await, late.await]), [((1, 100), 2)]);
}

#[tokio::test(start_paused = true)]
async fn follower_is_served_when_the_leader_leaves_while_waiting_for_readiness() {
    let app = ServiceBuilder::new()
        .layer(create_layer())
        .concurrency_limit(1)
        .service(Backend::with_numbered_responses());
    let _busy = send_request(&app, 0, build_get_request("/y"));
    send_and_cancel(&app, 10, 30);
    assert_eq!(send_request(&app, 20, build_get_request("/x")).await.get_call_and_time(), (2, 200));
}

#[tokio::test(start_paused = true)]
async fn slow_call_serves_everyone_with_few_extra_calls() {
    let backend = Backend::from_script(&[(90_000, 200)]);
    let app = create_layer().layer(backend.clone());
    assert_eq!(
        count_calls_and_times(&send_concurrent_requests(&app, 0, 100).await),
        [((1, 90_000), 100)]
    );
    assert!(backend.get_call_count() <= 4, "{:?}", backend.get_start_times());
}

#[tokio::test(start_paused = true)]
async fn cancelled_callers_leave_no_flight_behind() {
    let layer = create_layer();
    let app = layer.layer(Backend::with_numbered_responses());
    send_and_cancel(&app, 0, 30);
    assert_eq!(send_request(&app, 50, build_get_request("/x")).await.get_call_and_time(), (2, 150));
    for page in 0..1_000 {
        assert!(
            app.clone().oneshot(build_get_request(&format!("/{page}"))).now_or_never().is_none()
        );
    }
    assert_eq!(layer.handle().snapshot().gauge(Gauge::Flights), 0);
}

#[tokio::test(start_paused = true)]
async fn server_error_reaches_everyone_from_one_call() {
    let app = create_layer().layer(Backend::from_script(&[(100, 502), (100, 200)]));
    let responses = send_concurrent_requests(&app, 0, 100).await;
    assert_eq!(
        count_outcomes(
            responses.iter().map(|response| (response.status, response.get_call_and_time()))
        ),
        [((502, (1, 100)), 100)]
    );
    assert_eq!(send_request(&app, 0, build_get_request("/x")).await.status, 200);
}

#[tokio::test(start_paused = true)]
async fn rejection_that_may_be_the_leaders_alone_causes_one_more_call() {
    for (first, second) in [(408, 200), (429, 200), (429, 429), (408, 500)] {
        let backend = Backend::from_script(&[(100, first), (100, second)]);
        let responses =
            send_concurrent_requests(&create_layer().layer(backend.clone()), 0, 100).await;
        assert_eq!(
            count_outcomes(
                responses.iter().map(|response| (response.status, response.get_call_and_time()))
            ),
            [((first, (1, 100)), 1), ((second, (2, 200)), 99)]
        );
        assert_eq!(backend.get_call_count(), 2);
    }
}

#[tokio::test(start_paused = true)]
async fn panic_unwinds_in_its_own_caller_and_a_second_one_loses_the_flight() {
    for (panics, rest) in [(1, (200, None)), (2, (500, Some(Cause::Lost)))] {
        let app = create_layer().layer(Backend::new(move |call| async move {
            let response = call.respond_after(100).await;
            assert!(call.number > panics, "the handler panics");
            response
        }));
        let callers =
            Vec::from_iter((0..10).map(|_| try_send_request(&app, 0, build_get_request("/x"))));
        let ends = futures_util::future::join_all(callers).await;
        let responses = ends.into_iter().filter_map(Result::ok).map(Result::unwrap);
        let seen = responses
            .map(|response| ((response.status, response.extensions.get().copied()), response.at));
        assert_eq!(count_outcomes(seen), [((rest, 200), 10 - panics)]);
        assert_eq!(
            send_request(&app, 0, build_get_request("/x")).await.get_call_and_time(),
            (3, 100)
        );
    }
}

/// A hook that panics the first time that it is called.
fn panics_once() -> impl Fn() + Clone + Send + Sync {
    let has_panicked = Arc::new(AtomicBool::new(false));
    move || assert!(has_panicked.swap(true, SeqCst), "the hook panics")
}

#[tokio::test(start_paused = true)]
async fn panic_before_the_call_has_begun_leaves_the_key_free() {
    /// Runs its hook in `poll_ready`.
    #[derive(Clone)]
    struct Readiness<F>(F, Backend);

    impl<F: Fn()> Service<Request<Body>> for Readiness<F> {
        type Response = Response<Body>;
        type Error = Infallible;
        type Future = <Backend as Service<Request<Body>>>::Future;

        fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
            (self.0)();
            Poll::Ready(Ok(()))
        }

        fn call(&mut self, request: Request<Body>) -> Self::Future {
            self.1.call(request)
        }
    }

    async fn check_app(app: impl App) {
        assert!(try_send_request(&app, 0, build_get_request("/x")).await.unwrap_err().is_panic());
        assert_eq!(
            count_calls_and_times(&send_concurrent_requests(&app, 0, 3).await),
            [((1, 100), 3)]
        );
    }

    check_app(create_layer().layer(Readiness(panics_once(), Backend::with_numbered_responses())))
        .await;
    let in_call = panics_once();
    let inner = Backend::with_numbered_responses().map_request(move |request: Request<Body>| {
        in_call();
        request
    });
    check_app(create_layer().layer(inner)).await;
}

#[tokio::test(start_paused = true)]
async fn panic_in_a_users_hook_hangs_nobody() {
    #[derive(Default)]
    struct PanicsOnClone;

    impl Clone for PanicsOnClone {
        fn clone(&self) -> Self {
            panic!("the clone panics")
        }
    }

    let (in_key, in_predicate) = (panics_once(), panics_once());
    for layer in [
        CoalesceLayer::new(move |_| {
            in_key();
            Some(())
        }),
        create_layer().share_when(move |_, _| {
            in_predicate();
            true
        }),
        create_layer().share_extension::<PanicsOnClone>(),
    ] {
        let app = layer.layer(Backend::new(async |call| {
            let extension = (call.number == 1).then_some(axum::Extension(PanicsOnClone));
            (extension, call.respond_after(100).await)
        }));
        let callers = [0, 10, 20].map(|at| try_send_request(&app, at, build_get_request("/x")));
        let ends = timeout(ms(201), futures_util::future::join_all(callers)).await.unwrap();
        let statuses =
            ends.into_iter().map(|end| end.ok().map(|response| response.unwrap().status));
        assert_eq!(count_outcomes(statuses), [(None, 1), (Some(200), 2)]);
        assert_eq!(
            count_outcomes(
                send_concurrent_requests(&app, 0, 3)
                    .await
                    .iter()
                    .map(ReceivedResponse::get_call_and_time)
            )
            .len(),
            1
        );
    }
}

#[tokio::test(start_paused = true)]
async fn handler_that_asks_for_its_own_uri_passes_through() {
    let stack = Arc::new(OnceLock::<Coalesce<Backend, (), Body>>::new());
    let app = create_layer().layer(Backend::new({
        let stack = stack.clone();
        move |call| {
            let app = stack.get().unwrap().clone();
            async move {
                if call.number > 1 {
                    return call.respond_after(100).await;
                }
                sleep(ms(20)).await;
                let nested: Response<_> =
                    app.oneshot(build_get_request("/x")).boxed().await.unwrap();
                nested.map(Body::new)
            }
        }
    }));
    assert!(stack.set(app.clone()).is_ok());
    assert_eq!(count_calls_and_times(&send_concurrent_requests(&app, 0, 3).await), [((2, 120), 3)]);
}

#[tokio::test(start_paused = true)]
async fn followers_and_idle_clones_hold_no_inner_capacity() {
    let backend = Backend::with_numbered_responses();
    let app =
        ServiceBuilder::new().layer(create_layer()).concurrency_limit(2).service(backend.clone());
    let mut clones = vec![app.clone(); 100];
    let mut callers = Vec::new();
    for clone in &mut clones {
        callers.push(tokio::spawn(clone.ready().await.unwrap().call(build_get_request("/x"))));
        clone.ready().await.unwrap();
    }
    assert_eq!(send_request(&app, 10, build_get_request("/y")).await.get_call_and_time(), (2, 110));
    for caller in callers {
        assert_eq!(caller.await.unwrap().unwrap().status(), StatusCode::OK);
    }
    assert_eq!(backend.get_start_times(), [0, 10]);
}

#[tokio::test(start_paused = true)]
async fn load_shedding_inside_sheds_flights_and_not_followers() {
    let app = ServiceBuilder::new()
        .layer(create_layer())
        .load_shed()
        .concurrency_limit(1)
        .service(Backend::with_numbered_responses());
    let (responses, other) = (
        send_concurrent_requests(&app, 0, 100),
        try_send_request(&app, 10, build_get_request("/y")),
    );
    assert!(other.await.unwrap().unwrap_err().is::<tower::load_shed::error::Overloaded>());
    assert_eq!(count_calls_and_times(&responses.await), [((1, 100), 100)]);
}

#[tokio::test(start_paused = true)]
async fn rate_limit_behind_a_buffer_counts_flights() {
    let app = ServiceBuilder::new()
        .layer(create_layer())
        .buffer(8)
        .rate_limit(1, ms(1_000))
        .service(Backend::with_numbered_responses());
    let (first, second) =
        (send_concurrent_requests(&app, 0, 100), send_concurrent_requests(&app, 200, 100));
    assert_eq!(count_calls_and_times(&first.await), [((1, 100), 100)]);
    assert_eq!(count_calls_and_times(&second.await), [((2, 1_100), 100)]);
}
