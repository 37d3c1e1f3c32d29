//! The polled sessions of one server, kept in step with its `pg_stat_activity`.

use std::{collections::hash_map::Entry, time::Duration};

use foldhash::{HashMap, HashSet};
use yagpcc_model::{Activity, ActivitySnapshot, Login, Timestamp};
use yagpcc_target::Postmaster;
use yagpcc_tracker::Reporter;

use super::{
    inspection::Inspected,
    session::{PolledRow, PolledSession},
    spill::SpillFiles,
    titles::leader_in_title,
};

const PARALLEL_WORKER: &str = "parallel worker";

/// A client shows in `pg_stat_activity` just before the probes announce it. One still unannounced
/// after this long is one that they cannot see.
const ANNOUNCED_WITHIN: Duration = Duration::from_secs(2);

/// Beside the probes, processes that run no statements are read only this often.
const BACKGROUND_EVERY: Duration = Duration::from_secs(5);

/// Translates the server's pids into the host's, which differ if it runs in a container.
struct HostPids<'a> {
    postmaster: &'a Postmaster,
    /// `None` until it is first needed.
    by_own_pid: Option<HashMap<i32, i32>>,
}

impl HostPids<'_> {
    /// The host's pid of a live child of the postmaster.
    fn of(&mut self, own_pid: i32) -> Option<i32> {
        let postmaster = self.postmaster;
        let list = || {
            postmaster
                .children()
                .into_iter()
                .filter_map(|pid| Some((postmaster.own_pid_of(pid)?, pid)))
                .collect()
        };
        self.by_own_pid.get_or_insert_with(list).get(&own_pid).copied()
    }
}

/// Whether the row is of a new client, which the probes are about to announce.
fn awaits_probes(row: &Activity, snapshot: &ActivitySnapshot) -> bool {
    row.login.backend_type == Login::CLIENT
        && row.login.started.is_none_or(|started| snapshot.taken.since(started) < ANNOUNCED_WITHIN)
}

/// The polled sessions of one server.
#[derive(Default)]
pub struct PolledSessions {
    by_id: HashMap<i32, PolledSession>,
    /// When the last snapshot that was applied had been taken.
    previous: Option<Timestamp>,
    /// The pids in the last snapshot that was applied. A session's id would not do, since Greenplum can give a backend a new one.
    listed_pids: HashSet<i32>,
}

impl PolledSessions {
    /// Applies a snapshot. `probed` has the backends that eBPF follows, or is `None` if it follows none of
    /// this server's.
    pub fn on_snapshot(
        &mut self,
        postmaster: &Postmaster,
        snapshot: &ActivitySnapshot,
        probed: Option<&HashSet<i32>>,
        inspected: Option<&Inspected>,
        out: &mut Reporter,
    ) {
        let (workers, mut rows): (Vec<&Activity>, Vec<_>) =
            snapshot.rows.iter().map(|row| &**row).partition(|row| row.login.backend_type == PARALLEL_WORKER);
        if let Some(probed) = probed {
            rows.retain(|row| !probed.contains(&row.login.pid) && !awaits_probes(row, snapshot));
            if self.can_skip(&rows, snapshot) {
                return;
            }
        }
        if postmaster.is_out_of_reach() {
            return;
        }
        let mut pids = HostPids { postmaster, by_own_pid: None };
        self.close_absent(&rows, probed, out);
        self.open_new(&rows, snapshot, &mut pids, out);
        if rows.iter().any(|row| row.login.backend_type == Login::CLIENT) {
            self.add_workers(&workers, &mut pids);
        }
        let spill = if rows.iter().any(|row| row.state == "active") {
            SpillFiles::list(postmaster)
        } else {
            self.list_spill_if_needed(postmaster)
        };
        for row in rows {
            if let Some(session) = self.by_id.get_mut(&row.session) {
                session.poll(Some(PolledRow { row, snapshot, inspected }), &spill, out);
            }
        }
        self.previous = Some(snapshot.taken);
        self.listed_pids.clear();
        self.listed_pids.extend(snapshot.rows.iter().map(|row| row.login.pid));
    }

    /// Whether the rows are just the known background processes, which have been read lately.
    fn can_skip(&self, rows: &[&Activity], snapshot: &ActivitySnapshot) -> bool {
        self.previous.is_some_and(|previous| snapshot.taken.since(previous) < BACKGROUND_EVERY)
            && rows.len() == self.by_id.len()
            && rows.iter().all(|row| row.query_start.is_none() && self.by_id.contains_key(&row.session))
    }

    fn close_absent(&mut self, rows: &[&Activity], probed: Option<&HashSet<i32>>, out: &mut Reporter) {
        // An id with another start is a new session with a reused pid.
        let present: HashSet<_> = rows.iter().map(|row| (row.session, row.login.started)).collect();
        for (_, session) in self.by_id.extract_if(|&id, session| !present.contains(&(id, session.started))) {
            if probed.is_some_and(|probed| probed.contains(&session.own_pid())) {
                // The session stays in the store, for the probes to go on with.
                session.let_go(out);
            } else {
                session.close(out);
            }
        }
    }

    fn open_new(
        &mut self,
        rows: &[&Activity],
        snapshot: &ActivitySnapshot,
        pids: &mut HostPids,
        out: &mut Reporter,
    ) {
        let segment = pids.postmaster.segment;
        // A backend has its start time from its fork, and is listed only once it has logged in.
        let is_new = |row: &Activity, previous: Timestamp| {
            row.login.started >= Some(previous) || !self.listed_pids.contains(&row.login.pid)
        };
        for &row in rows {
            if let Entry::Vacant(vacant) = self.by_id.entry(row.session)
                && let Some(pid) = pids.of(row.login.pid)
                && let Some(session) = PolledSession::open(
                    pid,
                    segment,
                    PolledRow { row, snapshot, inspected: None },
                    self.previous.filter(|&previous| is_new(row, previous)),
                    out,
                )
            {
                vacant.insert(session);
            }
        }
    }

    fn add_workers(&mut self, workers: &[&Activity], pids: &mut HostPids) {
        for row in workers {
            if let Some(pid) = pids.of(row.login.pid)
                && let Some(leader) = row.leader.or_else(|| leader_in_title(pid))
                && let Some(session) = self.by_id.get_mut(&leader)
            {
                session.add_worker(pid, row);
            }
        }
    }

    /// Keeps the figures moving while the database does not answer.
    pub fn poll_without_snapshot(&mut self, postmaster: &Postmaster, out: &mut Reporter) {
        if postmaster.is_out_of_reach() {
            return;
        }
        let spill = self.list_spill_if_needed(postmaster);
        let gone: Vec<_> = self.by_id.extract_if(|_, session| !session.poll(None, &spill, out)).collect();
        for (_, session) in gone {
            session.close(out);
        }
    }

    /// Closes the sessions whose backends are gone.
    pub fn close_exited(&mut self, out: &mut Reporter) {
        for (_, session) in self.by_id.extract_if(|_, session| session.has_exited()) {
            session.close(out);
        }
    }

    fn list_spill_if_needed(&self, postmaster: &Postmaster) -> SpillFiles {
        if self.by_id.values().any(PolledSession::may_have_files) {
            SpillFiles::list(postmaster)
        } else {
            SpillFiles::default()
        }
    }

    pub fn close(&mut self, out: &mut Reporter) {
        for (_, session) in self.by_id.drain() {
            session.close(out);
        }
    }
}
