//! What each `SessionField` means: the value that it sorts by, and the part of a row that it selects.

use tonic::Status;
use yagpcc_model::{Activity, Metric, Plan, Statement, Timestamp, sql::SqlText};
use yagpcc_proto::{GpMetrics, SessionField as Name, SessionState};
use yagpcc_store::Session;
use yagpcc_wire::{Scope, field_metric, from_wire, to_wire};

use crate::{errors::known, rows, rows::View};

/// What is absent sorts as zero or as empty.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Value<'a> {
    Number(u64),
    Pair(u64, u64),
    Text(&'a str),
}

/// Keeps the order of signed numbers.
const fn signed(number: i64) -> u64 {
    number.cast_unsigned() ^ (1 << 63)
}

fn number<'a>(number: impl Into<i64>) -> Value<'a> {
    Value::Number(signed(number.into()))
}

fn moment<'a>(time: Option<Timestamp>) -> Value<'a> {
    number(time.unwrap_or_default().0)
}

/// The bits of a positive float are in the order of its value.
const fn real<'a>(positive: f64) -> Value<'a> {
    Value::Number(positive.to_bits())
}

fn text<'a, T>(owner: Option<&'a T>, field: impl FnOnce(&'a T) -> &'a str) -> Value<'a> {
    Value::Text(owner.map_or("", field))
}

fn row(session: &Session) -> Option<&Activity> {
    session.activity.as_deref()
}

/// Transaction ids travel as text, but "9" comes before "10".
fn xid<'a>(session: &Session, field: impl FnOnce(&Activity) -> &String) -> Value<'a> {
    Value::Number(row(session).and_then(|row| field(row).parse().ok()).unwrap_or(0))
}

fn sql<'a>(view: &View, session: &'a Session) -> Option<&'a SqlText> {
    session.shown_sql(view.innermost)
}

fn plan<'a>(view: &View, session: &'a Session) -> Option<&'a Plan> {
    session.shown(view.innermost)?.plan.as_deref()
}

/// The owner as the shown statement's `QueryInfo` has it.
fn owner<'a>(view: &View, session: &'a Session) -> Option<&'a yagpcc_model::Owner> {
    sql(view, session)
        .map(|_| &**session.shown(view.innermost).map_or(&session.login.owner, |shown| &shown.owner))
}

#[derive(Clone, Copy)]
pub struct Attribute {
    value: for<'a> fn(&View<'a>, &'a Session) -> Value<'a>,
    select: fn(&mut SessionState, &SessionState),
}

