//! The start of a round trip that uprobes have followed. If the level falls before its end, the rest is read from
//! its bytes, and what the uprobes have reported must not count again.

use yagpcc_model::sql::SqlText;

use super::requests::{RequestedShape, Requests};

/// A call in a batch is a Bind and an Execute.
const MESSAGES_PER_CALL: u64 = 2;

/// The last message that the uprobes have seen begin.
#[derive(Debug)]
pub struct TracedStart {
    sql: SqlText,
    /// How many messages in a row have had its shape.
    repeats: u64,
    /// How many bytes the send buffer held then. It is 0 once those have been flushed.
    pub unsent: usize,
}

impl TracedStart {
    pub fn after(before: Option<&Self>, sql: &SqlText, unsent: usize) -> Self {
        let earlier = before.filter(|before| before.sql.shape.id == sql.shape.id);
        Self { sql: sql.clone(), repeats: 1 + earlier.map_or(0, |before| before.repeats), unsent }
    }

    /// Whether the message is a Query of several statements.
    pub const fn is_script(&self) -> bool {
        self.sql.several
    }

    /// Fits what the receive buffer shows to the `ended` executions that the reply has had since the message.
    ///
    /// The buffer can begin before the message or long after it, so it tells shapes and no counts.
    pub fn fit(self, requests: &mut Requests, ended: u64, has_failed: bool) {
        requests.executions = ended.min(requests.executions + self.repeats / MESSAGES_PER_CALL);
        requests.is_partial = ended + u64::from(has_failed) > 1;
        if !requests.is_partial {
            requests.shapes.clear();
        } else if requests.shapes.iter().all(|shape| shape.sql.shape.id != self.sql.shape.id) {
            requests.shapes.insert(0, RequestedShape { sql: self.sql, place: 0, executions: 1 });
        }
    }
}
