//! What a segment's host has to tell the master. Finished work stays until it is acknowledged, or
//! the buffer is full; everything else is read afresh for each report.

use std::{
    collections::{BTreeMap, VecDeque},
    ops::Range,
    sync::Arc,
};

use foldhash::HashMap;
use prost::Message;
use yagpcc_model::{
    Executor, ExecutorId, PackedSlices, Report, ServerInfo, SessionRef, Slice, Timestamp, WatchedSegment,
};
use yagpcc_proto::cluster::v1 as proto;

use crate::wire;

/// While there is no master, work is sealed after this many records, and so leaves a full buffer in
/// small pieces.
const RECORDS_PER_BATCH: usize = 512;
/// A backlog goes out in reports of about this size, between which other hosts get their turns.
const BYTES_PER_REPORT: usize = 1 << 20;

/// Blocks by session and count, each session with what its newest executor knows of it.
#[derive(Debug, Default)]
struct Sessions(BTreeMap<(i32, Option<Timestamp>), (SessionRef, ByCount)>);

type ByCount = BTreeMap<i32, Box<PackedSlices>>;

impl Sessions {
    fn add(&mut self, session: SessionRef, work: &Slice) {
        let (known, blocks) =
            self.0.entry((session.id, session.cluster_start)).or_insert((session, BTreeMap::new()));
        *known = std::cmp::max_by_key(*known, session, |it| it.seen);
        blocks.entry(work.ccnt).or_default().add(work);
    }

    fn encode(&self) -> Vec<proto::SessionWork> {
        let sessions = self.0.values();
        sessions
            .map(|(session, blocks)| {
                wire::session_work(session, blocks.iter().map(|(ccnt, block)| (ccnt, &**block)))
            })
            .collect()
    }
}

type Span = Option<Range<Timestamp>>;

fn widen(span: &mut Span, other: Span) {
    *span = span.take().into_iter().chain(other).reduce(|a, b| a.start.min(b.start)..a.end.max(b.end));
}

#[derive(Debug, Default)]
struct Open {
    sessions: Sessions,
    records: usize,
    span: Span,
    missed: Span,
}

#[derive(Debug)]
struct Sealed {
    sequence: u64,
    /// A batch with only its sessions. Decoded, it would take several times the room.
    encoded: Vec<u8>,
    statements: u64,
    span: Span,
    missed: Span,
}

#[derive(Debug, Default)]
pub struct Outbox {
    limit: usize,
    is_adrift: bool,
    executors: HashMap<ExecutorId, (Arc<Executor>, Option<Box<Slice>>)>,
    segments: Vec<WatchedSegment>,
    through: Timestamp,
    open: Open,
    sealed: VecDeque<Sealed>,
    pub buffered_bytes: usize,
    pub overflowed: u64,
    /// The last numbers that were given out.
    batch: u64,
    report: u64,
    rosters: u64,
    /// The version that the present master has.
    acknowledged_rosters: u64,
    /// The number of the last whole report, and its `through`.
    last_whole: (u64, Timestamp),
    acknowledged_through: Timestamp,
}

impl Outbox {
    /// For a host that has no master to tell, and so keeps no work.
    pub fn adrift() -> Self {
        Self { is_adrift: true, ..Self::new(0) }
    }

    /// `limit` is in bytes.
    pub fn new(limit: usize) -> Self {
        Self { limit, rosters: 1, ..Self::default() }
    }

    /// Returns the report unless only the master has any use for it.
    pub fn take(&mut self, report: Report) -> Option<Report> {
        match report {
            Report::Work(_) if self.is_adrift => {}
            Report::Work(work) => self.take_work(work),
            Report::ExecutorJoined(executor) => {
                self.executors.insert(executor.id, (executor, None));
                self.rosters += 1;
            }
            Report::ExecutorLeft(id) => self.rosters += u64::from(self.executors.remove(&id).is_some()),
            Report::Progress(progress) => {
                self.through = progress.through;
                widen(&mut self.open.missed, progress.missed.filter(|_| !self.is_adrift));
            }
            Report::Servers(ref servers) => {
                self.segments = servers.iter().filter_map(ServerInfo::watched).collect();
                return Some(report);
            }
            other => return Some(other),
        }
        None
    }

