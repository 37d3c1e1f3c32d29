//! What only SQL can tell or do: sessions, locks and actions.
//!
//! Each server gets three connections, opened ahead of need. A poll that hangs then delays no
//! cancel, and a cancel needs no free slot on a full server.

mod actions;
mod activity;
mod blocking;
mod connect;
mod link;
mod locks;
mod logging;
mod shutdown;
mod topology;

use std::{sync::Arc, time::Duration};

pub use actions::{Action, ActionError, Backend};
pub use connect::{ConnectError, Connection, Connector, Purpose};
use foldhash::HashMap;
use link::Link;
pub use logging::LoggedPolls;
use parking_lot::Mutex;
use tokio::{
    sync::watch,
    task::{AbortHandle, JoinSet},
};
use yagpcc_model::{Report, ServerInfo, Timestamp};
use yagpcc_pgconn::{Dsn, describe};
use yagpcc_target::Postmaster;

const RETRY_AFTER: Duration = Duration::from_secs(1);

/// Where the pollers send what they read.
pub type Forward = Arc<dyn Fn(Report) + Send + Sync>;

/// Whether an executor of that coordinator waits for a lock.
pub type WaitsOnSegments = Arc<dyn Fn(i32) -> bool + Send + Sync>;

/// Gets the pid and the start of each backend that the agent has opened, at once.
pub type Claim = Arc<dyn Fn(i32, Timestamp) + Send + Sync>;

struct Connected {
    actions: Arc<Link>,
    task: AbortHandle,
    probed: bool,
}

#[derive(Default)]
pub struct Catalog {
    /// By postmaster.
    servers: Mutex<HashMap<i32, Connected>>,
}

impl Catalog {
    /// Keeps connections to the servers that are running. Dropping the future closes them.
    pub async fn follow(
        &self,
        dsn: Option<Dsn>,
        mut servers: watch::Receiver<Vec<ServerInfo>>,
        forward: Forward,
        waits: WaitsOnSegments,
        claim: Claim,
    ) {
        let mut tasks = JoinSet::new();
        loop {
            let running: Vec<_> =
                servers.borrow_and_update().iter().filter(|info| info.takes_clients()).cloned().collect();
            let mut is_any_unread = false;
            {
                let mut known = self.servers.lock();
                known
                    .extract_if(|pid, it| {
                        running.iter().all(|info| (info.pid, info.probed) != (*pid, it.probed))
                    })
                    .for_each(|(_, gone)| gone.task.abort());
                for info in running.iter().filter(|info| !known.contains_key(&info.pid)).collect::<Vec<_>>() {
                    let Ok(Some(postmaster)) = Postmaster::at(info.pid, &[]) else {
                        is_any_unread = true;
                        continue;
                    };
                    let mut connector = Connector::new(postmaster, dsn.clone());
                    connector.claim = Some(Arc::clone(&claim));
                    let connector = Arc::new(connector);
                    let actions = Arc::new(Link::new(Arc::clone(&connector), Purpose::ACTIONS));
                    let task = tasks.spawn(poll(
                        connector,
                        Arc::clone(&actions),
                        info.probed,
                        Arc::clone(&forward),
                        Arc::clone(&waits),
                    ));
                    known.insert(info.pid, Connected { actions, task, probed: info.probed });
                }
            }
            while tasks.try_join_next().is_some() {}
            tokio::select! {
                changed = servers.changed() => if changed.is_err() { return },
                // A shortage of descriptors can hide a server's files for a while.
                () = tokio::time::sleep(RETRY_AFTER), if is_any_unread => {}
            }
        }
    }

    /// Closes the connections that [`Self::follow`] has left behind, once its future has been dropped.
    pub async fn disconnect(&self) {
        /// Each connection has a task of its own, which closes the socket when it next runs.
        const CLOSES_WITHIN: Duration = Duration::from_millis(200);
        self.servers.lock().clear();
        tokio::time::sleep(CLOSES_WITHIN).await;
    }

    /// False if the target was no longer there, and so nothing was touched.
    pub async fn act(
        &self,
        postmaster: i32,
        backend: &Backend,
        action: &Action,
    ) -> Result<bool, ActionError> {
        let link = self.action_link(postmaster)?;
        if !matches!(action, Action::Move(..)) {
            return actions::perform(&link, backend, action).await;
        }
        // A move waits for a place in the group and for every segment, and no cancel must wait with it.
        actions::move_function(&link).await?;
        let own = Link::new(Arc::clone(&link.connector), Purpose::ACTIONS);
        tokio::select! {
            moved = actions::perform(&own, backend, action) => moved,
            () = own.keep_open() => Ok(false),
        }
    }

    /// Fails unless the server can move statements between resource groups.
    pub async fn require_resource_groups(&self, postmaster: i32) -> Result<(), ActionError> {
        actions::move_function(&*self.action_link(postmaster)?).await.map(drop)
    }

    fn action_link(&self, postmaster: i32) -> Result<Arc<Link>, ActionError> {
        let link = self.servers.lock().get(&postmaster).map(|server| Arc::clone(&server.actions));
        link.ok_or_else(|| ActionError::Unavailable("the server has stopped".into()))
    }
}

async fn poll(
    connector: Arc<Connector>,
    actions: Arc<Link>,
    probed: bool,
    forward: Forward,
    waits: WaitsOnSegments,
) {
    let activity = Link::new(Arc::clone(&connector), Purpose::default());
    let locks = Link::new(connector, Purpose { coordinator_only: true, ..Purpose::default() });
    let (snapshots, latest) = watch::channel(None);
    let polling = async {
        // The first snapshot should already know the other two connections for our own.
        let _ = tokio::join!(actions.first_attempt(), locks.first_attempt());
        activity::poll(&activity, probed, &snapshots, &forward).await;
    };
    tokio::join!(
        actions.keep_open(),
        activity.keep_open(),
        locks.keep_open(),
        polling,
        topology::poll(&activity, &forward),
        locks::poll(&locks, latest, &forward, &waits)
    );
}
