//! As much of a statement's structure as masking needs: its brackets, and where its expressions end.
//!
//! Everything is worked out beforehand, so that no question about a token walks over the others.

use std::ops::Range;

use crate::sql::lexer::{Token, TokenKind};

/// Words that end one expression, or come before the next.
const SEPARATORS: [&str; 27] = [
    "and",
    "as",
    "begin",
    "else",
    "except",
    "for",
    "from",
    "group",
    "having",
    "intersect",
    "into",
    "join",
    "limit",
    "loop",
    "offset",
    "on",
    "or",
    "order",
    "returning",
    "select",
    "set",
    "then",
    "union",
    "using",
    "values",
    "when",
    "where",
];

/// Where a token stands among the others. Each field is a token's index.
#[derive(Clone, Copy, Default)]
struct TokenPosition {
    /// The innermost bracket or `CASE` that is open.
    parent: Option<usize>,
    /// The next token, or for an opening bracket the one after its closing bracket.
    next_sibling: usize,
    /// The first token of the expression that this one is in.
    expression_start: usize,
    /// The token after the last of that expression.
    expression_end: usize,
    /// The closing bracket of `parent`, or the end of the statement.
    group_end: usize,
}

/// A text's tokens without its comments. Brackets need not match, and the text may be cut.
pub struct Outline<'a> {
    pub tokens: Vec<Token<'a>>,
    /// The position of each token, and one more for the end of the text.
    positions: Vec<TokenPosition>,
}

fn is_separator(token: &Token) -> bool {
    token.text == "," || token.is_any_word(&SEPARATORS)
}

fn ends_group(token: &Token) -> bool {
    matches!(token.text, ")" | "]" | ";")
}

impl<'a> Outline<'a> {
    pub fn new(tokens: Vec<Token<'a>>) -> Self {
        let mut outline = Self { positions: vec![TokenPosition::default(); tokens.len() + 1], tokens };
        outline.match_brackets();
        outline.find_ends();
        outline
    }

    /// Sets each token's `parent`, `next_sibling` and `expression_start`, from first to last.
    fn match_brackets(&mut self) {
        let Self { tokens, positions } = self;
        let mut open: Vec<usize> = Vec::new();
        let mut expression_start = 0;
        for (at, token) in tokens.iter().enumerate() {
            // A semicolon ends whatever is open, and a bracket each `CASE` that lacks its `END`.
            while let Some(unclosed) = open
                .pop_if(|inner| token.text == ";" || (ends_group(token) && tokens[*inner].is_word("case")))
            {
                positions[unclosed].next_sibling = at;
            }
            if let Some(closed) = open
                .pop_if(|inner| ends_group(token) || (token.is_word("end") && tokens[*inner].is_word("case")))
            {
                positions[closed].next_sibling = at + 1;
                expression_start = positions[closed].expression_start;
            }
            positions[at] = TokenPosition {
                parent: open.last().copied(),
                next_sibling: at + 1,
                expression_start,
                ..TokenPosition::default()
            };
            let opens = matches!(token.text, "(" | "[") || token.is_word("case");
            if opens {
                open.push(at);
            }
            if opens || token.text == ";" || is_separator(token) {
                expression_start = at + 1;
            }
        }
        for unclosed in open {
            positions[unclosed].next_sibling = tokens.len();
        }
    }

    /// Sets each token's `expression_end` and `group_end`, from last to first.
    fn find_ends(&mut self) {
        let count = self.tokens.len();
        self.positions[count] = TokenPosition {
            next_sibling: count,
            expression_end: count,
            group_end: count,
            ..TokenPosition::default()
        };
        for (at, token) in self.tokens.iter().enumerate().rev() {
            let next = self.positions[self.positions[at].next_sibling];
            let is_last = ends_group(token) || token.is_word("end");
            let position = &mut self.positions[at];
            position.group_end = if is_last { at } else { next.group_end };
            position.expression_end = if is_last || is_separator(token) { at } else { next.expression_end };
        }
    }

    /// The token at an index. Outside the text there is an empty one, which is nothing that is looked for.
    pub fn at(&self, index: usize) -> Token<'a> {
        self.tokens.get(index).copied().unwrap_or(Token { kind: TokenKind::Punctuation, start: 0, text: "" })
    }

    /// The token before an index, which for the first is the empty one.
    pub fn before(&self, index: usize) -> Token<'a> {
        self.at(index.wrapping_sub(1))
    }

    fn position(&self, index: usize) -> TokenPosition {
        self.positions[index.min(self.tokens.len())]
    }

    /// The innermost bracket that is open at a token.
    pub fn parent(&self, index: usize) -> Option<usize> {
        self.position(index).parent
    }

    /// The token before the innermost bracket that is open at a token, such as a function's name or
    /// `OPTIONS`.
    pub fn before_bracket(&self, index: usize) -> Token<'a> {
        self.before(self.parent(index).unwrap_or(0))
    }

    /// The next token, or for an opening bracket the one after its closing bracket.
    pub fn next_sibling(&self, index: usize) -> usize {
        self.position(index).next_sibling
    }

    /// The tokens from this one to the end of its expression.
    pub fn expression_from(&self, index: usize) -> Range<usize> {
        index..self.position(index).expression_end
    }

    /// The tokens from the start of its expression to this one.
    pub fn expression_to(&self, index: usize) -> Range<usize> {
        self.position(index).expression_start..index + 1
    }

    /// The tokens from this one to the closing bracket, or else to the end of the statement.
    pub fn group_from(&self, index: usize) -> Range<usize> {
        index..self.position(index).group_end
    }

    /// The items of the list that begins at a token, which commas separate. It ends at the next `SELECT`.
    pub fn list_from(&self, first: usize) -> Vec<Range<usize>> {
        let end = self.group_from(first).end;
        let mut items = Vec::new();
        let mut start = first;
        let mut at = first;
        while at < end && !self.at(at).is_word("select") {
            if self.at(at).text == "," {
                items.push(start..at);
                start = at + 1;
            }
            at = self.next_sibling(at);
        }
        items.push(start..at);
        items
    }

    /// The first part of the dotted name whose last part is this token.
    pub fn name_start(&self, last: usize) -> usize {
        const MAX_PARTS: usize = 16;
        let mut first = last;
        while first >= 2 && self.before(first).text == "." && last - first < 2 * MAX_PARTS {
            first -= 2;
        }
        first
    }
}
