//! Whether a server's process is asleep, and what for.

use std::fs;

use yagpcc_common::Memory;
use yagpcc_model::{ProcessRole, Wait};

use super::{
    memory::{ProcessMemory, c_string},
    scheduling::{Asleep, run_state},
};

/// Greenplum 6 waits for rows on its latch, for at most this many milliseconds at a time.
const INTERCONNECT_TIMEOUT_MS: u64 = 250;

/// The server's log can be a pipe, and is written through this descriptor.
const STANDARD_ERROR: u64 = 2;

impl Asleep {
    /// Infers the wait from the system call, for a sleep that the server has no wait event for.
    /// Greenplum 6 has none at all.
    fn classify(self, pid: i32, role: ProcessRole) -> Option<Wait> {
        let [first, ..] = self.arguments;
        Some(match syscalls::Sysno::new(self.syscall.try_into().ok()?)?.name() {
            // A file system may sleep interruptibly, and a pipe leads to a program.
            "read" | "write" | "pread64" | "pwrite64" => match Descriptor::of(pid, first)? {
                Descriptor::File => Wait::Disk,
                Descriptor::Pipe if first != STANDARD_ERROR => Wait::Disk,
                _ => Wait::Other,
            },
            "wait4" | "waitid" => Wait::Disk,
            _ if role == ProcessRole::Standalone => Wait::Other,
            "semop" | "semtimedop" => Wait::Lock,
            // Only the socket that its requests come from blocks, and an executor's come from its coordinator.
            "recvfrom" | "sendto" if role == ProcessRole::Coordinator => Wait::Client,
            "recvfrom" | "sendto" | "futex" => Wait::Interconnect,
            "poll" | "ppoll" => self.classify_poll(pid, role)?,
            "select" | "pselect6" if first != 0 => self.classify_select(pid)?,
            _ => Wait::Other,
        })
    }

    /// Infers a Greenplum process's wait from the first of the descriptors that it polls.
    fn classify_poll(self, pid: i32, role: ProcessRole) -> Option<Wait> {
        let [descriptors, count, ..] = self.arguments;
        let first = u64::from(ProcessMemory(pid).value::<u32>(descriptors)?);
        Some(match Descriptor::of(pid, first)? {
            // These are its connections to its executors.
            Descriptor::Socket if role == ProcessRole::Coordinator => Wait::Interconnect,
            Descriptor::Socket if is_udp(pid, first) => Wait::Interconnect,
            // This is a library's connection, as to gpfdist or to PXF.
            Descriptor::Socket => Wait::Disk,
            // The pipe is its latch's. `pg_sleep` polls nothing else, whatever its timeout.
            Descriptor::Pipe if count == 1 => Wait::Other,
            Descriptor::Pipe
                if self.poll_timeout(pid).is_some_and(|timeout| timeout <= INTERCONNECT_TIMEOUT_MS) =>
            {
                Wait::Interconnect
            }
            Descriptor::Pipe if is_queued(pid) => Wait::Lock,
            // The slices that share a scan wait for each other on named pipes.
            Descriptor::Pipe | Descriptor::File | Descriptor::Other => Wait::Other,
        })
    }

    /// The timeout of the poll in milliseconds; `None` if it polls without end.
    fn poll_timeout(self, pid: i32) -> Option<u64> {
        let [_, _, timeout, ..] = self.arguments;
        if self.syscall != libc::SYS_ppoll {
            return i32::try_from(timeout).is_ok().then_some(timeout);
        }
        let [seconds, nanos] = ProcessMemory(pid).value::<[u64; 2]>(timeout)?;
        Some(seconds.saturating_mul(1000).saturating_add(nanos / 1_000_000))
    }

    /// Infers a Greenplum process's wait from the arguments of `select`. The TCP interconnect and the
    /// reader of gpfdist both call it, but only the reader watches for exceptions with a timeout of seconds.
    fn classify_select(self, pid: i32) -> Option<Wait> {
        let [.., exceptions, timeout] = self.arguments;
        let seconds = ProcessMemory(pid).value::<u64>(timeout)?;
        Some(if exceptions != 0 && seconds > 0 { Wait::Disk } else { Wait::Interconnect })
    }
}

/// What one of a process's file descriptors is open on.
#[derive(Clone, Copy, Debug)]
enum Descriptor {
    /// Anything with a path, a named pipe included.
    File,
    Pipe,
    Socket,
    Other,
}

impl Descriptor {
    fn of(pid: i32, number: u64) -> Option<Self> {
        let target = fs::read_link(format!("/proc/{pid}/fd/{number}")).ok()?;
        if target.is_absolute() {
            return Some(Self::File);
        }
        Some(match target.to_str()?.split_once(':') {
            Some(("pipe", _)) => Self::Pipe,
            Some(("socket", _)) => Self::Socket,
            _ => Self::Other,
        })
    }
}

/// Whether the process's title says that it waits for a place in its resource group.
fn is_queued(pid: i32) -> bool {
    let title = fs::read(format!("/proc/{pid}/cmdline")).unwrap_or_default();
    c_string(&title).trim_ascii_end().ends_with(b"queuing")
}

fn is_udp(pid: i32, socket: u64) -> bool {
    let mut protocol = [0_u8; 32];
    let path = format!("/proc/{pid}/fd/{socket}");
    rustix::fs::getxattr(path, "system.sockprotoname", &mut protocol).is_ok() && protocol.starts_with(b"UDP")
}

/// What a process is waiting for; `None` while it runs or could.
///
/// `event` gives the wait that the server's own wait event stands for, if there is one.
pub fn wait_of(pid: i32, role: ProcessRole, event: impl FnOnce() -> Option<Wait>) -> Option<Wait> {
    match run_state(pid)? {
        'R' => None,
        'D' => Some(Wait::Disk),
        _ => Some(event().or_else(|| Asleep::of(pid)?.classify(pid, role)).unwrap_or(Wait::Other)),
    }
}
