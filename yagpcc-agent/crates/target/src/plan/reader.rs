//! Reads each running executor's plan twice, and keeps those that did not change in between.

use yagpcc_common::Memory;
use yagpcc_model::sql::Encoding;

use super::{
    contexts::{self, ActiveExecutor},
    snapshot::MemorySnapshot,
    tree::Tree,
    walk,
};
use crate::layout::Layout;

/// How much of a statement's text is read: enough to tell which statement it is.
const MAX_TEXT_BYTES: usize = 4096;

/// Which plans have their nodes read.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Trees {
    All,
    OnlyInstrumented,
}

/// A plan that a process is executing.
#[derive(Clone, Debug)]
pub struct Executing {
    /// The address of its `QueryDesc`.
    pub query_desc: u64,
    /// The address of its `PlannedStmt`.
    pub planned: u64,
    /// The address of its statement's text.
    pub source: u64,
    /// The start of that text, and whether it goes on.
    pub text: (Vec<u8>, bool),
    /// Whether it belongs to a portal, as a client's statement or a cursor does.
    pub is_portal: bool,
    pub tree: Tree,
}

impl Executing {
    fn read<'a>(
        snapshot: &'a MemorySnapshot<'a>,
        executor: ActiveExecutor,
        top_context: u64,
        trees: Trees,
    ) -> Option<Self> {
        let ActiveExecutor { query_desc, is_portal } = executor;
        let source = snapshot.follow(query_desc, "QueryDesc.sourceText")?;
        let text = snapshot.string(source, MAX_TEXT_BYTES)?;
        let estate = snapshot.follow(query_desc, "QueryDesc.estate")?;
        let planned = snapshot.follow(estate, "EState.es_plannedstmt")?;
        let root = snapshot.follow(query_desc, "QueryDesc.planstate")?;
        let is_wanted = trees == Trees::All || snapshot.follow(root, "PlanState.instrument").is_some();
        let tree = if is_wanted { walk::tree(snapshot, query_desc, top_context)? } else { Tree::default() };
        Some(Self { query_desc, planned, source, text, is_portal, tree })
    }

    /// Whether both are the same plan of the same statement. Their row counts may differ.
    fn is_same_plan(&self, other: &Self) -> bool {
        self.source == other.source && self.text == other.text && self.tree.print() == other.tree.print()
    }
}

/// What one reading of a process has found.
#[derive(Debug, Default)]
pub struct Reading {
    pub plans: Vec<Executing>,
    /// The reading was given up for its size, so there may be further plans.
    pub is_too_large: bool,
}

/// Reads plans from one process.
pub struct PlanReader<'a, M> {
    pub memory: &'a M,
    pub layout: &'a Layout,
    /// The encoding of the process's database, which names are in.
    pub encoding: Encoding,
}

impl<M: Memory> PlanReader<'_, M> {
    /// The plans that the process is executing. `top_context` is the address of the variable `TopMemoryContext`.
    pub fn executing(&self, top_context: u64) -> Reading {
        self.read(top_context, Trees::All)
    }

    /// Like [`Self::executing`], but a plan whose nodes the server does not instrument is given an empty tree.
    pub fn instrumented(&self, top_context: u64) -> Reading {
        self.read(top_context, Trees::OnlyInstrumented)
    }

    fn read(&self, top_context: u64, trees: Trees) -> Reading {
        let fill = |address, into: &mut [u8]| self.memory.fill(address, into);
        let first = MemorySnapshot::new(&fill, self.layout, self.encoding);
        let executors = contexts::executors(&first, top_context);
        let mut plans: Vec<_> = executors
            .into_iter()
            .filter_map(|executor| Executing::read(&first, executor, top_context, trees))
            .collect();

        let second = MemorySnapshot::new(&fill, self.layout, self.encoding);
        plans.retain(|plan| {
            let executor = ActiveExecutor { query_desc: plan.query_desc, is_portal: plan.is_portal };
            Executing::read(&second, executor, top_context, trees)
                .is_some_and(|again| again.is_same_plan(plan))
        });
        Reading { plans, is_too_large: first.is_over_budget() }
    }
}
