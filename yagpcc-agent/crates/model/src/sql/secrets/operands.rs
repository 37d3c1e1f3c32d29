//! Finds the values that a name is given, or is compared with.

use std::ops::Range;

use super::{matching::is_among, outline::Outline};

/// The most tokens between a name and its operator, as in `(pwd)::character varying(20) = `.
const MAX_TYPE_TOKENS: usize = 12;
/// Words that can stand between a name and its operator, in a cast or a declaration.
const TYPE_WORDS: &str = "bpchar bytea char character citext constant not null set text uuid varchar varying";

/// The operators and words that test for equality or match a pattern. A plan has `~~` for LIKE, and `~` for SIMILAR TO.
const MATCHING: &str = "= == <> != like ilike in ~~ !~~ ~~* !~~* ~ !~ ~* !~* ^@";
/// These count only beside a string, since a number there is a count or a length.
const ORDERING: &str = "< <= > >=";

/// The functions whose result is their argument, a part of it or a digest of it.
const PASSING_FUNCTIONS: &str = "btrim cast coalesce convert_from convert_to crypt decode digest encode greatest least \
    left lower ltrim md5 nullif nvl regexp_replace replace right rtrim sha256 sha512 split_part substr substring trim upper";
/// The functions that compare their arguments.
const COMPARING_FUNCTIONS: &str = "nullif position regexp_like regexp_match starts_with strpos";
/// A name is followed out through this many calls and brackets.
const MAX_WRAPPINGS: usize = 8;

/// The first token of the value that is assigned to the name at a token, or compared with it.
pub fn value_after(outline: &Outline, name: usize) -> Option<usize> {
    let mut at = name + 1;
    while at < name + MAX_TYPE_TOKENS {
        let token = outline.at(at);
        let next = outline.at(at + 1);
        if (token.text == ":" && next.text == "=")
            || (token.is_word("distinct") && next.is_word("from"))
            || (token.is_word("similar") && next.is_word("to"))
        {
            return Some(at + 2);
        }
        if is_among(token.text, MATCHING)
            || is_among(token.text, "=> : default value")
            || (is_among(token.text, ORDERING) && next.is_string())
        {
            return Some(at + 1);
        }
        if token.text == "::" || token.is_word("collate") {
            at += 2;
        } else if token.text == "(" {
            at = outline.next_sibling(at);
        } else if token.text == ")" || token.is_word("is") || is_among(token.text, TYPE_WORDS) {
            at += 1;
        } else {
            return None;
        }
    }
    None
}

/// The tokens of the value that is compared with what begins at `first`, and stands before it.
fn value_before(outline: &Outline, first: usize) -> Option<Range<usize>> {
    let operator = outline.before(first);
    let is_distinct = operator.is_word("from") && outline.before(first - 1).is_word("distinct");
    let value = outline.expression_to(first.checked_sub(2)?);
    let is_ordered = is_among(operator.text, ORDERING) && outline.at(value.start).is_string();
    (is_among(operator.text, MATCHING) || is_distinct || is_ordered).then_some(value)
}

/// The tokens of each value that a name is given or compared with, also through calls as in `lower(name) = 'x'`.
pub fn values(outline: &Outline, mut name: Range<usize>) -> Vec<Range<usize>> {
    let mut values = Vec::new();
    if name.start >= 2 && outline.before(name.start).is_any_word(&["as", "into"]) {
        values.push(outline.expression_to(name.start - 2));
    }
    for _ in 0..MAX_WRAPPINGS {
        values.extend(value_after(outline, name.end - 1).map(|first| outline.expression_from(first)));
        values.extend(value_before(outline, name.start));

        let Some(bracket) = outline.parent(name.start).filter(|&at| outline.at(at).text == "(") else {
            break;
        };
        let function = outline.before(bracket).text;
        let end = outline.next_sibling(bracket);
        let is_alone = name.start == bracket + 1 && outline.expression_from(name.start).end + 1 == end;
        if is_among(function, COMPARING_FUNCTIONS) {
            values.push(outline.group_from(bracket + 1));
        }
        if is_among(function, PASSING_FUNCTIONS) {
            name = outline.name_start(bracket - 1)..end;
        } else if is_alone || function.eq_ignore_ascii_case("in") {
            name = bracket..end;
        } else {
            break;
        }
    }
    values
}
