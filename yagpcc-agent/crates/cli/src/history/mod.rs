//! `yagpcc history`.

mod tables;

use std::time::Duration;

use anyhow::{Result, bail};
use clap::{Args, Subcommand, ValueEnum};
use prost_types::Timestamp;
use tables::Tables;
use yagpcc_model::{Metric, duration};
use yagpcc_present::{history_gap, moment};
use yagpcc_proto::{
    QueryStatus,
    ext::v1::{self as ext, agent_client::AgentClient, history_client::HistoryClient},
};

use crate::{
    client::{ClientOptions, Connection, failed},
    output::{Format, one_line, print_json},
};

/// Past the agent's own limit, so that its reason is the one that is shown.
const PATIENCE: Duration = Duration::from_secs(35);
const PAGE: u32 = 1000;

const EXAMPLES: &str = "\
Examples:
  yagpcc history --since 'yesterday 20:00' --until 'today 07:00' --sort read   What read the most last night?
  yagpcc history top --since 2h --by user --sort cpu
  yagpcc history compare --since 7d                                            What is slower than the week before?
  yagpcc history series QUERY_ID --since 14d --step 1d                         Since when?
  yagpcc history plans QUERY_ID --since 14d                                    Did its plan change?
  yagpcc history --status error --text orders --format csv";

#[derive(Clone, Copy, ValueEnum)]
enum Outcome {
    Done,
    Error,
    #[value(alias = "cancelled")]
    Canceled,
}

#[derive(Clone, Copy, ValueEnum)]
enum By {
    Shape,
    User,
    Database,
}

#[derive(Args)]
#[command(after_help = EXAMPLES)]
pub struct Options {
    #[command(subcommand)]
    command: Option<Command>,
    /// From this time: 2h, yesterday, 'today 08:30', 2026-03-01 or '2026-03-01 22:00' [default: a day before --until]
    #[arg(long, global = true, value_name = "TIME", value_parser = moment::parse)]
    since: Option<Timestamp>,
    /// Up to this time [default: now]
    #[arg(long, global = true, value_name = "TIME", value_parser = moment::parse)]
    until: Option<Timestamp>,
    /// Repeatable, as the next three are
    #[arg(long, global = true, value_name = "NAME")]
    user: Vec<String>,
    #[arg(long, global = true, value_name = "NAME")]
    database: Vec<String>,
    #[arg(long, global = true, value_delimiter = ',', ignore_case = true)]
    status: Vec<Outcome>,
    /// A shape, as `history top` prints it
    #[arg(long, global = true, value_delimiter = ',', allow_negative_numbers = true, value_name = "ID", value_parser = query_id)]
    query_id: Vec<u64>,
    /// Only statements whose text has this in it
    #[arg(long, global = true, allow_hyphen_values = true)]
    text: Option<String>,
    /// Also statements inside functions, whose cost their parents already include
    #[arg(long, global = true)]
    nested: bool,
    /// The highest of this first: time, cpu, read, written, spill, rows or any metric's name; for `top` also calls or failures
    #[arg(long, global = true, value_name = "METRIC")]
    sort: Option<String>,
    /// How many rows
    #[arg(long, global = true, default_value_t = 20, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    limit: u32,
    #[command(flatten)]
    client: ClientOptions,
}

#[derive(Subcommand)]
enum Command {
    /// Totals by query shape, user or database
    Top {
        #[arg(long, default_value = "shape", ignore_case = true)]
        by: By,
    },
    /// Calls, costs and latency percentiles over time
    Series {
        /// Of this shape [default: of all]
        #[arg(value_name = "QUERY_ID", allow_negative_numbers = true, value_parser = query_id)]
        shape: Option<u64>,
        /// A minute at least [default: a round one that gives up to 100 rows]
        #[arg(long, value_name = "TIME", value_parser = duration::parse)]
        step: Option<Duration>,
    },
    /// What costs more per call than in another period
    Compare {
        #[arg(long, default_value = "shape", ignore_case = true)]
        by: By,
        /// The other period's start [default: so that it is as long as this one]
        #[arg(long, value_name = "TIME", value_parser = moment::parse)]
        before_since: Option<Timestamp>,
        /// Its end [default: --since]
        #[arg(long, value_name = "TIME", value_parser = moment::parse)]
        before_until: Option<Timestamp>,
    },
    /// When plans changed: those of the shapes that had several, or all of one shape's
    Plans {
        #[arg(value_name = "QUERY_ID", allow_negative_numbers = true, value_parser = query_id)]
        shape: Option<u64>,
    },
    /// What sessions were doing
    Sessions,
    /// Where history is kept, its size, and whether it is being written
    Status,
}

