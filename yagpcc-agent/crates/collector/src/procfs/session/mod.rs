//! One polled session.

mod resume;

use std::sync::Arc;

use foldhash::HashMap;
use yagpcc_model::{
    Activity, ActivitySnapshot, CommandRange, Distribution, Failure, Level, Login, Metric, MetricSet,
    Metrics, Owner, ProcessRole, Quality, Report, SegmentKey, SessionKey, SessionUsage, Statement,
    StatementStatus, Timestamp, UNNUMBERED, sql::SqlText,
};
use yagpcc_target::wait_of;
use yagpcc_tracker::{
    ledger::Numbers,
    output::Output,
    reading::Reading,
    waits::{Sleepers, Waits},
};

use super::{
    counters, programs,
    spill::{self, SpillFiles, SpillTally},
    titles::TitleCounts,
};

/// CPU time beyond a statement's elapsed time by more than this belongs to its neighbours.
const CPU_SLACK_NANOS: u64 = 1_000_000;

/// Between statements, memory is read again only after this much work.
const PEAK_EVERY_CPU_NANOS: u64 = 5_000_000;

/// A multi-byte character is dropped whole when `pg_stat_activity` cuts a text.
const LONGEST_CHARACTER: usize = 4;

struct Open {
    ccnt: i32,
    counts: CommandRange,
    sql: SqlText,
    query_start: Timestamp,
    server_query_id: i64,
    /// From the poll before it began, so other statements of that interval count toward it.
    baseline: Reading,
    peaks: Reading,
    /// It was running before we began to poll.
    found_running: bool,
    had_workers: bool,
    /// Since when its processes' time counts: not from before their counters do.
    timed_from: Timestamp,
    waits: Waits,
    /// What it had used before the baseline, under an earlier collector.
    used_earlier: Option<Box<Reading>>,
}

impl Open {
    fn used(&self, reading: &Reading, at: Timestamp) -> Metrics {
        let mut reading = *reading;
        reading.keep_peaks(&self.peaks);
        if let Some(earlier) = &self.used_earlier {
            reading.absorb(earlier);
        }
        reading.over(&self.baseline, at.nanos_since(self.timed_from))
    }
}

#[expect(clippy::struct_excessive_bools, reason = "they are independent facts")]
pub struct Session {
    numbers: Numbers,
    owner: Arc<Owner>,
    pub started: Option<Timestamp>,
    /// The host's, and the server's own.
    pids: (i32, i32),
    /// The process's own counters.
    own: Reading,
    /// Its CPU time when its memory was last read.
    peak_read_at: u64,
    /// The programs that it has not waited for, as last read.
    programs: Reading,
    /// Those, with its workers and its spill.
    total: Reading,
    workers: HashMap<(i32, i32), Reading>,
    /// What this poll found them waiting for.
    sleeping_workers: Sleepers,
    /// Workers that are gone, as last seen.
    departed: Reading,
    files: SpillTally,
    /// `None` unless Greenplum numbers its statements.
    titles: Option<TitleCounts>,
    open: Option<Open>,
    last_query_start: Option<Timestamp>,
    /// The start of its transaction, if the last poll found it waiting for a lock.
    blocked_in: Option<Timestamp>,
    first_polled: Timestamp,
    last_polled: Timestamp,
    interrupt_pending: bool,
    has_io: bool,
    had_workers: bool,
    in_transaction: bool,
}

fn text_of(row: &Activity, snapshot: &ActivitySnapshot, out: &mut Output) -> SqlText {
    let bytes = row.query.as_deref().unwrap_or_default();
    let cut = bytes.len() + LONGEST_CHARACTER >= snapshot.text_limit;
    out.analyzer.analyze(&row.encoding.decode(bytes, cut), cut)
}

