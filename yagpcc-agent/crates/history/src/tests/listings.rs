//! Waits through the store's subscriber into a file, and out of it again.

use parking_lot::Mutex;
use yagpcc_model::{
    Blocker, BlockerSpan, BriefSql, Cost, Precision, RecordedWait, StoreSubscriber, Transaction,
    TransactionOutcome,
};

use super::*;
use crate::{
    TransactionOrder,
    events::{ListingSubscriber, PendingEvents, make_events, waits::WAITS},
};

fn at(seconds: i64) -> Timestamp {
    static START: std::sync::LazyLock<i64> = std::sync::LazyLock::new(|| Timestamp::now().seconds() - 3600);
    Timestamp((*START + seconds) * 1_000_000_000)
}

/// A wait of a session behind each of some roots in turn, which are given with the second at which they let go.
fn wait(session: i32, began: i64, roots: &[(i32, i64)]) -> RecordedWait {
    let mut ended = at(began);
    let span = |&(session, until): &(i32, i64)| BlockerSpan {
        blocker: Arc::new(Blocker { session, application: format!("app {session}"), ..Blocker::default() }),
        held_until: Some(at(until)),
        root_during: Some(std::mem::replace(&mut ended, at(until))..at(until)),
    };
    let blockers = roots.iter().map(span).collect();
    RecordedWait {
        key: SessionKey { id: session, epoch: 1 }.query(1),
        owner: Arc::default(),
        sql: BriefSql::default(),
        began: at(began),
        ended,
        is_over: true,
        precision: Precision::Exact,
        earliest_start: at(began),
        lock_type: "relation".into(),
        mode: "ShareLock".into(),
        relation: "t".into(),
        is_relation_guessed: false,
        segment: None,
        holder_count: 1,
        blockers,
    }
}

/// Stores waits as an agent that has just started does.
fn store(file: &mut TestFile, waits: impl IntoIterator<Item = RecordedWait>) {
    let pending = Arc::new(Mutex::new(PendingEvents::default()));
    for wait in waits {
        ListingSubscriber(Arc::clone(&pending)).on_wait(&wait);
    }
    make_events(&pending, &mut *file.writer.backend).unwrap();
    let events = pending.lock().take(usize::MAX);
    file.writer.write_events(&events).unwrap();
}

fn ranking(file: &TestFile, seconds: std::ops::Range<i64>) -> Vec<(i32, u64, u64)> {
    let filter = Filter { period: at(seconds.start)..at(seconds.end), ..Filter::default() };
    let roots = file.reader().root_blockers(&filter, WaitSessions::default(), 9).unwrap();
    roots.iter().map(|root| (root.blocker.session, root.nanos / 1_000_000_000, root.waits)).collect()
}

#[test]
fn a_root_is_charged_only_with_its_own_part_of_a_wait_within_the_period() {
    let directory = tempfile::tempdir().unwrap();
    let mut file = open(&directory, Duration::MAX, u64::MAX);
    store(&mut file, [wait(1, 0, &[(8, 10), (9, 40)]), wait(2, 5, &[(8, 10)])]);
    assert_eq!(ranking(&file, 0..60), [(9, 30, 1), (8, 15, 2)]);
    assert_eq!(ranking(&file, 7..12), [(8, 6, 2), (9, 2, 1)]);
    assert_eq!(ranking(&file, 41..60), []);

    let waits = file.reader().waits_at(at(20)).unwrap();
    let roots: Vec<_> = waits.iter().map(|wait| &*wait.root_at(at(20)).unwrap().application).collect();
    assert_eq!((roots, waits[0].holder_at(at(9)).unwrap().session), (vec!["app 9"], 8));
}

#[test]
fn a_root_is_shown_with_the_lock_that_it_holds_itself() {
    let directory = tempfile::tempdir().unwrap();
    let mut file = open(&directory, Duration::MAX, u64::MAX);
    let mut indirect = RecordedWait { relation: "u".into(), ..wait(2, 0, &[(8, 10)]) };
    indirect.blockers[0].held_until = None;
    store(&mut file, [wait(1, 5, &[(8, 10)]), indirect]);
    for (seconds, relation) in [(10, "t"), (4, "")] {
        let filter = Filter { period: at(0)..at(seconds), ..Filter::default() };
        let roots = file.reader().root_blockers(&filter, WaitSessions::default(), 9).unwrap();
        assert_eq!(roots[0].relation, relation);
    }
}

#[test]
fn a_transaction_has_blocked_if_a_wait_names_it() {
    let directory = tempfile::tempdir().unwrap();
    let mut file = open(&directory, Duration::MAX, u64::MAX);
    let mut waited = wait(1, 5, &[(8, 7)]);
    Arc::make_mut(&mut waited.blockers[0].blocker).transaction_start = Some(at(4));
    let pending = Arc::new(Mutex::new(PendingEvents::default()));
    let mut subscriber = ListingSubscriber(Arc::clone(&pending));
    subscriber.on_wait(&waited);
    for seconds in [1..4, 4..7, 7..9] {
        subscriber.on_transaction(&Transaction {
            session: SessionKey { id: 8, epoch: 1 },
            owner: Arc::default(),
            sql: BriefSql::default(),
            first_ccnt: 1,
            began: at(seconds.start),
            ended: at(seconds.end),
            outcome: TransactionOutcome::Committed,
            statements: 2,
            idle_nanos: 0,
            cost: Cost::default(),
            is_complete: true,
            has_blocked: false,
        });
    }
    make_events(&pending, &mut *file.writer.backend).unwrap();
    file.writer.write_events(&pending.lock().take(usize::MAX)).unwrap();
    let filter = Filter { period: at(0)..at(9), ..Filter::default() };
    let listed = file.reader().transactions(&filter, None, TransactionOrder::Start, 9).unwrap();
    assert_eq!(listed.iter().map(|it| it.has_blocked).collect::<Vec<_>>(), [false, true, false]);
}

#[test]
fn the_next_agent_goes_on_with_the_row_of_an_unfinished_wait() {
    let directory = tempfile::tempdir().unwrap();
    let mut file = open(&directory, Duration::MAX, u64::MAX);
    store(&mut file, [RecordedWait { is_over: false, ..wait(1, 0, &[(8, 10)]) }]);
    let rest =
        RecordedWait { precision: Precision::AtLeast, earliest_start: at(0), ..wait(1, 15, &[(8, 20)]) };
    let next =
        RecordedWait { precision: Precision::Estimated, earliest_start: at(0), ..wait(1, 30, &[(9, 35)]) };
    store(&mut file, [rest, next]);
    assert_eq!(ranking(&file, 0..60), [(8, 20, 1), (9, 5, 1)]);
    assert_eq!([file.count("waits"), file.count("blockers")], [2, 2]);
}

#[test]
fn at_the_size_limit_an_old_long_wait_outlasts_newer_short_ones() {
    let directory = tempfile::tempdir().unwrap();
    let mut file = open(&directory, Duration::MAX, u64::MAX);
    let short = (200..400).map(|second| wait(2, second, &[(9, second + 1)]));
    store(&mut file, short.chain([wait(1, 0, &[(8, 150)])]));
    for _ in 0..20 {
        WAITS.shrink(&mut *file.writer.backend).unwrap();
    }
    assert!(file.count("waits where ssid = 2") < 30 && file.count("waits where ssid = 1") == 1);

    let mut reader = file.reader();
    reader
        .waits(&Filter { period: at(0)..at(400), ..Filter::default() }, WaitSessions::default(), true, 9)
        .unwrap();
    assert!(reader.take_coverage().listed_since > Some(at(370)));
}
