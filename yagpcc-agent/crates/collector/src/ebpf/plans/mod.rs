//! Reads the plans of statements that have run for a while, and follows their nodes, within a share of the budget.
//!
//! A *search* finds and walks a process's plans, which is seldom needed. A *visit* reads the state of the nodes that
//! are known, and shares out the time that has been sampled. It is made in every round if the budget allows.

mod allowance;
mod process;

use foldhash::HashMap;
use yagpcc_common::{Process, generator};
use yagpcc_model::{Generator, NodeReadings, Wait, plan::NodeFigures, sql::Encoding};
use yagpcc_target::{
    ProcessMemory,
    plan::{CopyWatch, Executing, Instruments, PlanReader, Reading, Runner, StackModules, UsedBefore},
};
use yagpcc_tracker::{
    BackendTracker, CounterSnapshot, ExecutingPlan, ExecutorTracker, PlanFigures, PlanSample,
    RootNodeFigures, WorkDone,
};

use self::{
    allowance::Allowance,
    process::{Reader, SamplerCounts, Visit, WatchedProcess},
};
use super::{
    outside::{message_address, read_usage},
    probed::ProbedServer,
    processes::TrackedProcesses,
};
use crate::{
    clock::{MILLISECOND, SECOND, monotonic, thread_cpu},
    procfs::counters::cpu_time,
};

/// A search is repeated this many times less often than a visit that costs as much.
const SEARCH_RARITY: u64 = 3;
/// How soon an executor or a worker is searched again if it had no plan.
const SEARCH_AGAIN_NANOS: u64 = 900 * MILLISECOND;
/// The unwinding tables are let go of when nothing has been watched for this long.
const KEEP_MODULES_NANOS: u64 = 60 * SECOND;
/// The segment that a backend's and its workers' figures are of.
const COORDINATOR: i32 = -1;

/// A process, and what it waits for if it is asleep.
pub type PidAndWait = (i32, Option<Wait>);

/// A client's backend that is running a statement.
pub struct RunningBackend<'a> {
    pub pid: i32,
    pub wait: Option<Wait>,
    pub workers: &'a [PidAndWait],
    pub tracker: &'a BackendTracker,
    pub snapshot: &'a CounterSnapshot,
    /// The monotonic time at which its statement began.
    pub began: u64,
    pub status_entry: u64,
}

struct WatchedBackend {
    process: WatchedProcess,
    workers: HashMap<i32, WatchedProcess>,
}

struct WatchedExecutor {
    process: WatchedProcess,
    /// When its message was received.
    received: u64,
}

/// What all watches share.
#[derive(Default)]
struct Shared {
    allowance: Allowance,
    modules: StackModules,
    samplers: SamplerCounts,
    /// How many processes are watched.
    processes: usize,
}

/// Decides which processes have their plans read in each round, and reads them.
#[derive(Default)]
pub struct PlanSampler {
    /// How many nanoseconds a statement must have run. `None` reads no plans.
    min_age: Option<u64>,
    backends: HashMap<i32, WatchedBackend>,
    executors: HashMap<i32, WatchedExecutor>,
    shared: Shared,
    /// When something was last watched.
    used_at: Option<u64>,
}

fn reader<'a>(memory: &'a ProcessMemory, encoding: Encoding, server: &'a ProbedServer) -> Option<Reader<'a>> {
    Some(PlanReader {
        memory,
        layout: &server.target.layout,
        encoding,
        top_context: server.target.top_context?,
    })
}

/// What a process has used for its statement. Its blocks are read again, since it has run on after `snapshot`.
fn used_before(
    pid: i32,
    server: &ProbedServer,
    mut snapshot: CounterSnapshot,
    own_work: impl FnOnce(&CounterSnapshot) -> Option<WorkDone>,
) -> UsedBefore {
    let work = read_usage(pid, server, &mut snapshot).and_then(|()| own_work(&snapshot));
    work.map_or_else(UsedBefore::default, |WorkDone { blocks, cpu }| UsedBefore { blocks: Some(blocks), cpu })
}

fn visit_of((pid, wait): PidAndWait) -> Option<Visit> {
    Some(Visit { now: monotonic(), cpu: cpu_time(pid)?, wait })
}

impl Shared {
    /// Runs `work`, charges it to the allowance, and returns its result with its nanoseconds.
    fn metered<T>(&mut self, work: impl FnOnce(&mut Self) -> T) -> (T, u64) {
        let before = thread_cpu();
        let result = work(self);
        let cost = thread_cpu().saturating_sub(before);
        self.allowance.spend(cost);
        (result, cost)
    }

