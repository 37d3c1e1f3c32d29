//! A Greenplum cluster's ring records as lines of text, and their replay through the code that reads
//! live ones. This is how that code is tested where no Greenplum is installed.
//!
//! A trace holds statements as they were sent, so it is only for throwaway clusters.

use std::{
    fs::File,
    io::{self, Write},
    path::Path,
    sync::LazyLock,
};

use anyhow::{Context, Result, bail, ensure};
use base64::{Engine, prelude::BASE64_STANDARD};
use foldhash::HashMap;
use yagpcc_common::{ProbeSet, Record};
use yagpcc_model::{Report, SegmentKey, ServerInfo, Sink, Timestamp, sql::Analyzer};
use yagpcc_target::{BufferLayout, Layouts, Postmaster, Target};
use yagpcc_tracker::{GreenplumTraits, Traits, ledger::Ledger, output::Output};

use super::{Dialect, decode::Parsed, tracked::Tracked};

/// The only server that traces are made from.
const LAYOUT: (&str, &str) = ("greenplum", "9.4");

pub struct Recorder(File);

impl Recorder {
    pub fn create(path: &Path) -> io::Result<Self> {
        let mut file = File::create(path)?;
        writeln!(file, "size {}", size_of::<Record>())?;
        Ok(Self(file))
    }

    fn line(&mut self, line: &str) {
        if let Err(error) = writeln!(self.0, "{line}") {
            tracing::error!("the trace is incomplete: {error}");
        }
    }

    pub(super) fn server(&mut self, slot: u8, postmaster: &Postmaster, target: &Target) {
        let SegmentKey { index, dbid } = postmaster.segment.unwrap_or(SegmentKey::COORDINATOR);
        let (epoch, started, counted) =
            (target.epoch(postmaster), target.started.0, target.server.greenplum.counted_header);
        self.line(&format!(
            "server {slot} {} {index} {dbid} {epoch} {started} {} {counted}",
            postmaster.pid, target.text_limit
        ));
    }

    pub(super) fn record(&mut self, bytes: &[u8]) {
        // The numbers are only for whoever reads the file.
        if let Some(Parsed { record: Record { kind, pid, ccnt, .. }, .. }) = Parsed::new(bytes) {
            self.line(&format!("record {kind} {pid} {ccnt} {}", BASE64_STANDARD.encode(bytes)));
        }
    }
}

/// With a dbid of 0, it is a PostgreSQL.
fn server(numbers: &[&str], buffers: &BufferLayout) -> Result<(u8, Dialect, ServerInfo)> {
    let [slot, pid, index, dbid, epoch, started, text_limit, counted] = numbers else {
        bail!("a server has eight numbers")
    };
    let (pid, epoch, segment) =
        (pid.parse()?, epoch.parse()?, SegmentKey { index: index.parse()?, dbid: dbid.parse()? });
    let greenplum = (segment.dbid != 0).then_some(GreenplumTraits {
        segment,
        has_wide_motion: false,
        counts_packets: *counted != "0",
    });
    let traits = Traits { greenplum, ..Traits::default() };
    let dialect = Dialect {
        postmaster: pid,
        epoch,
        epoch_pointer: 0,
        buffers: Some(buffers.clone()),
        text_limit: text_limit.parse()?,
        top_tier: ProbeSet::Nested,
        traits,
    };
    let info = ServerInfo {
        pid,
        epoch: Some(epoch),
        probed: true,
        segment: greenplum.map(|it| it.segment),
        started: Some(Timestamp(started.parse()?)),
        ..ServerInfo::default()
    };
    Ok((slot.parse()?, dialect, info))
}

/// Sends the sink the reports that the trace's records make.
pub fn replay(trace: &str, sink: Sink) -> Result<()> {
    static BUFFERS: LazyLock<Option<BufferLayout>> =
        LazyLock::new(|| BufferLayout::new(Layouts::load(&[]).ok()?.find(LAYOUT.0, LAYOUT.1)?).ok());
    let buffers = BUFFERS.as_ref().context("the layout is not built in")?;
    let mut out = Output::new(Analyzer::new(false), Ledger::default(), sink);
    let (mut tracked, mut dialects, mut servers) = (Tracked::default(), HashMap::default(), Vec::new());
    for line in trace.lines() {
        match line.split(' ').collect::<Vec<_>>()[..] {
            ["size", size] => ensure!(
                size.parse() == Ok(size_of::<Record>()),
                "records have changed; run `cargo xtask record-traces`"
            ),
            ["server", ref numbers @ ..] => {
                let (slot, dialect, info) = server(numbers, buffers)?;
                dialects.insert(slot, dialect);
                servers.push(info);
                out.send(Report::Servers(servers.clone()));
            }
            ["record", .., encoded] => {
                let bytes = BASE64_STANDARD.decode(encoded)?;
                // As in the ring, a record must be aligned.
                let aligned: Vec<u64> = bytemuck::pod_collect_to_vec(&bytes);
                tracked.take(
                    &bytemuck::cast_slice(&aligned)[..bytes.len()],
                    |slot| dialects.get(&slot),
                    &mut out,
                );
            }
            _ => bail!("not a line of a trace: {line}"),
        }
    }
    tracked.clients.values_mut().for_each(|client| client.backend.report_usage(&mut out));
    out.flush();
    Ok(())
}
