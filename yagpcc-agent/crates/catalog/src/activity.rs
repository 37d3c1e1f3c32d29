//! Polls `pg_stat_activity`, at a pace that no API client can change.

use std::{
    error::Error,
    net::IpAddr,
    sync::{Arc, Weak},
    time::{Duration, SystemTime},
};

use foldhash::{HashMap, HashMapExt, HashSet};
use tokio::sync::watch;
use tokio_postgres::{
    Row, Statement,
    types::{FromSql, Type},
};
use xxhash_rust::xxh3::xxh3_64_with_seed;
use yagpcc_model::{
    Activity, ActivitySnapshot, Login, Owner, Report, Timestamp, UNNUMBERED,
    sql::{Encoding, mask_label},
};

use crate::{Forward, connect::Connection, link::Link};

/// With more sessions than these, polls come less often: alone, still more than once a second.
const CROWD_BESIDE_PROBES: usize = 1000;
const CROWD_ALONE: usize = 200;

pub const fn interval(probed: bool, sessions: usize) -> Duration {
    Duration::from_millis(match probed {
        true if sessions > CROWD_BESIDE_PROBES => 2000,
        true => 1000,
        false if sessions > CROWD_ALONE => 950,
        false => 500,
    })
}

/// Each column, its type, and what stands in for it on a server that lacks it.
const COLUMNS: [(&str, &str, &str); 26] = [
    ("sess_id", "int4", "pid"),
    ("pid", "int4", "null"),
    ("usename", "text", "null"),
    ("datname", "text", "null"),
    ("rsgname", "text", "null"),
    ("application_name", "text", "null"),
    ("client_addr", "inet", "null"),
    ("client_port", "int4", "null"),
    ("backend_start", "timestamptz", "null"),
    ("backend_type", "text", "null"),
    ("client_hostname", "text", "null"),
    ("xact_start", "timestamptz", "null"),
    ("query_start", "timestamptz", "null"),
    ("state_change", "timestamptz", "null"),
    ("state", "text", "null"),
    ("wait_event_type", "text", "null"),
    ("wait_event", "text", "null"),
    (
        "waiting_reason",
        "text",
        "case when wait_event_type = 'Lock' then 'lock' when wait_event = 'SyncRep' then 'replication' end",
    ),
    ("backend_xid", "text", "null"),
    ("backend_xmin", "text", "null"),
    ("rsgid", "int8", "null"),
    ("rsgqueueduration", "text", "null"),
    ("leader_pid", "int4", "null"),
    ("query_id", "int8", "null"),
    ("datid", "int8", "null"),
    ("usesysid", "int8", "null"),
];

/// Text as the server holds it, in its own database's encoding.
pub struct Raw<'a>(pub &'a [u8]);

impl<'a> FromSql<'a> for Raw<'a> {
    fn from_sql(_: &Type, raw: &'a [u8]) -> Result<Self, Box<dyn Error + Sync + Send>> {
        Ok(Self(raw))
    }

    fn accepts(kind: &Type) -> bool {
        <&str as FromSql>::accepts(kind)
    }
}

/// The columns of a catalog view, which differ between products more than version numbers tell.
pub async fn columns_of(
    connection: &Connection,
    view: &str,
) -> Result<HashSet<String>, tokio_postgres::Error> {
    let sql = "select attname::text from pg_attribute where attrelid = $1::text::regclass and attnum > 0";
    connection.client.query(sql, &[&view]).await?.iter().map(|row| row.try_get(0)).collect()
}

async fn prepare(connection: &Connection, probed: bool) -> Result<Statement, tokio_postgres::Error> {
    if !connection.sees_everyone {
        tracing::warn!(
            "the agent's role cannot see other users' sessions; grant it pg_monitor, or on Greenplum 6 use a superuser"
        );
    }
    connection.client.prepare(&statement(connection, probed).await?).await
}

/// The text of the poll.
pub async fn statement(connection: &Connection, probed: bool) -> Result<String, tokio_postgres::Error> {
    let present = columns_of(connection, "pg_stat_activity").await?;
    let column = |(name, kind, substitute): (&str, &str, &str)| {
        let value = match name {
            // Greenplum 6 lists the sender to its standby like any client.
            "backend_type" if !present.contains(name) => {
                "case when pid in (select pid from pg_stat_get_wal_senders()) then 'walsender' else 'client backend' end"
            }
            _ if !present.contains(name) => substitute,
            "sess_id" => &format!("case when sess_id > 0 then sess_id else pid | {UNNUMBERED} end"),
            _ => name,
        };
        format!("({value})::{kind}")
    };
    // The probes have a better copy of their clients' texts, which are most of the view's bulk.
    let query = match (probed, present.contains("backend_type")) {
        (true, true) => "case when backend_type <> 'client backend' then query end",
        _ => "query",
    };
    // A session is in a group only during a transaction.
    let group = if present.contains("rsgname") {
        "case when current_setting('gp_resource_manager') like 'group%' then coalesce(nullif(rsgname, 'unknown'), \
         (select g.rsgname::text from pg_roles r join pg_resgroup g on g.oid = rolresgroup where r.oid = usesysid)) end"
    } else {
        "null::text"
    };
    let encoding = "left join (select oid as datid, pg_encoding_to_char(encoding)::text as encoding from pg_database) d using (datid)";
    let columns = COLUMNS.map(column).join(", ");
    Ok(format!("select encoding, {columns}, {query}, {group} from pg_stat_activity {encoding}"))
}

/// A row's columns, in order.
struct Columns<'a> {
    row: &'a Row,
    next: usize,
    encoding: Encoding,
}

