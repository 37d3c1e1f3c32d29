//! How long an agent takes to answer about one day of a full history.

use std::time::{Duration, Instant, SystemTime};

use anyhow::{Result, ensure};
use yagpcc_proto::StatKind;
use yagpcc_proto::ext::v1::{
    ComparePeriodsRequest, GetActiveSessionsRequest, GetInterferenceRequest, GetMomentRequest,
    GetSeriesRequest, GroupQueriesRequest, HistoryCoverage, HistoryFilter, ListBlockersRequest,
    ListPlansRequest, ListQueriesRequest, ListTransactionsRequest, ListWaitsRequest,
};
use yagpcc_tests::Agent;

use super::statistics::percentile;

/// The days that are asked about, each by how many days before the end it ends.
pub const DAYS_AGO: [u32; 3] = [0, 1, 28];
const ROUNDS: u32 = 7;
/// One metric that has a short name, and two that do not.
const METRICS: [&str; 3] = ["cpu", "shared_blks_hit", "wal_bytes"];

/// Asks one question about a period, by a metric if it takes one. Returns how many rows the answer has.
type Question = fn(&Agent, HistoryFilter, &str) -> Result<usize>;

fn names(dimensions: &str) -> Vec<String> {
    dimensions.split(',').map(Into::into).collect()
}

fn top(agent: &Agent, filter: HistoryFilter, metric: &str, by: &str) -> Result<usize> {
    let request = GroupQueriesRequest {
        filter: Some(filter),
        order_by: metric.into(),
        dimensions: names(by),
        ..Default::default()
    };
    Ok(agent.call(agent.history().group_queries(request))?.groups.len())
}

fn list(agent: &Agent, filter: HistoryFilter, metric: &str) -> Result<usize> {
    let request = ListQueriesRequest { filter: Some(filter), order_by: metric.into(), ..Default::default() };
    let reply = agent.call(agent.history().list_queries(request))?;
    // Of a load of buckets alone, an old day has only sums, and says so.
    Ok(reply.queries.len()
        + usize::from(reply.coverage.is_some_and(|coverage| coverage.detail_since.is_some())))
}

fn series(agent: &Agent, filter: HistoryFilter) -> Result<usize> {
    Ok(agent
        .call(agent.history().get_series(GetSeriesRequest { filter: Some(filter), step: None }))?
        .points
        .len())
}

fn load(agent: &Agent, filter: HistoryFilter, by: &str) -> Result<usize> {
    let request =
        GetActiveSessionsRequest { filter: Some(filter), dimensions: names(by), ..Default::default() };
    Ok(agent.call(agent.history().get_active_sessions(request))?.groups.len())
}

/// Whether an answer says that the size limit has taken some of its period's listings.
fn is_thinned(coverage: Option<HistoryCoverage>) -> bool {
    coverage.is_some_and(|coverage| coverage.listed_since.is_some())
}

fn of_application(filter: HistoryFilter) -> HistoryFilter {
    HistoryFilter { applications: vec!["application_3".into()], ..filter }
}

