//! The stages of a request that may share. Each stage calls only the next:
//!
//! ```text
//! cache_lookup -> flight -> stream_registration -> cache_fill -> redis -> inner
//! ```
//!
//! The first two run for every caller, and the others once for each call. A stage that is off passes
//! the request on. A request that cannot share goes to `bypass` instead. In a dry run, one that
//! could share goes to `dry_run`.

pub(super) mod bypass;
#[cfg_attr(not(feature = "cache"), path = "disabled/cache_fill.rs")]
mod cache_fill;
#[cfg_attr(not(feature = "cache"), path = "disabled/cache_lookup.rs")]
pub(super) mod cache_lookup;
pub(super) mod dry_run;
mod flight;
mod inner;
#[cfg_attr(not(feature = "redis"), path = "disabled/redis.rs")]
mod redis;
mod retry;
mod stream_registration;

pub use self::flight::ResponseFuture;
