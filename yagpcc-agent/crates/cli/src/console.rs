//! `yagpcc console`: prints a link that signs a browser in.

use anyhow::Result;
use clap::Args;
use yagpcc_present::text::one_line;
use yagpcc_proto::ext::v1::{CreateConsoleLinkRequest, agent_client::AgentClient};

use crate::{
    client::{ClientArgs, rpc_error},
    output::{Format, print_json, print_line},
};

#[derive(Args)]
#[command(
    after_help = "Example, from another machine:\n  ssh -t -L 1433:127.0.0.1:1433 HOST 'sudo yagpcc console; sleep 86400'"
)]
pub struct ConsoleArgs {
    /// The browser may look, and not cancel or terminate
    #[arg(long)]
    read_only: bool,
    #[command(flatten)]
    client: ClientArgs,
}

pub async fn run(ConsoleArgs { read_only, client }: ConsoleArgs) -> Result<()> {
    let link = AgentClient::new(client.connect().await?)
        .create_console_link(CreateConsoleLinkRequest { read_only })
        .await
        .map_err(rpc_error)?;
    if client.format == Format::Json {
        print_json("yagpcc.ext.v1.ConsoleLink", link.get_ref())
    } else {
        print_line(&one_line(&link.get_ref().url))
    }
}
