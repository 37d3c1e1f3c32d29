//! The keywords that spacing and signs in a template depend on. A change here changes `query_id`s.

use super::lexer::{Token, TokenKind};

/// The length of the longest keyword.
const MAX_KEYWORD_BYTES: usize = 9;

/// Whether a token is a word after which a parenthesis opens no call, and a sign belongs to the number that follows.
/// These are only a few of SQL's keywords.
pub fn is_keyword(token: &Token) -> bool {
    let mut buffer = [0; MAX_KEYWORD_BYTES];
    let Some(word) = buffer.get_mut(..token.text.len()).filter(|_| token.kind == TokenKind::Word) else {
        return false;
    };
    word.copy_from_slice(token.text.as_bytes());
    word.make_ascii_lowercase();
    matches!(
        &*word,
        b"all"
            | b"and"
            | b"any"
            | b"as"
            | b"between"
            | b"by"
            | b"case"
            | b"conflict"
            | b"else"
            | b"except"
            | b"exists"
            | b"explain"
            | b"filter"
            | b"from"
            | b"having"
            | b"in"
            | b"intersect"
            | b"join"
            | b"lateral"
            | b"limit"
            | b"not"
            | b"offset"
            | b"on"
            | b"or"
            | b"over"
            | b"select"
            | b"set"
            | b"then"
            | b"union"
            | b"using"
            | b"values"
            | b"when"
            | b"where"
            | b"with"
    )
}
