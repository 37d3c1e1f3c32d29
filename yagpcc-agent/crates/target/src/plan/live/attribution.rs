//! Finds the node that a process is in, from the calls on its stack.
//!
//! The innermost address of a node on a stack does not tell, since a parent holds its children's. So each call of an
//! executor's function is matched with a node that has this function, from the outermost call in. Where several nodes
//! have it, the values that the call itself holds choose between them.

use foldhash::{HashMap, HashSet};
use object::Architecture;

use crate::{
    binary::second_arguments,
    plan::{snapshot::MemorySnapshot, walk::ExecutorNode},
    stack::{Holding, StackCopy, UnwoundFrame},
};

/// The fields whose pointers belong to one node. A function that has no more use for its node still holds one of them.
const OWN_POINTERS: [&str; 3] =
    ["PlanState.ps_ExprContext", "PlanState.ps_ProjInfo", "PlanState.ps_ResultTupleSlot"];

/// How much of a scan's own function is decoded. It only chooses what to pass to `ExecScan`.
const SCAN_FUNCTION_BYTES: usize = 128;
const ARCHITECTURE: Architecture =
    if cfg!(target_arch = "aarch64") { Architecture::Aarch64 } else { Architecture::X86_64 };

/// What a function does for a node. One node's calls come in this order, and any of them may be missing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum NodeCall<'a> {
    /// It runs any node: `ExecProcNode` on Greenplum 6, or what a node has in that field.
    Wrapper,
    /// It is at this address, which some nodes have in `ExecProcNodeReal`.
    Own(u64),
    /// It runs nodes of this kind, which hand over all their rows at once.
    AllAtOnce(&'a str),
    /// It is `ExecScan`, which most scans jump to, so that their own function leaves no frame.
    Scan,
    /// It is at this address, and fetches a scan's next row. With no filter and no projection `ExecScan` jumps to it,
    /// so that it is all that the stack has of that scan.
    Fetch(u64),
}

impl NodeCall<'_> {
    const fn rank(self) -> u8 {
        match self {
            Self::Wrapper => 0,
            Self::Own(_) | Self::AllAtOnce(_) => 1,
            Self::Scan => 2,
            Self::Fetch(_) => 3,
        }
    }
}

struct KnownNode {
    kind: Box<str>,
    parent: Option<usize>,
    is_subplan: bool,
    line: usize,
    function: Option<u64>,
    /// The functions that a scan's own function may pass to `ExecScan`.
    fetchers: Vec<u64>,
}

impl KnownNode {
    fn new(snapshot: &MemorySnapshot, node: &ExecutorNode) -> Self {
        let function = snapshot.follow(node.state, "PlanState.ExecProcNodeReal");
        let fetchers = function.filter(|_| node.kind.ends_with("Scan")).and_then(|start| {
            Some(second_arguments(ARCHITECTURE, start, &snapshot.bytes(start, SCAN_FUNCTION_BYTES)?))
        });
        Self {
            kind: node.kind.clone(),
            parent: node.parent,
            is_subplan: node.subplan.is_some(),
            line: node.line,
            function,
            fetchers: fetchers.unwrap_or_default(),
        }
    }

    fn is_run_by(&self, call: NodeCall) -> bool {
        match call {
            NodeCall::Wrapper => true,
            NodeCall::Own(function) => self.function == Some(function),
            NodeCall::AllAtOnce(kind) => *self.kind == *kind,
            NodeCall::Scan => self.kind.ends_with("Scan") && !self.kind.ends_with("BitmapIndexScan"),
            NodeCall::Fetch(function) => self.fetchers.contains(&function),
        }
    }
}

/// What tells one executor's nodes apart on a stack.
pub struct NodeFinder {
    nodes: Vec<KnownNode>,
    /// The node that each address belongs to.
    owners: HashMap<u64, usize>,
    functions: HashSet<u64>,
    fetchers: HashSet<u64>,
    wrapper: Option<u64>,
}

