//! Finds credentials and hides them. Where it cannot tell what belongs to one, it hides more.
//!
//! `statement` goes by SQL's syntax, and `text` by that of what a string can hold: URLs, connection
//! strings, JSON and shell commands. A string with a credential anywhere in it is hidden whole. Each
//! search takes time in proportion to the length of its text.

mod calls;
mod literal;
mod message;
mod names;
mod outline;
mod plan;
mod statement;
mod text;

use std::{borrow::Cow, ops::Range, sync::LazyLock};

pub use message::{HiddenWords, Quotes, mask_label, mask_message, may_quote_secret_parameter, quoted_part};
pub use plan::{mask_plan, mask_plan_strings};
use regex::bytes::{Regex, RegexBuilder};

use super::{
    Ending,
    backslash::first_disputed_string,
    lexer::{Backslash, Token, tokens},
};

/// What stands for a secret in SQL. It is a string, so that the statement keeps its template.
pub const MASK: &str = "'********'";

/// What stands for a secret in a message.
pub const STARS: &str = "********";

/// SQL inside strings and comments is searched to this depth. Below it, whatever is suspect is hidden.
const MAX_DEPTH: u32 = 4;

/// The same for SQL that can be read in two ways, which doubles the work at each depth.
const MAX_DEPTH_OF_TWO_READINGS: u32 = 1;

fn pattern(pattern: &str) -> Regex {
    RegexBuilder::new(pattern).case_insensitive(true).unicode(false).build().expect("the pattern is valid")
}

/// Whether `word` is in a list of words that spaces separate.
pub fn is_among(word: &str, list: &str) -> bool {
    list.as_bytes().split(|&byte| byte == b' ').any(|listed| listed.eq_ignore_ascii_case(word.as_bytes()))
}

/// Whether a text is worth searching. Most are not, and this is all that they cost.
///
/// The answer must not depend on the value or the length of a number, since texts that differ only
/// in those share an entry in the cache of shapes.
#[inline]
pub fn is_suspect(text: &str) -> bool {
    static HINT: LazyLock<Regex> = LazyLock::new(|| {
        // A name can be escaped, or divided between two strings.
        let disguises = r"\\|%[0-9]|\|\||'\s+'|concat";
        pattern(&[names::HINT, text::HINT, &calls::hint(), "identified", disguises].join("|"))
    });
    HINT.is_match(text.as_bytes())
}

/// The secrets in a text that a client sent as a statement, in order and apart from each other.
pub fn find(sql: &str, ending: Ending) -> Vec<Range<usize>> {
    // A shell command or a URL that was pasted into the wrong window is recorded with its syntax error.
    static NOT_SQL: LazyLock<Regex> = LazyLock::new(|| {
        pattern(
            r"^\s*(\w+=[^\s(]|[\w:]+://|(curl|export|mysql|pg_dump|pg_restore|psql|sudo|wget)\s+[^\s:=(])",
        )
    });
    let mut secrets = find_in_sql(sql, ending, 0);
    if NOT_SQL.is_match(sql.as_bytes()) && text::find(sql, text::Usage::Configuration, ending).is_some() {
        secrets.push(0..sql.len());
    }
    merge(secrets)
}

/// The secrets in SQL that lies inside `depth` strings or comments, in no order.
fn find_in_sql(sql: &str, ending: Ending, depth: u32) -> Vec<Range<usize>> {
    if depth > MAX_DEPTH {
        return std::iter::once(0..sql.len()).collect();
    }
    let backslash = Backslash::infer(sql, ending);
    if backslash != Backslash::Unknown {
        return statement::find(sql, backslash, ending, depth);
    }
    let Some(disputed) = first_disputed_string(sql) else {
        return statement::find(sql, Backslash::Plain, ending, depth);
    };
    if depth > MAX_DEPTH_OF_TWO_READINGS {
        return std::iter::once(0..sql.len()).collect();
    }
    let mut secrets = statement::find(sql, Backslash::Plain, ending, depth);
    secrets.extend(statement::find(sql, Backslash::Escapes, ending, depth));
    // A mask put in under one reading would move the quotes under the other.
    if secrets.iter().any(|secret| secret.end > disputed) {
        secrets.push(disputed..sql.len());
    }
    secrets
}

/// Every string of a text, in order and apart from each other.
pub fn all_strings(sql: &str, ending: Ending) -> Vec<Range<usize>> {
    let strings = tokens(sql, Backslash::infer(sql, ending)).filter(Token::is_string);
    merge(strings.map(|string| string.start..string.end()).collect())
}

/// Sorts ranges, and joins those that overlap or touch.
fn merge(mut ranges: Vec<Range<usize>>) -> Vec<Range<usize>> {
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

#[cfg(test)]
mod tests;
