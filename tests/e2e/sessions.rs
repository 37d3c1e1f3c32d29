//! `SessionState` against `pg_stat_activity`, and who blocks whom against `pg_blocking_pids`.

use std::time::Duration;

use nix::sys::signal::Signal;
use tonic::Code;
use yagpcc_proto::{
    GetGpQueriesReq, GetGpSessionReq, GetGpSessionsReq, GetTotalSessionsReq, QueryKey, SessionInfo,
    SessionKey, StatKind,
};
use yagpcc_tests::{Client, Postgres, cpu_seconds, eventually, message, signal};

use crate::{
    rig::{Described, Figures, Level, Rig, Setup, assert_near, burn, calls, seconds, tests_for},
    turns::together,
};

tests_for! {
    together [
        session_info_is_pg_stat_activitys,
        system_sessions_are_hidden_and_counted,
        blockers_are_those_that_really_conflict,
        a_deadlock_hangs_nothing,
        a_statement_keeps_its_key_past_a_blocked_bind_and_ends_when_tracking_does,
        collection_goes_on_while_sql_is_down,
    ]
    detail: 15 Detail, lean: 15 Lean, procfs: 15 Procfs, lean_12: 12 Lean, procfs_18: 18 Procfs,
}

tests_for! {
    together [short_statements_fold_into_buckets]
    buckets_detail: 15 Detail, buckets_lean: 15 Lean,
}

fn info_when(rig: &Rig, client: &Client, what: &str, wanted: impl Fn(&SessionInfo) -> bool) -> SessionInfo {
    rig.session_when(client, what, |session| session.session_info.as_ref().is_some_and(&wanted))
        .session_info
        .unwrap()
}

fn session_info_is_pg_stat_activitys(setup: Setup) {
    let rig = setup.start_with(&["log_hostname = on"], "--cluster-id blue --hostname db1");
    let mut observer = rig.server.connect();
    observer.run("create role \"o'dd\" login superuser");
    let mut psql = rig.server.tool("psql");
    psql.args([
        "-X",
        "host=127.0.0.1 user='o\\'dd' dbname=postgres application_name=first",
        "-c",
        "set application_name = second",
    ]);
    let mut psql = psql
        .args(["-c", "begin", "-c", "select txid_current()", "-c", "select pg_sleep(60)"])
        .stdout(std::process::Stdio::null())
        .spawn()
        .unwrap();

    let columns = "pid, datname, usename, application_name, host(client_addr), client_hostname, client_port, state, backend_xid, backend_xmin, \
        wait_event_type, wait_event, backend_type, extract(epoch from backend_start), extract(epoch from xact_start), \
        extract(epoch from query_start), extract(epoch from state_change)";
    let row = eventually("it to sleep", || {
        observer
            .run(&format!("select {columns} from pg_stat_activity where wait_event = 'PgSleep'"))
            .rows
            .pop()
    });
    let pid = row[0].parse().unwrap();
    let session = eventually("its row", || {
        rig.agent.session(pid).filter(|s| {
            s.running_query_level == 1 && s.session_info.as_ref().unwrap().wait_event == "PgSleep"
        })
    });
    let ours = session.session_info.clone().unwrap();
    let texts = [
        ours.pid.to_string(),
        ours.database,
        ours.user,
        ours.application_name,
        ours.client_addr,
        ours.client_hostname,
        ours.client_port.to_string(),
        ours.state,
        ours.backend_xid,
        ours.backend_xmin,
        ours.wait_event_type,
        ours.wait_event,
        ours.backend_type,
    ];
    assert_eq!(texts, row[..13]);
    assert!(texts.iter().all(|text| !text.is_empty()) && !ours.waiting);
    for (index, (time, slack)) in [
        (ours.backend_start, 1e-5),
        (ours.xact_start, 1e-5),
        (ours.query_start, 0.05),
        (ours.state_change, 1e-5),
    ]
    .into_iter()
    .enumerate()
    {
        assert_near(&format!("time {index}"), seconds(time), row[13 + index].parse().unwrap(), 0.0, slack);
    }
    assert_eq!((&*session.cluster_id, &*session.hostname, session.running_query_slices), ("blue", "db1", 1));
    assert_near(
        "the last hour of a young session",
        session.last_metrics.cpu(),
        session.total_metrics.cpu(),
        0.0,
        1e-6,
    );

    let whole = rig.agent.query(session.key()).unwrap();
    let ([segment], stat) = (&whole.segment_query_metrics[..], whole.query_stat.unwrap()) else {
        panic!("not one segment")
    };
    assert_eq!(
        (segment.segment_key.map(|key| (key.dbid, key.segindex)), segment.segment_metrics),
        (Some((1, -1)), stat.total_query_metrics)
    );
    assert_eq!(
        (&*stat.session_state, stat.stat_kind(), stat.slices, &*stat.hostname),
        ("active", StatKind::SkPrecise, 1, "db1")
    );

    let key = session.session_key.unwrap();
    let earlier = GetGpSessionReq { session_key: Some(SessionKey { tm_id: key.tm_id - 1, ..key }) };
    assert_eq!(rig.agent.call(rig.agent.info().get_gp_session(earlier)).unwrap_err().code(), Code::NotFound);
    psql.kill().and_then(|()| psql.wait()).unwrap();
}

