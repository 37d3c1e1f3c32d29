//! The `yagpcc.ext.v1.History` service.

use std::time::Duration;

use tonic::{Request, Response, Status};
use yagpcc_history::{
    Effort, Grouping, HistoryError, PlanUse, Point, Position, Ranking, Reader, Regression, Snapshot, Totals,
};
use yagpcc_model::{AgentIdentity, Metric, Timestamp};
use yagpcc_proto::{
    SessionInfo, SessionState,
    ext::v1::{self as ext, history_server::History},
};
use yagpcc_wire::{describe_sql, fit_in_reply, marks, query_stat, real, time, to_wire};

use super::history_requests::{self as requests, bounded_filter, filter, limit, metric, position};
use crate::{
    api::Api,
    requests::{Reply, enum_value, history_refusal},
};

fn grouping(by: i32) -> Result<Grouping, Status> {
    Ok(match enum_value(by, "Grouping")? {
        ext::Grouping::Shape => Grouping::Shape,
        ext::Grouping::User => Grouping::User,
        ext::Grouping::Database => Grouping::Database,
    })
}

fn totals(Totals { calls, failures, figures, quality }: Totals) -> ext::Totals {
    let figures = figures.into_iter().map(|(metric, value)| (metric.name().into(), real(metric, value)));
    ext::Totals { calls, failures, figures: figures.collect(), data_quality: Some(marks(&quality)) }
}

/// One page of messages, and the token of the next page if there is one.
struct HistoryPage<M> {
    messages: Vec<M>,
    next_token: String,
}

impl<M: prost::Message> HistoryPage<M> {
    /// Pages the `messages` that are made of the first of `rows`. If any rows are left, there is another page.
    fn of<T>(rows: &[T], messages: impl Iterator<Item = M>, position_of: impl Fn(&T) -> Position) -> Self {
        let messages = fit_in_reply(messages).messages;
        let next_token = match rows.split_at(messages.len()) {
            ([.., last], [_, ..]) => position_of(last).to_string(),
            _ => String::new(),
        };
        Self { messages, next_token }
    }
}

fn point(point: Point) -> ext::Point {
    let [p50_seconds, p95_seconds, p99_seconds] =
        [50, 95, 99].map(|percent| point.percentile(percent) as f64 / 1e9);
    ext::Point {
        start: Some(time(point.start)),
        totals: Some(totals(point.totals)),
        p50_seconds,
        p95_seconds,
        p99_seconds,
        max_seconds: point.max_nanos as f64 / 1e9,
    }
}

fn regression(regression: Regression, metric: Metric) -> ext::Regression {
    let [calls_before, calls_after] = regression.calls;
    let [before, after] = regression.per_call.map(|value| real(metric, value));
    let [quality_before, quality_after] = regression.quality.map(|quality| Some(marks(&quality)));
    ext::Regression {
        query_id: regression.query_id,
        name: regression.name,
        calls_before,
        calls_after,
        before,
        after,
        extra: real(metric, regression.extra),
        quality_before,
        quality_after,
        is_uncertain: regression.quality.iter().any(|quality| quality.partial.contains(metric)),
    }
}

fn plan_use(plan: PlanUse) -> ext::PlanUse {
    ext::PlanUse {
        query_id: plan.query_id,
        template_query_text: plan.query_template,
        plan_id: plan.plan_id,
        template_plan_text: plan.plan_template,
        first_seen: Some(time(plan.first)),
        last_seen: Some(time(plan.last)),
        calls: plan.calls,
        mean_seconds: real(Metric::Elapsed, plan.mean_nanos),
        query_key: Some(yagpcc_wire::key(plan.latest)),
        data_quality: Some(marks(&plan.quality)),
    }
}

fn session_snapshot(snapshot: &Snapshot, identity: &AgentIdentity) -> SessionState {
    let info = SessionInfo {
        pid: snapshot.pid.into(),
        database: snapshot.owner.database.clone(),
        user: snapshot.owner.user.clone(),
        application_name: snapshot.application.clone(),
        client_addr: snapshot.client_address.clone(),
        backend_start: snapshot.started.map(time),
        waiting: !snapshot.waiting_reason.is_empty(),
        waiting_reason: snapshot.waiting_reason.clone(),
        state: snapshot.state.clone(),
        blocked_by_sess_id: snapshot.blocked_by.unwrap_or(0).into(),
        wait_event: snapshot.wait_event.clone(),
        ..SessionInfo::default()
    };
    SessionState {
        time: Some(time(snapshot.taken)),
        cluster_id: identity.cluster_id.clone(),
        hostname: identity.hostname.clone(),
        session_key: Some(yagpcc_wire::session_key(snapshot.key.session)),
        session_info: Some(info),
        running_query: Some(yagpcc_wire::key(snapshot.key)),
        running_query_info: Some(describe_sql(&snapshot.sql, &snapshot.owner, usize::MAX)),
        total_metrics: Some(to_wire(&snapshot.total)),
        ..SessionState::default()
    }
}

async fn scan<T: Send + 'static>(
    api: &Api,
    ask: impl FnOnce(&mut Reader) -> Result<Vec<T>, HistoryError> + Send + 'static,
) -> Result<Vec<T>, Status> {
    api.history.read(Effort::Scan, ask).await.map_err(|error| history_refusal(&error))
}

