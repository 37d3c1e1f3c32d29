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
            extent = Some(self.trim(Timestamp(i64::from(chunk[chunk.len() - 1] + 1) * SECOND.cast_signed())));
        }
        extent.unwrap()
    }

    fn assert_consistent(&mut self) {
        for column in ["text_id", "query_id", "message_id"] {
            assert_eq!(self.count(&format!("statements where {column} not in (select id from texts)")), 0);
        }
        let recounted = "350 * (select count(*) from statements where tier = tiers.tier) \
            + (select coalesce(sum(50 + length(text)), 0) from texts where tier = tiers.tier)";
        assert_eq!(self.count(&format!("tiers where bytes = {recounted}")), 4);
    }
}

#[test]
fn a_flood_pushes_out_its_own_tier_and_no_higher_one() {
    let directory = tempfile::tempdir().unwrap();
    let mut file = open(&directory, Duration::MAX, LIMIT);
    file.flood(0..100, SECOND, StatementStatus::Done);
    file.flood(100..150, SECOND, StatementStatus::Failed);
    assert_eq!(file.horizons().detail_since, Timestamp(0));

    let extent = file.flood(1000..4000, 5, StatementStatus::Failed);
    assert_eq!(file.count("statements where ccnt < 150"), 150);
    assert!(extent.bytes < 2 * LIMIT, "{} bytes", extent.bytes);
    // What is left of the flood is its newest part, with no gap after the time that the status gives.
    let first_kept = file.horizons().detail_since.seconds() + 1;
    assert!((3000..3900).contains(&first_kept), "{first_kept}");
    assert_eq!(
        file.count(&format!("statements where ccnt >= {first_kept}")),
        (4000 - first_kept).unsigned_abs()
    );
    file.assert_consistent();

    file.flood(4000..6000, SECOND, StatementStatus::Canceled);
    assert_eq!(file.count("statements where ccnt < 100"), 100);
    assert_eq!(file.count("statements where tier = 1 and ccnt < 150"), 0);
    file.assert_consistent();
}

#[test]
fn old_slow_statements_leave_room_for_the_newest_short_ones() {
    let directory = tempfile::tempdir().unwrap();
    let mut file = open(&directory, Duration::MAX, 4 * LIMIT);
    file.flood(0..6000, SECOND, StatementStatus::Done);
    file.flood(6000..9000, 5, StatementStatus::Done);
    // Pages are freed in bursts, and new rows refill them. The shares hold where a trim has had to delete.
    let counts = (9000..10_000).step_by(200).map(|first| {
        file.flood(first..first + 200, 5, StatementStatus::Done);
        (file.count("statements where tier = 0"), file.count("statements where tier = 2"))
    });
    let (brief, slow) = counts.min().unwrap();
    assert!(brief > 200 && slow > 3 * brief, "{slow} slow and {brief} brief");
    file.assert_consistent();
}