    fn take_work(&mut self, work: Box<Slice>) {
        let Some((executor, running)) = self.executors.get_mut(&work.executor) else { return };
        if !work.stats.status.is_final() {
            return *running = Some(work);
        }
        *running = None;
        self.open.sessions.add(executor.session, &work);
        widen(&mut self.open.span, Some(work.stats.began..work.stats.observed));
        self.open.records += 1;
        if self.open.records == RECORDS_PER_BATCH {
            self.seal();
        }
    }

    fn seal(&mut self) {
        let Open { sessions, span, missed, .. } = std::mem::take(&mut self.open);
        if span.is_none() && missed.is_none() {
            return;
        }
        let encoded = proto::Batch { sessions: sessions.encode(), ..proto::Batch::default() }.encode_to_vec();
        let statements = sessions.0.values().map(|(_, blocks)| blocks.len() as u64).sum();
        (self.batch, self.buffered_bytes) = (self.batch + 1, self.buffered_bytes + encoded.len());
        self.sealed.push_back(Sealed { sequence: self.batch, encoded, statements, span, missed });
        while self.buffered_bytes > self.limit
            && self.sealed.len() > 1
            && let Some(dropped) = self.sealed.pop_front()
        {
            // Reports start at the oldest batch, so the master gets either that one or this mark.
            widen(&mut self.sealed[0].missed, dropped.span);
            widen(&mut self.sealed[0].missed, dropped.missed);
            self.buffered_bytes -= dropped.encoded.len();
            self.overflowed += dropped.statements;
        }
    }

    pub fn running_executors(&self) -> usize {
        self.executors.values().filter(|(_, running)| running.is_some()).count()
    }

    pub fn has_undelivered_work(&self) -> bool {
        !self.sealed.is_empty() || self.open.records != 0
    }

    pub fn undelivered_bytes(&mut self) -> usize {
        self.seal();
        self.buffered_bytes
    }

    /// Whether the master also knows that nothing else has finished.
    pub fn is_acknowledged(&self) -> bool {
        !self.has_undelivered_work() && self.acknowledged_through == self.through
    }

    /// Takes in that there is a new registration, perhaps with a master who knows nothing.
    pub const fn start_over(&mut self) {
        self.acknowledged_rosters = 0;
    }

    /// Without its registration and its clock's offset.
    pub fn report(&mut self) -> proto::Report {
        self.seal();
        self.report += 1;
        let mut bytes = 0;
        let fitting = self.sealed.iter().take_while(|it| {
            bytes += it.encoded.len();
            bytes - it.encoded.len() < BYTES_PER_REPORT
        });
        let batch = |sealed: &Sealed| proto::Batch {
            sequence: sealed.sequence,
            missed: sealed.missed.as_ref().map(|span| proto::Span { start: span.start.0, end: span.end.0 }),
            ..proto::Batch::decode(&sealed.encoded[..]).expect("we encoded it")
        };
        let batches: Vec<_> = fitting.map(batch).collect();
        let present = (batches.len() == self.sealed.len()).then(|| self.present());
        proto::Report { sequence: self.report, batches, present, ..proto::Report::default() }
    }

    fn present(&mut self) -> proto::Present {
        self.last_whole = (self.report, self.through);
        let mut running = Sessions::default();
        for (executor, work) in self.executors.values() {
            if let Some(work) = work {
                running.add(executor.session, work);
            }
        }
        proto::Present {
            through: self.through.0,
            segments: self.segments.iter().map(wire::segment).collect(),
            running: running.encode(),
            rosters: (self.rosters != self.acknowledged_rosters).then(|| self.rosters()),
        }
    }

    fn rosters(&self) -> proto::Rosters {
        let session = |it: &Executor| (it.session.id, it.session.cluster_start);
        let mut all: Vec<_> = self.executors.values().map(|(executor, _)| &**executor).collect();
        all.sort_unstable_by_key(|it| (session(it), std::cmp::Reverse(it.session.seen)));
        let gangs = all.chunk_by(|a, b| session(a) == session(b));
        let sessions =
            gangs.map(|gang| wire::roster(&gang[0].session, &gang[0].owner, gang.iter().map(|it| it.id)));
        proto::Rosters { version: self.rosters, sessions: sessions.collect() }
    }

    pub fn acknowledge(&mut self, receipt: &proto::Receipt) {
        while let Some(delivered) = self.sealed.pop_front_if(|oldest| oldest.sequence <= receipt.batch) {
            self.buffered_bytes -= delivered.encoded.len();
        }
        self.acknowledged_rosters = receipt.rosters;
        if receipt.report == self.last_whole.0 {
            self.acknowledged_through = self.last_whole.1;
        }
    }
}