#[tonic::async_trait]
impl History for Api {
    async fn list_queries(
        &self,
        request: Request<ext::ListQueriesRequest>,
    ) -> Reply<ext::ListQueriesResponse> {
        let request = request.into_inner();
        let filter = filter(request.filter)?;
        let order = metric(&request.order_by)?;
        let after = position(&request.page_token)?;
        let limit = limit(request.limit)?;
        // The extra row tells whether there is another page.
        let rows = scan(self, move |reader| reader.list(&filter, order, after, limit + 1)).await?;

        let store = self.store.read();
        let now = Timestamp::now();
        let mut contexts = Vec::new();
        let mut are_running = Vec::new();
        for row in rows.iter().take(limit) {
            contexts.push(store.query_context(row.key.session, now));
            are_running.push(store.query(row.key).is_some_and(|record| record.is_running()));
        }
        drop(store);

        let stats =
            rows.iter().zip(&contexts).map(|(row, context)| query_stat(row, context, &self.identity, now));
        let page = HistoryPage::of(&rows, stats, |row| Position::of(row, order));
        // An earlier agent has stored the running ones as they stood when it stopped.
        let finished = page.messages.into_iter().zip(are_running).filter(|(_, is_running)| !is_running);
        let queries = finished.map(|(stat, _)| stat).collect();
        Ok(Response::new(ext::ListQueriesResponse { queries, next_page_token: page.next_token }))
    }

    async fn group_queries(
        &self,
        request: Request<ext::GroupQueriesRequest>,
    ) -> Reply<ext::GroupQueriesResponse> {
        let request = request.into_inner();
        let filter = filter(request.filter)?;
        let by = grouping(request.by)?;
        let limit = limit(request.limit)?;
        let ranking = match &*request.order_by.trim().to_lowercase() {
            "calls" => Ranking::Calls,
            "failures" => Ranking::Failures,
            name => Ranking::Metric(metric(name)?.unwrap_or(Metric::Elapsed)),
        };
        let groups = scan(self, move |reader| reader.groups(&filter, by, ranking, limit)).await?;
        let groups = groups.into_iter().map(|group| ext::Group {
            query_id: group.query_id,
            name: group.name,
            totals: Some(totals(group.totals)),
        });
        Ok(Response::new(ext::GroupQueriesResponse { groups: fit_in_reply(groups).messages }))
    }

    async fn get_series(&self, request: Request<ext::GetSeriesRequest>) -> Reply<ext::Series> {
        let request = request.into_inner();
        let filter = bounded_filter(request.filter)?;
        let step = requests::step(request.step, &filter.period)?;
        let points = scan(self, move |reader| reader.series(&filter, step)).await?;
        Ok(Response::new(ext::Series {
            step: Duration::from_nanos(step).try_into().ok(),
            points: points.into_iter().map(point).collect(),
        }))
    }

    async fn compare_periods(
        &self,
        request: Request<ext::ComparePeriodsRequest>,
    ) -> Reply<ext::ComparePeriodsResponse> {
        let request = request.into_inner();
        let filter = bounded_filter(request.filter)?;
        let by = grouping(request.by)?;
        let limit = limit(request.limit)?;
        let before = requests::period_before(request.before_since, request.before_until, &filter.period)?;
        let metric = metric(&request.metric)?.unwrap_or(Metric::Elapsed);
        let rows = scan(self, move |reader| reader.compare(&filter, before, by, metric, limit)).await?;
        let regressions = fit_in_reply(rows.into_iter().map(|row| regression(row, metric))).messages;
        Ok(Response::new(ext::ComparePeriodsResponse { regressions }))
    }

    async fn list_plans(&self, request: Request<ext::ListPlansRequest>) -> Reply<ext::ListPlansResponse> {
        let request = request.into_inner();
        let filter = filter(request.filter)?;
        let limit = limit(request.limit)?;
        let plans = scan(self, move |reader| reader.plans(&filter, request.only_changed, limit)).await?;
        Ok(Response::new(ext::ListPlansResponse {
            plans: fit_in_reply(plans.into_iter().map(plan_use)).messages,
        }))
    }

    async fn list_session_snapshots(
        &self,
        request: Request<ext::ListSessionSnapshotsRequest>,
    ) -> Reply<ext::ListSessionSnapshotsResponse> {
        let request = request.into_inner();
        let filter = filter(request.filter)?;
        let after = position(&request.page_token)?;
        let limit = limit(request.limit)?;
        let rows = scan(self, move |reader| reader.snapshots(&filter, after, limit + 1)).await?;
        let sessions = rows.iter().take(limit).map(|row| session_snapshot(row, &self.identity));
        let page = HistoryPage::of(&rows, sessions, Position::of_snapshot);
        Ok(Response::new(ext::ListSessionSnapshotsResponse {
            sessions: page.messages,
            next_page_token: page.next_token,
        }))
    }

    async fn get_history_status(
        &self,
        _: Request<ext::GetHistoryStatusRequest>,
    ) -> Reply<ext::HistoryStatus> {
        let settings = self.history.settings();
        let progress = self.history.progress();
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
