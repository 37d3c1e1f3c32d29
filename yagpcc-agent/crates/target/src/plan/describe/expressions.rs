//! Writes an expression of a plan as EXPLAIN does.

use yagpcc_model::plan::Detail;

use super::{
    Describer, ELIDED, constants,
    types::{BOOLEAN, INTEGER, NUMERIC, UNKNOWN},
};

/// Past this much text, or this many levels, the rest of an expression is elided.
const MAX_TEXT_BYTES: usize = 4096;
const MAX_DEPTH: usize = 64;
/// The most nodes that are visited for one line, some of which may add nothing to it.
const MAX_VISITS: usize = 4096;

/// Bits of `Aggref.aggsplit`.
const SPLIT_COMBINES: u32 = 1;
const SPLIT_SKIPS_FINAL: u32 = 2;

const NULL_TESTS: [(&str, &str); 2] = [("IS_NULL", " IS NULL)"), ("IS_NOT_NULL", " IS NOT NULL)")];
const BOOLEAN_TESTS: [(&str, &str); 6] = [
    ("IS_TRUE", " IS TRUE)"),
    ("IS_NOT_TRUE", " IS NOT TRUE)"),
    ("IS_FALSE", " IS FALSE)"),
    ("IS_NOT_FALSE", " IS NOT FALSE)"),
    ("IS_UNKNOWN", " IS UNKNOWN)"),
    ("IS_NOT_UNKNOWN", " IS NOT UNKNOWN)"),
];
const SESSION_VALUES: [(&str, &str); 5] = [
    ("SVFOP_CURRENT_DATE", "CURRENT_DATE"),
    ("SVFOP_CURRENT_TIMESTAMP", "CURRENT_TIMESTAMP"),
    ("SVFOP_LOCALTIMESTAMP", "LOCALTIMESTAMP"),
    ("SVFOP_CURRENT_USER", "CURRENT_USER"),
    ("SVFOP_SESSION_USER", "SESSION_USER"),
];

/// Whether the casts that the server has added by itself are written.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ImplicitCasts {
    Shown,
    Hidden,
}

/// Where an expression stands.
#[derive(Clone, Copy)]
pub struct Scope {
    /// The `Plan` whose inputs its variables refer to.
    pub plan: u64,
    /// Whether a column is written with its table's name.
    pub names_tables: bool,
    /// The entry of the range table for the partitioned table whose Append lies between the line and here.
    pub parent_table: Option<u32>,
    pub depth: usize,
}

/// One line of a plan that is being written.
pub struct Writer<'d, 'a> {
    pub describer: &'d Describer<'a>,
    pub detail: Detail,
    /// The columns of tables that the line has, each as often as it has it.
    pub columns: Vec<String>,
    visits: usize,
}

impl<'d, 'a> Writer<'d, 'a> {
    pub fn new(describer: &'d Describer<'a>, label: &str) -> Self {
        let detail = Detail { label: label.into(), ..Detail::default() };
        Self { describer, detail, columns: Vec::new(), visits: 0 }
    }

    pub fn push(&mut self, text: &str) {
        self.detail.text += text;
    }

    pub const fn is_full(&self) -> bool {
        self.detail.text.len() > MAX_TEXT_BYTES || self.visits > MAX_VISITS
    }

    /// Writes an expression, or elides it if it is of an unknown kind or cannot be read.
    pub fn write(&mut self, node: u64, scope: Scope, casts: ImplicitCasts) {
        let (length, constants) = (self.detail.text.len(), self.detail.constants.len());
        self.visits += 1;
        let inner = Scope { depth: scope.depth + 1, ..scope };
        if self.is_full() || scope.depth > MAX_DEPTH || self.try_write(node, inner, casts).is_none() {
            self.detail.text.truncate(length);
            self.detail.constants.truncate(constants);
            self.push(ELIDED);
        }
    }

    /// Writes expressions with `separator` between them.
    pub fn write_all(&mut self, nodes: &[u64], separator: &str, scope: Scope, casts: ImplicitCasts) {
        for (place, &node) in nodes.iter().enumerate() {
            self.push(if place == 0 { "" } else { separator });
            let is_last = self.is_full();
            self.write(node, scope, casts);
            if is_last {
                break;
            }
        }
    }

    /// Writes the expressions in the list that a field leads to, between an opening and a closing text.
    fn enclose(
        &mut self,
        node: u64,
        field: &str,
        [open, separator, close]: [&str; 3],
        scope: Scope,
    ) -> Option<()> {
        let arguments = self.describer.snapshot.list(node, field)?;
        self.push(open);
        self.write_all(&arguments, separator, scope, ImplicitCasts::Shown);
        self.push(close);
        Some(())
    }

