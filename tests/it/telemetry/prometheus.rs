//! The Prometheus exporter, and a reader of its text.

use std::collections::BTreeMap;

use metrics::LocalRecorderGuard;
use metrics_exporter_prometheus::{PrometheusBuilder, PrometheusHandle};
use tower_coalesce::Group;

use super::probe::Series;

pub(super) struct Prometheus {
    handle: PrometheusHandle,
    _installed: LocalRecorderGuard<'static>,
}

impl Prometheus {
    /// Installs a recorder on this thread.
    pub(super) fn install_recorder() -> Self {
        Self::install_from(PrometheusBuilder::new())
    }

    fn install_from(builder: PrometheusBuilder) -> Self {
        let recorder = builder.set_buckets(&[0.0, 1.0, 10.0]).unwrap().build_recorder();
        let recorder = Box::leak(Box::new(recorder));
        Self {
            handle: recorder.handle(),
            _installed: metrics::set_default_local_recorder(recorder),
        }
    }

    pub(super) fn scrape_series(&self) -> Vec<Series> {
        let text = self.handle.render();
        text.lines().filter(|line| !line.is_empty() && !line.starts_with('#')).map(parse).collect()
    }
}

fn parse(line: &str) -> Series {
    let (name, mut rest) = line.split_once('{').expect("every series has labels");
    let mut labels = BTreeMap::new();
    while let Some((key, quoted)) = rest.trim_start_matches(',').split_once("=\"") {
        let (mut characters, mut value) = (quoted.chars(), String::new());
        loop {
            value.push(match characters.next().expect("the quote is closed") {
                '"' => break,
                '\\' => characters.next().map(|it| if it == 'n' { '\n' } else { it }).unwrap(),
                plain => plain,
            });
        }
        labels.insert(key.to_owned(), value);
        rest = characters.as_str();
    }
    Series { name: name.into(), labels, value: rest.strip_prefix("} ").unwrap().parse().unwrap() }
}

async fn send_request(group: &Group<(), (), ()>) {
    group.run((), async || Ok(())).await.unwrap();
}

#[tokio::test]
async fn a_recorder_may_be_installed_after_the_layer_is_built() {
    let group = Group::new().metrics();
    let prometheus = Prometheus::install_recorder();
    send_request(&group).await;
    let text = prometheus.handle.render();
    assert!(
        text.contains("coalesce_requests_total{layer=\"default\",class=\"none\"} 1\n"),
        "{text}"
    );
}

#[tokio::test]
async fn help_and_types_are_the_same_when_the_recorder_adds_suffixes() {
    for adds_suffixes in [false, true] {
        let prometheus = Prometheus::install_from(
            PrometheusBuilder::new().with_recommended_naming(adds_suffixes),
        );
        send_request(&Group::new().metrics()).await;
        let text = prometheus.handle.render();
        assert_eq!(text.matches("# HELP").count(), text.matches("# TYPE").count());
        for line in [
            "# HELP coalesce_requests_total Requests that reached the layer.\n",
            "# TYPE coalesce_requests_total counter\n",
            "# TYPE coalesce_flights gauge\n",
            "# TYPE coalesce_buffered_bytes gauge\n",
            "# TYPE coalesce_wait_duration_seconds histogram\n",
            "# TYPE coalesce_waiters_per_flight histogram\n",
        ] {
            assert!(text.contains(line), "no {line} in {text}");
        }
    }
}
