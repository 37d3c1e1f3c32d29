//! Signals, the log file, and how the agent exits.

use std::{
    fs::{self, File},
    io::{BufRead, BufReader, Write},
    process::Stdio,
};

use nix::{
    sys::{
        signal::Signal,
        stat::Mode,
        wait::{Id, WaitPidFlag, WaitStatus, waitid},
    },
    unistd::{Pid, mkfifo},
};
use yagpcc_tests::{Agent, Launch, eventually, signal};

use crate::{rig::printed, turns::together};

fn idle() -> Launch {
    Launch::watching([], "--collector procfs --history off")
}

#[track_caller]
fn wait_for_line(agent: &Agent, text: &str) {
    eventually(text, || agent.log().contains(text).then_some(()));
}

#[test]
fn sighup_reopens_the_log_and_no_stray_signal_ends_the_agent() {
    let _turn = together();
    let launch = idle();
    let [log, rotated, config] = ["log", "log.1", "config"].map(|name| launch.home().join(name));

    // The agent waits at this pipe, before it has even read its configuration.
    mkfifo(&config, Mode::S_IRWXU).unwrap();
    let launch = launch.with("--config", &config);
    let mut serve = launch.subcommand("serve");
    let agent = launch.start_by(&mut serve, |command| {
        let child = command.spawn()?;
        let mut pipe = File::options().write(true).open(&config)?;
        signal(child.id().cast_signed(), Signal::SIGHUP);
        writeln!(pipe, "log_file: {}", log.display())?;
        Ok(child)
    });
    wait_for_line(&agent, "reopened the log file");

    // While the path cannot be opened, the old file goes on.
    fs::rename(&log, &rotated).unwrap();
    fs::create_dir(&log).unwrap();
    signal(agent.pid(), Signal::SIGHUP);
    let old_lines = eventually("the failure", || {
        fs::read_to_string(&rotated).ok().filter(|lines| lines.contains("cannot reopen"))
    });

    fs::remove_dir(&log).unwrap();
    signal(agent.pid(), Signal::SIGHUP);
    wait_for_line(&agent, "reopened the log file");
    signal(agent.pid(), Signal::SIGPIPE);
    for stray in [Signal::SIGUSR1, Signal::SIGUSR2, Signal::SIGALRM] {
        signal(agent.pid(), stray);
        wait_for_line(&agent, &format!("ignoring {stray}"));
    }
    let _launch = agent.stop(Signal::SIGTERM);
    assert!(fs::read_to_string(&log).unwrap().contains("stopping on SIGTERM"));
    assert_eq!(fs::read_to_string(&rotated).unwrap(), old_lines);
}

#[test]
fn the_agent_outlives_the_reader_of_its_standard_error() {
    let _turn = together();
    let launch = idle();
    let log = launch.home().join("log");
    let mut serve = launch.subcommand("serve");
    let agent = launch.start_by(&mut serve, |command| {
        let mut child = command.stderr(Stdio::piped()).spawn()?;
        let mut lines = BufReader::new(child.stderr.take().unwrap()).lines().map_while(Result::ok);
        fs::write(&log, lines.find(|line| line.contains("listening on")).unwrap_or_default() + "\n")?;
        Ok(child)
    });
    // Each of these is logged.
    printed(&agent.cli(&["cluster", "set", "min_precise_duration=1s"])).unwrap();
    agent.stop(Signal::SIGTERM);
}

#[test]
fn the_unit_can_tell_stop_agent_from_a_stray_sigterm() {
    let _turn = together();
    let unit = include_str!("../../../packaging/yagpcc.service");
    let values =
        |key: &'static str| unit.lines().filter_map(move |line| line.strip_prefix(key)?.strip_prefix('='));
    let is_restarted = |code: i32| {
        let mut final_codes = values("RestartPreventExitStatus").flat_map(|codes| codes.split(' '));
        values("Restart").eq(["always"]) && !final_codes.any(|final_code| final_code == code.to_string())
    };
    let exit_code = |agent: &Agent| {
        // It is left for the agent's own handle to reap.
        let flags = WaitPidFlag::WEXITED | WaitPidFlag::WNOHANG | WaitPidFlag::WNOWAIT;
        eventually("the agent to exit", || match waitid(Id::Pid(Pid::from_raw(agent.pid())), flags) {
            Ok(WaitStatus::Exited(_, code)) => Some(code),
            _ => None,
        })
    };
    let mut launch = idle().with("--hostname", "here");
    let variables = values("Environment").filter_map(|pair| pair.split_once('='));
    launch.environment.extend(variables.map(|(name, value)| (name.into(), value.into())));

    let agent = launch.clone().start();
    signal(agent.pid(), Signal::SIGTERM);
    assert!(is_restarted(exit_code(&agent)));

    let agent = launch.clone().start();
    printed(&agent.cli(&["cluster", "stop-agent", "here"])).unwrap();
    let code = exit_code(&agent);
    assert!(!is_restarted(code) && values("SuccessExitStatus").eq([&*code.to_string()]), "{code}");

    let bad_flag = launch.with("--collector", "unknown").subcommand("serve").output().unwrap();
    assert!(!is_restarted(bad_flag.status.code().unwrap()));
}
