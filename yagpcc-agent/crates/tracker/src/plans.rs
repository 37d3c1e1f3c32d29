//! What has been read of one statement's plans.

use std::{fmt::Write, sync::Arc};

use xxhash_rust::xxh3::xxh3_64;
use yagpcc_model::{
    Analysis, Metric, MetricSet, NodeCounts, Plan, Statement,
    sql::{Encoding, SqlText},
};
use yagpcc_target::plan::{Executing, Instruments, Tree};

use crate::output::Output;

/// A plan is read again for its counts, and for the statements that run inside it.
const WHILE_CHANGING_NANOS: u64 = 900_000_000;
const WHILE_STEADY_NANOS: u64 = 5_000_000_000;

const MAX_NESTED: usize = 8;
const MAX_NESTED_BYTES: usize = 64 << 10;
const NESTED_TEXT_CHARACTERS: usize = 200;

/// One reading of a backend's executors.
#[derive(Clone, Debug)]
pub struct Survey {
    pub began: u64,
    /// `debug_query_string`, which the top-level statement's own executor has for its source.
    pub source: Option<u64>,
    pub executing: Vec<Executing>,
    /// What its parallel workers have counted.
    pub workers: NodeCounts,
}

#[derive(Debug, Default)]
pub struct Plans {
    own: Plan,
    root: Option<Instruments>,
    /// With each one's `query_id` and `plan_id`.
    nested: Vec<((u64, u64), String)>,
    shown: Option<Arc<Plan>>,
    pub due: u64,
}

/// These run a plan that was made from an earlier statement's text.
fn runs_earlier_text(sql: &SqlText) -> bool {
    let first = sql.shape.template.split(' ').next().unwrap_or_default();
    ["execute", "fetch", "move", "explain"].iter().any(|verb| verb.eq_ignore_ascii_case(first))
}

impl Plans {
    pub fn take_own(&mut self, tree: &Tree, survey: &Survey) {
        let (text, template, nodes) = tree.print();
        let (id, mut counts) = (xxh3_64(template.as_bytes()), tree.counts(0));
        if tree.is_parallel {
            counts.add(&survey.workers);
        }
        // Between a worker's exit and the leader's taking its counts, nobody has them.
        if let (true, Analysis::Live(_, before)) = (id == self.own.id, &self.own.analysis) {
            counts.keep_highest(before);
        }
        self.root = tree.root();
        let analysis = if self.root.is_some() { Analysis::Live(nodes, counts) } else { Analysis::None };
        self.own = Plan { id, template, text, analysis };
        self.show();
    }

    /// For the top-level statement `sql`.
    pub fn take(&mut self, survey: &Survey, sql: &SqlText, encoding: Encoding, out: &mut Output) {
        let all = || survey.executing.iter().enumerate();
        let own = all()
            .find(|(_, it)| Some(it.source) == survey.source)
            .or_else(|| all().rfind(|(_, it)| it.is_portal && runs_earlier_text(sql)));
        if let Some((_, own)) = own {
            self.take_own(&own.tree, survey);
        }
        for (_, inner) in all().filter(|(place, _)| own.is_none_or(|own| own.0 != *place)) {
            let (bytes, cut) = &inner.text;
            let inner_sql = out.analyzer.analyze(&encoding.decode(bytes, *cut), *cut);
            self.add_nested(&inner_sql.inside(sql), &inner.tree);
        }
        let is_steady = own.is_some() && self.root.is_none() && self.nested.is_empty();
        self.due = survey.began + if is_steady { WHILE_STEADY_NANOS } else { WHILE_CHANGING_NANOS };
    }

    fn add_nested(&mut self, sql: &SqlText, tree: &Tree) {
        let (plan, template, _) = tree.print();
        let key = (sql.shape.id, xxh3_64(template.as_bytes()));
        if self.nested.iter().any(|known| known.0 == key) {
            return;
        }
        let words = sql.text.split_whitespace().flat_map(|word| [' '].into_iter().chain(word.chars()));
        let mut text: String =
            "Nested:".chars().chain(words.take(NESTED_TEXT_CHARACTERS)).chain(['\n']).collect();
        // Writing to a string cannot fail.
        plan.lines().for_each(|line| _ = writeln!(text, "  {line}"));
        self.nested.push((key, text));
        let bytes = |nested: &[(_, String)]| nested.iter().map(|it| it.1.len()).sum::<usize>();
        while self.nested.len() > MAX_NESTED
            || (self.nested.len() > 1 && bytes(&self.nested) > MAX_NESTED_BYTES)
        {
            self.nested.remove(0);
        }
        self.show();
    }

    fn show(&mut self) {
        let mut plan = self.own.clone();
        plan.text.extend(self.nested.iter().map(|nested| &*nested.1));
        self.shown = Some(Arc::new(plan));
    }

    /// What the topmost node has returned.
    pub fn rows(&self) -> Option<u64> {
        self.root.map(|root| root.counted().rows)
    }

    pub fn describe(&self, statement: &mut Statement) {
        statement.plan.clone_from(&self.shown);
        if let Some(root) = self.root {
            let figures = [root.loops, root.present_rows, root.present_first_row, root.first_rows];
            MetricSet::PLAN_NODE
                .iter()
                .zip(figures)
                .for_each(|(metric, figure): (Metric, _)| statement.metrics[metric] = figure);
            statement.quality.missing = statement.quality.missing.without(MetricSet::PLAN_NODE);
            statement.quality.sampled |= MetricSet::PLAN_NODE;
        }
    }
}
