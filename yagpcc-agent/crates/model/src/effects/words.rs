//! The tokens of a statement, and the names among them.

use crate::sql::{Backslash, Token, TokenKind, tokens};

/// The tokens of a text, without its comments.
pub fn words(text: &str) -> impl Iterator<Item = Token<'_>> + Clone {
    tokens(text, Backslash::Plain).filter(|token| token.kind != TokenKind::Comment)
}

/// The name that a token stands for, as the server reads it.
pub fn name_of(token: &Token) -> Option<String> {
    match token.kind {
        TokenKind::Word => Some(token.text.to_ascii_lowercase()),
        TokenKind::QuotedName => Some(token.text.strip_prefix('"')?.strip_suffix('"')?.replace("\"\"", "\"")),
        _ => None,
    }
}

pub fn is_name(token: &Token, name: &str) -> bool {
    let may_be = token.kind == TokenKind::QuotedName || token.is_word(name);
    may_be && name_of(token).is_some_and(|own| own == name)
}
