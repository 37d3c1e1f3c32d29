//! Plans, the time breakdown and profiles, across segments.

use std::fs;

use nix::sys::signal::Signal;
use object::{Object, ObjectSymbol};
use yagpcc_proto::ext::v1::{ProfileState, StartProfileRequest, start_profile_request::Target};
use yagpcc_tests::{Postgres, eventually};

use super::{cluster_tests, hosts::spread, start, watch};
use crate::{
    investigating::{
        breakdown::{after_a_while, assert_dominates},
        plans::{TABLES, check_nested, compare_with_explain, with_counts},
        profiles::{Folded, begin, over, profile_when, request, samplers, stop},
    },
    rig::{Described, Level, Rig},
};

cluster_tests! {
    together [plans_are_explains, nested_statements_have_plans, segments_nodes_show_their_rows, each_kind_of_sleep_dominates]
    detail: Detail, lean: Lean,
}

cluster_tests! {
    alone [a_profile_spans_the_hosts_and_outlives_none_of_them]
    at_detail: Detail,
}

fn with_plans(level: Level, settings: &[&str]) -> Rig {
    let server = Postgres::start_greenplum(settings);
    server.connect().run(&format!(
        "{TABLES} create table p (n int, m int) partition by range (m) (start (0) end (100) every (50)); \
         insert into p select n, m from a; create table everywhere as select * from b distributed replicated; \
         create table columns with (appendonly = true, orientation = column) as select * from b; analyze"
    ));
    watch(level, server, "--plan-after 0s")
}

fn plans_are_explains(level: Level) {
    let more = [
        "select * from a join everywhere using (m) where pg_sleep(600 + a.n) is not null",
        "select m, count(distinct n) from columns where NAP group by m",
        "select * from a x join a y on x.s = y.s where NAP",
        "set gp_cte_sharing = on; with c as (select * from b where NAP) select * from c x join c y on x.n = y.m",
        "create table made as select m, n from b where NAP distributed by (m)",
    ];
    compare_with_explain(
        &with_plans(level, &["max_connections = 250", "max_prepared_transactions = 250", "optimizer = off"]),
        &more,
    );
}

fn nested_statements_have_plans(level: Level) {
    check_nested(&with_plans(level, &[]), level == Level::Detail);
}

fn segments_nodes_show_their_rows(level: Level) {
    // A segment stalls at its first row past the 123rd.
    let sql = "select count(*) from b where n <= 123 or pg_sleep(600) is not null";
    for (setting, prefix) in [("", "explain analyze"), ("gp_enable_query_metrics = on", "")] {
        let rig = with_plans(level, &[setting]);
        let mut client = rig.server.connect();
        client.start(&format!("{prefix} {sql}"));
        with_counts(&rig, &client, "Seq Scan on b", "(so far rows=61.5 loops=2)");
    }
}

fn each_kind_of_sleep_dominates(level: Level) {
    let rig = start(level, &[]);
    let [mut holder, mut locked, mut unread, mut skewed] = [(); 4].map(|()| rig.server.connect());
    holder.run("create table t (n int)");
    holder.run("begin; lock t");
    locked.start("select * from t");
    unread.start("select repeat('x', 1000), generate_series(1, 1000000000)");
    skewed.start("select count(*) from small a join small b on a.m = b.n + 1 where a.gp_segment_id = 0 or pg_sleep(600) is null");
    assert_dominates("locks", after_a_while(&rig, &mut locked).time_breakdown);
    assert_dominates("client", after_a_while(&rig, &mut unread).time_breakdown);

    let whole = after_a_while(&rig, &mut skewed);
    assert_dominates("rest", whole.time_breakdown);
    assert_eq!(whole.time_breakdown.unwrap().segindex, 1);
    let segments = rig.agent.query(whole.key()).unwrap().segment_query_metrics;
    for (segment, part) in segments.iter().zip(["interconnect", "interconnect", "rest"]) {
        assert_dominates(part, segment.time_breakdown);
    }
}

/// Whether either symbol table of the server's executable has this function.
fn has_symbol(server: &Postgres, function: &str) -> bool {
    let bytes = fs::read(format!("/proc/{}/exe", server.pid())).unwrap();
    let elf = object::File::parse(&*bytes).unwrap();
    elf.symbols().chain(elf.dynamic_symbols()).any(|symbol| symbol.name() == Ok(function))
}

fn a_profile_spans_the_hosts_and_outlives_none_of_them(level: Level) {
    let mut cluster = spread(level, |launch, n| launch.with("--host-group", format!("rack{n}")));
    let (master, mut client) = (&cluster.rig.agent, cluster.rig.server.connect());
    client.start("select count(md5(g::text)) from (select generate_series(1, 2000000000) g from small) x");
    let target = Target::QueryKey(cluster.rig.running(&client).key());

    let whole = over(master, begin(master, request(target, 3)).unwrap());
    let folded = Folded::of(master, whole.id, true);
    assert!(whole.missing_hosts.is_empty() && whole.hosts.len() == 3, "{whole:?}");
    let mut callers = vec![";PostgresMain;", ";standard_ExecutorRun;"];
    // It is static in Greenplum 7, so a stripped one has no name for it.
    if has_symbol(&cluster.rig.server, "ExecAgg") {
        callers.push(";ExecAgg;");
    }
    for segment in ["segment 0;slice 1;on CPU", "segment 1;slice 1;on CPU"] {
        folded.assert_share(segment, &callers, 0.9);
    }
    folded.assert_share("backend;off CPU", &[";RecvTupleFrom;"], 0.5);

    let rack = over(
        master,
        begin(master, StartProfileRequest { host_group: "rack1".into(), ..request(target, 1) }).unwrap(),
    );
    Folded::of(master, rack.id, true).assert_share("", &["segment 1;"], 0.9999);

    let id = begin(master, request(target, 300)).unwrap();
    profile_when(master, id, |it| it.hosts.iter().all(|host| host.samples > 0));
    cluster.segments.remove(0).stop(Signal::SIGKILL);
    profile_when(master, id, |it| it.attempts == 2);
    let retried = stop(master, id);
    assert_eq!((retried.state(), &retried.missing_hosts[..]), (ProfileState::Done, &["sdw0".to_owned()][..]));
    assert!(Folded::of(master, id, true).with(&["segment 0;"]) < 1.0);

    let survivor = &cluster.segments[0];
    eventually("it to be idle", || (samplers(survivor) == 0).then_some(()));
    begin(master, request(target, 300)).unwrap();
    eventually("it to sample", || (samplers(survivor) > 0).then_some(()));
    yagpcc_tests::signal(master.pid(), Signal::SIGSTOP);
    eventually("it to stop for want of a master", || (samplers(survivor) == 0).then_some(()));
}
