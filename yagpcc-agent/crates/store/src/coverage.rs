//! Which agent follows which segment, how far each has got, and when any of them saw nothing.
//! This is what says whether a statement's figures are complete.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Range,
    sync::Arc,
    time::Duration,
};

use yagpcc_model::{CollectorProgress, SegmentConfig, SegmentKey, Statement, Timestamp, WatchedSegment};

use crate::{Bucket, gaps::Gaps};

/// An executor's record can be a moment younger than its statement's end, and clocks are not exact.
const SLACK_NANOS: u64 = 50_000_000;
/// A running statement's figures count as complete while every host's are this fresh.
const FRESH: Duration = Duration::from_secs(3);
/// Nothing is kept longer than this for the sake of a host that is silent.
const PATIENCE_NANOS: i64 = 300_000_000_000;
const STEP_NANOS: u64 = 100_000_000;
/// A promoted mirror runs statements for less than this before its agent follows it.
const PROMOTION_NANOS: i64 = 3_000_000_000;
/// Stands for the hosts of a cluster whose list of them has not been read.
const UNKNOWN_HOSTS: &str = "(unknown)";

/// `None` is this host.
pub type Host = Option<Arc<str>>;

#[derive(Debug)]
struct Follower {
    host: Host,
    since: Timestamp,
    /// `None` while it still follows the segment.
    until: Option<Timestamp>,
}

#[derive(Debug, Default)]
pub struct Coverage {
    /// By segment and port, since two clusters on one host have the same keys.
    followers: BTreeMap<(SegmentKey, u16), Follower>,
    through: BTreeMap<Host, Timestamp>,
    /// Whatever ran then lacks the host's part.
    blind: Gaps,
    /// Only what ended then does.
    late: Gaps,
    /// The hosts that follow a segment that queries can run on.
    awaited: BTreeSet<Host>,
    /// Hosts with a primary that nobody follows, as the cluster names them, each with since when.
    unwatched: BTreeMap<String, Timestamp>,
    /// Work for what ended before this may no longer find its statement.
    forgotten: Timestamp,
    /// Work from before this may have gone to the master before us.
    began: Timestamp,
}

/// When segments may have worked for a statement, or for the many of a bucket.
#[derive(Clone, Copy, Debug)]
pub struct Span {
    pub began: Timestamp,
    /// None of them ended before this.
    pub first_end: Timestamp,
    /// `None` while it is still at work.
    pub last_end: Option<Timestamp>,
}

impl Span {
    pub fn of(statement: &Statement) -> Option<Self> {
        let distribution = statement.distribution.as_ref()?;
        // A cursor's segments work on after its end.
        let is_at_work = distribution.lingers && distribution.work.is_running();
        let last_end = statement.ended().filter(|_| !is_at_work);
        Some(Self { began: statement.submitted, first_end: statement.observed, last_end })
    }

    pub fn of_bucket(bucket: &Bucket) -> Option<Self> {
        let (began, last_end) = (bucket.first, Some(bucket.last));
        bucket.is_distributed.then_some(Self { began, first_end: began, last_end })
    }
}

pub struct Completeness<'a> {
    pub hosts: usize,
    /// `None` is this host.
    pub missing: BTreeSet<Option<&'a str>>,
    /// How far the host that is furthest behind has got, if that is not past the statement's end.
    pub oldest: Option<Timestamp>,
}

impl Coverage {
    pub fn advance(&mut self, host: &Host, progress: &CollectorProgress) {
        let through = self.through.entry(host.clone()).or_default();
        let before = std::mem::replace(through, progress.through.max(*through));
        if host.is_some() && before < self.forgotten {
            self.late.add(host, before..self.forgotten);
        }
        if host.is_some() && before < self.began {
            self.blind.add(host, before..self.began);
        }
        if let Some(missed) = &progress.missed {
            self.add_gap(host, missed.clone());
        }
    }

    pub fn forget(&mut self, ended: Timestamp) {
        self.forgotten = self.forgotten.max(ended);
    }

    /// Takes in since when a coordinator is watched.
    pub fn begin(&mut self, since: Timestamp) {
        self.began = self.began.max(since);
    }

    /// After a step back of our clock, nobody has got as far as the old times say.
    pub fn check_clock(&mut self, now: Timestamp) {
        let step = self.through(&None).map_or(0, |ours| ours.nanos_since(now));
        if step > STEP_NANOS {
            let untils = self.followers.values_mut().filter_map(|follower| follower.until.as_mut());
            let times = self
                .through
                .values_mut()
                .chain(untils)
                .chain(self.unwatched.values_mut())
                .chain([&mut self.forgotten, &mut self.began]);
            times.for_each(|time| time.0 = time.0.saturating_sub_unsigned(step).max(0));
        }
    }

    pub fn add_gap(&mut self, host: &Host, gap: Range<Timestamp>) {
        self.blind.add(host, gap);
    }

