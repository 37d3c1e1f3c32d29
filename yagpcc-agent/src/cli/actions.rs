//! `yagpcc cancel`, `terminate` and `move`. Each acts on the full key of what it has shown, so a
//! statement that ends while the question is open is left alone.

use std::io::{self, IsTerminal};

use anyhow::Result;
use clap::Args;
use yagpcc_proto::{
    self as proto, GetGpQueryReq, GetGpSessionReq, MoveQueryToResourceGroupRequest, QueryInfo,
    TerminateQueryRequest, TerminateResponse, TerminateResponseStatusCode, TerminateSessionRequest,
    action_service_client::ActionServiceClient, get_gp_info_client::GetGpInfoClient,
};

use super::{
    client::{ClientOptions, Connection, failed},
    exit::Exit,
    output::{Format, lines, one_line, print_json, print_line},
    units::{self, Figures},
};
use crate::model::{Metric, QueryKey};

/// So that the question stays on the screen with what it is about.
const SHOWN_CHARACTERS: usize = 600;

#[derive(Args)]
struct Consent {
    /// Do not ask
    #[arg(long, short)]
    yes: bool,
    #[command(flatten)]
    client: ClientOptions,
}

#[derive(Args)]
#[command(after_help = "Example:\n  yagpcc cancel 1772400000-4242-7")]
pub struct CancelOptions {
    /// TMID-SSID-CCNT, as `yagpcc queries` prints it; TMID may be 0
    key: QueryKey,
    #[command(flatten)]
    consent: Consent,
}

#[derive(Args)]
#[command(after_help = "Example:\n  yagpcc terminate 4242 --yes")]
pub struct TerminateOptions {
    /// As `yagpcc sessions` prints it
    session: i64,
    #[command(flatten)]
    consent: Consent,
}

#[derive(Args)]
#[command(after_help = "Example:\n  yagpcc move 1772400000-12-4 batch_group")]
pub struct MoveOptions {
    /// TMID-SSID-CCNT, as `yagpcc queries` prints it; TMID may be 0
    key: QueryKey,
    group: String,
    #[command(flatten)]
    consent: Consent,
}

fn show(heading: &str, info: Option<QueryInfo>) {
    let text = info.unwrap_or_default().query_text;
    let shown: String = text.chars().take(SHOWN_CHARACTERS).collect();
    eprintln!(
        "{}\n  {}{}",
        one_line(heading),
        lines(&shown).replace('\n', "\n  "),
        if shown == text { "" } else { "…" }
    );
}

impl Consent {
    fn ask(&self, question: &str) -> Result<()> {
        if self.yes {
            return Ok(());
        }
        if !io::stdin().is_terminal() {
            return Err(
                Exit::Declined.because("there is no terminal to ask on, so nothing was done; pass --yes")
            );
        }
        eprint!("{} [y/N] ", one_line(question));
        let answer = io::stdin().lines().next().transpose()?.unwrap_or_default();
        let is_yes = ["y", "yes"].iter().any(|yes| answer.trim().eq_ignore_ascii_case(yes));
        if is_yes { Ok(()) } else { Err(Exit::Declined.because("nothing was done")) }
    }

    /// Shows the statement, asks, and returns its key in full.
    async fn to_query(
        &self,
        connection: &Connection,
        key: QueryKey,
        question: &str,
    ) -> Result<proto::QueryKey> {
        let given = proto::QueryKey { tmid: key.session.epoch, ssid: key.session.id, ccnt: key.ccnt };
        let reply = GetGpInfoClient::new(connection.clone())
            .get_gp_query(GetGpQueryReq { query_key: Some(given) })
            .await
            .map_err(failed)?;
        let stat = reply.into_inner().queries_data.and_then(|data| data.query_stat).unwrap_or_default();
        // Segments can still be running under the count of a nested one.
        if stat.completed && stat.query_level == 0 {
            return Err(Exit::NoTarget.because(format!("query {key} is not running")));
        }
        let (info, figures) = (
            stat.query_info.clone().unwrap_or_default(),
            Figures::new(stat.total_query_metrics.as_ref(), stat.data_quality.as_ref(), 0),
        );
        let [time, cpu] = [Metric::Elapsed, Metric::Cpu].map(|metric| figures.cell(metric).readable);
        let nested =
            if stat.query_level == 0 { "" } else { ", inside a statement that this acts on as a whole" };
        show(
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

    fn conclude(&self, reply: &TerminateResponse, done: &str) -> Result<()> {
        if reply.status_code() != TerminateResponseStatusCode::Success {
            return Err(Exit::NoTarget.because(&reply.status_text));
        }
        if self.client.format == Format::Json {
            print_json("yagpcc.TerminateResponse", reply)
        } else {
            print_line(done)
        }
    }
}

pub async fn cancel(CancelOptions { key, consent }: CancelOptions) -> Result<()> {
    let connection = consent.client.connect().await?;
    let query_key = Some(consent.to_query(&connection, key, "Cancel it?").await?);
    let reply = ActionServiceClient::new(connection)
        .terminate_query(TerminateQueryRequest { query_key })
        .await
        .map_err(failed)?;
    consent.conclude(reply.get_ref(), "It has been told to stop.")
}

pub async fn terminate(TerminateOptions { session, consent }: TerminateOptions) -> Result<()> {
    let (connection, request) = (
        consent.client.connect().await?,
        GetGpSessionReq { session_key: Some(proto::SessionKey { sess_id: session, tm_id: 0 }) },
    );
    let found = GetGpInfoClient::new(connection.clone())
        .get_gp_session(request)
        .await
        .map_err(failed)?
        .into_inner()
        .sessions_state
        .unwrap_or_default();
    let info = found.session_info.unwrap_or_default();
    show(
        &format!(
            "Session {session} of {} in {}, from {:?}, is {}:",
            info.user, info.database, info.application_name, info.state
        ),
        found.running_query_info,
    );
    consent.ask("End it, and roll back its transaction?")?;
    let reply = ActionServiceClient::new(connection)
        .terminate_session(TerminateSessionRequest { session_key: found.session_key })
        .await;
    consent.conclude(reply.map_err(failed)?.get_ref(), "It has been told to end.")
}

pub async fn move_query(MoveOptions { key, group, consent }: MoveOptions) -> Result<()> {
    let connection = consent.client.connect_for(std::time::Duration::from_secs(35)).await?;
    let query_key =
        Some(consent.to_query(&connection, key, &format!("Move it to the resource group {group}?")).await?);
    let request = MoveQueryToResourceGroupRequest { query_key, resource_group_name: group };
    ActionServiceClient::new(connection).move_query_to_resource_group(request).await.map_err(failed)?;
    print_line(if consent.client.format == Format::Json { "{}" } else { "It has been moved." })
}
