//! OpenTelemetry's SDK with its in-memory exporter.

use opentelemetry::{
    KeyValue,
    metrics::{Meter, MeterProvider},
};
use opentelemetry_sdk::metrics::{
    Aggregation, InMemoryMetricExporter, Instrument, MeterProviderBuilder, SdkMeterProvider,
    Stream,
    data::{AggregatedMetrics, Metric, MetricData},
};
use tower_coalesce::Group;

use super::probe::Series;

pub(super) struct Collector {
    provider: SdkMeterProvider,
    exporter: InMemoryMetricExporter,
}

impl Collector {
    pub(super) fn new() -> Self {
        Self::from_builder(SdkMeterProvider::builder())
    }

    fn from_builder(builder: MeterProviderBuilder) -> Self {
        let exporter = InMemoryMetricExporter::default();
        let provider = builder.with_periodic_exporter(exporter.clone()).build();
        Self { provider, exporter }
    }

    pub(super) fn create_meter(&self) -> Meter {
        self.provider.meter("tests")
    }

    pub(super) fn map_metrics<T>(&self, read: impl Fn(&Metric) -> T) -> Vec<T> {
        self.exporter.reset();
        self.provider.force_flush().unwrap();
        let exports = self.exporter.get_finished_metrics().unwrap();
        let scopes = exports.last().into_iter().flat_map(|export| export.scope_metrics());
        scopes.flat_map(|scope| scope.metrics()).map(read).collect()
    }

    pub(super) fn scrape_series(&self) -> Vec<Series> {
        self.map_metrics(convert_to_prometheus).into_iter().flatten().collect()
    }
}

fn convert_to_prometheus(metric: &Metric) -> Vec<Series> {
    let unit = if metric.unit() == "s" { "_seconds" } else { "" };
    let series = |suffix, attributes: &mut dyn Iterator<Item = &KeyValue>, value| Series {
        name: format!("{}{unit}{suffix}", metric.name().replace('.', "_")),
        labels: attributes.map(|it| (it.key.to_string(), it.value.to_string())).collect(),
        value,
    };
    match metric.data() {
        AggregatedMetrics::U64(MetricData::Sum(sum)) if sum.is_monotonic() => (sum.data_points())
            .map(|point| series("_total", &mut point.attributes(), point.value() as f64))
            .collect(),
        AggregatedMetrics::I64(MetricData::Sum(sum)) if !sum.is_monotonic() => (sum.data_points())
            .map(|point| series("", &mut point.attributes(), point.value() as f64))
            .collect(),
        AggregatedMetrics::F64(MetricData::Histogram(histogram)) => (histogram.data_points())
            .flat_map(|point| {
                [("_sum", point.sum()), ("_count", point.count() as f64)]
                    .map(|(suffix, value)| series(suffix, &mut point.attributes(), value))
            })
            .collect(),
        other => panic!("{} is of an unexpected kind: {other:?}", metric.name()),
    }
}

#[tokio::test(start_paused = true)]
async fn instruments_have_units_descriptions_and_buckets_that_fit() {
    let collector = Collector::new();
    let group: Group<(), (), ()> = Group::new().opentelemetry(&collector.create_meter());
    let call = async || {
        tokio::time::sleep(std::time::Duration::from_millis(20)).await;
        Ok(())
    };
    group.run((), call).await.unwrap();

    let actual = collector.map_metrics(|metric| {
        assert!(!metric.description().is_empty(), "{} has no description", metric.name());
        let mut bucket = None;
        if let AggregatedMetrics::F64(MetricData::Histogram(histogram)) = metric.data() {
            let point = histogram.data_points().next().unwrap();
            bucket = point.bounds().zip(point.bucket_counts()).find(|it| it.1 == 1).map(|it| it.0);
        }
        (metric.name().to_owned(), metric.unit().to_owned(), bucket)
    });
    for (name, unit, bucket) in [
        ("coalesce.requests", "{count}", None),
        ("coalesce.buffered_bytes", "By", None),
        ("coalesce.call.duration", "s", Some(0.025)),
        ("coalesce.waiters_per_flight", "{count}", Some(0.0)),
    ] {
        assert!(actual.contains(&(name.into(), unit.into(), bucket)), "{name} in {actual:?}");
    }
}

fn get_request_count(collector: &Collector) -> f64 {
    let series = collector.scrape_series().into_iter();
    series.filter(|it| it.name == "coalesce_requests_total").map(|it| it.value).sum()
}

#[tokio::test]
async fn layers_with_one_name_add_up_at_every_collection_even_after_they_are_dropped() {
    let collector = Collector::new();
    let groups =
        [(); 2].map(|()| Group::<(), (), ()>::new().opentelemetry(&collector.create_meter()));
    let run_each = async || {
        for group in &groups {
            group.run((), async || Ok(())).await.unwrap();
        }
    };
    for expected in [2.0, 4.0, 6.0] {
        run_each().await;
        assert_eq!(get_request_count(&collector), expected);
    }
    run_each().await;
    drop(groups);
    assert_eq!(get_request_count(&collector), 8.0);
}

#[tokio::test]
async fn counter_is_exported_when_a_view_drops_every_other_instrument() {
    let keep_only_requests = |instrument: &Instrument| {
        let dropped = Stream::builder().with_aggregation(Aggregation::Drop).build().unwrap();
        (instrument.name() != "coalesce.requests").then_some(dropped)
    };
    let collector =
        Collector::from_builder(SdkMeterProvider::builder().with_view(keep_only_requests));
    let group = Group::<(), (), ()>::new().opentelemetry(&collector.create_meter());
    for expected in [1.0, 2.0] {
        group.run((), async || Ok(())).await.unwrap();
        assert_eq!(get_request_count(&collector), expected);
    }
}
