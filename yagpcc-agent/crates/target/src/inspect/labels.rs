//! The part of a server's inspection that finds a session's role, and its resource group or queue.

use yagpcc_common::LabelLayout;
use yagpcc_model::{Limitation, ResourceManager};

use super::loaded::{LoadedServer, USE_UNSTRIPPED};

/// Every symbol that only this part asks for.
pub const SYMBOLS: &str = "OuterUserId GetOuterUserId role_string MyQueueId GetResQueueId ResourceScheduler \
    Gp_resource_manager_policy";

impl LoadedServer {
    /// The resource manager that is on, which only a restart can change.
    pub(super) fn resource_manager(&self) -> ResourceManager {
        let is_on = self.global::<u8>("ResourceScheduler").is_some_and(|on| on != 0);
        let policy = self.global::<u32>("Gp_resource_manager_policy").filter(|_| is_on);
        let is = |name| policy.is_some() && policy == self.layout.get(name);
        if is("RESOURCE_MANAGER_POLICY_QUEUE") {
            ResourceManager::Queues
        } else if is("RESOURCE_MANAGER_POLICY_GROUP") || is("RESOURCE_MANAGER_POLICY_GROUP_V2") {
            ResourceManager::Groups
        } else {
            ResourceManager::None
        }
    }

    /// Finds where a backend keeps its labels, and notes if its role cannot be told.
    pub(super) fn find_labels(&self, limitations: &mut Vec<Limitation>) -> LabelLayout {
        const WHAT: &str = "the role in effect";
        let offset = |field| self.layout.get(field).unwrap_or(0);
        let mut labels = LabelLayout {
            role_setting: self.address("role_string").unwrap_or(0),
            client: offset("PgBackendStatus.st_clientaddr"),
            ..LabelLayout::default()
        };
        match self.statics().outer_user() {
            Ok(linked) => labels.role = self.relocate(linked),
            Err(why) => limitations.push(Limitation::new(WHAT, why.0, USE_UNSTRIPPED)),
        }
        match self.layout.need("PgBackendStatus.st_userid") {
            Ok(user) => labels.user = user,
            Err(why) => limitations.push(Limitation::new(WHAT, why.0, &self.layout_remedy)),
        }
        match self.resource_manager() {
            ResourceManager::None => {}
            ResourceManager::Groups => labels.group = offset("PgBackendStatus.st_rsgid"),
            // Without it, the queue is that of the role in effect.
            ResourceManager::Queues => {
                labels.queue = self.statics().resource_queue().map_or(0, |linked| self.relocate(linked));
            }
        }
        labels
    }
}
