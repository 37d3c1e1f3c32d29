//! Masks the texts that an earlier release stored, for the upgrades of both backends.
//!
//! An id is a hash of its text, against which guesses of a credential could be checked, so a text that
//! changes gets a new id.

use std::{borrow::Cow, collections::BTreeMap};

use xxhash_rust::xxh3::xxh3_64;
use yagpcc_model::sql::{mask_stored_message, mask_stored_plan, mask_stored_template, mask_stored_text};

use crate::{
    records::{TextSet, text_id},
    sql::{Value, comma_list},
    tables::{Columns, Table, columns, columns_of},
    tier::Tier,
};

columns! {
    /// The columns that referred to `texts` in the unmasked versions. `sessions` has only the first two.
    #[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
    #[expect(clippy::struct_field_names, reason = "the fields have the names of the columns")]
    pub struct TextIds {
        text_id: Option<i64>,
        query_id: Option<i64>,
        message_id: Option<i64>,
        plan_id: Option<i64>,
        plan_text_id: Option<i64>,
        analysis_id: Option<i64>,
    }
}

impl TextIds {
    pub fn column_names() -> impl Iterator<Item = &'static str> {
        columns_of::<Self>().into_iter().map(|column| column.name)
    }

    /// The names of those of its columns that a table has.
    pub fn columns_in(table: &Table) -> Vec<&'static str> {
        Self::column_names().filter(|name| table.has_column(name)).collect()
    }

    /// The select list that reads it from a table, with nulls for the columns that the table lacks.
    pub fn select_list(table: &Table) -> String {
        let column_or_null = |name| if table.has_column(name) { name } else { "cast(null as bigint)" };
        comma_list(Self::column_names().map(column_or_null))
    }

    /// Its values, in the order of [`Self::column_names`].
    pub fn values(self) -> Vec<Value<'static>> {
        let mut values = Vec::new();
        self.write(&mut values);
        values
    }

    /// The ids that are not null.
    pub fn present(self) -> impl Iterator<Item = i64> {
        [self.text_id, self.query_id, self.message_id, self.plan_id, self.plan_text_id, self.analysis_id]
            .into_iter()
            .flatten()
    }
}

/// Whether masking changes this text, if it is a statement or a template.
pub fn would_change(sql: &str) -> bool {
    mask_stored_text(sql) != sql || mask_stored_template(sql) != sql
}

fn template_id(template: &str) -> Option<i64> {
    if template.is_empty() {
        return None;
    }
    Some(xxh3_64(template.as_bytes()).cast_signed())
}

/// Masks the texts of a row of this tier, adds them to `new_texts`, and returns their ids there.
pub fn remask(
    ids: TextIds,
    tier: Tier,
    old_texts: &BTreeMap<i64, String>,
    new_texts: &mut TextSet,
) -> TextIds {
    let statement = ids.text_id.and_then(|id| old_texts.get(&id)).map_or("", String::as_str);
    let mut renew = |id: Option<i64>, mask: &dyn Fn(&str) -> Cow<'_, str>, id_of: fn(&str) -> Option<i64>| {
        let old_id = id?;
        let Some(old_text) = old_texts.get(&old_id) else { return Some(old_id) };
        let new_text = mask(old_text);
        let new_id = if new_text == **old_text { old_id } else { id_of(&new_text)? };
        new_texts.insert(new_id, new_text.into_owned(), tier);
        Some(new_id)
    };
    let query_id = renew(ids.query_id, &mask_stored_template, template_id);
    // A bucket has its template for its text, and so has any row with `--redact-constants`.
    let is_template = ids.text_id == ids.query_id;
    TextIds {
        text_id: if is_template { query_id } else { renew(ids.text_id, &mask_stored_text, text_id) },
        query_id,
        message_id: renew(ids.message_id, &|message| mask_stored_message(statement, message), text_id),
        plan_id: renew(ids.plan_id, &|plan| mask_stored_plan(statement, plan), template_id),
        plan_text_id: renew(ids.plan_text_id, &|plan| mask_stored_plan(statement, plan), text_id),
        analysis_id: renew(ids.analysis_id, &|plan| mask_stored_plan(statement, plan), text_id),
    }
}
