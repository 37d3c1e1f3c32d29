//! Whatever segments do for a statement lands under its one key, which is the server's own.

use nix::sys::signal::Signal;
use yagpcc_proto::{QueryKey, QueryStat, QueryStatus, ext::v1::HistoryFilter};
use yagpcc_tests::{
    Postgres, eventually,
    greenplum::{SessionCpu, UTILITY_MODE, by_version},
    greenplum_log::Logs,
    message::{bind, copy_data, execute, extended, parse, query, sync},
    signal,
};

use super::{JOIN, cluster_tests, costs::used, figure, hosts::spread, start, watch};
use crate::{
    history::list,
    rig::{Described, Figures, Level, assert_near},
};

cluster_tests! {
    together [every_kind_of_statement_has_its_segments, a_cursors_segments_work_on_under_its_key, statements_that_the_server_does_not_count_have_keys, a_session_in_utility_mode_has_its_servers_epoch]
    detail: Detail, lean: Lean,
}

cluster_tests! {
    together [a_parent_includes_its_nested_statements_segments]
    nested: Detail,
}

cluster_tests! {
    together [titles_tell_whose_statement_a_process_runs]
    procfs: Procfs,
}

cluster_tests! {
    together [a_drivers_utility_commands_have_their_own_segments]
    of_drivers: Detail, of_drivers_at_lean: Lean,
}

/// A process that ends takes its CPU time out of the reference, so a session is to keep all of its own.
const KEEP_EXECUTORS: &str = "gp_cached_segworkers_threshold = 20";

fn every_kind_of_statement_has_its_segments(level: Level) {
    let (rig, mut logs) = (start(level, &["log_statement = all", KEEP_EXECUTORS]), Logs::default());
    let mut client = rig.server.connect();
    client.run("create function total() returns bigint language plpgsql as $$ begin return (select sum(length(s)) from big); end $$");
    client.exchange(&[parse("kept", "select count(*) from big where s like '%a%'"), sync()]);
    let epoch = rig.server.epoch();
    let rows = (0..50_000).map(|n| format!("{n}\t1\n")).collect::<Vec<_>>().concat();
    let cases = [
        ("a simple query", query(JOIN)),
        ("an extended one", [extended(JOIN), sync()].concat()),
        ("a prepared one", [bind("kept"), execute(0), sync()].concat()),
        ("an extended write", [extended("update big set m = m where m < 100"), sync()].concat()),
        ("a utility command", query("create index on big (s)")),
        ("an extended utility command", [extended("create index on big (m)"), sync()].concat()),
        ("CREATE TABLE AS", query("create table copied as select * from big distributed by (m)")),
        ("COPY FROM", [query("copy small from stdin"), copy_data(rows.as_bytes())].concat()),
        ("COPY TO", query("copy big to stdout")),
        ("COPY of a query", query("copy (select s from big order by 1) to stdout")),
        ("an init plan", query("select count(*) from big where m < (select count(*) from copied)")),
        ("one that runs SQL", query("select count(*) from big where m < (select total())")),
        ("nested SQL", query("do $$ begin for i in 1..3 loop perform total(); end loop; end $$")),
        (
            "an entry-db process",
            query(
                "insert into small select c.relpages, a.attnum from pg_class c, pg_attribute a where attnum = 1",
            ),
        ),
        ("a two-phase commit", query("delete from copied where m < 500")),
        ("several in one string", query("update small set m = 2; truncate copied; select count(*) from big")),
    ];
    let (mut keyed_while_planned, kinds) = (0, cases.len());
    let mut kernel = SessionCpu::new(client.session);
    for (kind, request) in cases {
        rig.since(&mut client);
        logs.new_lines(&rig.server);
        kernel.growth(&rig.server);
        assert!(client.exchange(&[request]).error.is_none(), "{kind}");
        let reference = kernel.growth(&rig.server);
        let lines = logs.new_lines(&rig.server);
        let [stat] = &rig.since(&mut client)[..] else { panic!("{kind} is not one statement") };
        assert_near(kind, stat.cpu(), reference, 0.03, 0.003);
        assert_eq!((stat.key().tmid, stat.key().ssid), (epoch, client.session));

        let dispatched: Vec<_> =
            lines.iter().filter(|line| line.cell.0 >= 0 && line.ccnt > 0).map(|line| line.ccnt).collect();
        // Greenplum 7 dispatches this one under the count of the statement before.
        let is_uncounted = kind == "an extended utility command" && by_version(false, true);
        for &ccnt in dispatched.iter().filter(|_| !is_uncounted) {
            let mut found = rig.stat(QueryKey { ccnt, ..stat.key() });
            while let Some(parent) = found.parent_key {
                found = rig.stat(parent);
            }
            assert_eq!(found.key(), stat.key(), "{kind}");
        }
        if !kind.contains("SQL")
            && !is_uncounted
            && !kind.starts_with("COPY")
            && !dispatched.contains(&stat.key().ccnt)
        {
            // A statement that is first seen while it is being planned keeps the count that it has then.
            keyed_while_planned += 1;
            assert!(
                dispatched.contains(&(stat.key().ccnt + 1)) && keyed_while_planned < kinds / 4,
                "{kind}: {dispatched:?} for {stat:?}"
            );
        }
        let cells = rig.slices(stat.key()).slices;
        let is_on = |index| {
            cells.iter().any(|cell| cell.segment_key.unwrap().segindex == index && cell.slice_id >= 0)
        };
        let has_entry_db = lines.iter().any(|line| line.cell.0 == -1 && line.cell.1 >= 0);
        assert!(has_entry_db || !kind.contains("entry-db"));
        assert_eq!([is_on(-1), is_on(0), is_on(1)], [has_entry_db, true, true], "{kind}");
    }
    // The entry-db process has a row in pg_stat_activity, and is no session.
    let listed = rig.agent.list(yagpcc_proto::GetGpSessionsReq::default()).unwrap().sessions_state;
    assert!(
        listed.iter().map(|it| it.session_info.as_ref().unwrap().pid).eq([i64::from(client.pid)]),
        "{listed:?}"
    );
}

