//! What each exporter costs a request. Scraping and exporting are off the clock.

use std::sync::LazyLock;

use harness::Bench;
use http_bench::create_default_layer;
use metrics_exporter_prometheus::{PrometheusBuilder, PrometheusHandle};
use opentelemetry::metrics::MeterProvider;
use opentelemetry_sdk::metrics::{InMemoryMetricExporter, SdkMeterProvider};
use tower_coalesce::Group;
use values::contenders::create_generic_layer;

use crate::{
    SAMPLE_TIME,
    variants::{Generic, UNIT, Values, Variant, add_rows},
};

static PROMETHEUS: LazyLock<PrometheusHandle> = LazyLock::new(|| {
    let builder = PrometheusBuilder::new().set_buckets(&[0.001, 0.01, 0.1, 1.0, 10.0]).unwrap();
    builder.install_recorder().expect("no other recorder is installed")
});

/// The exporters of every interface. A macro, because the interfaces share no trait.
macro_rules! exporters {
    ($new:expr) => {{
        let prometheus = &*PROMETHEUS;
        let sink = InMemoryMetricExporter::default();
        let provider = SdkMeterProvider::builder().with_periodic_exporter(sink.clone()).build();
        vec![
            Variant::new("defaults", $new),
            Variant::new("Prometheus", $new.metrics())
                .after_sample(|| assert!(prometheus.render().contains("requests"))),
            Variant::new("OpenTelemetry", $new.opentelemetry(&provider.meter("bench")))
                .after_sample(move || flush_metrics(&provider, &sink)),
        ]
    }};
}

fn flush_metrics(provider: &SdkMeterProvider, sink: &InMemoryMetricExporter) {
    provider.force_flush().unwrap();
    assert!(!sink.get_finished_metrics().unwrap().is_empty());
    sink.reset();
}

pub fn run(bench: &mut Bench) {
    bench.add_table("Exporters", UNIT, SAMPLE_TIME, |table| {
        add_rows::<Values>(table, || exporters!(Group::new()));
        add_rows::<Generic>(table, || exporters!(create_generic_layer()));
        add_rows(table, || exporters!(create_default_layer()));
    });
}
