//! The series by shape, as Prometheus would see them.

use std::{
    collections::{BTreeMap, BTreeSet},
    num::NonZeroU64,
    sync::Arc,
    time::{Duration, Instant},
};

use yagpcc_model::{
    Bucket, CommandRange, Distribution, FinishedQuery, Metric, PackedSlices, QuerySerial, Retention,
    SegmentKey, SessionKey, SliceReport, SliceUpdate, Statement, StatementStatus, StoreSubscriber, Timestamp,
};

use super::{
    ShapeCost, ShapeCounters, ShapeSeries,
    table::{ENTRY_INTERVAL, MAX_CANDIDATES, MAX_LISTED, ShapeTable},
};

const SECOND: u64 = 1_000_000_000;

const fn cpu(cpu_nanos: u64) -> ShapeCost {
    ShapeCost { cpu_nanos, calls: 1, elapsed_nanos: 0 }
}

/// Sums the growth of each series from one scrape to the next, which is all that `rate()` can see.
#[derive(Default)]
struct Scraper {
    last: BTreeMap<Option<u64>, u64>,
    growth: BTreeMap<Option<u64>, u64>,
    series_begun: usize,
}

impl Scraper {
    fn read(&mut self, scraped: &[ShapeSeries]) {
        let values: BTreeMap<_, _> =
            scraped.iter().map(|series| (series.id, series.cost.cpu_nanos)).collect();
        assert_eq!(values.len(), scraped.len(), "a series is there twice");
        for (id, &value) in &values {
            match self.last.get(id) {
                // A shape can leave at one scrape and enter again at the next.
                Some(&before) if value > 0 || id.is_none() => {
                    *self.growth.entry(*id).or_default() += value.checked_sub(before).expect("it only rises");
                }
                Some(_) => {}
                None => self.series_begun += 1,
            }
        }
        self.last = values;
    }
}

#[test]
fn a_week_of_ever_new_shapes_is_bounded_and_loses_nothing() {
    const MINUTES: u64 = 7 * 24 * 60;
    const STEADY: u64 = 1;
    let start = Instant::now();
    let mut table = ShapeTable::new(start);
    let mut scraper = Scraper::default();
    scraper.read(&table.scrape(start));
    let mut total = 0;
    for minute in 1..=MINUTES {
        let now = start + Duration::from_mins(minute);
        let passing = (0..20).map(|number| (minute * 100 + number, (1 + (minute + number) % 7) * SECOND));
        for (id, nanos) in passing.chain([(STEADY, 5 * SECOND)]) {
            table.add(id, cpu(nanos));
            total += nanos;
        }
        table.advance(now);
        let scraped = table.scrape(now);
        assert!(scraped.len() <= 2 * MAX_LISTED + 1);
        assert!(table.shapes_in_memory() <= MAX_LISTED + MAX_CANDIDATES);
        scraper.read(&scraped);
    }
    scraper.read(&table.scrape(start + Duration::from_mins(MINUTES)));

    assert_eq!(scraper.growth.values().sum::<u64>(), total);
    assert_eq!(scraper.growth[&Some(STEADY)], MINUTES * 5 * SECOND);
    let allowed = 1 + MAX_LISTED + usize::try_from(MINUTES * 60 / ENTRY_INTERVAL.as_secs()).unwrap();
    assert!((allowed / 2..=allowed).contains(&scraper.series_begun), "{}", scraper.series_begun);
}

#[test]
fn a_shape_takes_a_place_only_with_a_clear_lead_and_the_loser_is_served_once_more() {
    let start = Instant::now();
    let mut table = ShapeTable::new(start);
    table.add(1, cpu(9 * SECOND));
    for id in 2..=MAX_LISTED as u64 {
        table.add(id, cpu(10 * SECOND));
    }
    table.scrape(start);
    let now = start + ENTRY_INTERVAL;
    table.advance(now);
    let values = |table: &mut ShapeTable| {
        let scraped = table.scrape(now);
        [1, 99].map(|id| Some(scraped.iter().find(|series| series.id == Some(id))?.cost.cpu_nanos / SECOND))
    };
    table.add(99, cpu(15 * SECOND));
    assert_eq!(values(&mut table), [Some(0), None]);
    table.add(99, cpu(4 * SECOND));
    table.add(1, cpu(SECOND / 2));
    assert_eq!(values(&mut table), [Some(0), Some(0)]);
    assert_eq!(values(&mut table), [None, Some(4)]);
}

