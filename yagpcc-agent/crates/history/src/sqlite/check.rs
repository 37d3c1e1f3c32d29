//! Looks for damage in every page of a file, while the agent already writes.
//!
//! A large file takes many seconds to read. The check's transaction keeps `SQLite` from copying newer pages out of
//! the write-ahead log, so the file itself stays untouched until it is known to be sound.

use std::{
    path::Path,
    sync::mpsc::{self, Receiver, RecvTimeoutError},
    thread,
    time::Duration,
};

use rusqlite::{Connection, InterruptHandle};

use super::{
    connection::pragma,
    errors::{classify, damaged, unavailable},
};
use crate::error::Result;

pub struct FileCheck {
    verdict: Receiver<Result<()>>,
    interrupt: InterruptHandle,
    /// Keeps the check's transaction open until it is dropped.
    _hold: mpsc::Sender<()>,
}

impl FileCheck {
    /// Begins to check a file on a thread, with a connection that only reads.
    pub fn start(connection: Connection, path: &Path) -> Result<Self> {
        let begin = "begin; select count(*) from sqlite_schema where false";
        connection.execute_batch(begin).map_err(|error| classify(path, &error))?;
        let interrupt = connection.get_interrupt_handle();
        let (tell, verdict) = mpsc::channel();
        let (hold, held) = mpsc::channel();
        let owned_path = path.to_owned();
        let check = move || {
            let outcome = check(&connection, &owned_path);
            if outcome.is_ok() {
                // The writer removes the log only if it is the last to close the file.
                drop(connection);
                let _ = tell.send(outcome);
            } else {
                let _ = tell.send(outcome);
                let _ = held.recv();
            }
        };
        thread::Builder::new()
            .name("history-check".into())
            .spawn(check)
            .map_err(|why| unavailable(path, &why))?;
        Ok(Self { verdict, interrupt, _hold: hold })
    }

    /// Waits for the verdict, and returns whether it has come. Damage is an error.
    pub fn wait(&self, patience: Duration) -> Result<bool> {
        match self.verdict.recv_timeout(patience) {
            Ok(verdict) => verdict.map(|()| true),
            Err(RecvTimeoutError::Timeout) => Ok(false),
            Err(RecvTimeoutError::Disconnected) => Ok(true),
        }
    }
}

impl Drop for FileCheck {
    fn drop(&mut self) {
        self.interrupt.interrupt();
    }
}

fn check(connection: &Connection, path: &Path) -> Result<()> {
    let verdict: String = pragma(connection, "quick_check(1)").map_err(|error| classify(path, &error))?;
    if verdict != "ok" {
        return Err(damaged(path, &verdict.lines().last().unwrap_or_default()));
    }
    Ok(())
}
