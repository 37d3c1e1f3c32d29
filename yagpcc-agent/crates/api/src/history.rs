//! The `yagpcc.ext.v1.History` service.

use std::time::Duration;

use tonic::{Request, Response, Status};
use yagpcc_history::{Effort, Grouping, HistoryError, Position, Ranking, Reader, Totals};
use yagpcc_model::Metric;
use yagpcc_proto::{
    QueryStat,
    ext::v1::{self as ext, history_server::History},
};
use yagpcc_store::QueryRecord;
use yagpcc_wire::{real, time};

use crate::{
    Api,
    errors::{known, query_key},
    history_requests as requests,
    history_requests::{bounded_filter, filter, limit, metric, position},
    info::Reply,
    rows::View,
    segments::fitting,
    stored::snapshot,
};

pub fn refusal(error: &HistoryError) -> Status {
    match error {
        HistoryError::Refused(_) => Status::failed_precondition(error.to_string()),
        HistoryError::TooSlow => Status::deadline_exceeded(error.to_string()),
        _ => Status::unavailable(error.to_string()),
    }
}

fn grouping(by: i32) -> Result<Grouping, Status> {
    Ok(match known(by, "Grouping")? {
        ext::Grouping::Shape => Grouping::Shape,
        ext::Grouping::User => Grouping::User,
        ext::Grouping::Database => Grouping::Database,
    })
}

fn totals(Totals { calls, failures, figures }: Totals) -> ext::Totals {
    let figures = figures.into_iter().map(|(metric, value)| (metric.name().into(), real(metric, value)));
    ext::Totals { calls, failures, figures: figures.collect() }
}

/// `rows` are one more than `limit` if there is another page.
fn page<T, M: prost::Message>(
    rows: &[T],
    limit: usize,
    message: impl Fn(&T) -> M,
    position: impl Fn(&T) -> Position,
) -> (Vec<M>, String) {
    let (messages, _) = fitting(rows.iter().take(limit).map(message));
    let last = rows[..messages.len()].last().filter(|_| messages.len() < rows.len());
    (messages, last.map(|last| position(last).to_string()).unwrap_or_default())
}

impl Api {
    async fn scan<T: Send + 'static>(
        &self,
        ask: impl FnOnce(&mut Reader) -> Result<Vec<T>, HistoryError> + Send + 'static,
    ) -> Result<Vec<T>, Status> {
        self.history.read(Effort::Scan, ask).await.map_err(|error| refusal(&error))
    }
}

#[tonic::async_trait]
impl History for Api {
    async fn list_queries(
        &self,
        request: Request<ext::ListQueriesRequest>,
    ) -> Reply<ext::ListQueriesResponse> {
        let request = request.into_inner();
        let (filter, order, after, limit) = (
            filter(request.filter)?,
            metric(&request.order_by)?,
            position(&request.page_token)?,
            limit(request.limit)?,
        );
        let rows = self.scan(move |reader| reader.list(&filter, order, after, limit + 1)).await?;
        self.answer(false, |view| {
            let (mut queries, next_page_token) =
                page(&rows, limit, |it| view.stored_stat(it), |it| Position::of(it, order));
            // An earlier agent has stored these as they stood when it stopped.
            queries.retain(|stat| !is_running(view, stat));
            Ok(ext::ListQueriesResponse { queries, next_page_token })
        })
    }

    async fn group_queries(
        &self,
        request: Request<ext::GroupQueriesRequest>,
    ) -> Reply<ext::GroupQueriesResponse> {
        let request = request.into_inner();
        let (filter, by, limit) = (filter(request.filter)?, grouping(request.by)?, limit(request.limit)?);
        let ranking = match &*request.order_by.trim().to_lowercase() {
            "calls" => Ranking::Calls,
            "failures" => Ranking::Failures,
            name => Ranking::Metric(metric(name)?.unwrap_or(Metric::Elapsed)),
        };
        let groups = self.scan(move |reader| reader.groups(&filter, by, ranking, limit)).await?.into_iter();
        let groups = groups.map(|it| ext::Group {
            query_id: it.query_id,
            name: it.name,
            totals: Some(totals(it.totals)),
        });
        Ok(Response::new(ext::GroupQueriesResponse { groups: fitting(groups).0 }))
    }