#[test]
fn a_flood_of_cheap_shapes_does_not_hide_a_costly_one_and_an_old_backlog_is_no_burst() {
    let start = Instant::now();
    let mut table = ShapeTable::new(start);
    table.scrape(start);
    table.add(7, cpu(3600 * SECOND));
    for id in 100..100_000 {
        table.add(id, cpu(1));
    }
    let later = start + Duration::from_hours(1);
    table.scrape(later);
    let scraped = table.scrape(later);
    assert_eq!(scraped.iter().map(|series| series.id).collect::<BTreeSet<_>>(), [None, Some(7)].into());
    assert_eq!((scraped[0].cost.calls, scraped[1].cost), (99_901, ShapeCost::default()));
}

fn statement(ccnt: i32, submitted: Timestamp, cpu_seconds: u64) -> Statement {
    let key = SessionKey { id: 7, epoch: 1 }.query(ccnt);
    let mut statement = Statement::example(key, "select 1", submitted, SECOND);
    statement.metrics[Metric::Cpu] = cpu_seconds * SECOND;
    statement
}

fn serial(number: u64) -> QuerySerial {
    QuerySerial(NonZeroU64::new(number).unwrap())
}

fn finish(subscriber: &mut impl StoreSubscriber, statement: Statement, number: u64) {
    let query = FinishedQuery { statement: &Arc::new(statement), retention: Retention::Precise };
    subscriber.on_finished(query, serial(number));
}

/// The seconds of CPU time and the calls of all series.
fn sums(counters: &ShapeCounters, subscriber: &mut impl StoreSubscriber) -> (u64, u64) {
    subscriber.on_batch_end();
    counters.scrape();
    let mut sum = ShapeCost::default();
    for series in counters.scrape() {
        sum.add(series.cost);
    }
    (sum.cpu_nanos / SECOND, sum.calls)
}

#[test]
fn a_statement_counts_as_it_runs_and_only_once() {
    let counters = ShapeCounters::default();
    let mut subscriber = counters.subscriber();
    let now = Timestamp::now();
    subscriber.on_running(&statement(1, now, 3));
    assert_eq!(sums(&counters, &mut subscriber), (3, 0));
    finish(&mut subscriber, Statement { depth: 1, ..statement(2, now, 2) }, 1);
    finish(&mut subscriber, statement(1, now, 5), 2);
    assert_eq!(sums(&counters, &mut subscriber), (5, 1));

    // This one was running before the agent began.
    subscriber.on_running(&statement(3, Timestamp(1), 1000));
    finish(&mut subscriber, statement(3, Timestamp(1), 1010), 3);
    assert_eq!(sums(&counters, &mut subscriber), (15, 2));

    subscriber.on_estimate(&Bucket::example_estimate(&statement(4, now, 0), 500, 100 * SECOND));
    assert_eq!(sums(&counters, &mut subscriber), (115, 502));
}

#[test]
fn a_slice_that_is_reported_after_its_statement_counts_once() {
    let counters = ShapeCounters::default();
    let mut subscriber = counters.subscriber();
    let slice = |status, seconds| SliceReport::example(0, 1, 1, status, seconds * SECOND);
    let mut distribution = Distribution::new(SegmentKey::COORDINATOR, CommandRange { first: 1, last: 1 });
    distribution.work.apply(1, &SliceUpdate::from(&slice(StatementStatus::Started, 10)));
    let ended = Statement { distribution: Some(distribution), ..statement(1, Timestamp::now(), 1) };
    subscriber.on_running(&ended);
    finish(&mut subscriber, Statement { depth: 1, ..ended.clone() }, 1);
    finish(&mut subscriber, ended, 2);
    assert_eq!(sums(&counters, &mut subscriber), (11, 1));
    for number in [1, 2] {
        subscriber.on_late_work(serial(number), &PackedSlices::of(&slice(StatementStatus::Done, 14)));
    }
    assert_eq!(sums(&counters, &mut subscriber), (15, 1));
}
