//! What samples have read of one statement's plans.

use std::{fmt::Write, sync::Arc};

use xxhash_rust::xxh3::xxh3_64;
use yagpcc_model::{
    Analysis, Generator, Metric, MetricSet, NodeCounts, Plan,
    sql::{Encoding, SqlText, TextEnding},
};

use crate::{builder::StatementBuilder, nested::RunningStep, output::Reporter};

/// A plan is read again this often while it has live counts, or statements run inside it.
const REREAD_CHANGING_NANOS: u64 = 900_000_000;
const REREAD_STEADY_NANOS: u64 = 5_000_000_000;
/// A large plan is read again no sooner than this many times what its reading took.
const REREAD_PER_READING_TIME: u64 = 500;

/// What stands in place of a plan whose reading was given up.
const TOO_LARGE_NOTICE: &str = "... (the plan is too large to read)\n";

/// Limits on the plans of nested statements that are shown below a statement's own.
const MAX_NESTED: usize = 8;
const MAX_NESTED_BYTES: usize = 64 << 10;
const MAX_NESTED_TITLE_CHARACTERS: usize = 200;

/// One reading of the plans that a backend is executing.
#[derive(Clone, Debug, Default)]
pub struct PlanSample {
    /// The monotonic time at which the reading began.
    pub began: u64,
    /// How many nanoseconds of CPU time it took.
    pub took: u64,
    /// It was given up for its size, so there may be further plans.
    pub is_too_large: bool,
    /// The address in `debug_query_string`, which the top-level statement's own plan has as its
    /// `text_address`.
    pub text_address: Option<u64>,
    pub executing: Vec<ExecutingPlan>,
    /// What the backend's parallel workers have counted.
    pub worker_counts: NodeCounts,
}

/// One plan that a backend is executing.
#[derive(Clone, Debug, Default)]
pub struct ExecutingPlan {
    /// The address of its `QueryDesc`.
    pub query_desc: u64,
    /// The address of its statement's text.
    pub text_address: u64,
    /// The start of that text, in the database's encoding.
    pub sql: Vec<u8>,
    pub is_sql_cut: bool,
    /// It belongs to a portal, as a client's statement or a cursor does.
    pub is_portal: bool,
    pub is_parallel: bool,
    /// What made it. `None` on PostgreSQL.
    pub generator: Option<Generator>,
    /// The plan as it is shown.
    pub text: String,
    /// The plan without its estimates.
    pub template: String,
    /// The node that each line of `text` describes.
    pub line_nodes: Vec<Option<i32>>,
    /// What the backend itself has counted at each node.
    pub counts: NodeCounts,
    /// `None` if the server does not instrument the plan.
    pub root: Option<RootNodeFigures>,
}

/// The instrumentation of a plan's topmost node.
#[derive(Clone, Copy, Debug)]
pub struct RootNodeFigures {
    /// The rows that it has returned in all.
    pub rows: u64,
    pub finished_loops: u64,
    /// The rows of the loop that is under way.
    pub loop_rows: u64,
    /// Nanoseconds until the first row of the loop that is under way.
    pub loop_startup: u64,
    /// Nanoseconds until the first row, summed over the finished loops.
    pub finished_startup: u64,
}

/// The plan of a statement that was found running inside another.
#[derive(Debug)]
struct NestedPlan {
    query_id: u64,
    plan_id: u64,
    text: String,
}

/// A statement's own plan, and those of the statements last found running inside it.
#[derive(Debug, Default)]
pub struct StatementPlans {
    own: Plan,
    generator: Option<Generator>,
    root: Option<RootNodeFigures>,
    nested: Vec<NestedPlan>,
    /// All of them as one text, which reports share.
    shown: Option<Arc<Plan>>,
    /// The monotonic time at which they are next worth reading.
    pub due: u64,
}

/// Whether the statement runs a plan that was made from an earlier statement's text.
fn runs_earlier_text(sql: &SqlText) -> bool {
    let first_word = sql.shape.template.split(' ').next().unwrap_or_default();
    ["execute", "fetch", "move", "explain"].iter().any(|verb| verb.eq_ignore_ascii_case(first_word))
}

impl StatementPlans {
    /// Makes `plan`, which is one of the sample's, the statement's own.
    pub fn set_own(&mut self, plan: &ExecutingPlan, sample: &PlanSample) {
        let id = xxh3_64(plan.template.as_bytes());
        let mut counts = plan.counts.clone();
        if plan.is_parallel {
            counts.add(&sample.worker_counts);
        }
        // Between a worker's exit and the leader's collecting its counts, nobody has them.
        if let Analysis::Live(_, before) = &self.own.analysis
            && id == self.own.id
        {
            counts.keep_highest(before);
        }
        self.root = plan.root;
        self.generator = plan.generator;
        let analysis = match plan.root {
            Some(_) => Analysis::Live(plan.line_nodes.clone(), counts),
            None => Analysis::None,
        };
        self.own = Plan { id, template: plan.template.clone(), text: plan.text.clone(), analysis };
        self.refresh_shown();
    }

