//! What samples have read of one statement's plans.

use std::{fmt::Write, sync::Arc};

use xxhash_rust::xxh3::xxh3_64;
use yagpcc_model::{
    Generator, Metric, MetricSet, NodeReadings, Plan, Timestamp,
    plan::{PlanReading, PlanTree, UnmaskedTree},
    sql::{Encoding, SqlText, TextEnding},
};

use crate::{builder::StatementBuilder, nested::RunningStep, output::Reporter};

/// A backend is searched for plans again this often while statements run inside its own, or it has none yet.
const REREAD_CHANGING_NANOS: u64 = 900_000_000;
const REREAD_STEADY_NANOS: u64 = 5_000_000_000;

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
    /// The nanoseconds that must pass before the next reading, for what this one has cost.
    pub min_pause: u64,
    /// It was given up for its size, so there may be further plans.
    pub is_too_large: bool,
    /// The `text_address` that the top-level statement's own plan has.
    pub text_address: Option<u64>,
    pub executing: Vec<ExecutingPlan>,
}

/// What a backend and its workers have done at the nodes of one plan.
#[derive(Clone, Debug)]
pub struct PlanFigures {
    /// The address of the plan's `QueryDesc`.
    pub query_desc: u64,
    pub nodes: NodeReadings,
    /// `None` if the server does not instrument the plan.
    pub root: Option<RootNodeFigures>,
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
    /// What made it. `None` on PostgreSQL.
    pub generator: Option<Generator>,
    /// The plan without its estimates and its details. It is empty for a COPY, whose one node is no plan.
    pub template: String,
    pub tree: UnmaskedTree,
}

impl ExecutingPlan {
    fn id(&self) -> u64 {
        if self.template.is_empty() { 0 } else { xxh3_64(self.template.as_bytes()) }
    }

    /// The text that it was made from, as that of a statement that runs inside `outer`.
    fn sql_inside(&self, outer: &SqlText, encoding: Encoding, out: &mut Reporter) -> SqlText {
        out.analyzer.analyze_bytes(&self.sql, encoding, TextEnding::from_cut(self.is_sql_cut)).inside(outer)
    }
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
    /// The address of the own plan's `QueryDesc`.
    query_desc: Option<u64>,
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

fn explained(tree: &PlanTree) -> String {
    tree.explain(|_| String::new())
}

impl StatementPlans {
    /// Makes `plan` the statement's own. `texts` are those that decide which of its constants are shown.
    pub fn set_own(&mut self, plan: &ExecutingPlan, texts: &[&SqlText]) {
        let tree = plan.tree.concealed(texts);
        let id = plan.id();
        let is_same = self.query_desc == Some(plan.query_desc) && self.own.id == id;
        let before = self.own.reading.take().filter(|_| is_same);
        let (figures, read_at) = before.map(|before| (before.figures, before.read_at)).unwrap_or_default();
        let text = if id == 0 { String::new() } else { explained(&tree) };
        let reading = Some(PlanReading { tree: Arc::new(tree), figures, read_at });
        self.own = Plan { id, template: plan.template.clone(), text, reading, sent_analysis: String::new() };
        self.query_desc = Some(plan.query_desc);
        self.generator = plan.generator;
        self.refresh_shown();
    }

    /// Takes the figures of its own plan, if they are among these.
    pub fn on_figures(&mut self, all: &[PlanFigures], read_at: Timestamp) {
        let Some(figures) = all.iter().find(|figures| Some(figures.query_desc) == self.query_desc) else {
            return;
        };
        let Some(reading) = &mut self.own.reading else { return };
        reading.figures.clone_from(&figures.nodes);
        reading.read_at = read_at;
        self.root = figures.root;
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
            if Some(index) == own && Some(plan.text_address) == sample.text_address {
                self.set_own(&ExecutingPlan { tree: plan.tree.clone().sent_as(sql), ..plan.clone() }, &[sql]);
            } else if Some(index) == own {
                self.set_own(plan, &[sql, &plan.sql_inside(sql, encoding, out)]);
            } else {
                let nested_sql = plan.sql_inside(sql, encoding, out);
                self.add_nested(&nested_sql, plan);
                // A cursor's executor is there whether or not it runs.
                if !plan.is_portal {
                    let ExecutingPlan { query_desc, text_address, .. } = *plan;
                    steps.insert(0, RunningStep { query_desc, text_address, sql: nested_sql });
                }
            }
        }
        let is_steady = own.is_some() && self.nested.is_empty();
        let pause = if is_steady { REREAD_STEADY_NANOS } else { REREAD_CHANGING_NANOS };
        self.due = sample.began + pause.max(sample.min_pause);
        if sample.is_too_large && self.own.text.is_empty() {
            self.own.text = TOO_LARGE_NOTICE.into();
            self.refresh_shown();
        }
        steps
    }

    fn add_nested(&mut self, sql: &SqlText, plan: &ExecutingPlan) {
        let query_id = sql.shape.id;
        let plan_id = plan.id();
        if self.nested.iter().any(|known| known.query_id == query_id && known.plan_id == plan_id) {
            return;
        }
        let one_line = sql.text.split_whitespace().flat_map(|word| [' '].into_iter().chain(word.chars()));
        let mut text = String::from("Nested:");
        text.extend(one_line.take(MAX_NESTED_TITLE_CHARACTERS));
        text.push('\n');
        for line in explained(&plan.tree.concealed(&[sql])).lines() {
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
