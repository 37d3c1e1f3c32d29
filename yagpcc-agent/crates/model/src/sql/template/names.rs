//! Finds the parts of a name that a program has generated: counters, process ids, dates and random digits.
//!
//! A name is judged by its *parts*, which underscores and other marks separate. People number names too, as in
//! `address2`, so a short number counts as generated only where the name's usage suggests it.

use std::ops::Range;

use smallvec::SmallVec;

use super::Code;
use crate::sql::lexer::Token;

/// What stands for a generated part. It is legal in a name, so that a template is its own template.
const WILDCARD: &str = "$n";

/// The fewest digits of a number that no person has chosen. Four are a year, or the number of a standard.
const MIN_GENERATED_DIGITS: usize = 5;

/// The fewest hexadecimal digits that are taken for random wherever they stand.
const MIN_RANDOM_HEX: usize = 8;

/// Parts that mark a table as one that lives for a moment.
const SCRATCH_WORDS: [&str; 6] = ["scratch", "stage", "staging", "stg", "temp", "tmp"];

/// Words that the name of a table follows.
const BEFORE_TABLES: [&str; 13] = [
    "analyze", "copy", "exists", "from", "into", "join", "like", "on", "table", "truncate", "update",
    "using", "vacuum",
];

/// Statements in which any name is that of a savepoint, a cursor or a prepared statement.
const HANDLE_VERBS: [&str; 8] =
    ["close", "deallocate", "fetch", "move", "release", "retrieve", "rollback", "savepoint"];

/// How asyncpg's names begin. Their counter is hexadecimal, so it may have no digit.
const ASYNCPG_PREFIX: &str = "__asyncpg_";

/// What a name stands for, as far as the words around it tell.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Usage {
    /// A savepoint, a cursor or a prepared statement. Drivers number these.
    Handle,
    /// A temporary table that is being created.
    TemporaryTable,
    /// A table or a schema.
    Table,
    Other,
}

/// Whether a name is worth a closer look. Most are not, and this is all that they cost.
#[inline]
pub fn may_be_generated(name: &str) -> bool {
    name.bytes().any(|byte| byte.is_ascii_digit()) || name.starts_with(ASYNCPG_PREFIX)
}

/// The usage of the name that is token `at` of a statement.
///
/// It is `None` if the name is too short to be generated in that usage, as most aliases are.
pub fn usage(statement: &[Token], at: usize, code: Code) -> Option<Usage> {
    let verb = &statement[0];
    let is_handle = verb.is_any_word(&HANDLE_VERBS) || (at == 1 && verb.is_any_word(&["declare", "prepare"]));
    // In a block, these verbs take variables too.
    if is_handle && code == Code::Statements {
        return Some(Usage::Handle);
    }
    let before = match &statement[..at] {
        [before @ .., _, dot] if dot.text == "." => before,
        before => before,
    };
    let is_temporary = |word: &Token| word.is_any_word(&["temp", "temporary"]);
    let usage = match before {
        [.., current, of] if current.is_word("current") && of.is_word("of") => Usage::Handle,
        [.., kind, table] if is_temporary(kind) && table.is_word("table") => Usage::TemporaryTable,
        [.., kind, _, _, _, exists] if is_temporary(kind) && exists.is_word("exists") => {
            Usage::TemporaryTable
        }
        _ if statement[at].text.len() < "tmp_1".len() => return None,
        [.., last] if last.is_any_word(&BEFORE_TABLES) => Usage::Table,
        _ if statement.get(at + 1).is_some_and(|next| next.text == ".") => Usage::Table,
        _ => Usage::Other,
    };
    Some(usage)
}

/// The name of a savepoint, a cursor or a prepared statement with wildcards for its numbers, if it has any.
pub fn without_counters(name: &str) -> Option<String> {
    generalize(name, Usage::Handle)
}

/// The name with a wildcard for each run of generated parts, or `None` if it has none. It may be in quotes.
pub fn generalize(name: &str, usage: Usage) -> Option<String> {
    let ranges = parts(name);
    let is_scratch = |range: &Range<usize>| {
        SCRATCH_WORDS.iter().any(|word| word.eq_ignore_ascii_case(&name[range.clone()]))
    };
    let is_scratch = usage == Usage::TemporaryTable || ranges.iter().any(is_scratch);
    let mut general = String::new();
    let mut copied = 0;
    let mut follows_generated = false;
    for (index, range) in ranges.iter().enumerate() {
        let part = Part {
            text: &name[range.clone()],
            next: ranges.get(index + 1).map_or("", |next| &name[next.clone()]),
            is_first: index == 0,
        };
        let start = if follows_generated && part.continues_generated(usage) {
            Some(0)
        } else if usage == Usage::Handle {
            part.counter_start(name.starts_with(ASYNCPG_PREFIX))
        } else if is_scratch && part.is_scratch_suffix(usage) {
            Some(0)
        } else {
            part.generated_start()
        };
        if let Some(start) = start {
            if start > 0 || !follows_generated {
                general.push_str(&name[copied..range.start + start]);
                // A name without quotes cannot begin with a dollar sign.
                general.extend([if general.is_empty() { "_" } else { "" }, WILDCARD]);
            }
            copied = range.end;
        }
        follows_generated = start.is_some();
    }
    (copied > 0).then(|| general + &name[copied..])
}