    async fn get_series(&self, request: Request<ext::GetSeriesRequest>) -> Reply<ext::Series> {
        let request = request.into_inner();
        let filter = bounded_filter(request.filter)?;
        let step = requests::step(request.step, &filter.period)?;
        let points = self.scan(move |reader| reader.series(&filter, step)).await?.into_iter().map(|point| {
            let [p50_seconds, p95_seconds, p99_seconds] =
                [50, 95, 99].map(|percent| point.percentile(percent) as f64 / 1e9);
            let (start, max_seconds) = (Some(time(point.start)), point.max_nanos as f64 / 1e9);
            ext::Point {
                start,
                totals: Some(totals(point.totals)),
                p50_seconds,
                p95_seconds,
                p99_seconds,
                max_seconds,
            }
        });
        Ok(Response::new(ext::Series {
            step: Duration::from_nanos(step).try_into().ok(),
            points: points.collect(),
        }))
    }

    async fn compare_periods(
        &self,
        request: Request<ext::ComparePeriodsRequest>,
    ) -> Reply<ext::ComparePeriodsResponse> {
        let request = request.into_inner();
        let (filter, by, limit) =
            (bounded_filter(request.filter)?, grouping(request.by)?, limit(request.limit)?);
        let before = requests::period_before(request.before_since, request.before_until, &filter.period)?;
        let metric = metric(&request.metric)?.unwrap_or(Metric::Elapsed);
        let found = self
            .scan(move |reader| reader.compare(&filter, before, by, metric, limit))
            .await?
            .into_iter()
            .map(|it| {
                let ([calls_before, calls_after], [before, after]) =
                    (it.calls, it.per_call.map(|value| real(metric, value)));
                ext::Regression {
                    query_id: it.query_id,
                    name: it.name,
                    calls_before,
                    calls_after,
                    before,
                    after,
                    extra: real(metric, it.extra),
                }
            });
        Ok(Response::new(ext::ComparePeriodsResponse { regressions: fitting(found).0 }))
    }

    async fn list_plans(&self, request: Request<ext::ListPlansRequest>) -> Reply<ext::ListPlansResponse> {
        let request = request.into_inner();
        let (filter, limit) = (filter(request.filter)?, limit(request.limit)?);
        let found = self.scan(move |reader| reader.plans(&filter, request.only_changed, limit)).await?;
        let plans = found.into_iter().map(|it| ext::PlanUse {
            query_id: it.query_id,
            template_query_text: it.query_template,
            plan_id: it.plan_id,
            template_plan_text: it.plan_template,
            first_seen: Some(time(it.first)),
            last_seen: Some(time(it.last)),
            calls: it.calls,
            mean_seconds: real(Metric::Elapsed, it.mean_nanos),
            query_key: Some(yagpcc_wire::key(it.latest)),
        });
        Ok(Response::new(ext::ListPlansResponse { plans: fitting(plans).0 }))
    }

    async fn list_session_snapshots(
        &self,
        request: Request<ext::ListSessionSnapshotsRequest>,
    ) -> Reply<ext::ListSessionSnapshotsResponse> {
        let request = request.into_inner();
        let (filter, after, limit) =
            (filter(request.filter)?, position(&request.page_token)?, limit(request.limit)?);
        let rows = self.scan(move |reader| reader.snapshots(&filter, after, limit + 1)).await?;
        let (sessions, next_page_token) =
            page(&rows, limit, |it| snapshot(it, &self.identity), Position::of_snapshot);
        Ok(Response::new(ext::ListSessionSnapshotsResponse { sessions, next_page_token }))
    }

    async fn get_history_status(
        &self,
        _: Request<ext::GetHistoryStatusRequest>,
    ) -> Reply<ext::HistoryStatus> {
        let (settings, progress) = (self.history.settings(), self.history.progress());
        Ok(Response::new(ext::HistoryStatus {
            location: settings.location.to_string(),
            error: progress.error.map(|error| error.to_string()).unwrap_or_default(),
            written: progress.written,
            waiting: progress.waiting,
            dropped: progress.dropped,
            failed_writes: progress.failed_writes,
            bytes: progress.bytes,
            max_bytes: settings.max_bytes,
            retention: settings.retention.try_into().ok(),
            oldest: progress.oldest.map(time),
            rejected: progress.rejected,
            complete_since: progress.complete_since.map(time),
        }))
    }
}

fn is_running(view: &View, stat: &QueryStat) -> bool {
    let found = query_key(stat.query_key).ok().and_then(|key| view.store.query(key));
    matches!(found, Some(QueryRecord::Precise(statement)) if !statement.status.is_final())
}
