//! Which readers are evicted when a limit of the whole layer is reached.

use std::time::Duration;

use tokio::time::{Instant, sleep, timeout};

use super::source::{Step::*, *};
use crate::http_layer::support::{get_elapsed_millis, ms};

const HOUR: Duration = Duration::from_hours(1);
const BODY_BYTES: u64 = 512 * KIB;

fn create_source() -> Source {
    Source::from_frames(BODY_BYTES / (16 * KIB), 16 * KIB)
}

/// Starts a body with a stalled reader every 100 ms until the limits of `layer` block one. Returns
/// the stalled readers, oldest first.
async fn fill_with_stalled_readers(layer: &BodyLayer) -> Vec<Reader> {
    let mut stalled_readers = Vec::new();
    loop {
        let [stalled, mut fast] = create_reader_array(layer, create_source()).await;
        stalled_readers.push(stalled);
        if timeout(ms(100), fast.read_to_end()).await.is_err() {
            return stalled_readers;
        }
        sleep(ms(100)).await;
    }
}

/// Layers that run out of memory and, with the feature `spill`, of both quotas or of disk only.
fn create_layers() -> Vec<BodyLayer> {
    vec![
        create_layer_with_limits(MIB, 0).layer_memory(4 * MIB),
        #[cfg(feature = "spill")]
        create_layer_with_limits(128 * KIB, 16 * MIB).layer_memory(4 * MIB),
        #[cfg(feature = "spill")]
        create_layer_with_limits(128 * KIB, 4 * MIB),
    ]
}

#[tokio::test(start_paused = true)]
async fn readers_that_stalled_longest_are_evicted_for_an_unrelated_response() {
    for layer in create_layers() {
        let mut stalled_readers = fill_with_stalled_readers(&layer).await;
        sleep(HOUR).await;

        let start = Instant::now();
        let [mut paused, mut fast] = create_reader_array(&layer, create_source()).await;
        assert_eq!(fast.read_to_end().await, (BODY_BYTES, End::Eof));
        assert_eq!(get_elapsed_millis(start), 0);
        sleep(HOUR).await;
        assert_eq!(paused.read_to_end().await, (BODY_BYTES, End::Eof));

        let mut ends = Vec::new();
        for reader in &mut stalled_readers {
            ends.push(reader.read_to_end().await.1);
        }
        let evicted_count = ends.iter().take_while(|&&end| end == End::Evicted).count();
        assert!((1..=2).contains(&evicted_count), "{ends:?}");
        assert!(ends[evicted_count..].iter().all(|&end| end == End::Eof), "{ends:?}");
        assert_eq!(get_buffered_bytes(&layer.handle()), [0, 0]);
    }
}

#[tokio::test(start_paused = true)]
async fn blocked_response_resumes_when_an_older_stall_reaches_30_seconds() {
    for layer in create_layers() {
        let start = Instant::now();
        let _stalled_readers = fill_with_stalled_readers(&layer).await;
        sleep(ms(10_000)).await;
        let [mut paused, mut fast] = create_reader_array(&layer, create_source()).await;
        assert_eq!(fast.read_to_end().await, (BODY_BYTES, End::Eof));
        assert!((30_000..=31_000).contains(&get_elapsed_millis(start)), "{:?}", start.elapsed());
        assert_eq!(paused.read_to_end().await, (BODY_BYTES, End::Eof));
    }
}

#[tokio::test(start_paused = true)]
async fn older_reader_that_keeps_reading_is_not_evicted() {
    let layer = create_layer_with_limits(MIB, 0).layer_memory(4 * MIB);
    let mut stalled_readers = fill_with_stalled_readers(&layer).await;
    sleep(HOUR).await;
    stalled_readers[0].read_frame().await.unwrap();

    let [_paused, mut fast] = create_reader_array(&layer, create_source()).await;
    fast.read_to_end().await;
    assert_eq!(stalled_readers[0].read_to_end().await, (BODY_BYTES, End::Eof));
    assert_eq!(stalled_readers[1].read_to_end().await, (0, End::Evicted));
}

