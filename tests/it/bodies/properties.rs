//! Seeded trials over frame sizes, bounds, reader speeds, joins, drops and endings.

use std::{
    convert::Infallible,
    sync::{Arc, Mutex},
    time::Duration,
};

use bytes::Bytes;
use fastrand::Rng;
use futures_util::{StreamExt, future::join_all};
use http::{Request, Response};
use http_body::Frame;
use http_body_util::StreamBody;
use tokio::{
    sync::mpsc,
    task::yield_now,
    time::{sleep, timeout},
};
use tower::{Layer, ServiceExt, service_fn};
use tower_coalesce::{Coalesced, Handle, Role};

use super::source::*;
use crate::http_layer::support::{create_layer, ms, wait_until};

const MAX_FRAME: u64 = 150_000;

/// The pauses that a trial chooses from, in milliseconds. 0 only yields.
struct Pauses {
    short: &'static [u64],
    /// Long enough to cause an eviction.
    stall: Option<u64>,
}

/// Counts the paths that the trials reached.
#[derive(Debug, Default)]
struct Coverage {
    finished: u32,
    spilled: u32,
    evicted: u32,
    joined_late: u32,
}

struct Script {
    steps: Vec<Step>,
    size: u64,
    end: End,
    is_exact: bool,
}

impl Script {
    fn new(rng: &mut Rng, pauses: &Pauses) -> Self {
        let (mut steps, mut size) = (Vec::new(), 0);
        let largest = choose_item(rng, &[1, 100, 20_000, 20_000, MAX_FRAME]);
        for _ in 0..choose_item(rng, &[0, 1, 2, 40, 40, 80]) {
            let frame = if rng.u8(..8) == 0 {
                choose_item(rng, &[0, 64 * KIB])
            } else {
                rng.u64(1..=largest)
            };
            steps.push(if frame <= 100 { Step::Slice(frame) } else { Step::Data(frame) });
            size += frame;
            if rng.u8(..6) == 0 {
                steps.push(Step::Pause(choose_item(rng, pauses.short)));
            }
        }
        let endings = [
            (None, End::Eof),
            (Some(Step::Trailers), End::Trailers),
            (Some(Step::Error), End::Error),
        ];
        let (last, end) = choose_item(rng, &endings);
        steps.extend(last);
        Self { steps, size, end, is_exact: end == End::Eof && rng.bool() }
    }

    fn create_source(&self) -> Source {
        let source = Source::new(self.steps.clone());
        if self.is_exact { source.with_length(self.size) } else { source }
    }
}

fn choose_item<T: Copy>(rng: &mut Rng, choices: &[T]) -> T {
    choices[rng.usize(..choices.len())]
}

async fn sleep_or_yield(millis: u64) {
    if millis == 0 { yield_now().await } else { sleep(ms(millis)).await }
}

struct Trial {
    seed: u64,
    script: Script,
    pauses: &'static Pauses,
    handle: Handle<()>,
    coverage: Arc<Mutex<Coverage>>,
}

impl Trial {
    /// Reads at a random pace. The reader must see all of the source, unless it is dropped or stalls.
    async fn read_body(&self, mut reader: Reader, mut rng: Rng) {
        let Script { size, end, .. } = self.script;
        let drop_offset = (rng.u8(..5) == 0).then(|| rng.u64(..=size));
        let mut stall_offset = (rng.u8(..4) == 0).then(|| rng.u64(..=size));
        let (pause_weight, mut has_stalled, mut saw_disk) =
            (choose_item(&mut rng, &[0, 1, 4]), false, false);
        let actual = loop {
            if drop_offset.is_some_and(|offset| reader.offset >= offset) {
                return;
            }
            if let Some(stall) = self.pauses.stall
                && stall_offset.take_if(|offset| reader.offset >= *offset).is_some()
            {
                has_stalled = true;
                sleep_or_yield(stall).await;
            } else if rng.u8(..4) < pause_weight {
                sleep_or_yield(choose_item(&mut rng, self.pauses.short)).await;
            }
            saw_disk = saw_disk || rng.u8(..8) == 0 && get_buffered_bytes(&self.handle)[1] > 0;
            if let Err(actual) = reader.read_frame().await {
                break actual;
            }
        };
        let mut coverage = self.coverage.lock().unwrap();
        coverage.spilled += u32::from(saw_disk);
        if actual == End::Evicted && has_stalled {
            coverage.evicted += 1;
        } else {
            assert_eq!((reader.offset, actual), (size, end), "seed {}", self.seed);
            coverage.finished += 1;
        }
    }
}

