//! Finds the code of a `DO`, which to the server's lexer is a constant like any other.

use std::borrow::Cow;

use xxhash_rust::xxh3::xxh3_64;

use crate::sql::{
    lexer::{Backslash, Token, TokenKind, tokens},
    secrets::{MASK, string_value},
    split::statement_ranges,
};

/// What a template has of a block's code.
pub enum Body<'a> {
    /// The code itself, whose constants the lexer can find.
    Plpgsql(Cow<'a, str>),
    /// A hash of the code's words. Another language has strings and comments that the lexer would take for SQL.
    Digest(u64),
}

/// The code in the string that is token `at` of a statement, if that is a `DO`.
#[inline]
pub fn body<'a>(statement: &[Token<'a>], at: usize) -> Option<Body<'a>> {
    if !statement[0].is_word("do") {
        return None;
    }
    let language = match (at, statement) {
        (1, [_, _, keyword, language, ..]) | (3, [_, keyword, language, ..])
            if keyword.is_word("language") =>
        {
            Some(language)
        }
        (1, _) => None,
        _ => return None,
    };
    read_body(&statement[at], language)
}

fn read_body<'a>(string: &Token<'a>, language: Option<&Token>) -> Option<Body<'a>> {
    if string.text == MASK {
        return None;
    }
    // What the escapes of a quoted body stand for can depend on the session's settings.
    let has_escapes = string.kind == TokenKind::Text && string.text.contains('\\');
    let code = string_value(string, Backslash::Plain);
    // A template has a placeholder for a language that was named by a string.
    let may_be_plpgsql = language.is_none_or(|name| {
        name.kind == TokenKind::Parameter
            || name.text.trim_matches(['\'', '"']).eq_ignore_ascii_case("plpgsql")
    });
    if may_be_plpgsql && !has_escapes && begins_like_plpgsql(&code) {
        return Some(Body::Plpgsql(code));
    }
    Some(Body::Digest(written_digest(&code).unwrap_or_else(|| digest(&code))))
}

/// Whether code begins as a block of PL/pgSQL does. The name of its language may lie beyond a cut.
fn begins_like_plpgsql(code: &str) -> bool {
    let mut words = tokens(code, Backslash::Plain).filter(|token| token.kind != TokenKind::Comment);
    let (Some(first), Some(second)) = (words.next(), words.next()) else { return false };
    match first.text {
        "#" => second.is_any_word(&["variable_conflict", "print_strict_params"]),
        "<<" => second.is_name() && words.next().is_some_and(|third| third.text == ">>"),
        _ => first.is_any_word(&["begin", "declare"]) && (second.is_name() || second.text == "<<"),
    }
}

/// The hash of code without its layout, its numbers, and whatever is in quotes.
fn digest(code: &str) -> u64 {
    let mut outline = String::new();
    for token in tokens(code, Backslash::Escapes) {
        let is_value =
            token.is_constant() || matches!(token.kind, TokenKind::QuotedName | TokenKind::Comment);
        outline.extend([if is_value { "$" } else { token.text }, " "]);
    }
    xxh3_64(outline.as_bytes())
}

/// The digest that stands for the code, if the text is a template already.
fn written_digest(code: &str) -> Option<u64> {
    let digits = code.strip_prefix('#').filter(|digits| digits.len() == 16)?;
    u64::from_str_radix(digits, 16).ok()
}

/// Whether a template has a `DO` with a placeholder for all of its code.
pub fn has_unread_block(template: &str) -> bool {
    statement_ranges(template).into_iter().any(|range| {
        let start: Vec<_> = tokens(&template[range], Backslash::Plain).take(4).collect();
        let code = if start.get(1).is_some_and(|second| second.is_word("language")) { 3 } else { 1 };
        start[0].is_word("do") && start.get(code).is_some_and(|code| code.kind == TokenKind::Parameter)
    })
}
