//! Sessions, statements and buckets as the API's messages.

use yagpcc_history::Stored;
use yagpcc_model::{
    Activity, Level, Metric, MetricSet, Metrics, Owner, Plan, Quality, QueryKey, SessionKey, Statement,
    Timestamp, Timing, sql::SqlText,
};
use yagpcc_proto as proto;
use yagpcc_store::{Bucket, QueryRecord, Session, Span, Store};
use yagpcc_wire::{breakdown, generator, key, status, time, to_wire};

use crate::{AgentIdentity, segments};

/// Past this much text in one stack, its statements are cut short so that the row still fits.
const STACK_TEXT_BYTES: usize = 1 << 20;
const CUT_STACK_TEXT_BYTES: usize = 512;

static NO_ROW: std::sync::LazyLock<Activity> = std::sync::LazyLock::new(Activity::default);

/// What every message of one reply shares.
#[derive(Clone, Copy)]
pub struct View<'a> {
    pub store: &'a Store,
    pub place: &'a AgentIdentity,
    pub now: Timestamp,
    /// Show the innermost statement of a stack, not the outermost.
    pub innermost: bool,
    /// What the messages are about, if it comes from history.
    pub stored: Option<&'a Stored>,
}

pub fn count(count: impl TryInto<i64>) -> i64 {
    count.try_into().unwrap_or(i64::MAX)
}

/// The shown statement's start, or else the server's own record of one.
pub fn query_start(session: &Session, innermost: bool) -> Option<Timestamp> {
    session.shown(innermost).map(|shown| shown.submitted).or_else(|| session.activity.as_ref()?.query_start)
}

pub fn describe(sql: &SqlText, owner: &Owner, text_limit: usize) -> proto::QueryInfo {
    let within_limit = |text: &str| text[..text.floor_char_boundary(text_limit)].to_owned();
    proto::QueryInfo {
        query_id: sql.shape.id,
        query_text: within_limit(&sql.text),
        template_query_text: within_limit(&sql.shape.template),
        user_name: owner.user.clone(),
        database_name: owner.database.clone(),
        rsgname: owner.resource_group.clone(),
        query_text_cut: sql.cut || sql.text.len() > text_limit,
        query_id_from_cut_text: sql.cut,
        ..proto::QueryInfo::default()
    }
}

pub fn query_info(statement: &Statement, text_limit: usize) -> proto::QueryInfo {
    let (no_plan, within_limit) =
        (Plan::default(), |text: &str| text[..text.floor_char_boundary(text_limit)].to_owned());
    let plan = statement.plan.as_deref().unwrap_or(&no_plan);
    proto::QueryInfo {
        plan_id: plan.id,
        plan_text: within_limit(&plan.text),
        template_plan_text: within_limit(&plan.template),
        analyze_text: within_limit(&statement.analysis()),
        submit_time: Some(time(statement.submitted)),
        start_time: statement.started.map(time),
        end_time: statement.ended().map(time),
        server_query_id: statement.server_query_id,
        generator: generator(statement.generator()).into(),
        ..describe(&statement.sql, &statement.owner, text_limit)
    }
}

fn timing(timing: &Timing) -> proto::AggregatedMetrics {
    proto::AggregatedMetrics {
        calls: count(timing.calls),
        min_time: timing.min as f64,
        max_time: timing.max as f64,
        mean_time: timing.mean(),
        stddev_time: timing.standard_deviation(),
        total_time: timing.total as f64,
    }
}

fn names(metrics: MetricSet, prefix: &str) -> impl Iterator<Item = String> {
    metrics.iter().map(move |metric| [prefix, metric.name()].concat())
}

fn own_breakdown(metrics: &Metrics) -> Option<proto::TimeBreakdown> {
    breakdown(metrics, metrics[Metric::Elapsed], (-1, -1))
}

fn error_message(statement: &Statement) -> String {
    statement.failure.as_ref().map(|failure| failure.message.clone()).unwrap_or_default()
}

