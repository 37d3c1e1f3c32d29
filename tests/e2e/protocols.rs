//! Every way of sending statements gives the right count, text and rows.
//!
//! These show which events a real server gives. What the tracker makes of them is in that crate's tables.

use std::{thread::sleep, time::Duration};

use yagpcc_proto::{QueryStat, QueryStatus};
use yagpcc_tests::{
    Certificates, Postgres, eventually,
    message::{bind, copy_data, describe, execute, extended, parse, query, sync},
};

use crate::rig::{Described, Figures, Rig, Setup, calls, seconds, tests_for};

tests_for! {
    together [
        statements_sent_one_by_one_are_each_counted,
        every_kind_of_statement_has_its_rows,
        the_row_count_survives_any_reply_length,
        batches_are_split_or_marked,
        fetches_from_one_portal_are_one_statement,
        time_blocked_on_a_lock_counts,
        tls_hides_nothing,
    ]
    detail: 15 Detail, lean: 15 Lean, portable: 15 Portable,
    lean_12: 12 Lean, detail_18: 18 Detail,
}

fn texts_and_rows(statements: &[QueryStat]) -> Vec<(&str, u64)> {
    statements.iter().map(|stat| (stat.text(), stat.rows())).collect()
}

fn statements_sent_one_by_one_are_each_counted(setup: Setup) {
    let rig = setup.start_with(&[], "");
    let (mut client, mut notifier) = (rig.server.connect(), rig.server.connect());
    client.run("listen news");
    let wide =
        format!("select {}", (0..40).map(|n| format!("{n} as column_{n}")).collect::<Vec<_>>().join(", "));
    client.exchange(&[parse("kept", "select 3"), describe("kept"), sync()]);
    for _ in 0..500 {
        client.run("select 1");
        client.exchange(&[extended("select 2"), sync()]);
        client.exchange(&[bind("kept"), execute(0), sync()]);
        // As drivers do that look at the types first.
        client.exchange(&[parse("", &wide), describe(""), sync()]);
        client.exchange(&[bind(""), execute(0), sync()]);
        // As drivers do that want one row.
        client.exchange(&[bind("kept"), execute(1), sync()]);
        // None of these is a statement.
        client.exchange(&[sync()]);
        client.run(" ; ");
        notifier.run("notify news");
    }
    // Each has its own Sync, but all arrive in one read.
    client.send(&[extended("select 4"), sync()].concat().repeat(100));
    for _ in 0..100 {
        client.receive();
    }
    client.run("select 'end'");

    let session = rig.session_when(&client, "the last statement", |session| {
        session.text() == "select 'end'" && session.running_query_level == 0
    });
    assert_eq!((calls(&session), session.key().ccnt), (2602, 2602));
    rig.session_when(&client, "the rows of all", |session| session.total_metrics.rows() == 2601);
    assert_eq!(rig.agent.status().dropped_records, 0);
}

fn every_kind_of_statement_has_its_rows(setup: Setup) {
    let rig = setup.start(&[]);
    let mut client = rig.server.connect();
    let expected = [
        ("create table t (n int)", 0),
        ("insert into t select generate_series(1, 5000)", 5000),
        ("update t set n = n where n <= 7", 7),
        ("select * from t", 5000),
        ("copy t to stdout", 5000),
        ("create table u as select * from t limit 11", 11),
        ("set datestyle = german", 0),
        ("begin", 0),
        ("declare c cursor for select * from t", 0),
        ("fetch 3 from c", 3),
        ("move 20 in c", 20),
        ("commit", 0),
        ("prepare p as delete from u", 0),
        ("execute p /* delete from u */", 11),
        ("vacuum t", 0),
    ];
    for (sql, _) in expected {
        // The agent adds the prepared SQL.
        client.run(sql.trim_end_matches(" /* delete from u */"));
    }
    client.exchange(&[query("copy t from stdin"), copy_data(&b"1\n".repeat(30_000))]);

    let statements = rig.since(&mut client);
    assert_eq!(texts_and_rows(&statements), [&expected[..], &[("copy t from stdin", 30_000)]].concat());
    for stat in &statements {
        assert_eq!(
            (stat.query_status(), &*stat.info().user_name, &*stat.info().database_name),
            (QueryStatus::Done, "postgres", "postgres")
        );
        assert!(!stat.lacks("ntuples") && !stat.quality().batch, "{stat:?}");
        assert!(
            seconds(stat.info().submit_time) <= seconds(stat.info().start_time)
                && seconds(stat.info().start_time) <= seconds(stat.end_time)
        );
    }
    assert_eq!(statements[2].info().template_query_text, "update t set n = n where n <= $1");

    if setup.major >= 14 {
        client.run("set compute_query_id = on");
        let own: i64 = client.value("select query_id from pg_stat_activity where pid = pg_backend_pid()");
        assert_eq!(rig.last(&mut client).info().server_query_id, own);
    }
}

