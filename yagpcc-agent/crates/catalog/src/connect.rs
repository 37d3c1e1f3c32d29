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
use tokio::time::Instant;
use tokio_postgres::{Client, Config, NoTls, SimpleQueryMessage, error::SqlState};
use yagpcc_model::Timestamp;
use yagpcc_pgconn::{
    APPLICATION, CONNECT_TIMEOUT, DEFAULT_DATABASE, DialError, Dsn, Expected, describe, identify_backend,
    is_busy, open, user_name,
};
use yagpcc_target::Postmaster;

use crate::{Claim, logging, shutdown::ShutdownWatch};

const STOPPING_KNOWN_FOR: Duration = Duration::from_millis(500);

/// `SQL_ASCII` stops the server from converting other databases' texts as if they were in ours.
/// The search path keeps a user's objects from standing in for the catalog's.
const SETTINGS: &str = "set search_path = pg_catalog; set statement_timeout = '5s'; ";
const SET_UP: &str = "\
    set client_encoding = 'SQL_ASCII'; \
    select set_config(name, '0', false) from pg_settings where name = 'idle_session_timeout'; \
    select floor(extract(epoch from pg_postmaster_start_time()))::int8, \
        (select setting from pg_settings where name = 'track_activity_query_size'), \
        exists (select 1 from pg_roles where (rolname = 'pg_read_all_stats' and pg_has_role(oid, 'usage')) \
            or (rolname = current_user and rolsuper)), \
        current_setting('is_superuser')";

/// On Greenplum SET starts a process on every segment, and hangs if one of them does, so there the
/// settings go with the login. A full resource group must not hold up a poll or a cancel. GPORCA
/// cannot plan a query on the catalog, and would only try to.
const GREENPLUM_OPTIONS: &str =
    "-c search_path=pg_catalog -c statement_timeout=5s -c gp_resource_group_bypass=on -c optimizer=off";

/// Greenplum 6 shows its epoch only in the id of a transaction, which this one never takes to a segment.
const GREENPLUM_EPOCH: &str = "\
    begin; select split_part(distributed_id, '-', 1) from gp_distributed_xacts \
    where gp_session_id = current_setting('gp_session_id')::int4; rollback";

/// What a connection is for.
#[derive(Clone, Copy, Debug, Default)]
pub struct Purpose<'a> {
    /// With none, the DSN's or `postgres`.
    pub database: Option<&'a str>,
    /// On Greenplum, in utility mode, where `pg_locks` asks no segment.
    pub coordinator_only: bool,
    /// The server logs its statements as it is set to. Otherwise the agent turns that off, if it may.
    pub is_logged: bool,
}

impl Purpose<'_> {
    /// A cancel belongs in the server's log, as anyone else's does.
    pub const ACTIONS: Purpose<'static> =
        Purpose { database: None, coordinator_only: false, is_logged: true };
}

#[derive(Clone, Debug, thiserror::Error)]
pub enum ConnectError {
    /// The server is starting, stopping or full.
    #[error("the server takes no connections now: {0}")]
    Busy(String),
    #[error("cannot connect with the DSN: {0}; correct --dsn or the PG* variables, or leave them out")]
    Dsn(String),
    #[error("the DSN reaches no server that this agent watches; point --dsn at one on this host")]
    Elsewhere,
    #[error("not logging in by the DSN {0}")]
    Stranger(String),
    #[error(
        "cannot connect as the server's owner: {0}; pass --dsn with a role that has pg_monitor and pg_signal_backend, or on Greenplum with a superuser"
    )]
    AsOwner(String),
}

fn classify(error: &tokio_postgres::Error, otherwise: fn(String) -> ConnectError) -> ConnectError {
    if is_busy(error) { ConnectError::Busy(describe(error)) } else { otherwise(describe(error)) }
}

pub struct Connection {
    pub client: Client,
    pub epoch: i32,
    /// `track_activity_query_size`.
    pub text_limit: usize,
    /// Whether its role may see what other users' sessions do.
    pub sees_everyone: bool,
    pub is_superuser: bool,
    pid: i32,
    own_pids: Arc<Mutex<HashSet<i32>>>,
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.own_pids.lock().remove(&self.pid);
    }
}

pub struct Connector {
    pub postmaster: Postmaster,
    dsn: Option<Dsn>,
    pub claim: Option<Claim>,
    own_pids: Arc<Mutex<HashSet<i32>>>,
    origin: Instant,
    shutdown: Mutex<Shutdown>,
    /// Greenplum has refused a login that turned logging off, so later ones do not try.
    must_be_logged: AtomicBool,
}

/// Whether the server is shutting down, as of the last look.
#[derive(Default)]
struct Shutdown {
    watch: ShutdownWatch,
    is_under_way: bool,
    looked_at: Option<Instant>,
}