impl View<'_> {
    /// `observed` is `None` for figures that are final.
    fn quality(
        &self,
        quality: &Quality,
        sql: Option<&SqlText>,
        session: SessionKey,
        observed: Option<Timestamp>,
        span: Option<Span>,
    ) -> proto::DataQuality {
        let others =
            [("status", quality.outcome_missing), ("query_text", sql.is_some_and(SqlText::is_missing))];
        let server = observed.and_then(|_| self.store.server(self.store.session(session)?));
        let hosts = span
            .filter(|_| self.stored.is_none())
            .map(|span| self.store.coverage.completeness_of(span, self.now));
        let missing = hosts.iter().flat_map(|hosts| &hosts.missing);
        let (expected, missing_hosts) = match self.stored {
            Some(Stored { attendance, .. }) => (attendance.expected, attendance.missing.clone()),
            None => (
                hosts.as_ref().map_or(1, |hosts| hosts.hosts),
                missing.map(|host| host.unwrap_or(&self.place.hostname).into()).collect(),
            ),
        };
        let oldest = observed.into_iter().chain(hosts.and_then(|hosts| hosts.oldest)).min();
        proto::DataQuality {
            segments_expected: count(expected),
            segments_received: count(expected.saturating_sub(missing_hosts.len())),
            is_partial: !quality.partial.is_empty() || !missing_hosts.is_empty(),
            freshness_ms: oldest.map_or(0, |oldest| count(self.now.since(oldest).as_millis())),
            collector_level: quality.level.name().into(),
            missing: names(quality.missing, "")
                .chain(others.iter().filter(|other| other.1).map(|other| other.0.into()))
                .collect(),
            sampled: names(quality.sampled, "").collect(),
            partial: names(quality.partial, "")
                .chain(missing_hosts.first().map(|_| "segments".into()))
                .collect(),
            batch: quality.batch,
            lost_records: 0,
            missing_hosts,
            stale: server.iter().flat_map(|server| server.stale_sources(self.now)).map(Into::into).collect(),
        }
    }

    /// That of the shown statement, and after it what holds only for the session's totals.
    fn session_quality(&self, session: &Session) -> proto::DataQuality {
        let shown = session.shown(self.innermost);
        let (totals, own) = (&session.quality, shown.map_or(&session.quality, |shown| &shown.quality));
        // An idle session's figures are as fresh as the news that it is still idle.
        let observed = session.stack.first().map_or(self.now, |running| running.observed);
        let mut quality = self.quality(
            own,
            shown.map(|shown| &shown.sql),
            session.key,
            Some(observed),
            shown.and_then(Span::of),
        );
        quality.missing.extend(names(totals.missing.without(own.missing), "total_metrics."));
        quality.sampled.extend(names(totals.sampled.without(own.sampled), "total_metrics."));
        quality.partial.extend(names(totals.partial.without(own.partial), "total_metrics."));
        if session.is_last_hour_partial(self.now) {
            quality.partial.push("last_metrics".into());
        }
        if totals.level <= Level::Extension || totals.partial.contains(Metric::Elapsed) {
            quality.partial.push("aggregated_metrics".into());
        }
        quality.lost_records = session.lost_records;
        quality.is_partial = !quality.partial.is_empty();
        quality
    }

    fn session_info(&self, session: &Session) -> proto::SessionInfo {
        let (login, state, no_row) = (&session.login, session.state(), &*NO_ROW);
        let (row, waits) = (session.activity.as_deref().unwrap_or(no_row), state.waits.unwrap_or(no_row));
        let lock = state.lock.cloned().unwrap_or_default();
        proto::SessionInfo {
            pid: login.pid.into(),
            database: login.owner.database.clone(),
            user: login.owner.user.clone(),
            application_name: session.application().into(),
            client_addr: session.client_address().into(),
            client_hostname: row.client_hostname.clone(),
            client_port: login.client_port.into(),
            backend_start: login.started.map(time),
            xact_start: row.transaction_start.map(time),
            query_start: query_start(session, self.innermost).map(time),
            state_change: row.state_change.map(time),
            waiting_reason: state.reason.into(),
            waiting: !state.reason.is_empty(),
            state: state.name.into(),
            backend_xid: row.xid.clone(),
            backend_xmin: row.xmin.clone(),
            rsgid: row.resource_group_id,
            rsgname: row.login.owner.resource_group.clone(),
            rsgqueueduration: row.resource_group_queued.clone(),
            blocked_by_sess_id: lock.blocker.into(),
            wait_mode: lock.wanted_mode,
            locked_item: lock.item,
            locked_mode: lock.blocker_mode,
            wait_event: waits.wait_event.clone(),
            wait_event_type: waits.wait_event_type.clone(),
            backend_type: login.backend_type.clone(),
        }
    }

    pub fn session(&self, session: &Session) -> proto::SessionState {
        let shown = session.shown(self.innermost);
        let stack_bytes: usize = session.stack.iter().map(|running| running.text_bytes()).sum();
        let stack_limit = if stack_bytes > STACK_TEXT_BYTES { CUT_STACK_TEXT_BYTES } else { usize::MAX };
        let stack = session.stack.iter().map(|running| proto::QueryDesc {
            query_key: Some(key(running.key)),
            query_info: Some(query_info(running, stack_limit)),
            query_status: status(running.status).into(),
            query_level: running.depth.into(),
            query_start: Some(time(running.submitted)),
        });
        let earlier =
            || Some(describe(session.login.earlier_statement.as_ref()?, &session.login.owner, usize::MAX));
        proto::SessionState {
            time: Some(time(self.now)),
            cluster_id: self.place.cluster_id.clone(),
            hostname: self.place.hostname.clone(),
            session_key: Some(proto::SessionKey {
                sess_id: session.key.id.into(),
                tm_id: session.key.epoch.into(),
            }),
            session_info: Some(self.session_info(session)),
            // These three are there even when empty, since clients of upstream count on that.
            running_query: Some(shown.map(|shown| key(shown.key)).unwrap_or_default()),
            running_query_info: Some(
                shown.map(|shown| query_info(shown, usize::MAX)).or_else(earlier).unwrap_or_default(),
            ),
            query_metrics: Some(shown.map(|shown| to_wire(&shown.total())).unwrap_or_default()),
            running_query_status: shown.map_or(0, |shown| status(shown.status).into()),
            total_metrics: Some(to_wire(&session.total)),
            last_metrics: Some(to_wire(session.last_hour())),
            running_query_level: session.depth().into(),
            running_queries_stack: stack.collect(),
            blocked_session_level: session.state().lock.map_or(0, |lock| lock.depth.into()),
            running_query_error: shown.map(error_message).unwrap_or_default(),
            running_query_slices: shown.map_or(0, |shown| count(shown.slice_count())),
            aggregated_metrics: Some(timing(&session.timing)),
            data_quality: Some(self.session_quality(session)),
        }
    }

    /// What a statement's and a bucket's figures have in common.
    fn stat(&self, query: QueryKey) -> proto::QueryStat {
        proto::QueryStat {
            cluster_id: self.place.cluster_id.clone(),
            hostname: self.place.hostname.clone(),
            collect_time: Some(time(self.now)),
            query_key: Some(key(query)),
            session_state: self
                .store
                .session(query.session)
                .map(|session| session.state().name.into())
                .unwrap_or_default(),
            ..proto::QueryStat::default()
        }
    }

    pub fn stat_of(&self, found: &QueryRecord) -> proto::QueryStat {
        match found {
            QueryRecord::Precise(statement) => self.precise(statement),
            QueryRecord::Aggregated(key, bucket) => self.aggregated(*key, bucket),
        }
    }

    pub fn precise(&self, statement: &Statement) -> proto::QueryStat {
        let running = !statement.status.is_final();
        let session = self.store.session(statement.key.session).filter(|_| running);
        let lock = session.and_then(|session| session.state().lock.cloned()).unwrap_or_default();
        let observed = running.then_some(statement.observed);
        proto::QueryStat {
            collect_time: Some(time(statement.observed)),
            query_info: Some(query_info(statement, usize::MAX)),
            stat_kind: proto::StatKind::SkPrecise.into(),
            query_status: status(statement.status).into(),
            start_time: Some(time(statement.submitted)),
            end_time: statement.ended().map(time),
            completed: !running,
            total_query_metrics: Some(to_wire(&statement.total())),
            blocked_by_sess_id: lock.blocker.into(),
            wait_mode: lock.wanted_mode,
            locked_item: lock.item,
            locked_mode: lock.blocker_mode,
            message: error_message(statement),
            slices: count(statement.slice_count()),
            skew: segments::skew(statement),
            data_quality: Some(self.quality(
                &statement.quality,
                Some(&statement.sql),
                statement.key.session,
                observed,
                Span::of(statement),
            )),
            sqlstate: statement.failure.as_ref().map(|failure| failure.sqlstate.clone()).unwrap_or_default(),
            query_level: statement.depth.into(),
            time_breakdown: own_breakdown(&statement.metrics).filter(|_| statement.distribution.is_none()),
            parent_key: statement.parent.map(|ccnt| key(statement.key.session.query(ccnt))),
            ..self.stat(statement.key)
        }
    }

    pub fn aggregated(&self, query: QueryKey, bucket: &Bucket) -> proto::QueryStat {
        proto::QueryStat {
            query_info: Some(proto::QueryInfo {
                server_query_id: bucket.server_query_id,
                generator: generator(bucket.generator).into(),
                ..describe(&bucket.sql, &bucket.owner, usize::MAX)
            }),
            stat_kind: proto::StatKind::SkAggregated.into(),
            query_status: status(bucket.status).into(),
            message: bucket.failure.as_ref().map(|failure| failure.message.clone()).unwrap_or_default(),
            sqlstate: bucket.failure.as_ref().map(|failure| failure.sqlstate.clone()).unwrap_or_default(),
            start_time: Some(time(bucket.start)),
            end_time: Some(time(Timestamp::at_minute(bucket.start.minute() + 1))),
            completed: true,
            total_query_metrics: Some(to_wire(&bucket.metrics)),
            aggregated_metrics: Some(timing(&bucket.timing)),
            slices: count(bucket.slices),
            data_quality: Some(self.quality(
                &bucket.quality,
                Some(&bucket.sql),
                query.session,
                None,
                Span::of_bucket(bucket),
            )),
            query_level: bucket.nested.into(),
            time_breakdown: own_breakdown(&bucket.metrics).filter(|_| !bucket.is_distributed),
            ..self.stat(query)
        }
    }
}
