//! Keeps work that may be a utility command's which has taken no count of its own.
//!
//! Such a command dispatches under the count of the statement before it, so only the time tells their work apart.
//! Its segments can report before its coordinator does. So work that began after the session's last known
//! statement had ended is held for a moment, and is the earlier statement's only if no such command turns up.

use std::{collections::VecDeque, time::Duration};

use yagpcc_model::{SegmentWork, SliceUpdate, Statement, Timestamp};

/// A statement that is running has been reported by then.
const HOLD: Duration = Duration::from_secs(3);

#[derive(Debug)]
struct HeldWork {
    ccnt: i32,
    update: SliceUpdate,
    since: Timestamp,
}

#[derive(Debug, Default)]
pub struct InheritedWork {
    /// Finished work, in the order that it came.
    held: VecDeque<HeldWork>,
    /// What the running command has claimed so far, and the `ccnt` of its key.
    claimed: Option<(i32, SegmentWork)>,
}

impl InheritedWork {
    pub fn hold(&mut self, ccnt: i32, update: SliceUpdate) {
        self.held.push_back(HeldWork { ccnt, update, since: Timestamp::now() });
    }

    /// All the finished work that `statement` has dispatched under its inherited count `ccnt`.
    pub fn claim(&mut self, ccnt: i32, statement: &Statement) -> SegmentWork {
        let earlier = self.claimed.take().filter(|(key, _)| *key == statement.key.ccnt);
        let mut work = earlier.map(|(_, work)| work).unwrap_or_default();
        self.held.retain_mut(|held| {
            if held.ccnt != ccnt {
                return true;
            }
            let split = held.update.split_at(statement.submitted);
            if let Some(later) = &split.later {
                work.apply(ccnt, later);
            }
            let Some(rest) = split.rest else { return false };
            held.update = rest;
            true
        });
        if !statement.status.is_final() {
            self.claimed = Some((statement.key.ccnt, work.clone()));
        }
        work
    }

    /// Removes the oldest work that no command has claimed in time, and returns it with its count.
    pub fn release(&mut self, now: Timestamp) -> Option<(i32, SliceUpdate)> {
        let held = self.held.pop_front_if(|held| now.since(held.since) >= HOLD)?;
        Some((held.ccnt, held.update))
    }
}
