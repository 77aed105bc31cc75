//! What describes the client counts in the identity, unless the key covers it.

use std::net::SocketAddr;

use axum::{Router, body::Body, extract::ConnectInfo, routing};
use http::{Request, StatusCode};
use tower::Layer;
use tower_coalesce::Bypass;

use super::support::*;

const CLIENT_HEADERS: &str = "user-agent referer sec-ch-ua-platform sec-fetch-site x-forwarded-for x-real-ip \
    client-ip x-vercel-forwarded-for x-vercel-proxied-for x-vercel-ja4-digest x-appengine-user-ip \
    true-client-port x-envoy-peer-metadata x-envoy-peer-metadata-id cloudfront-viewer-ja4-fingerprint";

fn get_from(peer: impl Clone + Send + Sync + 'static) -> Request<Body> {
    let mut request = build_get_request("/x");
    request.extensions_mut().insert(ConnectInfo(peer));
    request
}

#[tokio::test(start_paused = true)]
async fn client_headers_count_unless_the_key_covers_the_client() {
    let values = CLIENT_HEADERS.split_whitespace().map(|name| (name, ["a", "b", "a"]));
    for (name, values) in values.chain([("forwarded", ["for=_a;by=_x", "for=_b", "for=_a;by=_y"])])
    {
        let layers = [
            (create_layer(), 2),
            (create_layer().key_covers_client(), 1),
            (create_layer().key_covers_all_headers(), 1),
        ];
        for (layer, call_count) in layers {
            let requests = values.map(|value| build_get_with_headers(&[(name, value)]));
            assert_eq!(count_calls(layer, requests).await, call_count, "{name}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn rejection_of_one_client_reaches_no_other() {
    for name in ["x-forwarded-for", "user-agent"] {
        let backend = Backend::new(move |call| async move {
            let status = if call.head.headers[name] == "refused" {
                StatusCode::FORBIDDEN
            } else {
                StatusCode::OK
            };
            (status, call.respond_after(500).await)
        });
        let values = ["refused"].into_iter().chain(["allowed"; 20]).chain(["refused"]);
        let app = create_layer().layer(backend.clone());
        let responses = send_staggered_requests(
            &app,
            values.map(|value| build_get_with_headers(&[(name, value)])),
        )
        .await;
        let statuses: Vec<_> = responses.iter().map(|response| response.status).collect();
        assert_eq!(statuses, [&[403][..], &[200; 20], &[403]].concat());
        assert_eq!(backend.get_call_count(), 2);
    }
}

#[tokio::test(start_paused = true)]
async fn peers_ip_address_counts_and_its_port_does_not() {
    let peers = ["192.0.2.1:1000", "192.0.2.2:1000", "192.0.2.1:2000", "[::ffff:192.0.2.2]:3000"];
    let build_requests = || peers.map(|peer| get_from(peer.parse::<SocketAddr>().unwrap()));
    assert_eq!(count_calls(create_layer(), build_requests()).await, 2);
    assert_eq!(count_calls(create_layer().key_covers_client(), build_requests()).await, 1);
}

#[tokio::test(start_paused = true)]
async fn connection_info_of_an_unknown_type_passes_through() {
    let default_layer = create_layer();
    assert_eq!(count_calls(default_layer.clone(), [get_from(1_u8), get_from(2_u8)]).await, 2);
    assert_eq!(default_layer.handle().snapshot().bypassed(Bypass::UnknownClient), 2);
    assert_eq!(
        count_calls(create_layer().key_covers_client(), [get_from(1_u8), get_from(2_u8)]).await,
        1
    );
}

#[tokio::test(start_paused = true)]
async fn vary_separates_only_the_callers_who_differ_and_is_remembered() {
    for (layer, name) in
        [(create_layer().key_covers_client(), "user-agent"), (create_layer(), "via")]
    {
        let backend = Backend::new(move |call| async move {
            call.respond_after(100).await;
            ([("vary", name)], call.head.headers[name].to_str().unwrap().to_owned())
        });
        let (app, values) = (layer.layer(backend.clone()), ["a", "b", "a", "c", "b", "c"]);
        for (call_count, last_response_at) in [(3, 200), (6, 130)] {
            let responses = send_staggered_requests(
                &app,
                values.map(|value| build_get_with_headers(&[(name, value)])),
            )
            .await;
            assert_eq!(Vec::from_iter(responses.iter().map(ReceivedResponse::get_text)), values);
            assert_eq!(
                (backend.get_call_count(), responses[5].at),
                (call_count, last_response_at),
                "{name}"
            );
        }
    }
}

#[tokio::test(start_paused = true)]
async fn hedging_caller_does_not_take_a_response_that_varies_on_its_client() {
    let backend = Backend::new(async |call| {
        call.respond_after(if call.number == 1 { 500 } else { 10 }).await;
        ([("vary", "user-agent")], call.head.headers["user-agent"].to_str().unwrap().to_owned())
    });
    let app = create_layer().key_covers_client().hedge(ms(50), 2).layer(backend);
    let responses = send_staggered_requests(
        &app,
        ["a", "b"].map(|it| build_get_with_headers(&[("user-agent", it)])),
    )
    .await;
    assert_eq!(Vec::from_iter(responses.iter().map(ReceivedResponse::get_text)), ["a", "b"]);
}

#[tokio::test(start_paused = true)]
async fn equal_routes_of_two_routers_under_one_layer_do_not_share() {
    type Mount = fn(Router) -> Router;
    let mounts: [(&str, Mount); 3] = [
        ("/status", |routes| routes),
        ("/api/status", |routes| Router::new().nest("/api", routes)),
        ("/api/status", |routes| Router::new().nest_service("/api", routes)),
    ];
    for (path, mount) in mounts {
        let (layer, backend) = (create_layer(), Backend::with_numbered_responses());
        let [public, admin] = [(); 2].map(|()| {
            mount(
                Router::new()
                    .route("/status", routing::get_service(backend.clone()))
                    .layer(layer.clone()),
            )
        });
        let responses = [(&public, 0), (&admin, 10), (&public, 20), (&admin, 30)]
            .map(|(app, delay)| send_request(app, delay, build_get_request(path)));
        let responses = futures_util::future::join_all(responses).await;
        assert_eq!(count_calls_and_times(&responses), [((1, 100), 2), ((2, 110), 2)], "{path}");
    }
}

#[tokio::test(start_paused = true)]
async fn router_that_another_router_forwards_to_still_coalesces() {
    for (outer_route, path) in [("/{*path}", "/a/b/status"), ("/a/b/status", "/a/b/status")] {
        let backend = Backend::with_numbered_responses();
        let inner =
            Router::new().route(path, routing::get_service(backend.clone())).layer(create_layer());
        let app = Router::new().route(outer_route, routing::get_service(inner));
        send_staggered_requests(
            &app,
            [build_get_request(path), build_get_request(path), build_get_request(path)],
        )
        .await;
        assert_eq!(backend.get_call_count(), 1, "{outer_route}");
    }
}