    /// Sorts a sample's plans into the own one of the top-level statement `sql`, and nested ones. Returns the
    /// nested statements that are running, the outermost first.
    pub fn on_sample(
        &mut self,
        sample: &PlanSample,
        sql: &SqlText,
        encoding: Encoding,
        out: &mut Reporter,
    ) -> Vec<RunningStep> {
        let mut steps = Vec::new();
        let plans = &sample.executing;
        let mut own = plans.iter().position(|plan| Some(plan.text_address) == sample.text_address);
        if own.is_none() && runs_earlier_text(sql) {
            own = plans.iter().rposition(|plan| plan.is_portal);
        }
        for (index, plan) in plans.iter().enumerate() {
            if Some(index) == own {
                self.set_own(plan, sample);
            } else {
                let text = encoding.decode(&plan.sql, TextEnding::from_cut(plan.is_sql_cut));
                let nested_sql = out.analyzer.analyze(&text, TextEnding::from_cut(plan.is_sql_cut));
                let nested_sql = nested_sql.inside(sql);
                self.add_nested(&nested_sql, plan);
                // A cursor's executor is there whether or not it runs.
                if !plan.is_portal {
                    let ExecutingPlan { query_desc, text_address, .. } = *plan;
                    steps.insert(0, RunningStep { query_desc, text_address, sql: nested_sql });
                }
            }
        }
        let is_steady = own.is_some() && self.root.is_none() && self.nested.is_empty();
        let pause = if is_steady { REREAD_STEADY_NANOS } else { REREAD_CHANGING_NANOS };
        self.due = sample.began + pause.max(sample.took * REREAD_PER_READING_TIME);
        if sample.is_too_large && self.own.text.is_empty() {
            self.own.text = TOO_LARGE_NOTICE.into();
            self.refresh_shown();
        }
        steps
    }

    fn add_nested(&mut self, sql: &SqlText, plan: &ExecutingPlan) {
        let query_id = sql.shape.id;
        let plan_id = xxh3_64(plan.template.as_bytes());
        if self.nested.iter().any(|known| known.query_id == query_id && known.plan_id == plan_id) {
            return;
        }
        let one_line = sql.text.split_whitespace().flat_map(|word| [' '].into_iter().chain(word.chars()));
        let mut text = String::from("Nested:");
        text.extend(one_line.take(MAX_NESTED_TITLE_CHARACTERS));
        text.push('\n');
        for line in plan.text.lines() {
            // Writing to a string cannot fail.
            let _ = writeln!(text, "  {line}");
        }
        self.nested.push(NestedPlan { query_id, plan_id, text });
        while self.nested.len() > MAX_NESTED
            || (self.nested.len() > 1 && self.nested_bytes() > MAX_NESTED_BYTES)
        {
            self.nested.remove(0);
        }
        self.refresh_shown();
    }

    fn nested_bytes(&self) -> usize {
        self.nested.iter().map(|nested| nested.text.len()).sum()
    }

    fn refresh_shown(&mut self) {
        let mut plan = self.own.clone();
        plan.text.extend(self.nested.iter().map(|nested| &*nested.text));
        self.shown = Some(Arc::new(plan));
    }

    pub const fn has_nested(&self) -> bool {
        !self.nested.is_empty()
    }

    /// The rows that the topmost node has returned.
    pub fn rows(&self) -> Option<u64> {
        self.root.map(|root| root.rows)
    }

    /// Gives the statement its plans, and the figures of its topmost node.
    pub fn add_to(&self, builder: &mut StatementBuilder) {
        builder.set_plan(self.shown.clone());
        if let Some(distribution) = builder.distribution_mut() {
            distribution.generator = distribution.generator.or(self.generator);
        }
        let Some(root) = self.root else { return };
        let metrics = builder.metrics_mut();
        metrics[Metric::NodeLoops] = root.finished_loops;
        metrics[Metric::NodeTuples] = root.loop_rows;
        metrics[Metric::NodeFirstTuple] = root.loop_startup;
        metrics[Metric::NodeStartup] = root.finished_startup;
        let quality = builder.quality_mut();
        quality.missing = quality.missing.without(MetricSet::PLAN_NODE);
        quality.sampled |= MetricSet::PLAN_NODE;
    }
}
