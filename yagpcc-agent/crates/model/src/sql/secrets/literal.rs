//! Decodes strings, so that an escape does not disguise a name. Invalid escapes are kept as they are.

use std::{borrow::Cow, sync::LazyLock};

use regex::bytes::{Captures, Regex};

use super::matching::pattern;
use crate::sql::lexer::{Backslash, Token, TokenKind, dollar_body};

/// The value of a string token.
pub fn value<'a>(token: &Token<'a>, backslash: Backslash) -> Cow<'a, str> {
    static UNICODE: LazyLock<Regex> = LazyLock::new(|| pattern(r"\\(?:\+([0-9a-f]{6})|([0-9a-f]{4}))"));
    if token.kind == TokenKind::DollarText {
        return dollar_body(token.text).1.into();
    }
    let (prefix, quoted) = token.text.split_once('\'').unwrap_or_default();
    let inside = quoted.strip_suffix('\'').unwrap_or(quoted);
    if !inside.contains(['\'', '\\']) {
        return inside.into();
    }
    let inside = inside.replace("''", "'");
    if prefix.eq_ignore_ascii_case("u&") {
        return replace_escapes(&inside, &UNICODE, |escape| {
            char_from_digits(escape.get(1).or(escape.get(2))?.as_bytes(), 16)
        })
        .into();
    }
    if prefix.eq_ignore_ascii_case("e") || backslash == Backslash::Escapes {
        return without_backslashes(&inside).into();
    }
    inside.into()
}

/// `text` with the escapes of URLs, JSON and `printf` decoded. A URL inside a URL is encoded twice.
pub fn without_escapes(text: &str) -> String {
    let once = percent_encoding::percent_decode_str(text).decode_utf8_lossy();
    let twice = percent_encoding::percent_decode_str(&once).decode_utf8_lossy();
    without_backslashes(&twice)
}

/// `text` with its backslash escapes decoded. `\n` and the other control characters become spaces.
fn without_backslashes(text: &str) -> String {
    static ESCAPE: LazyLock<Regex> = LazyLock::new(|| {
        pattern(
            r#"(?-i)\\(?:([0-7]{1,3})|(x[[:xdigit:]]{1,2}|u[[:xdigit:]]{4}|U[[:xdigit:]]{8})|[bfnrt]|(['"\\/]))"#,
        )
    });
    replace_escapes(text, &ESCAPE, |escape| {
        if let Some(octal) = escape.get(1) {
            return char_from_digits(octal.as_bytes(), 8);
        }
        if let Some(hexadecimal) = escape.get(2) {
            return char_from_digits(&hexadecimal.as_bytes()[1..], 16);
        }
        Some(escape.get(3).map_or(' ', |itself| char::from(itself.as_bytes()[0])))
    })
}

fn char_from_digits(digits: &[u8], radix: u32) -> Option<char> {
    char::from_u32(u32::from_str_radix(str::from_utf8(digits).ok()?, radix).ok()?)
}

/// `text` with each match of `escapes` decoded. One that `decode` refuses is kept.
fn replace_escapes(text: &str, escapes: &Regex, decode: impl Fn(&Captures) -> Option<char>) -> String {
    let decoded = escapes.replace_all(text.as_bytes(), |escape: &Captures| {
        decode(escape).map_or_else(|| escape[0].to_vec(), |character| character.to_string().into_bytes())
    });
    String::from_utf8_lossy(&decoded).into_owned()
}
