//! A statement's span has the work that other hosts report after the statement's end.

use std::{cell::LazyCell, thread, time::Duration};

use nix::sys::signal::Signal;
use serde_json::Value;
use yagpcc_proto::SessionState;
use yagpcc_tests::{Launch, otlp::OtlpReceiver, signal};

use super::{JOIN, cluster_tests, costs::used, figure, hosts::spread_with_master};
use crate::{
    rig::{Described, Level, assert_near},
    spans::{TRACE, parent, traced},
};

cluster_tests! {
    together [a_span_waits_for_every_segments_work]
    at_detail: Detail,
}

fn a_span_waits_for_every_segments_work(level: Level) {
    // The receiver starts only once the test is in the master's network namespace.
    let receiver = LazyCell::new(|| OtlpReceiver::start("grpc", 0, None));
    let exporting = |master: Launch| {
        master
            .with("--otlp-endpoint", format!("http://127.0.0.1:{}", receiver.port))
            .with("--otlp-protocol", "grpc")
    };
    let spread = spread_with_master(level, exporting, |segment, _| segment);
    let rig = &spread.rig;
    let mut client = rig.server.connect();
    let name = "SELECT big big";

    // One host reports nothing until well after the time that any span waits.
    let late_agent = spread.segments[1].pid();
    signal(late_agent, Signal::SIGSTOP);
    let [cpu_before, ..] = used(rig, client.session);
    client.run(&traced(JOIN, 1));
    let [cpu_after, ..] = used(rig, client.session);
    let has_ended = |session: &SessionState| {
        session
            .running_query_info
            .as_ref()
            .is_some_and(|info| info.query_text.starts_with(JOIN) && info.end_time.is_some())
    };
    let key = rig.session_when(&client, "its end", has_ended).key();
    let early = rig.stat(key);
    thread::sleep(Duration::from_secs(7));
    signal(late_agent, Signal::SIGCONT);

    let span = receiver.span(name);
    assert_eq!([&span.trace_id, &span.parent_id], [TRACE, &parent(1)]);
    assert_eq!(span.attributes["yagpcc.missing_hosts"], Value::Null);
    let cpu = span.cost("cpu_ns").unwrap();
    assert_near("CPU", cpu as f64 / 1e9, cpu_after - cpu_before, 0.05, 0.01);
    assert!(figure(early.total_query_metrics, "runningTimeSeconds") < cpu * 3 / 4, "{early:?}");
    let reference = spread.reference.query(key).unwrap().query_stat.unwrap().total_query_metrics;
    assert_eq!(span.cost("sent_total_bytes"), Some(figure(reference, "sent.total_bytes")));
    assert!(span.cost("sent_total_bytes") > Some(1 << 20), "{span:?}");

    client.run(&traced("do $$ begin perform count(*) from small; end $$", 2));
    let [outer, nested] = ["DO", "SELECT small"].map(|name| receiver.span(name));
    assert_eq!([&nested.trace_id, &nested.parent_id], [TRACE, &outer.span_id]);
    assert_eq!(receiver.spans().iter().filter(|span| span.name == name).count(), 1);
}