/// Greenplum 7 gives these no count, so their segments work under that of the statement before, or under 0.
fn a_drivers_utility_commands_have_their_own_segments(level: Level) {
    const STATEMENTS: [&str; 7] = [
        "create index first on big (s)",
        "select count(*) from small",
        "create index second on big (md5(s))",
        "drop index first",
        "create index third on big (s, m)",
        "do $$ begin create index fourth on big (m, s); perform count(*) from small; end $$",
        "insert into small values (1, 1)",
    ];
    for is_on_many_hosts in [false, true] {
        let cluster = is_on_many_hosts.then(|| spread(level, |launch, _| launch));
        let local = cluster.is_none().then(|| start(level, &[]));
        let rig = cluster.as_ref().map(|cluster| &cluster.rig).or(local.as_ref()).unwrap();
        // It must not ask for its own id, which would take a count.
        let mut client = rig.server.connect_with("").unwrap();
        let id = format!("select sess_id from pg_stat_activity where pid = {}", client.pid);
        client.session = rig.server.connect().value(&id);
        let mut kernel = SessionCpu::new(client.session);
        let references = STATEMENTS.map(|sql| {
            kernel.growth(&rig.server);
            assert_eq!(client.exchange(&[extended(sql), sync()]).error, None);
            kernel.growth(&rig.server)
        });
        for (sql, reference) in STATEMENTS.into_iter().zip(references) {
            let key = eventually(sql, || {
                list(&rig.agent, HistoryFilter::default(), "").into_iter().find(|it| it.text() == sql)
            })
            .key();
            let stat = rig.stat_when(key, "every host's part", |it| it.quality().freshness_ms == 0);
            assert_near(sql, stat.cpu(), reference, 0.05, 0.02);
        }

        // It has its segments while it runs, too.
        client.run("create function slowly(int) returns int immutable language plpgsql as $$ begin perform pg_sleep(600); return 1; end $$");
        client.send(&[extended("create index on small (slowly(n))"), sync()].concat());
        let key = rig.running(&client).key();
        eventually("its segments", || {
            (rig.agent.query(key).unwrap().segment_query_metrics.len() == 3).then_some(())
        });
    }
}

