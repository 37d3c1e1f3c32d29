//! Keeps connections and polls going for each server that is running.

use std::{collections::hash_map::Entry, sync::Arc, time::Duration};

use foldhash::HashMap;
use parking_lot::Mutex;
use tokio::{
    sync::watch,
    task::{AbortHandle, JoinSet},
    time::sleep,
};
use yagpcc_model::ServerInfo;
use yagpcc_pgconn::Dsn;
use yagpcc_target::{Epochs, Postmaster};

use crate::{
    actions::{self, Action, ActionError, BackendId},
    activity,
    callbacks::{Claim, Forward, Pace, WaitsOnSegments},
    connect::Connector,
    connection::Purpose,
    databases::ServerDatabases,
    locks::{self, LockPollSettings},
    persistent::PersistentConnection,
    sql::PollRole,
    topology,
};

/// How soon a postmaster whose files could not be read is tried again.
const RETRY_INTERVAL: Duration = Duration::from_secs(1);

/// How long dropped connections get to close. Each has a task, which closes the socket when it next runs.
const CLOSE_GRACE: Duration = Duration::from_millis(200);

struct PolledServer {
    actions: Arc<PersistentConnection>,
    databases: Arc<ServerDatabases>,
    task: AbortHandle,
    /// Whether probes watched the server when its polls began. If that changes, the polls start anew.
    probed: bool,
}

/// The agent's SQL connections to the servers on its host.
#[derive(Default)]
pub struct Catalog {
    /// The servers, by the pids of their postmasters.
    servers: Mutex<HashMap<i32, PolledServer>>,
    epochs: Epochs,
    redacts_constants: bool,
}

impl Catalog {
    /// `epochs` must be the collector's, so that both give a session the same key.
    pub fn new(epochs: Epochs) -> Self {
        Self { servers: Mutex::default(), epochs, redacts_constants: false }
    }

    /// Sets whether the names of prepared transactions are left out, since they are constants of statements.
    #[must_use]
    pub fn redacting(self, redacts_constants: bool) -> Self {
        Self { redacts_constants, ..self }
    }

    /// Polls each of `servers` for as long as it takes clients. Dropping the future ends the polls.
    pub async fn follow(
        &self,
        dsn: Option<Dsn>,
        mut servers: watch::Receiver<Vec<ServerInfo>>,
        forward: Forward,
        waits: WaitsOnSegments,
        claim: Claim,
        pace: Pace,
    ) {
        let mut tasks = JoinSet::new();
        loop {
            let running: Vec<_> =
                servers.borrow_and_update().iter().filter(|info| info.takes_clients()).cloned().collect();
            let is_any_unread = self.reconcile(&running, |postmaster, probed| {
                let mut connector = Connector::new(postmaster, dsn.clone());
                connector.claim = Some(Arc::clone(&claim));
                connector.epochs = self.epochs.clone();
                let actions = Arc::new(PersistentConnection::new(Arc::new(connector), Purpose::ACTIONS));
                let locks = Arc::new(PersistentConnection::new(
                    Arc::clone(&actions.connector),
                    Purpose::COORDINATOR_POLLS,
                ));
                let databases = Arc::new(ServerDatabases::new(Arc::clone(&locks)));
                let role = PollRole::new(probed);
                let polls = poll_server(
                    Arc::clone(&actions),
                    locks,
                    role,
                    Arc::clone(&forward),
                    LockPollSettings {
                        waits_on_segments: Arc::clone(&waits),
                        hides_gids: self.redacts_constants,
                    },
                    Arc::clone(&pace),
                );
                PolledServer { actions, databases, task: tasks.spawn(polls), probed }
            });
            while tasks.try_join_next().is_some() {}
            tokio::select! {
                changed = servers.changed() => if changed.is_err() { return },
                // A shortage of descriptors can hide a server's files for a while.
                () = sleep(RETRY_INTERVAL), if is_any_unread => {}
            }
        }
    }

