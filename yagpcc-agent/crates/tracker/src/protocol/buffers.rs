//! What the socket buffers tell in the middle of a round trip.

use super::{
    messages::{BIND, PARSE, REQUEST_TYPES, backwards, split_string},
    summary::{ExecutionEnd, RoundTripSummary},
    tags::TagCounts,
};

/// This many of a request's last messages tell whether it repeats one statement.
const RECENT_MESSAGES: usize = 16;
/// This much of a reply has the command tags of about two dozen writes.
const RECENT_REPLY_BYTES: usize = 512;

/// What a backend's socket buffers hold while it works on a request.
#[derive(Clone, Copy, Debug, Default)]
pub struct SocketBuffers<'a> {
    /// All that it has written since its last flush.
    pub reply: &'a [u8],
    /// The last bytes that it has read, which end with a message. They are left out while the reply is short.
    pub request: &'a [u8],
}

/// The executions that have ended in a part of a reply.
#[derive(Clone, Copy, Debug)]
pub struct Executions {
    pub calls: u64,
    pub rows: u64,
    /// Their command tags have several verbs.
    pub is_mixed: bool,
}

impl SocketBuffers<'_> {
    /// Whether an earlier statement of the round trip seems to have ended. It is a quick test.
    pub fn may_hold_tag(&self) -> bool {
        memchr::memmem::find(self.reply, b"C\0\0\0").is_some()
    }

    /// The executions whose command tags lie in that part of the reply.
    pub fn executions(&self, part: std::ops::Range<usize>) -> Executions {
        let mut counts = TagCounts::default();
        counts.add(self.reply.get(part).unwrap_or_default(), 0);
        Executions { calls: counts.tags, rows: counts.rows, is_mixed: counts.is_mixed }
    }

    /// The mean rows of the last few executions, if those have one verb.
    pub fn recent_rows_each(&self) -> Option<f64> {
        let recent = self.executions(self.reply.len().saturating_sub(RECENT_REPLY_BYTES)..self.reply.len());
        (recent.calls > 0 && !recent.is_mixed).then(|| recent.rows as f64 / recent.calls as f64)
    }

    /// The rows of the execution that has just ended, if the reply still ends with its command tag.
    pub fn last_rows(&self) -> Option<u64> {
        let summary = RoundTripSummary::from_tails(self.reply, &[]);
        summary.rows.filter(|_| summary.ending == ExecutionEnd::Completed)
    }

    /// Whether the last messages bind several named statements, or parse several texts.
    pub fn names_several_statements(&self) -> bool {
        let mut bound = None;
        let mut parsed = None;
        backwards(self.request, REQUEST_TYPES).take(RECENT_MESSAGES).any(|(kind, body)| {
            // A Bind's second string is the statement's name, and that of a Parse is its text.
            let second = split_string(body).and_then(|(_, rest)| split_string(rest));
            match (kind, second) {
                (BIND, Some((name, _))) => *bound.get_or_insert(name) != name,
                (PARSE, Some((text, _))) => *parsed.get_or_insert(text) != text,
                _ => false,
            }
        })
    }
}
