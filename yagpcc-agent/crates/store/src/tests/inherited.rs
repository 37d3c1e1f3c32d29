//! Utility commands that dispatch under the count of the statement before them.

use std::{ops::Range, sync::Arc};

use yagpcc_model::{
    CommandRange, Distribution, Report, SegmentKey, Statement, StatementStatus, Timestamp, UNNUMBERED,
};

use super::{MILLISECOND, SESSION, at, cluster, cpu, report, report_remote};
use crate::Store;

const FIRST: i32 = UNNUMBERED + 1;
const SECOND: i32 = UNNUMBERED + 2;

/// Reports a command that follows count 3, and has taken none.
fn report_uncounted(store: &mut Store, key: i32, status: StatementStatus, millis: Range<u64>) {
    let nanos = (millis.end - millis.start) * MILLISECOND;
    let mut statement = Statement::example(SESSION.query(key), "vacuum", at(millis.start), nanos);
    statement.status = status;
    statement.distribution =
        Some(Distribution::new(SegmentKey::COORDINATOR, CommandRange { first: 4, last: 3 }));
    store.apply(Report::Statement(Arc::new(statement)));
}

#[test]
fn each_command_has_its_own_work_whenever_that_is_reported() {
    // The plan's slice runs on, and the second entry follows its statement with no command to own it.
    let early = [(1, 0..900, 1), (0, 210..220, 20), (0, 298..498, 300)];
    for reported_before in 0..=4 {
        let mut store = cluster();
        for turn in 0..=4 {
            if turn == reported_before {
                report_remote(&mut store, &early);
            }
            if turn == reported_before.max(3) {
                report_remote(&mut store, &[(0, 498..698, 4000)]);
            }
            match turn {
                0 => _ = report(&mut store, 0, [2, 3], StatementStatus::Done, 200 * MILLISECOND),
                1 => report_uncounted(&mut store, FIRST, StatementStatus::Started, 300..400),
                2 => report_uncounted(&mut store, FIRST, StatementStatus::Done, 300..500),
                3 => report_uncounted(&mut store, SECOND, StatementStatus::Done, 500..700),
                _ => {}
            }
            assert!(cpu(&store, 2) <= 21, "a command's work went to the statement before it");
        }
        store.tick(Timestamp::now().plus_nanos(4000 * MILLISECOND));
        assert_eq!([2, FIRST, SECOND].map(|key| cpu(&store, key)), [21, 300, 4000], "{reported_before}");
    }
}
