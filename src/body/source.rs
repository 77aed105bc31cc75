//! Polls the body that a broadcast buffer reads from.

use std::{
    pin::Pin,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    task::{Context, Poll, Wake, Waker},
};

use bytes::Bytes;
use http::HeaderMap;
use http_body::Body;
use tokio::sync::{Notify, futures::OwnedNotified};
use tower::BoxError;

use crate::error::SharedBoxError;

pub(super) type Source = Pin<Box<dyn Body<Data = Bytes, Error = BoxError> + Send>>;

/// What follows the last data frame.
#[derive(Clone)]
pub(super) enum Terminator {
    Eof,
    Trailers(Arc<HeaderMap>),
    Error(SharedBoxError),
}

impl Terminator {
    pub(super) fn from_error(error: BoxError) -> Self {
        Self::Error(SharedBoxError(Arc::new(error)))
    }
}

/// Returns the next data of `source`, which is empty if there is none, and its terminator if it
/// has ended.
pub(super) fn poll_next_data(source: &mut Source, waker: &Waker) -> (Bytes, Option<Terminator>) {
    let terminator = match source.as_mut().poll_frame(&mut Context::from_waker(waker)) {
        Poll::Pending => None,
        Poll::Ready(None) => Some(Terminator::Eof),
        Poll::Ready(Some(Err(error))) => Some(Terminator::from_error(error)),
        Poll::Ready(Some(Ok(frame))) => match frame.into_data() {
            Ok(data) => {
                if data.is_empty() {
                    waker.wake_by_ref();
                }
                return (data, source.is_end_stream().then_some(Terminator::Eof));
            }
            Err(frame) => Some(
                frame
                    .into_trailers()
                    .map_or(Terminator::Eof, |trailers| Terminator::Trailers(trailers.into())),
            ),
        },
    };
    (Bytes::new(), terminator)
}

/// The waker that is passed to the source. It notifies every pending reader, because any single
/// reader may never be polled again.
///
/// It is allocated separately from the buffer: the source stores its waker and the buffer owns the
/// source, so one allocation would form an `Arc` cycle.
pub(super) struct SourceWaker {
    readers: Arc<Notify>,
    /// Set when the source should be polled. Cleared by the reader that polls it.
    is_source_ready: AtomicBool,
}

impl SourceWaker {
    pub(super) fn new() -> Arc<Self> {
        Arc::new(Self { readers: Arc::default(), is_source_ready: AtomicBool::new(true) })
    }

    /// The future completes at the next notification, even one that precedes its first poll.
    pub(super) fn wait_for_notification(&self) -> OwnedNotified {
        self.readers.clone().notified_owned()
    }

    pub(super) fn notify_readers(&self) {
        self.readers.notify_waiters();
    }

    pub(super) fn is_source_ready(&self) -> bool {
        self.is_source_ready.load(SeqCst)
    }

    pub(super) fn set_source_ready(&self, is_ready: bool) {
        self.is_source_ready.store(is_ready, SeqCst);
    }
}

impl Wake for SourceWaker {
    fn wake(self: Arc<Self>) {
        self.set_source_ready(true);
        self.notify_readers();
    }
}
