//! The estimator against simulated loads, whose true figures are known.

use std::sync::Arc;

use foldhash::HashMap;
use xxhash_rust::xxh3::xxh3_64_with_seed;
use yagpcc_common::Window;
use yagpcc_model::{
    Metric, MetricSet, Metrics, OTHER_LABEL, OVERFLOW_TEXT, Owner, SessionKey, Statement, Timestamp,
    sql::{Analyzer, SqlText, TextEnding},
};

use super::{
    CountsAs, Estimator, Evidence, Flush, LONG_TICKS, LongRun, SampleRole, SeenSpan, Subject, Unclaimed,
};
use crate::clock::WallClock;

const MICROSECOND: u64 = 1_000;
const MILLISECOND: u64 = 1_000_000;
const SECOND: u64 = 1_000_000_000;
/// No load here keeps in step with it.
const TICK: u64 = 3_014_159;
/// The hooks add this to a statement in a window, and the estimator is told half of it.
const PROBE: u64 = 3 * MICROSECOND;
const WINDOW: u64 = 10 * MILLISECOND;
/// Windows take 4% of the time, as they do on a saturated server.
const PERIOD: u64 = 25 * WINDOW;
const CHANGES: u64 = 12;
const SEEDS: u64 = 2;

/// A statement that uses about this much CPU time, and reads and returns this much.
#[derive(Clone, Copy)]
struct Kind {
    text: &'static str,
    cpu: u64,
    read: u64,
    rows: u64,
}

const LOOKUP: Kind = Kind { text: "select lookup", cpu: 40 * MICROSECOND, read: 8192, rows: 1 };
const PING: Kind = Kind { text: "select ping", cpu: 15 * MICROSECOND, read: 0, rows: 1 };
const RANGE: Kind = Kind { text: "select range", cpu: 900 * MICROSECOND, read: 81_920, rows: 100 };
const EDGE: Kind = Kind { text: "select edge", cpu: 4 * MILLISECOND, read: 163_840, rows: 7 };
const REPORT: Kind = Kind { text: "select report", cpu: 20 * MILLISECOND, read: 819_200, rows: 12 };

/// The status entry has only this much of the next two, which spend this CPU time between messages.
const LONG_START: &str = "select many, columns from";
const BETWEEN_MESSAGES: u64 = 30 * MICROSECOND;
const BY_KEY: Kind = Kind { text: "select many, columns from t where key", ..LOOKUP };
const BY_NAME: Kind =
    Kind { text: "select many, columns from t where name", cpu: 150 * MICROSECOND, ..LOOKUP };

/// Calls, CPU time, bytes read and rows.
type Totals = [u64; 4];

/// One CPU that runs one owner's statements, under ticks and windows.
struct Simulation {
    estimator: Estimator,
    owner: Arc<Owner>,
    examples: HashMap<&'static str, Statement>,
    long_start: SqlText,
    seed: u64,
    /// The time from one window to the next, on average.
    period: u64,
    /// The id of the session that runs the statements, and what each session has used.
    session: i32,
    unclaimed: HashMap<i32, Unclaimed>,
    /// The changes of the round trips since the last statement that have executed nothing.
    changes_before: u64,
    now: u64,
    draws: u64,
    truth: HashMap<&'static str, Totals>,
    estimates: HashMap<String, Totals>,
    /// The same by application.
    truth_by_application: HashMap<String, Totals>,
    by_application: HashMap<String, Totals>,
    /// The earliest and the latest time of each text's estimates.
    times: HashMap<String, (Timestamp, Timestamp)>,
    /// The most estimates that one flush has had.
    most_estimates: usize,
}

impl Simulation {
    fn new(seed: u64) -> Self {
        let mut estimator = Estimator::default();
        estimator.configure(TICK, PROBE as f64 / 2.0);
        Self {
            estimator,
            owner: Arc::default(),
            examples: HashMap::default(),
            long_start: Analyzer::default().analyze(LONG_START, TextEnding::Cut),
            seed,
            period: PERIOD,
            session: 1,
            unclaimed: HashMap::default(),
            changes_before: 0,
            now: 0,
            draws: 0,
            truth: HashMap::default(),
            estimates: HashMap::default(),
            truth_by_application: HashMap::default(),
            by_application: HashMap::default(),
            times: HashMap::default(),
            most_estimates: 0,
        }
    }

