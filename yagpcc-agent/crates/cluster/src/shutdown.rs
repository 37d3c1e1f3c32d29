//! When an agent that has been asked to stop gives up waiting.

use std::time::Duration;

use tokio::{sync::watch, time::Instant};

/// No wait is longer, which also keeps the sums below from overflowing.
const LONGEST: Duration = Duration::from_hours(24);

#[derive(Clone, Copy, Debug)]
pub struct Schedule {
    /// Until then it goes on collecting, if a statement is running.
    pub grace: Instant,
    /// Until then it goes on delivering.
    pub deadline: Instant,
}

#[derive(Debug)]
pub struct Shutdown {
    grace: Duration,
    deadline: Duration,
    schedule: watch::Sender<Option<Schedule>>,
}

impl Shutdown {
    pub fn new(grace: Duration, deadline: Duration) -> Self {
        Self { grace, deadline, schedule: watch::Sender::new(None) }
    }

    /// A second call can only bring the end closer.
    pub fn begin(&self, within: Option<Duration>) {
        let (now, within) = (Instant::now(), within.unwrap_or(self.deadline).min(LONGEST));
        // At least half of the time is left for delivering.
        let (grace, deadline) = (now + self.grace.min(within / 2), now + within);
        self.schedule.send_modify(|schedule| {
            let earlier = schedule.unwrap_or(Schedule { grace, deadline });
            *schedule =
                Some(Schedule { grace: grace.min(earlier.grace), deadline: deadline.min(earlier.deadline) });
        });
    }

    pub fn schedule(&self) -> Option<Schedule> {
        *self.schedule.borrow()
    }

    pub async fn begun(&self) {
        // We hold the sender, so it cannot fail.
        let _ = self.schedule.subscribe().wait_for(Option::is_some).await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn asking_again_never_puts_the_end_off() {
        let (shutdown, seconds) =
            (Shutdown::new(Duration::from_secs(10), Duration::MAX), Duration::from_secs);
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
