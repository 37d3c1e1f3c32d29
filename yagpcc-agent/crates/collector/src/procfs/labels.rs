//! The owner of a statement that polling has found.
//!
//! `pg_stat_activity` has the application, the client and the resource group. The role in effect, and so the resource
//! queue, is only in the backend's memory.

use std::sync::Arc;

use yagpcc_common::{Labels, Server};
use yagpcc_model::{
    Activity, Login, Owner, ResourceManager, Timestamp, UNKNOWN_LABEL, UNNUMBERED, sql::SqlText,
};
use yagpcc_target::{ProcessMemory, StatusEntry};
use yagpcc_tracker::SessionOwner;

use super::session::PolledRow;

/// The labels in a backend's memory, if it has begun no statement since the one that `row` shows.
fn read_labels(host_pid: i32, row: &Activity, server: &Server) -> Option<Labels> {
    let memory = ProcessMemory(host_pid);
    let entry = memory.follow(server.my_status_entry, 0)?;
    let labels = Labels::read(&memory, server, entry);
    let status = StatusEntry::read(memory, entry, &server.status)?;
    (Timestamp::from_server(status.activity_start) == row.query_start).then_some(labels)
}

/// Whether a statement is one of those by which a session sets its labels.
fn may_set_labels(sql: &SqlText) -> bool {
    let template = &*sql.shape.template;
    let names_label =
        ["application_name", "role", "authorization", " all"].iter().any(|it| template.contains(it));
    let is_setting = ["set ", "reset ", "discard "].iter().any(|word| template.starts_with(word));
    (is_setting && names_label) || template.contains("set_config")
}

/// The owner of the statement `sql`, which the row shows.
pub fn owner_of(seen: PolledRow, sql: &SqlText, host_pid: i32) -> Arc<Owner> {
    let PolledRow { row, snapshot, inspected } = seen;
    let resource_group =
        row.charged_to.as_ref().map(|owner| owner.resource_group.clone()).unwrap_or_default();
    let mut owner = Owner { resource_group, ..Owner::clone(&row.login.owner) };
    if row.login.backend_type != Login::CLIENT {
        return Arc::new(owner);
    }
    let roles = &snapshot.roles;
    let is_governed = row.session < UNNUMBERED;
    let mut in_memory = SessionOwner::new(&row.login.owner, row.encoding, Arc::clone(roles), is_governed);
    if row.state != "active" && may_set_labels(sql) {
        // What the session shows now is the statement's effect, and not what it began with.
        owner.application = UNKNOWN_LABEL.into();
    } else if let Some(labels) = inspected.and_then(|inspected| read_labels(host_pid, row, &inspected.server))
    {
        in_memory.on_labels(&labels);
        if is_governed && roles.manager == ResourceManager::Groups {
            owner.resource_group.clone_from(&in_memory.current().resource_group);
        }
    }
    owner.role.clone_from(&in_memory.current().role);
    owner.resource_queue.clone_from(&in_memory.current().resource_queue);
    Arc::new(owner)
}
