//! Finding postmasters through `/proc`. Any local user can pose as one, so nothing here trusts
//! what it reads or follows it anywhere with the agent's privileges.

use std::{
    fs, io,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use foldhash::{HashMap, HashSet};
use procfs::{
    ProcError, ProcResult,
    process::{Process, Stat},
};
use yagpcc_model::{SegmentKey, ServerName, describe_mirror, describe_server};

use crate::{Admission, DataDirectory, segment::segment_in};

#[derive(Clone, Debug)]
pub struct Postmaster {
    pub pid: i32,
    /// As it sees itself, which differs inside a container.
    pub own_pid: i32,
    /// Tells it from a later process with the same pid.
    start_ticks: u64,
    pub uid: u32,
    pub gid: u32,
    pub data_directory: PathBuf,
    /// The contents of `PG_VERSION`.
    pub major: String,
    pub port: u16,
    socket_directory: Option<PathBuf>,
    /// Its place in a Greenplum cluster; `None` for PostgreSQL.
    pub segment: Option<SegmentKey>,
    /// Greenplum takes only connections in utility mode, as it does after `gpstart -m`.
    pub is_in_utility_mode: bool,
}

/// What one look through `/proc` found.
#[derive(Debug, Default)]
pub struct Search {
    pub found: Vec<Postmaster>,
    /// Pids of those that we may not look into.
    pub forbidden: Vec<i32>,
    pub strangers: Vec<Stranger>,
}

/// A process that is named like a server, and whose owner is not admitted.
#[derive(Clone, Copy, Debug)]
pub struct Stranger {
    pub pid: i32,
    pub uid: u32,
}

impl Stranger {
    /// Whether more than its name says that it is a server. It opens nothing.
    pub fn has_data_directory(self) -> bool {
        ["postmaster.pid", "PG_VERSION"].iter().all(|name| {
            let file = fs::symlink_metadata(format!("/proc/{}/cwd/{name}", self.pid));
            file.is_ok_and(|it| it.is_file() && it.uid() == self.uid)
        })
    }
}

impl std::fmt::Display for Stranger {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self { pid, uid } = self;
        write!(
            f,
            "process {pid} is named like a server, and is left alone since it belongs to uid {uid}; \
             if it is yours, pass --server-user {uid}, and that flag for every other server's owner too"
        )
    }
}

/// `None` if it has gone, or runs a set-id program, whose rights are not its user's.
pub fn owner_of(pid: i32) -> Option<u32> {
    let it = Process::new(pid).ok()?.status().ok()?;
    ([it.ruid, it.suid, it.rgid, it.sgid] == [it.euid, it.euid, it.egid, it.egid]).then_some(it.euid)
}

/// Whether the agent or its host is short of descriptors or memory, which says nothing of the process asked about.
pub(super) fn is_shortage(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::EMFILE | libc::ENFILE | libc::ENOMEM))
}

fn is_shortage_in_proc(error: &ProcError) -> bool {
    matches!(error, ProcError::Io(cause, _) if is_shortage(cause))
}

fn every_process() -> impl Iterator<Item = Stat> {
    procfs::process::all_processes().into_iter().flatten().filter_map(|process| process.ok()?.stat().ok())
}

impl Search {
    /// With no directories, the usual owners' servers.
    pub fn run(data_directories: &[PathBuf]) -> Self {
        Self::among(&Admission::new(data_directories.into(), &[]))
    }

