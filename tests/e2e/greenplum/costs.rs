//! CPU, I/O, memory, spill and skew on each segment, against procfs and the server's log.

use std::{fs::DirEntry, path::Path, thread};

use nix::sys::signal::Signal;
use procfs::process::Process;
use yagpcc_model::{Metric, Metrics};
use yagpcc_proto::{QueryStat, QueryStatus};
use yagpcc_tests::{
    Postgres, cpu_seconds, eventually,
    greenplum::{UTILITY_MODE, Version, by_version, version},
    greenplum_log::{Logs, sums},
};
use yagpcc_wire::from_wire;

use super::{JOIN, cluster_tests, figure, start, with_tables};
use crate::{
    accuracy::{assert_spill_stays_with_its_writer, faults_and_wal::page_faults},
    command_line::printed,
    rig::{Described, Figures, Level, Rig, Setup, assert_near},
};

cluster_tests! {
    together [eight_queries_each_get_their_own, spill_matches_each_segments_log, an_error_names_its_segment, page_faults_are_those_of_all_its_processes, wal_is_what_each_segment_wrote, short_statements_fold_with_their_segments]
    detail: Detail, lean: Lean,
}

cluster_tests! {
    together [a_nearly_constant_key_names_its_segment, running_spill_is_what_is_on_disk]
    at_detail: Detail, at_lean: Lean, at_procfs: Procfs,
}

/// A session's processes, as their titles name them.
pub fn processes(rig: &Rig, session: i32) -> Vec<i32> {
    let children = rig
        .server
        .cluster()
        .flat_map(|node| Process::new(node.pid()).unwrap().task_main_thread().unwrap().children().unwrap());
    let title = |pid: i32| Some(Process::new(pid).ok()?.cmdline().ok()?.join(" "));
    children
        .map(u32::cast_signed)
        .filter(|&pid| title(pid).is_some_and(|title| title.contains(&format!(" con{session} "))))
        .collect()
}

/// CPU seconds, bytes read and bytes written, by all of a session's processes and their threads.
pub fn used(rig: &Rig, session: i32) -> [f64; 3] {
    processes(rig, session).into_iter().fold([0.0; 3], |[cpu, read, written], pid| {
        let io = Process::new(pid).unwrap().io().unwrap();
        [cpu + cpu_seconds(pid), read + io.rchar as f64, written + io.wchar as f64]
    })
}

fn page_faults_are_those_of_all_its_processes(level: Level) {
    let rig = start(level, &[]);
    let mut client = rig.server.connect();
    let session = client.session;
    let minor_faults = || processes(&rig, session).into_iter().map(|pid| page_faults(pid)[0]).sum::<u64>();
    let before = minor_faults();
    client.run(JOIN);
    let reference = minor_faults() - before;

    let stat = rig.last(&mut client);
    assert!(reference > 2000, "{reference}");
    assert_near("minor faults", stat.system().minor_faults as f64, reference as f64, 0.02, 0.0);
    assert!(!stat.lacks("minor_faults"), "{stat:?}");
}

fn wal_is_what_each_segment_wrote(level: Level) {
    let rig = start(level, &[]);
    let mut client = rig.server.connect();
    let insert = "insert into small select n, m from big";
    if version() == Version::Six {
        assert!(rig.finished(&mut client, insert).lacks("wal_bytes"), "Greenplum 6 counts no WAL");
        return;
    }
    let position = |node: &Postgres| -> f64 {
        node.connect_with(UTILITY_MODE).unwrap().value("select pg_current_wal_insert_lsn() - '0/0'")
    };
    let before: Vec<_> = rig.server.segments.iter().map(position).collect();
    let key = rig.finished(&mut client, insert).key();
    let segments = rig.agent.query(key).unwrap().segment_query_metrics;
    for (index, node) in rig.server.segments.iter().enumerate() {
        let ours = figure(segments[1 + index].segment_metrics, "wal_bytes") as f64;
        // The log also has the headers of its pages, and pads each record to a multiple of 8 bytes.
        assert_near("WAL", ours, position(node) - before[index], 0.12, 0.0);
    }
}

