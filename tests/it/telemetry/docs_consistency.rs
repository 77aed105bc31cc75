//! The operations page, the alert rules and the dashboard, compared with the exporters' output.

use std::collections::BTreeSet;

use http::Request;
use serde_json::Value;
use tower_coalesce::{Bypass, NearMiss, Unshared};

use super::{
    probe::{Probe, with_exporters},
    subjects::{HttpLayer, send_requests},
};

const PAGE: &str = include_str!("../../../docs/operations.md");
const RULES: &str = include_str!("../../../docs/alerts.yml");
const RULE_TESTS: &str = include_str!("../../../docs/alerts.test.yml");
const DASHBOARD: &str = include_str!("../../../docs/dashboard.json");

/// A probe that has seen every metric.
async fn create_probe_with_all_metrics() -> Probe {
    let probe = Probe::new();
    let layer = with_exporters!(probe, HttpLayer::new(|_| Some(())));
    send_requests(&layer, [Request::get("/"), Request::get("/")], &[("vary", "*")]).await;
    probe
}

fn find_identifiers(text: &str, prefix: &str) -> BTreeSet<String> {
    let words = text.split(|it: char| !it.is_alphanumeric() && !"_.".contains(it));
    let words = words.map(|word| word.trim_end_matches('.'));
    words.filter(|word| word.starts_with(prefix)).map(str::to_owned).collect()
}

fn get_series_names(probe: &Probe) -> BTreeSet<String> {
    probe.prometheus.scrape_series().into_iter().map(|series| series.name).collect()
}

/// The names without the suffixes of a histogram's series.
fn get_family_names(names: &BTreeSet<String>) -> BTreeSet<String> {
    let family = |name: &String| {
        let stem = ["_bucket", "_sum", "_count"].iter().find_map(|it| name.strip_suffix(it));
        stem.unwrap_or(name).to_owned()
    };
    names.iter().map(family).collect()
}

#[tokio::test(start_paused = true)]
async fn every_query_reads_series_that_the_exporter_emits() {
    let emitted = get_series_names(&create_probe_with_all_metrics().await);
    let blocks = PAGE.split("```promql").skip(1).map(|rest| rest.split("```").next().unwrap());
    for text in [RULES, RULE_TESTS, DASHBOARD].into_iter().chain(blocks) {
        let used = find_identifiers(text, "coalesce_");
        assert!(!used.is_empty(), "no metric in {text}");
        assert_eq!(used.difference(&emitted).collect::<Vec<_>>(), [""; 0]);
    }
}

#[tokio::test(start_paused = true)]
async fn the_page_lists_exactly_the_metrics_of_both_exporters() {
    let probe = create_probe_with_all_metrics().await;
    let rows: String = PAGE.lines().filter(|line| line.starts_with("| `coalesce_")).collect();
    let expected = get_family_names(&get_series_names(&probe));
    assert_eq!(find_identifiers(&rows, "coalesce_"), expected);
    assert_eq!(get_family_names(&find_identifiers(PAGE, "coalesce_")), expected);
    let instruments = probe.collector.map_metrics(|metric| metric.name().to_owned());
    let mut documented = find_identifiers(PAGE, "coalesce.");
    assert!(documented.remove("coalesce.flush"), "the gauge that exports nothing is undocumented");
    assert_eq!(documented, instruments.into_iter().collect());
}

#[test]
fn the_page_explains_every_reason_and_alert() {
    let reasons = Bypass::ALL.iter().map(|it| it.label());
    let reasons = reasons.chain(Unshared::ALL.iter().map(|it| it.label()));
    let reasons = reasons.chain(NearMiss::ALL.iter().map(|it| it.label()));
    let alerts = RULES.lines().filter_map(|line| line.trim().strip_prefix("- alert: "));
    for name in reasons.chain(alerts) {
        assert!(PAGE.contains(&format!("\n| `{name}` |")), "the page has no row for {name}");
    }
}

#[test]
fn every_query_of_the_dashboard_follows_its_choice_of_layers() {
    let dashboard: Value = serde_json::from_str(DASHBOARD).unwrap();
    let panels = dashboard["panels"].as_array().unwrap();
    assert!(!panels.is_empty());
    for target in panels.iter().flat_map(|panel| panel["targets"].as_array().unwrap()) {
        let query = target["expr"].as_str().unwrap();
        let filters = query.matches(r#"layer=~"$layer""#).count();
        assert_eq!(query.matches("coalesce_").count(), filters, "{query}");
    }
}
