//! The commands on a real terminal, and those that ask before they act.

use std::{
    fs::File,
    io::{Read, Write},
    process::{Command, Stdio},
};

use nix::pty::{Winsize, openpty};
use yagpcc_tests::{Agent, Launch};

use crate::{
    rig::{Described, Level, Setup, printed},
    turns::together,
};

/// Runs it 80 columns wide, with this typed ahead, and returns its exit code and what it showed.
fn on_terminal(mut command: Command, typed: &str) -> (i32, String) {
    let pty = openpty(&Winsize { ws_row: 24, ws_col: 80, ws_xpixel: 0, ws_ypixel: 0 }, None).unwrap();
    let (mut screen, end) = (File::from(pty.master), || pty.slave.try_clone().unwrap());
    screen.write_all(typed.as_bytes()).unwrap();
    let status = command.stdin(end()).stdout(end()).stderr(end()).status().unwrap();
    // Other tests' children may have inherited this end, so its closing cannot mark the end.
    File::from(pty.slave).write_all(b"\0").unwrap();
    let shown = std::io::BufReader::new(screen).bytes().map(Result::unwrap).take_while(|&byte| byte != 0);
    (status.code().unwrap(), String::from_utf8(shown.collect()).unwrap())
}

fn command(agent: &Agent, words: &str) -> Command {
    let mut command = agent.launch.command();
    command.args(words.split(' '));
    command
}

#[test]
fn the_guilty_query_is_found_and_stopped() {
    let (_turn, rig) = (together(), Setup { major: 15, level: Level::Lean }.start(&[]));
    let (mut holder, mut waiter) = (rig.server.connect(), rig.server.connect());
    holder.run("select pg_advisory_lock(1)");
    holder.start(&format!(
        "select length(pg_read_binary_file('/proc/self/exe', 0, 5000000)), pg_sleep(600), '\x1b[2J{}'",
        "long ".repeat(50)
    ));
    waiter.start("select pg_advisory_lock(1)");
    rig.session_when(&waiter, "its wait", |it| it.session_info.as_ref().unwrap().blocked_by_sess_id != 0);
    let key = rig
        .stat_when(rig.running(&holder).key(), "its reading", |it| {
            crate::rig::Figures::system(it).rchar >= 5_000_000
        })
        .key();
    let (key, run) = (format!("{}-{}-{}", key.tmid, key.ssid, key.ccnt), |words: &str, typed| {
        on_terminal(command(&rig.agent, words), typed)
    });

    assert!(
        run("sessions --state blocked", "").1.contains(&format!("\x1b[31mblocked by {}\x1b[0m", holder.pid))
    );
    let mut plain = command(&rig.agent, "queries --sort READ --limit 1");
    plain.env("NO_COLOR", "1");
    let (_, table) = on_terminal(plain, "");
    assert!(table.lines().count() == 2 && table.lines().all(|line| line.chars().count() <= 80), "{table}");
    assert!(
        table.contains(&key)
            && table.contains("READ")
            && table.contains("select length(")
            && !table.contains('\x1b'),
        "{table}"
    );
    assert_eq!(
        printed(&rig.agent.cli(&["sessions", "--user", "nobody", "--format", "csv"]))
            .unwrap()
            .lines()
            .count(),
        1
    );

    let (code, shown) = run(&format!("cancel {key}"), "\n");
    assert!(
        code == 6
            && shown.contains("pg_sleep(600)")
            && shown.contains("Cancel it? [y/N]")
            && !shown.contains('\x1b'),
        "{shown}"
    );
    let code = |words: &str| {
        command(&rig.agent, words).stdin(Stdio::null()).output().unwrap().status.code().unwrap()
    };
    let as_reader = format!(
        "--addr {} --token-file {}/read.token",
        rig.agent.address,
        rig.agent.launch.state().display()
    );
    assert_eq!(
        [
            format!("cancel {key}"),
            format!("cancel {key} --yes {as_reader}"),
            format!("move {key} other --yes")
        ]
        .map(|it| code(&it)),
        [6, 5, 1]
    );
    assert!(!rig.running(&holder).completed);

    assert_eq!(run(&format!("cancel {key}"), "Yes\n").0, 0);
    assert_eq!(holder.receive().error.unwrap().0, "57014");
    rig.session_when(&holder, "its end", |it| it.info().end_time.is_some());
    assert_eq!(
        [format!("cancel {key} -y"), "terminate 1 -y".into(), format!("terminate {} -y", holder.pid)]
            .map(|it| code(&it)),
        [4, 4, 0]
    );
    assert!(waiter.receive().error.is_none());
}

#[test]
fn help_completions_and_the_man_page_need_no_agent() {
    let launch = Launch::watching([], "");
    let run = |words: &str| launch.command().args(words.split(' ')).output().unwrap();
    let (man, bash) = (printed(&run("man")).unwrap(), printed(&run("completions bash")).unwrap());
    assert!(
        man.contains(".SH \"YAGPCC CLUSTER INIT\"")
            && man.contains("history\\-max\\-size")
            && bash.contains("--costliest")
    );
    assert!(
        ["sessions", "queries", "query", "cancel", "terminate", "move", "history"]
            .iter()
            .all(|name| printed(&run(&format!("{name} --help"))).unwrap().contains("Example"))
    );
    assert_eq!(
        ["sessions", "sessions --sort speed", "queries --costliest --user a"]
            .map(|words| run(words).status.code()),
        [3, 2, 2].map(Some)
    );

    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    let closed = launch.command().args(["completions", "zsh"]).stdout(writer).output().unwrap();
    assert!(closed.status.success() && closed.stderr.is_empty(), "{closed:?}");
}