/// Connects with that user's identity and no more than that user's rights. The kernel takes them
/// from the calling thread, so a short-lived one takes that user's effective ids.
fn connect_as(uid: u32, gid: u32, socket: PathBuf) -> tokio::sync::oneshot::Receiver<io::Result<UnixStream>> {
    use rustix::thread::{Gid, Uid, set_thread_groups, set_thread_res_gid, set_thread_res_uid};
    let (result, receiver) = tokio::sync::oneshot::channel();
    let connect = move || {
        if geteuid().is_root() {
            let (uid, gid) = (Uid::from_raw(uid), Gid::from_raw(gid));
            set_thread_groups(&[])?;
            set_thread_res_gid(None, gid, None)?;
            // The real and saved ids stay, or that user could signal the agent meanwhile.
            set_thread_res_uid(None, uid, None)?;
        }
        let stream = UnixStream::connect(socket)?;
        stream.set_nonblocking(true).map(|()| stream)
    };
    // If no thread can be had, the sender's drop says so.
    let _ = std::thread::Builder::new().name("connect".into()).spawn(move || result.send(connect()));
    receiver
}

impl Connector {
    pub fn new(postmaster: Postmaster, dsn: Option<Dsn>) -> Self {
        Self {
            postmaster,
            dsn,
            claim: None,
            own_pids: Arc::default(),
            origin: Instant::now(),
            shutdown: Mutex::default(),
            must_be_logged: AtomicBool::new(false),
        }
    }

    /// Waits for the next multiple of `period`. Waking up is most of an idle agent's cost, so all
    /// of a server's chores share one beat.
    pub async fn next_beat(&self, period: Duration) {
        let beats = self.origin.elapsed().as_nanos() / period.as_nanos() + 1;
        tokio::time::sleep_until(self.origin + period * beats.try_into().unwrap_or(u32::MAX)).await;
    }

    pub fn is_stopping(&self) -> bool {
        let mut shutdown = self.shutdown.lock();
        if shutdown.looked_at.is_none_or(|at| at.elapsed() > STOPPING_KNOWN_FOR) {
            shutdown.is_under_way =
                !self.postmaster.is_alive() || shutdown.watch.is_stopping(&self.postmaster);
            shutdown.looked_at = Some(Instant::now());
        }
        shutdown.is_under_way
    }

    /// Returns once the server has begun to shut down.
    pub async fn until_stopping(&self) {
        while !self.is_stopping() {
            self.next_beat(Duration::from_secs(1)).await;
        }
    }

    /// The agent's own backends. They go by pid, since anyone can claim the application name.
    pub fn own_pids(&self) -> HashSet<i32> {
        self.own_pids.lock().clone()
    }

    pub const fn is_greenplum(&self) -> bool {
        self.postmaster.segment.is_some()
    }

    const fn is_in_utility_mode(&self, purpose: Purpose) -> bool {
        purpose.coordinator_only || self.postmaster.is_in_utility_mode
    }

    /// The user's `options`, and ours after them.
    fn options(&self, given: Option<&str>, purpose: Purpose) -> Option<String> {
        if !self.is_greenplum() {
            return given.map(Into::into);
        }
        let mut options = format!("{} {GREENPLUM_OPTIONS}", given.unwrap_or_default());
        if self.is_in_utility_mode(purpose) {
            options.push_str(" -c gp_session_role=utility");
        }
        if !purpose.is_logged {
            options.push_str(&logging::quiet_options());
        }
        Some(options)
    }

