//! Joins what a server's extension says to the statements that another source reports. Either may come first.

use std::{sync::Arc, time::Duration};

use foldhash::HashMap;
use yagpcc_model::{Annotation, QueryKey, Statement, Timestamp};

use crate::Store;

/// One that no statement has taken up for this long is about one that the level does not show.
const UNUSED_FOR: Duration = Duration::from_secs(10);
const UNUSED_WHILE_CROWDED: Duration = Duration::from_secs(3);
/// Past this, only running statements' are kept.
const MAX_BYTES: usize = 32 << 20;

#[derive(Default)]
pub struct Annotations {
    /// By the extension's key, each with when it was last used.
    by_key: HashMap<QueryKey, (Annotation, Timestamp)>,
    bytes: usize,
}

impl Annotations {
    fn remove(&mut self, key: QueryKey) -> Option<Annotation> {
        self.by_key.remove(&key).map(|(it, _)| it).inspect(|it| self.bytes -= it.bytes())
    }

    #[inline]
    pub fn apply(&mut self, statement: &mut Arc<Statement>) {
        if self.by_key.is_empty() {
            return;
        }
        for key in [0, 1].map(|more| statement.key.session.query(statement.key.ccnt.wrapping_add(more))) {
            if let Some((annotation, used)) =
                self.by_key.get_mut(&key).filter(|(it, _)| it.is_about(key.ccnt, statement))
            {
                annotation.apply(Arc::make_mut(statement));
                *used = statement.observed.max(*used);
                if statement.status.is_final() {
                    self.remove(key);
                }
                return;
            }
        }
    }

    pub fn sweep(&mut self, now: Timestamp) {
        let patience = if self.bytes > MAX_BYTES / 2 { UNUSED_WHILE_CROWDED } else { UNUSED_FOR };
        let unused = self.by_key.extract_if(|_, (_, used)| now.since(*used) > patience);
        self.bytes -= unused.map(|(_, (it, _))| it.bytes()).sum::<usize>();
    }
}

impl Store {
    pub(super) fn take_annotation(&mut self, key: QueryKey, later: Annotation) {
        let mut annotation = self.annotations.remove(key).unwrap_or_default();
        annotation.merge(later);
        let finished = [0, 1].into_iter().find_map(|less| {
            let statement = self.held(key.session.query(key.ccnt.wrapping_sub(less)))?;
            (statement.status.is_final() && annotation.is_about(key.ccnt, statement)).then_some(statement.key)
        });
        if let Some(finished) = finished {
            let is_kept = self.slow.get(finished).or(self.failed.get(finished)).is_some();
            return self.revise(finished, is_kept, |statement| annotation.apply(statement));
        }
        let stack = self.sessions.get_mut(&key.session).into_iter().flat_map(|session| &mut session.stack);
        let mut is_running = false;
        for running in stack.filter(|it| annotation.is_about(key.ccnt, it)) {
            annotation.apply(Arc::make_mut(running));
            is_running = true;
        }
        if is_running || self.annotations.bytes < MAX_BYTES {
            self.annotations.bytes += annotation.bytes();
            self.annotations.by_key.insert(key, (annotation, Timestamp::now()));
        }
    }
}
