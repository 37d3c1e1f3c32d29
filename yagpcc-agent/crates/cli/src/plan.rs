//! `yagpcc plan KEY`: a statement's plan, with each node's progress, rows and time, and what is wrong with it.

use anyhow::Result;
use clap::Args;
use yagpcc_model::QueryKey;
use yagpcc_present::{
    Cell, plans,
    text::{lines, one_line},
    units,
};
use yagpcc_proto::ext::v1::{GetQueryPlanRequest, PlanNode, QueryPlan, agent_client::AgentClient};

use crate::{
    client::{AgentChannel, ClientArgs, rpc_error},
    exit::FailureKind,
    output::{Format, print_json, print_json_text, print_line, print_rows},
    table::{self, Screen},
};

const MAX_TEXT_CHARACTERS: usize = 400;
const LEGEND: &str = "? not known, ~ worked out, + partial, * running now";

#[derive(Args)]
#[command(
    after_help = "Examples:\n  yagpcc plan 1772400000-4242-7\n  yagpcc plan 0-4242-7 --format explain-json > plan.json"
)]
pub struct PlanArgs {
    /// TMID-SSID-CCNT, as `yagpcc queries` prints it; TMID may be 0
    key: QueryKey,
    #[command(flatten)]
    client: ClientArgs<PlanFormat>,
}

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
enum PlanFormat {
    /// For people: readable units, and ? for what is not known
    Table,
    /// The API's own reply
    Json,
    /// A row for each node, in seconds
    Csv,
    /// As `EXPLAIN (ANALYZE, FORMAT JSON)` has it, for plan viewers
    ExplainJson,
}

pub async fn fetch(
    connection: AgentChannel,
    query_key: Option<yagpcc_proto::QueryKey>,
    with_explain_json: bool,
) -> Result<QueryPlan> {
    let request = GetQueryPlanRequest { query_key, with_explain_json };
    Ok(AgentClient::new(connection).get_query_plan(request).await.map_err(rpc_error)?.into_inner())
}

/// The lines of the tree, each with the node whose title it is, if it is one.
fn tree_lines(plan: &QueryPlan) -> Vec<(Option<&PlanNode>, String)> {
    let mut all = Vec::new();
    // The column at which the lines below each of the node's ancestors begin.
    let mut columns = Vec::new();
    for (index, node) in plan.nodes.iter().enumerate() {
        columns.truncate(node.depth as usize);
        let mut column = columns.last().copied().unwrap_or(0);
        if !node.label.is_empty() {
            all.push((None, format!("{:column$}{}", "", node.label)));
            column += 2;
        }
        let arrow = if node.depth == 0 { "" } else { "-> " };
        let current = if node.is_current { " *" } else { "" };
        let findings: Vec<_> =
            plans::findings_about(plan, index).map(|number| format!(" [{number}]")).collect();
        all.push((Some(node), format!("{:column$}{arrow}{}{current}{}", "", node.title, findings.concat())));
        let below = column + arrow.len();
        all.extend(plans::node_lines(node).into_iter().map(|line| (None, format!("{:below$}  {line}", ""))));
        columns.push(below);
    }
    all
}

fn print_tree(plan: &QueryPlan) -> Result<()> {
    let row = |(node, line): (Option<&PlanNode>, String)| {
        let mut row = node.map(plans::node_cells).unwrap_or_default().to_vec();
        row.push(Cell::text(line));
        row
    };
    let rows: Vec<_> = tree_lines(plan).into_iter().map(row).collect();
    let header = [&plans::NODE_COLUMNS[..], &["node"]].concat();
    // A condition may be wider than the terminal, and no column is worth losing for that.
    print_line(&table::render(Screen::of_stdout().of_any_width(), &header, &rows, ""))?;
    if plan.is_cut {
        print_line("... (the rest of the plan is left out)")?;
    }
    print_line(&format!("\n{}\n{LEGEND}", plans::FOOTING))?;
    plans::describe_unplaced(plan).map_or(Ok(()), |unplaced| print_line(&unplaced))
}

