//! Makes a statement's span, by OpenTelemetry's semantic conventions for PostgreSQL.
//!
//! Of a statement's text only the template is used, and of its error only the SQLSTATE, since the rest can hold values.

use std::{
    sync::LazyLock,
    time::{SystemTime, UNIX_EPOCH},
};

use opentelemetry::{
    InstrumentationScope, KeyValue, StringValue, Value,
    trace::{SpanContext, SpanId, SpanKind, Status, TraceFlags},
};
use opentelemetry_sdk::trace::{SpanData, SpanEvents, SpanLinks};
use opentelemetry_semantic_conventions::{SCHEMA_URL, attribute as convention};
use yagpcc_model::{
    Metric, MetricSet, SegmentWork, Statement, StatementStatus, Timestamp, sql::CUT_ENDING, summarize,
};

use crate::{
    context::{Ids, application_span},
    pending::DueStatement,
};

/// The conventions name the protocol that a client speaks, so Greenplum has this name too.
const SYSTEM_NAME: &str = "postgresql";
/// The conventions' `error.type` for an error that has no code.
const OTHER_ERROR: &str = "_OTHER";
/// A longer template is cut, since receivers limit the size of a span.
const MAX_TEMPLATE_BYTES: usize = 16 << 10;

static SCOPE: LazyLock<InstrumentationScope> = LazyLock::new(|| {
    InstrumentationScope::builder("yagpcc")
        .with_version(env!("CARGO_PKG_VERSION"))
        .with_schema_url(SCHEMA_URL)
        .build()
});

/// The attribute of a metric, which is named after its column in history.
fn cost_key(metric: Metric) -> &'static str {
    static KEYS: LazyLock<Vec<String>> = LazyLock::new(|| {
        Metric::ALL.iter().map(|metric| format!("yagpcc.cost.{}", metric.column())).collect()
    });
    &KEYS[metric as usize]
}

/// A span's attributes. Empty texts, empty lists and false flags are left out.
#[derive(Default)]
struct Attributes(Vec<KeyValue>);

impl Attributes {
    fn text(&mut self, key: &'static str, text: impl Into<String>) {
        let text = text.into();
        if !text.is_empty() {
            self.0.push(KeyValue::new(key, text));
        }
    }

    fn number(&mut self, key: &'static str, number: u64) {
        self.0.push(KeyValue::new(key, i64::try_from(number).unwrap_or(i64::MAX)));
    }

    fn flag(&mut self, key: &'static str, is_set: bool) {
        if is_set {
            self.0.push(KeyValue::new(key, true));
        }
    }

    fn list(&mut self, key: &'static str, items: impl Iterator<Item = impl Into<StringValue>>) {
        let items: Vec<StringValue> = items.map(Into::into).collect();
        if !items.is_empty() {
            self.0.push(KeyValue::new(key, Value::Array(items.into())));
        }
    }

    /// Adds what ran, and for whom.
    fn add_statement(&mut self, statement: &Statement) {
        let owner = &statement.owner;
        self.text(convention::DB_SYSTEM_NAME, SYSTEM_NAME);
        self.text(convention::DB_NAMESPACE, &owner.database);
        self.text(convention::DB_QUERY_TEXT, shortened(&statement.sql.shape.template));
        if statement.calls > 1 {
            self.number(convention::DB_OPERATION_BATCH_SIZE, statement.calls);
        }
        self.text(convention::CLIENT_ADDRESS, &owner.client_address);
        self.text("yagpcc.query_key", statement.key.to_string());
        if statement.sql.shape.id != 0 {
            // An attribute's integers are signed, and the commands print this id without a sign.
            self.text("yagpcc.query_id", statement.sql.shape.id.to_string());
        }
        self.text("yagpcc.user", &owner.user);
        self.text("yagpcc.role", &owner.role);
        self.text("yagpcc.application", &owner.application);
        self.text("yagpcc.resource_group", &owner.resource_group);
        self.text("yagpcc.resource_queue", &owner.resource_queue);
    }

