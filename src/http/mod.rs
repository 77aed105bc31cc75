//! The front end for HTTP and gRPC.
//!
//! [`service`] classifies a request and computes its [`identity`], and the request then passes
//! through the [`stage`]s. The other modules hold data and rules, and import no stage.

mod axum;
mod bounds;
#[cfg_attr(not(feature = "cache"), path = "cache_disabled.rs")]
mod cache;
mod cache_status;
#[cfg(feature = "cache")]
mod cache_write;
mod call;
#[cfg(any(feature = "cache", feature = "redis"))]
mod collect;
mod context;
mod diagnostics;
mod error;
mod extensions;
mod follower_view;
mod grpc;
pub(crate) mod header;
mod identity;
mod invalidation;
mod layer;
mod layer_error;
mod output;
mod read_only;
mod redaction;
mod replay;
mod restriction;
mod retained_key;
mod service;
mod sharing;
mod stage;
mod stream_lookup;
mod streaming;
mod truncation;

pub use self::{
    bounds::{HttpService, HttpServiceWith},
    cache_status::Coalesced,
    error::ShareError,
    grpc::grpc_methods,
    layer::CoalesceLayer,
    replay::{Rebuild, Replay},
    service::Coalesce,
    stage::ResponseFuture,
};
