//! Splits a query string into its statements, as the server does.

use std::ops::Range;

use super::{
    ending::TextEnding,
    lexer::{Backslash, TokenKind, tokens},
};

/// Where each statement of a string lies, without its semicolon. Empty ones are left out, as the
/// server leaves them out.
pub fn statement_ranges(sql: &str) -> Vec<Range<usize>> {
    let mut ranges = Vec::new();
    let mut current: Option<Range<usize>> = None;
    // A semicolon ends nothing inside a rule's parentheses or a function's BEGIN ATOMIC body.
    let mut parentheses = 0_usize;
    let mut blocks = 0_usize;
    let mut after_begin = false;
    let mut leading_comment = None;
    for token in tokens(sql, Backslash::infer(sql, TextEnding::Whole)) {
        match token.text {
            _ if token.kind == TokenKind::Comment => {
                leading_comment.get_or_insert(token.start);
                continue;
            }
            ";" if parentheses == 0 && blocks == 0 => {
                ranges.extend(current.take());
                leading_comment = None;
                continue;
            }
            "(" => parentheses += 1,
            ")" => parentheses = parentheses.saturating_sub(1),
            _ if (after_begin && token.is_word("atomic")) || (blocks > 0 && token.is_word("case")) => {
                blocks += 1;
            }
            _ if token.is_word("end") => blocks = blocks.saturating_sub(1),
            _ => {}
        }
        after_begin = token.is_word("begin");
        let start = leading_comment.unwrap_or(token.start);
        let statement = current.get_or_insert(start..start);
        statement.end = token.end();
    }
    ranges.extend(current);
    ranges
}
