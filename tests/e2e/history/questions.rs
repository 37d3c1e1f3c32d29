//! What history answers.

use std::time::{Duration, SystemTime};

use nix::sys::signal::Signal;
use tonic::Code;
use yagpcc_proto::{
    QueryKey, QueryStatus, StatKind,
    ext::v1::{
        GetSeriesRequest, GroupQueriesRequest, Grouping, HistoryFilter, ListPlansRequest, ListQueriesRequest,
        ListSessionSnapshotsRequest,
    },
};
use yagpcc_tests::{Agent, Launch, Postgres, eventually};

use super::{calls, groups, history_tests, lasting, list, start, wait_for, with_text};
use crate::{
    investigating::plans::with_plan,
    rig::{Described, Figures, Rig, assert_near, printed},
    turns::together,
};

history_tests! {
    together [a_key_answers_the_same_after_restarts, statements_are_listed_ranked_and_grouped, what_got_slower_is_found_and_what_is_old_goes, sessions_are_kept, a_change_of_plan_is_shown]
}

pub fn a_key_answers_the_same_after_restarts(warehouse: Option<&Postgres>) {
    let mut rig = start(warehouse, "");
    let mut client = rig.server.connect();
    client.run("set work_mem = '1MB'");
    client.run("select count(*), 'é\t\\.' from (select generate_series(1, 400000) order by 1 desc) x");
    client.run("do $$ begin perform pg_sleep(0.05); end $$");
    client.start(&format!("select 1 / 0, '{}'", "x".repeat(20_000)));
    client.receive();
    (1..=3).for_each(|n| _ = client.run(&format!("values ({n})")));
    client.run("select pg_sleep(0.05)");
    wait_for(&rig.agent, "select pg_sleep(0.05)", 1);
    let keys: Vec<_> = list(&rig.agent, HistoryFilter { nested: true, ..HistoryFilter::default() }, "")
        .iter()
        .map(Described::key)
        .collect();
    let live: Vec<_> = keys.iter().map(|&key| lasting(rig.agent.query(key).unwrap())).collect();
    let is_there = |wanted: fn(&yagpcc_proto::QueryStat) -> bool| {
        live.iter().any(|it| wanted(it.query_stat.as_ref().unwrap()))
    };
    assert!(
        is_there(|it| it.parent_key.is_some())
            && is_there(|it| it.sqlstate == "22012")
            && is_there(|it| it.spill().total_bytes > 0)
    );

    rig.agent = rig.agent.stop(Signal::SIGTERM).start();
    assert_eq!(rig.stat(QueryKey { tmid: 0, ..keys[0] }).key(), keys[0]);
    client.run("select pg_sleep(0.05)");
    wait_for(&rig.agent, "select pg_sleep(0.05)", 2);
    rig.server.stop(Signal::SIGINT);
    rig.server.launch();
    for (&key, mut live) in keys.iter().zip(live) {
        let (mut stored, stat) = (lasting(rig.agent.query(key).unwrap()), live.query_stat.as_mut().unwrap());
        if stat.stat_kind() == StatKind::SkAggregated {
            let (info, spread) =
                (stat.query_info.as_mut().unwrap(), stat.aggregated_metrics.unwrap().stddev_time);
            info.query_text.clone_from(&info.template_query_text);
            let timing = stored.query_stat.as_mut().unwrap().aggregated_metrics.as_mut().unwrap();
            assert_near("the spread", std::mem::replace(&mut timing.stddev_time, spread), spread, 1e-9, 0.0);
        }
        assert_eq!(stored, live);
    }
    assert_eq!(rig.agent.query(QueryKey { ccnt: 999, ..keys[0] }).unwrap_err().code(), Code::NotFound);
    let listed = list(&rig.agent, with_text("1 / 0"), "").remove(0);
    assert!(
        listed.info().query_text_cut && !listed.info().query_id_from_cut_text,
        "only the listing has cut it"
    );
    assert_eq!(calls(&rig.agent, "from pg_stat_activity"), 0, "the agent's own polls");
}

