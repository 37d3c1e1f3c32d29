//! The agent of each segment, and the progress of each agent.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Range,
    sync::Arc,
    time::Duration,
};

use yagpcc_model::{
    CollectorProgress, HostCoverage, HostProgress, SegmentConfig, SegmentKey, Timestamp, WatchedSegment,
    WorkSpan,
};

use super::outages::{HostName, OutageRanges};

/// A running statement's figures count as complete while every host's are this fresh.
const FRESH: Duration = Duration::from_secs(3);
/// Nothing is kept longer than this for the sake of a host that is silent.
const PATIENCE_NANOS: i64 = 300_000_000_000;
/// Our clock has been set back if it is this far behind our own collector's progress.
const CLOCK_STEP_NANOS: u64 = 100_000_000;
/// A promoted mirror runs statements for less than this before its agent follows it.
const PROMOTION_NANOS: i64 = 3_000_000_000;
/// Stands for the hosts of a cluster whose list of them has not been read.
const UNKNOWN_HOSTS: &str = "(unknown)";

/// A segment's key and its port, since two clusters on one host have the same keys.
type SegmentAddress = (SegmentKey, u16);

/// The agent that follows a segment, or that did last.
#[derive(Debug)]
struct Follower {
    host: HostName,
    since: Timestamp,
    /// `None` while it still follows the segment.
    until: Option<Timestamp>,
}

impl Follower {
    fn is_active_on(&self, host: &HostName) -> bool {
        self.host == *host && self.until.is_none()
    }
}

/// Which segments are followed, by which host's agent, and how far that has reported.
#[derive(Debug, Default)]
pub struct ClusterCoverage {
    followers: BTreeMap<SegmentAddress, Follower>,
    /// The other hosts of `followers`, in a form that replies can share.
    agents: Arc<BTreeMap<SegmentKey, Arc<str>>>,
    /// Each host has reported all that happened before this.
    through: BTreeMap<HostName, Timestamp>,
    /// Whatever ran during one of these lacks the host's part.
    blind: OutageRanges,
    /// Whatever ended during one of these lacks the host's part.
    late: OutageRanges,
    /// The hosts that follow a segment that queries can run on.
    awaited: BTreeSet<HostName>,
    /// The hosts with a primary that nobody follows, as the cluster names them, each with since when.
    unwatched: BTreeMap<String, Timestamp>,
    /// Work for what ended before this may no longer find its statement.
    forgotten: Timestamp,
    /// Work from before this may have gone to the master before us.
    began: Timestamp,
    /// What [`HostProgress::settled`] said at the last tick. It is too slow to ask for each statement.
    last_settled: Timestamp,
}

impl ClusterCoverage {
    pub(crate) fn advance(&mut self, host: &HostName, progress: &CollectorProgress) {
        let through = self.through.entry(host.clone()).or_default();
        let before = *through;
        *through = before.max(progress.through);
        if host.is_some() && before < self.forgotten {
            self.late.add(host, before..self.forgotten);
        }
        if host.is_some() && before < self.began {
            self.blind.add(host, before..self.began);
        }
        if let Some(missed) = &progress.missed {
            self.add_outage(host, missed.clone());
        }
    }

    /// Notes that late work can no longer find a statement that ended then.
    pub(crate) fn forget(&mut self, ended: Timestamp) {
        self.forgotten = self.forgotten.max(ended);
    }

    /// Notes since when a coordinator is watched.
    pub(crate) fn begin(&mut self, since: Timestamp) {
        self.began = self.began.max(since);
    }

    pub(crate) fn tick(&mut self, now: Timestamp) {
        self.check_clock(now);
        self.last_settled = self.settled(now);
    }

    pub(crate) const fn last_settled(&self) -> Timestamp {
        self.last_settled
    }

    /// After a step back of our clock, nobody has got as far as the old times say.
    fn check_clock(&mut self, now: Timestamp) {
        let step = self.through(&None).map_or(0, |ours| ours.nanos_since(now));
        if step <= CLOCK_STEP_NANOS {
            return;
        }
        let times = self
            .through
            .values_mut()
            .chain(self.followers.values_mut().filter_map(|follower| follower.until.as_mut()))
            .chain(self.unwatched.values_mut())
            .chain([&mut self.forgotten, &mut self.began]);
        for time in times {
            time.0 = time.0.saturating_sub_unsigned(step).max(0);
        }
    }

    /// Notes that whatever ran during that time lacks the host's part.
    pub(crate) fn add_outage(&mut self, host: &HostName, time: Range<Timestamp>) {
        self.blind.add(host, time);
    }

