//! The spans that wait for the receiver, in bounded memory.

use std::sync::Arc;

use opentelemetry::{Array, KeyValue, StringValue, Value};
use opentelemetry_sdk::trace::SpanData;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};

/// The memory that queued spans may take, with those that are being sent.
pub const MAX_QUEUED_BYTES: usize = 32 << 20;
/// A batch ends once it has this size in memory, which is well below the 4 MiB that a gRPC server takes by default.
pub const MAX_BATCH_BYTES: usize = 1 << 20;

/// A span, with a permit for each of its bytes.
struct QueuedSpan {
    span: SpanData,
    room: OwnedSemaphorePermit,
}

/// The spans of one request.
pub struct Batch {
    pub spans: Vec<SpanData>,
    /// Their room in the queue, which is free again once this is dropped.
    pub room: OwnedSemaphorePermit,
}

pub struct QueueWriter {
    sender: mpsc::UnboundedSender<QueuedSpan>,
    room: Arc<Semaphore>,
}

pub struct QueueReader(mpsc::UnboundedReceiver<QueuedSpan>);

pub fn queue() -> (QueueWriter, QueueReader) {
    let (sender, receiver) = mpsc::unbounded_channel();
    (QueueWriter { sender, room: Arc::new(Semaphore::new(MAX_QUEUED_BYTES)) }, QueueReader(receiver))
}

/// The memory that a span takes. Texts that spans share count for each, as they do in a request.
fn bytes_of(span: &SpanData) -> usize {
    let value_bytes = |attribute: &KeyValue| match &attribute.value {
        Value::String(text) => text.as_str().len(),
        Value::Array(Array::String(items)) => {
            items.iter().map(|item| size_of::<StringValue>() + item.as_str().len()).sum()
        }
        _ => 0,
    };
    size_of::<QueuedSpan>()
        + span.name.len()
        + span.attributes.capacity() * size_of::<KeyValue>()
        + span.attributes.iter().map(value_bytes).sum::<usize>()
}

impl QueueWriter {
    /// Adds a span, and returns whether there was room for it.
    pub fn push(&self, mut span: SpanData) -> bool {
        span.attributes.shrink_to_fit();
        let bytes = u32::try_from(bytes_of(&span)).unwrap_or(u32::MAX);
        let Ok(room) = Arc::clone(&self.room).try_acquire_many_owned(bytes) else { return false };
        self.sender.send(QueuedSpan { span, room }).is_ok()
    }
}

impl QueueReader {
    /// Waits for spans, and takes the oldest. It returns `None` once the writer is gone and nothing is left.
    pub async fn next_batch(&mut self) -> Option<Batch> {
        let first = self.0.recv().await?;
        let mut batch = Batch { spans: vec![first.span], room: first.room };
        while batch.room.num_permits() < MAX_BATCH_BYTES
            && let Ok(next) = self.0.try_recv()
        {
            batch.spans.push(next.span);
            batch.room.merge(next.room);
        }
        Some(batch)
    }
}
