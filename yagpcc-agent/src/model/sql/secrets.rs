//! Hides passwords. Where it cannot tell what belongs to one, it hides more.

use std::{borrow::Cow, ops::Range, sync::LazyLock};

use regex::bytes::{Regex, RegexBuilder};

use super::lexer::{Kind, Token, dollar_body, tokens};

const MASK: &str = "'********'";

/// Function bodies are searched as SQL down to this depth, and hidden whole below it.
const BODY_DEPTH: u32 = 3;

fn pattern(pattern: &str) -> Regex {
    RegexBuilder::new(pattern).case_insensitive(true).unicode(false).build().expect("the pattern is valid")
}

/// Inside a string: a connection string, a URL with a password, or SQL that is built as text.
static EMBEDDED: LazyLock<Regex> = LazyLock::new(|| {
    pattern(r#"password\s*(=|(e|u&)?['"$%\\])|(role|user)\s(?s:.*)password|://[^/@\s]*:[^\s]*@"#)
});

/// A string that stops short of its password, which a later one then supplies.
static UNFINISHED: LazyLock<Regex> = LazyLock::new(|| pattern(r"password[\s=']*(%|$)"));

static HINT: LazyLock<Regex> = LazyLock::new(|| pattern("password|://"));

/// Whether the text around this token is worth a pass of [`mask`].
#[inline]
pub fn is_suspect(token: &Token) -> bool {
    match token.kind {
        Kind::Word => token.text.len() >= "password".len() && names_password(token),
        Kind::QuotedName => names_password(token),
        Kind::Text | Kind::DollarText | Kind::Comment => HINT.is_match(token.text.as_bytes()),
        _ => false,
    }
}

/// `PASSWORD` itself, and options such as `sslpassword`.
fn names_password(token: &Token) -> bool {
    matches!(token.kind, Kind::Word | Kind::QuotedName)
        && token
            .text
            .trim_end_matches('"')
            .as_bytes()
            .last_chunk::<8>()
            .is_some_and(|end| end.eq_ignore_ascii_case(b"password"))
}

/// `sql` with every password replaced; borrowed if it has none.
pub fn mask(sql: &str, cut: bool) -> Cow<'_, str> {
    let mut secrets = Vec::new();
    find(sql, 0, BODY_DEPTH, cut, &mut secrets);
    if secrets.is_empty() {
        return sql.into();
    }
    let (mut masked, mut copied) = (String::new(), 0);
    for secret in secrets {
        masked.extend([&sql[copied..secret.start], MASK]);
        copied = secret.end;
    }
    (masked + &sql[copied..]).into()
}

fn find(sql: &str, offset: usize, depth: u32, cut: bool, secrets: &mut Vec<Range<usize>>) {
    let (mut expected, mut compared, mut building) = (false, false, false);
    for token in tokens(sql) {
        let range = offset + token.start..offset + token.end();
        let embeds = || {
            // A URL can be cut between its password and its `@`.
            EMBEDDED.is_match(token.text.as_bytes())
                || (cut && token.end() == sql.len() && token.text.contains("://"))
        };
        match token.kind {
            // With `standard_conforming_strings` off, that quote did not end the password.
            Kind::Text if expected && token.text.contains("\\'") => {
                return secrets.push(range.start..offset + sql.len());
            }
            // It stays expected, since a string can go on in the next line.
            Kind::Text | Kind::DollarText if expected || building => secrets.push(range),
            // The wrong quotes are a syntax error, and still someone's password.
            Kind::QuotedName if expected && !compared => {
                secrets.push(range);
                expected = false;
            }
            Kind::DollarText if depth > 0 && !is_connection_string(dollar_body(token.text).1) => {
                let (start, body) = dollar_body(token.text);
                find(body, range.start + start, depth - 1, cut, secrets);
            }
            Kind::Text | Kind::DollarText if embeds() => {
                building = UNFINISHED.is_match(token.text.as_bytes());
                secrets.push(range);
            }
            Kind::Punctuation if token.text == ";" => (expected, building) = (false, false),
            Kind::Comment if embeds() => {
                let closing = if token.text.ends_with("*/") { 2 } else { 0 };
                secrets.push(range.start + 2..range.end - closing);
            }
            Kind::Comment => {}
            Kind::Operator if matches!(token.text, "=" | "=>") => compared = true,
            _ => (expected, compared) = (names_password(&token), false),
        }
    }
}

/// A dollar-quoted string may hold these instead of code, with no quotes around the password.
fn is_connection_string(body: &str) -> bool {
    static START: LazyLock<Regex> = LazyLock::new(|| pattern(r"^\s*\w+(\s*=|://)|://[^/@\s]*:[^\s]*@"));
    START.is_match(body.as_bytes())
}