    fn draw(&mut self, below: u64) -> u64 {
        self.draws += 1;
        xxh3_64_with_seed(&self.draws.to_ne_bytes(), self.seed) % below
    }

    /// When the window that is open at `at` was opened.
    fn window_at(&self, at: u64) -> Option<u64> {
        let offset = |number: u64| xxh3_64_with_seed(&number.to_ne_bytes(), !self.seed) % self.period;
        let start = |number: u64| number * self.period + offset(number);
        let starts = [(at / self.period).saturating_sub(1), at / self.period].map(start);
        starts.into_iter().find(|&opened| (opened..opened + WINDOW).contains(&at))
    }

    fn pass(&mut self, nanos: u64) {
        let before = self.now;
        self.now += nanos;
        if self.now / self.period != before / self.period {
            self.estimator.on_window(WINDOW);
        }
        if self.now / (2 * SECOND) != before / (2 * SECOND) {
            self.flush(Flush::Explained);
        }
    }

    fn flush(&mut self, flush: Flush) {
        for (id, unclaimed) in self.unclaimed.drain() {
            let key = SessionKey { id, epoch: 1 }.query(1);
            self.estimator.on_usage(key, &unclaimed, MetricSet::NONE);
        }
        let buckets = self.estimator.flush(self.now, WallClock { origin: Timestamp(0) }, flush);
        self.most_estimates = self.most_estimates.max(buckets.len());
        for bucket in buckets {
            assert!(
                bucket.quality.sampled.contains(Metric::Cpu)
                    && bucket.quality.sampled.contains(Metric::Elapsed)
            );
            let [cpu, read, rows] =
                [Metric::Cpu, Metric::Rchar, Metric::Rows].map(|metric| bucket.metrics[metric]);
            let totals = [bucket.timing.calls, cpu, read, rows];
            add(self.estimates.entry(bucket.sql.text.to_string()).or_default(), totals);
            add(self.by_application.entry(bucket.owner.application.clone()).or_default(), totals);
            self.times.entry(bucket.sql.text.to_string()).or_insert((bucket.began, bucket.ended)).1 =
                bucket.ended;
        }
    }

    fn run(&mut self, kind: Kind) {
        let hooks = if self.window_at(self.now).is_some() { PROBE } else { 0 };
        let cpu = kind.cpu * 3 / 4 + self.draw(kind.cpu / 2) + hooks;
        let (began, ended) = (self.now, self.now + cpu);
        let key = SessionKey { id: self.session, epoch: 1 }.query(1);
        let window = self.window_at(ended);
        let example = || Statement::example(key, kind.text, Timestamp(0), 0);
        let statement = self.examples.entry(kind.text).or_insert_with(example);
        for (metric, amount) in [
            (Metric::Cpu, cpu),
            (Metric::Elapsed, cpu),
            (Metric::Rchar, kind.read),
            (Metric::Rows, kind.rows),
        ] {
            statement.metrics[metric] = amount;
        }
        let is_followed = window.is_some_and(|opened| opened <= began);
        statement.quality.missing = if is_followed { MetricSet::NONE } else { MetricSet::COUNTERS };

        let number = Window(window.map_or(0, |opened| u32::try_from(opened / WINDOW).unwrap()));
        let seen = SeenSpan { began, ended };
        let subject = Subject {
            owner: &self.owner,
            sql: &statement.sql,
            server_query_id: 0,
            key,
            window: number,
            seen,
        };
        let ticks = u32::try_from(ended / TICK - began / TICK).unwrap();
        if ticks >= LONG_TICKS {
            let mut between = Metrics::default();
            between[Metric::Rchar] = kind.read * u64::from(ticks - 1) * TICK / cpu;
            let until_last_tick = ended / TICK * TICK - began;
            let run = LongRun { ticks, between, until_last_tick, ..LongRun::default() };
            self.estimator.add(subject, Evidence::LongRun(&run));
        } else if ticks == 1 {
            if kind.text.starts_with(LONG_START) && ended % TICK < BETWEEN_MESSAGES {
                self.estimator.add(Subject { sql: &self.long_start, ..subject }, Evidence::CutTick);
            } else {
                self.estimator.add(subject, Evidence::Tick { is_in_execution: true });
            }
        }
        let changes = CHANGES + std::mem::take(&mut self.changes_before);
        if window.is_some() {
            let role = if ticks >= LONG_TICKS {
                SampleRole::Long { ticks }
            } else {
                SampleRole::Brief { ticks, counts_as: CountsAs::Success }
            };
            let changes = is_followed.then_some(changes as f64);
            self.estimator.add(subject, Evidence::Sample { statement, changes, role });
        }
        let unclaimed = self.unclaimed();
        unclaimed.used.add(Metric::Cpu, cpu);
        unclaimed.used.add(Metric::Rchar, kind.read);
        unclaimed.changes += changes;
        add(self.truth.entry(kind.text).or_default(), [1, cpu, kind.read, kind.rows]);
        let application = self.owner.application.clone();
        add(self.truth_by_application.entry(application).or_default(), [1, cpu, kind.read, kind.rows]);
        self.pass(cpu);
    }

