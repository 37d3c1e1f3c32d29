//! Opens a connection to one particular server: by the user's DSN, or else as the server's owner.

use std::{
    io,
    os::unix::net::UnixStream,
    path::PathBuf,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use foldhash::HashSet;
use nix::unistd::geteuid;
use parking_lot::Mutex;
use tokio::{
    sync::oneshot,
    time::{Instant, timeout},
};
use tokio_postgres::{Client, Config, NoTls, SimpleQueryMessage, error::SqlState};
use yagpcc_model::{Login, Timestamp};
use yagpcc_pgconn::{
    CONNECT_TIMEOUT, DEFAULT_DATABASE, DialError, Dsn, Expected, describe, identify_backend, is_busy, open,
    user_name,
};
use yagpcc_target::{Epochs, Postmaster, product::SessionSettings};

use crate::{
    callbacks::Claim,
    connection::{Connection, Purpose},
    shutdown::ShutdownWatch,
    sql,
};

/// How often [`Connector::until_stopping`] looks at the server.
const STOPPING_POLL_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Clone, Debug, thiserror::Error)]
pub enum ConnectError {
    /// The server is starting, stopping or full.
    #[error("the server takes no connections now: {0}")]
    Busy(String),
    #[error("cannot connect with the DSN: {0}; correct --dsn or the PG* variables, or leave them out")]
    Dsn(String),
    #[error("the DSN reaches no server that this agent watches; point --dsn at one on this host")]
    Elsewhere,
    /// An untrusted user is listening at an address of the DSN.
    #[error("not logging in by the DSN {0}")]
    Untrusted(String),
    #[error(
        "cannot connect as the server's owner: {0}; pass --dsn with a role that has pg_monitor and pg_signal_backend, or on Greenplum with a superuser"
    )]
    AsOwner(String),
}

/// Tells a busy server from any other failure, which becomes `otherwise`.
fn classify(error: &tokio_postgres::Error, otherwise: fn(String) -> ConnectError) -> ConnectError {
    if is_busy(error) { ConnectError::Busy(describe(error)) } else { otherwise(describe(error)) }
}

/// Opens connections to one server, and holds what they share.
pub struct Connector {
    pub postmaster: Postmaster,
    dsn: Option<Dsn>,
    pub(crate) claim: Option<Claim>,
    pub(crate) epochs: Epochs,
    own_pids: Arc<Mutex<HashSet<i32>>>,
    /// The moment from which ticks are counted.
    origin: Instant,
    shutdown: Mutex<ShutdownWatch>,
    /// Set once Greenplum has refused a login that turned logging off, so that later ones do not try.
    must_be_logged: AtomicBool,
    /// The role that the server's owner last got in as. It is tried first, since the server logs each refusal.
    owner_role: Mutex<Option<String>>,
    /// Held by the one connection that is finding that role.
    role_search: tokio::sync::Mutex<()>,
    /// Asks for the next poll of sessions to be taken now.
    pub(crate) poll_wanted: tokio::sync::Notify,
}

/// Connects to a Unix socket with a user's identity, and no more than that user's rights.
///
/// The kernel reads the identity from the calling thread, so a short-lived thread assumes it.
fn connect_as(uid: u32, gid: u32, socket: PathBuf) -> oneshot::Receiver<io::Result<UnixStream>> {
    use rustix::thread::{Gid, Uid, set_thread_groups, set_thread_res_gid, set_thread_res_uid};
    let (result, receiver) = oneshot::channel();
    let connect = move || {
        if geteuid().is_root() {
            set_thread_groups(&[])?;
            set_thread_res_gid(None, Gid::from_raw(gid), None)?;
            // The real and saved ids stay, or that user could signal the agent meanwhile.
            set_thread_res_uid(None, Uid::from_raw(uid), None)?;
        }
        let stream = UnixStream::connect(socket)?;
        stream.set_nonblocking(true)?;
        Ok(stream)
    };
    // If no thread can be had, the sender's drop says so.
    let _ = std::thread::Builder::new().name("connect".into()).spawn(move || result.send(connect()));
    receiver
}

/// The last time that was a moment before the end of a second. History samples the load as each second ends, and
/// so finds a fresh poll.
fn tick_origin() -> Instant {
    // Two agents that polled one server in step would each find the other always active.
    let lead = Duration::from_millis(120 + u64::from(std::process::id()) * 37 % 100);
    let since = (Timestamp::now().since(Timestamp(0)) + lead).subsec_nanos();
    Instant::now().checked_sub(Duration::from_nanos(since.into())).unwrap_or_else(Instant::now)
}

impl Connector {
    pub fn new(postmaster: Postmaster, dsn: Option<Dsn>) -> Self {
        Self {
            postmaster,
            dsn,
            claim: None,
            epochs: Epochs::default(),
            own_pids: Arc::default(),
            origin: tick_origin(),
            shutdown: Mutex::default(),
            must_be_logged: AtomicBool::new(false),
            owner_role: Mutex::default(),
            role_search: tokio::sync::Mutex::default(),
            poll_wanted: tokio::sync::Notify::new(),
        }
    }

