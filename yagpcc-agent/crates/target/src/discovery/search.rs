//! One look through `/proc` for postmasters.

use std::{fs, io, os::unix::fs::MetadataExt, path::PathBuf};

use foldhash::HashMap;

use super::{
    admission::Admission,
    postmaster::Postmaster,
    proc::{every_process, owner_of},
};

/// What one look through `/proc` found.
#[derive(Debug, Default)]
pub struct Search {
    /// The postmasters to watch, in the order of their pids.
    pub found: Vec<Postmaster>,
    /// The pids of admitted postmasters that the agent lacks the rights to read.
    pub forbidden: Vec<i32>,
    /// The processes that are named like servers, and whose owners are not admitted.
    pub untrusted: Vec<UntrustedProcess>,
}

/// A process that is named like a server, and whose owner is not admitted.
#[derive(Clone, Copy, Debug)]
pub struct UntrustedProcess {
    pub pid: i32,
    pub uid: u32,
}

impl UntrustedProcess {
    /// Whether its working directory looks like a data directory of its owner's. No file is opened.
    pub(crate) fn has_data_directory(self) -> bool {
        ["postmaster.pid", "PG_VERSION"].iter().all(|name| {
            let file = fs::symlink_metadata(format!("/proc/{}/cwd/{name}", self.pid));
            file.is_ok_and(|file| file.is_file() && file.uid() == self.uid)
        })
    }
}

impl std::fmt::Display for UntrustedProcess {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self { pid, uid } = self;
        write!(
            f,
            "process {pid} is named like a server, and is left alone since it belongs to uid {uid}; \
             if it is yours, pass --server-user {uid}, and that flag for every other server's owner too"
        )
    }
}

impl Search {
    /// Finds the servers of these data directories or, with none, those of the usual owners.
    pub fn run(data_directories: &[PathBuf]) -> Self {
        Self::among(&Admission::new(data_directories.into(), &[]))
    }

    /// Finds the servers that `admission` admits.
    pub fn among(admission: &Admission) -> Self {
        let parents: HashMap<i32, i32> = every_process()
            .filter(|stat| matches!(&*stat.comm, "postgres" | "postmaster"))
            .map(|stat| (stat.pid, stat.ppid))
            .collect();
        let mut search = Self::default();
        for (&pid, parent) in &parents {
            // A postmaster's children have its name too.
            if parents.contains_key(parent) {
                continue;
            }
            let Some(uid) = owner_of(pid) else { continue };
            if !admission.admits(uid) {
                // No server runs as root, and whoever names data directories wants no others.
                if uid != 0 && admission.data_directories.is_empty() {
                    search.untrusted.push(UntrustedProcess { pid, uid });
                }
                continue;
            }
            match Postmaster::at(pid, &admission.data_directories) {
                Ok(postmaster) => search.found.extend(postmaster),
                Err(error) if error.kind() == io::ErrorKind::PermissionDenied => search.forbidden.push(pid),
                Err(_) => {}
            }
        }
        search.found.sort_by_key(|postmaster| postmaster.pid);
        search
    }

    /// The pid of a server that we lack the privileges to watch.
    pub(crate) fn out_of_reach(&self) -> Option<i32> {
        if let Some(&pid) = self.forbidden.first() {
            return Some(pid);
        }
        if nix::unistd::geteuid().is_root() {
            return None;
        }
        self.untrusted.first().map(|process| process.pid)
    }

    /// What to tell the user about [`Self::out_of_reach`].
    pub fn why_out_of_reach(&self) -> Option<String> {
        let pid = self.out_of_reach()?;
        Some(format!("the server with pid {pid} belongs to another user; run as root, or as that user"))
    }
}