/// The server's send buffer of 8 KiB fills at every place in and around the command tag.
fn the_row_count_survives_any_reply_length(setup: Setup) {
    let rig = setup.start(&[]);
    let mut client = rig.server.connect();
    for length in (400..510).chain(8080..8200) {
        client.run(&format!("select repeat('C', {length} * (n = 1)::int) from generate_series(1, 3) n"));
    }
    let rows: Vec<_> = rig.since(&mut client).iter().map(Figures::rows).collect();
    assert_eq!(rows, [3; 230]);
}

fn batches_are_split_or_marked(setup: Setup) {
    let rig = setup.start(&[]);
    let mut client = rig.server.connect();
    let parts = [
        ("select 1, ';'", 1),
        ("select pg_sleep(0.05) from generate_series(1, 2)", 2),
        ("select generate_series(1, 4)", 4),
    ];
    let script = parts.map(|(sql, _)| sql).join("; ");
    let pipeline = parts.map(|(sql, _)| extended(sql)).concat();
    for request in [query(&script), [pipeline, sync()].concat()] {
        client.exchange(&[request]);
        let statements = rig.since(&mut client);
        if setup.is_detail() {
            assert_eq!(texts_and_rows(&statements), parts);
            assert!(
                statements[1].executor().total >= 0.1 && statements.iter().all(|stat| !stat.quality().batch)
            );
        } else {
            let [batch] = &statements[..] else { panic!("{statements:?}") };
            assert!(batch.quality().batch && batch.executor().total >= 0.1, "{batch:?}");
            let rows = (batch.rows(), batch.quality().partial.contains(&"ntuples".into()));
            assert_eq!(rows, (7, false), "{batch:?}");
            assert!(parts.iter().all(|(sql, _)| batch.text().contains(sql)), "{batch:?}");
        }
    }

    client.exchange(&[
        extended("select generate_series(1, 3000)"),
        extended("select generate_series(1, 2000)"),
        sync(),
    ]);
    let large = rig.last(&mut client);
    let expected = if setup.is_detail() { (1, 2000) } else { (2, 5000) };
    assert_eq!((large.calls, large.rows()), expected);
    assert!(!large.quality().batch && !large.quality().is_partial, "{large:?}");

    // The end of this pipeline comes by itself, and looks like the whole request of one prepared statement.
    let texts = ["select 1 as before", "select 2 as opening", "select 3 as closing"];
    client.exchange(&[parse("a", texts[0]), parse("b", texts[1]), parse("c", texts[2]), sync()]);
    client.exchange(&[bind("a"), execute(0), sync(), bind("b"), execute(0)]);
    client.exchange(&[bind("c"), execute(0), sync()]);
    let statements = rig.since(&mut client);
    let listing = texts[1..].join(";\n");
    let expected = if setup.is_detail() {
        texts.map(|sql| (sql, 1)).to_vec()
    } else {
        vec![(texts[0], 1), (&*listing, 2)]
    };
    assert_eq!(texts_and_rows(&statements), expected);
}