/// Where the runs of letters and digits lie.
fn parts(name: &str) -> SmallVec<[Range<usize>; 8]> {
    let mut ranges = SmallVec::new();
    let mut start = 0;
    for part in name.as_bytes().split(|byte| byte.is_ascii() && !byte.is_ascii_alphanumeric()) {
        if !part.is_empty() {
            ranges.push(start..start + part.len());
        }
        start += part.len() + 1;
    }
    ranges
}

fn is_number(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit())
}

/// One run of letters and digits in a name.
struct Part<'a> {
    text: &'a str,
    /// The part after it, or nothing.
    next: &'a str,
    is_first: bool,
}

impl Part<'_> {
    fn is_hex(&self) -> bool {
        self.text.bytes().all(|byte| byte.is_ascii_hexdigit())
    }

    fn first_digit(&self) -> Option<usize> {
        self.text.bytes().position(|byte| byte.is_ascii_digit())
    }

    /// How often a letter follows a digit, or a digit a letter.
    fn alternations(&self) -> usize {
        self.text
            .as_bytes()
            .windows(2)
            .filter(|pair| pair[0].is_ascii_digit() != pair[1].is_ascii_digit())
            .count()
    }

    /// Whether it belongs to the generated part before it, as the groups of a UUID and the day of a date do.
    fn continues_generated(&self, usage: Usage) -> bool {
        is_number(self.text) || (self.is_hex() && (self.text.len() >= 4 || usage == Usage::Handle))
    }

    /// Where the counter begins in a part of a handle's name.
    fn counter_start(&self, is_counter_hex: bool) -> Option<usize> {
        let is_long = self.text.len() >= MIN_RANDOM_HEX;
        if self.is_hex() && (is_counter_hex || is_long) {
            return Some(0);
        }
        let first_digit = self.first_digit()?;
        if self.is_hex() && !self.is_first {
            return Some(0);
        }
        // Go prints an address as `0xc000123`.
        let number = &self.text[first_digit..];
        if is_number(number) || number.starts_with("0x") {
            Some(first_digit)
        } else {
            self.hex_start().or(Some(0))
        }
    }

    /// Whether it tells one scratch table from the next.
    fn is_scratch_suffix(&self, usage: Usage) -> bool {
        if self.is_first || self.first_digit().is_none() {
            return false;
        }
        if is_number(self.text) {
            // A column can be called `temp_1` or `stage_2`.
            return usage != Usage::Other || self.text.len() > 2;
        }
        (self.is_hex() && self.text.len() >= 4) || (self.alternations() >= 2 && self.text.len() >= 6)
    }

    /// Where that begins which is generated in a name of any usage.
    fn generated_start(&self) -> Option<usize> {
        let length = self.text.len();
        if length >= MIN_RANDOM_HEX && self.is_hex() {
            return Some(0);
        }
        let first_digit = self.first_digit()?;
        let number = &self.text[first_digit..];
        // A few words, such as `added`, are all hexadecimal digits.
        let may_be_numbered_word = is_number(number) && first_digit >= 4;
        if length >= 6 && !self.is_first && self.is_hex() && !may_be_numbered_word {
            return Some(0);
        }
        if (is_number(number) && number.len() >= MIN_GENERATED_DIGITS) || self.is_date(number) {
            return Some(first_digit);
        }
        if is_number(number) {
            return None;
        }
        let is_random = length >= 10 && self.alternations() >= 4;
        self.hex_start().or(is_random.then_some(0))
    }

    /// Where the random hexadecimal digits begin that follow a word with no mark in between.
    fn hex_start(&self) -> Option<usize> {
        let digits = self.text.bytes().rev().take_while(u8::is_ascii_hexdigit).count();
        let start = self.text.len() - digits;
        (digits >= MIN_RANDOM_HEX && self.first_digit()? >= start).then_some(start)
    }

    /// Whether the end of this part is a year that a shorter period follows: `2026_01`, `2026m01` or `20260101t0300`.
    fn is_date(&self, from_first_digit: &str) -> bool {
        let Some((year, rest)) = from_first_digit.split_at_checked(4) else { return false };
        if !is_number(year) || !(year.starts_with("19") || year.starts_with("20")) {
            return false;
        }
        if rest.is_empty() {
            return is_number(self.next) && self.next.len() == 2;
        }
        rest.ends_with(|last: char| last.is_ascii_digit())
            && rest
                .bytes()
                .all(|byte| byte.is_ascii_digit() || b"dhmqtw".contains(&byte.to_ascii_lowercase()))
    }
}
