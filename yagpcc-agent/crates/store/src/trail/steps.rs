//! The statements that have ended inside a session's running one.
//!
//! A loop can run millions. So the repeats of a step under one parent are summed in one entry, and so are their own steps.

use yagpcc_model::{LoggedStatement, MetricSet, SLOW_NANOS, StatementStatus};

const MAX_STEPS: usize = 128;
/// This many slow runs of a step are listed one by one, since each has a page of its own.
const MAX_SLOW_RUNS: usize = 8;

#[derive(Debug, Default)]
pub struct StepList {
    /// In the order of their first ends, so each comes after the steps inside it.
    steps: Vec<LoggedStatement>,
}

const fn is_slow(step: &LoggedStatement) -> bool {
    step.calls == 1 && step.cost.elapsed_nanos() >= SLOW_NANOS
}

impl StepList {
    pub fn as_slice(&self) -> &[LoggedStatement] {
        &self.steps
    }

    pub fn as_mut_slice(&mut self) -> &mut [LoggedStatement] {
        &mut self.steps
    }

    pub fn take(&mut self) -> Vec<LoggedStatement> {
        std::mem::take(&mut self.steps)
    }

    /// Adds a step. If other hosts may yet report work for it, a sum that it goes into is marked, since that work finds
    /// a step only by its own key.
    pub fn add(&mut self, step: LoggedStatement, awaits_hosts: bool) {
        let Some(index) = self.earlier_run_of(&step) else { return self.push(step) };
        let first = &mut self.steps[index];
        first.calls += step.calls;
        first.ended = first.ended.max(step.ended);
        first.cost.add(&step.cost);
        if awaits_hosts {
            first.cost.mark_partial(MetricSet::PER_PROCESS);
        }
        let parent = Some(first.key.ccnt);
        let children: Vec<_> =
            self.steps.extract_if(.., |child| child.parent == Some(step.key.ccnt)).collect();
        for child in children {
            self.add(LoggedStatement { parent, ..child }, awaits_hosts);
        }
    }

    /// The index of the entry that a step is summed in.
    fn earlier_run_of(&self, step: &LoggedStatement) -> Option<usize> {
        let mut runs = self.steps.iter().enumerate().filter(|(_, earlier)| {
            earlier.sql.query_id == step.sql.query_id
                && earlier.parent == step.parent
                && earlier.status == step.status
        });
        let found = if is_slow(step) { runs.nth(MAX_SLOW_RUNS) } else { runs.find(|(_, run)| !is_slow(run)) };
        found.map(|(index, _)| index)
    }

    /// Adds an entry. In a full list it takes the place of the shortest that succeeded, if it matters more.
    fn push(&mut self, step: LoggedStatement) {
        if self.steps.len() == MAX_STEPS {
            let worth =
                |step: &LoggedStatement| (step.status != StatementStatus::Done, step.cost.elapsed_nanos());
            let least = self.steps.iter().map(worth).enumerate().min_by_key(|(_, worth)| *worth);
            match least {
                Some((index, least)) if least < worth(&step) => _ = self.steps.remove(index),
                _ => return,
            }
        }
        self.steps.push(step);
    }
}
