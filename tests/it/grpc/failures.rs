//! Which statuses are failures, and how the layer reports its own.

use futures_util::future::join_all;
use http::StatusCode;
use http_body::Body as _;
use tokio::time::sleep;
use tonic::{Code, Status, body::Body, transport::Channel};
use tower::{Layer, ServiceExt, load_shed::error::Overloaded, service_fn};
use tower_coalesce::{AfterWait, Cause, CircuitBreaker, Counter};

use super::{fixture::*, generated::catalog_client::CatalogClient};
use crate::http_layer::support::{bind_socket, ms};

const FAILURES: [Code; 5] =
    [Code::Unknown, Code::DeadlineExceeded, Code::Internal, Code::Unavailable, Code::DataLoss];

fn create_layer_with_breaker() -> GrpcLayer {
    create_read_layer().circuit_breaker(CircuitBreaker::default().opens_at(2, 2))
}

#[tokio::test(start_paused = true)]
async fn breaker_opens_for_the_backends_failures_in_heads_and_in_trailers() {
    for position in LAYER_POSITIONS {
        for code in (1..=16).map(Code::from_i32) {
            let layer = create_layer_with_breaker();
            let fixture = Fixture::new(position, &layer).await;
            assert_eq!(fixture.call_get(0, get_failing_item(code)).await.0, Err(code));
            assert_failure(
                &fixture.list_items(&(code as i32).to_string()).await.unwrap_err(),
                code,
            );

            let is_failure = FAILURES.contains(&code);
            let expected = if is_failure { (Err(Code::Unavailable), 0) } else { (Ok(3), 100) };
            assert_eq!(fixture.call_get(0, EXISTING_ITEM).await, expected, "{code:?}");
            assert_eq!(
                layer.handle().snapshot().count(Counter::Failures),
                2 * u64::from(is_failure)
            );
        }
    }
}

#[tokio::test(start_paused = true)]
async fn failure_in_shared_trailers_counts_once_and_so_does_each_follower() {
    for position in LAYER_POSITIONS {
        let layer = create_layer_with_breaker();
        let fixture = Fixture::new(position, &layer).await;
        for result in join_all((0..20).map(|_| fixture.list_items("14"))).await {
            assert_failure(&result.unwrap_err(), Code::Unavailable);
        }
        let counts = [Counter::Failures, Counter::FollowerFailures];
        assert_eq!(counts.map(|counter| layer.handle().snapshot().count(counter)), [1, 19]);
        assert_eq!(fixture.call_get(0, EXISTING_ITEM).await, (Ok(2), 100));
    }
}

#[tokio::test(start_paused = true)]
async fn probe_whose_trailers_say_ok_closes_the_breaker() {
    let fixture = Fixture::new(LayerPosition::Client, &create_layer_with_breaker()).await;
    for _ in 0..2 {
        fixture.list_items("14").await.unwrap_err();
    }
    sleep(ms(5000)).await;
    assert_eq!(fixture.list_items("").await.unwrap().len(), 3);
    assert_eq!(fixture.call_get(0, EXISTING_ITEM).await, (Ok(4), 100));
}

#[tokio::test(start_paused = true)]
async fn probe_whose_stream_lasts_a_second_closes_the_breaker() {
    let fixture = Fixture::new(LayerPosition::Client, &create_layer_with_breaker()).await;
    for _ in 0..2 {
        fixture.list_items("14").await.unwrap_err();
    }
    sleep(ms(5000)).await;
    let _stream = fixture.client.clone().list_items(Filter::default()).await.unwrap();
    assert_eq!(fixture.call_get(999, EXISTING_ITEM).await, (Err(Code::Unavailable), 999));
    assert_eq!(fixture.call_get(1, EXISTING_ITEM).await, (Ok(4), 101));
}

#[tokio::test(start_paused = true)]
async fn probe_whose_stream_fails_at_once_begins_another_pause() {
    let fixture = Fixture::new(LayerPosition::Client, &create_layer_with_breaker()).await;
    for pause in [0, 0, 5000] {
        sleep(ms(pause)).await;
        assert_failure(&fixture.list_items("14").await.unwrap_err(), Code::Unavailable);
    }
    assert_eq!(fixture.call_get(4999, EXISTING_ITEM).await, (Err(Code::Unavailable), 4999));
}

#[tokio::test(start_paused = true)]
async fn resource_exhausted_gives_the_followers_one_more_call() {
    for position in LAYER_POSITIONS {
        let fixture = Fixture::new(position, &create_read_layer()).await;
        let responses = join_all(
            [0, 10, 20].map(|at| fixture.call_get(at, get_failing_item(Code::ResourceExhausted))),
        );
        assert_eq!(responses.await, [100, 200, 200].map(|at| (Err(Code::ResourceExhausted), at)));
        assert_eq!(fixture.catalog.get_call_count(), 2);
    }
}

