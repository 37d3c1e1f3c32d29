//! Which processes work for some sessions right now, for a profile.

use yagpcc_model::SessionRef;
use yagpcc_target::profile::{Located, Subject, Tag};
use yagpcc_tracker::Reporter;

use super::{outside::read_slice, processes::ProbedExecutor, source::EbpfSource};

/// Whether the executor works for that session. Ids repeat from one start of a cluster to the next.
fn works_for(executor: &ProbedExecutor, session: &SessionRef) -> bool {
    session.id == executor.session
        && session.cluster_start.zip(executor.cluster_start).is_none_or(|(wanted, own)| wanted == own)
}

impl EbpfSource {
    /// The backends, parallel workers and executors of those sessions.
    pub fn locate(&mut self, sessions: &[SessionRef], out: &mut Reporter) -> Located {
        self.drain(out);
        let mut subjects = Vec::new();
        self.locate_backends(sessions, &mut subjects);
        self.locate_executors(sessions, &mut subjects);
        Located { subjects, files: self.kernel.files }
    }

    fn locate_backends(&self, sessions: &[SessionRef], subjects: &mut Vec<Subject>) {
        for (&pid, backend) in &self.processes.backends {
            let key = backend.tracker.key();
            if !sessions.iter().any(|session| session.id == key.id && session.epoch == Some(key.epoch)) {
                continue;
            }
            let ccnt = backend.tracker.running_ccnt().unwrap_or(0);
            let is_busy = ccnt != 0
                || backend.tracker.is_running()
                || self.table.get(pid).is_some_and(|entry| entry.received_at != 0);
            let tag = Tag { session: key.id, ccnt, segindex: -1, slice: -1 };
            for (&worker_pid, worker) in
                self.processes.workers.iter().filter(|(_, worker)| worker.leader == pid)
            {
                subjects.push(Subject { pid: worker_pid, born: worker.born, tag, is_busy });
            }
            subjects.push(Subject { pid, born: backend.born, tag, is_busy });
        }
    }

    fn locate_executors(&self, sessions: &[SessionRef], subjects: &mut Vec<Subject>) {
        for (&pid, executor) in &self.processes.executors {
            if sessions.iter().any(|session| works_for(executor, session))
                && let Some(entry) = self.table.get(pid)
                && let Some(server) = self.servers.get(executor.slot)
            {
                let slice = read_slice(pid, server).unwrap_or(0);
                let segindex = server.postmaster.segment.map_or(-1, |segment| segment.index);
                let tag = Tag { session: executor.session, ccnt: entry.ccnt, segindex, slice };
                subjects.push(Subject { pid, born: executor.born, tag, is_busy: entry.received_at != 0 });
            }
        }
    }
}
