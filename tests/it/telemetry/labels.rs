//! Which labels series have, and how many there can be.

use std::{collections::BTreeSet, sync::Barrier, thread};

use futures_util::future::join_all;
use http::Request;
use tokio::time::sleep;
use tower::{Layer, Service, ServiceExt, service_fn};
use tower_coalesce::{Group, generic};

use super::{
    probe::{Probe, with_exporters},
    subjects::{HttpLayer, Subject, send_requests},
};
use crate::flights::fixture::{Backend, MockBehavior, ms};

const REQUESTS: &str = "coalesce_requests_total";

/// A service whose requests are their own classes.
fn create_classified_service(
    probe: &Probe,
    name: &str,
) -> impl Service<&'static str, Error: std::fmt::Debug, Response = (), Future: Send> + Clone + Send + use<>
{
    let layer = generic::CoalesceLayer::new(|_| Some(())).metrics_class(|class| *class).name(name);
    with_exporters!(probe, layer).layer(service_fn(async |_| Ok::<_, ()>(())))
}

fn create_class_names(count: usize) -> Vec<&'static str> {
    (0..count).map(|number| &*format!("class {number}").leak()).collect()
}

#[cfg(feature = "axum")]
#[tokio::test(start_paused = true)]
async fn the_class_is_the_matched_route_and_never_the_path() {
    use axum::{Router, body::Body, routing::get};

    let probe = Probe::new();
    let users = Router::new().route("/users/{id}", get(async || sleep(ms(10)).await));
    let layer = with_exporters!(probe, tower_coalesce::CoalesceLayer::new(|_| Some(())));
    let app = Router::new().nest("/v1", users).layer(layer);
    let get = |path| app.clone().oneshot(Request::get(path).body(Body::empty()).unwrap());
    join_all(["/v1/users/1", "/v1/users/1", "/v1/users/2", "/nowhere"].map(get)).await;

    let route = [("class", "/v1/users/{id}")];
    probe.assert_sum(REQUESTS, &route, 3.0);
    probe.assert_sum("coalesce_calls_total", &route, 2.0);
    probe.assert_sum("coalesce_wait_duration_seconds_count", &route, 1.0);
    probe.assert_sum("coalesce_call_duration_seconds_count", &route, 2.0);
    probe.assert_sum(REQUESTS, &[("class", "none")], 1.0);
}

#[tokio::test(start_paused = true)]
async fn the_user_picks_the_class_and_gauges_have_none() {
    let probe = Probe::new();
    let class = |request: &Request<_>| if request.method().is_safe() { "read" } else { "write" };
    let layer = with_exporters!(probe, HttpLayer::new(|_| Some(())).metrics_class(class));
    send_requests(&layer, [Request::get("/"), Request::get("/"), Request::put("/")], &[]).await;

    probe.assert_sum(REQUESTS, &[("class", "read")], 2.0);
    probe.assert_sum("coalesce_failures_total", &[("class", "read")], 0.0);
    probe.assert_sum("coalesce_bypassed_total", &[("class", "write"), ("reason", "method")], 1.0);
    probe.assert_sum("coalesce_flights", &[], 0.0);
    for series in probe.scrape_all().into_iter().flat_map(|(_, scrape)| scrape) {
        let has_class = series.name.ends_with("_total") || series.name.contains("_seconds");
        let class = series.labels.get("class");
        assert_eq!(class.is_some(), has_class, "{series:?}");
        assert!(class.is_none_or(|class| class != "none"), "{series:?}");
    }
}

#[tokio::test]
async fn classes_past_the_bound_are_counted_as_other() {
    let probe = Probe::new();
    let service = create_classified_service(&probe, "bounded");
    for &class in create_class_names(300).iter().cycle().take(600) {
        service.clone().oneshot(class).await.unwrap();
    }
    probe.assert_sum(REQUESTS, &[("class", "class 255")], 2.0);
    probe.assert_sum(REQUESTS, &[("class", "other")], 88.0);
    for (_, scrape) in probe.scrape_all() {
        let classes: BTreeSet<_> = scrape.iter().filter_map(|it| it.labels.get("class")).collect();
        assert_eq!(classes.len(), 257);
    }
}

