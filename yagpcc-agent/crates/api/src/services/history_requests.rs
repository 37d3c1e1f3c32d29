//! Checks what the history service is asked, and fills in what is left out.

use std::{ops::Range, time::Duration};

use tonic::Status;
use yagpcc_history::{Filter, Position};
use yagpcc_model as model;
use yagpcc_model::{Metric, Timestamp};
use yagpcc_proto::{QueryStatus, ext::v1::HistoryFilter};

use crate::requests::enum_value;

const DEFAULT_LIMIT: usize = 20;
const MAX_LIMIT: u32 = 1000;
const MAX_VALUES: usize = 100;
const MAX_TEXT_BYTES: usize = 1024;

const MINUTE: u64 = 60_000_000_000;
const DAY: u64 = 1440 * MINUTE;
const ROUND_STEPS: [u64; 6] = [MINUTE, 5 * MINUTE, 15 * MINUTE, 60 * MINUTE, 360 * MINUTE, DAY];
const USUAL_POINTS: u64 = 100;
const MAX_POINTS: u64 = 2000;

fn invalid<T>(why: impl Into<String>) -> Result<T, Status> {
    Err(Status::invalid_argument(why))
}

fn timestamp(time: Option<prost_types::Timestamp>) -> Option<Timestamp> {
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

pub fn filter(filter: Option<HistoryFilter>) -> Result<Filter, Status> {
    let HistoryFilter { since, until, users, databases, statuses, query_ids, text, nested } =
        filter.unwrap_or_default();
    if [users.len(), databases.len(), statuses.len(), query_ids.len()].iter().any(|&len| len > MAX_VALUES) {
        return invalid(format!("a filter's list has {MAX_VALUES} values at most"));
    }
    if users
        .iter()
        .chain(&databases)
        .chain([&text])
        .any(|text| text.len() > MAX_TEXT_BYTES || text.contains('\0'))
    {
        return invalid(format!("a filter's text or name has {MAX_TEXT_BYTES} bytes at most, and no NUL"));
    }
    let period =
        period(timestamp(since).unwrap_or_default(), timestamp(until).unwrap_or(Timestamp(i64::MAX)))?;
    Ok(Filter {
        period,
        users,
        databases,
        statuses: statuses.into_iter().map(status).collect::<Result<_, _>>()?,
        query_ids,
        text,
        nested,
    })
}

/// Like [`filter`], but the period has both its ends. By default it is the last day.
pub fn bounded_filter(given: Option<HistoryFilter>) -> Result<Filter, Status> {
    let given = given.unwrap_or_default();
    let until = timestamp(given.until).unwrap_or_else(Timestamp::now);
    Ok(Filter {
        period: period(timestamp(given.since).unwrap_or(earlier(until, DAY)), until)?,
        ..filter(Some(given))?
    })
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

/// The time between a series' points, in nanoseconds. By default it is a round one that gives up to 100 points.
pub fn step(given: Option<prost_types::Duration>, period: &Range<Timestamp>) -> Result<u64, Status> {
    let length = period.end.nanos_since(period.start);
    let Some(given) = given else {
        let least = length.div_ceil(USUAL_POINTS);
        return Ok(ROUND_STEPS
            .into_iter()
            .find(|&step| step >= least)
            .unwrap_or(least.next_multiple_of(DAY)));
    };
    match Duration::try_from(given).map_or(0, |step| step.as_nanos().try_into().unwrap_or(u64::MAX)) {
        ..MINUTE => invalid("a step is a minute at least, since short statements are kept by the minute"),
        step if length.div_ceil(step) > MAX_POINTS => {
            invalid(format!("a series has {MAX_POINTS} points at most; take a longer step"))
        }
        step => Ok(step),
    }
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
