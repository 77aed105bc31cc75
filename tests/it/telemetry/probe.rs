//! Reads every exporter that the features allow, so that one assertion holds for them all.

use std::collections::BTreeMap;

use tower_coalesce::{Bypass, Counter, Gauge, Handle, NearMiss, Unshared};

/// One series, under its name in Prometheus.
#[derive(Debug)]
pub(super) struct Series {
    pub(super) name: String,
    pub(super) labels: BTreeMap<String, String>,
    pub(super) value: f64,
}

pub(super) struct Probe {
    #[cfg(feature = "metrics")]
    pub(super) prometheus: super::prometheus::Prometheus,
    #[cfg(feature = "opentelemetry")]
    pub(super) collector: super::opentelemetry::Collector,
}

/// Sets the exporters of `$probe` on a layer or group.
macro_rules! with_exporters {
    ($probe:expr, $layer:expr) => {{
        let (_probe, layer) = (&$probe, $layer);
        #[cfg(feature = "metrics")]
        let layer = layer.metrics();
        #[cfg(feature = "opentelemetry")]
        let layer = layer.opentelemetry(&_probe.collector.create_meter());
        layer
    }};
}
pub(super) use with_exporters;

impl Probe {
    pub(super) fn new() -> Self {
        Self {
            #[cfg(feature = "metrics")]
            prometheus: super::prometheus::Prometheus::install_recorder(),
            #[cfg(feature = "opentelemetry")]
            collector: super::opentelemetry::Collector::new(),
        }
    }

    /// Each exporter's name and output.
    pub(super) fn scrape_all(&self) -> Vec<(&'static str, Vec<Series>)> {
        vec![
            #[cfg(feature = "metrics")]
            ("Prometheus", self.prometheus.scrape_series()),
            #[cfg(feature = "opentelemetry")]
            ("OpenTelemetry", self.collector.scrape_series()),
        ]
    }

    /// Asserts that there are series with this name and these labels, and that their sum is `sum`.
    #[track_caller]
    pub(super) fn assert_sum(&self, name: &str, labels: &[(&str, &str)], sum: f64) {
        let has_labels = |series: &&Series| {
            labels.iter().all(|&(key, value)| series.labels.get(key).is_some_and(|it| it == value))
        };
        for (exporter, scrape) in self.scrape_all() {
            let actual = scrape.iter().filter(|series| series.name == name).filter(has_labels);
            let actual = actual.map(|series| series.value).reduce(|a, b| a + b);
            let is_equal = actual.is_some_and(|actual| (actual - sum).abs() < 1e-9);
            assert!(is_equal, "{exporter}: {name} {labels:?} is {actual:?}, expected {sum}");
        }
    }

    /// Asserts the value of `metric` in the snapshot and in every exporter.
    #[track_caller]
    pub(super) fn assert_value<K>(
        &self,
        layer: &str,
        handle: &Handle<K>,
        metric: SeriesId,
        value: u64,
    ) {
        let snapshot = handle.snapshot();
        let (actual, name, reason) = match metric {
            SeriesId::Count(it) => (snapshot.count(it), format!("{}_total", it.label()), None),
            SeriesId::GaugeValue(it) => (snapshot.gauge(it), it.label().into(), None),
            SeriesId::Bypassed(reason) => {
                (snapshot.bypassed(reason), "bypassed_total".into(), Some(reason.label()))
            }
            SeriesId::NearMiss(reason) => {
                (snapshot.near_misses(reason), "near_misses_total".into(), Some(reason.label()))
            }
            SeriesId::Unshared(reason) => {
                (snapshot.unshared(reason), "unshared_total".into(), Some(reason.label()))
            }
        };
        assert_eq!(actual, value, "{metric:?} in the snapshot of {layer}");
        let mut labels = vec![("layer", layer)];
        labels.extend(reason.map(|reason| ("reason", reason)));
        self.assert_sum(&format!("coalesce_{name}"), &labels, value as f64);
    }
}

#[derive(Clone, Copy, Debug)]
pub(super) enum SeriesId {
    Count(Counter),
    GaugeValue(Gauge),
    Bypassed(Bypass),
    Unshared(Unshared),
    NearMiss(NearMiss),
}
