//! The sockets and ports that upstream's agent has, for what was set up to use them.

use std::{
    collections::BTreeSet,
    fs::File,
    io,
    os::unix::net::UnixListener,
    path::{Path, PathBuf},
    sync::Arc,
};

use anyhow::{Result, anyhow};
use bytesize::ByteSize;
use clap::Args;
use yagpcc_api::{Api, PingListener, PullListener};
use yagpcc_collector::{CollectorHandle, extension};
use yagpcc_model::ServerInfo;
use yagpcc_os::files::{SocketFile, open_log};

use super::options::{AddressOrOff, address_or_off};

#[derive(Args)]
#[command(next_help_heading = "In place of upstream's agent")]
pub struct UpstreamOptions {
    /// Take the frames of upstream's extension, or of Cloudberry's, on this socket
    #[arg(long, env = "YAGPCC_EXTENSION_SOCKET", value_name = "PATH")]
    extension_socket: Option<PathBuf>,
    /// Serve the API on this socket too, to the server's user
    #[arg(long, env = "YAGPCC_SOCKET_FILE", value_name = "PATH")]
    socket_file: Option<PathBuf>,
    /// The largest message that the extension may send
    #[arg(long, env = "YAGPCC_MAX_MESSAGE_SIZE", default_value = "12MiB", value_name = "SIZE")]
    max_message_size: ByteSize,
    /// Let upstream's master pull this host's figures from here, with no token and no TLS; or `off`
    #[arg(long, env = "YAGPCC_UPSTREAM_LISTEN", value_name = "ADDR", value_parser = address_or_off)]
    upstream_listen: Option<AddressOrOff>,
    /// How many finished records wait to be pulled
    #[arg(long, env = "YAGPCC_MAXIMUM_STORED_QUERIES", default_value_t = 50_000, value_name = "COUNT")]
    maximum_stored_queries: usize,
    /// Answer /ping here too, without TLS; or `off`
    #[arg(long, env = "YAGPCC_PING", value_name = "ADDR", value_parser = address_or_off)]
    ping: Option<AddressOrOff>,
    /// Hold a lock on this file, as upstream's agent does
    #[arg(long, env = "YAGPCC_LOCKFILE", value_name = "FILE")]
    lockfile: Option<PathBuf>,
    /// The flags that only upstream's defaults have set, which the agent can do without.
    #[arg(skip)]
    pub unasked: BTreeSet<&'static str>,
}

/// Bound and not yet served, so that a bad address fails before anything attaches.
pub struct StandIn {
    pub api_socket: Option<UnixListener>,
    frames: Option<UnixListener>,
    files: Vec<SocketFile>,
    pull: Option<PullListener>,
    ping: Option<PingListener>,
    _lock: Option<File>,
}

fn lock(path: &Path) -> Result<File> {
    let file = open_log(path)
        .map_err(|error| anyhow!("cannot use {}: {error}; pass another --lockfile", path.display()))?;
    file.try_lock().map_err(|_| anyhow!("another agent holds {}; stop it first", path.display()))?;
    Ok(file)
}

impl UpstreamOptions {
    pub fn max_message_bytes(&self) -> usize {
        self.max_message_size.as_u64().try_into().unwrap_or(usize::MAX)
    }

    pub const fn is_pulled(&self) -> bool {
        self.upstream_listen.flatten().is_some()
    }

    /// Keeping them costs memory, so that is done only where something of upstream's is in use.
    pub fn records(&self, is_needed: bool) -> usize {
        let is_in_use =
            is_needed || self.is_pulled() || self.extension_socket.is_some() || self.socket_file.is_some();
        if is_in_use { self.maximum_stored_queries } else { 0 }
    }

    fn unless_unasked<T>(&self, flag: &str, outcome: Option<Result<T>>) -> Result<Option<T>> {
        match outcome.transpose() {
            Err(error) if self.unasked.contains(flag) => {
                tracing::warn!("{error}");
                Ok(None)
            }
            outcome => outcome,
        }
    }

    pub fn bind(&self) -> Result<StandIn> {
        let lock = self.lockfile.as_deref().map(lock).transpose()?;
        let bind = |flag, path: &Option<PathBuf>| {
            let failed = |path: &Path, error| {
                anyhow!("cannot use {}: {error}; choose another path with --{flag}", path.display())
            };
            let bound =
                path.as_deref().map(|path| SocketFile::bind(path).map_err(|error| failed(path, error)));
            self.unless_unasked(flag, bound).map(Option::unzip)
        };
        let ((first, frames), (second, api_socket)) =
            (bind("extension-socket", &self.extension_socket)?, bind("socket-file", &self.socket_file)?);
        let pull = self.upstream_listen.flatten().map(PullListener::bind).transpose()?;
        if let Some(pull) = &pull {
            tracing::warn!(
                "upstream's master may pull from {}, and so may whoever else reaches it: this host's figures, and a coordinator's SQL",
                pull.address
            );
        }
        let ping =
            self.unless_unasked("ping", self.ping.flatten().map(|address| Ok(PingListener::bind(address)?)))?;
        Ok(StandIn {
            api_socket,
            frames,
            files: first.into_iter().chain(second).collect(),
            pull,
            ping,
            _lock: lock,
        })
    }
}

/// Anyone can start a server, so the sockets go only to an owner who has no rival, and stay theirs.
fn sole_owner(servers: &[ServerInfo]) -> Option<u32> {
    let has_greenplum = servers.iter().any(|it| it.segment.is_some());
    let owners: BTreeSet<_> =
        servers.iter().filter(|it| it.segment.is_some() == has_greenplum).map(|it| it.uid).collect();
    if owners.len() > 1 {
        tracing::warn!(
            "the servers here have several owners, so none may use the extension's sockets; choose one with --data-dir"
        );
    }
    owners.first().copied().filter(|_| owners.len() == 1)
}

impl StandIn {
    fn hand_over(&self, servers: &[ServerInfo]) -> bool {
        self.files.is_empty()
            || sole_owner(servers)
                .inspect(|&uid| self.files.iter().for_each(|file| file.give_to(uid)))
                .is_some()
    }

    /// Starts taking frames. The future does the rest, and ends only if that fails.
    pub fn start(
        mut self,
        collector: &CollectorHandle,
        api: Arc<Api>,
    ) -> io::Result<impl Future<Output = Result<()>> + use<>> {
        let mut servers = collector.servers.clone();
        let mut is_handed_over = self.hand_over(&servers.borrow_and_update());
        if let Some(frames) = self.frames.take() {
            extension::listen(frames, Arc::clone(&collector.extension), api.max_message_bytes)?;
        }
        Ok(async move {
            let (pull, ping) = (self.pull.take(), self.ping.take());
            let pulling =
                async { if let Some(pull) = pull { pull.serve(Arc::clone(&api)).await } else { Ok(()) } };
            let pinging = async {
                if let Some(ping) = ping { ping.serve(Arc::clone(&api.health)).await } else { Ok(()) }
            };
            let awaiting_owner = async {
                while !is_handed_over && servers.changed().await.is_ok() {
                    is_handed_over = self.hand_over(&servers.borrow_and_update());
                }
                std::future::pending::<Result<(), _>>().await
            };
            tokio::try_join!(pulling, pinging, awaiting_owner)?;
            Ok(())
        })
    }
}
