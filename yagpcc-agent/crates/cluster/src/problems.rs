//! What is wrong anywhere in the cluster: what each host's agent has found, and what only the master can see.

use yagpcc_model::{Problem, ProblemKind, SegmentConfig, ServerName, describe_mirror, describe_server};
use yagpcc_proto::{
    SegmentKey,
    ext::v1::{self as ext, Host},
};
use yagpcc_store::Store;

/// Each heartbeat carries its host's problems, so their number is bounded.
const MAX_PROBLEMS_OF_A_HOST: usize = 64;

/// The states of a host whose agent is reporting.
pub const REPORTING: [&str; 4] = ["alive", "quiescing", "blacklisted", "probation"];

fn message(problem: &Problem, host: &str) -> ext::Problem {
    ext::Problem {
        kind: problem.kind.name().into(),
        host: host.into(),
        server: problem.server.title.clone(),
        data_directory: problem.server.data_directory.display().to_string(),
        segment_key: problem.server.segment.map(|key| SegmentKey { dbid: key.dbid, segindex: key.index }),
        message: problem.message.clone(),
        since: problem.since.map(|since| std::time::SystemTime::from(since).into()),
    }
}

/// What this host's agent has found, as it tells the master.
pub fn own(store: &Store) -> Vec<ext::Problem> {
    let unplaced = store.unplaced_work();
    let all = store.collector.problems.iter().chain(&unplaced);
    all.take(MAX_PROBLEMS_OF_A_HOST).map(|problem| message(problem, "")).collect()
}

/// What the reporting hosts have found, each problem with its host's name.
pub fn reported<'a>(hosts: impl Iterator<Item = &'a Host>) -> Vec<ext::Problem> {
    let mut problems = Vec::new();
    for host in hosts.filter(|host| REPORTING.contains(&&*host.state)) {
        let found = host.health.iter().flat_map(|health| &health.problems).take(MAX_PROBLEMS_OF_A_HOST);
        problems.extend(found.map(|problem| ext::Problem { host: host.name.clone(), ..problem.clone() }));
    }
    problems
}

fn is_down(problem: &ext::Problem) -> bool {
    problem.kind == ProblemKind::Down.name()
}

/// Adds that a segment of `gp_segment_configuration` is down, in place of any vaguer word of that.
pub fn add_down_segment(problems: &mut Vec<ext::Problem>, segment: &SegmentConfig, host: &str, what: &str) {
    let title = if segment.is_primary {
        describe_server("", Some(segment.key))
    } else {
        describe_mirror(segment.key)
    };
    let server =
        ServerName { title, data_directory: segment.data_directory.clone(), segment: Some(segment.key) };
    let new = message(&Problem::new(ProblemKind::Down, server, what, None), host);
    let is_same = |known: &ext::Problem| {
        is_down(known)
            && (known.segment_key == new.segment_key
                || (known.host == host && known.data_directory == new.data_directory))
    };
    problems.retain(|known| !is_same(known) || known.segment_key.is_some());
    if !problems.iter().any(is_same) {
        problems.push(new);
    }
}

/// Adds that there is no coordinator, unless the one that has stopped is named already.
pub fn add_absent_coordinator(problems: &mut Vec<ext::Problem>, server: ServerName, host: &str) {
    let is_named =
        |known: &ext::Problem| is_down(known) && known.segment_key.is_some_and(|key| key.segindex < 0);
    if !problems.iter().any(is_named) {
        let what = "is not running beside the master agent, so no statement is seen";
        problems.push(message(&Problem::new(ProblemKind::Down, server, what, None), host));
    }
}
