//! Puts masks in place of ranges of a text.

use std::{borrow::Cow, ops::Range};

use crate::sql::{
    ending::TextEnding,
    lexer::{Backslash, Token, TokenKind, tokens},
};

/// What stands for a secret in SQL. It is a string, so that the statement keeps its template.
pub const MASK: &str = "'********'";

/// What stands for a secret in a message.
pub const STARS: &str = "********";

/// The fewest digits of a number that is hidden. A shorter one is a count or a flag, and not a PIN.
const MIN_SECRET_DIGITS: usize = 4;

/// The one range that covers all of a text.
pub fn whole_text(text: &str) -> Vec<Range<usize>> {
    std::iter::once(0..text.len()).collect()
}

/// Every string of a text, in order and apart from each other.
pub fn all_strings(sql: &str, ending: TextEnding) -> Vec<Range<usize>> {
    let strings = tokens(sql, Backslash::infer(sql, ending)).filter(Token::is_string);
    merge(strings.map(|string| string.start..string.end()).collect())
}

/// Every string and every long number of a text, in order and apart from each other.
pub fn all_possible_secrets(sql: &str, ending: TextEnding) -> Vec<Range<usize>> {
    let constants =
        tokens(sql, Backslash::infer(sql, ending)).filter(|token| token.is_string() || is_long_number(token));
    merge(constants.map(|constant| constant.start..constant.end()).collect())
}

/// Whether a token is a number that is long enough to be hidden.
pub fn is_long_number(token: &Token) -> bool {
    token.kind == TokenKind::Number && token.text.len() >= MIN_SECRET_DIGITS
}

/// Sorts ranges, and joins those that overlap or touch.
pub fn merge(mut ranges: Vec<Range<usize>>) -> Vec<Range<usize>> {
    ranges.sort_unstable_by_key(|range| range.start);
    let mut merged: Vec<Range<usize>> = Vec::new();
    for range in ranges {
        match merged.last_mut() {
            Some(last) if range.start <= last.end => last.end = last.end.max(range.end),
            _ => merged.push(range),
        }
    }
    merged
}

/// `sql` with a mask in place of each secret. They must be in order and apart from each other.
pub fn replace<'a>(sql: &'a str, secrets: &[Range<usize>]) -> Cow<'a, str> {
    if secrets.is_empty() {
        return sql.into();
    }
    let mut masked = String::new();
    let mut copied = 0;
    for secret in secrets {
        masked.extend([&sql[copied..secret.start], MASK]);
        copied = secret.end;
    }
    (masked + &sql[copied..]).into()
}
