//! The pipeline that a session at `sampled` keeps sending.
//!
//! A window that opens in the middle of a pipeline may find only its last statements in the receive buffer. Counting just
//! those would give them the calls of the first ones, which are the slower ones and so the likelier to be cut.

use crate::protocol::{Member, TripContent};

/// A pipeline is the usual one once windows have seen all of it this many times in a row.
const MIN_REPEATS: u32 = 2;

#[derive(Debug, Default)]
pub struct UsualPipeline {
    members: Vec<Member>,
    executions: u32,
    repeats: u32,
}

impl UsualPipeline {
    /// Remembers a mixed pipeline that was seen whole. One that was cut gets the usual pipeline's statements, if it has
    /// as many executions and no other shape.
    pub fn complete(&mut self, content: &mut TripContent) {
        if !content.is_batch || !content.sql.several {
            return;
        }
        let is_usual =
            |seen: &Member| self.members.iter().any(|usual| usual.sql.shape.id == seen.sql.shape.id);
        let is_alike = content.summary.executions == self.executions && content.members.iter().all(is_usual);
        if content.sql.cut {
            if is_alike && self.repeats >= MIN_REPEATS {
                content.members.clone_from(&self.members);
            }
            return;
        }
        let is_repeat = is_alike && content.members.len() == self.members.len();
        self.repeats = if is_repeat { self.repeats.saturating_add(1) } else { 1 };
        self.executions = content.summary.executions;
        self.members = content.members.iter().map(|member| Member { rows: None, ..member.clone() }).collect();
    }
}
