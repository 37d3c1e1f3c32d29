//! Keeps a reply within the size that clients accept.

use prost::Message;

/// gRPC clients refuse a larger message by default.
pub const MAX_REPLY_BYTES: usize = 4 << 20;

/// Leaves room for the rest of a reply.
const MAX_LIST_BYTES: usize = MAX_REPLY_BYTES - (256 << 10);

/// As many messages as fit in a reply.
pub struct FittedList<M> {
    pub messages: Vec<M>,
    /// Whether there were more.
    pub is_truncated: bool,
}

pub fn fit_in_reply<M: Message>(all: impl Iterator<Item = M>) -> FittedList<M> {
    fit_with_overhead(all, 0)
}

/// Like [`fit_in_reply`], for messages that each add `overhead_bytes` elsewhere in the reply.
pub fn fit_with_overhead<M: Message>(all: impl Iterator<Item = M>, overhead_bytes: usize) -> FittedList<M> {
    let mut messages = Vec::new();
    let mut bytes = 0;
    for message in all {
        let length = message.encoded_len();
        bytes += 1 + prost::length_delimiter_len(length) + length + overhead_bytes;
        if bytes >= MAX_LIST_BYTES {
            return FittedList { messages, is_truncated: true };
        }
        messages.push(message);
    }
    FittedList { messages, is_truncated: false }
}
