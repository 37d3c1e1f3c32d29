//! `yagpcc cluster`: shows the agents, and steers them.

mod init;
mod show;

use std::time::Duration;

use anyhow::{Result, bail};
use bytesize::ByteSize;
use clap::{Args, Subcommand};
use yagpcc_present::text::one_line;
use yagpcc_proto::ext::v1::{
    ClusterStatus, GetClusterRequest, SetSettingsRequest, StopAgentRequest,
    cluster_admin_client::ClusterAdminClient, cluster_client::ClusterClient,
};

use crate::{
    client::{AgentChannel, ClientArgs, rpc_error},
    output::{Format, print_json, print_line},
};

#[derive(Args)]
pub struct ClusterArgs {
    #[command(subcommand)]
    command: Option<ClusterCommand>,
    #[command(flatten)]
    client: ClientArgs,
}

#[derive(Subcommand)]
enum ClusterCommand {
    /// Make the token, the certificates and the configuration for a master and its segments' hosts
    Init(init::InitArgs),
    /// Change settings on every host, for good
    #[command(
        after_help = "Examples:\n  yagpcc cluster set collector=lean overhead-budget=2%\n  yagpcc cluster set collector="
    )]
    Set {
        /// collector, overhead-budget or min-precise-duration; with no value, each host has its own again
        #[arg(required = true, value_name = "NAME=VALUE", value_parser = parse_assignment)]
        settings: Vec<(String, String)>,
        /// Only the hosts with this --host-group
        #[arg(long, value_name = "NAME")]
        group: Option<String>,
    },
    /// Have a host's agent deliver what it has and exit; the database is not touched
    StopAgent {
        host: String,
        /// It exits after this long, whatever is undelivered [default: its --shutdown-deadline]
        #[arg(long, value_name = "TIME", value_parser = yagpcc_model::duration::parse)]
        deadline: Option<Duration>,
    },
}

fn parse_assignment(text: &str) -> Result<(String, String), &'static str> {
    text.split_once('=')
        .map(|(name, value)| (name.into(), value.into()))
        .ok_or("write it as NAME=VALUE, such as collector=lean")
}

async fn status(connection: &AgentChannel) -> Result<ClusterStatus> {
    Ok(ClusterClient::new(connection.clone())
        .get_cluster(GetClusterRequest {})
        .await
        .map_err(rpc_error)?
        .into_inner())
}

async fn set(client: &ClientArgs, request: SetSettingsRequest) -> Result<()> {
    let reply = ClusterAdminClient::new(client.connect().await?)
        .set_settings(request)
        .await
        .map_err(rpc_error)?
        .into_inner();
    if client.format == Format::Json {
        return print_json("yagpcc.ext.v1.SetSettingsResponse", &reply);
    }
    show::settings(client.format, reply.settings)
}

async fn stop_agent(client: &ClientArgs, host: String, deadline: Option<Duration>) -> Result<()> {
    let connection = client.connect().await?;
    let shown = one_line(&host);
    let is_joined = status(&connection).await?.subscribers.iter().any(|subscriber| subscriber.host == host);
    // 0 leaves the deadline to the agent, so one that was given is at least 1.
    let deadline_ms =
        deadline.map_or(0, |deadline| deadline.as_millis().try_into().unwrap_or(u64::MAX).max(1));
    let request = StopAgentRequest { host: host.clone(), deadline_ms };
    ClusterAdminClient::new(connection.clone()).stop_agent(request).await.map_err(rpc_error)?;
    if !is_joined {
        return print_line(&format!(
            "{shown} is the master, which is stopping; the other agents buffer their reports"
        ));
    }
    follow_shutdown(&connection, &host).await
}

/// Prints each change in the progress of an agent's shutdown, until it has stopped or fallen silent.
async fn follow_shutdown(connection: &AgentChannel, host: &str) -> Result<()> {
    let shown = one_line(host);
    let mut last = String::new();
    loop {
        let found = status(connection)
            .await?
            .hosts
            .into_iter()
            .find(|listed| listed.name == host)
            .unwrap_or_default();
        let health = found.health.unwrap_or_default();
        let buffered = ByteSize(health.buffered_bytes);
        let running = health.shutdown.map_or(0, |shutdown| shutdown.running_executors);
        let line = match (&*found.state, health.shutdown) {
            ("stopped", _) if health.buffered_bytes == 0 && running == 0 => {
                return print_line(&format!("{shown} has stopped, and has delivered everything"));
            }
            ("stopped", _) => {
                bail!(
                    "{shown} has stopped with {running} executors running and {buffered} undelivered; those queries are marked incomplete"
                )
            }
            ("failed" | "", _) => {
                bail!("{shown} fell silent before it had stopped; its last queries are marked incomplete")
            }
            (_, None) => format!("{shown} is being asked to stop"),
            (_, Some(shutdown)) => format!(
                "{shown} is quiescing: {running} executors running, {buffered} buffered; {} s of grace and {} s in all are left",
                shutdown.grace_remaining_ms.div_ceil(1000),
                shutdown.deadline_remaining_ms.div_ceil(1000)
            ),
        };
        if line != last {
            print_line(&line)?;
            last = line;
        }
        tokio::time::sleep(Duration::from_millis(200)).await;
    }
}

pub async fn run(ClusterArgs { command, client }: ClusterArgs) -> Result<()> {
    match command {
        None => show::cluster(client.format, status(&client.connect().await?).await?),
        Some(ClusterCommand::Init(options)) => init::run(&options),
        Some(ClusterCommand::Set { settings, group }) => {
            set(
                &client,
                SetSettingsRequest {
                    settings: settings.into_iter().collect(),
                    group: group.unwrap_or_default(),
                },
            )
            .await
        }
        Some(ClusterCommand::StopAgent { host, deadline }) => stop_agent(&client, host, deadline).await,
    }
}
