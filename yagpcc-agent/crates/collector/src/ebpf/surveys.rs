//! Which processes have their plans read in a round of samples.

use yagpcc_common::Process;
use yagpcc_model::{NodeCounts, sql::Encoding};
use yagpcc_target::{
    ProcessMemory,
    plan::{Executing, Reader},
};
use yagpcc_tracker::{Backend, Survey, output::monotonic};

use super::Probed;

/// A round starts no further reading of a kind after this much of it, and whoever is left waits for the next.
const NANOS_PER_ROUND: u64 = 4_000_000;
const BACKENDS: usize = 0;
const EXECUTORS: usize = 1;
/// An executor is read in one round out of this many, by chance, so that the same ones are not always first.
const ROUNDS_PER_EXECUTOR: u64 = 4;

pub struct Surveyor {
    /// How long a statement must have run; `None` reads no plans.
    after: Option<u64>,
    /// On backends, and on executors.
    spent: [u64; 2],
}

impl Surveyor {
    pub const fn new(after: Option<u64>) -> Self {
        Self { after, spent: [0; 2] }
    }

    fn has_turn(&self, kind: usize, running_since: u64) -> bool {
        self.spent[kind] < NANOS_PER_ROUND
            && self.after.is_some_and(|after| monotonic().saturating_sub(running_since) >= after)
    }

    fn read(
        &mut self,
        kind: usize,
        pid: i32,
        encoding: Encoding,
        Probed { target, .. }: &Probed,
    ) -> Vec<Executing> {
        let (began, reader) =
            (monotonic(), Reader { memory: &ProcessMemory(pid), layout: &target.layout, encoding });
        let found = target.top_context.map(|top| reader.executing(top)).unwrap_or_default();
        self.spent[kind] += monotonic() - began;
        found
    }

    pub fn backend(
        &mut self,
        pid: i32,
        workers: &[i32],
        backend: &Backend,
        since: u64,
        probed: &Probed,
    ) -> Option<Survey> {
        let (began, source) =
            (monotonic(), || ProcessMemory(pid).follow(probed.target.server.debug_query_string, 0));
        if began < backend.plans_due() || !self.has_turn(BACKENDS, since) {
            return None;
        }
        let mut survey = Survey {
            began,
            source: source(),
            executing: self.read(BACKENDS, pid, backend.encoding(), probed),
            workers: NodeCounts::default(),
        };
        if survey.executing.iter().any(|it| it.tree.root().is_some()) {
            for &worker in workers {
                let theirs = self.read(BACKENDS, worker, backend.encoding(), probed);
                survey.workers.add(&outermost_counts(worker, &theirs, 0, probed).unwrap_or_default());
            }
        }
        (source() == survey.source).then_some(survey)
    }

    /// Empty if its plan is not instrumented, and `None` if none was read.
    pub fn executor(&mut self, pid: i32, entry: &Process, probed: &Probed) -> Option<NodeCounts> {
        let is_drawn =
            xxhash_rust::xxh3::xxh3_64(&monotonic().to_ne_bytes()).is_multiple_of(ROUNDS_PER_EXECUTOR);
        let found = (is_drawn && self.has_turn(EXECUTORS, entry.received_at))
            .then(|| self.read(EXECUTORS, pid, Encoding::default(), probed))?;
        outermost_counts(pid, &found, entry.ccnt, probed)
    }
}

/// Those of the plan that the process was sent, and not of one in a function that it calls.
fn outermost_counts(pid: i32, found: &[Executing], ccnt: i32, probed: &Probed) -> Option<NodeCounts> {
    let source = ProcessMemory(pid).follow(probed.target.server.debug_query_string, 0);
    let own = found
        .iter()
        .find(|it| Some(it.source) == source)
        .or_else(|| found.iter().rfind(|it| it.is_portal))?;
    Some(own.tree.counts(ccnt))
}
