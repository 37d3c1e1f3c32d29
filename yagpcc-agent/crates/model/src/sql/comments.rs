//! Reads tags from a statement's comments, in the forms that sqlcommenter and marginalia write.

use std::borrow::Cow;

use percent_encoding::percent_decode_str;

use super::{
    ending::TextEnding,
    lexer::{Backslash, TokenKind, tokens},
    secrets::{STARS, first_secret_in_text, mask_tag},
};
use crate::tags::{MAX_TAGS, Tags};

/// The longest key. A comment with a longer one is taken for prose.
const MAX_KEY_BYTES: usize = 64;
/// The length to which a value is cut.
const MAX_VALUE_BYTES: usize = 128;

/// Keys that begin a remark, as in `/*TODO:index*/`.
const REMARKS: [&str; 6] = ["fixme", "hack", "note", "todo", "warning", "xxx"];

/// A tag as it was written, with any escapes decoded.
type Pair<'a> = (Cow<'a, str>, Cow<'a, str>);

/// Whether a text may have a comment with tags. Most do not, and this is all that they cost.
#[inline]
pub fn may_have_tags(sql: &str) -> bool {
    let bytes = sql.as_bytes();
    memchr::memchr_iter(b'*', bytes).any(|at| bytes[..at].ends_with(b"/"))
}

/// The tags in the comments of `sql`, with their credentials masked. Of two values for a key, the first counts.
pub fn read_tags(sql: &str, ending: TextEnding) -> Tags {
    if !may_have_tags(sql) {
        return Tags::default();
    }
    let comments =
        tokens(sql, Backslash::infer(sql, ending)).filter(|token| token.kind == TokenKind::Comment);
    tags_of_comments(comments.map(|comment| comment.text))
}

/// The tags in some comments, each of which is given with its delimiters. Their credentials are masked.
pub fn tags_of_comments<'a>(comments: impl Iterator<Item = &'a str>) -> Tags {
    let pairs = comments.filter_map(content).filter_map(masked_pairs).flatten();
    bounded(pairs)
}

/// The tags of one comment as they are written, which is quicker for one that is known to have no credential.
pub fn unmasked_tags(comment: &str) -> Tags {
    content(comment).and_then(pairs).map(|pairs| bounded(pairs.into_iter())).unwrap_or_default()
}

/// The first tags that have a value, with those values cut short and put on one line.
fn bounded<'a>(pairs: impl Iterator<Item = Pair<'a>>) -> Tags {
    let tags = pairs.filter(|(_, value)| !value.is_empty()).take(MAX_TAGS).map(|(key, value)| {
        let value = &value[..value.floor_char_boundary(MAX_VALUE_BYTES)];
        (printable(&key), printable(value))
    });
    tags.collect()
}

fn printable(text: &str) -> String {
    let is_plain = text.bytes().fold(true, |is_plain, byte| is_plain & matches!(byte, b' '..=b'~'));
    if is_plain { text.to_owned() } else { text.replace(char::is_control, " ") }
}

/// What is inside a `/* */` comment that is closed and holds no other.
fn content(comment: &str) -> Option<&str> {
    let content = comment.strip_prefix("/*")?.strip_suffix("*/")?.trim_ascii();
    (!may_have_tags(content)).then_some(content)
}

fn is_sqlcommenter(content: &str) -> bool {
    content.bytes().find(|byte| matches!(byte, b'=' | b':')) == Some(b'=')
}

/// The tags of a comment that holds nothing else.
fn pairs(content: &str) -> Option<Vec<Pair<'_>>> {
    if is_sqlcommenter(content) { sqlcommenter_pairs(content) } else { marginalia_pairs(content) }
}

