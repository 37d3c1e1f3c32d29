//! Finding sessions and statements by the keys that requests give.

use std::sync::Arc;

use yagpcc_model::{Level, QueryKey, ServerInfo, ServerName, SessionKey, Statement, Timestamp, UNNUMBERED};

use crate::{Bucket, QueryRecord, Server, Session, Store};

impl Store {
    pub fn server(&self, session: &Session) -> Option<&Server> {
        self.servers.iter().find(|server| server.info.pid == session.login.postmaster)
    }

    /// The watched server that has a backend with this pid and start.
    pub fn server_of_backend(&self, pid: i32, started: Timestamp) -> Option<&Server> {
        self.server(self.sessions().find(|it| it.login.pid == pid && it.login.started == Some(started))?)
    }

    /// The level at which that server is followed.
    pub fn level_of(&self, info: &ServerInfo) -> Level {
        let status = self.collector.servers.iter().find(|status| status.pid == info.pid);
        status.map_or(self.collector.level, |status| status.level)
    }

    /// The lowest level that any server has, which is the collector's own unless one cannot have that.
    pub fn level(&self) -> Level {
        self.collector.servers.iter().map(|status| status.level).min().unwrap_or(self.collector.level)
    }

    /// Why the host is at [`Self::level`].
    pub fn level_reason(&self) -> String {
        let (own, lowest) = (self.collector.level, self.level());
        let lowered = self.servers.iter().find(|server| self.level_of(&server.info) == lowest);
        match lowered {
            Some(server) if lowest != own => {
                format!(
                    "{} cannot be followed at {}; {}",
                    server.info.name(),
                    own.name(),
                    self.collector.reason
                )
            }
            _ => self.collector.reason.clone(),
        }
    }

    /// The keys that a request can mean: epoch 0 stands for that of any running server.
    pub fn meanings(&self, key: SessionKey) -> Vec<SessionKey> {
        let servers =
            self.servers.iter().filter(|server| server.info.takes_clients() || key.id >= UNNUMBERED);
        let present = servers.filter_map(|server| server.info.epoch).chain(self.unwatched_epoch);
        if key.epoch == 0 { present.map(|epoch| SessionKey { epoch, ..key }).collect() } else { vec![key] }
    }

    pub fn sessions(&self) -> impl Iterator<Item = &Session> {
        self.sessions.values().map(|session| &**session)
    }

    pub fn session(&self, key: SessionKey) -> Option<&Session> {
        self.meanings(key).iter().find_map(|key| self.sessions.get(key)).map(|session| &**session)
    }

    /// On Greenplum, any count that a statement took finds it, as the one in a log line may be.
    pub fn query(&self, key: QueryKey) -> Option<QueryRecord> {
        let mut keys = self.meanings(key.session).into_iter().map(|session| session.query(key.ccnt));
        keys.find_map(|key| {
            self.exactly(key).or_else(|| self.exactly(key.session.query(self.counted_in(key)?)))
        })
    }

    pub(super) fn held(&self, key: QueryKey) -> Option<&Arc<Statement>> {
        let live = self.sessions.get(&key.session).and_then(|session| session.statement(key));
        live.or_else(|| self.interrupted.get(&key).map(|interrupted| &interrupted.running))
            .or_else(|| self.slow.get(key))
            .or_else(|| self.failed.get(key))
            .or_else(|| self.folded_errors.get(key))
    }

    fn exactly(&self, key: QueryKey) -> Option<QueryRecord> {
        let bucket = || self.buckets.find(key).or_else(|| self.error_buckets.find(key));
        let folded = || bucket().map(|bucket| QueryRecord::Aggregated(key, Box::new(bucket)));
        self.held(key).cloned().map(QueryRecord::Precise).or_else(folded)
    }

    fn counted_in(&self, key: QueryKey) -> Option<i32> {
        let running = self.sessions.get(&key.session).and_then(|session| session.stack.first());
        let running =
            running.filter(|it| it.distribution.as_ref().is_some_and(|it| it.commands.contains(key.ccnt)));
        running
            .map(|running| running.key.ccnt)
            .or_else(|| Some(self.gangs.get(&key.session)?.finished.top_level(key.ccnt)?.ccnt))
            .or_else(|| self.under_its_other_count(key))
    }

    /// Finds the top-level statement that took this count and whose key is one higher or lower, and returns
    /// the `ccnt` of its key. A simple query takes two counts in a row, and either can be its key.
    ///
    /// It looks only at the statements that are held, so it works after their session has ended.
    fn under_its_other_count(&self, key: QueryKey) -> Option<i32> {
        let took_it = |statement: &Arc<Statement>| {
            let counts = statement.distribution.as_ref().map(|distribution| distribution.commands);
            statement.depth == 0 && counts.is_some_and(|counts| counts.contains(key.ccnt))
        };
        let neighbours = [key.ccnt.saturating_sub(1), key.ccnt.saturating_add(1)];
        neighbours.into_iter().find(|&ccnt| self.held(key.session.query(ccnt)).is_some_and(took_it))
    }

    /// Whether the key names a running statement, or the count that its segments are running.
    pub fn is_running(&self, key: QueryKey) -> bool {
        let on_segments = |session: &Session| {
            let top = session.stack.first()?.distribution.as_ref()?;
            Some(top.work.running().any(|(ccnt, _)| ccnt == key.ccnt))
        };
        matches!(self.query(key), Some(QueryRecord::Precise(it)) if !it.status.is_final())
            || self.session(key.session).and_then(on_segments) == Some(true)
    }

    /// Until it has one, what other hosts report cannot be placed.
    pub fn has_coordinator(&self) -> bool {
        self.servers.iter().any(|server| server.info.is_coordinator() && server.info.epoch.is_some())
    }

    /// The name of the coordinator that stopped last, as far as it is known.
    pub fn last_coordinator(&self) -> ServerName {
        self.stopped_coordinators.front().map_or_else(ServerName::unknown_coordinator, |it| it.info.name())
    }

    /// The coordinator that a key's statement ran on, even after its session has ended.
    pub fn coordinator(&self, key: SessionKey) -> Option<&Server> {
        self.servers
            .iter()
            .find(|server| server.info.is_coordinator() && server.info.epoch == Some(key.epoch))
    }

    /// Every statement that is held one by one, running or finished.
    pub fn precise(&self) -> impl Iterator<Item = &Arc<Statement>> {
        let running = self.sessions().filter(|session| !session.is_own()).flat_map(|session| &session.stack);
        running.chain(self.slow.iter()).chain(self.failed.iter()).chain(self.folded_errors.iter())
    }

    /// The `limit` buckets with the most CPU time.
    pub fn costliest_buckets(&self, limit: usize, with_nested: bool) -> Vec<Bucket> {
        self.buckets.costliest(limit, with_nested)
    }
}