impl<'a> Columns<'a> {
    fn value<T: FromSql<'a>>(&mut self) -> Option<T> {
        self.next += 1;
        self.row.try_get(self.next).ok().flatten()
    }

    fn text(&mut self) -> String {
        self.value::<Raw>().map(|raw| self.encoding.decode(raw.0, false).into_owned()).unwrap_or_default()
    }

    fn time(&mut self) -> Option<Timestamp> {
        self.value::<SystemTime>().map(Timestamp::from)
    }
}

fn activity(row: &Row, postmaster: i32, own_pids: &HashSet<i32>) -> Activity {
    let encoding = row.try_get(0).map(Encoding::named).unwrap_or_default();
    let mut next = Columns { row, next: 0, encoding };
    let (session, pid) = (next.value().unwrap_or(0), next.value().unwrap_or(0));
    let mut activity = Activity {
        session,
        login: Login {
            pid,
            postmaster,
            owner: Arc::new(Owner { user: next.text(), database: next.text(), resource_group: next.text() }),
            application: mask_label(next.text()),
            client_address: next.value::<IpAddr>().map(|address| address.to_string()).unwrap_or_default(),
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
        query: next.value::<Raw>().map(|raw| raw.0.to_vec()),
        charged_to: None,
        encoding,
        own: own_pids.contains(&pid),
    };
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

/// Whether it is a WAL sender that streams to a standby or a subscriber. The server shows that as a
/// statement, but it is none: it lasts for as long as the connection does.
fn is_streaming(activity: &Activity) -> bool {
    const COMMAND: &[u8] = b"START_REPLICATION";
    let start = activity.query.as_deref().and_then(|query| query.trim_ascii_start().get(..COMMAND.len()));
    activity.login.backend_type != Login::CLIENT
        && start.is_some_and(|start| start.eq_ignore_ascii_case(COMMAND))
}

/// Any column, as it came.
struct Bytes<'a>(&'a [u8]);

impl<'a> FromSql<'a> for Bytes<'a> {
    fn from_sql(_: &Type, raw: &'a [u8]) -> Result<Self, Box<dyn Error + Sync + Send>> {
        Ok(Self(raw))
    }

    fn accepts(_: &Type) -> bool {
        true
    }
}

/// The last poll's rows by a hash of their bytes. Most rows repeat, and are then not built again.
#[derive(Default)]
struct Seen(HashMap<u64, Arc<Activity>>);

impl Seen {
    fn activities(&mut self, rows: &[Row], postmaster: i32, own_pids: &HashSet<i32>) -> Vec<Arc<Activity>> {
        let mut before = std::mem::replace(&mut self.0, HashMap::with_capacity(rows.len()));
        let one = |row: &Row| {
            let column = |index| {
                row.try_get::<_, Option<Bytes>>(index).ok().flatten().map_or(&[][..], |bytes| bytes.0)
            };
            let hash = (0..row.len()).fold(0, |hash, index| xxh3_64_with_seed(column(index), hash));
            let known = before.remove(&hash).filter(|known| known.own == own_pids.contains(&known.login.pid));
            let activity = known.unwrap_or_else(|| Arc::new(activity(row, postmaster, own_pids)));
            self.0.insert(hash, Arc::clone(&activity));
            activity
        };
        rows.iter().map(one).collect()
    }
}

pub async fn poll(
    link: &Link,
    probed: bool,
    snapshots: &watch::Sender<Option<Arc<ActivitySnapshot>>>,
    forward: &Forward,
) {
    let postmaster = link.connector.postmaster.pid;
    let mut prepared: Option<(Weak<Connection>, Statement)> = None;
    let (mut seen, mut last_failure) = (Seen::default(), None);
    loop {
        let (prepared, seen) = (&mut prepared, &mut seen);
        let snapshot = link.run(|connection| async move {
            let kept = prepared.take().filter(|(owner, _)| owner.as_ptr() == Arc::as_ptr(&connection));
            let statement = match kept {
                Some((_, statement)) => statement,
                None => prepare(&connection, probed).await?,
            };
            let taken = Timestamp::now();
            let rows = connection.client.query(&statement, &[]).await?;
            *prepared = Some((Arc::downgrade(&connection), statement));
            let mut rows = seen.activities(&rows, postmaster, &link.connector.own_pids());
            if link.connector.is_greenplum() {
                // An entry-db executor has a row too, with the id of the backend that started it.
                rows.sort_by_key(|row| (row.session, row.login.started));
                rows.dedup_by_key(|row| row.session);
            }
            Ok(ActivitySnapshot {
                postmaster,
                epoch: connection.epoch,
                taken,
                text_limit: connection.text_limit,
                rows,
            })
        });
        match snapshot.await.map(Arc::new).map_err(|error| error.to_string()) {
            Ok(snapshot) => {
                if last_failure.take().is_some() {
                    tracing::info!("connected to the server with pid {postmaster}");
                }
                snapshots.send_replace(Some(Arc::clone(&snapshot)));
                forward(Report::Activity(snapshot));
            }
            Err(why) => {
                if last_failure.as_ref() != Some(&why) {
                    tracing::warn!("sessions and locks of the server with pid {postmaster} are stale: {why}");
                }
                forward(Report::ConnectionLost(postmaster, why.clone()));
                last_failure = Some(why);
            }
        }
        let sessions = snapshots.borrow().as_ref().map_or(0, |snapshot| snapshot.rows.len());
        link.connector.next_beat(interval(probed, sessions)).await;
    }
}