/// The tables have it as a signed number.
pub(super) fn query_id(text: &str) -> Result<u64, &'static str> {
    let text = text.trim();
    text.parse()
        .or_else(|_| text.parse().map(i64::cast_unsigned))
        .map_err(|_| "it is a number, as `yagpcc history top` prints it")
}

impl By {
    const fn on_wire(self) -> (ext::Grouping, &'static str) {
        match self {
            Self::Shape => (ext::Grouping::Shape, "query"),
            Self::User => (ext::Grouping::User, "user"),
            Self::Database => (ext::Grouping::Database, "database"),
        }
    }
}

impl Options {
    fn filter(&self) -> ext::HistoryFilter {
        let end = self.until.unwrap_or_else(|| std::time::SystemTime::now().into());
        let statuses = self.status.iter().map(|&status| {
            [QueryStatus::Done, QueryStatus::Error, QueryStatus::Canceled][status as usize].into()
        });
        ext::HistoryFilter {
            since: Some(self.since.unwrap_or(Timestamp { seconds: end.seconds - 86_400, ..end })),
            until: self.until,
            users: self.user.clone(),
            databases: self.database.clone(),
            statuses: statuses.collect(),
            query_ids: self.query_id.clone(),
            text: self.text.clone().unwrap_or_default(),
            nested: self.nested,
        }
    }

    /// The first second that the answer depends on.
    fn earliest_second(&self) -> i64 {
        let filter = self.filter();
        let since = filter.since.unwrap_or_default().seconds;
        let Some(Command::Compare { before_since, before_until, .. }) = self.command else { return since };
        let until = filter.until.unwrap_or_else(|| std::time::SystemTime::now().into()).seconds;
        let before_until = before_until.map_or(since, |time| time.seconds);
        before_since.map_or(before_until - (until - since), |time| time.seconds).min(since)
    }

    /// Prints a reply in the format that was asked for.
    fn show<M: prost::Message>(
        &self,
        name: &str,
        reply: &M,
        table: impl FnOnce(&M) -> Result<()>,
    ) -> Result<()> {
        if self.client.format == Format::Json {
            print_json(&format!("yagpcc.ext.v1.{name}"), reply)
        } else {
            table(reply)
        }
    }
}

/// `ask` takes a limit and a token, and gives rows and the next token.
async fn pages<T>(
    limit: u32,
    mut ask: impl AsyncFnMut(u32, String) -> Result<(Vec<T>, String), tonic::Status>,
) -> Result<(Vec<T>, String)> {
    let (mut all, mut token) = (Vec::new(), String::new());
    loop {
        let (rows, next) =
            ask(PAGE.min(limit.saturating_sub(all.len().try_into()?)), token).await.map_err(failed)?;
        all.extend(rows);
        if next.is_empty() || all.len() >= limit as usize {
            return Ok((all, next));
        }
        token = next;
    }
}

