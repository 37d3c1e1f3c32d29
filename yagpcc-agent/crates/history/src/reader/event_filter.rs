//! The conditions that choose rows in the tables of events, and what an answer from those lacks.

use std::ops::Range;

use yagpcc_model::{SessionKey, Timestamp};

use super::{
    connection::Reader,
    filter::{Filter, and_among},
};
use crate::{error::Result, events::EventTable, labels::Label, sql::Sql};

/// The condition that an event overlaps a period.
pub fn overlapping(sql: &mut Sql, period: &Range<Timestamp>) -> String {
    format!("ended >= {} and began < {}", sql.bind(period.start), sql.bind(period.end))
}

/// The condition that a column has a session's id, after an `and`. Epoch 0 stands for any.
pub fn and_session(sql: &mut Sql, column: &str, session: Option<SessionKey>) -> String {
    let Some(SessionKey { id, epoch }) = session else { return String::new() };
    let epochs = Some(epoch).filter(|&epoch| epoch != 0).into_iter();
    format!(" and {column} = {}{}", sql.bind(id), and_among(sql, "tmid", epochs))
}

impl Filter {
    /// Whether it asks only about what the rows of waits and transactions have.
    pub fn suits_listings(&self) -> bool {
        let others = [Label::Client, Label::Role, Label::Group];
        others.iter().all(|&label| self.values(label).is_empty())
            && self.tags.is_empty()
            && self.statuses.is_empty()
    }

    /// The conditions on `waits` or `transactions` other than the period, each after an `and`.
    pub(super) fn and_listed(&self, sql: &mut Sql) -> String {
        let mut conditions = and_among(sql, "query_id", self.query_ids.iter().map(|id| id.cast_signed()));
        for (column, label) in [
            ("user_name", Label::User),
            ("database_name", Label::Database),
            ("application", Label::Application),
        ] {
            conditions += &and_among(sql, column, self.values(label).iter().cloned());
        }
        if self.text.is_empty() {
            return conditions;
        }
        let text = sql.bind(self.text.clone());
        format!("{conditions} and replace(lower(query_text), lower({text}), '') <> lower(query_text)")
    }
}

impl Reader {
    /// Notes what a listing from these tables lacks.
    pub(super) fn cover_events(&mut self, period: &Range<Timestamp>, tables: &[&EventTable]) -> Result<()> {
        self.cover(period)?;
        for table in tables {
            let horizon = table.listed_since(&mut *self.backend)?;
            let reached = self.if_reached(period, horizon);
            self.coverage.listed_since = self.coverage.listed_since.max(reached);
        }
        Ok(())
    }
}
