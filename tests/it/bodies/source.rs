//! A scripted body, and readers that check every byte of it.

use std::{
    convert::Infallible,
    io,
    pin::Pin,
    sync::{
        Arc, LazyLock, Mutex,
        atomic::{AtomicU64, Ordering::SeqCst},
    },
    task::{Context, Poll, ready},
    time::Duration,
};

use bytes::Bytes;
use futures_util::poll;
use http::{HeaderMap, Request, Response};
use http_body::{Body, Frame, SizeHint};
use http_body_util::BodyExt;
use tokio::{
    task::yield_now,
    time::{Sleep, sleep},
};
use tower::{BoxError, Layer, ServiceExt, service_fn};
use tower_coalesce::{CoalesceLayer, Gauge, Handle, ResponseBody};

pub const KIB: u64 = 1 << 10;
pub const MIB: u64 = 1 << 20;

pub type BodyLayer = CoalesceLayer<(), String>;

/// The bytes of every source. Their period is prime, so that a block at the wrong offset is detected.
pub fn get_content(offset: u64, length: u64) -> &'static [u8] {
    const PERIOD: u64 = 1_048_583;
    static BYTES: LazyLock<Vec<u8>> = LazyLock::new(|| {
        let mut bytes = vec![0; PERIOD as usize];
        fastrand::Rng::with_seed(1).fill(&mut bytes);
        bytes.repeat(2)
    });
    &BYTES[(offset % PERIOD) as usize..][..length as usize]
}

#[derive(Clone, Copy, Debug)]
pub enum Step {
    /// A newly allocated frame of this size.
    Data(u64),
    /// A frame of this size that is a slice of a new 8 KiB allocation, as hyper yields.
    Slice(u64),
    /// Milliseconds. With 0 the source only wakes itself.
    Pause(u64),
    /// `checksum`, and a request id.
    Trailers,
    Error,
    Panic,
}

/// Reports how far a source has been read.
#[derive(Clone, Default)]
pub struct Probe(Arc<AtomicU64>);

impl Probe {
    pub fn get_produced_bytes(&self) -> u64 {
        self.0.load(SeqCst)
    }

    pub fn is_dropped(&self) -> bool {
        Arc::strong_count(&self.0) == 1
    }
}

pub struct Source {
    steps: Box<dyn Iterator<Item = Step> + Send>,
    length: Option<u64>,
    pause: Option<Pin<Box<Sleep>>>,
    probe: Probe,
}

impl Source {
    pub fn new(steps: impl IntoIterator<Item = Step, IntoIter: Send + 'static>) -> Self {
        let steps = Box::new(steps.into_iter());
        Self { steps, length: None, pause: None, probe: Probe::default() }
    }

    pub fn from_frames(count: u64, size: u64) -> Self {
        Self::new((0..count).map(move |_| Step::Data(size)))
    }

    pub fn create_endless(size: u64) -> Self {
        Self::from_frames(u64::MAX, size)
    }

    /// Makes the size hint exact.
    pub fn with_length(self, length: u64) -> Self {
        Self { length: Some(length), ..self }
    }

    /// Keep only one of these, or `is_dropped` never holds.
    pub fn create_probe(&self) -> Probe {
        self.probe.clone()
    }
}

impl Body for Source {
    type Data = Bytes;
    type Error = io::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<io::Result<Frame<Bytes>>>> {
        if let Some(pause) = &mut self.pause {
            ready!(pause.as_mut().poll(cx));
            self.pause = None;
        }
        Poll::Ready(match self.steps.next() {
            None => None,
            Some(Step::Data(size)) => {
                let offset = self.probe.0.fetch_add(size, SeqCst);
                Some(Ok(Frame::data(Bytes::copy_from_slice(get_content(offset, size)))))
            }
            Some(Step::Slice(size)) => {
                let offset = self.probe.0.fetch_add(size, SeqCst);
                let read_buffer = Bytes::copy_from_slice(get_content(offset, 8 * KIB));
                Some(Ok(Frame::data(read_buffer.slice(..size as usize))))
            }
            Some(Step::Pause(0)) => {
                cx.waker().wake_by_ref();
                return Poll::Pending;
            }
            Some(Step::Pause(millis)) => {
                self.pause = Some(Box::pin(sleep(Duration::from_millis(millis))));
                return self.poll_frame(cx);
            }
            Some(Step::Trailers) => {
                let mut trailers = HeaderMap::new();
                trailers.insert("checksum", self.probe.get_produced_bytes().into());
                trailers.insert("x-request-id", 1.into());
                Some(Ok(Frame::trailers(trailers)))
            }
            Some(Step::Error) => Some(Err(io::ErrorKind::ConnectionReset.into())),
            Some(Step::Panic) => panic!("the source panics"),
        })
    }

