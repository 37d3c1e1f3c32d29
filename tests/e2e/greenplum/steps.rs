//! Each step of a function is listed once, and has the work that the segments did for it.

use std::collections::BTreeMap;

use yagpcc_proto::QueryStat;
use yagpcc_tests::{Client, cpu_seconds, eventually, greenplum::by_version};

use super::{cluster_tests, costs::processes, hosts::spread};
use crate::rig::{Described, Figures, Level, Rig, assert_near};

cluster_tests! {
    together [each_step_has_its_own_work_on_one_host_and_on_many]
    at_detail: Detail,
}

/// Every kind of step, with utility commands first, last and in a row. `{}` is the server's directory.
const STEPS: [&str; 17] = [
    "create index first on big (s)",
    "create index second on big (m)",
    "truncate small",
    "insert into small select n, n from generate_series(1, 100) n",
    "create index third on big (n, s)",
    "create table made as select * from big where n <= 50000 distributed by (m)",
    "analyze made",
    "alter table made alter column s type varchar(40) using md5(s)",
    "alter table made set distributed by (n)",
    "create table selected (like made)",
    "explain analyze select count(*) from big where s like '%abc%'",
    "copy made to '{}/made'",
    "copy selected from '{}/made'",
    "refresh materialized view sums",
    "select count(*) from small",
    "drop table made, selected",
    "create index last on big (s, m)",
];

const UNDO: &str = "drop index first, second, third, last";

/// What a statement's processes used, in CPU seconds.
#[derive(Clone, Copy, Debug, Default)]
struct Cpu {
    coordinator: f64,
    segments: f64,
}

fn cpu_of(rig: &Rig, stat: &QueryStat) -> Cpu {
    let parts = rig.agent.query(stat.key()).unwrap().segment_query_metrics;
    let coordinator = parts[0].segment_metrics.cpu();
    Cpu { coordinator, segments: parts[1..].iter().map(|part| part.segment_metrics.cpu()).sum() }
}

/// Runs the steps in one DO block. After each, the block waits for a lock, so that the kernel can be
/// asked what the segments have used. Returns their CPU seconds for each step.
fn run_and_measure(rig: &Rig, client: &mut Client, steps: &[String]) -> Vec<f64> {
    let mut gate = rig.server.connect();
    let mut body = Vec::new();
    for (number, step) in steps.iter().enumerate() {
        gate.run(&format!("select pg_advisory_lock({number})"));
        // An assignment of a simple expression is no statement, and takes no count.
        body.push(format!("execute $step${step}$step$; passed := pg_advisory_xact_lock_shared({number});"));
    }
    let executors: Vec<_> =
        processes(rig, client.session).into_iter().filter(|&pid| pid != client.pid).collect();
    let mut known: BTreeMap<_, _> = executors.into_iter().map(|pid| (pid, cpu_seconds(pid))).collect();
    client.start(&format!("do $$ declare passed text; begin {} end $$", body.join(" ")));

    let mut used = Vec::new();
    for (number, step) in steps.iter().enumerate() {
        let waits = format!("select count(*) from pg_locks where objid = {number} and not granted");
        eventually(step, || (gate.value::<u32>(&waits) == 1).then_some(()));
        let mut seconds = 0.0;
        for pid in processes(rig, client.session).into_iter().filter(|&pid| pid != client.pid) {
            let now = cpu_seconds(pid);
            seconds += now - known.insert(pid, now).unwrap_or(0.0);
        }
        used.push(seconds);
        gate.run(&format!("select pg_advisory_unlock({number})"));
    }
    assert_eq!(client.receive().error, None);
    used
}

/// The statement that the client ran last and its steps, once every host has reported them.
fn with_steps(rig: &Rig, client: &mut Client) -> (QueryStat, Vec<QueryStat>) {
    let mut all = rig.all_since(client);
    let top = all.remove(all.iter().rposition(|stat| stat.query_level == 0).unwrap());
    let top = rig.stat_when(top.key(), "every host's part", |it| it.quality().freshness_ms == 0);
    all.retain(|stat| stat.parent_key == top.query_key);
    (top, all)
}

