//! Requests as a server hands them over: their URIs and header values are counted by reference.

use axum::body::Body;
use bytes::Bytes;
use http::{HeaderMap, HeaderName, HeaderValue, Method, Request, Uri, header::COOKIE};

/// What a browser sends for a `fetch`.
const BROWSER: [(&str, &str); 12] = [
    ("host", "shop.example.com"),
    ("connection", "keep-alive"),
    ("sec-ch-ua-platform", "\"Linux\""),
    (
        "user-agent",
        "Mozilla/5.0 (X11; Linux x86_64) AppleWebKit/537.36 (KHTML, like Gecko) Chrome/131.0.0.0 Safari/537.36",
    ),
    ("accept", "application/json, text/plain, */*"),
    ("sec-fetch-site", "same-origin"),
    ("sec-fetch-mode", "cors"),
    ("sec-fetch-dest", "empty"),
    ("referer", "https://shop.example.com/catalog"),
    ("accept-encoding", "gzip, deflate, br, zstd"),
    ("accept-language", "en-GB,en;q=0.9"),
    ("cookie", "theme=dark; region=eu-west; consent=2f7c1e9ab04d4c55"),
];

pub(crate) fn parse_header(name: &str, value: &str) -> (HeaderName, HeaderValue) {
    (name.parse().expect("a valid name"), value.parse().expect("a valid value"))
}

/// Requests that differ at most in their path, their user and their `x-request-id`.
#[derive(Clone)]
pub struct Requests {
    uris: Vec<Uri>,
    headers: HeaderMap,
    post: Option<Bytes>,
    /// The `Cookie` of each user. Empty if there is only one.
    sessions: Vec<HeaderValue>,
    request_ids: Vec<HeaderValue>,
}

const REQUEST_ID: HeaderName = HeaderName::from_static("x-request-id");

impl Requests {
    /// `GET`s with a browser's 12 headers and a gateway's request id, for this many paths.
    pub fn browser(paths: usize) -> Self {
        let request_ids =
            (0..1_009).map(|id| parse_header("x-request-id", &format!("{id:032x}")).1).collect();
        Self {
            uris: build_uris(paths, 24),
            headers: HeaderMap::new(),
            post: None,
            sessions: Vec::new(),
            request_ids,
        }
        .with_header_count(BROWSER.len())
    }

    /// Sets the length of each path.
    pub fn with_path_length(self, length: usize) -> Self {
        Self { uris: build_uris(self.uris.len(), length), ..self }
    }

    /// Sets the number of headers. Those past the browser's are unknown to the layer, so they count.
    pub fn with_header_count(self, count: usize) -> Self {
        let browser = BROWSER.iter().map(|(name, value)| parse_header(name, value));
        let others =
            (0..).map(|number| parse_header(&format!("x-app-{number}"), "0123456789abcdef"));
        let mut headers: HeaderMap = browser.chain(others).take(count).collect();
        headers.insert(REQUEST_ID, self.request_ids[0].clone());
        Self { headers, ..self }
    }

    /// Makes them `POST`s with a body of this size.
    pub fn with_post_body(self, size: usize) -> Self {
        Self { post: Some(vec![b'q'; size].into()), ..self }
    }

    /// Makes them requests for one path, from this many users.
    pub fn with_users(self, user_count: usize) -> Self {
        let build_cookie =
            |user| parse_header("cookie", &format!("theme=dark; session={user:032x}")).1;
        let sessions = (0..user_count).map(build_cookie).collect();
        Self { uris: vec![self.uris[0].clone(); user_count], sessions, ..self }
    }

    pub fn get_path_count(&self) -> usize {
        self.uris.len()
    }

    /// The requests for each path in turn, without end.
    pub fn cycle(&self) -> impl Iterator<Item = Request<Body>> {
        let mut sessions = self.sessions.iter().cycle();
        self.uris.iter().cycle().zip(self.request_ids.iter().cycle()).map(move |(uri, id)| {
            let mut request = Request::new(self.post.clone().map_or_else(Body::empty, Body::from));
            *request.method_mut() = if self.post.is_some() { Method::POST } else { Method::GET };
            *request.uri_mut() = uri.clone();
            *request.headers_mut() = self.headers.clone();
            request.headers_mut().insert(REQUEST_ID, id.clone());
            if let Some(session) = sessions.next() {
                request.headers_mut().insert(COOKIE, session.clone());
            }
            request
        })
    }
}

fn build_uris(count: usize, length: usize) -> Vec<Uri> {
    let digits = length - 1;
    (0..count).map(|number| format!("/{number:0>digits$}").parse().expect("a valid URI")).collect()
}
