//! A running postmaster, and what `/proc` and its data directory say of it.

use std::{
    fs, io,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use foldhash::HashSet;
use procfs::{
    ProcResult,
    process::{Process, Stat},
};
use yagpcc_model::{SegmentKey, ServerName, describe_mirror, describe_server};

use super::{
    data_directory::DataDirectory,
    proc::{device_and_inode, every_process, is_shortage_in_proc, works_in},
    segment::segment_in,
};
use crate::{
    process::c_string,
    product::{Family, Product},
};

/// The main process of one server.
#[derive(Clone, Debug)]
pub struct Postmaster {
    pub pid: i32,
    /// Its pid as it sees it, which differs from `pid` inside a container.
    pub own_pid: i32,
    /// When it started, in clock ticks since boot. This tells it from a later process with the same pid.
    start_ticks: u64,
    pub uid: u32,
    pub gid: u32,
    pub data_directory: PathBuf,
    /// The contents of `PG_VERSION`.
    pub major: String,
    pub product: Product,
    pub port: u16,
    socket_directory: Option<PathBuf>,
    /// Its place in a Greenplum cluster; `None` for PostgreSQL.
    pub segment: Option<SegmentKey>,
    /// Whether Greenplum takes only connections in utility mode, as it does after `gpstart -m`.
    pub is_in_utility_mode: bool,
}

impl Postmaster {
    /// Reads the postmaster with this pid, whose owner must have been admitted.
    ///
    /// It is `None` if the process is not, or not yet, a postmaster that should be watched.
    pub fn at(pid: i32, data_directories: &[PathBuf]) -> io::Result<Option<Self>> {
        if !works_in(pid, data_directories)? {
            return Ok(None);
        }
        let process = Process::new(pid).map_err(io::Error::other)?;
        let status = process.status().map_err(io::Error::other)?;
        // A real server refuses to start in a data directory that it does not own.
        if fs::metadata(format!("/proc/{pid}/cwd"))?.uid() != status.euid {
            return Ok(None);
        }
        let own_pid = status.nspid.and_then(|pids| pids.last().copied()).unwrap_or(pid);
        let directory = DataDirectory::of_process(pid, status.euid);
        let lock_file = directory.read("postmaster.pid")?;
        // The sixth line is written once its sockets are open.
        let [locked_by, _, _, port, socket_directory, _, ..] = lock_file.lines().collect::<Vec<_>>()[..]
        else {
            return Ok(None);
        };
        if locked_by.parse() != Ok(own_pid) {
            return Ok(None);
        }
        let major = directory.major()?;
        let settings = directory.settings()?;
        let arguments = process.cmdline().map_err(io::Error::other)?;
        let segment = segment_in(&settings, &arguments);
        let family = if segment.is_some() { Family::Greenplum } else { Family::Postgres };
        Ok(Some(Self {
            product: Product::of(family, &major),
            segment,
            is_in_utility_mode: arguments.iter().any(|argument| argument.ends_with("gp_role=utility")),
            pid,
            own_pid,
            start_ticks: process.stat().map_err(io::Error::other)?.starttime,
            uid: status.euid,
            gid: status.egid,
            data_directory: process.cwd().map_err(io::Error::other)?,
            major,
            port: port.parse().unwrap_or(0),
            socket_directory: if socket_directory.is_empty() { None } else { Some(socket_directory.into()) },
        }))
    }

    fn stat(&self) -> ProcResult<Stat> {
        Process::new(self.pid)?.stat()
    }

    /// Whether the process still runs. It is taken to if a shortage keeps the agent from looking.
    pub fn is_alive(&self) -> bool {
        let is_same = |stat: Stat| stat.starttime == self.start_ticks && stat.state != 'Z';
        self.stat().map_or_else(|error| is_shortage_in_proc(&error), is_same)
    }

    /// Whether a shortage of descriptors or memory keeps the agent from looking at it. While that
    /// lasts, all of its processes and files would seem to be gone.
    pub fn is_out_of_reach(&self) -> bool {
        self.stat().is_err_and(|error| is_shortage_in_proc(&error))
    }

    /// Whether it is a Greenplum mirror or standby coordinator.
    pub fn is_mirror(&self) -> bool {
        self.product.is_greenplum() && DataDirectory::of_process(self.pid, self.uid).is_standby()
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

    /// Turns a path as the server sees it into one that the agent can open, through the server's own
    /// root or working directory.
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
        let plain = self.socket_directory.as_ref()?;
        let through_proc = self.path(plain);
        // The plain path needs no right to inspect the postmaster, which its own user may lack.
        let is_same = device_and_inode(plain).ok() == device_and_inode(&through_proc).ok();
        Some(if is_same { plain.clone() } else { through_proc })
    }

    /// The pids of its child processes. The list under `/proc/PID/task` is quick to read, but not
    /// every kernel has it.
    pub fn children(&self) -> HashSet<i32> {
        let listed = Process::new(self.pid).and_then(|process| process.task_main_thread()?.children());
        if let Ok(children) = listed {
            return children.into_iter().map(u32::cast_signed).collect();
        }
        every_process().filter(|stat| stat.ppid == self.pid).map(|stat| stat.pid).collect()
    }

    /// Whether its `PgStartTime` can be read for good. Where that is set twice, executors are told the
    /// second value, and until then the postmaster forks nothing but its logger.
    pub fn has_final_start_time(&self) -> bool {
        !self.product.sets_start_time_twice || self.children().len() >= 2
    }

    /// The title of one of its processes, or `None` if that is gone.
    pub fn title_of(pid: i32) -> Option<Vec<u8>> {
        let arguments = fs::read(format!("/proc/{pid}/cmdline")).ok()?;
        Some(c_string(&arguments).to_vec())
    }

    /// The pid of one of its processes as the server sees it, which differs inside a container.
    pub fn own_pid_of(&self, pid: i32) -> Option<i32> {
        if self.own_pid == self.pid {
            return Some(pid);
        }
        Process::new(pid).ok()?.status().ok()?.nspid?.last().copied()
    }
}