fn assert_within_parent(rig: &Rig, parent: &QueryStat, steps: &[QueryStat]) {
    let whole = cpu_of(rig, parent);
    let parts: Vec<_> = steps.iter().map(|step| cpu_of(rig, step)).collect();
    let coordinator: f64 = parts.iter().map(|part| part.coordinator).sum();
    let segments: f64 = parts.iter().map(|part| part.segments).sum();
    let seconds: f64 = steps.iter().map(|step| step.executor().total).sum();
    assert!(coordinator <= whole.coordinator && segments <= whole.segments + 1e-6, "{parts:?} in {whole:?}");
    assert!(seconds <= parent.executor().total, "{seconds} s in {parent:?}");
    assert_near("the steps' work on segments", segments, whole.segments, 0.05, 0.03);
}

fn check_steps(rig: &Rig, optimizer: &str) {
    let mut client = rig.server.connect();
    client.run(&format!("set optimizer = {optimizer}"));
    // A commit is no step, and it can be costly, as when it has to make a WAL file.
    client.run("begin");
    let directory = rig.server.directory().display().to_string();
    let steps = STEPS.map(|step| step.replace("{}", &directory));
    let reference = run_and_measure(rig, &mut client, &steps);
    let (top, mut found) = with_steps(rig, &mut client);
    // With GPORCA, the server evaluates the string of each EXECUTE in a statement of its own.
    found.retain(|stat| stat.text() != "SELECT '********'");
    assert_eq!(found.iter().map(Described::text).collect::<Vec<_>>(), steps);
    for (step, reference) in found.iter().zip(reference) {
        let used = cpu_of(rig, step).segments;
        if step.text().contains("set distributed") && by_version(false, true) {
            // Greenplum 7 ends the step's readers, which takes their share out of the reference.
            assert!(used > reference - 0.01, "{used} s, and the writers alone used {reference}");
        } else {
            assert_near(step.text(), used, reference, 0.03, 0.01);
        }
        assert!(!step.quality().partial.iter().any(|name| name == "total"), "its end is seen: {step:?}");
    }
    assert_eq!(found[5].rows(), 50_000);
    assert_within_parent(rig, &top, &found);
    client.run(UNDO);

    // Here nothing lies between the steps, and the first of them run under the loop's count.
    client.run(
        "create or replace function looped() returns void language plpgsql as $$ declare r record; begin \
            for r in select n from small where n <= 2 loop \
                create index looped on big (s); drop index looped; \
            end loop; \
        end $$",
    );
    client.run("select looped()");
    let (top, found) = with_steps(rig, &mut client);
    let [cursor, create, drop, create_again, drop_again] = &found[..] else { panic!("{found:?}") };
    let least = cpu_of(rig, create).segments.min(cpu_of(rig, create_again).segments);
    for cheap in [cursor, drop, drop_again] {
        assert!(cpu_of(rig, cheap).segments < least / 4.0, "{cheap:?} beside {least} s");
    }
    assert_within_parent(rig, &top, &found);

    // Only a function in SQL can select into a table.
    client.run(
        "create or replace function in_sql() returns void language sql as 'select * into kept from big'",
    );
    client.run("select in_sql()");
    let (top, found) = with_steps(rig, &mut client);
    assert_eq!(found.iter().map(Figures::rows).collect::<Vec<_>>(), [200_000]);
    assert_within_parent(rig, &top, &found);
    client.run("rollback");
}

fn each_step_has_its_own_work_on_one_host_and_on_many(level: Level) {
    let mut cluster = spread(level, |launch, n| launch.with_clock_ahead([420, -240][n]));
    let sums = "create materialized view sums as select m, max(s) from big group by m distributed by (m)";
    cluster.rig.server.connect().run(sums);
    check_steps(&cluster.rig, "on");
    std::mem::swap(&mut cluster.rig.agent, &mut cluster.reference);
    check_steps(&cluster.rig, "off");
}
