//! Floods of errors, the size limit, and rows that the database refuses.

use nix::sys::signal::Signal;
use yagpcc_proto::{
    QueryStatus,
    ext::v1::{GetSeriesRequest, GroupQueriesRequest, HistoryFilter, HistoryStatus},
};
use yagpcc_tests::{Client, Postgres, eventually};

use super::{groups, history_tests, list, start, wait_for, with_text};
use crate::rig::{Described, Rig, printed};

history_tests! { together [a_flood_is_counted_exactly_and_erases_no_slow_statement] }

/// Runs statements that fail, in portions that the agent's ring surely holds.
fn fail(rig: &Rig, client: &mut Client, statements: impl Iterator<Item = String>) {
    for portion in statements.collect::<Vec<_>>().chunks(250) {
        let before = rig.agent.status().statements;
        for sql in portion {
            client.start(sql);
            assert!(client.receive().error.is_some(), "{sql}");
        }
        let expected = before + portion.len() as u64;
        eventually("the agent to catch up", || (rig.agent.status().statements >= expected).then_some(()));
    }
}

pub fn a_flood_is_counted_exactly_and_erases_no_slow_statement(warehouse: Option<&Postgres>) {
    // An empty day takes more room on Greenplum, with its larger pages on each segment.
    let is_greenplum = warehouse.is_some_and(|warehouse| !warehouse.segments.is_empty());
    let limit = if is_greenplum { "6MiB" } else { "1MiB" };
    let mut rig = start(warehouse, &format!("--history-max-size {limit}"));
    let mut client = rig.server.connect();
    client.run("select pg_sleep(0.15) as report");
    wait_for(&rig.agent, "as report", 1);

    fail(&rig, &mut client, (0..3000).map(|n| format!("select 'x{n}'::int as repeated")));
    wait_for(&rig.agent, "as repeated", 3000);
    let errors = HistoryFilter { statuses: vec![QueryStatus::Error.into()], ..with_text("as repeated") };
    let rows = list(&rig.agent, errors.clone(), "");
    assert!(
        rows.len() < 40 && rows.iter().any(|row| row.text() == "select 'x0'::int as repeated"),
        "{rows:?}"
    );
    assert!(
        rows.iter().all(|row| row.sqlstate == "22P02" && row.message.starts_with("invalid input syntax"))
    );
    assert_eq!(rows.iter().map(|row| row.aggregated_metrics.map_or(1, |all| all.calls)).sum::<i64>(), 3000);
    let series = GetSeriesRequest { filter: Some(errors), step: None };
    let points = rig.agent.call(rig.agent.history().get_series(series)).unwrap().points;
    assert_eq!(points.iter().map(|point| point.totals.as_ref().unwrap().failures).sum::<u64>(), 3000);
    let detail_since = |status: &HistoryStatus| status.coverage.unwrap().detail_since;
    assert_eq!(detail_since(&rig.agent.history_status()), None);

    // No two of these are alike, so they do reach the limit. A warehouse looks at its size at start.
    let count = if is_greenplum { 5000 } else { 2500 };
    fail(&rig, &mut client, (0..count).map(|n| format!("select missing_{n}")));
    rig.agent = rig.agent.stop(Signal::SIGTERM).start();
    let status = eventually("the size limit to be applied", || {
        Some(rig.agent.history_status())
            .filter(|status| detail_since(status).is_some() && status.bytes < status.max_bytes * 3 / 2)
    });
    assert!(status.error.is_empty(), "{status:?}");
    assert_eq!(list(&rig.agent, with_text("as report"), "").len(), 1);
    assert!(list(&rig.agent, with_text("select missing_"), "").len() < count / 2);
    // What has been deleted is still in the totals.
    let by_user = GroupQueriesRequest { dimensions: vec!["user".into()], ..GroupQueriesRequest::default() };
    let totals = groups(&rig.agent, by_user).remove(0).totals.unwrap();
    assert_eq!((totals.calls, totals.failures), (3001 + count as u64, 3000 + count as u64));
    assert!(printed(&rig.agent.cli(&["history"])).unwrap().contains("only as totals"));
    client.run("select 1 as afterwards");
    wait_for(&rig.agent, "as afterwards", 1);
}

pub fn check_bad_rows(warehouse: &Postgres) {
    let rig = start(Some(warehouse), "");
    let mut admin = warehouse.connect();
    let mut client = rig.server.connect();
    client.run("create role refused login");
    wait_for(&rig.agent, "create role", 1);
    admin.run("alter table yagpcc.statements add constraint picky check (user_name <> 'refused')");

    // While the table is locked, writes fail and no row is to blame.
    admin.run("begin; lock table yagpcc.yagpcc_schema in exclusive mode");
    (0..15).for_each(|n| _ = client.run(&format!("select {n} as good_{n}")));
    rig.server.try_connect("refused", "postgres").unwrap().run("select pg_sleep(0.05) as bad");
    client.run("select pg_sleep(0.05) as good");
    let status =
        eventually("a write to fail", || Some(rig.agent.history_status()).filter(|it| it.failed_writes > 0));
    assert_eq!(status.rejected, 0);
    admin.run("commit");

    wait_for(&rig.agent, "as good", 16);
    eventually("the log to tell of it", || {
        rig.agent.log().contains("history set aside 1 records").then_some(())
    });
    let status = printed(&rig.agent.cli(&["history", "status"])).unwrap();
    assert!(status.contains("rejected       1\n"), "{status}");
    assert!(
        rig.agent.http("GET /metrics", &[], "").body.contains("yagpcc_history_rejected_records_total 1\n")
    );
    let kept = admin.run("select reason, content::json ->> 'text' from yagpcc.rejected").rows;
    assert!(
        kept.len() == 1 && kept[0][0].contains("picky") && kept[0][1] == "select pg_sleep(0.05) as bad",
        "{kept:?}"
    );

    // A row that ended earlier is replaced by the statement's real end.
    admin.run("set search_path = yagpcc");
    let mut holder = rig.server.connect();
    holder.run("select pg_advisory_lock(1)");
    client.start("select pg_advisory_lock(1), pg_sleep(0.05) as replaced");
    let key = rig.running(&client).key();
    admin.run(&format!(
        "insert into statements (ended, tmid, ssid, ccnt, calls) values (now(), {}, {}, {}, 7)",
        key.tmid, key.ssid, key.ccnt
    ));
    drop(holder);
    wait_for(&rig.agent, "as replaced", 1);
    assert_eq!(admin.value::<u32>("select max(calls) from statements"), 1);
}

#[test]
fn a_bad_row_is_set_aside_and_the_rest_is_stored() {
    let _turn = crate::turns::together();
    check_bad_rows(&Postgres::start(15, &[]));
}
