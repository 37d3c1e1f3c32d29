//! Counts the command tags of a reply that has left in several flushes.
//!
//! Flushes that hold only rows are not reported, so the messages cannot be followed from the start. A tag is
//! known by its look instead: its type, its length, a verb in capitals, and counts.

use std::sync::LazyLock;

use memchr::memmem::Finder;
use yagpcc_common::limit;

use super::{
    messages::{HEADER_BYTES, first_message, rows_in_tag},
    requests::MAX_IN_ORDER,
};

/// No tag's message is longer than this.
const MAX_TAG_BYTES: usize = 80;

/// The field of an error's message that is never translated.
const ERROR_SEVERITY: &[u8] = b"\0VERROR\0";

static TAG_START: LazyLock<Finder> = LazyLock::new(|| Finder::new(b"C\0\0\0"));

/// The command tags of a reply so far.
#[derive(Debug, Default)]
#[expect(clippy::struct_excessive_bools, reason = "they are independent facts")]
pub struct TagCounts {
    pub tags: u64,
    pub rows: u64,
    /// The first tag is that of a statement which begins a transaction.
    pub begins: bool,
    /// The tags after that one have more than one verb.
    pub is_mixed: bool,
    /// The last flush has held an error, which the server sends at once.
    pub has_error: bool,
    /// The rows in each of the first [`MAX_IN_ORDER`] tags.
    pub rows_in_order: Vec<u64>,
    /// The next tag has been reported by other means, and does not count.
    pub skips_next: bool,
    verb: Vec<u8>,
    /// The end of the last flush, in which a tag may have begun.
    carried: Vec<u8>,
}

/// The verb of a tag, such as `INSERT` in `INSERT 0 5`. `None` if the body is no tag.
fn verb_of(body: &[u8]) -> Option<&[u8]> {
    let text = body.strip_suffix(b"\0").filter(|text| text.len() < MAX_TAG_BYTES - HEADER_BYTES)?;
    let is_tag = text.first()?.is_ascii_uppercase()
        && text.iter().all(|byte| byte.is_ascii_uppercase() || byte.is_ascii_digit() || *byte == b' ');
    let verb = text.split(u8::is_ascii_digit).next()?.trim_ascii_end();
    is_tag.then_some(verb)
}

impl TagCounts {
    pub fn add_flush(&mut self, flush: &[u8]) {
        self.has_error =
            flush.len() < limit::SOCKET_BUFFER && memchr::memmem::find(flush, ERROR_SEVERITY).is_some();
        let mut bytes = std::mem::take(&mut self.carried);
        let overlap = bytes.len();
        bytes.extend_from_slice(flush);
        self.add(&bytes, overlap);
        self.carried = bytes[bytes.len().saturating_sub(MAX_TAG_BYTES)..].to_vec();
    }

    /// Adds the tags that end past the first `overlap` bytes, which belong to an earlier flush.
    pub fn add(&mut self, bytes: &[u8], overlap: usize) {
        for start in TAG_START.find_iter(bytes) {
            let Some(((_, body), rest)) = first_message(&bytes[start..]) else { continue };
            let Some(verb) = verb_of(body).filter(|_| bytes.len() - rest.len() > overlap) else { continue };
            if std::mem::take(&mut self.skips_next) {
                continue;
            }
            if self.tags == 0 && matches!(verb, b"BEGIN" | b"START TRANSACTION") {
                self.begins = true;
            } else if self.verb.is_empty() {
                self.verb = verb.to_vec();
            } else {
                self.is_mixed |= self.verb != verb;
            }
            if self.rows_in_order.len() < MAX_IN_ORDER {
                self.rows_in_order.push(rows_in_tag(body));
            }
            self.tags += 1;
            self.rows = self.rows.saturating_add(rows_in_tag(body));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_tag_counts_once_wherever_the_flushes_end() {
        let reply = [&b"C\0\0\0\x0aBEGIN\0"[..], &b"2\0\0\0\x04C\0\0\0\x0fINSERT 0 3\0".repeat(9)].concat();
        for flush in 1..reply.len() {
            let mut counts = TagCounts::default();
            reply.chunks(flush).for_each(|part| counts.add_flush(part));
            assert_eq!((counts.tags, counts.rows, counts.begins, counts.is_mixed), (10, 27, true, false));
        }
    }

    #[test]
    fn a_row_that_opens_like_a_tag_is_none() {
        let mut counts = TagCounts::default();
        counts.add_flush(b"D\0\0\0\x14\0\x02\0\0\0\x01C\0\0\0\x06ab\0\0\0\0");
        assert_eq!(counts.tags, 0);
    }
}
