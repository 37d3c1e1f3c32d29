//! What a server's extension adds to a statement: texts and node counts, and no figure that is summed.

use std::sync::Arc;

use crate::{Generator, JsonPlans, MetricSet, Statement};

/// What an extension has told of one statement. An empty part leaves the statement's own as it is.
#[derive(Clone, Debug, Default)]
pub struct Annotation {
    pub plan_id: u64,
    pub plan: String,
    pub template: String,
    pub analysis: String,
    pub json: JsonPlans,
    pub generator: Option<Generator>,
    pub server_query_id: i64,
    /// The values of [`MetricSet::PLAN_NODE`] for the plan's top node, in order.
    pub root: Option<[u64; 4]>,
    pub is_top_level: bool,
    /// Whether the extension's text has a credential. The statement's own copy may be cut before the credential.
    pub holds_credential: bool,
    /// The `query_id` of the extension's text, or 0.
    pub shape: u64,
}

impl Annotation {
    pub fn merge(&mut self, later: Self) {
        // Several plans can run under one key, as those of a rule do.
        let is_another_plan = self.plan_id != 0 && later.plan_id != 0 && later.plan_id != self.plan_id;
        if is_another_plan && !later.plan.is_empty() {
            self.analysis.clear();
            self.json = JsonPlans::default();
        }
        if !later.json.plan.is_empty() {
            self.json.plan = later.json.plan;
        }
        if !later.json.analysis.is_empty() {
            self.json.analysis = later.json.analysis;
        }
        if !later.plan.is_empty() {
            self.plan = later.plan;
        }
        if !later.template.is_empty() || (later.plan_id != 0 && self.template.is_empty()) {
            self.plan_id = later.plan_id;
            self.template = later.template;
        }
        if !later.analysis.is_empty() {
            self.analysis = later.analysis;
        }
        self.generator = later.generator.or(self.generator);
        self.root = later.root.or(self.root);
        if later.server_query_id != 0 {
            self.server_query_id = later.server_query_id;
        }
        self.is_top_level |= later.is_top_level;
        self.holds_credential |= later.holds_credential;
        self.shape = self.shape.max(later.shape);
    }

    pub const fn bytes(&self) -> usize {
        size_of::<Self>() + self.plan.len() + self.template.len() + self.analysis.len() + self.json.bytes()
    }

    /// Whether this annotation, which the extension sent under `ccnt`, describes `statement`.
    ///
    /// A key that was given out before the executor started is one below the extension's.
    pub fn is_about(&self, ccnt: i32, statement: &Statement) -> bool {
        let is_its_own_plan = self.is_top_level || (self.shape != 0 && self.shape == statement.sql.shape.id);
        let took_count =
            statement.distribution.as_ref().is_some_and(|distribution| distribution.commands.contains(ccnt));
        statement.key.ccnt == ccnt
            || (statement.key.ccnt == ccnt.wrapping_sub(1)
                && statement.depth == 0
                && took_count
                && is_its_own_plan)
    }

    /// Writes the annotation into `statement`. Doing so twice changes nothing more.
    pub fn apply(&self, statement: &mut Statement) {
        self.apply_plan(statement);
        self.apply_json(statement);
        if let Some(distribution) = &mut statement.distribution {
            // An extension does not tell a fallback from the planner.
            if distribution.generator != Some(Generator::Fallback) {
                distribution.generator = self.generator.or(distribution.generator);
            }
        }
        if self.server_query_id != 0 {
            statement.server_query_id = self.server_query_id;
        }
        if let Some(root) = self.root {
            for (metric, value) in MetricSet::PLAN_NODE.iter().zip(root) {
                statement.metrics[metric] = value;
            }
            let quality = &mut statement.quality;
            for marks in [&mut quality.missing, &mut quality.sampled, &mut quality.partial] {
                *marks = marks.without(MetricSet::PLAN_NODE);
            }
        }
    }

    /// A plan quotes a password with nothing around it that says so, so only its template is safe then.
    const fn may_quote_credential(&self, statement: &Statement) -> bool {
        statement.sql.masked || self.holds_credential
    }

    fn apply_json(&self, statement: &mut Statement) {
        let may_quote_credential = self.may_quote_credential(statement);
        let Some(distribution) = &mut statement.distribution else { return };
        if may_quote_credential {
            distribution.json_plans = None;
            return;
        }
        // A new plan outdates the JSON of the one before.
        let has_new_plan = !self.plan.is_empty();
        if !has_new_plan && self.json.bytes() == 0 {
            return;
        }
        let mut json = self.json.clone();
        if !has_new_plan && let Some(earlier) = &distribution.json_plans {
            if json.plan.is_empty() {
                json.plan.clone_from(&earlier.plan);
            }
            if json.analysis.is_empty() {
                json.analysis.clone_from(&earlier.analysis);
            }
        }
        distribution.json_plans = (json.bytes() > 0).then(|| Arc::new(json));
    }

