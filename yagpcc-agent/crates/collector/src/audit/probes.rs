//! Checks that each of one server's probes fires when the server is known to have passed it.

use foldhash::HashMap;
use yagpcc_common::Probe;
use yagpcc_model::{AUDIT_PATIENCE, ActivitySnapshot, AuditMarks, Metric, MetricSet, ServerInfo, Timestamp};
use yagpcc_target::Postmaster;
use yagpcc_tracker::{AttributedRound, AuditedServer};

use crate::{ebpf::ProbeFirings, procfs::spill::SpillFiles};

/// What has been learnt of a server in one round, from anything but the probes that are checked.
pub struct RoundEvidence<'a> {
    pub postmaster: &'a Postmaster,
    pub info: &'a ServerInfo,
    pub reported: &'a AttributedRound,
    /// `None` unless the agent has polled the server in this round.
    pub activity: Option<&'a ActivitySnapshot>,
    /// That poll has run in a backend which the probes follow.
    pub is_poll_probed: bool,
}

/// How often a server passes a probe.
#[derive(Clone, Copy, PartialEq, Eq)]
enum ProbeFrequency {
    /// Every statement does, and so the agent's own poll must.
    EveryStatement,
    /// Few statements do. A probe that has fired once is taken to work.
    Rare,
}

const fn frequency(probe: Probe) -> ProbeFrequency {
    match probe {
        Probe::TempFile | Probe::Error | Probe::Worker | Probe::Teardown => ProbeFrequency::Rare,
        _ => ProbeFrequency::EveryStatement,
    }
}

impl RoundEvidence<'_> {
    /// Whether the server is known to have passed the probe in this round.
    fn shows(&self, probe: Probe) -> bool {
        let mut rows = self.activity.into_iter().flat_map(|snapshot| &snapshot.rows);
        let is_since_watched = |time: Option<Timestamp>| time > Some(self.info.watched_since);
        match probe {
            Probe::TempFile => {
                let mut origins = self
                    .info
                    .segment
                    .map(AuditedServer::Segment)
                    .into_iter()
                    .chain([AuditedServer::Postmaster(self.info.pid)]);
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
            _ => self.is_poll_probed,
        }
    }
}

/// The marks on statements whose server has that probe silent. `None` if there are no statements to mark.
pub fn marks_for_silence(probe: Probe) -> Option<AuditMarks> {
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

/// A time in which a probe should have fired and has not.
#[derive(Clone, Copy, Debug)]
struct ProbeSilence {
    since: Timestamp,
    is_confirmed: bool,
}

/// The audit of one server's probes.
#[derive(Debug, Default)]
pub struct ProbeCheck {
    /// How often each probe had fired as of the last round.
    fired: HashMap<Probe, u64>,
    silences: HashMap<Probe, ProbeSilence>,
}

impl ProbeCheck {
    /// Checks the round from `since` to `now`.
    pub fn run(
        &mut self,
        firings: &ProbeFirings,
        evidence: &RoundEvidence,
        since: Timestamp,
        now: Timestamp,
    ) {
        let before = std::mem::replace(&mut self.fired, firings.iter().copied().collect());
        self.silences.retain(|probe, _| self.fired.contains_key(probe));
        for &(probe, count) in firings {
            let is_rare = frequency(probe) == ProbeFrequency::Rare;
            let has_fired = if is_rare { count != 0 } else { before.get(&probe) != Some(&count) };
            if has_fired {
                self.silences.remove(&probe);
                continue;
            }
            let was_passed = evidence.shows(probe);
            if was_passed {
                self.silences.entry(probe).or_insert(ProbeSilence { since, is_confirmed: false });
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
            silent.retain(|&(probe, _)| probe == Probe::Activity || frequency(probe) == ProbeFrequency::Rare);
        }
        silent.sort_by_key(|&(probe, _)| probe as u8);
        silent
    }
}
