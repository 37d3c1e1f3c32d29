//! The commands as a person meets them: their output, `doctor`, and one clear line for each mistake.

use std::{fs, net::TcpListener, os::unix::process::CommandExt, process::Command};

use nix::sys::signal::Signal;
use yagpcc_tests::{Launch, Postgres, eventually, message::query, signal};

use crate::rig::{Described, Level, Rig, Setup};

/// Runs a command that must fail, and returns the one line that it says.
#[track_caller]
pub fn refusal(command: &mut Command) -> String {
    let mut child = command.stderr(std::process::Stdio::piped()).spawn().unwrap();
    let gave_up = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
        eventually("it to fail", || child.try_wait().unwrap())
    }));
    if gave_up.is_err() {
        signal(child.id().cast_signed(), Signal::SIGKILL);
    }
    let output = child.wait_with_output().unwrap();
    let said = String::from_utf8(output.stderr).unwrap();
    assert!(
        matches!(output.status.code(), Some(1 | 3..=6))
            && said.lines().count() == 1
            && said.starts_with("yagpcc: "),
        "{}: {said}",
        output.status
    );
    said
}

/// Runs a client command that must succeed, and returns its output.
pub fn printed(rig: &Rig, arguments: &[&str]) -> String {
    let output = rig.agent.cli(arguments);
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

/// Runs `doctor`, and returns whether it succeeded and what it printed.
pub fn doctor(launch: &Launch) -> (bool, String) {
    let output = launch.subcommand("doctor").output().unwrap();
    (output.status.success(), String::from_utf8(output.stdout).unwrap())
}

#[test]
fn sessions_and_query_print_figures_and_keep_text_harmless() {
    let _turn = crate::turns::together();
    let rig = Setup { major: 15, level: Level::Lean }.start(&[]);
    rig.server.connect().run("create role \"=cmd()\" login");
    let mut client = rig.server.try_connect("=cmd()", "postgres").unwrap();
    client.exchange(&[query("select ('\x1b[2J\u{9b}' || pg_sleep(0.2))::int")]);
    let key = rig.session_when(&client, "its end", |session| session.info().end_time.is_some()).key();
    let key = format!("{}-{}-{}", key.tmid, key.ssid, key.ccnt);

    for arguments in [&["sessions"][..], &["query", &key], &["queries", "--costliest"]] {
        for format in ["table", "CSV", "json"] {
            let text = printed(&rig, &[arguments, &["--format", format]].concat());
            assert!(
                text.contains("[2J") && !text.contains(['\x1b', '\u{9b}']) && !text.contains(",=cmd"),
                "{text}"
            );
            assert!(format == "json" || (text.contains(&key) && text.contains("error")), "{text}");
            assert!(format != "json" || serde_json::from_str::<serde_json::Value>(&text).is_ok());
        }
    }
    let page = printed(&rig, &["query", &key]);
    assert!(
        page.contains("22P02 invalid input syntax") && page.contains(" ms, before execution ?"),
        "{page}"
    );
    assert!(printed(&rig, &["sessions", "--all"]).contains("checkpointer"));
    assert!(refusal(rig.agent.launch.command().args(["query", "0-1-1"])).contains("no query 0-1-1"));
    assert!(
        refusal(rig.agent.launch.command().args(["sessions", "--addr", &rig.agent.address]))
            .contains("--token-file")
    );
}

#[test]
fn each_mistake_gets_one_line_that_says_what_to_do() {
    let _turn = crate::turns::together();
    let server = Postgres::start(15, &[]);
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let launch = |arguments: &str| Launch::new(&server, arguments);
    let running = launch("").start();
    for (launch, says) in [
        (launch(&format!("--listen {}", taken.local_addr().unwrap())), "is in use"),
        (launch("--listen 0.0.0.0:0"), "needs TLS"),
        (launch("--collector lean").unprivileged(), "run as root, or pass --collector procfs"),
        (launch("--data-dir /nonexistent").not_watching(&server), "does not exist"),
        (launch("--layout /etc/passwd"), "no layout file: line 1"),
        (launch("--tls-cert /etc/passwd --tls-key /etc/passwd"), "no matching PEM"),
        (launch("--state-dir /proc/yagpcc"), "another --state-dir"),
        (running.launch.clone(), "another agent"),
    ] {
        let line = refusal(&mut launch.subcommand("serve"));
        assert!(line.contains(says), "{line}");
    }
    assert!(refusal(launch("").command().arg("sessions")).contains("start one with `sudo yagpcc serve`"));

    let stopped = Postgres::create(15, &[]);
    assert!(
        Launch::new(&stopped, "")
            .start()
            .log()
            .contains("no running PostgreSQL or Greenplum server found; waiting")
    );
    let (healthy, report) = doctor(&Launch::new(&stopped, ""));
    assert!(!healthy && report.contains("FAIL  no running PostgreSQL or Greenplum server"), "{report}");
}

#[test]
fn doctor_fires_every_probe_and_names_what_is_off() {
    let _turn = crate::turns::together();
    for (major, arguments) in [(12, ""), (15, ""), (15, "--portable-probes"), (18, "")] {
        let server = Postgres::start(major, &[]);
        let (healthy, report) = doctor(&Launch::new(&server, arguments));
        assert!(healthy && report.matches(": fired (").count() == 16, "{report}");
        assert!(
            report.contains("captured at detail")
                && report.contains("captured at lean")
                && report.contains("set track_io_timing = on")
        );
        assert_eq!(
            (report.contains("I/O workers"), report.contains("sys_enter")),
            (major == 18, !arguments.is_empty())
        );
    }
    let server = Postgres::start(15, &["track_activities = off"]);
    let (healthy, report) = doctor(&Launch::new(&server, ""));
    assert!(
        !healthy && report.contains("not captured at lean") && report.contains("set track_activities = on"),
        "{report}"
    );
    let (healthy, report) = doctor(&Launch::new(&server, "").unprivileged());
    assert!(healthy && report.contains("falls back to procfs") && report.contains("are sampled"), "{report}");
}

#[test]
fn doctor_tells_a_frozen_agent_from_one_that_refuses_another_user() {
    let _turn = crate::turns::together();
    let server = Postgres::start(15, &[]);
    let agent = Launch::new(&server, "").start();
    let launch = &agent.launch;
    let (healthy, report) = doctor(launch);
    assert!(healthy && report.contains("The running agent, version"), "{report}");

    let mut other_user = launch.clone().reachable().subcommand("doctor");
    let report = String::from_utf8(other_user.uid(61_003).gid(61_003).output().unwrap().stdout).unwrap();
    assert!(report.contains("off   not checked: ") && !report.contains("does not answer"), "{report}");

    signal(agent.pid(), Signal::SIGSTOP);
    let (healthy, report) = doctor(launch);
    signal(agent.pid(), Signal::SIGCONT);
    assert!(!healthy && report.contains("FAIL  it does not answer"), "{report}");
}

#[test]
fn a_layout_that_does_not_fit_turns_off_only_what_fails() {
    let _turn = crate::turns::together();
    let right = fs::read_to_string(concat!(
        env!("CARGO_MANIFEST_DIR"),
        "/../yagpcc-agent/crates/target/layouts/postgresql-15.toml"
    ))
    .unwrap();
    for (fact, wrong, limitation, level, lacking) in [
        ("\"sizeof(BufferUsage)\" = 144", "112", "buffer counts", "detail", "shared_blks_hit"),
        ("\"ErrorData.sqlerrcode\" = 48", "56", "errors and cancels", "detail", "status"),
        (
            "\"PgBackendStatus.st_activity_raw\" = 248",
            "256",
            "everything that needs eBPF",
            "procfs",
            "ntuples",
        ),
    ] {
        let server = Postgres::start(15, &[]);
        let file = server.directory().join("layout.toml");
        assert!(right.contains(fact));
        fs::write(&file, right.replace(fact, &format!("{} = {wrong}", fact.split_once(" = ").unwrap().0)))
            .unwrap();
        let rig =
            Rig { agent: Launch::new(&server, "--collector detail").with("--layout", file).start(), server };
        rig.agent.wait_for_first_poll();
        assert!(
            rig.agent.status().servers[0].gaps.iter().any(|found| found.what.starts_with(limitation)),
            "{:?}",
            rig.agent.status()
        );

        let mut client = rig.server.connect();
        client.run("select pg_sleep(1)");
        let session = rig.session_when(&client, "its end", |session| session.info().end_time.is_some());
        assert!(
            session.quality().collector_level == level && session.lacks(lacking) && !session.lacks("rchar"),
            "{session:?}"
        );
    }
}

#[test]
fn the_probes_own_messages_reach_the_log() {
    let _turn = crate::turns::together();
    let server = Postgres::start(15, &[]);
    let mut launch = Launch::new(&server, "");
    launch.environment.push(("YAGPCC_LOG".into(), "yagpcc=debug".into()));
    let agent = launch.start();
    let mut client = server.connect();
    client.exchange(&[query("select pg_terminate_backend(pg_backend_pid())")]);
    eventually("the message", || {
        agent.log().contains(&format!("backend {} is ending on a fatal error", client.pid)).then_some(())
    });
}

#[test]
fn the_committed_ebpf_objects_are_built_from_these_sources() {
    let committed = include_str!("../../yagpcc-agent/bpf/sources.digest");
    assert_eq!(committed, yagpcc_tests::ebpf_sources_digest().unwrap(), "run `cargo xtask build-ebpf`");
}
