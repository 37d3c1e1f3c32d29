//! Statements that one source has let go of while they ran, for the next one to go on with.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use yagpcc_model::{Quality, Statement, StatementStatus};

use crate::{QueryRecord, Store};

/// A statement that no source has reported for this long has ended unseen.
const RESUMED_WITHIN: Duration = Duration::from_secs(5);

pub struct Interrupted {
    /// It is shown as this until it is resumed.
    pub running: Arc<Statement>,
    /// It ends as this if it never is.
    ended: Arc<Statement>,
    since: Instant,
}

impl Store {
    /// Keeps a statement running that its source has reported as cut off.
    pub(super) fn interrupt(&mut self, ended: Arc<Statement>) {
        let key = ended.key;
        let quality = Quality { outcome_missing: false, ..ended.quality };
        self.take_statement(Arc::new(Statement {
            status: StatementStatus::Started,
            quality,
            ..Statement::clone(&ended)
        }));
        let session = self.sessions.get(&key.session).filter(|session| !session.is_own());
        let Some(running) = session.and_then(|session| session.statement(key)).cloned() else { return };
        if let Some(journal) = &mut self.journal {
            // The agent may be about to exit. If another one sees the end, that replaces this record.
            let quality = Quality { outcome_missing: true, ..running.quality };
            let stood = Statement { status: ended.status, quality, ..Statement::clone(&running) };
            journal.add(QueryRecord::Precise(Arc::new(stood)));
        }
        self.interrupted.insert(key, Interrupted { running, ended, since: Instant::now() });
    }

    /// Ends the statements that no source has resumed.
    pub(super) fn end_interrupted(&mut self) {
        let is_over = |it: &Interrupted| it.since.elapsed() >= RESUMED_WITHIN;
        let over: Vec<_> = self.interrupted.extract_if(|_, it| is_over(it)).collect();
        for (key, interrupted) in over {
            // Its session has moved on, and must keep what it shows now.
            let session = self.sessions.remove(&key.session);
            self.take_statement(interrupted.ended);
            self.sessions.extend(session.map(|session| (key.session, session)));
        }
    }

    /// Whether some server's running statements are still unknown, because its first poll is under way.
    pub fn awaits_first_poll(&self) -> bool {
        let mut polled =
            self.servers.iter().filter(|server| server.info.takes_clients() && !server.info.probed);
        polled
            .any(|server| server.activity_at < server.info.watched_since && server.connection_error.is_none())
    }
}
