//! One connection that is kept open.

use std::{future::Future, sync::Arc, time::Duration};

use tokio::{
    sync::watch,
    time::{sleep, timeout},
};
use yagpcc_model::ServerInfo;

use crate::{Connection, Connector, Purpose, describe};

const FIRST_RETRY: Duration = Duration::from_millis(100);
const LONGEST_RETRY: Duration = Duration::from_secs(5);

/// Longer than the statement timeout, which a frozen backend cannot enforce.
const ANSWER_WITHIN: Duration = Duration::from_secs(7);

#[derive(Debug, thiserror::Error)]
pub enum QueryError {
    #[error("{0}")]
    Disconnected(String),
    #[error("{}", describe(.0))]
    Failed(tokio_postgres::Error),
}

type Attempt = Result<Arc<Connection>, String>;

pub struct Link {
    pub connector: Arc<Connector>,
    purpose: Purpose<'static>,
    /// `None` until the first attempt is over.
    state: watch::Sender<Option<Attempt>>,
}

impl Link {
    pub fn new(connector: Arc<Connector>, purpose: Purpose<'static>) -> Self {
        Self { connector, purpose, state: watch::Sender::new(None) }
    }

    /// Connects, and connects again with growing pauses whenever the connection is lost.
    pub async fn keep_open(&self) {
        let mut pause = FIRST_RETRY;
        loop {
            let stopping = self.connector.is_stopping();
            let healthy =
                matches!(&*self.state.borrow(), Some(Ok(connection)) if !connection.client.is_closed());
            if stopping {
                self.state.send_replace(Some(Err(ServerInfo::SHUTTING_DOWN.into())));
            } else if !healthy {
                let attempt = self
                    .connector
                    .connect(self.purpose)
                    .await
                    .map(Arc::new)
                    .map_err(|error| error.to_string());
                let failed = attempt.is_err();
                self.state.send_replace(Some(attempt));
                if failed {
                    sleep(pause).await;
                    pause = LONGEST_RETRY.min(2 * pause);
                    continue;
                }
                pause = FIRST_RETRY;
            }
            self.connector.next_beat(Duration::from_secs(1)).await;
        }
    }

    pub async fn first_attempt(&self) -> Attempt {
        let mut state = self.state.subscribe();
        state
            .wait_for(Option::is_some)
            .await
            .ok()
            .and_then(|attempt| attempt.clone())
            .unwrap_or_else(|| Err(String::new()))
    }

    /// Runs `work` on the connection, and gives the connection up if it does not answer.
    pub async fn run<T, F>(&self, work: impl FnOnce(Arc<Connection>) -> F) -> Result<T, QueryError>
    where
        F: Future<Output = Result<T, tokio_postgres::Error>>,
    {
        let connection = self.first_attempt().await.map_err(QueryError::Disconnected)?;
        match timeout(ANSWER_WITHIN, work(connection)).await {
            Ok(Err(error)) if error.is_closed() => {
                Err(QueryError::Disconnected("the server closed the connection".into()))
            }
            Ok(result) => result.map_err(QueryError::Failed),
            Err(_) => {
                let why = "the server does not answer".to_owned();
                self.state.send_replace(Some(Err(why.clone())));
                Err(QueryError::Disconnected(why))
            }
        }
    }
}
