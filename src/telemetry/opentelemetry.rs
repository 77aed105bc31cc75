//! The exporter for OpenTelemetry.
//!
//! The SDK looks up an instrument's attributes on every `add`. So counters and gauges accumulate in
//! an atomic, and are added when the SDK collects. Observable instruments would not do: the values
//! of two layers with one name would overwrite each other.

use std::sync::{
    Arc, Weak,
    atomic::{AtomicBool, AtomicI64, Ordering::Relaxed},
};

use opentelemetry::{KeyValue, metrics::Meter};

use super::{
    descriptor::{MetricDescriptor, MetricKind, Unit},
    exporter::{Exporter, Instrument, Label},
};
use crate::sync::Mutex;

pub(super) struct OpenTelemetryExporter {
    meter: Meter,
    batch: Arc<Batch>,
}

#[derive(Default)]
struct Batch {
    sums: Mutex<Vec<Weak<PendingSum>>>,
    /// Set at the first collection. A view can disable the callback, and then nothing is deferred.
    is_batching_enabled: AtomicBool,
}

/// The part of a counter or gauge that has not been added to its instrument. Dropping it flushes it.
struct PendingSum {
    amount: AtomicI64,
    add_to_instrument: Box<dyn Fn(i64) + Send + Sync>,
}

impl PendingSum {
    fn flush_amount(&self) {
        let amount = self.amount.swap(0, Relaxed);
        if amount != 0 {
            (self.add_to_instrument)(amount);
        }
    }
}

impl Drop for PendingSum {
    fn drop(&mut self) {
        self.flush_amount();
    }
}

impl OpenTelemetryExporter {
    pub(super) fn new(meter: &Meter) -> Self {
        let batch = Arc::<Batch>::default();
        let weak_batch = Arc::downgrade(&batch);
        // It observes nothing, so it is not exported. The SDK runs callbacks before it collects.
        let flush_sums = move |_: &dyn opentelemetry::metrics::AsyncInstrument<u64>| {
            let Some(batch) = weak_batch.upgrade() else { return };
            batch.is_batching_enabled.store(true, Relaxed);
            batch.sums.lock().retain(|sum| sum.upgrade().map(|sum| sum.flush_amount()).is_some());
        };
        meter.u64_observable_gauge("coalesce.flush").with_callback(flush_sums).build();
        Self { meter: meter.clone(), batch }
    }

    fn create_sum(&self, add_to_instrument: impl Fn(i64) + Send + Sync + 'static) -> Instrument {
        add_to_instrument(0);
        let add_to_instrument = Box::new(add_to_instrument);
        let sum = Arc::new(PendingSum { amount: AtomicI64::new(0), add_to_instrument });
        self.batch.sums.lock().push(Arc::downgrade(&sum));
        let batch = self.batch.clone();
        Box::new(move |amount| match batch.is_batching_enabled.load(Relaxed) {
            true => _ = sum.amount.fetch_add(amount as i64, Relaxed),
            false => (sum.add_to_instrument)(amount as i64),
        })
    }
}

impl Exporter for OpenTelemetryExporter {
    fn create_instrument(&self, metric: MetricDescriptor, labels: &[Label]) -> Instrument {
        let name = format!("coalesce.{}", metric.name);
        let attributes: Box<[_]> =
            labels.iter().map(|(key, value)| KeyValue::new(*key, value.clone())).collect();
        let unit = match metric.unit {
            // Not `1`, which becomes the suffix `_ratio` on a gauge in Prometheus.
            Unit::Count => "{count}",
            Unit::Bytes => "By",
            Unit::Seconds => "s",
        };
        match metric.kind {
            MetricKind::Counter => {
                let counter = self.meter.u64_counter(name).with_description(metric.description);
                let counter = counter.with_unit(unit).build();
                self.create_sum(move |amount| counter.add(amount.cast_unsigned(), &attributes))
            }
            MetricKind::Gauge => {
                let gauge =
                    self.meter.i64_up_down_counter(name).with_description(metric.description);
                let gauge = gauge.with_unit(unit).build();
                self.create_sum(move |delta| gauge.add(delta, &attributes))
            }
            MetricKind::Histogram { buckets } => {
                let histogram = self.meter.f64_histogram(name).with_description(metric.description);
                let histogram = histogram.with_unit(unit).with_boundaries(buckets.into()).build();
                Box::new(move |value| histogram.record(value, &attributes))
            }
        }
    }
}
