//! The `yagpcc.ext.v1.History` service.

use std::{ops::Range, time::Duration};

use tonic::{Request, Response, Status};
use yagpcc_history::{
    Coverage, Effort, HistoryError, Label, PlanUse, Point, Position, Ranking, Reader, Regression, Snapshot,
    Totals,
};
use yagpcc_model::{AgentIdentity, Metric, Timestamp};
use yagpcc_proto::{
    SessionInfo, SessionState,
    ext::v1::{self as ext, history_server::History},
};
use yagpcc_wire::{describe_sql, fit_in_reply, marks, query_stat, real, time, to_wire};

use super::{
    history_load, history_related,
    history_requests::{self as requests, bounded, filter, limit, metric, position},
    history_session, history_tables, history_waits,
};
use crate::{
    api::Api,
    requests::{Reply, history_refusal},
};

/// Says what an answer about this period lacks.
pub(super) fn coverage(coverage: &Coverage, period: &Range<Timestamp>) -> ext::HistoryCoverage {
    let widened = coverage.widened_to.as_ref();
    ext::HistoryCoverage {
        is_empty: coverage.is_empty,
        kept_since: coverage.kept_since.map(time),
        detail_since: coverage.detail_since.map(time),
        slow_since: coverage.slow_since.map(time),
        seconds_since: coverage.seconds_since.map(time),
        listed_since: coverage.listed_since.map(time),
        complete_since: coverage.complete_since.map(time),
        widened_since: widened
            .filter(|widened| widened.start < period.start)
            .map(|widened| time(widened.start)),
        widened_until: widened.filter(|widened| widened.end > period.end).map(|widened| time(widened.end)),
        is_abridged: coverage.is_abridged,
    }
}

fn totals(Totals { calls, failures, figures, quality }: Totals) -> ext::Totals {
    let figures = figures.into_iter().map(|(metric, value)| (metric.name().into(), real(metric, value)));
    let mut data_quality = marks(&quality);
    data_quality.partial.extend(quality.outcome_missing.then(|| "status".into()));
    ext::Totals { calls, failures, figures: figures.collect(), data_quality: Some(data_quality) }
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
        max_seconds: point.max_nanos() as f64 / 1e9,
        totals: Some(totals(point.totals)),
        p50_seconds,
        p95_seconds,
        p99_seconds,
    }
}