#[tokio::test(start_paused = true)]
async fn waiting_for_an_idle_source_is_not_a_stall() {
    let layer = create_layer_with_limits(MIB, 0).layer_memory(64 * KIB);
    let source = Source::new([Data(KIB), Pause(3_600_000), Data(64 * KIB)]);
    let [mut idle, mut fast] = create_reader_array(&layer, source).await;
    idle.read_to(KIB).await;
    fast.read_to(65 * KIB).await;

    let [_paused, mut blocked] = create_reader_array(&layer, create_source()).await;
    assert!(timeout(ms(29_000), blocked.read_to_end()).await.is_err());
    assert_eq!(idle.read_to_end().await, (65 * KIB, End::Eof));
}

#[tokio::test(start_paused = true)]
async fn reader_that_stalled_before_the_limit_was_reached_does_not_block_the_source() {
    let source = Source::new([Data(KIB), Pause(60_000), Data(10 * KIB), Data(KIB)]);
    let (layer, start) = (create_layer_with_limits(10 * KIB, 0), Instant::now());
    let [mut stalled, mut fast] = create_reader_array(&layer, source).await;
    assert_eq!(fast.read_to_end().await, (12 * KIB, End::Eof));
    assert_eq!(get_elapsed_millis(start), 60_000);
    assert_eq!(stalled.read_to_end().await, (0, End::Evicted));
}

#[tokio::test(start_paused = true)]
async fn start_retained_for_late_subscribers_does_not_block_another_response() {
    let layer = create_layer_with_limits(MIB, 0).layer_memory(BODY_BYTES * 3 / 2).join_streaming();
    let [mut download] = create_reader_array(&layer, Source::create_endless(16 * KIB)).await;
    download.read_to(BODY_BYTES).await;
    sleep(ms(10)).await;

    let start = Instant::now();
    let [mut paused, mut fast] = create_reader_array(&layer, create_source()).await;
    assert_eq!(fast.read_to_end().await, (BODY_BYTES, End::Eof));
    assert_eq!(get_elapsed_millis(start), 0);
    assert_eq!(paused.read_to_end().await, (BODY_BYTES, End::Eof));
    download.read_to(2 * BODY_BYTES).await;
}

#[cfg(feature = "cache")]
#[tokio::test(start_paused = true)]
async fn stalled_readers_do_not_keep_other_responses_out_of_the_cache() {
    use axum::body::Body;
    use tower::{Layer, ServiceExt};
    use tower_coalesce::cache::Cache;

    use crate::http_layer::support::{Backend, build_get_request, create_layer, send_request};

    let backend =
        Backend::new(async |_| ([("cache-control", "max-age=600")], Body::new(create_source())));
    let app = create_layer().cache(Cache::new(4 * MIB)).layer(backend.clone());
    let mut stalled_readers = Vec::new();
    for index in 0..8 {
        let response =
            app.clone().oneshot(build_get_request(&format!("/stalled/{index}"))).await.unwrap();
        let mut reader = Reader::new(response.into_body());
        reader.read_to(BODY_BYTES - 16 * KIB).await;
        stalled_readers.push(reader);
    }
    sleep(ms(2000)).await;

    for _ in 0..3 {
        assert_eq!(
            send_request(&app, 0, build_get_request("/other")).await.body,
            get_content(0, BODY_BYTES)
        );
    }
    assert_eq!(backend.get_call_count(), 8 + 1);
    for mut reader in stalled_readers {
        assert_eq!(reader.read_to_end().await, (BODY_BYTES, End::Eof));
    }
    // A copy that was evicted must not be stored as a truncated entry.
    let response = send_request(&app, 0, build_get_request("/stalled/0")).await;
    assert_eq!(response.body, get_content(0, BODY_BYTES));
}
