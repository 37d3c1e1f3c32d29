//! Each figure against an independent source: procfs, EXPLAIN or the server's log.

mod boundaries;
pub mod faults_and_wal;
pub mod programs;

use std::fs::File;

use nix::fcntl::{PosixFadviseAdvice, posix_fadvise};
use procfs::process::Process;
use yagpcc_proto::{QueryStat, QueryStatus};
use yagpcc_tests::{Client, cpu_seconds, eventually, message};

use crate::rig::{Described, Figures, Rig, Setup, assert_near, burn, seconds, tests_for};

tests_for! {
    together [
        cpu_matches_the_kernel,
        io_and_memory_match_procfs,
        buffers_match_explain,
        spill_matches_the_log,
        parallel_workers_count_once,
        a_running_statement_has_figures,
    ]
    detail: 15 Detail, lean: 15 Lean, portable: 15 Portable,
    detail_12: 12 Detail, lean_18: 18 Lean,
}

tests_for! {
    together [reads_by_io_workers_are_marked_partial]
    workers_detail_18: 18 Detail, workers_lean_18: 18 Lean,
}

/// A backend is still on its CPU when its client has the reply.
fn wait_until_asleep(client: &Client) {
    eventually("the backend to sleep", || {
        (Process::new(client.pid).ok()?.stat().ok()?.state == 'S').then_some(())
    });
}

/// Runs a statement, and returns the CPU time that the kernel charged the backend for it.
fn kernel_cpu(client: &mut Client, sql: &str) -> f64 {
    wait_until_asleep(client);
    let before = cpu_seconds(client.pid);
    client.run(sql);
    wait_until_asleep(client);
    cpu_seconds(client.pid) - before
}

fn cpu_matches_the_kernel(setup: Setup) {
    let rig = setup.start(&[]);
    let mut client = rig.server.connect();
    let reference = [1_500_000, 2_000_000, 4_000_000].map(|rows| kernel_cpu(&mut client, &burn(rows)));
    client.run("select pg_sleep(0.2)");
    let statements = rig.since(&mut client);
    for (stat, reference) in statements.iter().zip(reference) {
        assert_near("CPU", stat.cpu(), reference, 0.02, 0.001);
        assert_near(
            "user plus kernel",
            stat.system().user_time_seconds + stat.system().kernel_time_seconds,
            stat.cpu(),
            0.0,
            1e-6,
        );
        assert!(stat.system().user_time_seconds > stat.cpu() / 2.0);
    }
    let sleep = &statements[3];
    assert!(sleep.cpu() < 0.02 && sleep.executor().total >= 0.2, "{sleep:?}");
    assert_near(
        "total",
        sleep.executor().total,
        seconds(sleep.end_time) - seconds(sleep.start_time),
        0.0,
        1e-5,
    );
    assert_eq!(sleep.lacks("startup_time"), !setup.is_detail());
    assert_eq!(sleep.executor().startup_time > 0.0, setup.is_detail());
    assert_eq!(sleep.quality().collector_level, if setup.is_detail() { "detail" } else { "lean" });

    wait_until_asleep(&client);
    let total = rig
        .session_when(&client, "the totals", |session| session.total_metrics.executor().total >= 0.2)
        .total_metrics;
    assert_near("the session's CPU", total.cpu(), cpu_seconds(client.pid), 0.02, 0.002);
}