    /// Takes in all that a host follows now, before its progress. True if that has changed.
    pub fn follow(&mut self, host: &Host, segments: &[WatchedSegment]) -> bool {
        let (through, mut changed) = (self.through.get(host).copied().unwrap_or_default(), false);
        for (&(segment, port), follower) in
            self.followers.iter_mut().filter(|(_, it)| it.host == *host && it.until.is_none())
        {
            if !segments.contains(&WatchedSegment { segment, port, since: follower.since }) {
                (follower.until, changed) = (Some(through), true);
            }
        }
        for watched in segments {
            let key = (watched.segment, watched.port);
            if self.followers.get(&key).is_some_and(|it| it.host == *host && it.until.is_none()) {
                continue;
            }
            // A mirror takes over from its primary, and a restarted agent from itself.
            let first = (SegmentKey { dbid: i32::MIN, ..watched.segment }, 0);
            let earlier = self
                .followers
                .range(first..)
                .take_while(|((segment, _), _)| segment.index == watched.segment.index);
            let covered = earlier.filter_map(|((segment, _), it)| {
                let through = it.until.or(self.through.get(&it.host).copied())?;
                // A primary that hangs is still reported on.
                let promoted = Timestamp(watched.since.0.saturating_sub(PROMOTION_NANOS));
                Some(if *segment == watched.segment { through } else { through.min(promoted) })
            });
            let covered = covered.max().unwrap_or_default();
            if covered < watched.since && !watched.segment.is_coordinator() {
                self.add_gap(host, covered..watched.since);
            }
            self.followers.insert(key, Follower { host: host.clone(), since: watched.since, until: None });
            changed = true;
        }
        changed
    }

