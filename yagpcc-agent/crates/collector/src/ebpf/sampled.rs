//! Runs the level `sampled`: opens and closes its windows, and has its estimates reported.

use nix::time::ClockId;
use yagpcc_common::ProbeSet;
use yagpcc_tracker::{Flush, Reporter};

use super::{
    source::EbpfSource,
    waiting::WaitScan,
    windows::{WindowEdge, WindowSchedule},
};
use crate::clock::{SECOND, monotonic, nanos};

/// Sessions' totals are taken for the estimates this often, which the audit's rounds depend on.
const TOTALS_EVERY_NANOS: u64 = SECOND;
const ESTIMATES_EVERY_NANOS: u64 = 2 * SECOND;
/// All samples in an estimate weigh the same, so it ends early if the windows' share changes by this factor.
const MAX_CHANGE_OF_SHARE: f64 = 1.3;
/// The windows' length is judged by no fewer round trips than this.
const MIN_ROUND_TRIPS: u64 = 20;

/// What the source keeps while the level is `sampled`.
pub struct SampledLevel {
    schedule: WindowSchedule,
    pub scan: WaitScan,
    /// When the window that is open was opened.
    opened_at: Option<u64>,
    /// The budget, in CPUs, that the ticks' period was chosen for.
    budget: f64,
    totals_at: u64,
    estimates_at: u64,
    /// How many round trips had ended in windows, and had been cut by one, when their length was last judged.
    round_trips: (u64, u64),
}

impl SampledLevel {
    /// The share of the time that the windows take.
    pub const fn share(&self) -> f64 {
        self.schedule.share()
    }
}

impl EbpfSource {
    /// When a window is next to be opened or closed, or a scan to be made.
    pub fn next_window_edge(&self) -> Option<u64> {
        let sampled = self.sampled.as_ref().filter(|_| self.probes.probe_set() == ProbeSet::Sampled)?;
        Some(sampled.schedule.next().0.min(sampled.scan.wakes_at().unwrap_or(u64::MAX)))
    }

    /// Opens or closes a window and scans the status entries, each if it is due.
    pub fn switch_window(&mut self, out: &mut Reporter) {
        if self.probes.probe_set() == ProbeSet::Sampled {
            self.open_or_close_window(out);
            self.scan_for_waits(out);
        }
    }

    fn open_or_close_window(&mut self, out: &mut Reporter) {
        let Some(sampled) = &mut self.sampled else { return };
        let (due, edge) = sampled.schedule.next();
        if monotonic() < due {
            return;
        }
        let cpu = nanos(ClockId::CLOCK_THREAD_CPUTIME_ID);
        let is_open = edge == WindowEdge::Open
            && self
                .probes
                .open_window()
                .inspect_err(|error| tracing::debug!("a window is left out: {error}"))
                .is_ok();
        if is_open {
            let now = monotonic();
            sampled.opened_at = Some(now);
            sampled.schedule.on_opened(now);
        } else {
            self.close_window(out);
        }
        self.control.meter.work.switching += nanos(ClockId::CLOCK_THREAD_CPUTIME_ID) - cpu;
    }

    /// Closes the window if one is open, and plans the next.
    pub(super) fn close_window(&mut self, out: &mut Reporter) {
        let Some(sampled) = &mut self.sampled else { return };
        let now = monotonic();
        if self.probes.probe_set() == ProbeSet::Sampled
            && let Err(error) = self.probes.close_window()
        {
            tracing::warn!("a window stays open: {error}");
        }
        if let Some(opened) = sampled.opened_at.take() {
            out.estimator.on_window(now - opened);
            self.control.meter.work.in_windows += now - opened;
            self.control.meter.work.windows += 1;
        }
        sampled.schedule.on_closed(now);
    }

    /// Closes the window before the probes are suspended, if one is open.
    pub(super) fn interrupt_window(&mut self, out: &mut Reporter) {
        if self.sampled.as_ref().is_some_and(|sampled| sampled.opened_at.is_some()) {
            self.close_window(out);
        }
    }

    /// Moves what is planned on by a time for which the probes were suspended.
    pub(super) fn postpone_sampling(&mut self, nanos: u64) {
        if let Some(sampled) = &mut self.sampled {
            sampled.schedule.postpone(nanos);
            sampled.totals_at += nanos;
            sampled.estimates_at += nanos;
        }
    }

    /// Does what is due in the level, or ends it if the probes have changed. The ring must have been read.
    pub(super) fn run_sampled_level(&mut self, now: u64, out: &mut Reporter) {
        if self.probes.probe_set() != ProbeSet::Sampled {
            return self.end_sampled_level(out);
        }
        let costs = self.control.meter.window_costs(self.control.budget_cpus());
        let round_trips = (self.control.stats().round_trips, self.processes.cut_round_trips);
        let Some(sampled) = &mut self.sampled else { return };
        if now.saturating_sub(sampled.totals_at) < TOTALS_EVERY_NANOS {
            return;
        }
        sampled.totals_at = now;
        let ended = round_trips.0.saturating_sub(sampled.round_trips.0);
        if ended >= MIN_ROUND_TRIPS {
            sampled.schedule.on_cut_share((round_trips.1 - sampled.round_trips.1) as f64 / ended as f64);
            sampled.round_trips = round_trips;
        }
        let share = sampled.share();
        sampled.schedule.fit_to(costs);
        let has_share_changed = (sampled.share() / share).max(share / sampled.share()) > MAX_CHANGE_OF_SHARE;
        for backend in self.processes.backends.values_mut() {
            backend.tracker.report_unclaimed(out);
        }
        let budget = self.control.budget_cpus();
        if std::mem::replace(&mut sampled.budget, budget).total_cmp(&budget).is_ne() {
            // All ticks in an estimate stand for the same time.
            sampled.estimates_at = now;
            out.send_estimates(now, Flush::All);
            if let Err(error) = self.probes.retime_ticks(self.control.tick_nanos()) {
                tracing::warn!("the ticks keep the period that the earlier budget gave them: {error}");
            }
        } else if has_share_changed || now.saturating_sub(sampled.estimates_at) >= ESTIMATES_EVERY_NANOS {
            sampled.estimates_at = now;
            out.send_estimates(now, Flush::Explained);
        }
    }

    /// Begins the level if the probes have changed to it. None of its records may have been read.
    pub(super) fn follow_probes(&mut self, out: &mut Reporter) {
        if self.probes.probe_set() != ProbeSet::Sampled {
            return;
        }
        out.estimator.configure(self.probes.tick_nanos(), self.control.meter.hits.record());
        if self.sampled.is_none() {
            let now = monotonic();
            out.estimator.begin(now);
            self.sampled = Some(SampledLevel {
                schedule: WindowSchedule::new(
                    now,
                    self.control.meter.window_costs(self.control.budget_cpus()),
                ),
                scan: WaitScan::default(),
                opened_at: None,
                budget: self.control.budget_cpus(),
                totals_at: now,
                estimates_at: now,
                round_trips: (self.control.stats().round_trips, self.processes.cut_round_trips),
            });
        }
    }

    /// Reports all that is left of the estimates.
    pub(super) fn end_sampled_level(&mut self, out: &mut Reporter) {
        self.interrupt_window(out);
        if self.sampled.take().is_some() {
            for backend in self.processes.backends.values_mut() {
                backend.tracker.flush_sampling(out);
            }
            out.send_estimates(monotonic(), Flush::All);
        }
    }
}
