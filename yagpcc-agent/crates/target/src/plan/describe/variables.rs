//! Writes what an expression takes from elsewhere: columns, the outputs of other nodes, parameters and subplans.

use foldhash::HashMap;

use super::{
    Describer,
    aliases::members,
    expressions::{ImplicitCasts, Scope, Writer},
    identifiers::identifier,
};
use crate::plan::{snapshot::MemorySnapshot, walk::ExecutorNode};

const SYSTEM_COLUMNS: [(&str, &str); 5] = [
    ("SelfItemPointerAttributeNumber", "ctid"),
    ("MinTransactionIdAttributeNumber", "xmin"),
    ("MaxTransactionIdAttributeNumber", "xmax"),
    ("TableOidAttributeNumber", "tableoid"),
    ("GpSegmentIdAttributeNumber", "gp_segment_id"),
];
/// Where a `String` node has its text.
const STRING_OFFSET: u64 = 8;
/// The most nodes that a value is followed down through.
const MAX_HOPS: usize = 128;
/// The first version whose EXPLAIN names a subplan's outputs, as `(InitPlan 1).col1`.
const NAMES_OUTPUTS_FROM: u32 = 17;

/// Where a parameter of the executor gets its value.
enum ParameterSource {
    /// From this expression of this `Plan`.
    Expression { expression: u64, plan: u64 },
    /// From this column of this `SubPlan`, counted from 1.
    Output { subplan: u64, column: usize },
}

/// The source of each of a plan's parameters, by its id.
pub struct Parameters(HashMap<i32, ParameterSource>);

impl Parameters {
    pub fn new(snapshot: &MemorySnapshot, nodes: &[ExecutorNode]) -> Self {
        let mut sources = HashMap::default();
        for node in nodes {
            let passed = (&*node.kind == "NestLoop").then(|| snapshot.list(node.plan, "NestLoop.nestParams"));
            for parameter in passed.flatten().into_iter().flatten() {
                let id = snapshot.get(parameter, "NestLoopParam.paramno");
                let expression = snapshot.follow(parameter, "NestLoopParam.paramval");
                let source =
                    expression.map(|expression| ParameterSource::Expression { expression, plan: node.plan });
                sources.extend(id.zip(source));
            }
            let (Some(subplan), Some(owner)) = (node.subplan, node.parent) else { continue };
            let ids = |field| snapshot.integers(subplan, field).unwrap_or_default();
            for (id, expression) in ids("SubPlan.parParam")
                .into_iter()
                .zip(snapshot.list(subplan, "SubPlan.args").unwrap_or_default())
            {
                sources.insert(id, ParameterSource::Expression { expression, plan: nodes[owner].plan });
            }
            for field in ["SubPlan.setParam", "SubPlan.paramIds"] {
                sources.extend(
                    ids(field)
                        .into_iter()
                        .zip(1..)
                        .map(|(id, column)| (id, ParameterSource::Output { subplan, column })),
                );
            }
        }
        Self(sources)
    }
}

