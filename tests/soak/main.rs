//! Runs the example proxy for a long time, between clients and an origin that both fail and stall.

mod client;
mod origin;
mod proxy;
mod stalls;
mod tiny_frames;

use std::{env, sync::atomic::Ordering::Relaxed, time::Duration};

use futures_util::future::try_join_all;
use tokio::time::{Instant, sleep};

use self::{
    client::Client,
    proxy::{Proxy, Usage},
};

const SAMPLE_COUNT: usize = 180;
const MIB: u64 = 1 << 20;

/// The memory that no gauge counts, for each client: hyper's buffers on both sides of the proxy.
const CONNECTION_BYTES: u64 = MIB;

/// The capacity of the proxy's cache, which no gauge counts either.
const CACHE_BYTES: u64 = 256 * MIB;

fn read_setting(name: &str, default: u64) -> u64 {
    env::var(name).map_or(default, |value| {
        value.parse().unwrap_or_else(|_| panic!("{name} must be an integer, but is {value:?}"))
    })
}

#[tokio::test]
#[ignore = "takes ten minutes: run scripts/soak"]
async fn the_proxy_stays_correct_and_its_resources_stay_bounded() {
    let duration = Duration::from_secs(read_setting("SOAK_SECONDS", 600));
    let client_count = read_setting("SOAK_CLIENTS", 100);
    let (origin_address, origin) = origin::start_origin().await;
    let proxy = Proxy::start(origin_address).await;

    let end = Instant::now() + duration;
    let clients = (0..client_count)
        .map(|index| tokio::spawn(Client::new(index, proxy.address).send_requests_until(end)));
    let stalls = tokio::spawn(stalls::run_scenarios_until(proxy.address, end));
    let sampling = async {
        let mut samples = Vec::new();
        for _ in 0..SAMPLE_COUNT {
            sleep(duration / SAMPLE_COUNT as u32).await;
            samples.push(proxy.read_usage().await);
        }
        Ok(samples)
    };
    let (_, (), samples) =
        tokio::try_join!(try_join_all(clients), stalls, sampling).expect("a client's check failed");
    sleep(Duration::from_secs(1)).await;
    assert_eq!(origin::count_stalled_calls(), 0, "stalled calls outlived their callers");
    origin.abort();
    sleep(Duration::from_secs(5)).await;
    let idle = proxy.read_usage().await;

    let [requests, complete, calls] =
        [&client::REQUEST_COUNT, &client::COMPLETE_RESPONSE_COUNT, &origin::CALL_COUNT]
            .map(|count| count.load(Relaxed));
    println!("{requests} requests, {complete} complete responses, {calls} origin calls; {idle:?}");
    assert!(complete > requests / 2 && calls < requests, "the load did not exercise the layer");
    let cache_bytes = if proxy.has_cache { CACHE_BYTES } else { 0 };
    let uncounted_bytes =
        proxy.initial_resident_bytes + (client_count + stalls::CLIENT_COUNT) * CONNECTION_BYTES;
    assert_resident_memory_matches_gauge(&samples, uncounted_bytes + cache_bytes);
    assert_no_growth("buffered KiB", &samples, |usage| usage.buffered_bytes >> 10);
    // The cache keeps expired entries until it is full, so only the limit above applies to it.
    if !proxy.has_cache {
        assert_no_growth("resident KiB", &samples, |usage| usage.resident_bytes >> 10);
    }
    assert_no_growth("descriptors", &samples, |usage| usage.descriptor_count);
    assert_no_growth("tasks", &samples, |usage| usage.task_count);
    assert_eq!([idle.flights, idle.waiters, idle.buffered_bytes, idle.spilled_bytes], [0; 4]);
    assert!(idle.task_count < 16 && idle.descriptor_count < 24, "leaked resources: {idle:?}");
}

/// Compares peaks, because the allocator keeps freed memory resident.
fn assert_resident_memory_matches_gauge(samples: &[Usage], uncounted_bytes: u64) {
    let get_peak = |get_value: fn(&Usage) -> u64| samples.iter().map(get_value).max().unwrap();
    let resident = get_peak(|usage| usage.resident_bytes);
    let buffered = get_peak(|usage| usage.buffered_bytes);
    let spilled = get_peak(|usage| usage.spilled_bytes);
    let limit = 2 * buffered + uncounted_bytes;
    let peaks = [resident, limit, buffered, spilled].map(|bytes| bytes / MIB);
    println!("peak MiB resident, allowed, buffered and spilled: {peaks:?}");
    assert!(buffered > 8 * MIB && spilled > 0, "the stalled readers caused no backlog");
    assert!(resident <= limit, "resident memory exceeds twice the gauge");
}

/// The first quarter of the run is a warm-up. The median of the last may exceed that of the second
/// by 25%.
fn assert_no_growth(name: &str, samples: &[Usage], get_value: fn(&Usage) -> u64) {
    let medians: Vec<_> = (samples.chunks(SAMPLE_COUNT / 4))
        .map(|quarter| {
            let mut values: Vec<_> = quarter.iter().map(get_value).collect();
            values.sort_unstable();
            values[values.len() / 2]
        })
        .collect();
    println!("{name}, median of each quarter: {medians:?}");
    assert!(medians[3] <= medians[1] + medians[1] / 4, "{name} grew");
}
