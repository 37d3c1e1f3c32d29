//! What each `SessionField` means: the value that it sorts by, and the part of a row that it selects.

use tonic::Status;
use yagpcc_model::{Activity, Metric, Owner, Plan, StackEnd, Timestamp, sql::SqlText};
use yagpcc_proto::{GpMetrics, SessionField as Name, SessionState};
use yagpcc_store::LiveSession;
use yagpcc_wire::{Scope, count, field_metric, from_wire, to_wire};

use crate::requests::enum_value;

/// What a field's value depends on, besides the session.
#[derive(Clone, Copy)]
pub struct SortContext<'a> {
    pub hostname: &'a str,
    pub end: StackEnd,
}

/// The value that a field sorts by. What is absent sorts as zero or as empty.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum SortValue<'a> {
    Number(u64),
    Pair(u64, u64),
    Text(&'a str),
}

/// Maps signed numbers to unsigned ones in the same order.
const fn signed(number: i64) -> u64 {
    number.cast_unsigned() ^ (1 << 63)
}

fn number<'a>(number: impl Into<i64>) -> SortValue<'a> {
    SortValue::Number(signed(number.into()))
}

fn moment<'a>(time: Option<Timestamp>) -> SortValue<'a> {
    number(time.unwrap_or_default().0)
}

/// The bits of a positive float are in the order of its value.
const fn real<'a>(positive: f64) -> SortValue<'a> {
    SortValue::Number(positive.to_bits())
}

fn text<'a, T>(owner: Option<&'a T>, field: impl FnOnce(&'a T) -> &'a str) -> SortValue<'a> {
    SortValue::Text(owner.map_or("", field))
}

fn row(session: &LiveSession) -> Option<&Activity> {
    session.activity.as_deref()
}

/// Transaction ids travel as text, but "9" comes before "10".
fn xid<'a>(session: &LiveSession, field: impl FnOnce(&Activity) -> &String) -> SortValue<'a> {
    SortValue::Number(row(session).and_then(|row| field(row).parse().ok()).unwrap_or(0))
}

fn sql<'a>(context: SortContext, session: &'a LiveSession) -> Option<&'a SqlText> {
    session.shown_sql(context.end)
}

fn plan<'a>(context: SortContext, session: &'a LiveSession) -> Option<&'a Plan> {
    session.shown(context.end)?.plan.as_deref()
}

/// The owner as the shown statement's `QueryInfo` has it.
fn owner<'a>(context: SortContext, session: &'a LiveSession) -> Option<&'a Owner> {
    sql(context, session)?;
    Some(session.shown(context.end).map_or(&session.login.owner, |shown| &shown.owner))
}

/// A field that is no metric: how to get its value, and how to copy it from one row into another.
#[derive(Clone, Copy)]
pub struct Attribute {
    value: for<'a> fn(SortContext<'a>, &'a LiveSession) -> SortValue<'a>,
    select: fn(&mut SessionState, &SessionState),
}

/// Makes `attribute` from rows of the form `name => [message.] field, |context, session| value;`
macro_rules! attributes {
    ($($name:ident => $($message:ident).+, |$context:pat_param, $session:pat_param| $value:expr;)*) => {
        fn attribute(name: Name) -> Option<Attribute> {
            match name {
                $(Name::$name => Some(Attribute { value: |$context, $session| $value, select: attributes!(@select $($message).+) }),)*
                _ => None,
            }
        }
    };
    (@select $field:ident) => {
        |into, from| into.$field.clone_from(&from.$field)
    };
    (@select $message:ident.$field:ident) => {
        |into, from| if let Some(from) = &from.$message {
            into.$message.get_or_insert_default().$field.clone_from(&from.$field);
        }
    };
}

