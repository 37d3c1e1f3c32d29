//! Keeps a server's [`RoleDirectory`] current, beside the poll of its sessions.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use tokio_postgres::{Client, Error, Row};
use yagpcc_model::{Activity, ResourceManager, Role, RoleDirectory, sql::TextEnding};

use crate::{connection::RawText, sql};

/// The directory is read this often even if nothing shows it to be outdated, for a change of a role's queue or group.
const READ_EVERY: Duration = Duration::from_secs(10);
/// A large directory is read less often. Each of its roles adds this much to the pause that follows a reading, and ten
/// times as much to [`READ_EVERY`].
const PAUSE_PER_ROLE: Duration = Duration::from_millis(1);

/// One server's directory, and when it was read.
#[derive(Default)]
pub struct RoleReader {
    directory: Arc<RoleDirectory>,
    read_at: Option<Instant>,
}

/// Whether the directory has the row's user under the name that the row shows.
fn agrees(directory: &RoleDirectory, row: &Activity) -> bool {
    let user = &row.login.owner.user;
    let role = u32::try_from(row.user_oid).ok().and_then(|oid| directory.roles.get(&oid));
    user.is_empty() || role.is_some_and(|role| row.encoding.decode(&role.name, TextEnding::Whole) == **user)
}

fn oid(row: &Row, index: usize) -> u32 {
    row.try_get::<_, i64>(index).ok().and_then(|oid| oid.try_into().ok()).unwrap_or(0)
}

/// Makes a directory of the rows of [`sql::roles_query`].
fn parse(rows: &[Row]) -> Result<RoleDirectory, Error> {
    let mut directory = RoleDirectory::default();
    for row in rows {
        let name = row.try_get::<_, RawText>(2)?.0.to_vec();
        directory.manager = match row.try_get(0)? {
            "queue" => ResourceManager::Queues,
            "group" => ResourceManager::Groups,
            _ => {
                let role = Role { name, is_superuser: row.try_get(3)?, resource: oid(row, 4) };
                directory.roles.insert(oid(row, 1), role);
                continue;
            }
        };
        directory.resources.insert(oid(row, 1), name);
    }
    Ok(directory)
}

impl RoleReader {
    /// The directory that goes with a poll's rows. If it cannot be read, the last one stands.
    pub async fn directory(
        &mut self,
        client: &Client,
        is_greenplum: bool,
        rows: &[Arc<Activity>],
    ) -> Arc<RoleDirectory> {
        if self.is_due(rows) {
            self.read_at = Some(Instant::now());
            match client.query_typed(sql::roles_query(is_greenplum), &[]).await.and_then(|rows| parse(&rows))
            {
                Ok(read) if read.has_same_names(&self.directory) => {}
                Ok(read) => self.directory = Arc::new(read),
                Err(error) => tracing::debug!("the names of roles may be out of date: {error}"),
            }
        }
        Arc::clone(&self.directory)
    }

    fn is_due(&self, rows: &[Arc<Activity>]) -> bool {
        let Some(age) = self.read_at.map(|at| at.elapsed()) else { return true };
        let directory = &*self.directory;
        // No server is without roles, so the last reading has failed.
        if directory.roles.is_empty() {
            return age >= READ_EVERY;
        }
        let pause = PAUSE_PER_ROLE * u32::try_from(directory.roles.len()).unwrap_or(u32::MAX);
        age >= pause
            && (directory.take_outdated()
                || age >= READ_EVERY + 10 * pause
                || !rows.iter().all(|row| agrees(directory, row)))
    }
}
