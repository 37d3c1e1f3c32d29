//! Rules on a real Greenplum: the segments' figures, queues and groups, and a failover.

use std::{thread, time::Duration};

use nix::sys::signal::Signal;
use yagpcc_tests::{Hook, Launch, Postgres, eventually, greenplum::by_version, signal};

use super::{cluster_tests, control_groups::ControlGroups, hosts::spread_with_master, with_tables};
use crate::{
    rig::{Described, Level, Rig, Setup, printed},
    rules::{
        CANCELED, NAP, TERMINATED, connect, ending, hit_of, hits_on, listed, near_miss, reload, webhook_line,
        with_file,
    },
};

cluster_tests! {
    together [the_segments_figures_meet_rules, waits_in_queues_and_on_segments_meet_rules]
    detail: Detail, lean: Lean,
}

cluster_tests! {
    together [
        a_statement_is_moved_to_another_group,
        skew_needs_every_host_and_a_profile_covers_them,
        after_a_failover_only_the_new_master_acts,
    ]
    at_detail: Detail,
}

fn watch(level: Level, server: Postgres, arguments: &str, file: &str) -> Rig {
    crate::rules::watch(Setup { major: 0, level }, server, arguments, file)
}

/// Keeps busy for hours the segments that have the rows of `small` which meet a condition.
fn burn_where(condition: &str) -> String {
    format!("select count(*) from (select generate_series(1, 1e12::int8) from small where {condition}) x")
}

fn cancel(server: &Postgres, client: &mut yagpcc_tests::Client) {
    server.connect().run(&format!("select pg_cancel_backend({})", client.pid));
    assert_eq!(ending(client), CANCELED);
}

const SEGMENT_RULES: &str = "\
rules:
  - {name: skewed, match: {application: skew}, when: {skew: 0.45}, action: cancel}
  - {name: busy, match: {application: skew}, when: {cpu: 4s}, action: notify}
  - {name: wide, match: {application: wide}, when: {slices: 4}, action: terminate}
  - {name: spilling, match: {application: sorter}, when: {spill: 20MiB}, action: cancel}
  - {name: long, match: {application: timed}, when: {time: 2s}, action: cancel}
";

fn the_segments_figures_meet_rules(level: Level) {
    let server = with_tables(Postgres::start_greenplum(&["optimizer = off"]));
    // History is in the cluster itself, which the hits must go into too.
    let history = format!("--history {}", server.url());
    let rig = &watch(level, server, &history, SEGMENT_RULES);

    let mut client = connect(&rig.server, "skew");
    client.start(&burn_where("true"));
    hit_of(&rig.agent, &client, "busy");
    assert_eq!(hits_on(&rig.agent, &client).len(), 1);
    cancel(&rig.server, &mut client);
    client.start(&burn_where("gp_segment_id + 0 = 1"));
    assert_eq!(ending(&mut client), CANCELED);
    assert!((0.45..=0.5).contains(&hit_of(&rig.agent, &client, "skewed").figures[0].value));

    let mut client = connect(&rig.server, "wide");
    let slices_of = |client: &mut yagpcc_tests::Client, sql: &str| {
        1 + client
            .run(&format!("explain {sql}"))
            .rows
            .iter()
            .filter(|line| line[0].contains("(slice"))
            .count()
    };
    let narrow = "select pg_sleep(2), count(*) from big a join big b on a.n = b.m";
    let wide = "select pg_sleep(60), count(*) from big a join big b on a.s = b.s";
    assert_eq!([narrow, wide].map(|sql| slices_of(&mut client, sql)), [3, 4]);
    client.run(narrow);
    client.start(wide);
    assert_eq!(ending(&mut client), TERMINATED);

    let mut client = connect(&rig.server, "sorter");
    client.run("set statement_mem = '2MB'");
    let sort = |copies: u32| {
        let rows = format!("select n, s from big, generate_series(1, {copies})");
        format!(
            "select count(*) from (select rank() over (partition by n order by s) r from ({rows}) copies) ranked where pg_sleep(60 + r) is not null"
        )
    };
    let on_disk = || -> u64 {
        let files =
            rig.server.segments.iter().flat_map(|it| it.data().join("base/pgsql_tmp").read_dir()).flatten();
        files.flatten().filter_map(|file| file.metadata().ok()).map(|metadata| metadata.len()).sum()
    };
    client.start(&sort(1));
    eventually("a smaller spill", || (on_disk() > 5 << 20).then_some(()));
    thread::sleep(Duration::from_secs(2));
    assert!(on_disk() < 20 << 20 && hits_on(&rig.agent, &client).is_empty());
    cancel(&rig.server, &mut client);
    client.start(&sort(8));
    assert_eq!(ending(&mut client), CANCELED);
    let hit = hit_of(&rig.agent, &client, "spilling");
    let stat = rig.stat(hit.statement.unwrap().query_key.unwrap());
    assert!(stat.text() == sort(8) && hit.figures[0].value >= 20.0 * 1_048_576.0);

    // A string is one statement here, at every level.
    let mut client = connect(&rig.server, "timed");
    near_miss(&mut client, "select pg_sleep(1.5)", Duration::from_secs(2));
    client.start(&format!("select count(*) from small; {NAP}"));
    assert_eq!(ending(&mut client), CANCELED);

    let stored = "select count(distinct rule_name) from yagpcc.rule_hits";
    eventually("the hits' rows", || (client.value::<u32>(stored) == 5).then_some(()));
    eventually("a test to find them", || {
        let tested = printed(&rig.agent.cli(&["rules", "test", "--hits", "--format", "csv"])).unwrap();
        ["skewed,cancel,done", "spilling,cancel,done", "long,cancel,done"]
            .iter()
            .all(|it| tested.contains(it))
            .then_some(())
    });
}

