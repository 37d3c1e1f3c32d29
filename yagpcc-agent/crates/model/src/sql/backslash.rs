//! Tells from a text alone whether its session had `standard_conforming_strings` off.
//!
//! A session can change the setting at any time, and not every source can read it. But where the
//! setting decides at which quote a string ends, the wrong reading is hardly ever well-formed SQL.

use super::{
    ending::TextEnding,
    keywords::is_keyword,
    lexer::{Backslash, Token, TokenKind, tokens},
};

impl Backslash {
    /// The only reading under which `sql` is well formed, or else `Unknown`.
    #[inline]
    pub(super) fn infer(sql: &str, ending: TextEnding) -> Self {
        let bytes = sql.as_bytes();
        let escapes_a_quote = memchr::memchr_iter(b'\\', bytes).any(|at| bytes.get(at + 1) == Some(&b'\''));
        if !escapes_a_quote {
            return Self::Plain;
        }
        match (is_well_formed(sql, Self::Plain, ending), is_well_formed(sql, Self::Escapes, ending)) {
            (true, false) => Self::Plain,
            (false, true) => Self::Escapes,
            _ => Self::Unknown,
        }
    }
}

/// Where the first string starts that the two readings end at different places.
pub fn first_disputed_string(sql: &str) -> Option<usize> {
    let mut pairs = tokens(sql, Backslash::Plain).zip(tokens(sql, Backslash::Escapes));
    pairs.find(|(plain, escaped)| plain.end() != escaped.end()).map(|(plain, _)| plain.start)
}

/// Whether, under one reading, no backslash lies outside a string, no operand touches the end of a
/// string, and a whole text leaves no quote open.
fn is_well_formed(sql: &str, backslash: Backslash, ending: TextEnding) -> bool {
    let mut previous: Option<Token> = None;
    for token in tokens(sql, backslash) {
        let touches_string =
            previous.is_some_and(|string| string.kind == TokenKind::Text && string.end() == token.start);
        let is_operand = matches!(token.kind, TokenKind::Word | TokenKind::Number | TokenKind::Text)
            && !is_keyword(&token);
        if token.text == "\\" || (touches_string && is_operand) {
            return false;
        }
        previous = Some(token);
    }
    let is_open = |last: Token| last.kind != TokenKind::Comment && last.is_unterminated(backslash);
    ending == TextEnding::Cut || !previous.is_some_and(is_open)
}
