//! A batch at `sampled`: a round trip that runs one statement many times, as `executemany` does.
//!
//! Such a round trip seldom ends in a window, and then shows only its last calls. So while tick after tick finds a
//! backend in a batch, all that lies between those ticks is the batch's: its counters, and the rise of the change
//! count. That rise gives the calls, once it is known how much one call adds. The send buffer tells that. If it
//! has not been flushed between two looks, its new command tags are exactly the calls between them.

use yagpcc_common::Window;
use yagpcc_model::sql::SqlText;

use super::tracker::BackendTracker;
use crate::{
    estimate::Evidence,
    event::{Observation, Occasion},
    output::Reporter,
    protocol::SocketBuffers,
    snapshot::CounterSnapshot,
};

const SECOND: u64 = 1_000_000_000;
/// A round trip with fewer calls than this is left to the windows.
const MIN_CALLS: u64 = 32;
/// No reply is shorter than this once it has that many command tags.
const MIN_REPLY_BYTES: usize = 10 * 32;
/// This many ticks in a row must find the statement, and this many within a second of a mixed pipeline.
const MIN_TICKS: u32 = 3;
const MIN_TICKS_AFTER_MIX: u32 = 64;
/// A batch goes on through this many ticks in a row that find no command tag, as they do just after a flush.
const MAX_TICKS_WITHOUT_TAG: u32 = 2;
/// A Bind and an Execute raise the change count by at least this much.
const MIN_CHANGES_PER_CALL: u64 = 4;
/// Searching replies takes time, so a session's ticks have only this many bytes searched in each second.
const MAX_SEARCHED_BYTES: usize = 256 << 10;

/// How far a batch had got at one moment.
#[derive(Clone, Copy, Debug)]
struct Progress {
    at: u64,
    changes: u32,
    /// Where in the send buffer the later replies begin.
    reply_end: usize,
    window: Window,
    is_flush: bool,
}

/// The ticks in a row that have found one statement inside pipelines.
#[derive(Debug)]
struct Streak {
    sql: SqlText,
    ticks: u32,
    ticks_without_tag: u32,
    last_tick: CounterSnapshot,
    is_batch: bool,
}

/// Finds one backend's batches.
#[derive(Debug, Default)]
pub struct BatchFinder {
    streak: Option<Box<Streak>>,
    progress: Option<Progress>,
    /// When the backend was last found in a long pipeline of several statements.
    mixed_at: Option<u64>,
    /// The present second, and how many bytes have been searched in it.
    searched: (u64, usize),
}

impl BatchFinder {
    /// The statement of the batch that the backend is in.
    pub fn statement(&self) -> Option<&SqlText> {
        self.streak.as_ref().filter(|streak| streak.is_batch).map(|streak| &streak.sql)
    }

    /// Whether the backend is in a batch that counts the calls of that shape.
    pub fn counts(&self, sql: &SqlText) -> bool {
        self.statement().is_some_and(|own| own.shape.id == sql.shape.id)
    }

    pub fn end(&mut self) {
        self.streak = None;
        self.progress = None;
    }

    /// Notes that the send buffer has been emptied, though the next round trip may go on with the batch.
    pub const fn on_round_trip_end(&mut self) {
        self.progress = None;
    }

    fn on_mix(&mut self, at: u64) {
        self.mixed_at = Some(at);
        self.end();
    }

    fn may_search(&mut self, buffers: SocketBuffers, at: u64) -> bool {
        if self.searched.0 != at / SECOND {
            self.searched = (at / SECOND, 0);
        }
        self.searched.1 += buffers.reply.len();
        self.searched.1 <= MAX_SEARCHED_BYTES
    }