    fn is_end_stream(&self) -> bool {
        self.length == Some(self.probe.get_produced_bytes())
    }

    fn size_hint(&self) -> SizeHint {
        self.length
            .map(|length| SizeHint::with_exact(length - self.probe.get_produced_bytes()))
            .unwrap_or_default()
    }
}

/// How a reader's body ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum End {
    Eof,
    Trailers,
    /// With the source's error in its chain.
    Error,
    Panic,
    Evicted,
}

impl End {
    fn from_error(error: &BoxError) -> Self {
        let cause = error.source().unwrap_or(&**error);
        match cause.downcast_ref().map(io::Error::kind) {
            Some(io::ErrorKind::ConnectionReset) => Self::Error,
            Some(io::ErrorKind::TimedOut) => Self::Evicted,
            None if error.to_string().contains("panicked") => Self::Panic,
            _ => panic!("unexpected error: {error}"),
        }
    }
}

pub struct Reader<B = Source> {
    pub body: ResponseBody<B>,
    pub offset: u64,
}

impl<B: Body<Error: Into<BoxError>> + Unpin> Reader<B> {
    pub fn new(body: ResponseBody<B>) -> Self {
        Self { body, offset: 0 }
    }

    /// The next data, which must be the source's.
    pub async fn read_frame(&mut self) -> Result<Bytes, End> {
        let frame =
            self.body.frame().await.ok_or(End::Eof)?.map_err(|error| End::from_error(&error))?;
        let data = frame.into_data().map_err(|frame| {
            assert_eq!(frame.trailers_ref().unwrap()["checksum"], self.offset.to_string());
            End::Trailers
        })?;
        assert!(
            data == get_content(self.offset, data.len() as u64),
            "wrong bytes at {}",
            self.offset
        );
        self.offset += data.len() as u64;
        Ok(data)
    }

    pub async fn read_to(&mut self, offset: u64) {
        while self.offset < offset {
            self.read_frame().await.unwrap();
        }
    }

    /// Reads the rest. Returns how many bytes there were in all, and what followed them.
    pub async fn read_to_end(&mut self) -> (u64, End) {
        loop {
            if let Err(end) = self.read_frame().await {
                return (self.offset, end);
            }
        }
    }
}

/// Callers of one flight that have each been polled once, the leader first. Its response has `body`,
/// and a second call panics.
pub async fn start_callers<B: Body<Error: Into<BoxError>> + Unpin + Send + 'static>(
    layer: &BodyLayer,
    body: B,
    count: usize,
) -> Vec<impl Future<Output = Reader<B>> + Unpin + use<B>> {
    let body = Arc::new(Mutex::new(Some(body)));
    let service = layer.layer(service_fn(move |_| {
        let body = body.lock().unwrap().take().expect("there is only one call");
        async {
            yield_now().await;
            Ok::<_, Infallible>(Response::new(body))
        }
    }));
    let mut callers = Vec::new();
    for _ in 0..count {
        let response = service.clone().oneshot(Request::default());
        let mut caller = Box::pin(async { Reader::new(response.await.unwrap().into_body()) });
        assert!(poll!(&mut caller).is_pending());
        callers.push(caller);
    }
    callers
}

/// The readers of one flight, the leader's first.
pub async fn create_readers<B: Body<Error: Into<BoxError>> + Unpin + Send + 'static>(
    layer: &BodyLayer,
    body: B,
    count: usize,
) -> Vec<Reader<B>> {
    let mut readers = Vec::new();
    for caller in start_callers(layer, body, count).await {
        readers.push(caller.await);
    }
    readers
}

pub async fn create_reader_array<const N: usize>(layer: &BodyLayer, source: Source) -> [Reader; N] {
    create_readers(layer, source, N).await.try_into().ok().unwrap()
}

/// The bytes in memory and on disk.
pub fn get_buffered_bytes(handle: &Handle<()>) -> [u64; 2] {
    let snapshot = handle.snapshot();
    [Gauge::BufferedBytes, Gauge::SpilledBytes].map(|gauge| snapshot.gauge(gauge))
}

/// A layer with these limits on one body's memory and on the disk.
pub fn create_layer_with_limits(memory: u64, disk: u64) -> BodyLayer {
    let layer = BodyLayer::new(|_| Some(())).flight_memory(memory);
    #[cfg(feature = "spill")]
    let layer = layer.spill_limit(disk);
    #[cfg(not(feature = "spill"))]
    let _ = disk;
    layer
}
