//! `yagpcc history locks`: the root blockers of a period, or its waits.

use anyhow::Result;
use clap::Args;
use yagpcc_present::{Cell, local_time, units, waits};
use yagpcc_proto::{
    SessionKey,
    ext::v1::{self as ext, history_client::HistoryClient},
};

use super::{options::HistoryArgs, run::print_reply, session::parse_session, tables::HistoryTables};
use crate::{
    client::{AgentChannel, rpc_error},
    exit::FailureKind,
    output::{Format, print_line},
};

const NO_BLOCKERS: &str =
    "No wait of a second or more matches. The filters choose the statement that waited, not its blocker.";
const NOT_A_ROOT: &str = "That session was the root of no wait that matches. With --waits, those in which it was a holder are listed too.";

#[derive(Args)]
pub struct LocksArgs {
    /// List the waits themselves, the newest first or with --sort time the longest
    #[arg(long)]
    waits: bool,
    /// Only what this session has blocked
    #[arg(long, value_name = "[TMID-]ID", value_parser = parse_session)]
    blocker: Option<SessionKey>,
}

fn locking_key(blocker: &ext::Blocker) -> Cell {
    Cell::text(units::key(blocker.statement.as_ref().and_then(|statement| statement.query_key)))
}

fn blocker_row(root: &ext::RootBlocker) -> Vec<Cell> {
    let blocker = root.blocker.clone().unwrap_or_default();
    vec![
        waits::waited(root.seconds, root.precision()),
        Cell::count(root.waits),
        local_time::cell(root.first_time),
        Cell::text(waits::blocker_name(&blocker)),
        Cell::text(&blocker.user),
        Cell::text(&blocker.application_name),
        Cell::text(&blocker.state),
        waits::transaction_age(&blocker, root.last_time),
        Cell::text(waits::target(&root.lock_type, &root.relation)),
        locking_key(&blocker),
        Cell::elastic(&waits::locking_statement(&blocker)),
    ]
}

fn wait_row(wait: &ext::Wait) -> Vec<Cell> {
    let statement = wait.statement.clone().unwrap_or_default();
    let mut holders: Vec<_> = wait.holders.iter().map(waits::blocker_name).collect();
    if holders.len() > 4 {
        holders.splice(3.., [format!("and {} more", holders.len() - 3)]);
    }
    vec![
        local_time::cell(wait.start_time),
        waits::length(wait),
        Cell::text(units::key(statement.query_key)),
        Cell::text(&wait.user),
        Cell::text(&wait.application_name),
        Cell::text(waits::wanted(wait)),
        Cell::text(holders.join(", ")),
        Cell::text(wait.root.as_ref().map(waits::blocker_name).unwrap_or_default()),
        Cell::elastic(&statement.query_text),
    ]
}

pub async fn run(
    options: &HistoryArgs,
    locks: &LocksArgs,
    history: &mut HistoryClient<AgentChannel>,
    tables: &HistoryTables,
) -> Result<()> {
    let (filter, waiter, blocker) = (Some(options.filter()), options.session, locks.blocker);
    let limit = options.limit.unwrap_or(0);
    if !locks.waits {
        if options.sort.is_some() {
            return Err(FailureKind::BadUsage.error(
                "blockers are ranked by the waiting that they caused; --sort is for `history locks --waits`",
            ));
        }
        let request = ext::ListBlockersRequest { filter, waiter, blocker, limit };
        let reply = history.list_blockers(request).await.map_err(rpc_error)?.into_inner();
        let header = [
            "caused",
            "waits",
            "since",
            "blocker",
            "user",
            "application",
            "state",
            "xact",
            "lock",
            "key",
            "took_the_lock",
        ];
        return print_reply(tables.format, "ListBlockersResponse", &reply, reply.coverage.as_ref(), || {
            if reply.blockers.is_empty() && tables.format == Format::Table {
                return print_line(if blocker.is_some() { NOT_A_ROOT } else { NO_BLOCKERS });
            }
            tables.print_marked(&header, reply.blockers.iter().map(blocker_row))
        });
    }
    let order_by = options.sort.clone().unwrap_or_default();
    let request = ext::ListWaitsRequest { filter, waiter, blocker, order_by, limit };
    let reply = history.list_waits(request).await.map_err(rpc_error)?.into_inner();
    let header = ["started", "waited", "key", "user", "application", "wanted", "holders", "root", "query"];
    print_reply(tables.format, "ListWaitsResponse", &reply, reply.coverage.as_ref(), || {
        tables.print_marked(&header, reply.waits.iter().map(wait_row))
    })?;
    if reply.has_more {
        eprintln!("yagpcc: there are more waits; raise --limit, or narrow the period");
    }
    Ok(())
}
