//! Samples of a store that has been told of made-up sessions.

use std::{sync::Arc, time::Duration};

use yagpcc_model::{
    Activity, ActivitySnapshot, CommandRange, Distribution, Executor, Login, Metric, Report, SegmentKey,
    ServerInfo, SessionKey, SessionRef, SliceReport, Statement, StatementStatus, Timestamp, sql::Analyzer,
};

use super::LoadSampler;
use crate::SharedStore;

const SECOND: u64 = 1_000_000_000;
const SESSION: SessionKey = SessionKey { id: 7, epoch: 1 };
const START: Timestamp = Timestamp::at_minute(100);

struct Site {
    store: SharedStore,
    sampler: LoadSampler,
}

fn login(pid: i32, backend_type: &str) -> Login {
    Login { pid, postmaster: 1, backend_type: backend_type.into(), ..Login::default() }
}

fn row(pid: i32, backend_type: &str, text: &str, wait: &str) -> Activity {
    let (wait_type, event) = wait.split_once(':').unwrap_or_default();
    Activity {
        session: pid,
        login: login(pid, backend_type),
        state: if text.is_empty() { "idle" } else { "active" }.into(),
        query_start: Some(START),
        active_text: Some(text.into()),
        wait_event_type: wait_type.into(),
        wait_event: event.into(),
        ..Activity::default()
    }
}

fn running(seconds: u64, times: &[(Metric, u64)]) -> Statement {
    let mut statement = Statement::example(SESSION.query(3), "select long", START, seconds * SECOND);
    statement.status = StatementStatus::Started;
    statement.activity_start = Some(START);
    statement.metrics[Metric::ProcessTime] = seconds * SECOND;
    for &(metric, millis) in times {
        statement.metrics[metric] = millis * 1_000_000;
    }
    statement
}

impl Site {
    fn new() -> Self {
        let store = SharedStore::new(Duration::ZERO);
        store.apply(Report::Servers(vec![ServerInfo { pid: 1, epoch: Some(1), ..ServerInfo::default() }]));
        store.apply(Report::SessionOpened(SESSION, Box::new(login(7, Login::CLIENT))));
        Self { sampler: LoadSampler::new(store.clone(), "here", Analyzer::default()), store }
    }

    /// Polls these rows and an idle one in this second, if there are any, and describes the sample.
    fn sample(&mut self, second: u64, rows: Vec<Activity>) -> (Vec<String>, bool) {
        let now = START.plus_nanos(second * SECOND);
        if !rows.is_empty() {
            let rows = rows
                .into_iter()
                .chain([row(99, Login::CLIENT, "", "Client:ClientRead")])
                .map(Arc::new)
                .collect();
            self.store.apply(Report::Activity(Arc::new(ActivitySnapshot {
                postmaster: 1,
                epoch: 1,
                taken: now,
                text_limit: 1024,
                roles: Arc::default(),
                rows,
            })));
        }
        let moment = self.sampler.sample(now, 1000).unwrap();
        let described = moment
            .samples
            .iter()
            .map(|it| format!("{} {}: {} {}", it.key.ccnt, it.shape.template, it.wait, it.millis));
        (described.collect(), moment.is_partial)
    }
}

#[test]
fn a_session_in_no_wait_is_divided_by_what_it_has_waited_for_a_cpu_since_the_last_sample() {
    let mut site = Site::new();
    let polled = || vec![row(7, Login::CLIENT, "select long", "")];
    site.store.apply(Report::Statement(Arc::new(running(9, &[(Metric::Cpu, 9000)]))));
    assert_eq!(site.sample(9, polled()).0, ["3 select long: CPU 1000"]);
    site.store
        .apply(Report::Statement(Arc::new(running(10, &[(Metric::Cpu, 9250), (Metric::CpuWait, 750)]))));
    assert_eq!(site.sample(10, polled()).0, ["3 select long: CPU 250", "3 select long: CPU wait 750"]);
}

#[test]
fn short_statements_and_parallel_workers_are_seen_by_the_poll_and_the_agents_own_are_not() {
    let mut site = Site::new();
    site.store.apply(Report::Statement(Arc::new(running(1, &[(Metric::Cpu, 1000)]))));
    let later = Some(START.plus_nanos(5));
    let rows = vec![
        row(7, Login::CLIENT, "select long", "IPC:ExecuteGather"),
        row(20, "parallel worker", "select long", "IO:DataFileRead"),
        row(21, "parallel worker", "select long", ""),
        Activity { query_start: later, ..row(8, Login::CLIENT, "select 42", "LWLock:WALWrite") },
        Activity { own: true, ..row(9, Login::CLIENT, "select the_poll", "") },
        Activity { query_start: None, ..row(10, "walsender", "START_REPLICATION", "Activity:WalSenderMain") },
    ];
    let expected = [
        "3 select long: IPC:ExecuteGather 1000",
        "3 select long: IO:DataFileRead 1000",
        "3 select long: CPU 1000",
        "0 select $1: LWLock:WALWrite 1000",
    ];
    assert_eq!(site.sample(1, rows).0, expected);
}

#[test]
fn without_a_fresh_poll_the_running_statements_are_sampled_and_the_moment_is_marked() {
    let mut site = Site::new();
    assert_eq!(
        site.sample(0, vec![row(8, Login::CLIENT, "select 42", "")]),
        (vec!["0 select $1: CPU 1000".into()], false)
    );
    site.store.apply(Report::Statement(Arc::new(running(5, &[(Metric::LockWait, 5000)]))));
    assert_eq!(site.sample(5, Vec::new()), (vec!["3 select long: Lock 1000".into()], true));
}

#[test]
fn a_coordinator_waits_for_its_segments_only_as_far_as_they_do_not_work() {
    for (busy_millis, expected) in
        [(1000, vec!["CPU 2000"]), (200, vec!["CPU 400", "IPC:Dispatch/Result 600"])]
    {
        let mut site = Site::new();
        let segment = Some(SegmentKey::COORDINATOR);
        let coordinator =
            ServerInfo { pid: 1, epoch: Some(1), segment, probed: true, ..ServerInfo::default() };
        site.store.apply(Report::Servers(vec![coordinator]));
        let mut statement = running(1, &[(Metric::InterconnectWait, 1000)]);
        statement.distribution =
            Some(Distribution::new(SegmentKey::COORDINATOR, CommandRange { first: 3, last: 3 }));
        site.store.apply(Report::Statement(Arc::new(statement)));
        for segment in 0..2 {
            let mut slice =
                SliceReport::example(segment, 1, 3, StatementStatus::Started, busy_millis * 1_000_000);
            slice.stats.metrics[Metric::ProcessTime] = SECOND;
            slice.stats.metrics[Metric::InterconnectWait] = SECOND - busy_millis * 1_000_000;
            (slice.stats.began, slice.stats.observed) = (START, START.plus_nanos(SECOND));
            let session = SessionRef { id: SESSION.id, cluster_start: None, epoch: Some(1), seen: START };
            let executor = Executor { id: slice.executor, session, owner: Arc::default() };
            site.store.apply(Report::ExecutorJoined(Arc::new(executor)));
            site.store.apply(Report::Slice(Box::new(slice)));
        }
        let (samples, _) = site.sample(1, vec![row(7, Login::CLIENT, "select long", "IPC:Dispatch/Result")]);
        assert_eq!(samples, expected.iter().map(|part| format!("3 select long: {part}")).collect::<Vec<_>>());
    }
}
