//! Finds the trace and the parent span of a statement.
//!
//! A nested statement ends before the ones that it runs inside, and only the top-level one has the client's tags.
//! So while a nested statement waits, each of its ancestors is noted as it ends.

use foldhash::{HashMap, HashSet};
use yagpcc_model::{FinishedQuery, QueryKey, Retention, Statement, Tags};

/// Where a statement stands among those that it runs inside.
pub struct Lineage {
    /// The key of its top-level statement, which may be its own.
    pub top_level: QueryKey,
    /// The tags of that statement.
    pub tags: Tags,
    /// The nearest enclosing statement that has a span, or is still running.
    pub parent: Option<QueryKey>,
}

/// An ancestor that has ended.
struct Ended {
    parent: Option<QueryKey>,
    has_span: bool,
    tags: Tags,
}

/// The ancestors of the waiting statements. One that has not been seen to end has `None`.
#[derive(Default)]
pub struct Ancestors(HashMap<QueryKey, Option<Ended>>);

fn parent_of(statement: &Statement) -> Option<QueryKey> {
    statement.parent.map(|ccnt| statement.key.session.query(ccnt))
}

impl Ancestors {
    /// Begins to watch for the end of a statement's parent.
    pub fn watch_parent(&mut self, statement: &Statement) {
        if let Some(parent) = parent_of(statement) {
            self.0.entry(parent).or_default();
        }
    }

    /// Notes the end of a statement, if it is an ancestor.
    pub fn on_finished(&mut self, query: FinishedQuery) {
        let statement = query.statement;
        let Some(ancestor) = self.0.get_mut(&statement.key) else { return };
        *ancestor = Some(Ended {
            parent: parent_of(statement),
            has_span: query.retention == Retention::Precise,
            tags: statement.sql.tags.clone(),
        });
        self.watch_parent(statement);
    }

    /// The known ancestors of a statement, from its parent up to the top level or to one that has not ended.
    fn chain(&self, statement: &Statement) -> impl Iterator<Item = (QueryKey, Option<&Ended>)> {
        let ended = |key: QueryKey| self.0.get(&key).and_then(Option::as_ref);
        let keys = std::iter::successors(parent_of(statement), move |&key| ended(key)?.parent);
        keys.take(statement.depth as usize).map(move |key| (key, ended(key)))
    }

    /// Places a statement. `running` is the top-level statement that its session runs now.
    ///
    /// A nested statement whose top-level one is not known counts as top-level itself.
    pub fn lineage(&self, statement: &Statement, running: Option<&Statement>) -> Lineage {
        let mut parent = None;
        for (key, ended) in self.chain(statement) {
            if ended.is_none_or(|ended| ended.has_span) {
                parent.get_or_insert(key);
            }
            if let Some(top_level) = ended.filter(|ended| ended.parent.is_none()) {
                return Lineage { top_level: key, tags: top_level.tags.clone(), parent };
            }
        }
        match running.filter(|running| statement.depth > 0 && running.submitted <= statement.observed) {
            Some(top_level) => Lineage { top_level: top_level.key, tags: top_level.sql.tags.clone(), parent },
            None => Lineage { top_level: statement.key, tags: statement.sql.tags.clone(), parent: None },
        }
    }

    /// Forgets all but the ancestors of these statements.
    pub fn keep_those_of<'a>(&mut self, waiting: impl Iterator<Item = &'a Statement>) {
        let needed: HashSet<_> =
            waiting.flat_map(|statement| self.chain(statement)).map(|(key, _)| key).collect();
        self.0.retain(|key, _| needed.contains(key));
    }

    #[cfg(test)]
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}
