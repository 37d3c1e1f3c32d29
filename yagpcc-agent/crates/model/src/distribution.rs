//! What a statement on Greenplum has beyond one on PostgreSQL.

use std::sync::Arc;

use crate::{CommandRange, SegmentKey, SegmentWork, StepKind};

/// What made a statement's plan.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Generator {
    /// PostgreSQL's planner.
    Planner,
    /// GPORCA.
    Optimizer,
    /// PostgreSQL's planner, after GPORCA had been asked for.
    Fallback,
}

/// A statement's plan as a server's extension has sent it in JSON, with its credentials masked.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct JsonPlans {
    /// Empty if none was sent.
    pub plan: String,
    /// The plan with what each node has counted. Empty if none was sent.
    pub analysis: String,
}

impl JsonPlans {
    pub const fn bytes(&self) -> usize {
        self.plan.len() + self.analysis.len()
    }
}

/// How a Greenplum statement is spread over the segments.
#[derive(Clone, Debug)]
pub struct Distribution {
    pub coordinator: SegmentKey,
    /// The command counts under which the statement may have dispatched work.
    pub commands: CommandRange,
    /// `None` if the statement has no plan, or none was seen.
    pub generator: Option<Generator>,
    pub json_plans: Option<Arc<JsonPlans>>,
    /// Whether the segments may work on after the statement has ended, as they do for a cursor.
    pub lingers: bool,
    /// How a nested statement claims the segments' work. It means nothing for a top-level one.
    pub step_kind: StepKind,
    /// What the segments have done. It is empty until the store joins the executors' reports to the statement.
    pub work: SegmentWork,
}

impl Distribution {
    pub fn new(coordinator: SegmentKey, commands: CommandRange) -> Box<Self> {
        Box::new(Self {
            coordinator,
            commands,
            generator: None,
            json_plans: None,
            lingers: false,
            step_kind: StepKind::Plan,
            work: SegmentWork::default(),
        })
    }
}
