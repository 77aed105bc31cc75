//! The workloads. Each checks every result, and yields nanoseconds for each call.

use std::{hint::black_box, sync::Barrier, thread, time::Duration};

use harness::{
    Entry, Role, Sampler,
    drive::{self, Task, measure_nanoseconds},
    wait::Wait,
};
use tokio::runtime::Builder;

use crate::contenders::{Contender, Key, Request, Visitor, visit_all};

pub fn create_number_keys(count: usize) -> &'static [u64] {
    (0..count as u64).collect::<Vec<_>>().leak()
}

/// Keys of `length` bytes that differ only at the end, as URLs do.
pub fn create_string_keys(count: usize, length: usize) -> &'static [String] {
    (0..count).map(|number| format!("{number:/>length$}")).collect::<Vec<_>>().leak()
}

pub trait Workload<K: Key>: Sized {
    fn create_sampler<C: Contender<K>>(&self, contender: C) -> Sampler;

    /// This workload for every contender.
    fn create_entries(self) -> Vec<Entry> {
        struct EntryCollector<W>(W, Vec<Entry>);

        impl<K: Key, W: Workload<K>> Visitor<K> for EntryCollector<W> {
            fn visit<C: Contender<K>>(&mut self, name: &str, role: Role, new: fn() -> C) {
                self.1.push(Entry::new(name, role, self.0.create_sampler(new())));
            }
        }

        let mut collect = EntryCollector(self, Vec::new());
        visit_all(&mut collect);
        collect.1
    }
}

/// One call after another, so that nobody joins.
pub struct Alone<K: 'static> {
    pub keys: &'static [K],
    pub wait: Wait,
}

impl<K: Key> Alone<K> {
    /// Calls once with each key. `caller_id` keeps increasing, so that a cached result would show.
    pub fn run_pass(
        &self,
        contender: &mut impl Contender<K>,
        task: &Task,
        caller_id: &mut u64,
    ) -> usize {
        for key in self.keys {
            *caller_id += 1;
            let request = Request { key, caller_id: *caller_id, wait: black_box(self.wait) };
            assert_eq!(
                task.run_to_completion(contender.send_request(request)).unwrap(),
                *caller_id
            );
        }
        self.keys.len()
    }

    fn take_sample(&self, contender: &mut impl Contender<K>, time: Duration) -> f64 {
        let (task, mut caller_id) = (Task::default(), 0);
        measure_nanoseconds(&drive::create_runtime(), time, async || {
            self.run_pass(contender, &task, &mut caller_id)
        })
    }
}

impl<K: Key> Workload<K> for Alone<K> {
    fn create_sampler<C: Contender<K>>(&self, mut contender: C) -> Sampler {
        let alone = Self { ..*self };
        Box::new(move |time| alone.take_sample(&mut contender, time))
    }
}

/// One call after another, for keys whose first results the contender keeps.
pub struct Hits<K: 'static>(pub &'static [K]);

impl<K: Key> Workload<K> for Hits<K> {
    fn create_sampler<C: Contender<K>>(&self, mut contender: C) -> Sampler {
        let (keys, runtime, task) = (self.0, drive::create_runtime(), Task::default());
        let mut pass = move |first: u64| {
            for (key, index) in keys.iter().zip(0..) {
                let request =
                    Request { key, caller_id: first + index, wait: black_box(Wait::READY) };
                let expected = if C::SHARES { index } else { request.caller_id };
                assert_eq!(
                    task.run_to_completion(contender.send_request(request)).unwrap(),
                    expected
                );
            }
            keys.len()
        };
        runtime.block_on(async { pass(0) });
        Box::new(move |time| measure_nanoseconds(&runtime, time, async || pass(1)))
    }
}

/// Two threads at once, each alone with half of the keys. The time is for their calls together.
pub struct TwoThreads(pub &'static [u64]);

impl Workload<u64> for TwoThreads {
    fn create_sampler<C: Contender<u64>>(&self, contender: C) -> Sampler {
        let halves: [_; 2] = self.0.split_at(self.0.len() / 2).into();
        Box::new(move |time| {
            let start = &Barrier::new(halves.len());
            thread::scope(|scope| {
                let threads = halves.map(|keys| {
                    let mut contender = contender.clone();
                    scope.spawn(move || {
                        start.wait();
                        Alone { keys, wait: Wait::READY }.take_sample(&mut contender, time)
                    })
                });
                1.0 / threads.map(|thread| 1.0 / thread.join().unwrap()).iter().sum::<f64>()
            })
        })
    }
}

/// Callers that all wait at once, either on one key or each on its own.
pub struct Herd<K: 'static> {
    pub keys: &'static [K],
    pub callers: usize,
}