    /// Visits a process. `search` runs once the time so far has been shared out, and says whether it has searched.
    fn visit(
        &mut self,
        process: &mut WatchedProcess,
        visit: Visit,
        reader: &Reader,
        is_shared: bool,
        search: impl FnOnce(&mut Self, &mut WatchedProcess) -> bool,
    ) {
        let ((), sharing) = self.metered(|shared| process.share_time(visit, &mut shared.modules));
        let has_searched = search(self, process);
        let ((), reading) = self.metered(|shared| {
            // Workers move a scan that their sleeping leader has the position of.
            if has_searched || is_shared || process.has_run(visit) {
                process.refresh(reader, monotonic());
            } else {
                process.plans.iter_mut().for_each(|plan| plan.on_standstill(visit.now));
            }
            process.end_visit(visit, &mut shared.samplers);
        });
        // One dear visit, as the first to read a library's tables is, says nothing of the next.
        let usual = (sharing + reading).min(std::mem::replace(&mut process.last_cost, sharing + reading));
        process.visit_due = visit.now + self.allowance.pause_after(usual, self.processes);
    }

    /// Visits an executor or a worker, which has one plan that matters: the one that it was sent.
    fn visit_helper(
        &mut self,
        process: &mut WatchedProcess,
        visit: Visit,
        reader: &Reader,
        server: &ProbedServer,
        runner: Runner,
        used: impl Fn() -> UsedBefore,
    ) {
        self.visit(process, visit, reader, false, |shared, process| {
            if !process.plans.is_empty() || visit.now < process.search_due || !process.has_run(visit) {
                return false;
            }
            let ((), cost) = shared.metered(|_| {
                let mut plans = reader.executing().plans;
                let message = message_address(reader.memory.0, server);
                let sent = plans.iter().position(|plan| Some(plan.addresses.source) == message);
                let sent = sent.or_else(|| plans.iter().rposition(|plan| plan.is_portal));
                let sent = sent.map(|place| plans.swap_remove(place));
                process.follow(reader, sent.into_iter().collect(), visit, runner, |_| used(), |_, _| false);
            });
            process.search_due = visit.now + SEARCH_AGAIN_NANOS.max(shared.search_pause(cost));
            true
        });
    }

    fn search_pause(&self, cost: u64) -> u64 {
        self.allowance.pause_after(cost * SEARCH_RARITY, self.processes)
    }

    /// Searches a backend, and has its watch follow what is found. `None` if its message changed meanwhile.
    fn search_backend(
        &mut self,
        process: &mut WatchedProcess,
        visit: Visit,
        backend: &RunningBackend,
        reader: &Reader,
        server: &ProbedServer,
    ) -> Option<PlanSample> {
        let began = monotonic();
        let message = message_address(backend.pid, server);
        let ((executing, is_too_large, text_address), cost) = self.metered(|_| {
            let Reading { plans, copy, is_too_large } = reader.executing();
            let text_address = message.map(|message| reader.source_of(&plans, message));
            let is_own = |plan: &Executing| Some(plan.addresses.source) == text_address;
            let copy = copy.filter(|_| !plans.iter().any(is_own));
            if process.copy.as_ref().map(|watch| watch.context) != copy {
                process.copy = copy.and_then(|context| CopyWatch::new(reader, context, backend.status_entry));
            }

            let used = |plan: &Executing| {
                // The work of a nested statement cannot be told from that of the steps before it.
                let used = used_before(backend.pid, server, *backend.snapshot, |now| {
                    backend.tracker.own_work(now).filter(|_| plan.is_portal || is_own(plan))
                });
                // Nearly all of a coordinator's early CPU time is for planning.
                if plan.is_distributed() { UsedBefore { cpu: 0, ..used } } else { used }
            };
            let keeps = |plan: &Executing, since| {
                backend
                    .tracker
                    .step_began(plan.addresses.query_desc)
                    .is_none_or(|step_began| step_began <= since)
            };
            process.follow(reader, plans, visit, Runner::Session, used, keeps);
            let mut executing = process.descriptions(|plan| describe(plan, reader, server));
            executing.extend(process.copy.as_ref().map(|copy| describe_copy(copy, text_address)));
            (executing, is_too_large, text_address)
        });
        let min_pause = self.search_pause(cost);
        (message_address(backend.pid, server) == message).then_some(PlanSample {
            began,
            min_pause,
            is_too_large,
            text_address,
            executing,
        })
    }

