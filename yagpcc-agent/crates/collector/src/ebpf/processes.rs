//! The processes that records have come from, and where each record goes.

use std::sync::Arc;

use foldhash::HashMap;
use yagpcc_common::{Identity, Record, flag, kind, limit};
use yagpcc_model::{Executor, ExecutorId, SessionKey, SessionRef, Timestamp, UNNUMBERED, sql::TextEnding};
use yagpcc_tracker::{
    BackendEvent, BackendTracker, CounterSnapshot, EncodedText, ExecutorStart, ExecutorTracker, FirstSeen,
    NewBackend, ProcessCounters, Reporter,
};

use super::{
    decode::{self, Introduction, ParsedRecord},
    dormant::DormantSample,
    format::RecordFormat,
    outside::PreparedInBackend,
};
use crate::clock::monotonic;

/// A client's backend that the probes follow.
pub(super) struct ProbedBackend {
    pub tracker: BackendTracker,
    /// The slot of its server.
    pub slot: u8,
    /// When it entered the kernel's table, which tells it from a later process with its pid.
    pub born: u64,
    /// The pid that its server knows.
    pub own_pid: i32,
    /// The first parts of a long text, which wait for the record that they belong to.
    text_parts: Vec<u8>,
    /// The tracker's revision when a sample last found it idle. Until that changes, only a receive can
    /// start a statement.
    pub idle_at_revision: Option<u64>,
    pub sampled_at: u64,
    /// The backend's last sample, kept if it was asleep then. While many statements run, it is repeated until the
    /// backend has run again.
    pub dormant: Option<Box<DormantSample>>,
    /// How many nested statements it has begun since its uprobes were last reviewed.
    pub nested_starts: u32,
}

/// A Greenplum executor that the probes follow. Its fields are as in [`ProbedBackend`].
pub(super) struct ProbedExecutor {
    pub tracker: ExecutorTracker,
    pub slot: u8,
    pub born: u64,
    pub own_pid: i32,
    /// The id of the session that it works for.
    pub session: i32,
    pub cluster_start: Option<Timestamp>,
}

/// A parallel worker, which counts toward its leader when it exits.
pub(super) struct ProbedWorker {
    /// The host's pid of its leader.
    pub leader: i32,
    /// When it became known.
    pub seen: u64,
    pub born: u64,
}

/// A process that is about to be tracked.
#[derive(Clone, Copy)]
pub(super) struct NewProcess<'a> {
    pub pid: i32,
    pub born: u64,
    pub slot: u8,
    pub identity: &'a Identity,
    /// The snapshot from which its figures count.
    pub baseline: &'a CounterSnapshot,
    pub format: &'a RecordFormat,
}

/// Turns the probes' records into reports, with a tracker for each process. Its maps go by the host's pids.
#[derive(Default)]
pub struct TrackedProcesses {
    pub(super) backends: HashMap<i32, Box<ProbedBackend>>,
    pub(super) executors: HashMap<i32, Box<ProbedExecutor>>,
    pub(super) workers: HashMap<i32, ProbedWorker>,
    /// Processes that have just executed something named like a server.
    pub(super) starting: Vec<i32>,
    /// How many round trips have ended in a window that they did not begin in.
    pub(super) cut_round_trips: u64,
}