fn eight_queries_each_get_their_own(level: Level) {
    let rig = start(level, &["statement_mem = 2MB"]);
    let mut clients: Vec<_> = (0..8).map(|_| rig.server.connect()).collect();
    let before: Vec<_> = clients.iter().map(|client| used(&rig, client.session)).collect();
    let sql = |place: usize| format!("{JOIN} and a.n <= {}", 25_000 * (place + 1));
    clients.iter_mut().enumerate().for_each(|(place, client)| client.start(&sql(place)));
    let after: Vec<_> = thread::scope(|scope| {
        let rig = &rig;
        let waiting: Vec<_> = clients
            .iter_mut()
            .map(|client| {
                scope.spawn(move || {
                    assert!(client.receive().error.is_none());
                    used(rig, client.session)
                })
            })
            .collect();
        waiting.into_iter().map(|thread| thread.join().unwrap()).collect()
    });

    for (place, client) in clients.iter_mut().enumerate() {
        let stat = rig.last(client);
        let ours = [stat.cpu(), stat.system().rchar as f64, stat.system().wchar as f64];
        for (index, (what, slack)) in
            [("CPU", 0.002), ("read", 4096.0), ("written", 4096.0)].into_iter().enumerate()
        {
            assert_near(what, ours[index], after[place][index] - before[place][index], 0.03, slack);
        }
        assert!(stat.text() == sql(place) && stat.slices >= 3 && stat.rows() == 1, "{stat:?}");

        let segments = rig.agent.query(stat.key()).unwrap().segment_query_metrics;
        assert!(segments.iter().map(|it| it.segment_key.unwrap()).map(|key| (key.segindex, key.dbid)).eq([
            (-1, 1),
            (0, 2),
            (1, 3)
        ]));
        let mut merged = Metrics::default();
        for segment in &segments {
            merged.merge(&from_wire(segment.segment_metrics.as_ref()));
        }
        let total = from_wire(stat.total_query_metrics.as_ref());
        assert!(
            Metric::ALL.iter().all(|&metric| merged[metric].abs_diff(total[metric]) <= 3),
            "{merged:?} and {total:?}"
        );

        let (slices, largest) = (rig.slices(stat.key()), stat.system().private_bytes);
        let sum: u64 = slices.slices.iter().map(|cell| cell.metrics.system().private_bytes).sum();
        assert!(
            i64::try_from(slices.slices.len()) == Ok(2 * stat.slices - 1)
                && slices.hosts[0].private_bytes == sum
                && sum > 2 * largest
                && largest > 1 << 20,
            "{slices:?}"
        );
        rig.session_when(client, "its totals", |session| {
            (session.total_metrics.cpu() / after[place][0] - 1.0).abs() < 0.03
        });
    }
}

const SHARED_SCAN: &str = "with c as (select * from big) select count(*) from c a join c b on a.n = b.m";
const SPILLING: [&str; 3] = ["statement_mem = 2MB", "gp_cte_sharing = on", "log_temp_files = 0"];

fn spill_matches_each_segments_log(level: Level) {
    let (rig, mut logs) = (start(level, &SPILLING), Logs::default());
    let mut client = rig.server.connect();
    for sql in [JOIN, SHARED_SCAN, "select count(*) from (select s from big group by 1) x"] {
        logs.new_lines(&rig.server);
        client.run(sql);
        let (stat, logged) = (rig.last(&mut client), sums(&logs.new_lines(&rig.server)));
        for segment in &rig.agent.query(stat.key()).unwrap().segment_query_metrics[1..] {
            for name in ["spill.fileCount", "spill.totalBytes"] {
                let is_its = |((index, _), logged): &(_, String)| {
                    *index == segment.segment_key.unwrap().segindex && logged == name
                };
                let logged: u64 =
                    logged.iter().filter(|(key, _)| is_its(key)).map(|(_, number)| number).sum();
                assert!(
                    logged > 0 && figure(segment.segment_metrics, name) == logged,
                    "{name} of {sql}: {logged} logged, and {segment:?}"
                );
            }
        }
    }
    assert_spill_stays_with_its_writer(&rig);
}

/// The size of the plain files in a directory, and in those below it.
fn bytes_in(directory: &Path) -> u64 {
    let entries = std::fs::read_dir(directory).into_iter().flatten().flatten();
    let bytes = |entry: DirEntry| match entry.metadata() {
        Ok(metadata) if metadata.is_dir() => bytes_in(&entry.path()),
        Ok(metadata) if metadata.is_file() => metadata.len(),
        _ => 0,
    };
    entries.map(bytes).sum()
}

