//! Hides credentials in the text of a plan.

use std::{borrow::Cow, ops::Range, sync::LazyLock};

use regex::bytes::Regex;

use super::{
    hint::is_suspect,
    mask::{all_strings, merge, replace, whole_text},
    matching::pattern,
    statement::{find, find_in_sql},
    text::{self, TextUsage},
};
use crate::sql::ending::TextEnding;

/// The agent's own plans have a line that begins with this for each nested statement.
const NESTED_LABEL: &str = "Nested: ";

/// A plan as EXPLAIN or the agent prints it, or its template, with its credentials masked.
pub fn mask_plan(plan: &str) -> Cow<'_, str> {
    if !is_suspect(plan) {
        return plan.into();
    }
    mask_with(plan, |expressions| find_in_sql(expressions, TextEnding::Cut, 0))
}

/// A plan with its credentials and all its strings masked.
///
/// A plan can show a statement's secret with nothing around it that says so.
pub fn mask_plan_strings(plan: &str) -> Cow<'_, str> {
    mask_with(plan, |expressions| {
        [find_in_sql(expressions, TextEnding::Cut, 0), all_strings(expressions, TextEnding::Cut)].concat()
    })
}

/// Masks a plan, using `find_in_expressions` for the parts that read as SQL.
///
/// Most of a plan reads as SQL. The lines that do not are searched one by one, so that a lone quote
/// in one of them does not turn the strings of the rest inside out.
fn mask_with(plan: &str, find_in_expressions: impl Fn(&str) -> Vec<Range<usize>>) -> Cow<'_, str> {
    static UNQUOTED_LABEL: LazyLock<Regex> = LazyLock::new(|| {
        pattern(
            r"(?m-i)^(Nested: | *[\w ]*(Program|Command|File|URL|URI|Url|Location|Locations|Connection|Options): )",
        )
    });
    let mut secrets = Vec::new();
    let mut add = |offset: usize, found: Vec<Range<usize>>| {
        secrets.extend(found.into_iter().map(|secret| offset + secret.start..offset + secret.end));
    };
    let mut searched = 0;
    for label in UNQUOTED_LABEL.find_iter(plan.as_bytes()) {
        add(searched, find_in_expressions(&plan[searched..label.start()]));
        let value = plan[label.end()..].split('\n').next().unwrap_or_default();
        if label.as_bytes() == NESTED_LABEL.as_bytes() {
            add(label.end(), find(value, TextEnding::Cut));
        } else if text::find(value, TextUsage::Configuration, TextEnding::Whole).is_some() {
            add(label.end(), whole_text(value));
        }
        searched = label.end() + value.len();
    }
    add(searched, find_in_expressions(&plan[searched..]));
    replace(plan, &merge(secrets))
}
