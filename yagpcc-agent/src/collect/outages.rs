//! The servers that should be running on this host, and are not.

use std::{path::PathBuf, time::Duration};

use crate::{
    model::{Problem, ProblemKind, ServerName, Timestamp, describe_server},
    target::{Postmaster, works_in},
};

const MAX_OUTAGES: usize = 256;
/// A server in a container leaves no directory to go by, so it counts as removed after this long.
const HIDDEN_SERVER_KEPT_FOR: Duration = Duration::from_hours(24);

const RESTARTS_WITHIN: Duration = Duration::from_hours(1);

struct Outage {
    server: ServerName,
    port: Option<u16>,
    /// `None` for a server that was named with `--data-dir` and has not been seen.
    since: Option<Timestamp>,
    /// The agent can see its data directory, and so can tell when it has been removed.
    is_visible: bool,
}

impl Outage {
    fn exists(&self) -> bool {
        self.server.data_directory.join("PG_VERSION").exists()
    }

    /// A segment may have been recovered into another directory.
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

pub struct Outages(Vec<Outage>);

impl Outages {
    /// Each of those directories that holds a server is down until it has been found running.
    pub fn expecting(data_directories: &[PathBuf]) -> Self {
        let expected = data_directories.iter().map(|directory| Outage {
            server: ServerName {
                title: "The server".into(),
                data_directory: directory.clone(),
                segment: None,
            },
            port: None,
            since: None,
            is_visible: true,
        });
        Self(expected.filter(Outage::exists).collect())
    }

    pub fn on_start(&mut self, postmaster: &Postmaster) {
        self.0.retain(|outage| !outage.is_ended_by(postmaster));
    }

    pub fn on_stop(&mut self, postmaster: &Postmaster) {
        let server = ServerName {
            title: describe_server(&postmaster.major, postmaster.segment),
            data_directory: postmaster.data_directory.clone(),
            segment: postmaster.segment,
        };
        tracing::warn!("{server} has stopped");
        let mut outage =
            Outage { server, port: Some(postmaster.port), since: Some(Timestamp::now()), is_visible: false };
        outage.is_visible = outage.exists();
        if self.0.len() == MAX_OUTAGES {
            self.0.remove(0);
        }
        self.0.push(outage);
    }

    /// Forgets the servers that have been removed.
    pub fn review(&mut self) {
        let is_recent = |since| Timestamp::now().since(since) < HIDDEN_SERVER_KEPT_FOR;
        self.0.retain(
            |outage| if outage.is_visible { outage.exists() } else { outage.since.is_some_and(is_recent) },
        );
    }

    /// Whether some server is down, and has not been so for long.
    pub fn has_recent_one(&self) -> bool {
        self.0
            .iter()
            .any(|outage| outage.since.is_none_or(|since| Timestamp::now().since(since) < RESTARTS_WITHIN))
    }

    pub fn problems(&self) -> impl Iterator<Item = Problem> {
        self.0
            .iter()
            .map(|outage| Problem::new(ProblemKind::Down, outage.server.clone(), "is down", outage.since))
    }
}