impl Session {
    /// `previous` is when the server was last polled.
    pub fn open(
        key: SessionKey,
        (host_pid, segment): (i32, Option<SegmentKey>),
        row: &Activity,
        snapshot: &ActivitySnapshot,
        previous: Option<Timestamp>,
        out: &mut Output,
    ) -> Option<Self> {
        let mut counters = counters::read(host_pid)?;
        let programs = programs::started_since(host_pid, 0).all;
        counters.reading.absorb(&programs);
        let is_new = previous.is_some() && row.login.started >= previous;
        let has_history = !is_new && row.state != "active" && row.query_start.is_some();
        let earlier_statement = has_history.then(|| text_of(row, snapshot, out));
        out.send(Report::SessionOpened(key, Box::new(Login { earlier_statement, ..row.login.clone() })));
        Some(Self {
            numbers: out.ledger.begin(key),
            owner: Arc::clone(&row.login.owner),
            started: row.login.started,
            pids: (host_pid, row.login.pid),
            own: Reading::default(),
            peak_read_at: 0,
            programs,
            total: if is_new { Reading::default() } else { counters.reading },
            workers: HashMap::default(),
            sleeping_workers: Sleepers::new(),
            departed: Reading::default(),
            files: SpillTally::default(),
            titles: segment.filter(|_| key.id < UNNUMBERED).map(TitleCounts::new),
            open: None,
            blocked_in: None,
            last_query_start: row.query_start.filter(|_| has_history),
            first_polled: previous.filter(|_| is_new).unwrap_or(snapshot.taken),
            last_polled: snapshot.taken,
            interrupt_pending: false,
            has_io: counters.has_io,
            had_workers: false,
            in_transaction: false,
        })
    }

    pub const fn key(&self) -> SessionKey {
        self.numbers.session
    }

    pub const fn own_pid(&self) -> i32 {
        self.pids.1
    }

    pub fn may_have_files(&self) -> bool {
        self.open.is_some() || self.files.has_files()
    }

    pub fn add_worker(&mut self, host_pid: i32, row: &Activity) {
        let lived = row.login.started.map_or(0, |started| Timestamp::now().nanos_since(started));
        self.workers.entry((host_pid, row.login.pid)).or_default().workers_lived = lived;
        self.sleeping_workers.extend(wait_of(host_pid, ProcessRole::Standalone, || &row.wait_event_type));
        self.had_workers = true;
    }

    /// Reads the counters again. `None` if the process is gone, otherwise whether they moved.
    fn measure(&mut self, spill: &SpillFiles) -> Option<bool> {
        let cpu = counters::cpu_time(self.pids.0)?;
        // Most have not run at all.
        let has_run = cpu != self.own.own_cpu();
        if has_run {
            let in_full = self.open.is_some()
                || self.peak_read_at == 0
                || cpu.saturating_sub(self.peak_read_at) > PEAK_EVERY_CPU_NANOS;
            let counters = if in_full {
                counters::read(self.pids.0)?
            } else {
                counters::read_again(self.pids.0, &self.own, cpu)
            };
            if in_full {
                self.peak_read_at = cpu;
            }
            (self.own, self.interrupt_pending) = (counters.reading, counters.interrupt_pending);
        }
        let programs_before = self.programs;
        if self.open.is_some() || (has_run && self.programs != Reading::default()) {
            self.programs = programs::started_since(self.pids.0, 0).all;
        }
        if !has_run && self.programs == programs_before && self.workers.is_empty() && !self.files.has_files()
        {
            return Some(false);
        }
        let mut total = self.own;
        total.absorb(&self.programs);
        self.workers.retain(|&(pid, _), last| {
            let now = counters::read(pid).filter(|now| now.reading[Metric::Cpu] >= last[Metric::Cpu]);
            if let Some(now) = &now {
                let lived = last.workers_lived;
                *last = now.reading;
                last.workers_lived = lived;
                total.absorb(last);
            } else {
                MetricSet::MEMORY.iter().for_each(|metric| last[metric] = 0);
                self.departed.absorb(last);
            }
            now.is_some()
        });

        let pids = self.workers.keys().chain([&self.pids]);
        *total.run(Metric::SpillFiles) =
            self.files.update(pids.flat_map(|&(_, pid)| spill.of(spill::Owner::Process(pid))));
        total.absorb(&self.departed);
        self.total = total;
        Some(true)
    }