fn system_sessions_are_hidden_and_counted(setup: Setup) {
    let rig = setup.start_with(&[], "--hidden-users robot,other");
    let mut impostor = rig.server.connect();
    impostor.run("create role robot login; set application_name = yagpcc");
    let mut robot = rig.server.try_connect("robot", "postgres").unwrap();
    robot.start("select pg_sleep(60)");
    rig.running(&robot);

    let pids = |show_system| {
        let listed = rig
            .agent
            .list(GetGpSessionsReq { show_system, ..GetGpSessionsReq::default() })
            .unwrap()
            .sessions_state;
        listed.iter().map(|session| session.session_key.unwrap().sess_id.to_string()).collect::<Vec<_>>()
    };
    eventually("every process", || {
        (pids(true) == impostor.run("select pid from pg_stat_activity order by 1").rows.concat())
            .then_some(())
    });
    assert_eq!(pids(false), [impostor.pid.to_string()]);
    let running =
        rig.agent.call(rig.agent.info().get_gp_queries(GetGpQueriesReq::default())).unwrap().sessions_state;
    assert!(running.iter().any(|session| session.key().ssid == robot.pid));

    let checkpointer = impostor.value("select pid from pg_stat_activity where backend_type = 'checkpointer'");
    impostor.run("checkpoint");
    eventually("a background process's totals", || {
        ((rig.agent.session(checkpointer)?.total_metrics.cpu() - cpu_seconds(checkpointer)).abs() < 1e-6)
            .then_some(())
    });

    let background: f64 = impostor.value("select count(*) from pg_stat_activity where state is null");
    impostor.run("begin");
    eventually("the counts", || {
        let counts = rig
            .agent
            .call(rig.agent.info().get_total_sessions_stat(GetTotalSessionsReq {}))
            .unwrap()
            .sessions_stat;
        let counts: Vec<_> = counts.iter().map(|stat| (&*stat.state, stat.count)).collect();
        // The agent's poll sees itself at work.
        [(1.0, 3.0), (2.0, 2.0)]
            .iter()
            .any(|&(active, idle)| {
                counts
                    == [
                        ("Unknown", background),
                        ("active", active),
                        ("idle", idle),
                        ("idle in transaction", 1.0),
                    ]
            })
            .then_some(())
    });
}

fn blockers_are_those_that_really_conflict(setup: Setup) {
    let rig = setup.start_with(&[], "");
    let mut observer = rig.server.connect();
    observer.run("create database elsewhere");
    let [mut reader, mut writer, mut indexer, mut queued, mut rival] =
        [(); 5].map(|()| rig.server.try_connect("postgres", "elsewhere").unwrap());
    reader.run("create schema s; create table s.\"Orders\" as select 1 as n");
    reader.run("begin; table s.\"Orders\"");
    writer.run("begin; update s.\"Orders\" set n = 2");
    info_when(&rig, &writer, "a poll", |info| !info.backend_xid.is_empty());
    let readers =
        "select count(*) from pg_stat_activity where application_name = 'yagpcc' and query like '%pg_locks%'";
    assert_eq!(observer.value::<u32>(readers), 0, "locks are read only while someone waits");

    let mut wait = |client: &mut Client, sql: &str| {
        client.start(sql);
        eventually("it to wait", || {
            observer.run(&format!("select unnest(pg_blocking_pids({}))", client.pid)).rows.pop()
        })[0]
            .parse::<i64>()
            .unwrap()
    };
    let blockers = [
        wait(&mut rival, "select * from s.\"Orders\" for update"),
        wait(&mut indexer, "create index on s.\"Orders\" (n)"),
        wait(&mut queued, "insert into s.\"Orders\" values (3)"),
    ];
    assert_eq!(blockers, [writer.pid, writer.pid, indexer.pid].map(i64::from));
    let expected = [
        (&rival, "ShareLock", "transactionid", "ExclusiveLock", 1),
        (&indexer, "ShareLock", "s.Orders", "RowExclusiveLock", 1),
        (&queued, "RowExclusiveLock", "s.Orders", "ShareLock", 2),
    ];
    for ((client, wanted, item, held, level), blocker) in expected.into_iter().zip(blockers) {
        // The locks are read just after the sessions, so they can show a wait one poll before those do.
        let info = info_when(&rig, client, "its blocker and its wait event", |info| {
            info.blocked_by_sess_id != 0 && !["", "Client"].contains(&&*info.wait_event_type)
        });
        assert_eq!(
            (info.blocked_by_sess_id, &*info.wait_mode, &*info.locked_item, &*info.locked_mode),
            (blocker, wanted, item, held)
        );
        assert_eq!(
            (&*info.state, info.waiting, &*info.waiting_reason, &*info.wait_event_type),
            ("blocked", true, "lock", "Lock")
        );
        assert_eq!(rig.agent.session(client.pid).unwrap().blocked_session_level, level);
        let stat = rig.running(client);
        assert_eq!(
            (stat.blocked_by_sess_id, &*stat.locked_item, &*stat.session_state),
            (blocker, item, "blocked")
        );
    }

    writer.run("commit");
    queued.receive();
    let free = info_when(&rig, &queued, "it to go on", |info| info.state == "idle");
    assert_eq!((free.blocked_by_sess_id, free.waiting, &*free.locked_item), (0, false, ""));
}