async fn ask(options: &Options, history: &mut HistoryClient<Connection>, tables: &Tables) -> Result<()> {
    let (mut filter, order_by, limit) =
        (options.filter(), options.sort.clone().unwrap_or_default(), options.limit);
    match options.command {
        None => {
            let (queries, next_page_token) = pages(limit, async |limit, page_token| {
                let request = ext::ListQueriesRequest {
                    filter: Some(filter.clone()),
                    order_by: order_by.clone(),
                    limit,
                    page_token,
                };
                history
                    .list_queries(request)
                    .await
                    .map(tonic::Response::into_inner)
                    .map(|page| (page.queries, page.next_page_token))
            })
            .await?;
            options.show(
                "ListQueriesResponse",
                &ext::ListQueriesResponse { queries, next_page_token },
                |it| tables.queries(&it.queries),
            )
        }
        Some(Command::Top { by }) => {
            let request =
                ext::GroupQueriesRequest { filter: Some(filter), by: by.on_wire().0.into(), order_by, limit };
            let reply = history.group_queries(request).await.map_err(failed)?;
            options
                .show("GroupQueriesResponse", reply.get_ref(), |it| tables.groups(&it.groups, by.on_wire().1))
        }
        Some(Command::Compare { by, before_since, before_until }) => {
            let request = ext::ComparePeriodsRequest {
                filter: Some(filter),
                before_since,
                before_until,
                by: by.on_wire().0.into(),
                metric: order_by,
                limit,
            };
            let reply = history.compare_periods(request).await.map_err(failed)?;
            options.show("ComparePeriodsResponse", reply.get_ref(), |it| {
                tables.regressions(&it.regressions, by.on_wire().1)
            })
        }
        Some(_) if options.sort.is_some() => {
            bail!("--sort is for `history`, `history top` and `history compare`")
        }
        Some(Command::Series { shape, step }) => {
            filter.query_ids.extend(shape);
            let request = ext::GetSeriesRequest {
                filter: Some(filter),
                step: step.map(TryInto::try_into).transpose()?,
            };
            options.show("Series", history.get_series(request).await.map_err(failed)?.get_ref(), |it| {
                tables.series(&it.points)
            })
        }
        Some(Command::Plans { shape }) => {
            filter.query_ids.extend(shape);
            let request = ext::ListPlansRequest {
                only_changed: filter.query_ids.is_empty(),
                filter: Some(filter),
                limit,
            };
            options.show(
                "ListPlansResponse",
                history.list_plans(request).await.map_err(failed)?.get_ref(),
                |it| tables.plans(&it.plans),
            )
        }
        Some(Command::Sessions) => {
            let (sessions, next_page_token) = pages(limit, async |limit, page_token| {
                let request =
                    ext::ListSessionSnapshotsRequest { filter: Some(filter.clone()), limit, page_token };
                history
                    .list_session_snapshots(request)
                    .await
                    .map(tonic::Response::into_inner)
                    .map(|page| (page.sessions, page.next_page_token))
            })
            .await?;
            let reply = ext::ListSessionSnapshotsResponse { sessions, next_page_token };
            options.show("ListSessionSnapshotsResponse", &reply, |it| tables.sessions(&it.sessions))
        }
        Some(Command::Status) => {
            let status = history.get_history_status(ext::GetHistoryStatusRequest {}).await.map_err(failed)?;
            options.show("HistoryStatus", status.get_ref(), |it| tables.status(it))
        }
    }
}

pub async fn run(options: Options) -> Result<()> {
    let connection = options.client.connect_for(PATIENCE).await?;
    let agent = AgentClient::new(connection.clone())
        .get_status(ext::GetStatusRequest {})
        .await
        .map_err(failed)?
        .into_inner();
    let sorted_by = options.sort.as_deref().and_then(Metric::named);
    let (mut history, tables) = (
        HistoryClient::new(connection),
        Tables { format: options.client.format, page_size: agent.page_size_bytes, sorted_by },
    );
    ask(&options, &mut history, &tables).await?;
    let status =
        history.get_history_status(ext::GetHistoryStatusRequest {}).await.map_err(failed)?.into_inner();
    if !matches!(options.command, Some(Command::Status)) {
        warn_if_incomplete(&options, &status);
    }
    Ok(())
}

fn warn_if_incomplete(options: &Options, status: &ext::HistoryStatus) {
    if !status.error.is_empty() || status.dropped != 0 || status.rejected != 0 {
        eprintln!(
            "yagpcc: this may be incomplete: {} records wait, {} were dropped and {} were rejected. {}",
            status.waiting,
            status.dropped,
            status.rejected,
            one_line(&status.error)
        );
    }
    if let Some(warning) = history_gap::warning(status, options.earliest_second()) {
        eprintln!("yagpcc: {warning}");
    }
}