impl TrackedProcesses {
    /// Applies one record, which must be aligned as in the ring. `format_of` knows each server's slot.
    #[inline]
    pub fn on_record<'a>(
        &mut self,
        bytes: &[u8],
        format_of: impl Fn(u8) -> Option<&'a RecordFormat>,
        out: &mut Reporter,
    ) {
        let Some(parsed) = ParsedRecord::new(bytes) else {
            self.starting.extend(decode::starting_server(bytes));
            return;
        };
        let record = parsed.record;
        let Some(format) = format_of(record.server) else { return };
        let pid = record.pid.cast_signed();
        if !self.workers.is_empty() && matches!(record.kind, kind::COMPLETE | kind::ROUND_TRIP) {
            // A leader waits for its workers to exit, so their last records should have come.
            self.give_up_workers(|_, worker| worker.leader == pid);
        }
        let is_cut =
            record.kind == kind::ROUND_TRIP && parsed.has(flag::STATEMENT) && !parsed.has(flag::FOLLOWED);
        self.cut_round_trips += u64::from(is_cut);
        let mut now = parsed.snapshot(format);
        if let Some(backend) = self.backends.get_mut(&pid).filter(|backend| backend.born == record.born) {
            backend.on_record(&parsed, &mut now, out);
        } else if let Some(executor) =
            self.executors.get_mut(&pid).filter(|executor| executor.born == record.born)
        {
            executor.on_record(&parsed, &mut now, out);
        } else {
            self.on_untracked_record(&parsed, &mut now, format, out);
        }
        if record.kind == kind::EXIT {
            self.close(pid, out);
        }
    }

    /// Sends the totals of each session in which something has changed.
    pub fn report_usage(&mut self, out: &mut Reporter) {
        for backend in self.backends.values_mut() {
            backend.tracker.report_usage(out);
        }
    }

    /// Applies the record of a process that has no tracker. Any but its first and its last means that its
    /// login was lost, and the next round of samples adopts it.
    #[cold]
    fn on_untracked_record(
        &mut self,
        parsed: &ParsedRecord,
        now: &mut CounterSnapshot,
        format: &RecordFormat,
        out: &mut Reporter,
    ) {
        let &Record { born, server: slot, .. } = parsed.record;
        let pid = parsed.record.pid.cast_signed();
        match parsed.introduction() {
            Some(Introduction::Backend(identity)) => {
                // A page that was never touched cannot be read, and holds zeros.
                now.server_counters_stale = false;
                let process = NewProcess { pid, born, slot, identity: &identity, baseline: now, format };
                self.add_backend(process, FirstSeen::AtLogin, EncodedText::default(), out);
            }
            Some(Introduction::Executor(identity)) => {
                // Its first message pays for all that it has used since its fork.
                now.server_counters_stale = false;
                now.counters = ProcessCounters::default();
                let process = NewProcess { pid, born, slot, identity: &identity, baseline: now, format };
                self.add_executor(process, ExecutorStart::BetweenMessages, None, out);
            }
            Some(Introduction::Worker { leader }) => {
                if let Some(leader) = self.host_pid(slot, leader) {
                    self.workers.insert(pid, ProbedWorker { leader, seen: now.at, born });
                }
            }
            None if parsed.record.kind == kind::EXIT => self.on_untracked_exit(parsed, now),
            None if parsed.record.kind == kind::OBSERVED => self.on_worker_tick(parsed, out),
            None => {}
        }
    }

    fn on_worker_tick(&mut self, parsed: &ParsedRecord, out: &mut Reporter) {
        let record = parsed.record;
        if let Some(worker) = self.workers.get(&record.pid.cast_signed())
            && worker.born == record.born
            && let Some(leader) = self.backends.get_mut(&worker.leader)
            // The first parts of a long text have not been kept.
            && let text = if record.text_offset == 0 { parsed.text } else { &[] }
            && let Some(BackendEvent::Observed(tick)) = parsed.event(text)
        {
            leader.tracker.on_worker_tick(&tick, record.at, out);
        }
    }

    fn on_untracked_exit(&mut self, parsed: &ParsedRecord, now: &mut CounterSnapshot) {
        let record = parsed.record;
        if let Some(worker) = self.workers.remove(&record.pid.cast_signed())
            && worker.born == record.born
            && let Some(leader) = self.backends.get_mut(&worker.leader)
        {
            now.counters.workers_lived = now.at.saturating_sub(record.born);
            leader.tracker.on_worker_exit(now.counters, record.born, parsed.how_it_exited());
        } else if record.lost.top_level != 0 {
            // It may be a worker whose first record was lost, and then anyone's.
            for backend in self.backends.values_mut() {
                if backend.slot == record.server && backend.tracker.is_running() {
                    backend.tracker.on_worker_lost();
                }
            }
        }
    }

    /// Begins to track a client's backend. `last_text` is what it ran last, if it was found idle.
    pub(super) fn add_backend(
        &mut self,
        process: NewProcess,
        first_seen: FirstSeen,
        last_text: EncodedText,
        out: &mut Reporter,
    ) {
        let NewProcess { pid, born, slot, identity, baseline, format } = process;
        self.close(pid, out);
        let (mut login, encoding) = decode::login(identity, format.postmaster);
        if !last_text.bytes.is_empty() {
            let EncodedText { bytes, cut } = last_text;
            login.earlier_statement =
                Some(out.analyzer.analyze_bytes(bytes, encoding, TextEnding::from_cut(cut)));
        }
        let own_pid = login.pid;
        let id = match format.capabilities.greenplum {
            None => own_pid,
            Some(_) if identity.session > 0 => identity.session,
            // A connection straight to a segment has no session id.
            Some(_) => UNNUMBERED | own_pid,
        };
        let key = SessionKey { id, epoch: format.epoch.of_login(identity.epoch) };
        let prepared = PreparedInBackend { pid, statements: format.prepared_statements };
        let backend = NewBackend {
            key,
            login,
            encoding,
            capabilities: format.capabilities,
            first_seen,
            prepared_texts: Some(Arc::new(prepared)),
            roles: Arc::clone(&format.roles),
        };
        let tracker = BackendTracker::new(backend, baseline, out);
        let backend = ProbedBackend {
            tracker,
            slot,
            born,
            own_pid,
            text_parts: Vec::new(),
            idle_at_revision: None,
            sampled_at: 0,
            dormant: None,
            nested_starts: 0,
        };
        self.backends.insert(pid, Box::new(backend));
    }

    /// Begins to track an executor. `epoch` is that of its coordinator, if its memory has told that.
    pub(super) fn add_executor(
        &mut self,
        process: NewProcess,
        start: ExecutorStart,
        epoch: Option<i32>,
        out: &mut Reporter,
    ) {
        let NewProcess { pid, born, slot, identity, baseline, format } = process;
        self.close(pid, out);
        let Some(greenplum) = format.capabilities.greenplum else { return };
        let (login, _) = decode::login(identity, format.postmaster);
        let session = identity.session;
        let cluster_start = Timestamp::from_server(identity.cluster_start);
        let executor = Executor {
            id: ExecutorId { segment: greenplum.segment, pid },
            session: SessionRef { id: session, cluster_start, epoch, seen: out.clock.wall(baseline.at) },
            // Its application and its client are the coordinator.
            owner: Arc::new(login.owner.account()),
        };
        let tracker = ExecutorTracker::new(executor, format.capabilities, greenplum, baseline, start, out);
        let executor = ProbedExecutor { tracker, slot, born, own_pid: login.pid, session, cluster_start };
        self.executors.insert(pid, Box::new(executor));
    }

    /// Ends the tracking of whichever process has this pid.
    pub(super) fn close(&mut self, pid: i32, out: &mut Reporter) {
        if let Some(executor) = self.executors.remove(&pid) {
            executor.tracker.close(out);
        }
        if let Some(backend) = self.backends.remove(&pid) {
            backend.tracker.close(out);
        }
    }

    /// Notes that some of a process's work until now has gone unseen.
    pub(super) fn on_gap(&mut self, pid: i32, out: &mut Reporter) {
        if let Some(executor) = self.executors.get_mut(&pid) {
            executor.tracker.on_gap(out);
        }
        if let Some(backend) = self.backends.get_mut(&pid) {
            backend.tracker.on_gap(monotonic(), out);
        }
    }

    /// Forgets the workers whose exit was lost, and marks their leaders' figures.
    pub(super) fn give_up_workers(&mut self, is_lost: impl Fn(i32, &ProbedWorker) -> bool) {
        for (_, worker) in self.workers.extract_if(|&pid, worker| is_lost(pid, worker)) {
            if let Some(leader) = self.backends.get_mut(&worker.leader) {
                leader.tracker.on_worker_lost();
            }
        }
    }

    /// The host's pid of a client's backend, which is its own unless the server is in a container.
    pub(super) fn host_pid(&self, slot: u8, own_pid: i32) -> Option<i32> {
        let is_wanted = |backend: &ProbedBackend| backend.slot == slot && backend.own_pid == own_pid;
        if self.backends.get(&own_pid).is_some_and(|backend| is_wanted(backend)) {
            return Some(own_pid);
        }
        self.backends.iter().find(|(_, backend)| is_wanted(backend)).map(|(&pid, _)| pid)
    }
}

