//! The sockets and ports that upstream's agent has, for whatever was set up to use them.

use std::{net::SocketAddr, path::PathBuf};

use bytesize::ByteSize;
use clap::Args;

use super::parsers::AddressOrOff;

#[derive(Args)]
#[command(next_help_heading = "In place of upstream's agent")]
pub struct UpstreamOptions {
    /// Take the frames of upstream's extension, or of Cloudberry's, on this socket
    #[arg(long, env = "YAGPCC_EXTENSION_SOCKET", value_name = "PATH")]
    pub extension_socket: Option<PathBuf>,
    /// Serve the API on this socket too, to the server's user
    #[arg(long, env = "YAGPCC_SOCKET_FILE", value_name = "PATH")]
    pub socket_file: Option<PathBuf>,
    /// The largest message that the extension may send
    #[arg(long, env = "YAGPCC_MAX_MESSAGE_SIZE", default_value = "12MiB", value_name = "SIZE")]
    max_message_size: ByteSize,
    /// Let upstream's master pull this host's figures from here, with no token and no TLS; or `off`
    #[arg(long, env = "YAGPCC_UPSTREAM_LISTEN", value_name = "ADDR", value_parser = AddressOrOff::parse)]
    upstream_listen: Option<AddressOrOff>,
    /// How many finished records wait to be pulled
    #[arg(long, env = "YAGPCC_MAXIMUM_STORED_QUERIES", default_value_t = 50_000, value_name = "COUNT")]
    pub maximum_stored_queries: usize,
    /// Answer /ping here too, without TLS; or `off`
    #[arg(long, env = "YAGPCC_PING", value_name = "ADDR", value_parser = AddressOrOff::parse)]
    ping: Option<AddressOrOff>,
    /// Hold a lock on this file, as upstream's agent does
    #[arg(long, env = "YAGPCC_LOCKFILE", value_name = "FILE")]
    pub lockfile: Option<PathBuf>,
}

impl UpstreamOptions {
    pub fn max_message_bytes(&self) -> usize {
        self.max_message_size.as_u64().try_into().unwrap_or(usize::MAX)
    }

    /// Where upstream's master may pull this host's figures, if it may.
    pub fn pull_address(&self) -> Option<SocketAddr> {
        self.upstream_listen?.address()
    }

    pub fn ping_address(&self) -> Option<SocketAddr> {
        self.ping?.address()
    }
}