    /// Ends the polls of servers that are gone, and calls `start` for new ones. Returns true if the
    /// postmaster of a new one could not be read.
    fn reconcile(
        &self,
        running: &[ServerInfo],
        mut start: impl FnMut(Postmaster, bool) -> PolledServer,
    ) -> bool {
        let mut servers = self.servers.lock();
        let outdated = servers.extract_if(|&pid, server| {
            !running.iter().any(|info| info.pid == pid && info.probed == server.probed)
        });
        for (_, server) in outdated {
            server.task.abort();
        }
        let mut is_any_unread = false;
        for info in running {
            let Entry::Vacant(entry) = servers.entry(info.pid) else { continue };
            if let Ok(Some(postmaster)) = Postmaster::at(info.pid, &[]) {
                entry.insert(start(postmaster, info.probed));
            } else {
                is_any_unread = true;
            }
        }
        is_any_unread
    }

    /// Closes the connections that [`Self::follow`] has left behind, once its future has been dropped.
    pub async fn disconnect(&self) {
        self.servers.lock().clear();
        sleep(CLOSE_GRACE).await;
    }

    /// Performs an action on a backend. Returns false if its target was gone, and nothing was touched.
    pub async fn act(
        &self,
        postmaster: i32,
        backend: &BackendId,
        action: &Action,
    ) -> Result<bool, ActionError> {
        let shared = self.action_connection(postmaster)?;
        if !matches!(action, Action::Move(..)) {
            return actions::perform(&shared, backend, action).await;
        }
        // A move waits for a place in the group and for every segment, and no cancel must wait with it.
        // So it gets a connection of its own, if the server can move statements at all.
        actions::find_move_function(&shared).await?;
        let own = PersistentConnection::new(Arc::clone(&shared.connector), Purpose::ACTIONS);
        tokio::select! {
            moved = actions::perform(&own, backend, action) => moved,
            () = own.keep_open() => Ok(false),
        }
    }

    /// Has a server's sessions and locks polled now, ahead of their turn.
    pub fn poll_now(&self, postmaster: i32) {
        if let Some(server) = self.servers.lock().get(&postmaster) {
            server.actions.connector.poll_wanted.notify_waiters();
        }
    }

    /// Fails unless the server can move statements between resource groups.
    pub async fn require_resource_groups(&self, postmaster: i32) -> Result<(), ActionError> {
        let connection = self.action_connection(postmaster)?;
        actions::find_move_function(&connection).await?;
        Ok(())
    }

    /// Returns what answers questions about a server's databases, or `None` if the server has stopped.
    pub fn databases(&self, postmaster: i32) -> Option<Arc<ServerDatabases>> {
        self.servers.lock().get(&postmaster).map(|server| Arc::clone(&server.databases))
    }

    fn action_connection(&self, postmaster: i32) -> Result<Arc<PersistentConnection>, ActionError> {
        let connection = self.servers.lock().get(&postmaster).map(|server| Arc::clone(&server.actions));
        connection.ok_or_else(|| ActionError::Unavailable("the server has stopped".into()))
    }
}

/// Keeps one server's three connections open, and runs its polls.
async fn poll_server(
    actions: Arc<PersistentConnection>,
    locks: Arc<PersistentConnection>,
    role: PollRole,
    forward: Forward,
    lock_settings: LockPollSettings,
    pace: Pace,
) {
    let activity = PersistentConnection::new(Arc::clone(&actions.connector), Purpose::default());
    let (snapshots, latest_snapshot) = watch::channel(None);
    let poll_activity = async {
        // The first snapshot should already know the other two connections for the agent's own.
        let _ = tokio::join!(actions.current(), locks.current());
        activity::poll(&activity, role, &snapshots, &forward, &pace).await;
    };
    tokio::join!(
        actions.keep_open(),
        activity.keep_open(),
        locks.keep_open(),
        poll_activity,
        topology::poll(&activity, &forward),
        locks::poll(&locks, latest_snapshot, &forward, &lock_settings)
    );
}
