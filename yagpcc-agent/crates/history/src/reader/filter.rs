//! Which records a question is about: as SQL conditions on rows, and as tests of a block's entries.

use std::{collections::BTreeMap, ops::Range};

use yagpcc_model::{StatementStatus, Tags, Timestamp};

use crate::{
    labels::{Label, Labels, is_summed_tag, tags_from_json, tags_to_json},
    records::status_name,
    rollup::{cube::Losses, totals::Outcome},
    sql::{Sql, Value},
};

/// The records that a question is about. An empty list or text matches everything.
#[derive(Clone, Debug, Default)]
pub struct Filter {
    pub period: Range<Timestamp>,
    /// The values that each label may have, in the order of [`Label::ALL`]. A wait also matches by its type.
    pub labels: [Vec<String>; Label::COUNT],
    /// The values that each of these tags may have.
    pub tags: BTreeMap<String, Vec<String>>,
    pub statuses: Vec<StatementStatus>,
    pub query_ids: Vec<u64>,
    /// What the statement's text must contain, in any case.
    pub text: String,
    /// Whether to include the statements that ran inside functions.
    pub nested: bool,
    /// Whether a listing leaves out the buckets.
    pub without_buckets: bool,
}

/// The condition that a column's time is in a period.
pub fn during(sql: &mut Sql, column: &str, period: &Range<Timestamp>) -> String {
    format!("{column} >= {} and {column} < {}", sql.bind(period.start), sql.bind(period.end))
}

/// The condition that a column has one of these values, after an `and`. With no values there is none.
pub fn and_among(
    sql: &mut Sql,
    column: &str,
    values: impl Iterator<Item = impl Into<Value<'static>>>,
) -> String {
    let placeholders = sql.bind_all(values);
    if placeholders.is_empty() {
        return String::new();
    }
    format!(" and {column} in ({placeholders})")
}

impl Filter {
    pub const fn values(&self, label: Label) -> &Vec<String> {
        &self.labels[label as usize]
    }

    /// The whole condition on `sessions`, which has no role, group or tags.
    pub(super) fn on_sessions(&self, sql: &mut Sql) -> String {
        let labels = [Label::User, Label::Database, Label::Application, Label::Client];
        during(sql, "taken", &self.period) + &self.and_labels(sql, &labels) + &self.and_shape_and_text(sql)
    }

    /// The conditions on `statements` other than the period, each after an `and`.
    pub(super) fn and_all_but_period(&self, sql: &mut Sql) -> String {
        let statuses = and_among(sql, "status", self.statuses.iter().map(|&status| status_name(status)));
        let depth = if self.nested { "" } else { " and depth = 0" };
        let singles = if self.without_buckets { " and histogram is null" } else { "" };
        let labels = &Label::ALL[..Label::Tags as usize];
        self.and_labels(sql, labels)
            + &self.and_tags(sql)
            + &self.and_shape_and_text(sql)
            + &statuses
            + depth
            + singles
    }

    fn and_labels(&self, sql: &mut Sql, labels: &[Label]) -> String {
        labels
            .iter()
            .map(|&label| and_among(sql, &label.expression(), self.values(label).iter().cloned()))
            .collect()
    }

    /// Looks for each tag's own text in the JSON, with the comma or the brace before it. No value can hold that,
    /// since its quotes are escaped.
    fn and_tags(&self, sql: &mut Sql) -> String {
        const MEMBERS: &str = "(',' || substr(tags, 2))";
        let conditions = self.tags.iter().map(|(key, values)| {
            let alternatives = values.iter().map(|value| {
                let object = tags_to_json(&Tags::from_iter([(key.clone(), value.clone())]));
                let member = sql.bind(format!(",{}", &object[1..object.len() - 1]));
                format!("replace({MEMBERS}, {member}, '') <> {MEMBERS}")
            });
            [" and (", &alternatives.collect::<Vec<_>>().join(" or "), ")"].concat()
        });
        conditions.collect()
    }

    fn and_shape_and_text(&self, sql: &mut Sql) -> String {
        let shapes = and_among(sql, "query_id", self.query_ids.iter().map(|id| id.cast_signed()));
        if self.text.is_empty() {
            return shapes;
        }
        format!("{shapes} and text_id in ({})", self.select_texts(sql, "texts"))
    }

    /// A query for the ids in `texts` or `shapes` whose texts match.
    pub(super) fn select_texts(&self, sql: &mut Sql, table: &str) -> String {
        let escaped = self.text.replace('!', "!!").replace('%', "!%").replace('_', "!_");
        format!(
            "select id from {table} where lower(text) like lower({}) escape '!'",
            sql.bind(format!("%{escaped}%"))
        )
    }

    pub(super) fn matches_labels(&self, labels: &Labels) -> bool {
        let is_allowed = |label| {
            // A wait is also named by its type, or by its event.
            let is_type = |value: &String| {
                let mut names = labels[label].split(':').chain([labels[label]]);
                label == Label::Wait && names.any(|name| name.eq_ignore_ascii_case(value))
            };
            let values = self.values(label);
            values.is_empty() || values.iter().any(|value| value == labels[label] || is_type(value))
        };
        let has_tags = || {
            let tags = tags_from_json(labels[Label::Tags]);
            self.tags.iter().all(|(key, values)| values.iter().any(|value| tags.get(key) == Some(value)))
        };
        Label::ALL.into_iter().all(is_allowed) && (self.tags.is_empty() || has_tags())
    }

    pub(super) fn matches_outcome(&self, outcome: Outcome) -> bool {
        (self.nested || !outcome.is_nested)
            && (self.statuses.is_empty() || self.statuses.contains(&outcome.status))
    }

    /// What sums must tell apart to be filtered by it.
    pub(super) fn needs(&self) -> Losses {
        let mut needs = Losses::NONE;
        if !self.query_ids.is_empty() || !self.text.is_empty() {
            needs = Losses::SHAPES;
        }
        if !self.tags.is_empty() {
            needs = needs.with(Losses::of(Label::Tags));
        }
        let labels = Label::ALL.into_iter().filter(|&label| !self.values(label).is_empty());
        labels.map(Losses::of).fold(needs, Losses::with)
    }

    /// Whether it asks about what only rows have: a text with its constants, or a tag that names one request.
    pub(super) fn needs_rows(&self) -> bool {
        !self.text.is_empty() || !self.tags.keys().all(|key| is_summed_tag(key))
    }
}
