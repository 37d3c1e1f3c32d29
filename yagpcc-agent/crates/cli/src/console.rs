//! `yagpcc console`.

use anyhow::Result;
use clap::Args;
use yagpcc_proto::ext::v1::{CreateConsoleLinkRequest, agent_client::AgentClient};

use crate::{
    client::{ClientOptions, failed},
    output::{Format, one_line, print_json, print_line},
};

#[derive(Args)]
#[command(
    after_help = "Example, from another machine:\n  ssh -t -L 1433:127.0.0.1:1433 HOST 'sudo yagpcc console; sleep 86400'"
)]
pub struct Options {
    /// The browser may look, and not cancel or terminate
    #[arg(long)]
    read_only: bool,
    #[command(flatten)]
    client: ClientOptions,
}

pub async fn run(Options { read_only, client }: Options) -> Result<()> {
    let link = AgentClient::new(client.connect().await?)
        .create_console_link(CreateConsoleLinkRequest { read_only })
        .await
        .map_err(failed)?;
    if client.format == Format::Json {
        print_json("yagpcc.ext.v1.ConsoleLink", link.get_ref())
    } else {
        print_line(&one_line(&link.get_ref().url))
    }
}