attributes! {
    Key => session_key, |_, session| SortValue::Pair(signed(session.key.id.into()), signed(session.key.epoch.into()));
    Host => hostname, |context, _| SortValue::Text(context.hostname);
    Pid => session_info.pid, |_, session| number(session.login.pid);
    Database => session_info.database, |_, session| SortValue::Text(&session.login.owner.database);
    User => session_info.user, |_, session| SortValue::Text(&session.login.owner.user);
    ApplicationName => session_info.application_name, |_, session| SortValue::Text(session.application());
    ClientAddr => session_info.client_addr, |_, session| SortValue::Text(session.client_address());
    ClientHostname => session_info.client_hostname, |_, session| text(row(session), |row| &row.client_hostname);
    ClientPort => session_info.client_port, |_, session| number(session.login.client_port);
    BackendStart => session_info.backend_start, |_, session| moment(session.login.started);
    XactStart => session_info.xact_start, |_, session| moment(row(session).and_then(|row| row.transaction_start));
    QueryStart => session_info.query_start, |context, session| moment(session.query_start(context.end));
    StateChange => session_info.state_change, |_, session| moment(row(session).and_then(|row| row.state_change));
    WaitingReason => session_info.waiting_reason, |_, session| SortValue::Text(session.state().reason);
    Waiting => session_info.waiting, |_, session| number(!session.state().reason.is_empty());
    State => session_info.state, |_, session| SortValue::Text(session.state().name);
    BackendXid => session_info.backend_xid, |_, session| xid(session, |row| &row.xid);
    BackendXmin => session_info.backend_xmin, |_, session| xid(session, |row| &row.xmin);
    Rsgid => session_info.rsgid, |_, session| number(row(session).map_or(0, |row| row.resource_group_id));
    Rsgname => session_info.rsgname, |_, session| text(row(session), |row| &row.login.owner.resource_group);
    Rsgqueueduration => session_info.rsgqueueduration, |_, session| text(row(session), |row| &row.resource_group_queued);
    BlockedBy => session_info.blocked_by_sess_id, |_, session| number(session.state().lock.map_or(0, |lock| lock.blocker));
    BlockedReason => session_info.locked_item, |_, session| text(session.state().lock, |lock| &lock.item);
    WaitEvent => session_info.wait_event, |_, session| text(session.state().waits, |row| &row.wait_event);
    WaitEventType => session_info.wait_event_type, |_, session| text(session.state().waits, |row| &row.wait_event_type);
    RunningQuery => running_query, |context, session| {
        let (id, ccnt) = session.shown(context.end).map_or((0, 0), |shown| (session.key.id, shown.key.ccnt));
        SortValue::Pair(signed(id.into()), signed(ccnt.into()))
    };
    RunningQueryStatus => running_query_status, |context, session| number(session.shown(context.end).map_or(0, |shown| yagpcc_wire::status(shown.status) as i32));
    RunningQueryLevel => running_query_level, |_, session| number(session.depth());
    RunningQuerySlices => running_query_slices, |context, session| number(session.shown(context.end).map_or(0, |shown| count(shown.slice_count())));
    QueryGenerator => running_query_info.generator, |context, session| number(yagpcc_wire::generator(session.shown(context.end).and_then(|shown| shown.generator())) as i32);
    QueryQueryId => running_query_info.query_id, |context, session| SortValue::Number(sql(context, session).map_or(0, |sql| sql.shape.id));
    QueryQueryText => running_query_info.query_text, |context, session| text(sql(context, session), |sql| &sql.text);
    QueryTemplateQueryText => running_query_info.template_query_text, |context, session| text(sql(context, session), |sql| &sql.shape.template);
    QueryPlanId => running_query_info.plan_id, |context, session| SortValue::Number(plan(context, session).map_or(0, |plan| plan.id));
    QueryPlanText => running_query_info.plan_text, |context, session| text(plan(context, session), |plan| &plan.text);
    QueryTemplatePlanText => running_query_info.template_plan_text, |context, session| text(plan(context, session), |plan| &plan.template);
    QueryUsername => running_query_info.user_name, |context, session| text(owner(context, session), |owner| &owner.user);
    QueryDatabasename => running_query_info.database_name, |context, session| text(owner(context, session), |owner| &owner.database);
    QueryRsgname => running_query_info.rsgname, |context, session| text(owner(context, session), |owner| &owner.resource_group);
    AggregatedCalls => aggregated_metrics.calls, |_, session| SortValue::Number(session.timing.calls);
    AggregatedMinTime => aggregated_metrics.min_time, |_, session| SortValue::Number(session.timing.min);
    AggregatedMaxTime => aggregated_metrics.max_time, |_, session| SortValue::Number(session.timing.max);
    AggregatedMeanTime => aggregated_metrics.mean_time, |_, session| real(session.timing.mean());
    AggregatedStddevTime => aggregated_metrics.stddev_time, |_, session| real(session.timing.standard_deviation());
    AggregatedTotalTime => aggregated_metrics.total_time, |_, session| SortValue::Number(session.timing.total);
}

#[derive(Clone, Copy)]
pub enum ListedField {
    Attribute(Attribute),
    Metric(Scope, Metric),
}

impl ListedField {
    pub fn from_wire(value: i32) -> Result<Self, Status> {
        let name: Name = enum_value(value, "SessionField")?;
        let field = attribute(name).map(Self::Attribute).or_else(|| {
            let (scope, metric) = field_metric(name)?;
            Some(Self::Metric(scope, metric))
        });
        field.ok_or_else(|| Status::invalid_argument("a field entry has no field_name"))
    }

    #[inline]
    pub fn value<'a>(&self, context: SortContext<'a>, session: &'a LiveSession) -> SortValue<'a> {
        SortValue::Number(match *self {
            Self::Attribute(attribute) => return (attribute.value)(context, session),
            Self::Metric(Scope::Total, metric) => session.total[metric],
            Self::Metric(Scope::LastHour, metric) => session.last_hour()[metric],
            Self::Metric(Scope::Query, metric) => {
                session.shown(context.end).map_or(0, |shown| shown.total()[metric])
            }
        })
    }
}

/// Returns a row with only the keys of `whole` and those `fields` of it. A figure brings `data_quality` along.
pub fn select(fields: &[ListedField], whole: &SessionState) -> SessionState {
    let mut part = SessionState {
        session_key: whole.session_key,
        running_query: whole.running_query,
        ..SessionState::default()
    };
    for field in fields {
        match *field {
            ListedField::Attribute(attribute) => (attribute.select)(&mut part, whole),
            ListedField::Metric(scope, metric) => {
                let (into, from): (&mut Option<GpMetrics>, _) = match scope {
                    Scope::Total => (&mut part.total_metrics, &whole.total_metrics),
                    Scope::LastHour => (&mut part.last_metrics, &whole.last_metrics),
                    Scope::Query => (&mut part.query_metrics, &whole.query_metrics),
                };
                let mut metrics = from_wire(into.as_ref());
                metrics[metric] = from_wire(from.as_ref())[metric];
                *into = Some(to_wire(&metrics));
                if part.data_quality.is_none() {
                    part.data_quality.clone_from(&whole.data_quality);
                }
            }
        }
    }
    part
}
