//! Several processes that run one slice on one segment, as Cloudberry's parallel plans have.

use super::*;

fn join(store: &mut Store, pid: i32) {
    let mut id = SliceReport::example(0, 1, 0, StatementStatus::Done, 0).executor;
    id.pid = pid;
    let session = SessionRef { id: SESSION.id, cluster_start: None, epoch: None, seen: Timestamp(0) };
    store.apply(Report::ExecutorJoined(Arc::new(Executor { id, session, owner: Arc::default() })));
}

fn work_of(store: &mut Store, pid: i32, status: StatementStatus, cpu: u64) {
    let mut report = SliceReport::example(0, 1, 2, status, cpu);
    report.executor.pid = pid;
    store.apply(Report::Slice(Box::new(report)));
}

#[test]
fn the_processes_of_one_slice_on_one_segment_add_up_while_they_run_and_after() {
    let mut store = cluster();
    for pid in [11, 12, 13] {
        join(&mut store, pid);
    }
    let long = 200 * MILLISECOND;
    work_of(&mut store, 11, StatementStatus::Started, 100);
    work_of(&mut store, 12, StatementStatus::Started, 20);
    work_of(&mut store, 13, StatementStatus::Started, 3);
    assert_eq!(report(&mut store, 0, [1, 2], StatementStatus::Started, long), 123);

    // A process's report replaces its own earlier one, and no other's.
    work_of(&mut store, 11, StatementStatus::Started, 400);
    work_of(&mut store, 12, StatementStatus::Done, 50);
    assert_eq!(report(&mut store, 0, [1, 2], StatementStatus::Started, long), 453);

    work_of(&mut store, 11, StatementStatus::Done, 700);
    report(&mut store, 0, [1, 2], StatementStatus::Done, long);
    work_of(&mut store, 13, StatementStatus::Done, 9);
    let Some(QueryRecord::Precise(statement)) = store.query(SESSION.query(1)) else { panic!("it is kept") };
    let slices = statement.processes().slices_by(|segment, slice| (segment.index, slice));
    assert_eq!(slices[&(0, 1)].metrics[Metric::Cpu], 759);
    assert_eq!(slices[&(0, 1)].status, StatementStatus::Done);
    assert_eq!((statement.total()[Metric::Cpu], statement.slice_count()), (759, 2));
    store.apply(Report::Collector(Box::default()));
    assert_eq!(store.session(SESSION).unwrap().total[Metric::Cpu], 759);
}
