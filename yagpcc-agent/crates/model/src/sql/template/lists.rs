//! Shortens lists, so that neither their length nor the way in which each value is written makes a new shape.
//!
//! A list of constants after `IN` or `ARRAY` becomes `$1, ...`. The rows of `VALUES` become one row, so a bulk insert
//! has the template of a single one.

use super::constants::{Rest, after_casts, after_constant, after_ellipsis, after_mark, after_name};
use crate::sql::{
    keywords::is_keyword,
    lexer::{Token, TokenKind},
};

/// How deeply rows may nest. Deeper ones are copied, which bounds the stack and how often a token is looked at.
const MAX_DEPTH: u32 = 8;

/// How many different rows of one `VALUES` each further row is compared with.
const MAX_COMPARED_ROWS: usize = 16;

const PLACEHOLDER: Token = Token { kind: TokenKind::Parameter, start: 0, text: "$1" };
const OPENING: Token = punctuation("(");
const CLOSING: Token = punctuation(")");
const COMMA: Token = punctuation(",");
const AND_SO_ON: Token = punctuation(", ...");

const fn punctuation(text: &'static str) -> Token<'static> {
    Token { kind: TokenKind::Punctuation, start: 0, text }
}

/// Whether a bracket after these tokens may open a list that is shortened.
#[inline]
pub fn may_follow(tokens: &[Token]) -> bool {
    match tokens {
        [.., last] if last.is_word("in") || last.is_word("array") || last.is_word("values") => true,
        [.., verb, _] => verb.is_word("execute"),
        _ => false,
    }
}

/// The tokens with their lists shortened.
pub fn shorten<'sql>(tokens: &[Token<'sql>]) -> Vec<Token<'sql>> {
    let mut out = Vec::with_capacity(tokens.len().min(256) + 2);
    copy(tokens, Place::Statement, 0, &mut out);
    out
}

/// Where the tokens stand that are being copied.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Place {
    Statement,
    /// In a value of a row. There the arguments of a call are values too.
    Value,
}

/// Copies tokens, and shortens the lists among them. They lie inside `depth` rows.
fn copy<'sql>(mut rest: Rest<'_, 'sql>, mut place: Place, depth: u32, out: &mut Vec<Token<'sql>>) {
    if depth > MAX_DEPTH {
        return out.extend_from_slice(rest);
    }
    while let [token, after @ ..] = rest {
        let begins_query = |next: &Token| next.is_any_word(&["select", "with", "values"]);
        if place == Place::Value && token.text == "(" {
            if !after.first().is_some_and(begins_query) {
                rest = copy_row(rest, depth, out).unwrap_or_default();
                continue;
            }
            place = Place::Statement;
        }
        out.push(*token);
        rest = after;
        if token.kind != TokenKind::Word {
            continue;
        }
        rest = match after {
            [next, ..] if next.text == "(" && token.is_word("values") => copy_rows(after, depth, out),
            [next, ..] if next.text == "(" && token.is_word("in") => {
                copy_list(after, ")", out).unwrap_or(after)
            }
            [next, ..] if next.text == "[" && token.is_word("array") => {
                copy_list(after, "]", out).unwrap_or(after)
            }
            [name, next, ..] if next.text == "(" && token.is_word("execute") && name.is_name() => {
                out.push(*name);
                copy_row(&after[1..], depth, out).unwrap_or_default()
            }
            _ => after,
        };
    }
}

/// Copies the rows of a `VALUES`, leaving out each that says nothing new, and returns what follows them.
fn copy_rows<'t, 'sql>(tokens: Rest<'t, 'sql>, depth: u32, out: &mut Vec<Token<'sql>>) -> Rest<'t, 'sql> {
    let start = out.len();
    let mut rest = copy_row(tokens, depth, out).unwrap_or_default();
    if next_row(rest).is_none() {
        return rest;
    }
    let mut kept = vec![out.split_off(start)];
    let mut row = Vec::new();
    while let Some(next) = next_row(rest) {
        row.clear();
        let Some(after) = copy_row(next, depth, &mut row) else {
            // The text is cut in this row.
            rest = &[];
            break;
        };
        rest = after;
        if !kept.iter_mut().take(MAX_COMPARED_ROWS).any(|earlier| absorb(earlier, &row)) {
            kept.push(row.clone());
        }
    }
    out.extend(kept.join(&COMMA));
    rest
}

/// What follows the comma, if another row comes next or the text ends there.
fn next_row<'t, 'sql>(tokens: Rest<'t, 'sql>) -> Option<Rest<'t, 'sql>> {
    let (comma, rest) = tokens.split_first()?;
    (comma.text == "," && after_mark(rest, "(").is_some()).then_some(rest)
}

/// Copies the row that opens at the first token, with a placeholder for each value that is a constant.
///
/// It returns what follows the row, or `None` if the text ends in it.
fn copy_row<'t, 'sql>(
    tokens: Rest<'t, 'sql>,
    depth: u32,
    out: &mut Vec<Token<'sql>>,
) -> Option<Rest<'t, 'sql>> {
    let (opening, mut rest) = tokens.split_first()?;
    out.push(*opening);
    loop {
        if let Some(after) = after_lone_constant(rest) {
            out.push(PLACEHOLDER);
            rest = after;
        } else {
            let (value, after) = rest.split_at(value_len(rest));
            copy(value, Place::Value, depth + 1, out);
            rest = after;
        }
        let (separator, after) = rest.split_first()?;
        out.push(*separator);
        rest = after;
        if separator.text != "," {
            return Some(rest);
        }
    }
}

