//! Polls `pg_stat_activity`, at a pace that no API client can change.

use std::{
    error::Error,
    net::IpAddr,
    sync::{Arc, Weak},
    time::{Duration, SystemTime},
};

use foldhash::{HashMap, HashMapExt, HashSet};
use tokio::{sync::watch, time::sleep};
use tokio_postgres::{
    Row, Statement,
    types::{FromSql, Type},
};
use xxhash_rust::xxh3::xxh3_64_with_seed;
use yagpcc_model::{
    Activity, ActivitySnapshot, Login, Owner, Report, Timestamp,
    sql::{Encoding, TextEnding, mask_label},
};

use crate::{
    callbacks::{Forward, Pace},
    connect::Connector,
    connection::{Connection, RawText},
    metered::metered,
    persistent::PersistentConnection,
    roles::RoleReader,
    sql::{self, PollRole},
};

/// With more sessions than this, polls beside probes come less often.
const MANY_SESSIONS_BESIDE_PROBES: usize = 1000;
/// With more sessions than this, polls without probes come less often.
const MANY_SESSIONS_ALONE: usize = 200;

/// Returns the time between two polls of a server that has this many sessions. Without probes, [`Pace`] can add to it.
pub const fn interval(role: PollRole, sessions: usize) -> Duration {
    Duration::from_millis(match role {
        PollRole::BesideProbes if sessions > MANY_SESSIONS_BESIDE_PROBES => 2000,
        PollRole::BesideProbes => 1000,
        PollRole::Alone if sessions > MANY_SESSIONS_ALONE => 950,
        PollRole::Alone => 500,
    })
}

/// Reads a row's columns one after another.
struct ColumnReader<'a> {
    row: &'a Row,
    /// The index of the column that was read last.
    position: usize,
    encoding: Encoding,
}

impl<'a> ColumnReader<'a> {
    fn value<T: FromSql<'a>>(&mut self) -> Option<T> {
        self.position += 1;
        self.row.try_get(self.position).ok().flatten()
    }

    fn text(&mut self) -> String {
        self.value::<RawText>()
            .map(|raw| self.encoding.decode(raw.0, TextEnding::Whole).into_owned())
            .unwrap_or_default()
    }

    fn time(&mut self) -> Option<Timestamp> {
        self.value::<SystemTime>().map(Timestamp::from)
    }
}

/// Parses a row of [`sql::activity_query`]. The fields are written in the order of its columns.
fn parse_row(row: &Row, postmaster: i32, own_pids: &HashSet<i32>) -> Activity {
    let encoding = row.try_get(0).map(Encoding::named).unwrap_or_default();
    let mut next = ColumnReader { row, position: 0, encoding };
    let session = next.value().unwrap_or(0);
    let pid = next.value().unwrap_or(0);
    let owner = Owner {
        user: next.text(),
        database: next.text(),
        resource_group: next.text(),
        application: mask_label(next.text()),
        client_address: next.value::<IpAddr>().map(|address| address.to_string()).unwrap_or_default(),
        ..Owner::default()
    };
    let mut activity = Activity {
        session,
        login: Login {
            pid,
            postmaster,
            application: owner.application.clone(),
            client_address: owner.client_address.clone(),
            owner: Arc::new(owner),
            client_port: next.value().unwrap_or(0),
            started: next.time(),
            backend_type: next.text(),
            earlier_statement: None,
        },
        client_hostname: next.text(),
        transaction_start: next.time(),
        query_start: next.time(),
        state_change: next.time(),
        state: next.text(),
        wait_event_type: next.text(),
        wait_event: next.text(),
        waiting_reason: next.text(),
        xid: next.text(),
        xmin: next.text(),
        resource_group_id: next.value().unwrap_or(0),
        resource_group_queued: next.text(),
        leader: next.value(),
        server_query_id: next.value().unwrap_or(0),
        database_oid: next.value().unwrap_or(0),
        user_oid: next.value().unwrap_or(0),
        query: None,
        active_text: None,
        charged_to: None,
        encoding,
        own: own_pids.contains(&pid),
    };
    let text = next.value::<RawText>().map(|raw| raw.0);
    if next.value().unwrap_or(false) {
        activity.query = text.map(<[u8]>::to_vec);
    }
    if activity.state == "active" {
        activity.active_text = text.map(<[u8]>::to_vec);
    }
    let resource_group = next.text();
    if !resource_group.is_empty() {
        activity.charged_to = Some(Arc::new(Owner { resource_group, ..Owner::clone(&activity.login.owner) }));
    }
    // A role without `pg_monitor` is not told what kind of process another user's is.
    if activity.login.backend_type.is_empty() && !activity.login.owner.database.is_empty() {
        activity.login.backend_type = Login::CLIENT.into();
    }
    if is_streaming(&activity) {
        activity.query_start = None;
    }
    activity
}

/// Tells whether this is a WAL sender that streams to a standby or a subscriber. The server shows that as a
/// statement, but it is none: it lasts for as long as the connection does.
fn is_streaming(activity: &Activity) -> bool {
    const COMMAND: &[u8] = b"START_REPLICATION";
    let start = activity.query.as_deref().and_then(|query| query.trim_ascii_start().get(..COMMAND.len()));
    activity.login.backend_type != Login::CLIENT
        && start.is_some_and(|start| start.eq_ignore_ascii_case(COMMAND))
}

/// The bytes of a column of any type.
struct RawColumn<'a>(&'a [u8]);

