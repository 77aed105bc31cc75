//! Backpressure when a body exceeds the memory limits and there is no disk.

use futures_util::future::join_all;
use tokio::time::{Instant, sleep};
use tower::Layer;
use tower_coalesce::Unshared;

use super::source::*;
use crate::http_layer::support::{
    Backend, build_get_request, create_layer, get_elapsed_millis, ms, send_staggered_requests,
};

const SIZE: u64 = 100 * KIB;

fn create_source() -> Source {
    Source::from_frames(100, KIB)
}

#[tokio::test(start_paused = true)]
async fn source_waits_for_a_reader_that_stalls_for_less_than_30_seconds() {
    let (layer, source, start) =
        (create_layer_with_limits(10 * KIB, 0), create_source(), Instant::now());
    let probe = source.create_probe();
    let [mut slow, mut fast] = create_reader_array(&layer, source).await;
    let fast = tokio::spawn(async move { (fast.read_to_end().await, get_elapsed_millis(start)) });
    sleep(ms(29_000)).await;
    assert_eq!(probe.get_produced_bytes(), 10 * KIB);
    assert_eq!(slow.read_to_end().await, (SIZE, End::Eof));
    assert_eq!(fast.await.unwrap(), ((SIZE, End::Eof), 29_000));
    assert_eq!(get_buffered_bytes(&layer.handle()), [0, 0]);
}

#[tokio::test(start_paused = true)]
async fn reader_that_keeps_reading_is_never_evicted() {
    let [mut slow, mut fast] =
        create_reader_array(&create_layer_with_limits(10 * KIB, 0), create_source()).await;
    let fast = tokio::spawn(async move { fast.read_to_end().await });
    while slow.offset < SIZE {
        sleep(ms(29_000)).await;
        slow.read_frame().await.unwrap();
    }
    assert_eq!(fast.await.unwrap(), (SIZE, End::Eof));
}

#[tokio::test(start_paused = true)]
async fn readers_that_read_nothing_for_30_seconds_are_evicted_together_and_permanently() {
    let start = Instant::now();
    let [mut a, mut b, mut fast] =
        create_reader_array(&create_layer_with_limits(10 * KIB, 0), create_source()).await;
    b.read_to(3 * KIB).await;
    assert_eq!(fast.read_to_end().await, (SIZE, End::Eof));
    assert_eq!(get_elapsed_millis(start), 30_000);
    assert_eq!(a.read_to_end().await, (0, End::Evicted));
    assert_eq!(b.read_to_end().await, (3 * KIB, End::Evicted));
    assert_eq!(b.read_frame().await, Err(End::Evicted));
}

#[tokio::test(start_paused = true)]
async fn reader_that_blocks_no_other_reader_may_stall_indefinitely() {
    let [mut slow, mut fast] =
        create_reader_array(&create_layer_with_limits(2 * SIZE, 0), create_source()).await;
    assert_eq!(fast.read_to_end().await, (SIZE, End::Eof));
    sleep(ms(3_600_000)).await;
    assert_eq!(slow.read_to_end().await, (SIZE, End::Eof));
}

#[tokio::test(start_paused = true)]
async fn reader_that_was_evicted_keeps_neither_the_source_nor_its_memory() {
    let (layer, source) = (create_layer_with_limits(10 * KIB, 0), Source::create_endless(KIB));
    let probe = source.create_probe();
    let [mut stalled, mut fast, mut behind] = create_reader_array(&layer, source).await;
    tokio::join!(fast.read_to(25 * KIB), behind.read_to(20 * KIB));
    drop((fast, behind));
    assert!(probe.is_dropped());
    assert_eq!(get_buffered_bytes(&layer.handle()), [0, 0]);
    assert_eq!(stalled.read_to_end().await, (0, End::Evicted));
}

#[tokio::test(start_paused = true)]
async fn dropping_the_slowest_reader_frees_the_source_at_once() {
    let start = Instant::now();
    let [slow, mut fast] =
        create_reader_array(&create_layer_with_limits(10 * KIB, 0), create_source()).await;
    let fast = tokio::spawn(async move { fast.read_to_end().await });
    sleep(ms(500)).await;
    drop(slow);
    assert_eq!(fast.await.unwrap(), (SIZE, End::Eof));
    assert_eq!(get_elapsed_millis(start), 500);
}

