//! One polled session. Its statements begin and end as its row's `query_start` and state say.

use std::{sync::Arc, time::Duration};

use yagpcc_common::limit;
use yagpcc_model::{
    Activity, ActivitySnapshot, CommandRange, Distribution, Level, Login, Metric, MetricSet, ProcessRole,
    Quality, Report, SegmentKey, SessionKey, SessionUsage, StatementStatus, Timestamp, UNNUMBERED, Wait,
    sql::{SqlText, TextEnding},
};
use yagpcc_target::{ProcessMemory, wait_named, wait_of};
use yagpcc_tracker::{
    CcntLease, Checkpoint, ProcessCounters, Reporter, SavedCounters, SavedLabels, Sleepers, StatementBuilder,
    StatementOutcome, WaitTimes,
};

use super::{
    counters,
    inspection::Inspected,
    labels::owner_of,
    spill::SpillFiles,
    statement::{PolledStatement, has_neighbours_cpu},
    titles::TitleCounts,
    usage::{BackendLoad, BackendUsage, Measurement, PidPair},
};

/// A statement younger than this gets no checkpoint, since it will most likely be over before the next poll.
const MIN_CHECKPOINT_AGE: Duration = Duration::from_millis(20);

/// A statement is marked partial if it may have run for longer than this after its last poll, and that work is not
/// counted. Less than this is within the error of a sampled figure.
const MAX_UNSEEN: Duration = Duration::from_secs(1);

/// A multi-byte character is dropped whole when `pg_stat_activity` cuts a text.
const MAX_CHARACTER_BYTES: usize = 4;

/// A session's row, and the snapshot that it is from.
#[derive(Clone, Copy)]
pub struct PolledRow<'a> {
    pub row: &'a Activity,
    pub snapshot: &'a ActivitySnapshot,
    /// `None` while the server's memory cannot be read.
    pub inspected: Option<&'a Inspected>,
}

/// Whether the row's text fills its status entry, and so may go on.
fn may_be_cut(row: &Activity, snapshot: &ActivitySnapshot) -> bool {
    row.query.as_deref().unwrap_or_default().len() + MAX_CHARACTER_BYTES >= snapshot.text_limit
}

/// The wait that a row shows. Greenplum 6 has no wait events, and tells only of locks.
fn wait_in(row: &Activity) -> Option<Wait> {
    if row.waits_for_lock() { Some(Wait::Lock) } else { wait_named(&row.wait_event_type, &row.wait_event) }
}

impl PolledRow<'_> {
    /// The text as the row has it.
    fn sql(self, out: &mut Reporter) -> SqlText {
        let bytes = self.row.query.as_deref().unwrap_or_default();
        let ending = TextEnding::from_cut(may_be_cut(self.row, self.snapshot));
        out.analyzer.analyze_bytes(bytes, self.row.encoding, ending)
    }

    /// The text with all that the backend's memory adds to `in_row`, if that is anything.
    fn sql_in_memory(self, in_row: &SqlText, host_pid: i32, out: &mut Reporter) -> Option<SqlText> {
        let whole = self.whole_sql(host_pid, out);
        self.executing(whole.as_ref().unwrap_or(in_row), host_pid, out).or(whole)
    }

    /// The text of an `EXECUTE` with the SQL that it runs, unless the name has been given to other SQL since.
    fn executing(self, sql: &SqlText, host_pid: i32, out: &mut Reporter) -> Option<SqlText> {
        let (name, encoding) = (sql.executed_name()?, self.row.encoding);
        let statements = self.inspected?.prepared_statements;
        let named = statements.named(ProcessMemory(host_pid), &encoding.encode(&name), limit::TEXT)?;
        if Some(named.prepared_at) > self.row.query_start {
            return None;
        }
        let source = out.analyzer.analyze_bytes(&named.text, encoding, TextEnding::from_cut(named.is_cut));
        Some(out.analyzer.executing(sql, &source))
    }

    /// The text as the backend's memory has it, if the row has less and the statement is still running.
    fn whole_sql(self, host_pid: i32, out: &mut Reporter) -> Option<SqlText> {
        if self.row.state != "active" || !may_be_cut(self.row, self.snapshot) {
            return None;
        }
        let text = self.inspected?.texts.read(host_pid, self.row)?;
        Some(out.analyzer.analyze_bytes(&text.bytes, self.row.encoding, text.ending))
    }
}