    /// Visits a backend's workers, and returns the figures of those that are running.
    fn visit_workers(
        &mut self,
        watched: &mut WatchedBackend,
        workers: &[PidAndWait],
        server: &ProbedServer,
    ) -> NodeReadings {
        let leader = &mut watched.process;
        let parallel = leader.plans.iter().position(|watch| watch.plan().is_parallel());
        let has_ended = |pid: &i32, worker: &mut WatchedProcess| {
            workers.iter().all(|(running, _)| running != pid)
                || (worker.plans.is_empty() && worker.last_figures.is_some())
        };
        for (_, worker) in watched.workers.extract_if(has_ended) {
            if let Some((place, figures)) = parallel.zip(worker.last_figures) {
                leader.notes[place].ended_workers.add(&figures.ended());
            }
        }
        let mut running = NodeReadings::default();
        for &(pid, wait) in workers.iter().filter(|_| parallel.is_some()) {
            let memory = ProcessMemory(pid);
            let Some((visit, reader)) =
                visit_of((pid, wait)).zip(reader(&memory, Encoding::default(), server))
            else {
                continue;
            };
            let worker = watched.workers.entry(pid).or_insert_with(|| WatchedProcess::new(pid, visit));
            self.visit_helper(worker, visit, &reader, server, Runner::Worker, || UsedBefore {
                blocks: None,
                cpu: visit.cpu,
            });
            worker.last_figures = worker.only_figures(0, COORDINATOR).or(worker.last_figures.take());
        }
        for figures in watched.workers.values().filter_map(|worker| worker.last_figures.as_ref()) {
            running.add(figures);
        }
        running
    }
}

impl PlanSampler {
    pub fn new(min_age: Option<u64>) -> Self {
        Self { min_age, ..Self::default() }
    }

    fn watched(&self) -> impl Iterator<Item = &WatchedProcess> {
        let backends =
            self.backends.values().flat_map(|backend| backend.workers.values().chain([&backend.process]));
        backends.chain(self.executors.values().map(|executor| &executor.process))
    }

    /// Allows the next round its time, out of a budget of that many CPUs.
    pub fn begin_round(&mut self, budget_cpus: f64) {
        self.shared.allowance.begin_round(monotonic(), budget_cpus);
        let mut samplers = SamplerCounts::default();
        self.watched().for_each(|process| samplers.add(process.pace()));
        self.shared.samplers = samplers;
        self.shared.processes = self.watched().count();
    }

    /// The nanoseconds of CPU time that plans have taken in this round.
    pub const fn spent_in_round(&self) -> u64 {
        self.shared.allowance.spent_in_round
    }

    /// Lets go of the processes whose statements have ended, so that the next ones run unsampled.
    pub fn end_round(&mut self, processes: &TrackedProcesses) {
        self.backends.retain(|pid, _| {
            processes.backends.get(pid).is_some_and(|backend| backend.tracker.plans_due() != 0)
        });
        self.executors.retain(|pid, watched| {
            processes
                .executors
                .get(pid)
                .is_some_and(|executor| executor.tracker.running_since() == Some(watched.received))
        });
        let now = monotonic();
        if !self.backends.is_empty() || !self.executors.is_empty() {
            self.used_at = Some(now);
        } else if self.used_at.take_if(|&mut at| now - at > KEEP_MODULES_NANOS).is_some() {
            self.shared.modules = StackModules::default();
        }
    }

    /// Whether a statement that began at that time may have its plan read for the first time.
    fn admits(&self, began: u64) -> bool {
        let age = monotonic().saturating_sub(began);
        self.min_age.is_some_and(|min_age| age >= min_age) && self.shared.allowance.admits(age)
    }

    pub fn is_first_reading_due(&self, pid: i32, began: u64) -> bool {
        !self.backends.contains_key(&pid) && self.admits(began)
    }

    /// Reads what is due of a backend's plans: the plans themselves, and the figures of their nodes.
    pub fn sample_backend(
        &mut self,
        backend: &RunningBackend,
        server: &ProbedServer,
    ) -> Option<(Option<PlanSample>, Vec<PlanFigures>)> {
        let pid = backend.pid;
        let due = backend.tracker.plans_due();
        if due == 0 {
            self.backends.remove(&pid);
        }
        let is_due = match self.backends.get(&pid) {
            Some(watched) => {
                monotonic() >= watched.process.visit_due.min(due) && self.shared.allowance.has_any()
            }
            None => self.admits(backend.began),
        };
        let memory = ProcessMemory(pid);
        let reader = reader(&memory, backend.tracker.encoding(), server).filter(|_| is_due)?;
        let visit = visit_of((pid, backend.wait))?;
        let is_new = !self.backends.contains_key(&pid);
        let new = || WatchedBackend { process: WatchedProcess::new(pid, visit), workers: HashMap::default() };
        let watched = self.backends.entry(pid).or_insert_with(new);

        let mut sample = None;
        let has_workers = !backend.workers.is_empty();
        self.shared.visit(&mut watched.process, visit, &reader, has_workers, |shared, process| {
            let is_due = is_new || visit.now >= due;
            if is_due {
                sample = shared.search_backend(process, visit, backend, &reader, server);
            }
            is_due
        });
        let running_workers = self.shared.visit_workers(watched, backend.workers, server);
        let (copy, _) = self.shared.metered(|_| {
            let copy = watched.process.copy.as_mut()?;
            let nodes = NodeReadings::of(0, COORDINATOR, [(0, copy.refresh(&reader, monotonic())?)]);
            Some(PlanFigures { query_desc: copy.context, nodes, root: None })
        });
        Some((sample, backend_figures(&watched.process, running_workers).chain(copy).collect()))
    }