fn a_parent_includes_its_nested_statements_segments(level: Level) {
    let (rig, mut logs) = (start(level, &["log_statement = all"]), Logs::default());
    let mut client = rig.server.connect();
    client.run("create function inner_part() returns void language plpgsql as $$ begin insert into small select n, m from big; end $$");
    rig.since(&mut client);
    logs.new_lines(&rig.server);
    client.run("do $$ begin perform count(*) from big; perform inner_part(); for i in 1..300 loop perform 1 from small where n = -1; end loop; end $$");
    let lines = logs.new_lines(&rig.server);
    let mut all = rig.all_since(&mut client);
    // With GPORCA, each bound of the loop is a statement too.
    all.retain(|stat| !["SELECT 1", "SELECT 300"].contains(&stat.text()));
    let [top, count, call, insert, looped @ ..] = &all[..] else { panic!("{all:?}") };
    let on_segments = |stat: &QueryStat| {
        let segments = rig.agent.query(stat.key()).unwrap().segment_query_metrics;
        segments[1..].iter().map(|segment| segment.segment_metrics.cpu()).sum::<f64>()
    };
    assert_eq!(
        (insert.rows(), insert.parent_key, insert.query_level, looped.len()),
        (200_000, call.query_key, 2, 300)
    );
    assert!(lines.iter().any(|line| line.ccnt == insert.key().ccnt
        && line.cell.0 == 0
        && line.message.contains("insert into small")));
    assert!(on_segments(insert) > 0.02 && insert.executor().total > on_segments(insert) / 4.0, "{insert:?}");
    assert!(
        on_segments(call) >= on_segments(insert) && figure(count.total_query_metrics, "received.chunks") > 0
    );
    let children: f64 = [count, call].into_iter().chain(looped).map(on_segments).sum();
    assert_near("the segments' CPU", on_segments(top), children, 0.02, 0.005);
}

fn a_cursors_segments_work_on_under_its_key(level: Level) {
    let rig = start(level, &[]);
    let mut client = rig.server.connect();
    // Starting the writers is no part of the cursor's work.
    client.run("select count(*) from small");
    let before = used(&rig, client.session)[0];
    client.run("begin");
    client.run("declare c cursor for select md5(s) from big");
    let key = rig.last(&mut client).key();
    let segments = || rig.agent.query(key).unwrap().segment_query_metrics;
    eventually("its segments to show as running", || {
        segments().last().filter(|it| it.query_status() == QueryStatus::Start).cloned()
    });
    let early = rig.stat(key).cpu();
    let await_stored = |is_partial: bool| {
        eventually("history to say whether its figures are final", || {
            let stored =
                list(&rig.agent, HistoryFilter::default(), "").into_iter().find(|it| it.key() == key)?;
            (stored.quality().partial.contains(&"runningTimeSeconds".into()) == is_partial).then_some(())
        });
    };
    await_stored(true);
    client.run("move all in c");
    client.run("commit");
    let reference = used(&rig, client.session)[0] - before;
    let [.., moved, _] = &rig.since(&mut client)[..] else { panic!() };
    assert!(moved.slices == 1 && moved.rows() == 200_000, "{moved:?}");
    assert!(
        segments().iter().all(|it| it.query_status() == QueryStatus::Done)
            && rig.stat(key).cpu() > 2.0 * early
    );
    assert_near("CPU", rig.stat(key).cpu() + moved.cpu(), reference, 0.03, 0.01);
    await_stored(false);
}

