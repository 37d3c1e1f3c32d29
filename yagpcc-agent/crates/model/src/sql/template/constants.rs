//! Recognises a constant in all the ways in which drivers and people write one.
//!
//! Each function takes the tokens from some point on, and returns those that follow what it has recognised. A text
//! can be cut anywhere, so what has begun as a constant and meets the end of the text counts as one.

use crate::sql::{
    keywords::is_keyword,
    lexer::{Token, TokenKind},
};

/// How deeply brackets may nest in a constant. It bounds the stack, and how often a token is looked at.
const MAX_DEPTH: u32 = 8;

/// The words that are values.
const VALUE_WORDS: [&str; 4] = ["null", "true", "false", "default"];

/// Words that continue the name of a type, as in `timestamp with time zone` and `interval day to second`.
const TYPE_WORDS: [&str; 15] = [
    "array",
    "character",
    "day",
    "hour",
    "minute",
    "month",
    "precision",
    "second",
    "time",
    "to",
    "varying",
    "with",
    "without",
    "year",
    "zone",
];

/// Words besides the template's keywords that come before a constant and name no type.
const PREFIX_WORDS: [&str; 5] = ["both", "distinct", "leading", "trailing", "variadic"];

/// The tokens from some point to the end of the text.
pub type Rest<'t, 'sql> = &'t [Token<'sql>];

/// What follows a constant, with any casts: `1`, `null`, `date '2026-01-01'`, `('7'::int4)` or `array[1, 2]`.
#[inline]
pub fn after_constant<'t, 'sql>(tokens: Rest<'t, 'sql>) -> Option<Rest<'t, 'sql>> {
    after_nested_constant(tokens, 0)
}

fn after_nested_constant<'t, 'sql>(tokens: Rest<'t, 'sql>, depth: u32) -> Option<Rest<'t, 'sql>> {
    let (first, rest) = tokens.split_first().filter(|_| depth < MAX_DEPTH)?;
    if first.is_constant() {
        return after_casts(rest);
    }
    let next = rest.first().map_or("", |next| next.text);
    let rest = match first.text {
        "-" | "+" => after_nested_constant(rest, depth + 1)?,
        "(" => after_mark(after_nested_constant(rest, depth + 1)?, ")")?,
        "[" => after_elements(rest, depth + 1)?,
        _ if first.is_any_word(&VALUE_WORDS) || (rest.is_empty() && begins_value_word(first)) => rest,
        _ if next == "[" && first.is_word("array") => after_elements(&rest[1..], depth + 1)?,
        _ if next == "(" && first.is_word("cast") => match after_nested_constant(&rest[1..], depth + 1)? {
            [keyword, name @ ..] if keyword.is_word("as") => after_mark(after_type(name)?, ")")?,
            [] => &[],
            _ => return None,
        },
        _ if is_keyword(first) || first.is_any_word(&PREFIX_WORDS) => return None,
        _ => {
            let (_, rest) = after_type(tokens)?.split_first().filter(|(value, _)| value.is_constant())?;
            after_type_words(rest)?
        }
    };
    after_casts(rest)
}

fn begins_value_word(token: &Token) -> bool {
    let mut starts = VALUE_WORDS.iter().filter_map(|word| word.get(..token.text.len()));
    starts.any(|start| token.is_word(start))
}

/// What follows a mark of punctuation that has to come next.
#[inline]
pub fn after_mark<'t, 'sql>(tokens: Rest<'t, 'sql>, mark: &str) -> Option<Rest<'t, 'sql>> {
    match tokens {
        [first, rest @ ..] => (first.text == mark).then_some(rest),
        [] => Some(tokens),
    }
}

/// What follows the `...` of a list that is a template's already.
pub fn after_ellipsis<'t, 'sql>(tokens: Rest<'t, 'sql>) -> Option<Rest<'t, 'sql>> {
    let (dots, rest) = tokens.split_first_chunk::<3>()?;
    dots.iter().all(|dot| dot.text == ".").then_some(rest)
}

/// What follows an array's constants and its closing bracket.
fn after_elements<'t, 'sql>(mut rest: Rest<'t, 'sql>, depth: u32) -> Option<Rest<'t, 'sql>> {
    loop {
        if let Some(after) = after_mark(rest, "]") {
            return Some(after);
        }
        rest = after_ellipsis(rest).or_else(|| after_nested_constant(rest, depth))?;
        rest = after_mark(rest, ",").unwrap_or(rest);
    }
}

/// What follows any number of `::type`.
#[inline]
pub fn after_casts<'t, 'sql>(mut rest: Rest<'t, 'sql>) -> Option<Rest<'t, 'sql>> {
    while let [first, name @ ..] = rest
        && first.text == "::"
    {
        rest = after_type(name)?;
    }
    Some(rest)
}

/// What follows a name that may have a schema.
pub fn after_name<'t, 'sql>(tokens: Rest<'t, 'sql>) -> Option<Rest<'t, 'sql>> {
    match tokens {
        [schema, dot, rest @ ..] if schema.is_name() && dot.text == "." => {
            Some(rest.get(1..).unwrap_or_default())
        }
        [name, rest @ ..] => name.is_name().then_some(rest),
        [] => Some(tokens),
    }
}

fn after_type<'t, 'sql>(tokens: Rest<'t, 'sql>) -> Option<Rest<'t, 'sql>> {
    after_type_words(after_name(tokens)?)
}

/// What follows the rest of a type's name: further words, modifiers in parentheses, and an array's brackets.
fn after_type_words<'t, 'sql>(mut rest: Rest<'t, 'sql>) -> Option<Rest<'t, 'sql>> {
    while let [first, after @ ..] = rest {
        rest = match first.text {
            "(" | "[" => {
                let is_modifier =
                    |token: &&Token| token.kind != TokenKind::Punctuation || matches!(token.text, "," | ".");
                let modifiers = after.iter().take_while(is_modifier).count();
                after_mark(&after[modifiers..], if first.text == "(" { ")" } else { "]" })?
            }
            _ if first.kind == TokenKind::Word && (after.is_empty() || first.is_any_word(&TYPE_WORDS)) => {
                after
            }
            _ => break,
        };
    }
    Some(rest)
}
