//! What each reader of a shared body gets.

use std::{panic::AssertUnwindSafe, pin::pin};

use bytes::Bytes;
use futures_util::{FutureExt, future::join_all, poll};
use http_body::Body;
use http_body_util::{BodyExt, Full};
use tokio::time::{Instant, sleep, timeout};

use super::source::{Step::*, *};
use crate::http_layer::support::{create_layer, get_elapsed_millis, ms};

#[tokio::test(start_paused = true)]
async fn every_reader_gets_each_frame_as_it_arrives() {
    let start = Instant::now();
    let source = Source::new([Data(3), Pause(100), Data(5), Pause(100), Data(7), Pause(100)]);
    let tasks = create_reader_array::<3>(&create_layer(), source).await.map(|mut reader| {
        tokio::spawn(async move {
            let mut arrivals = Vec::new();
            while let Ok(data) = reader.read_frame().await {
                arrivals.push((data.len(), get_elapsed_millis(start)));
            }
            (arrivals, get_elapsed_millis(start))
        })
    });
    for actual in join_all(tasks).await {
        assert_eq!(actual.unwrap(), (vec![(3, 0), (5, 100), (7, 200)], 300));
    }
}

#[tokio::test]
async fn readers_hold_the_same_allocation() {
    for source in [Source::from_frames(2, KIB), Source::from_frames(1, KIB).with_length(KIB)] {
        let [mut a, mut b] = create_reader_array(&create_layer(), source).await;
        while let Ok(data) = a.read_frame().await {
            assert_eq!(b.read_frame().await.unwrap().as_ptr(), data.as_ptr());
        }
        assert_eq!(b.read_frame().await, Err(End::Eof));
    }
}

#[tokio::test]
async fn exact_size_hint_counts_down_to_the_end_of_stream() {
    for mut reader in
        create_reader_array::<3>(&create_layer(), Source::from_frames(3, 10).with_length(30)).await
    {
        for remaining in [30, 20, 10] {
            assert_eq!(reader.body.size_hint().exact(), Some(remaining));
            assert!(!reader.body.is_end_stream());
            reader.read_frame().await.unwrap();
        }
        assert_eq!(reader.body.size_hint().exact(), Some(0));
        assert!(reader.body.is_end_stream());
    }
}

#[tokio::test]
async fn size_hint_is_the_same_for_a_follower_that_wakes_after_the_body_has_ended() {
    let sources = [
        (Source::from_frames(1, 10).with_length(10), Some(10), End::Eof),
        (Source::from_frames(1, 10), None, End::Eof),
        (Source::new([Data(10), Trailers]), None, End::Trailers),
    ];
    for (source, exact, end) in sources {
        for caller in start_callers(&create_layer(), source, 2).await {
            let mut reader = caller.await;
            assert_eq!(reader.body.size_hint().exact(), exact);
            assert_eq!(reader.read_to_end().await, (10, end));
        }
    }
}

#[tokio::test]
async fn empty_body_has_ended_for_everyone() {
    for reader in create_readers(&create_layer(), Full::new(Bytes::new()), 3).await {
        assert!(reader.body.is_end_stream());
        assert_eq!(reader.body.size_hint().exact(), Some(0));
    }
}

#[tokio::test]
async fn followers_get_the_trailers_without_the_leaders_request_id() {
    for frames in 0..3 {
        let source = Source::new((0..frames).map(|_| Data(10)).chain([Trailers]));
        for (index, caller) in
            start_callers(&create_layer(), source, 3).await.into_iter().enumerate()
        {
            let body = caller.await.body.collect().await.unwrap();
            let trailers = body.trailers().unwrap();
            assert_eq!(trailers["checksum"], (frames * 10).to_string());
            assert_eq!(trailers.contains_key("x-request-id"), index == 0);
        }
    }
}

#[tokio::test]
async fn every_reader_gets_the_frames_and_then_the_error_permanently() {
    for mut reader in
        create_reader_array::<3>(&create_layer(), Source::new([Data(4), Data(6), Error])).await
    {
        assert_eq!(reader.read_to_end().await, (10, End::Error));
        assert!(!reader.body.is_end_stream());
        assert_eq!(reader.read_frame().await, Err(End::Error));
    }
}