    /// Runs `log_in`, and runs it again with the server's logging left on if the role may not turn that off.
    async fn quietly<'a, T, F: Future<Output = Result<T, DialError>>>(
        &self,
        purpose: Purpose<'a>,
        log_in: impl Fn(Purpose<'a>) -> F,
    ) -> Result<T, DialError> {
        let logged = Purpose { is_logged: true, ..purpose };
        if purpose.is_logged || !self.is_greenplum() || self.must_be_logged.load(Ordering::Relaxed) {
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

    pub async fn connect(&self, purpose: Purpose<'_>) -> Result<Connection, ConnectError> {
        match self.by_dsn(purpose).await {
            // One DSN can name only one of a host's servers.
            Err(ConnectError::Elsewhere) => self.as_owner(purpose).await,
            Err(error @ ConnectError::Stranger(_)) => self.as_owner(purpose).await.or(Err(error)),
            connected => connected,
        }
    }

    /// Tries the DSN's hosts in order, until one is this server.
    pub async fn by_dsn<'a>(&self, purpose: Purpose<'a>) -> Result<Connection, ConnectError> {
        let Some(dsn) = &self.dsn else { return Err(ConnectError::Elsewhere) };
        let mut failure = None;
        for host in &dsn.hosts {
            let attempt = async {
                let expected = Some(Expected {
                    uid: self.postmaster.uid,
                    port: self.postmaster.port,
                    others: &dsn.trusted,
                });
                let log_in = |purpose: Purpose<'a>| {
                    open(dsn, host, purpose.database, self.options(dsn.get("options"), purpose), expected)
                };
                match self.quietly(purpose, log_in).await {
                    Ok(client) => self.identify(client, purpose).await,
                    Err(DialError::Postgres(error)) => Err(classify(&error, ConnectError::Dsn)),
                    Err(error @ DialError::Stranger(_)) => {
                        let error =
                            ConnectError::Stranger(format!("at {}, port {}: {error}", host.name, host.port));
                        tracing::warn!("{error}");
                        Err(error)
                    }
                    Err(error) => Err(ConnectError::Dsn(error.to_string())),
                }
            };
            let timed_out = |_| Err(ConnectError::Dsn(format!("{} did not answer in time", host.name)));
            match tokio::time::timeout(dsn.connect_timeout.unwrap_or(CONNECT_TIMEOUT), attempt)
                .await
                .unwrap_or_else(timed_out)
            {
                Ok(connection) => return Ok(connection),
                Err(ConnectError::Elsewhere) => {}
                Err(error @ ConnectError::Stranger(_)) => failure = failure.or(Some(error)),
                Err(error) => failure = Some(error),
            }
        }
        Err(failure.unwrap_or(ConnectError::Elsewhere))
    }

    /// Sends no password: anyone can pose as a server, and would then receive it.
    async fn as_owner<'a>(&self, purpose: Purpose<'a>) -> Result<Connection, ConnectError> {
        let Postmaster { uid, port, .. } = self.postmaster;
        let failed = |why: &dyn std::fmt::Display| ConnectError::AsOwner(why.to_string());
        let directory = self.postmaster.socket_directory().ok_or_else(|| failed(&"it has no Unix socket"))?;
        let attempt = async {
            // Peer authentication wants the role named after the owner; many a cluster has only `postgres`.
            let mut roles: Vec<_> =
                user_name(uid.into()).into_iter().chain([DEFAULT_DATABASE.into()]).collect();
            roles.dedup();
            let mut failure = None;
            for role in roles {
                let socket = directory.join(format!(".s.PGSQL.{port}"));
                let log_in = |purpose: Purpose<'a>| self.log_in_as_owner(socket.clone(), &role, purpose);
                match self.quietly(purpose, log_in).await {
                    Ok(client) => return self.identify(client, purpose).await,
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
        tokio::time::timeout(CONNECT_TIMEOUT, attempt)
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
        config.user(role).dbname(purpose.database.unwrap_or(DEFAULT_DATABASE)).application_name(APPLICATION);
        if let Some(options) = self.options(None, purpose) {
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

        let mut set_up = String::new();
        if !self.is_greenplum() {
            set_up.push_str(SETTINGS);
            if !purpose.is_logged {
                set_up.push_str(&logging::quiet_statement(&self.postmaster));
            }
        }
        set_up.push_str(SET_UP);
        let facts = last_row(&client, &set_up).await.map_err(busy)?;
        let [started, text_limit, sees_everyone, is_superuser] = &facts[..] else {
            return Err(ConnectError::Elsewhere);
        };
        let mut started = started.clone();
        if self.is_greenplum() && !self.is_in_utility_mode(purpose) && self.postmaster.major == "9.4" {
            started = last_row(&client, GREENPLUM_EPOCH).await.map_err(busy)?.concat();
        }
        let (Ok(started), Ok(text_limit)) = (started.parse::<i64>(), text_limit.parse()) else {
            return Err(ConnectError::Busy("it does not say when it started".into()));
        };
        self.own_pids.lock().insert(pid);
        Ok(Connection {
            client,
            epoch: Timestamp(started.saturating_mul(1_000_000_000)).epoch(),
            text_limit,
            sees_everyone: sees_everyone == "t",
            is_superuser: is_superuser == "on",
            pid,
            own_pids: Arc::clone(&self.own_pids),
        })
    }
}

/// Of all that the statements return; empty if they return none.
async fn last_row(client: &Client, statements: &str) -> Result<Vec<String>, tokio_postgres::Error> {
    let columns = |reply: &SimpleQueryMessage| {
        let SimpleQueryMessage::Row(row) = reply else { return None };
        Some(
            (0..row.len())
                .map(|index| row.try_get(index).ok().flatten().unwrap_or_default().into())
                .collect(),
        )
    };
    Ok(client.simple_query(statements).await?.iter().rev().find_map(columns).unwrap_or_default())
}