    fn apply_plan(&self, statement: &mut Statement) {
        let may_quote_credential = self.may_quote_credential(statement);
        let text = if may_quote_credential { &self.template } else { &self.plan };
        let analysis = if may_quote_credential { "" } else { &self.analysis };
        if text.is_empty() && analysis.is_empty() {
            return;
        }
        let mut plan = statement.plan.as_deref().cloned().unwrap_or_default();
        if !analysis.is_empty() {
            plan.sent_analysis = analysis.into();
        }
        if !text.is_empty() {
            plan.text.clone_from(text);
        }
        if !self.template.is_empty() || (self.plan_id != 0 && !text.is_empty()) {
            plan.id = self.plan_id;
            plan.template.clone_from(&self.template);
        }
        statement.plan = Some(Arc::new(plan));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        Plan, SessionKey, StatementStatus, Timestamp,
        plan::{NodeFigures, NodeReadings, PlanNode, PlanReading, PlanTree},
    };

    const VERBOSE: &str = "Limit  (cost=0.00..1.00 rows=1 width=4)\n  Output: 'hush'\n  \
        ->  Seq Scan on public.t  (cost=0.00..9.00 rows=9 width=4)\n        Output: n\n";

    fn annotated(annotation: &Annotation) -> Statement {
        let limit = PlanNode { id: 1, title: "Limit".into(), ..PlanNode::default() };
        let scan = PlanNode { id: 2, parent: Some(0), title: "Seq Scan on t".into(), ..PlanNode::default() };
        let tree = PlanTree { nodes: vec![limit, scan], is_instrumented: true, ..PlanTree::default() };
        let mut counted = NodeFigures::default();
        counted.set_rows(7);
        let figures = NodeReadings::of(0, -1, [(2, counted)]);
        let text = tree.explain(|_| String::new());
        let reading = PlanReading { tree: Arc::new(tree), figures, read_at: Timestamp(0) };
        let plan = Plan { text, reading: Some(reading), ..Plan::default() };
        let key = SessionKey { id: 1, epoch: 1 }.query(1);
        let mut statement = Statement::example(key, "select n from t limit 1", Timestamp(0), 1);
        statement.status = StatementStatus::Started;
        statement.plan = Some(Arc::new(plan));
        // The store applies an annotation again whenever more of it comes.
        annotation.apply(&mut statement);
        annotation.apply(&mut statement);
        statement
    }

    #[test]
    fn live_counts_move_to_the_nodes_of_the_extensions_plan() {
        let whole = Annotation { plan: VERBOSE.into(), ..Annotation::default() };
        assert_eq!(
            annotated(&whole).analysis(),
            "Limit  (cost=0.00..1.00 rows=1 width=4) (no rows yet)\n  Output: 'hush'\n  \
             ->  Seq Scan on public.t  (cost=0.00..9.00 rows=9 width=4) (so far rows=7 loops=1)\n        Output: n\n"
        );
        for other in [&VERBOSE[..60], &VERBOSE.replace("Seq Scan", "Sort")] {
            let other = Annotation { plan: other.into(), ..Annotation::default() };
            assert_eq!(annotated(&other).analysis(), annotated(&Annotation::default()).analysis());
        }
    }

    #[test]
    fn an_analysis_goes_with_the_plan_that_it_is_of() {
        let mut annotation = Annotation { plan_id: 1, plan: "Insert".into(), ..Annotation::default() };
        annotation.merge(Annotation {
            plan_id: 1,
            analysis: "Insert (actual)".into(),
            ..Annotation::default()
        });
        assert_eq!(annotation.analysis, "Insert (actual)");
        annotation.merge(Annotation { plan_id: 2, plan: "Update".into(), ..Annotation::default() });
        assert_eq!((&*annotation.plan, &*annotation.analysis), ("Update", ""));
    }

    #[test]
    fn a_credential_past_the_cut_of_the_statements_text_hides_the_plans_constants() {
        let mut annotation = Annotation { holds_credential: true, ..Annotation::default() };
        let template = VERBOSE.replace("'hush'", "$1");
        annotation.merge(Annotation {
            plan: VERBOSE.into(),
            template: template.clone(),
            ..Annotation::default()
        });
        let statement = annotated(&annotation);
        assert!(!statement.analysis().contains("hush"));
        assert_eq!(statement.plan.unwrap().text, template);
    }
}
