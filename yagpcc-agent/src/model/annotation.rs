//! What a server's extension adds to a statement: texts and node counts, and no figure that is summed.

use std::sync::Arc;

use super::{Analysis, Generator, MetricSet, Statement};

/// An empty part leaves the statement's own as it is.
#[derive(Clone, Debug, Default)]
pub struct Annotation {
    pub plan_id: u64,
    pub plan: String,
    pub template: String,
    pub analysis: String,
    pub generator: Option<Generator>,
    pub server_query_id: i64,
    /// The metrics of [`MetricSet::PLAN_NODE`].
    pub root: Option<[u64; 4]>,
    pub is_top_level: bool,
    /// The `query_id` of its text, or 0.
    pub shape: u64,
}

impl Annotation {
    pub fn merge(&mut self, later: Self) {
        if !later.plan.is_empty() {
            self.plan = later.plan;
        }
        if !later.template.is_empty() || (later.plan_id != 0 && self.template.is_empty()) {
            (self.plan_id, self.template) = (later.plan_id, later.template);
        }
        if !later.analysis.is_empty() {
            self.analysis = later.analysis;
        }
        (self.generator, self.root) = (later.generator.or(self.generator), later.root.or(self.root));
        if later.server_query_id != 0 {
            self.server_query_id = later.server_query_id;
        }
        self.is_top_level |= later.is_top_level;
        self.shape = self.shape.max(later.shape);
    }

    pub const fn bytes(&self) -> usize {
        size_of::<Self>() + self.plan.len() + self.template.len() + self.analysis.len()
    }

    /// `ccnt` is the extension's. A key that was given out before the executor started is one below it.
    pub fn is_about(&self, ccnt: i32, statement: &Statement) -> bool {
        let is_its_own_plan = self.is_top_level || (self.shape != 0 && self.shape == statement.sql.shape.id);
        let took_count = statement.distribution.as_ref().is_some_and(|it| it.counts.contains(ccnt));
        statement.key.ccnt == ccnt
            || (statement.key.ccnt == ccnt.wrapping_sub(1)
                && statement.depth == 0
                && took_count
                && is_its_own_plan)
    }

    pub fn apply(&self, statement: &mut Statement) {
        // A plan quotes a password with nothing around it that says so.
        let (text, analysis) =
            if statement.sql.masked { (&*self.template, "") } else { (&*self.plan, &*self.analysis) };
        if !text.is_empty() || !analysis.is_empty() {
            // Live counts go by the lines of the text that is replaced.
            let analysis = if analysis.is_empty() { statement.analysis() } else { analysis.into() };
            let mut plan = statement.plan.as_deref().cloned().unwrap_or_default();
            if !text.is_empty() {
                plan.text = text.into();
            }
            if !self.template.is_empty() || (self.plan_id != 0 && !text.is_empty()) {
                (plan.id, plan.template) = (self.plan_id, self.template.clone());
            }
            plan.analysis = if analysis.is_empty() { Analysis::None } else { Analysis::Stored(analysis) };
            statement.plan = Some(Arc::new(plan));
        }
        if let Some(distribution) = &mut statement.distribution {
            distribution.generator = self.generator.or(distribution.generator);
        }
        if self.server_query_id != 0 {
            statement.server_query_id = self.server_query_id;
        }
        if let Some(root) = self.root {
            MetricSet::PLAN_NODE
                .iter()
                .zip(root)
                .for_each(|(metric, figure)| statement.metrics[metric] = figure);
            let quality = &mut statement.quality;
            for marks in [&mut quality.missing, &mut quality.sampled, &mut quality.partial] {
                *marks = marks.without(MetricSet::PLAN_NODE);
            }
        }
    }
}
