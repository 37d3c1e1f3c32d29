//! Statements, buckets and snapshots as rows, and back. Each pair follows the order in `schema`.

mod slices;
mod snapshot;
mod texts;

use std::{borrow::Cow, collections::BTreeMap, sync::Arc};

pub use slices::{Parts, slice_rows};
pub use snapshot::Snapshot;
pub use texts::{Texts, text_id};
use yagpcc_model::{
    Analysis, Failure, Generator, Histogram, Level, Metric, MetricSet, Metrics, Owner, Plan, Quality,
    QueryKey, SegmentKey, Skew, Statement, StatementStatus, Timestamp, Timing,
    sql::{Shape, SqlText},
};
use yagpcc_store::{Attendance, Bucket, QueryRecord};

use crate::{
    tier::Tier,
    value::{Row, Value},
};

const STATUSES: [(StatementStatus, &str); 4] = [
    (StatementStatus::Done, "done"),
    (StatementStatus::Failed, "error"),
    (StatementStatus::Canceled, "canceled"),
    (StatementStatus::Started, "running"),
];
const GENERATORS: [(Generator, &str); 2] =
    [(Generator::Planner, "planner"), (Generator::Optimizer, "optimizer")];

pub fn status_name(status: StatementStatus) -> &'static str {
    STATUSES.iter().find(|it| it.0 == status).map_or("running", |it| it.1)
}

fn named<T: Copy>(names: &[(T, &str)], name: &str) -> Option<T> {
    names.iter().find(|it| it.1 == name).map(|it| it.0)
}

fn start(time: Timestamp, key: QueryKey) -> Vec<Value<'static>> {
    let mut row = Vec::with_capacity(super::schema::STATEMENTS.width());
    row.extend([time.into(), key.session.epoch.into(), key.session.id.into(), key.ccnt.into()]);
    row
}

fn figures<'a>(metrics: &Metrics) -> impl Iterator<Item = Value<'a>> {
    Metric::ALL.iter().map(|&metric| metrics[metric].into())
}

/// The time that it is stored under.
pub fn time_of(found: &QueryRecord) -> Timestamp {
    match found {
        QueryRecord::Precise(statement) => statement.observed,
        QueryRecord::Aggregated(_, bucket) => bucket.earliest.1,
    }
}

/// The values of `sqlstate` and `message_id`.
fn failure_columns<'a>(failure: Option<&'a Failure>, texts: &mut Texts<'a>) -> [Value<'a>; 2] {
    match failure {
        Some(failure) => [failure.sqlstate.as_str().into(), texts.add(failure.message.as_str()).into()],
        None => [Value::Null, Value::Null],
    }
}

pub fn statement_row<'a>(
    found: &'a QueryRecord,
    hosts: &Attendance,
    texts: &mut Texts<'a>,
) -> Vec<Value<'a>> {
    texts.row_tier = Tier::of(found);
    let mut row = start(time_of(found), found.key());
    let (sql, owner, quality, total, submitted, server_query_id, generator, slices, is_distributed) =
        match found {
            QueryRecord::Precise(it) => {
                row.extend([u64::from(it.depth).into(), 1.into(), status_name(it.status).into()]);
                (
                    &it.sql,
                    &it.owner,
                    it.quality,
                    it.total(),
                    it.submitted,
                    it.server_query_id,
                    it.generator(),
                    it.slice_count(),
                    it.distribution.is_some(),
                )
            }
            QueryRecord::Aggregated(_, it) => {
                row.extend([it.nested.into(), it.timing.calls.into(), status_name(it.status).into()]);
                let total = Cow::Borrowed(&it.metrics);
                (
                    &it.sql,
                    &it.owner,
                    it.quality,
                    total,
                    it.start,
                    it.server_query_id,
                    it.generator,
                    it.slices,
                    it.is_distributed,
                )
            }
        };
    row.extend(texts.add_sql(sql, matches!(found, QueryRecord::Aggregated(..))));
    row.extend([&*owner.user, &*owner.database].map(Value::from).into_iter().chain(figures(&total)));
    let generator = GENERATORS.iter().find(|it| Some(it.0) == generator).map(|it| it.1);
    row.extend([
        (&*owner.resource_group).into(),
        submitted.into(),
        server_query_id.into(),
        generator.into(),
        slices.into(),
        quality.level.name().into(),
    ]);
    row.extend(
        [quality.missing, quality.sampled, quality.partial].map(|set| set.bits().cast_signed().into()),
    );
    row.extend([quality.batch, quality.outcome_missing, sql.cut, is_distributed].map(Value::from));
    row.extend([hosts.expected.into(), hosts.missing.join(" ").into()]);
    match found {
        QueryRecord::Aggregated(_, it) => {
            let histogram = serde_json::to_string(it.histogram.bins()).unwrap_or_default();
            row.extend([
                histogram.into(),
                it.timing.min.into(),
                it.timing.max.into(),
                it.timing.standard_deviation().into(),
            ]);
            // It has no `started` and no `parent_ccnt`.
            row.extend([Value::Null, Value::Null]);
            row.extend(failure_columns(it.failure.as_deref(), texts));
        }
        QueryRecord::Precise(it) => {
            let (failure, skew) =
                (it.failure.as_deref(), it.segment_work().and_then(yagpcc_model::SegmentWork::skew));
            row.extend([
                Value::Null,
                Value::Null,
                Value::Null,
                Value::Null,
                it.started.into(),
                it.parent.into(),
            ]);
            row.extend(failure_columns(failure, texts));
            row.extend(skew.into_iter().flat_map(|it| [it.ratio.into(), it.slice.into(), it.busiest.into()]));
        }
    }
    let plan = match found {
        QueryRecord::Precise(it) => texts.add_plan(it),
        QueryRecord::Aggregated(..) => [None; 3],
    };
    row.resize(super::schema::STATEMENTS.width() - plan.len(), Value::Null);
    row.extend(plan.map(Value::from));
    row
}