fn statements_that_the_server_does_not_count_have_keys(level: Level) {
    let rig = start(level, &[]);
    let (mut client, mut gate) = (rig.server.connect(), rig.server.connect());
    rig.since(&mut client);
    client.exchange(&[extended("selec 1"), sync()]);
    gate.run("begin; lock table big");
    client.send(&[extended("select count(*) from big"), sync()].concat());
    let blocked = rig.running(&client).key();
    gate.run("commit");
    client.receive();
    let [failed, counted] = &rig.since(&mut client)[..] else { panic!() };
    let (failed, counted) = if failed.sqlstate.is_empty() { (counted, failed) } else { (failed, counted) };
    assert!(failed.sqlstate == "42601" && failed.key().ccnt > 1 << 30, "{failed:?}");
    assert!(counted.key() == blocked && blocked.ccnt < 100 && counted.slices >= 2, "{counted:?}");

    for node in rig.server.cluster() {
        let mut direct = node.connect_with(UTILITY_MODE).unwrap();
        let own_id: i32 = direct.value("show gp_session_id");
        assert_eq!(own_id > 0, node.port == rig.server.port, "only the coordinator gives it one");
        direct.session = if own_id > 0 { own_id } else { direct.pid | 1 << 30 };
        direct.run("select count(*) from small");
        assert_eq!(
            (
                rig.last(&mut direct).rows(),
                rig.agent.session(direct.session).unwrap().session_info.unwrap().pid
            ),
            (1, direct.pid.into())
        );
    }
}

fn a_session_in_utility_mode_has_its_servers_epoch(level: Level) {
    for launch in [Postgres::launch_cluster, Postgres::launch_in_utility_mode] {
        let mut server = Postgres::create_greenplum(&[]);
        launch(&mut server);
        let rig = watch(level, server, "");
        // A crash recovery in a later second moves the epoch away from the postmaster's start.
        let mut victim = rig.server.connect_with(UTILITY_MODE).unwrap();
        victim.run("select pg_sleep(1)");
        signal(victim.pid, Signal::SIGKILL);
        eventually("the crash", || rig.server.log().contains("reinitializing").then_some(()));

        let mut direct = eventually("the recovery", || rig.server.connect_with(UTILITY_MODE).ok());
        let own_id: i32 = direct.value("show gp_session_id");
        direct.session = if own_id > 0 { own_id } else { direct.pid | 1 << 30 };
        direct.run("set application_name = 'told by a poll'");
        let session = rig.session_when(&direct, "its row of pg_stat_activity", |session| {
            session.session_info.as_ref().unwrap().application_name == "told by a poll"
        });
        let servers = rig.agent.status().servers;
        let coordinator = servers.iter().find(|it| it.pid == i64::from(rig.server.pid())).unwrap();
        assert_eq!(session.session_key.unwrap().tm_id, coordinator.tm_id);
    }
}

fn titles_tell_whose_statement_a_process_runs(level: Level) {
    let rig = start(level, &[KEEP_EXECUTORS]);
    let mut client = rig.server.connect();
    let epoch = rig.server.epoch();
    rig.finished(&mut client, "select 1");
    let sql = "select count(*), count(case when a.n <= 8 then pg_sleep(0.4) end) from big a join big b on a.s = b.s";
    let mut kernel = SessionCpu::new(client.session);
    let mut total = 0.0;
    for request in [
        query(sql),
        [extended(sql), sync()].concat(),
        [extended(&format!("insert into small {sql}")), sync()].concat(),
    ] {
        total += kernel.growth(&rig.server);
        client.send(&request);
        let key = rig.running(&client).key();
        rig.stat_when(key, "its slices", |stat| stat.slices >= 2 && stat.cpu() > 0.0);
        client.receive();
        let reference = kernel.growth(&rig.server);
        total += reference;
        let stat =
            rig.stat_when(key, "all of its CPU", |stat| stat.completed && stat.cpu() > 0.3 * reference);
        assert!(stat.cpu() < 1.03 * reference, "the kernel says {reference} s: {stat:?}");
        assert!(key.tmid == epoch && key.ccnt < 100, "{key:?} in epoch {epoch}");
        assert!(
            stat.quality().collector_level == "procfs"
                && stat.lacks("sent.chunks")
                && stat.lacks("shared_blks_hit"),
            "{stat:?}"
        );
    }
    rig.session_when(&client, "its totals", |session| {
        (session.total_metrics.cpu() / total - 1.0).abs() < 0.03
    });
}
