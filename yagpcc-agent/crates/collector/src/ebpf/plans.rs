//! Reads the plans of running statements, within a limit on the time that one round of samples spends on it.

use xxhash_rust::xxh3::xxh3_64;
use yagpcc_common::{Process, generator};
use yagpcc_model::{Generator, NodeCounts, sql::Encoding};
use yagpcc_target::{
    ProcessMemory,
    plan::{Executing, PlanReader, Reading},
};
use yagpcc_tracker::{BackendTracker, ExecutingPlan, PlanSample, RootNodeFigures};

use super::{outside::message_address, probed::ProbedServer};
use crate::clock::{MILLISECOND, monotonic, thread_cpu};

/// A round starts no further reading of a kind after this much of it, and whoever is left waits for the next.
/// What a large plan takes beyond this is charged to the rounds that follow.
const MAX_NANOS_PER_ROUND: u64 = 4 * MILLISECOND;
/// An executor is read in one round out of this many, by chance, so that the same ones are not always first.
const ROUNDS_PER_EXECUTOR: u64 = 4;

/// The time that has been spent on the plans of one kind of process, and that no round has yet paid for.
#[derive(Clone, Copy, Default)]
struct ReadingTime {
    nanos: u64,
}

/// [`PlanReader::executing`] or [`PlanReader::instrumented`].
type Method<'a> = fn(&PlanReader<'a, ProcessMemory>, u64) -> Reading;

impl ReadingTime {
    const fn is_used_up(self) -> bool {
        self.nanos >= MAX_NANOS_PER_ROUND
    }

    #[expect(clippy::trivially_copy_pass_by_ref, reason = "the method's reader borrows it for `'a`")]
    fn read<'a>(
        &mut self,
        memory: &'a ProcessMemory,
        encoding: Encoding,
        server: &'a ProbedServer,
        method: Method<'a>,
    ) -> Reading {
        let began = monotonic();
        let reader = PlanReader { memory, layout: &server.target.layout, encoding };
        let reading = server.target.top_context.map(|top| method(&reader, top)).unwrap_or_default();
        self.nanos += monotonic() - began;
        reading
    }
}

/// Decides which processes have their plans read in each round, and reads them.
#[derive(Clone, Copy)]
pub struct PlanSampler {
    /// How many nanoseconds a statement must have run. `None` reads no plans.
    min_age: Option<u64>,
    on_backends: ReadingTime,
    on_executors: ReadingTime,
}

impl PlanSampler {
    pub fn new(min_age: Option<u64>) -> Self {
        Self { min_age, on_backends: ReadingTime::default(), on_executors: ReadingTime::default() }
    }

    /// Allows the next round its time.
    pub fn begin_round(&mut self) {
        for time in [&mut self.on_backends, &mut self.on_executors] {
            time.nanos = time.nanos.saturating_sub(MAX_NANOS_PER_ROUND);
        }
    }

    fn is_old_enough(&self, running_since: u64) -> bool {
        self.min_age.is_some_and(|min_age| monotonic().saturating_sub(running_since) >= min_age)
    }

    /// Reads a backend's plans if they are due. `None` too if its message changed meanwhile.
    pub fn sample_backend(
        &mut self,
        pid: i32,
        workers: &[i32],
        tracker: &BackendTracker,
        running_since: u64,
        server: &ProbedServer,
    ) -> Option<PlanSample> {
        let began = monotonic();
        if began < tracker.plans_due() || self.on_backends.is_used_up() || !self.is_old_enough(running_since)
        {
            return None;
        }
        let cpu_before = thread_cpu();
        let text_address = message_address(pid, server);
        let Reading { plans, is_too_large } =
            self.on_backends.read(&ProcessMemory(pid), tracker.encoding(), server, PlanReader::executing);
        let mut worker_counts = NodeCounts::default();
        if plans.iter().any(|plan| plan.tree.root().is_some()) {
            for &worker in workers {
                let theirs = self
                    .on_backends
                    .read(&ProcessMemory(worker), tracker.encoding(), server, PlanReader::instrumented)
                    .plans;
                worker_counts.add(&outermost_counts(worker, &theirs, 0, server).unwrap_or_default());
            }
        }
        if message_address(pid, server) != text_address {
            return None;
        }
        Some(PlanSample {
            began,
            took: thread_cpu().saturating_sub(cpu_before),
            is_too_large,
            text_address,
            executing: plans.into_iter().map(|plan| print(plan, pid, server)).collect(),
            worker_counts,
        })
    }

    /// Reads what an executor's nodes have counted, which is nothing if its plan is not instrumented. `None`
    /// if no plan was read.
    pub fn sample_executor(
        &mut self,
        pid: i32,
        entry: &Process,
        server: &ProbedServer,
    ) -> Option<NodeCounts> {
        let is_drawn = xxh3_64(&monotonic().to_ne_bytes()).is_multiple_of(ROUNDS_PER_EXECUTOR);
        if !is_drawn || self.on_executors.is_used_up() || !self.is_old_enough(entry.received_at) {
            return None;
        }
        let plans = self
            .on_executors
            .read(&ProcessMemory(pid), Encoding::default(), server, PlanReader::instrumented)
            .plans;
        outermost_counts(pid, &plans, entry.ccnt, server)
    }
}

/// What made a plan that the process is executing. `None` on PostgreSQL.
fn generator_of(plan: &Executing, pid: i32, server: &ProbedServer) -> Option<Generator> {
    let greenplum = &server.target.server.greenplum;
    greenplum.is_present().then(|| match greenplum.generator(&ProcessMemory(pid), plan.planned) {
        generator::GPORCA => Generator::Optimizer,
        generator::FALLBACK => Generator::Fallback,
        _ => Generator::Planner,
    })
}

/// Puts a plan in the form that the tracker knows.
fn print(plan: Executing, pid: i32, server: &ProbedServer) -> ExecutingPlan {
    let generator = generator_of(&plan, pid, server);
    let (text, template, line_nodes) = plan.tree.print();
    let (sql, is_sql_cut) = plan.text;
    let root = plan.tree.root().map(|root| RootNodeFigures {
        rows: root.counted().rows,
        finished_loops: root.loops,
        loop_rows: root.present_rows,
        loop_startup: root.present_first_row,
        finished_startup: root.first_rows,
    });
    ExecutingPlan {
        query_desc: plan.query_desc,
        text_address: plan.source,
        sql,
        is_sql_cut,
        is_portal: plan.is_portal,
        is_parallel: plan.tree.is_parallel,
        generator,
        text,
        template,
        line_nodes,
        counts: plan.tree.counts(0),
        root,
    }
}

/// The counts of the plan that the process was sent, and not of one in a function that it calls.
fn outermost_counts(pid: i32, plans: &[Executing], ccnt: i32, server: &ProbedServer) -> Option<NodeCounts> {
    let message = message_address(pid, server);
    let sent = plans.iter().find(|plan| Some(plan.source) == message);
    Some(sent.or_else(|| plans.iter().rfind(|plan| plan.is_portal))?.tree.counts(ccnt))
}