const WAIT_RULES: &str = "\
rules:
  - {name: queued, match: {resource_group: narrow}, when: {waiting: 2s}, action: cancel}
  - {name: in-the-way, when: {blocks: 1, blocking_time: 2s}, action: terminate}
  - {name: forgotten, match: {application: idler}, when: {idle_in_transaction: 2s}, action: terminate}
  - {name: ancient, except: {user: [postgres, analyst]}, when: {transaction_age: 1ms}, action: terminate}
";

fn waits_in_queues_and_on_segments_meet_rules(level: Level) {
    let settings = ["gp_resource_manager = queue", "gp_enable_global_deadlock_detector = on"];
    let rig = &watch(level, with_tables(Postgres::start_greenplum(&settings)), "", WAIT_RULES);
    let mut admin = rig.server.connect();
    admin.run("create resource queue narrow with (active_statements = 1)");
    admin.run("create role analyst login resource queue narrow; grant select on small to analyst");
    thread::scope(|scope| {
        scope.spawn(|| {
            let [mut first, mut second] =
                [(); 2].map(|()| rig.server.try_connect("analyst", "postgres").unwrap());
            first.start("select pg_sleep(60) from small limit 1");
            let key = rig.running(&first).key();
            rig.stat_when(key, "its slices", |stat| stat.slices > 1);
            second.start("select count(*) from small");
            assert_eq!(ending(&mut second), CANCELED);
            // To have a place in a queue is not to block those who wait for one.
            assert_eq!(hits_on(&rig.agent, &first), []);
        });
        scope.spawn(|| {
            let [mut holder, mut waiter] = [(); 2].map(|()| rig.server.connect());
            holder.run("begin");
            holder.run("update big set m = 0 where n = 1");
            waiter.start("update big set m = 1 where n = 1");
            assert_eq!([ending(&mut waiter), ending(&mut holder)], ["", TERMINATED]);
            hit_of(&rig.agent, &holder, "in-the-way");
        });
        scope.spawn(|| {
            let [mut idler, mut outside] = [(); 2].map(|()| connect(&rig.server, "idler"));
            idler.run("begin");
            assert_eq!(ending(&mut idler), TERMINATED);
            outside.run("select 1");
        });
    });
    assert!(listed(&rig.agent).hits.iter().all(|hit| hit.rule != "ancient"));
}

fn a_statement_is_moved_to_another_group(level: Level) {
    let groups = ControlGroups::new();
    let rules = "\
rules:
  - {name: demote, match: {resource_group: quick}, when: {time: 2s}, action: {move: slow}}
  - {name: astray, match: {application: astray}, when: {time: 1s}, action: {move: nowhere}}
";
    let rig = watch(level, with_tables(Postgres::start_greenplum(&[groups.setting])), "", rules);
    let mut admin = rig.server.connect();
    let limits = by_version("cpu_rate_limit = 10, memory_limit = 15", "cpu_max_percent = 50");
    for group in ["quick", "slow"] {
        admin.run(&format!("create resource group {group} with (concurrency = 5, {limits})"));
    }
    admin.run("create role analyst login resource group quick; grant select on small to analyst");
    let [mut client, mut brief] = [(); 2].map(|()| rig.server.try_connect("analyst", "postgres").unwrap());
    let mut astray = connect(&rig.server, "astray");
    client.start("select pg_sleep(60) from small limit 1");
    astray.start(NAP);
    brief.run("select pg_sleep(0.3)");

    let hit = hit_of(&rig.agent, &client, "demote");
    assert_eq!((&*hit.outcome, &*hit.action), ("done", "move: slow"), "{hit:?}");
    assert_eq!(
        admin.value::<String>(&format!("select rsgname from pg_stat_activity where pid = {}", client.pid)),
        "slow"
    );
    let failed = hit_of(&rig.agent, &astray, "astray");
    assert!(failed.outcome == "failed" && failed.reason.contains("nowhere"), "{failed:?}");
    assert_eq!(listed(&rig.agent).hits.len(), 2);
}

