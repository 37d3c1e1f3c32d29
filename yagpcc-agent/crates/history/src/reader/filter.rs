//! Which rows a question is about, and the SQL conditions that choose them.

use std::ops::Range;

use yagpcc_model::{StatementStatus, Timestamp};

use crate::{
    records::status_name,
    sql::{Sql, Value},
};

/// The rows that a question is about. An empty list or text matches everything.
#[derive(Clone, Debug, Default)]
pub struct Filter {
    pub period: Range<Timestamp>,
    pub users: Vec<String>,
    pub databases: Vec<String>,
    pub statuses: Vec<StatementStatus>,
    pub query_ids: Vec<u64>,
    /// What the statement's text must contain, in any case.
    pub text: String,
    /// Whether to include the statements that ran inside functions.
    pub nested: bool,
}

/// The condition that a column's time is in a period.
pub fn during(sql: &mut Sql, column: &str, period: &Range<Timestamp>) -> String {
    format!("{column} >= {} and {column} < {}", sql.bind(period.start), sql.bind(period.end))
}

/// The condition that a column has one of these values, after an `and`. With no values there is none.
fn and_among(sql: &mut Sql, column: &str, values: impl Iterator<Item = impl Into<Value<'static>>>) -> String {
    let placeholders: Vec<_> = values.map(|value| sql.bind(value)).collect();
    if placeholders.is_empty() {
        return String::new();
    }
    format!(" and {column} in ({})", placeholders.join(", "))
}

impl Filter {
    /// The whole condition on `statements`.
    pub(super) fn on_statements(&self, sql: &mut Sql) -> String {
        during(sql, "ended", &self.period) + &self.and_all_but_period(sql)
    }

    /// The whole condition on `sessions`.
    pub(super) fn on_sessions(&self, sql: &mut Sql) -> String {
        during(sql, "taken", &self.period) + &self.and_owner_and_text(sql)
    }

    /// The conditions on `statements` other than the period, each after an `and`.
    pub(super) fn and_all_but_period(&self, sql: &mut Sql) -> String {
        let statuses = and_among(sql, "status", self.statuses.iter().map(|&status| status_name(status)));
        let depth = if self.nested { "" } else { " and depth = 0" };
        self.and_owner_and_text(sql) + &statuses + depth
    }

    fn and_owner_and_text(&self, sql: &mut Sql) -> String {
        let mut conditions = and_among(sql, "user_name", self.users.iter().cloned());
        conditions += &and_among(sql, "database_name", self.databases.iter().cloned());
        conditions += &and_among(sql, "query_id", self.query_ids.iter().map(|id| id.cast_signed()));
        if self.text.is_empty() {
            return conditions;
        }
        let escaped = self.text.replace('!', "!!").replace('%', "!%").replace('_', "!_");
        let pattern = sql.bind(format!("%{escaped}%"));
        format!(
            "{conditions} and text_id in (select id from texts where lower(text) like lower({pattern}) escape '!')"
        )
    }
}
