//! A made-up executor, whole and damaged. The end-to-end tests compare real ones with EXPLAIN.

use std::{cell::Cell, sync::LazyLock};

use proptest::{collection::vec, prelude::*, test_runner::RngSeed};
use yagpcc_common::Memory;
use yagpcc_model::sql::Encoding;

use super::{reader::PlanReader, walk};
use crate::layout::{Layout, Layouts};

const BASE: u64 = 1 << 20;
const SERVERS: [(&str, &str); 4] =
    [("postgresql", "12"), ("postgresql", "18"), ("greenplum", "9.4"), ("greenplum", "12")];
static LAYOUTS: LazyLock<Layouts> = LazyLock::new(|| Layouts::load(&[]).unwrap());

/// A process's memory, from `BASE` on. Its first word is the variable `TopMemoryContext`.
struct FakeHeap {
    layout: &'static Layout,
    bytes: Vec<u8>,
    /// The words that the reader has a use for.
    written: Vec<usize>,
    executor_context: u64,
    /// A byte that is different each time that it is read.
    restless: Option<(usize, Cell<u8>)>,
}

impl Memory for FakeHeap {
    fn value<T: bytemuck::Pod>(&self, _: u64) -> Option<T> {
        unreachable!("the reader copies whole pages")
    }

    fn text(&self, _: u64, _: &mut [u8]) {
        unreachable!("the reader copies whole pages")
    }

    fn fill(&self, address: u64, into: &mut [u8]) -> bool {
        let start = usize::try_from(address.wrapping_sub(BASE)).unwrap();
        let Some(rest) = self.bytes.get(start..) else { return false };
        let len = into.len().min(rest.len());
        into[..len].copy_from_slice(&rest[..len]);
        if let Some((place, turn)) = &self.restless
            && let Some(byte) = into.get_mut(place.wrapping_sub(start))
        {
            *byte += turn.replace(turn.get() + 1);
        }
        true
    }
}

impl FakeHeap {
    fn allocate(&mut self, size: usize) -> u64 {
        self.bytes.resize(self.bytes.len() + size, 0);
        BASE + (self.bytes.len() - size) as u64
    }

    fn write(&mut self, address: u64, bytes: &[u8]) {
        let start = usize::try_from(address - BASE).unwrap();
        self.bytes[start..start + bytes.len()].copy_from_slice(bytes);
        self.written.push(start / 8 * 8);
    }

    fn set(&mut self, base: u64, fields: &[(&str, u64)]) {
        for (field, value) in fields {
            self.write(base + u64::from(self.layout.get(field).unwrap()), &value.to_ne_bytes());
        }
    }

    fn string(&mut self, text: &str) -> u64 {
        let address = self.allocate(64);
        self.write(address, text.as_bytes());
        address
    }

    fn tagged(&mut self, tag: &str) -> u64 {
        let node = self.allocate(512);
        self.write(node, &self.layout.get(tag).unwrap().to_ne_bytes());
        node
    }

    fn list(&mut self, item: u64) -> u64 {
        let list = self.allocate(32);
        let cell = self.allocate(16);
        self.write(cell, &item.to_ne_bytes());
        let first = if self.layout.get("List.head").is_some() { "List.head" } else { "List.elements" };
        self.set(list, &[("List.length", 1), (first, cell)]);
        list
    }

    /// Makes a memory context with one block. Returns the context, and the free room in the block.
    fn context(&mut self, name: &str, parent: u64) -> (u64, u64) {
        let name = self.string(name);
        let context = self.allocate(512);
        let block = self.allocate(768);
        self.set(
            context,
            &[
                ("MemoryContextData.name", name),
                ("MemoryContextData.parent", parent),
                ("sizeof(MemoryContextData)", block),
            ],
        );
        self.write(block, &context.to_ne_bytes());
        self.write(block + 24, &(block + 768).to_ne_bytes());
        if parent != 0 {
            self.set(parent, &[("MemoryContextData.firstchild", context)]);
        }
        (context, block + 64)
    }

    /// Makes a node, and returns its `Plan` and its `PlanState`.
    fn node(&mut self, tag: &str, estate: u64, child: u64) -> (u64, u64) {
        let plan = self.tagged(tag);
        let state = self.allocate(512);
        let instruments = self.allocate(512);
        self.set(plan, &[("Plan.total_cost", 2.5_f64.to_bits()), ("Plan.plan_rows", 7_f64.to_bits())]);
        self.set(
            state,
            &[
                ("PlanState.plan", plan),
                ("PlanState.state", estate),
                ("PlanState.lefttree", child),
                ("PlanState.instrument", instruments),
            ],
        );
        self.set(state, &[("PlanState.righttree", 0), ("PlanState.initPlan", 0), ("PlanState.subPlan", 0)]);
        self.set(instruments, &[("Instrumentation.ntuples", 0), ("Instrumentation.startup", 0)]);
        (plan, state)
    }