#[tokio::test(start_paused = true)]
async fn retry_sends_the_message_again() {
    for position in LAYER_POSITIONS {
        let fixture = Fixture::new(position, &create_read_layer().retry(2, ms(10))).await;
        for (code, calls) in [(Code::NotFound, 1), (Code::Unavailable, 4)] {
            let (a, b) = tokio::join!(
                fixture.call_get(0, get_failing_item(code)),
                fixture.call_get(10, get_failing_item(code))
            );
            assert_eq!((a.0, b.0, fixture.catalog.get_call_count()), (Err(code), Err(code), calls));
        }
    }
}

#[tokio::test(start_paused = true)]
async fn layers_own_failures_are_trailers_only_statuses() {
    for position in LAYER_POSITIONS {
        let cases = [
            (create_read_layer().call_timeout(ms(50)), Cause::CallTimeout, Code::DeadlineExceeded),
            (
                create_read_layer().max_wait(ms(20), AfterWait::Fail),
                Cause::WaitTimeout,
                Code::DeadlineExceeded,
            ),
            (create_read_layer().max_waiters(0), Cause::Overloaded, Code::Unavailable),
        ];
        for (layer, cause, code) in cases {
            let fixture = Fixture::new(position, &layer).await;
            let call = async |delay| {
                sleep(ms(delay)).await;
                fixture
                    .transport
                    .clone()
                    .oneshot(build_raw_request("GetItem", &EXISTING_ITEM))
                    .await
                    .unwrap()
            };
            let (_, response) = tokio::join!(call(0), call(10));
            assert_eq!(response.status(), StatusCode::OK);
            assert_eq!(response.headers()["content-type"], "application/grpc");
            assert!(response.body().is_end_stream());
            let status = Status::from_header_map(response.headers()).unwrap();
            assert_eq!((status.code(), status.message()), (code, &*cause.to_string()));
        }
    }
}

#[tokio::test(start_paused = true)]
async fn lost_call_is_internal() {
    let service =
        create_read_layer().layer(service_fn(async |_| -> Result<http::Response<Body>, Status> {
            sleep(ms(100)).await;
            panic!("the handler panics");
        }));
    let callers = (0..3).map(|_| {
        let mut client = CatalogClient::new(box_transport(service.clone()));
        tokio::spawn(async move { client.get_item(EXISTING_ITEM).await.unwrap_err().code() })
    });
    let codes: Vec<_> = join_all(callers).await.into_iter().flatten().collect();
    assert_eq!(codes, [Code::Internal], "the two that made calls have panicked");
}

#[tokio::test]
async fn shared_connection_failure_keeps_its_code() {
    let (layer, socket) = (create_read_layer(), bind_socket());
    let endpoint =
        Channel::from_shared(format!("http://{}", socket.local_addr().unwrap())).unwrap();
    let client = CatalogClient::new(layer.layer(endpoint.connect_lazy()));
    let get = async |_| client.clone().get_item(EXISTING_ITEM).await.unwrap_err().code();
    assert_eq!(join_all((0..3).map(get)).await, [Code::Unavailable; 3]);
    assert_eq!(layer.handle().snapshot().count(Counter::Calls), 1);
}

#[tokio::test(start_paused = true)]
async fn shared_error_in_a_body_keeps_its_code() {
    let layer = create_read_layer();
    let client = CatalogClient::new(layer.layer(service_fn(async |_| {
        sleep(ms(100)).await;
        let frames = [Err::<http_body::Frame<bytes::Bytes>, _>(Status::aborted("reset"))];
        let body = http_body_util::StreamBody::new(futures_util::stream::iter(frames));
        Ok::<_, Status>(http::Response::new(Body::new(body)))
    })));
    let get = async |_| client.clone().get_item(EXISTING_ITEM).await.unwrap_err().code();
    assert_eq!(join_all((0..3).map(get)).await, [Code::Aborted; 3]);
    let snapshot = layer.handle().snapshot();
    assert_eq!([Counter::Calls, Counter::Failures].map(|counter| snapshot.count(counter)), [1, 1]);
}

#[tokio::test(start_paused = true)]
async fn shared_overloaded_error_has_the_status_that_a_lone_caller_gets() {
    let layer = create_read_layer();
    let transport = layer.layer(service_fn(async |_| {
        sleep(ms(100)).await;
        Err::<http::Response<Body>, tower::BoxError>(Overloaded::new().into())
    }));
    let send =
        async |_| transport.clone().oneshot(build_raw_request("GetItem", &EXISTING_ITEM)).await;
    // This is how tonic's server converts an error. Without a status, it resets the stream.
    let get_code =
        |result: Result<_, _>| Status::try_from_error(result.err()?).ok().map(|it| it.code());
    let codes = Vec::from_iter(join_all((0..3).map(send)).await.into_iter().map(get_code));
    assert_eq!(codes, [Some(Code::ResourceExhausted); 3]);
    assert_eq!(layer.handle().snapshot().count(Counter::Calls), 1);
}
