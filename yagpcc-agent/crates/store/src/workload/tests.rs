//! The figures of a store that has been told of made-up sessions.

use std::{sync::Arc, time::Duration};

use yagpcc_model::{
    Activity, ActivitySnapshot, Executor, HostReport, Largest, LiveState, LockSnapshot, LockWait, Login,
    Metric, Metrics, Quality, QueueLoad, Report, ResourceManager, RoleDirectory, SegmentConfig, SegmentKey,
    ServerInfo, SessionKey, SessionRef, SessionUsage, SliceReport, Statement, StatementStatus, Timestamp,
    WatchedSegment, Workload,
};

use crate::{SharedStore, Store};

const POSTMASTER: i32 = 1;

fn at(seconds: u64) -> Timestamp {
    Timestamp::at_minute(100).plus_nanos(seconds * 1_000_000_000)
}

const fn key(id: i32) -> SessionKey {
    SessionKey { id, epoch: 1 }
}

fn server(probed: bool) -> ServerInfo {
    ServerInfo { pid: POSTMASTER, epoch: Some(1), probed, ..ServerInfo::default() }
}

fn store_of(server: ServerInfo) -> SharedStore {
    let store = SharedStore::new(Duration::ZERO);
    store.apply(Report::Servers(vec![server]));
    store
}

/// The row of a client that has been in a statement and a transaction since that second.
fn row(id: i32, since: u64) -> Activity {
    let login = Login {
        pid: id,
        postmaster: POSTMASTER,
        client_port: -1,
        backend_type: Login::CLIENT.into(),
        started: Some(at(0)),
        ..Login::default()
    };
    let since = Some(at(since));
    Activity {
        session: id,
        login,
        state: "active".into(),
        transaction_start: since,
        query_start: since,
        ..Activity::default()
    }
}

/// Reports the rows' sessions with their statements, and a poll of them at second 100. Each has spilled a byte a second.
fn report(store: &SharedStore, rows: Vec<Activity>, roles: RoleDirectory) {
    for row in &rows {
        store.apply(Report::SessionOpened(key(row.session), Box::new(row.login.clone())));
        let Some(start) = row.query_start else { continue };
        let mut running =
            Statement::example(key(row.session).query(1), "x", start, at(100).nanos_since(start));
        running.status = StatementStatus::Started;
        running.metrics[Metric::SpillBytes] = at(100).since(start).as_secs();
        store.apply(Report::Statement(Arc::new(running)));
    }
    store.apply(Report::Activity(Arc::new(ActivitySnapshot {
        postmaster: POSTMASTER,
        epoch: 1,
        taken: at(100),
        text_limit: 1024,
        rows: rows.into_iter().map(Arc::new).collect(),
        roles: Arc::new(roles),
    })));
}

fn read(store: &SharedStore, second: u64) -> Workload {
    store.workloads(at(second)).pop().unwrap()
}

/// The longest statement, the oldest transaction, the longest wait for a lock and the largest spill.
fn values(workload: &Workload) -> [Option<f64>; 4] {
    let Workload { longest_statement, oldest_transaction, longest_lock_wait, largest_spill, .. } = workload;
    [longest_statement, oldest_transaction, longest_lock_wait, largest_spill].map(|largest| largest.value)
}

fn session_of(largest: &Largest) -> i32 {
    largest.culprit.as_ref().unwrap().session.id
}

#[test]
fn only_clients_count() {
    let store = store_of(server(true));
    let mut rows: Vec<_> = (1..=5).map(|id| row(id, 1)).collect();
    rows[0].login.backend_type = "walsender".into();
    rows[1].login.backend_type = "autovacuum worker".into();
    rows[2].own = true;
    // This is how Greenplum 6 lists a process of its own.
    rows[3].login.client_port = 0;
    store.apply(Report::SessionOpened(key(5), Box::new(rows[4].login.clone())));
    store.claim_backend(5, at(0));
    rows.push(Activity { wait_event_type: "IO".into(), ..row(6, 70) });
    rows.push(row(7, 90));
    rows.push(Activity { state: "idle in transaction".into(), query_start: None, ..row(8, 40) });
    report(&store, rows, RoleDirectory::default());

    let workload = read(&store, 100);
    assert_eq!(values(&workload), [30.0, 60.0, 0.0, 30.0].map(Some));
    assert_eq!([&workload.longest_statement, &workload.oldest_transaction].map(session_of), [6, 8]);
    let waits = workload.active_sessions.iter().filter(|(_, count)| **count > 0);
    assert_eq!(waits.map(|(wait, &count)| (&**wait, count)).collect::<Vec<_>>(), [("CPU", 1), ("IO", 1)]);
}

#[test]
fn a_silent_source_gives_no_growing_age_and_then_no_figure() {
    for probed in [true, false] {
        let store = store_of(server(probed));
        assert_eq!(values(&read(&store, 100)), [probed.then_some(0.0), None, None, probed.then_some(0.0)]);
        report(&store, vec![row(1, 70)], RoleDirectory::default());
        assert_eq!(values(&read(&store, 120)), [30.0, 30.0, 0.0, 30.0].map(Some));

        let by_probes = [probed.then_some(30.0), None, None, probed.then_some(30.0)];
        assert_eq!(values(&read(&store, 131)), by_probes);
        store.apply(Report::ConnectionLost(POSTMASTER, "refused".into()));
        let workload = read(&store, 101);
        assert_eq!(values(&workload), by_probes);
        assert!(workload.active_sessions.is_empty());
        assert_eq!(workload.segment_cpu.len(), usize::from(probed));
    }
}

