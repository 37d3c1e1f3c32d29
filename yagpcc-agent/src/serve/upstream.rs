//! Wiring of the sockets and ports that upstream's agent has, for whatever was set up to use them.

use std::{collections::BTreeSet, fs::File, io, os::unix::net::UnixListener, path::Path, sync::Arc};

use anyhow::{Result, anyhow};
use tokio::sync::watch;
use yagpcc_api::Health;
use yagpcc_model::ServerInfo;
use yagpcc_os::files::{SocketFile, open_log};
use yagpcc_upstream::{
    extension,
    ping::PingListener,
    pull::{HostServices, PullListener},
};

use crate::config::Config;

/// How many finished records are kept for upstream's master to pull.
///
/// They cost memory, so none is kept unless something of upstream's is in use.
pub fn max_records(config: &Config) -> usize {
    let options = &config.upstream;
    let is_in_use = config.cluster.lacks_master()
        || options.pull_address().is_some()
        || options.extension_socket.is_some()
        || options.socket_file.is_some();
    if is_in_use { options.maximum_stored_queries } else { 0 }
}

/// Upstream's sockets and ports, bound and not yet served.
#[derive(Default)]
pub struct UpstreamListeners {
    /// The socket of `--socket-file`, which the API serves along with its own.
    pub api_socket: Option<UnixListener>,
    extension_socket: Option<UnixListener>,
    /// The files of those two sockets, which are given to the servers' owner.
    socket_files: Vec<SocketFile>,
    pull: Option<PullListener>,
    ping: Option<PingListener>,
    lockfile: Option<File>,
}

impl UpstreamListeners {
    pub fn bind(config: &Config) -> Result<Self> {
        let options = &config.upstream;
        let lockfile = options.lockfile.as_deref().map(lock).transpose()?;
        let mut listeners = Self { lockfile, ..Self::default() };
        if let Some(path) = &options.extension_socket {
            listeners.extension_socket = listeners.bind_socket(config, "extension-socket", path)?;
        }
        if let Some(path) = &options.socket_file {
            listeners.api_socket = listeners.bind_socket(config, "socket-file", path)?;
        }
        if let Some(address) = options.pull_address() {
            let pull = PullListener::bind(address)?;
            tracing::warn!(
                "upstream's master may pull from {}, and so may whoever else reaches it: this host's figures, and a coordinator's SQL",
                pull.address
            );
            listeners.pull = Some(pull);
        }
        if let Some(address) = options.ping_address() {
            let bound = PingListener::bind(address).map_err(anyhow::Error::from);
            listeners.ping = tolerate_if_default(config, "ping", bound)?;
        }
        Ok(listeners)
    }

    fn bind_socket(&mut self, config: &Config, flag: &str, path: &Path) -> Result<Option<UnixListener>> {
        let bound = SocketFile::bind(path).map_err(|error| {
            anyhow!("cannot use {}: {error}; choose another path with --{flag}", path.display())
        });
        let Some((file, listener)) = tolerate_if_default(config, flag, bound)? else { return Ok(None) };
        self.socket_files.push(file);
        Ok(Some(listener))
    }

    /// Starts receiving the extension's frames. The future serves the ports, and ends only if that fails.
    pub fn start(
        self,
        services: Arc<HostServices>,
        mut servers: watch::Receiver<Vec<ServerInfo>>,
        health: Arc<Health>,
    ) -> io::Result<impl Future<Output = Result<()>> + use<>> {
        let mut has_owner = give_to_owner(&self.socket_files, &servers.borrow_and_update());
        if let Some(socket) = self.extension_socket {
            extension::listen(socket, Arc::clone(&services.inbox), services.max_message_bytes)?;
        }
        Ok(async move {
            // Locals are dropped in reverse, so the lock outlasts the sockets' files.
            let _lockfile = self.lockfile;
            let socket_files = self.socket_files;
            let serve_pull = async {
                let Some(pull) = self.pull else { return Ok(()) };
                pull.serve(services).await
            };
            let serve_ping = async {
                let Some(ping) = self.ping else { return Ok(()) };
                ping.serve(health).await
            };
            let await_owner = async {
                while !has_owner && servers.changed().await.is_ok() {
                    has_owner = give_to_owner(&socket_files, &servers.borrow_and_update());
                }
                std::future::pending::<Result<(), _>>().await
            };
            tokio::try_join!(serve_pull, serve_ping, await_owner)?;
            Ok(())
        })
    }
}

/// Takes the lock of `--lockfile`, which lasts as long as the returned file is open.
fn lock(path: &Path) -> Result<File> {
    let file = open_log(path)
        .map_err(|error| anyhow!("cannot use {}: {error}; pass another --lockfile", path.display()))?;
    file.try_lock().map_err(|_| anyhow!("another agent holds {}; stop it first", path.display()))?;
    Ok(file)
}

/// Turns a failure to bind into a warning, if nothing but one of upstream's defaults set the flag.
fn tolerate_if_default<T>(config: &Config, flag: &str, bound: Result<T>) -> Result<Option<T>> {
    match bound {
        Ok(listener) => Ok(Some(listener)),
        Err(error) if config.upstream_defaults.contains(flag) => {
            tracing::warn!("{error}");
            Ok(None)
        }
        Err(error) => Err(error),
    }
}

/// Gives the sockets to the servers' owner. Returns false if they must wait until there is one.
fn give_to_owner(socket_files: &[SocketFile], servers: &[ServerInfo]) -> bool {
    if socket_files.is_empty() {
        return true;
    }
    let Some(uid) = sole_owner(servers) else { return false };
    for file in socket_files {
        file.give_to(uid);
    }
    true
}

/// The uid that owns all the Greenplum servers, or all the servers if none is Greenplum.
///
/// Anyone can start a server, so the sockets go only to an owner who has no rival, and stay theirs.
fn sole_owner(servers: &[ServerInfo]) -> Option<u32> {
    let has_greenplum = servers.iter().any(ServerInfo::is_greenplum);
    let candidates = servers.iter().filter(|server| server.is_greenplum() == has_greenplum);
    let owners: BTreeSet<_> = candidates.map(|server| server.uid).collect();
    if owners.len() > 1 {
        tracing::warn!(
            "the servers here have several owners, so none may use the extension's sockets; choose one with --data-dir"
        );
        return None;
    }
    owners.first().copied()
}
