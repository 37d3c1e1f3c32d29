//! Finds a process's executors through its tree of memory contexts. No variable leads to them all:
//! `ActivePortal` has none for INSERT, COPY, EXPLAIN ANALYZE or a function's statements.

use std::{cell::Cell, ops::Range};

use super::snapshot::MemorySnapshot;
use crate::process::CONTEXT_OFFSET;

const MAX_EXECUTORS: usize = 32;
const MAX_CONTEXTS: usize = 4096;
/// The most children of an executor's context that are visited. Each node of its plan has one, and those of the
/// functions that it calls are newer, and so come first.
const MAX_EXECUTOR_CHILDREN: usize = 512;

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
    /// How many more of its parent's children may be visited.
    later_siblings: usize,
}

/// The parts that are in use of a context's blocks, the newest first.
pub fn blocks<'a>(snapshot: &'a MemorySnapshot, context: u64) -> impl Iterator<Item = Range<u64>> + 'a {
    let first = snapshot.follow(context, "sizeof(MemoryContextData)");
    let blocks = std::iter::successors(first, |&block| snapshot.past(block, NEXT_BLOCK_OFFSET));
    blocks.take_while(move |&block| snapshot.at(block) == Some(context)).map(|block| {
        let end = snapshot.past::<u64>(block, END_OF_USE_OFFSET);
        block..end.filter(|end| end.wrapping_sub(block) <= MAX_BLOCK_BYTES).unwrap_or(block)
    })
}

/// The first struct in the context's blocks that holds `pointer` at `offset`, and that `accepts` agrees to.
pub fn search(
    snapshot: &MemorySnapshot,
    context: u64,
    offset: u32,
    pointer: u64,
    accepts: impl Fn(u64) -> bool,
) -> Option<u64> {
    blocks(snapshot, context)
        .take(MAX_BLOCKS)
        .find_map(|block| snapshot.search(block, offset, pointer, &accepts))
}

/// The `QueryDesc` of the executor whose `ExecutorState` context this is. It lies in the parent context.
fn query_desc(snapshot: &MemorySnapshot, context: u64, parent: u64) -> Option<u64> {
    let words = snapshot.array(snapshot.address(context, "sizeof(MemoryContextData)")?, CONTEXT_WORDS)?;
    let blocks = words.into_iter().rev().filter(|&block| snapshot.at(block) == Some(context));
    let offset = snapshot.layout.get("EState.es_query_cxt")?;
    let found = Cell::new(None);
    // Freed memory keeps the tag of an earlier `EState`, so only its `QueryDesc` proves one.
    let has_query_desc = |estate| {
        found.set(query_desc_of(snapshot, estate, parent));
        found.get().is_some()
    };
    [context].into_iter().chain(blocks).find_map(|start| {
        snapshot.search(start..start.checked_add(ESTATE_REACH)?, offset, context, has_query_desc)
    })?;
    found.get()
}

/// The `QueryDesc` in the context `parent` that leads to `estate`, if that is an `EState` with a plan.
fn query_desc_of(snapshot: &MemorySnapshot, estate: u64, parent: u64) -> Option<u64> {
    if !snapshot.holds(estate, "EState.type", "T_EState") {
        return None;
    }
    // Utility commands make executors with no plan.
    snapshot.follow(estate, "EState.es_plannedstmt")?;
    // Its `plannedstmt` would not tell: Greenplum replaces that with a copy when it dispatches.
    search(snapshot, parent, snapshot.layout.get("QueryDesc.estate")?, estate, |candidate| {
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
        .filter_map(|field| snapshot.layout.get(field))
        .any(|offset| search(snapshot, parent, offset, context, is_active).is_some())
}

/// What a process is at work on.
#[derive(Default)]
pub struct ActiveWork {
    /// Those of newer portals come first.
    pub executors: Vec<ActiveExecutor>,
    /// The memory context of a COPY.
    pub copy: Option<u64>,
}

pub fn active_work(snapshot: &MemorySnapshot, top_context: u64) -> ActiveWork {
    let mut found = ActiveWork::default();
    let Some(top) = snapshot.at(top_context) else { return found };
    let mut pending =
        vec![PendingContext { address: top, parent: 0, is_in_portal: false, later_siblings: 0 }];
    for _ in 0..MAX_CONTEXTS {
        if found.executors.len() >= MAX_EXECUTORS {
            break;
        }
        let Some(PendingContext { address: context, parent, is_in_portal, later_siblings }) = pending.pop()
        else {
            break;
        };
        if snapshot.get(context, "MemoryContextData.parent") != Some(parent) {
            continue;
        }
        if let Some(later_siblings) = later_siblings.checked_sub(1)
            && let Some(sibling) = snapshot.follow(context, "MemoryContextData.nextchild")
        {
            pending.push(PendingContext { address: sibling, parent, is_in_portal, later_siblings });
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
            found.executors.push(ActiveExecutor { query_desc, is_portal: is_in_portal });
        }
        if name == "COPY" && is_in_portal {
            found.copy = Some(context);
        }
        if let Some(child) = snapshot.follow(context, "MemoryContextData.firstchild") {
            let later_siblings = if name == "ExecutorState" { MAX_EXECUTOR_CHILDREN } else { MAX_CONTEXTS };
            pending.push(PendingContext {
                address: child,
                parent: context,
                is_in_portal: is_portal,
                later_siblings,
            });
        }
    }
    found
}

/// The child of the top context that has this name.
pub fn named(snapshot: &MemorySnapshot, top_context: u64, name: &str) -> Option<u64> {
    let first = snapshot.follow(snapshot.at(top_context)?, "MemoryContextData.firstchild");
    let children =
        std::iter::successors(first, |&child| snapshot.follow(child, "MemoryContextData.nextchild"));
    let is_named = |context, field| {
        snapshot.follow(context, field).and_then(|text| snapshot.name(text)).is_some_and(|text| text == name)
    };
    children.take(MAX_CONTEXTS).find(|&child| {
        is_named(child, "MemoryContextData.ident") || is_named(child, "MemoryContextData.name")
    })
}

/// The address of the backend's `HTAB` with this name. It lies in a child of the top context that is named after it.
pub fn hash_table(snapshot: &MemorySnapshot, top_context: u64, name: &str) -> Option<u64> {
    let context = named(snapshot, top_context, name)?;
    // The table's name follows its context in the struct.
    search(snapshot, context, CONTEXT_OFFSET, context, |table| {
        let text = table.checked_add(u64::from(CONTEXT_OFFSET) + 8).and_then(|field| snapshot.at(field));
        text.and_then(|text| snapshot.name(text)).is_some_and(|text| text == name)
    })
}