impl Describer<'_> {
    /// The expression that is the output with this number in a list of `TargetEntry`.
    pub(super) fn output(&self, plan: u64, list: &str, number: i16) -> Option<u64> {
        let snapshot = self.snapshot;
        let mut entries = snapshot.items(plan, list)?.flatten();
        snapshot.follow(
            entries.find(|&entry| snapshot.get(entry, "TargetEntry.resno") == Some(number))?,
            "TargetEntry.expr",
        )
    }

    /// The scope of the node that gives a node its outer rows. An Append's first child stands for them all.
    pub(super) fn outer_scope(&self, scope: Scope) -> Option<Scope> {
        let snapshot = self.snapshot;
        let member = |list, place| snapshot.items(scope.plan, list)?.nth(place)?;
        let kind = self.titles.kind(scope.plan);
        let plan = match kind {
            "Append" => member("Append.appendplans", 0)?,
            "MergeAppend" => member("MergeAppend.mergeplans", 0)?,
            "Sequence" => member("Sequence.subplans", 1)?,
            _ => snapshot.follow(scope.plan, "Plan.lefttree")?,
        };
        let is_table = |&number: &u32| {
            self.titles
                .relations
                .entry(number)
                .is_some_and(|entry| snapshot.holds(entry, "RangeTblEntry.rtekind", "RTE_RELATION"))
        };
        let appended = || {
            members(snapshot, scope.plan, &format!("{kind}.apprelids")).into_iter().next().filter(is_table)
        };
        let parent_table = scope.parent_table.or_else(|| kind.ends_with("Append").then(appended)?);
        Some(Scope { plan, parent_table, ..scope })
    }

    /// Follows a variable one step, if it stands for an output of another node or for a column of an index.
    fn referent(&self, variable: u64, scope: Scope) -> Option<(u64, Scope)> {
        let snapshot = self.snapshot;
        let number = snapshot.get(variable, "Var.varattno")?;
        let refers_to = |input| snapshot.holds(variable, "Var.varno", input);
        let kind = self.titles.kind(scope.plan);
        let (scope, list) = match kind {
            _ if refers_to("OUTER_VAR") => (self.outer_scope(scope)?, "Plan.targetlist"),
            _ if refers_to("INNER_VAR") => {
                (Scope { plan: snapshot.follow(scope.plan, "Plan.righttree")?, ..scope }, "Plan.targetlist")
            }
            _ if !refers_to("INDEX_VAR") => return None,
            "ForeignScan" => (scope, "ForeignScan.fdw_scan_tlist"),
            "CustomScan" => (scope, "CustomScan.custom_scan_tlist"),
            _ => (scope, "IndexOnlyScan.indextlist"),
        };
        Some((self.output(scope.plan, list, number)?, scope))
    }

    /// Follows a variable to the column or the expression that gives it its value.
    pub(super) fn source_of(&self, mut node: u64, mut scope: Scope) -> Option<(u64, Scope)> {
        for _ in 0..MAX_HOPS {
            match self.snapshot.is(node, "T_Var").then(|| self.referent(node, scope)).flatten() {
                Some(next) => (node, scope) = next,
                None => return Some((node, scope)),
            }
        }
        None
    }

    /// The name of the column at `place` of the `RelationData` at that address, up to PostgreSQL 12.
    pub(super) fn stored_column_name(&self, relation: u64, place: usize) -> Option<String> {
        let snapshot = self.snapshot;
        let columns = snapshot.follow(relation, "RelationData.rd_att")?;
        snapshot.get::<u32>(columns, "TupleDesc.natts").filter(|&count| place < count as usize)?;
        let column = if snapshot.major() < 11 {
            snapshot.past(snapshot.follow(columns, "TupleDesc.attrs")?, 8 * place as u64)?
        } else {
            let offset = place as u64 * u64::from(snapshot.layout.get("sizeof(FormData_pg_attribute)")?);
            snapshot.address(columns, "TupleDesc.attrs")?.checked_add(offset)?
        };
        Some(identifier(&snapshot.name(snapshot.address(column, "FormData_pg_attribute.attname")?)?))
    }

    /// The name of a column of the `RangeTblEntry` at `entry`.
    pub(super) fn column_name(&self, entry: u64, number: i16) -> Option<String> {
        let snapshot = self.snapshot;
        let Ok(place) = usize::try_from(number.checked_sub(1)?) else {
            let is_it = |constant| snapshot.layout.get(constant) == Some(i32::from(number).cast_unsigned());
            let system = SYSTEM_COLUMNS.iter().find(|(constant, _)| is_it(constant)).map(|&(_, name)| name);
            return system.or((number == 0).then_some("*")).map(Into::into);
        };
        // Before PostgreSQL 13, a child table's entry has its parent's columns, which may be in another order.
        let has_aliases = snapshot
            .follow(entry, "RangeTblEntry.alias")
            .and_then(|alias| snapshot.follow(alias, "Alias.colnames"));
        if let Some(relation) =
            self.relation_of(entry).filter(|_| snapshot.major() < 13 && has_aliases.is_none())
        {
            return self.stored_column_name(relation, place);
        }
        let name =
            snapshot.items(snapshot.follow(entry, "RangeTblEntry.eref")?, "Alias.colnames")?.nth(place)??;
        Some(identifier(&snapshot.name(snapshot.past(name, STRING_OFFSET)?).filter(|name| !name.is_empty())?))
    }
}

