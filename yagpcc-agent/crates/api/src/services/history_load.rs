//! The calls of the history service that read the samples of the load.

use std::{sync::Arc, time::Duration};

use tonic::Status;
use yagpcc_history::{ActiveStatement, Competitor, Filter, Resource, Rival, Victim};
use yagpcc_model::{
    Metric, QueryKind, Timestamp,
    sql::{Shape, SqlText},
};
use yagpcc_proto::{QueryInfo, ext::v1 as ext};
use yagpcc_wire::{describe_sql, fit_in_reply, time};

use super::{
    history::scan,
    history_requests::{self as requests, bounded, invalid, limit, sample_filter},
};
use crate::{api::Api, requests::query_key};

const DEFAULT_GROUPS: usize = 10;
const MAX_GROUPS: u32 = 100;
/// A statement that waited for less than this share of its processes' time was not slowed.
const MIN_WAIT_SHARE: f64 = 0.01;

fn average(active_millis: u64, watched_millis: u64) -> f64 {
    active_millis as f64 / watched_millis.max(1) as f64
}

pub async fn load(api: &Api, request: ext::GetActiveSessionsRequest) -> Result<ext::ActiveSessions, Status> {
    let filter = sample_filter(Some(bounded(request.filter)))?;
    let by = requests::sample_dimensions(&request.dimensions)?;
    let step = requests::load_step(request.step, &filter.period)?;
    let limit = match request.limit {
        0 => DEFAULT_GROUPS,
        1..=MAX_GROUPS => request.limit as usize,
        _ => return invalid(format!("the load has {MAX_GROUPS} groups at most")),
    };
    let (load, coverage) =
        scan(api, filter.period.clone(), move |reader| reader.load(&filter, &by, step, limit)).await?;

    let watched = load.points.iter().map(|point| point.watched_millis).sum();
    let active = load.points.iter().map(|point| point.active_millis).sum();
    let groups = load.groups.into_iter().map(|group| ext::ActiveSessionsGroup {
        query_id: group.name.query_id,
        values: group.name.values,
        active_sessions: average(group.active_millis, watched),
        is_partial: group.is_partial,
    });
    let points = load.points.into_iter().map(|point| ext::ActiveSessionsPoint {
        start: Some(time(point.start)),
        watched_seconds: point.watched_millis as f64 / 1000.0,
        active_sessions: average(point.active_millis, point.watched_millis),
        by_group: point.by_group.iter().map(|&millis| average(millis, point.watched_millis)).collect(),
        is_partial: point.is_partial,
    });
    Ok(ext::ActiveSessions {
        step: Duration::from_nanos(load.step_nanos.max(step.nanos())).try_into().ok(),
        groups: groups.collect(),
        points: points.collect(),
        active_sessions: average(active, watched),
        watched_seconds: watched as f64 / 1000.0,
        coverage,
    })
}

/// The text of a statement of which only the shape is known.
fn template_as_text(id: u64, template: String) -> SqlText {
    SqlText {
        text: template.as_str().into(),
        shape: Arc::new(Shape { id, template: template.into() }),
        ..SqlText::default()
    }
}

fn active_statement(statement: ActiveStatement) -> ext::ActiveStatement {
    // An earlier agent has stored a running statement as it stood, and does not know its end.
    let ended = statement
        .stored
        .as_ref()
        .filter(|stored| !stored.quality.outcome_missing || stored.quality.sampled.contains(Metric::Elapsed));
    let sql = match &statement.stored {
        Some(stored) => stored.sql.clone(),
        None => SqlText { tags: statement.tags, ..template_as_text(statement.query_id, statement.template) },
    };
    let info = QueryInfo {
        submit_time: statement.started.map(time),
        end_time: ended.map(|stored| time(stored.observed)),
        ..describe_sql(&sql, &statement.owner, usize::MAX)
    };
    let known = ended.filter(|stored| !stored.quality.outcome_missing);
    let waits = statement.waits.into_iter();
    let (blocker, blocker_application) = statement.blocker.unwrap_or_default();
    ext::ActiveStatement {
        query_key: Some(yagpcc_wire::key(statement.key)),
        query_info: Some(info),
        query_status: known.map_or(0, |stored| yagpcc_wire::status(stored.status).into()),
        waits: waits
            .map(|wait| ext::HostWait { host: wait.host, wait: wait.wait, processes: wait.processes })
            .collect(),
        blocked_by_sess_id: blocker.into(),
        blocker_application,
        root_blocker: statement.root_blocker.as_ref().map(yagpcc_wire::blocker),
    }
}

