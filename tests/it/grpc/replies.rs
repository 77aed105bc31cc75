//! Followers get the reply that the leader gets.

use futures_util::future::{join_all, try_join_all};
use http_body::Body as _;
use http_body_util::BodyExt;
use tokio::time::{Instant, sleep};
use tonic::{
    Code, Request,
    transport::{Channel, Server, server::TcpIncoming},
};
use tower::{Layer, ServiceExt};

use super::{fixture::*, generated::catalog_client::CatalogClient};
use crate::http_layer::support::{get_elapsed_millis, ms, wait_for_followers};

/// A rig for each place, without and with compression.
async fn create_fixtures() -> Vec<(Fixture, bool)> {
    let mut create_fixtures = Vec::new();
    for position in LAYER_POSITIONS {
        create_fixtures.push((Fixture::new(position, &create_read_layer()).await, false));
        create_fixtures
            .push((Fixture::new(position, &create_read_layer()).await.with_gzip(), true));
    }
    create_fixtures
}

#[tokio::test(start_paused = true)]
async fn unary_callers_share_the_message_and_metadata() {
    for (fixture, is_gzip) in create_fixtures().await {
        let callers = [0, 10, 20]
            .map(|at| fixture.spawn_call_at(at, async |mut c| c.get_item(EXISTING_ITEM).await));
        for (response, at) in try_join_all(callers).await.unwrap() {
            let response = response.unwrap();
            assert_eq!((response.get_ref().id, response.get_ref().name.len(), at), (1, 400, 100));
            assert_metadata(response.metadata());
            assert_eq!(response.metadata().contains_key("grpc-encoding"), is_gzip);
        }
        assert_eq!(fixture.catalog.get_call_count(), 1);
    }
}

#[tokio::test(start_paused = true)]
async fn trailers_only_failure_reaches_everyone_with_its_details() {
    for (fixture, _) in create_fixtures().await {
        for code in [Code::NotFound, Code::Unavailable] {
            let get = async move |mut client: Client| client.get_item(get_failing_item(code)).await;
            for (result, at) in
                try_join_all([0, 10, 20].map(|at| fixture.spawn_call_at(at, get))).await.unwrap()
            {
                assert_failure(&result.unwrap_err(), code);
                assert_eq!(at, 100);
            }
        }
        assert_eq!(fixture.catalog.get_call_count(), 2);
    }
}

#[tokio::test(start_paused = true)]
async fn streaming_callers_get_each_message_as_it_is_sent_and_then_the_trailers() {
    for (fixture, _) in create_fixtures().await {
        for (call, prefix) in [(1, ""), (2, "14")] {
            let start = Instant::now();
            let list = async move |mut client: Client| {
                let response = client.list_items(Filter { prefix: prefix.into() }).await.unwrap();
                assert_metadata(response.metadata());
                let mut items = response.into_inner();
                for at in [110, 120, 130] {
                    assert_eq!(
                        (items.message().await.unwrap().unwrap().id, get_elapsed_millis(start)),
                        (call, at)
                    );
                }
                items.message().await
            };
            for (end, _) in
                try_join_all([0, 10, 20].map(|at| fixture.spawn_call_at(at, list))).await.unwrap()
            {
                match prefix {
                    "" => assert_eq!(end.unwrap(), None),
                    _ => assert_failure(&end.unwrap_err(), Code::Unavailable),
                }
            }
        }
        assert_eq!(fixture.catalog.get_call_count(), 2);
    }
}

#[tokio::test(start_paused = true)]
async fn shared_reply_has_the_shape_on_the_wire_of_one_that_is_not() {
    let on_the_wire = async |fixture: &Fixture, item: ItemId| {
        let response =
            fixture.transport.clone().oneshot(build_raw_request("GetItem", &item)).await.unwrap();
        let (mut head, body) = response.into_parts();
        head.headers.remove("date");
        let is_trailers_only = body.is_end_stream();
        let body = body.collect().await.unwrap();
        (head.status, head.headers, is_trailers_only, body.trailers().cloned(), body.to_bytes())
    };
    for position in LAYER_POSITIONS {
        for item in [EXISTING_ITEM, get_failing_item(Code::NotFound)] {
            let plain = Fixture::new(position, &GrpcLayer::new(|_| None)).await;
            let expected = on_the_wire(&plain, item).await;
            assert_eq!(expected.2, item != EXISTING_ITEM);
            let fixture = Fixture::new(position, &create_read_layer()).await;
            for reply in join_all((0..3).map(|_| on_the_wire(&fixture, item))).await {
                assert_eq!(reply, expected);
            }
            assert_eq!(fixture.catalog.get_call_count(), 1);
        }
    }
}

