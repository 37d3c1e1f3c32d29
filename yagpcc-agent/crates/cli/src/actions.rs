//! `yagpcc cancel`, `terminate` and `move`. Each acts on the full key of what it has shown, so a
//! statement that ends while the question is open is left alone.

use std::{
    io::{self, IsTerminal},
    num::ParseIntError,
    time::Duration,
};

use anyhow::Result;
use clap::Args;
use yagpcc_model::{Metric, QueryKey};
use yagpcc_present::{
    MarkedMetrics,
    text::{lines, one_line},
    units,
};
use yagpcc_proto::{
    self as proto, GetGpQueryReq, GetGpSessionReq, MoveQueryToResourceGroupRequest, QueryInfo,
    TerminateQueryRequest, TerminateResponse, TerminateResponseStatusCode, TerminateSessionRequest,
    TerminateSessionsRequest, action_service_client::ActionServiceClient,
    get_gp_info_client::GetGpInfoClient,
};

use crate::{
    client::{AgentChannel, ClientArgs, rpc_error},
    exit::FailureKind,
    output::{Format, print_json, print_line},
    query_id::parse_query_id,
};

/// How much of a statement is shown, so that it stays on the screen with the question.
const MAX_SHOWN_CHARACTERS: usize = 600;
/// How long moving a statement, or ending many sessions, may take.
const SLOW_CALL_TIMEOUT: Duration = Duration::from_secs(35);

#[derive(Args)]
struct ActionArgs {
    /// Do not ask
    #[arg(long, short)]
    yes: bool,
    #[command(flatten)]
    client: ClientArgs,
}

#[derive(Args)]
#[command(after_help = "Example:\n  yagpcc cancel 1772400000-4242-7")]
pub struct CancelArgs {
    /// TMID-SSID-CCNT, as `yagpcc queries` prints it; TMID may be 0
    key: QueryKey,
    #[command(flatten)]
    action: ActionArgs,
}

#[derive(Args)]
#[command(
    after_help = "Examples:\n  yagpcc terminate 4242 --yes\n  yagpcc terminate --database sales --user etl"
)]
#[command(group = clap::ArgGroup::new("target").args(["session", "database", "user", "query_id"]).multiple(true).required(true))]
pub struct TerminateArgs {
    /// As `yagpcc sessions` prints it, or TMID-SSID if several servers have that id
    #[arg(conflicts_with_all = ["database", "user", "query_id"], value_parser = parse_session)]
    session: Option<proto::SessionKey>,
    /// Every session in this database that matches the other two as well
    #[arg(long, value_name = "NAME")]
    database: Option<String>,
    /// The same for this user
    #[arg(long, value_name = "NAME")]
    user: Option<String>,
    /// The same for a running or last statement of this shape
    #[arg(long, value_name = "ID", allow_negative_numbers = true, value_parser = parse_query_id)]
    query_id: Option<u64>,
    #[command(flatten)]
    action: ActionArgs,
}

#[derive(Args)]
#[command(after_help = "Example:\n  yagpcc move 1772400000-12-4 batch_group")]
pub struct MoveArgs {
    /// TMID-SSID-CCNT, as `yagpcc queries` prints it; TMID may be 0
    key: QueryKey,
    group: String,
    #[command(flatten)]
    action: ActionArgs,
}

/// Reads a session's id, which may have its `TMID` before it.
pub fn parse_session(text: &str) -> Result<proto::SessionKey, ParseIntError> {
    let (tm_id, sess_id) = text.trim().split_once('-').unwrap_or(("0", text.trim()));
    Ok(proto::SessionKey { tm_id: tm_id.parse()?, sess_id: sess_id.parse()? })
}

/// Prints a heading and the start of a statement, to stderr.
fn show_target(heading: &str, info: Option<QueryInfo>) {
    let text = info.unwrap_or_default().query_text;
    let shown: String = text.chars().take(MAX_SHOWN_CHARACTERS).collect();
    eprintln!(
        "{}\n  {}{}",
        one_line(heading),
        lines(&shown).replace('\n', "\n  "),
        if shown == text { "" } else { "…" }
    );
}

impl ActionArgs {
    /// Asks on the terminal unless `--yes` was given, and fails unless the answer is yes.
    fn ask(&self, question: &str) -> Result<()> {
        if self.yes {
            return Ok(());
        }
        if !io::stdin().is_terminal() {
            return Err(FailureKind::Declined
                .error("there is no terminal to ask on, so nothing was done; pass --yes"));
        }
        eprint!("{} [y/N] ", one_line(question));
        let answer = io::stdin().lines().next().transpose()?.unwrap_or_default();
        let is_yes = ["y", "yes"].iter().any(|yes| answer.trim().eq_ignore_ascii_case(yes));
        if is_yes { Ok(()) } else { Err(FailureKind::Declined.error("nothing was done")) }
    }

    /// Shows the statement, asks, and returns its key in full.
    async fn confirm_query(
        &self,
        connection: &AgentChannel,
        key: QueryKey,
        question: &str,
    ) -> Result<proto::QueryKey> {
        let given = yagpcc_wire::key(key);
        let reply = GetGpInfoClient::new(connection.clone())
            .get_gp_query(GetGpQueryReq { query_key: Some(given) })
            .await
            .map_err(rpc_error)?;
        let stat = reply.into_inner().queries_data.and_then(|data| data.query_stat).unwrap_or_default();
        if yagpcc_present::statement::is_over(&stat) {
            return Err(FailureKind::NoTarget.error(format!("query {key} is not running")));
        }
        let info = stat.query_info.clone().unwrap_or_default();
        let figures = MarkedMetrics::new(stat.total_query_metrics.as_ref(), stat.data_quality.as_ref(), 0);
        let [time, cpu] = [Metric::Elapsed, Metric::Cpu].map(|metric| figures.cell(metric).readable);
        let nested =
            if stat.query_level == 0 { "" } else { ", inside a statement that this acts on as a whole" };
        show_target(
            &format!(
                "Query {} of {} in {}, after {time} and {cpu} of CPU{nested}:",
                units::key(stat.query_key),
                info.user_name,
                info.database_name
            ),
            stat.query_info,
        );
        self.ask(question)?;
        Ok(proto::QueryKey { tmid: stat.query_key.unwrap_or(given).tmid, ..given })
    }

