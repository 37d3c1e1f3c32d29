//! Reads each running executor's plan twice, and keeps those that did not change in between.

use yagpcc_common::Memory;
use yagpcc_model::{
    plan::{PlanTree, UnmaskedTree},
    sql::Encoding,
};

use super::{
    contexts::{self, ActiveExecutor},
    describe,
    snapshot::MemorySnapshot,
    titles::NodeTitles,
    walk::{self, WalkedPlan},
};
use crate::layout::Layout;

/// How much of a statement's text is read: enough to tell which statement it is.
const MAX_TEXT_BYTES: usize = 4096;

/// The addresses by which an executor is known.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ExecutorAddresses {
    pub query_desc: u64,
    pub estate: u64,
    /// Its `PlannedStmt`.
    pub planned: u64,
    /// Its statement's text.
    pub source: u64,
    /// Its top `PlanState`.
    root: u64,
}

impl ExecutorAddresses {
    /// Reads those of the executor that a `QueryDesc` has. It has none once that has ended.
    pub(super) fn read(snapshot: &MemorySnapshot, query_desc: u64) -> Option<Self> {
        let estate = snapshot.follow(query_desc, "QueryDesc.estate")?;
        snapshot.holds(estate, "EState.type", "T_EState").then_some(Self {
            query_desc,
            estate,
            planned: snapshot.follow(estate, "EState.es_plannedstmt")?,
            source: snapshot.follow(query_desc, "QueryDesc.sourceText")?,
            root: snapshot.follow(query_desc, "QueryDesc.planstate")?,
        })
    }
}

/// A plan that a process is executing.
#[derive(Clone, Debug, PartialEq)]
pub struct Executing {
    pub addresses: ExecutorAddresses,
    /// The start of its statement's text, and whether that goes on.
    pub text: (Vec<u8>, bool),
    /// Whether it belongs to a portal, as a client's statement or a cursor does.
    pub is_portal: bool,
    pub(super) walked: WalkedPlan,
}

impl Executing {
    fn read<'a>(
        snapshot: &'a MemorySnapshot<'a>,
        executor: ActiveExecutor,
        top_context: u64,
    ) -> Option<Self> {
        let addresses = ExecutorAddresses::read(snapshot, executor.query_desc)?;
        let text = snapshot.string(addresses.source, MAX_TEXT_BYTES)?;
        let titles = NodeTitles::new(snapshot, addresses.estate, top_context)?;
        let walked = walk::walk(snapshot, &titles, addresses.estate, addresses.root)?;
        Some(Self { addresses, text, is_portal: executor.is_portal, walked })
    }

    /// The plan without its estimates and its details, whose hash is its id.
    pub fn template(&self) -> String {
        self.walked.tree.print(|_, _| String::new())
    }

    /// Whether Greenplum's segments run a part of it.
    pub fn is_distributed(&self) -> bool {
        self.walked.tree.nodes.iter().any(|node| node.segments != 0)
    }

    /// Whether parallel workers run a part of it.
    pub fn is_parallel(&self) -> bool {
        self.walked.nodes.iter().any(|node| node.kind.starts_with("Gather"))
    }
}

/// What one reading of a process has found.
#[derive(Debug, Default)]
pub struct Reading {
    pub plans: Vec<Executing>,
    /// The memory context of a COPY that it is running.
    pub copy: Option<u64>,
    /// The reading was given up for its size, so there may be further plans.
    pub is_too_large: bool,
}

/// Reads plans from one process.
pub struct PlanReader<'a, M> {
    pub memory: &'a M,
    pub layout: &'a Layout,
    /// The encoding of the process's database, which names are in.
    pub encoding: Encoding,
    /// The address of the variable `TopMemoryContext`.
    pub top_context: u64,
}

impl<M: Memory> PlanReader<'_, M> {
    /// Runs `read` on the process's memory as it is now.
    pub(super) fn with_snapshot<T>(&self, read: impl for<'s> FnOnce(&'s MemorySnapshot<'s>) -> T) -> T {
        let fill = |address, into: &mut [u8]| self.memory.fill(address, into);
        read(&MemorySnapshot::new(&fill, self.layout, self.encoding))
    }

    /// The plans that the process is executing.
    pub fn executing(&self) -> Reading {
        let mut reading = self.with_snapshot(|snapshot| {
            let work = contexts::active_work(snapshot, self.top_context);
            let read = |executor| Executing::read(snapshot, executor, self.top_context);
            let plans = work.executors.into_iter().filter_map(read).collect();
            Reading { plans, copy: work.copy, is_too_large: snapshot.is_over_budget() }
        });
        self.with_snapshot(|snapshot| {
            reading.plans.retain(|plan| {
                let executor =
                    ActiveExecutor { query_desc: plan.addresses.query_desc, is_portal: plan.is_portal };
                Executing::read(snapshot, executor, self.top_context).as_ref() == Some(plan)
            });
        });
        reading
    }

    /// Where a process's plans have the text of the message at `message`. In the extended protocol, that is a copy of
    /// its portal's.
    pub fn source_of(&self, plans: &[Executing], message: u64) -> u64 {
        if plans.iter().any(|plan| plan.addresses.source == message) {
            return message;
        }
        let text = self.with_snapshot(|snapshot| snapshot.string(message, MAX_TEXT_BYTES));
        let own = plans.iter().rfind(|plan| plan.is_portal && Some(&plan.text) == text.as_ref());
        own.map_or(message, |plan| plan.addresses.source)
    }

    /// A plan with its conditions, keys and schemas. `None` unless two readings of those agree, and the plan is still
    /// being executed after them.
    pub fn describe(&self, plan: &Executing) -> Option<UnmaskedTree> {
        let read = || -> Option<(PlanTree, bool)> {
            self.with_snapshot(|snapshot| {
                let tree = describe::whole_tree(snapshot, plan, self.top_context)?;
                let parameters = snapshot.follow(plan.addresses.query_desc, "QueryDesc.params");
                let count = |list| snapshot.get::<i32>(list, "ParamListInfoData.numParams");
                Some((tree, parameters.is_some_and(|list| count(list) != Some(0))))
            })
        };
        let (tree, has_parameters) = read().filter(|first| read().as_ref() == Some(first))?;
        let is_executing = self.with_snapshot(|snapshot| {
            ExecutorAddresses::read(snapshot, plan.addresses.query_desc) == Some(plan.addresses)
                && snapshot.string(plan.addresses.source, MAX_TEXT_BYTES).as_ref() == Some(&plan.text)
        });
        is_executing.then(|| UnmaskedTree::new(tree, has_parameters))
    }
}