    /// Adds each metric that was measured, and the marks that say how far it can be trusted.
    fn add_costs(&mut self, statement: &Statement, missing_hosts: &[String]) {
        let quality = statement.quality;
        let work = statement.segment_work();
        let mut measured = MetricSet::ALL.without(quality.missing);
        if work.is_none() {
            measured = measured.without(MetricSet::NETWORK);
        }
        let total = statement.total();
        for metric in measured.iter() {
            self.number(cost_key(metric), total[metric]);
        }

        let mut partial = quality.partial;
        if !missing_hosts.is_empty() || work.is_some_and(SegmentWork::is_running) {
            partial |= MetricSet::PER_PROCESS;
        }
        self.text("yagpcc.level", quality.level.name());
        self.list("yagpcc.partial", partial.within(measured).iter().map(cost_key));
        self.list("yagpcc.estimated", quality.sampled.within(measured).iter().map(cost_key));
        self.list("yagpcc.missing_hosts", missing_hosts.iter().cloned());
        self.flag("yagpcc.batch", quality.batch);
    }

    /// Adds how a statement ended, and returns its span's status.
    fn add_outcome(&mut self, statement: &Statement) -> Status {
        let is_unseen = statement.quality.outcome_missing && statement.failure.is_none();
        self.flag("yagpcc.outcome_missing", is_unseen);
        if is_unseen || statement.status == StatementStatus::Done {
            return Status::Unset;
        }
        let sqlstate = statement.failure.as_ref().map_or("", |failure| &failure.sqlstate);
        self.text(convention::DB_RESPONSE_STATUS_CODE, sqlstate);
        self.text(convention::ERROR_TYPE, if sqlstate.is_empty() { OTHER_ERROR } else { sqlstate });
        Status::error("")
    }
}

fn shortened(template: &str) -> String {
    if template.len() <= MAX_TEMPLATE_BYTES {
        return template.into();
    }
    [&template[..template.floor_char_boundary(MAX_TEMPLATE_BYTES)], CUT_ENDING].concat()
}

/// The statement's `db.query.summary`. It is empty if the text is not known.
fn summary(statement: &Statement) -> String {
    if statement.sql.several {
        return "BATCH".into();
    }
    let summary = summarize(&statement.sql.shape.template);
    if statement.calls > 1 { format!("BATCH {summary}").trim_end().into() } else { summary }
}

fn system_time(time: Timestamp) -> SystemTime {
    UNIX_EPOCH + time.since(Timestamp(0))
}

pub fn make_span(due: &DueStatement, hostname: &str) -> SpanData {
    let DueStatement { statement, lineage, missing_hosts, port } = due;
    let summary = summary(statement);
    let names = [&*summary, &statement.owner.database];
    let name = names.into_iter().find(|name| !name.is_empty()).unwrap_or(SYSTEM_NAME).to_owned();

    let mut attributes = Attributes::default();
    attributes.add_statement(statement);
    attributes.text(convention::DB_QUERY_SUMMARY, summary);
    attributes.text(convention::SERVER_ADDRESS, hostname);
    if let Some(port) = *port {
        attributes.number(convention::SERVER_PORT, port.into());
    }
    attributes.add_costs(statement, missing_hosts);
    let status = attributes.add_outcome(statement);

    let ids = Ids { hostname };
    let application = application_span(&lineage.tags);
    let trace_id = application.as_ref().map_or_else(|| ids.trace(lineage.top_level), SpanContext::trace_id);
    let parent_span_id = match lineage.parent {
        Some(parent) => ids.span(parent),
        None => application.as_ref().map_or(SpanId::INVALID, SpanContext::span_id),
    };
    // The state of a trace that was not sampled may give a probability, which does not hold for this span.
    let sampled = application.as_ref().filter(|span| span.is_sampled());
    let trace_state = sampled.map(|span| span.trace_state().clone()).unwrap_or_default();
    attributes.flag("yagpcc.trace_unsampled", application.is_some() && sampled.is_none());

    SpanData {
        span_context: SpanContext::new(
            trace_id,
            ids.span(statement.key),
            TraceFlags::SAMPLED,
            false,
            trace_state,
        ),
        parent_span_id,
        parent_span_is_remote: lineage.parent.is_none() && application.is_some(),
        span_kind: if statement.depth == 0 { SpanKind::Client } else { SpanKind::Internal },
        name: name.into(),
        start_time: system_time(statement.submitted),
        end_time: system_time(statement.observed.max(statement.submitted)),
        attributes: attributes.0,
        dropped_attributes_count: 0,
        events: SpanEvents::default(),
        links: SpanLinks::default(),
        status,
        instrumentation_scope: SCOPE.clone(),
    }
}
