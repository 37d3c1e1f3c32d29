//! The plans that one process is running for its present statement, and the sampling of its stack.

use yagpcc_model::{NodeReadings, Wait};
use yagpcc_target::{
    ProcessMemory,
    plan::{
        CopyWatch, Executing, NodeSampler, PlanReader, PlanWatch, Runner, SamplingPace, StackModules,
        UsedBefore,
    },
};
use yagpcc_tracker::ExecutingPlan;

use crate::clock::{MILLISECOND, SECOND};

/// How many processes are sampled at the quick pace, and how many at all. Their rings take 22 MiB.
const MAX_QUICK: usize = 16;
const MAX_SAMPLED: usize = 128;
/// A process goes over to the slow pace after this many samples, which have placed its shares within 3 points.
const QUICK_SAMPLES: usize = 1000;
/// A process is at work if it has used this much CPU time since the last visit.
const MIN_WORK_NANOS: u64 = 2 * MILLISECOND;
/// One that has not been for this long leaves its place to another.
const MAX_IDLE_NANOS: u64 = 5 * SECOND;

pub type Reader<'a> = PlanReader<'a, ProcessMemory>;

/// How many processes are being sampled.
#[derive(Clone, Copy, Default)]
pub struct SamplerCounts {
    quick: usize,
    all: usize,
}

impl SamplerCounts {
    pub fn add(&mut self, pace: Option<SamplingPace>) {
        self.quick += usize::from(pace == Some(SamplingPace::Quick));
        self.all += usize::from(pace.is_some());
    }
}

/// A process as a round has just found it.
#[derive(Clone, Copy)]
pub struct Visit {
    pub now: u64,
    pub cpu: u64,
    /// What it waits for, if it is asleep.
    pub wait: Option<Wait>,
}

/// What is kept beside the watch of a plan.
#[derive(Default)]
pub struct PlanNotes {
    /// When the watch began.
    since: u64,
    description: Option<ExecutingPlan>,
    /// The last figures of the parallel workers that have ended.
    pub ended_workers: NodeReadings,
}

pub struct WatchedProcess {
    pub plans: Vec<PlanWatch>,
    /// One for each of `plans`.
    pub notes: Vec<PlanNotes>,
    pub copy: Option<CopyWatch>,
    /// A worker's figures as last read, which outlast its plan.
    pub last_figures: Option<NodeReadings>,
    sampler: NodeSampler,
    /// Its CPU time at the last visit, or `None` before the first.
    cpu: Option<u64>,
    /// The same at the last search, or 0.
    searched_cpu: u64,
    /// When it was last found at work.
    worked_at: u64,
    /// What the last visit has cost, in nanoseconds.
    pub last_cost: u64,
    /// When it is next to be visited, and next to be searched for plans if it has none.
    pub visit_due: u64,
    pub search_due: u64,
}

impl WatchedProcess {
    pub fn new(pid: i32, visit: Visit) -> Self {
        Self {
            plans: Vec::new(),
            notes: Vec::new(),
            copy: None,
            last_figures: None,
            sampler: NodeSampler::new(pid, visit.now, visit.cpu),
            cpu: None,
            searched_cpu: 0,
            worked_at: 0,
            last_cost: 0,
            visit_due: 0,
            search_due: 0,
        }
    }

    pub fn pace(&self) -> Option<SamplingPace> {
        self.sampler.pace()
    }

    /// Whether it has run since the last visit, without which its memory is as it was.
    pub fn has_run(&self, visit: Visit) -> bool {
        self.cpu != Some(visit.cpu)
    }

    /// Shares out the time since the last visit among the nodes of the plans that it had then.
    pub fn share_time(&mut self, visit: Visit, modules: &mut StackModules) {
        self.sampler.share_cpu(visit.cpu, &mut self.plans, modules);
        if let Some(wait) = visit.wait.filter(|_| !self.plans.is_empty()) {
            self.sampler.share_sleep(wait, visit.now, visit.cpu, &mut self.plans, modules);
        }
    }

    /// Ends a visit, and starts, slows or stops the sampling on CPU.
    pub fn end_visit(&mut self, visit: Visit, counts: &mut SamplerCounts) {
        let before = self.cpu.replace(visit.cpu);
        if visit.wait.is_none()
            || before.is_some_and(|before| visit.cpu.saturating_sub(before) >= MIN_WORK_NANOS)
        {
            self.worked_at = visit.now;
        }
        let is_idle = before.is_some() && visit.now.saturating_sub(self.worked_at) > MAX_IDLE_NANOS;
        let wants_quick = self.sampler.samples < QUICK_SAMPLES;
        let pace = match self.pace() {
            _ if is_idle || self.plans.is_empty() => None,
            Some(SamplingPace::Quick) if wants_quick => Some(SamplingPace::Quick),
            None if wants_quick && counts.quick < MAX_QUICK => Some(SamplingPace::Quick),
            None if counts.all >= MAX_SAMPLED || self.worked_at != visit.now => None,
            _ => Some(SamplingPace::Slow),
        };
        if self.pace().is_none() {
            counts.add(pace);
        }
        self.sampler.set_pace(pace, visit.cpu);
    }

    /// Follows just these plans from now on. `keeps` says whether a watch that began at some time may go on.
    pub fn follow(
        &mut self,
        reader: &Reader,
        plans: Vec<Executing>,
        visit: Visit,
        runner: Runner,
        used: impl Fn(&Executing) -> UsedBefore,
        keeps: impl Fn(&Executing, u64) -> bool,
    ) {
        let mut known: Vec<_> = self.plans.drain(..).zip(self.notes.drain(..)).collect();
        for plan in plans {
            let same =
                known.iter().position(|(watch, notes)| watch.follows(&plan) && keeps(&plan, notes.since));
            let (watch, notes) = if let Some(place) = same {
                known.swap_remove(place)
            } else {
                // The plan was not there at the last search, and what came before that is none of its nodes'.
                let since_search = visit.cpu.saturating_sub(self.searched_cpu);
                let used = |plan: &Executing| {
                    let used = used(plan);
                    UsedBefore { cpu: used.cpu.min(since_search), ..used }
                };
                (
                    PlanWatch::new(reader, plan, runner, used),
                    PlanNotes { since: visit.now, ..PlanNotes::default() },
                )
            };
            self.plans.push(watch);
            self.notes.push(notes);
        }
        self.searched_cpu = visit.cpu;
    }

    /// The description of each of its plans. `describe` is called only until it has given one for that plan.
    pub fn descriptions(
        &mut self,
        describe: impl Fn(&Executing) -> Option<ExecutingPlan>,
    ) -> Vec<ExecutingPlan> {
        for (watch, notes) in
            self.plans.iter().zip(&mut self.notes).filter(|(_, notes)| notes.description.is_none())
        {
            notes.description = describe(watch.plan());
        }
        self.notes.iter().filter_map(|notes| notes.description.clone()).collect()
    }

    /// Reads its plans' nodes again, and lets go of the plans that have ended.
    pub fn refresh(&mut self, reader: &Reader, now: u64) {
        for place in (0..self.plans.len()).rev() {
            if !self.plans[place].refresh(reader, now) {
                self.plans.remove(place);
                self.notes.remove(place);
            }
        }
    }

    /// The figures of its only plan, as those of a process on `segment` that works under `ccnt`.
    pub fn only_figures(&self, ccnt: i32, segment: i32) -> Option<NodeReadings> {
        Some(NodeReadings::of(ccnt, segment, self.plans.first()?.figures()))
    }
}
