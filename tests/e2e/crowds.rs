//! The live figures of statements when so many are running that the agent spares those that sleep.

use std::time::SystemTime;

use yagpcc_proto::QueryStat;
use yagpcc_tests::{cpu_seconds, eventually};

use crate::rig::{Described, Figures, Setup, assert_near, seconds, tests_for};

tests_for! {
    together [a_sleeper_among_many_has_its_time_and_the_work_between_its_waits]
    detail: 15 Detail, lean: 15 Lean, sampled: 15 Sampled,
}

fn elapsed(stat: &QueryStat) -> f64 {
    stat.executor().total
}

fn a_sleeper_among_many_has_its_time_and_the_work_between_its_waits(setup: Setup) {
    let rig = setup.start_with(&[], "");
    let mut gate = rig.server.connect();
    gate.run("select pg_advisory_lock(1), pg_advisory_lock(2)");
    let mut crowd: Vec<_> = (0..40).map(|_| rig.server.connect()).collect();
    for client in &mut crowd {
        client.start("select pg_advisory_lock_shared(2)");
    }
    let mut client = rig.server.connect();
    client.start(
        "select pg_advisory_lock(1), (select count(md5(n::text)) from generate_series(1, 300000) n), \
         pg_advisory_lock_shared(2)",
    );
    let key = rig.running(&client).key();
    // By then a reading is repeated for longer than the work takes.
    let asleep = rig.stat_when(key, "five seconds", |stat| elapsed(stat) > 5.0);
    let in_locks = asleep.time_breakdown.unwrap().locks;
    assert_near("the wait for the lock", in_locks, elapsed(&asleep), 0.0, 1.5);

    let before = cpu_seconds(client.pid);
    gate.run("select pg_advisory_unlock(1)");
    let waiting = "select count(*) from pg_locks where objid = 2 and not granted";
    eventually("its second wait", || (gate.value::<u32>(waiting) == 41).then_some(()));
    let worked = cpu_seconds(client.pid) - before;
    let second_wait = seconds(Some(SystemTime::now().into())) - seconds(asleep.start_time);
    let after = rig.stat_when(key, "a later reading", |stat| elapsed(stat) > second_wait + 0.5);
    assert!(worked > 0.03, "{worked}");
    assert_near("the work between the waits", after.cpu() - asleep.cpu(), worked, 0.05, 0.005);
}
