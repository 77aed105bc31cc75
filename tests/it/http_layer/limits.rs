//! The limits on the count and size of request headers.

use axum::body::Body;
use http::Request;
use tower_coalesce::Bypass;

use super::support::*;

fn build_request_with_cookies(cookie_count: usize) -> Request<Body> {
    let cookies = Vec::from_iter((0..cookie_count).map(|index| format!("c{index}=1")));
    build_get_with_headers(&[("cookie", &cookies.join("; "))])
}

fn build_request_with_lines(line_count: usize) -> Request<Body> {
    let names = Vec::from_iter((0..line_count).map(|index| format!("x-{index}")));
    build_get_with_headers(&Vec::from_iter(names.iter().map(|name| (name.as_str(), "1"))))
}

fn build_request_with_forwarded(byte_count: usize) -> Request<Body> {
    build_get_with_headers(&[("forwarded", &"for=_a;b,".repeat(byte_count / 9))])
}

#[tokio::test(start_paused = true)]
async fn request_shares_up_to_each_limit_and_passes_through_past_it() {
    type BuildRequest = fn(usize) -> Request<Body>;
    let cases: [(BuildRequest, _, _); 3] = [
        (build_request_with_cookies, 512, [513, 40_000]),
        (build_request_with_lines, 512, [513, 10_000]),
        (build_request_with_forwarded, 60_000, [66_000, 300_000]),
    ];
    for (build_request, limit, excessive_sizes) in cases {
        for layer in [create_layer(), create_layer().key_covers(["cookie"]).key_covers_client()] {
            assert_eq!(count_calls(layer.clone(), [limit; 2].map(build_request)).await, 1);
            for size in excessive_sizes {
                assert_eq!(
                    count_calls(layer.clone(), [size; 2].map(build_request)).await,
                    2,
                    "{size}"
                );
            }
            assert_eq!(layer.handle().snapshot().bypassed(Bypass::HeaderLimit), 4);
        }
    }
}

#[tokio::test(start_paused = true)]
async fn request_with_an_oversized_authority_passes_through() {
    let build_request = |length| {
        let uri =
            http::Uri::builder().scheme("http").authority("a".repeat(length)).path_and_query("/x");
        Request::get(uri.build().unwrap()).body(Body::empty()).unwrap()
    };
    assert_eq!(count_calls(create_layer(), [60_000; 2].map(build_request)).await, 1);
    assert_eq!(count_calls(create_layer(), [70_000; 2].map(build_request)).await, 2);
}
