//! Makes the call that each subcommand of `yagpcc history` stands for, and prints the reply.

use std::time::Duration;

use anyhow::Result;
use prost_types::Timestamp;
use yagpcc_model::{Metric, QueryKey};
use yagpcc_present::{coverage, text::one_line};
use yagpcc_proto::ext::v1::{self as ext, agent_client::AgentClient, history_client::HistoryClient};

use super::{
    groups::GroupColumns,
    interference, locks,
    options::{HistoryArgs, HistoryCommand, SampleFilter},
    session, table_reads,
    tables::HistoryTables,
};
use crate::{
    client::{AgentChannel, rpc_error},
    exit::FailureKind,
    output::{Format, print_json},
};

/// How long a call may take. It is past the agent's own limit, so that the agent's reason is the one shown.
const CALL_TIMEOUT: Duration = Duration::from_secs(35);
const MAX_PAGE_ROWS: u32 = 1000;
const DEFAULT_ROWS: u32 = 20;

/// Rows of a listing, and the token for those after them; empty if there are none.
struct PagedRows<T> {
    rows: Vec<T>,
    next_token: String,
    coverage: Option<ext::HistoryCoverage>,
}

/// Joins pages until there are `limit` rows, or no more. `fetch` takes a page's size and its token.
async fn fetch_pages<T>(
    limit: u32,
    mut fetch: impl AsyncFnMut(u32, String) -> Result<PagedRows<T>, tonic::Status>,
) -> Result<PagedRows<T>> {
    let mut rows = Vec::new();
    let mut token = String::new();
    loop {
        let wanted = limit.saturating_sub(rows.len().try_into()?);
        let page = fetch(wanted.min(MAX_PAGE_ROWS), token).await.map_err(rpc_error)?;
        rows.extend(page.rows);
        token = page.next_token;
        if token.is_empty() || rows.len() >= limit as usize {
            return Ok(PagedRows { rows, next_token: token, coverage: page.coverage });
        }
    }
}

async fn list_queries(
    options: &HistoryArgs,
    history: &mut HistoryClient<AgentChannel>,
) -> Result<ext::ListQueriesResponse> {
    // Made once, so that every page covers the same period.
    let filter = options.filter();
    let fetch = async |limit, page_token| {
        let request = ext::ListQueriesRequest {
            filter: Some(filter.clone()),
            order_by: options.sort.clone().unwrap_or_default(),
            limit,
            page_token,
        };
        let page = history.list_queries(request).await?.into_inner();
        Ok(PagedRows { rows: page.queries, next_token: page.next_page_token, coverage: page.coverage })
    };
    let all = fetch_pages(options.limit.unwrap_or(DEFAULT_ROWS), fetch).await?;
    Ok(ext::ListQueriesResponse {
        queries: all.rows,
        next_page_token: all.next_token,
        coverage: all.coverage,
    })
}

async fn list_sessions(
    options: &HistoryArgs,
    history: &mut HistoryClient<AgentChannel>,
) -> Result<ext::ListSessionSnapshotsResponse> {
    let filter = options.filter();
    let fetch = async |limit, page_token| {
        let request = ext::ListSessionSnapshotsRequest { filter: Some(filter.clone()), limit, page_token };
        let page = history.list_session_snapshots(request).await?.into_inner();
        Ok(PagedRows { rows: page.sessions, next_token: page.next_page_token, coverage: page.coverage })
    };
    let all = fetch_pages(options.limit.unwrap_or(DEFAULT_ROWS), fetch).await?;
    Ok(ext::ListSessionSnapshotsResponse {
        sessions: all.rows,
        next_page_token: all.next_token,
        coverage: all.coverage,
    })
}

/// Prints a reply as JSON, or else by `print_table`. What it lacks goes to standard error, which a pipe does not read.
pub(super) fn print_reply(
    format: Format,
    type_name: &str,
    reply: &impl prost::Message,
    coverage: Option<&ext::HistoryCoverage>,
    print_table: impl FnOnce() -> Result<()>,
) -> Result<()> {
    if format == Format::Json {
        print_json(&format!("yagpcc.ext.v1.{type_name}"), reply)?;
    } else {
        print_table()?;
    }
    for note in coverage::notes(coverage) {
        eprintln!("yagpcc: {note}");
    }
    Ok(())
}

/// One subcommand's call, with what it needs to print the reply.
struct Question<'a> {
    options: &'a HistoryArgs,
    history: &'a mut HistoryClient<AgentChannel>,
    tables: &'a HistoryTables,
}