    pub fn among(admission: &Admission) -> Self {
        let named: HashMap<i32, i32> = every_process()
            .filter(|stat| matches!(&*stat.comm, "postgres" | "postmaster"))
            .map(|s| (s.pid, s.ppid))
            .collect();
        let mut search = Self::default();
        for (&pid, _) in named.iter().filter(|(_, parent)| !named.contains_key(parent)) {
            let Some(uid) = owner_of(pid) else { continue };
            if !admission.admits(uid) {
                let is_of_note = uid != 0 && admission.data_directories.is_empty();
                search.strangers.extend(is_of_note.then_some(Stranger { pid, uid }));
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
    pub fn out_of_reach(&self) -> Option<i32> {
        let stranger = self.strangers.first().filter(|_| !nix::unistd::geteuid().is_root());
        self.forbidden.first().copied().or(stranger.map(|it| it.pid))
    }

    pub fn why_out_of_reach(&self) -> Option<String> {
        let pid = self.out_of_reach()?;
        Some(format!("the server with pid {pid} belongs to another user; run as root, or as that user"))
    }
}

/// Whether the process's working directory is one of these, or there are none.
pub fn works_in(pid: i32, directories: &[PathBuf]) -> io::Result<bool> {
    let own = fs::metadata(format!("/proc/{pid}/cwd"))?;
    let is_it = |path| fs::metadata(path).is_ok_and(|it| (it.dev(), it.ino()) == (own.dev(), own.ino()));
    Ok(directories.is_empty() || directories.iter().any(is_it))
}

impl Postmaster {
    /// `None` if the process is not, or not yet, a postmaster that we should watch. Its owner must have been admitted.
    pub fn at(pid: i32, data_directories: &[PathBuf]) -> io::Result<Option<Self>> {
        if !works_in(pid, data_directories)? {
            return Ok(None);
        }
        let process = Process::new(pid).map_err(io::Error::other)?;
        let status = process.status().map_err(io::Error::other)?;
        // The server insists on this too.
        if fs::metadata(format!("/proc/{pid}/cwd"))?.uid() != status.euid {
            return Ok(None);
        }
        let own_pid = status.nspid.and_then(|pids| pids.last().copied()).unwrap_or(pid);
        let directory = DataDirectory::of_process(pid, status.euid);
        let lock_file = directory.read("postmaster.pid")?;
        // The sixth line is written once its sockets are open.
        let [owner, _, _, port, socket_directory, _, ..] = lock_file.lines().collect::<Vec<_>>()[..] else {
            return Ok(None);
        };
        if owner.parse() != Ok(own_pid) {
            return Ok(None);
        }
        let major = directory.major()?;
        let settings = directory.settings()?;
        let arguments = process.cmdline().map_err(io::Error::other)?;
        Ok(Some(Self {
            segment: segment_in(&settings, &arguments),
            is_in_utility_mode: arguments.iter().any(|argument| argument.ends_with("gp_role=utility")),
            pid,
            own_pid,
            start_ticks: process.stat().map_err(io::Error::other)?.starttime,
            uid: status.euid,
            gid: status.egid,
            data_directory: process.cwd().map_err(io::Error::other)?,
            major,
            port: port.parse().unwrap_or(0),
            socket_directory: Some(socket_directory).filter(|path| !path.is_empty()).map(PathBuf::from),
        }))
    }

    fn stat(&self) -> ProcResult<Stat> {
        Process::new(self.pid)?.stat()
    }

    pub fn is_alive(&self) -> bool {
        let is_same = |stat: Stat| stat.starttime == self.start_ticks && stat.state != 'Z';
        self.stat().map_or_else(|error| is_shortage_in_proc(&error), is_same)
    }

    /// While this holds, all of its processes and files would seem to be gone.
    pub fn is_out_of_reach(&self) -> bool {
        self.stat().is_err_and(|error| is_shortage_in_proc(&error))
    }

    /// Whether it is a Greenplum mirror or standby coordinator.
    pub fn is_mirror(&self) -> bool {
        self.segment.is_some() && DataDirectory::of_process(self.pid, self.uid).is_standby()
    }

    pub fn name(&self) -> ServerName {
        let title = describe_server(&self.major, self.segment);
        ServerName { title, data_directory: self.data_directory.clone(), segment: self.segment }
    }

    /// The name of this server as a Greenplum mirror or standby coordinator.
    pub fn name_as_mirror(&self) -> ServerName {
        let name = self.name();
        ServerName { title: self.segment.map_or(name.title, describe_mirror), ..name }
    }

    /// Whether its lock file says that it is shutting down, as it does from PostgreSQL 10 on.
    pub fn says_stopping(&self) -> bool {
        DataDirectory::of_process(self.pid, self.uid)
            .read("postmaster.pid")
            .is_ok_and(|lock_file| lock_file.lines().nth(7) == Some("stopping"))
    }

    /// Whether the process that the server calls `own_pid` is one of its own.
    pub fn has_child(&self, own_pid: i32) -> bool {
        if self.own_pid == self.pid {
            return Process::new(own_pid)
                .and_then(|process| process.stat())
                .is_ok_and(|stat| stat.ppid == self.pid);
        }
        self.children().into_iter().any(|pid| self.own_pid_of(pid) == Some(own_pid))
    }

    /// A path as the server sees it, reached through its own root or working directory.
    pub fn path(&self, path: impl AsRef<Path>) -> PathBuf {
        match path.as_ref().strip_prefix("/") {
            Ok(absolute) => Path::new(&format!("/proc/{}/root", self.pid)).join(absolute),
            Err(_) => Path::new(&format!("/proc/{}/cwd", self.pid)).join(path),
        }
    }

    /// Whether that data directory, as this server's host sees it, exists and has been shut down. A
    /// server that was killed leaves its lock file, and so passes for running.
    pub fn sees_stopped_server_in(&self, data_directory: &Path) -> bool {
        let directory = self.path(data_directory);
        directory.join("PG_VERSION").exists() && !directory.join("postmaster.pid").exists()
    }

    /// The directory of its Unix socket, by a path that works from our side of any container.
    pub fn socket_directory(&self) -> Option<PathBuf> {
        let (through_proc, plain) =
            (self.path(self.socket_directory.as_ref()?), self.socket_directory.clone()?);
        // The plain path needs no right to inspect the postmaster, which its own user may lack.
        let id = |path: &Path| fs::metadata(path).ok().map(|metadata| (metadata.dev(), metadata.ino()));
        Some(if id(&plain) == id(&through_proc) { plain } else { through_proc })
    }

    /// The list under `/proc/PID/task` is quick, but not every kernel has it.
    pub fn children(&self) -> HashSet<i32> {
        let listed = Process::new(self.pid).and_then(|process| process.task_main_thread()?.children());
        if let Ok(children) = listed {
            return children.into_iter().map(u32::cast_signed).collect();
        }
        every_process().filter(|stat| stat.ppid == self.pid).map(|stat| stat.pid).collect()
    }

    /// Whether its `PgStartTime` can be read for good. Greenplum sets that twice, and tells its executors
    /// the second value. Between the two it forks nothing but its logger.
    pub fn has_final_start_time(&self) -> bool {
        self.segment.is_none() || self.children().len() >= 2
    }

    /// The title of one of its processes, or `None` if that is gone.
    pub fn title_of(pid: i32) -> Option<Vec<u8>> {
        let arguments = fs::read(format!("/proc/{pid}/cmdline")).ok()?;
        Some(super::c_string(&arguments).to_vec())
    }

    /// What the server calls one of its processes.
    pub fn own_pid_of(&self, pid: i32) -> Option<i32> {
        if self.own_pid == self.pid {
            return Some(pid);
        }
        Process::new(pid).ok()?.status().ok()?.nspid?.last().copied()
    }
}
