//! The lines that EXPLAIN prints below each kind of node.

use yagpcc_model::plan::Detail;

use super::{
    Describer, ELIDED,
    expressions::{ImplicitCasts, Scope, Writer},
};
use crate::plan::walk::ExecutorNode;

/// An aggregate with more grouping sets than this has them elided.
const MAX_GROUPING_SETS: usize = 64;

/// Each kind's conditions that come before its filter, with their labels and their fields.
fn conditions(kind: &str) -> &'static [(&'static str, &'static str)] {
    const JOIN_FILTER: (&str, &str) = ("Join Filter", "Join.joinqual");
    match kind.trim_start_matches("Dynamic") {
        "IndexScan" => {
            &[("Index Cond", "IndexScan.indexqualorig"), ("Order By", "IndexScan.indexorderbyorig")]
        }
        "IndexOnlyScan" => {
            &[("Index Cond", "IndexOnlyScan.indexqual"), ("Order By", "IndexOnlyScan.indexorderby")]
        }
        "BitmapIndexScan" => &[("Index Cond", "BitmapIndexScan.indexqualorig")],
        "BitmapHeapScan" => &[("Recheck Cond", "BitmapHeapScan.bitmapqualorig")],
        "TidScan" => &[("TID Cond", "TidScan.tidquals")],
        "TidRangeScan" => &[("TID Cond", "TidRangeScan.tidrangequals")],
        "NestLoop" => &[JOIN_FILTER],
        "MergeJoin" => &[("Merge Cond", "MergeJoin.mergeclauses"), JOIN_FILTER],
        "HashJoin" => &[("Hash Cond", "HashJoin.hashclauses"), JOIN_FILTER],
        "Result" => &[("One-Time Filter", "Result.resconstantqual")],
        _ => &[],
    }
}

/// A list of a node's columns that is one line.
struct Keys {
    label: &'static str,
    /// The fields with their number, and with the array of their numbers among the outputs.
    count: &'static str,
    columns: &'static str,
    /// Whether those are the outputs of the node's input, and not its own.
    are_inputs: bool,
    /// The fields with the arrays of their operators and of whether NULLs come first, if they have a direction.
    order: Option<[&'static str; 2]>,
}

const fn keys(label: &'static str, count: &'static str, columns: &'static str, are_inputs: bool) -> Keys {
    Keys { label, count, columns, are_inputs, order: None }
}

const SORT_KEY: Keys = Keys {
    order: Some(["Sort.sortOperators", "Sort.nullsFirst"]),
    ..keys("Sort Key", "Sort.numCols", "Sort.sortColIdx", false)
};

impl<'a> Describer<'a> {
    fn key_lists(&self, node: &ExecutorNode) -> Vec<Keys> {
        let snapshot = self.snapshot;
        match &*node.kind {
            "Sort" if snapshot.flag(node.plan, "Sort.noduplicates") => {
                vec![Keys { label: "Sort Key (Distinct)", ..SORT_KEY }]
            }
            "Sort" => vec![SORT_KEY],
            "IncrementalSort" => vec![
                SORT_KEY,
                keys("Presorted Key", "IncrementalSort.nPresortedCols", "Sort.sortColIdx", false),
            ],
            "MergeAppend" => vec![Keys {
                order: Some(["MergeAppend.sortOperators", "MergeAppend.nullsFirst"]),
                ..keys("Sort Key", "MergeAppend.numCols", "MergeAppend.sortColIdx", false)
            }],
            "Agg" if snapshot.follow(node.plan, "Agg.groupingSets").is_some() => Vec::new(),
            "Agg" => vec![keys("Group Key", "Agg.numCols", "Agg.grpColIdx", true)],
            "Group" => vec![keys("Group Key", "Group.numCols", "Group.grpColIdx", true)],
            "Motion" => vec![keys("Merge Key", "Motion.numSortCols", "Motion.sortColIdx", false)],
            "Unique" if snapshot.is_greenplum() => {
                vec![keys("Group Key", "Unique.numCols", "Unique.uniqColIdx", false)]
            }
            "WindowAgg" if snapshot.is_greenplum() => vec![
                keys("Partition By", "WindowAgg.partNumCols", "WindowAgg.partColIdx", true),
                keys("Order By", "WindowAgg.ordNumCols", "WindowAgg.ordColIdx", true),
            ],
            _ => Vec::new(),
        }
    }