    fn try_write(&mut self, node: u64, scope: Scope, casts: ImplicitCasts) -> Option<()> {
        let snapshot = self.describer.snapshot;
        match self.describer.titles.kind(node) {
            "Var" => self.variable(node, scope),
            "Param" => self.parameter(node, scope),
            "SubPlan" => self.subplan(node, scope),
            "AlternativeSubPlan" => self.alternatives(node),
            "Const" => self.constant(node, Label::WhereNeeded),
            "OpExpr" => self.operator(node, scope),
            "DistinctExpr" => self.enclose(node, "OpExpr.args", ["(", " IS DISTINCT FROM ", ")"], scope),
            "NullIfExpr" => self.enclose(node, "OpExpr.args", ["NULLIF(", ", ", ")"], scope),
            "ScalarArrayOpExpr" => {
                let operator = self.operator_name(node, "ScalarArrayOpExpr.opno");
                let quantifier = if snapshot.flag(node, "ScalarArrayOpExpr.useOr") { "ANY" } else { "ALL" };
                self.enclose(
                    node,
                    "ScalarArrayOpExpr.args",
                    ["(", &format!(" {operator} {quantifier} ("), "))"],
                    scope,
                )
            }
            "BoolExpr" => self.boolean(node, scope),
            "NullTest" => self.test(node, ["NullTest.arg", "NullTest.nulltesttype"], &NULL_TESTS, scope),
            "BooleanTest" => {
                self.test(node, ["BooleanTest.arg", "BooleanTest.booltesttype"], &BOOLEAN_TESTS, scope)
            }
            "FuncExpr" => self.function(node, scope, casts),
            "Aggref" => self.aggregate(node, node, scope),
            "WindowFunc" => {
                let name = self.function_name(node, "WindowFunc.winfnoid");
                let star = if snapshot.flag(node, "WindowFunc.winstar") { "*" } else { "" };
                self.enclose(node, "WindowFunc.args", [&format!("{name}({star}"), ", ", ") OVER (?)"], scope)
            }
            "RelabelType" => self.conversion(node, "RelabelType", "relabelformat", scope, casts),
            kind @ ("CoerceViaIO" | "ArrayCoerceExpr") => {
                self.conversion(node, kind, "coerceformat", scope, casts)
            }
            "CaseExpr" => self.case(node, scope),
            "CoalesceExpr" => self.enclose(node, "CoalesceExpr.args", ["COALESCE(", ", ", ")"], scope),
            "MinMaxExpr" => {
                let name = snapshot.choose(
                    node,
                    "MinMaxExpr.op",
                    &[("IS_GREATEST", "GREATEST("), ("IS_LEAST", "LEAST(")],
                )?;
                self.enclose(node, "MinMaxExpr.args", [name, ", ", ")"], scope)
            }
            "ArrayExpr" => self.enclose(node, "ArrayExpr.elements", ["ARRAY[", ", ", "]"], scope),
            "RowExpr" => self.enclose(node, "RowExpr.args", ["ROW(", ", ", ")"], scope),
            "SQLValueFunction" => {
                self.push(snapshot.choose(node, "SQLValueFunction.op", &SESSION_VALUES)?);
                Some(())
            }
            _ => None,
        }
    }

    fn operator_name(&self, node: u64, field: &str) -> String {
        let name =
            self.describer.snapshot.get(node, field).and_then(|oid| self.describer.catalog.operator(oid));
        name.unwrap_or_else(|| ELIDED.into())
    }

    fn function_name(&self, node: u64, field: &str) -> String {
        let name =
            self.describer.snapshot.get(node, field).and_then(|oid| self.describer.catalog.function(oid));
        name.map_or_else(|| ELIDED.into(), |name| name.to_string())
    }

    fn operator(&mut self, node: u64, scope: Scope) -> Option<()> {
        let name = self.operator_name(node, "OpExpr.opno");
        match self.describer.snapshot.list_length(node, "OpExpr.args")? {
            1 => self.enclose(node, "OpExpr.args", [&format!("({name} "), "", ")"], scope),
            _ => self.enclose(node, "OpExpr.args", ["(", &format!(" {name} "), ")"], scope),
        }
    }

    fn boolean(&mut self, node: u64, scope: Scope) -> Option<()> {
        let snapshot = self.describer.snapshot;
        let words = [("AND_EXPR", " AND "), ("OR_EXPR", " OR "), ("NOT_EXPR", "NOT ")];
        let word = snapshot.choose(node, "BoolExpr.boolop", &words)?;
        self.push(if word == "NOT " { "(NOT " } else { "(" });
        self.write_all(&snapshot.list(node, "BoolExpr.args")?, word, scope, ImplicitCasts::Hidden);
        self.push(")");
        Some(())
    }

    fn test(
        &mut self,
        node: u64,
        [argument, kind]: [&str; 2],
        words: &[(&str, &str)],
        scope: Scope,
    ) -> Option<()> {
        let snapshot = self.describer.snapshot;
        self.push("(");
        self.write(snapshot.follow(node, argument)?, scope, ImplicitCasts::Shown);
        self.push(snapshot.choose(node, kind, words)?);
        Some(())
    }

