//! One attempt at a profile: starts, follows and ends the capture on each host. It knows nothing of retries.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use tokio::{sync::mpsc, time::sleep};
use yagpcc_proto::{
    cluster::v1::{CaptureNews, CaptureOrder, Session},
    ext::v1::{ProfileHost, ProfileState},
};

use super::dispatcher::{Assignment, CaptureDispatcher, HostNews, NEWS_INTERVAL};

/// A host that sends no news for this long is lost.
const SILENCE_TIMEOUT: Duration = Duration::from_secs(5);

/// A host that takes this long to finish is lost too: it can keep answering while its capture is stuck.
const FINISH_TIMEOUT: Duration = Duration::from_secs(20);

pub enum AttemptEvent {
    /// A host has sent its progress, and what it has found if it has finished.
    News(ProfileHost, CaptureNews),
    /// The host of this name has stopped answering, for good or for long enough to lose what it had.
    Lost(String),
}

/// A host whose capture has not ended, as of its last news.
struct CapturingHost {
    last_heard: Instant,
    samples: u64,
}

/// One attempt at a profile. Dropping it cancels the captures that still run.
pub struct ProfileAttempt<'a> {
    dispatcher: &'a CaptureDispatcher,
    order: CaptureOrder,
    capturing: BTreeMap<String, CapturingHost>,
    finishing_since: Option<Instant>,
    news_sender: mpsc::UnboundedSender<HostNews>,
    news: mpsc::UnboundedReceiver<HostNews>,
}

impl<'a> ProfileAttempt<'a> {
    pub fn new(dispatcher: &'a CaptureDispatcher, order: CaptureOrder, hosts: Vec<String>) -> Self {
        let (news_sender, news) = mpsc::unbounded_channel();
        let last_heard = Instant::now();
        let capturing =
            hosts.into_iter().map(|host| (host, CapturingHost { last_heard, samples: 0 })).collect();
        Self { dispatcher, order, capturing, finishing_since: None, news_sender, news }
    }

    pub fn is_over(&self) -> bool {
        self.capturing.is_empty()
    }

    /// Has the next step tell the hosts to stop sampling, and to send what they have found.
    pub fn finish(&mut self) {
        self.finishing_since.get_or_insert_with(Instant::now);
        self.order.finish = true;
    }

    /// Orders the hosts to sample these sessions, and returns what has happened a moment later.
    pub async fn step(&mut self, sessions: &[Session]) -> Vec<AttemptEvent> {
        self.order.sessions = sessions.into();
        self.dispatcher.assign(Assignment {
            order: self.order.clone(),
            hosts: self.capturing.keys().cloned().collect(),
            news: self.news_sender.clone(),
        });
        sleep(NEWS_INTERVAL / 2).await;

        let mut events = Vec::new();
        while let Ok(news) = self.news.try_recv() {
            events.extend(self.on_news(news));
        }
        let is_overdue = self.finishing_since.is_some_and(|since| since.elapsed() > FINISH_TIMEOUT);
        let lost = self
            .capturing
            .extract_if(.., |_, host| is_overdue || host.last_heard.elapsed() > SILENCE_TIMEOUT);
        events.extend(lost.map(|(name, _)| AttemptEvent::Lost(name)));
        events
    }

    /// Notes a host's progress. News from a host whose capture has ended is no event.
    fn on_news(&mut self, HostNews { host: name, mut news }: HostNews) -> Option<AttemptEvent> {
        let before = self.capturing.remove(&name)?;
        let host = ProfileHost { name, ..news.host.take().unwrap_or_default() };
        // Fewer samples than before mean that the host has dropped its capture and begun a new one.
        if host.samples < before.samples {
            return Some(AttemptEvent::Lost(host.name));
        }
        if matches!(host.state(), ProfileState::Starting | ProfileState::Running) {
            let progress = CapturingHost { last_heard: Instant::now(), samples: host.samples };
            self.capturing.insert(host.name.clone(), progress);
        }
        Some(AttemptEvent::News(host, news))
    }
}

impl Drop for ProfileAttempt<'_> {
    fn drop(&mut self) {
        self.dispatcher.withdraw(self.order.instance);
    }
}
