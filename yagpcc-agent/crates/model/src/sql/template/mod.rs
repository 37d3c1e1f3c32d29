//! Reduces a statement to its template: lower case, one way of spacing, no comments, and a
//! numbered placeholder for each constant or parameter.
//!
//! `lists` takes out what depends on how many values a statement has, `names` what a program has made up for a
//! name, and `block` finds the code of a `DO`.
//!
//! `query_id` is the hash of the template, so any change to the output changes ids that users have kept.

mod block;
mod constants;
mod lists;
mod names;

use std::fmt::Write;

pub use block::has_unread_block;
pub use names::without_counters;

use self::block::Body;
use super::{
    ending::TextEnding,
    keywords::is_keyword,
    lexer::{Backslash, Token, TokenKind, tokens},
};

/// What becomes of the names that a program has generated.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum GeneratedNames {
    Replace,
    Keep,
}

/// What was noticed on the way, so that most texts need no second pass.
#[derive(Default)]
pub struct TemplateFindings {
    /// The text has a semicolon with tokens on both sides of it.
    pub inner_semicolon: bool,
    /// The template has the code of a `DO`.
    pub has_block: bool,
    /// A part of a name has been replaced.
    pub replaced_name: bool,
}

/// Replaces the contents of `out` with the template of `sql`.
pub fn write(sql: &str, ending: TextEnding, names: GeneratedNames, out: &mut String) -> TemplateFindings {
    out.clear();
    let mut writer = TemplateWriter { out, names, placeholders: 0, findings: TemplateFindings::default() };
    writer.write_code(sql, ending, Code::Statements);
    writer.findings
}

/// What kind of text is being read.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Code {
    /// What the client sent.
    Statements,
    /// The PL/pgSQL of a `DO`.
    Block,
}

/// The tokens that a template is made of. They lack comments, the signs of numbers, the continuations of strings,
/// semicolons that separate nothing, and the repeated elements of lists.
fn significant_tokens(sql: &str, ending: TextEnding, code: Code) -> Vec<Token<'_>> {
    let mut kept: Vec<Token> = Vec::with_capacity(sql.len() / 3 + 4);
    let mut has_list = false;
    for token in tokens(sql, Backslash::infer(sql, ending)) {
        match token.kind {
            TokenKind::Comment => continue,
            TokenKind::Number if ends_in_sign(&kept) => _ = kept.pop(),
            // Strings on successive lines are one constant.
            TokenKind::Text if kept.last().is_some_and(|last| last.kind == TokenKind::Text) => continue,
            TokenKind::Punctuation => match token.text {
                ";" if kept.last().is_none_or(|last| last.text == ";") => continue,
                "(" | "[" => has_list = has_list || lists::may_follow(&kept),
                _ => {}
            },
            TokenKind::Operator if code == Code::Block && token.text == "=" => {
                if let Some(colon) = kept.last_mut().filter(|last| last.text == ":") {
                    *colon = Token { text: ":=", ..token };
                    continue;
                }
            }
            _ => {}
        }
        kept.push(token);
    }
    kept.pop_if(|last| last.text == ";");
    if ends_in_sign(&kept) {
        // The text may have been cut before a number.
        kept.pop();
    }
    if has_list { lists::shorten(&kept) } else { kept }
}

/// Whether the last token is a `+` or a `-` that is a sign, and not a binary operator.
#[inline]
fn ends_in_sign(tokens: &[Token]) -> bool {
    let [before @ .., last] = tokens else { return false };
    matches!(last.text, "-" | "+")
        && before.last().is_none_or(|previous| match previous.kind {
            TokenKind::Operator => true,
            TokenKind::Punctuation => !matches!(previous.text, ")" | "]"),
            _ => is_keyword(previous),
        })
}

#[inline]
fn needs_space(previous: &Token, token: &Token) -> bool {
    if previous.kind == TokenKind::Punctuation && matches!(previous.text, "(" | "[" | "." | "::") {
        return false;
    }
    token.kind != TokenKind::Punctuation
        || (token.text == "(" && (!previous.is_name() || is_keyword(previous)))
}

/// Spells out tokens.
struct TemplateWriter<'a> {
    out: &'a mut String,
    names: GeneratedNames,
    /// How many placeholders have been written.
    placeholders: u32,
    findings: TemplateFindings,
}

impl TemplateWriter<'_> {
    fn write_code(&mut self, sql: &str, ending: TextEnding, code: Code) {
        let tokens = significant_tokens(sql, ending, code);
        let mut statement_start = 0;
        for (at, token) in tokens.iter().enumerate() {
            if at > 0 && needs_space(&tokens[at - 1], token) {
                self.out.push(' ');
            }
            match token.kind {
                TokenKind::Word | TokenKind::QuotedName => {
                    let start = self.out.len();
                    self.out.push_str(token.text);
                    if token.kind == TokenKind::Word {
                        self.out[start..].make_ascii_lowercase();
                    }
                    if self.names == GeneratedNames::Replace && names::may_be_generated(token.text) {
                        self.replace_name(start, &tokens[statement_start..], at - statement_start, code);
                    }
                }
                TokenKind::Text | TokenKind::DollarText if code == Code::Statements => {
                    match block::body(&tokens[statement_start..], at - statement_start) {
                        Some(body) => self.write_block(&body, token.is_unterminated(Backslash::Plain)),
                        None => self.write_placeholder(),
                    }
                }
                _ if token.is_constant() => self.write_placeholder(),
                _ => {
                    self.out.push_str(token.text);
                    if token.text == ";" {
                        statement_start = at + 1;
                        self.findings.inner_semicolon |= code == Code::Statements;
                    }
                }
            }
        }
    }

    /// Replaces what is generated in the name that has been written from `start` on. It is token `at` of a statement.
    fn replace_name(&mut self, start: usize, statement: &[Token], at: usize, code: Code) {
        if let Some(usage) = names::usage(statement, at, code)
            && let Some(general) = names::generalize(&self.out[start..], usage)
        {
            self.out.replace_range(start.., &general);
            self.findings.replaced_name = true;
        }
    }

    /// Writes the code of a `DO` in dollar quotes. If it is cut, they stay open.
    fn write_block(&mut self, body: &Body, is_cut: bool) {
        self.findings.has_block = true;
        match body {
            Body::Plpgsql(code) => {
                self.out.push_str("$$ ");
                self.write_code(code, TextEnding::from_cut(is_cut), Code::Block);
                if !is_cut {
                    self.out.push_str(" $$");
                }
            }
            Body::Digest(digest) => _ = write!(self.out, "$$#{digest:016x}$$"),
        }
    }

    #[inline]
    fn write_placeholder(&mut self) {
        self.placeholders += 1;
        self.out.push('$');
        match char::from_digit(self.placeholders, 10) {
            Some(digit) => self.out.push(digit),
            None => _ = write!(self.out, "{}", self.placeholders),
        }
    }
}
