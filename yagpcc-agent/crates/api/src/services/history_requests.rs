//! Checks what the history service is asked, and fills in what is left out.

use std::{collections::BTreeMap, ops::Range, time::Duration};

use tonic::Status;
use yagpcc_history::{Dimension, Filter, Label, MAX_DIMENSIONS, Position, StepRequest};
use yagpcc_model as model;
use yagpcc_model::{Metric, Timestamp};
use yagpcc_proto::{
    QueryStatus,
    ext::v1::{Grouping, HistoryFilter},
};
use yagpcc_wire::time;

use crate::requests::enum_value;

const DEFAULT_LIMIT: usize = 20;
const MAX_LIMIT: u32 = 1000;
const MAX_VALUES: usize = 100;
const MAX_TEXT_BYTES: usize = 1024;

const SECOND: u64 = 1_000_000_000;
const MINUTE: u64 = 60 * SECOND;
const DAY: u64 = 1440 * MINUTE;
const ROUND_STEPS: [u64; 9] =
    [SECOND, 5 * SECOND, 15 * SECOND, MINUTE, 5 * MINUTE, 15 * MINUTE, 60 * MINUTE, 360 * MINUTE, DAY];
const USUAL_POINTS: u64 = 100;
const MAX_POINTS: u64 = 2000;

pub fn invalid<T>(why: impl Into<String>) -> Result<T, Status> {
    Err(Status::invalid_argument(why))
}

pub fn timestamp(time: Option<prost_types::Timestamp>) -> Option<Timestamp> {
    time.map(|time| {
        Timestamp(time.seconds.saturating_mul(1_000_000_000).saturating_add(time.nanos.into()).max(0))
    })
}

fn period(since: Timestamp, until: Timestamp) -> Result<Range<Timestamp>, Status> {
    if since < until { Ok(since..until) } else { invalid("a period's since must be before its until") }
}

fn earlier(time: Timestamp, nanos: u64) -> Timestamp {
    Timestamp(time.0.saturating_sub_unsigned(nanos).max(0))
}

fn status(status: i32) -> Result<model::StatementStatus, Status> {
    match enum_value(status, "QueryStatus")? {
        QueryStatus::Done => Ok(model::StatementStatus::Done),
        QueryStatus::Error => Ok(model::StatementStatus::Failed),
        QueryStatus::Canceled => Ok(model::StatementStatus::Canceled),
        _ => invalid("history has only the statuses DONE, ERROR and CANCELED"),
    }
}

/// Checks a filter of statements.
pub fn filter(given: Option<HistoryFilter>) -> Result<Filter, Status> {
    let filter = any_filter(given)?;
    if [Label::Host, Label::Wait].iter().any(|&label| !filter.values(label).is_empty()) {
        return invalid("only the load and a moment can be filtered by host or by wait");
    }
    Ok(filter)
}

/// Checks a filter of the samples of the load.
pub fn sample_filter(given: Option<HistoryFilter>) -> Result<Filter, Status> {
    let filter = any_filter(given)?;
    if !filter.statuses.is_empty() {
        return invalid("a sample is taken while a statement runs, and so has no status to filter by");
    }
    Ok(filter)
}

fn any_filter(given: Option<HistoryFilter>) -> Result<Filter, Status> {
    let HistoryFilter {
        since,
        until,
        users,
        databases,
        statuses,
        query_ids,
        text,
        nested,
        applications,
        clients,
        roles,
        groups,
        tags,
        hosts,
        waits,
    } = given.unwrap_or_default();
    let labels = [users, databases, applications, clients, roles, groups, Vec::new(), hosts, waits];
    let lists = || labels.iter().chain([&tags]);
    if lists().map(Vec::len).chain([statuses.len(), query_ids.len()]).any(|len| len > MAX_VALUES) {
        return invalid(format!("a filter's list has {MAX_VALUES} values at most"));
    }
    if lists().flatten().chain([&text]).any(|text| text.len() > MAX_TEXT_BYTES || text.contains('\0')) {
        return invalid(format!("a filter's text or name has {MAX_TEXT_BYTES} bytes at most, and no NUL"));
    }
    let mut by_key = BTreeMap::<_, Vec<_>>::new();
    for tag in &tags {
        let Some((key, value)) = tag.split_once('=').filter(|(key, _)| !key.is_empty()) else {
            return invalid(format!("a tag is given as KEY=VALUE, and {tag:?} is not"));
        };
        // In a statement's text, which people copy from, a value is percent-encoded.
        let decoded = percent_encoding::percent_decode_str(value).decode_utf8_lossy();
        let values = by_key.entry(key.to_owned()).or_default();
        values.push(value.to_owned());
        values.extend((decoded != value).then(|| decoded.into_owned()));
    }
    Ok(Filter {
        period: period(
            timestamp(since).unwrap_or_default(),
            timestamp(until).unwrap_or(Timestamp(i64::MAX)),
        )?,
        labels,
        tags: by_key,
        statuses: statuses.into_iter().map(status).collect::<Result<_, _>>()?,
        query_ids,
        text,
        nested,
        without_buckets: false,
    })
}

