//! Lists a server's databases, and reads each one's extensions over a connection that lasts only for that.

use std::{sync::Arc, time::Duration};

use foldhash::HashMap;
use tokio::{
    sync::Mutex,
    time::{Instant, timeout, timeout_at},
};
use tokio_postgres::Row;
use yagpcc_model::{
    ServerInfo, Timestamp,
    sql::{Encoding, TextEnding},
};
use yagpcc_pgconn::describe;

use crate::{
    connection::{Purpose, RawText},
    persistent::{PersistentConnection, QueryError},
};

/// Templates are left out, since nobody can copy a database while the agent is connected to it. Greenplum
/// marks `postgres` as one, and that is listed all the same. A limit of -2 marks a database whose drop was interrupted.
const DATABASES: &str = "\
    select oid, datname::text, has_database_privilege(oid, 'connect') from pg_database \
    where datallowconn and (not datistemplate or datname = 'postgres') and datconnlimit <> -2";

/// A backend that waited for a locked catalog would stay in the database, and keep it from being dropped.
const LOCK_TIMEOUT: &str = "set lock_timeout = '1s'";

const EXTENSIONS: &str = "\
    select extname::text, pg_get_userbyid(extowner)::text, nspname::text, extversion, extrelocatable, \
        getdatabaseencoding()::text \
    from pg_extension join pg_namespace n on n.oid = extnamespace order by extname";

/// How long one database may take, with the login.
const READ_TIMEOUT: Duration = Duration::from_secs(3);

/// How long a call may go on to further databases. The next call finds those that were read in the cache.
const CALL_TIMEOUT: Duration = Duration::from_secs(5);

/// How long a database's extensions, or a failure to read them, are served without connecting again. A login
/// costs the server a process, and perhaps lines in its log.
const CACHE_LIFETIME: Duration = Duration::from_mins(1);

/// A database that takes connections.
#[derive(Clone, Debug)]
pub struct Database {
    oid: u32,
    pub name: String,
    /// Why the agent cannot log in to it, if that is known without trying.
    obstacle: Option<&'static str>,
}

impl Database {
    fn of(row: &Row) -> Result<Self, tokio_postgres::Error> {
        let RawText(name) = row.try_get(1)?;
        let may_connect: Option<bool> = row.try_get(2)?;
        let obstacle = if str::from_utf8(name).is_err() {
            Some("the agent cannot connect to a database whose name is not UTF-8")
        } else if may_connect != Some(true) {
            Some("the agent's role may not connect to it; grant it CONNECT")
        } else {
            None
        };
        Ok(Self { oid: row.try_get(0)?, name: String::from_utf8_lossy(name).into_owned(), obstacle })
    }
}

/// A row of `pg_extension`.
#[derive(Clone, Debug)]
pub struct InstalledExtension {
    pub name: String,
    pub owner: String,
    pub schema: String,
    pub version: String,
    pub is_relocatable: bool,
}

impl InstalledExtension {
    fn of(row: &Row) -> Result<Self, tokio_postgres::Error> {
        let encoding = Encoding::named(row.try_get(5)?);
        let text = |column: usize| {
            row.try_get(column).map(|RawText(bytes)| encoding.decode(bytes, TextEnding::Whole).into_owned())
        };
        Ok(Self {
            name: text(0)?,
            owner: text(1)?,
            schema: text(2)?,
            version: text(3)?,
            is_relocatable: row.try_get(4)?,
        })
    }
}

/// One database's extensions at one time.
#[derive(Clone, Debug)]
pub struct DatabaseExtensions {
    pub taken: Timestamp,
    /// The extensions by name, or why they could not be read.
    pub extensions: Result<Vec<InstalledExtension>, String>,
}

impl DatabaseExtensions {
    fn failed(why: &str) -> Self {
        Self { taken: Timestamp::now(), extensions: Err(why.into()) }
    }
}

struct CachedExtensions {
    expires: Instant,
    read: DatabaseExtensions,
}

/// Answers questions about one server's databases.
pub struct ServerDatabases {
    /// One of the polls' connections, which the server does not log.
    connection: Arc<PersistentConnection>,
    /// By the databases' oids. It stays locked while a database is read, so the agent is in one at a time.
    cache: Mutex<HashMap<u32, CachedExtensions>>,
}

impl ServerDatabases {
    pub(crate) fn new(connection: Arc<PersistentConnection>) -> Self {
        Self { connection, cache: Mutex::default() }
    }

    pub async fn list(&self) -> Result<Vec<Database>, QueryError> {
        let list = self.connection.run(|connection| async move {
            connection.client.query_typed(DATABASES, &[]).await?.iter().map(Database::of).collect()
        });
        list.await
    }

    /// Returns the extensions of each of `databases`, in their order.
    pub async fn extensions(&self, databases: &[Database]) -> Vec<DatabaseExtensions> {
        const NOT_YET: &str = "it has not been read yet, since other databases took the time; ask again";
        let deadline = Instant::now() + CALL_TIMEOUT;
        let Ok(mut cache) = timeout_at(deadline, self.cache.lock()).await else {
            return vec![DatabaseExtensions::failed(NOT_YET); databases.len()];
        };
        cache.retain(|_, cached| Instant::now() < cached.expires);
        let mut all = Vec::new();
        for database in databases {
            let read = if let Some(obstacle) = database.obstacle {
                DatabaseExtensions::failed(obstacle)
            } else if let Some(cached) = cache.get(&database.oid) {
                cached.read.clone()
            } else if Instant::now() >= deadline {
                DatabaseExtensions::failed(NOT_YET)
            } else if self.connection.connector.is_stopping() {
                DatabaseExtensions::failed(ServerInfo::SHUTTING_DOWN)
            } else {
                let read = self.read(&database.name).await;
                let expires = Instant::now() + CACHE_LIFETIME;
                cache.insert(database.oid, CachedExtensions { expires, read: read.clone() });
                read
            };
            all.push(read);
        }
        all
    }

    async fn read(&self, database: &str) -> DatabaseExtensions {
        let connect_and_query = async {
            let purpose = Purpose { database: Some(database), ..Purpose::COORDINATOR_POLLS };
            let connection =
                self.connection.connector.connect(purpose).await.map_err(|error| error.to_string())?;
            let query = async {
                connection.client.batch_execute(LOCK_TIMEOUT).await?;
                let rows = connection.client.query_typed(EXTENSIONS, &[]).await?;
                rows.iter().map(InstalledExtension::of).collect::<Result<_, _>>()
            };
            query.await.map_err(|error| describe(&error))
        };
        match timeout(READ_TIMEOUT, connect_and_query).await {
            Ok(extensions) => DatabaseExtensions { taken: Timestamp::now(), extensions },
            Err(_) => DatabaseExtensions::failed("the database does not answer"),
        }
    }
}
