//! Lists what is wrong in the cluster: what each agent has found, and what only the master can see.

use std::time::SystemTime;

use yagpcc_model::{Problem, ProblemKind, SegmentConfig, ServerName, describe_mirror, describe_server};
use yagpcc_proto::{
    SegmentKey,
    ext::v1::{self as ext, Host, HostHealth},
};
use yagpcc_store::Store;

/// The most problems listed for one host. Each of its heartbeats carries them all.
const MAX_PROBLEMS_PER_HOST: usize = 64;

fn to_message(problem: &Problem, host: &str) -> ext::Problem {
    ext::Problem {
        kind: problem.kind.name().into(),
        host: host.into(),
        server: problem.server.title.clone(),
        data_directory: problem.server.data_directory.display().to_string(),
        segment_key: problem.server.segment.map(|key| SegmentKey { dbid: key.dbid, segindex: key.index }),
        message: problem.message.clone(),
        since: problem.since.map(|since| SystemTime::from(since).into()),
    }
}

/// Describes this host's collector and the problems that it has found, which do not name the host yet.
pub fn collector_health(store: &Store) -> HostHealth {
    let unplaced_work = store.unplaced_work();
    let problems =
        store.servers().collector().problems.iter().chain(&unplaced_work).take(MAX_PROBLEMS_PER_HOST);
    HostHealth {
        collector_level: store.servers().level().name().into(),
        overhead_budget: store.servers().collector().budget,
        dropped_records: store.servers().collector().dropped,
        problems: problems.map(|problem| to_message(problem, "")).collect(),
        ..HostHealth::default()
    }
}

/// Gathers what these hosts have found, and gives each problem its host's name.
pub fn found_by<'a>(hosts: impl Iterator<Item = &'a Host>) -> Vec<ext::Problem> {
    let mut problems = Vec::new();
    for host in hosts {
        let Some(health) = &host.health else { continue };
        for problem in health.problems.iter().take(MAX_PROBLEMS_PER_HOST) {
            problems.push(ext::Problem { host: host.name.clone(), ..problem.clone() });
        }
    }
    problems
}

fn is_down(problem: &ext::Problem) -> bool {
    problem.kind == ProblemKind::Down.name()
}

/// Adds that a segment of `gp_segment_configuration` is down, unless that is listed already.
///
/// It replaces a problem that knows the same server only by its data directory.
pub fn add_down_segment(
    problems: &mut Vec<ext::Problem>,
    segment: &SegmentConfig,
    host: &str,
    message: &str,
) {
    let title = if segment.is_primary {
        describe_server("", Some(segment.key))
    } else {
        describe_mirror(segment.key)
    };
    let server =
        ServerName { title, data_directory: segment.data_directory.clone(), segment: Some(segment.key) };
    let down = to_message(&Problem::new(ProblemKind::Down, server, message, None), host);
    let is_same = |known: &ext::Problem| {
        let has_same_directory = known.host == host && known.data_directory == down.data_directory;
        is_down(known) && (known.segment_key == down.segment_key || has_same_directory)
    };
    problems.retain(|known| !is_same(known) || known.segment_key.is_some());
    if !problems.iter().any(is_same) {
        problems.push(down);
    }
}

/// Adds that there is no coordinator, unless the one that has stopped is listed already.
pub fn add_absent_coordinator(problems: &mut Vec<ext::Problem>, server: ServerName, host: &str) {
    let is_coordinator_down =
        |known: &ext::Problem| is_down(known) && known.segment_key.is_some_and(|key| key.segindex < 0);
    if !problems.iter().any(is_coordinator_down) {
        let message = "is not running beside the master agent, so no statement is seen";
        problems.push(to_message(&Problem::new(ProblemKind::Down, server, message, None), host));
    }
}