pub async fn moment(api: &Api, request: ext::GetMomentRequest) -> Result<ext::Moment, Status> {
    let Some(at) = requests::timestamp(request.time) else { return invalid("a moment needs a time") };
    if at.since(Timestamp::now()) > Duration::from_secs(1) {
        return invalid("that time has not come yet");
    }
    let timeless = ext::HistoryFilter { since: None, until: None, ..request.filter.unwrap_or_default() };
    let filter = Filter { period: at..at.plus_nanos(1000), ..sample_filter(Some(timeless))? };
    let limit = limit(request.limit)?;
    let (activity, coverage) = scan(api, filter.period.clone(), move |reader| reader.at(&filter)).await?;
    Ok(ext::Moment {
        sampled: activity.sampled.map(time),
        total: activity.statements.len() as u64,
        statements: fit_in_reply(activity.statements.into_iter().take(limit).map(active_statement)).messages,
        is_partial: activity.is_partial,
        coverage,
    })
}

fn competitor(Competitor { rival, host, share, used }: Competitor) -> ext::Competitor {
    let common = ext::Competitor { host, share, used, ..ext::Competitor::default() };
    match rival {
        Rival::Statements { query_id, template, owner, key, sessions } => ext::Competitor {
            sessions: sessions.try_into().unwrap_or(u32::MAX),
            query_info: Some(describe_sql(&template_as_text(query_id, template), &owner, usize::MAX)),
            query_key: key.map(yagpcc_wire::key),
            ..common
        },
        Rival::Processes { name, pid } => ext::Competitor { process: name, pid, ..common },
    }
}

pub async fn interference(
    api: &Api,
    request: ext::GetInterferenceRequest,
) -> Result<ext::Interference, Status> {
    let limit = limit(request.limit)?;
    let (query, _) = api.find_query(query_key(request.query_key)?).await?;
    if matches!(query.kind, QueryKind::Aggregated(_)) {
        return invalid("that statement was short, and is kept only as part of a bucket");
    }
    let victim = Victim { key: query.key, period: query.submitted..query.observed };
    let host = api.identity.hostname.clone();
    let (found, coverage) =
        scan(api, victim.period.clone(), move |reader| reader.interference(&victim, &host, limit)).await?;

    // A wait for an external table's program or server counts as one for the disk, and nobody on the host causes it.
    let has_used_disk = [Metric::ReadBytes, Metric::WriteBytes]
        .into_iter()
        .any(|metric| query.total[metric] > 0 || query.quality.missing.contains(metric));
    let possible = found.into_iter().filter(|found| found.resource == Resource::Cpu || has_used_disk);
    let contentions = possible.filter_map(|contention| {
        let (resource, metric) = match contention.resource {
            Resource::Cpu => ("CPU", Metric::CpuWait),
            Resource::Disk => ("disk", Metric::DiskWait),
        };
        let waited = query.total[metric] as f64;
        (waited > MIN_WAIT_SHARE * query.total[Metric::Elapsed] as f64).then(|| ext::Contention {
            resource: resource.into(),
            waited_seconds: waited / 1e9,
            lacks_processes: !contention.has_outsiders,
            competitors: contention.competitors.into_iter().map(competitor).collect(),
        })
    });
    Ok(ext::Interference { contentions: contentions.collect(), coverage })
}