#[tokio::test]
async fn empty_frames_end_nothing() {
    let source = Source::new([Data(0), Data(4), Data(0), Data(0), Data(6), Data(0), Trailers]);
    for mut reader in create_reader_array::<2>(&create_layer(), source).await {
        assert_eq!(reader.read_to_end().await, (10, End::Trailers));
    }
}

#[tokio::test]
async fn lone_reader_gets_the_inner_body_with_its_own_error() {
    let layer = create_layer();
    let [mut reader] = create_reader_array(&layer, Source::new([Data(4), Error])).await;
    reader.read_frame().await.unwrap();
    assert_eq!(get_buffered_bytes(&layer.handle()), [0, 0]);
    assert!(reader.body.frame().await.unwrap().unwrap_err().is::<std::io::Error>());
}

#[tokio::test]
async fn panic_of_the_source_unwinds_in_the_leader_and_fails_the_followers() {
    let layer = create_layer();
    let [mut leader, mut b, mut c] =
        create_reader_array(&layer, Source::new([Data(4), Panic])).await;
    assert_eq!(b.read_to_end().await, (4, End::Panic));
    let payload = AssertUnwindSafe(leader.read_to_end()).catch_unwind().await.unwrap_err();
    assert_eq!(payload.downcast_ref(), Some(&"the source panics"));
    assert_eq!(c.read_to_end().await, (4, End::Panic));

    for mut reader in create_reader_array::<2>(&layer, Source::from_frames(1, 4)).await {
        assert_eq!(reader.read_to_end().await, (4, End::Eof));
    }
}

#[tokio::test(start_paused = true)]
async fn source_is_read_no_faster_than_the_fastest_reader() {
    let source = Source::create_endless(10);
    let probe = source.create_probe();
    let [mut a, mut b] = create_reader_array(&create_layer(), source).await;
    sleep(ms(1000)).await;
    assert_eq!(probe.get_produced_bytes(), 0);
    a.read_to(30).await;
    b.read_to(20).await;
    sleep(ms(1000)).await;
    assert_eq!(probe.get_produced_bytes(), 30);
}

#[tokio::test]
async fn source_outlives_the_leader_and_is_dropped_with_the_last_reader() {
    let (layer, source) = (create_layer(), Source::create_endless(10));
    let probe = source.create_probe();
    let [leader, mut b, c] = create_reader_array(&layer, source).await;
    drop(leader);
    b.read_to(100).await;
    drop(b);
    assert!(!probe.is_dropped());
    assert!(get_buffered_bytes(&layer.handle())[0] >= 100);
    drop(c);
    assert!(probe.is_dropped());
    assert_eq!(get_buffered_bytes(&layer.handle()), [0, 0]);
}

#[tokio::test]
async fn follower_gets_the_start_though_the_leader_has_read_and_been_dropped() {
    let mut callers = start_callers(&create_layer(), Source::from_frames(5, 10), 2).await;
    callers.remove(0).await.read_to(20).await;
    assert_eq!(callers.remove(0).await.read_to_end().await, (50, End::Eof));
}

#[tokio::test(start_paused = true)]
async fn reader_that_polled_the_source_and_is_never_polled_again_delays_no_other_reader() {
    let start = Instant::now();
    let [mut a, mut b] =
        create_reader_array(&create_layer(), Source::new([Pause(100), Data(4)])).await;
    let mut unpolled = pin!(a.read_frame());
    assert!(poll!(&mut unpolled).is_pending());
    let other = timeout(ms(1000), tokio::spawn(async move { b.read_to_end().await }));
    assert_eq!(other.await.unwrap().unwrap(), (4, End::Eof));
    assert_eq!(get_elapsed_millis(start), 100);
}

#[tokio::test(start_paused = true)]
async fn waiting_readers_are_not_woken_without_new_data() {
    let [mut a, mut b] =
        create_reader_array(&create_layer(), Source::new([Pause(60_000), Data(4)])).await;
    let mut waiting = [a.read_frame(), b.read_frame()].map(tokio_test::task::spawn);
    assert!(waiting.iter_mut().all(|reader| reader.poll().is_pending()));
    sleep(ms(59_000)).await;
    assert!(waiting.iter().all(|reader| !reader.is_woken()));
    sleep(ms(2000)).await;
    assert!(waiting.iter_mut().all(|reader| reader.is_woken() && reader.poll().is_ready()));
}
