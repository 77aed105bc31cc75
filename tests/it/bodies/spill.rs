//! What a slow reader has not read moves to a temporary file.

use std::fs;

use tokio::{
    runtime,
    time::{Instant, sleep},
};

use super::{
    backpressure::assert_resumes_when_capacity_is_freed,
    source::{Step::*, *},
};
use crate::http_layer::support::{get_elapsed_millis, ms};

const FRAME: u64 = 10_000;
const SIZE: u64 = 400 * FRAME;

fn create_source() -> Source {
    Source::from_frames(SIZE / FRAME, FRAME)
}

#[tokio::test(start_paused = true)]
async fn stalled_reader_neither_slows_the_others_nor_loses_data() {
    for (last, end) in [(Trailers, End::Trailers), (Error, End::Error)] {
        let directory = tempfile::tempdir().unwrap();
        let layer = create_layer_with_limits(100 * KIB, 8 * MIB).spill_directory(&directory);
        let source = Source::new((0..SIZE / FRAME).map(|_| Data(FRAME)).chain([last]));
        let start = Instant::now();
        let [mut slow, mut fast] = create_reader_array(&layer, source).await;
        assert_eq!(fast.read_to_end().await, (SIZE, end));
        assert_eq!(get_elapsed_millis(start), 0);

        let [memory, disk] = get_buffered_bytes(&layer.handle());
        assert!(memory <= 100 * KIB + FRAME && memory + disk >= SIZE, "{memory} and {disk} bytes");
        assert_eq!(fs::read_dir(&directory).unwrap().count(), 0, "the file is unlinked");
        sleep(ms(3_600_000)).await;
        assert_eq!(slow.read_to_end().await, (SIZE, end));
        assert_eq!(get_buffered_bytes(&layer.handle()), [0, 0]);
    }
}

#[tokio::test(start_paused = true)]
async fn file_grows_with_the_lag_and_not_with_the_body() {
    let (layer, start) = (create_layer_with_limits(32 * KIB, 512 * KIB), Instant::now());
    let [mut slow, mut fast] = create_reader_array(&layer, Source::create_endless(FRAME)).await;
    for offset in (0..SIZE).step_by(FRAME as usize) {
        fast.read_to(offset + 200 * KIB).await;
        slow.read_to(offset).await;
        assert!(get_buffered_bytes(&layer.handle())[1] > 0);
    }
    assert_eq!(get_elapsed_millis(start), 0, "the fast reader never waited");
}

#[tokio::test(start_paused = true)]
async fn readers_that_lag_together_share_what_is_read_from_disk() {
    let [mut a, mut b, mut fast] =
        create_reader_array(&create_layer_with_limits(32 * KIB, 8 * MIB), create_source()).await;
    fast.read_to_end().await;
    while let Ok(data) = a.read_frame().await {
        assert_eq!(b.read_frame().await.unwrap().as_ptr(), data.as_ptr());
    }
    assert_eq!(b.read_to_end().await, (SIZE, End::Eof));
}

#[tokio::test(start_paused = true)]
async fn reader_left_unpolled_during_a_read_from_disk_delays_no_other_reader() {
    let [mut a, mut b, mut fast] =
        create_reader_array(&create_layer_with_limits(32 * KIB, 8 * MIB), create_source()).await;
    fast.read_to(SIZE / 2).await;
    let mut unpolled = tokio_test::task::spawn(a.read_frame());
    assert!(unpolled.poll().is_pending());
    assert_eq!(
        tokio::join!(b.read_to_end(), fast.read_to_end()),
        ((SIZE, End::Eof), (SIZE, End::Eof))
    );
}

#[tokio::test(start_paused = true)]
async fn dropping_the_slow_reader_frees_the_disk() {
    let layer = create_layer_with_limits(32 * KIB, 8 * MIB);
    let [slow, mut fast] = create_reader_array(&layer, Source::create_endless(FRAME)).await;
    fast.read_to(MIB).await;
    assert!(get_buffered_bytes(&layer.handle())[1] > 0);
    drop(slow);
    assert_eq!(get_buffered_bytes(&layer.handle()), [0, 0]);
}