fn regression(regression: Regression, metric: Metric) -> ext::Regression {
    let [calls_before, calls_after] = regression.calls;
    let [before, after] = regression.per_call.map(|value| real(metric, value));
    let [quality_before, quality_after] = regression.quality.map(|quality| Some(marks(&quality)));
    ext::Regression {
        query_id: regression.name.query_id,
        name: regression.name.values.first().cloned().unwrap_or_default(),
        values: regression.name.values,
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
        database: plan.database,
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

/// Asks history about a period, and returns the answer with what that lacks.
pub(super) async fn scan<T: Default + Send + 'static>(
    api: &Api,
    period: Range<Timestamp>,
    ask: impl FnOnce(&mut Reader) -> Result<T, HistoryError> + Send + 'static,
) -> Result<(T, Option<ext::HistoryCoverage>), Status> {
    let ask = move |reader: &mut Reader| Ok(Some((ask(reader)?, reader.take_coverage())));
    let answer = api.history.read(Effort::Scan, ask).await.map_err(|error| history_refusal(&error))?;
    let (answer, lacking) =
        answer.unwrap_or_else(|| (T::default(), Coverage { is_empty: true, ..Coverage::default() }));
    Ok((answer, Some(coverage(&lacking, &period))))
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
        let (rows, coverage) =
            scan(self, filter.period.clone(), move |reader| reader.list(&filter, order, after, limit + 1))
                .await?;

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
        Ok(Response::new(ext::ListQueriesResponse { queries, next_page_token: page.next_token, coverage }))
    }

    async fn group_queries(
        &self,
        request: Request<ext::GroupQueriesRequest>,
    ) -> Reply<ext::GroupQueriesResponse> {
        let request = request.into_inner();
        let filter = filter(request.filter)?;
        let by = requests::dimensions(&request.dimensions, request.by)?;
        let limit = limit(request.limit)?;
        let ranking = match &*request.order_by.trim().to_lowercase() {
            "calls" => Ranking::Calls,
            "failures" => Ranking::Failures,
            name => Ranking::Metric(metric(name)?.unwrap_or(Metric::Elapsed)),
        };
        let (groups, coverage) =
            scan(self, filter.period.clone(), move |reader| reader.groups(&filter, &by, ranking, limit))
                .await?;
        let groups = groups.into_iter().map(|group| ext::Group {
            query_id: group.name.query_id,
            name: group.name.values.first().cloned().unwrap_or_default(),
            values: group.name.values,
            totals: Some(totals(group.totals)),
        });
        Ok(Response::new(ext::GroupQueriesResponse { groups: fit_in_reply(groups).messages, coverage }))
    }

    async fn get_series(&self, request: Request<ext::GetSeriesRequest>) -> Reply<ext::Series> {
        let request = request.into_inner();
        let filter = filter(Some(bounded(request.filter)))?;
        let step = requests::series_step(request.step, &filter.period)?;
        let (series, coverage) =
            scan(self, filter.period.clone(), move |reader| reader.series(&filter, step)).await?;
        Ok(Response::new(ext::Series {
            step: Duration::from_nanos(series.step_nanos.max(step.nanos())).try_into().ok(),
            points: series.points.into_iter().map(point).collect(),
            coverage,
        }))
    }

    async fn compare_periods(
        &self,
        request: Request<ext::ComparePeriodsRequest>,
    ) -> Reply<ext::ComparePeriodsResponse> {
        let request = request.into_inner();
        let filter = filter(Some(bounded(request.filter)))?;
        let by = requests::dimensions(&request.dimensions, request.by)?;
        let limit = limit(request.limit)?;
        let before = requests::period_before(request.before_since, request.before_until, &filter.period)?;
        let metric = metric(&request.metric)?.unwrap_or(Metric::Elapsed);
        let (after, earlier) = (filter.period.clone(), before.clone());
        let (comparison, lacking) =
            scan(self, after, move |reader| reader.compare(&filter, before, &by, metric, limit)).await?;
        let regressions = comparison.regressions.into_iter().map(|row| regression(row, metric));
        Ok(Response::new(ext::ComparePeriodsResponse {
            regressions: fit_in_reply(regressions).messages,
            coverage: lacking,
            coverage_before: Some(coverage(&comparison.coverage_before, &earlier)),
            groups_before: comparison.groups[0] as u64,
            groups_after: comparison.groups[1] as u64,
            groups_compared: comparison.compared as u64,
        }))
    }

    async fn list_plans(&self, request: Request<ext::ListPlansRequest>) -> Reply<ext::ListPlansResponse> {
        let request = request.into_inner();
        let filter = filter(request.filter)?;
        let limit = limit(request.limit)?;
        let (plans, coverage) = scan(self, filter.period.clone(), move |reader| {
            reader.plans(&filter, request.only_changed, limit)
        })
        .await?;
        Ok(Response::new(ext::ListPlansResponse {
            plans: fit_in_reply(plans.into_iter().map(plan_use)).messages,
            coverage,
        }))
    }

    async fn list_tables(&self, request: Request<ext::ListTablesRequest>) -> Reply<ext::ListTablesResponse> {
        history_tables::tables(self, request.into_inner()).await.map(Response::new)
    }

    async fn list_session_snapshots(
        &self,
        request: Request<ext::ListSessionSnapshotsRequest>,
    ) -> Reply<ext::ListSessionSnapshotsResponse> {
        let request = request.into_inner();
        let filter = filter(request.filter)?;
        let after = position(&request.page_token)?;
        let limit = limit(request.limit)?;
        if [Label::Role, Label::Group].iter().any(|&label| !filter.values(label).is_empty())
            || !filter.tags.is_empty()
        {
            return requests::invalid("a snapshot of a session has no role, group or tags to filter by");
        }
        let (rows, coverage) =
            scan(self, filter.period.clone(), move |reader| reader.snapshots(&filter, after, limit + 1))
                .await?;
        let sessions = rows.iter().take(limit).map(|row| session_snapshot(row, &self.identity));
        let page = HistoryPage::of(&rows, sessions, Position::of_snapshot);
        Ok(Response::new(ext::ListSessionSnapshotsResponse {
            sessions: page.messages,
            next_page_token: page.next_token,
            coverage,
        }))
    }

    async fn get_active_sessions(
        &self,
        request: Request<ext::GetActiveSessionsRequest>,
    ) -> Reply<ext::ActiveSessions> {
        history_load::load(self, request.into_inner()).await.map(Response::new)
    }

    async fn get_moment(&self, request: Request<ext::GetMomentRequest>) -> Reply<ext::Moment> {
        history_load::moment(self, request.into_inner()).await.map(Response::new)
    }

    async fn get_interference(
        &self,
        request: Request<ext::GetInterferenceRequest>,
    ) -> Reply<ext::Interference> {
        history_load::interference(self, request.into_inner()).await.map(Response::new)
    }

    async fn list_blockers(
        &self,
        request: Request<ext::ListBlockersRequest>,
    ) -> Reply<ext::ListBlockersResponse> {
        history_waits::blockers(self, request.into_inner()).await.map(Response::new)
    }

    async fn list_waits(&self, request: Request<ext::ListWaitsRequest>) -> Reply<ext::ListWaitsResponse> {
        history_waits::waits(self, request.into_inner()).await.map(Response::new)
    }

    async fn list_transactions(
        &self,
        request: Request<ext::ListTransactionsRequest>,
    ) -> Reply<ext::ListTransactionsResponse> {
        history_waits::transactions(self, request.into_inner()).await.map(Response::new)
    }

    async fn get_session_log(&self, request: Request<ext::GetSessionLogRequest>) -> Reply<ext::SessionLog> {
        history_session::session_log(self, request.into_inner()).await.map(Response::new)
    }

    async fn get_related_queries(
        &self,
        request: Request<ext::GetRelatedQueriesRequest>,
    ) -> Reply<ext::RelatedQueries> {
        history_related::related(self, request.into_inner()).await.map(Response::new)
    }

    async fn get_history_status(
        &self,
        _: Request<ext::GetHistoryStatusRequest>,
    ) -> Reply<ext::HistoryStatus> {
        let settings = self.history.settings();
        let progress = self.history.progress();
        let kept = progress.coverage();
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
            complete_since: kept.complete_since.map(time),
            coverage: Some(coverage(&kept, &Range::default())),
        }))
    }
}