    /// Compares the followers with `gp_segment_configuration`. One that is not listed yet is awaited.
    pub fn compare<'a>(&mut self, cluster: impl Iterator<Item = &'a SegmentConfig>, is_unread: bool) {
        let listed: BTreeMap<_, _> = cluster.map(|segment| ((segment.key, segment.port), segment)).collect();
        let is_awaited = |(key, it): &(&(SegmentKey, u16), &Follower)| {
            let has_moved = || listed.range((key.0, 0)..=(key.0, u16::MAX)).next().is_some();
            it.until.is_none() && listed.get(*key).map_or_else(|| !has_moved(), |it| it.is_primary)
        };
        self.awaited =
            self.followers.iter().filter(is_awaited).map(|(_, follower)| follower.host.clone()).collect();
        self.unwatched = is_unread.then(|| (UNKNOWN_HOSTS.into(), Timestamp(0))).into_iter().collect();
        for (key, segment) in listed.iter().filter(|(_, segment)| segment.is_primary) {
            if let Some(since) = self.followers.get(key).map_or(Some(Timestamp(0)), |follower| follower.until)
            {
                let earliest = self.unwatched.entry(segment.host.clone()).or_insert(since);
                *earliest = since.min(*earliest);
            }
        }
    }

    pub fn follower(&self, segment: &SegmentConfig) -> Option<&Host> {
        self.followers.get(&(segment.key, segment.port)).filter(|it| it.until.is_none()).map(|it| &it.host)
    }

    /// The host that follows a segment, or that followed it last.
    pub fn last_follower(&self, segment: &SegmentConfig) -> Option<&Host> {
        self.followers.get(&(segment.key, segment.port)).map(|it| &it.host)
    }

    /// The name of the other host that follows, or followed, a segment.
    pub fn host_of(&self, segment: SegmentKey) -> Option<&str> {
        self.followers.range((segment, 0)..=(segment, u16::MAX)).next()?.1.host.as_deref()
    }

    /// How many have been followed, mirrors too.
    pub fn segments(&self) -> usize {
        self.followers.len()
    }

    pub fn unwatched(&self) -> impl Iterator<Item = &str> {
        self.unwatched.keys().map(String::as_str)
    }

    pub fn through(&self, host: &Host) -> Option<Timestamp> {
        self.through.get(host).copied()
    }

    /// This host's reports come in order with its statements, and so are never waited for.
    fn others(&self) -> impl Iterator<Item = (&str, Timestamp)> {
        self.awaited
            .iter()
            .filter_map(|host| Some((host.as_deref()?, self.through(host).unwrap_or_default())))
    }

    /// No more is expected of what ended before this.
    pub fn settled(&self, now: Timestamp) -> Timestamp {
        self.others().map(|(_, through)| through).min().unwrap_or(now).max(Timestamp(now.0 - PATIENCE_NANOS))
    }

    /// The latest that a host can have worked for a statement that ended then.
    pub const fn last_work(ended: Timestamp) -> Timestamp {
        ended.plus_nanos(SLACK_NANOS)
    }

    /// Of a statement that began then, and with no `ended` is still at work.
    pub fn completeness(
        &self,
        began: Timestamp,
        ended: Option<Timestamp>,
        now: Timestamp,
    ) -> Completeness<'_> {
        self.completeness_of(Span { began, first_end: ended.unwrap_or(now), last_end: ended }, now)
    }

    pub fn completeness_of(&self, span: Span, now: Timestamp) -> Completeness<'_> {
        let Span { began, first_end, last_end: ended } = span;
        let end = ended.map_or(now, Self::last_work);
        let behind = || self.others().filter(|(_, through)| *through < end);
        let late = behind()
            .filter(|(_, through)| ended.is_some() || now.since(*through) > FRESH)
            .map(|(host, _)| Some(host));
        let gaps = self.blind.during(began, end).chain(self.late.during(first_end, end));
        let unwatched =
            self.unwatched.iter().filter(|(_, since)| **since <= end).map(|(host, _)| Some(&**host));
        let missing: BTreeSet<_> = late.chain(gaps).chain(unwatched).collect();
        let strangers = self.unwatched().filter(|host| !self.awaited.contains(&Some((*host).into()))).count();
        let hosts = (1 + self.others().count() + strangers).max(missing.len());
        Completeness { hosts, missing, oldest: behind().map(|(_, through)| through).min() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const fn at(seconds: i64) -> Timestamp {
        Timestamp(seconds * 1_000_000_000)
    }

    fn segment(dbid: i32, host: &str, is_primary: bool) -> SegmentConfig {
        SegmentConfig {
            key: SegmentKey { index: 0, dbid },
            is_primary,
            is_up: true,
            host: host.into(),
            port: 1,
            data_directory: "".into(),
            is_stopped_here: false,
        }
    }

    fn report(coverage: &mut Coverage, cluster: &[SegmentConfig], place: usize, since: i64, through: i64) {
        let host = Some(cluster[place].host.as_str().into());
        coverage.follow(
            &host,
            &[WatchedSegment { segment: cluster[place].key, port: cluster[place].port, since: at(since) }],
        );
        coverage.advance(&host, &CollectorProgress { through: at(through), missed: None });
        coverage.compare(cluster.iter(), false);
    }

    fn missing(coverage: &Coverage, began: i64, ended: i64) -> Vec<&str> {
        coverage.completeness(at(began), Some(at(ended)), at(100)).missing.into_iter().flatten().collect()
    }

    #[test]
    fn a_statement_is_complete_only_if_its_whole_life_was_seen_and_reported() {
        let (mut coverage, cluster) = (Coverage::default(), [segment(2, "a", true), segment(3, "b", false)]);
        coverage.compare(cluster.iter(), false);
        assert_eq!(missing(&coverage, 11, 12), ["a"], "it has no agent");
        report(&mut coverage, &cluster, 0, 10, 20);
        assert_eq!(
            [(9, 12), (11, 12), (11, 21)].map(|(began, ended)| missing(&coverage, began, ended).len()),
            [1, 0, 1]
        );

        report(&mut coverage, &cluster, 0, 30, 40);
        assert_eq!(
            [(11, 12), (21, 22), (31, 32)].map(|(began, ended)| missing(&coverage, began, ended).len()),
            [0, 1, 0],
            "it restarted"
        );

        report(&mut coverage, &[segment(2, "a", false), segment(3, "b", true)], 1, 50, 60);
        assert_eq!(
            [(31, 32), (41, 42), (51, 52)].map(|(began, ended)| missing(&coverage, began, ended).len()),
            [0, 1, 0],
            "its mirror took over"
        );
    }

    #[test]
    fn a_host_that_is_late_for_what_is_forgotten_stays_missing() {
        let (mut coverage, cluster) = (Coverage::default(), [segment(2, "a", true)]);
        coverage.compare([].iter(), true);
        assert_eq!(missing(&coverage, 11, 12), [UNKNOWN_HOSTS]);
        coverage.forget(at(12));
        report(&mut coverage, &cluster, 0, 1, 40);
        assert_eq!([missing(&coverage, 11, 12).len(), missing(&coverage, 13, 14).len()], [1, 0]);

        coverage.advance(&None, &CollectorProgress { through: at(41), missed: None });
        coverage.check_clock(at(21));
        assert_eq!(missing(&coverage, 22, 23), ["a"], "our clock has stepped back");

        report(&mut coverage, &[SegmentConfig { port: 2, ..segment(2, "b", true) }], 0, 30, 60);
        assert!(missing(&coverage, 50, 51).is_empty(), "its segment has been recovered elsewhere");
    }

    #[test]
    fn a_host_that_is_late_for_short_statements_is_in_time_for_a_long_one() {
        let (mut coverage, cluster) = (Coverage::default(), [segment(2, "a", true)]);
        coverage.forget(at(12));
        report(&mut coverage, &cluster, 0, 1, 100);
        let is_complete = |coverage: &Coverage, began, first_end, last_end: Option<i64>| {
            let span = Span { began: at(began), first_end: at(first_end), last_end: last_end.map(at) };
            coverage.completeness_of(span, at(100)).missing.is_empty()
        };
        assert!(is_complete(&coverage, 5, 20, Some(20)) && is_complete(&coverage, 5, 99, None));
        assert!(!is_complete(&coverage, 5, 6, Some(20)), "a bucket with a forgotten statement");

        let mut restarted = Coverage::default();
        restarted.begin(at(12));
        report(&mut restarted, &cluster, 0, 1, 100);
        assert!(!is_complete(&restarted, 5, 99, None) && is_complete(&restarted, 13, 99, None));
    }
}
