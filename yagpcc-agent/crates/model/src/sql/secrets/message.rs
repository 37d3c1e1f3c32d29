//! Hides credentials in error messages, which quote them in any way or in none.

use std::{borrow::Cow, ops::Range, sync::LazyLock};

use regex::bytes::Regex;

use super::{
    hidden_words::HiddenWords,
    hint::is_suspect,
    mask::STARS,
    matching::pattern,
    names::{Secrecy, secrecy},
    statement::{fill_placeholders, find_in_sql},
    text::{self, TextUsage},
};
use crate::sql::ending::TextEnding;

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
    quotes_value && has_secret_parameter(sql)
}

/// Whether a statement may have a parameter where a credential goes.
pub fn has_secret_parameter(sql: &str) -> bool {
    sql.contains('$')
        && is_suspect(sql)
        && !find_in_sql(&fill_placeholders(sql), TextEnding::Cut, 0).is_empty()
}

/// A message without the `hidden` words, and without anything from its first credential on.
pub fn mask_message<'a>(message: &'a str, quotes: Quotes, hidden: &HiddenWords) -> Cow<'a, str> {
    // Greenplum ends a relayed message with where it came from.
    static ORIGIN: LazyLock<Regex> = LazyLock::new(|| {
        pattern(r" +\((seg-?[0-9]+|entry db)( slice[0-9]+)? [\w.:-]+ pid=[0-9]+\)( \(\w+\.\w+:[0-9]+\))?$")
    });
    let origin = ORIGIN.find(message.as_bytes()).map_or(message.len(), |found| found.start());
    let (body, origin) = message.split_at(origin);

    // The search comes first, since hiding quotes or words can take away the name by which it goes.
    let secret = first_secret(body);
    let mut masked = body[..secret.unwrap_or(body.len())].to_owned();
    if quotes == Quotes::Hide
        && let Some(quoted) = quoted_part(body)
        && quoted.start <= masked.len()
    {
        let ends_inside = secret.is_some_and(|start| start <= quoted.end);
        if ends_inside {
            masked.truncate(quoted.start);
            return with_origin(message, &(hidden.remove_from(&masked) + STARS + "\""), origin);
        }
        masked.replace_range(quoted, STARS);
    }
    masked = hidden.remove_from(&masked);
    if secret.is_some() {
        masked += STARS;
    }
    with_origin(message, &masked, origin)
}

/// The masked body of a message followed by its origin, or `message` borrowed if that is the same.
fn with_origin<'a>(message: &'a str, masked: &str, origin: &str) -> Cow<'a, str> {
    let masked = [masked, origin].concat();
    if masked == message { message.into() } else { masked.into() }
}

/// A short text that a client chose, such as its application name, without anything from its first
/// credential on.
pub fn mask_label(label: String) -> String {
    // The server cuts a name to this length.
    const MAX_NAME_BYTES: usize = 63;
    if !is_suspect(&label) {
        return label;
    }
    let ending = TextEnding::from_cut(label.len() >= MAX_NAME_BYTES);
    match text::find(&label, TextUsage::Data, ending) {
        Some(start) => [&label[..start], STARS].concat(),
        None => label,
    }
}

/// Where the first credential begins in a text that is not SQL.
pub fn first_secret_in_text(text: &str) -> Option<usize> {
    if is_suspect(text) { text::find(text, TextUsage::Data, TextEnding::Whole) } else { None }
}

/// A tag's value without anything from its first credential on, or only stars if its key names a credential.
pub fn mask_tag(key: &str, value: String) -> String {
    if secrecy(key).is_some_and(|secrecy| secrecy > Secrecy::Possible) {
        return STARS.into();
    }
    match first_secret(&value) {
        Some(start) => [&value[..start], STARS].concat(),
        None => value,
    }
}

/// Where the first credential in a message begins. A message can relay a command, a URL or SQL.
fn first_secret(message: &str) -> Option<usize> {
    if !is_suspect(message) {
        return None;
    }
    let in_sql = |part: Range<usize>| {
        let secrets = find_in_sql(&message[part.clone()], TextEnding::Whole, 0);
        secrets.iter().map(|secret| part.start + secret.start).min()
    };
    let starts = [
        text::find(message, TextUsage::Data, TextEnding::Whole),
        in_sql(0..message.len()),
        quoted_part(message).and_then(in_sql),
    ];
    starts.into_iter().flatten().min()
}