pub fn print_findings(plan: &QueryPlan) -> Result<()> {
    for (number, finding) in (1..).zip(&plan.findings) {
        let name = plans::finding_name(finding.kind());
        print_line(&format!("\n[{number}] {name}: {}", one_line(&finding.evidence)))?;
        print_line(&format!("    Remedy: {}", one_line(&finding.remedy)))?;
    }
    Ok(())
}

fn print_for_people(plan: &QueryPlan) -> Result<()> {
    let text = Cell::elastic(&plan.query_text).readable;
    let shown: String = text.chars().take(MAX_TEXT_CHARACTERS).collect();
    print_line(&format!("{}{}\n", one_line(&shown), if shown.len() < text.len() { "…" } else { "" }))?;
    if plan.nodes.is_empty() {
        return print_line(&format!("No plan to show. {}", one_line(&plan.why_missing)));
    }
    if let Some(progress) = &plan.progress {
        let elapsed = units::seconds(plan.elapsed_seconds).readable;
        print_line(&format!(
            "Running for {elapsed}. Progress: {}\n",
            one_line(&plans::describe_progress(progress))
        ))?;
    }
    if let Some(note) = plans::describe_last_reading(plan) {
        print_line(&format!("Status: {}. {note}\n", units::status(plan.query_status(), None)))?;
    }
    print_tree(plan)?;
    if !plan.tables.is_empty() {
        let row = |read| plans::read_cells(read).into_iter().chain(plans::table_cells(read)).collect();
        print_line("")?;
        print_rows(
            Format::Table,
            &["read", "rows", "table", "index"],
            &plan.tables.iter().map(row).collect::<Vec<_>>(),
        )?;
    }
    if plan.findings.is_empty() {
        print_line("\nNo findings.")?;
    }
    print_findings(plan)
}

fn print_csv(plan: &QueryPlan) -> Result<()> {
    let row = |node: &PlanNode| {
        let mut row = vec![Cell::count(node.depth), Cell::text(&node.label), Cell::text(&node.title)];
        row.extend(plans::node_cells(node));
        row.push(Cell::text(plans::node_lines(node).join("\n")));
        row
    };
    let header = [&["depth", "label", "title"][..], &plans::NODE_COLUMNS, &["details"]].concat();
    print_rows(Format::Csv, &header, &plan.nodes.iter().map(row).collect::<Vec<_>>())
}

pub async fn run(options: PlanArgs) -> Result<()> {
    let connection = options.client.connect().await?;
    let format = options.client.format;
    let key = Some(yagpcc_wire::key(options.key));
    let plan = fetch(connection.clone(), key, format == PlanFormat::ExplainJson).await?;
    let no_plan =
        || FailureKind::NoTarget.error(format!("there is no plan. {}", one_line(&plan.why_missing)));
    match format {
        PlanFormat::Json => print_json("yagpcc.ext.v1.QueryPlan", &plan),
        PlanFormat::Csv if plan.nodes.is_empty() => Err(no_plan()),
        PlanFormat::Csv => print_csv(&plan),
        PlanFormat::ExplainJson if plan.explain_json.is_empty() => Err(no_plan()),
        PlanFormat::ExplainJson => print_json_text(&plan.explain_json),
        PlanFormat::Table => {
            print_for_people(&plan)?;
            // The step may have ended since.
            if plan.step_key.is_some()
                && let Ok(step) = fetch(connection, plan.step_key, false).await
            {
                print_line(&format!("\nIt is running the step {}:\n", units::key(plan.step_key)))?;
                return print_for_people(&step);
            }
            if plan.other_plans_text.is_empty() {
                return Ok(());
            }
            print_line(&format!("\n{}", lines(&plan.other_plans_text)))
        }
    }
}