/// What the state of a session says of the statement that it has just ended.
fn outcome_before(state: &str) -> StatementOutcome<'static> {
    match state {
        "idle in transaction" => StatementOutcome::Succeeded,
        "idle in transaction (aborted)" => StatementOutcome::AbortedTransaction,
        _ => StatementOutcome::Ended,
    }
}

/// What a worker does after the last poll of its life is lost, so these are partial wherever there was one.
const LOST_WITH_WORKERS: MetricSet = MetricSet::KERNEL_COUNTERS;

/// A session that is followed by polling.
pub struct PolledSession {
    lease: CcntLease,
    /// When its backend started.
    pub started: Option<Timestamp>,
    usage: BackendUsage,
    /// What this poll has found its parallel workers waiting for.
    sleeping_workers: Sleepers,
    /// `None` unless Greenplum counts its statements.
    titles: Option<TitleCounts>,
    open: Option<PolledStatement>,
    last_query_start: Option<Timestamp>,
    /// The start of its transaction, if the last poll found it waiting for a lock.
    blocked_in: Option<Timestamp>,
    /// Since when its counters are known.
    first_polled: Timestamp,
    last_polled: Timestamp,
    /// The time between its last two polls.
    interval: Duration,
    had_workers: bool,
    in_transaction: bool,
}

impl PolledSession {
    /// Begins to follow a session, and reports it. `absent_at` is when its server was last polled, if the session
    /// was not there yet.
    /// Returns `None` if its process is gone.
    pub fn open(
        host_pid: i32,
        segment: Option<SegmentKey>,
        seen: PolledRow,
        absent_at: Option<Timestamp>,
        out: &mut Reporter,
    ) -> Option<Self> {
        let PolledRow { row, snapshot, .. } = seen;
        let key = SessionKey { id: row.session, epoch: snapshot.epoch };
        let mut usage = BackendUsage::read(PidPair { host: host_pid, own: row.login.pid })?;
        let mut first_polled = Timestamp::now();
        let mut last_query_start = None;
        let mut earlier_statement = None;
        match absent_at {
            // It has begun since the last poll, so all that it has used counts.
            Some(previous) => {
                usage.total = ProcessCounters::default();
                first_polled = previous;
            }
            None if row.state != "active" && row.query_start.is_some() => {
                last_query_start = row.query_start;
                earlier_statement = Some(seen.sql(out));
            }
            None => {}
        }
        out.send(Report::SessionOpened(key, Box::new(Login { earlier_statement, ..row.login.clone() })));
        Some(Self {
            lease: out.ccnts.lease(key),
            started: row.login.started,
            usage,
            sleeping_workers: Sleepers::new(),
            titles: if key.id < UNNUMBERED { segment.map(TitleCounts::new) } else { None },
            open: None,
            last_query_start,
            blocked_in: None,
            first_polled,
            last_polled: snapshot.taken,
            interval: Duration::ZERO,
            had_workers: false,
            in_transaction: false,
        })
    }

    const fn key(&self) -> SessionKey {
        self.lease.session
    }

    /// The pid that its server knows it by.
    pub const fn own_pid(&self) -> i32 {
        self.usage.pids.own
    }

    pub fn has_exited(&self) -> bool {
        counters::cpu_time(self.usage.pids.host).is_none()
    }

    pub fn may_have_files(&self) -> bool {
        self.open.is_some() || self.usage.has_files()
    }

