//! Each kind of wait is provoked, and must then be most of its statement's time.

use std::{
    fs::File,
    sync::atomic::{AtomicBool, Ordering},
    thread,
    time::Instant,
};

use nix::{
    sched::{CpuSet, sched_getaffinity, sched_setaffinity},
    sys::stat::Mode,
    unistd::{Pid, mkfifo},
};
use yagpcc_proto::{QueryStat, TimeBreakdown};
use yagpcc_tests::Client;

use crate::rig::{Described, Figures, Level, Rig, Setup, assert_near, printed, tests_for};

tests_for! {
    together [each_kind_of_sleep_dominates]
    detail: 15 Detail, lean: 15 Lean, detail_12: 12 Detail, lean_18: 18 Lean, procfs: 15 Procfs,
}

tests_for! {
    alone [each_kind_of_running_dominates]
    running_lean: 15 Lean,
}

pub fn parts(it: &TimeBreakdown) -> [(&'static str, f64); 8] {
    [
        ("user", it.user_cpu),
        ("kernel", it.kernel_cpu),
        ("cpu_wait", it.cpu_wait),
        ("disk", it.disk),
        ("locks", it.locks),
        ("interconnect", it.interconnect),
        ("client", it.client),
        ("rest", it.rest),
    ]
}

#[track_caller]
pub fn assert_dominates(name: &str, breakdown: Option<TimeBreakdown>) {
    let (elapsed, parts) = (breakdown.unwrap().elapsed, parts(&breakdown.unwrap()));
    assert!(parts.iter().any(|part| part.0 == name && part.1 > elapsed / 2.0), "{name} in {parts:?}");
    assert_near("the sum", parts.iter().map(|part| part.1).sum(), elapsed, 0.0, 1e-6);
}

/// Lets a statement run for two seconds, and cancels it.
pub fn after_a_while(rig: &Rig, client: &mut Client) -> QueryStat {
    let key = rig.stat_when(rig.running(client).key(), "two seconds", |it| it.executor().total > 2.0).key();
    rig.server.connect().run(&format!("select pg_cancel_backend({})", client.pid));
    client.receive();
    rig.stat_when(key, "its end", |it| it.completed)
}

fn each_kind_of_sleep_dominates(setup: Setup) {
    let rig = setup.start(&[]);
    let [mut holder, mut locked, mut unread, mut starved, mut sleeper] =
        [(); 5].map(|()| rig.server.connect());
    // To the server, a pipe that nobody writes to is a file that is slow.
    let pipe = rig.server.directory().join("pipe");
    mkfifo(&pipe, Mode::S_IRWXU | Mode::S_IROTH).unwrap();
    let writer = File::options().read(true).write(true).open(&pipe).unwrap();
    holder.run("create table t (n int); create table u (n int)");
    holder.run("begin; lock t");
    locked.start("select * from t");
    unread.start("select repeat('x', 1000), generate_series(1, 1e9)");
    starved.start(&format!("copy u from '{}'", pipe.display()));
    let began = Instant::now();
    sleeper.run("select pg_sleep(2)");
    let (slept, waited) = (
        began.elapsed().as_secs_f64(),
        rig.session_when(&sleeper, "its end", |it| {
            it.running_query_info.as_ref().is_some_and(|it| it.end_time.is_some())
        }),
    );

    let breakdown = rig.stat(waited.key()).time_breakdown;
    assert_dominates("rest", breakdown);
    assert!((2.0..=slept).contains(&breakdown.unwrap().elapsed), "{breakdown:?}");
    assert_dominates("disk", rig.running(&starved).time_breakdown);
    drop(writer);
    assert_dominates("client", after_a_while(&rig, &mut unread).time_breakdown);
    let stat = after_a_while(&rig, &mut locked);
    assert_dominates("locks", stat.time_breakdown);
    let is_sampled = |name| stat.quality().sampled.iter().any(|it| it == name);
    assert_eq!(
        (is_sampled("times.locks"), is_sampled("times.cpu_wait")),
        (true, setup.level == Level::Procfs)
    );
    let shown = printed(&rig.agent.cli(&["query", &yagpcc_present::units::key(stat.query_key)])).unwrap();
    assert!(
        shown.lines().any(|line| line.starts_with("  locks") && line.contains('~') && line.contains('█')),
        "{shown}"
    );
}

fn each_kind_of_running_dominates(setup: Setup) {
    let rig = setup.start(&[]);
    let mut client = rig.server.connect();
    let counts = "do $$ begin loop null; end loop; end $$";
    for (part, sql) in [
        ("user", counts),
        (
            "kernel",
            "do $$ begin loop perform pg_read_binary_file('/dev/urandom', 0, 1000000); end loop; end $$",
        ),
    ] {
        client.start(sql);
        let stat = after_a_while(&rig, &mut client);
        assert_dominates(part, stat.time_breakdown);
    }

    let (allowed, mut one, is_over) =
        (sched_getaffinity(Pid::from_raw(0)).unwrap(), CpuSet::new(), AtomicBool::new(false));
    one.set((0..CpuSet::count()).find(|&cpu| allowed.is_set(cpu).unwrap()).unwrap()).unwrap();
    sched_setaffinity(Pid::from_raw(client.pid), &one).unwrap();
    let (pid, began) = (client.pid, Instant::now());
    let queued = || ::procfs::process::Process::new(pid).unwrap().schedstat().unwrap().run_delay as f64 / 1e9;
    let before = queued();
    let stat = thread::scope(|scope| {
        for _ in 0..8 {
            scope.spawn(|| {
                sched_setaffinity(Pid::from_raw(0), &one).unwrap();
                while !is_over.load(Ordering::Relaxed) && began.elapsed().as_secs() < 30 {
                    std::hint::spin_loop();
                }
            });
        }
        client.start(counts);
        let stat = after_a_while(&rig, &mut client);
        is_over.store(true, Ordering::Relaxed);
        stat
    });
    let breakdown = stat.time_breakdown.unwrap();
    assert!(breakdown.cpu_wait > 0.4 * breakdown.elapsed, "{breakdown:?}");
    assert_near("the wait for a CPU", breakdown.cpu_wait, queued() - before, 0.05, 0.15);
}
