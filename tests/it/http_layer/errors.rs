//! How each type of error reaches the callers of one call.

use std::{fmt::Debug, io, sync::Arc};

use tokio::time::sleep;
use tower::{BoxError, Layer, ServiceBuilder, ServiceExt, timeout::error::Elapsed};
use tower_coalesce::{ShareError, SharedError};

use super::support::*;

/// It is not `Clone`.
#[derive(Debug, PartialEq)]
struct Outage;

impl std::fmt::Display for Outage {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("outage")
    }
}

impl std::error::Error for Outage {}

fn create_failing_backend<E: 'static>(make: fn() -> E) -> Backend<E> {
    Backend::from_fallible_handler(move |_| async move {
        sleep(ms(100)).await;
        Err(make())
    })
}

/// The errors of three callers of one call, and then that of a caller who is alone.
async fn collect_errors<E: ShareError<Shared: Debug>>(make: fn() -> E) -> [E::Shared; 4] {
    let backend = create_failing_backend(make);
    let app = create_layer().layer(backend.clone());
    let callers = [0, 10, 20, 110].map(|at| try_send_request(&app, at, build_get_request("/x")));
    let ends = futures_util::future::join_all(callers).await;
    assert_eq!(backend.get_start_times(), [0, 110]);
    Vec::from_iter(ends.into_iter().map(|end| end.unwrap().unwrap_err())).try_into().unwrap()
}

#[tokio::test(start_paused = true)]
async fn errors_that_clone_keep_their_type() {
    assert_eq!(collect_errors(|| "outage").await, ["outage"; 4]);
    assert_eq!(collect_errors(|| "outage".to_owned()).await, ["outage"; 4]);
    let [a, b, c, _] = collect_errors(|| Arc::new(Outage)).await;
    assert!(Arc::ptr_eq(&a, &b) && Arc::ptr_eq(&a, &c));
    for error in collect_errors(|| SharedError::from(Outage)).await {
        assert_eq!((&*error, find_source(&error)), (&Outage, Some(&Outage)));
    }
}

#[tokio::test(start_paused = true)]
async fn boxed_error_is_the_original_or_leads_to_it() {
    let [shared @ .., alone] = collect_errors(|| BoxError::from(Outage)).await;
    assert!(alone.is::<Outage>());
    for error in shared {
        assert_eq!(error.to_string(), "outage");
        assert!(error.source().unwrap().is::<Outage>());
    }
}

#[tokio::test(start_paused = true)]
async fn io_error_keeps_its_kind_and_leads_to_the_original() {
    let [shared @ .., alone] = collect_errors(|| io::Error::from_raw_os_error(2)).await;
    assert_eq!(alone.raw_os_error(), Some(2));
    for error in shared {
        assert_eq!((error.kind(), error.to_string()), (alone.kind(), alone.to_string()));
        let source = std::error::Error::source(&error).unwrap();
        assert_eq!(source.downcast_ref::<io::Error>().unwrap().raw_os_error(), Some(2));
    }
}

#[cfg(feature = "tonic")]
#[tokio::test(start_paused = true)]
async fn tonic_finds_its_status_in_a_shared_error() {
    use tonic::{Code, Status};

    let direct = collect_errors(|| Status::not_found("gone")).await;
    let boxed =
        collect_errors(|| BoxError::from(Status::not_found("gone"))).await.map(Status::from_error);
    for status in direct.iter().chain(&boxed) {
        assert_eq!((status.code(), status.message()), (Code::NotFound, "gone"));
    }
}

#[tokio::test(start_paused = true)]
async fn any_other_error_is_shared_in_an_arc() {
    let app = ServiceBuilder::new()
        .layer(create_layer())
        .map_err(Arc::new)
        .service(create_failing_backend(|| Outage));
    let (a, b) = tokio::join!(
        app.clone().oneshot(build_get_request("/x")),
        app.oneshot(build_get_request("/x"))
    );
    assert!(Arc::ptr_eq(&a.unwrap_err(), &b.unwrap_err()));
}

#[tokio::test(start_paused = true)]
async fn caller_that_ends_up_sharing_with_nobody_gets_the_original() {
    let app = ServiceBuilder::new()
        .layer(create_layer())
        .timeout(ms(50))
        .service(Backend::with_numbered_responses());
    let passing = build_request(http::Method::POST, "/x", &[]);
    assert!(app.clone().oneshot(passing).await.unwrap_err().is::<Elapsed>());
    send_and_cancel(&app, 10, 20);
    assert!(app.oneshot(build_get_request("/x")).await.unwrap_err().is::<Elapsed>());
}
