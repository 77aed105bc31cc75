//! What the HTTP layer costs when a response cannot be shared, or has to go through a file.

use std::time::{Duration, Instant};

use harness::{Bench, Entry, Goal, Role, TableRun, drive, wait::Wait};
use http_bench::{
    HttpLayer,
    backend::{Backend, ResponseShape},
    create_default_layer,
    requests::Requests,
    workloads::{Shape, Stack, Traffic, read_response},
};
use tower::Layer;
use tower_coalesce::Gauge;

use crate::SAMPLE_TIME;

const HERD_SIZE: usize = 1_000;
const MIB: usize = 1 << 20;

pub fn run(bench: &mut Bench) {
    let unit = "Nanoseconds for each request above the bare service, and the ratio to a shareable response";
    bench.add_table("Unshareable responses", unit, SAMPLE_TIME, add_unshareable_rows);

    let unit =
        "MiB a second of a 128 MiB body, when one reader starts only after the other has finished";
    bench.add_table("Spill", unit, Duration::ZERO, |table| {
        for (name, frame_size) in [("Frames of 16 KiB", 16 << 10), ("Frames of 1 MiB", MIB)] {
            let response_shape = ResponseShape {
                frame_size,
                frame_count: 128 * MIB / frame_size,
                ..ResponseShape::SMALL
            };
            table.add_row(name, Goal::Rate, || {
                vec![Entry::new("written and read back", Role::Subject, move |_| {
                    measure_spill(response_shape)
                })]
            });
        }
    });
}

fn add_unshareable_rows(table: &mut TableRun<'_>) {
    // Each row has the number of calls after which its key changes.
    let rows = [
        ("Alone", Shape::Alone, 256, usize::MAX),
        ("Herd of 1,000 on a key known to be unshareable", Shape::herd(HERD_SIZE), 1, usize::MAX),
        ("Herd of 1,000 on a new key", Shape::herd(HERD_SIZE), 1, HERD_SIZE),
    ];
    for (name, shape, paths, calls_for_each_key) in rows {
        let wrap = |backend: Backend| {
            let counter = backend.clone();
            HttpLayer::new(move |_| Some(counter.get_call_count() / calls_for_each_key))
                .layer(backend)
        };
        table.add_row(name, Goal::Cost, || {
            let shareable = Traffic::from(Requests::browser(paths));
            let response_shape = ResponseShape { cache_control: "private", ..ResponseShape::SMALL };
            let private = Traffic { response_shape, ..shareable.clone() };
            let shared =
                shareable.create_sampler(shape, |backend| create_default_layer().layer(backend));
            vec![
                Entry::new("bare", Role::Bare, shareable.create_bare_sampler(shape)),
                Entry::new("shareable", Role::Reference, shared),
                Entry::new(
                    "private",
                    Role::Subject,
                    private.create_sampler(shape.to_unshared(), wrap),
                ),
            ]
        });
    }
}

fn measure_spill(response_shape: ResponseShape) -> f64 {
    let (layer, backend) = (create_default_layer(), Backend::new(response_shape, Wait::GATE));
    let mut service = layer.layer(backend.clone());
    drive::create_runtime().block_on(async {
        let (requests, herd, mut responses) =
            (Requests::browser(1), drive::Herd::new(2), Vec::new());
        let sent = requests.cycle().map(|request| service.send(request));
        herd.start_calls(sent)
            .complete_calls(|_, response| responses.push(response.unwrap()))
            .await;
        assert_eq!(backend.get_call_count(), 1);

        let start = Instant::now();
        read_response(responses.remove(0), response_shape.get_size()).await;
        let spilled = layer.handle().snapshot().gauge(Gauge::SpilledBytes);
        assert!(
            spilled as usize > response_shape.get_size() / 2,
            "only {spilled} bytes went to a file"
        );
        read_response(responses.remove(0), response_shape.get_size()).await;
        (response_shape.get_size() / MIB) as f64 / start.elapsed().as_secs_f64()
    })
}
