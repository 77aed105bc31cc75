//! Polls futures as tasks would, inside a runtime but without the cost of its scheduler.

use std::{
    pin::{Pin, pin},
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
    },
    task::{Context, Poll, Wake, Waker},
    time::{Duration, Instant},
};

use tokio::{
    runtime::{Builder, Runtime},
    task::{coop::unconstrained, yield_now},
};

use crate::wait;

/// How long callers may go unwoken before the run counts as broken.
const STALL_TIMEOUT: Duration = Duration::from_secs(20);

/// The operations that have been measured, by which a profiler's totals can be divided.
pub(crate) static TOTAL_OPERATION_COUNT: AtomicUsize = AtomicUsize::new(0);

/// A runtime on the calling thread.
pub fn create_runtime() -> Runtime {
    Builder::new_current_thread().enable_time().build().expect("a runtime can be built")
}

/// Repeats `batch`, which returns how many operations it did, for `time`. Returns ns for each.
///
/// Tasks that a contender spawns run between batches, on the clock.
pub fn measure_nanoseconds(
    runtime: &Runtime,
    time: Duration,
    mut batch: impl AsyncFnMut() -> usize,
) -> f64 {
    // Many callers share this one task, so its budget of polls must not apply.
    runtime.block_on(unconstrained(async {
        let start = Instant::now();
        let mut operation_count = 0;
        loop {
            operation_count += batch().await;
            yield_now().await;
            let elapsed = start.elapsed();
            if elapsed >= time {
                TOTAL_OPERATION_COUNT.fetch_add(operation_count, Relaxed);
                return elapsed.as_nanos() as f64 / operation_count as f64;
            }
        }
    }))
}

/// One caller. Its waker is counted by reference, as a task's is.
pub struct Task {
    woken: Arc<WakeFlag>,
    waker: Waker,
}

struct WakeFlag(AtomicBool);

impl Wake for WakeFlag {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        self.0.store(true, Relaxed);
    }
}

impl Default for Task {
    fn default() -> Self {
        let woken = Arc::new(WakeFlag(AtomicBool::new(false)));
        Self { waker: woken.clone().into(), woken }
    }
}

impl Task {
    /// Runs a future that waits for nothing but itself and other threads.
    #[inline]
    pub fn run_to_completion<F: Future>(&self, future: F) -> F::Output {
        let mut future = pin!(future);
        loop {
            if let Poll::Ready(output) = self.poll(future.as_mut()) {
                return output;
            }
            if !self.is_woken() {
                self.spin_until_woken();
            }
        }
    }

    /// Spins, so that a contender with an asynchronous lock does not pay for parking a thread.
    #[cold]
    fn spin_until_woken(&self) {
        let start = Instant::now();
        while !self.is_woken() {
            assert!(start.elapsed() < STALL_TIMEOUT, "a lone call was never woken");
        }
    }

    #[inline]
    fn poll<F: Future>(&self, future: Pin<&mut F>) -> Poll<F::Output> {
        self.woken.0.store(false, Relaxed);
        future.poll(&mut Context::from_waker(&self.waker))
    }

    #[inline]
    fn is_woken(&self) -> bool {
        self.woken.0.load(Relaxed)
    }
}

/// Callers that all arrive before the backend responds to any. Their calls wait for [`wait::Wait::GATE`].
pub struct Herd(Vec<Task>);

/// A herd whose callers all wait.
pub struct PendingCalls<'a, F>(Vec<(&'a Task, Option<Pin<Box<F>>>)>);

impl Herd {
    pub fn new(size: usize) -> Self {
        Self((0..size).map(|_| Task::default()).collect())
    }

    /// Closes the gate and polls each call once. Each is boxed, as a spawned task is.
    pub fn start_calls<F: Future>(&self, calls: impl Iterator<Item = F>) -> PendingCalls<'_, F> {
        wait::close_gate();
        let mut waiting = Vec::with_capacity(self.0.len());
        waiting.extend(self.0.iter().zip(calls).map(|(task, call)| {
            let mut call = Box::pin(call);
            assert!(
                task.poll(call.as_mut()).is_pending(),
                "a call completed before the backend responded"
            );
            (task, Some(call))
        }));
        assert_eq!(waiting.len(), self.0.len(), "there is a call for each caller");
        PendingCalls(waiting)
    }
}

impl<F: Future> PendingCalls<'_, F> {
    /// Opens the gate and polls whoever is woken, until `check` has seen each caller's output.
    pub async fn complete_calls(mut self, mut check: impl FnMut(usize, F::Output)) {
        wait::open_gate();
        let mut remaining = self.0.len();
        let mut idle_since = None;
        while remaining > 0 {
            let mut is_idle = true;
            for (index, (task, slot)) in self.0.iter_mut().enumerate() {
                let Some(call) = slot.as_mut().filter(|_| task.is_woken()) else { continue };
                is_idle = false;
                if let Poll::Ready(output) = task.poll(call.as_mut()) {
                    *slot = None;
                    remaining -= 1;
                    check(index, output);
                }
            }
            if is_idle {
                let start = idle_since.get_or_insert_with(Instant::now);
                assert!(start.elapsed() < STALL_TIMEOUT, "{remaining} callers were never woken");
                yield_now().await;
            } else {
                idle_since = None;
            }
        }
    }
}
