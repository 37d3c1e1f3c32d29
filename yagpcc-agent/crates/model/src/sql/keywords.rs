//! The keywords that spacing and signs in a template depend on. A change here changes `query_id`s.

use super::lexer::Token;

/// Words after which a parenthesis opens no call, and a sign belongs to the number that follows.
const KEYWORDS: [&str; 34] = [
    "all",
    "and",
    "any",
    "as",
    "between",
    "by",
    "case",
    "conflict",
    "else",
    "except",
    "exists",
    "explain",
    "filter",
    "from",
    "having",
    "in",
    "intersect",
    "join",
    "lateral",
    "limit",
    "not",
    "offset",
    "on",
    "or",
    "over",
    "select",
    "set",
    "then",
    "union",
    "using",
    "values",
    "when",
    "where",
    "with",
];

/// Whether a token is one of the [`KEYWORDS`], which are only a few of SQL's.
pub fn is_keyword(token: &Token) -> bool {
    KEYWORDS.iter().any(|keyword| token.is_word(keyword))
}
