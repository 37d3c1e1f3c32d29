//! Builds the query on `pg_stat_activity` from the columns that the server has, and has the one on `pg_roles`.

use foldhash::HashSet;
use tokio_postgres::{Client, Error};
use yagpcc_model::UNNUMBERED;

const VIEW_COLUMNS: &str =
    "select attname::text from pg_attribute where attrelid = $1::text::regclass and attnum > 0";

/// The columns that the poll of sessions reads, in order: each one's name, its type, and what stands in
/// for it on a server that lacks it.
const ACTIVITY_COLUMNS: [(&str, &str, &str); 26] = [
    ("sess_id", "int4", "pid"),
    ("pid", "int4", "null"),
    ("usename", "text", "null"),
    ("datname", "text", "null"),
    ("rsgname", "text", "null"),
    ("application_name", "text", "null"),
    ("client_addr", "inet", "null"),
    ("client_port", "int4", "null"),
    ("backend_start", "timestamptz", "null"),
    // Greenplum 6 lists the sender to its standby like any client.
    (
        "backend_type",
        "text",
        "case when pid in (select pid from pg_stat_get_wal_senders()) then 'walsender' else 'client backend' end",
    ),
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
        "case when wait_event_type = 'Lock' then 'lock' \
         when wait_event = 'SyncRep' or wait_event_type = 'Replication' then 'replication' \
         when wait_event_type = 'ResourceGroup' then 'resgroup' when wait_event_type = 'ResourceQueue' then 'resqueue' end",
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

/// The resource group that a Greenplum session is charged to. A session is in a group only during a
/// transaction, so otherwise this is its role's group.
const RESOURCE_GROUP: &str = "case when current_setting('gp_resource_manager') like 'group%' then coalesce(nullif(rsgname, 'unknown'), \
         (select g.rsgname::text from pg_roles r join pg_resgroup g on g.oid = rolresgroup where r.oid = usesysid)) end";

const DATABASE_ENCODING: &str = "left join (select oid as datid, pg_encoding_to_char(encoding)::text as encoding from pg_database) d using (datid)";

const POSTGRES_ROLES: &str = "select 'role'::text, oid::int8, rolname::text, rolsuper, 0::int8 from pg_roles";

/// A role that has been given no queue is in `pg_default`.
const GREENPLUM_ROLES: &str = "\
    select 'role'::text, oid::int8, rolname::text, rolsuper, \
        (case when current_setting('gp_resource_manager') like 'group%' then rolresgroup \
            else coalesce(nullif(rolresqueue, 0), (select oid from pg_resqueue where rsqname = 'pg_default')) end)::int8 \
    from pg_roles \
    union all select 'queue', oid::int8, rsqname::text, false, 0 from pg_resqueue \
        where current_setting('gp_resource_manager') = 'queue' \
    union all select 'group', oid::int8, rsgname::text, false, 0 from pg_resgroup \
        where current_setting('gp_resource_manager') like 'group%'";

/// The query for the roles, and for the resource queues or groups if those are on. A row has `role`, `queue` or `group`,
/// the OID and the name, and for a role whether it is a superuser and the OID of its queue or group.
pub const fn roles_query(is_greenplum: bool) -> &'static str {
    if is_greenplum { GREENPLUM_ROLES } else { POSTGRES_ROLES }
}

/// What the poll of a server's sessions is relied on for.
#[derive(Clone, Copy)]
pub enum PollRole {
    /// Probes see the clients' statements, and the poll adds what they cannot see.
    BesideProbes,
    /// The poll is the only source of statements.
    Alone,
}

impl PollRole {
    pub const fn new(probed: bool) -> Self {
        if probed { Self::BesideProbes } else { Self::Alone }
    }
}

pub(super) async fn columns_of(client: &Client, view: &str) -> Result<HashSet<String>, Error> {
    client.query(VIEW_COLUMNS, &[&view]).await?.iter().map(|row| row.try_get(0)).collect()
}

/// Builds the poll of sessions. A row has its database's encoding, the [`ACTIVITY_COLUMNS`], the
/// statement's text, whether the poll is the source of that text, and the resource group that is charged.
pub async fn activity_query(client: &Client, role: PollRole) -> Result<String, Error> {
    let present = columns_of(client, "pg_stat_activity").await?;
    let column = |(name, sql_type, substitute): (&str, &str, &str)| {
        let value = match name {
            _ if !present.contains(name) => substitute,
            "sess_id" => &format!("case when sess_id > 0 then sess_id else pid | {UNNUMBERED} end"),
            _ => name,
        };
        format!("({value})::{sql_type}")
    };
    let columns = ACTIVITY_COLUMNS.map(column).join(", ");
    let is_source = match role {
        // The probes have a better copy of the clients' texts, which are most of the view's bulk.
        PollRole::BesideProbes if present.contains("backend_type") => "backend_type <> 'client backend'",
        _ => "true",
    };
    let text = format!("case when {is_source} or state = 'active' then query end, {is_source}");
    let group = if present.contains("rsgname") { RESOURCE_GROUP } else { "null::text" };
    Ok(format!("select encoding, {columns}, {text}, {group} from pg_stat_activity {DATABASE_ENCODING}"))
}
