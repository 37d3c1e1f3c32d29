//! Cuts a request that arrives in several receives into messages, in bounded memory.

use yagpcc_common::limit;

use super::messages::{HEADER_BYTES, PARSE, QUERY, REQUEST_TYPES};

/// Of a message that holds no statement, only the names at its start are of use.
const MAX_NAMES_BYTES: usize = 256;
/// `CopyData`, `CopyDone` and `CopyFail`.
const COPY_TYPES: &[u8] = b"dcf";

/// The state between two receives. A message can begin in one and end in a later one.
#[derive(Debug, Default)]
pub struct MessageStream {
    /// The start of the message that is under way.
    partial: Vec<u8>,
    /// How many bytes of the last message are still to come, past the part that was of use.
    skipping: usize,
    /// Some bytes were no message, so nothing after them can be trusted.
    is_broken: bool,
}

impl MessageStream {
    /// Whether every byte so far has belonged to a message, and the last of those is whole.
    pub const fn is_at_boundary(&self) -> bool {
        !self.is_broken && self.partial.is_empty() && self.skipping == 0
    }

    pub const fn mark_broken(&mut self) {
        self.is_broken = true;
    }

    /// Calls `on_message` with the type and the body of each message. A long body is cut.
    pub fn feed(&mut self, mut bytes: &[u8], mut on_message: impl FnMut(u8, &[u8])) {
        while !self.is_broken {
            let skipped = self.skipping.min(bytes.len());
            self.skipping -= skipped;
            bytes = &bytes[skipped..];
            if !self.fill_to(HEADER_BYTES, &mut bytes) {
                return;
            }
            let Some(&[kind, length @ ..]) = self.partial.first_chunk::<HEADER_BYTES>() else { return };
            let is_known = REQUEST_TYPES.contains(&kind) || COPY_TYPES.contains(&kind);
            let body_len = (u32::from_be_bytes(length) as usize).checked_sub(4).filter(|_| is_known);
            let Some(body_len) = body_len else { return self.mark_broken() };
            let max_text = if matches!(kind, PARSE | QUERY) { limit::TEXT } else { 0 };
            let kept = body_len.min(MAX_NAMES_BYTES + max_text);
            if !self.fill_to(HEADER_BYTES + kept, &mut bytes) {
                return;
            }
            on_message(kind, &self.partial[HEADER_BYTES..]);
            self.partial.clear();
            self.skipping = body_len - kept;
        }
    }

    /// Moves bytes into `partial` until it has `len`, and says whether there were enough.
    fn fill_to(&mut self, len: usize, bytes: &mut &[u8]) -> bool {
        let (taken, rest) = bytes.split_at(len.saturating_sub(self.partial.len()).min(bytes.len()));
        self.partial.extend_from_slice(taken);
        *bytes = rest;
        self.partial.len() >= len
    }
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*, sample::select, test_runner::RngSeed};

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn the_messages_are_the_same_wherever_the_receives_end(
            messages in vec((select(REQUEST_TYPES), 0..600_usize), 0..20),
            receive in 1..700_usize,
        ) {
            let mut bytes = Vec::new();
            for &(kind, len) in &messages {
                bytes.push(kind);
                bytes.extend(u32::try_from(len + 4).unwrap().to_be_bytes());
                bytes.extend(std::iter::repeat_n(b'S', len));
            }
            let mut stream = MessageStream::default();
            let mut found = Vec::new();
            for part in bytes.chunks(receive) {
                stream.feed(part, |kind, body| found.push((kind, body.len())));
            }
            let kept = |&(kind, len): &(u8, usize)| match kind {
                PARSE | QUERY => (kind, len),
                _ => (kind, len.min(MAX_NAMES_BYTES)),
            };
            prop_assert_eq!(found, messages.iter().map(kept).collect::<Vec<_>>());
            prop_assert!(stream.is_at_boundary());
        }
    }

    #[test]
    fn bytes_that_are_no_message_break_the_stream() {
        for bytes in [&b"?\0\0\0\x04S\0\0\0\x04"[..], b"S\0\0\0\x03S\0\0\0\x04"] {
            let mut stream = MessageStream::default();
            stream.feed(bytes, |kind, _| panic!("found a message of type {kind}"));
            assert!(!stream.is_at_boundary());
        }
    }
}
