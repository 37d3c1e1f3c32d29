//! The start of a round trip that uprobes have followed. If the level falls before its end, the rest is read from
//! its bytes, and what the uprobes have reported must not count again.

use yagpcc_model::sql::SqlText;

use super::requests::Requests;

/// A call in a batch is a Bind and an Execute.
const MESSAGES_PER_CALL: u64 = 2;
/// One call has a Parse too at most.
const MAX_MESSAGES_OF_CALL: u64 = 3;

/// The part of the send buffer that the uprobes have accounted for.
#[derive(Clone, Copy, Debug)]
pub struct ReportedReply {
    pub len: usize,
    /// They have also reported the command tag that follows it.
    pub with_next_tag: bool,
}

/// The last message that the uprobes have seen begin.
#[derive(Debug)]
pub struct TracedStart {
    sql: SqlText,
    /// How many messages in a row have had its shape.
    repeats: u64,
    /// They have seen its command tag.
    is_complete: bool,
    /// It is `None` once a flush has been reported.
    pub reply: Option<ReportedReply>,
}

impl TracedStart {
    pub fn after(before: Option<&Self>, sql: &SqlText, unsent: usize) -> Self {
        let earlier = before.filter(|before| before.sql.shape.id == sql.shape.id);
        Self {
            sql: sql.clone(),
            repeats: 1 + earlier.map_or(0, |before| before.repeats),
            is_complete: false,
            reply: Some(ReportedReply { len: unsent, with_next_tag: false }),
        }
    }

    /// The start of a round trip that ticks have found to repeat one statement.
    pub const fn of_batch(sql: SqlText) -> Self {
        Self { sql, repeats: u32::MAX as u64, is_complete: false, reply: None }
    }

    pub const fn on_tag(&mut self, unsent: usize) {
        self.is_complete = true;
        self.reply = Some(ReportedReply { len: unsent, with_next_tag: true });
    }

    /// Notes that what was reported has left the send buffer.
    pub const fn on_unseen_flush(&mut self) {
        if let Some(reply) = &mut self.reply {
            // If the buffer was full, the reported tag opens the next one. Without its first byte it is no tag.
            *reply = ReportedReply { len: reply.with_next_tag as usize, with_next_tag: false };
        }
    }

    /// Whether the message is a Query of several statements.
    pub const fn is_script(&self) -> bool {
        self.sql.several
    }

    /// Fits a request that has succeeded to the `ended` executions that the uprobes have not reported. They are its
    /// last ones, so they are known exactly if the receive buffer has them all.
    pub fn fit_to_end(self, requests: &mut Requests, ended: u64) {
        let lacks_only_own = !self.is_complete && requests.executions + 1 == ended;
        if ended == 0 || (requests.executions < ended && !lacks_only_own) {
            return self.fit(requests, ended, false);
        }
        if lacks_only_own {
            requests.prepend(self.sql);
        }
        requests.keep_last(ended);
        requests.is_partial = false;
        if let (1, Some(shown)) = (ended, &requests.last_named) {
            // The status entry has this call's own constants, and the shape has those of its first call.
            requests.shapes.retain(|shape| shape.sql.shape.id != shown.shape.id);
        }
    }

    /// Fits what the receive buffer shows to the `ended` executions that the uprobes have not reported.
    ///
    /// The buffer can begin before the message or long after it, so it tells shapes and no counts.
    pub fn fit(self, requests: &mut Requests, ended: u64, has_failed: bool) {
        // One finished call, such as a `BEGIN`, says nothing of what follows it.
        let goes_on = !self.is_complete || self.repeats > MAX_MESSAGES_OF_CALL;
        let earlier_calls = if goes_on { self.repeats / MESSAGES_PER_CALL } else { 0 };
        let seen = requests.executions + earlier_calls;
        requests.is_partial = ended + u64::from(has_failed) > 1;
        if !requests.is_partial {
            requests.shapes.clear();
        } else if goes_on && requests.shapes.iter().all(|shape| shape.sql.shape.id != self.sql.shape.id) {
            requests.prepend(self.sql);
        }
        requests.executions = ended.min(seen);
        requests.reported = seen - requests.executions;
    }
}