fn a_deadlock_hangs_nothing(setup: Setup) {
    let rig = setup.start_with(&["deadlock_timeout = 10min"], "");
    let mut clients = [(); 3].map(|()| rig.server.connect());
    (0..3).for_each(|index| _ = clients[index].run(&format!("select pg_advisory_lock({index})")));
    (0..3).for_each(|index| clients[index].start(&format!("select pg_advisory_lock({})", (index + 1) % 3)));
    for (index, client) in clients.iter().enumerate() {
        let info = rig
            .session_when(client, "the whole cycle", |session| session.blocked_session_level == 3)
            .session_info
            .unwrap();
        assert_eq!(
            (info.blocked_by_sess_id, &*info.locked_item),
            (clients[(index + 1) % 3].pid.into(), "advisory")
        );
    }
}

fn collection_goes_on_while_sql_is_down(setup: Setup) {
    let rig = setup.start_with(&[], "");
    let mut client = rig.server.connect();
    rig.session_when(&client, "a fresh row", |session| session.quality().stale.is_empty());
    let rules = rig.server.data().join("pg_hba.conf");
    let allowing = std::fs::read(&rules).unwrap();
    std::fs::write(&rules, "local all all reject\n").unwrap();
    signal(rig.server.pid(), Signal::SIGHUP);
    eventually("the new rule", || rig.server.try_connect("postgres", "postgres").err());
    client.run("select pg_terminate_backend(pid) from pg_stat_activity where application_name = 'yagpcc'");

    rig.session_when(&client, "it to say what is stale", |session| {
        session.quality().stale == ["activity", "locks"]
    });
    client.run(&burn(2_000_000));
    let session = rig.session_when(&client, "the totals", |session| {
        session.total_metrics.cpu() > cpu_seconds(client.pid) - 0.002
    });
    assert!(setup.level == Level::Procfs || session.text() == burn(2_000_000));
    eventually("the reason", || {
        rig.agent.status().servers[0].connection_error.contains("pg_hba.conf").then_some(())
    });

    std::fs::write(&rules, allowing).unwrap();
    signal(rig.server.pid(), Signal::SIGHUP);
    rig.session_when(&client, "it to connect again", |session| session.quality().stale.is_empty());
}

