//! Traces of a real cluster, through the code that reads a live one. These need no Greenplum;
//! `cargo xtask record-traces` makes them, and the figures to expect from the server's own log.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex},
    time::Duration,
};

use yagpcc_model::{Level, Metric, MetricSet, QueryKey, Report, Statement};
use yagpcc_replay::replay;
use yagpcc_store::{QueryRecord, Store};
use yagpcc_tests::greenplum_log::tolerance;

fn reports(name: &str) -> Vec<Report> {
    let trace = read(&format!("{name}.trace"));
    let all = Arc::new(Mutex::new(Vec::new()));
    let sink = Arc::clone(&all);
    let major = if name.starts_with("greenplum-6") { "9.4" } else { "12" };
    replay(&trace, major, Box::new(move |reports, _| sink.lock().unwrap().append(reports))).unwrap();
    std::mem::take(&mut all.lock().unwrap())
}

fn read(name: &str) -> String {
    std::fs::read_to_string(format!("{}/traces/{name}", env!("CARGO_MANIFEST_DIR"))).unwrap()
}

fn precise(store: &Store, key: QueryKey) -> Arc<Statement> {
    let Some(QueryRecord::Precise(statement)) = store.query(key) else { panic!("no statement {key}") };
    statement.parent.map_or(statement, |parent| precise(store, key.session.query(parent)))
}

/// Returns how many figures were compared.
fn check(name: &str, level: Level, reports: Vec<Report>) -> usize {
    let mut store = Store::new(Duration::ZERO);
    let mut keys = HashMap::new();
    for report in reports {
        if let Report::Statement(statement) = &report {
            keys.insert(Arc::clone(&statement.sql.text), statement.key);
        }
        store.apply(report);
    }
    let mut statement = None;
    let mut compared = 0;
    for line in read(&format!("{name}.expected")).lines() {
        let words: Vec<_> = line.split('\t').collect();
        if let ["statement", sqlstate, text] = words[..] {
            let found = precise(&store, keys[text]);
            let ours = found.failure.as_ref().map_or("", |failure| &failure.sqlstate);
            assert_eq!((&*found.sql.text, ours, found.quality.level), (text, sqlstate, level));
            statement = Some(found);
            continue;
        }
        let statement = statement.as_ref().unwrap();
        match words[..] {
            ["count", key] => assert_eq!(precise(&store, key.parse().unwrap()).key, statement.key),
            ["cpu", nanos] => {
                let ours = statement.total()[Metric::Cpu];
                let theirs: u64 = nanos.parse().unwrap();
                assert!(
                    ours.abs_diff(theirs) < theirs * 3 / 100 + 3_000_000,
                    "{ours} ns for {line} of {}",
                    statement.sql.text
                );
            }
            ["logged", segment, slice, name, number] => {
                let metric = *Metric::ALL.iter().find(|metric| metric.name() == name).unwrap();
                if level == Level::Lean && MetricSet::NETWORK.contains(metric) {
                    assert!((statement.quality.missing | statement.quality.partial).contains(metric));
                    continue;
                }
                let cells = statement.slices_by(|segment, slice| (segment.index, slice));
                let ours = cells[&(segment.parse().unwrap(), slice.parse().unwrap())].metrics[metric];
                let logged = number.parse().unwrap();
                assert!(
                    ours.abs_diff(logged) <= tolerance(name, logged),
                    "{ours} for {line} of {}",
                    statement.sql.text
                );
            }
            _ => panic!("{line}"),
        }
        compared += 1;
    }
    compared
}

#[test]
fn recorded_statements_have_the_figures_that_the_server_logged() {
    for version in [6, 7] {
        for (level, at_least) in [(Level::Detail, 150), (Level::Lean, 20)] {
            let name = &format!("greenplum-{version}-{}", level.name());
            assert!(check(name, level, reports(name)) > at_least, "{name}");
        }
    }
}

#[test]
fn it_makes_no_difference_whether_segments_or_coordinator_report_first() {
    let names = ["greenplum-6-detail", "greenplum-7-detail"];
    for (name, segments_first) in names.into_iter().flat_map(|name| [(name, false), (name, true)]) {
        let mut reports = reports(name);
        reports.sort_by_key(|report| match report {
            Report::Servers(_) | Report::SessionOpened(..) => 0,
            Report::Slice(_) | Report::ExecutorJoined(_) | Report::ExecutorLeft(_) => 2,
            _ if segments_first => 3,
            _ => 1,
        });
        check(name, Level::Detail, reports);
    }
}