    /// False if the process is gone. Without a row, the running statement is taken to go on.
    pub fn poll(
        &mut self,
        seen: Option<(&Activity, &ActivitySnapshot)>,
        spill: &SpillFiles,
        out: &mut Output,
    ) -> bool {
        let before = self.total;
        let Some(moved) = self.measure(spill) else { return false };
        let now = Timestamp::now();
        if let Some((row, snapshot)) = seen {
            self.in_transaction = row.transaction_start.is_some();
            self.follow(row, snapshot, &before, out);
        }
        let mut sleepers = std::mem::take(&mut self.sleeping_workers);
        if let Some(open) = &mut self.open {
            if let Some((row, _)) = seen {
                let event_type = || if row.waits_for_lock() { "Lock" } else { &row.wait_event_type };
                let role =
                    if self.titles.is_some() { ProcessRole::Coordinator } else { ProcessRole::Standalone };
                sleepers.extend(wait_of(self.pids.0, role, event_type));
            }
            open.waits.observe(&open.used(&self.total, now), &sleepers);
            open.peaks.keep_peaks(&self.total);
            open.had_workers |= !self.workers.is_empty();
        }
        if let Some(open) = &self.open {
            let mut statement = self.statement(open, &self.total, now, false);
            statement.activity_start = self.last_query_start;
            self.save_checkpoint(now, out);
            if self.interrupt_pending {
                statement.status = StatementStatus::Cancelling;
            }
            out.send(Report::Statement(Arc::new(statement)));
        }
        if moved {
            let mut quality = self.quality(self.had_workers);
            quality.missing |= MetricSet::TIMES | Metric::Elapsed;
            out.send(Report::Usage(Box::new(SessionUsage {
                session: self.key(),
                observed: now,
                metrics: self.total.since(&Reading::default()),
                quality,
                lost_records: 0,
                in_transaction: self.in_transaction,
            })));
        }
        true
    }

    /// Opens and ends statements as the row's `query_start` and state say.
    fn follow(&mut self, row: &Activity, snapshot: &ActivitySnapshot, before: &Reading, out: &mut Output) {
        let Some(query_start) = row.query_start else {
            // `track_activities` has been switched off.
            if let Some(open) = self.open.take() {
                self.finish(&open, before, self.last_polled, None, out);
            }
            return;
        };
        // Execute resets the start of a statement that was blocked in Parse or Bind.
        let blocked_in =
            std::mem::replace(&mut self.blocked_in, row.transaction_start.filter(|_| row.waits_for_lock()));
        if blocked_in.is_some()
            && blocked_in == row.transaction_start
            && self.open.as_ref().is_some_and(|open| open.sql.matches(&text_of(row, snapshot, out)))
        {
            self.last_query_start = Some(query_start);
        }
        if self.last_query_start.replace(query_start) != Some(query_start) {
            // The interval's work goes to whichever of the two statements can have had more of it.
            let mut baseline = *before;
            let (ended_at, counts, native) =
                self.titles.as_mut().map_or((0, CommandRange::NONE, None), |it| it.begin(self.pids.0));
            if let Some(mut open) = self.open.take() {
                open.counts.last = open.counts.last.min(ended_at);
                if query_start.since(self.last_polled) > snapshot.taken.since(query_start) {
                    baseline = self.total;
                }
                self.finish(&open, &baseline, query_start, None, out);
            }
            self.open = Some(Open {
                ccnt: native.unwrap_or_else(|| {
                    out.ledger.next(&mut self.numbers) | if self.titles.is_some() { UNNUMBERED } else { 0 }
                }),
                counts,
                sql: text_of(row, snapshot, out),
                query_start,
                server_query_id: row.server_query_id,
                baseline,
                peaks: self.total,
                found_running: query_start < self.first_polled,
                timed_from: query_start.max(self.first_polled),
                waits: Waits::default(),
                had_workers: false,
                used_earlier: None,
            });
            self.resume(out);
        }
        if let Some(mut open) = self.open.take_if(|_| row.state != "active") {
            open.counts.last = open.counts.last.min(self.titles.as_mut().map_or(0, |it| it.end(self.pids.0)));
            self.finish(
                &open,
                &self.total,
                row.state_change.unwrap_or(snapshot.taken),
                Some(&row.state),
                out,
            );
        }
        self.last_polled = snapshot.taken;
    }