    /// Makes an executor that scans a table under that many sorts.
    fn new((product, major): (&str, &str), sorts: usize, table: &str) -> Self {
        let mut heap = Self {
            layout: LAYOUTS.find(product, major).unwrap(),
            bytes: vec![0; 8],
            written: Vec::new(),
            executor_context: 0,
            restless: None,
        };
        let (top, query_desc) = heap.context("TopMemoryContext", 0);
        let (own, estate) = heap.context("ExecutorState", top);
        heap.executor_context = own;
        heap.write(BASE, &top.to_ne_bytes());
        heap.write(estate, &heap.layout.get("T_EState").unwrap().to_ne_bytes());

        let name = heap.string(table);
        let entry = heap.allocate(512);
        let relation = heap.allocate(512);
        let planned = heap.allocate(512);
        heap.set(
            relation,
            &[(
                "RelationData.rd_rel",
                name - u64::from(heap.layout.get("FormData_pg_class.relname").unwrap()),
            )],
        );
        let range_table = heap.list(entry);
        let (scan, mut root) = heap.node("T_SeqScan", estate, 0);
        heap.set(scan, &[("Scan.scanrelid", 1)]);
        heap.set(root, &[("ScanState.ss_currentRelation", relation)]);
        for _ in 0..sorts {
            root = heap.node("T_Sort", estate, root).1;
        }
        let source = heap.string("select");
        heap.set(
            estate,
            &[
                ("EState.es_query_cxt", own),
                ("EState.es_plannedstmt", planned),
                ("EState.es_range_table", range_table),
            ],
        );
        heap.set(
            query_desc,
            &[
                ("QueryDesc.estate", estate),
                ("QueryDesc.plannedstmt", planned),
                ("QueryDesc.planstate", root),
                ("QueryDesc.sourceText", source),
            ],
        );
        heap
    }

    fn plans(&self) -> Vec<String> {
        let reader = PlanReader {
            memory: self,
            layout: self.layout,
            encoding: Encoding::default(),
            top_context: BASE,
        };
        reader.executing().plans.iter().map(|plan| plan.walked.tree.explain(|_| String::new())).collect()
    }
}

#[test]
fn a_name_stays_on_its_line() {
    for server in SERVERS {
        let estimates = "  (cost=0.00..2.50 rows=7 width=0)";
        assert_eq!(
            FakeHeap::new(server, 1, "a\n\"b").plans(),
            [format!("Sort{estimates}\n  ->  Seq Scan on \"a\u{fffd}\"\"b\"{estimates}\n")]
        );
    }
}

/// Freed memory is not cleared, and Greenplum 6 has many pointers to a context near the start of its blocks.
#[test]
fn what_is_left_of_an_earlier_executor_does_not_hide_the_present_one() {
    for server in SERVERS {
        let mut heap = FakeHeap::new(server, 1, "t");
        let whole = heap.plans();
        let earlier = heap.executor_context + 256;
        heap.write(earlier, &heap.layout.get("T_EState").unwrap().to_ne_bytes());
        heap.set(earlier, &[("EState.es_query_cxt", heap.executor_context)]);
        assert_eq!((whole.len(), heap.plans()), (1, whole), "{server:?}");
    }
}

#[test]
fn a_plan_that_changes_while_it_is_read_is_discarded() {
    let mut heap = FakeHeap::new(SERVERS[1], 1, "restless");
    assert_eq!(heap.plans().len(), 1);
    heap.restless = memchr::memmem::find(&heap.bytes, b"restless").map(|place| (place, Cell::new(0)));
    assert_eq!(heap.plans(), [""; 0]);
}

#[test]
fn a_deep_plan_is_cut_and_says_so() {
    let plan = FakeHeap::new(SERVERS[1], 500, "t").plans().remove(0);
    assert!(plan.lines().count() == 102 && plan.ends_with("left out)\n"), "{plan}");
}

/// A tag or a count, a pointer to somewhere in the heap, or anything.
fn word() -> impl Strategy<Value = u64> {
    prop_oneof![
        0..1000_u64,
        (0..1500_u64).prop_map(|place| BASE + 8 * place),
        u64::MAX - 9..=u64::MAX,
        any::<u64>()
    ]
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 1500, rng_seed: RngSeed::Fixed(8), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn damaged_memory_gives_a_bounded_plan_or_none(
        server in 0..SERVERS.len(),
        aimed in vec((any::<prop::sample::Index>(), any::<prop::sample::Index>(), prop::option::of(word())), 0..4),
        anywhere in vec((any::<prop::sample::Index>(), word()), 0..200),
    ) {
        let mut heap = FakeHeap::new(SERVERS[server], 3, "t");
        let written = heap.written.clone();
        let words = heap.bytes.len() / 8;
        for (index, word) in anywhere {
            let place = 8 * index.index(words);
            if !written.contains(&place) {
                heap.bytes[place..place + 8].copy_from_slice(&word.to_ne_bytes());
            }
        }
        // A copy of another field makes cycles, and nodes of other kinds.
        for (into, from, word) in aimed {
            let into = *into.get(&written);
            let from = *from.get(&written);
            match word {
                Some(word) => heap.bytes[into..into + 8].copy_from_slice(&word.to_ne_bytes()),
                None => heap.bytes.copy_within(from..from + 8, into),
            }
        }
        prop_assert!(heap.plans().iter().all(|plan| plan.len() < 2 * walk::MAX_PLAN_BYTES && !plan.contains(|c: char| c.is_control() && c != '\n')));
    }

    #[test]
    fn arbitrary_memory_holds_no_plan(server in 0..SERVERS.len(), words in vec(word(), 0..200)) {
        let heap = FakeHeap { bytes: bytemuck::cast_slice(&words.repeat(8)).to_vec(), ..FakeHeap::new(SERVERS[server], 0, "") };
        prop_assert!(heap.plans().is_empty());
    }
}
