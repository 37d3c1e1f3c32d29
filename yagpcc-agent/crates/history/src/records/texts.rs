//! Gives texts their ids on the way into `texts`, and makes a statement's text of them on the way out.

use std::{borrow::Cow, collections::BTreeMap, sync::Arc};

use yagpcc_model::{
    Statement, Timestamp,
    sql::{Shape, SqlText},
};

use crate::{
    tables::{TextKey, TextRow},
    tier::Tier,
};

/// The id of any text but a template, or `None` for an empty text.
///
/// It is not the hash that shapes have, with which a user could hide one statement behind another.
pub fn text_id(text: &str) -> Option<i64> {
    if text.is_empty() {
        return None;
    }
    let hash = ring::digest::digest(&ring::digest::SHA256, text.as_bytes());
    hash.as_ref().first_chunk().map(|bytes| i64::from_be_bytes(*bytes))
}

pub struct TieredText<'a> {
    pub text: Cow<'a, str>,
    /// The highest tier of the rows that refer to it.
    pub tier: Tier,
}

/// The distinct texts that some rows refer to.
#[derive(Default)]
pub struct TextSet<'a> {
    pub by_id: BTreeMap<i64, TieredText<'a>>,
}

/// The ids of a statement's template and text.
pub struct SqlIds {
    pub query_id: i64,
    pub text_id: Option<i64>,
}

/// The ids of a plan's template, its text and its analysis.
#[derive(Default)]
pub struct PlanIds {
    pub template: Option<i64>,
    pub text: Option<i64>,
    pub analysis: Option<i64>,
}

impl<'a> TextSet<'a> {
    /// Notes that a row of this tier refers to a text by this id.
    pub fn insert(&mut self, id: i64, text: impl Into<Cow<'a, str>>, tier: Tier) {
        let entry = self.by_id.entry(id).or_insert_with(|| TieredText { text: text.into(), tier });
        entry.tier = entry.tier.max(tier);
    }

    /// Adds a text under its hash, and returns that.
    pub(super) fn add(&mut self, text: impl Into<Cow<'a, str>>, tier: Tier) -> Option<i64> {
        let text = text.into();
        let id = text_id(&text)?;
        self.insert(id, text, tier);
        Some(id)
    }

    /// Adds a template under its shape's id, and returns that.
    fn add_template(&mut self, shape: &'a Shape, tier: Tier) -> i64 {
        let query_id = shape.id.cast_signed();
        if !shape.template.is_empty() {
            self.insert(query_id, &*shape.template, tier);
        }
        query_id
    }

    /// Adds a statement's template, and its text if that differs.
    pub(super) fn add_sql(&mut self, sql: &'a SqlText, tier: Tier) -> SqlIds {
        let query_id = self.add_template(&sql.shape, tier);
        let is_template = query_id != 0 && *sql.text == *sql.shape.template;
        let text_id = if is_template { Some(query_id) } else { self.add(&*sql.text, tier) };
        SqlIds { query_id, text_id }
    }

    /// Adds a bucket's template, which is its text too. The bucket of other queries has no shape, only a text.
    pub(super) fn add_bucket_sql(&mut self, sql: &'a SqlText, tier: Tier) -> SqlIds {
        let query_id = self.add_template(&sql.shape, tier);
        let text_id = if query_id == 0 { self.add(&*sql.text, tier) } else { Some(query_id) };
        SqlIds { query_id, text_id }
    }

    /// Adds the texts of a statement's plan. The template is stored under the plan's own id.
    pub(super) fn add_plan(&mut self, statement: &'a Statement, tier: Tier) -> PlanIds {
        let Some(plan) = &statement.plan else { return PlanIds::default() };
        let mut template = None;
        if plan.id != 0 {
            self.insert(plan.id.cast_signed(), plan.template.as_str(), tier);
            template = Some(plan.id.cast_signed());
        }
        PlanIds {
            template,
            text: self.add(&*plan.text, tier),
            analysis: self.add(statement.analysis(), tier),
        }
    }

    pub fn into_rows(self, needed_until: Timestamp) -> impl Iterator<Item = TextRow<'a>> {
        self.by_id.into_iter().map(move |(id, TieredText { text, tier })| TextRow {
            id: TextKey(id),
            needed_until,
            text,
            tier,
        })
    }
}

/// Shortens a text to this many characters, and returns whether it had more.
fn truncate(text: &mut String, max_characters: usize) -> bool {
    let Some((end, _)) = text.char_indices().nth(max_characters) else { return false };
    text.truncate(end);
    true
}

/// Makes a statement's text of what was read. Queries fetch one character too many, which tells that it goes on.
pub fn read_sql(mut text: String, mut template: String, query_id: i64, max_characters: usize) -> SqlText {
    let shortened = truncate(&mut text, max_characters);
    truncate(&mut template, max_characters);
    let shape = Arc::new(Shape { id: query_id.cast_unsigned(), template: template.into() });
    SqlText { text: text.into(), shape, shortened, ..SqlText::default() }
}
