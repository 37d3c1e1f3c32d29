//! Reduces a statement to its template: lower case, one way of spacing, no comments, and a
//! numbered placeholder for each constant or parameter.
//!
//! `query_id` is the hash of this, so any change to the output changes ids that users have kept.

use std::fmt::Write;

use super::{
    Ending,
    lexer::{Backslash, Kind, Token, tokens},
};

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

/// What the one pass over the text noticed on the way, so that most texts need no second one.
#[derive(Default)]
pub struct Findings {
    /// A semicolon with something after it.
    pub inner_semicolon: bool,
}

pub fn write(sql: &str, ending: Ending, out: &mut String) -> Findings {
    out.clear();
    let mut findings = Findings::default();
    let mut writer = Writer { out, previous: None, sign: None, placeholders: 0, list: None };
    let mut semicolon = false;
    for token in tokens(sql, Backslash::infer(sql, ending)) {
        if token.kind == Kind::Comment {
            continue;
        }
        if token.text == ";" {
            semicolon = writer.previous.is_some();
            continue;
        }
        if std::mem::take(&mut semicolon) {
            findings.inner_semicolon = true;
            writer.push(Token { kind: Kind::Punctuation, text: ";", ..token });
        }
        writer.push(token);
    }
    findings
}

/// `IN (...)` or `ARRAY[...]` that has held only constants so far.
struct List {
    /// The template's length and count of placeholders after the first element.
    first: Option<(usize, u32)>,
}

struct Writer<'a, 'sql> {
    out: &'a mut String,
    previous: Option<Token<'sql>>,
    /// A sign in front of an operand, held back in case that is a number.
    sign: Option<Token<'sql>>,
    placeholders: u32,
    list: Option<List>,
}

impl<'sql> Writer<'_, 'sql> {
    #[inline]
    fn push(&mut self, token: Token<'sql>) {
        if let Some(sign) = self.sign.take().filter(|_| token.kind != Kind::Number) {
            self.append(sign);
        }
        if token.kind == Kind::Operator && matches!(token.text, "-" | "+") && self.expects_operand() {
            self.sign = Some(token);
        } else if token.kind != Kind::Text || self.previous.is_none_or(|previous| previous.kind != Kind::Text)
        {
            // Strings on successive lines are one constant.
            self.append(token);
        }
    }

    #[inline]
    fn append(&mut self, token: Token<'sql>) {
        let constant = matches!(token.kind, Kind::Number | Kind::Text | Kind::DollarText | Kind::Parameter);
        if !constant && token.text != "," {
            self.end_list(&token);
        }
        if self.needs_space(&token) {
            self.out.push(' ');
        }
        if constant {
            self.placeholder();
        } else {
            let start = self.out.len();
            self.out.push_str(token.text);
            if token.kind == Kind::Word {
                self.out[start..].make_ascii_lowercase();
            } else if matches!(token.text, "(" | "[")
                && self.previous.is_some_and(|word| word.is_word("in") || word.is_word("array"))
            {
                self.list = Some(List { first: None });
            }
        }
        self.previous = Some(token);
    }

    fn placeholder(&mut self) {
        self.placeholders += 1;
        self.out.push('$');
        match char::from_digit(self.placeholders, 10) {
            Some(digit) => self.out.push(digit),
            None => _ = write!(self.out, "{}", self.placeholders),
        }
        if let Some(list) = &mut self.list {
            list.first.get_or_insert((self.out.len(), self.placeholders));
        }
    }

    /// A list of constants keeps only its first, so that its length makes no new shape.
    fn end_list(&mut self, token: &Token) {
        if let Some(List { first: Some((len, placeholders)) }) = self.list.take()
            && matches!(token.text, ")" | "]")
        {
            self.out.truncate(len);
            self.out.push_str(", ...");
            self.placeholders = placeholders;
        }
    }

    fn expects_operand(&self) -> bool {
        self.previous.is_none_or(|previous| match previous.kind {
            Kind::Operator => true,
            Kind::Punctuation => !matches!(previous.text, ")" | "]"),
            _ => is_keyword(&previous),
        })
    }

    #[inline]
    fn needs_space(&self, token: &Token) -> bool {
        let Some(previous) = &self.previous else { return false };
        if previous.kind == Kind::Punctuation && matches!(previous.text, "(" | "[" | "." | "::") {
            return false;
        }
        token.kind != Kind::Punctuation
            || (token.text == "("
                && (!matches!(previous.kind, Kind::Word | Kind::QuotedName) || is_keyword(previous)))
    }
}

pub fn is_keyword(token: &Token) -> bool {
    KEYWORDS.iter().any(|keyword| token.is_word(keyword))
}
