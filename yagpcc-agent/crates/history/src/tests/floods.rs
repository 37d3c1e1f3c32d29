//! What the size limit takes first.

use yagpcc_model::Failure;

use super::*;

const SECOND: u64 = 1_000_000_000;
const LIMIT: u64 = 1 << 20;

/// A statement that ends in this second, and whose text no other has.
fn ended_at(second: i32, nanos: u64, status: StatementStatus) -> Statement {
    let text = format!("select c{second}, '{second:0300}'");
    let failure = Failure { sqlstate: "22012".into(), message: format!("error {second}") };
    Statement {
        observed: Timestamp(0).plus_nanos(u64::from(second.unsigned_abs()) * SECOND),
        status,
        failure: (status != StatementStatus::Done).then(|| Box::new(failure)),
        ..Statement::example(SessionKey { id: 1, epoch: 1 }.query(second), &text, Timestamp(0), nanos)
    }
}

impl TestFile {
    /// Writes a statement for each second, and trims as the writer does.
    fn flood(&mut self, seconds: std::ops::Range<i32>, nanos: u64, status: StatementStatus) -> Extent {
        let mut extent = None;
        for chunk in seconds.collect::<Vec<_>>().chunks(200) {
            self.put(chunk.iter().map(|&second| ended_at(second, nanos, status)));
            extent = self.writer.trim(Timestamp::now()).unwrap();
        }
        extent.unwrap()
    }

    fn assert_consistent(&mut self) {
        for column in ["text_id", "query_id", "message_id"] {
            assert_eq!(self.count(&format!("statements where {column} not in (select id from texts)")), 0);
        }
        assert_eq!(self.count("peaks"), self.count("statements"), "each has a second of its own");
        assert_eq!(self.count("hours"), self.count("statements"), "each has a shape of its own");
        let recounted = "350 * (select count(*) from statements where tier = tiers.tier) \
            + (select coalesce(sum(50 + length(text)), 0) from texts where tier = tiers.tier)";
        assert_eq!(self.count(&format!("tiers where bytes = {recounted}")), 3);
    }
}

#[test]
fn a_flood_pushes_out_its_own_tier_and_no_higher_one() {
    let directory = tempfile::tempdir().unwrap();
    let mut file = open(&directory, Duration::MAX, LIMIT);
    file.flood(0..100, SECOND, StatementStatus::Done);
    assert_eq!(file.flood(100..150, SECOND, StatementStatus::Failed).complete_since(), None);

    let extent = file.flood(1000..4000, 5, StatementStatus::Failed);
    assert_eq!(file.count("statements where ccnt < 150"), 150);
    assert!(extent.bytes < 2 * LIMIT, "{} bytes", extent.bytes);
    // What is left of the flood is its newest part, with no gap after the time that the status gives.
    let first_kept = extent.complete_since().unwrap().seconds() + 1;
    assert!((3000..3900).contains(&first_kept), "{first_kept}");
    assert_eq!(file.count("statements where tier = 0"), (4000 - first_kept).unsigned_abs());
    file.assert_consistent();

    file.flood(4000..6000, SECOND, StatementStatus::Canceled);
    assert_eq!(file.count("statements where ccnt < 150"), 100);
    file.assert_consistent();
}

#[test]
fn old_slow_statements_leave_room_for_the_newest_short_ones() {
    let directory = tempfile::tempdir().unwrap();
    // Pages are freed in bursts, and new rows refill them. In a smaller file that would blur the shares.
    let mut file = open(&directory, Duration::MAX, 4 * LIMIT);
    assert_eq!(file.flood(0..6000, SECOND, StatementStatus::Done).complete_since(), None);
    file.flood(6000..10_000, 5, StatementStatus::Done);
    let slow = file.count("statements where tier = 2");
    let brief = file.count("statements where tier = 0");
    assert!(brief > 200 && slow > 3 * brief, "{slow} slow and {brief} brief");
    file.assert_consistent();
}

#[test]
fn a_row_that_is_replaced_by_a_later_and_slower_one_counts_once() {
    let directory = tempfile::tempdir().unwrap();
    let mut file = open(&directory, Duration::MAX, u64::MAX);
    let running = ended_at(10, 5, StatementStatus::Done);
    let mut ended = Statement { observed: Timestamp::at_minute(130), ..running.clone() };
    ended.metrics[Metric::Elapsed] = 7790 * SECOND;
    file.put([running]);
    file.put([ended]);

    // The period's whole hours are read from `hours`, and the ranking from `peaks`.
    let during = |minutes: std::ops::Range<i64>| Filter {
        period: Timestamp::at_minute(minutes.start)..Timestamp::at_minute(minutes.end),
        ..Filter::default()
    };
    assert!(file.reader().groups(&during(0..120), Grouping::Shape, Ranking::Calls, 9).unwrap().is_empty());
    assert!(file.reader().list(&during(0..120), Some(Metric::Elapsed), None, 9).unwrap().is_empty());
    let totals =
        file.reader().groups(&during(0..180), Grouping::Shape, Ranking::Calls, 9).unwrap().remove(0).totals;
    assert_eq!((totals.calls, totals.figures[0]), (1, (Metric::Elapsed, 7790e9)));
    assert_eq!(file.reader().list(&during(0..180), Some(Metric::Elapsed), None, 9).unwrap().len(), 1);
    assert_eq!(file.count("tiers where bytes <> 0 and tier <> 2"), 0);
}