#[test]
fn a_row_that_the_role_may_not_see_takes_away_the_zeros() {
    let store = store_of(server(false));
    let login = Login { started: None, client_port: 0, ..row(1, 0).login };
    report(&store, vec![Activity { session: 1, login, ..Activity::default() }], RoleDirectory::default());
    let workload = read(&store, 100);
    assert_eq!(values(&workload), [None; 4]);
    assert!(workload.active_sessions.is_empty());
}

#[test]
fn a_wait_in_a_queue_is_no_wait_for_a_lock() {
    let store = store_of(server(true));
    let mut roles = RoleDirectory::new(ResourceManager::Queues);
    roles.resources.extend([(1, b"empty".to_vec()), (2, b"narrow".to_vec())]);
    let waiting = |id| Activity { waiting_reason: "lock".into(), ..row(id, 10) };
    report(&store, vec![waiting(1), waiting(2), waiting(3)], roles);
    let queued =
        |since| LockWait { in_queue: true, item: "narrow".into(), began: at(since), ..LockWait::default() };
    let blocked = LockWait { blocker: 9, began: at(93), ..LockWait::default() };
    store.apply(Report::Locks(LockSnapshot {
        postmaster: POSTMASTER,
        taken: at(100),
        waits: vec![(key(1), queued(20)), (key(2), queued(50)), (key(3), blocked)],
        lacks_segments: false,
    }));

    let workload = read(&store, 105);
    assert_eq!(workload.longest_lock_wait.value, Some(7.0));
    assert_eq!(workload.longest_lock_wait.culprit.unwrap().blocker, Some(9));
    let narrow = QueueLoad { sessions: 2, longest_wait: Duration::from_secs(80) };
    assert_eq!(workload.queues, [("empty".into(), QueueLoad::default()), ("narrow".into(), narrow)].into());
    assert_eq!((workload.active_sessions["ResourceQueue"], workload.active_sessions["Lock"]), (2, 1));
}

/// A coordinator with a session, segment 0 on this host and segment 1 on a host that has reported until second 100.
fn cluster() -> Store {
    let segment = |index| SegmentKey { index, dbid: index + 2 };
    let mut store = Store::new(Duration::ZERO);
    store.apply(Report::Servers(vec![
        ServerInfo { segment: Some(SegmentKey::COORDINATOR), ..server(true) },
        ServerInfo { pid: 2, segment: Some(segment(0)), ..server(true) },
    ]));
    let config = |index| SegmentConfig {
        key: segment(index),
        is_primary: true,
        is_up: true,
        host: "any".into(),
        port: 0,
        data_directory: "".into(),
        is_stopped_here: false,
    };
    store.apply(Report::Topology(POSTMASTER, vec![config(0), config(1)]));
    let segments = Some(vec![WatchedSegment { segment: segment(1), port: 0, since: Timestamp(0) }]);
    let report = HostReport { host: "sdw".into(), segments, through: at(100), ..HostReport::default() };
    store.apply(Report::Host(Box::new(report)));
    store.apply(Report::SessionOpened(key(7), Box::new(row(7, 0).login)));
    store.apply(Report::ExecutorJoined(Arc::new(Executor {
        id: SliceReport::example(0, 1, 0, StatementStatus::Done, 0).executor,
        session: SessionRef { id: 7, cluster_start: None, epoch: Some(1), seen: at(0) },
        owner: Arc::default(),
    })));
    store
}

#[test]
fn a_segments_cpu_time_rises_while_a_slice_runs_and_counts_it_once() {
    let mut store = cluster();
    let used = |store: &Store, second| {
        let found = store.find_workloads(at(second)).pop().unwrap();
        found.segment_cpu.iter().map(|cpu| (cpu.index, cpu.nanos)).collect::<Vec<_>>()
    };
    let work = |store: &mut Store, status, cpu| {
        store.apply(Report::Slice(Box::new(SliceReport::example(0, 1, 1, status, cpu))));
    };
    for cpu in [2, 5] {
        let mut metrics = Metrics::default();
        metrics[Metric::Cpu] = cpu;
        store.apply(Report::Usage(Box::new(SessionUsage {
            session: key(7),
            observed: at(1),
            metrics,
            quality: Quality::default(),
            lost_records: 0,
            in_transaction: false,
        })));
    }
    work(&mut store, StatementStatus::Started, 30);
    store.tick(at(100));
    assert_eq!(used(&store, 100), [(-1, 5), (0, 30), (1, 0)]);
    work(&mut store, StatementStatus::Done, 45);
    store.tick(at(110));
    assert_eq!(used(&store, 110), [(-1, 5), (0, 45), (1, 0)]);
    assert_eq!(used(&store, 131), [(-1, 5), (0, 45)], "the other host has fallen silent");
}