fn skew_needs_every_host_and_a_profile_covers_them(level: Level) {
    let rules = "\
rules:
  - {name: skewed, when: {skew: 0.3}, action: cancel}
  - {name: look, when: {cpu: 1s}, action: profile}
";
    let spread =
        spread_with_master(level, |master| with_file(master, ""), |launch, _| with_file(launch, rules));
    let Rig { agent, server } = &spread.rig;
    reload(agent, rules);
    let mut client = server.connect();
    client.start(&burn_where("true"));
    let id = hit_of(agent, &client, "look").profile_id.to_string();
    thread::sleep(Duration::from_secs(2));
    cancel(server, &mut client);
    let file = agent.launch.home().join("kept.folded");
    printed(&agent.cli(&["profile", "--id", &id, "--per-segment", "--output", file.to_str().unwrap()]))
        .unwrap();
    let stacks = std::fs::read_to_string(file).unwrap();
    assert!(stacks.contains("segment 0;") && stacks.contains("segment 1;"), "{stacks}");

    // A host that has stopped reporting looks idle, and is not.
    reload(agent, "rules:\n  - {name: skewed, when: {skew: 0.3}, action: cancel}\n");
    client.start(&burn_where("n > 0"));
    let key = spread.rig.running(&client).key();
    eventually("both hosts' slices", || {
        (spread.rig.slices(key).slices.iter().filter(|it| it.slice_id > 0).count() == 2).then_some(())
    });
    signal(spread.segments[0].pid(), Signal::SIGSTOP);
    let shown =
        spread.rig.stat_when(key, "a false skew", |stat| stat.skew.is_some_and(|skew| skew.skew > 0.4));
    thread::sleep(Duration::from_secs(1));
    signal(spread.segments[0].pid(), Signal::SIGCONT);
    assert!(hits_on(agent, &client).iter().all(|hit| hit.rule == "look"), "{shown:?}");
    cancel(server, &mut client);

    agent.host_when("sdw0", &["alive", "probation", "blacklisted"]);
    client.start(&burn_where("gp_segment_id + 0 = 0"));
    assert_eq!(ending(&mut client), CANCELED);
    assert!(spread.segments.iter().all(|segment| !segment.log().contains("rule skewed")));
}

fn after_a_failover_only_the_new_master_acts(level: Level) {
    let hook = Hook::start(None);
    let rules = "\
rules:
  - {name: long, when: {time: 2s}, action: cancel}
  - {name: seen, when: {time: 1s}, action: notify}
  - {name: old, match: {application: idler}, when: {transaction_age: 8s}, action: notify}
";
    let mut server = with_tables(Postgres::start_greenplum(&[]));
    let standby = server.add_standby();
    let master = |beside: &Postgres, name: &str| {
        let launch = Launch::watching([beside], &format!("--collector {level:?} --hostname {name}"));
        with_file(launch, &(webhook_line(&hook) + rules)).start()
    };
    let (first, second) = (master(&server, "mdw"), master(&standby, "smdw"));
    first.wait_for_first_poll();
    let cancelled_on = |server: &Postgres| {
        let mut client = server.connect();
        client.start(NAP);
        assert_eq!(ending(&mut client), CANCELED);
    };
    cancelled_on(&server);
    hook.first_accepted("long");

    // The old master must make nothing of the session that it saw last.
    let mut idler = server.connect();
    idler.run("set application_name = idler");
    idler.run("begin");
    let opened = std::time::Instant::now();
    eventually("the transaction", || first.session(idler.session)?.session_info?.xact_start);
    server.stop(Signal::SIGQUIT);
    standby.promote();
    eventually("the promotion", || second.status().servers.pop());
    second.wait_for_first_poll();
    cancelled_on(&standby);
    eventually("its notification", || (hook.accepted("long").len() == 2).then_some(()));
    thread::sleep(Duration::from_secs(10).saturating_sub(opened.elapsed()));

    let is_of_nap_or_idler = |body: &serde_json::Value| body["query_text"] == NAP || body["rule"] == "old";
    let bodies = hook.requests().into_iter().map(|request| request.body).filter(is_of_nap_or_idler);
    let told: Vec<_> =
        bodies.map(|body| format!("{} {}", body["host"], body["rule"]).replace('"', "")).collect();
    assert_eq!(told, ["mdw seen", "mdw long", "smdw seen", "smdw long"]);
}