    /// Notes one of its parallel workers, for the poll that comes next.
    pub fn add_worker(&mut self, host_pid: i32, row: &Activity) {
        let lived = row.login.started.map_or(0, |started| Timestamp::now().nanos_since(started));
        self.usage.add_worker(PidPair { host: host_pid, own: row.login.pid }, lived);
        self.sleeping_workers.extend(wait_of(host_pid, ProcessRole::Standalone, || wait_in(row)));
        self.had_workers = true;
    }

    /// Measures and reports the session, and returns whether its process is still there. Without a row, the
    /// running statement is taken to go on.
    pub fn poll(&mut self, seen: Option<PolledRow>, spill: &SpillFiles, out: &mut Reporter) -> bool {
        let before = self.usage.total;
        let load = if self.open.is_some() { BackendLoad::InStatement } else { BackendLoad::Idle };
        let measurement = self.usage.measure(load, spill);
        if measurement == Measurement::Gone {
            return false;
        }
        let now = Timestamp::now();
        if let Some(seen) = seen {
            self.interval = seen.snapshot.taken.since(self.last_polled);
            self.in_transaction = seen.row.transaction_start.is_some();
            self.apply_row(seen, &before, out);
        }
        self.update_running(seen, now);
        self.report_running(now, out);
        if measurement == Measurement::Changed {
            self.report_usage(now, out);
        }
        true
    }

    /// Opens and ends statements as the row says. `before` has the counters of the last poll.
    fn apply_row(&mut self, seen: PolledRow, before: &ProcessCounters, out: &mut Reporter) {
        let PolledRow { row, snapshot, .. } = seen;
        let Some(query_start) = row.query_start else {
            // `track_activities` has been switched off.
            if let Some(open) = self.open.take() {
                self.finish(&open, before, self.last_polled, StatementOutcome::FoundGone, out);
            }
            return;
        };
        // Execute resets the start of a statement that was blocked in Parse or Bind.
        let was_just_unblocked = self.blocked_in.is_some()
            && self.blocked_in == row.transaction_start
            && self.open.as_ref().is_some_and(|open| open.sql_in_row.matches(&seen.sql(out)));
        let is_new = !was_just_unblocked && self.last_query_start != Some(query_start);
        self.blocked_in = if row.waits_for_lock() { row.transaction_start } else { None };
        self.last_query_start = Some(query_start);
        if is_new {
            self.begin_statement(seen, query_start, before, out);
        }
        if let Some(open) = &mut self.open
            && open.sql_in_memory.is_none()
        {
            open.sql_in_memory = seen.sql_in_memory(&open.sql_in_row, self.usage.pids.host, out);
        }
        if row.state != "active"
            && let Some(mut open) = self.open.take()
        {
            let last_count = self.titles.as_mut().map_or(0, |titles| titles.end(self.usage.pids.host));
            open.commands.last = open.commands.last.min(last_count);
            let end = row.state_change.unwrap_or(snapshot.taken);
            self.finish(&open, &self.usage.total, end, outcome_before(&row.state), out);
        }
        self.last_polled = snapshot.taken;
    }

