//! Finds a process's executors through its tree of memory contexts. No variable leads to them all:
//! `ActivePortal` has none for INSERT, COPY, EXPLAIN ANALYZE or a function's statements.

use super::snapshot::MemorySnapshot;

const MAX_EXECUTORS: usize = 32;
const MAX_CONTEXTS: usize = 4096;

// A block starts with its context, the block before, the next, and the end of what is in use.
const NEXT_BLOCK_OFFSET: u64 = 16;
const END_OF_USE_OFFSET: u64 = 24;
const MAX_BLOCKS: usize = 256;
/// The largest block that is searched. What is looked for is small, and the server gives only large
/// things blocks of over 8 MiB.
const MAX_BLOCK_BYTES: u64 = 8 << 20;

/// An `EState` is the first thing in its context's first block, which ends within this much of the
/// context's start or of the block's.
const ESTATE_REACH: u64 = 1024;
/// Where the first block lies apart, one of this many words after the context's header points to it.
const CONTEXT_WORDS: i32 = 20;

/// An executor that is at work.
#[derive(Clone, Copy)]
pub struct ActiveExecutor {
    /// The address of its `QueryDesc`.
    pub query_desc: u64,
    /// Whether its context is a child of a portal's.
    pub is_portal: bool,
}

/// A memory context that has yet to be visited.
struct PendingContext {
    address: u64,
    /// The parent that it must name, or 0 for the top context.
    parent: u64,
    is_in_portal: bool,
}

/// The first struct in the context's blocks whose `field` holds `pointer`, and that `accepts` agrees to.
fn search(
    snapshot: &MemorySnapshot,
    context: u64,
    field: &str,
    pointer: u64,
    accepts: impl Fn(u64) -> bool,
) -> Option<u64> {
    let word = |block: u64, offset| snapshot.at::<u64>(block.checked_add(offset)?);
    let blocks = std::iter::successors(snapshot.follow(context, "sizeof(MemoryContextData)"), |&block| {
        word(block, NEXT_BLOCK_OFFSET)
    });
    blocks.take(MAX_BLOCKS).take_while(|&block| word(block, 0) == Some(context)).find_map(|block| {
        let end = word(block, END_OF_USE_OFFSET).filter(|end| end.wrapping_sub(block) <= MAX_BLOCK_BYTES)?;
        snapshot.search(block..end, field, pointer, &accepts)
    })
}

/// The `QueryDesc` of the executor whose `ExecutorState` context this is. It lies in the parent context.
fn query_desc(snapshot: &MemorySnapshot, context: u64, parent: u64) -> Option<u64> {
    let words = snapshot.array(snapshot.address(context, "sizeof(MemoryContextData)")?, CONTEXT_WORDS)?;
    let blocks = words.into_iter().rev().filter(|&block| snapshot.at(block) == Some(context));
    let estate = [context].into_iter().chain(blocks).find_map(|start| {
        let is_estate = |estate| snapshot.holds(estate, "EState.type", "T_EState");
        snapshot.search(start..start.checked_add(ESTATE_REACH)?, "EState.es_query_cxt", context, is_estate)
    })?;
    // Utility commands make executors with no plan.
    snapshot.follow(estate, "EState.es_plannedstmt")?;
    // Its `plannedstmt` would not tell: Greenplum replaces that with a copy when it dispatches.
    search(snapshot, parent, "QueryDesc.estate", estate, |candidate| {
        snapshot
            .follow(candidate, "QueryDesc.planstate")
            .and_then(|root| snapshot.follow(root, "PlanState.state"))
            == Some(estate)
    })
}

/// Whether the portal that owns this context is running. An open cursor has an executor too, which is not at work.
fn is_active_portal(snapshot: &MemorySnapshot, context: u64, parent: u64) -> bool {
    let is_active = |portal| snapshot.holds(portal, "PortalData.status", "PORTAL_ACTIVE");
    ["PortalData.portalContext", "PortalData.heap"]
        .iter()
        .any(|field| search(snapshot, parent, field, context, is_active).is_some())
}

/// The executors that are at work. Those of newer portals come first.
pub fn executors(snapshot: &MemorySnapshot, top_context: u64) -> Vec<ActiveExecutor> {
    let mut found = Vec::new();
    let Some(top) = snapshot.at(top_context) else { return found };
    let mut pending = vec![PendingContext { address: top, parent: 0, is_in_portal: false }];
    for _ in 0..MAX_CONTEXTS {
        if found.len() >= MAX_EXECUTORS {
            break;
        }
        let Some(PendingContext { address: context, parent, is_in_portal }) = pending.pop() else { break };
        if snapshot.get(context, "MemoryContextData.parent") != Some(parent) {
            continue;
        }
        if let Some(sibling) = snapshot.follow(context, "MemoryContextData.nextchild") {
            pending.push(PendingContext { address: sibling, parent, is_in_portal });
        }
        let name = snapshot.follow(context, "MemoryContextData.name").and_then(|name| snapshot.name(name));
        let name = name.unwrap_or_default();
        let is_portal = matches!(&*name, "PortalContext" | "PortalHeapMemory");
        // The caches have many contexts, and no executor.
        if name == "CacheMemoryContext" || (is_portal && !is_active_portal(snapshot, context, parent)) {
            continue;
        }
        if name == "ExecutorState"
            && let Some(query_desc) = query_desc(snapshot, context, parent)
        {
            found.push(ActiveExecutor { query_desc, is_portal: is_in_portal });
        }
        if let Some(child) = snapshot.follow(context, "MemoryContextData.firstchild") {
            pending.push(PendingContext { address: child, parent: context, is_in_portal: is_portal });
        }
    }
    found
}
