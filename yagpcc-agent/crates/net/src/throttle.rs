//! Keeps an event that others can cause at will from filling the log.

use std::time::{Duration, Instant};

const LOG_INTERVAL: Duration = Duration::from_mins(1);

/// Counts an event, and lets it be logged once a minute.
#[derive(Default)]
pub struct Throttle {
    total: u64,
    last_logged: Option<Instant>,
}

impl Throttle {
    /// Counts one event. If it is to be logged, returns how many there have been in all.
    pub fn count(&mut self, now: Instant) -> Option<u64> {
        self.total += 1;
        if self.last_logged.is_some_and(|logged| now.duration_since(logged) < LOG_INTERVAL) {
            return None;
        }
        self.last_logged = Some(now);
        Some(self.total)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_event_is_logged_and_then_one_a_minute() {
        let mut throttle = Throttle::default();
        let start = Instant::now();
        let logged = [0, 1, 59, 60, 61].map(|seconds| throttle.count(start + Duration::from_secs(seconds)));
        assert_eq!(logged, [Some(1), None, None, Some(4), None]);
    }
}