fn running_spill_is_what_is_on_disk(level: Level) {
    let mut rig = start(level, &SPILLING);
    let mut client = rig.server.connect();
    // Its shared scan has been written whole before the first row can sleep.
    client.start("with c as (select * from big) select count(*) from c a join c b on a.n = b.m + 1 where pg_sleep(600 + 0 * a.n * b.n) is null");
    let key = rig.running(&client).key();
    let on_disk = |segment: &Postgres| bytes_in(&segment.data().join("base/pgsql_tmp"));
    let are_counted_once = |rig: &Rig| {
        let segments = rig.agent.query(key).ok()?.segment_query_metrics;
        let ours = segments.iter().skip(1).map(|segment| figure(segment.segment_metrics, "spill.totalBytes"));
        let there: Vec<_> = rig.server.segments.iter().map(on_disk).collect();
        (there.iter().all(|&bytes| bytes > 4 << 20) && ours.eq(there)).then_some(())
    };
    eventually("each segment's files", || are_counted_once(&rig));

    rig.agent = rig.agent.stop(Signal::SIGTERM).start();
    eventually("the files from before the agent's start", || are_counted_once(&rig));
}

fn a_nearly_constant_key_names_its_segment(level: Level) {
    let rig = start(level, &[]);
    let mut client = rig.server.connect();
    for constant in [1, 2] {
        client.run(&format!("drop table if exists lopsided; create table lopsided as select n, case when n % 50 = 0 then n else {constant} end k from generate_series(1, 4800) n distributed by (n); analyze lopsided"));
        let busiest: i32 = client.value(&format!("select gp_segment_id from big where n = {constant}"));
        // The naps keep the other segment there for a poll to see.
        let sql = format!(
            "select count(case when k > {constant} then pg_sleep(0.03) end) from lopsided a join lopsided b using (k)"
        );
        let stat = rig.finished(&mut client, &sql);
        let skew = stat.skew.unwrap_or_else(|| panic!("{stat:?}"));
        assert!(skew.segindex == busiest && skew.skew > 0.4 && skew.slice_id == by_version(3, 1), "{skew:?}");
        let key = stat.key();
        let page = printed(&rig, &["query", &format!("0-{}-{}", key.ssid, key.ccnt)]);
        assert!(
            page.contains(&format!("where segment {busiest} is the busiest"))
                && page.contains("SLICE SEGMENT HOST"),
            "{page}"
        );
    }
}

fn an_error_names_its_segment(level: Level) {
    let rig = start(level, &[]);
    let mut client = rig.server.connect();
    let failing: usize = client.value("select gp_segment_id from small where n = 7");
    let sql = format!(
        "select case when gp_segment_id = {failing} then (1 / (n - 7))::text else pg_sleep(600)::text end from small"
    );
    rig.finished(&mut client, &sql);
    let stat = rig.last(&mut client);
    assert!(
        stat.sqlstate == "22012"
            && stat.message.starts_with(&format!("division by zero  (seg{failing} slice1")),
        "{stat:?}"
    );
    let statuses: Vec<_> = rig
        .agent
        .query(stat.key())
        .unwrap()
        .segment_query_metrics
        .iter()
        .map(yagpcc_proto::SegmentMetrics::query_status)
        .collect();
    assert_eq!(
        [statuses[0], statuses[1 + failing], statuses[2 - failing]],
        [QueryStatus::Error, QueryStatus::Error, QueryStatus::Canceled]
    );
}

fn short_statements_fold_with_their_segments(level: Level) {
    let server = with_tables(Postgres::start_greenplum(&[]));
    let rig =
        Rig { agent: Setup { major: 0, level }.launch(&server, "--min-precise-duration 1h").start(), server };
    let mut client = rig.server.connect();
    let before = used(&rig, client.session)[0];
    (0..500).for_each(|n| _ = client.run(&format!("select count(*) from big where m = 1 and n = {n}")));
    let reference = used(&rig, client.session)[0] - before;
    let listed = eventually("every statement", || {
        let request =
            yagpcc_proto::ext::v1::ListCostliestQueriesRequest { limit: 1000, ..Default::default() };
        let mut listed = rig.agent.call(rig.agent.ext().list_costliest_queries(request)).unwrap().queries;
        listed.retain(|stat| stat.text().contains("from big where m = ") && stat.completed);
        let calls = listed.iter().map(|stat| stat.aggregated_metrics.map_or(1, |all| all.calls));
        (calls.sum::<i64>() == 500).then_some(listed)
    });
    assert_near("CPU", listed.iter().map(QueryStat::cpu).sum(), reference, 0.03, 0.0);
    assert!(listed.iter().any(|stat| stat.aggregated_metrics.is_some() && stat.slices == 2));
}
