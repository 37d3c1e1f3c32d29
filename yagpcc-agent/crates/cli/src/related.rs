//! The part of `yagpcc query KEY` about what belongs with the statement: rules' hits, and its waits, steps, cursor
//! and transaction.

use anyhow::Result;
use yagpcc_present::{listings, local_time, rules, text::one_line, units, waits};
use yagpcc_proto::{
    QueryStat,
    ext::v1::{
        GetRelatedQueriesRequest, ListedQuery, RelatedQueries, RuleHit, Wait, history_client::HistoryClient,
    },
};

use crate::{
    client::AgentChannel,
    listed,
    output::{Format, print_line, print_rows},
};

const MAX_INDENT: usize = 8;
const MAX_STATEMENT_CHARACTERS: usize = 300;

pub async fn fetch(connection: AgentChannel, stat: &QueryStat) -> Result<RelatedQueries, tonic::Status> {
    let request = GetRelatedQueriesRequest { query_key: stat.query_key };
    Ok(HistoryClient::new(connection).get_related_queries(request).await?.into_inner())
}

fn print_wait(wait: &Wait, is_going_on: bool) -> Result<()> {
    let (verb, length) = if is_going_on {
        ("Has waited", waits::waited(wait.seconds, wait.precision()))
    } else {
        ("Waited", waits::length(wait))
    };
    let since = local_time::cell(wait.start_time).readable;
    print_line(&format!(
        "\n{verb} {} for {}, from {since}:",
        length.readable,
        one_line(&waits::wanted(wait))
    ))?;
    for line in waits::blocker_lines(wait) {
        print_line(&format!("  {:<7}{}", line.role, one_line(&line.text)))?;
        let Some(blocker) = line.blocker else { continue };
        if let Some(statement) = &blocker.statement {
            let text = waits::locking_statement(blocker).split_whitespace().collect::<Vec<_>>().join(" ");
            let text: String = text.chars().take(MAX_STATEMENT_CHARACTERS).collect();
            print_line(&format!("  {:<7}{} {}", "", units::key(statement.query_key), one_line(&text)))?;
        }
    }
    Ok(())
}

fn print_waits(stat: &QueryStat, recorded: &[Wait]) -> Result<()> {
    for wait in recorded {
        print_wait(wait, !wait.is_over && stat.lock_wait.is_some())?;
    }
    // A wait is recorded only once it has lasted a second.
    match &stat.lock_wait {
        Some(wait) if recorded.last().is_none_or(|last| last.is_over) => print_wait(wait, true),
        _ => Ok(()),
    }
}

fn print_steps(stat: &QueryStat, related: &RelatedQueries) -> Result<()> {
    let row = |step: &ListedQuery| {
        let depth = usize::try_from(step.query_level - stat.query_level - 1).unwrap_or(0);
        listed::row(step, &"  ".repeat(depth.min(MAX_INDENT)))
    };
    let mut rows: Vec<_> = related.steps.iter().map(row).collect();
    if rows.is_empty() {
        return Ok(());
    }
    rows.extend(related.steps_left_out.map(|left_out| listed::left_out_row(left_out, "step")));
    print_line("\nIts steps:")?;
    print_rows(Format::Table, &listed::header(), &rows)
}

fn print_rule_hits(hits: &[RuleHit]) -> Result<()> {
    for (index, hit) in hits.iter().enumerate() {
        let gap = if index == 0 { "\n" } else { "" };
        print_line(&format!("{gap}{}", one_line(&rules::describe_hit(hit))))?;
        if hit.profile_id != 0 {
            print_line(&format!("`yagpcc profile --id {}` writes its flame graph.", hit.profile_id))?;
        }
    }
    Ok(())
}

pub fn print(stat: &QueryStat, related: &RelatedQueries) -> Result<()> {
    print_rule_hits(&related.rule_hits)?;
    print_waits(stat, &related.waits)?;
    print_steps(stat, related)?;
    for (title, queries) in
        [("Its cursor", related.cursor.as_slice()), ("Its cursor was used by", &related.fetches)]
    {
        if !queries.is_empty() {
            print_line(&format!("\n{title}:"))?;
            let rows: Vec<_> = queries.iter().map(|query| listed::row(query, "")).collect();
            print_rows(Format::Table, &listed::header(), &rows)?;
        }
    }
    if let Some(transaction) = &related.transaction {
        print_line(&format!("\nIts transaction: {}", listings::describe_transaction(transaction)))?;
        print_line(&format!("In all: {}", listings::describe_cost(transaction.cost.as_ref())))?;
        let mark = |query: &ListedQuery| if listings::key(query) == stat.query_key { "> " } else { "  " };
        print_rows(
            Format::Table,
            &listed::header(),
            &listed::rows_with_gaps(&related.transaction_queries, mark),
        )?;
    }
    if related.lacks_history {
        eprintln!(
            "yagpcc: history did not answer, so some of its waits, steps or transaction may be left out"
        );
    }
    Ok(())
}