    /// Opens the statement that began at `query_start`, and ends the one before if it is still open.
    fn begin_statement(
        &mut self,
        seen: PolledRow,
        query_start: Timestamp,
        before: &ProcessCounters,
        out: &mut Reporter,
    ) {
        let mut baseline = *before;
        let mut earlier_last_count = 0;
        let mut first_count = None;
        if let Some(titles) = &mut self.titles {
            earlier_last_count = titles.highest();
            first_count = titles.begin(self.usage.pids.host);
        }
        if let Some(mut earlier) = self.open.take() {
            earlier.commands.last =
                earlier.commands.last.min(first_count.map_or(earlier_last_count, |first| first - 1));
            // The interval's work goes to whichever of the two statements can have had more of it.
            let unseen = query_start.since(self.last_polled);
            if unseen > seen.snapshot.taken.since(query_start) {
                baseline = self.usage.total;
            } else {
                earlier.lacks_last_work = unseen > MAX_UNSEEN;
            }
            self.finish(&earlier, &baseline, query_start, StatementOutcome::FoundGone, out);
        }
        let ccnt = match first_count {
            Some(first) => first,
            None if self.titles.is_some() => out.ccnts.next_unnumbered(&mut self.lease),
            None => out.ccnts.next(&mut self.lease),
        };
        let sql_in_row = seen.sql(out);
        let mut open = PolledStatement {
            ccnt,
            commands: first_count
                .map_or(CommandRange::NONE, |first| CommandRange { first, last: CommandRange::OPEN }),
            owner: owner_of(seen, &sql_in_row, self.usage.pids.host),
            sql_in_row,
            sql_in_memory: None,
            query_start,
            server_query_id: seen.row.server_query_id,
            baseline,
            peaks: self.usage.total,
            found_running: query_start < self.first_polled,
            lacks_last_work: false,
            had_workers: false,
            timed_from: query_start.max(self.first_polled),
            waits: WaitTimes::default(),
            used_earlier: None,
        };
        if let Some(checkpoint) = out.checkpoints.claim_statement(self.key(), query_start) {
            open.resume(&checkpoint, out.clock);
        }
        self.open = Some(open);
    }

    /// Adds this poll's waits, memory and workers to the running statement.
    fn update_running(&mut self, seen: Option<PolledRow>, now: Timestamp) {
        let mut sleepers = std::mem::take(&mut self.sleeping_workers);
        let Some(open) = &mut self.open else { return };
        if let Some(PolledRow { row, .. }) = seen {
            let role = if self.titles.is_some() { ProcessRole::Coordinator } else { ProcessRole::Standalone };
            sleepers.extend(wait_of(self.usage.pids.host, role, || wait_in(row)));
        }
        open.waits.on_sample(&open.used(&self.usage.total, now), &sleepers);
        open.peaks.keep_peaks(&self.usage.total);
        open.had_workers |= self.usage.has_workers();
    }

    fn report_running(&self, now: Timestamp, out: &mut Reporter) {
        let Some(open) = &self.open else { return };
        let mut builder = self.describe(open, &self.usage.total, now);
        open.waits.report_running(builder.metrics_mut());
        builder.set_activity_start(self.last_query_start);
        if self.usage.interrupt_pending {
            builder.set_status(StatementStatus::Cancelling);
        }
        let owner = self.key().into();
        if now.since(open.query_start) >= MIN_CHECKPOINT_AGE
            && out.checkpoints.is_due(owner, out.clock.monotonic(now))
            && let Some(checkpoint) = self.checkpoint(open, out)
        {
            out.checkpoints.save(owner, &checkpoint);
        }
        builder.publish(out);
    }

    fn report_usage(&self, now: Timestamp, out: &mut Reporter) {
        let mut quality = self.quality();
        if self.had_workers {
            quality.partial = LOST_WITH_WORKERS.without(quality.missing);
        }
        quality.missing |= MetricSet::TIMES | Metric::Elapsed;
        out.send(Report::Usage(Box::new(SessionUsage {
            session: self.key(),
            observed: now,
            metrics: self.usage.total.used_since(&ProcessCounters::default()),
            quality,
            lost_records: 0,
            in_transaction: self.in_transaction,
        })));
    }

    /// The marks that all of the session's figures have.
    fn quality(&self) -> Quality {
        let mut missing = MetricSet::SERVER_COUNTERS
            | MetricSet::INHERITED
            | MetricSet::PLAN_NODE
            | Metric::Rows
            | Metric::StartupTime;
        if !self.usage.has_io {
            missing |= MetricSet::IO;
        }
        if self.titles.is_some() {
            missing |= MetricSet::NETWORK;
        }
        Quality {
            level: Level::Procfs,
            missing,
            sampled: MetricSet::CPU_SPLIT | MetricSet::SPILL,
            ..Quality::default()
        }
    }

