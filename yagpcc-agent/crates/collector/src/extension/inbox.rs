//! Events on their way to the collector's thread, and the counts of what became of them.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use nix::sys::eventfd::EventFd;
use parking_lot::Mutex;
use prost::Message;
use tokio::sync::oneshot;
use yagpcc_model::{ExtensionCounts, Timestamp};
use yagpcc_proto::SetQueryReq;

use super::event::{BadEvent, Event};

const MAX_BYTES: usize = 64 << 20;
const WARN_EVERY: Duration = Duration::from_mins(1);

#[derive(Debug, thiserror::Error)]
pub enum OfferError {
    #[error(transparent)]
    Bad(#[from] BadEvent),
    #[error("the collector is too far behind to take it")]
    Full,
}

#[derive(Default)]
pub struct Delivery {
    pub events: Vec<Event>,
    /// To be dropped once the store has the events.
    pub receipts: Vec<oneshot::Sender<()>>,
    bytes: usize,
}

#[derive(Default)]
struct State {
    waiting: Delivery,
    /// The collector found something last time, and so looks again soon without being woken.
    is_watched: bool,
    counts: ExtensionCounts,
    warned: Option<Instant>,
}

pub struct Inbox {
    state: Mutex<State>,
    wake: Arc<EventFd>,
}

impl Inbox {
    pub fn new(wake: Arc<EventFd>) -> Self {
        Self { state: Mutex::default(), wake }
    }

    /// `pid` is the sender's, or 0.
    pub fn offer(
        &self,
        request: SetQueryReq,
        pid: i32,
        receipt: Option<oneshot::Sender<()>>,
    ) -> Result<(), OfferError> {
        let bytes = size_of::<Event>() + request.encoded_len();
        let event = Event::new(request, pid, Timestamp::now())
            .inspect_err(|why| self.refuse(pid, &why.to_string()))?;
        let mut state = self.state.lock();
        state.counts.messages += 1;
        if state.waiting.bytes >= MAX_BYTES {
            state.counts.dropped += 1;
            return Err(OfferError::Full);
        }
        let must_wake = !std::mem::replace(&mut state.is_watched, true) || receipt.is_some();
        state.waiting.bytes += bytes;
        state.waiting.events.push(event);
        state.waiting.receipts.extend(receipt);
        drop(state);
        if must_wake {
            // It fails only when the counter is full, which wakes the thread just as well.
            let _ = self.wake.write(1);
        }
        Ok(())
    }

    pub(super) fn skip(&self) {
        self.state.lock().counts.skipped += 1;
    }

    pub(super) fn refuse(&self, pid: i32, why: &str) {
        let mut state = self.state.lock();
        state.counts.refused += 1;
        if state.warned.is_none_or(|at| at.elapsed() > WARN_EVERY) {
            state.warned = Some(Instant::now());
            drop(state);
            tracing::warn!(
                "a message from the extension in process {pid} is refused, since {why}; for a minute, more are only counted"
            );
        }
    }

    pub(super) fn count_dropped(&self) {
        self.state.lock().counts.dropped += 1;
    }

    pub fn counts(&self) -> ExtensionCounts {
        self.state.lock().counts
    }

    pub fn is_watched(&self) -> bool {
        self.state.lock().is_watched
    }

    pub fn take(&self) -> Delivery {
        let mut state = self.state.lock();
        state.is_watched = !state.waiting.events.is_empty();
        std::mem::take(&mut state.waiting)
    }
}
