//! `yagpcc cluster`: shows the agents, and steers them.

mod init;
mod show;

use std::time::Duration;

use anyhow::{Result, bail};
use bytesize::ByteSize;
use clap::{Args, Subcommand};
use yagpcc_proto::ext::v1::{
    ClusterStatus, GetClusterRequest, SetSettingsRequest, StopAgentRequest,
    cluster_admin_client::ClusterAdminClient, cluster_client::ClusterClient,
};

use crate::{
    client::{ClientOptions, Connection, failed},
    output::{Format, one_line, print_json, print_line},
};

#[derive(Args)]
pub struct Options {
    #[command(subcommand)]
    command: Option<Command>,
    #[command(flatten)]
    client: ClientOptions,
}

#[derive(Subcommand)]
enum Command {
    /// Make the token, the certificates and the configuration for a master and its segments' hosts
    Init(init::Options),
    /// Change settings on every host, for good
    #[command(
        after_help = "Examples:\n  yagpcc cluster set collector=lean overhead-budget=2%\n  yagpcc cluster set collector="
    )]
    Set {
        /// collector, overhead-budget or min-precise-duration; with no value, each host has its own again
        #[arg(required = true, value_name = "NAME=VALUE", value_parser = assignment)]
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

fn assignment(text: &str) -> Result<(String, String), &'static str> {
    text.split_once('=')
        .map(|(name, value)| (name.into(), value.into()))
        .ok_or("write it as NAME=VALUE, such as collector=lean")
}

async fn status(connection: &Connection) -> Result<ClusterStatus> {
    Ok(ClusterClient::new(connection.clone())
        .get_cluster(GetClusterRequest {})
        .await
        .map_err(failed)?
        .into_inner())
}

async fn set(client: &ClientOptions, request: SetSettingsRequest) -> Result<()> {
    let reply = ClusterAdminClient::new(client.connect().await?)
        .set_settings(request)
        .await
        .map_err(failed)?
        .into_inner();
    if client.format == Format::Json {
        return print_json("yagpcc.ext.v1.SetSettingsResponse", &reply);
    }
    show::settings(client.format, reply.settings)
}

async fn stop_agent(client: &ClientOptions, host: String, deadline: Option<Duration>) -> Result<()> {
    let (connection, shown) = (client.connect().await?, one_line(&host));
    let is_joined = status(&connection).await?.subscribers.iter().any(|it| it.host == host);
    let deadline_ms =
        deadline.map_or(0, |deadline| deadline.as_millis().try_into().unwrap_or(u64::MAX).max(1));
    let request = StopAgentRequest { host: host.clone(), deadline_ms };
    ClusterAdminClient::new(connection.clone()).stop_agent(request).await.map_err(failed)?;
    if !is_joined {
        return print_line(&format!(
            "{shown} is the master, which is stopping; the other agents buffer their reports"
        ));
    }
    let mut last = String::new();
    loop {
        let found =
            status(&connection).await?.hosts.into_iter().find(|it| it.name == host).unwrap_or_default();
        let health = found.health.unwrap_or_default();
        let (buffered, running) =
            (ByteSize(health.buffered_bytes), health.shutdown.map_or(0, |it| it.running_executors));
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
            (_, Some(it)) => format!(
                "{shown} is quiescing: {running} executors running, {buffered} buffered; {} s of grace and {} s in all are left",
                it.grace_remaining_ms.div_ceil(1000),
                it.deadline_remaining_ms.div_ceil(1000)
            ),
        };
        if line != last {
            print_line(&line)?;
            last = line;
        }
        tokio::time::sleep(Duration::from_millis(200)).await;
    }
}

pub async fn run(Options { command, client }: Options) -> Result<()> {
    match command {
        None => show::cluster(client.format, status(&client.connect().await?).await?),
        Some(Command::Init(options)) => init::run(&options),
        Some(Command::Set { settings, group }) => {
            set(
                &client,
                SetSettingsRequest {
                    settings: settings.into_iter().collect(),
                    group: group.unwrap_or_default(),
                },
            )
            .await
        }
        Some(Command::StopAgent { host, deadline }) => stop_agent(&client, host, deadline).await,
    }
}