fn io_and_memory_match_procfs(setup: Setup) {
    let synchronous = if setup.major >= 18 { "io_method = sync" } else { "" };
    let rig = setup.start(&["shared_buffers = 1MB", "max_parallel_workers_per_gather = 0", synchronous]);
    let mut client = rig.server.connect();
    let backend = Process::new(client.pid).unwrap();
    let mut seen = [0; 7];
    for sql in [
        "create table t as select n, repeat('x', 100) from generate_series(1, 200000) n",
        "select count(*) from t",
        "select n from t order by 1 desc offset 199999",
        "copy t to program 'cat > /dev/null'",
    ] {
        let file = rig
            .server
            .connect()
            .run("select pg_relation_filepath(to_regclass('t'))")
            .rows
            .remove(0)
            .remove(0);
        if !file.is_empty() {
            let table = File::open(rig.server.data().join(file)).unwrap();
            table.sync_all().unwrap();
            posix_fadvise(&table, 0, 0, PosixFadviseAdvice::POSIX_FADV_DONTNEED).unwrap();
        }
        let counters = || {
            let io = backend.io().unwrap();
            [io.rchar, io.wchar, io.read_bytes, io.write_bytes, io.cancelled_write_bytes, io.syscr, io.syscw]
        };
        let before = counters();
        client.run(sql);
        wait_until_asleep(&client);
        let (after, status) = (counters(), backend.status().unwrap());

        let ours = rig.last(&mut client).system();
        let figures = [
            ours.rchar,
            ours.wchar,
            ours.read_bytes,
            ours.write_bytes,
            ours.cancelled_write_bytes,
            ours.syscr,
            ours.syscw,
        ];
        for (index, figure) in figures.into_iter().enumerate() {
            let slack = if index < 5 { 4096.0 } else { 4.0 };
            assert_near(
                &format!("I/O counter {index} of {sql}"),
                figure as f64,
                (after[index] - before[index]) as f64,
                0.01,
                slack,
            );
            seen[index] += figure;
        }
        assert_eq!((ours.vm_peak_kb, ours.vsize), (status.vmpeak.unwrap(), ours.vm_size_kb * 1024));
        assert!((status.vmsize.unwrap()..=ours.vm_peak_kb).contains(&ours.vm_size_kb));
        let resident = (ours.rss * procfs::page_size() / 1024) as f64;
        assert!(
            resident > 0.8 * status.vmrss.unwrap() as f64 && resident < 1.2 * status.vmhwm.unwrap() as f64,
            "{resident} KiB"
        );
    }
    assert!(seen[0] > 20 << 20 && seen[1] > 20 << 20, "{seen:?}");
}

fn reads_by_io_workers_are_marked_partial(setup: Setup) {
    for (method, is_partial) in [("io_method = worker", true), ("io_method = sync", false)] {
        let rig = setup.start(&["shared_buffers = 1MB", "max_parallel_workers_per_gather = 0", method]);
        let mut client = rig.server.connect();
        client.run("create table t as select n, repeat('x', 100) from generate_series(1, 50000) n");
        client.run("select count(*) from t");
        let partial = rig.last(&mut client).quality().partial.clone();
        for name in ["rchar", "syscr", "read_bytes"] {
            assert_eq!(partial.iter().any(|it| it == name), is_partial, "{method}: {partial:?}");
        }
        client.run("select 1");
        assert!(rig.last(&mut client).quality().partial.is_empty(), "it read nothing");
    }
}

/// Runs a statement under EXPLAIN, and returns the server's counts for it, planning included.
fn explained(client: &mut Client, sql: &str) -> impl Fn(&[&str]) -> f64 + use<> {
    let json = client.run(&format!("explain (analyze, buffers, format json) {sql}")).rows.remove(0).remove(0);
    let explained: serde_json::Value = serde_json::from_str(&json).unwrap();
    move |names| {
        names
            .iter()
            .flat_map(|name| ["Plan", "Planning"].map(|part| explained[0][part][name].as_f64()))
            .flatten()
            .sum()
    }
}