const QUESTIONS: [(&str, Question); 17] = [
    ("`history`", |agent, filter, _| list(agent, filter, "")),
    ("`history --sort`", list),
    ("The same of one application", |agent, filter, metric| list(agent, of_application(filter), metric)),
    ("`top`", |agent, filter, metric| top(agent, filter, metric, "shape")),
    ("`top --by application,tag:route`", |agent, filter, metric| {
        top(agent, filter, metric, "application,tag:route")
    }),
    ("`top` of one application", |agent, filter, metric| top(agent, of_application(filter), metric, "shape")),
    ("`compare`", |agent, filter, metric| {
        let request =
            ComparePeriodsRequest { filter: Some(filter), metric: metric.into(), ..Default::default() };
        Ok(agent.call(agent.history().compare_periods(request))?.groups_compared.try_into()?)
    }),
    ("`series`", |agent, filter, _| series(agent, filter)),
    ("`series` of one shape", |agent, filter, _| {
        // Finding the shape takes a minute's rows, which is timed too.
        let recent = HistoryFilter {
            since: Some((SystemTime::now() - Duration::from_hours(1)).into()),
            ..Default::default()
        };
        let request =
            ListQueriesRequest { filter: Some(of_application(recent)), limit: 1, ..Default::default() };
        let listed = agent.call(agent.history().list_queries(request))?.queries;
        let query_ids = listed.into_iter().filter_map(|stat| Some(stat.query_info?.query_id)).collect();
        series(agent, HistoryFilter { query_ids, ..filter })
    }),
    ("`plans`", |agent, filter, _| {
        let request = ListPlansRequest { filter: Some(filter), only_changed: true, limit: 0 };
        // No plan changes, so this has no rows.
        Ok(1 + agent.call(agent.history().list_plans(request))?.plans.len())
    }),
    ("`load`", |agent, filter, _| load(agent, filter, "wait")),
    ("`load --by shape`", |agent, filter, _| load(agent, filter, "shape")),
    ("`at`", |agent, filter, _| {
        let reply = agent.call(
            agent.history().get_moment(GetMomentRequest { time: filter.until, ..Default::default() }),
        )?;
        Ok(reply.statements.len()
            + usize::from(
                reply.sampled.is_none() || reply.coverage.is_some_and(|it| it.seconds_since.is_some()),
            ))
    }),
    ("`slowed`", |agent, filter, _| {
        // Finding the statement is timed too. Of a load of buckets alone, there is none to ask about.
        let request = ListQueriesRequest { filter: Some(filter), limit: 1, ..Default::default() };
        let listed = agent.call(agent.history().list_queries(request))?.queries;
        for statement in listed.into_iter().filter(|stat| stat.stat_kind() == StatKind::SkPrecise) {
            let request = GetInterferenceRequest { query_key: statement.query_key, limit: 0 };
            agent.call(agent.history().get_interference(request))?;
        }
        Ok(1)
    }),
    ("`locks`", |agent, filter, _| {
        let request = ListBlockersRequest { filter: Some(filter), ..Default::default() };
        let reply = agent.call(agent.history().list_blockers(request))?;
        Ok(reply.blockers.len() + usize::from(is_thinned(reply.coverage)))
    }),
    ("`locks --waits --sort time`", |agent, filter, _| {
        let request =
            ListWaitsRequest { filter: Some(filter), order_by: "time".into(), ..Default::default() };
        let reply = agent.call(agent.history().list_waits(request))?;
        Ok(reply.waits.len() + usize::from(is_thinned(reply.coverage)))
    }),
    ("`transactions --sort idle`", |agent, filter, _| {
        let request =
            ListTransactionsRequest { filter: Some(filter), order_by: "idle".into(), ..Default::default() };
        let reply = agent.call(agent.history().list_transactions(request))?;
        Ok(reply.transactions.len() + usize::from(is_thinned(reply.coverage)))
    }),
];

/// Prints a row for each question, with the median and the longest time for each of [`DAYS_AGO`].
pub fn ask_all(agent: &Agent, end: SystemTime) -> Result<()> {
    for (name, question) in QUESTIONS {
        let mut cells = Vec::new();
        for days_ago in DAYS_AGO {
            let mut times = Vec::new();
            for (round, metric) in (0..ROUNDS).zip(METRICS.into_iter().cycle()) {
                // The edges are on no round time, and differ in each round.
                let until = end
                    - Duration::from_hours(24) * days_ago
                    - Duration::from_secs(7)
                    - Duration::from_secs(43) * round;
                let since = until - Duration::from_hours(24);
                let filter = HistoryFilter {
                    since: Some(since.into()),
                    until: Some(until.into()),
                    ..HistoryFilter::default()
                };
                let started = Instant::now();
                let rows = question(agent, filter, metric)?;
                times.push(started.elapsed().as_secs_f64() * 1000.0);
                ensure!(rows > 0, "{name} has no answer about the day that ended {days_ago} days ago");
            }
            cells.push(format!("{:.0}, {:.0} ms", percentile(&times, 50), percentile(&times, 100)));
        }
        println!("| {name} | {} |", cells.join(" | "));
    }
    Ok(())
}
