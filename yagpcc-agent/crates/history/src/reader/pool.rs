//! Limits how many questions run at once, and gives each a thread and a connection.

use std::sync::Arc;

use tokio::sync::Semaphore;

use super::connection::Reader;
use crate::{
    error::{HistoryError, Result},
    settings::Location,
    shared::SharedHistory,
};

/// How many questions of each [`Effort`] run at once, so that long scans neither take the database's CPUs nor
/// hold up a look-up.
const MAX_READERS: usize = 2;

/// How much of history a question reads.
#[derive(Clone, Copy)]
pub enum Effort {
    /// One statement, by its key.
    LookUp,
    /// The rows of a period.
    Scan,
}

pub struct ReaderPool {
    shared: Arc<SharedHistory>,
    look_ups: Arc<Semaphore>,
    scans: Arc<Semaphore>,
}

impl ReaderPool {
    pub fn new(shared: Arc<SharedHistory>) -> Self {
        Self {
            shared,
            look_ups: Arc::new(Semaphore::new(MAX_READERS)),
            scans: Arc::new(Semaphore::new(MAX_READERS)),
        }
    }

    pub async fn read<T>(
        &self,
        effort: Effort,
        question: impl FnOnce(&mut Reader) -> Result<T> + Send + 'static,
    ) -> Result<T>
    where
        T: Default + Send + 'static,
    {
        let writer_error = self.shared.writer_progress.lock().error.clone();
        if let Some(refusal @ HistoryError::Refused(_)) = writer_error {
            return Err(refusal);
        }
        let permits = match effort {
            Effort::LookUp => &self.look_ups,
            Effort::Scan => &self.scans,
        };
        let permit = Arc::clone(permits).acquire_owned().await;
        let shared = Arc::clone(&self.shared);
        let task = tokio::task::spawn_blocking(move || {
            // The permit lasts as long as the work does, which a caller's hanging up does not end.
            let _permit = permit;
            answer(&shared, question)
        });
        match task.await {
            Ok(Err(HistoryError::Empty)) => Ok(T::default()),
            Ok(answer) => answer,
            Err(error) => Err(HistoryError::Unavailable(error.to_string())),
        }
    }
}

fn answer<T>(shared: &SharedHistory, question: impl FnOnce(&mut Reader) -> Result<T>) -> Result<T> {
    let idle = shared.idle_reader.lock().take();
    let mut backend = match idle.filter(|backend| !backend.is_gone()) {
        Some(backend) => backend,
        None => shared.open_to_read()?,
    };
    backend.begin_question()?;
    let mut reader = Reader::new(backend)?;
    let answer = question(&mut reader)?;
    reader.backend.end_question()?;
    // An idle connection to a warehouse would hold up its smart shutdown.
    if matches!(shared.settings.location, Location::File(_)) {
        *shared.idle_reader.lock() = Some(reader.backend);
    }
    Ok(answer)
}
