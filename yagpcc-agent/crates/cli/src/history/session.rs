//! `yagpcc history --session` and `yagpcc history transactions`.

use anyhow::Result;
use yagpcc_model::Metric;
use yagpcc_present::{Cell, Mark, listings, local_time, text::one_line, units};
use yagpcc_proto::{
    SessionKey,
    ext::v1::{self as ext, history_client::HistoryClient},
};

use super::{options::HistoryArgs, run::print_reply, tables::HistoryTables};
use crate::{
    client::{AgentChannel, rpc_error},
    exit::FailureKind,
    listed,
    output::{Format, print_line},
};

const MAX_PAGE_ROWS: u32 = 1000;

/// Reads a session's id, with its epoch before it or not. The key of one of its statements will do too.
pub fn parse_session(text: &str) -> Result<SessionKey, &'static str> {
    match text.trim().split('-').map(str::parse).collect::<Result<Vec<u32>, _>>().as_deref() {
        Ok(&[id]) => Ok(SessionKey { sess_id: id.into(), tm_id: 0 }),
        Ok(&[epoch, id] | &[epoch, id, _]) => Ok(SessionKey { sess_id: id.into(), tm_id: epoch.into() }),
        _ => Err("it is a session's id, TMID-ID, or the key of one of its statements"),
    }
}

fn transaction_row(transaction: &ext::Transaction) -> Vec<Cell> {
    let first = transaction.first_query.clone().unwrap_or_default();
    let mut row = vec![
        local_time::cell(transaction.start_time),
        Cell::text(units::key(first.query_key)),
        Cell::text(&transaction.user),
        Cell::text(&transaction.application_name),
        Cell::text(listings::outcome(transaction)),
        Cell::text(if transaction.has_blocked { "yes" } else { "" }),
    ];
    row.extend(listings::transaction_figures(transaction));
    row.extend(listings::costs(transaction.cost.as_ref()));
    row.push(Cell::elastic(&first.query_text));
    row
}

pub async fn transactions(
    options: &HistoryArgs,
    history: &mut HistoryClient<AgentChannel>,
    tables: &HistoryTables,
) -> Result<()> {
    let request = ext::ListTransactionsRequest {
        filter: Some(options.filter()),
        session: options.session,
        order_by: options.sort.clone().unwrap_or_default(),
        limit: options.limit.unwrap_or(0),
    };
    let reply = history.list_transactions(request).await.map_err(rpc_error)?.into_inner();
    let names = ["started", "key", "user", "application", "outcome", "blocked", "length", "idle", "calls"];
    let header = [&names[..], &Metric::COMMON.map(|(name, _)| name), &["query"]].concat();
    print_reply(tables.format, "ListTransactionsResponse", &reply, reply.coverage.as_ref(), || {
        tables.print_marked(&header, reply.transactions.iter().map(transaction_row))
    })
}

/// Joins pages until there are `limit` statements, or no more.
async fn fetch_log(
    history: &mut HistoryClient<AgentChannel>,
    mut request: ext::GetSessionLogRequest,
    limit: u32,
) -> Result<ext::SessionLog> {
    let mut whole = ext::SessionLog::default();
    loop {
        request.limit = limit.saturating_sub(whole.queries.len().try_into()?).min(MAX_PAGE_ROWS);
        let page = history.get_session_log(request.clone()).await.map_err(rpc_error)?.into_inner();
        let queries = [whole.queries, page.queries].concat();
        let transactions = [whole.transactions, page.transactions].concat();
        whole = ext::SessionLog { queries, transactions, coverage: whole.coverage.or(page.coverage), ..page };
        if whole.next_page_token.is_empty() || whole.queries.len() >= limit as usize {
            return Ok(whole);
        }
        request.page_token.clone_from(&whole.next_page_token);
    }
}

/// CSV has a row for each statement and nothing else, so a column says what is left out.
fn print_csv(log: &ext::SessionLog, tables: &HistoryTables) -> Result<()> {
    let row = |query: &ext::ListedQuery| {
        let left_out = query.left_out_before.unwrap_or_default();
        let mut row = listed::row(query, "");
        row.push(local_time::cell(query.end_time));
        row.push(Cell::count(left_out.count).marked_if(left_out.may_be_more, Mark::Partial));
        row
    };
    tables.print_marked(
        &[&listed::header()[..], &["ended", "left_out_before"]].concat(),
        log.queries.iter().map(row),
    )
}

fn print_table(log: &ext::SessionLog, tables: &HistoryTables) -> Result<()> {
    if let Some(totals) = &log.totals {
        let key = totals.session_key.unwrap_or_default();
        let application = if totals.application_name.is_empty() {
            String::new()
        } else {
            format!(" ({})", totals.application_name)
        };
        print_line(&one_line(&format!(
            "Session {}-{}, {} in {}{application}, from {} {} {}",
            key.tm_id,
            key.sess_id,
            totals.user,
            totals.database,
            local_time::cell(totals.start_time).readable,
            if totals.is_over { "to" } else { "and last seen at" },
            local_time::cell(totals.end_time).readable,
        )))?;
    }
    let has_many_gaps = listed::has_many_gaps(&log.queries);
    let mut rows = listed::rows_with_gaps(&log.queries, |_| "");
    let after = log.left_out_after.filter(|left_out| left_out.count > 0 || !has_many_gaps);
    rows.extend(after.map(|left_out| listed::left_out_row(left_out, "statement")));
    tables.print_marked(&listed::header(), rows.into_iter())?;
    for transaction in &log.transactions {
        let start = listed::precise_time(transaction.start_time).readable;
        print_line(&format!("Transaction from {start}: {}", listings::describe_transaction(transaction)))?;
    }
    if let Some(totals) = &log.totals {
        let count = totals.statement_count.map(|count| format!("statements {count}, ")).unwrap_or_default();
        print_line(&format!("The whole session: {count}{}", listings::describe_cost(totals.cost.as_ref())))?;
    }
    if has_many_gaps {
        eprintln!(
            "yagpcc: At this collector level, short statements can run unseen between those that are listed."
        );
    }
    Ok(())
}

pub async fn log(
    options: &HistoryArgs,
    session: SessionKey,
    history: &mut HistoryClient<AgentChannel>,
    tables: &HistoryTables,
) -> Result<()> {
    let filter = options.filter();
    let only_times =
        ext::HistoryFilter { since: filter.since, until: filter.until, ..ext::HistoryFilter::default() };
    if options.sort.is_some() || filter != only_times {
        return Err(FailureKind::BadUsage.error(
            "--session lists all of a session in order, and takes only --since, --until and --limit",
        ));
    }
    let request = ext::GetSessionLogRequest {
        session: Some(session),
        since: filter.since.filter(|_| options.has_period()),
        until: filter.until,
        ..ext::GetSessionLogRequest::default()
    };
    let log = fetch_log(history, request, options.limit.unwrap_or(MAX_PAGE_ROWS)).await?;
    print_reply(tables.format, "SessionLog", &log, log.coverage.as_ref(), || match tables.format {
        Format::Csv => print_csv(&log, tables),
        _ if log.totals.is_none() && log.queries.is_empty() => {
            print_line("History has nothing of that session.")
        }
        _ => print_table(&log, tables),
    })?;
    if !log.next_page_token.is_empty() {
        eprintln!("yagpcc: the session goes on; raise --limit, or give a later --since");
    }
    Ok(())
}
