//! Masks the texts that an earlier release stored. An id is a hash of its text, against which guesses of a
//! credential could be checked, so a text that changes gets a new id.

use std::{borrow::Cow, collections::BTreeMap};

use xxhash_rust::xxh3::xxh3_64;
use yagpcc_model::sql::{mask_stored_message, mask_stored_plan, mask_stored_template, mask_stored_text};

use crate::{
    records::{Texts, text_id},
    schema::{STATEMENTS, Table},
    value::Row,
};

/// The columns of `statements` that refer to `texts`.
pub const ID_COLUMNS: [&str; 6] =
    ["text_id", "query_id", "message_id", "plan_id", "plan_text_id", "analysis_id"];

/// A row's values of [`ID_COLUMNS`].
pub type TextIds = [Option<i64>; ID_COLUMNS.len()];

/// Those of [`ID_COLUMNS`] that a table has.
pub fn id_columns(table: &Table) -> &'static [&'static str] {
    if table.name == STATEMENTS.name { &ID_COLUMNS } else { &ID_COLUMNS[..2] }
}

/// Reads the [`id_columns`] that end a row.
pub fn read_ids(row: &mut Row) -> TextIds {
    ID_COLUMNS.map(|_| row.optional())
}

/// Whether masking changes this text, if it is a statement or a template.
pub fn would_change(sql: &str) -> bool {
    mask_stored_text(sql) != sql || mask_stored_template(sql) != sql
}

fn template_id(template: &str) -> Option<i64> {
    (!template.is_empty()).then(|| xxh3_64(template.as_bytes()).cast_signed())
}

/// Adds a row's texts to `masked`, and returns their ids there. `stored` has them as they were.
pub fn remask(ids: TextIds, stored: &BTreeMap<i64, String>, masked: &mut Texts) -> TextIds {
    let [text, query, message, plan, plan_text, analysis] = ids;
    let statement = text.and_then(|id| stored.get(&id)).map_or("", String::as_str);
    let mut renew = |id: Option<i64>, mask: &dyn Fn(&str) -> Cow<'_, str>, id_of: fn(&str) -> Option<i64>| {
        let Some(old) = stored.get(&id?) else { return id };
        let new = mask(old);
        let id = if new == **old { id? } else { id_of(&new)? };
        masked.insert(id, new.into_owned());
        Some(id)
    };
    let new_query = renew(query, &mask_stored_template, template_id);
    // A bucket has its template for its text, and so has any row with `--redact-constants`.
    let new_text = if text == query { new_query } else { renew(text, &mask_stored_text, text_id) };
    [
        new_text,
        new_query,
        renew(message, &|message| mask_stored_message(statement, message), text_id),
        renew(plan, &|plan| mask_stored_plan(statement, plan), template_id),
        renew(plan_text, &|plan| mask_stored_plan(statement, plan), text_id),
        renew(analysis, &|plan| mask_stored_plan(statement, plan), text_id),
    ]
}
