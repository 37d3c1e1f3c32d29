//! The notifications that wait, and the handle through which they are added.

use std::{
    collections::VecDeque,
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

use parking_lot::{Condvar, Mutex};

use super::{Notification, WebhookUrl, sender};

/// Past this many, notifications are dropped. Each takes a few kilobytes.
pub const MAX_WAITING: usize = 1000;
/// An agent that is stopping waits this long for a webhook that has been answering.
const MAX_WAIT_TO_CLOSE: Duration = Duration::from_secs(1);

/// What has become of the notifications since the agent started.
#[derive(Clone, Debug, Default)]
pub struct WebhookCounts {
    pub sent: u64,
    pub failed: u64,
    pub dropped: u64,
    pub waiting: u64,
    /// Why the last attempt failed, in words that have no part of the URL. It is empty after a success.
    pub error: String,
}

#[derive(Default)]
pub(super) struct Queue {
    pub url: Option<WebhookUrl>,
    pub waiting: VecDeque<Notification>,
    /// The one that is being posted.
    pub in_flight: Option<Notification>,
    /// No attempt is made before this.
    pub paused_until: Option<Instant>,
    /// How many attempts in a row have failed.
    pub failures: u32,
    pub counts: WebhookCounts,
    /// Whether a notification has left since the queue was last saved.
    pub has_changed: bool,
    pub is_closed: bool,
    has_thread: bool,
}

impl Queue {
    fn push(&mut self, notification: Notification) {
        self.waiting.push_back(notification);
        if self.waiting.len() <= MAX_WAITING {
            return;
        }
        let least_needed = self.waiting.iter().position(|waiting| !waiting.is_of_action).unwrap_or(0);
        self.waiting.remove(least_needed);
        self.counts.dropped += 1;
        if self.counts.dropped.is_power_of_two() {
            let dropped = self.counts.dropped;
            tracing::warn!(
                "the webhook is {MAX_WAITING} notifications behind, and {dropped} have been dropped; history has every hit"
            );
        }
    }

    fn len(&self) -> usize {
        self.waiting.len() + usize::from(self.in_flight.is_some())
    }
}

#[derive(Default)]
pub(super) struct SharedQueue {
    pub queue: Mutex<Queue>,
    pub changed: Condvar,
}

pub struct Webhook(Arc<SharedQueue>);

impl Webhook {
    /// Makes a webhook with no URL yet. `waiting` is what an earlier agent could not deliver.
    pub fn new(waiting: Vec<Notification>) -> Self {
        let shared = SharedQueue::default();
        shared.queue.lock().waiting = waiting.into_iter().take(MAX_WAITING + 1).collect();
        Self(Arc::new(shared))
    }

    /// Sets where notifications go, those that wait too. With no URL, those are forgotten.
    pub fn set_url(&self, url: Option<WebhookUrl>) {
        let mut queue = self.0.queue.lock();
        queue.paused_until = None;
        if queue.url != url {
            queue.failures = 0;
            queue.counts.error.clear();
        }
        queue.url = url;
        if queue.url.is_none() {
            queue.has_changed |= !queue.waiting.is_empty();
            queue.waiting.clear();
        } else if !queue.has_thread {
            let shared = Arc::clone(&self.0);
            match thread::Builder::new().name("webhook".into()).spawn(move || sender::run(&shared)) {
                Ok(_) => queue.has_thread = true,
                Err(error) => queue.counts.error = format!("its thread cannot start: {error}"),
            }
        }
        self.0.changed.notify_all();
    }

    /// Adds a notification, which is made only if there is a URL.
    pub fn send(&self, make: impl FnOnce() -> Notification) {
        let mut queue = self.0.queue.lock();
        if queue.url.is_some() {
            queue.push(make());
            self.0.changed.notify_all();
        }
    }

    /// Returns `None` if there is no URL.
    pub fn counts(&self) -> Option<WebhookCounts> {
        let queue = self.0.queue.lock();
        queue.url.as_ref()?;
        Some(WebhookCounts { waiting: queue.len() as u64, ..queue.counts.clone() })
    }

    pub fn has_changed(&self) -> bool {
        self.0.queue.lock().has_changed
    }

    /// Copies all that has not been delivered.
    pub fn save(&self) -> Vec<Notification> {
        let mut queue = self.0.queue.lock();
        queue.has_changed = false;
        queue.in_flight.iter().chain(&queue.waiting).cloned().collect()
    }

    /// Waits a moment for the queue to empty, and then lets no further attempt begin.
    pub fn close(&self) {
        let mut queue = self.0.queue.lock();
        let is_draining = |queue: &mut Queue| queue.url.is_some() && queue.len() > 0 && queue.failures == 0;
        self.0.changed.wait_while_for(&mut queue, is_draining, MAX_WAIT_TO_CLOSE);
        queue.is_closed = true;
        self.0.changed.notify_all();
    }
}

impl Drop for Webhook {
    fn drop(&mut self) {
        self.0.queue.lock().is_closed = true;
        self.0.changed.notify_all();
    }
}
