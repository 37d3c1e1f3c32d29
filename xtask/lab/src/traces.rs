//! `cargo xtask record-traces`: what the probes report of a real Greenplum cluster, and beside it
//! what the server's log and the kernel's clocks say of the same statements.

use std::{fmt::Write, fs, sync::Arc, thread::sleep, time::Duration};

use anyhow::{Result, ensure};
use xtask::shell::{step, workspace};
use yagpcc_collector::{Bounds, Collector, CollectorSettings, RequestedLevel};
use yagpcc_replay::TraceRecorder;
use yagpcc_target::Layouts;
use yagpcc_tests::{
    Postgres,
    greenplum::{SessionCpu, by_version},
    greenplum_log::{LOG_FIGURES, Logs, sums},
    message::{extended, query, sync},
};

const TABLES: &str = "\
    create table big as select n, n % 1000 as m, md5(n::text) as s from generate_series(1, 100000) n distributed by (n); \
    create table small (n int, m int) distributed by (n); insert into small select n, n from generate_series(1, 100) n; \
    create function total() returns bigint language plpgsql as $$ begin return (select sum(m) from big); end $$; analyze";

/// The statements to record, each with whether it is sent in the extended protocol.
const STATEMENTS: [(&str, bool); 8] = [
    ("select count(*) from big a join big b on a.s = b.s", false),
    ("select count(*) from big where m < (select count(*) from small)", true),
    ("create table copied as select * from big distributed by (m)", false),
    ("create index on copied (n)", true),
    ("do $$ begin perform total(); update small set m = 0; end $$", false),
    ("insert into small select relpages, 1 from pg_class", false),
    ("select 1 / (a.n - 70001) from big a join big b on a.m = b.n order by 1", false),
    ("select count(*) from small", false),
];

fn record(name: &str, level: RequestedLevel) -> Result<()> {
    let version = by_version(6, 7);
    let path = |ending: &str| workspace().join(format!("tests/traces/greenplum-{version}-{name}.{ending}"));
    let cluster = Postgres::start_greenplum(&["log_statement = all", "statement_mem = 2MB"]);
    cluster.connect().run(TABLES);
    let epoch = cluster.epoch();
    let directories = cluster.cluster().map(Postgres::data).collect();
    let settings = CollectorSettings {
        record_observer: Some(Arc::new(TraceRecorder::create(&path("trace"))?)),
        ..CollectorSettings::new(level, directories, Layouts::load(&[])?)
    };
    // The last session's processes must be gone, since a trace holds none that it did not see log in.
    sleep(Duration::from_secs(1));
    let collector =
        Collector::start(Bounds::default(), settings, None, Box::new(|reports, _| reports.clear()))?;
    let mut client = cluster.connect();
    let mut logs = Logs::default();
    let mut expected = String::new();
    client.run(LOG_FIGURES);
    let mut last_count = 0;
    let mut kernel = SessionCpu::new(client.session);
    for (sql, is_extended) in STATEMENTS {
        logs.new_lines(&cluster);
        kernel.growth(&cluster);
        let reply =
            client.exchange(&[if is_extended { [extended(sql), sync()].concat() } else { query(sql) }]);
        let cpu = kernel.growth(&cluster);
        let mut lines = logs.new_lines(&cluster);
        lines.retain(|line| line.session == client.session && line.ccnt > 0);
        let mut counts: Vec<_> = lines.iter().filter(|line| line.cell.0 >= 0).map(|line| line.ccnt).collect();
        counts.sort_unstable();
        counts.dedup();
        let key = |ccnt| format!("{epoch}-{}-{ccnt}", client.session);
        ensure!(!counts.is_empty(), "no segment logged the statement");
        // Greenplum 7 dispatches a utility command in the extended protocol under the count of the statement before.
        counts.retain(|&ccnt| ccnt > last_count);
        last_count = counts.last().copied().unwrap_or(last_count);
        writeln!(expected, "statement\t{}\t{sql}", reply.error.clone().unwrap_or_default().0)?;
        // After an error, Greenplum 7 answers while its readers are still at work, or ends them.
        if reply.error.is_none() || version == 6 {
            writeln!(expected, "cpu\t{:.0}", cpu * 1e9)?;
        }
        counts.iter().try_for_each(|ccnt| writeln!(expected, "count\t{}", key(ccnt)))?;
        for (((segment, slice), name), number) in sums(&lines).into_iter().filter(|(_, number)| *number > 0) {
            writeln!(expected, "logged\t{segment}\t{slice}\t{name}\t{number}")?;
        }
    }
    drop(client);
    sleep(Duration::from_millis(300));
    drop(collector);
    Ok(fs::write(path("expected"), expected)?)
}

pub fn run() -> Result<()> {
    fs::create_dir_all(workspace().join("tests/traces"))?;
    for (name, level) in [("detail", RequestedLevel::Detail), ("lean", RequestedLevel::Lean)] {
        step(&format!("Recording a throwaway cluster at {name}"));
        record(name, level)?;
    }
    Ok(())
}
