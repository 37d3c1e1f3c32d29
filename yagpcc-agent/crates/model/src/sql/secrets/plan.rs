//! Hides credentials in the text of a plan.

use std::{borrow::Cow, ops::Range, sync::LazyLock};

use regex::bytes::Regex;

use super::{
    all_strings, find, find_in_sql, is_suspect, merge, pattern, replace,
    text::{self, Usage},
};
use crate::sql::Ending;

/// The agent's own plans have a line that begins with this for each nested statement.
const NESTED: &str = "Nested: ";

/// A plan as EXPLAIN or the agent prints it, or its template, with its credentials masked.
pub fn mask_plan(plan: &str) -> Cow<'_, str> {
    if !is_suspect(plan) {
        return plan.into();
    }
    mask(plan, |expressions| find_in_sql(expressions, Ending::Cut, 0))
}

/// The same with every string masked. A plan can show a statement's secret with nothing around it that says so.
pub fn mask_plan_strings(plan: &str) -> Cow<'_, str> {
    mask(plan, |expressions| {
        [find_in_sql(expressions, Ending::Cut, 0), all_strings(expressions, Ending::Cut)].concat()
    })
}

/// Most of a plan reads as SQL. The lines that do not are searched one by one, so that a lone quote
/// in one of them does not turn the strings of the rest inside out.
fn mask(plan: &str, find_in_expressions: impl Fn(&str) -> Vec<Range<usize>>) -> Cow<'_, str> {
    static UNQUOTED: LazyLock<Regex> = LazyLock::new(|| {
        pattern(
            r"(?m-i)^(Nested: | *[\w ]*(Program|Command|File|URL|URI|Url|Location|Locations|Connection|Options): )",
        )
    });
    let mut secrets = Vec::new();
    let mut add = |offset: usize, found: Vec<Range<usize>>| {
        secrets.extend(found.into_iter().map(|secret| offset + secret.start..offset + secret.end));
    };
    let mut searched = 0;
    for label in UNQUOTED.find_iter(plan.as_bytes()) {
        add(searched, find_in_expressions(&plan[searched..label.start()]));
        let value = plan[label.end()..].split('\n').next().unwrap_or_default();
        if label.as_bytes() == NESTED.as_bytes() {
            add(label.end(), find(value, Ending::Cut));
        } else if text::find(value, Usage::Configuration, Ending::Whole).is_some() {
            add(label.end(), std::iter::once(0..value.len()).collect());
        }
        searched = label.end() + value.len();
    }
    add(searched, find_in_expressions(&plan[searched..]));
    replace(plan, &merge(secrets))
}