fn fetches_from_one_portal_are_one_statement(setup: Setup) {
    let rig = setup.start(&[]);
    let mut client = rig.server.connect();
    let sql = "select generate_series(1, 250)";
    client.run("begin");
    client.exchange(&[parse("", sql), bind(""), execute(100), sync()]);
    client.exchange(&[execute(2), sync()]);
    client.exchange(&[execute(200), sync()]);
    // Two more runs, each left after its first fetch.
    for _ in 0..2 {
        client.exchange(&[bind(""), execute(5), sync()]);
    }
    assert_eq!(texts_and_rows(&rig.since(&mut client)), [("begin", 0), (sql, 250), (sql, 5), (sql, 5)]);

    client.exchange(&[parse("", sql), bind(""), execute(9), sync()]);
    rig.session_when(&client, "an abandoned portal to end", |session| {
        session.text() == sql && session.running_query_status() == QueryStatus::Done
    });
}

fn time_blocked_on_a_lock_counts(setup: Setup) {
    let rig = setup.start(&[]);
    let (mut client, mut holder) = (rig.server.connect(), rig.server.connect());
    let sql = "select * from t";
    client.run("create table t ()");
    client.exchange(&[parse("kept", sql), sync()]);
    let run_unnamed = [bind(""), execute(0), sync()].concat();
    for (blocks, then) in [
        (query(sql), None),
        ([extended(sql), sync()].concat(), None),
        ([bind("kept"), execute(0), sync()].concat(), None),
        ([parse("", sql), sync()].concat(), Some(run_unnamed)),
    ] {
        rig.since(&mut client);
        holder.run("begin; lock t");
        client.send(&blocks);
        let waiting = rig.running(&client);
        assert_eq!(
            (waiting.query_status(), waiting.text(), waiting.info().start_time),
            (QueryStatus::Submit, sql, None)
        );
        sleep(Duration::from_millis(300));
        holder.run("commit");
        client.receive();
        then.map(|rest| client.exchange(&[rest]));

        let statements = rig.since(&mut client);
        let [stat] = &statements[..] else { panic!("{statements:?}") };
        assert!(stat.key() == waiting.key() && stat.executor().total >= 0.3, "{stat:?}");
        assert_eq!(stat.executor().startup_time >= 0.3, setup.is_detail());
    }
}

fn tls_hides_nothing(setup: Setup) {
    let mut server =
        Postgres::create(setup.major, &["ssl = on", "ssl_cert_file = 'own.crt'", "ssl_key_file = 'own.key'"]);
    Certificates::new(&server.data(), "own")
        .unwrap()
        .files()
        .iter()
        .for_each(|file| yagpcc_tests::give_away(file));
    server.launch();
    let rig = Rig { agent: setup.launch(&server, "--min-precise-duration 0s").start(), server };

    let check = "select pid from pg_stat_ssl where pid = pg_backend_pid() and ssl";
    let commands =
        [check, "select from generate_series(1, 50000)", "select 1 / 0", "select from generate_series(1, 3)"];
    let mut psql = rig.server.tool("psql");
    psql.args(["-XAtq", "host=127.0.0.1 sslmode=require"]).args(commands.iter().flat_map(|sql| ["-c", sql]));
    let pid = String::from_utf8(psql.output().unwrap().stdout).unwrap().trim().parse().unwrap();

    // The session is long gone, and its statements are still described.
    let statements = eventually("its statements", || {
        Some(rig.agent.statements(pid)).filter(|all| all.len() == 4 && all[3].completed)
    });
    assert_eq!(texts_and_rows(&statements), commands.into_iter().zip([1, 50_000, 0, 3]).collect::<Vec<_>>());
    assert_eq!((&*statements[2].message, &*statements[2].info().user_name), ("division by zero", "postgres"));
}
