//! A Greenplum cluster's ring records as lines of text, and their replay through the code that reads
//! live ones. This is how that code is tested where no Greenplum is installed.
//!
//! A trace holds statements as they were sent, so it is only for throwaway clusters.

use std::{
    collections::HashMap,
    fs::File,
    io::{self, Write},
    path::Path,
    sync::{Arc, LazyLock},
};

use anyhow::{Context, Result, bail, ensure};
use base64::{Engine, prelude::BASE64_STANDARD};
use yagpcc_collector::{
    RecordObserver,
    ebpf::{RecordFormat, TrackedProcesses},
    transient_reporter,
};
use yagpcc_common::{ProbeSet, Record};
use yagpcc_model::{MetricSet, Report, SegmentKey, ServerInfo, Sink, Timestamp, sql::Analyzer};
use yagpcc_target::{
    BufferLayout, EpochReader, Layouts, Postmaster, PreparedStatements, ServerCounters, Target,
};
use yagpcc_tracker::{GreenplumCapabilities, ServerCapabilities};

/// Writes a trace, as the observer of a collector.
#[derive(Debug)]
pub struct TraceRecorder(File);

impl TraceRecorder {
    pub fn create(path: &Path) -> io::Result<Self> {
        let mut file = File::create(path)?;
        writeln!(file, "size {}", size_of::<Record>())?;
        Ok(Self(file))
    }

    fn write_line(&self, line: &str) {
        if let Err(error) = writeln!(&self.0, "{line}") {
            eprintln!("the trace is incomplete: {error}");
        }
    }
}

impl RecordObserver for TraceRecorder {
    fn on_server(&self, slot: u8, postmaster: &Postmaster, target: &Target) {
        let SegmentKey { index, dbid } = postmaster.segment.unwrap_or(SegmentKey::COORDINATOR);
        let epoch = target.epoch.current();
        let started = target.started.0;
        let counted = target.server.greenplum.counted_header;
        self.write_line(&format!(
            "server {slot} {} {index} {dbid} {epoch} {started} {counted}",
            postmaster.pid
        ));
    }

    fn on_record(&self, bytes: &[u8]) {
        // The numbers are only for whoever reads the file.
        if let Some(header) = bytes.get(..size_of::<Record>()) {
            let Record { kind, pid, ccnt, .. } = bytemuck::pod_read_unaligned(header);
            self.write_line(&format!("record {kind} {pid} {ccnt} {}", BASE64_STANDARD.encode(bytes)));
        }
    }
}

/// Reads the numbers of a `server` line. A dbid of 0 stands for a PostgreSQL.
fn server(numbers: &[&str], buffers: &BufferLayout) -> Result<(u8, RecordFormat, ServerInfo)> {
    let [slot, pid, index, dbid, epoch, started, counted] = numbers else {
        bail!("a server has seven numbers")
    };
    let pid = pid.parse()?;
    let epoch = epoch.parse()?;
    let segment = SegmentKey { index: index.parse()?, dbid: dbid.parse()? };
    let mut greenplum = None;
    if segment.dbid != 0 {
        greenplum =
            Some(GreenplumCapabilities { segment, has_wide_motion: false, counts_packets: *counted != "0" });
    }
    let capabilities =
        ServerCapabilities { missing: MetricSet::WAL, greenplum, ..ServerCapabilities::default() };
    let format = RecordFormat {
        postmaster: pid,
        epoch: EpochReader::Fixed(epoch),
        counters: ServerCounters { buffers: Some(buffers.clone()), wal: None },
        max_probe_set: ProbeSet::Nested,
        capabilities,
        prepared_statements: PreparedStatements::default(),
        roles: Arc::default(),
    };
    let info = ServerInfo {
        pid,
        epoch: Some(epoch),
        probed: true,
        segment: greenplum.map(|greenplum| greenplum.segment),
        started: Some(Timestamp(started.parse()?)),
        ..ServerInfo::default()
    };
    Ok((slot.parse()?, format, info))
}

/// Sends the sink the reports that the trace's records make. `major` is the version of PostgreSQL that the
/// cluster is made from.
pub fn replay(trace: &str, major: &str, sink: Sink) -> Result<()> {
    static LAYOUTS: LazyLock<Option<Layouts>> = LazyLock::new(|| Layouts::load(&[]).ok());
    let layout = LAYOUTS.as_ref().and_then(|layouts| layouts.find("greenplum", major));
    let buffers = &BufferLayout::new(layout.context("the layout is not built in")?)?;
    let mut out = transient_reporter(Analyzer::default(), sink);
    let mut processes = TrackedProcesses::default();
    let mut formats = HashMap::new();
    let mut servers = Vec::new();
    for line in trace.lines() {
        match line.split(' ').collect::<Vec<_>>()[..] {
            ["size", size] => ensure!(
                size.parse() == Ok(size_of::<Record>()),
                "records have changed; run `cargo xtask record-traces`"
            ),
            ["server", ref numbers @ ..] => {
                let (slot, format, info) = server(numbers, buffers)?;
                formats.insert(slot, format);
                servers.push(info);
                out.send(Report::Servers(servers.clone()));
            }
            ["record", .., encoded] => {
                let bytes = BASE64_STANDARD.decode(encoded)?;
                // As in the ring, a record must be aligned.
                let aligned: Vec<u64> = bytemuck::pod_collect_to_vec(&bytes);
                processes.on_record(
                    &bytemuck::cast_slice(&aligned)[..bytes.len()],
                    |slot| formats.get(&slot),
                    &mut out,
                );
            }
            _ => bail!("not a line of a trace: {line}"),
        }
    }
    processes.report_usage(&mut out);
    out.flush();
    Ok(())
}
