//! Files and schemas that are old, new, damaged or someone else's.

use std::{fs, os::unix::fs::PermissionsExt};

use tonic::Code;
use yagpcc_proto::{
    QueryKey, QueryStatus,
    ext::v1::{GetQuerySlicesRequest, HistoryFilter, ListQueriesRequest},
};
use yagpcc_tests::{Agent, Launch, Postgres, eventually};

use super::{calls, list, start, wait_for, with_text};
use crate::{
    rig::{Described, Figures, Rig, printed},
    turns::together,
};

const VERSION_1: &[u8] = include_bytes!("../../history/version-1.db");

const VERSION_2: &[u8] = include_bytes!("../../history/version-2.db");

fn start_on(bytes: &[u8], launch: Launch) -> (Agent, std::path::PathBuf) {
    let path = launch.home().join("given.db");
    fs::write(&path, bytes).unwrap();
    (launch.with("--history", &path).with("--history-retention", "200y").start(), path)
}

#[test]
fn a_file_of_version_1_opens_whole() {
    let (agent, path) = start_on(VERSION_1, Launch::watching([], "--collector procfs"));
    eventually("it to be upgraded", || {
        agent.call(agent.history().list_queries(ListQueriesRequest::default())).ok()
    });
    let join = list(&agent, with_text("join"), "").remove(0);
    let (whole, request) = (
        agent.query(join.key()).unwrap(),
        GetQuerySlicesRequest { query_key: join.query_key, slice_ids: Vec::new() },
    );
    let parts: Vec<_> = whole
        .segment_query_metrics
        .iter()
        .map(|it| (it.segment_key.unwrap().segindex, &*it.hostname))
        .collect();
    assert_eq!(
        (join.text(), join.rows(), &parts[..]),
        (
            "select count(*) from t a join t b on a.s = b.s",
            1,
            &[(-1, "localhost"), (0, "localhost"), (1, "localhost")][..]
        )
    );
    assert!(
        (whole.segment_query_metrics.iter().map(|it| it.segment_metrics.cpu()).sum::<f64>() - join.cpu())
            .abs()
            < 1e-6
            && join.cpu() > 0.1
    );
    assert!(
        agent.call(agent.ext().get_query_slices(request)).unwrap().slices.len() >= 7 && join.skew.is_some()
    );
    let failed = list(
        &agent,
        HistoryFilter { statuses: vec![QueryStatus::Error.into()], ..HistoryFilter::default() },
        "",
    )
    .remove(0);
    assert_eq!((&*failed.message, calls(&agent, "where n = $1")), ("division by zero", 10));
    assert!(printed(&agent.cli(&["history", "sessions", "--since", "2026-01-01"])).unwrap().contains("psql"));
    eventually("it to be made private", || {
        (path.metadata().unwrap().permissions().mode() & 0o777 == 0o600).then_some(())
    });
}

#[test]
fn a_file_of_version_2_opens_whole() {
    let (agent, _) = start_on(VERSION_2, Launch::watching([], "--collector procfs"));
    let costliest = eventually("it to be upgraded", || {
        let request = ListQueriesRequest {
            filter: Some(with_text("")),
            order_by: "cpu".into(),
            ..ListQueriesRequest::default()
        };
        agent.call(agent.history().list_queries(request)).ok()
    });
    let whole = agent.query(costliest.queries[0].key()).unwrap().query_stat.unwrap();
    assert_eq!((whole.text(), whole.rows()), ("select count(*) from generate_series(1, 8000000);", 1));
    assert!(whole.info().plan_text.contains("Function Scan") && whole.time_breakdown.is_some(), "{whole:?}");
    assert_eq!(calls(&agent, "as short"), 10);
}

#[test]
fn a_newer_damaged_or_foreign_file_is_left_untouched_and_monitoring_goes_on() {
    let (_turn, server) = (together(), Postgres::start(15, &[]));
    let changed =
        |place: usize, bytes: &[u8]| [&VERSION_1[..place], bytes, &VERSION_1[place + bytes.len()..]].concat();
    for (bytes, cause) in [
        (changed(60, &[0, 0, 0, 99]), "has history of version 99"),
        (changed(68, b"ELSE"), "is not this agent's history"),
        (changed(VERSION_1.len() - 8192, &[0xff; 4096]), "is damaged"),
        (VERSION_1[..VERSION_1.len() / 2].to_vec(), "is damaged"),
        (b"some notes".repeat(100), "is damaged"),
    ] {
        let (agent, path) = start_on(&bytes, Launch::new(&server, "--collector procfs"));
        eventually(cause, || {
            (agent.history_status().error.contains(cause) && agent.log().contains(cause)).then_some(())
        });
        let mut client = server.connect();
        client.start("select pg_sleep(60)");
        eventually("the live statement", || agent.session(client.pid)?.running_queries_stack.pop());
        assert_eq!(
            agent.call(agent.history().list_queries(ListQueriesRequest::default())).unwrap_err().code(),
            Code::FailedPrecondition
        );
        assert_eq!(agent.query(QueryKey { tmid: 1, ssid: 1, ccnt: 1 }).unwrap_err().code(), Code::NotFound);
        let _files = agent.stop(nix::sys::signal::Signal::SIGTERM);
        assert!(fs::read(path).unwrap() == bytes, "{cause}");
    }
}

