//! A statement is charged with nothing from before its start, from after its end, or from the host.

use std::{
    fs,
    io::{self, Write},
    sync::atomic::{AtomicBool, Ordering},
    thread,
    time::{Duration, SystemTime},
};

use nix::{
    sched::{CpuSet, sched_getcpu, sched_setaffinity},
    unistd::Pid,
};
use procfs::{CurrentSI, KernelStats};
use yagpcc_collector::ebpf::{KernelFeatures, read_stolen_time};
use yagpcc_proto::QueryStat;
use yagpcc_tests::Postgres;

use super::{explained, kernel_cpu};
use crate::{
    rig::{Described, Figures, Rig, Setup, assert_near, burn, seconds, tests_for},
    turns::together,
};

tests_for! {
    alone [
        a_millisecond_stays_with_its_statement,
        no_statement_begins_before_it_is_sent,
        a_start_under_load_adds_nothing_unmarked,
    ]
    detail: 15 Detail, lean: 15 Lean, portable: 15 Portable,
}

/// Some statements in a row: what the hypervisor has stolen meanwhile, and how many had the kernel's CPU time.
struct Round {
    stolen_millis: u64,
    right: usize,
}

fn stolen_millis() -> u64 {
    KernelStats::current().unwrap().total.steal_ms().unwrap_or(0)
}

fn a_millisecond_stays_with_its_statement(setup: Setup) {
    const JUDGED_ROUNDS: usize = 9;
    const MAX_ROUNDS: usize = 80;
    let rig = setup.start(&[]);
    let pair = [burn(20_000), "select 1".into()];

    // The kernel takes stolen time off at other moments than the agent does, so it is a reference only while the
    // hypervisor steals little. The rounds are chosen by that alone, and never by their results.
    let mut rounds: Vec<Round> = Vec::new();
    let count_quiet = |rounds: &[Round]| rounds.iter().filter(|round| round.stolen_millis <= 10).count();
    while count_quiet(&rounds) < JUDGED_ROUNDS && rounds.len() < MAX_ROUNDS {
        // The statements of all rounds would not fit in the reply that lists one session's.
        let mut client = rig.server.connect();
        for sql in &pair {
            client.run(sql);
        }
        rig.since(&mut client);
        let before = stolen_millis();
        let reference: Vec<_> =
            pair.iter().cycle().take(200).map(|sql| kernel_cpu(&mut client, sql)).collect();
        let stolen_millis = stolen_millis() - before;
        let statements = rig.since(&mut client);
        assert_eq!(statements.len(), 200);
        let tolerance = reference.iter().step_by(2).copied().fold(f64::INFINITY, f64::min) / 4.0;
        let is_right = |(stat, reference): &(&QueryStat, f64)| (stat.cpu() - reference).abs() < tolerance;
        rounds
            .push(Round { stolen_millis, right: statements.iter().zip(reference).filter(is_right).count() });
    }
    rounds.sort_by_key(|round| round.stolen_millis);

    // A busy host can disturb a few rounds. Time that went to the neighbour would spoil most statements of every one.
    let mut right_per_round: Vec<_> = rounds[..JUDGED_ROUNDS].iter().map(|round| round.right).collect();
    right_per_round.sort_unstable();
    let median = right_per_round[right_per_round.len() / 2];
    assert!(median >= 180, "of 200, only {right_per_round:?} were within a quarter of the longer statement");
}

/// No test can make the host steal, but a KVM host has nearly always done so since the boot.
#[test]
fn stolen_time_matches_the_kernel() {
    // `/proc/stat` moves in hundredths of a second, and only at a timer tick.
    const LAG: Duration = Duration::from_millis(30);
    let _turn = together();
    let clocks = fs::read_to_string("/sys/devices/system/clocksource/clocksource0/available_clocksource");
    let is_kvm = clocks.unwrap().contains("kvm-clock");
    let cpu = sched_getcpu().unwrap();
    let mut only_this = CpuSet::new();
    only_this.set(cpu).unwrap();
    sched_setaffinity(Pid::from_raw(0), &only_this).unwrap();
    let kernels =
        || Duration::from_millis(KernelStats::current().unwrap().cpu_time[cpu].steal_ms().unwrap_or(0));
    if !is_kvm || kernels() <= LAG {
        // Unlike `eprintln!`, this is not captured by the test harness.
        let notice = "SKIPPED stolen_time_matches_the_kernel: no KVM host has stolen any time from this CPU";
        writeln!(io::stderr(), "{notice}").unwrap();
        return;
    }
    for features in [KernelFeatures::All, KernelFeatures::Oldest] {
        let before = kernels();
        let ours = Duration::from_nanos(read_stolen_time(features).unwrap());
        let expected = before..kernels() + LAG;
        assert!(expected.contains(&ours), "we say {ours:?}, /proc/stat says {expected:?}");
    }
}

/// With this many, some statement begins in the middle of most rounds of samples.
fn no_statement_begins_before_it_is_sent(setup: Setup) {
    let rig = &setup.start(&[]);
    let work = |number: u64| {
        let mut client = rig.server.connect();
        let pause_and_send = |turn: u64| {
            thread::sleep(Duration::from_millis(30 + (number * 37 + turn * 53) % 120));
            let sent = seconds(Some(SystemTime::now().into()));
            client.run("select pg_sleep(0.03)");
            sent
        };
        let sent: Vec<_> = (0..25).map(pause_and_send).collect();
        let seen = rig.since(&mut client);
        assert_eq!(seen.len(), sent.len());
        for (stat, sent) in seen.iter().zip(sent) {
            let early = sent - seconds(stat.start_time);
            assert!(early < 0.005, "it began {early} s before it was sent");
        }
    };
    thread::scope(|scope| (0..80).for_each(|number| drop(scope.spawn(move || work(number)))));
}

/// With this many, some statement ends while its backend is being taken in.
fn a_start_under_load_adds_nothing_unmarked(setup: Setup) {
    const NAP_AND_SCAN: &str = "select pg_sleep(0.002), (select count(*) from t)";
    let mut server = Postgres::start(setup.major, &["autovacuum = off"]);
    let mut clients: Vec<_> = (0..40).map(|_| server.connect()).collect();
    clients[0].run("create table t with (fillfactor = 10) as select generate_series(1, 200)");
    for client in &mut clients {
        client.run(&[NAP_AND_SCAN; 2].join(";"));
    }
    let expected = explained(&mut clients[0], NAP_AND_SCAN)(&["Shared Hit Blocks"]);
    let mut checked = 0;
    for _ in 0..2 {
        let over = &AtomicBool::new(false);
        let agent = thread::scope(|scope| {
            for client in &mut clients {
                scope.spawn(move || {
                    while !over.load(Ordering::Relaxed) {
                        client.run(NAP_AND_SCAN);
                    }
                    client.run(NAP_AND_SCAN);
                });
            }
            let agent =
                std::panic::catch_unwind(|| setup.launch(&server, "--min-precise-duration 0s").start());
            over.store(true, Ordering::Relaxed);
            agent.unwrap()
        });
        let rig = Rig { agent, server };
        // Records arrive in order, so once a later session's are in, theirs are too.
        rig.since(&mut rig.server.connect());
        for stat in clients.iter().flat_map(|client| rig.agent.statements(client.session)) {
            let mut marks = stat.quality().partial.iter().chain(&stat.quality().missing);
            if !marks.any(|name| name == "shared_blks_hit") {
                assert_near("hits", stat.executor().shared_blks_hit as f64, expected, 0.0, 0.0);
                checked += 1;
            }
        }
        server = rig.server;
    }
    assert!(checked > 40, "only {checked} statements were whole");
}
