//! Which rows a question is about.

use std::ops::Range;

use yagpcc_model::{StatementStatus, Timestamp};

use crate::{
    records::status_name,
    value::{Sql, Value},
};

/// An empty field matches everything.
#[derive(Clone, Debug, Default)]
pub struct Filter {
    pub period: Range<Timestamp>,
    pub users: Vec<String>,
    pub databases: Vec<String>,
    pub statuses: Vec<StatementStatus>,
    pub query_ids: Vec<u64>,
    pub text: String,
    pub nested: bool,
}

fn among(sql: &mut Sql, column: &str, values: impl Iterator<Item = impl Into<Value<'static>>>) -> String {
    let places: Vec<_> = values.map(|value| sql.bind(value)).collect();
    if places.is_empty() { String::new() } else { format!(" and {column} in ({})", places.join(", ")) }
}

pub fn during(sql: &mut Sql, column: &str, period: &Range<Timestamp>) -> String {
    format!("{column} >= {} and {column} < {}", sql.bind(period.start), sql.bind(period.end))
}

impl Filter {
    /// What applies to sessions too. Each condition starts with `and`.
    pub(super) fn on_owner_and_text(&self, sql: &mut Sql) -> String {
        let mut conditions = among(sql, "user_name", self.users.iter().cloned());
        conditions += &among(sql, "database_name", self.databases.iter().cloned());
        conditions += &among(sql, "query_id", self.query_ids.iter().map(|id| id.cast_signed()));
        if self.text.is_empty() {
            return conditions;
        }
        let pattern =
            sql.bind(format!("%{}%", self.text.replace('!', "!!").replace('%', "!%").replace('_', "!_")));
        format!(
            "{conditions} and text_id in (select id from texts where lower(text) like lower({pattern}) escape '!')"
        )
    }

    /// All but the period.
    pub(super) fn on_statements(&self, sql: &mut Sql) -> String {
        let statuses = among(sql, "status", self.statuses.iter().map(|&status| status_name(status)));
        [&*self.on_owner_and_text(sql), &statuses, if self.nested { "" } else { " and depth = 0" }].concat()
    }
}
