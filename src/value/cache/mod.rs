//! The cache of values: a [lookup] before the flight, and a [fill] inside it.

mod entries;
mod fill;
mod lookup;

pub(crate) use self::{entries::ValueCache, fill::get_cache};
pub(super) use self::{
    fill::{FillCall, FillOutput},
    lookup::{CacheLookup, CacheMiss, Refresh, look_up},
};