impl ProbedBackend {
    #[inline]
    fn on_record(&mut self, parsed: &ParsedRecord, now: &mut CounterSnapshot, out: &mut Reporter) {
        let record = parsed.record;
        self.tracker.on_lost_count(record.lost, out);
        if let Some(interconnect) = parsed.interconnect() {
            self.tracker.on_interconnect(&interconnect, record.ccnt);
            return;
        }
        match record.kind {
            kind::REQUEST_PART => {
                return self.tracker.on_request_part(parsed.request_part(), now, out);
            }
            kind::REPLY_PART => return self.tracker.on_reply_part(parsed.reply, now),
            kind::UNSEEN_FLUSH => return self.tracker.on_unseen_flush(now),
            kind::LABELS => {
                if let Some(labels) = parsed.labels() {
                    self.tracker.on_labels(&labels);
                }
                return;
            }
            kind::NESTED_START | kind::NESTED_UTILITY => {
                self.nested_starts = self.nested_starts.saturating_add(1);
            }
            _ => {}
        }
        let mut parts = std::mem::take(&mut self.text_parts);
        let is_part = record.kind == kind::TEXT_PART;
        let follows_parts = record.text_offset as usize == parts.len() && parts.len() < limit::TEXT;
        let text = match record.text_offset {
            0 if is_part => {
                self.text_parts = parsed.text.to_vec();
                return;
            }
            0 => parsed.text,
            _ if follows_parts => {
                parts.extend_from_slice(parsed.text);
                if is_part {
                    self.text_parts = parts;
                    return;
                }
                &parts
            }
            // A part was lost, and the rest would pass for a different statement.
            _ => &[],
        };
        if let Some(event) = parsed.event(text) {
            self.tracker.apply(&event, now, out);
        }
    }
}

impl ProbedExecutor {
    fn on_record(&mut self, parsed: &ParsedRecord, now: &mut CounterSnapshot, out: &mut Reporter) {
        self.tracker.on_lost_count(parsed.record.lost, out);
        if let Some(interconnect) = parsed.interconnect() {
            self.tracker.on_interconnect(&interconnect);
        } else if let Some(event) = parsed.event(&[]) {
            self.tracker.apply(&event, now, out);
        }
    }
}
