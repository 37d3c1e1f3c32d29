//! Page faults against procfs, and the write-ahead log against `EXPLAIN (WAL)`.

use std::fs::File;

use ::procfs::process::Process;
use nix::fcntl::{PosixFadviseAdvice, posix_fadvise};
use yagpcc_proto::QueryStat;
use yagpcc_tests::{Client, eventually, message};

use super::wait_until_asleep;
use crate::rig::{Described, Figures, Level, Setup, assert_near, tests_for};

tests_for! {
    together [page_faults_match_procfs, wal_matches_explain]
    detail: 15 Detail, lean: 15 Lean, portable: 15 Portable, procfs: 15 Procfs,
    detail_12: 12 Detail, lean_18: 18 Lean,
}

tests_for! {
    together [a_canceled_statement_has_its_workers_wal_and_says_that_it_may_lack_some]
    parallel_detail_18: 18 Detail, parallel_lean_18: 18 Lean,
}

/// The minor and the major faults of a process and of the children that it has waited for.
pub fn page_faults(pid: i32) -> [u64; 2] {
    let stat = Process::new(pid).unwrap().stat().unwrap();
    [stat.minflt + stat.cminflt, stat.majflt + stat.cmajflt]
}

fn page_faults_match_procfs(setup: Setup) {
    let rig = setup.start(&["work_mem = 200MB"]);
    let mut client = rig.server.connect();

    // Starting a program that is not in the page cache takes major faults. /var/tmp is never in memory alone.
    let directory = tempfile::Builder::new().prefix("yagpcc-").tempdir_in("/var/tmp").unwrap();
    std::fs::set_permissions(&directory, std::os::unix::fs::PermissionsExt::from_mode(0o755)).unwrap();
    let program = directory.path().join("bash");
    yagpcc_tests::copy_program("/bin/bash".as_ref(), &program);
    let file = File::open(&program).unwrap();
    file.sync_all().unwrap();
    posix_fadvise(&file, 0, 0, PosixFadviseAdvice::POSIX_FADV_DONTNEED).unwrap();

    let sort =
        "select pg_sleep(1) from (select generate_series(1, 1000000) n order by n desc offset 999999) s";
    let copy = format!("copy (select 1) to program '{} -c \"cat > /dev/null; sleep 1\"'", program.display());
    for (sql, least) in [(sort, [100, 0]), (&copy, [100, 1])] {
        client.run("select 'quiet'");
        rig.session_when(&client, "a quiet moment", |session| {
            session
                .running_query_info
                .as_ref()
                .is_some_and(|info| info.query_text == "select 'quiet'" && info.end_time.is_some())
        });
        let before = page_faults(client.pid);
        client.start(sql);
        let key = rig.session_when(&client, "it to run", |session| session.text() == sql).key();
        assert_eq!(client.receive().error, None);
        wait_until_asleep(&client);
        let after = page_faults(client.pid);

        let stat = rig.stat_when(key, "its end", |stat| stat.completed);
        let ours = [stat.system().minor_faults, stat.system().major_faults];
        // The backend touches a few new pages before a statement begins and after it ends.
        assert_near(sql, ours[0] as f64, (after[0] - before[0]) as f64, 0.0, 20.0);
        assert_eq!(ours[1], after[1] - before[1], "major faults of {sql}");
        assert!(ours[0] >= least[0] && ours[1] >= least[1], "{ours:?} for {sql}");
        assert!(!stat.lacks("minor_faults") && !stat.lacks("major_faults"));
    }
    let [minor, major] = page_faults(client.pid);
    rig.session_when(&client, "its totals", |session| {
        let total = session.total_metrics.system();
        total.minor_faults.abs_diff(minor) <= 20 && total.major_faults == major
    });
}

/// The bytes and the records in the reply to an `EXPLAIN (WAL)`.
fn explained_wal(json: &str) -> [u64; 2] {
    let explained: serde_json::Value = serde_json::from_str(json).unwrap();
    ["WAL Bytes", "WAL Records"].map(|name| explained[0]["Plan"][name].as_u64().unwrap())
}

fn wal_of(stat: &QueryStat) -> [u64; 2] {
    assert!(!stat.lacks("wal_bytes") && !stat.lacks("wal_records"), "{stat:?}");
    [stat.executor().wal_bytes, stat.executor().wal_records]
}

fn explain_wal(client: &mut Client, sql: &str) -> [u64; 2] {
    explained_wal(&client.run(&format!("explain (analyze, wal, format json) {sql}")).rows[0][0])
}

