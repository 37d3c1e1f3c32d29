//! Finds the processes that a request names among the watched servers' own, and describes them.

use std::io;

use foldhash::{HashMap, HashSet};
use procfs::{ProcError, ProcResult, process::Process};
use yagpcc_collector::{SpillFiles, SpillOwner};
use yagpcc_proto::{GpPidProcInfo, ProcSpill, SegmentProcess};
use yagpcc_target::Postmaster;
use yagpcc_wire::count;

use crate::{
    proc_files::{brief_status, proc_io, proc_stat, proc_status},
    title::ProcessTitle,
};

/// Which processes are read, and how much of each.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ProcessScope {
    /// Everything about the wanted processes.
    Named,
    /// The same for their parallel workers too.
    WithWorkers,
    /// Only the memory and the temporary files, of the workers too.
    Brief,
}

/// Reads the processes of one server.
struct ServerReader<'a> {
    postmaster: &'a Postmaster,
    scope: ProcessScope,
    spill: SpillFiles,
    /// The Greenplum statements whose shared files have been given to one of their processes.
    shared_spill_given: HashSet<SpillOwner>,
}

impl ServerReader<'_> {
    /// The files that the process has on disk. Those of a shared scan name no process, and go to the first of
    /// the statement's.
    fn spill_of(&mut self, own_pid: i32, title: &ProcessTitle) -> ProcSpill {
        let statement = title
            .greenplum
            .and_then(|title| Some(SpillOwner::Statement { session: title.session, ccnt: title.ccnt? }))
            .filter(|&statement| self.shared_spill_given.insert(statement));
        let owners = statement.into_iter().chain([SpillOwner::Process(own_pid)]);
        let mut sum = ProcSpill::default();
        for file in owners.flat_map(|owner| self.spill.of(owner)) {
            sum.size = sum.size.saturating_add(count(file.bytes));
            sum.files += 1;
        }
        sum
    }

    /// Describes a child of the postmaster, under the names in `asked`. Returns `None` if it has ended.
    fn describe(&mut self, host_pid: i32, asked: SegmentProcess) -> io::Result<Option<GpPidProcInfo>> {
        match self.try_describe(host_pid, asked) {
            Ok(info) => Ok(info),
            // A shortage of descriptors must not pass for the end of a process.
            Err(ProcError::Io(error, _)) if error.raw_os_error() != Some(nix::libc::ESRCH) => Err(error),
            Err(_) => Ok(None),
        }
    }

    fn try_describe(&mut self, host_pid: i32, asked: SegmentProcess) -> ProcResult<Option<GpPidProcInfo>> {
        // Every file is opened through this handle, so none can be that of a later process with the same pid.
        let process = Process::new(host_pid)?;
        let status = process.status()?;
        if status.ppid != self.postmaster.pid || status.vmrss.is_none() {
            return Ok(None);
        }
        let own_pid = status.nspid.as_ref().and_then(|pids| pids.last().copied()).unwrap_or(host_pid);
        let needs_title = self.scope != ProcessScope::Brief || !self.spill.is_empty();
        let title = needs_title.then(|| ProcessTitle::read(&process)).flatten().unwrap_or_default();
        let identified = GpPidProcInfo {
            gp_segment_id: asked.gp_segment_id,
            sess_id: asked.sess_id,
            pid: asked.pid,
            postmaster_pid: self.postmaster.pid.into(),
            proc_spill: Some(self.spill_of(own_pid, &title)),
            ..GpPidProcInfo::default()
        };
        if self.scope == ProcessScope::Brief {
            return Ok(Some(GpPidProcInfo { proc_status: Some(brief_status(&status)), ..identified }));
        }
        Ok(Some(GpPidProcInfo {
            ccnt: title.greenplum.and_then(|title| title.ccnt).unwrap_or(-1),
            slice_id: title.slice.unwrap_or(-1).into(),
            cmdline: title.text,
            state: title.activity,
            proc_stat: Some(proc_stat(process.stat()?)),
            proc_status: Some(proc_status(&status)),
            proc_io: process.io().ok().map(proc_io),
            ..identified
        }))
    }
}

/// Picks the wanted processes out of a postmaster's children, each once, with its pid on the host.
fn find(
    postmaster: &Postmaster,
    wanted: &[SegmentProcess],
    scope: ProcessScope,
) -> Vec<(i32, SegmentProcess)> {
    let mut unclaimed = postmaster.children();
    let host_pids: HashMap<i32, i32> =
        unclaimed.iter().filter_map(|&pid| Some((postmaster.own_pid_of(pid)?, pid))).collect();
    let mut found = Vec::new();
    for asked in wanted.iter().filter(|asked| [0, postmaster.pid.into()].contains(&asked.postmaster_pid)) {
        let Ok(pid) = i32::try_from(asked.pid) else { continue };
        let host_pid = host_pids.get(&pid).copied().unwrap_or(pid);
        if unclaimed.remove(&host_pid) {
            found.push((host_pid, *asked));
        }
    }
    if scope == ProcessScope::Named || found.is_empty() {
        return found;
    }

    let leaders: HashMap<i32, SegmentProcess> = found.iter().copied().collect();
    let as_worker = |host_pid| {
        let leader = ProcessTitle::read(&Process::new(host_pid).ok()?)?.leader?;
        let leader = leaders.get(host_pids.get(&leader)?)?;
        Some((host_pid, SegmentProcess { pid: postmaster.own_pid_of(host_pid)?.into(), ..*leader }))
    };
    found.extend(unclaimed.into_iter().filter_map(as_worker));
    found
}

/// Describes those of the `wanted` processes that are live children of one of the `postmasters`.
pub fn read(
    postmasters: &[i32],
    wanted: &[SegmentProcess],
    scope: ProcessScope,
) -> io::Result<Vec<GpPidProcInfo>> {
    let mut described = Vec::new();
    for &pid in postmasters {
        let postmaster = match Postmaster::at(pid, &[]) {
            Ok(Some(postmaster)) => postmaster,
            // The server has stopped, and its processes with it.
            Ok(None) => continue,
            Err(error) if error.kind() == io::ErrorKind::NotFound => continue,
            Err(error) => return Err(error),
        };
        let found = find(&postmaster, wanted, scope);
        if found.is_empty() {
            continue;
        }
        let spill = SpillFiles::list(&postmaster);
        let mut reader =
            ServerReader { postmaster: &postmaster, scope, spill, shared_spill_given: HashSet::default() };
        for (host_pid, asked) in found {
            described.extend(reader.describe(host_pid, asked)?);
        }
    }
    Ok(described)
}
