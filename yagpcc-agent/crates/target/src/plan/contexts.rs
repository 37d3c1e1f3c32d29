//! Finds a process's executors through its tree of memory contexts. No variable leads to them all:
//! `ActivePortal` has none for INSERT, COPY, EXPLAIN ANALYZE or a function's statements.

use super::image::Image;

const MAX_EXECUTORS: usize = 32;
const MAX_CONTEXTS: usize = 4096;

/// A block starts with its context, the block before, the next, and the end of what is in use.
const NEXT_BLOCK: u64 = 16;
const END_OF_USE: u64 = 24;
const MAX_BLOCKS: usize = 256;
/// What is looked for is small, and the server gives only large things blocks of over 8 MiB.
const LARGEST_BLOCK: u64 = 8 << 20;

/// An `EState` is the first thing in its context's first block, which ends within this much of the
/// context's start or of the block's.
const NEAR: u64 = 1024;
/// Where the first block lies apart, one of this many words after the context's header points to it.
const OWN_WORDS: i32 = 20;

/// The first struct in the context whose `field` holds `pointer`, and that `is_it`.
fn search(
    image: &Image,
    context: u64,
    field: &str,
    pointer: u64,
    is_it: impl Fn(u64) -> bool,
) -> Option<u64> {
    let word = |block: u64, offset| image.at::<u64>(block.checked_add(offset)?);
    let blocks = std::iter::successors(image.follow(context, "sizeof(MemoryContextData)"), |&block| {
        word(block, NEXT_BLOCK)
    });
    blocks.take(MAX_BLOCKS).take_while(|&block| word(block, 0) == Some(context)).find_map(|block| {
        let end = word(block, END_OF_USE).filter(|end| end.wrapping_sub(block) <= LARGEST_BLOCK)?;
        image.search(block..end, field, pointer, &is_it)
    })
}

fn query_desc(image: &Image, context: u64, parent: u64) -> Option<u64> {
    let own_words = image.array(image.address(context, "sizeof(MemoryContextData)")?, OWN_WORDS)?;
    let blocks = own_words.into_iter().rev().filter(|&block| image.at(block) == Some(context));
    let estate = [context].into_iter().chain(blocks).find_map(|start| {
        let is_estate = |estate| image.holds(estate, "EState.type", "T_EState");
        image.search(start..start.checked_add(NEAR)?, "EState.es_query_cxt", context, is_estate)
    })?;
    // Utility commands make executors with no plan.
    image.follow(estate, "EState.es_plannedstmt")?;
    // Its `plannedstmt` would not tell: Greenplum replaces that with a copy when it dispatches.
    search(image, parent, "QueryDesc.estate", estate, |it| {
        image.follow(it, "QueryDesc.planstate").and_then(|root| image.follow(root, "PlanState.state"))
            == Some(estate)
    })
}

/// An open cursor's executor is there too, and is not at work.
fn is_active_portal(image: &Image, context: u64, parent: u64) -> bool {
    let is_active = |portal| image.holds(portal, "PortalData.status", "PORTAL_ACTIVE");
    ["PortalData.portalContext", "PortalData.heap"]
        .iter()
        .any(|field| search(image, parent, field, context, is_active).is_some())
}

/// The `QueryDesc` of each executor that is at work, and whether it is a portal's. Newer portals come first.
pub fn executors(image: &Image, top_context: u64) -> Vec<(u64, bool)> {
    let (mut found, mut waiting) =
        (Vec::new(), Vec::from_iter(image.at(top_context).map(|top| (top, 0, false))));
    for _ in 0..MAX_CONTEXTS {
        let Some((context, parent, is_in_portal)) = waiting.pop().filter(|_| found.len() < MAX_EXECUTORS)
        else {
            break;
        };
        if image.get(context, "MemoryContextData.parent") != Some(parent) {
            continue;
        }
        waiting.extend(
            image.follow(context, "MemoryContextData.nextchild").map(|next| (next, parent, is_in_portal)),
        );
        let name = image
            .follow(context, "MemoryContextData.name")
            .and_then(|name| image.name(name))
            .unwrap_or_default();
        let is_portal = matches!(&*name, "PortalContext" | "PortalHeapMemory");
        if name == "ExecutorState" {
            found.extend(query_desc(image, context, parent).map(|it| (it, is_in_portal)));
        } else if name == "CacheMemoryContext" || (is_portal && !is_active_portal(image, context, parent)) {
            continue;
        }
        waiting.extend(
            image.follow(context, "MemoryContextData.firstchild").map(|child| (child, context, is_portal)),
        );
    }
    found
}
