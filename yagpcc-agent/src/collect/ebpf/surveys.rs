//! Which processes have their plans read in a round of samples.

use yagpcc_common::Process;

use super::Probed;
use crate::{
    collect::{
        output::monotonic,
        tracker::{Backend, Survey},
    },
    inspect::plan::{Executing, Reader},
    model::{NodeCounts, sql::Encoding},
    target::ProcessMemory,
};

/// A round starts no further reading after this much of it, and whoever is left waits for the next.
const NANOS_PER_ROUND: u64 = 4_000_000;

pub struct Surveyor {
    /// How long a statement must have run; `None` reads no plans.
    after: Option<u64>,
    spent: u64,
}

impl Surveyor {
    pub const fn new(after: Option<u64>) -> Self {
        Self { after, spent: 0 }
    }

    fn has_turn(&self, running_since: u64) -> bool {
        self.spent < NANOS_PER_ROUND
            && self.after.is_some_and(|after| monotonic().saturating_sub(running_since) >= after)
    }

    fn read(&mut self, pid: i32, encoding: Encoding, Probed { target, .. }: &Probed) -> Vec<Executing> {
        let (began, reader) =
            (monotonic(), Reader { memory: &ProcessMemory(pid), layout: &target.layout, encoding });
        let found = target.top_context.map(|top| reader.executing(top)).unwrap_or_default();
        self.spent += monotonic() - began;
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
        if began < backend.plans_due() || !self.has_turn(since) {
            return None;
        }
        let mut survey = Survey {
            began,
            source: source(),
            executing: self.read(pid, backend.encoding(), probed),
            workers: NodeCounts::default(),
        };
        if survey.executing.iter().any(|it| it.tree.root().is_some()) {
            for &worker in workers {
                let theirs = self.read(worker, backend.encoding(), probed);
                survey.workers.add(&outermost_counts(worker, &theirs, 0, probed).unwrap_or_default());
            }
        }
        (source() == survey.source).then_some(survey)
    }

    /// Empty if its plan is not instrumented.
    pub fn executor(&mut self, pid: i32, entry: &Process, probed: &Probed) -> Option<NodeCounts> {
        let found = self.has_turn(entry.received_at).then(|| self.read(pid, Encoding::default(), probed))?;
        Some(outermost_counts(pid, &found, entry.ccnt, probed).unwrap_or_default())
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