    fn constant(&mut self, node: u64, label: Label) -> Option<()> {
        let snapshot = self.describer.snapshot;
        let oid = snapshot.get(node, "Const.consttype")?;
        let modifier = snapshot.get(node, "Const.consttypmod")?;
        let mut needs_label = true;
        if snapshot.flag(node, "Const.constisnull") {
            self.push("NULL");
        } else if let Some(value) = constants::value(snapshot, oid, snapshot.get(node, "Const.constvalue")?) {
            let is_bare = match oid {
                INTEGER => !value.starts_with('-'),
                NUMERIC => value.starts_with(|first: char| first.is_ascii_digit()) && value.contains('.'),
                _ => false,
            };
            needs_label = !matches!(oid, BOOLEAN | UNKNOWN) && (!is_bare || modifier >= 0);
            let start = self.detail.text.len();
            match oid {
                BOOLEAN => self.push(if value == "t" { "true" } else { "false" }),
                _ if is_bare => self.push(&value),
                _ => self.push(&format!("'{}'", value.replace('\'', "''"))),
            }
            self.detail.constants.push(start..self.detail.text.len());
        } else {
            self.push(ELIDED);
        }
        if needs_label && label == Label::WhereNeeded {
            self.push(&format!("::{}", self.describer.type_name(oid, modifier)));
        }
        Some(())
    }

    fn cast(&mut self, argument: u64, oid: u32, modifier: i32, scope: Scope) -> Option<()> {
        let snapshot = self.describer.snapshot;
        let is_literal = snapshot.is(argument, "T_Const")
            && snapshot.get(argument, "Const.consttype") == Some(oid)
            && snapshot.get(argument, "Const.consttypmod") == Some(-1_i32);
        if is_literal {
            self.constant(argument, Label::Never)?;
        } else {
            self.push("(");
            self.write(argument, scope, ImplicitCasts::Hidden);
            self.push(")");
        }
        self.push(&format!("::{}", self.describer.type_name(oid, modifier)));
        Some(())
    }

    /// Writes a node of that `kind`, which changes its argument's type without a function.
    fn conversion(
        &mut self,
        node: u64,
        kind: &str,
        format: &str,
        scope: Scope,
        casts: ImplicitCasts,
    ) -> Option<()> {
        let snapshot = self.describer.snapshot;
        let field = |name: &str| format!("{kind}.{name}");
        let argument = snapshot.follow(node, &field("arg"))?;
        if casts == ImplicitCasts::Hidden && snapshot.holds(node, &field(format), "COERCE_IMPLICIT_CAST") {
            self.write(argument, scope, casts);
            return Some(());
        }
        let modifier = snapshot.get(node, &field("resulttypmod")).unwrap_or(-1);
        self.cast(argument, snapshot.get(node, &field("resulttype"))?, modifier, scope)
    }

    fn function(&mut self, node: u64, scope: Scope, casts: ImplicitCasts) -> Option<()> {
        let snapshot = self.describer.snapshot;
        let has_format = |format| snapshot.holds(node, "FuncExpr.funcformat", format);
        let arguments = snapshot.list(node, "FuncExpr.args")?;
        if has_format("COERCE_IMPLICIT_CAST") && casts == ImplicitCasts::Hidden {
            self.write(*arguments.first()?, scope, casts);
            return Some(());
        }
        if has_format("COERCE_IMPLICIT_CAST") || has_format("COERCE_EXPLICIT_CAST") {
            // A cast to a length has that as its second argument.
            let length = arguments.get(1).filter(|&&second| snapshot.is(second, "T_Const"));
            let modifier = length.and_then(|&length| snapshot.get(length, "Const.constvalue")).unwrap_or(-1);
            return self.cast(
                *arguments.first()?,
                snapshot.get(node, "FuncExpr.funcresulttype")?,
                modifier,
                scope,
            );
        }
        let name = self.function_name(node, "FuncExpr.funcid");
        match (&*name, &arguments[..]) {
            ("\"extract\"", &[part, from]) if has_format("COERCE_SQL_SYNTAX") => {
                let part = constants::value(
                    snapshot,
                    snapshot.get(part, "Const.consttype")?,
                    snapshot.get(part, "Const.constvalue")?,
                )?;
                let is_word = part.bytes().all(|byte| byte.is_ascii_alphabetic() || byte == b'_');
                self.push(&format!("EXTRACT({} FROM ", is_word.then_some(part)?));
                self.write(from, scope, ImplicitCasts::Hidden);
            }
            ("\"substring\"", [_, _] | [_, _, _]) if has_format("COERCE_SQL_SYNTAX") => {
                for (word, &argument) in ["SUBSTRING(", " FROM ", " FOR "].into_iter().zip(&arguments) {
                    self.push(word);
                    self.write(argument, scope, ImplicitCasts::Hidden);
                }
            }
            (_, [before @ .., last]) if snapshot.flag(node, "FuncExpr.funcvariadic") => {
                self.push(&format!("{name}("));
                self.write_all(before, ", ", scope, ImplicitCasts::Shown);
                self.push(if before.is_empty() { "VARIADIC " } else { ", VARIADIC " });
                self.write(*last, scope, ImplicitCasts::Shown);
            }
            _ => {
                self.push(&format!("{name}("));
                self.write_all(&arguments, ", ", scope, ImplicitCasts::Shown);
            }
        }
        self.push(")");
        Some(())
    }

