//! Reduces a statement to its template: lower case, one way of spacing, no comments, and a
//! numbered placeholder for each constant or parameter.
//!
//! `query_id` is the hash of this, so any change to the output changes ids that users have kept.

use std::fmt::Write;

use super::{
    ending::TextEnding,
    keywords::is_keyword,
    lexer::{Backslash, Token, TokenKind, tokens},
};

/// What the one pass over the text noticed on the way, so that most texts need no second one.
#[derive(Default)]
pub struct TemplateFindings {
    /// The text has a semicolon with tokens on both sides of it.
    pub inner_semicolon: bool,
}

/// Replaces the contents of `out` with the template of `sql`.
pub fn write(sql: &str, ending: TextEnding, out: &mut String) -> TemplateFindings {
    out.clear();
    let mut findings = TemplateFindings::default();
    let mut writer = TemplateWriter { out, previous: None, sign: None, placeholders: 0, list: None };
    // A semicolon is held back until a token follows, so that leading, repeated and final ones are dropped.
    let mut pending_semicolon = false;
    for token in tokens(sql, Backslash::infer(sql, ending)) {
        if token.kind == TokenKind::Comment {
            continue;
        }
        if token.text == ";" {
            pending_semicolon = writer.previous.is_some();
            continue;
        }
        if std::mem::take(&mut pending_semicolon) {
            findings.inner_semicolon = true;
            writer.push(Token { kind: TokenKind::Punctuation, text: ";", ..token });
        }
        writer.push(token);
    }
    findings
}

/// `IN (...)` or `ARRAY[...]` that has held only constants so far.
struct ConstantList {
    /// Where the first element ends, once there is one.
    first_element_end: Option<TemplatePosition>,
}

/// A point in a template, to which it can be cut back.
struct TemplatePosition {
    len: usize,
    placeholders: u32,
}

/// Builds a template one token at a time.
struct TemplateWriter<'a, 'sql> {
    out: &'a mut String,
    previous: Option<Token<'sql>>,
    /// A sign in front of an operand, held back in case that is a number.
    sign: Option<Token<'sql>>,
    /// How many placeholders have been written.
    placeholders: u32,
    list: Option<ConstantList>,
}

impl<'sql> TemplateWriter<'_, 'sql> {
    /// Adds a token, unless it is the sign of a number or the continuation of a string.
    #[inline]
    fn push(&mut self, token: Token<'sql>) {
        if let Some(sign) = self.sign.take()
            && token.kind != TokenKind::Number
        {
            self.append(sign);
        }
        if token.kind == TokenKind::Operator && matches!(token.text, "-" | "+") && self.expects_operand() {
            self.sign = Some(token);
        } else if token.kind != TokenKind::Text
            || self.previous.is_none_or(|previous| previous.kind != TokenKind::Text)
        {
            // Strings on successive lines are one constant.
            self.append(token);
        }
    }

    /// Writes a token, with a space before it if it needs one.
    #[inline]
    fn append(&mut self, token: Token<'sql>) {
        let is_constant = matches!(
            token.kind,
            TokenKind::Number | TokenKind::Text | TokenKind::DollarText | TokenKind::Parameter
        );
        if !is_constant && token.text != "," {
            self.end_list(&token);
        }
        if self.needs_space(&token) {
            self.out.push(' ');
        }
        if is_constant {
            self.append_placeholder();
        } else {
            let start = self.out.len();
            self.out.push_str(token.text);
            if token.kind == TokenKind::Word {
                self.out[start..].make_ascii_lowercase();
            } else if matches!(token.text, "(" | "[")
                && self.previous.is_some_and(|word| word.is_word("in") || word.is_word("array"))
            {
                self.list = Some(ConstantList { first_element_end: None });
            }
        }
        self.previous = Some(token);
    }

    fn append_placeholder(&mut self) {
        self.placeholders += 1;
        self.out.push('$');
        match char::from_digit(self.placeholders, 10) {
            Some(digit) => self.out.push(digit),
            None => _ = write!(self.out, "{}", self.placeholders),
        }
        if let Some(list) = &mut self.list {
            list.first_element_end
                .get_or_insert(TemplatePosition { len: self.out.len(), placeholders: self.placeholders });
        }
    }

    /// Ends the list of constants, if one is open, at a token that is no constant.
    ///
    /// A complete list keeps only its first element, so that its length makes no new shape.
    fn end_list(&mut self, token: &Token) {
        if let Some(list) = self.list.take()
            && let Some(first_end) = list.first_element_end
            && matches!(token.text, ")" | "]")
        {
            self.out.truncate(first_end.len);
            self.out.push_str(", ...");
            self.placeholders = first_end.placeholders;
        }
    }

    /// Whether a `+` or `-` at this point would be a sign, and not a binary operator.
    fn expects_operand(&self) -> bool {
        self.previous.is_none_or(|previous| match previous.kind {
            TokenKind::Operator => true,
            TokenKind::Punctuation => !matches!(previous.text, ")" | "]"),
            _ => is_keyword(&previous),
        })
    }

    #[inline]
    fn needs_space(&self, token: &Token) -> bool {
        let Some(previous) = &self.previous else { return false };
        if previous.kind == TokenKind::Punctuation && matches!(previous.text, "(" | "[" | "." | "::") {
            return false;
        }
        token.kind != TokenKind::Punctuation
            || (token.text == "("
                && (!matches!(previous.kind, TokenKind::Word | TokenKind::QuotedName)
                    || is_keyword(previous)))
    }
}
