//! The settings of a cache: those that every cache has, and those of each kind.

use std::{fmt, sync::Arc, time::Duration};

use http::StatusCode;

use crate::time::clamp_duration;

#[derive(Clone, Debug)]
pub(crate) struct CacheConfig {
    pub(crate) max_bytes: u64,
    pub(crate) max_entry_size: u64,
    pub(crate) negative_lifetime: Option<Duration>,
    pub(crate) stale_while_revalidate: Duration,
    pub(crate) stale_if_error: Duration,
    pub(crate) max_stale: Duration,
    pub(super) refresh_min_hits: Option<u32>,
    pub(crate) refresh_timeout: Duration,
    pub(super) max_refreshes: usize,
}

/// What a [`Cache`](super::Cache) for [`CoalesceLayer`](crate::CoalesceLayer) holds.
#[derive(Clone, Debug)]
pub struct Responses {
    pub(crate) lifetimes: Vec<(StatusCode, Duration)>,
    pub(crate) purge_by_path_only: bool,
}

/// What a [`Cache`](super::Cache) for [`Group`](crate::Group) or the [`generic`](crate::generic) layer holds.
#[derive_where::derive_where(Clone)]
pub struct Values<T> {
    pub(super) lifetime: Duration,
    pub(super) compute_lifetime: Option<Arc<LifetimeFn<T>>>,
    pub(crate) compute_tags: Option<Arc<TagsFn<T>>>,
    pub(crate) weigh: Arc<dyn Fn(&T) -> usize + Send + Sync>,
}

type LifetimeFn<T> = dyn Fn(&T) -> Option<Duration> + Send + Sync;

/// Passes each tag of a value to its second argument.
type TagsFn<T> = dyn Fn(&T, &mut dyn FnMut(&str)) + Send + Sync;

impl<T> Values<T> {
    /// `None` if `value` is not to be stored.
    pub(crate) fn get_lifetime(&self, value: &T) -> Option<Duration> {
        match &self.compute_lifetime {
            Some(compute_lifetime) => compute_lifetime(value).map(clamp_duration),
            None => Some(self.lifetime),
        }
    }
}

impl<T> fmt::Debug for Values<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Values").field("lifetime", &self.lifetime).finish_non_exhaustive()
    }
}
