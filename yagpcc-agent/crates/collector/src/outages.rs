//! The servers that should be running on this host, and are not.

use std::{
    io,
    path::{Path, PathBuf},
    time::Duration,
};

use yagpcc_model::{Problem, ProblemKind, ServerName, Timestamp};
use yagpcc_target::{DataDirectory, Postmaster, works_in};

const MAX_OUTAGES: usize = 256;
/// A server in a container leaves no directory to go by, so it counts as removed after this long.
const HIDDEN_SERVER_KEPT_FOR: Duration = Duration::from_hours(24);

/// A server that has been down for less than this is likely to be started again.
const RESTARTS_WITHIN: Duration = Duration::from_hours(1);

/// How long a server that stays down is waited for.
#[derive(Clone, Copy, PartialEq, Eq)]
enum ExpectedFor {
    /// `--data-dir` names it.
    Always,
    WhileItsFilesExist,
    /// The agent cannot see its data directory.
    ForADay,
}

/// One server that is down.
struct ServerOutage {
    server: ServerName,
    port: Option<u16>,
    /// `None` for a server that was named with `--data-dir` and has not been seen.
    since: Option<Timestamp>,
    expected: ExpectedFor,
}

fn is_missing(path: &Path) -> bool {
    matches!(path.try_exists(), Ok(false))
}

impl ServerOutage {
    /// The outage of a server that `--data-dir` names. `None` if the directory exists and holds no server.
    fn of_named(directory: &Path) -> Option<Self> {
        let server = match DataDirectory::server_in(directory) {
            Ok(server) => server,
            Err(error) if error.kind() == io::ErrorKind::NotFound && !is_missing(directory) => return None,
            Err(_) => {
                ServerName { title: "The server".into(), data_directory: directory.into(), segment: None }
            }
        };
        Some(Self { server, port: None, since: None, expected: ExpectedFor::Always })
    }

    /// Whether the server is no longer expected back. An I/O error does not count as a removal of its files.
    fn is_retired(&self) -> bool {
        match self.expected {
            ExpectedFor::Always => false,
            ExpectedFor::WhileItsFilesExist => is_missing(&self.server.data_directory.join("PG_VERSION")),
            ExpectedFor::ForADay => {
                self.since.is_none_or(|since| Timestamp::now().since(since) >= HIDDEN_SERVER_KEPT_FOR)
            }
        }
    }

    fn has_lost_its_directory(&self) -> bool {
        self.expected == ExpectedFor::Always && is_missing(&self.server.data_directory)
    }

    fn problem(&self) -> Problem {
        let what = if self.has_lost_its_directory() {
            "is down, and that directory does not exist; restore it, or correct --data-dir"
        } else {
            "is down"
        };
        Problem::new(ProblemKind::Down, self.server.clone(), what, self.since)
    }

    /// Whether this is the server that was down. A segment may have been recovered into another directory.
    fn is_ended_by(&self, postmaster: &Postmaster) -> bool {
        let directory = &self.server.data_directory;
        let is_same_segment = self.server.segment.is_some()
            && self.server.segment == postmaster.segment
            && self.port == Some(postmaster.port);
        is_same_segment
            || *directory == postmaster.data_directory
            || works_in(postmaster.pid, std::slice::from_ref(directory)).unwrap_or(false)
    }
}

/// The servers that are down and expected back.
pub struct Outages {
    /// The directories of `--data-dir`, spelled as a running server has them.
    named: Vec<PathBuf>,
    current: Vec<ServerOutage>,
}

impl Outages {
    /// The server in each of those directories is down until it has been found running.
    pub fn expecting(data_directories: &[PathBuf]) -> Self {
        let named = data_directories
            .iter()
            .map(|path| path.canonicalize().unwrap_or_else(|_| path.clone()))
            .collect();
        let current: Vec<_> =
            data_directories.iter().filter_map(|path| ServerOutage::of_named(path)).collect();
        for lost in current.iter().filter(|outage| outage.has_lost_its_directory()) {
            tracing::warn!("{}", lost.problem().message);
        }
        Self { named, current }
    }

    pub fn on_start(&mut self, postmaster: &Postmaster) {
        self.current.retain(|outage| !outage.is_ended_by(postmaster));
    }

    pub fn on_stop(&mut self, server: ServerName, port: u16) {
        tracing::warn!("{server} has stopped");
        let expected = if self.named.contains(&server.data_directory) {
            ExpectedFor::Always
        } else if server.data_directory.join("PG_VERSION").exists() {
            ExpectedFor::WhileItsFilesExist
        } else {
            ExpectedFor::ForADay
        };
        if self.current.len() >= MAX_OUTAGES {
            self.current.remove(0);
        }
        self.current.push(ServerOutage { server, port: Some(port), since: Some(Timestamp::now()), expected });
    }

    /// Forgets the servers that have been removed.
    pub fn forget_removed(&mut self) {
        self.current.retain(|outage| !outage.is_retired());
    }

    /// Whether some server is down, and has not been so for long.
    pub fn has_recent_one(&self) -> bool {
        self.current
            .iter()
            .any(|outage| outage.since.is_none_or(|since| Timestamp::now().since(since) < RESTARTS_WITHIN))
    }

    pub fn problems(&self) -> impl Iterator<Item = Problem> {
        self.current.iter().map(ServerOutage::problem)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_server_is_forgotten_with_its_files_unless_it_was_named() {
        for is_named in [false, true] {
            let directory = tempfile::tempdir().unwrap();
            let data_directory = directory.path().canonicalize().unwrap();
            let named = if is_named { vec![data_directory.clone()] } else { Vec::new() };
            let mut outages = Outages::expecting(&named);
            std::fs::write(data_directory.join("PG_VERSION"), "15").unwrap();
            outages.on_stop(ServerName { data_directory, ..ServerName::default() }, 5432);
            outages.forget_removed();
            assert_eq!(outages.problems().count(), 1);

            drop(directory);
            outages.forget_removed();
            assert_eq!(outages.problems().count(), usize::from(is_named));
        }
    }
}