    /// Describes a statement as it stands at the time `at`, when the session's counters were `counters`.
    fn describe(
        &self,
        open: &PolledStatement,
        counters: &ProcessCounters,
        at: Timestamp,
    ) -> StatementBuilder {
        let key = self.key().query(open.ccnt);
        let owner = Arc::clone(&open.owner);
        let used = open.used(counters, at);
        let mut builder =
            StatementBuilder::new(key, owner, open.sql().clone(), open.query_start, used, self.quality());
        builder.set_status(StatementStatus::Started);
        builder.set_started(Some(open.query_start));
        builder.observe(at, at.nanos_since(open.query_start));
        builder.set_server_query_id(open.server_query_id);
        builder.mark_sampled(MetricSet::COUNTERS | MetricSet::MEMORY | MetricSet::TIMES);
        if open.sql().several {
            builder.mark_batch();
        }
        if open.had_workers {
            builder.mark_partial(LOST_WITH_WORKERS);
        }
        // Without counts from a title, its segments' work cannot be found.
        let lacks_counts = self.titles.is_some() && open.commands == CommandRange::NONE;
        if open.found_running || open.lacks_last_work || lacks_counts {
            builder.mark_partial(MetricSet::COUNTERS | MetricSet::TIMES);
        }
        if let Some(titles) = &self.titles {
            *builder.distribution_mut() = Some(Distribution::new(titles.coordinator, open.commands));
        }
        builder
    }

    fn finish(
        &self,
        open: &PolledStatement,
        counters: &ProcessCounters,
        end: Timestamp,
        outcome: StatementOutcome,
        out: &mut Reporter,
    ) {
        out.checkpoints.remove(self.key().into());
        let mut builder = self.describe(open, counters, end);
        open.waits.report_final(builder.metrics_mut());
        let own_cpu = Duration::from_nanos(counters.own_cpu().saturating_sub(open.baseline.own_cpu()));
        if !open.had_workers && has_neighbours_cpu(own_cpu, end.since(open.query_start), self.interval) {
            builder.mark_missing(MetricSet::COUNTERS | MetricSet::TIMES);
        }
        builder.finish(outcome);
        builder.publish(out);
    }

    fn checkpoint(&self, open: &PolledStatement, out: &Reporter) -> Option<Checkpoint> {
        let mut used = ProcessCounters::between(&open.baseline, &self.usage.settled());
        open.add_peaks_and_earlier_use(&mut used);
        let readable = MetricSet::ALL.without(self.quality().missing);
        Some(Checkpoint {
            query_start: self.last_query_start?.0,
            ccnt: open.ccnt,
            first_count: if open.commands == CommandRange::NONE { None } else { Some(open.commands.first) },
            began: out.clock.monotonic(open.query_start),
            started: None,
            counted_from: out.clock.monotonic(open.timed_from),
            rows: 0,
            counters: SavedCounters::new(&self.usage.own, readable, &used, &open.waits),
            labels: Some(SavedLabels::of(&open.owner)),
        })
    }

    /// Ends the open statement, and leaves the session in the store.
    pub fn let_go(&self, out: &mut Reporter) {
        let Some(open) = &self.open else { return };
        if out.handover().is_some()
            && let Some(checkpoint) = self.checkpoint(open, out)
        {
            out.checkpoints.hand_over(self.key().into(), checkpoint);
        }
        self.finish(open, &self.usage.total, Timestamp::now(), StatementOutcome::FoundGone, out);
    }

    /// Ends the open statement and the session.
    pub fn close(self, out: &mut Reporter) {
        self.let_go(out);
        out.ccnts.give_back(&self.lease);
        out.send(Report::SessionClosed(self.key()));
    }
}
