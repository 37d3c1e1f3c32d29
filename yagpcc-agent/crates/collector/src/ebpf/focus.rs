//! Uprobes for single processes, which give a slow statement full detail while the host is too busy for uprobes
//! on every statement.
//!
//! Attaching a uprobe and removing it each take a kernel thread's time and a grace period, so both are done on
//! threads of their own, a few at a time, and within a share of the budget.

use std::{
    io,
    os::fd::{AsRawFd, OwnedFd},
    sync::Arc,
    thread::{self, JoinHandle},
};

use aya::maps::MapData;
use foldhash::HashMap;
use nix::time::ClockId;
use perf_event::Counter;
use yagpcc_common::{Probe, ProbeSet, Process};
use yagpcc_target::Binary;

use super::{
    governor::Allowance,
    hooks::{FOCUS_PROGRAMS, HookGroup, hook_of},
    own_uprobe,
    probes::Probes,
};
use crate::clock::{SECOND, nanos};

/// No further uprobes are attached while this many threads are attaching or removing some.
const MAX_THREADS: usize = 4;
/// Attaching and removing may take this share of the budget, saved up for this long.
const BUDGET_SHARE: f64 = 0.15;
const BURST_NANOS: f64 = 30e9;
/// A shape whose nested statements have been too many to follow is not tried again for this long.
const TOO_HOT_FOR_NANOS: u64 = 600 * SECOND;
const MAX_TOO_HOT: usize = 1000;

/// The uprobes of a process that come and go together.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum FocusKind {
    /// The statement's exact end and its rows, which `sampled` would not see.
    End,
    /// The final counters of a Greenplum process's interconnect.
    Teardown,
    Nested,
}

impl FocusKind {
    fn has(self, probe: Probe) -> bool {
        match self {
            Self::End => probe == Probe::Activity,
            Self::Teardown => probe == Probe::Teardown,
            Self::Nested => hook_of(probe).group == HookGroup::Detail(ProbeSet::Nested),
        }
    }
}

/// Uprobes that a process should have now.
pub struct FocusRequest<'a> {
    pub pid: i32,
    pub kind: FocusKind,
    /// When its statement began, which tells that from the next.
    pub began: u64,
    pub binary: &'a Arc<Binary>,
}

/// The events, and the CPU nanoseconds that attaching them took. Closing an event removes its uprobe.
type Attached = (Vec<Counter>, u64);

enum Attachment {
    Pending(JoinHandle<Attached>),
    Done(Vec<Counter>),
}

pub struct Focus {
    /// The processes in which the programs act.
    map: aya::maps::HashMap<MapData, u32, u8>,
    programs: Arc<Vec<(Probe, OwnedFd)>>,
    /// Each with when the statement began that it is for.
    attachments: HashMap<(i32, FocusKind), (Attachment, u64)>,
    /// Threads that return the CPU nanoseconds which they have used.
    removals: Vec<JoinHandle<u64>>,
    allowance: Allowance,
    reviewed_at: u64,
    /// Until when each shape gets no uprobes on its nested statements.
    too_hot: HashMap<u64, u64>,
}

fn attach(
    pid: i32,
    kind: FocusKind,
    binary: &Binary,
    programs: &[(Probe, OwnedFd)],
) -> io::Result<Vec<Counter>> {
    let mut events = Vec::new();
    // A statement's start is reported only once its end would be.
    for (probe, program) in
        programs.iter().rev().filter(|(probe, _)| kind.has(*probe) && hook_of(*probe).applies_to(binary))
    {
        for site in binary.sites(*probe) {
            let mut event = own_uprobe::open(&binary.file_of(*probe).path(), site.offset, pid)?;
            event.set_bpf(program.as_raw_fd())?;
            event.enable()?;
            events.push(event);
        }
    }
    events.reverse();
    Ok(events)
}

fn loaded_programs(probes: &Probes) -> Arc<Vec<(Probe, OwnedFd)>> {
    let mut programs: Vec<_> =
        FOCUS_PROGRAMS.iter().filter_map(|&(probe, name)| Some((probe, probes.program(name)?))).collect();
    programs.sort_by_key(|(probe, _)| !matches!(probe, Probe::NestedStart | Probe::NestedUtility));
    Arc::new(programs)
}

impl Focus {
    /// `budget` is in CPUs.
    pub fn new(map: aya::maps::HashMap<MapData, u32, u8>, probes: &Probes, budget: f64, now: u64) -> Self {
        Self {
            map,
            programs: loaded_programs(probes),
            attachments: HashMap::default(),
            removals: Vec::new(),
            allowance: Allowance::new(BUDGET_SHARE * budget, BURST_NANOS),
            reviewed_at: now,
            too_hot: HashMap::default(),
        }
    }

    /// Takes the programs anew, since a change of level may have loaded them only now.
    pub fn set_programs(&mut self, probes: &Probes) {
        self.programs = loaded_programs(probes);
    }