#[tokio::test(start_paused = true)]
async fn caller_that_does_not_accept_gzip_never_gets_it() {
    for position in LAYER_POSITIONS {
        let fixture = Fixture::new(position, &create_read_layer().key_covers_all_headers()).await;
        let gzip = fixture.spawn_call_at(0, async |client| {
            client
                .accept_compressed(tonic::codec::CompressionEncoding::Gzip)
                .get_item(EXISTING_ITEM)
                .await
        });
        assert_eq!(fixture.call_get(10, EXISTING_ITEM).await, (Ok(2), 110));
        assert_eq!(gzip.await.unwrap().0.unwrap().metadata().get("grpc-encoding").unwrap(), "gzip");
    }
}

#[tokio::test(start_paused = true)]
async fn different_messages_or_metadata_do_not_share() {
    for position in LAYER_POSITIONS {
        let fixture = Fixture::new(position, &create_read_layer()).await;
        let mut signed = Request::new(EXISTING_ITEM);
        signed.metadata_mut().insert("authorization", "ann".parse().unwrap());
        let other = ItemId { id: EXISTING_ITEM.id + 1 };
        let responses = tokio::join!(
            fixture.call_get(0, EXISTING_ITEM),
            fixture.call_get(10, other),
            fixture.call_get(20, signed)
        );
        assert_eq!(responses, ((Ok(1), 100), (Ok(2), 110), (Ok(3), 120)));
    }
}

#[tokio::test(start_paused = true)]
async fn two_channels_under_one_layer_never_mix() {
    let layer = create_read_layer();
    let (a, b) = (
        Fixture::new(LayerPosition::Client, &layer).await,
        Fixture::new(LayerPosition::Client, &layer).await,
    );
    let responses = join_all([
        a.call_get(0, EXISTING_ITEM),
        b.call_get(10, EXISTING_ITEM),
        a.call_get(20, EXISTING_ITEM),
        b.call_get(30, EXISTING_ITEM),
    ])
    .await;
    assert_eq!(responses, [100, 110, 100, 110].map(|at| (Ok(1), at)));
    assert_eq!((a.catalog.get_call_count(), b.catalog.get_call_count()), (1, 1));
}

#[tokio::test(start_paused = true)]
async fn stream_continues_when_its_leader_cancels() {
    for position in LAYER_POSITIONS {
        let fixture = Fixture::new(position, &create_read_layer()).await;
        let leader = fixture.spawn_call_at(0, async |mut client| {
            client.list_items(Filter::default()).await?.into_inner().message().await
        });
        let follower = async {
            sleep(ms(10)).await;
            fixture.list_items("").await
        };
        assert_eq!(follower.await.unwrap().len(), 3);
        assert_eq!((leader.await.unwrap().1, fixture.catalog.get_call_count()), (110, 1));
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn callers_on_many_sockets_share_one_call() {
    const CALLERS: usize = 20;
    let (catalog, layer) = (MockCatalog::default(), create_read_layer());
    let handle = layer.handle();
    let hold = tower::util::MapFutureLayer::new(move |call| {
        let handle = handle.clone();
        async move {
            wait_for_followers(&handle, CALLERS - 1).await;
            call.await
        }
    });
    let incoming = TcpIncoming::bind(([127, 0, 0, 1], 0).into()).unwrap();
    let endpoint =
        Channel::from_shared(format!("http://{}", incoming.local_addr().unwrap())).unwrap();
    // The default wait for a request's body is not meant for a machine under a whole test suite.
    let layer = layer.request_body_timeout(ms(20_000));
    let router = Server::builder().layer(layer).layer(hold).add_service(catalog.create_service());
    let server = tokio::spawn(router.serve_with_incoming(incoming));

    let get = async |_| {
        // The second layer finds no one to share with. It shows that tonic takes it unboxed.
        let channel = create_read_layer().layer(endpoint.connect().await.unwrap());
        CatalogClient::new(channel).get_item(EXISTING_ITEM).await.unwrap().into_inner().id
    };
    assert_eq!(join_all((0..CALLERS).map(get)).await, [1; CALLERS]);
    server.abort();
}
