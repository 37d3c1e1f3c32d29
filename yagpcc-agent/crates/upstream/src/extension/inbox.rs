//! Messages on their way to the collector's thread, and the counts of what became of them.

use std::{
    sync::OnceLock,
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use prost::Message;
use tokio::sync::oneshot;
use yagpcc_collector::Waker;
use yagpcc_model::{ExtensionCounts, Timestamp};
use yagpcc_proto::SetQueryReq;

use super::{
    frames::{self, Frame, FrameError},
    message::{BadMessage, ExtensionMessage},
};

const MAX_WAITING_BYTES: usize = 64 << 20;
const WARN_EVERY: Duration = Duration::from_mins(1);

#[derive(Debug, thiserror::Error)]
pub enum OfferError {
    #[error(transparent)]
    Bad(#[from] BadMessage),
    #[error("the collector is too far behind to take it")]
    Full,
}

/// The messages that the collector fetches at once.
#[derive(Default)]
pub struct Delivery {
    pub messages: Vec<ExtensionMessage>,
    /// The senders that wait for the store to have their messages. Dropping these tells them.
    pub receipts: Vec<oneshot::Sender<()>>,
    bytes: usize,
}

#[derive(Default)]
struct InboxState {
    waiting: Delivery,
    /// The collector found something last time, and so looks again soon without being woken.
    is_polled: bool,
    counts: ExtensionCounts,
    warned: Option<Instant>,
}

/// The queue between the threads that receive messages and the collector.
#[derive(Default)]
pub struct Inbox {
    state: Mutex<InboxState>,
    /// It is set when the collector starts.
    waker: OnceLock<Waker>,
}

impl Inbox {
    pub(super) fn set_waker(&self, waker: Waker) {
        self.waker.get_or_init(|| waker);
    }

    /// Queues a message. `pid` is the sender's, or 0, and `receipt` is dropped once the store has the
    /// message.
    pub(crate) fn offer(
        &self,
        request: SetQueryReq,
        pid: i32,
        receipt: Option<oneshot::Sender<()>>,
    ) -> Result<(), OfferError> {
        let bytes = size_of::<ExtensionMessage>() + request.encoded_len();
        let message = ExtensionMessage::new(request, pid, Timestamp::now())
            .inspect_err(|why| self.refuse(pid, &why.to_string()))?;
        let mut state = self.state.lock();
        state.counts.messages += 1;
        if state.waiting.bytes >= MAX_WAITING_BYTES {
            state.counts.dropped += 1;
            return Err(OfferError::Full);
        }
        let must_wake = !state.is_polled || receipt.is_some();
        state.is_polled = true;
        state.waiting.bytes += bytes;
        state.waiting.messages.push(message);
        state.waiting.receipts.extend(receipt);
        drop(state);
        if must_wake && let Some(wake) = self.waker.get() {
            wake();
        }
        Ok(())
    }

    /// Queues the whole frames at the start of `bytes`, which the process `pid` has sent, and returns how
    /// many bytes they took. It stops at the first that is malformed or over `max_size`.
    pub fn offer_frames(&self, bytes: &[u8], max_size: usize, pid: i32) -> Result<usize, FrameError> {
        let mut consumed = 0;
        while let Some((frame, size)) = frames::first(&bytes[consumed..], max_size)? {
            consumed += size;
            match frame {
                // A message that is not accepted has been counted.
                Frame::Message(request) => _ = self.offer(*request, pid, None),
                Frame::Skipped => self.state.lock().counts.skipped += 1,
            }
        }
        Ok(consumed)
    }

    /// Counts a message that makes no sense, and warns of it now and then.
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

    pub(super) fn is_polled(&self) -> bool {
        self.state.lock().is_polled
    }

    pub(super) fn drain(&self) -> Delivery {
        let mut state = self.state.lock();
        state.is_polled = !state.waiting.messages.is_empty();
        std::mem::take(&mut state.waiting)
    }
}