    fn run_for(&mut self, application: &str, kind: Kind) {
        if self.owner.application != application {
            self.owner = Arc::new(Owner { application: application.into(), ..Owner::default() });
        }
        self.run(kind);
    }

    fn unclaimed(&mut self) -> &mut Unclaimed {
        self.unclaimed.entry(self.session).or_default()
    }

    /// Runs `step` for that many seconds, and has all estimates reported.
    fn of(seed: u64, seconds: u64, step: impl Fn(&mut Self)) -> Self {
        let mut simulation = Self::new(seed);
        while simulation.now < seconds * SECOND {
            step(&mut simulation);
        }
        simulation.flush(Flush::All);
        simulation
    }

    /// The relative errors of a shape's figures.
    fn errors(&self, text: &str) -> [f64; 4] {
        let (estimate, right) = (self.estimates[text], self.truth[text]);
        [0, 1, 2, 3].map(|at| (estimate[at] as f64 - right[at] as f64) / right[at].max(1) as f64)
    }
}

fn add(sum: &mut Totals, more: Totals) {
    sum.iter_mut().zip(more).for_each(|(sum, more)| *sum += more);
}

fn sum<'a>(all: impl Iterator<Item = &'a Totals>) -> Totals {
    let mut sum = Totals::default();
    all.for_each(|totals| add(&mut sum, *totals));
    sum
}

/// Runs `step` for a minute with each of the seeds, and holds the estimates to the truth.
#[track_caller]
fn check_within(max_error: f64, seeds: u64, step: impl Fn(&mut Simulation)) -> Vec<Simulation> {
    let simulations: Vec<_> = (1..=seeds).map(|seed| Simulation::of(seed, 60, &step)).collect();
    for simulation @ Simulation { truth, estimates, seed, .. } in &simulations {
        let whole = sum(truth.values());
        assert_eq!(sum(estimates.values())[1..3], whole[1..3], "the CPU time and the bytes must add up");
        for (text, right) in truth {
            assert!(20 * right[0] >= whole[0] || 20 * right[1] >= whole[1], "{text} is too rare to check");
            let errors = simulation.errors(text);
            assert!(errors.iter().all(|error| error.abs() <= max_error), "{text}, seed {seed}: {errors:?}");
        }
    }
    simulations
}

#[track_caller]
fn check(step: impl Fn(&mut Simulation)) {
    check_within(0.05, SEEDS, step);
}

#[test]
fn a_mix_of_quick_and_slow_shapes_is_estimated() {
    check(|simulation| {
        let kind = match simulation.draw(10_000) {
            0..3 => REPORT,
            3..23 => EDGE,
            23..73 => RANGE,
            73..700 => PING,
            _ => LOOKUP,
        };
        simulation.run(kind);
    });
}

