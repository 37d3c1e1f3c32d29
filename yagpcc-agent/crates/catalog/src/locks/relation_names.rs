//! Looks up the names of locked relations, in whichever database they are.

use std::{collections::hash_map::Entry, time::Duration};

use foldhash::HashMap;
use tokio::time::timeout;
use tokio_postgres::Row;
use yagpcc_model::sql::{Encoding, TextEnding};

use crate::{
    connect::Connector,
    connection::{Connection, Purpose, RawText},
};

/// How long a look-up may take. It may need a new connection, which a locked catalog or a full server can stall.
const LOOKUP_TIMEOUT: Duration = Duration::from_secs(1);

const RELATION_NAMES: &str = "\
    select c.oid, case when nspname in ('public', 'pg_catalog') then '' else nspname || '.' end || relname, \
        getdatabaseencoding()::text, relkind in ('r', 'p') \
    from pg_class c join pg_namespace n on n.oid = relnamespace where c.oid = any ($1)";

#[derive(Clone, PartialEq, Eq, Hash)]
struct RelationId {
    /// The name of the relation's database, or `None` if the poll's own connection can see the relation.
    database: Option<String>,
    oid: u32,
}

impl RelationId {
    /// Returns the relation that a row of `pg_locks` is about, if it is about one.
    fn of(lock: &Row) -> Option<Self> {
        let database = lock.try_get("datname").ok()?;
        let oid = lock.try_get::<_, Option<u32>>("relation").ok()??;
        Some(Self { database, oid })
    }
}

pub struct Relation {
    pub name: String,
    /// Whether it is known to be something else than a table, such as an index or a sequence.
    pub is_no_table: bool,
}

/// The names of relations, which are kept for as long as anyone waits for a lock.
#[derive(Default)]
pub struct RelationNames(HashMap<RelationId, Relation>);

impl RelationNames {
    /// Returns the relation that a row of `pg_locks` is about.
    pub fn get(&self, lock: &Row) -> Option<&Relation> {
        self.0.get(&RelationId::of(lock)?)
    }

    pub fn clear(&mut self) {
        self.0.clear();
    }

    /// Looks up those relations in the rows of `pg_locks` that have not been looked up before.
    pub async fn learn(&mut self, connector: &Connector, connection: &Connection, locks: &[Row]) {
        let mut wanted = HashMap::<_, Vec<u32>>::default();
        for relation in locks.iter().filter_map(RelationId::of) {
            if let Entry::Vacant(entry) = self.0.entry(relation.clone()) {
                // This stays if the look-up fails, so a name that cannot be had is not asked for again.
                entry.insert(Relation { name: format!("relation {}", relation.oid), is_no_table: false });
                wanted.entry(relation.database).or_default().push(relation.oid);
            }
        }
        for (database, oids) in wanted {
            let lookup = look_up(connector, connection, database.as_deref(), &oids);
            let Ok(Some(rows)) = timeout(LOOKUP_TIMEOUT, lookup).await else { continue };
            for row in rows {
                if let (Ok(oid), Ok(RawText(name)), Ok(encoding), Ok(is_table)) =
                    (row.try_get(0), row.try_get(1), row.try_get(2), row.try_get::<_, bool>(3))
                {
                    let name = Encoding::named(encoding).decode(name, TextEnding::Whole).into_owned();
                    self.0.insert(
                        RelationId { database: database.clone(), oid },
                        Relation { name, is_no_table: !is_table },
                    );
                }
            }
        }
    }
}

/// Asks for relations' names: on `connection`, or on a new one if they are in another `database`.
async fn look_up(
    connector: &Connector,
    connection: &Connection,
    database: Option<&str>,
    oids: &[u32],
) -> Option<Vec<Row>> {
    let connection = match database {
        Some(_) => &connector.connect(Purpose { database, ..Purpose::COORDINATOR_POLLS }).await.ok()?,
        None => connection,
    };
    connection.client.query(RELATION_NAMES, &[&oids]).await.ok()
}
