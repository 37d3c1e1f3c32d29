//! The coordinator's messages as statements, in sessions that `pg_stat_activity` describes and ends.

use std::{sync::Arc, time::Duration};

use foldhash::{HashMap, HashSet};
use yagpcc_model::{
    Activity, ActivitySnapshot, Login, Metrics, Owner, Quality, Report, ResourceManager, ServerInfo,
    SessionKey, SessionUsage, Timestamp,
};
use yagpcc_tracker::Reporter;

use super::{
    message::ExtensionMessage,
    statement::{ExtensionStatement, labels_before_poll},
};

/// What the server's view no longer shows is taken to be over once nothing has been heard of it for this
/// long.
const MAX_SILENCE: Duration = Duration::from_secs(5);
/// A session that no view has shown, and that runs nothing, is taken to be over after this long.
const MAX_UNPOLLED_SILENCE: Duration = Duration::from_mins(1);
const MAX_DEPTH: usize = 1000;

/// A message has been dropped because its session has too many statements open.
pub struct TooDeep;

#[derive(Default)]
struct ExtensionSession {
    /// When its backend started, or 0 if that is hidden. `None` until the server's view has had it.
    backend_start: Option<Timestamp>,
    /// The pid of its server's postmaster, or 0 if that is not known.
    postmaster: i32,
    /// What the server's view has told of its statements' owner. `None` until the view has had it.
    labels: Option<Arc<Owner>>,
    /// Its open statements, in the order of their first messages.
    stack: Vec<ExtensionStatement>,
    /// The sum over its finished top-level statements.
    total: Metrics,
    quality: Option<Quality>,
    /// When its latest message came.
    heard: Timestamp,
}

impl ExtensionSession {
    /// Opens the statement that a message is the first of, and returns its place in the stack.
    fn push(&mut self, key: SessionKey, message: &ExtensionMessage) -> usize {
        let labels = self.labels.clone().unwrap_or_else(|| labels_before_poll(None, false));
        let open = ExtensionStatement::new(key, message, &self.stack, labels);
        let mut ancestor = open.get().parent;
        for outer in self.stack.iter_mut().rev() {
            if ancestor == Some(outer.ccnt()) {
                outer.extend_commands_to(message.ccnt);
                ancestor = outer.get().parent;
            }
        }
        self.stack.push(open);
        self.stack.len() - 1
    }

    /// Ends the statement at that place in the stack, and reports the session's new totals.
    fn finish(&mut self, place: usize, now: Timestamp, out: &mut Reporter) {
        let mut open = self.stack.remove(place);
        open.finish(now, out);
        let statement = open.get();
        if statement.depth != 0 {
            if let Some(parent) = self.stack.iter_mut().rfind(|outer| Some(outer.ccnt()) == statement.parent)
            {
                parent.add_nested(statement);
            }
            return;
        }
        for other in &mut self.stack {
            other.is_overtaken = true;
        }
        self.total.merge(&statement.metrics);
        let quality = self.quality.get_or_insert(statement.quality);
        quality.merge(&statement.quality);
        out.send(Report::Usage(Box::new(SessionUsage {
            session: statement.key.session,
            observed: now,
            metrics: self.total.clone(),
            quality: Quality { outcome_missing: false, ..*quality },
            lost_records: 0,
            in_transaction: false,
        })));
    }

    /// Ends the statements that are over, the innermost first, and returns how many there were.
    fn finish_where(
        &mut self,
        is_over: impl Fn(&ExtensionStatement) -> bool,
        now: Timestamp,
        out: &mut Reporter,
    ) -> usize {
        let before = self.stack.len();
        while let Some(place) = self.stack.iter().rposition(&is_over) {
            self.finish(place, now, out);
        }
        before - self.stack.len()
    }
}

/// All that a session's first message tells of its login.
fn login_of(message: &ExtensionMessage, postmaster: i32) -> Login {
    let mut owner = Owner::default();
    if let Some(info) = &message.info {
        owner.user.clone_from(&info.user_name);
        owner.database.clone_from(&info.database_name);
    }
    Login { postmaster, owner: Arc::new(owner), backend_type: Login::CLIENT.into(), ..Login::default() }
}

/// The sessions that the extension or the server's view has told of.
#[derive(Default)]
pub struct ExtensionSessions {
    by_key: HashMap<SessionKey, Box<ExtensionSession>>,
    running: usize,
}

impl ExtensionSessions {
    pub fn len(&self) -> usize {
        self.by_key.len()
    }

    /// How many statements are open in all sessions.
    pub const fn running(&self) -> usize {
        self.running
    }

    pub fn is_open(&self, key: SessionKey, ccnt: i32) -> bool {
        self.by_key.get(&key).is_some_and(|session| session.stack.iter().any(|open| open.ccnt() == ccnt))
    }

