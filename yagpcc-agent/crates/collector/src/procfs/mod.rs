//! The `procfs` level: sessions and statements from `pg_stat_activity`, figures from `/proc`.
//!
//! It follows every process that no probe does, so beside eBPF it still covers the background ones.

pub mod counters;
mod executors;
pub mod programs;
mod session;
pub mod spill;
mod titles;

use std::{sync::Arc, time::Duration};

pub use executors::Executors;
use foldhash::{HashMap, HashSet};
use session::Session;
use spill::SpillFiles;
use yagpcc_model::{Activity, ActivitySnapshot, Login, SessionKey, Timestamp};
use yagpcc_target::Postmaster;
use yagpcc_tracker::output::Output;

const PARALLEL_WORKER: &str = "parallel worker";

/// A client shows in `pg_stat_activity` just before the probes announce it. One still unannounced
/// after this long is one that they cannot see.
const ANNOUNCED_WITHIN_SECONDS: u64 = 2;

/// Beside the probes, processes that run no statements are read only this often.
const BACKGROUND_EVERY: Duration = Duration::from_secs(5);

/// The polled sessions of one server.
#[derive(Default)]
pub struct Poller {
    sessions: HashMap<i32, Session>,
    /// When the last snapshot was taken.
    previous: Option<Timestamp>,
}

/// Translates the server's pids into the host's.
struct HostPids<'a> {
    postmaster: &'a Postmaster,
    children: Option<HashMap<i32, i32>>,
}

impl HostPids<'_> {
    /// `None` unless it is a live child of the postmaster.
    fn of(&mut self, pid: i32) -> Option<i32> {
        let postmaster = self.postmaster;
        let list = || {
            postmaster
                .children()
                .into_iter()
                .filter_map(|pid| Some((postmaster.own_pid_of(pid)?, pid)))
                .collect()
        };
        self.children.get_or_insert_with(list).get(&pid).copied()
    }
}

/// The pid of a parallel worker's leader, as its server sees it. Before PostgreSQL 13 only the title has it.
pub fn leader_in_title(host_pid: i32) -> Option<i32> {
    let title = procfs::process::Process::new(host_pid).ok()?.cmdline().ok()?.join(" ");
    // A wait for a lock adds a word.
    title.rsplit_once("parallel worker for PID ")?.1.split_whitespace().next()?.parse().ok()
}

impl Poller {
    /// `is_probed` says whether eBPF follows the backend with that pid; it is `None` where eBPF follows none.
    pub fn apply(
        &mut self,
        postmaster: &Postmaster,
        snapshot: &ActivitySnapshot,
        is_probed: Option<&dyn Fn(i32) -> bool>,
        out: &mut Output,
    ) {
        let mut pids = HostPids { postmaster, children: None };
        let key = |row: &Activity| SessionKey { id: row.session, epoch: snapshot.epoch };
        let (workers, mut rows): (Vec<_>, Vec<_>) =
            snapshot.rows.iter().partition(|row| row.login.backend_type == PARALLEL_WORKER);
        if let Some(is_probed) = is_probed {
            let is_young = |at| snapshot.taken.since(at).as_secs() < ANNOUNCED_WITHIN_SECONDS;
            let awaited = |row: &Activity| {
                row.login.backend_type == Login::CLIENT && row.login.started.is_none_or(is_young)
            };
            rows.retain(|row| !is_probed(row.login.pid) && !awaited(row));
            let is_routine =
                |row: &&Arc<Activity>| row.query_start.is_none() && self.sessions.contains_key(&row.session);
            let recent =
                self.previous.is_some_and(|previous| snapshot.taken.since(previous) < BACKGROUND_EVERY);
            if recent && rows.len() == self.sessions.len() && rows.iter().all(is_routine) {
                return;
            }
        }
        if postmaster.is_out_of_reach() {
            return;
        }

        let present: HashSet<_> = rows.iter().map(|row| (row.session, row.login.started)).collect();
        for (_, session) in self.sessions.extract_if(|&id, session| !present.contains(&(id, session.started)))
        {
            let taken_over = is_probed.is_some_and(|is_probed| is_probed(session.own_pid()));
            session.close(taken_over, out);
        }
        for row in &rows {
            if !self.sessions.contains_key(&row.session)
                && let Some(pid) = pids.of(row.login.pid)
            {
                self.sessions.extend(
                    Session::open(key(row), (pid, postmaster.segment), row, snapshot, self.previous, out)
                        .map(|s| (row.session, s)),
                );
            }
        }
        for row in workers.iter().filter(|_| rows.iter().any(|row| row.login.backend_type == Login::CLIENT)) {
            let Some(pid) = pids.of(row.login.pid) else { continue };
            if let Some(leader) =
                row.leader.or_else(|| leader_in_title(pid)).and_then(|id| self.sessions.get_mut(&id))
            {
                leader.add_worker(pid, row);
            }
        }

        let spill = self.spill(postmaster, rows.iter().any(|row| row.state == "active"));
        for row in rows {
            if let Some(session) = self.sessions.get_mut(&row.session) {
                session.poll(Some((row, snapshot)), &spill, out);
            }
        }
        self.previous = Some(snapshot.taken);
    }

    /// Keeps the figures moving while the database does not answer.
    pub fn refresh(&mut self, postmaster: &Postmaster, out: &mut Output) {
        if postmaster.is_out_of_reach() {
            return;
        }
        let spill = self.spill(postmaster, false);
        for (_, session) in
            self.sessions.extract_if(|_, session| !session.poll(None, &spill, out)).collect::<Vec<_>>()
        {
            session.close(false, out);
        }
    }

    fn spill(&self, postmaster: &Postmaster, any_active: bool) -> SpillFiles {
        if any_active || self.sessions.values().any(Session::may_have_files) {
            SpillFiles::list(postmaster)
        } else {
            SpillFiles::default()
        }
    }

    pub fn close(&mut self, out: &mut Output) {
        self.sessions.drain().for_each(|(_, session)| session.close(false, out));
    }
}
