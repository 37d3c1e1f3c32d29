//! Changing a statement that has ended.

use std::sync::Arc;

use yagpcc_model::{QueryKey, Statement};

use crate::{QueryRecord, Store};

impl Store {
    /// Applies a change to every copy. `is_kept` says that it was not folded into a bucket.
    pub(super) fn revise(&mut self, key: QueryKey, is_kept: bool, change: impl FnOnce(&mut Statement)) {
        let departed = self.gangs.get_mut(&key.session).and_then(|gang| gang.departed.as_mut());
        let latest = self.sessions.get_mut(&key.session).or(departed).map(|session| &mut session.latest);
        let mut latest = latest.filter(|latest| latest.as_ref().is_some_and(|latest| latest.key == key));
        let mut journal = self.journal.as_mut().filter(|_| is_kept);
        let journaled =
            journal.as_mut().and_then(|journal| journal.remove(key)).and_then(|found| match found {
                QueryRecord::Precise(statement) => Some(statement),
                QueryRecord::Aggregated(..) => None,
            });
        let mut archived = self.archive.as_mut().and_then(|archive| archive.waiting(key));
        // With every other copy let go, it is changed in place.
        let mut loose = latest
            .as_mut()
            .and_then(|latest| latest.take())
            .or(journaled)
            .or(archived.as_mut().and_then(|it| it.take()));
        let revised = if let Some(kept) = [&mut self.slow, &mut self.failed, &mut self.folded_errors]
            .into_iter()
            .find(|kept| kept.get(key).is_some())
        {
            drop(loose);
            kept.amend(key, change)
        } else {
            if let Some(statement) = &mut loose {
                change(Arc::make_mut(statement));
            }
            loose
        };
        if let Some((journal, statement)) = journal.zip(revised.clone()) {
            journal.add(QueryRecord::Precise(statement));
        }
        latest.into_iter().chain(archived).for_each(|copy| copy.clone_from(&revised));
    }
}