#[test]
fn a_newer_schema_is_left_untouched() {
    let (_turn, warehouse) = (together(), Postgres::start(15, &[]));
    let mut admin = warehouse.connect();
    admin.run("create schema later; create table later.yagpcc_schema as select 99::int8 as version");
    let agent = Launch::watching([], "--collector procfs --history-schema Later")
        .with("--history", warehouse.url())
        .start();
    assert!(
        eventually("the refusal", || printed(&agent.cli(&["history"])).err())
            .contains("has history of version 99")
    );
    assert_eq!(
        admin.value::<u32>("select count(*) from pg_tables where schemaname in ('later', 'yagpcc')"),
        1
    );
}

#[test]
fn files_are_private_and_off_makes_none() {
    let _turn = together();
    let modes = |rig: &Rig| {
        let files = fs::read_dir(rig.agent.launch.state())
            .unwrap()
            .flatten()
            .filter(|it| it.file_name().to_string_lossy().starts_with("history"));
        files.map(|it| it.metadata().unwrap().permissions().mode() & 0o777).collect::<Vec<_>>()
    };
    let (on, off) = (start(None, ""), start(None, "--history OFF"));
    on.server.connect().run("alter role postgres password 'hunter2'; select pg_sleep(0.05)");
    wait_for(&on.agent, "pg_sleep", 1);
    assert_eq!((modes(&on), modes(&off), calls(&on.agent, "hunter2")), (vec![0o600; 3], vec![], 0));
    fs::remove_file(on.agent.launch.state().join("history.db")).unwrap();
    on.server.connect().run("select 1 as afresh");
    eventually("a new file", || {
        on.agent.history_status().error.is_empty().then(|| modes(&on)).filter(|modes| modes.len() == 3)
    });
    eventually("its first row", || {
        printed(&on.agent.cli(&["history"])).ok().filter(|it| it.contains("afresh"))
    });
    assert!(printed(&off.agent.cli(&["history"])).unwrap_err().contains("stores no history"));

    for (flags, cause) in [
        ("--history mysql://me:hunter2@localhost", "a postgres:// URL"),
        ("--history /", "is a directory"),
        ("--history /absent/history.db", "no directory that exists"),
        ("--history-max-size 5", "1MB at least"),
        ("--history-schema a;b", "a letter and then"),
    ] {
        let said = printed(&Launch::watching([], flags).subcommand("serve").output().unwrap()).unwrap_err();
        assert!(said.contains(cause) && !said.contains("hunter2"), "{said}");
    }
}

#[test]
fn a_retention_that_could_be_minutes_or_months_is_refused_before_anything_is_deleted() {
    let launch = Launch::watching([], "--collector procfs");
    let path = launch.home().join("given.db");
    let config = launch.home().join("yagpcc.yaml");
    fs::write(&path, VERSION_2).unwrap();
    fs::write(&config, "history_retention: 6m\n").unwrap();
    let launch = launch.with("--history", &path);
    let mut from_variable = launch.clone();
    from_variable.environment.push(("YAGPCC_HISTORY_RETENTION".into(), "6m".into()));

    for (launch, advice) in [
        (launch.clone().with("--history-retention", "6m"), "write 6min or 6months"),
        (launch.clone().with("--history-retention", "6M"), "write 6min or 6months"),
        (launch.clone().with("--history-retention", "6ms"), "as in 6months"),
        (from_variable, "write 6min or 6months"),
        (launch.clone().with("--config", &config), "write 6min or 6months"),
        (launch.clone().with("--history-sessions-every", "1M"), "write 1min or 1months"),
    ] {
        // If the value were taken, this missing file would stop the agent for another reason.
        let launch = launch.with("--tls-ca", "absent.pem");
        let said = printed(&launch.subcommand("serve").output().unwrap()).unwrap_err();
        assert!(said.contains(advice), "{said}");
    }
    assert!(fs::read(path).unwrap() == VERSION_2);
}