#[test]
fn long_texts_keep_the_ticks_that_find_only_their_start() {
    check(|simulation| {
        // With so few windows, the ticks weigh most.
        simulation.period = 4 * PERIOD;
        let kind = [BY_KEY, BY_NAME, LOOKUP][usize::try_from(simulation.draw(3)).unwrap()];
        simulation.run(kind);
    });
}

#[test]
fn a_shape_that_comes_in_bursts_is_estimated() {
    check(|simulation| {
        let is_burst = simulation.now % (5 * SECOND) < 300 * MILLISECOND;
        simulation.run(if is_burst { RANGE } else { LOOKUP });
    });
}

#[test]
fn a_quick_shape_in_brief_bursts_is_estimated_though_few_windows_meet_one() {
    check(|simulation| {
        let is_burst = simulation.now % (330 * MILLISECOND) < 12 * MILLISECOND;
        simulation.run(if is_burst { PING } else { LOOKUP });
    });
}

#[test]
fn a_steady_shape_is_estimated_beside_bursts_of_most_of_the_calls() {
    let simulations = check_within(0.05, 8, |simulation| {
        if simulation.now % SECOND < 100 * MILLISECOND {
            simulation.run(PING);
        } else {
            simulation.run(LOOKUP);
            simulation.pass(700 * MICROSECOND);
        }
    });
    let bias = simulations.iter().map(|simulation| simulation.errors(LOOKUP.text)[0]).sum::<f64>() / 8.0;
    assert!(bias.abs() <= 0.012, "the calls are off by {bias} on average");
}

#[test]
fn a_mix_that_comes_and_goes_as_a_whole_is_estimated() {
    check(|simulation| {
        // The CPU is idle for most of the time, so the same budget buys three times the windows.
        simulation.period = PERIOD / 3;
        match (simulation.now % (700 * MILLISECOND) / MILLISECOND, simulation.draw(16)) {
            (200.., _) => simulation.pass(MILLISECOND),
            (_, 0) => simulation.run(PING),
            _ => simulation.run(LOOKUP),
        }
    });
}

#[test]
fn a_load_with_the_windows_period_is_estimated() {
    check(|simulation| match simulation.now % PERIOD / MILLISECOND {
        0..20 => simulation.run(RANGE),
        20..150 => simulation.run(LOOKUP),
        _ => simulation.pass(MILLISECOND),
    });
}

#[test]
fn sessions_that_run_one_shape_each_are_counted_by_their_own_changes() {
    check_within(0.01, SEEDS, |simulation| {
        // The bursts use so little CPU that ticks alone are several percent off.
        let is_burst = simulation.now % (250 * MILLISECOND) < 15 * MILLISECOND;
        simulation.session = if is_burst { 2 } else { 1 };
        simulation.run(if is_burst { PING } else { LOOKUP });
        let pause = simulation.draw(if is_burst { 40 } else { 200 });
        simulation.pass(pause * MICROSECOND);
    });
}

#[test]
fn a_session_with_one_shape_is_counted_though_its_calls_vary_in_cost() {
    check_within(0.01, SEEDS, |simulation| {
        simulation.period = 4 * PERIOD;
        let is_burst = simulation.now % (250 * MILLISECOND) < 60 * MILLISECOND;
        simulation.session = if is_burst { 2 } else { 1 };
        // A wake-up is dear while the client and its backend are on different CPUs.
        let wake_up =
            if (simulation.now / (1700 * MILLISECOND)).is_multiple_of(2) { 0 } else { 20 * MICROSECOND };
        let kind = if is_burst { PING } else { LOOKUP };
        simulation.run(Kind { cpu: kind.cpu + wake_up, ..kind });
    });
}

#[test]
fn a_session_that_takes_up_a_second_shape_does_not_charge_it_to_the_first() {
    check(|simulation| {
        let is_second = simulation.now > 21 * SECOND && simulation.draw(4) == 0;
        simulation.run(if is_second { PING } else { LOOKUP });
    });
}

/// The worst error of the calls of a shape in half a minute, over many seeds.
fn worst_error_of_calls(kind: Kind, step: impl Fn(&mut Simulation)) -> f64 {
    let error = |seed| Simulation::of(seed, 30, &step).errors(kind.text)[0].abs();
    (1..=24).map(error).fold(0.0, f64::max)
}

