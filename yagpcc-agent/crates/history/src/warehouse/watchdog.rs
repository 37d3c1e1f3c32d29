//! Tells long work in the warehouse from a connection that has died in silence.

use tokio_postgres::types::{ToSql, Type};
use yagpcc_model::Timestamp;

use super::{SILENT_FOR, Warehouse};
use crate::value::Value;

/// The work is given up after this many checks in a row that could not be made.
const MAX_FAILED_CHECKS: u32 = 3;

/// Asks on a second connection whether a backend exists and is not idle. `None` if that fails.
async fn is_at_work(warehouse: &Warehouse, (pid, started): (i32, Timestamp)) -> Option<bool> {
    let client = warehouse.log_in("").await.ok()?;
    let sql = format!(
        "select 1 from pg_stat_activity where pid = $1 and backend_start = $2 \
         and (state not like 'idle%' or state_change > now() - interval '{} s')",
        SILENT_FOR.as_secs()
    );
    let started = Value::from(started);
    let parameters: [(&(dyn ToSql + Sync), Type); 2] = [(&pid, Type::INT4), (&started, Type::TIMESTAMPTZ)];
    Some(!client.query_typed(&sql, &parameters).await.ok()?.is_empty())
}

/// Returns once no answer can be expected from the backend with this pid and start.
pub async fn until_lost(warehouse: &Warehouse, backend: (i32, Timestamp)) {
    let mut failed_checks = 0;
    while failed_checks < MAX_FAILED_CHECKS {
        tokio::time::sleep(SILENT_FOR).await;
        match tokio::time::timeout(SILENT_FOR, is_at_work(warehouse, backend)).await {
            Ok(Some(true)) => failed_checks = 0,
            Ok(Some(false)) => return,
            Ok(None) | Err(_) => failed_checks += 1,
        }
    }
}
