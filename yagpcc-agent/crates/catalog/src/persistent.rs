//! Keeps one connection open, and limits how long a query on it may take.

use std::{sync::Arc, time::Duration};

use tokio::{
    sync::watch,
    time::{sleep, timeout},
};
use yagpcc_model::ServerInfo;
use yagpcc_pgconn::describe;

use crate::{
    connect::Connector,
    connection::{Connection, Purpose},
};

const FIRST_RETRY_PAUSE: Duration = Duration::from_millis(100);
const MAX_RETRY_PAUSE: Duration = Duration::from_secs(5);
const CHECK_INTERVAL: Duration = Duration::from_secs(1);

/// How long a query may take. It exceeds the statement timeout, which a frozen backend cannot enforce.
const QUERY_TIMEOUT: Duration = Duration::from_secs(7);

#[derive(Debug, thiserror::Error)]
pub enum QueryError {
    #[error("{0}")]
    Disconnected(String),
    #[error("{}", describe(.0))]
    Failed(tokio_postgres::Error),
}

enum ConnectionState {
    /// The first attempt to connect is not over yet.
    Connecting,
    Open(Arc<Connection>),
    /// There is no connection, for this reason.
    Unavailable(String),
}

/// A connection that is opened again whenever it is lost, for as long as [`Self::keep_open`] runs.
pub struct PersistentConnection {
    pub connector: Arc<Connector>,
    purpose: Purpose<'static>,
    state: watch::Sender<ConnectionState>,
}

impl PersistentConnection {
    pub fn new(connector: Arc<Connector>, purpose: Purpose<'static>) -> Self {
        Self { connector, purpose, state: watch::Sender::new(ConnectionState::Connecting) }
    }

    /// Connects, and connects again with growing pauses. It stays away from a server that is stopping.
    pub async fn keep_open(&self) {
        let mut pause = FIRST_RETRY_PAUSE;
        loop {
            if self.connector.is_stopping() {
                self.give_up(ServerInfo::SHUTTING_DOWN.into());
            } else if !self.is_open() {
                match self.connector.connect(self.purpose).await {
                    Ok(connection) => {
                        self.state.send_replace(ConnectionState::Open(Arc::new(connection)));
                        pause = FIRST_RETRY_PAUSE;
                    }
                    Err(error) => {
                        self.give_up(error.to_string());
                        sleep(pause).await;
                        pause = MAX_RETRY_PAUSE.min(2 * pause);
                        continue;
                    }
                }
            }
            self.connector.next_tick(CHECK_INTERVAL).await;
        }
    }

    fn is_open(&self) -> bool {
        matches!(&*self.state.borrow(), ConnectionState::Open(connection) if !connection.client.is_closed())
    }

    fn give_up(&self, reason: String) {
        self.state.send_replace(ConnectionState::Unavailable(reason));
    }

    /// Returns the connection or why there is none, once the first attempt to connect is over.
    pub async fn current(&self) -> Result<Arc<Connection>, QueryError> {
        let mut states = self.state.subscribe();
        loop {
            match &*states.borrow_and_update() {
                ConnectionState::Connecting => {}
                ConnectionState::Open(connection) => return Ok(Arc::clone(connection)),
                ConnectionState::Unavailable(reason) => return Err(QueryError::Disconnected(reason.clone())),
            }
            // It cannot fail, since `self` holds the sender.
            let _ = states.changed().await;
        }
    }

    /// Runs `work` on the connection, and gives the connection up if the server does not answer.
    pub async fn run<T, F>(&self, work: impl FnOnce(Arc<Connection>) -> F) -> Result<T, QueryError>
    where
        F: Future<Output = Result<T, tokio_postgres::Error>>,
    {
        let connection = self.current().await?;
        match timeout(QUERY_TIMEOUT, work(connection)).await {
            Ok(Err(error)) if error.is_closed() => {
                Err(QueryError::Disconnected("the server closed the connection".into()))
            }
            Ok(result) => result.map_err(QueryError::Failed),
            Err(_) => {
                let reason = "the server does not answer";
                self.give_up(reason.into());
                Err(QueryError::Disconnected(reason.into()))
            }
        }
    }
}
