//! One attempt at a profile. It coordinates the hosts' captures, and knows nothing of retries.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use tokio::{sync::mpsc, time::sleep};
use yagpcc_proto::{
    cluster::v1::{CaptureNews, CaptureOrder, Session},
    ext::v1::{ProfileHost, ProfileState},
};

use super::board::{Board, NEWS_EVERY, Posting};

const SILENT_FOR: Duration = Duration::from_secs(5);
/// A host can keep answering while its capture is stuck.
const FINISH_WITHIN: Duration = Duration::from_secs(20);

pub enum Event {
    News(ProfileHost, CaptureNews),
    /// The host has stopped answering, for good or for long enough to lose what it had.
    Lost(String),
}

/// Dropping it cancels whatever still runs.
pub struct Instance<'a> {
    board: &'a Board,
    order: CaptureOrder,
    /// The hosts that have not ended, with when each was last heard from and its samples then.
    waiting: BTreeMap<String, (Instant, u64)>,
    finishing_since: Option<Instant>,
    sender: mpsc::UnboundedSender<(String, CaptureNews)>,
    news: mpsc::UnboundedReceiver<(String, CaptureNews)>,
}

impl<'a> Instance<'a> {
    pub fn new(board: &'a Board, order: CaptureOrder, hosts: impl Iterator<Item = String>) -> Self {
        let (sender, news) = mpsc::unbounded_channel();
        Self {
            board,
            order,
            waiting: hosts.map(|host| (host, (Instant::now(), 0))).collect(),
            finishing_since: None,
            sender,
            news,
        }
    }

    pub fn is_over(&self) -> bool {
        self.waiting.is_empty()
    }

    /// Gives the hosts their orders, and returns what has happened a moment later.
    pub async fn step(&mut self, sessions: &[Session], finish: bool) -> Vec<Event> {
        self.finishing_since = self.finishing_since.or(finish.then(Instant::now));
        (self.order.sessions, self.order.finish) = (sessions.into(), self.finishing_since.is_some());
        self.board.post(Posting {
            order: self.order.clone(),
            hosts: self.waiting.keys().cloned().collect(),
            news: self.sender.clone(),
        });
        sleep(NEWS_EVERY / 2).await;

        let mut events = Vec::new();
        while let Ok((name, mut news)) = self.news.try_recv() {
            if let Some((_, samples)) = self.waiting.remove(&name) {
                let host = ProfileHost { name, ..news.host.take().unwrap_or_default() };
                if host.samples < samples {
                    events.push(Event::Lost(host.name));
                    continue;
                }
                if matches!(host.state(), ProfileState::Starting | ProfileState::Running) {
                    self.waiting.insert(host.name.clone(), (Instant::now(), host.samples));
                }
                events.push(Event::News(host, news));
            }
        }
        let is_late = self.finishing_since.is_some_and(|since| since.elapsed() > FINISH_WITHIN);
        events.extend(
            self.waiting
                .extract_if(.., |_, (heard, _)| is_late || heard.elapsed() > SILENT_FOR)
                .map(|(host, _)| Event::Lost(host)),
        );
        events
    }
}

impl Drop for Instance<'_> {
    fn drop(&mut self) {
        self.board.withdraw(self.order.instance);
    }
}