fn masked_pairs(content: &str) -> Option<Vec<Pair<'_>>> {
    let mut pairs = pairs(content)?;
    // Marginalia escapes nothing, so what looks like a later tag can be the rest of a credential.
    if !is_sqlcommenter(content)
        && let Some(secret) = first_secret_in_text(content)
    {
        pairs = marginalia_pairs(&content[..secret])?;
        pairs.last_mut()?.1.to_mut().push_str(STARS);
    }
    pairs.truncate(MAX_TAGS);
    for (key, value) in &mut pairs {
        *value = mask_tag(key, std::mem::take(value).into_owned()).into();
    }
    Some(pairs)
}

/// Reads `key='value',key='value'`. Both parts are URL-encoded, and a quote has a backslash before it.
fn sqlcommenter_pairs(content: &str) -> Option<Vec<Pair<'_>>> {
    let mut pairs = Vec::new();
    let mut rest = content;
    loop {
        let (key, after_key) = rest.split_once('=')?;
        let (value, after_value) = match after_key.strip_prefix('\'') {
            Some(quoted) => split_at_closing_quote(quoted)?,
            // The library for Python writes numbers and booleans without quotes.
            None => split_bare_value(after_key)?,
        };
        if !is_key(key) {
            return None;
        }
        pairs.push((decode(key), decode(value)));
        if after_value.is_empty() {
            // Without any quotes, it is as likely a condition that somebody has commented out.
            return content.contains('\'').then_some(pairs);
        }
        rest = after_value.strip_prefix(',')?.trim_start();
    }
}

/// What comes before the first quote that is not escaped, and what comes after that quote.
fn split_at_closing_quote(quoted: &str) -> Option<(&str, &str)> {
    let mut quotes = memchr::memchr_iter(b'\'', quoted.as_bytes());
    let end = quotes.find(|&at| !quoted[..at].ends_with('\\'))?;
    Some((&quoted[..end], &quoted[end + 1..]))
}

/// A value without quotes at the start of `rest`, and what comes after it.
fn split_bare_value(rest: &str) -> Option<(&str, &str)> {
    let (value, after) = rest.split_at(rest.find(',').unwrap_or(rest.len()));
    value.bytes().all(|byte| byte.is_ascii_alphanumeric() || b".-_".contains(&byte)).then_some((value, after))
}

/// Undoes sqlcommenter's escapes.
fn decode(written: &str) -> Cow<'_, str> {
    if memchr::memchr2(b'%', b'\\', written.as_bytes()).is_none() {
        return written.into();
    }
    // The library for Python doubles each percent sign, and a statement without parameters reaches the server so.
    let mut encoded = Cow::Borrowed(written);
    for (escaped, plain) in [("\\'", "'"), ("%%", "%")] {
        if encoded.contains(escaped) {
            encoded = encoded.replace(escaped, plain).into();
        }
    }
    percent_decode_str(&encoded).decode_utf8_lossy().into_owned().into()
}

/// Reads `key:value,key:value`. Nothing is escaped, so a comma that no key follows belongs to the value.
fn marginalia_pairs(content: &str) -> Option<Vec<Pair<'_>>> {
    let mut pairs: Vec<Pair> = Vec::new();
    for piece in content.split(',') {
        // A space after the colon is prose, a second colon is a cast, and two slashes are a URL.
        let is_value = |value: &str| !value.starts_with([' ', ':', '=']) && !value.starts_with("//");
        match piece.trim_start().split_once(':') {
            Some((key, value)) if is_key(key) && is_value(value) => pairs.push((key.into(), value.into())),
            _ => pairs.last_mut()?.1.to_mut().extend([",", piece]),
        }
    }
    let is_remark = REMARKS.iter().any(|remark| pairs[0].0.eq_ignore_ascii_case(remark));
    if is_remark || content.contains('\n') { None } else { Some(pairs) }
}

fn is_key(key: &str) -> bool {
    key.len() <= MAX_KEY_BYTES
        && key.starts_with(|first: char| first.is_ascii_alphabetic() || matches!(first, '_' | '%'))
        && key.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-.%".contains(&byte))
}