    /// Waits for the next multiple of `period`. Waking up is most of an idle agent's cost, so all of
    /// a server's periodic work is done on the same ticks.
    pub(crate) async fn next_tick(&self, period: Duration) {
        let ticks = self.origin.elapsed().as_nanos() / period.as_nanos() + 1;
        tokio::time::sleep_until(self.origin + period * ticks.try_into().unwrap_or(u32::MAX)).await;
    }

    pub(crate) fn is_stopping(&self) -> bool {
        self.shutdown.lock().is_stopping(&self.postmaster)
    }

    /// Returns once the server has begun to shut down.
    pub(crate) async fn until_stopping(&self) {
        while !self.is_stopping() {
            self.next_tick(STOPPING_POLL_INTERVAL).await;
        }
    }

    /// Returns the agent's own backends. They go by pid, since anyone can claim the application name.
    pub(crate) fn own_pids(&self) -> HashSet<i32> {
        self.own_pids.lock().clone()
    }

    /// Adapts a purpose to a server that was started in utility mode, and so takes no other connections.
    const fn adapt<'a>(&self, purpose: Purpose<'a>) -> Purpose<'a> {
        Purpose {
            coordinator_only: purpose.coordinator_only || self.postmaster.is_in_utility_mode,
            ..purpose
        }
    }

    /// Runs `log_in`, and runs it again with the server's logging left on if the role may not turn that off.
    async fn log_in_quietly<'a, T, F: Future<Output = Result<T, DialError>>>(
        &self,
        purpose: Purpose<'a>,
        log_in: impl Fn(Purpose<'a>) -> F,
    ) -> Result<T, DialError> {
        let logged = Purpose { is_logged: true, ..purpose };
        let is_set_at_login = self.postmaster.product.session_settings == SessionSettings::LoginOptions;
        if purpose.is_logged || !is_set_at_login || self.must_be_logged.load(Ordering::Relaxed) {
            return log_in(logged).await;
        }
        match log_in(purpose).await {
            Err(DialError::Postgres(error)) if error.code() == Some(&SqlState::INSUFFICIENT_PRIVILEGE) => {
                let client = log_in(logged).await?;
                self.must_be_logged.store(true, Ordering::Relaxed);
                Ok(client)
            }
            outcome => outcome,
        }
    }

    /// Connects by the DSN if that leads to this server, and otherwise as the server's owner.
    pub async fn connect(&self, purpose: Purpose<'_>) -> Result<Connection, ConnectError> {
        match self.by_dsn(purpose).await {
            // One DSN can name only one of a host's servers.
            Err(ConnectError::Elsewhere) => self.as_owner(purpose).await,
            Err(error @ ConnectError::Untrusted(_)) => self.as_owner(purpose).await.or(Err(error)),
            connected => connected,
        }
    }

    /// Tries the DSN's hosts in order, until one is this server.
    pub async fn by_dsn<'a>(&self, purpose: Purpose<'a>) -> Result<Connection, ConnectError> {
        let Some(dsn) = &self.dsn else { return Err(ConnectError::Elsewhere) };
        let limit = dsn.connect_timeout.unwrap_or(CONNECT_TIMEOUT);
        let expected =
            Expected { uid: self.postmaster.uid, port: self.postmaster.port, others: &dsn.trusted };
        let mut failure = None;
        for host in &dsn.hosts {
            let log_in = |purpose: Purpose<'a>| {
                let options =
                    sql::login_options(&self.postmaster.product, dsn.get("options"), self.adapt(purpose));
                open(dsn, host, purpose.database, options, Some(expected))
            };
            let attempt = async {
                match self.log_in_quietly(purpose, log_in).await {
                    Ok(client) => self.identify(client, purpose).await,
                    Err(DialError::Postgres(error)) => Err(classify(&error, ConnectError::Dsn)),
                    Err(error @ DialError::Untrusted(_)) => {
                        let error =
                            ConnectError::Untrusted(format!("at {}, port {}: {error}", host.name, host.port));
                        tracing::warn!("{error}");
                        Err(error)
                    }
                    Err(error) => Err(ConnectError::Dsn(error.to_string())),
                }
            };
            match timeout(limit, attempt).await {
                Ok(Ok(connection)) => return Ok(connection),
                Ok(Err(ConnectError::Elsewhere)) => {}
                // Any other failure says more than an untrusted listener does.
                Ok(Err(error @ ConnectError::Untrusted(_))) => failure = failure.or(Some(error)),
                Ok(Err(error)) => failure = Some(error),
                Err(_) => failure = Some(ConnectError::Dsn(format!("{} did not answer in time", host.name))),
            }
        }
        Err(failure.unwrap_or(ConnectError::Elsewhere))
    }

    /// Connects over the server's Unix socket as the user who owns the server.
    ///
    /// It sends no password: anyone can pose as a server, and would then receive it.
    async fn as_owner<'a>(&self, purpose: Purpose<'a>) -> Result<Connection, ConnectError> {
        let Postmaster { uid, port, .. } = self.postmaster;
        let failed = |why: &dyn std::fmt::Display| ConnectError::AsOwner(why.to_string());
        let directory = self.postmaster.socket_directory().ok_or_else(|| failed(&"it has no Unix socket"))?;
        let attempt = async {
            // Peer authentication wants the role named after the owner; many a cluster has only `postgres`.
            let mut roles: Vec<_> =
                user_name(uid.into()).into_iter().chain([DEFAULT_DATABASE.into()]).collect();
            roles.dedup();
            let search = self.role_search.lock().await;
            let last_role = self.owner_role.lock().clone();
            let _search = last_role.is_none().then_some(search);
            roles.sort_by_key(|role| Some(role) != last_role.as_ref());
            let mut failure = None;
            for role in roles {
                let socket = directory.join(format!(".s.PGSQL.{port}"));
                let log_in = |purpose: Purpose<'a>| self.log_in_as_owner(socket.clone(), &role, purpose);
                match self.log_in_quietly(purpose, log_in).await {
                    Ok(client) => {
                        *self.owner_role.lock() = Some(role.clone());
                        return self.identify(client, purpose).await;
                    }
                    Err(DialError::Postgres(error))
                        if error.code() == Some(&SqlState::INVALID_AUTHORIZATION_SPECIFICATION) =>
                    {
                        failure.get_or_insert(failed(&describe(&error)));
                    }
                    Err(DialError::Postgres(error)) => return Err(classify(&error, ConnectError::AsOwner)),
                    Err(error) => return Err(failed(&error)),
                }
            }
            Err(failure.unwrap_or(ConnectError::Elsewhere))
        };
        timeout(CONNECT_TIMEOUT, attempt)
            .await
            .map_err(|_| ConnectError::Busy("it did not answer in time".into()))?
    }

    async fn log_in_as_owner(
        &self,
        socket: PathBuf,
        role: &str,
        purpose: Purpose<'_>,
    ) -> Result<Client, DialError> {
        let stream = connect_as(self.postmaster.uid, self.postmaster.gid, socket)
            .await
            .map_err(io::Error::other)??;
        let mut config = Config::new();
        config
            .user(role)
            .dbname(purpose.database.unwrap_or(DEFAULT_DATABASE))
            .application_name(Login::AGENT_APPLICATION);
        if let Some(options) = sql::login_options(&self.postmaster.product, None, self.adapt(purpose)) {
            config.options(options);
        }
        let (client, connection) =
            config.connect_raw(tokio::net::UnixStream::from_std(stream)?, NoTls).await?;
        tokio::spawn(connection);
        Ok(client)
    }

    /// Makes sure that the connection leads to our postmaster, claims its backend, and sets it up.
    async fn identify(&self, client: Client, purpose: Purpose<'_>) -> Result<Connection, ConnectError> {
        let busy = |error| classify(&error, ConnectError::Busy);
        let (pid, backend_start) = identify_backend(&client).await.map_err(busy)?;
        if self.postmaster.is_out_of_reach() {
            return Err(ConnectError::Busy("the agent is short of open files or of memory".into()));
        }
        if !self.postmaster.has_child(pid) {
            return Err(ConnectError::Elsewhere);
        }
        if let (Some(claim), Some(backend_start)) = (&self.claim, backend_start) {
            claim(pid, backend_start);
        }

        let purpose = self.adapt(purpose);
        let facts = last_row(&client, &sql::set_up(&self.postmaster.product, purpose)).await.map_err(busy)?;
        let [postmaster_start, text_limit, sees_everyone, is_superuser] = &facts[..] else {
            return Err(ConnectError::Elsewhere);
        };
        let started = match sql::epoch_query(&self.postmaster.product, purpose) {
            Some(query) => last_row(&client, query).await.map_err(busy)?.concat(),
            None => postmaster_start.clone(),
        };
        let (Ok(started), Ok(text_limit)) = (started.parse::<i64>(), text_limit.parse()) else {
            return Err(ConnectError::Busy("it does not say when it started".into()));
        };
        let mut epoch = Timestamp(started.saturating_mul(1_000_000_000)).epoch();
        if self.postmaster.has_epoch_of_shared_memory() {
            // A crash after this would end the connection too.
            epoch = epoch.max(self.postmaster.shared_memory_time().unwrap_or(epoch));
        }
        self.own_pids.lock().insert(pid);
        Ok(Connection {
            client,
            epoch: self.epochs.of(&self.postmaster, epoch),
            text_limit,
            sees_everyone: sees_everyone == "t",
            is_superuser: is_superuser == "on",
            pid,
            own_pids: Arc::clone(&self.own_pids),
        })
    }
}

/// Runs the statements, and returns the columns of the last row that any of them returns.
async fn last_row(client: &Client, statements: &str) -> Result<Vec<String>, tokio_postgres::Error> {
    for reply in client.simple_query(statements).await?.iter().rev() {
        if let SimpleQueryMessage::Row(row) = reply {
            let column = |index| row.try_get(index).ok().flatten().unwrap_or_default().into();
            return Ok((0..row.len()).map(column).collect());
        }
    }
    Ok(Vec::new())
}