    /// What follows the key at `place` to say which way it is sorted.
    fn direction(&self, plan: u64, [operators, nulls_first]: [&str; 2], place: u64) -> Option<&'static str> {
        let snapshot = self.snapshot;
        let is_descending =
            self.catalog.is_descending(snapshot.past(snapshot.follow(plan, operators)?, 4 * place)?)?;
        let has_nulls_first = snapshot.past::<u8>(snapshot.follow(plan, nulls_first)?, place)? != 0;
        Some(match (is_descending, has_nulls_first) {
            (false, false) => "",
            (false, true) => " NULLS FIRST",
            (true, false) => " DESC NULLS LAST",
            (true, true) => " DESC",
        })
    }

    fn key_line(&self, keys: &Keys, scope: Scope) -> Option<Detail> {
        let columns: Vec<i16> = self.snapshot.counted(scope.plan, keys.columns, keys.count)?;
        let outputs = if keys.are_inputs { self.outer_scope(scope)? } else { scope };
        let order = keys.order.map(|fields| (scope.plan, fields));
        (!columns.is_empty()).then(|| self.column_line(keys.label, &columns, outputs, order))
    }

    /// The line with some of a node's `outputs`. `order` is a `Plan`, with the fields that say how it sorts them.
    fn column_line(
        &self,
        label: &str,
        columns: &[i16],
        outputs: Scope,
        order: Option<(u64, [&str; 2])>,
    ) -> Detail {
        let mut writer = Writer::new(self, label);
        writer.push(if columns.is_empty() { "()" } else { "" });
        for (place, &column) in (0..).zip(columns) {
            writer.push(if place == 0 { "" } else { ", " });
            let Some(key) =
                self.output(outputs.plan, "Plan.targetlist", column).filter(|_| !writer.is_full())
            else {
                writer.push(ELIDED);
                break;
            };
            writer.write(key, outputs, ImplicitCasts::Shown);
            if let Some((plan, fields)) = order {
                writer.push(self.direction(plan, fields, place).unwrap_or(" ..."));
            }
        }
        writer.detail
    }

    /// The lines of an aggregate's grouping sets. Those that need another order or a hash table are in a chain of further
    /// aggregates, each of which may have a sort.
    fn grouping_sets(&self, scope: Scope) -> Option<Vec<Detail>> {
        let snapshot = self.snapshot;
        let outputs = self.outer_scope(scope)?;
        let mut lines = Vec::new();
        for aggregate in [scope.plan].into_iter().chain(snapshot.list(scope.plan, "Agg.chain")?) {
            if let Some(sort) =
                snapshot.follow(aggregate, "Plan.lefttree").filter(|_| aggregate != scope.plan)
            {
                let columns: Vec<_> = snapshot.counted(sort, SORT_KEY.columns, SORT_KEY.count)?;
                lines.push(self.column_line(
                    "Sort Key",
                    &columns,
                    outputs,
                    SORT_KEY.order.map(|fields| (sort, fields)),
                ));
            }
            let is_hashed = ["AGG_HASHED", "AGG_MIXED"]
                .iter()
                .any(|way| snapshot.holds(aggregate, "Agg.aggstrategy", way));
            let all: Vec<i16> = snapshot.counted(aggregate, "Agg.grpColIdx", "Agg.numCols")?;
            for length in snapshot
                .list(aggregate, "Agg.groupingSets")?
                .into_iter()
                .map(|set| snapshot.get::<u32>(set, "List.length"))
            {
                // Each set is a prefix of the columns, and an empty one is a null list.
                let columns =
                    all.get(..length.unwrap_or(0) as usize).filter(|_| lines.len() < MAX_GROUPING_SETS)?;
                lines.push(self.column_line(
                    if is_hashed { "Hash Key" } else { "Group Key" },
                    columns,
                    outputs,
                    None,
                ));
            }
        }
        Some(lines)
    }