fn short_statements_fold_into_buckets(setup: Setup) {
    let rig = setup.start_with(&[], "--min-precise-duration 1s");
    let mut client = rig.server.connect();
    // They must all end in one minute.
    while std::time::UNIX_EPOCH.elapsed().unwrap().as_secs() % 60 > 50 {
        std::thread::sleep(Duration::from_secs(1));
    }
    let (mut times, mut spans) = (Vec::new(), Vec::new());
    for (count, milliseconds) in (1..).zip([10, 20, 30, 60, 90]) {
        client.run(&format!("SELECT pg_sleep({})", f64::from(milliseconds) / 1000.0));
        let latest = rig.stat(rig.session_when(&client, "its end", |session| calls(session) == count).key());
        assert_eq!((latest.stat_kind(), latest.aggregated_metrics), (StatKind::SkPrecise, None));
        times.push(latest.executor().total * 1e9);
        spans.push(seconds(latest.info().submit_time)..seconds(latest.end_time));
    }
    client.exchange(&[message::query("select pg_sleep('x')")]);
    client.run("select pg_sleep(1)");
    client.run("select 1");
    let last = rig.session_when(&client, "the last one", |session| calls(session) == 8).key();
    let kinds: Vec<_> = (1..=8)
        .map(|ccnt| rig.stat(QueryKey { ccnt, ..last }).stat_kind() == StatKind::SkAggregated)
        .collect();
    assert_eq!(kinds, [true, true, true, true, true, false, false, false]);

    let bucket = rig.stat(QueryKey { ccnt: 2, ..last });
    let (ours, mean) = (bucket.aggregated_metrics.unwrap(), times.iter().sum::<f64>() / 5.0);
    let spread = (times.iter().map(|time| (time - mean).powi(2)).sum::<f64>() / 5.0).sqrt();
    times.sort_by(f64::total_cmp);
    for (what, ours, reference) in [
        ("min", ours.min_time, times[0]),
        ("max", ours.max_time, times[4]),
        ("mean", ours.mean_time, mean),
        ("stddev", ours.stddev_time, spread),
        ("total", ours.total_time, mean * 5.0),
    ] {
        assert_near(what, ours, reference, 1e-6, 0.0);
    }
    assert_eq!(
        (ours.calls, bucket.rows(), &*bucket.info().template_query_text),
        (5, 5, "select pg_sleep($1)")
    );
    assert_near("the start of its first", seconds(bucket.start_time), spans[0].start, 0.0, 1e-5);
    assert_near("the end of its last", seconds(bucket.end_time), spans[4].end, 0.0, 1e-5);
}

fn a_statement_keeps_its_key_past_a_blocked_bind_and_ends_when_tracking_does(setup: Setup) {
    let rig = setup.start_with(&[], "");
    let (mut client, mut holder) = (rig.server.connect(), rig.server.connect());
    holder.run("create table t as select 1");
    holder.run("begin; lock t");
    client.send(
        &[
            message::extended("select pg_sleep(1.2), set_config('track_activities', 'off', false) from t"),
            message::sync(),
        ]
        .concat(),
    );
    let key = rig.running(&client).key();
    rig.stat_when(key, "its blocker", |stat| stat.blocked_by_sess_id != 0);
    holder.run("commit");
    assert_eq!(
        rig.session_when(&client, "it to run", |s| s.session_info.as_ref().unwrap().wait_event == "PgSleep")
            .key(),
        key
    );
    client.receive();
    rig.stat_when(key, "its end", |stat| stat.completed);
}

#[test]
fn servers_that_started_in_the_same_second_are_told_apart() {
    let _turn = together();
    let mut servers = [(); 2].map(|()| Postgres::create(15, &[]));
    eventually("one epoch for both", || {
        let epochs = servers.each_mut().map(|server| {
            server.stop(Signal::SIGINT);
            server.launch();
            server.connect().value::<i64>("select floor(extract(epoch from pg_postmaster_start_time()))")
        });
        (epochs[0] == epochs[1]).then_some(())
    });
    let agent = Setup::AUTO.launch(&servers[0], "").also_watching(&servers[1]).start();
    let mut pairs = servers.each_ref().map(|server| (server.connect(), server.connect()));
    for (holder, waiter) in &mut pairs {
        holder.run("select pg_advisory_lock(1)");
        waiter.start("select pg_advisory_lock(1)");
    }
    let blocked = |waiter: &Client| {
        agent.session(waiter.pid).filter(|s| s.blocked_session_level == 1 && s.running_query_level == 1)
    };
    let keys = eventually("both to be blocked at once", || {
        Some([blocked(&pairs[0].1)?.key(), blocked(&pairs[1].1)?.key()])
    });
    for (key, (_, waiter)) in keys.into_iter().zip(&mut pairs) {
        crate::actions::cancel(&agent, key).unwrap();
        assert_eq!(waiter.receive().error.unwrap().0, "57014");
    }
}

#[test]
fn the_state_follows_a_transaction_with_its_statement() {
    let _turn = together();
    let rig = Setup { major: 15, level: Level::Detail }.start_with(&[], "");
    let (mut client, mut neighbour) = (rig.server.connect(), rig.server.connect());
    for round in 0..5 {
        for (verb, state) in [("begin", "idle in transaction"), ("commit", "idle")] {
            let text = format!("{verb} /* {round} */");
            client.run(&text);
            // These wake the agent before its next round of sessions' totals.
            for _ in 0..300 {
                neighbour.run("select 1");
            }
            let session = rig.session_when(&client, "the statement's end", |session| {
                let is_shown =
                    session.running_query_info.as_ref().is_some_and(|info| info.query_text == text);
                is_shown && session.running_queries_stack.is_empty()
            });
            assert_eq!(session.session_info.unwrap().state, state, "{text}");
        }
    }
}
