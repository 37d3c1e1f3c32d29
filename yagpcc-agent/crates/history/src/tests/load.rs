//! The samples of the load, and the questions that they answer.

use yagpcc_model::{Moment, ON_CPU, Outsider, SampledBlocker, SessionSample, WAITING_FOR_CPU};

use super::*;

const SECOND: u64 = 1_000_000_000;

fn at(second: u64) -> Timestamp {
    Timestamp(0).plus_nanos(second * SECOND)
}

fn sample(session: i32, text: &str, wait: &str, millis: u32) -> SessionSample {
    let statement = statement(1, text, 0, 0);
    SessionSample {
        key: SessionKey { id: session, epoch: 1 }.query(1),
        started: Some(at(1)),
        shape: statement.sql.shape,
        tags: statement.sql.tags,
        owner: statement.owner,
        host: "here".into(),
        wait: wait.into(),
        millis,
        disk_bytes: 0,
        blocker: None,
    }
}

/// One session is on a CPU for two hours. In the seconds 4000 to 4004, five more wait for a lock.
fn pile_up() -> Vec<Moment> {
    let (report, update) =
        (sample(1, "select report", ON_CPU, 1000), sample(2, "update t", "Lock:tuple", 1000));
    let moment = |second: u64| {
        let mut samples = vec![report.clone()];
        if (4000..4005).contains(&second) {
            let blocker = Some(SampledBlocker { session: 9, application: "billing".into() });
            let key = |id| SessionKey { id, epoch: 1 }.query(1);
            samples.extend((2..7).map(|id| SessionSample {
                key: key(id),
                blocker: blocker.clone(),
                ..update.clone()
            }));
        }
        Moment { taken: at(second + 1), millis: 1000, samples, ..Moment::default() }
    };
    (0..7200).map(moment).collect()
}

fn by_wait(file: &TestFile, seconds: std::ops::Range<u64>, step: u64) -> Load {
    let filter = Filter { period: at(seconds.start)..at(seconds.end), ..Filter::default() };
    file.reader().load(&filter, &["wait".parse().unwrap()], StepRequest::Given(step * SECOND), 9).unwrap()
}

#[test]
fn a_pile_up_shows_to_the_second_before_and_after_it_is_rolled_up() {
    let directory = tempfile::tempdir().unwrap();
    let mut file = open(&directory, Duration::MAX, u64::MAX);
    // A write whose outcome is unknown is made again.
    for _ in 0..2 {
        file.writer.write_moments(&pile_up()).unwrap();
    }
    for rolled_minutes in [0, 67, 120] {
        file.roll_up(rolled_minutes);
        let seconds = by_wait(&file, 3998..4007, 1);
        assert_eq!(
            seconds.points.iter().map(|point| point.active_millis / 1000).collect::<Vec<_>>(),
            [1, 1, 6, 6, 6, 6, 6, 1, 1]
        );
        assert_eq!(
            (&*seconds.groups[0].name.values[0], &seconds.points[2].by_group),
            ("Lock:tuple", &vec![5000, 1000])
        );
        let hours = by_wait(&file, 0..9000, 3600);
        let found: Vec<_> =
            hours.points.iter().map(|point| (point.watched_millis, point.active_millis)).collect();
        assert_eq!(found, [(3_600_000, 3_600_000), (3_600_000, 3_625_000)]);

        let moment = file.reader().at(&Filter { period: at(4002)..at(4003), ..Filter::default() }).unwrap();
        let blocked =
            moment.statements.iter().filter(|statement| statement.blocker == Some((9, "billing".into())));
        assert_eq!(
            (moment.statements.len(), blocked.filter(|statement| statement.template == "update t").count()),
            (6, 5)
        );
    }

    let horizons = file.horizons();
    rollup::trim::shrink(&mut *file.writer.backend, &horizons, tier::RollupTier::Minutes, at(7200)).unwrap();
    let coarse = by_wait(&file, 3998..4007, 1);
    assert_eq!(
        (coarse.step_nanos, coarse.points[0].start, coarse.points[0].active_millis),
        (300 * SECOND, at(3900), 325_000)
    );
    let by_shape = file.reader().load(&during(0..120), BY_SHAPE, StepRequest::Given(SECOND), 9).unwrap();
    assert_eq!((by_shape.step_nanos, &*by_shape.groups[1].name.values[0]), (3600 * SECOND, "update t"));
}

#[test]
fn a_wait_for_a_cpu_is_shared_among_those_that_used_one_on_that_host_meanwhile() {
    let directory = tempfile::tempdir().unwrap();
    let mut file = open(&directory, Duration::MAX, u64::MAX);
    let moment = |second: u64| {
        let is_contended = second >= 5;
        let mut samples = vec![sample(1, "select victim", ON_CPU, 500)];
        samples.push(SessionSample { host: "elsewhere".into(), ..sample(2, "select far", ON_CPU, 1000) });
        samples.push(sample(3, if is_contended { "select hog" } else { "select harmless" }, ON_CPU, 250));
        samples.extend(is_contended.then(|| sample(1, "select victim", WAITING_FOR_CPU, 500)));
        let gzip =
            Outsider { host: "here".into(), name: "gzip".into(), pid: 7, cpu_millis: 750, disk_bytes: 0 };
        Moment { taken: at(second + 1), millis: 1000, samples, outsiders: vec![gzip], is_partial: false }
    };
    file.writer.write_moments(&(0..10).map(moment).collect::<Vec<_>>()).unwrap();

    let victim = Victim { key: SessionKey { id: 1, epoch: 1 }.query(1), period: at(0)..at(10) };
    let cpu = file.reader().interference(&victim, "here", 9).unwrap().remove(0);
    let named = cpu.competitors.iter().map(|competitor| match &competitor.rival {
        Rival::Statements { template, .. } => (&**template, competitor.share, competitor.used),
        Rival::Processes { name, .. } => (&**name, competitor.share, competitor.used),
    });
    assert_eq!(named.collect::<Vec<_>>(), [("gzip", 0.75, 3.75), ("select hog", 0.25, 1.25)]);

    // Only what was used in the victim's own time counts.
    let brief = Victim { period: at(6).plus_nanos(SECOND / 2)..at(7), ..victim };
    let gzip = file.reader().interference(&brief, "here", 9).unwrap().remove(0).competitors.remove(0);
    assert_eq!((gzip.share, gzip.used), (0.75, 0.375));
}
