//! Hides credentials in error messages, which quote them in any way or in none.

use std::{
    borrow::Cow,
    ops::Range,
    sync::{Arc, LazyLock},
};

use regex::bytes::Regex;
use xxhash_rust::xxh3::xxh3_64;

use super::{
    STARS, find_in_sql, is_among, is_suspect,
    literal::without_escapes,
    pattern,
    statement::fill_placeholders,
    text::{self, Usage},
};
use crate::sql::Ending;

/// Shorter words of a secret are common in any message, and tell little.
const MIN_WORD_BYTES: usize = 3;

/// A connection string has these beside its secret, and the messages about it need them.
const CONNECTION_WORDS: &str = "dbname host password port user";

/// The hashes of the words that masking took out of a statement. They are never served or stored.
#[derive(Clone, Default)]
pub struct HiddenWords(Option<Arc<[u64]>>);

impl std::fmt::Debug for HiddenWords {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("HiddenWords").finish_non_exhaustive()
    }
}

fn words(text: &str) -> impl Iterator<Item = &str> {
    text.split(|character: char| !character.is_alphanumeric())
}

/// The server folds the case of a name before it complains of it.
fn hash(word: &str) -> u64 {
    xxh3_64(word.to_ascii_lowercase().as_bytes())
}

impl HiddenWords {
    #[inline]
    pub(in crate::sql) fn of(sql: &str, secrets: &[Range<usize>]) -> Self {
        if secrets.is_empty() {
            return Self::default();
        }
        let mut hashes = Vec::new();
        for secret in secrets {
            let written = &sql[secret.clone()];
            let decoded = without_escapes(written);
            let telling = words(written)
                .chain(words(&decoded))
                .filter(|word| word.len() >= MIN_WORD_BYTES && !is_among(word, CONNECTION_WORDS));
            hashes.extend(telling.map(hash));
        }
        Self::from_hashes(hashes)
    }

    fn from_hashes(mut hashes: Vec<u64>) -> Self {
        hashes.sort_unstable();
        hashes.dedup();
        Self(Some(hashes.into()))
    }

    /// Whether anything was taken out, even if it had no word worth keeping.
    pub const fn has_secrets(&self) -> bool {
        self.0.is_some()
    }

    #[must_use]
    pub fn union(&self, other: &Self) -> Self {
        let (Some(own), Some(others)) = (&self.0, &other.0) else {
            return Self(self.0.clone().or_else(|| other.0.clone()));
        };
        Self::from_hashes([&own[..], &others[..]].concat())
    }

    /// The memory that they take.
    pub fn bytes(&self) -> usize {
        self.0.as_deref().map_or(0, size_of_val)
    }

    fn remove_from(&self, message: &str) -> String {
        let Some(hashes) = &self.0 else { return message.into() };
        let mut masked = String::new();
        for piece in message.split_inclusive(|character: char| !character.is_alphanumeric()) {
            let word = words(piece).next().unwrap_or_default();
            let is_hidden = hashes.binary_search(&hash(word)).is_ok();
            masked.extend([if is_hidden { STARS } else { word }, &piece[word.len()..]]);
        }
        masked
    }
}

/// What becomes of the part of a message that is in double quotes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Quotes {
    Keep,
    Hide,
}

/// What lies between a message's first double quote and its last. The server does not escape them.
pub fn quoted_part(message: &str) -> Option<Range<usize>> {
    let start = message.find('"')? + 1;
    Some(start..message[start..].rfind('"').map_or(message.len(), |length| start + length))
}

/// Whether a message quotes a value, and the statement has a parameter where a credential goes.
pub fn may_quote_secret_parameter(sql: &str, message: &str) -> bool {
    let quotes_value = message.contains(": \"") || message.starts_with("value \"");
    quotes_value
        && sql.contains('$')
        && is_suspect(sql)
        && !find_in_sql(&fill_placeholders(sql), Ending::Cut, 0).is_empty()
}

/// A message without the `hidden` words, and without anything from its first credential on.
pub fn mask_message<'a>(message: &'a str, quotes: Quotes, hidden: &HiddenWords) -> Cow<'a, str> {
    // Greenplum ends a relayed message with where it came from.
    static ORIGIN: LazyLock<Regex> = LazyLock::new(|| {
        pattern(r" +\((seg-?[0-9]+|entry db)( slice[0-9]+)? [\w.:-]+ pid=[0-9]+\)( \(\w+\.\w+:[0-9]+\))?$")
    });
    let origin = ORIGIN.find(message.as_bytes()).map_or(message.len(), |found| found.start());
    let (body, origin) = message.split_at(origin);

    // The search comes first, since each of the other two can take away the name by which it goes.
    let secret = first_secret(body);
    let mut masked = body[..secret.unwrap_or(body.len())].to_owned();
    if quotes == Quotes::Hide
        && let Some(quoted) = quoted_part(body)
        && quoted.start <= masked.len()
    {
        let ends_inside = secret.is_some_and(|start| start <= quoted.end);
        if ends_inside {
            masked.truncate(quoted.start);
            return finish(message, &(hidden.remove_from(&masked) + STARS + "\""), origin);
        }
        masked.replace_range(quoted, STARS);
    }
    masked = hidden.remove_from(&masked);
    if secret.is_some() {
        masked += STARS;
    }
    finish(message, &masked, origin)
}

fn finish<'a>(message: &'a str, masked: &str, origin: &str) -> Cow<'a, str> {
    let masked = [masked, origin].concat();
    if masked == message { message.into() } else { masked.into() }
}

/// A short text that a client chose, such as its application name, without anything from its first credential on.
pub fn mask_label(label: String) -> String {
    // The server cuts a name to this length.
    const MAX_NAME_BYTES: usize = 63;
    if !is_suspect(&label) {
        return label;
    }
    let ending = if label.len() >= MAX_NAME_BYTES { Ending::Cut } else { Ending::Whole };
    match text::find(&label, Usage::Data, ending) {
        Some(start) => [&label[..start], STARS].concat(),
        None => label,
    }
}

/// A message can relay a command, a URL or SQL.
fn first_secret(message: &str) -> Option<usize> {
    if !is_suspect(message) {
        return None;
    }
    let in_sql = |part: Range<usize>| {
        let secrets = find_in_sql(&message[part.clone()], Ending::Whole, 0);
        secrets.iter().map(|secret| part.start + secret.start).min()
    };
    let starts = [
        text::find(message, Usage::Data, Ending::Whole),
        in_sql(0..message.len()),
        quoted_part(message).and_then(in_sql),
    ];
    starts.into_iter().flatten().min()
}