    /// Applies a backend's message. `postmaster` is 0 if no server here can be the sender.
    pub fn on_message(
        &mut self,
        key: SessionKey,
        postmaster: i32,
        message: ExtensionMessage,
        out: &mut Reporter,
    ) -> Result<(), TooDeep> {
        let ccnt = message.ccnt;
        let now = message.received;
        let session = self.by_key.entry(key).or_insert_with(|| {
            out.send(Report::SessionOpened(key, Box::new(login_of(&message, postmaster))));
            Box::new(ExtensionSession { postmaster, ..ExtensionSession::default() })
        });
        session.heard = now;
        let place = match session.stack.iter().rposition(|open| open.ccnt() == ccnt) {
            Some(place) => place,
            None if session.stack.len() >= MAX_DEPTH => return Err(TooDeep),
            None => {
                self.running += 1;
                session.push(key, &message)
            }
        };
        let (earlier, from_place) = session.stack.split_at_mut(place);
        let open = &mut from_place[0];
        let top_level =
            if open.get().depth == 0 { None } else { earlier.iter().rfind(|outer| outer.get().depth == 0) };
        open.on_message(message, top_level.map(|outer| &outer.get().sql), out);
        if open.get().status.is_final() {
            self.running -= 1 + session.finish_where(|inner| inner.get().parent == Some(ccnt), now, out);
            session.finish(place, now, out);
        } else {
            open.publish(now, out);
        }
        Ok(())
    }

    fn end(&mut self, key: SessionKey, now: Timestamp, out: &mut Reporter) {
        if let Some(mut session) = self.by_key.remove(&key) {
            self.running -= session.finish_where(|_| true, now, out);
            out.send(Report::SessionClosed(key));
        }
    }

    fn end_where(
        &mut self,
        is_over: impl Fn(&SessionKey, &ExtensionSession) -> bool,
        now: Timestamp,
        out: &mut Reporter,
    ) {
        let over: Vec<_> =
            self.by_key.iter().filter(|(key, session)| is_over(key, session)).map(|(key, _)| *key).collect();
        for key in over {
            self.end(key, now, out);
        }
    }

    /// Describes the sessions that `pg_stat_activity` shows, and ends what it shows to be over.
    pub fn on_snapshot(&mut self, snapshot: &ActivitySnapshot, out: &mut Reporter) {
        let mut present = HashSet::default();
        for row in &snapshot.rows {
            let key = SessionKey { id: row.session, epoch: snapshot.epoch };
            present.insert(key);
            self.on_row(key, row, snapshot, out);
        }
        let is_gone = |key: &SessionKey, session: &ExtensionSession| {
            // A session that is new to the view, or has statements open, may still have messages on their
            // way.
            let is_settled = session.backend_start.is_some() && session.stack.is_empty();
            let grace = if is_settled { Duration::ZERO } else { MAX_SILENCE };
            session.postmaster == snapshot.postmaster
                && !present.contains(key)
                && snapshot.taken.since(session.heard) > grace
        };
        self.end_where(is_gone, snapshot.taken, out);
    }

    fn on_row(&mut self, key: SessionKey, row: &Activity, snapshot: &ActivitySnapshot, out: &mut Reporter) {
        let taken = snapshot.taken;
        let backend_start = row.login.started.unwrap_or_default();
        if self
            .by_key
            .get(&key)
            .and_then(|session| session.backend_start)
            .is_some_and(|known| known != backend_start)
        {
            // Another backend has the id now.
            self.end(key, taken, out);
        }
        let is_known = self.by_key.contains_key(&key);
        let session = self.by_key.entry(key).or_default();
        if session.backend_start.is_none() {
            session.backend_start = Some(backend_start);
            session.postmaster = snapshot.postmaster;
            let has_queues = snapshot.roles.manager == ResourceManager::Queues;
            session.labels = Some(labels_before_poll(Some(&row.login.client_address), has_queues));
            let report = if is_known { Report::SessionIdentified } else { Report::SessionOpened };
            out.send(report(key, Box::new(row.login.clone())));
        }
        self.running -= session.finish_where(
            |open| taken.since(open.heard) > MAX_SILENCE && open.is_over_by(row),
            taken,
            out,
        );
        for open in &mut session.stack {
            open.learn_from_row(row, taken, out);
        }
    }

    /// Keeps elapsed times moving, and ends the sessions that no snapshot will.
    pub fn housekeeping(&mut self, servers: &[ServerInfo], now: Timestamp, out: &mut Reporter) {
        let is_over = |_: &SessionKey, session: &ExtensionSession| {
            let has_lost_server =
                session.postmaster != 0 && servers.iter().all(|server| server.pid != session.postmaster);
            let is_forgotten = session.backend_start.is_none()
                && session.stack.is_empty()
                && now.since(session.heard) > MAX_UNPOLLED_SILENCE;
            has_lost_server || is_forgotten
        };
        self.end_where(is_over, now, out);
        for open in self.by_key.values_mut().flat_map(|session| &mut session.stack) {
            open.publish(now, out);
        }
    }

    pub fn close(&mut self, out: &mut Reporter) {
        self.end_where(|_, _| true, Timestamp::now(), out);
    }
}
