//! How often each probe has fired in one server. The programs count hits only for the whole host, so
//! this goes by the server's records.

use yagpcc_common::{Probe, ProbeSet, Record, kind};

use super::{
    Probed, Source,
    hooks::{Group, HOOKS, Hook},
};

/// The probes that can be checked and are wanted now, each with how often it has fired.
pub type Firings = Vec<(Probe, u64)>;

#[derive(Debug, Default)]
pub struct RecordCounts {
    by_kind: [u64; 32],
    with_spill: u64,
}

impl RecordCounts {
    #[inline]
    pub fn add(&mut self, record: &Record) {
        if let Some(count) = self.by_kind.get_mut(usize::from(record.kind)) {
            *count += 1;
        }
        let has_counters = !matches!(record.kind, kind::TEXT_PART | kind::INTERCONNECT);
        self.with_spill += u64::from(has_counters && record.counters.spill_files != 0);
    }

    /// `None` for a probe whose firing leaves no trace of its own in the records.
    fn of(&self, probe: Probe) -> Option<u64> {
        let kind = match probe {
            Probe::TempFile => return Some(self.with_spill),
            Probe::Error => kind::ERROR,
            Probe::Worker => kind::WORKER,
            Probe::SocketSend | Probe::SyscallEnter => kind::ROUND_TRIP,
            Probe::Activity => kind::BEGIN,
            Probe::Execute => kind::EXECUTE,
            Probe::Complete => kind::COMPLETE,
            Probe::NestedStart => kind::NESTED_START,
            Probe::NestedEnd | Probe::DistributedEnd => kind::NESTED_END,
            Probe::Teardown => kind::INTERCONNECT,
            _ => return None,
        };
        Some(self.by_kind[usize::from(kind)])
    }
}

/// The function or tracepoint that a probe is on, and what goes unmeasured without it.
pub const fn describe_probe(probe: Probe) -> (&'static str, &'static str) {
    let hook = &HOOKS[probe as usize];
    (hook.point, hook.yields)
}

impl Source {
    /// The tier at which that server is followed. `None` if the probes do not follow it.
    pub fn tier_of(&self, postmaster: i32) -> Option<ProbeSet> {
        let (_, probed) = self.probed(postmaster)?;
        Some(self.probes.mode().probe_set().min(probed.dialect.top_tier))
    }

    pub fn firings(&self, postmaster: i32) -> Firings {
        let (Some((_, probed)), Some(tier)) = (self.probed(postmaster), self.tier_of(postmaster)) else {
            return Firings::new();
        };
        let wanted = HOOKS.iter().filter(|hook| self.probes.applies(hook) && is_wanted(hook, probed, tier));
        wanted.filter_map(|hook| Some((hook.probe, probed.records.of(hook.probe)?))).collect()
    }
}

fn is_wanted(hook: &Hook, probed: &Probed, tier: ProbeSet) -> bool {
    let is_known_to_be_silent = hook.probe == Probe::Error && probed.dialect.traits.blind_to_errors;
    match hook.group {
        Group::Sockets | Group::Syscalls => tier == ProbeSet::Lean,
        Group::Rare => hook.applies_to(&probed.target.binary) && !is_known_to_be_silent,
        Group::Detail(from) => tier >= from && hook.applies_to(&probed.target.binary),
        Group::Lifecycle | Group::Packets => false,
    }
}
