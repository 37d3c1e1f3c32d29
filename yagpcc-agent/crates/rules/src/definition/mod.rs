//! What a rule is. Each part is read from text by itself, so that a file's mistakes can all be told with their lines.

mod action;
mod condition;
mod message;
mod pattern;
mod rule;
mod selector;

pub use action::Action;
pub use condition::{Condition, Measure, SKEW_SCALE};
pub use rule::{Rule, RuleSettings};
pub use selector::{Labels, Selection, Selector};

/// The known word that a mistyped one is most like.
pub fn nearest<'a>(mistyped: &str, known: impl IntoIterator<Item = &'a str>) -> &'a str {
    known.into_iter().min_by_key(|word| strsim::damerau_levenshtein(mistyped, word)).unwrap_or_default()
}
