//! Servers' executables that are replaced, differ, or do not run their probes.

use std::fs;

use object::{Object, ObjectSection, ObjectSymbol};
use yagpcc_tests::{Launch, Postgres, copy_program, eventually};

use super::{audit::assert_told_everywhere, check_main_job};
use crate::{
    rig::{Described, Figures, Rig, Setup, printed, tests_for},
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

/// No code calls this function by name. A symbol that leads to it looks like one that the compiler has inlined.
const NEVER_CALLED: &str = "pg_promote";
/// The main loop has calls of this function, which it makes only to log statements.
const NEVER_REACHED: &str = "errhidestmt";

/// Makes `symbol` name the code of `decoy`.
fn misdirect(server: &Postgres, symbol: &str, decoy: &str) {
    const ENTRY_BYTES: usize = 24;
    let mut bytes = fs::read(&server.executable).unwrap();
    let elf = object::File::parse(&*bytes).unwrap();
    let table = usize::try_from(elf.section_by_name(".dynsym").unwrap().file_range().unwrap().0).unwrap();
    let address_at = |name| {
        table + elf.dynamic_symbols().find(|it| it.name() == Ok(name)).unwrap().index().0 * ENTRY_BYTES + 8
    };
    let (from, to) = (address_at(decoy), address_at(symbol));
    bytes.copy_within(from..from + 16, to);
    let replacement = server.directory().join("replacement");
    fs::copy(&server.executable, &replacement).unwrap();
    fs::write(&replacement, bytes).unwrap();
    copy_program(&replacement, &server.executable);
}

/// The number and the total size of the temporary files in a server's log.
fn logged_spill(server: &Postgres) -> (i32, i64) {
    let log = server.log();
    let lines = log.lines().filter(|line| line.contains("temporary file: "));
    let sizes: Vec<i64> = lines.map(|line| line.rsplit(' ').next().unwrap().parse().unwrap()).collect();
    (sizes.len().try_into().unwrap(), sizes.iter().sum())
}

#[test]
fn rows_and_spill_are_exact_where_their_functions_are_inlined() {
    let settings = [
        "work_mem = 64kB",
        "log_temp_files = 0",
        "parallel_setup_cost = 0",
        "min_parallel_table_scan_size = 0",
    ];
    let _turn = together();
    let mut server = Postgres::create(15, &settings);
    server.copy_executable();
    misdirect(&server, "EndCommand", NEVER_CALLED);
    misdirect(&server, "pgstat_report_tempfile", NEVER_CALLED);
    server.launch();
    let agent = Launch::new(&server, "--collector detail --min-precise-duration 0s").start();
    let rig = Rig { agent, server };
    let mut client = rig.server.connect();
    client.run("create table t as select n, md5(n::text) from generate_series(1, 20000) n; analyze t");
    rig.since(&mut client);

    client.run("select 1 union select 2; update t set n = n where n <= 3");
    let rows: Vec<_> = rig.since(&mut client).iter().map(Figures::rows).collect();
    assert_eq!(rows, [2, 3]);

    // The join's workers share their files, of which the server also tries to delete some that are not there.
    for sql in ["select * from t order by md5 offset 19993", "select count(*) from t a join t b using (md5)"]
    {
        let before = logged_spill(&rig.server);
        client.run(sql);
        let stat = rig.last(&mut client);
        let after = logged_spill(&rig.server);
        assert!(after.0 > before.0, "{sql} did not spill");
        let spill = stat.spill();
        assert_eq!((spill.file_count, spill.total_bytes), (after.0 - before.0, after.1 - before.1), "{sql}");
        assert_eq!(stat.quality().collector_level, "detail");
    }
    client.run("drop table t");
    assert_eq!(rig.last(&mut client).spill().file_count, 0);
}

#[test]
fn a_probe_that_cannot_fire_limits_only_its_own_server() {
    let _turn = together();
    let mut server = Postgres::create(15, &["work_mem = 64kB"]);
    server.copy_executable();
    misdirect(&server, "PortalRun", NEVER_CALLED);
    misdirect(&server, "FileClose", NEVER_CALLED);
    misdirect(&server, "BecomeLockGroupMember", NEVER_CALLED);
    server.launch();
    let ordinary = Postgres::start(15, &[]);
    let launch = Launch::new(&server, "--collector detail --min-precise-duration 0s");
    let rig = Rig { agent: launch.also_watching(&ordinary).start(), server };

    let limited = check_main_job(&rig, &rig.server);
    assert_eq!(limited.quality().collector_level, "lean");
    assert!(limited.lacks("startup_time") && limited.lacks("spill.totalBytes"), "{limited:?}");
    assert!(limited.quality().partial.iter().any(|name| name == "rchar"), "{limited:?}");
    let whole = check_main_job(&rig, &ordinary);
    assert_eq!(whole.quality().collector_level, "detail");
    assert!(!whole.lacks("startup_time") && !whole.lacks("spill.totalBytes"), "{whole:?}");

    let status = format!("{:?}", rig.agent.status().servers);
    for function in ["PortalRun", "pgstat_report_tempfile", "BecomeLockGroupMember"] {
        let named = format!("the probe on {function} cannot fire");
        assert_eq!(status.matches(&named).count(), 1, "{status}");
        assert_eq!(rig.agent.log().matches(&named).count(), 1);
    }
}

/// The code has calls of what the symbols lead to, so only the audit can tell that these probes are silent.
#[test]
fn silent_probes_are_reported_and_their_figures_marked() {
    let _turn = together();
    let mut server = Postgres::create(15, &["work_mem = 64kB"]);
    server.copy_executable();
    misdirect(&server, "EndCommand", NEVER_REACHED);
    // The functions that delete files call this one only when that fails.
    misdirect(&server, "pgstat_report_tempfile", "errcode_for_file_access");
    server.launch();
    // This one keeps hitting the same probes in its own executable.
    let ordinary = Postgres::start(15, &[]);
    let launch = Launch::new(&server, "--collector detail --min-precise-duration 0s");
    let rig = Rig { agent: launch.also_watching(&ordinary).start(), server };
    let mut client = rig.server.connect();
    let sort = "select n from generate_series(1, 30000) n order by -n offset 29990";
    // The first poll is the first statement by which a probe can be judged.
    crate::politeness::await_polls(&rig.server, 2);
    client.run(sort);
    let early = rig.last(&mut client).key();

    let problems =
        eventually("both findings", || Some(rig.agent.status().problems).filter(|it| it.len() == 2));
    for (problem, function) in problems.iter().zip(["pgstat_report_tempfile", "EndCommand"]) {
        assert!(problem.kind == "silent_probe" && problem.message.contains(function), "{problems:?}");
        assert_eq!(problem.data_directory, rig.server.data().display().to_string());
    }
    assert_told_everywhere(&rig.agent, &problems[0], "which has not fired");
    client.run(sort);
    let late = rig.last(&mut client);
    assert!(late.lacks("spill.totalBytes") && late.lacks("ntuples"), "{late:?}");
    assert!(rig.stat(early).lacks("spill.totalBytes"));
}

#[test]
fn a_probe_that_never_fires_is_named_and_done_without() {
    let (_turn, mut server) = (together(), Postgres::create(15, &[]));
    server.copy_executable();
    misdirect(&server, "pgstat_report_activity", NEVER_REACHED);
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
    rig.agent = Launch::new(&rig.server, "--min-precise-duration 0s --overhead-budget 50%").start();
    check_drop_to_lean(&rig);
}

#[test]
fn a_probe_that_stops_firing_after_an_upgrade_is_done_without() {
    let (_turn, mut server) = (together(), Postgres::create(15, &[]));
    server.copy_executable();
    server.launch();
    // On a crowded machine the default budget can end `detail` before the upgrade does.
    let agent = Launch::new(&server, "--min-precise-duration 0s --overhead-budget 50%").start();
    let mut rig = Rig { agent, server };
    assert_eq!(check_main_job(&rig, &rig.server).quality().collector_level, "detail");

    rig.server.stop(nix::sys::signal::Signal::SIGINT);
    misdirect(&rig.server, "pgstat_report_activity", NEVER_REACHED);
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
