//! Holds what a segment agent has to tell the master.
//!
//! Finished work goes into numbered batches, which stay until they are acknowledged or the buffer is
//! full. Everything else is read afresh for each report.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, VecDeque},
    ops::Range,
    sync::Arc,
};

use foldhash::HashMap;
use prost::Message;
use yagpcc_model::{
    Executor, ExecutorId, PackedSlices, Report, ServerInfo, SessionRef, SliceReport, Timestamp,
    WatchedSegment,
};
use yagpcc_proto::cluster::v1 as proto;

use crate::wire::encode;

/// A batch is sealed at this many slices even with no master, so a full buffer drops small pieces.
const MAX_SLICES_PER_BATCH: usize = 512;

/// A backlog goes out in reports of about this size, between which other hosts get their turns.
const REPORT_TARGET_BYTES: usize = 1 << 20;

/// A session's id and the start of its cluster, which together tell it from any other session.
type SessionId = (i32, Option<Timestamp>);

const fn session_id(session: &SessionRef) -> SessionId {
    (session.id, session.cluster_start)
}

#[derive(Debug)]
struct SessionStatements {
    /// The session, as its newest executor knows it.
    session: SessionRef,
    /// The slices of each statement, by its command count.
    statements: BTreeMap<i32, Box<PackedSlices>>,
}

/// Slices, grouped by session and statement as a report carries them.
#[derive(Debug, Default)]
struct WorkBySession(BTreeMap<SessionId, SessionStatements>);

impl WorkBySession {
    fn add(&mut self, session: SessionRef, slice: &SliceReport) {
        let known = self
            .0
            .entry(session_id(&session))
            .or_insert_with(|| SessionStatements { session, statements: BTreeMap::new() });
        if session.seen >= known.session.seen {
            known.session = session;
        }
        known.statements.entry(slice.ccnt).or_default().add(slice);
    }

    fn statement_count(&self) -> u64 {
        self.0.values().map(|known| known.statements.len() as u64).sum()
    }

    fn encode(&self) -> Vec<proto::SessionWork> {
        let encode_session = |known: &SessionStatements| {
            let statements = known.statements.iter().map(|(&ccnt, slices)| (ccnt, &**slices));
            encode::session_work(&known.session, statements)
        };
        self.0.values().map(encode_session).collect()
    }
}

/// A period of time, or `None` for no time at all.
type Period = Option<Range<Timestamp>>;

/// Widens `period` so that it also covers `other`.
fn widen(period: &mut Period, other: Period) {
    let Some(other) = other else { return };
    *period = Some(match period.take() {
        Some(known) => known.start.min(other.start)..known.end.max(other.end),
        None => other,
    });
}

/// The batch to which finished work is being added.
#[derive(Debug, Default)]
struct OpenBatch {
    work: WorkBySession,
    slices: usize,
    /// When its work was done.
    covered: Period,
    /// When the host may have done work that no batch has.
    missed: Period,
}

/// A batch that has its number, and waits to be acknowledged.
#[derive(Debug)]
struct SealedBatch {
    sequence: u64,
    /// A [`proto::Batch`] with only its sessions. Decoded, it would take several times the room.
    encoded: Vec<u8>,
    statements: u64,
    covered: Period,
    missed: Period,
}

impl SealedBatch {
    fn to_message(&self) -> proto::Batch {
        proto::Batch {
            sequence: self.sequence,
            missed: self
                .missed
                .as_ref()
                .map(|period| proto::Span { start: period.start.0, end: period.end.0 }),
            ..proto::Batch::decode(&self.encoded[..]).expect("we encoded it")
        }
    }
}

#[derive(Debug)]
struct LiveExecutor {
    executor: Arc<Executor>,
    /// The latest figures of the slice that it is running.
    running: Option<Box<SliceReport>>,
}

/// A report that had room for every batch, and so could say up to when the host has seen everything.
#[derive(Debug, Default)]
struct CompleteReport {
    sequence: u64,
    through: Timestamp,
}