pub fn statements_are_listed_ranked_and_grouped(warehouse: Option<&Postgres>) {
    let Rig { agent, server } = start(warehouse, "");
    let (mut admin, formula) = (server.connect(), "=1+1\u{1b}[2J'");
    admin.run(&format!("create role \"{formula}\" login superuser"));
    admin.run("create database other");
    let mut client = server.try_connect(formula, "other").unwrap();
    (1..=50).for_each(|n| _ = client.run(&format!("select {n} as short")));
    // Each has a shape of its own, so that none is folded.
    (1..=25)
        .for_each(|n| _ = client.exchange(&[yagpcc_tests::message::query(format!("select 1 / 0 as c{n}"))]));
    client.run("select length(pg_read_binary_file('/proc/self/exe', 0, 7000000)), pg_sleep(0.05), '100%_!'");
    wait_for(&agent, "'100%_!'", 1);
    assert_eq!(
        ["%_!", "1%!", "1_0%", "AS SHORT", "' or ''='"].map(|text| calls(&agent, text)),
        [1, 0, 0, 50, 0]
    );

    let its = HistoryFilter {
        users: vec![formula.into(), "nobody".into()],
        databases: vec!["other".into()],
        ..HistoryFilter::default()
    };
    let reader = list(&agent, its.clone(), "read").remove(0);
    assert!(reader.text().contains("binary_file") && reader.system().rchar >= 7_000_000, "{reader:?}");
    let failed = HistoryFilter { statuses: vec![QueryStatus::Error.into()], ..its.clone() };
    let (mut request, mut walked) = (
        ListQueriesRequest { filter: Some(failed.clone()), limit: 10, ..ListQueriesRequest::default() },
        Vec::new(),
    );
    for _ in 0..3 {
        let page = agent.call(agent.history().list_queries(request.clone())).unwrap();
        walked.extend(page.queries.iter().map(|it| it.text().to_owned()));
        request.page_token = page.next_page_token;
    }
    assert!(
        request.page_token.is_empty()
            && walked.into_iter().eq((1..=25).rev().map(|n| format!("select 1 / 0 as c{n}")))
    );
    let after = HistoryFilter { since: reader.start_time, ..its.clone() };
    assert_eq!(
        [after, HistoryFilter { until: reader.start_time, ..failed }]
            .map(|filter| list(&agent, filter, "").len()),
        [1, 25]
    );

    let top = |by: Grouping, order_by: &str, filter| {
        let request = GroupQueriesRequest { filter, by: by.into(), limit: 1, ..Default::default() };
        groups(&agent, GroupQueriesRequest { order_by: order_by.into(), ..request }).remove(0)
    };
    let (most_called, user) = (top(Grouping::Shape, "calls", None), top(Grouping::User, "failures", None));
    let totals = user.totals.unwrap();
    assert_eq!(
        (&*most_called.name, &*user.name, totals.calls, totals.failures, totals.figures["ntuples"]),
        ("select $1 as short", formula, 76, 25, 51.0)
    );
    assert_eq!(
        list(&agent, HistoryFilter { query_ids: vec![most_called.query_id], ..HistoryFilter::default() }, "")
            [0]
        .info()
        .template_query_text,
        most_called.name
    );
    let most_memory = list(&agent, its.clone(), "rss")[0].system().rss as f64;
    assert_near(
        "the most memory",
        top(Grouping::Database, "RSS", Some(its)).totals.unwrap().figures["rss"],
        most_memory,
        0.0,
        0.0,
    );
    check_the_commands(&agent);
}

/// Checks what the command line prints of those statements.
fn check_the_commands(agent: &Agent) {
    let history_with_notes =
        |arguments: &[&str]| printed(&agent.cli(&[&["history", "--database", "other"], arguments].concat()));
    assert!(history_with_notes(&["top"]).unwrap().ends_with(", history has nothing.\n"));
    let history = |arguments: &[&str]| {
        history_with_notes(arguments).map(|text| text.split("yagpcc: Before ").next().unwrap().to_owned())
    };
    let (table, csv) = (
        history(&["--since", "2h", "--sort", "read"]).unwrap(),
        history(&["top", "--by", "user", "--format", "csv"]).unwrap(),
    );
    assert!(
        table.lines().nth(1).unwrap().contains("binary_file")
            && table.lines().count() == 22
            && table.ends_with("? not measured\n")
            && !table.contains('\u{1b}'),
        "{table}"
    );
    assert!(
        csv.starts_with("calls,failures,mean,time,")
            && csv.contains("\n76,25,")
            && csv.contains(",'=1+1 [2J'"),
        "{csv}"
    );
    // The statements that failed have no count of rows.
    assert!(csv.contains(",user,marks\n") && csv.ends_with(",rows:partial\n"), "{csv}");
    let series = history(&["series", "--status", "error", "--format", "csv"]).unwrap();
    assert!(series.ends_with(",,rows:missing\n"), "{series}");
    assert!(history(&["plans"]).unwrap().starts_with("Nothing"));
    let json: serde_json::Value = serde_json::from_str(
        &history(&["--status", "error", "--limit", "2000", "--format", "json"]).unwrap(),
    )
    .unwrap();
    assert_eq!(json["queries"].as_array().unwrap().len(), 25);
    assert!(
        history(&["--until", "2026-03-01"]).unwrap().starts_with("Nothing")
            && history(&["--sort", "speed"]).unwrap_err().contains("no metric \"speed\"")
    );
}