    /// Follows the first tick in a statement. Returns the tick before, if the batch has gone on since that.
    fn on_tick(
        &mut self,
        sql: &SqlText,
        buffers: SocketBuffers,
        now: &CounterSnapshot,
    ) -> Option<CounterSnapshot> {
        let has_tag = !sql.several && buffers.may_hold_tag();
        let is_deep = has_tag && buffers.reply.len() >= MIN_REPLY_BYTES;
        let is_other = self.streak.as_ref().is_some_and(|streak| streak.sql.shape.id != sql.shape.id);
        // One batch often follows another.
        let is_interleaved = is_other && self.statement().is_none();
        if is_deep && (is_interleaved || buffers.names_several_statements()) {
            self.on_mix(now.at);
            return None;
        }
        let has_stopped =
            |streak: &Streak| !streak.is_batch || streak.ticks_without_tag == MAX_TICKS_WITHOUT_TAG;
        if is_other || (!has_tag && self.streak.as_deref().is_some_and(has_stopped)) {
            self.end();
        }
        if self.streak.is_none() && !has_tag {
            return None;
        }
        let streak = self.streak.get_or_insert_with(|| {
            let sql = sql.clone();
            Box::new(Streak { sql, ticks: 0, ticks_without_tag: 0, last_tick: *now, is_batch: false })
        });
        streak.ticks = streak.ticks.saturating_add(1);
        streak.ticks_without_tag = if has_tag { 0 } else { streak.ticks_without_tag + 1 };
        let before = std::mem::replace(&mut streak.last_tick, *now);
        if streak.is_batch {
            return Some(before);
        }
        let was_mixed = self.mixed_at.is_some_and(|at| now.at.saturating_sub(at) < SECOND);
        let is_long = streak.ticks >= if was_mixed { MIN_TICKS_AFTER_MIX } else { MIN_TICKS };
        if !is_long || !is_deep || !self.may_search(buffers, now.at) {
            return None;
        }
        let ended = buffers.executions(0..buffers.reply.len());
        if ended.is_mixed {
            self.on_mix(now.at);
        }
        let streak = self.streak.as_mut()?;
        streak.is_batch = ended.calls >= MIN_CALLS;
        streak.is_batch.then_some(before)
    }

    /// Counts the calls since the look before, if no flush can have hidden any.
    fn count_calls(&mut self, look: &Observation, now: &CounterSnapshot) -> Option<Evidence<'static>> {
        let buffers = look.buffers;
        let is_flush = look.occasion == Occasion::Flush;
        let reply_end = if is_flush { 0 } else { buffers.reply.len() };
        let progress =
            Progress { at: now.at, changes: now.changes?, reply_end, window: now.window, is_flush };
        let before =
            self.progress.replace(progress).filter(|before| before.reply_end <= buffers.reply.len())?;
        let changes = u64::from(progress.changes.wrapping_sub(before.changes));
        // If one flush of a round trip is a look, so is every other in that window.
        let are_flushes_seen = (is_flush || before.is_flush) && now.window.continues(before.window);
        if !are_flushes_seen && !self.may_search(buffers, now.at) {
            return None;
        }
        let new = buffers.executions(before.reply_end..buffers.reply.len());
        // After a flush every tag in the buffer would be a new one, and that takes more changes.
        let is_unflushed = || {
            let all = buffers.executions(0..before.reply_end).calls + new.calls;
            changes < MIN_CHANGES_PER_CALL * all.saturating_sub(1)
        };
        if new.is_mixed {
            self.on_mix(now.at);
            return None;
        }
        (are_flushes_seen || is_unflushed()).then_some(Evidence::BatchCalls {
            calls: new.calls,
            rows: Some(new.rows),
            changes,
            elapsed: now.at.saturating_sub(before.at),
        })
    }
}

impl BackendTracker {
    pub(super) fn is_in_batch(&self, sql: &SqlText) -> bool {
        self.sampling.as_ref().is_some_and(|sampling| sampling.batch.counts(sql))
    }

    /// Follows the first tick in a statement, and says whether a batch has counted it.
    pub(super) fn on_tick_in_batch(
        &mut self,
        tick: &Observation,
        sql: &SqlText,
        now: &CounterSnapshot,
        out: &mut Reporter,
    ) -> bool {
        let Some(sampling) = &mut self.sampling else { return false };
        let Some(before) = sampling.batch.on_tick(sql, tick.buffers, now) else { return false };
        let Some((changes, earlier)) = now.changes.zip(before.changes) else { return false };
        let used = &now.since(&before);
        let changes = changes.wrapping_sub(earlier).into();
        let span = Evidence::BatchSpan { used, changes, rows_each: tick.buffers.recent_rows_each() };
        self.add_evidence(sql, tick.server_query_id, span, out);
        self.count_batch_calls(tick, now, out);
        true
    }

    /// Learns from a look inside a batch what one of its calls does.
    pub(super) fn count_batch_calls(
        &mut self,
        look: &Observation,
        now: &CounterSnapshot,
        out: &mut Reporter,
    ) {
        let Some(sampling) = &mut self.sampling else { return };
        let Some(sql) = sampling.batch.statement().cloned() else { return };
        if let Some(calls) = sampling.batch.count_calls(look, now) {
            self.add_evidence(&sql, look.server_query_id, calls, out);
        }
    }
}