fn wal_matches_explain(setup: Setup) {
    let rig = setup.start(&["autovacuum = off"]);
    let mut client = rig.server.connect();
    client.run("create table t (n int primary key, s text)");
    let insert = "insert into t select n, md5(n::text) from generate_series(1, 5000) n";

    // Before PostgreSQL 13 the server counts no WAL, and polling does not read its memory.
    if setup.major < 13 || setup.level == Level::Procfs {
        client.start(&format!("{insert}, pg_sleep(1)"));
        let key = rig.running(&client).key();
        client.receive();
        let stat = rig.stat_when(key, "its end", |stat| stat.completed);
        assert!(stat.lacks("wal_bytes") && stat.lacks("wal_records"), "{stat:?}");
        let limitations = rig.agent.status().servers.remove(0).gaps;
        assert_eq!(
            limitations.iter().any(|it| it.what.starts_with("wal_bytes")),
            setup.major < 13 && setup.level != Level::Procfs
        );
        return;
    }

    // EXPLAIN counts only the plan's own records, so the commit and the catalog's pruning are kept out.
    client.run("begin; select * from t where n = 0; explain update t set s = ''; explain select md5(n::text) from generate_series(1, 1) n");
    for sql in [insert, "update t set s = 'changed' where n % 2 = 0", "delete from t where n % 5 = 0"] {
        client.run(&format!("explain {sql}"));
        let reference = explain_wal(&mut client, sql);
        assert!(reference[1] >= 1000, "{reference:?} for {sql}");
        assert_eq!(wal_of(&rig.last(&mut client)), reference, "{sql}");
    }
    client.run("select 1");
    assert_eq!(wal_of(&rig.last(&mut client)), [0, 0]);
    client.run("commit");
    assert_eq!(wal_of(&rig.last(&mut client))[1], 1, "the commit record");

    // Outside a transaction the commit record is the statement's own, in either protocol.
    let explain = |n: u32| format!("explain (analyze, wal, format json) insert into t values ({n}, '')");
    for request in
        [message::query(explain(9001)), [message::extended(&explain(9002)), message::sync()].concat()]
    {
        let [bytes, records] = explained_wal(&client.exchange(&[request]).rows[0][0]);
        let ours = wal_of(&rig.last(&mut client));
        assert!(ours[0] > bytes && ours[1] == records + 1, "{ours:?} against {bytes} and {records}");
    }

    // A running statement is read from outside.
    let mut gate = rig.server.connect();
    gate.run("select pg_advisory_lock(1)");
    client.run("create table heap (n int)");
    client.start("insert into heap select case when n <= 300 then n else pg_advisory_lock(1)::text::int end from generate_series(1, 301) n");
    let key = rig.running(&client).key();
    rig.stat_when(key, "a record for each row so far", |stat| wal_of(stat)[1] == 300);
}

/// The server adds its workers' counters to their leader's only if the plan runs to its end.
fn a_canceled_statement_has_its_workers_wal_and_says_that_it_may_lack_some(setup: Setup) {
    let rig = setup.start(&[
        "autovacuum = off",
        // With this, the first reader of a page after a checkpoint logs all of it.
        "wal_log_hints = on",
        "parallel_setup_cost = 0",
        "min_parallel_table_scan_size = 0",
        "parallel_leader_participation = off",
    ]);
    let mut client = rig.server.connect();
    client.run("create table t as select generate_series(1, 200000) n");
    client.run("checkpoint");
    let position = "select pg_current_wal_insert_lsn() - '0/0'";
    let before: f64 = client.value(position);
    let mut admin = rig.server.connect();
    client.start("select count(*) from t where case when n > 150000 then pg_sleep(60) is null end");
    let sleeping =
        "select count(*) from pg_stat_activity where wait_event = 'PgSleep' and leader_pid is not null";
    eventually("both workers to sleep", || (admin.value::<u32>(sleeping) == 2).then_some(()));
    admin.run(&format!("select pg_cancel_backend({})", client.pid));
    assert!(client.receive().error.is_some());
    let logged = admin.value::<f64>(position) - before;

    let is_partial = |stat: &QueryStat, name: &str| stat.quality().partial.iter().any(|it| it == name);
    let stat = rig.last(&mut client);
    assert!(logged > 4e6, "{logged}");
    assert_near("WAL", stat.executor().wal_bytes as f64, logged, 0.05, 0.0);
    assert!(is_partial(&stat, "wal_bytes") && is_partial(&stat, "shared_blks_hit"), "{stat:?}");
    assert!(!is_partial(&stat, "runningTimeSeconds"), "{stat:?}");

    client.run("select count(*) from t");
    assert!(!is_partial(&rig.last(&mut client), "wal_bytes"), "the next statement is whole");
    rig.session_when(&client, "its totals to be marked", |session| {
        session.quality().partial.iter().any(|name| name == "total_metrics.wal_bytes")
    });
}