pub fn histogram(json: &str) -> Histogram {
    let mut histogram = Histogram::default();
    for (nanos, count) in serde_json::from_str::<Vec<(u64, u64)>>(json).unwrap_or_default() {
        histogram.add(nanos, count);
    }
    histogram
}

/// A statement here has its total as its own figures, and no segments.
#[derive(Clone)]
pub struct Stored {
    pub found: QueryRecord,
    pub generator: Option<Generator>,
    pub slices: usize,
    pub skew: Option<Skew>,
    pub is_distributed: bool,
    pub attendance: Attendance,
    /// These two only from a look-up: the same statement with its segments, and their hosts.
    in_parts: Option<Arc<Statement>>,
    pub hosts: BTreeMap<SegmentKey, String>,
}

impl Stored {
    pub fn in_parts(&self) -> QueryRecord {
        self.in_parts.clone().map_or_else(|| self.found.clone(), QueryRecord::Precise)
    }
}

/// The text and the template, of which a row has at most `limit` characters and one more.
fn read_sql(row: &mut Row, limit: usize) -> (String, String, bool) {
    let [mut text, mut template] = [row.text(), row.text()];
    let cut = |text: &mut String| text.char_indices().nth(limit).map(|(end, _)| text.truncate(end)).is_some();
    let is_cut = cut(&mut text);
    cut(&mut template);
    (text, template, is_cut)
}

fn sql_text((text, template, cut): (String, String, bool), id: u64, was_cut: bool) -> SqlText {
    SqlText {
        text: text.into(),
        shape: Arc::new(Shape { id, template: template.into() }),
        cut: cut || was_cut,
        ..SqlText::default()
    }
}

/// The row starts with its text, its template, its message, and the three texts of its plan.
pub fn read_statement(mut row: Row, text_limit: usize) -> Stored {
    let (texts, message) = (read_sql(&mut row, text_limit), row.text());
    let [plan_template, plan_text, analysis] = [(); 3].map(|()| row.text());
    let (ended, key, depth, calls) = (row.time(), row.key(), row.number::<u32>(), row.number());
    let (status, query_id, _text_id) =
        (named(&STATUSES, &row.text()).unwrap_or(StatementStatus::Done), row.id(), row.id());
    let (user, database, metrics) = (row.text(), row.text(), row.metrics());
    let owner = Arc::new(Owner { user, database, resource_group: row.text() });
    let (submitted, server_query_id, generator, slices) =
        (row.time(), row.number(), named(&GENERATORS, &row.text()), row.number());
    let level = named(&Level::ALL.map(|level| (level, level.name())), &row.text()).unwrap_or_default();
    let [missing, sampled, partial] = [(); 3].map(|()| MetricSet::from_bits(row.id()));
    // Rows from before version 2 have none of these.
    let missing = if metrics[Metric::ProcessTime] == 0 { missing | MetricSet::TIMES } else { missing };
    let [batch, outcome_missing, is_cut, is_distributed] = [(); 4].map(|()| row.flag());
    let (quality, sql) = (
        Quality { level, missing, sampled, partial, batch, outcome_missing },
        sql_text(texts, query_id, is_cut),
    );
    let attendance = Attendance {
        expected: row.number(),
        missing: row.text().split_whitespace().map(Into::into).collect(),
    };
    let (bins, timing) = (
        row.text(),
        Timing::restore(calls, metrics[Metric::Elapsed], [row.number(), row.number()], row.real()),
    );
    let (started, parent, sqlstate, _message_id) =
        (row.optional_time(), row.optional(), row.text(), row.id());
    let (ratio, slice, busiest) = (row.real(), row.optional(), row.optional());
    let plan =
        Plan { id: row.id(), template: plan_template, text: plan_text, analysis: Analysis::Stored(analysis) };
    let failure = (!message.is_empty() || !sqlstate.is_empty()).then_some(Failure { sqlstate, message });
    let found = if bins.is_empty() {
        QueryRecord::Precise(Arc::new(Statement {
            key,
            parent,
            depth,
            owner,
            sql,
            server_query_id,
            status,
            failure: failure.map(Box::new),
            submitted,
            started,
            observed: ended,
            activity_start: None,
            quality,
            metrics,
            distribution: None,
            plan: (!plan.text.is_empty()).then(|| Arc::new(plan)),
        }))
    } else {
        let bucket = Bucket {
            start: submitted,
            sql,
            owner,
            server_query_id,
            nested: depth > 0,
            status,
            failure: failure.map(Arc::new),
            earliest: (key, ended),
            latest: key,
            timing,
            histogram: histogram(&bins),
            quality,
            generator,
            slices,
            is_distributed,
            first: ended,
            last: ended,
            has_news: false,
            metrics,
        };
        QueryRecord::Aggregated(key, Box::new(bucket))
    };
    let skew = slice.zip(busiest).map(|(slice, busiest)| Skew { ratio, slice, busiest });
    Stored {
        found,
        generator,
        slices,
        skew,
        is_distributed,
        attendance,
        in_parts: None,
        hosts: BTreeMap::new(),
    }
}
