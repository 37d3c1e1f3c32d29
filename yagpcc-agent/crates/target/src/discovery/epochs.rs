//! Keeps apart the keys of servers that have started in the same second.
//!
//! On PostgreSQL a session's key is its pid and the second of its server's start. Containers number their processes
//! alike, and often start together. So a server that could share both with another gets the next second that is free.

use std::{
    fs, io,
    path::{Path, PathBuf},
    sync::Arc,
};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use yagpcc_os::files::write_whole;

use super::Postmaster;

const FILE_NAME: &str = "epochs.toml";

/// One start of a server.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Eq, Serialize)]
struct Start {
    /// The postmaster's pid on the host.
    pid: i32,
    second: i32,
    /// Its sessions have ids that are no pids of the host: it is in a container, or it is Greenplum.
    has_own_ids: bool,
}

#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
struct GivenEpoch {
    start: Start,
    epoch: i32,
}

#[derive(Debug, Default, Deserialize, Serialize)]
struct GivenEpochs {
    servers: Vec<GivenEpoch>,
}

impl GivenEpochs {
    fn read(path: &Path) -> io::Result<Self> {
        match fs::read_to_string(path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Self::default()),
            text => toml::from_str(&text?).map_err(io::Error::other),
        }
    }

    fn write(&self, path: &Path) -> io::Result<()> {
        write_whole(path, &toml::to_string(self).map_err(io::Error::other)?)
    }

    fn of(&self, start: Start) -> Option<i32> {
        self.servers.iter().find(|given| given.start == start).map(|given| given.epoch)
    }

    fn first_free(&self, start: Start) -> i32 {
        let may_clash = |given: &&GivenEpoch| start.has_own_ids || given.start.has_own_ids;
        let is_free = |epoch: &i32| self.servers.iter().filter(may_clash).all(|given| given.epoch != *epoch);
        (start.second..=i32::MAX).find(is_free).unwrap_or(start.second)
    }

    /// Forgets the servers that have stopped, unless one that starts from `second` on could get their epoch.
    fn forget_stopped(&mut self, second: i32) {
        let runs = |given: &GivenEpoch| Path::new(&format!("/proc/{}", given.start.pid)).exists();
        self.servers.retain(|given| given.epoch >= second || runs(given));
    }
}

/// Gives each server its epoch. Its clones agree with each other.
#[derive(Clone, Debug, Default)]
pub struct Epochs {
    given: Arc<Mutex<GivenEpochs>>,
    /// Where the next agent finds them.
    file: Option<PathBuf>,
}

impl Epochs {
    /// Goes on with the epochs that earlier agents have given.
    pub fn kept_in(state_directory: &Path) -> Self {
        let file = state_directory.join(FILE_NAME);
        let given = GivenEpochs::read(&file).unwrap_or_else(|error| {
            tracing::warn!(
                "servers in containers may get other keys: cannot read {}: {error}",
                file.display()
            );
            GivenEpochs::default()
        });
        Self { given: Arc::new(given.into()), file: Some(file) }
    }

    /// The epoch of a server that gives `second` for its start. Greenplum's stays, since its segments know it too.
    pub fn of(&self, postmaster: &Postmaster, second: i32) -> i32 {
        if postmaster.segment.is_some_and(|segment| !segment.is_coordinator()) {
            return second;
        }
        let is_greenplum = postmaster.product.is_greenplum();
        let has_own_ids = is_greenplum || postmaster.own_pid != postmaster.pid;
        self.give(Start { pid: postmaster.pid, second, has_own_ids }, !is_greenplum)
    }

    fn give(&self, start: Start, may_move: bool) -> i32 {
        let mut given = self.given.lock();
        if let Some(epoch) = given.of(start) {
            return epoch;
        }
        given.forget_stopped(start.second);
        let epoch = if may_move { given.first_free(start) } else { start.second };
        given.servers.push(GivenEpoch { start, epoch });
        let may_clash = given.servers.iter().any(|given| given.start.has_own_ids);
        if let Some(file) = self.file.as_ref().filter(|_| may_clash)
            && let Err(error) = given.write(file)
        {
            tracing::warn!("keys may change if the agent restarts: cannot write {}: {error}", file.display());
        }
        epoch
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// No process has a pid from here on.
    const STOPPED: i32 = 1 << 23;

    const fn on_host(number: i32, second: i32) -> Start {
        Start { pid: STOPPED + number, second, has_own_ids: false }
    }

    const fn contained(number: i32, second: i32) -> Start {
        Start { has_own_ids: true, ..on_host(number, second) }
    }

    #[test]
    fn only_servers_whose_sessions_could_have_the_same_ids_are_moved() {
        let epochs = Epochs::default();
        let starts =
            [on_host(1, 100), on_host(2, 100), contained(3, 100), contained(4, 100), on_host(5, 101)];
        assert_eq!(starts.map(|start| epochs.give(start, true)), [100, 100, 101, 102, 103]);
        assert_eq!(epochs.give(contained(6, 102), false), 102);
    }

    #[test]
    fn the_next_agent_gives_the_same_epochs_in_any_order() {
        let directory = tempfile::tempdir().unwrap();
        let starts = [contained(1, 100), contained(2, 100), contained(3, 100)];
        let first = Epochs::kept_in(directory.path());
        assert_eq!(starts.map(|start| first.give(start, true)), [100, 101, 102]);
        let next = Epochs::kept_in(directory.path());
        assert_eq!([2, 0, 1].map(|index| next.give(starts[index], true)), [102, 100, 101]);
    }

    #[test]
    fn a_server_is_remembered_for_as_long_as_it_runs() {
        let epochs = Epochs::default();
        let running = Start { pid: std::process::id().cast_signed(), ..contained(0, 100) };
        for start in [contained(1, 100), running, contained(2, 500)] {
            epochs.give(start, true);
        }
        let given = epochs.given.lock();
        assert_eq!([given.of(contained(1, 100)), given.of(running)], [None, Some(101)]);
    }

    #[test]
    fn a_damaged_file_is_replaced() {
        let directory = tempfile::tempdir().unwrap();
        fs::write(directory.path().join(FILE_NAME), b"\xff[[").unwrap();
        let first = Epochs::kept_in(directory.path());
        assert_eq!([1, 2].map(|number| first.give(contained(number, 100), true)), [100, 101]);
        assert_eq!(Epochs::kept_in(directory.path()).give(contained(2, 100), true), 101);
    }
}
