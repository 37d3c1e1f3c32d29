//! Finds the waits for Greenplum's resource groups, which are no locks and show only in `pg_stat_activity`.

use std::sync::Arc;

use foldhash::HashMap;
use yagpcc_model::{Activity, ActivitySnapshot, Blocker, LockWait, Precision};

use super::{blocking::ObjectWait, rows::blocker_of};

fn is_queued(session: &Activity) -> bool {
    session.waiting_reason == "resgroup"
}

/// The transactions that have a place in a group, the oldest first.
fn holders_of(activity: &ActivitySnapshot, group: i64) -> Vec<Arc<Blocker>> {
    let sessions =
        activity.rows.iter().filter(|row| row.resource_group_id == group && !is_queued(row) && !row.own);
    let mut holders: Vec<_> = sessions.map(|session| Arc::new(blocker_of(session))).collect();
    holders
        .sort_by_key(|holder| (holder.transaction_start.is_none(), holder.transaction_start, holder.session));
    holders
}

/// Adds a wait for each session that is queued in a resource group.
pub fn add_waits(activity: &ActivitySnapshot, waits: &mut HashMap<i32, ObjectWait>) {
    let mut holders_by_group = HashMap::default();
    for session in activity.rows.iter().filter(|row| is_queued(row) && row.resource_group_id != 0) {
        let group = session.resource_group_id;
        let holders = holders_by_group.entry(group).or_insert_with(|| holders_of(activity, group));
        let name = &session.login.owner.resource_group;
        let wait = LockWait {
            item: name.clone(),
            in_queue: true,
            lock_type: LockWait::RESOURCE_GROUP.into(),
            relation: name.clone(),
            start_precision: Precision::Estimated,
            statement_start: session.query_start,
            holders: holders.iter().take(LockWait::MAX_HOLDERS).cloned().collect(),
            holder_count: holders.len().try_into().unwrap_or(u32::MAX),
            ..LockWait::default()
        };
        waits.insert(session.session, ObjectWait { object: format!("group {group}"), wait });
    }
}