fn block_counts(stat: &QueryStat) -> [(&'static str, u64); 10] {
    let ours = stat.executor();
    [
        ("Shared Hit", ours.shared_blks_hit),
        ("Shared Read", ours.shared_blks_read),
        ("Shared Dirtied", ours.shared_blks_dirtied),
        ("Shared Written", ours.shared_blks_written),
        ("Local Hit", ours.local_blks_hit),
        ("Local Read", ours.local_blks_read),
        ("Local Dirtied", ours.local_blks_dirtied),
        ("Local Written", ours.local_blks_written),
        ("Temp Read", ours.temp_blks_read),
        ("Temp Written", ours.temp_blks_written),
    ]
}

fn buffers_match_explain(setup: Setup) {
    let rig = setup.start(&[
        "shared_buffers = 1MB",
        "temp_buffers = 1MB",
        "work_mem = 256kB",
        "track_io_timing = on",
        "max_parallel_workers_per_gather = 0",
    ]);
    let mut client = rig.server.connect();
    client.run("create table t as select n, repeat('x', 100) from generate_series(1, 30000) n; create temp table l as table t");
    let mut seen = [0; 10];
    for sql in ["update t set n = n + 1", "update l set n = n + 1", "select n from t order by n desc"] {
        // EXPLAIN does not count the catalog look-ups of parsing, which a first run gets out of the way.
        let _ = explained(&mut client, sql);
        let _ = explained(&mut client, sql);
        let reference = explained(&mut client, sql);
        let stat = rig.last(&mut client);
        for (index, (name, count)) in block_counts(&stat).into_iter().enumerate() {
            assert_near(
                &format!("{name} of {sql}"),
                count as f64,
                reference(&[&format!("{name} Blocks")]),
                0.0,
                0.0,
            );
            seen[index] += count;
        }
        for (ours, kind) in
            [(stat.executor().blk_read_time, "Read"), (stat.executor().blk_write_time, "Write")]
        {
            let names = ["", "Shared ", "Local "].map(|scope| format!("{scope}I/O {kind} Time"));
            assert_near(
                &format!("{kind} time of {sql}"),
                ours * 1000.0,
                reference(&names.each_ref().map(String::as_str)),
                0.0,
                0.01,
            );
        }
        assert!(stat.executor().blk_read_time > 0.0 || stat.lacks("blk_read_time"), "{stat:?}");
    }
    assert!(seen.iter().all(|&count| count > 0), "some counter was never exercised: {seen:?}");

    client.run("set track_io_timing = off");
    client.run("select count(*) from t");
    assert!(rig.last(&mut client).lacks("blk_read_time"));
}

/// The count and the total size of the files that `log_temp_files` has logged.
fn logged_spill(log: &str) -> (i32, i64) {
    let sizes = log
        .lines()
        .filter(|line| line.contains("temporary file: path"))
        .map(|line| line.rsplit_once("size ").unwrap().1);
    sizes.fold((0, 0), |(files, bytes), size| (files + 1, bytes + size.parse::<i64>().unwrap()))
}

fn spill_matches_the_log(setup: Setup) {
    let rig = setup.start(&["work_mem = 256kB", "log_temp_files = 0", "max_parallel_workers_per_gather = 0"]);
    let mut client = rig.server.connect();
    client.run("create table t as select n, md5(n::text) from generate_series(1, 100000) n; analyze t");
    let join = "select count(*) from t a join t b using (md5)";
    let failing = "select 1 / (n - 50000) from (select n from t order by md5 offset 0) sorted";
    for request in [
        message::query(join),
        [message::extended("select * from t order by md5 offset 99999"), message::sync()].concat(),
        message::query(failing),
    ] {
        let before = logged_spill(&rig.server.log());
        client.exchange(&[request]);
        let (spill, after) = (rig.last(&mut client).spill(), logged_spill(&rig.server.log()));
        assert_eq!((spill.file_count, spill.total_bytes), (after.0 - before.0, after.1 - before.1));
        assert!(spill.total_bytes > 500_000);
    }
    assert_spill_stays_with_its_writer(&rig);
}

/// In a transaction a driver's portal, and with it its files, lasts until the next statement. Each statement must have
/// about the spill that it has by itself, where the figure is that of the log.
pub fn assert_spill_stays_with_its_writer(rig: &Rig) {
    let large = "select count(*) from generate_series(1, 400000)";
    let small = "select count(*) from generate_series(1, 250000)";
    // The inner scan's first file is deleted when the loop rescans it, and only the second outlasts the statement.
    let twice = "select count(*) from (values (250000), (250001)) v (n), generate_series(1, n)";
    let mut client = rig.server.connect();
    let alone = [large, small, twice].map(|sql| {
        client.run(sql);
        rig.last(&mut client).spill().total_bytes as f64
    });
    assert!(alone.iter().all(|&bytes| bytes > 1e6), "{alone:?}");

    client.run("begin");
    client.exchange(&[message::extended(twice), message::sync()]);
    client.exchange(&[message::extended(large), message::sync()]);
    client.exchange(&[message::extended(small), message::sync()]);
    client.run(large);
    client.exchange(&[message::extended("commit"), message::sync()]);
    let statements = rig.since(&mut client);
    let expected = [0.0, alone[2], alone[0], alone[1], alone[0], 0.0];
    assert_eq!(statements.len(), expected.len());
    for (stat, expected) in statements.iter().zip(expected) {
        assert_near(stat.text(), stat.spill().total_bytes as f64, expected, 0.05, 0.0);
        assert_eq!(stat.quality().sampled.contains(&"spill.totalBytes".into()), expected > 0.0, "{stat:?}");
    }
}

fn parallel_workers_count_once(setup: Setup) {
    let rig = setup.start(&[
        "work_mem = 1MB",
        "log_temp_files = 0",
        "parallel_setup_cost = 0",
        "min_parallel_table_scan_size = 0",
    ]);
    let mut client = rig.server.connect();
    client.run("create table t as select n, md5(n::text) from generate_series(1, 500000) n; analyze t");
    let sql = "select count(*) from t a join t b using (md5) where md5(md5(a.md5)) <> ''";
    let _ = explained(&mut client, sql);
    rig.since(&mut client);

    // The kernel adds a child's time to its parent's when the parent has waited for it.
    let reaped = || {
        Process::new(rig.server.pid())
            .unwrap()
            .stat()
            .map(|stat| (stat.cutime + stat.cstime) as f64 / 100.0)
            .unwrap()
    };
    let before = (reaped(), cpu_seconds(client.pid), logged_spill(&rig.server.log()));
    let reference = explained(&mut client, sql);
    let (workers, leader) = (reaped() - before.0, cpu_seconds(client.pid) - before.1);
    let statements = rig.all_since(&mut client);
    let [stat] = &statements[..] else { panic!("{statements:?}") };

    assert!(workers > leader / 2.0, "the workers did only {workers} s of it");
    assert_near("CPU", stat.cpu(), workers + leader, 0.02, 0.03);
    let (ours, blocks) = (stat.executor(), ["Shared Hit Blocks", "Shared Read Blocks"]);
    // What workers look up in the catalog as they start is outside the plan.
    assert_near(
        "blocks",
        (ours.shared_blks_hit + ours.shared_blks_read) as f64,
        reference(&blocks),
        0.05,
        0.0,
    );
    let after = logged_spill(&rig.server.log());
    assert_eq!(
        (stat.spill().file_count, stat.spill().total_bytes),
        (after.0 - before.2.0, after.1 - before.2.1)
    );
    let listed = rig.agent.list(yagpcc_proto::GetGpSessionsReq::default()).unwrap().sessions_state;
    assert_eq!(listed.len(), 1, "workers are no sessions");
}

fn a_running_statement_has_figures(setup: Setup) {
    let rig = setup.start(&["work_mem = 256kB"]);
    let (mut client, mut gate) = (rig.server.connect(), rig.server.connect());
    client.run("create table t as select n, md5(n::text) from generate_series(1, 100000) n");
    gate.run("select pg_advisory_lock(1)");
    let sql = format!(
        "select case when row_number() over () = 501 then pg_advisory_lock(1) end from (select * from t order by md5 offset 0) s /* {} */",
        "long ".repeat(2000)
    );
    rig.since(&mut client);
    let before = cpu_seconds(client.pid);
    client.start(&sql);

    let key = rig.running(&client).key();
    let live = rig.stat_when(key, "its rows so far", |stat| stat.rows() == 500);
    assert_eq!((live.query_status(), live.text(), live.end_time), (QueryStatus::Start, &*sql, None));
    assert!(
        !live.info().query_text_cut && live.executor().shared_blks_hit > 800 && live.system().rss > 0,
        "{live:?}"
    );
    let on_disk: u64 = std::fs::read_dir(rig.server.data().join("base/pgsql_tmp"))
        .unwrap()
        .map(|file| file.unwrap().metadata().unwrap().len())
        .sum();
    let later = rig.stat_when(key, "a later sample", |stat| stat.executor().total > live.executor().total);
    assert_eq!((later.spill().file_count, later.spill().total_bytes), (1, on_disk.cast_signed()));
    assert_near("CPU so far", later.cpu(), cpu_seconds(client.pid) - before, 0.02, 0.001);

    gate.run("select pg_advisory_unlock(1)");
    client.receive();
    let done = rig.last(&mut client);
    assert_eq!(
        (done.key(), done.query_status(), done.rows(), done.text()),
        (key, QueryStatus::Done, 100_000, &*sql)
    );
}
