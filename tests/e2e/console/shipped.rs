//! The dashboard and the alert rules in `contrib`, and how they fare on a real Prometheus.

use std::{collections::BTreeSet, fs, process::Command};

use regex::Regex;
use serde_json::Value;
use yagpcc_tests::{
    Agent, Client, Hook, Launch, eventually,
    prometheus::{Prometheus, Scrape, contrib},
    tools::promtool,
};

use crate::{
    rig::printed,
    rules::{webhook_line, with_file},
};

const PANELS_THAT_NEED_QUEUES: &[&str] = &["Queue lengths", "Longest wait in each queue"];
const METRICS_THAT_NEED_QUEUES: &[&str] = &["yagpcc_queue_length", "yagpcc_queue_longest_wait_seconds"];

const CASES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/prometheus/alerts.yml");

fn alerts() -> String {
    fs::read_to_string(contrib("prometheus-alerts.yml")).unwrap()
}

fn dashboard() -> Value {
    serde_json::from_slice(&fs::read(contrib("grafana-dashboard.json")).unwrap()).unwrap()
}

/// The first group of each match.
fn captures(pattern: &str, text: &str) -> BTreeSet<String> {
    Regex::new(pattern).unwrap().captures_iter(text).map(|found| found[1].to_owned()).collect()
}

/// Each panel's title with each of its queries.
fn panel_queries(dashboard: &Value) -> Vec<(&str, &str)> {
    let mut queries = Vec::new();
    for panel in dashboard["panels"].as_array().unwrap().iter().filter(|panel| panel["type"] != "row") {
        let title = panel["title"].as_str().unwrap();
        let targets = panel["targets"].as_array().unwrap();
        queries.extend(targets.iter().map(|target| (title, target["expr"].as_str().unwrap())));
    }
    queries
}

/// Starts a Prometheus with the shipped alerts, of which those that name a culprit hold from the first second or byte.
/// Its job has a name that neither file can know.
pub fn start_prometheus(agent: &Agent) -> Prometheus {
    let threshold = Regex::new(r"(expr: yagpcc_(longest|oldest|largest)_\w+ >) .*").unwrap();
    Prometheus::start(agent, "databases", &threshold.replace_all(&alerts(), "$1 0"))
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Queues {
    Absent,
    Present,
}

/// Gives an agent a rule and a webhook, without which the files' queries about those have nothing to find.
pub fn with_a_rule(launch: Launch, hook: &Hook) -> Launch {
    with_file(
        launch,
        &format!("{}rules: [{{name: slow, when: {{time: 1s}}, action: notify}}]", webhook_line(hook)),
    )
}

/// Checks that the agent serves every metric that the files name.
pub fn check_names(scrape: &Scrape, queues: Queues) {
    let served = captures(r"# TYPE (\w+) ", &scrape.0);
    for name in captures(r"(yagpcc_\w+?)(?:_bucket|_sum|_count)?\b", &format!("{}{}", alerts(), dashboard()))
    {
        let is_excused = queues == Queues::Absent && METRICS_THAT_NEED_QUEUES.contains(&&*name);
        assert!(is_excused || served.contains(&name), "{name} is not in {served:?}");
    }
}

/// Runs slow statements until Prometheus has seen a hit of that rule. It may have begun too late for the earlier ones.
pub fn show_a_hit(prometheus: &Prometheus, client: &mut Client) {
    eventually("the rule's hits to grow", || {
        let grown = prometheus.query("rate(yagpcc_rule_hits_total[5m]) > 0").pop();
        if grown.is_none() {
            client.run("select pg_sleep(2)");
        }
        grown
    });
}

/// Fills in the dashboard's variables as Grafana would, and waits until each query of each panel has data.
pub fn check_panels(prometheus: &Prometheus, queues: Queues) {
    let dashboard = dashboard();
    let variable = dashboard["templating"]["list"][1]["query"].as_str().unwrap();
    let metric = captures(r"^label_values\((\w+), instance\)$", variable).pop_first().unwrap();
    let instance = eventually("an instance", || prometheus.query(&metric).pop()).labels["instance"].clone();
    for (title, query) in panel_queries(&dashboard) {
        let query = query.replace("$instance", &instance).replace("$__rate_interval", "5m");
        let may_be_empty = queues == Queues::Absent && PANELS_THAT_NEED_QUEUES.contains(&title);
        eventually(&format!("data in the panel {title}, from {query}"), || {
            let has_data = prometheus.query(&query).iter().any(|sample| sample.value.is_finite());
            (has_data || may_be_empty).then_some(())
        });
    }
}

#[test]
fn every_alert_fires_and_has_a_near_miss() {
    printed(&Command::new(promtool()).args(["test", "rules", CASES]).output().unwrap()).unwrap();
    let cases = fs::read_to_string(CASES).unwrap();
    let is_whole = |case: &&str| case.contains("exp_labels") && case.contains("instance=\"near");
    let covered =
        cases.split("- name: ").filter(is_whole).flat_map(|case| captures(r"alertname: (\w+)", case));
    assert_eq!(covered.collect::<BTreeSet<_>>(), captures(r"- alert: (\w+)", &alerts()));
}

#[test]
fn the_dashboard_depends_on_no_installation() {
    let dashboard = dashboard();
    assert_eq!((&dashboard["id"], &dashboard["uid"]), (&Value::Null, &Value::Null));
    assert_eq!(captures(r#""uid":"(.*?)""#, &dashboard.to_string()), ["${datasource}".to_owned()].into());
    let selector = Regex::new(r"yagpcc_\w+(\{[^}]*\})?").unwrap();
    for (title, query) in panel_queries(&dashboard) {
        let is_for_one_agent =
            |found: &str| found.contains("instance=\"$instance\"") && !found.contains("job");
        assert!(selector.find_iter(query).all(|found| is_for_one_agent(found.as_str())), "{title}");
    }
    let panels = dashboard["panels"].as_array().unwrap();
    let ids: BTreeSet<_> = panels.iter().map(|panel| panel["id"].as_u64().unwrap()).collect();
    assert_eq!(ids.len(), panels.len());
    for panel in panels.iter().filter(|panel| panel["type"] != "row") {
        let has_unit = panel["fieldConfig"]["defaults"]["unit"].is_string();
        assert!(has_unit && panel["datasource"].is_object(), "{}", panel["title"]);
    }
}