/// Checks the dimensions of the load, or with none gives the wait.
pub fn sample_dimensions(names: &[String]) -> Result<Vec<Dimension>, Status> {
    if names.is_empty() {
        return Ok(vec![Dimension::Label(Label::Wait)]);
    }
    if names.len() > MAX_DIMENSIONS {
        return invalid(format!("records are grouped by {MAX_DIMENSIONS} things at most"));
    }
    let parse = |name: &String| {
        let shown = &name[..name.floor_char_boundary(64)];
        name.parse().or_else(|why| invalid(format!("records cannot be grouped by {shown:?}; {why}")))
    };
    let mut dimensions: Vec<_> = names.iter().map(parse).collect::<Result<_, _>>()?;
    dimensions.dedup();
    if dimensions.len() < names.len() {
        return invalid("records are grouped by two different things, or by one");
    }
    Ok(dimensions)
}

/// Checks the dimensions of totals. With none, they are those of a `Grouping`.
pub fn dimensions(names: &[String], by: i32) -> Result<Vec<Dimension>, Status> {
    if names.is_empty() {
        return Ok(vec![match enum_value(by, "Grouping")? {
            Grouping::Shape => Dimension::Shape,
            Grouping::User => Dimension::Label(Label::User),
            Grouping::Database => Dimension::Label(Label::Database),
        }]);
    }
    let dimensions = sample_dimensions(names)?;
    if dimensions.iter().any(Dimension::is_of_samples) {
        return invalid("only the load can be grouped by host or by wait");
    }
    Ok(dimensions)
}

/// Gives a filter's period both its ends. By default it is the last day.
pub fn bounded(given: Option<HistoryFilter>) -> HistoryFilter {
    let given = given.unwrap_or_default();
    let until = timestamp(given.until).unwrap_or_else(Timestamp::now);
    let since = timestamp(given.since).unwrap_or(earlier(until, DAY));
    HistoryFilter { since: Some(time(since)), until: Some(time(until)), ..given }
}

/// The period to compare with. By default it is as long as `after`, and ends where that begins.
pub fn period_before(
    since: Option<prost_types::Timestamp>,
    until: Option<prost_types::Timestamp>,
    after: &Range<Timestamp>,
) -> Result<Range<Timestamp>, Status> {
    let until = timestamp(until).unwrap_or(after.start);
    period(timestamp(since).unwrap_or(earlier(until, after.end.nanos_since(after.start))), until)
}

/// The time between a series' points. By default it is a round one that gives up to 100 points.
fn any_step(
    given: Option<prost_types::Duration>,
    period: &Range<Timestamp>,
    shortest: u64,
) -> Result<StepRequest, Status> {
    let length = period.end.nanos_since(period.start);
    let Some(given) = given else {
        let least = length.div_ceil(USUAL_POINTS).max(shortest);
        let round = ROUND_STEPS.into_iter().find(|&step| step >= least);
        return Ok(StepRequest::Suggested(round.unwrap_or(least.next_multiple_of(DAY))));
    };
    let step = Duration::try_from(given).map_or(0, |step| step.as_nanos().try_into().unwrap_or(u64::MAX));
    if step >= shortest && length.div_ceil(step) > MAX_POINTS {
        return invalid(format!(
            "a series has {MAX_POINTS} points at most; take a longer step or a shorter period"
        ));
    }
    Ok(StepRequest::Given(step))
}

pub fn series_step(
    given: Option<prost_types::Duration>,
    period: &Range<Timestamp>,
) -> Result<StepRequest, Status> {
    let step = any_step(given, period, MINUTE)?;
    if step.nanos() < MINUTE {
        return invalid("a step is a minute at least, since short statements are kept by the minute");
    }
    Ok(step)
}

pub fn load_step(
    given: Option<prost_types::Duration>,
    period: &Range<Timestamp>,
) -> Result<StepRequest, Status> {
    let step = any_step(given, period, SECOND)?;
    if step.nanos() == 0 || !step.nanos().is_multiple_of(SECOND) {
        return invalid("a step is a whole number of seconds, since a sample is taken each second");
    }
    Ok(step)
}

pub fn limit(limit: u32) -> Result<usize, Status> {
    match limit {
        0 => Ok(DEFAULT_LIMIT),
        1..=MAX_LIMIT => Ok(limit as usize),
        _ => invalid(format!("limit is {MAX_LIMIT} at most")),
    }
}

/// Finds a metric by its name. `None` for an empty name.
pub fn metric(name: &str) -> Result<Option<Metric>, Status> {
    match Metric::named(name) {
        None if !name.is_empty() => {
            let short = Metric::COMMON.map(|(name, _)| name).join(", ");
            invalid(format!(
                "there is no metric {:?}; use one of {short}, or a name from docs/api.md",
                &name[..name.floor_char_boundary(64)]
            ))
        }
        metric => Ok(metric),
    }
}

pub fn position(token: &str) -> Result<Option<Position>, Status> {
    if token.is_empty() {
        return Ok(None);
    }
    match token.parse() {
        Ok(position) => Ok(Some(position)),
        Err(()) => invalid("page_token is not one that this call gave; start again without it"),
    }
}