pub fn what_got_slower_is_found_and_what_is_old_goes(warehouse: Option<&Postgres>) {
    const DAY: i64 = 86_400;
    let Rig { agent, server } = start(warehouse, "");
    let (launch, mut client) = (agent.stop(Signal::SIGTERM), server.connect());
    for (days_ago, [slower, faster]) in [(40, [0.0, 0.0]), (10, [0.002, 0.06]), (0, [0.02, 0.0])] {
        let agent = launch.clone().with_clock_ahead(-days_ago * DAY).start();
        (0..19).for_each(|_| _ = client.run(&format!("select pg_sleep({slower}) as slower")));
        client.run("select pg_sleep(0.3) as slower");
        client.run(&format!("select pg_sleep({faster}) as faster"));
        agent.stop(Signal::SIGTERM);
    }
    let agent = launch.start();
    eventually("the oldest day to go", || (calls(&agent, "as slower") == 40).then_some(()));
    let worse = printed(&agent.cli(&["history", "compare", "--since", "7d", "--format", "csv"])).unwrap();
    let row: Vec<_> = worse.lines().nth(1).unwrap_or_default().split(',').collect();
    assert!(
        row[4..6] == ["20", "20"] && row[7].ends_with("as slower") && !worse.contains("faster"),
        "{worse}"
    );

    let since = Some((SystemTime::now() - Duration::from_hours(24 * 14 - 12)).into());
    let filter =
        Some(HistoryFilter { since, query_ids: vec![row[6].parse().unwrap()], ..HistoryFilter::default() });
    let series = agent
        .call(
            agent
                .history()
                .get_series(GetSeriesRequest { filter, step: Duration::from_hours(24).try_into().ok() }),
        )
        .unwrap();
    let [before, after] = &series.points[..] else { panic!("{series:?}") };
    assert!(
        after.start.unwrap().seconds - before.start.unwrap().seconds == 10 * DAY
            && after.totals.as_ref().unwrap().calls == 20
    );
    assert!(
        before.p50_seconds >= 0.0018
            && after.p50_seconds >= 0.018
            && before.p50_seconds < after.p50_seconds
            && after.p50_seconds < 0.28,
        "{series:?}"
    );
    assert!(after.p99_seconds >= 0.28 && after.p99_seconds <= after.max_seconds, "{series:?}");
    assert_eq!(
        String::from_utf8(agent.cli(&["history", "series", row[6], "--since", "14d"]).stdout)
            .unwrap()
            .lines()
            .count(),
        3
    );
}

pub fn a_change_of_plan_is_shown(warehouse: Option<&Postgres>) {
    let rig = start(warehouse, "--plan-after 0s");
    let (mut holder, mut client) = (rig.server.connect(), rig.server.connect());
    holder.run("create table t as select generate_series(1, 10000) n; analyze t");
    let ran = ["", "insert into t select * from t; analyze t", "create index on t (n)"].map(|before| {
        holder.run(&format!("{before}; select pg_advisory_lock(1)"));
        client.start("select * from t where n = 7 and pg_advisory_xact_lock(1) is not null");
        let stat = rig.stat_when(with_plan(&rig, &client, "Scan").key(), "it to be slow", |it| {
            it.executor().total > 0.05
        });
        holder.run("select pg_advisory_unlock(1)");
        client.receive();
        rig.stat_when(stat.key(), "its end", |it| it.completed).query_info.unwrap()
    });
    assert!(
        ran[0].plan_id == ran[1].plan_id
            && ran[0].plan_text != ran[1].plan_text
            && ran[1].plan_id != ran[2].plan_id,
        "{ran:#?}"
    );
    wait_for(&rig.agent, "where n = 7", 3);

    let request = ListPlansRequest { only_changed: true, ..ListPlansRequest::default() };
    let plans = rig.agent.call(rig.agent.history().list_plans(request)).unwrap().plans;
    assert_eq!(
        plans.iter().map(|it| (it.plan_id, &it.template_plan_text, it.calls)).collect::<Vec<_>>(),
        [(ran[2].plan_id, &ran[2].template_plan_text, 1), (ran[0].plan_id, &"Seq Scan on t\n".into(), 2)]
    );
    let restarted = rig.agent.stop(Signal::SIGTERM).start();
    let stored = restarted.query(plans[1].query_key.unwrap()).unwrap().query_stat.unwrap();
    assert_eq!(stored.info().plan_text, ran[1].plan_text);
    assert!(printed(&restarted.cli(&["history", "plans"])).unwrap().contains(&ran[2].template_plan_text));
}