    fn print_outcome(&self, reply: &TerminateResponse, done: &str) -> Result<()> {
        if reply.status_code() != TerminateResponseStatusCode::Success {
            return Err(FailureKind::NoTarget.error(&reply.status_text));
        }
        if self.client.format == Format::Json {
            print_json("yagpcc.TerminateResponse", reply)
        } else {
            print_line(done)
        }
    }
}

pub async fn cancel(CancelArgs { key, action }: CancelArgs) -> Result<()> {
    let connection = action.client.connect().await?;
    let query_key = Some(action.confirm_query(&connection, key, "Cancel it?").await?);
    let reply = ActionServiceClient::new(connection)
        .terminate_query(TerminateQueryRequest { query_key })
        .await
        .map_err(rpc_error)?;
    action.print_outcome(reply.get_ref(), "It has been told to stop.")
}

/// Shows a session, and returns its key in full.
async fn show_session(
    connection: &AgentChannel,
    key: proto::SessionKey,
) -> Result<Option<proto::SessionKey>, tonic::Status> {
    let found = GetGpInfoClient::new(connection.clone())
        .get_gp_session(GetGpSessionReq { session_key: Some(key) })
        .await?
        .into_inner()
        .sessions_state
        .unwrap_or_default();
    let info = found.session_info.unwrap_or_default();
    show_target(
        &format!(
            "Session {} of {} in {}, from {:?}, is {}:",
            key.sess_id, info.user, info.database, info.application_name, info.state
        ),
        found.running_query_info,
    );
    Ok(found.session_key)
}

/// Shows the sessions that match, asks, and ends only those that were shown.
async fn terminate_all(action: &ActionArgs, mut request: TerminateSessionsRequest) -> Result<()> {
    let connection = action.client.connect_with_timeout(SLOW_CALL_TIMEOUT).await?;
    let mut actions = ActionServiceClient::new(connection.clone());
    let found = actions
        .terminate_sessions(TerminateSessionsRequest { dry_run: true, ..request.clone() })
        .await
        .map_err(rpc_error)?;
    for key in found.into_inner().terminate_response.into_iter().filter_map(|response| response.session_key) {
        match show_session(&connection, key).await {
            Err(status) if status.code() == tonic::Code::NotFound => {}
            shown => request.among.extend(shown.map_err(rpc_error)?),
        }
    }
    if request.among.is_empty() {
        return Err(FailureKind::NoTarget.error("no session matches; `yagpcc sessions` lists those that can"));
    }
    action.ask(&format!("End these {}, and roll back their transactions?", request.among.len()))?;
    let reply = actions.terminate_sessions(request).await.map_err(rpc_error)?.into_inner();
    let missed: Vec<_> = reply
        .terminate_response
        .iter()
        .filter(|response| response.status_code() != TerminateResponseStatusCode::Success)
        .collect();
    if action.client.format == Format::Json {
        print_json("yagpcc.TerminateResponses", &reply)?;
    } else {
        print_line(&format!("Sessions told to end: {}.", reply.terminate_response.len() - missed.len()))?;
    }
    let why = |response: &&TerminateResponse| {
        format!("session {}: {}", response.session_key.unwrap_or_default().sess_id, response.status_text)
    };
    anyhow::ensure!(missed.is_empty(), "{}", missed.iter().map(why).collect::<Vec<_>>().join("; "));
    Ok(())
}

pub async fn terminate(
    TerminateArgs { session, database, user, query_id, action }: TerminateArgs,
) -> Result<()> {
    let Some(session) = session else {
        // An empty value, as from a script's unset variable, would match every session.
        anyhow::ensure!(
            [&database, &user].into_iter().flatten().all(|name| !name.is_empty()) && query_id != Some(0),
            "a name is empty or the id is 0, so nothing was done"
        );
        let request = TerminateSessionsRequest {
            database: database.unwrap_or_default(),
            username: user.unwrap_or_default(),
            query_id: query_id.unwrap_or(0),
            ..TerminateSessionsRequest::default()
        };
        return terminate_all(&action, request).await;
    };
    let connection = action.client.connect().await?;
    let session_key = show_session(&connection, session).await.map_err(rpc_error)?;
    action.ask("End it, and roll back its transaction?")?;
    let reply =
        ActionServiceClient::new(connection).terminate_session(TerminateSessionRequest { session_key }).await;
    action.print_outcome(reply.map_err(rpc_error)?.get_ref(), "It has been told to end.")
}

pub async fn move_query(MoveArgs { key, group, action }: MoveArgs) -> Result<()> {
    let connection = action.client.connect_with_timeout(SLOW_CALL_TIMEOUT).await?;
    let query_key = Some(
        action.confirm_query(&connection, key, &format!("Move it to the resource group {group}?")).await?,
    );
    let request = MoveQueryToResourceGroupRequest { query_key, resource_group_name: group };
    ActionServiceClient::new(connection).move_query_to_resource_group(request).await.map_err(rpc_error)?;
    print_line(if action.client.format == Format::Json { "{}" } else { "It has been moved." })
}
