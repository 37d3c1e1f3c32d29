//! Sets a statement apart from the comments around it, and remembers which of those hold no credential.
//!
//! A tagging library adds the same few comments to every statement, often with a trace's id that makes each text
//! unique. Apart, both the statement and the comment repeat, and neither has to be searched again.

use foldhash::HashMap;
use memchr::{memchr, memchr2, memmem};
use xxhash_rust::xxh3::xxh3_128;

use super::{
    comments::{may_have_tags, tags_of_comments, unmasked_tags},
    ending::TextEnding,
    lexer::{Backslash, Token, tokens},
    secrets,
};
use crate::Tags;

/// The cache starts over when it passes this size.
const MAX_CACHE_BYTES: usize = 512 << 10;
/// What an entry is reckoned to take, apart from its tags.
const BYTES_PER_ENTRY: usize = 64;
/// The shortest run of hexadecimal digits and hyphens that is taken for an id.
const MIN_ID_BYTES: usize = 32;

/// A statement without comments, and those that stood before and after it. One of them may be empty.
pub struct Commented<'a> {
    pub leading: &'a str,
    pub statement: &'a str,
    pub trailing: &'a str,
}

impl<'a> Commented<'a> {
    /// Splits a whole text, if it has a comment at either end and that can be told without the lexer.
    #[inline]
    pub fn split(sql: &'a str) -> Option<Self> {
        let trimmed = sql.trim_ascii_end();
        let trimmed = trimmed.strip_suffix(';').map_or(trimmed, str::trim_ascii_end);
        if trimmed.ends_with("*/") {
            Self::split_at_comments(trimmed)
        } else if sql.starts_with("/*") {
            Self::split_at_comments(sql)
        } else {
            None
        }
    }

    fn split_at_comments(sql: &'a str) -> Option<Self> {
        let leading_len = match sql.strip_prefix("/*") {
            Some(content) => memmem::find(content.as_bytes(), b"*/")? + 4,
            None => 0,
        };
        let (leading, rest) = sql.split_at(leading_len);
        let trailing_start = match rest.strip_suffix("*/") {
            Some(start) => {
                memchr::memrchr_iter(b'*', start.as_bytes()).find(|&at| start[..at].ends_with('/'))? - 1
            }
            None => rest.len(),
        };
        let (statement, trailing) = rest.split_at(trailing_start);
        let is_certain = !may_have_tags(statement) && (trailing.is_empty() || surely_ends_in_code(statement));
        is_certain.then_some(Self { leading, statement, trailing })
    }
}

/// Whether a text without `/*` surely ends outside any string, quoted name or comment.
fn surely_ends_in_code(sql: &str) -> bool {
    let mut rest = sql.as_bytes();
    let is_doubtful = |at: usize| match &rest[at..] {
        [b'-', b'-', ..] | [b'\\', ..] => true,
        [b'$', after @ ..] => !after.first().is_some_and(u8::is_ascii_digit),
        _ => false,
    };
    if memchr::memchr3_iter(b'-', b'\\', b'$', rest).any(is_doubtful) {
        return false;
    }
    while let Some(opening) = memchr2(b'\'', b'"', rest) {
        let quoted = &rest[opening + 1..];
        let Some(length) = memchr(rest[opening], quoted) else { return false };
        rest = &quoted[length + 1..];
    }
    true
}

/// The comments that are known to hold no credential.
#[derive(Default)]
pub struct CommentCache {
    /// The tags by the hash of their comment. A comment with ids is entered without them, and has `None`.
    harmless: HashMap<u128, Option<Tags>>,
    buffer: Vec<u8>,
    bytes: usize,
}

impl CommentCache {
    /// The tags of what [`Commented`] took for a comment. `None` if it is not just one, or has something to mask.
    pub fn tags(&mut self, comment: &str) -> Option<Tags> {
        if comment.is_empty() {
            return Some(Tags::default());
        }
        let exact = xxh3_128(comment.as_bytes());
        if let Some(Some(tags)) = self.harmless.get(&exact) {
            return Some(tags.clone());
        }
        let without_ids = self.hash_without_ids(comment);
        let tags = unmasked_tags(comment);
        if without_ids.is_some_and(|hash| self.harmless.contains_key(&hash)) {
            return Some(tags);
        }
        if !is_harmless(comment, &tags) {
            return None;
        }
        if self.bytes > MAX_CACHE_BYTES {
            self.harmless.clear();
            self.bytes = 0;
        }
        let kept = without_ids.is_none().then(|| tags.clone());
        self.bytes += BYTES_PER_ENTRY + kept.as_ref().map_or(0, Tags::bytes);
        self.harmless.insert(without_ids.unwrap_or(exact), kept);
        Some(tags)
    }

    /// The hash of a comment with zeros for its ids, if it has any. An id is all of a tag's value.
    fn hash_without_ids(&mut self, comment: &str) -> Option<u128> {
        let bytes = comment.as_bytes();
        self.buffer.clear();
        for separator in memchr::memchr2_iter(b'\'', b':', bytes) {
            let start = separator + 1;
            let length =
                bytes[start..].iter().take_while(|&&byte| byte.is_ascii_hexdigit() || byte == b'-').count();
            if length >= MIN_ID_BYTES && matches!(bytes.get(start + length), Some(b'\'' | b',' | b'*' | b' '))
            {
                if self.buffer.is_empty() {
                    self.buffer.extend_from_slice(bytes);
                }
                self.buffer[start..start + length].fill(b'0');
            }
        }
        (!self.buffer.is_empty()).then(|| xxh3_128(&self.buffer))
    }
}

/// Whether a text is one whole comment, and masking takes nothing out of it or out of its tags.
fn is_harmless(comment: &str, tags: &Tags) -> bool {
    let is_whole = |token: Token| token.text == comment && !token.is_unterminated(Backslash::Plain);
    tokens(comment, Backslash::Plain).next().is_some_and(is_whole)
        && (!secrets::is_suspect(comment) || secrets::find(comment, TextEnding::Whole).is_empty())
        && tags_of_comments([comment].into_iter()) == *tags
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ids_take_no_room_and_other_values_a_bounded_amount() {
        let mut cache = CommentCache::default();
        for request in 1..100_u128 {
            let id = format!("00-{:032x}-{:016x}-01", request.wrapping_mul(u128::MAX / 97), request);
            let tags = cache.tags(&format!("/*route='%2Fa',traceparent='{id}'*/")).unwrap();
            assert_eq!((tags.get("route"), tags.get("traceparent")), (Some("/a"), Some(&*id)));
        }
        assert_eq!(cache.harmless.len(), 1);
        for user in 0..10_000 {
            cache.tags(&format!("/*user:{user}*/")).unwrap();
        }
        assert!(cache.harmless.len() < 5_000, "{}", cache.harmless.len());
    }
}
