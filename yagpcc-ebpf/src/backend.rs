//! The watched process that a hook fired in.

use aya_ebpf::helpers::bpf_get_current_pid_tgid;
use yagpcc_common::{Identity, Memory, Probe, Process, Server, Stats, Window, flushes, kind, request, role};

use crate::{
    emit::Draft,
    labels,
    maps::{FOCUSED, PROCESSES, SERVERS, generation, hit},
    memory::User,
};

pub struct Backend {
    pub pid: u32,
    pub process: &'static mut Process,
    pub server: &'static Server,
    pub stats: &'static mut Stats,
}

/// The current process's entry; `None`, after one look-up, for every other process on the host.
#[inline(always)]
pub fn watched() -> Option<(u32, &'static mut Process)> {
    entry_of((bpf_get_current_pid_tgid() >> 32) as u32)
}

/// Like [`watched`], and `None` too in any thread but the main one.
#[inline(always)]
pub fn watched_main_thread() -> Option<(u32, &'static mut Process)> {
    let ids = bpf_get_current_pid_tgid();
    if ids as u32 == (ids >> 32) as u32 { entry_of(ids as u32) } else { None }
}

#[inline(always)]
fn entry_of(pid: u32) -> Option<(u32, &'static mut Process)> {
    // SAFETY: only the process's own hooks change its entry, and they run one at a time.
    Some((pid, unsafe { &mut *PROCESSES.get_ptr_mut(pid)? }))
}

/// Greenplum's processes have a second thread, which only moves datagrams.
#[inline(always)]
pub fn is_main_thread() -> bool {
    let ids = bpf_get_current_pid_tgid();
    ids as u32 == (ids >> 32) as u32
}

/// Forgets what a client's backend was doing when it was last seen, if that was in another window. Returns
/// whether it was.
#[inline(always)]
pub fn enter_window(process: &mut Process, window: Window) -> bool {
    if process.window == window || process.role != role::CLIENT {
        return false;
    }
    process.window = window;
    process.received_at = 0;
    process.request = request::SETTLED;
    process.traced = 0;
    process.flushed = flushes::UNSEEN;
    true
}

impl Backend {
    #[inline(always)]
    pub fn current(probe: Probe) -> Option<Self> {
        let stats = hit(probe)?;
        let (pid, process) = watched()?;
        Self::new(pid, process, stats)
    }

    #[inline(always)]
    pub fn new(pid: u32, process: &'static mut Process, stats: &'static mut Stats) -> Option<Self> {
        let server = SERVERS.get(process.server.into())?;
        Some(Self { pid, process, server, stats })
    }

    /// The current backend, if the uprobes are following its round trip.
    #[inline(always)]
    pub fn traced(probe: Probe) -> Option<Self> {
        Self::current(probe).filter(Self::is_traced)
    }

    #[inline(always)]
    pub fn is_traced(&self) -> bool {
        self.process.traced != 0 && !self.process.has_lost_uprobes(generation())
    }

    #[inline(always)]
    pub fn is_focused(&self) -> bool {
        FOCUSED.get_ptr(self.pid).is_some()
    }

    /// Tells a client's backend from the postmaster's other children, which also have a status
    /// entry. It is false as long as the entry is missing.
    #[inline(always)]
    pub fn find_status_entry(&mut self) -> bool {
        if self.server.role_of(&User) == role::BACKGROUND {
            self.process.role = role::BACKGROUND;
            return false;
        }
        self.process.status_entry = User.pointer(self.server.my_status_entry);
        self.process.status_entry != 0
    }

    /// Reports who the backend serves, once it has finished logging in.
    #[inline(always)]
    pub fn announce(&mut self, draft: &mut Draft) {
        self.process.role = self.server.role_of(&User);
        self.process.send_buffer = User.pointer(self.server.send_buffer);
        draft.read_status(self);
        draft.begin(self, kind::LOGIN);
        self.process.window = draft.record.window;
        draft.record.changes = draft.changes();
        draft.record.args[0] = self.process.role.into();
        draft.payload_as::<Identity>().read(&User, self.server);
        draft.send(self);
        labels::report_if_changed(self, draft);
    }
}