impl NodeFinder {
    pub fn new(snapshot: &MemorySnapshot, nodes: &[ExecutorNode]) -> Self {
        let mut owners = HashMap::default();
        for (index, node) in nodes.iter().enumerate() {
            for address in
                OWN_POINTERS.iter().filter_map(|field| snapshot.follow(node.state, field)).chain([node.state])
            {
                owners.insert(address, index);
            }
        }
        let nodes: Vec<_> = nodes.iter().map(|node| KnownNode::new(snapshot, node)).collect();
        Self {
            functions: nodes.iter().filter_map(|node| node.function).collect(),
            fetchers: nodes.iter().flat_map(|node| &node.fetchers).copied().collect(),
            nodes,
            owners,
            wrapper: None,
        }
    }

    /// Notes the function through which the top node is called, which it gets when it first runs.
    pub fn learn_wrapper(&mut self, snapshot: &MemorySnapshot, root: &ExecutorNode) {
        let wrapper = snapshot.follow(root.state, "PlanState.ExecProcNode");
        self.wrapper = wrapper.filter(|wrapper| !self.functions.contains(wrapper));
    }

    fn call<'a>(&self, frame: &'a UnwoundFrame) -> Option<NodeCall<'a>> {
        match frame.name() {
            "ExecProcNode" | "MultiExecProcNode" | "ExecProcNodeGPDB" => Some(NodeCall::Wrapper),
            "ExecScan" => Some(NodeCall::Scan),
            _ if self.wrapper == Some(frame.function) => Some(NodeCall::Wrapper),
            _ if self.functions.contains(&frame.function) => Some(NodeCall::Own(frame.function)),
            _ if self.fetchers.contains(&frame.function) => Some(NodeCall::Fetch(frame.function)),
            name => name.strip_prefix("MultiExec").map(NodeCall::AllAtOnce),
        }
    }

    fn is_below(&self, node: usize, other: usize) -> bool {
        std::iter::successors(self.nodes[node].parent, |&parent| self.nodes[parent].parent)
            .any(|above| above == other)
    }

    /// Of the nodes that a call holds, the one that it runs. It can also hold its node's children, and what its
    /// caller has left it.
    fn choose(&self, held: &[(usize, Holding)]) -> Option<usize> {
        let topmost =
            held.iter().filter(|&&(node, _)| !held.iter().any(|&(other, _)| self.is_below(node, other)));
        topmost.min_by_key(|(_, holding)| holding).map(|&(node, _)| node)
    }

    fn only_child(&self, parent: usize, call: NodeCall) -> Option<usize> {
        let is_it =
            |node: &KnownNode| node.parent == Some(parent) && !node.is_subplan && node.is_run_by(call);
        let first = self.nodes.iter().position(is_it).filter(|_| call != NodeCall::Wrapper)?;
        (!self.nodes[first + 1..].iter().any(is_it)).then_some(first)
    }

    /// The line of the node that a stack is in, or `None` if it is in none of this plan's. `frames` are from the
    /// innermost out.
    pub fn find(&self, frames: &[UnwoundFrame], stack: StackCopy) -> Option<usize> {
        let mut path = Vec::new();
        let mut last_rank = 0;
        for frame in frames.iter().rev() {
            // What a function's own statements do counts for the node that calls it.
            if frame.name().ends_with("ExecutorRun") && !path.is_empty() {
                break;
            }
            let Some(call) = self.call(frame) else { continue };
            let current: Option<usize> = path.last().copied();
            let same = current.filter(|&node| call.rank() > last_rank && self.nodes[node].is_run_by(call));
            let held: Vec<_> = frame
                .values(stack)
                .filter_map(|(value, holding)| Some((*self.owners.get(&value)?, holding)))
                .filter(|&(node, _)| {
                    self.nodes[node].is_run_by(call) && (same == Some(node) || !path.contains(&node))
                })
                .collect();
            let wrapped = same.filter(|_| last_rank == NodeCall::Wrapper.rank());
            let next =
                wrapped.or_else(|| self.choose(&held)).or(same).or_else(|| self.only_child(current?, call));
            if let Some(next) = next {
                last_rank = call.rank();
                path.extend((current != Some(next)).then_some(next));
            }
        }
        path.last().map(|&node| self.nodes[node].line)
    }
}
