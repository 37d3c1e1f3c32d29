//! Tests for the virtual machines of `cargo xtask matrix`. They start services and set the clock.

use std::{
    collections::BTreeMap,
    fs,
    process::Command,
    time::{Duration, Instant, SystemTime},
};

use nix::{sys::time::TimeSpec, time::ClockId};
use yagpcc_tests::{Postgres, cpu_seconds, eventually, unprivileged_user};

use super::{check_main_job, check_pid_reuse};
use crate::rig::{Described, Figures, Level, Setup, assert_near, burn, printed, seconds};

fn require_guest() {
    assert!(
        fs::read_to_string("/proc/cmdline").unwrap().contains("yagpcc.guest"),
        "this would change a real host"
    );
}

fn run(program: &str, arguments: &str) -> Result<String, String> {
    printed(&Command::new(program).args(arguments.split(' ')).output().unwrap())
}

/// The costliest rows with this in their text, each by its columns' names.
fn costliest(text: &str) -> Vec<BTreeMap<String, String>> {
    let listed = run("yagpcc", "queries --costliest 100 --format csv").unwrap();
    let header: Vec<_> = listed.lines().next().unwrap().split(',').map(String::from).collect();
    let row = |line: &str| header.iter().cloned().zip(line.split(',').map(String::from)).collect();
    listed.lines().filter(|line| line.contains(text)).map(row).collect()
}

#[test]
#[ignore = "it needs a virtual machine; `cargo xtask test` and `cargo xtask matrix` start one"]
fn the_packaged_service_counts_statements_at_both_levels() {
    require_guest();
    let config = fs::read_to_string("/etc/yagpcc/yagpcc.yaml").unwrap();
    fs::write(
        "/etc/yagpcc/yagpcc.yaml",
        config.replace("[postgres,", &format!("[{},", unprivileged_user().name)),
    )
    .unwrap();
    let server = Postgres::start(15, &[]);
    // There is no journal here.
    fs::create_dir("/etc/systemd/system/yagpcc.service.d").unwrap();
    fs::write("/etc/systemd/system/yagpcc.service.d/log.conf", "[Service]\nStandardOutput=append:/tmp/log\n")
        .unwrap();
    run("systemctl", "start yagpcc").unwrap();
    eventually("the agent to listen", || {
        let (state, log) = (run("systemctl", "status yagpcc"), fs::read_to_string("/tmp/log").ok()?);
        assert!(state.is_ok() && !log.contains("WARN"), "{state:?}\n{log}");
        log.contains("collecting at detail; listening").then_some(())
    });
    for level in ["detail", "lean"] {
        run("yagpcc", &format!("cluster set collector={level}")).unwrap();
        eventually("its level", || {
            run("yagpcc", "cluster").ok().filter(|said| said.contains(&format!(" {level} ")))
        });
        let mut client = server.connect();
        (0..50).for_each(|number| _ = client.run(&format!("select {number} as short_{level}")));
        let before = cpu_seconds(client.pid);
        client.run(&format!("{} -- long_{level}", burn(300_000)));
        let used = cpu_seconds(client.pid) - before;

        let long = eventually("the long statement", || {
            costliest(&format!("long_{level}")).pop().filter(|it| it["status"] == "done")
        });
        assert_near("CPU", long["cpu"].parse().unwrap(), used, 0.1, 0.01);
        let shown = run("yagpcc", &format!("query {} --format json", long["key"])).unwrap();
        let shown: serde_json::Value = serde_json::from_str(&shown).unwrap();
        assert_eq!(shown["queriesData"]["queryStat"]["dataQuality"]["collectorLevel"], level, "{shown}");
        let short = costliest(&format!("short_{level}"));
        assert_eq!(short.iter().map(|it| it["calls"].parse::<u32>().unwrap()).sum::<u32>(), 50, "{short:?}");
    }

    let mut client = server.connect();
    client.start("select count(*) as endless from (select generate_series(1, 1e10)) numbers");
    let key = eventually("the endless statement", || costliest("endless").pop())["key"].clone();
    let profile = run("yagpcc", &format!("profile {key} --seconds 1 --output /tmp/profile.svg")).unwrap();
    assert!(fs::read_to_string("/tmp/profile.svg").unwrap().contains("standard_ExecutorRun"), "{profile}");
    run("yagpcc", &format!("cancel --yes {key}")).unwrap();
    assert_eq!(client.receive().error.unwrap().0, "57014");
    assert!(run("yagpcc", "history --text long_lean").unwrap().contains("done"));
    check_reload_and_restart();
}

/// The running unit reloads, comes back after a stray SIGTERM, and stays down after `stop-agent`.
fn check_reload_and_restart() {
    let property = |name: &str| run("systemctl", &format!("show yagpcc --value -p {name}")).unwrap();
    let wait_for_lines = |text: &str, count: usize| {
        eventually(text, || {
            (fs::read_to_string("/tmp/log").ok()?.matches(text).count() == count).then_some(())
        });
    };
    run("systemctl", "reload yagpcc").unwrap();
    wait_for_lines("SIGHUP", 1);
    assert_eq!(property("NRestarts"), "0\n");

    yagpcc_tests::signal(property("MainPID").trim().parse().unwrap(), nix::sys::signal::Signal::SIGTERM);
    wait_for_lines("listening on", 2);

    let host = fs::read_to_string("/proc/sys/kernel/hostname").unwrap();
    run("yagpcc", &format!("cluster stop-agent {}", host.trim())).unwrap();
    // A unit that waits to be restarted is `activating`.
    eventually("the unit to stop", || (property("ActiveState") == "inactive\n").then_some(()));
    assert_eq!(property("Result"), "success\n");
}

fn step_clock(by_seconds: i64) {
    let now = ClockId::CLOCK_REALTIME.now().unwrap();
    ClockId::CLOCK_REALTIME.set_time(TimeSpec::new(now.tv_sec() + by_seconds, now.tv_nsec())).unwrap();
}

#[test]
#[ignore = "it needs a virtual machine; `cargo xtask test` and `cargo xtask matrix` start one"]
fn a_step_of_the_clock_or_a_reused_pid_changes_no_figure() {
    require_guest();
    let rig = Setup { major: 15, level: Level::Lean }.start(&[]);
    let (mut client, mut gate) = (rig.server.connect(), rig.server.connect());
    for (lock, step) in [(1, 3600), (2, -7200)] {
        gate.run(&format!("select pg_advisory_lock({lock})"));
        let began = Instant::now();
        client.start(&format!("select pg_advisory_lock({lock})"));
        let key = rig.running(&client).key();
        step_clock(step);
        std::thread::sleep(Duration::from_secs(2));
        assert_eq!(rig.running(&client).key(), key);
        let (so_far, at_most) = (rig.stat(key).executor().total, began.elapsed().as_secs_f64());
        assert!(so_far <= at_most, "{so_far} s of {at_most} s, after a step of {step} s");
        gate.run(&format!("select pg_advisory_unlock({lock})"));
        client.receive();
        let (lasted, across) = (began.elapsed().as_secs_f64(), rig.last(&mut client));
        assert_eq!(across.key(), key);
        assert_near("its time", across.executor().total, lasted, 0.0, 0.5);

        let now = seconds(Some(SystemTime::now().into()));
        assert_near(
            "the next one's start",
            seconds(check_main_job(&rig, &rig.server).start_time),
            now,
            0.0,
            60.0,
        );
    }
    check_pid_reuse(&rig, |last| fs::write("/proc/sys/kernel/ns_last_pid", last.to_string()).unwrap());
}