impl<K: Key> Herd<K> {
    /// Expects the first `calls` callers to make a call, and the rest to share the last of these.
    pub fn create_sampler_expecting(&self, calls: usize, contender: impl Contender<K>) -> Sampler {
        let Self { keys, callers } = *self;
        let (runtime, herd) = (drive::create_runtime(), drive::Herd::new(callers));
        let mut handles = vec![contender; callers];
        let mut first = 0;
        Box::new(move |time| {
            measure_nanoseconds(&runtime, time, async || {
                first += callers as u64;
                let requests = handles.iter_mut().zip(keys.iter().cycle()).zip(first..).map(
                    |((handle, key), caller_id)| {
                        handle.send_request(Request { key, caller_id, wait: Wait::GATE })
                    },
                );
                let check = |caller: usize, result: Result<u64, _>| {
                    assert_eq!(result.unwrap(), first + caller.min(calls - 1) as u64);
                };
                herd.start_calls(requests).complete_calls(check).await;
                callers
            })
        })
    }
}

impl<K: Key> Workload<K> for Herd<K> {
    fn create_sampler<C: Contender<K>>(&self, contender: C) -> Sampler {
        self.create_sampler_expecting(
            if C::SHARES { self.keys.len() } else { self.callers },
            contender,
        )
    }
}

/// Draws `count` keys below `key_count` from a Zipf distribution with exponent 1.
pub fn draw_zipf_keys(key_count: u64, count: usize) -> &'static [u64] {
    let mut total = 0.0;
    let mut add = |rank| {
        total += 1.0 / rank as f64;
        total
    };
    let cumulative: Vec<f64> = (1..=key_count).map(&mut add).collect();
    let mut random = fastrand::Rng::with_seed(1);
    let draw = |_| {
        let point = random.f64() * total;
        cumulative.partition_point(|&sum| sum < point) as u64
    };
    (0..count).map(draw).collect::<Vec<_>>().leak()
}

/// Tokio tasks that draw keys from a Zipf distribution with exponent 1.
pub struct Zipf {
    draws: &'static [u64],
    workers: usize,
}

impl Zipf {
    const KEYS: u64 = 10_000;
    const CALLERS: usize = 512;
    const CALLS_EACH: usize = 64;

    /// With no `workers`, the tasks run on the calling thread.
    pub fn new(workers: usize) -> Self {
        Self { draws: draw_zipf_keys(Self::KEYS, Self::CALLERS * Self::CALLS_EACH), workers }
    }

    /// Makes one caller's calls, and returns how many got another's result.
    async fn run_caller(mut handle: impl Contender<u64>, id: u64, keys: &'static [u64]) -> usize {
        let mut shared = 0;
        for key in keys {
            let caller_id = id * Self::KEYS + key;
            let result = handle
                .send_request(Request { key, caller_id, wait: Wait::Yields(3) })
                .await
                .unwrap();
            assert_eq!(result % Self::KEYS, *key);
            shared += usize::from(result != caller_id);
        }
        shared
    }
}

impl Workload<u64> for Zipf {
    fn create_sampler<C: Contender<u64>>(&self, contender: C) -> Sampler {
        let draws = self.draws;
        let runtime = match self.workers {
            0 => drive::create_runtime(),
            count => {
                Builder::new_multi_thread().worker_threads(count).enable_time().build().unwrap()
            }
        };
        Box::new(move |time| {
            measure_nanoseconds(&runtime, time, async || {
                let callers: Vec<_> = (draws.chunks(Self::CALLS_EACH).zip(0..))
                    .map(|(keys, id)| tokio::spawn(Self::run_caller(contender.clone(), id, keys)))
                    .collect();
                let mut shared = 0;
                for caller in callers {
                    shared += caller.await.unwrap();
                }
                assert_eq!(shared > 0, C::SHARES);
                draws.len()
            })
        })
    }
}