    fn quality(&self, had_workers: bool) -> Quality {
        let unknowable = MetricSet::BUFFERS
            | MetricSet::INHERITED
            | MetricSet::PLAN_NODE
            | Metric::Rows
            | Metric::StartupTime;
        let mut missing = if self.has_io { unknowable } else { unknowable | MetricSet::IO };
        if self.titles.is_some() {
            missing |= MetricSet::NETWORK;
        }
        // What a worker does after the last poll of its life is lost.
        let partial =
            if had_workers { (MetricSet::CPU | MetricSet::IO).without(missing) } else { MetricSet::NONE };
        Quality {
            level: Level::Procfs,
            missing,
            sampled: MetricSet::CPU_SPLIT | MetricSet::SPILL,
            partial,
            ..Quality::default()
        }
    }

    fn statement(&self, open: &Open, reading: &Reading, at: Timestamp, is_over: bool) -> Statement {
        let mut metrics = open.used(reading, at);
        open.waits.report(&mut metrics, is_over);
        metrics[Metric::Elapsed] = at.nanos_since(open.query_start);
        let mut quality = self.quality(open.had_workers);
        quality.batch = open.sql.several;
        quality.sampled |=
            (MetricSet::COUNTERS | MetricSet::MEMORY | MetricSet::TIMES).without(quality.missing);
        // Without a title, its segments' work cannot be found.
        if open.found_running || (self.titles.is_some() && open.counts == CommandRange::NONE) {
            quality.partial |= (MetricSet::COUNTERS | MetricSet::TIMES).without(quality.missing);
        }
        Statement {
            key: self.key().query(open.ccnt),
            parent: None,
            depth: 0,
            owner: Arc::clone(&self.owner),
            sql: open.sql.clone(),
            server_query_id: open.server_query_id,
            status: StatementStatus::Started,
            failure: None,
            submitted: open.query_start,
            started: Some(open.query_start),
            observed: at,
            activity_start: None,
            quality,
            metrics,
            distribution: self
                .titles
                .as_ref()
                .map(|titles| Distribution::new(titles.coordinator, open.counts)),
            plan: None,
        }
    }

    /// `state` is the session's after it, or `None` if its end was not seen.
    fn finish(&self, open: &Open, reading: &Reading, end: Timestamp, state: Option<&str>, out: &mut Output) {
        out.checkpoints.remove(self.key().into());
        let mut statement = self.statement(open, reading, end, true);
        let (metrics, quality) = (&mut statement.metrics, &mut statement.quality);
        let brief = end.since(open.query_start).as_secs() == 0;
        let own_cpu = reading.own_cpu().saturating_sub(open.baseline.own_cpu());
        if brief && !open.had_workers && own_cpu > metrics[Metric::Elapsed] + CPU_SLACK_NANOS {
            quality.missing |= MetricSet::COUNTERS | MetricSet::TIMES;
            quality.sampled = quality.sampled.without(quality.missing);
            metrics.clear(quality.missing);
        }
        statement.status = StatementStatus::Done;
        match state {
            Some("idle in transaction") => {}
            Some("idle in transaction (aborted)") => {
                let message = "the statement left its transaction aborted".to_owned();
                statement.failure = Some(Box::new(Failure { sqlstate: String::new(), message }));
                statement.status = StatementStatus::Failed;
            }
            Some(_) => quality.outcome_missing = true,
            None => {
                quality.outcome_missing = true;
                quality.sampled |= Metric::Elapsed;
            }
        }
        out.send(Report::Statement(Arc::new(statement)));
    }

    /// `taken_over` keeps the session in the store, for the probes to go on with.
    pub fn close(self, taken_over: bool, out: &mut Output) {
        if out.handover.is_some() {
            self.hand_over(out);
        }
        if let Some(open) = &self.open {
            self.finish(open, &self.total, Timestamp::now(), None, out);
        }
        if !taken_over {
            out.ledger.end(&self.numbers);
            out.send(Report::SessionClosed(self.key()));
        }
    }
}
