//! Which processes work for some sessions right now, for a profile.

use yagpcc_common::Memory;
use yagpcc_model::SessionRef;
use yagpcc_target::{
    ProcessMemory,
    profile::{Located, Subject, Tag},
};

use super::Source;

impl Source {
    /// The ring must just have been drained.
    pub fn locate(&self, sessions: &[SessionRef]) -> Located {
        let mut subjects = Vec::new();
        for (&pid, client) in &self.tracked.clients {
            let key = client.backend.key();
            if sessions.iter().any(|it| it.id == key.id && it.epoch == Some(key.epoch)) {
                let ccnt = client.backend.running_ccnt().unwrap_or(0);
                let is_busy = ccnt != 0
                    || client.backend.is_running()
                    || self.table.get(pid).is_some_and(|entry| entry.received_at != 0);
                let tag = Tag { session: key.id, ccnt, segindex: -1, slice: -1 };
                let workers = self.tracked.workers.iter().filter(|(_, worker)| worker.leader == pid);
                let all = workers.map(|(&pid, worker)| (pid, worker.born)).chain([(pid, client.born)]);
                subjects.extend(all.map(|(pid, born)| Subject { pid, born, tag, is_busy }));
            }
        }
        for (&pid, it) in &self.tracked.executors {
            let is_its = |session: &SessionRef| {
                session.id == it.session
                    && session.cluster_start.zip(it.cluster_start).is_none_or(|(a, b)| a == b)
            };
            if sessions.iter().any(is_its)
                && let (Some(entry), Some(Some(probed))) =
                    (self.table.get(pid), self.servers.get(usize::from(it.server)))
            {
                let slice =
                    ProcessMemory(pid).value::<i32>(probed.target.server.greenplum.slice).unwrap_or(0).max(0);
                let segindex = probed.postmaster.segment.map_or(-1, |segment| segment.index);
                let tag = Tag { session: it.session, ccnt: entry.ccnt, segindex, slice };
                subjects.push(Subject { pid, born: it.born, tag, is_busy: entry.received_at != 0 });
            }
        }
        Located { subjects, files: self.kernel.files }
    }
}