impl<'a> FromSql<'a> for RawColumn<'a> {
    fn from_sql(_: &Type, raw: &'a [u8]) -> Result<Self, Box<dyn Error + Sync + Send>> {
        Ok(Self(raw))
    }

    fn accepts(_: &Type) -> bool {
        true
    }
}

fn hash_row(row: &Row) -> u64 {
    let mut hash = 0;
    for index in 0..row.len() {
        let column = row.try_get::<_, Option<RawColumn>>(index).ok().flatten();
        hash = xxh3_64_with_seed(column.map_or(&[], |column| column.0), hash);
    }
    hash
}

/// The last poll's rows, by a hash of their bytes. Most rows repeat, and are then not parsed again.
#[derive(Default)]
struct RowCache(HashMap<u64, Arc<Activity>>);

impl RowCache {
    fn activities(&mut self, rows: &[Row], postmaster: i32, own_pids: &HashSet<i32>) -> Vec<Arc<Activity>> {
        let mut previous = std::mem::replace(&mut self.0, HashMap::with_capacity(rows.len()));
        let mut activities = Vec::with_capacity(rows.len());
        for row in rows {
            let hash = hash_row(row);
            let activity = match previous.remove(&hash) {
                // A backend can turn out to be the agent's own while its row stays the same.
                Some(known) if known.own == own_pids.contains(&known.login.pid) => known,
                _ => Arc::new(parse_row(row, postmaster, own_pids)),
            };
            self.0.insert(hash, Arc::clone(&activity));
            activities.push(activity);
        }
        activities
    }
}

/// The poll's statement, and the connection on which it is prepared.
struct PreparedPoll {
    connection: Weak<Connection>,
    statement: Statement,
}

/// Takes snapshots of one server's sessions.
struct ActivityReader<'a> {
    connector: &'a Connector,
    role: PollRole,
    /// The statement of the last poll, if that succeeded.
    prepared: Option<PreparedPoll>,
    cache: RowCache,
    roles: RoleReader,
}

impl ActivityReader<'_> {
    async fn read(&mut self, connection: Arc<Connection>) -> Result<ActivitySnapshot, tokio_postgres::Error> {
        let statement = match self.prepared.take() {
            Some(prepared) if prepared.connection.as_ptr() == Arc::as_ptr(&connection) => prepared.statement,
            _ => prepare(&connection, self.role).await?,
        };
        let taken = Timestamp::now();
        let rows = connection.client.query(&statement, &[]).await?;
        self.prepared = Some(PreparedPoll { connection: Arc::downgrade(&connection), statement });
        let postmaster = self.connector.postmaster.pid;
        let mut rows = self.cache.activities(&rows, postmaster, &self.connector.own_pids());
        let is_greenplum = self.connector.postmaster.product.is_greenplum();
        if is_greenplum {
            // An entry-db executor has a row too, with the id of the backend that started it.
            rows.sort_by_key(|row| (row.session, row.login.started));
            rows.dedup_by_key(|row| row.session);
        }
        Ok(ActivitySnapshot {
            postmaster,
            epoch: connection.epoch,
            taken,
            text_limit: connection.text_limit,
            roles: self.roles.directory(&connection.client, is_greenplum, &rows).await,
            rows,
        })
    }
}

async fn prepare(connection: &Connection, role: PollRole) -> Result<Statement, tokio_postgres::Error> {
    if !connection.sees_everyone {
        tracing::warn!(
            "the agent's role cannot see other users' sessions; grant it pg_monitor, or on Greenplum 6 use a superuser"
        );
    }
    connection.client.prepare(&sql::activity_query(&connection.client, role).await?).await
}

/// Polls a server's sessions for ever. Each snapshot goes to `forward`, and to `snapshots` for the poll of locks.
pub async fn poll(
    server: &PersistentConnection,
    role: PollRole,
    snapshots: &watch::Sender<Option<Arc<ActivitySnapshot>>>,
    forward: &Forward,
    pace: &Pace,
) {
    let connector = &*server.connector;
    let postmaster = connector.postmaster.pid;
    let mut reader = ActivityReader {
        connector,
        role,
        prepared: None,
        cache: RowCache::default(),
        roles: RoleReader::default(),
    };
    let mut last_failure = None;
    loop {
        let mut cpu = Duration::ZERO;
        match metered(&mut cpu, server.run(|connection| reader.read(connection))).await {
            Ok(snapshot) => {
                if last_failure.take().is_some() {
                    tracing::info!("connected to the server with pid {postmaster}");
                }
                let snapshot = Arc::new(snapshot);
                snapshots.send_replace(Some(Arc::clone(&snapshot)));
                forward(Report::Activity(snapshot));
            }
            Err(error) => {
                let reason = error.to_string();
                if last_failure.as_ref() != Some(&reason) {
                    tracing::warn!(
                        "sessions and locks of the server with pid {postmaster} are stale: {reason}"
                    );
                }
                forward(Report::ConnectionLost(postmaster, reason.clone()));
                last_failure = Some(reason);
            }
        }
        let sessions = snapshots.borrow().as_ref().map_or(0, |snapshot| snapshot.rows.len());
        tokio::select! {
            () = connector.next_tick(interval(role, sessions)) => {}
            // Without probes the polls are frequent already, and have a budget to keep.
            () = connector.poll_wanted.notified(), if matches!(role, PollRole::BesideProbes) => {}
        }
        if matches!(role, PollRole::Alone) {
            // By now the collector has counted its own part of the poll.
            let delay = pace(cpu);
            if !delay.is_zero() {
                sleep(delay).await;
            }
        }
    }
}