#[test]
fn a_sample_of_the_call_that_was_prepared_does_not_stand_for_the_later_ones() {
    let worst = [EDGE, Kind { cpu: TICK * 3 / 4, ..EDGE }].map(|kind| {
        worst_error_of_calls(kind, |simulation| {
            if simulation.truth.is_empty() {
                while simulation.window_at(simulation.now).is_none() {
                    simulation.pass(MILLISECOND);
                }
                simulation.changes_before = CHANGES;
            }
            simulation.run(kind);
            simulation.pass(45 * MILLISECOND);
        })
    });
    assert!(worst.iter().all(|&error| error <= 0.05), "{worst:?}");
}

#[test]
fn a_sample_that_the_host_has_stalled_costs_a_quick_shape_no_calls() {
    let worst = worst_error_of_calls(PING, |simulation| {
        simulation.period = 4 * PERIOD;
        // A hypervisor's pause can pass for CPU time.
        let is_stalled = simulation.window_at(simulation.now).is_some() && simulation.draw(100) == 0;
        simulation.run(if is_stalled { Kind { cpu: TICK * 3 / 4, ..PING } } else { PING });
        simulation.pass(300 * MICROSECOND);
    });
    assert!(worst <= 0.02, "{worst}");
}

#[test]
fn a_shape_that_ticks_count_does_not_take_the_error_of_a_bursty_one() {
    let worst = worst_error_of_calls(EDGE, |simulation| {
        simulation.period = PERIOD / 5;
        let is_burst = simulation.now % (5 * SECOND) < 600 * MILLISECOND;
        for _ in 0..50 {
            simulation.session = 2;
            simulation.run(PING);
            simulation.session = 1;
            if is_burst { simulation.run(RANGE) } else { simulation.pass(RANGE.cpu) }
        }
        simulation.run(EDGE);
    });
    assert!(worst <= 0.01, "{worst}");
}

#[test]
fn a_shape_that_ticks_count_does_not_take_the_calls_of_one_that_was_not_seen() {
    let worst = worst_error_of_calls(EDGE, |simulation| {
        // By the 250th call, a sample has told what one uses. Without that, its count would be in doubt too.
        if simulation.truth.get(EDGE.text).is_some_and(|&[calls, ..]| calls == 250) {
            simulation.unclaimed().changes += 2000 * CHANGES;
        }
        simulation.run(EDGE);
        simulation.pass(45 * MILLISECOND);
    });
    assert!(worst <= 0.03, "{worst}");
}

#[test]
fn a_session_with_one_shape_keeps_the_calls_from_before_its_first_sample() {
    let worst = worst_error_of_calls(PING, |simulation| {
        // A burst has one or two ticks. For the first three seconds, no window meets one.
        let is_in_window = simulation.now > 3 * SECOND;
        while simulation.window_at(simulation.now).is_some() != is_in_window
            || simulation.window_at(simulation.now + WINDOW / 2).is_some() != is_in_window
        {
            simulation.pass(MILLISECOND);
        }
        simulation.session = 2;
        (0..250).for_each(|_| simulation.run(PING));
        simulation.session = 1;
        for _ in 0..10 {
            simulation.run(EDGE);
            simulation.pass(45 * MILLISECOND);
        }
    });
    assert!(worst <= 0.01, "{worst}");
}

#[test]
fn work_that_nothing_explains_is_charged_to_no_shape() {
    let simulation = Simulation::of(1, 10, |simulation| {
        simulation.run(PING);
        simulation.unclaimed().used.add(Metric::Rchar, 100);
    });
    let read = |text: &str| simulation.estimates[text][2];
    assert!(read(PING.text) == 0 && read(OVERFLOW_TEXT) > 0, "{:?}", simulation.estimates);
}