    /// The line with the expressions in the list that a field leads to, unless there are none.
    fn list_line(&self, label: &str, field: &str, scope: Scope) -> Option<Detail> {
        let expressions = self.snapshot.list(scope.plan, field).filter(|list| !list.is_empty())?;
        let mut writer = Writer::new(self, label);
        writer.write_all(&expressions, ", ", scope, ImplicitCasts::Shown);
        Some(writer.detail)
    }

    /// The line with the conditions in the list that a field leads to, unless there are none.
    fn condition_line(&self, label: &str, field: &str, scope: Scope) -> Option<Writer<'_, 'a>> {
        let list = |field| self.snapshot.list(scope.plan, field).filter(|list| !list.is_empty());
        // Greenplum has a join on IS NOT DISTINCT FROM in a field of its own.
        let exact = (label == "Hash Cond").then(|| list("HashJoin.hashqualclauses")).flatten();
        let conditions = exact.or_else(|| list(field))?;
        let separator = if field == "TidScan.tidquals" { " OR " } else { " AND " };
        let [open, close] = if conditions.len() > 1 { ["(", ")"] } else { ["", ""] };
        let mut writer = Writer::new(self, label);
        writer.push(open);
        writer.write_all(&conditions, separator, scope, ImplicitCasts::Hidden);
        writer.push(close);
        Some(writer)
    }

    /// A node's lines, and the columns that a scan's filter has.
    pub(super) fn details(&self, node: &ExecutorNode) -> (Vec<Detail>, Vec<String>) {
        let kind = &*node.kind;
        let scope =
            Scope { plan: node.plan, names_tables: self.aliases.are_needed, parent_table: None, depth: 0 };
        let is_scan = kind.ends_with("Scan") || kind.starts_with("Gather");
        let of_conditions = Scope {
            names_tables: if is_scan { kind == "SubqueryScan" } else { scope.names_tables },
            ..scope
        };

        let mut details: Vec<_> =
            self.key_lists(node).iter().filter_map(|keys| self.key_line(keys, scope)).collect();
        match kind {
            "Motion" if self.snapshot.holds(node.plan, "Motion.motionType", "MOTIONTYPE_HASH") => {
                details.extend(self.list_line("Hash Key", "Motion.hashExprs", scope));
            }
            "Memoize" => details.extend(self.list_line("Cache Key", "Memoize.param_exprs", scope)),
            "Agg" if self.snapshot.follow(node.plan, "Agg.groupingSets").is_some() => {
                let elided = Detail { label: "Group Key".into(), text: ELIDED.into(), ..Detail::default() };
                details.extend(self.grouping_sets(scope).unwrap_or_else(|| vec![elided]));
            }
            _ => {}
        }
        let lines = conditions(kind)
            .iter()
            .filter_map(|(label, field)| self.condition_line(label, field, of_conditions));
        details.extend(lines.map(|writer| writer.detail));
        let label = if kind == "AssertOp" { "Assert Cond" } else { "Filter" };
        let filter = self.condition_line(label, "Plan.qual", of_conditions);
        let (filter, columns) = filter.map(|writer| (writer.detail, writer.columns)).unzip();
        details.extend(filter);
        if kind.starts_with("Gather")
            && let Some(workers) = self.snapshot.get::<i32>(node.plan, &format!("{kind}.num_workers"))
        {
            details.push(Detail {
                label: "Workers Planned".into(),
                text: workers.to_string(),
                ..Detail::default()
            });
        }
        (details, columns.unwrap_or_default())
    }
}
