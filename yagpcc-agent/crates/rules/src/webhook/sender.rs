//! The thread that posts notifications, one at a time, and tries again with growing pauses.

use std::time::{Duration, Instant};

use ureq::{
    Agent,
    http::{StatusCode, header},
};

use super::{
    Notification, WebhookUrl,
    queue::{Queue, SharedQueue},
};

const TIMEOUT: Duration = Duration::from_secs(10);
const FIRST_PAUSE: Duration = Duration::from_secs(1);
const MAX_PAUSE: Duration = Duration::from_mins(1);
/// A notification that has not been delivered in this long is given up.
const MAX_AGE: Duration = Duration::from_hours(1);

/// Why an attempt has failed. Each message is free of the URL.
enum Failure {
    /// Nothing has answered, so any other notification would fare the same.
    Unreachable(String),
    /// The receiver cannot take it now, and may have said for how long.
    Busy(String, Option<Duration>),
    /// The receiver will never take it.
    Refused(String),
}

fn post(client: &Agent, url: &WebhookUrl, notification: &Notification) -> Result<(), Failure> {
    let request = client.post(&url.0).content_type("application/json");
    let response =
        request.send(&notification.body).map_err(|error| Failure::Unreachable(describe(&error, url)))?;
    let status = response.status();
    let answer = format!("it answers {status}");
    if status.is_success() {
        Ok(())
    } else if status.is_server_error()
        || [StatusCode::REQUEST_TIMEOUT, StatusCode::TOO_MANY_REQUESTS].contains(&status)
    {
        let seconds =
            response.headers().get(header::RETRY_AFTER).and_then(|value| value.to_str().ok()?.parse().ok());
        Err(Failure::Busy(answer, seconds.map(Duration::from_secs)))
    } else if status.is_redirection() {
        Err(Failure::Refused(format!("{answer}, and no redirect is followed")))
    } else {
        Err(Failure::Refused(answer))
    }
}

/// Words an error. Some of the client's own messages quote the URL, so only those that cannot are passed on.
fn describe(error: &ureq::Error, url: &WebhookUrl) -> String {
    match error {
        ureq::Error::Timeout(_) => format!("it has not answered in {} s", TIMEOUT.as_secs()),
        ureq::Error::HostNotFound => "its host's name is not found".into(),
        ureq::Error::Io(cause) => url.hide_in(&cause.to_string()),
        ureq::Error::Rustls(cause) => url.hide_in(&cause.to_string()),
        ureq::Error::Protocol(_) => "its answer is not HTTP".into(),
        ureq::Error::ConnectProxyFailed(_) | ureq::Error::InvalidProxyUrl => {
            "the proxy does not lead to it".into()
        }
        _ => "it cannot be reached".into(),
    }
}

impl Queue {
    /// Notes how the attempt at the notification in flight has ended.
    fn on_attempt(&mut self, result: Result<(), Failure>) {
        let Some(notification) = self.in_flight.take() else { return };
        let error = match result {
            Ok(()) => {
                self.counts.sent += 1;
                self.failures = 0;
                self.has_changed = true;
                String::new()
            }
            Err(Failure::Refused(error)) => {
                self.counts.failed += 1;
                self.has_changed = true;
                error
            }
            Err(Failure::Unreachable(error)) => {
                self.waiting.push_front(notification);
                self.pause(None);
                error
            }
            Err(Failure::Busy(error, asked)) => {
                // It may be this one that the receiver chokes on, so the others go first.
                self.waiting.push_back(notification);
                self.pause(asked);
                error
            }
        };
        if error.is_empty() && !self.counts.error.is_empty() {
            tracing::info!("the webhook takes notifications again");
        } else if error != self.counts.error {
            tracing::warn!("the webhook fails: {error:?}");
        }
        self.counts.error = error;
    }

    fn pause(&mut self, asked: Option<Duration>) {
        let own = FIRST_PAUSE.saturating_mul(1 << self.failures.min(16));
        self.failures += 1;
        self.paused_until = Some(Instant::now() + own.max(asked.unwrap_or_default()).min(MAX_PAUSE));
    }

    fn give_up_old(&mut self) {
        let before = self.waiting.len();
        self.waiting.retain(|notification| notification.age() < MAX_AGE);
        let given_up = before - self.waiting.len();
        if given_up > 0 {
            tracing::warn!(
                "the webhook has not taken {given_up} notifications in an hour, and they are given up"
            );
            self.counts.failed += given_up as u64;
            self.has_changed = true;
        }
    }
}

/// Waits until there is something to post. Returns `None` once the queue has been closed.
fn next(shared: &SharedQueue) -> Option<(WebhookUrl, Notification)> {
    let mut queue = shared.queue.lock();
    loop {
        if queue.is_closed {
            return None;
        }
        if let Some(until) = queue.paused_until.filter(|until| *until > Instant::now()) {
            shared.changed.wait_until(&mut queue, until);
            continue;
        }
        queue.give_up_old();
        if let Some(url) = queue.url.clone()
            && let Some(notification) = queue.waiting.pop_front()
        {
            queue.in_flight = Some(notification.clone());
            return Some((url, notification));
        }
        shared.changed.wait(&mut queue);
    }
}

pub fn run(shared: &SharedQueue) {
    let client = yagpcc_net::http_client(TIMEOUT);
    while let Some((url, notification)) = next(shared) {
        let result = post(&client, &url, &notification);
        shared.queue.lock().on_attempt(result);
        shared.changed.notify_all();
    }
}
