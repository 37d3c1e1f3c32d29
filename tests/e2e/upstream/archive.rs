//! The three archive files, against the keys that upstream's have.

use std::{collections::BTreeSet, fs};

use nix::sys::signal::Signal;
use serde_json::{Value, json};
use yagpcc_proto::QueryKey;
use yagpcc_tests::{Launch, Postgres, eventually, extension::Process};

use super::{KEY, alone, send, stat_when};
use crate::turns::together;

fn lines(launch: &Launch, name: &str) -> Vec<Value> {
    let text = fs::read_to_string(launch.home().join(name)).unwrap_or_default();
    text.split_inclusive('\n')
        .filter(|line| line.ends_with('\n'))
        .map(|line| serde_json::from_str(line).unwrap())
        .collect()
}

#[track_caller]
fn assert_keys(object: &Value, expected: &str) {
    assert_eq!(
        object.as_object().unwrap().keys().map(|it| &**it).collect::<BTreeSet<_>>(),
        expected.split_whitespace().collect()
    );
}

#[test]
fn a_real_servers_statements_and_sessions_are_written_once_in_upstreams_shape() {
    let _turn = together();
    let server = Postgres::start(15, &[]);
    let mut launch = Launch::new(&server, "--config a.yaml --collector lean");
    launch.environment.push(("TZ".into(), "XXX-3".into()));
    let file = "cluster_id: c1\narch_config:\nminimum_query_duration_sec: 1\nshort_agg_interval: 1000h\nsession_send_metric_interval: 1s\nsegment_get_timeout_sec: 0.5";
    fs::write(launch.home().join("a.yaml"), file).unwrap();
    let (agent, mut client) = (launch.start(), server.connect());
    (0..50).for_each(|n| _ = client.run(&format!("select {n}")));
    client.run("select pg_sleep(0.15)");
    client.run("select pg_sleep(1)");
    client.start("select 1 / 0");
    client.receive();
    let oids: Vec<i64> =
        client.run("select datid, usesysid from pg_stat_activity where pid = pg_backend_pid()").rows[0]
            .iter()
            .map(|it| it.parse().unwrap())
            .collect();

    let precise =
        eventually("two lines", || Some(lines(&agent.launch, "queries.json")).filter(|it| it.len() == 2));
    let (long, info) = (&precise[0], &precise[0]["queryInfo"]);
    assert_keys(
        long,
        "clusterId hostname collectTime queryKey queryInfo statKind queryStatus startTime endTime completed totalQueryMetrics \
        aggregatedMetrics blockedBySessId waitMode lockedItem lockedMode sessionState message slices",
    );
    assert_keys(
        info,
        "generator queryId planId queryText planText templateQueryText templatePlanText userName databaseName rsgname analyzeText submitTime startTime endTime",
    );
    assert_eq!(
        [
            &long["clusterId"],
            &long["statKind"],
            &long["slices"],
            &long["queryKey"]["ssid"],
            &info["queryText"]
        ],
        [&json!("c1"), &json!("SK_PRECISE"), &json!("1"), &json!(client.pid), &json!("select pg_sleep(1)")]
    );
    let ended = long["endTime"].as_str().unwrap();
    assert!(long["collectTime"] == ended && ended.len() == 25 && ended.ends_with("+03:00"), "{long}");
    assert!(
        client.value::<String>(&format!(
            "select '{ended}' = date_trunc('second', '{}'::timestamptz)",
            info["endTime"].as_str().unwrap()
        )) == "t"
    );
    assert_eq!(
        [&precise[1]["queryStatus"], &precise[1]["message"]],
        ["QUERY_STATUS_ERROR", "division by zero"]
    );

    let session = eventually("a session's line", || {
        lines(&agent.launch, "sessions.json").pop().filter(|it| it["GpStatInfo"]["DatID"] != 0)
    });
    assert_keys(
        &session,
        "CollectTime ClusterID Hostname RunningQueryStatus GpStatInfo RunningQuery RunningQueryInfo TotalGPMetrics \
        LongRunningGPMetrics QueryGPMetrics RunningQueryLevel RunningQuerySlices AggregatedMetrics",
    );
    assert_eq!(
        ["DatID", "UsesysID", "Pid"].map(|key| session["GpStatInfo"][key].as_i64().unwrap()),
        [oids[0], oids[1], client.pid.into()]
    );
    assert!(
        session["CollectTime"].as_str().unwrap().len() == 35
            && session["TotalGPMetrics"]["systemStat"]["rss"].is_u64(),
        "{session}"
    );

    let launch = agent.stop(Signal::SIGTERM);
    let (all, segments) = (lines(&launch, "queries.json"), lines(&launch, "segments.json"));
    let sum = |template: &str| {
        let found: Vec<_> =
            all[2..].iter().filter(|it| it["queryInfo"]["templateQueryText"] == template).collect();
        assert!(found.len() == 1 && found[0]["statKind"] == "SK_AGGREGATED", "{all:?}");
        (found[0]["aggregatedMetrics"]["calls"].clone(), found[0]["queryKey"]["ssid"].clone())
    };
    assert_eq!(
        [sum("select $1"), sum("select pg_sleep($1)")],
        [(json!("50"), json!(0)), (json!("1"), json!(client.pid))]
    );
    assert_keys(
        &segments[0],
        "clusterId hostname collectTime segmentKey queryStatus startTime endTime segmentMetrics queryKey queryInfo",
    );
    assert!(
        segments.len() == 2
            && segments[0]["queryInfo"]["queryText"] == ""
            && segments[0]["queryInfo"]["queryId"] == info["queryId"]
    );
    assert!(lines(&launch, "sessions.json").iter().all(|it| it["GpStatInfo"]["Pid"] == client.pid));
}

#[test]
fn a_line_has_the_segments_that_reported_late_and_a_full_file_is_rotated() {
    let _turn = together();
    let agent = alone(
        "--archive-queries q --archive-segments s --archive-min-duration 200ms --archive-delay 1h --archive-max-size 10",
    );
    fs::write(agent.launch.home().join("q"), "{\"earlier\": true}\n").unwrap();
    let long = Process::backend(KEY, "select 'long'");
    let short = Process { key: QueryKey { ccnt: 4, ..KEY }, elapsed: long.elapsed / 25, ..long.clone() };
    send(
        &agent,
        [long.clone(), short.clone(), long.executor(0, 1, 4), short.executor(1, 1, 6)]
            .map(|it| it.events())
            .as_flattened(),
    );
    let unfinished = Process { key: QueryKey { ccnt: 6, ..KEY }, ..long };
    send(&agent, &unfinished.events()[..2]);
    stat_when(&agent, unfinished.key, |_| true);

    let launch = agent.stop(Signal::SIGTERM);
    let read = |name, metrics: &str| -> Vec<_> {
        lines(&launch, name).iter().map(|it| it[metrics]["systemStat"]["rchar"].clone()).collect()
    };
    assert_eq!(read("q", "totalQueryMetrics"), ["6000", "8000"]);
    assert_eq!(read("s", "segmentMetrics"), ["2000", "4000"]);
    assert_eq!(lines(&launch, "q.1"), [json!({"earlier": true})]);
}