/// A segment agent's report buffer, and the present state of its executors.
#[derive(Debug, Default)]
pub struct Outbox {
    max_bytes: usize,
    /// Set on a host that was given no master, and so has no reason to keep work.
    discards_work: bool,
    executors: HashMap<ExecutorId, LiveExecutor>,
    segments: Vec<WatchedSegment>,
    /// The time up to which the collector has seen everything.
    through: Timestamp,
    open: OpenBatch,
    /// The batches that the master has not acknowledged, the oldest first.
    sealed: VecDeque<SealedBatch>,
    /// The size of the sealed batches.
    pub(crate) buffered_bytes: usize,
    /// How many statements have been dropped from a full buffer.
    pub(crate) overflowed: u64,
    last_batch_sequence: u64,
    last_report_sequence: u64,
    last_complete_report: CompleteReport,
    /// The version of the lists of executors, which grows whenever an executor joins or leaves.
    rosters_version: u64,
    /// The version of those lists that the present master has.
    acknowledged_rosters_version: u64,
    /// The time up to which the master knows that it has everything.
    acknowledged_through: Timestamp,
}

impl Outbox {
    /// Makes an outbox that keeps up to `max_bytes` of finished work.
    pub fn new(max_bytes: usize) -> Self {
        Self { max_bytes, rosters_version: 1, ..Self::default() }
    }

    /// Makes an outbox for a host that has no master to tell, and so keeps no work.
    pub fn adrift() -> Self {
        Self { discards_work: true, ..Self::new(0) }
    }

    /// Keeps what the master needs of a report, and hands the report back if this host needs it too.
    pub fn apply(&mut self, report: Report) -> Option<Report> {
        match report {
            Report::Slice(slice) => {
                if !self.discards_work {
                    self.on_slice(slice);
                }
            }
            Report::ExecutorJoined(executor) => {
                self.executors.insert(executor.id, LiveExecutor { executor, running: None });
                self.rosters_version += 1;
            }
            Report::ExecutorLeft(id) => {
                if self.executors.remove(&id).is_some() {
                    self.rosters_version += 1;
                }
            }
            Report::Progress(progress) => {
                self.through = progress.through;
                if !self.discards_work {
                    widen(&mut self.open.missed, progress.missed);
                }
            }
            Report::Servers(ref servers) => {
                self.segments = servers.iter().filter_map(ServerInfo::watched).collect();
                return Some(report);
            }
            other => return Some(other),
        }
        None
    }

    fn on_slice(&mut self, slice: Box<SliceReport>) {
        let Some(live) = self.executors.get_mut(&slice.executor) else { return };
        if !slice.stats.status.is_final() {
            live.running = Some(slice);
            return;
        }
        live.running = None;
        self.open.work.add(live.executor.session, &slice);
        widen(&mut self.open.covered, Some(slice.stats.began..slice.stats.observed));
        self.open.slices += 1;
        if self.open.slices == MAX_SLICES_PER_BATCH {
            self.seal();
        }
    }

    /// Numbers the open batch and puts it in the buffer, unless it has nothing to tell.
    fn seal(&mut self) {
        let OpenBatch { work, covered, missed, .. } = std::mem::take(&mut self.open);
        if covered.is_none() && missed.is_none() {
            return;
        }
        let encoded = proto::Batch { sessions: work.encode(), ..proto::Batch::default() }.encode_to_vec();
        self.last_batch_sequence += 1;
        self.buffered_bytes += encoded.len();
        self.sealed.push_back(SealedBatch {
            sequence: self.last_batch_sequence,
            encoded,
            statements: work.statement_count(),
            covered,
            missed,
        });
        self.drop_overflow();
    }