    /// Writes an aggregate. One that combines partial results is written as those are, which makes it the `original`.
    fn aggregate(&mut self, node: u64, original: u64, scope: Scope) -> Option<()> {
        let snapshot = self.describer.snapshot;
        let split = |aggregate| snapshot.get::<u32>(aggregate, "Aggref.aggsplit").unwrap_or(0);
        let entries = snapshot.list(node, "Aggref.args")?;
        let is_shown = |entry: &u64| !snapshot.flag(*entry, "TargetEntry.resjunk");
        let expression = |entry| snapshot.follow(entry, "TargetEntry.expr");
        let arguments: Vec<_> =
            entries.into_iter().filter(is_shown).map(expression).collect::<Option<_>>()?;
        if split(node) & SPLIT_COMBINES != 0 && node == original {
            let (partial, scope) = self.describer.source_of(*arguments.first()?, scope)?;
            return snapshot
                .is(partial, "T_Aggref")
                .then(|| self.partial_aggregate(partial, original, scope))?;
        }
        snapshot.get::<u8>(node, "Aggref.aggkind").filter(|&kind| kind == b'n')?;
        self.push(if split(original) & SPLIT_SKIPS_FINAL == 0 { "" } else { "PARTIAL " });
        self.push(&format!("{}(", self.function_name(node, "Aggref.aggfnoid")));
        self.push(if snapshot.follow(node, "Aggref.aggdistinct").is_some() { "DISTINCT " } else { "" });
        self.push(if snapshot.flag(node, "Aggref.aggstar") { "*" } else { "" });
        self.write_all(&arguments, ", ", scope, ImplicitCasts::Shown);
        self.push(if snapshot.follow(node, "Aggref.aggorder").is_some() { " ORDER BY ..." } else { "" });
        if let Some(filter) = snapshot.follow(node, "Aggref.aggfilter") {
            self.push(") FILTER (WHERE ");
            self.write(filter, scope, ImplicitCasts::Hidden);
        }
        self.push(")");
        Some(())
    }

    /// Writes the aggregate that `original` combines, past any further ones that combine on the way.
    fn partial_aggregate(&mut self, mut node: u64, original: u64, mut scope: Scope) -> Option<()> {
        let snapshot = self.describer.snapshot;
        while snapshot.get::<u32>(node, "Aggref.aggsplit")? & SPLIT_COMBINES != 0 {
            let entry = snapshot.items(node, "Aggref.args")?.next()??;
            scope.depth = Some(scope.depth + 1).filter(|&depth| depth <= MAX_DEPTH)?;
            (node, scope) = self.describer.source_of(snapshot.follow(entry, "TargetEntry.expr")?, scope)?;
        }
        (node != original).then(|| self.aggregate(node, original, scope))?
    }

    fn case(&mut self, node: u64, scope: Scope) -> Option<()> {
        let snapshot = self.describer.snapshot;
        let tested = snapshot.follow(node, "CaseExpr.arg");
        self.push("CASE");
        if let Some(tested) = tested {
            self.push(" ");
            self.write(tested, scope, ImplicitCasts::Shown);
        }
        for branch in snapshot.list(node, "CaseExpr.args")? {
            if self.is_full() {
                return None;
            }
            let mut condition = snapshot.follow(branch, "CaseWhen.expr")?;
            // The value that is tested is the first operand of each condition.
            if tested.is_some() && snapshot.is(condition, "T_OpExpr") {
                condition = *snapshot.list(condition, "OpExpr.args")?.get(1)?;
            }
            self.push(" WHEN ");
            self.write(condition, scope, ImplicitCasts::Hidden);
            self.push(" THEN ");
            self.write(snapshot.follow(branch, "CaseWhen.result")?, scope, ImplicitCasts::Shown);
        }
        self.push(" ELSE ");
        self.write(snapshot.follow(node, "CaseExpr.defresult")?, scope, ImplicitCasts::Shown);
        self.push(" END");
        Some(())
    }
}

/// Whether a constant is followed by its type.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Label {
    WhereNeeded,
    Never,
}