/// Shows that the source waits for a reader that stalls, and returns how far it had been read.
async fn measure_lead_over_stalled_reader(layer: &BodyLayer) -> u64 {
    let (source, start) = (create_source(), Instant::now());
    let probe = source.create_probe();
    let [mut slow, mut fast] = create_reader_array(layer, source).await;
    let fast = tokio::spawn(async move { (fast.read_to_end().await, get_elapsed_millis(start)) });
    sleep(ms(8000)).await;
    let lead = probe.get_produced_bytes();
    assert_eq!(slow.read_to_end().await, (SIZE, End::Eof));
    assert_eq!(fast.await.unwrap(), ((SIZE, End::Eof), 8000));
    lead
}

#[tokio::test(start_paused = true)]
async fn past_the_spill_limit_the_source_waits() {
    let lead = measure_lead_over_stalled_reader(&create_layer_with_limits(32 * KIB, MIB)).await;
    assert!((MIB..MIB + 64 * KIB).contains(&lead), "{lead} bytes ahead");
}

#[tokio::test(start_paused = true)]
async fn spill_limit_covers_the_whole_layer() {
    let layer = create_layer_with_limits(32 * KIB, MIB);
    let [stalled, mut fast] = create_reader_array(&layer, create_source()).await;
    fast.read_to(MIB).await;
    assert!(measure_lead_over_stalled_reader(&layer).await < 128 * KIB);
    drop(stalled);
    assert!(measure_lead_over_stalled_reader(&layer).await >= MIB);
}

#[tokio::test(start_paused = true)]
async fn directory_that_takes_no_files_makes_the_source_wait() {
    let file = tempfile::NamedTempFile::new().unwrap();
    for directory in [file.path(), &file.path().with_extension("missing")] {
        let layer = create_layer_with_limits(32 * KIB, 8 * MIB).spill_directory(directory);
        assert_eq!(measure_lead_over_stalled_reader(&layer).await, 4 * FRAME);
        assert_eq!(get_buffered_bytes(&layer.handle()), [0, 0]);
    }
}

#[tokio::test(start_paused = true)]
async fn reader_is_evicted_only_when_the_disk_is_full_too() {
    let (layer, start) = (create_layer_with_limits(32 * KIB, MIB), Instant::now());
    let [mut stalled, mut fast] = create_reader_array(&layer, create_source()).await;
    fast.read_to(MIB).await;
    assert_eq!(get_elapsed_millis(start), 0);
    assert_eq!(fast.read_to_end().await, (SIZE, End::Eof));
    assert_eq!(get_elapsed_millis(start), 30_000);
    assert_eq!(get_buffered_bytes(&layer.handle()), [0, 0]);
    assert_eq!(stalled.read_to_end().await, (0, End::Evicted));
}

#[test]
fn body_survives_the_runtime_that_began_a_write() {
    let runtime =
        || runtime::Builder::new_current_thread().enable_time().start_paused(true).build().unwrap();
    let [mut a, mut b] = runtime().block_on(async {
        let [slow, mut fast] =
            create_reader_array(&create_layer_with_limits(32 * KIB, 8 * MIB), create_source())
                .await;
        let mut reading = tokio_test::task::spawn(fast.read_to_end());
        while reading.poll().is_pending() && reading.is_woken() {}
        drop(reading);
        [slow, fast]
    });
    runtime().block_on(async {
        let both = tokio::time::timeout(ms(1000), async {
            tokio::join!(b.read_to_end(), async {
                sleep(ms(10)).await;
                a.read_to_end().await
            })
        });
        assert_eq!(both.await.unwrap(), ((SIZE, End::Eof), (SIZE, End::Eof)));
    });
}

#[tokio::test(start_paused = true)]
async fn source_resumes_as_soon_as_another_body_frees_the_disk() {
    assert_resumes_when_capacity_is_freed(
        create_layer_with_limits(32 * KIB, SIZE * 3 / 2),
        create_source,
        SIZE,
    )
    .await;
}