#[test]
fn the_ending_of_very_short_sessions_is_charged_to_no_shape() {
    const ENDING: u64 = 200 * MICROSECOND;
    let simulation = Simulation::of(1, 30, |simulation| {
        simulation.session += 1;
        simulation.run(RANGE);
        // Nothing has read the change count since the session's login.
        let unclaimed = simulation.unclaimed();
        unclaimed.used.add(Metric::Cpu, ENDING);
        unclaimed.uncounted_cpu = unclaimed.used[Metric::Cpu];
        unclaimed.changes = 0;
        simulation.pass(ENDING);
    });
    let errors = simulation.errors(RANGE.text);
    assert!(errors[0].abs() <= 0.05 && errors[1].abs() <= 0.05, "{errors:?}");
}

#[test]
fn the_calls_of_shapes_that_were_not_seen_go_to_none_that_was() {
    let simulation = Simulation::of(1, 30, |simulation| {
        simulation.run(RANGE);
        // A hundred statements pass that no tick and no window finds.
        simulation.unclaimed().changes += 100 * CHANGES;
        simulation.pass(20 * MILLISECOND);
    });
    let (calls, right) = (|text: &str| simulation.estimates[text][0], simulation.truth[RANGE.text][0]);
    assert!(calls(RANGE.text) < 3 * right && calls(OVERFLOW_TEXT) > 95 * right, "{:?}", simulation.estimates);
}

#[test]
fn applications_that_share_a_session_and_a_shape_each_have_their_own_figures() {
    // Its calls are a thirtieth of the shape's, and have most of its rows.
    let costly = Kind { text: LOOKUP.text, ..RANGE };
    let simulations = check_within(0.05, SEEDS, |simulation| match simulation.draw(100) {
        0..3 => simulation.run_for("reports", costly),
        3..25 => simulation.run_for("mobile", LOOKUP),
        _ => simulation.run_for("web", LOOKUP),
    });
    for Simulation { truth_by_application, by_application, seed, .. } in &simulations {
        for (application, right) in truth_by_application {
            let estimate = by_application[application];
            let errors = [0, 1, 2, 3].map(|at| estimate[at] as f64 / right[at] as f64 - 1.0);
            assert!(errors.iter().all(|error| error.abs() <= 0.08), "{application}, seed {seed}: {errors:?}");
        }
    }
}

#[test]
fn endless_applications_leave_their_shape_as_it_is() {
    let simulation = Simulation::of(1, 10, |simulation| {
        let application = format!("job {}", simulation.draw(1_000_000));
        simulation.run_for(&application, LOOKUP);
    });
    assert!(simulation.errors(LOOKUP.text).iter().all(|error| error.abs() < 0.05));
    assert!(simulation.most_estimates < 300, "{}", simulation.most_estimates);
    assert!(4 * simulation.by_application[OTHER_LABEL][0] > 3 * simulation.truth[LOOKUP.text][0]);
}

#[test]
fn an_estimate_has_the_times_at_which_its_calls_were_seen() {
    let mut simulation = Simulation::new(1);
    simulation.pass(300 * MILLISECOND);
    simulation.run(REPORT);
    let ended = simulation.now;
    simulation.pass(SECOND);
    simulation.flush(Flush::All);
    let wall = |nanos| Timestamp(0).plus_nanos(nanos);
    assert_eq!(simulation.times[REPORT.text], (wall(300 * MILLISECOND), wall(ended)));
}

#[test]
fn a_costly_shape_is_estimated_after_endless_others_have_filled_the_room() {
    let mut simulation = Simulation::new(1);
    let key = SessionKey { id: 2, epoch: 1 }.query(1);
    for number in 0..13_000 {
        let statement = &Statement::example(
            key,
            &format!("select a{}, b{}", number % 100, number / 100),
            Timestamp(0),
            10 * MICROSECOND,
        );
        let seen = SeenSpan::default();
        let subject = Subject {
            owner: &simulation.owner,
            sql: &statement.sql,
            server_query_id: 0,
            key,
            window: Window(1),
            seen,
        };
        let role = SampleRole::Brief { ticks: 0, counts_as: CountsAs::Success };
        simulation.estimator.add(subject, Evidence::Sample { statement, changes: None, role });
    }
    for _ in 0..5 {
        simulation.run(REPORT);
    }
    simulation.flush(Flush::All);
    assert_eq!(simulation.estimates[REPORT.text][0], 5);
    assert!(simulation.estimates[OVERFLOW_TEXT][0] >= 3000);
}
