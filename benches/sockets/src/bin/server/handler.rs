//! The time that a handler takes.

use std::{
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    time::{Duration, Instant},
};

#[derive(clap::Args)]
pub struct Handler {
    /// Microseconds for which each call keeps the processor busy.
    #[arg(long, default_value_t = 0)]
    work_us: u64,
    /// Milliseconds for which each call then sleeps.
    #[arg(long, default_value_t = 0)]
    sleep_ms: u64,
    #[arg(skip)]
    calls: AtomicU64,
}

impl Handler {
    /// Returns the number of this call.
    pub async fn run_call(&self) -> u64 {
        let call = self.calls.fetch_add(1, Relaxed);
        if self.work_us > 0 {
            let end = Instant::now() + Duration::from_micros(self.work_us);
            while Instant::now() < end {}
        }
        if self.sleep_ms > 0 {
            tokio::time::sleep(Duration::from_millis(self.sleep_ms)).await;
        }
        call
    }

    pub fn get_call_count(&self) -> u64 {
        self.calls.load(Relaxed)
    }
}