    pub fn set_budget(&mut self, budget: f64) {
        self.allowance = Allowance::new(BUDGET_SHARE * budget, BURST_NANOS);
    }

    pub fn is_empty(&self) -> bool {
        self.attachments.is_empty() && self.removals.is_empty()
    }

    pub fn has(&self, pid: i32, kind: FocusKind) -> bool {
        self.attachments.contains_key(&(pid, kind))
    }

    pub fn is_too_hot(&self, shape: u64, now: u64) -> bool {
        self.too_hot.get(&shape).is_some_and(|&until| now < until)
    }

    /// Has the statements of a shape go without uprobes on their nested ones.
    pub fn mark_too_hot(&mut self, shape: u64, now: u64) {
        if self.too_hot.len() >= MAX_TOO_HOT {
            self.too_hot.clear();
        }
        self.too_hot.insert(shape, now + TOO_HOT_FOR_NANOS);
    }

    /// Removes the uprobes that are not wanted any more, and attaches those of the first requests that it can
    /// afford. Returns the processes that have lost their uprobes on nested statements.
    pub fn review(&mut self, wanted: &[FocusRequest], now: u64) -> Vec<i32> {
        let spent = self.collect_threads();
        let elapsed = now.saturating_sub(std::mem::replace(&mut self.reviewed_at, now));
        let can_afford = self.allowance.spend(spent as f64, elapsed as f64) && self.allowance.has_savings();

        let by_key: HashMap<_, _> =
            wanted.iter().map(|request| ((request.pid, request.kind), request.began)).collect();
        let unwanted: Vec<_> = self.attachments.extract_if(|key, _| !by_key.contains_key(key)).collect();
        let mut without_nested = Vec::new();
        for ((pid, kind), (attachment, _)) in unwanted {
            self.remove(pid, attachment);
            without_nested.extend((kind == FocusKind::Nested).then_some(pid));
        }
        for request in wanted {
            let is_new = match self.attachments.get_mut(&(request.pid, request.kind)) {
                // The session may have gone on to another slow statement.
                Some((_, began)) => std::mem::replace(began, request.began) != request.began,
                None => can_afford && self.start_attaching(request),
            };
            if !is_new {
                continue;
            }
            // If that fails, the statement is followed as one that has no uprobes.
            let _ = self.map.insert(request.pid.cast_unsigned(), 1, 0);
        }
        without_nested
    }

    /// Takes the results of the threads that are done, and returns the CPU nanoseconds that they have used.
    fn collect_threads(&mut self) -> u64 {
        let done = self.removals.extract_if(.., |thread| thread.is_finished());
        let mut spent: u64 = done.filter_map(|thread| thread.join().ok()).sum();
        for (attachment, _) in self.attachments.values_mut() {
            if matches!(attachment, Attachment::Pending(thread) if thread.is_finished())
                && let Attachment::Pending(thread) =
                    std::mem::replace(attachment, Attachment::Done(Vec::new()))
                && let Ok((events, cpu)) = thread.join()
            {
                *attachment = Attachment::Done(events);
                spent += cpu;
            }
        }
        spent
    }

    fn start_attaching(&mut self, request: &FocusRequest) -> bool {
        let pending =
            self.attachments.values().filter(|(attachment, _)| matches!(attachment, Attachment::Pending(_)));
        if pending.count() + self.removals.len() >= MAX_THREADS
            || self.attachments.len() >= Process::MAX_FOCUSED as usize
        {
            return false;
        }
        let &FocusRequest { pid, kind, began, .. } = request;
        let (binary, programs) = (Arc::clone(request.binary), Arc::clone(&self.programs));
        let run = move || {
            let events = attach(pid, kind, &binary, &programs).unwrap_or_else(|error| {
                tracing::debug!("process {pid} gets no uprobes of its own: {error}");
                Vec::new()
            });
            (events, nanos(ClockId::CLOCK_THREAD_CPUTIME_ID))
        };
        let Ok(thread) = thread::Builder::new().name("focus".into()).spawn(run) else { return false };
        self.attachments.insert((pid, kind), (Attachment::Pending(thread), began));
        true
    }

    fn remove(&mut self, pid: i32, attachment: Attachment) {
        if !self.attachments.keys().any(|&(other, _)| other == pid) {
            // Its program may have taken the entry out already.
            let _ = self.map.remove(&pid.cast_unsigned());
        }
        let run = move || {
            let (events, attaching) = match attachment {
                Attachment::Pending(thread) => thread.join().unwrap_or_default(),
                Attachment::Done(events) => (events, 0),
            };
            drop(events);
            attaching + nanos(ClockId::CLOCK_THREAD_CPUTIME_ID)
        };
        // If no thread can be had, the events are closed here with the closure.
        self.removals.extend(thread::Builder::new().name("focus".into()).spawn(run));
    }
}