async fn run_trial(seed: u64, pauses: &'static Pauses, coverage: Arc<Mutex<Coverage>>) {
    let mut rng = Rng::with_seed(seed);
    let memory = choose_item(&mut rng, &[0, 5000, 100_000, 8 * MIB]);
    let disk = choose_item(&mut rng, &[0, 64 * KIB, 200_000, 400_000, 64 * MIB]);
    let layer = create_layer_with_limits(memory, disk)
        .layer_memory(choose_item(&mut rng, &[0, 50_000, 64 * MIB, 64 * MIB]));
    let layer = if rng.bool() { layer.join_streaming() } else { layer };
    let script = Script::new(&mut rng, pauses);
    let trial = Arc::new(Trial { seed, script, pauses, handle: layer.handle(), coverage });

    let probes = Arc::new(Mutex::new(Vec::new()));
    let service = layer.layer(service_fn({
        let (trial, probes) = (trial.clone(), probes.clone());
        move |_| {
            let source = trial.script.create_source();
            probes.lock().unwrap().push(source.create_probe());
            async {
                sleep_or_yield(1).await;
                Ok::<_, Infallible>(Response::new(source))
            }
        }
    }));
    let callers = (0..rng.usize(2..8)).map(|_| {
        let (trial, service, mut rng) = (trial.clone(), service.clone(), rng.fork());
        tokio::spawn(async move {
            let delay = if rng.u8(..3) == 0 { 2 + choose_item(&mut rng, pauses.short) } else { 0 };
            sleep_or_yield(delay).await;
            let response = service.oneshot(Request::default()).await.unwrap();
            let Coalesced { role, waited, .. } = *response.extensions().get().unwrap();
            let is_late = delay > 0 && role == Role::Follower && waited.is_zero();
            trial.coverage.lock().unwrap().joined_late += u32::from(is_late);
            trial.read_body(Reader::new(response.into_body()), rng).await;
        })
    });
    let deadline = Duration::from_secs(if pauses.stall.is_some() { 86_400 } else { 25 });
    let Ok(results) = timeout(deadline, join_all(callers)).await else {
        panic!("seed {seed} hangs");
    };
    assert!(results.iter().all(Result::is_ok), "seed {seed} fails");
    assert!(probes.lock().unwrap().iter().all(Probe::is_dropped), "seed {seed} keeps a source");
    // A write to disk may still be ending.
    wait_until(|| get_buffered_bytes(&trial.handle) == [0, 0]).await;
}

async fn run_trials(seeds: u64, concurrency: usize, pauses: &'static Pauses) -> Coverage {
    let coverage = Arc::<Mutex<Coverage>>::default();
    futures_util::stream::iter(0..seeds)
        .for_each_concurrent(concurrency, |seed| run_trial(seed, pauses, coverage.clone()))
        .await;
    let coverage = std::mem::take(&mut *coverage.lock().unwrap());
    println!("{coverage:?}");
    assert!(coverage.finished > 0 && coverage.joined_late > 0);
    assert_eq!(coverage.spilled > 0, cfg!(feature = "spill"));
    coverage
}

#[tokio::test(start_paused = true)]
async fn each_reader_sees_the_whole_source_or_a_prefix_and_an_error() {
    let pauses = &Pauses { short: &[0, 1, 20, 5000, 29_000], stall: Some(100_000) };
    assert!(run_trials(400, 1, pauses).await.evicted > 0);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 4)]
async fn each_reader_sees_the_whole_source_on_many_threads() {
    run_trials(300, 8, &Pauses { short: &[0, 0, 0, 1], stall: None }).await;
}

/// The source sends a frame only when every reader has the last, so one lost wake-up stops it all.
#[tokio::test(flavor = "multi_thread", worker_threads = 4)]
async fn no_reader_misses_a_frame_while_the_source_is_idle() {
    const READERS: usize = 4;
    let (frames, mut receiver) = mpsc::unbounded_channel::<Result<_, Infallible>>();
    let body = StreamBody::new(futures_util::stream::poll_fn(move |cx| receiver.poll_recv(cx)));
    let (ack_sender, mut ack_receiver) = mpsc::unbounded_channel();
    for mut reader in create_readers(&create_layer(), body, READERS).await {
        let ack_sender = ack_sender.clone();
        tokio::spawn(async move {
            while reader.read_frame().await.is_ok() {
                ack_sender.send(reader.offset).unwrap();
            }
        });
    }
    for offset in 0..5000 {
        frames.send(Ok(Frame::data(Bytes::from_static(get_content(offset, 1))))).unwrap();
        for _ in 0..READERS {
            assert_eq!(timeout(ms(20_000), ack_receiver.recv()).await, Ok(Some(offset + 1)));
        }
    }
}