/// What follows a constant that is all of a value.
#[inline]
fn after_lone_constant<'t, 'sql>(tokens: Rest<'t, 'sql>) -> Option<Rest<'t, 'sql>> {
    after_constant(tokens)
        .filter(|after| after.first().is_none_or(|next| matches!(next.text, "," | ")" | "]")))
}

/// How many tokens come before the comma or the bracket that ends a value.
fn value_len(tokens: &[Token]) -> usize {
    let mut depth = 0_usize;
    let end = tokens.iter().position(|token| {
        match token.text {
            "," | ")" | "]" if depth == 0 => return true,
            "(" | "[" => depth += 1,
            ")" | "]" => depth -= 1,
            _ => {}
        }
        false
    });
    end.unwrap_or(tokens.len())
}

/// The values of a whole row.
fn values<'t, 'sql>(row: Rest<'t, 'sql>) -> impl Iterator<Item = Rest<'t, 'sql>> {
    let mut rest = &row[1..];
    std::iter::from_fn(move || {
        let (value, after) = rest.split_at(value_len(rest));
        rest = after.get(1..)?;
        Some(value)
    })
}

/// Makes the row `kept` stand for `row` too, if they differ only where one of them has a constant.
///
/// It takes the expression in such a place, so the order of rows with and without a null makes no difference.
fn absorb<'sql>(kept: &mut Vec<Token<'sql>>, row: &[Token<'sql>]) -> bool {
    if is_same(kept, row) {
        return true;
    }
    if values(kept).count() != values(row).count() {
        return false;
    }
    let mut merged = vec![OPENING];
    for (earlier, later) in values(kept).zip(values(row)) {
        if is_same(earlier, &[PLACEHOLDER]) {
            merged.extend_from_slice(later);
        } else if is_same(later, &[PLACEHOLDER]) || is_same(earlier, later) {
            merged.extend_from_slice(earlier);
        } else {
            return false;
        }
        merged.push(COMMA);
    }
    merged.pop();
    merged.push(CLOSING);
    *kept = merged;
    true
}

/// Whether two runs of tokens have one template.
fn is_same(one: &[Token], other: &[Token]) -> bool {
    one.len() == other.len()
        && one.iter().zip(other).all(|(one, other)| match one.kind {
            TokenKind::Word => other.is_word(one.text),
            _ if one.is_constant() => other.is_constant(),
            _ => one.text == other.text,
        })
}

/// An element of a list that has several constants: `(1, 'a')`, `row(1, 'a')` or `to_date('1', 'J')`.
#[derive(Clone, Copy)]
struct Tuple<'t, 'sql> {
    /// The name before the parenthesis, if there is one.
    function: Rest<'t, 'sql>,
    constants: usize,
}

/// The tuple at the first token, and what follows it.
fn tuple<'t, 'sql>(tokens: Rest<'t, 'sql>) -> Option<(Tuple<'t, 'sql>, Rest<'t, 'sql>)> {
    let first = tokens.first().filter(|first| !is_keyword(first))?;
    let opening = if first.text == "(" { tokens } else { after_name(tokens)? };
    let mut tuple = Tuple { function: &tokens[..tokens.len() - opening.len()], constants: 0 };
    let mut rest = after_mark(opening, "(")?;
    loop {
        rest = after_constant(rest)?;
        tuple.constants += 1;
        if let Some(after) = after_mark(rest, ")") {
            return Some((tuple, after_casts(after)?));
        }
        rest = after_mark(rest, ",")?;
    }
}

/// Writes the first element of the list that opens at the first token, and `...` for the others. It returns what
/// follows the list, or `None` if its elements are not all constants, or tuples of one kind.
fn copy_list<'t, 'sql>(
    tokens: Rest<'t, 'sql>,
    closing: &str,
    out: &mut Vec<Token<'sql>>,
) -> Option<Rest<'t, 'sql>> {
    let (opening, mut rest) = tokens.split_first()?;
    let mut first_tuple: Option<Tuple> = None;
    let mut is_first = true;
    loop {
        rest = if let Some(after) = after_lone_constant(rest) {
            after
        } else if !is_first && is_cut_element(rest) {
            &[]
        } else if let Some(after) = after_ellipsis(rest).filter(|_| !is_first) {
            after
        } else {
            let (tuple, after) = tuple(rest).filter(|(_, after)| !after.is_empty())?;
            let first = first_tuple.get_or_insert(tuple);
            (first.constants == tuple.constants && is_same(first.function, tuple.function))
                .then_some(after)?
        };
        is_first = false;
        if after_mark(rest, closing).is_some() {
            break;
        }
        rest = after_mark(rest, ",")?;
    }
    out.push(*opening);
    if let Some(tuple) = first_tuple {
        out.extend_from_slice(tuple.function);
        out.extend([OPENING, PLACEHOLDER]);
        out.extend((1..tuple.constants).flat_map(|_| [COMMA, PLACEHOLDER]));
        out.push(CLOSING);
    } else {
        out.push(PLACEHOLDER);
    }
    out.push(AND_SO_ON);
    out.extend(rest.first());
    Some(rest.get(1..).unwrap_or_default())
}

/// Whether the text ends in the element that begins at the first token.
fn is_cut_element(tokens: &[Token]) -> bool {
    /// The longest element that is looked at. Without a limit, lists in lists would be read again and again.
    const MAX_TOKENS: usize = 256;
    tokens.len() <= MAX_TOKENS && value_len(tokens) == tokens.len()
}
