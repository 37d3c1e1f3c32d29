//! What a server's extension has said of statements that another source reports. Either may come first.

use std::{sync::Arc, time::Duration};

use foldhash::HashMap;
use yagpcc_model::{Annotation, QueryKey, Statement, Timestamp};

/// An annotation that no statement has used for this long is about one that the level does not show.
const UNUSED_FOR: Duration = Duration::from_secs(10);
const UNUSED_WHILE_CROWDED: Duration = Duration::from_secs(3);
/// Past this, only the annotations of running statements are kept.
const MAX_BYTES: usize = 32 << 20;

struct WaitingAnnotation {
    annotation: Annotation,
    last_used: Timestamp,
}

/// The annotations that wait for their statement's next report.
#[derive(Default)]
pub struct Annotations {
    /// By the extension's key.
    waiting: HashMap<QueryKey, WaitingAnnotation>,
    bytes: usize,
}

impl Annotations {
    pub fn take(&mut self, key: QueryKey) -> Option<Annotation> {
        let annotation = self.waiting.remove(&key)?.annotation;
        self.bytes -= annotation.bytes();
        Some(annotation)
    }

    /// Writes an annotation into those of `stack` that it is about, and keeps it for later reports.
    pub fn add(&mut self, key: QueryKey, annotation: Annotation, stack: &mut [Arc<Statement>]) {
        let mut is_running = false;
        for running in stack.iter_mut().filter(|running| annotation.is_about(key.ccnt, running)) {
            annotation.apply(Arc::make_mut(running));
            is_running = true;
        }
        if is_running || self.bytes < MAX_BYTES {
            self.bytes += annotation.bytes();
            self.waiting.insert(key, WaitingAnnotation { annotation, last_used: Timestamp::now() });
        }
    }

    /// Writes the annotation that waits for a statement into it, if there is one.
    #[inline]
    pub fn apply(&mut self, statement: &mut Arc<Statement>) {
        if self.waiting.is_empty() {
            return;
        }
        // The extension's key can be one above the statement's.
        for ccnt in [statement.key.ccnt, statement.key.ccnt.wrapping_add(1)] {
            let key = statement.key.session.query(ccnt);
            if let Some(waiting) = self.waiting.get_mut(&key)
                && waiting.annotation.is_about(ccnt, statement)
            {
                waiting.annotation.apply(Arc::make_mut(statement));
                waiting.last_used = waiting.last_used.max(statement.observed);
                if statement.status.is_final() {
                    self.take(key);
                }
                return;
            }
        }
    }

    pub fn drop_unused(&mut self, now: Timestamp) {
        let patience = if self.bytes > MAX_BYTES / 2 { UNUSED_WHILE_CROWDED } else { UNUSED_FOR };
        for (_, unused) in self.waiting.extract_if(|_, waiting| now.since(waiting.last_used) > patience) {
            self.bytes -= unused.annotation.bytes();
        }
    }
}