impl Writer<'_, '_> {
    pub(super) fn variable(&mut self, node: u64, scope: Scope) -> Option<()> {
        let describer = self.describer;
        let snapshot = describer.snapshot;
        let (source, scope) = describer.source_of(node, scope)?;
        if !snapshot.is(source, "T_Var") {
            self.push("(");
            self.write(source, scope, ImplicitCasts::Shown);
            self.push(")");
            return Some(());
        }
        let table = snapshot.get(source, "Var.varno")?;
        let column = describer
            .column_name(describer.titles.relations.entry(table)?, snapshot.get(source, "Var.varattno")?)?;
        let alias = describer.aliases.get(scope.parent_table.unwrap_or(table));
        if let Some(alias) = alias.filter(|_| scope.names_tables || column == "*") {
            self.push(&format!("{alias}."));
        }
        self.push(&column);
        if !scope.names_tables {
            self.columns.push(column);
        }
        Some(())
    }

    fn subplan_name(&self, subplan: u64) -> Option<String> {
        let snapshot = self.describer.snapshot;
        let hashed = if snapshot.flag(subplan, "SubPlan.useHashTable") { "hashed " } else { "" };
        Some(format!("{hashed}{}", snapshot.name(snapshot.follow(subplan, "SubPlan.plan_name")?)?))
    }

    pub(super) fn parameter(&mut self, node: u64, scope: Scope) -> Option<()> {
        let snapshot = self.describer.snapshot;
        let id: i32 = snapshot.get(node, "Param.paramid")?;
        let is_internal = snapshot.holds(node, "Param.paramkind", "PARAM_EXEC");
        match self.describer.parameters.0.get(&id).filter(|_| is_internal) {
            Some(&ParameterSource::Expression { expression, plan }) => {
                let is_simple =
                    ["T_Var", "T_Aggref", "T_Param"].iter().any(|tag| snapshot.is(expression, tag));
                self.push(if is_simple { "" } else { "(" });
                self.write(
                    expression,
                    Scope { plan, names_tables: true, parent_table: None, ..scope },
                    ImplicitCasts::Hidden,
                );
                self.push(if is_simple { "" } else { ")" });
            }
            Some(&ParameterSource::Output { subplan, column }) if snapshot.major() >= NAMES_OUTPUTS_FROM => {
                self.push(&format!("({}).col{column}", self.subplan_name(subplan)?));
            }
            _ => self.push(&format!("${id}")),
        }
        Some(())
    }

    pub(super) fn subplan(&mut self, node: u64, scope: Scope) -> Option<()> {
        const OPENINGS: [(&str, &str); 4] = [
            ("EXISTS_SUBLINK", "EXISTS("),
            ("ALL_SUBLINK", "(ALL "),
            ("ANY_SUBLINK", "(ANY "),
            ("ARRAY_SUBLINK", "ARRAY("),
        ];
        let snapshot = self.describer.snapshot;
        let names_outputs = snapshot.major() >= NAMES_OUTPUTS_FROM;
        self.push(
            snapshot.choose(node, "SubPlan.subLinkType", &OPENINGS).filter(|_| names_outputs).unwrap_or("("),
        );
        match snapshot.follow(node, "SubPlan.testexpr").filter(|_| names_outputs) {
            Some(test) => self.write(test, scope, ImplicitCasts::Hidden),
            None => self.push(&self.subplan_name(node)?),
        }
        self.push(")");
        Some(())
    }

    pub(super) fn alternatives(&mut self, node: u64) -> Option<()> {
        let subplans = self.describer.snapshot.items(node, "AlternativeSubPlan.subplans")?.take(2);
        let names: Vec<_> = subplans.map(|subplan| self.subplan_name(subplan?)).collect::<Option<_>>()?;
        self.push(&format!("(alternatives: {})", names.join(" or ")));
        Some(())
    }
}
