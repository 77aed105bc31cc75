//! Names the methods that only read.

use std::collections::HashSet;

use http::Request;

/// Lists gRPC methods for [`read_only`](crate::CoalesceLayer::read_only), by their full names.
///
/// ```
/// use tower_coalesce::{CoalesceLayer, grpc_methods};
///
/// # type Body = http_body_util::Full<bytes::Bytes>;
/// let layer: CoalesceLayer<(), Body> = CoalesceLayer::new(|_| Some(()))
///     .read_only(grpc_methods(["shop.Catalog/GetItem", "shop.Catalog/ListItems"]));
/// ```
///
/// # Panics
///
/// If a name is not of the form `package.Service/Method`. It may begin with a slash.
#[track_caller]
pub fn grpc_methods<B>(
    names: impl IntoIterator<Item: AsRef<str>>,
) -> impl Fn(&Request<B>) -> bool + Clone + Send + Sync + 'static
where
    B: 'static,
{
    let names: HashSet<Box<str>> =
        names.into_iter().map(|name| name.as_ref().trim_start_matches('/').into()).collect();
    for name in &names {
        let is_method = name.rsplit_once('/').is_some_and(|(_, method)| !method.is_empty());
        assert!(
            is_method && !name.contains([' ', '*']),
            "`{name}` does not name a gRPC method: write `package.Service/Method`"
        );
    }
    move |request| request.uri().path().strip_prefix('/').is_some_and(|name| names.contains(name))
}
