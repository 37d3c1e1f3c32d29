//! Counts the destructive actions of the last minute.

use std::time::Duration;

use yagpcc_model::Timestamp;

const WINDOW: Duration = Duration::from_mins(1);

#[derive(Debug, Default)]
pub struct ActionLimit {
    /// When each action was ordered.
    pub times: Vec<Timestamp>,
}

/// Whether an action of that time still counts. After a step back of the clock it can be in the future.
fn is_recent(time: Timestamp, now: Timestamp) -> bool {
    now.since(time).max(time.since(now)) < WINDOW
}

impl ActionLimit {
    pub fn is_reached(&self, max_per_minute: u32, now: Timestamp) -> bool {
        self.times.iter().filter(|&&time| is_recent(time, now)).count() >= max_per_minute as usize
    }

    /// Counts one more action, unless the limit has been reached.
    pub fn try_take(&mut self, max_per_minute: u32, now: Timestamp) -> bool {
        self.times.retain(|&time| is_recent(time, now));
        let has_room = self.times.len() < max_per_minute as usize;
        if has_room {
            self.times.push(now);
        }
        has_room
    }

    /// Stops counting an action that was ordered then, and has touched nothing.
    pub fn give_back(&mut self, ordered_at: Timestamp) {
        if let Some(index) = self.times.iter().position(|&time| time == ordered_at) {
            self.times.swap_remove(index);
        }
    }

    /// Why an action past the limit is not done.
    pub fn reason(max_per_minute: u32) -> String {
        format!("the rules have reached their limit of {max_per_minute} actions a minute")
    }
}
