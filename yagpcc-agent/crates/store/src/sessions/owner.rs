//! What the poll of a session adds to its owner: a new name of its user, and a move to another resource group.

use std::sync::Arc;

use yagpcc_model::{Activity, Owner, Statement};

use super::{session::LiveSession, summary::SessionSummary};

impl LiveSession {
    /// Takes the user's name from the row. That of a role which has been dropped is empty, and changes nothing.
    pub(super) fn follow_user(&mut self, row: &Activity) {
        let user = &row.login.owner.user;
        if !user.is_empty() && *user != self.login.owner.user {
            Arc::make_mut(&mut self.login.owner).user.clone_from(user);
            self.summary.user = SessionSummary::hash(user);
        }
    }

    /// Gives a statement the resource group that the server's view has for it, which differs from the one that it
    /// began in once it has been moved.
    pub(super) fn follow_resource_group(&self, statement: &mut Statement) {
        if let Some(group) = self.polled_group_of(statement)
            && *group != statement.owner.resource_group
        {
            let resource_group = group.clone();
            statement.owner = Arc::new(Owner { resource_group, ..Owner::clone(&statement.owner) });
        }
    }

    fn polled_group_of(&self, statement: &Statement) -> Option<&String> {
        let row = self.activity.as_deref()?;
        let polled = &row.charged_to.as_ref()?.resource_group;
        let running =
            self.stack.first().filter(|running| statement.depth > 0 || running.key == statement.key);
        let began = running.map_or(statement.submitted, |running| running.submitted);
        match running {
            // A statement that has ended keeps the group that it ran in, whatever the last poll shows.
            Some(running) if statement.status.is_final() => Some(&running.owner.resource_group),
            _ if row.resource_group_id != 0 && self.activity_at >= began && !statement.status.is_final() => {
                Some(polled)
            }
            _ => statement.owner.resource_group.is_empty().then_some(polled),
        }
    }
}