impl Question<'_> {
    const fn format(&self) -> Format {
        self.options.client.format
    }

    fn limit(&self) -> u32 {
        self.options.limit.unwrap_or(DEFAULT_ROWS)
    }

    fn order_by(&self) -> String {
        self.options.sort.clone().unwrap_or_default()
    }

    async fn list(self) -> Result<()> {
        let reply = list_queries(self.options, self.history).await?;
        print_reply(self.format(), "ListQueriesResponse", &reply, reply.coverage.as_ref(), || {
            self.tables.queries(&reply.queries)
        })
    }

    async fn top(self, by: &[String]) -> Result<()> {
        let request = ext::GroupQueriesRequest {
            filter: Some(self.options.filter()),
            dimensions: by.into(),
            order_by: self.order_by(),
            limit: self.limit(),
            ..Default::default()
        };
        let reply = self.history.group_queries(request).await.map_err(rpc_error)?.into_inner();
        print_reply(self.format(), "GroupQueriesResponse", &reply, reply.coverage.as_ref(), || {
            self.tables.groups(&reply.groups, GroupColumns(by))
        })
    }

    async fn compare(
        self,
        by: &[String],
        before_since: Option<Timestamp>,
        before_until: Option<Timestamp>,
    ) -> Result<()> {
        let request = ext::ComparePeriodsRequest {
            filter: Some(self.options.filter()),
            before_since,
            before_until,
            dimensions: by.into(),
            metric: self.order_by(),
            limit: self.limit(),
            ..Default::default()
        };
        let reply = self.history.compare_periods(request).await.map_err(rpc_error)?.into_inner();
        print_reply(self.format(), "ComparePeriodsResponse", &reply, reply.coverage.as_ref(), || {
            self.tables.regressions(&reply, GroupColumns(by))
        })?;
        let said = coverage::notes(reply.coverage.as_ref());
        for note in coverage::notes(reply.coverage_before.as_ref()).iter().filter(|note| !said.contains(note))
        {
            eprintln!("yagpcc: {note} That concerns the earlier period.");
        }
        if reply.groups_compared == 0 && self.format() != Format::Table {
            eprintln!("yagpcc: {}", coverage::without_regressions(&reply));
        }
        Ok(())
    }

    async fn series(self, shape: Option<u64>, step: Option<Duration>) -> Result<()> {
        let mut filter = self.options.filter();
        filter.query_ids.extend(shape);
        let request =
            ext::GetSeriesRequest { filter: Some(filter), step: step.map(TryInto::try_into).transpose()? };
        let asked = request.step;
        let reply = self.history.get_series(request).await.map_err(rpc_error)?.into_inner();
        print_reply(self.format(), "Series", &reply, reply.coverage.as_ref(), || {
            self.tables.series(&reply.points)
        })?;
        warn_of_longer_step(asked, reply.step);
        Ok(())
    }

    async fn plans(self, shape: Option<u64>) -> Result<()> {
        let mut filter = self.options.filter();
        filter.query_ids.extend(shape);
        let request = ext::ListPlansRequest {
            only_changed: filter.query_ids.is_empty(),
            filter: Some(filter),
            limit: self.limit(),
        };
        let reply = self.history.list_plans(request).await.map_err(rpc_error)?.into_inner();
        print_reply(self.format(), "ListPlansResponse", &reply, reply.coverage.as_ref(), || {
            self.tables.plans(&reply.plans)
        })
    }

    async fn load(self, by: &[String], step: Option<Duration>, samples: &SampleFilter) -> Result<()> {
        let request = ext::GetActiveSessionsRequest {
            filter: Some(samples.add_to(self.options.filter())),
            dimensions: by.into(),
            step: step.map(TryInto::try_into).transpose()?,
            limit: self.options.limit.unwrap_or(0),
        };
        let asked = request.step;
        let reply = self.history.get_active_sessions(request).await.map_err(rpc_error)?.into_inner();
        print_reply(self.format(), "ActiveSessions", &reply, reply.coverage.as_ref(), || {
            self.tables.load(&reply, GroupColumns(by))
        })?;
        warn_of_longer_step(asked, reply.step);
        if reply.groups.is_empty() {
            samples.hint_at_hosts();
        }
        Ok(())
    }

    async fn at(self, time: Timestamp, samples: &SampleFilter) -> Result<()> {
        let request = ext::GetMomentRequest {
            time: Some(time),
            filter: Some(samples.add_to(self.options.filter())),
            limit: self.options.limit.unwrap_or(MAX_PAGE_ROWS),
        };
        let reply = self.history.get_moment(request).await.map_err(rpc_error)?.into_inner();
        print_reply(self.format(), "Moment", &reply, reply.coverage.as_ref(), || self.tables.moment(&reply))?;
        if reply.statements.is_empty() {
            samples.hint_at_hosts();
        }
        Ok(())
    }

    async fn slowed(self, key: QueryKey) -> Result<()> {
        let request =
            ext::GetInterferenceRequest { query_key: Some(yagpcc_wire::key(key)), limit: self.limit() };
        let reply = self.history.get_interference(request).await.map_err(rpc_error)?.into_inner();
        print_reply(self.format(), "Interference", &reply, reply.coverage.as_ref(), || {
            interference::print(self.format(), &reply)
        })
    }

    async fn sessions(self) -> Result<()> {
        let reply = list_sessions(self.options, self.history).await?;
        print_reply(self.format(), "ListSessionSnapshotsResponse", &reply, reply.coverage.as_ref(), || {
            self.tables.sessions(&reply.sessions)
        })
    }

    async fn status(self) -> Result<()> {
        let status = fetch_status(self.history).await?;
        print_reply(self.format(), "HistoryStatus", &status, None, || self.tables.status(&status))
    }

    async fn ask(self) -> Result<()> {
        let options = self.options;
        match &options.command {
            None => match options.session {
                Some(key) => session::log(options, key, self.history, self.tables).await,
                None => self.list().await,
            },
            Some(HistoryCommand::Locks(args)) => locks::run(options, args, self.history, self.tables).await,
            Some(HistoryCommand::Transactions) => {
                session::transactions(options, self.history, self.tables).await
            }
            Some(_) if options.session.is_some() => Err(FailureKind::BadUsage
                .error("--session is for `history`, `history locks` and `history transactions`")),
            Some(HistoryCommand::Tables(args)) => {
                table_reads::run(options, args, self.history, self.tables).await
            }
            Some(HistoryCommand::Top { by }) => self.top(by).await,
            Some(HistoryCommand::Compare { by, before_since, before_until }) => {
                self.compare(by, *before_since, before_until.as_ref().map(|end| end.after(*before_since)))
                    .await
            }
            Some(_) if options.sort.is_some() => Err(FailureKind::BadUsage
                .error("--sort is for `history`, `history top`, `history tables` and `history compare`")),
            Some(HistoryCommand::Series { shape, step }) => self.series(*shape, *step).await,
            Some(HistoryCommand::Plans { shape }) => self.plans(*shape).await,
            Some(HistoryCommand::Load { by, step, samples }) => self.load(by, *step, samples).await,
            Some(HistoryCommand::At { .. } | HistoryCommand::Slowed { .. }) if options.has_period() => {
                Err(FailureKind::BadUsage
                    .error("`history at` and `history slowed` take no --since or --until"))
            }
            Some(HistoryCommand::At { time, samples }) => self.at(*time, samples).await,
            Some(HistoryCommand::Slowed { key }) => self.slowed(*key).await,
            Some(HistoryCommand::Sessions) => self.sessions().await,
            Some(HistoryCommand::Status) => self.status().await,
        }
    }
}

