//! Checks that each of one server's probes fires when the server is known to have passed it.

use foldhash::HashMap;
use yagpcc_common::Probe;
use yagpcc_model::{AUDIT_PATIENCE, ActivitySnapshot, AuditMarks, Metric, MetricSet, ServerInfo, Timestamp};
use yagpcc_target::Postmaster;

use crate::{ebpf::Firings, procfs::spill::SpillFiles};
use yagpcc_tracker::attribution::{Origin, Reported};

/// What has been learnt of a server in one round, from anything but the probes that are checked.
pub struct Evidence<'a> {
    pub postmaster: &'a Postmaster,
    pub info: &'a ServerInfo,
    pub reported: &'a Reported,
    /// `None` unless the agent has polled the server in this round.
    pub activity: Option<&'a ActivitySnapshot>,
}

/// How often a server passes a probe.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Frequency {
    /// Every statement does, and so the agent's own poll must.
    EveryStatement,
    /// Few statements do. A probe that has fired once is taken to work.
    Rare,
}

const fn frequency(probe: Probe) -> Frequency {
    match probe {
        Probe::TempFile | Probe::Error | Probe::Worker | Probe::Teardown => Frequency::Rare,
        _ => Frequency::EveryStatement,
    }
}

impl Evidence<'_> {
    fn shows(&self, probe: Probe) -> bool {
        let mut rows = self.activity.into_iter().flat_map(|snapshot| &snapshot.rows);
        let is_since_watched = |time: Option<Timestamp>| time > Some(self.info.watched_since);
        match probe {
            Probe::TempFile => {
                let mut origins = self
                    .info
                    .segment
                    .map(Origin::Segment)
                    .into_iter()
                    .chain([Origin::Postmaster(self.info.pid)]);
                // A cursor's files outlast its statement, and the probe fires only when they are deleted.
                origins.any(|origin| self.reported.wrote_without_spill.contains(&origin))
                    && SpillFiles::list(self.postmaster).is_empty()
            }
            Probe::Error => {
                rows.any(|row| row.state.ends_with("(aborted)") && is_since_watched(row.query_start))
            }
            Probe::Worker => rows.any(|row| {
                row.login.backend_type == "parallel worker" && is_since_watched(row.login.started)
            }),
            Probe::Teardown => {
                self.info.segment.is_some_and(|segment| self.reported.ran_slices.contains(&segment))
            }
            _ => self.activity.is_some(),
        }
    }
}

/// The marks on statements whose server has that probe silent. `None` if there are no statements to mark.
pub fn doubt(probe: Probe) -> Option<AuditMarks> {
    let missing = |missing| Some(AuditMarks { missing, ..AuditMarks::default() });
    let partial = |partial| Some(AuditMarks { partial, ..AuditMarks::default() });
    match probe {
        Probe::TempFile => missing(MetricSet::SPILL),
        Probe::Complete => missing(Metric::Rows.into()),
        Probe::Execute => missing(Metric::StartupTime.into()),
        Probe::NestedStart | Probe::NestedEnd | Probe::DistributedEnd => missing(MetricSet::INHERITED),
        Probe::Error => Some(AuditMarks { outcome_missing: true, ..AuditMarks::default() }),
        Probe::Worker => partial(MetricSet::COUNTERS),
        Probe::Teardown => partial(MetricSet::NETWORK),
        _ => None,
    }
}

#[derive(Clone, Copy, Debug)]
struct Silence {
    since: Timestamp,
    is_confirmed: bool,
}

#[derive(Debug, Default)]
pub struct ProbeCheck {
    /// How often each probe had fired as of the last round.
    fired: HashMap<Probe, u64>,
    silences: HashMap<Probe, Silence>,
}

impl ProbeCheck {
    /// Checks the round from `since` to `now`.
    pub fn run(&mut self, firings: &Firings, evidence: &Evidence, since: Timestamp, now: Timestamp) {
        let before = std::mem::replace(&mut self.fired, firings.iter().copied().collect());
        self.silences.retain(|probe, _| self.fired.contains_key(probe));
        for &(probe, count) in firings {
            let is_rare = frequency(probe) == Frequency::Rare;
            let has_fired = if is_rare { count != 0 } else { before.get(&probe) != Some(&count) };
            if has_fired {
                self.silences.remove(&probe);
                continue;
            }
            let was_passed = evidence.shows(probe);
            if was_passed {
                self.silences.entry(probe).or_insert(Silence { since, is_confirmed: false });
            }
            if let Some(silence) = self.silences.get_mut(&probe) {
                // A poll's records can fall in the round before its result, so one poll proves nothing.
                silence.is_confirmed |= now.since(silence.since) >= AUDIT_PATIENCE && (is_rare || was_passed);
            }
        }
    }

    /// The probes that have been silent for long enough to be reported, each with since when.
    pub fn silent(&self) -> Vec<(Probe, Timestamp)> {
        let confirmed = self.silences.iter().filter(|(_, silence)| silence.is_confirmed);
        let mut silent: Vec<_> = confirmed.map(|(probe, silence)| (*probe, silence.since)).collect();
        // The other uprobes of a statement report nothing unless this one has seen it begin.
        if silent.iter().any(|(probe, _)| *probe == Probe::Activity) {
            silent.retain(|&(probe, _)| probe == Probe::Activity || frequency(probe) == Frequency::Rare);
        }
        silent.sort_by_key(|&(probe, _)| probe as u8);
        silent
    }
}
