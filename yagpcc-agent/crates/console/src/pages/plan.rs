//! The part of a statement's page about its plan: its progress, what is wrong with it, and its nodes as a tree.

use maud::{Markup, html};
use yagpcc_present::{Cell, plans, statement::shown_plan, units};
use yagpcc_proto::{
    QueryInfo,
    ext::v1::{PlanNode, QueryPlan},
};

use crate::widgets::{figure, table};

const MAX_INDENT: usize = 24;

/// A figure with a bar that shows a share from 0 to 1. It is SVG, since the page's policy allows no style attributes.
fn meter(class: &str, share: Option<f64>, cell: &Cell) -> Markup {
    html! {
        @if let Some(share) = share {
            svg class={ "meter " (class) } viewBox="0 0 100 1" preserveAspectRatio="none" aria-hidden="true" {
                rect width=(format!("{:.1}", share * 100.0)) height="1" {}
            }
        }
        (known(cell))
    }
}

/// Shows a figure, which the executor may not keep.
fn known(cell: &Cell) -> Markup {
    html! { @if cell.is_missing() { span.quiet title="The executor's state does not tell" { "?" } } @else { (figure(cell)) } }
}

fn node_row(plan: &QueryPlan, index: usize, node: &PlanNode) -> Markup {
    let [done, cpu, share, rest @ ..] = plans::node_cells(node);
    html! {
        tr.costly[node.cpu_share >= plans::COSTLY_SHARE] id={ "node" (index) } {
            td.node { div {
                span.branch { ("│ ".repeat((node.depth as usize).min(MAX_INDENT))) }
                div {
                    @if !node.label.is_empty() { div.quiet { (node.label) } }
                    b { (node.title) }
                    @if node.is_current { " " span.badge.good { "now" } }
                    @for number in plans::findings_about(plan, index) { " " a.badge.warn href={ "#finding" (number) } { (number) } }
                    @for line in plans::node_lines(node) { div.quiet { (line) } }
                }
            } }
            td.n { (meter("s0", node.progress, &done)) }
            td.n { (known(&cpu)) }
            td.n { (meter("s1", Some(node.cpu_share), &share)) }
            @for cell in rest { td.n { (known(&cell)) } }
        }
    }
}

/// The findings, which belong at the top of the page.
pub fn findings(plan: &QueryPlan) -> Markup {
    html! {
        @for (number, finding) in (1..).zip(&plan.findings) {
            p.alert.finding id={ "finding" (number) } {
                @let name = html! { b { (number) ". " (plans::finding_name(finding.kind())) } };
                @if let Some(node) = finding.node { a href={ "#node" (node) } { (name) } } @else { (name) }
                ": " (finding.evidence) br; b { "Remedy" } ": " (finding.remedy)
            }
        }
    }
}

fn tree(plan: &QueryPlan) -> Markup {
    html! {
        div.scroll { table.tree {
            thead { tr { th { "Node" } @for name in plans::NODE_COLUMNS { th.n { (name) } } } }
            tbody { @for (index, node) in plan.nodes.iter().enumerate() { (node_row(plan, index, node)) } }
        } }
        p.quiet {
            @if plan.is_cut { "The rest of the plan is left out. " }
            (plans::FOOTING) " " (plans::describe_unplaced(plan).unwrap_or_default())
        }
    }
}

pub fn render(plan: &QueryPlan, info: &QueryInfo) -> Markup {
    let step = units::key(plan.step_key);
    let reads = plan.tables.iter().map(|read| {
        html! { tr {
            @for name in plans::table_cells(read) { td { (name.readable) } }
            @for amount in plans::read_cells(read) { td.n { (figure(&amount)) } }
        } }
    });
    html! {
        section.card #plan {
            h2 { "Plan" }
            @if let Some(progress) = &plan.progress { p #progress { "Progress: " (plans::describe_progress(progress)) } }
            @if let Some(note) = plans::describe_last_reading(plan) { p.quiet { (note) } }
            @if !step.is_empty() { p { "It is running " a href={ "/query/" (step) } { "a step" } ", which has a plan of its own." } }
            @if plan.nodes.is_empty() { p.quiet { (plan.why_missing) } } @else { (tree(plan)) }
            @if !plan.other_plans_text.is_empty() {
                pre.plan tabindex="0" { @if plan.nodes.is_empty() { (shown_plan(info)) } @else { (plan.other_plans_text) } }
            }
        }
        @if !plan.tables.is_empty() { div #tables { (table("Tables read", &["Table", "Index", "#Read", "#Rows"], reads, "")) } }
    }
}