#[tokio::test(start_paused = true)]
async fn follower_that_never_takes_its_response_delays_the_body_by_a_second() {
    let start = Instant::now();
    let mut callers =
        start_callers(&create_layer_with_limits(10 * KIB, 0), create_source(), 2).await;
    assert_eq!(callers.remove(0).await.read_to_end().await, (SIZE, End::Eof));
    assert_eq!(get_elapsed_millis(start), 1000);
}

#[tokio::test(start_paused = true)]
async fn tiny_frames_count_for_more_than_their_bytes() {
    let source = Source::create_endless(1);
    let probe = source.create_probe();
    let [_slow, mut fast] =
        create_reader_array(&create_layer_with_limits(64 * KIB, 0), source).await;
    tokio::spawn(async move { fast.read_to_end().await });
    sleep(ms(1000)).await;
    assert!(
        (1..=KIB).contains(&probe.get_produced_bytes()),
        "{} frames are held",
        probe.get_produced_bytes()
    );
}

#[tokio::test(start_paused = true)]
async fn layer_memory_bounds_all_bodies_together_and_starves_none() {
    let layer = create_layer_with_limits(MIB, 0).layer_memory(20 * KIB);
    let mut stalled = Vec::new();
    for _ in 0..4 {
        let [slow, mut fast] = create_reader_array(&layer, create_source()).await;
        tokio::spawn(async move { fast.read_to_end().await });
        stalled.push(slow);
    }
    sleep(ms(1000)).await;
    let [memory, _] = get_buffered_bytes(&layer.handle());
    assert!((20 * KIB..25 * KIB).contains(&memory), "{memory} bytes are held");

    let start = Instant::now();
    let mut healthy = create_reader_array::<2>(&layer, create_source()).await;
    for actual in join_all(healthy.iter_mut().chain(&mut stalled).map(Reader::read_to_end)).await {
        assert_eq!(actual, (SIZE, End::Eof));
    }
    assert_eq!(get_elapsed_millis(start), 0);
}

#[tokio::test(start_paused = true)]
async fn body_known_to_be_too_large_is_not_shared() {
    for (length, calls) in [(SIZE, 1), (SIZE + KIB, 3)] {
        let backend = Backend::new(move |_| async move {
            sleep(ms(100)).await;
            axum::body::Body::new(Source::from_frames(length / KIB, KIB).with_length(length))
        });
        let layer = create_layer().flight_memory(SIZE);
        #[cfg(feature = "spill")]
        let layer = layer.flight_memory(SIZE / 2).spill_limit(SIZE / 2);
        for response in
            send_staggered_requests(&layer.layer(backend.clone()), ["/x"; 3].map(build_get_request))
                .await
        {
            assert_eq!(response.body, get_content(0, length));
        }
        assert_eq!(backend.get_call_count(), calls);
        assert_eq!(layer.handle().snapshot().unshared(Unshared::TooLarge) > 0, calls > 1);
    }
}

#[tokio::test(start_paused = true)]
async fn source_resumes_as_soon_as_another_body_frees_the_layers_memory() {
    let layer = create_layer_with_limits(MIB, 0).layer_memory(SIZE * 3 / 2);
    assert_resumes_when_capacity_is_freed(layer, create_source, SIZE).await;
}

/// `layer` has capacity for one and a half of these bodies, each of `size` bytes.
pub async fn assert_resumes_when_capacity_is_freed(
    layer: BodyLayer,
    create_source: fn() -> Source,
    size: u64,
) {
    let start = Instant::now();
    let [stalled, mut fast] = create_reader_array(&layer, create_source()).await;
    fast.read_to_end().await;
    let [mut slow, mut fast] = create_reader_array(&layer, create_source()).await;
    tokio::spawn(async {
        sleep(ms(500)).await;
        drop(stalled);
    });
    assert_eq!((fast.read_to_end().await, get_elapsed_millis(start)), ((size, End::Eof), 500));
    assert_eq!(slow.read_to_end().await, (size, End::Eof));
}
