//! The deadlines of a segment agent that has been asked to stop.

use std::time::Duration;

use tokio::{sync::watch, time::Instant};

/// The longest wait, which also keeps the deadlines from overflowing.
const MAX_WAIT: Duration = Duration::from_hours(24);

#[derive(Clone, Copy, Debug)]
pub struct ShutdownSchedule {
    /// The agent goes on collecting until this moment, if a statement is running.
    pub grace: Instant,
    /// The agent goes on delivering until this moment.
    pub deadline: Instant,
}

/// Whether a segment agent has been asked to stop, and by when.
#[derive(Debug)]
pub struct Shutdown {
    grace: Duration,
    default_deadline: Duration,
    schedule: watch::Sender<Option<ShutdownSchedule>>,
}

impl Shutdown {
    pub fn new(grace: Duration, default_deadline: Duration) -> Self {
        Self { grace, default_deadline, schedule: watch::Sender::new(None) }
    }

    /// Asks the agent to stop `within` that time, or else by its default deadline. A second call can
    /// only bring the end closer.
    pub fn begin(&self, within: Option<Duration>) {
        let now = Instant::now();
        let within = within.unwrap_or(self.default_deadline).min(MAX_WAIT);
        // At least half of the time is left for delivering.
        let mut grace = now + self.grace.min(within / 2);
        let mut deadline = now + within;
        self.schedule.send_modify(|schedule| {
            if let Some(earlier) = schedule {
                grace = grace.min(earlier.grace);
                deadline = deadline.min(earlier.deadline);
            }
            *schedule = Some(ShutdownSchedule { grace, deadline });
        });
    }

    /// Returns the deadlines, or `None` if the agent has not been asked to stop.
    pub fn schedule(&self) -> Option<ShutdownSchedule> {
        *self.schedule.borrow()
    }

    /// Waits until the agent is asked to stop.
    pub async fn begun(&self) {
        // It cannot fail, since `self` holds the sender.
        let _ = self.schedule.subscribe().wait_for(Option::is_some).await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn asking_again_never_puts_the_end_off() {
        let seconds = Duration::from_secs;
        let shutdown = Shutdown::new(seconds(10), Duration::MAX);
        shutdown.begin(None);
        shutdown.begin(Some(seconds(4)));
        let shortened = shutdown.schedule().unwrap();
        shutdown.begin(Some(seconds(60)));
        assert_eq!(
            (shutdown.schedule().unwrap().deadline, shortened.deadline - shortened.grace),
            (shortened.deadline, seconds(2))
        );
    }
}