    /// Drops the oldest batches until the rest fit. The newest always stays, to carry the mark of the loss.
    fn drop_overflow(&mut self) {
        while self.buffered_bytes > self.max_bytes
            && self.sealed.len() > 1
            && let Some(dropped) = self.sealed.pop_front()
        {
            // Reports start at the oldest batch, so the master gets either the dropped one or this mark.
            let oldest = &mut self.sealed[0];
            widen(&mut oldest.missed, dropped.covered);
            widen(&mut oldest.missed, dropped.missed);
            self.buffered_bytes -= dropped.encoded.len();
            self.overflowed += dropped.statements;
        }
    }

    pub(crate) fn running_executors(&self) -> usize {
        self.executors.values().filter(|live| live.running.is_some()).count()
    }

    pub(crate) fn has_undelivered_work(&self) -> bool {
        !self.sealed.is_empty() || self.open.slices != 0
    }

    /// Returns the size of all finished work that is not acknowledged. It seals the open batch to tell.
    pub(crate) fn undelivered_bytes(&mut self) -> usize {
        self.seal();
        self.buffered_bytes
    }

    /// Tells whether the master has all finished work, and also knows that there is no more.
    pub(crate) fn is_acknowledged(&self) -> bool {
        !self.has_undelivered_work() && self.acknowledged_through == self.through
    }

    /// Prepares for a new registration, perhaps with a master that knows none of the executors.
    pub(crate) const fn on_registration(&mut self) {
        self.acknowledged_rosters_version = 0;
    }

    /// Makes the next report, without its registration and its clock offset.
    ///
    /// The report starts at the oldest batch, and describes the present only if all batches fit.
    pub fn report(&mut self) -> proto::Report {
        self.seal();
        self.last_report_sequence += 1;
        let mut report = proto::Report { sequence: self.last_report_sequence, ..proto::Report::default() };
        let mut bytes = 0;
        for batch in &self.sealed {
            if bytes >= REPORT_TARGET_BYTES {
                return report;
            }
            bytes += batch.encoded.len();
            report.batches.push(batch.to_message());
        }
        self.last_complete_report = CompleteReport { sequence: report.sequence, through: self.through };
        report.present = Some(self.present());
        report
    }

    /// Describes the segments, the running work, and the executors unless the master knows them.
    fn present(&self) -> proto::Present {
        let mut running = WorkBySession::default();
        for live in self.executors.values() {
            if let Some(slice) = &live.running {
                running.add(live.executor.session, slice);
            }
        }
        let master_has_rosters = self.rosters_version == self.acknowledged_rosters_version;
        proto::Present {
            through: self.through.0,
            segments: self.segments.iter().map(encode::segment).collect(),
            running: running.encode(),
            rosters: if master_has_rosters { None } else { Some(self.rosters()) },
        }
    }

    /// Lists the executors of each session, which is described as its newest executor knows it.
    fn rosters(&self) -> proto::Rosters {
        let mut executors: Vec<_> = self.executors.values().map(|live| &*live.executor).collect();
        executors
            .sort_unstable_by_key(|executor| (session_id(&executor.session), Reverse(executor.session.seen)));
        let mut sessions = Vec::new();
        for gang in executors.chunk_by(|a, b| session_id(&a.session) == session_id(&b.session)) {
            let newest = gang[0];
            sessions.push(encode::roster(
                &newest.session,
                &newest.owner,
                gang.iter().map(|executor| executor.id),
            ));
        }
        proto::Rosters { version: self.rosters_version, sessions }
    }

    /// Drops the batches that the master has, and notes what else it has.
    pub(crate) fn on_receipt(&mut self, receipt: &proto::Receipt) {
        while let Some(delivered) = self.sealed.pop_front_if(|oldest| oldest.sequence <= receipt.batch) {
            self.buffered_bytes -= delivered.encoded.len();
        }
        self.acknowledged_rosters_version = receipt.rosters;
        if receipt.report == self.last_complete_report.sequence {
            self.acknowledged_through = self.last_complete_report.through;
        }
    }
}
