//! Servers' executables that are replaced, differ, or do not run their probes.

use std::fs;

use object::{Object, ObjectSection, ObjectSymbol};
use yagpcc_tests::{Launch, Postgres, copy_program, eventually};

use super::check_main_job;
use crate::{
    rig::{Described, Rig, Setup, printed, tests_for},
    turns::together,
};

tests_for! {
    together [an_upgrade_may_replace_the_executable_of_a_running_server]
    at_detail: 15 Detail,
}

/// A package manager renames the new file over the old. Here that is even of another major version.
fn an_upgrade_may_replace_the_executable_of_a_running_server(setup: Setup) {
    let (mut old, mut new) = (Postgres::create(15, &[]), Postgres::create(18, &[]));
    old.copy_executable();
    old.launch();
    let launch = setup.launch(&old, "--min-precise-duration 0s").also_watching(&new);
    let mut rig = Rig { agent: launch.start(), server: old };

    copy_program(&new.binaries.join("postgres"), &rig.server.executable);
    assert!(
        fs::read_link(format!("/proc/{}/exe", rig.server.pid()))
            .unwrap()
            .to_string_lossy()
            .ends_with("(deleted)")
    );
    // Changing the level attaches the probes afresh.
    for level in ["lean", "detail"] {
        printed(&rig.agent.cli(&["cluster", "set", &format!("collector={level}")])).unwrap();
        eventually("that level", || (rig.agent.status().collector_level == level).then_some(()));
        assert_eq!(check_main_job(&rig, &rig.server).quality().collector_level, level);
    }

    new.launch();
    rig.agent = rig.agent.stop(nix::sys::signal::Signal::SIGTERM).start();
    let mut versions: Vec<_> = rig.agent.status().servers.into_iter().map(|server| server.version).collect();
    versions.sort();
    assert_eq!(versions, ["15", "18"]);
    for server in [&rig.server, &new] {
        assert_eq!(check_main_job(&rig, server).quality().collector_level, "detail");
    }
}

/// Makes the symbol name a function that is never called, as if the compiler had inlined the real one.
fn misdirect(server: &Postgres, symbol: &str) {
    const ENTRY_BYTES: usize = 24;
    let mut bytes = fs::read(&server.executable).unwrap();
    let elf = object::File::parse(&*bytes).unwrap();
    let table = usize::try_from(elf.section_by_name(".dynsym").unwrap().file_range().unwrap().0).unwrap();
    let address_at = |name| {
        table + elf.dynamic_symbols().find(|it| it.name() == Ok(name)).unwrap().index().0 * ENTRY_BYTES + 8
    };
    let (from, to) = (address_at("pg_promote"), address_at(symbol));
    bytes.copy_within(from..from + 16, to);
    let replacement = server.directory().join("replacement");
    fs::copy(&server.executable, &replacement).unwrap();
    fs::write(&replacement, bytes).unwrap();
    copy_program(&replacement, &server.executable);
}

#[test]
fn a_probe_that_never_fires_is_named_and_done_without() {
    let (_turn, mut server) = (together(), Postgres::create(15, &[]));
    server.copy_executable();
    misdirect(&server, "pgstat_report_activity");
    server.launch();
    let said = printed(&Launch::new(&server, "").subcommand("doctor").output().unwrap()).unwrap_err();
    let is_named =
        |line: &str| ["FAIL", "pgstat_report_activity", "never fired"].iter().all(|it| line.contains(it));
    assert!(said.lines().any(is_named) && said.contains("were captured at lean"), "{said}");

    let launch = Launch::new(&server, "--collector detail --min-precise-duration 0s");
    let mut rig = Rig { agent: launch.start(), server };
    await_dead_probe(&rig);
    assert_eq!(rig.agent.status().collector_level, "detail", "a level set by hand stays");
    assert_eq!(rig.agent.log().matches("statements are being missed").count(), 1);

    rig.agent.stop(nix::sys::signal::Signal::SIGTERM);
    rig.agent = Launch::new(&rig.server, "--min-precise-duration 0s").start();
    check_drop_to_lean(&rig);
}

#[test]
fn a_probe_that_stops_firing_after_an_upgrade_is_done_without() {
    let (_turn, mut server) = (together(), Postgres::create(15, &[]));
    server.copy_executable();
    server.launch();
    let mut rig = Rig { agent: Launch::new(&server, "--min-precise-duration 0s").start(), server };
    assert_eq!(check_main_job(&rig, &rig.server).quality().collector_level, "detail");

    rig.server.stop(nix::sys::signal::Signal::SIGINT);
    misdirect(&rig.server, "pgstat_report_activity");
    rig.server.launch();
    check_drop_to_lean(&rig);
}

fn await_dead_probe(rig: &Rig) {
    eventually("it to be noticed", || {
        rig.server.connect().run("select 1");
        rig.agent.status().level_reason.contains("never fires").then_some(())
    });
}

fn check_drop_to_lean(rig: &Rig) {
    await_dead_probe(rig);
    assert_eq!(check_main_job(rig, &rig.server).quality().collector_level, "lean");
}
