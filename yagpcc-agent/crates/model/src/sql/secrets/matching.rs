//! The two ways in which words are looked for: regular expressions and lists.

use regex::bytes::{Regex, RegexBuilder};

/// Compiles a constant pattern that ignores case and knows only ASCII.
pub fn pattern(pattern: &str) -> Regex {
    RegexBuilder::new(pattern).case_insensitive(true).unicode(false).build().expect("the pattern is valid")
}

/// Whether `word` is in a list of words that spaces separate.
pub fn is_among(word: &str, list: &str) -> bool {
    list.as_bytes().split(|&byte| byte == b' ').any(|listed| listed.eq_ignore_ascii_case(word.as_bytes()))
}
