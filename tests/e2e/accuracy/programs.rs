//! The programs that a statement runs count toward it, as they do in the kernel's own figures.

use std::fs;

use ::procfs::process::Process;
use yagpcc_proto::QueryStat;
use yagpcc_tests::{Client, Postgres, cpu_seconds};

use crate::rig::{Described, Figures, Level, Rig, Setup, assert_near, tests_for};

tests_for! {
    together [copy_includes_its_program]
    detail: 15 Detail, lean: 15 Portable, procfs: 15 Procfs,
}

/// A pipeline in a subshell that hashes this many bytes, which takes a CPU some tenths of a second.
const HASH: &str = "(head -c 100000000 /dev/zero | md5sum > /dev/null)";
pub const HASHED_BYTES: f64 = 1e8;

/// A command that works, waits for the test to open the gate, and works again. Then it runs `last`.
pub fn gated_program(server: &Postgres, last: &str) -> String {
    let gate = server.directory().join("gate");
    format!("{HASH}; until [ -e {} ]; do sleep 0.1; done; {HASH}; {last}", gate.display())
}

/// The CPU seconds and the bytes read of these processes and of the children that they have waited for.
fn used(pids: &[i32]) -> [f64; 2] {
    let mut sum = [0.0; 2];
    for &pid in pids {
        let process = Process::new(pid).unwrap();
        let stat = process.stat().unwrap();
        sum[0] += cpu_seconds(pid) + (stat.cutime + stat.cstime) as f64 / ::procfs::ticks_per_second() as f64;
        sum[1] += process.io().unwrap().rchar as f64;
    }
    sum
}

/// Runs a statement that starts `programs` copies of [`gated_program`], and compares its figures with
/// those of the processes that `pids` lists.
#[track_caller]
pub fn check(rig: &Rig, client: &mut Client, sql: &str, programs: f64, pids: impl Fn() -> Vec<i32>) {
    let gate = rig.server.directory().join("gate");
    let before = used(&pids());
    client.start(sql);
    let is_it = |it: &yagpcc_proto::SessionState| {
        it.running_query_info.as_ref().is_some_and(|info| info.query_text == sql)
    };
    let key = rig.session_when(client, "it to run", is_it).key();
    // Both ends of the pipeline read every byte.
    let has_read =
        |stat: &QueryStat, rounds: f64| stat.system().rchar as f64 >= rounds * programs * 2.0 * HASHED_BYTES;
    let running = rig.stat_when(key, "the programs' first half", |stat| has_read(stat, 1.0));

    fs::write(&gate, "").unwrap();
    assert_eq!(client.receive().error, None, "{sql}");
    let after = used(&pids());
    fs::remove_file(&gate).unwrap();
    let ended = rig.stat_when(key, "its end", |stat| stat.completed && has_read(stat, 2.0));
    // The kernel shows each of a process's two figures for its children in hundredths of a second.
    assert_near(sql, ended.cpu(), after[0] - before[0], 0.03, 0.03 * programs);
    assert_near(sql, ended.system().rchar as f64, after[1] - before[1], 0.01, 0.0);
    assert!((0.25..0.8).contains(&(running.cpu() / ended.cpu())), "{running:?} of {ended:?}");
    assert!(!ended.quality().partial.iter().any(|name| name == "runningTimeSeconds"), "{ended:?}");
}

fn copy_includes_its_program(setup: Setup) {
    let rig = setup.start(&[]);
    let mut client = rig.server.connect();
    let pid = client.pid;
    client.run("create table t (n int)");
    // A poll reads the counters a moment after the rows, and so could give that statement the next one's first work.
    rig.session_when(&client, "its end", |it| {
        it.running_query_info.as_ref().is_some_and(|it| it.end_time.is_some())
    });
    let from = format!("copy t from program '{}'", gated_program(&rig.server, "echo 1"));
    let to = format!("copy t to program '{}'", gated_program(&rig.server, "cat > /dev/null"));
    for sql in [from, to] {
        check(&rig, &mut client, &sql, 1.0, || vec![pid]);
    }
    if setup.level != Level::Procfs {
        client.run("select pg_sleep(0.3)");
        assert!(rig.last(&mut client).cpu() < 0.02, "the next statement has none of it");
    }
    let [total, _] = used(&[pid]);
    rig.session_when(&client, "its totals", |it| (it.total_metrics.cpu() - total).abs() < 0.03);
}