#[test]
fn threads_that_race_to_add_classes_agree_on_them() {
    const THREADS: usize = 4;
    let probe = Probe::new();
    let service = create_classified_service(&probe, "raced");
    let (classes, start) = (create_class_names(256), Barrier::new(THREADS));
    // A class is looked up by `call`, and nothing is reported before the first poll.
    let add_all = |mut service| {
        let mut classes = classes.clone();
        fastrand::shuffle(&mut classes);
        start.wait();
        classes.iter().map(|&class| Service::call(&mut service, class)).collect::<Vec<_>>()
    };
    let requests: Vec<_> = thread::scope(|scope| {
        let threads = [(); THREADS].map(|()| service.clone()).map(|it| scope.spawn(|| add_all(it)));
        threads.into_iter().flat_map(|thread| thread.join().unwrap()).collect()
    });
    for request in requests {
        tokio_test::block_on(request).unwrap();
    }
    for (_, scrape) in probe.scrape_all() {
        let counts = scrape.iter().filter(|it| it.name == REQUESTS).map(|it| it.value);
        assert_eq!(counts.collect::<Vec<_>>(), [THREADS as f64; 256]);
    }
}

#[tokio::test]
async fn labels_are_escaped() {
    let probe = Probe::new();
    let text = "caf\u{e9} \\ \"} 7\ncoalesce_requests_total{layer=\"x";
    create_classified_service(&probe, text).oneshot(text).await.unwrap();
    probe.assert_sum(REQUESTS, &[("layer", text), ("class", text)], 1.0);
    probe.assert_sum(REQUESTS, &[], 1.0);
}

#[tokio::test]
async fn the_name_may_be_set_before_or_after_the_exporter() {
    let probe = Probe::new();
    let before: Group<(), (), ()> = with_exporters!(probe, Group::new().name("before"));
    let after = before.clone().name("after");
    for group in [&before, &after, &after] {
        group.run((), async || Ok(())).await.unwrap();
    }
    probe.assert_sum(REQUESTS, &[("layer", "before")], 1.0);
    probe.assert_sum(REQUESTS, &[("layer", "after")], 2.0);
    probe.assert_sum(REQUESTS, &[], 3.0);
}

#[tokio::test(start_paused = true)]
async fn naming_an_exporter_twice_counts_once() {
    let probe = Probe::new();
    Subject::from_group(with_exporters!(probe, with_exporters!(probe, Group::new())))
        .send_concurrent_requests(3)
        .await;
    probe.assert_sum(REQUESTS, &[], 3.0);
}

#[tokio::test(start_paused = true)]
async fn layers_with_one_name_add_up() {
    let probe = Probe::new();
    let [one, other] = [(); 2].map(|()| Subject::from_group(with_exporters!(probe, Group::new())));
    let first = one.spawn_callers(1, 3);
    sleep(ms(50)).await;
    let second = other.spawn_callers(1, 5);
    sleep(ms(10)).await;
    for (callers, flights, waiters) in [(vec![], 2.0, 6.0), (first, 1.0, 4.0), (second, 0.0, 0.0)] {
        join_all(callers).await;
        probe.assert_sum("coalesce_flights", &[], flights);
        probe.assert_sum("coalesce_waiters", &[], waiters);
    }
    probe.assert_sum(REQUESTS, &[], 8.0);
}

#[tokio::test(start_paused = true)]
async fn gauges_return_to_zero_when_a_clone_of_a_group_is_renamed() {
    let (probe, backend) = (Probe::new(), Backend::new());
    backend.set_script([MockBehavior::Panics(10), MockBehavior::Succeeds(10)]);
    let original = with_exporters!(probe, Group::new().name("original"));
    let renamed = original.clone().name("renamed");
    let callers = [original, renamed].map(|group| {
        let backend = backend.clone();
        tokio::spawn(async move { group.run((), move || backend.call()).await })
    });
    join_all(callers).await;
    for layer in ["original", "renamed"] {
        probe.assert_sum("coalesce_flights", &[("layer", layer)], 0.0);
    }
}