    /// Notes all that a host follows now, and returns whether that has changed. It comes before the host's progress.
    pub(crate) fn follow(&mut self, host: &HostName, segments: &[WatchedSegment]) -> bool {
        let through = self.through(host).unwrap_or_default();
        let mut has_changed = false;
        for (&(segment, port), follower) in &mut self.followers {
            if follower.is_active_on(host)
                && !segments.contains(&WatchedSegment { segment, port, since: follower.since })
            {
                follower.until = Some(through);
                has_changed = true;
            }
        }
        for watched in segments {
            let address = (watched.segment, watched.port);
            if self.followers.get(&address).is_some_and(|follower| follower.is_active_on(host)) {
                continue;
            }
            let covered = self.covered_before(watched);
            if covered < watched.since && !watched.segment.is_coordinator() {
                self.add_outage(host, covered..watched.since);
            }
            self.followers
                .insert(address, Follower { host: host.clone(), since: watched.since, until: None });
            self.note_agent(watched.segment);
            has_changed = true;
        }
        has_changed
    }

    /// Until when earlier followers have covered a segment's content. A mirror takes over from its primary,
    /// and a restarted agent from itself.
    fn covered_before(&self, watched: &WatchedSegment) -> Timestamp {
        let first = (SegmentKey { dbid: i32::MIN, ..watched.segment }, 0);
        let earlier = self
            .followers
            .range(first..)
            .take_while(|((segment, _), _)| segment.index == watched.segment.index);
        // A primary that hangs is still reported on.
        let promoted = Timestamp(watched.since.0.saturating_sub(PROMOTION_NANOS));
        let covered = earlier.filter_map(|((segment, _), follower)| {
            let through = follower.until.or(self.through(&follower.host))?;
            Some(if *segment == watched.segment { through } else { through.min(promoted) })
        });
        covered.max().unwrap_or_default()
    }

    fn note_agent(&mut self, segment: SegmentKey) {
        let lowest_port = self.followers.range((segment, 0)..=(segment, u16::MAX)).next();
        let agents = Arc::make_mut(&mut self.agents);
        match lowest_port.and_then(|(_, follower)| follower.host.clone()) {
            Some(host) => agents.insert(segment, host),
            None => agents.remove(&segment),
        };
    }

    /// Compares the followers with `gp_segment_configuration`. A follower that is not listed yet is awaited.
    pub(crate) fn compare<'a>(&mut self, cluster: impl Iterator<Item = &'a SegmentConfig>) {
        let listed: BTreeMap<_, _> = cluster.map(|segment| ((segment.key, segment.port), segment)).collect();
        self.awaited.clear();
        for (&(key, port), follower) in &self.followers {
            let has_moved = || listed.range((key, 0)..=(key, u16::MAX)).next().is_some();
            let takes_queries =
                listed.get(&(key, port)).map_or_else(|| !has_moved(), |segment| segment.is_primary);
            if takes_queries && follower.until.is_none() {
                self.awaited.insert(follower.host.clone());
            }
        }
        self.unwatched.clear();
        for (address, segment) in listed.iter().filter(|(_, segment)| segment.is_primary) {
            let unwatched_since =
                self.followers.get(address).map_or(Some(Timestamp(0)), |follower| follower.until);
            if let Some(since) = unwatched_since {
                let earliest = self.unwatched.entry(segment.host.clone()).or_insert(since);
                *earliest = since.min(*earliest);
            }
        }
    }

    /// Until the next [`Self::compare`], counts as missing the hosts of a cluster whose list has not been read.
    pub(crate) fn expect_unknown_hosts(&mut self) {
        self.unwatched.insert(UNKNOWN_HOSTS.into(), Timestamp(0));
    }

    /// The host that follows a segment now. An inner `None` is this host.
    pub fn follower(&self, segment: &SegmentConfig) -> Option<&HostName> {
        let follower = self.followers.get(&(segment.key, segment.port))?;
        follower.until.is_none().then_some(&follower.host)
    }

    /// The host that follows a segment, or that followed it last.
    pub fn last_follower(&self, segment: &SegmentConfig) -> Option<&HostName> {
        self.followers.get(&(segment.key, segment.port)).map(|follower| &follower.host)
    }

    /// The name of the other host that follows, or has followed, each segment.
    pub(crate) const fn agents(&self) -> &Arc<BTreeMap<SegmentKey, Arc<str>>> {
        &self.agents
    }

    /// The other hosts that have segments and are not reporting.
    pub fn absent_hosts(&self, now: Timestamp) -> Vec<String> {
        let running = WorkSpan { began: now, first_end: now, last_end: None };
        let mut missing = self.coverage_of(running, "", now).missing;
        missing.retain(|name| !name.is_empty());
        missing
    }

    /// The hosts with a primary that nobody follows.
    fn unwatched(&self) -> impl Iterator<Item = &str> {
        self.unwatched.keys().map(String::as_str)
    }

    /// The time before which a host has reported everything.
    pub fn through(&self, host: &HostName) -> Option<Timestamp> {
        self.through.get(host).copied()
    }

    /// The awaited hosts and their progress. This host's reports come in order with its statements, and so
    /// are never waited for.
    fn other_hosts(&self) -> impl Iterator<Item = (&str, Timestamp)> {
        self.awaited
            .iter()
            .filter_map(|host| Some((host.as_deref()?, self.through(host).unwrap_or_default())))
    }
}

