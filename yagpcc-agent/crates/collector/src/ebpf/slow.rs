//! Decides which slow statements get uprobes of their own.

use yagpcc_common::{Probe, ProbeSet};
use yagpcc_tracker::Reporter;

use super::{
    focus::{FocusKind, FocusRequest},
    hooks::hook_of,
    source::EbpfSource,
};
use crate::clock::MILLISECOND;

/// A statement gets uprobes from this age, which leaves the time to attach them before it is a second old.
const FOCUS_AFTER_NANOS: u64 = 400 * MILLISECOND;

impl EbpfSource {
    /// Gives the slow statements the uprobes that the probe set lacks, the oldest first, and removes the rest.
    pub(super) fn review_focus(&mut self, now: u64, out: &mut Reporter) {
        let probe_set = self.probes.probe_set();
        let mut wanted = Vec::new();
        let is_slow =
            |began: u64| probe_set <= ProbeSet::Lean && now.saturating_sub(began) >= FOCUS_AFTER_NANOS;
        let mut want = |pid, slot, kind, began| {
            let Some(server) = self.servers.get(slot) else { return };
            let binary = &server.target.binary;
            let first_probe = match kind {
                FocusKind::End => Probe::Activity,
                FocusKind::Teardown => Probe::Teardown,
                FocusKind::Nested => Probe::NestedStart,
            };
            if hook_of(first_probe).applies_to(binary) {
                wanted.push(FocusRequest { pid, kind, began, binary });
            }
        };
        for (&pid, backend) in &self.processes.backends {
            let Some(slow) = backend.tracker.slow_statement().filter(|slow| is_slow(slow.began)) else {
                continue;
            };
            if probe_set == ProbeSet::Sampled {
                want(pid, backend.slot, FocusKind::End, slow.began);
            }
            want(pid, backend.slot, FocusKind::Teardown, slow.began);
            if slow.has_steps && !self.focus.is_too_hot(slow.shape, now) {
                want(pid, backend.slot, FocusKind::Nested, slow.began);
            }
        }
        for (&pid, executor) in &self.processes.executors {
            if let Some(began) = executor.tracker.running_since().filter(|&began| is_slow(began)) {
                want(pid, executor.slot, FocusKind::Teardown, began);
            }
        }
        wanted.sort_by_key(|request| request.began);
        for pid in self.focus.review(&wanted, now) {
            if let Some(backend) = self.processes.backends.get_mut(&pid) {
                backend.tracker.on_nested_probes_gone(out);
            }
        }
    }

    /// Removes at once the uprobes that cost without being of use: those of a statement that has ended, and with
    /// `is_too_hot` those of the one that has run the most nested statements.
    pub(super) fn trim_focus(&mut self, is_too_hot: bool, now: u64, out: &mut Reporter) {
        if self.focus.is_empty() {
            return;
        }
        let focused =
            self.processes.backends.iter_mut().filter(|(pid, _)| self.focus.has(**pid, FocusKind::Nested));
        let starts = focused.map(|(_, backend)| {
            (std::mem::take(&mut backend.nested_starts), backend.tracker.slow_statement())
        });
        let hottest =
            starts.max_by_key(|(starts, _)| *starts).filter(|(starts, _)| is_too_hot && *starts > 0);
        if let Some((_, Some(slow))) = hottest {
            self.focus.mark_too_hot(slow.shape, now);
        }
        self.review_focus(now, out);
    }
}