fn warn_of_longer_step(asked: Option<prost_types::Duration>, given: Option<prost_types::Duration>) {
    if let (Some(asked), Some(given)) = (asked, given)
        && given.seconds > asked.seconds
    {
        eprintln!(
            "yagpcc: The step is {} minutes, since history is no finer for some of the period.",
            given.seconds / 60
        );
    }
}

async fn fetch_status(history: &mut HistoryClient<AgentChannel>) -> Result<ext::HistoryStatus> {
    Ok(history.get_history_status(ext::GetHistoryStatusRequest {}).await.map_err(rpc_error)?.into_inner())
}

pub async fn run(options: HistoryArgs) -> Result<()> {
    let connection = options.client.connect_with_timeout(CALL_TIMEOUT).await?;
    let agent = AgentClient::new(connection.clone())
        .get_status(ext::GetStatusRequest {})
        .await
        .map_err(rpc_error)?
        .into_inner();
    let tables = HistoryTables {
        format: options.client.format,
        page_size: agent.page_size_bytes,
        sorted_by: options.sort.as_deref().and_then(Metric::named),
        has_since: options.since.is_some(),
        is_greenplum: agent.servers.iter().any(|server| server.segment_key.is_some()),
    };
    if agent.collector_level == "procfs" && !options.filter().statuses.is_empty() {
        eprintln!("yagpcc: at the level procfs a statement's outcome is not known, and it counts as done");
    }
    let mut history = HistoryClient::new(connection);
    Question { options: &options, history: &mut history, tables: &tables }.ask().await?;
    let status = fetch_status(&mut history).await?;
    if !matches!(options.command, Some(HistoryCommand::Status)) {
        warn_if_incomplete(&status);
    }
    Ok(())
}

fn warn_if_incomplete(status: &ext::HistoryStatus) {
    if !status.error.is_empty() || status.dropped != 0 || status.rejected != 0 {
        eprintln!(
            "yagpcc: this may be incomplete: {} records wait, {} were dropped and {} were rejected. {}",
            status.waiting,
            status.dropped,
            status.rejected,
            one_line(&status.error)
        );
    }
}