impl HostProgress for ClusterCoverage {
    fn settled(&self, now: Timestamp) -> Timestamp {
        let slowest = self.other_hosts().map(|(_, through)| through).min();
        slowest.unwrap_or(now).max(Timestamp(now.0 - PATIENCE_NANOS))
    }

    fn coverage_of(&self, span: WorkSpan, own_name: &str, now: Timestamp) -> HostCoverage {
        let end = span.last_end.map_or(now, WorkSpan::last_work);
        let behind = || self.other_hosts().filter(|(_, through)| *through < end);
        let late = behind()
            .filter(|(_, through)| span.last_end.is_some() || now.since(*through) > FRESH)
            .map(|(host, _)| Some(host));
        let outages = self.blind.during(span.began, end).chain(self.late.during(span.first_end, end));
        let unwatched =
            self.unwatched.iter().filter(|(_, since)| **since <= end).map(|(host, _)| Some(&**host));
        let missing: BTreeSet<_> = late.chain(outages).chain(unwatched).collect();

        let without_agent =
            self.unwatched().filter(|&host| !self.awaited.contains(&Some(host.into()))).count();
        HostCoverage {
            expected: (1 + self.other_hosts().count() + without_agent).max(missing.len()),
            missing: missing.into_iter().map(|host| host.unwrap_or(own_name).into()).collect(),
            reported_through: behind().map(|(_, through)| through).min(),
        }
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

    fn report(
        coverage: &mut ClusterCoverage,
        cluster: &[SegmentConfig],
        index: usize,
        since: i64,
        through: i64,
    ) {
        let host = Some(cluster[index].host.as_str().into());
        coverage.follow(
            &host,
            &[WatchedSegment { segment: cluster[index].key, port: cluster[index].port, since: at(since) }],
        );
        coverage.advance(&host, &CollectorProgress { through: at(through), missed: None });
        coverage.compare(cluster.iter());
    }

    fn missing(coverage: &ClusterCoverage, began: i64, ended: i64) -> Vec<String> {
        let span = WorkSpan { began: at(began), first_end: at(ended), last_end: Some(at(ended)) };
        coverage.coverage_of(span, "own", at(100)).missing
    }

    #[test]
    fn a_statement_is_complete_only_if_its_whole_life_was_seen_and_reported() {
        let mut coverage = ClusterCoverage::default();
        let cluster = [segment(2, "a", true), segment(3, "b", false)];
        coverage.compare(cluster.iter());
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
        let mut coverage = ClusterCoverage::default();
        let cluster = [segment(2, "a", true)];
        coverage.compare([].iter());
        coverage.expect_unknown_hosts();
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
        let mut coverage = ClusterCoverage::default();
        let cluster = [segment(2, "a", true)];
        coverage.forget(at(12));
        report(&mut coverage, &cluster, 0, 1, 100);
        let is_complete = |coverage: &ClusterCoverage, began, first_end, last_end: Option<i64>| {
            let span = WorkSpan { began: at(began), first_end: at(first_end), last_end: last_end.map(at) };
            coverage.coverage_of(span, "own", at(100)).missing.is_empty()
        };
        assert!(is_complete(&coverage, 5, 20, Some(20)) && is_complete(&coverage, 5, 99, None));
        assert!(!is_complete(&coverage, 5, 6, Some(20)), "a bucket with a forgotten statement");

        let mut restarted = ClusterCoverage::default();
        restarted.begin(at(12));
        report(&mut restarted, &cluster, 0, 1, 100);
        assert!(!is_complete(&restarted, 5, 99, None) && is_complete(&restarted, 13, 99, None));
    }
}
