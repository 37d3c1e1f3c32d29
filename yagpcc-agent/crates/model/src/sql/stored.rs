//! Masks what an earlier release stored, which recognised fewer credentials.
//!
//! Each function returns its argument borrowed if nothing changes, and changes nothing in its own result.

use std::{borrow::Cow, ops::Range};

use super::{
    ending::TextEnding,
    keywords::is_keyword,
    lexer::{Backslash, Token, TokenKind, tokens},
    secrets::{self, HiddenWords, MASK, Quotes, STARS},
};

/// Words besides the template's own keywords that stand next to a constant in well-formed SQL.
const WORDS_BESIDE_CONSTANTS: &str = "\
    active after asc at before bigint box cache circle collate cost csv date day default delimiter desc \
    distributed do encoding end escape every exclusive execute external fetch first following for foreign \
    format group header hour ignore ilike immutable inclusive increment inet instead int integer interval \
    into is json jsonb language like line location log login lseg maxvalue minute minvalue month name \
    newline no null nulls numeric only options order partition passing password percent point polygon \
    preceding program quote reject returning row rows second segment similar stable start strict text \
    threshold time timestamp timestamptz to uescape until uuid valid value version volatile window year \
    zone";

/// A statement's text without its credentials. It may have been cut.
pub fn mask_stored_text(text: &str) -> Cow<'_, str> {
    until_stable(text, |text| secrets::replace(text, &find_secrets(text)))
}

/// An error message without credentials. `statement` is the text of the statement that failed, or empty
/// if that is gone. Give it as it was stored, before it is masked: its secrets are looked for in the message.
pub fn mask_stored_message<'a>(statement: &str, message: &'a str) -> Cow<'a, str> {
    // The words of a password that was masked at the time are not known, and a function can raise them bare.
    let is_block = statement.trim_start().get(..2).is_some_and(|start| start.eq_ignore_ascii_case("do"));
    if statement.contains(MASK) && !message.is_empty() && (is_block || !message.contains(STARS)) {
        return if message == STARS { message.into() } else { STARS.into() };
    }
    let found = find_secrets(statement);
    let hidden = HiddenWords::of(statement, &found);
    let has_secret = !found.is_empty()
        || statement.contains(MASK)
        || secrets::may_quote_secret_parameter(statement, message);
    let quotes = if has_secret { Quotes::Hide } else { Quotes::Keep };
    until_stable(message, |message| secrets::mask_message(message, quotes, &hidden))
}

/// A plan's text, template or analysis without credentials. `statement` is the text of the statement that
/// it belongs to, masked or not, or empty if that is gone. If that has a secret, every string is masked.
pub fn mask_stored_plan<'a>(statement: &str, plan: &'a str) -> Cow<'a, str> {
    if statement.contains(MASK) || !find_secrets(statement).is_empty() {
        return until_stable(plan, secrets::mask_plan_strings);
    }
    until_stable(plan, secrets::mask_plan)
}

/// A statement's template without credentials, and without the contents of its strings.
///
/// Earlier releases ended a string at `\'` even with `standard_conforming_strings` off, and so took what
/// followed for SQL. A template that reads like that is cut short at its first placeholder.
pub fn mask_stored_template(template: &str) -> Cow<'_, str> {
    until_stable(template, |template| {
        let all: Vec<Token> = tokens(template, Backslash::Plain).collect();
        match all.iter().position(|token| token.kind == TokenKind::Parameter) {
            Some(first) if is_inside_out(&all[first..]) => template[..all[first].end()].into(),
            _ => secrets::replace(template, &find_secrets(template)),
        }
    })
}

/// The secrets in a stored text, which is read as cut since it may have been.
fn find_secrets(text: &str) -> Vec<Range<usize>> {
    if secrets::is_suspect(text) { secrets::find(text, TextEnding::Cut) } else { Vec::new() }
}

/// Whether the tokens from a template's first placeholder on look like the content of a string.
fn is_inside_out(tokens: &[Token]) -> bool {
    let is_placeholder = |token: &Token| token.kind == TokenKind::Parameter;
    let is_name = |token: &Token| {
        token.kind == TokenKind::Word
            && !is_keyword(token)
            && !secrets::is_among(token.text, WORDS_BESIDE_CONSTANTS)
    };
    // A second escaped quote leaves its backslash outside any string.
    let has_backslash = tokens.iter().any(|token| token.text == "\\");
    // One name after a constant is an alias.
    let has_prose = tokens.windows(3).any(|next| {
        is_placeholder(&next[0]) && is_name(&next[1]) && (is_name(&next[2]) || is_placeholder(&next[2]))
    });
    // The quote that closed the string opened another, which ran to the end of the text.
    let ends_in_string = matches!(tokens, [.., name, last] if is_name(name) && is_placeholder(last));
    // The apostrophe of a contraction, as in "it\'s", ended the string.
    let has_suffix = tokens
        .windows(2)
        .any(|next| is_placeholder(&next[0]) && matches!(next[1].text, "s" | "t" | "ll" | "re" | "ve"));
    has_backslash || has_prose || ends_in_string || (has_suffix && tokens.last().is_some_and(is_placeholder))
}

/// Masks again until nothing changes, since a mask can alter how the text around it is read.
fn until_stable(original: &str, mask: impl Fn(&str) -> Cow<'_, str>) -> Cow<'_, str> {
    const MAX_ROUNDS: usize = 8;
    let mut text = Cow::Borrowed(original);
    for _ in 0..MAX_ROUNDS {
        let masked = mask(&text);
        if masked == text {
            return text;
        }
        text = masked.into_owned().into();
    }
    // A text that never settles is hidden whole.
    MASK.into()
}