    /// Reads the figures of an executor's nodes, if they are due.
    pub fn sample_executor(
        &mut self,
        (pid, wait): PidAndWait,
        entry: &Process,
        tracker: &ExecutorTracker,
        snapshot: &CounterSnapshot,
        server: &ProbedServer,
    ) -> Option<NodeReadings> {
        let received = entry.received_at;
        if self.executors.get(&pid).is_some_and(|watched| watched.received != received) {
            self.executors.remove(&pid);
        }
        let is_due = match self.executors.get(&pid) {
            Some(watched) => monotonic() >= watched.process.visit_due && self.shared.allowance.has_any(),
            None => self.admits(received),
        };
        let memory = ProcessMemory(pid);
        let reader = reader(&memory, Encoding::default(), server).filter(|_| is_due)?;
        let visit = visit_of((pid, wait))?;
        let new = || WatchedExecutor { process: WatchedProcess::new(pid, visit), received };
        let process = &mut self.executors.entry(pid).or_insert_with(new).process;
        self.shared.visit_helper(process, visit, &reader, server, Runner::Session, || {
            used_before(pid, server, *snapshot, |now| tracker.own_work(now))
        });
        process.only_figures(entry.ccnt, tracker.segment_index())
    }
}

/// The figures of each of a backend's plans. The workers are those of its newest parallel one.
fn backend_figures(
    process: &WatchedProcess,
    running_workers: NodeReadings,
) -> impl Iterator<Item = PlanFigures> {
    let mut running_workers = Some(running_workers);
    process.plans.iter().zip(&process.notes).map(move |(watch, notes)| {
        let mut nodes = NodeReadings::of(0, COORDINATOR, watch.figures());
        if watch.has_workers_counts {
            nodes.add(&notes.ended_workers.changed(NodeFigures::forget_rows));
        } else {
            nodes.add(&notes.ended_workers);
        }
        nodes.add(&running_workers.take_if(|_| watch.plan().is_parallel()).unwrap_or_default());
        PlanFigures {
            query_desc: watch.plan().addresses.query_desc,
            nodes,
            root: watch.root.map(root_figures),
        }
    })
}

const fn root_figures(root: Instruments) -> RootNodeFigures {
    RootNodeFigures {
        rows: root.all_rows(),
        finished_loops: root.loops,
        loop_rows: root.present_rows,
        loop_startup: root.present_first_row,
        finished_startup: root.first_rows,
    }
}

/// What made a plan that the process is executing. `None` on PostgreSQL.
fn generator_of(plan: &Executing, reader: &Reader, server: &ProbedServer) -> Option<Generator> {
    let greenplum = &server.target.server.greenplum;
    greenplum.is_present().then(|| match greenplum.generator(reader.memory, plan.addresses.planned) {
        generator::GPORCA => Generator::Optimizer,
        generator::FALLBACK => Generator::Fallback,
        _ => Generator::Planner,
    })
}

/// Reads a plan's details, and puts it in the form that the tracker knows. `None` if it has ended meanwhile.
fn describe(plan: &Executing, reader: &Reader, server: &ProbedServer) -> Option<ExecutingPlan> {
    let (sql, is_sql_cut) = plan.text.clone();
    Some(ExecutingPlan {
        query_desc: plan.addresses.query_desc,
        text_address: plan.addresses.source,
        sql,
        is_sql_cut,
        is_portal: plan.is_portal,
        generator: generator_of(plan, reader, server),
        template: plan.template(),
        tree: reader.describe(plan)?,
    })
}

fn describe_copy(copy: &CopyWatch, text_address: Option<u64>) -> ExecutingPlan {
    ExecutingPlan {
        query_desc: copy.context,
        text_address: text_address.unwrap_or_default(),
        is_portal: true,
        tree: copy.tree(),
        ..ExecutingPlan::default()
    }
}