fn sessions_are_kept(warehouse: Option<&Postgres>) {
    let rig = start(warehouse, "--history-sessions-every 1s");
    let (mut holder, mut waiter, idle) = (rig.server.connect(), rig.server.connect(), rig.server.connect());
    holder.run("begin; select pg_advisory_lock(1)");
    waiter.start("select pg_advisory_lock(1)");
    let snapshots =
        || {
            rig.agent
                .call(rig.agent.history().list_session_snapshots(ListSessionSnapshotsRequest {
                    limit: 1000,
                    ..Default::default()
                }))
                .unwrap()
                .sessions
        };
    let of = |pid: i32| {
        snapshots().into_iter().filter(move |it| it.session_key.unwrap().sess_id == i64::from(pid))
    };
    // The first can be older than the first report of the statement.
    let blocked = eventually("three snapshots of the wait", || {
        let mut blocked = of(waiter.pid)
            .filter(|it| it.session_info.as_ref().unwrap().blocked_by_sess_id == i64::from(holder.pid));
        blocked.next().filter(|_| blocked.count() >= 2)
    });
    assert_eq!((blocked.text(), blocked.key()), ("select pg_advisory_lock(1)", rig.running(&waiter).key()));
    assert!(blocked.total_metrics.cpu() > 0.0);
    let before = of(idle.pid).count();
    let seen = of(waiter.pid).count();
    eventually("more snapshots", || of(waiter.pid).nth(seen + 1));
    assert_eq!(of(idle.pid).count(), before, "an idle session is not stored again");
    assert!(snapshots().iter().all(|it| it.session_info.as_ref().unwrap().application_name != "yagpcc"));
    assert!(
        printed(&rig.agent.cli(&["history", "sessions"]))
            .unwrap()
            .contains(&format!("blocked by {}", holder.pid))
    );
}

pub fn check_no_feedback(server: &Postgres, collector: &str) {
    let launch = Launch::new(
        server,
        &format!("--collector {collector} --min-precise-duration 0s --history-sessions-every 1s"),
    );
    let (agent, mut client) = (launch.with("--history", server.url()).start(), server.connect());
    agent.wait_for_first_poll();
    for round in 1..=3 {
        client.run("select pg_sleep(0.7)");
        wait_for(&agent, "pg_sleep(0.7)", round);
    }
    assert_eq!(["copy ", "delete from", "commit", "texts"].map(|text| calls(&agent, text)), [0; 4]);
    assert_eq!(client.value::<u32>("select count(*) from yagpcc.sessions where application = 'yagpcc'"), 0);
}

#[test]
fn the_monitored_server_can_hold_its_own_history() {
    let _turn = together();
    for collector in &["lean", "procfs"] {
        check_no_feedback(&Postgres::start(18, &[]), collector);
    }
}

#[test]
fn a_bad_question_is_refused_with_its_cause() {
    let agent = Launch::watching([], "--collector procfs").start();
    let now = Some(SystemTime::now().into());
    let listing = |filter, order_by: &str, limit, token: &str| ListQueriesRequest {
        filter: Some(filter),
        order_by: order_by.into(),
        limit,
        page_token: token.into(),
    };
    for (request, cause) in [
        (listing(with_text(&"x".repeat(2000)), "", 0, ""), "1024 bytes"),
        (listing(HistoryFilter { since: now, until: now, ..with_text("") }, "", 0, ""), "before its until"),
        (
            listing(HistoryFilter { statuses: vec![QueryStatus::Start.into()], ..with_text("") }, "", 0, ""),
            "only the statuses",
        ),
        (listing(HistoryFilter { query_ids: vec![1; 101], ..with_text("") }, "", 0, ""), "100 values"),
        (listing(with_text(""), "cpu_ns; drop table texts", 0, ""), "no metric"),
        (listing(with_text(""), "", 1001, ""), "1000 at most"),
        (listing(with_text(""), "", 0, "1.2.3"), "page_token"),
    ] {
        let status = agent.call(agent.history().list_queries(request)).unwrap_err();
        assert!(status.code() == Code::InvalidArgument && status.message().contains(cause), "{status:?}");
    }
    for (arguments, cause) in [
        ("series --step 1s", "a minute at least"),
        ("series --step 1m --since 30d", "2000 points"),
        ("--since soon", "write it as 2h"),
    ] {
        let said =
            printed(&agent.cli(&["history"].into_iter().chain(arguments.split(' ')).collect::<Vec<_>>()))
                .unwrap_err();
        assert!(said.contains(cause), "{said}");
    }
}
