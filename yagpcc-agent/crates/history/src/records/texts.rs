//! Rows of `texts`.

use std::{borrow::Cow, collections::BTreeMap};

use yagpcc_model::{Statement, sql::SqlText};

use crate::{tier::Tier, value::Value};

pub struct Text<'a> {
    pub text: Cow<'a, str>,
    /// The highest tier of the rows that refer to it.
    pub tier: Tier,
}

/// The texts that rows refer to.
#[derive(Default)]
pub struct Texts<'a> {
    pub by_id: BTreeMap<i64, Text<'a>>,
    /// The tier of the row whose texts are being added.
    pub row_tier: Tier,
}

/// The id of any text but a template. It is not the hash that shapes have, with which a user could
/// hide one statement behind another.
pub fn text_id(text: &str) -> Option<i64> {
    if text.is_empty() {
        return None;
    }
    let hash = ring::digest::digest(&ring::digest::SHA256, text.as_bytes());
    hash.as_ref().first_chunk().map(|bytes| i64::from_be_bytes(*bytes))
}

impl<'a> Texts<'a> {
    pub fn insert(&mut self, id: i64, text: impl Into<Cow<'a, str>>) {
        let entry = self.by_id.entry(id).or_insert_with(|| Text { text: text.into(), tier: self.row_tier });
        entry.tier = entry.tier.max(self.row_tier);
    }

    pub(super) fn add(&mut self, text: impl Into<Cow<'a, str>>) -> Option<i64> {
        let text = text.into();
        let id = text_id(&text)?;
        self.insert(id, text);
        Some(id)
    }

    /// Returns the values of `plan_id`, `plan_text_id` and `analysis_id`. A template is stored under its `plan_id`.
    pub(super) fn add_plan(&mut self, statement: &'a Statement) -> [Option<i64>; 3] {
        let Some(plan) = &statement.plan else { return [None; 3] };
        let id = (plan.id != 0).then_some(plan.id.cast_signed());
        if let Some(id) = id {
            self.insert(id, plan.template.as_str());
        }
        [id, self.add(&*plan.text), self.add(statement.analysis())]
    }

    /// Returns the values of `query_id` and `text_id`. A template is stored under its `query_id`.
    pub(super) fn add_sql(&mut self, sql: &'a SqlText, only_template: bool) -> [Value<'a>; 2] {
        let id = sql.shape.id.cast_signed();
        let template = &*sql.shape.template;
        if !template.is_empty() {
            self.insert(id, template);
        }
        let is_template = id != 0 && (only_template || *sql.text == *template);
        [id.into(), if is_template { id.into() } else { self.add(&*sql.text).into() }]
    }
}
