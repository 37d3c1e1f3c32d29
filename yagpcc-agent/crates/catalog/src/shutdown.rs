//! Tells when a server has begun to shut down. A smart shutdown waits for every connection, so the
//! agent's must go then.

use std::{sync::LazyLock, time::Duration};

use regex::bytes::Regex;
use tokio::time::Instant;
use yagpcc_target::{Postmaster, product::ShutdownSign};

/// How long an answer is reused, so that a server's connections share one look.
const MAX_ANSWER_AGE: Duration = Duration::from_millis(500);

/// Matches the title of a Greenplum process that serves no client. The whole title is matched, so no
/// user's name can pass for it. The server sets this much even when `update_process_title` is off.
static AUXILIARY: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r"(?-u)^postgres: +[0-9]+, ([a-z ]+) process *$").expect("it is tested"));

fn auxiliary_name(title: &[u8]) -> Option<&[u8]> {
    Some(AUXILIARY.captures(title)?.get(1)?.as_bytes())
}

/// Looks at a server's processes and files for signs of a shutdown.
#[derive(Debug, Default)]
pub struct ShutdownWatch {
    /// The pid of the WAL writer, as last seen.
    wal_writer: Option<i32>,
    last_look: Option<Instant>,
    was_stopping: bool,
}

impl ShutdownWatch {
    /// Tells whether the server is shutting down or gone, as of a moment ago.
    ///
    /// Where the WAL writer is the sign, this also holds during a recovery, when the server takes
    /// no connections either.
    pub fn is_stopping(&mut self, postmaster: &Postmaster) -> bool {
        if self.last_look.is_none_or(|last_look| last_look.elapsed() > MAX_ANSWER_AGE) {
            self.was_stopping = !postmaster.is_alive() || self.shows_shutdown(postmaster);
            self.last_look = Some(Instant::now());
        }
        self.was_stopping
    }

    fn shows_shutdown(&mut self, postmaster: &Postmaster) -> bool {
        match postmaster.product.shutdown_sign {
            ShutdownSign::LockFile => postmaster.says_stopping(),
            ShutdownSign::WalWriterGone => self.has_dismissed_wal_writer(postmaster),
        }
    }

    /// The postmaster dismisses the WAL writer as soon as a shutdown is asked for, and the checkpointer only
    /// after the last client has left.
    fn has_dismissed_wal_writer(&mut self, postmaster: &Postmaster) -> bool {
        let is_named = |pid: i32, name: &[u8]| {
            Postmaster::title_of(pid).is_some_and(|title| auxiliary_name(&title) == Some(name))
        };
        if self.wal_writer.is_some_and(|pid| is_named(pid, b"wal writer")) {
            return false;
        }
        let children = postmaster.children();
        self.wal_writer = children.iter().copied().find(|&pid| is_named(pid, b"wal writer"));
        self.wal_writer.is_none() && children.iter().any(|&pid| is_named(pid, b"checkpointer"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_client_passes_for_an_auxiliary_process() {
        assert_eq!(auxiliary_name(b"postgres:  6000, wal writer process   "), Some(&b"wal writer"[..]));
        assert_eq!(auxiliary_name(b"postgres:  6000, wal writer process [local] con7 idle"), None);
        assert_eq!(auxiliary_name(b"postgres:  6000, u d [local] con7, wal writer process"), None);
    }
}