/// `name => [message.] field, |view, session| value;`
macro_rules! attributes {
    ($($name:ident => $($message:ident).+, |$view:pat_param, $session:pat_param| $value:expr;)*) => {
        fn attribute(name: Name) -> Option<Attribute> {
            match name {
                $(Name::$name => Some(Attribute { value: |$view, $session| $value, select: attributes!(@select $($message).+) }),)*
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
    Key => session_key, |_, s| Value::Pair(signed(s.key.id.into()), signed(s.key.epoch.into()));
    Host => hostname, |view, _| Value::Text(&view.place.hostname);
    Pid => session_info.pid, |_, s| number(s.login.pid);
    Database => session_info.database, |_, s| Value::Text(&s.login.owner.database);
    User => session_info.user, |_, s| Value::Text(&s.login.owner.user);
    ApplicationName => session_info.application_name, |_, s| Value::Text(s.application());
    ClientAddr => session_info.client_addr, |_, s| Value::Text(s.client_address());
    ClientHostname => session_info.client_hostname, |_, s| text(row(s), |row| &row.client_hostname);
    ClientPort => session_info.client_port, |_, s| number(s.login.client_port);
    BackendStart => session_info.backend_start, |_, s| moment(s.login.started);
    XactStart => session_info.xact_start, |_, s| moment(row(s).and_then(|row| row.transaction_start));
    QueryStart => session_info.query_start, |view, s| moment(rows::query_start(s, view.innermost));
    StateChange => session_info.state_change, |_, s| moment(row(s).and_then(|row| row.state_change));
    WaitingReason => session_info.waiting_reason, |_, s| Value::Text(s.state().reason);
    Waiting => session_info.waiting, |_, s| number(!s.state().reason.is_empty());
    State => session_info.state, |_, s| Value::Text(s.state().name);
    BackendXid => session_info.backend_xid, |_, s| xid(s, |row| &row.xid);
    BackendXmin => session_info.backend_xmin, |_, s| xid(s, |row| &row.xmin);
    Rsgid => session_info.rsgid, |_, s| number(row(s).map_or(0, |row| row.resource_group_id));
    Rsgname => session_info.rsgname, |_, s| text(row(s), |row| &row.login.owner.resource_group);
    Rsgqueueduration => session_info.rsgqueueduration, |_, s| text(row(s), |row| &row.resource_group_queued);
    BlockedBy => session_info.blocked_by_sess_id, |_, s| number(s.state().lock.map_or(0, |lock| lock.blocker));
    BlockedReason => session_info.locked_item, |_, s| text(s.state().lock, |lock| &lock.item);
    WaitEvent => session_info.wait_event, |_, s| text(s.state().waits, |row| &row.wait_event);
    WaitEventType => session_info.wait_event_type, |_, s| text(s.state().waits, |row| &row.wait_event_type);
    RunningQuery => running_query, |view, s| {
        let (id, ccnt) = s.shown(view.innermost).map_or((0, 0), |shown| (s.key.id, shown.key.ccnt));
        Value::Pair(signed(id.into()), signed(ccnt.into()))
    };
    RunningQueryStatus => running_query_status, |view, s| number(s.shown(view.innermost).map_or(0, |shown| yagpcc_wire::status(shown.status) as i32));
    RunningQueryLevel => running_query_level, |_, s| number(s.depth());
    RunningQuerySlices => running_query_slices, |view, s| number(s.shown(view.innermost).map_or(0, |shown| rows::count(shown.slice_count())));
    QueryGenerator => running_query_info.generator, |view, s| number(yagpcc_wire::generator(s.shown(view.innermost).and_then(Statement::generator)) as i32);
    QueryQueryId => running_query_info.query_id, |view, s| Value::Number(sql(view, s).map_or(0, |sql| sql.shape.id));
    QueryQueryText => running_query_info.query_text, |view, s| text(sql(view, s), |sql| &sql.text);
    QueryTemplateQueryText => running_query_info.template_query_text, |view, s| text(sql(view, s), |sql| &sql.shape.template);
    QueryPlanId => running_query_info.plan_id, |view, s| Value::Number(plan(view, s).map_or(0, |plan| plan.id));
    QueryPlanText => running_query_info.plan_text, |view, s| text(plan(view, s), |plan| &plan.text);
    QueryTemplatePlanText => running_query_info.template_plan_text, |view, s| text(plan(view, s), |plan| &plan.template);
    QueryUsername => running_query_info.user_name, |view, s| text(owner(view, s), |owner| &owner.user);
    QueryDatabasename => running_query_info.database_name, |view, s| text(owner(view, s), |owner| &owner.database);
    QueryRsgname => running_query_info.rsgname, |view, s| text(owner(view, s), |owner| &owner.resource_group);
    AggregatedCalls => aggregated_metrics.calls, |_, s| Value::Number(s.timing.calls);
    AggregatedMinTime => aggregated_metrics.min_time, |_, s| Value::Number(s.timing.min);
    AggregatedMaxTime => aggregated_metrics.max_time, |_, s| Value::Number(s.timing.max);
    AggregatedMeanTime => aggregated_metrics.mean_time, |_, s| real(s.timing.mean());
    AggregatedStddevTime => aggregated_metrics.stddev_time, |_, s| real(s.timing.standard_deviation());
    AggregatedTotalTime => aggregated_metrics.total_time, |_, s| Value::Number(s.timing.total);
}

#[derive(Clone, Copy)]
pub enum Field {
    Attribute(Attribute),
    Metric(Scope, Metric),
}

impl Field {
    pub fn from_wire(value: i32) -> Result<Self, Status> {
        let name: Name = known(value, "SessionField")?;
        let field = attribute(name).map(Self::Attribute).or_else(|| {
            let (scope, metric) = field_metric(name)?;
            Some(Self::Metric(scope, metric))
        });
        field.ok_or_else(|| Status::invalid_argument("a field entry has no field_name"))
    }

    #[inline]
    pub fn value<'a>(&self, view: &View<'a>, session: &'a Session) -> Value<'a> {
        Value::Number(match *self {
            Self::Attribute(attribute) => return (attribute.value)(view, session),
            Self::Metric(Scope::Total, metric) => session.total[metric],
            Self::Metric(Scope::LastHour, metric) => session.last_hour()[metric],
            Self::Metric(Scope::Query, metric) => {
                session.shown(view.innermost).map_or(0, |shown| shown.total()[metric])
            }
        })
    }
}

/// The keys of `whole` and those `fields` of it. A figure brings `data_quality` along.
pub fn select(fields: &[Field], whole: &SessionState) -> SessionState {
    let mut part = SessionState {
        session_key: whole.session_key,
        running_query: whole.running_query,
        ..SessionState::default()
    };
    for field in fields {
        match *field {
            Field::Attribute(attribute) => (attribute.select)(&mut part, whole),
            Field::Metric(scope, metric) => {
                let (into, from): (&mut Option<GpMetrics>, _) = match scope {
                    Scope::Total => (&mut part.total_metrics, &whole.total_metrics),
                    Scope::LastHour => (&mut part.last_metrics, &whole.last_metrics),
                    Scope::Query => (&mut part.query_metrics, &whole.query_metrics),
                };
                let mut metrics = from_wire(into.as_ref());
                metrics[metric] = from_wire(from.as_ref())[metric];
                *into = Some(to_wire(&metrics));
                part.data_quality = part.data_quality.take().or_else(|| whole.data_quality.clone());
            }
        }
    }
    part
}
