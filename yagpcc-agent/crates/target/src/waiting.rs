//! Whether a server's process is asleep, and what for.

use std::{fs, fs::File, io::Read};

use yagpcc_common::Memory;
use yagpcc_model::{ProcessRole, Wait};

use crate::{ProcessMemory, c_string};

/// Greenplum 6 waits for rows on its latch, for at most this many milliseconds at a time.
const INTERCONNECT_TIMEOUT: u64 = 250;

/// The server's log can be a pipe, and is written through this descriptor.
const STANDARD_ERROR: u64 = 2;

/// The start of one of the process's files. The crate's parsers cost more than these files do.
fn read<T>(pid: i32, file: &str, parse: impl FnOnce(&str) -> Option<T>) -> Option<T> {
    let mut buffer = [0; 256];
    let len = File::open(format!("/proc/{pid}/{file}")).and_then(|mut file| file.read(&mut buffer)).ok()?;
    parse(&String::from_utf8_lossy(&buffer[..len]))
}

/// The scheduler's figures for the main thread, which stand still for as long as it sleeps.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Schedule {
    /// Nanoseconds on a run queue.
    pub queued: u64,
    turns: u64,
}

impl Schedule {
    pub fn of(pid: i32) -> Option<Self> {
        read(pid, "schedstat", |text| {
            let mut numbers = text.split_ascii_whitespace().skip(1).map(|number| number.parse().ok());
            Some(Self { queued: numbers.next()??, turns: numbers.next()?? })
        })
    }
}

/// Where the main thread is while it is off the run queues.
#[derive(Clone, Copy, Debug)]
pub struct Asleep {
    /// -1 outside any, as in a page fault.
    syscall: i64,
    arguments: [u64; 5],
    pub stack_pointer: u64,
    pub instruction: u64,
}

impl Asleep {
    pub fn of(pid: i32) -> Option<Self> {
        read(pid, "syscall", |text| {
            let mut words = text.split_ascii_whitespace();
            let number = |word: Option<&str>| u64::from_str_radix(word?.strip_prefix("0x")?, 16).ok();
            let syscall = words.next()?.parse().ok()?;
            let (instruction, stack_pointer) = (number(words.next_back())?, number(words.next_back())?);
            Some(Self {
                syscall,
                arguments: [(); 5].map(|()| number(words.next()).unwrap_or(0)),
                stack_pointer,
                instruction,
            })
        })
    }

    /// For a sleep that the server has no event for. Greenplum 6 has none at all.
    fn judge(self, pid: i32, role: ProcessRole) -> Option<Wait> {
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
            "poll" | "ppoll" => self.judge_poll(pid, role)?,
            "select" | "pselect6" if first != 0 => self.judge_select(pid)?,
            _ => Wait::Other,
        })
    }

    /// Goes by the first of the descriptors that a Greenplum process polls.
    fn judge_poll(self, pid: i32, role: ProcessRole) -> Option<Wait> {
        let [descriptors, count, ..] = self.arguments;
        let first = u64::from(ProcessMemory(pid).value::<u32>(descriptors)?);
        Some(match Descriptor::of(pid, first)? {
            // These are its connections to its executors.
            Descriptor::Socket if role == ProcessRole::Coordinator => Wait::Interconnect,
            Descriptor::Socket if is_udp(pid, first) => Wait::Interconnect,
            // This is a library's connection, as to gpfdist or to PXF.
            Descriptor::Socket => Wait::Disk,
            // The slices that share a scan wait for each other on named pipes.
            Descriptor::File => Wait::Interconnect,
            // The pipe is its latch's. `pg_sleep` polls nothing else, whatever its timeout.
            Descriptor::Pipe if count == 1 => Wait::Other,
            Descriptor::Pipe if self.poll_timeout(pid).is_some_and(|it| it <= INTERCONNECT_TIMEOUT) => {
                Wait::Interconnect
            }
            Descriptor::Pipe if is_queued(pid) => Wait::Lock,
            Descriptor::Pipe | Descriptor::Other => Wait::Other,
        })
    }

    /// In milliseconds; `None` if it polls without end.
    fn poll_timeout(self, pid: i32) -> Option<u64> {
        let [_, _, timeout, ..] = self.arguments;
        if self.syscall != libc::SYS_ppoll {
            return i32::try_from(timeout).is_ok().then_some(timeout);
        }
        let [seconds, nanos] = ProcessMemory(pid).value::<[u64; 2]>(timeout)?;
        Some(seconds.saturating_mul(1000).saturating_add(nanos / 1_000_000))
    }

    /// The TCP interconnect and the reader of gpfdist both select. Only the reader watches for
    /// exceptions with a timeout of seconds.
    fn judge_select(self, pid: i32) -> Option<Wait> {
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

/// Where a backend says what it waits for: at `offset` from what the variable at `pointer` holds.
#[derive(Clone, Copy, Debug)]
pub struct WaitEvents {
    pub(super) pointer: u64,
    pub(super) offset: u32,
}

impl WaitEvents {
    /// The event's type, as `pg_stat_activity` names it.
    pub fn kind(self, memory: ProcessMemory) -> &'static str {
        let event = memory
            .follow(self.pointer, 0)
            .and_then(|base| memory.value(base.checked_add(self.offset.into())?));
        match event.map_or(0, |event: u32| event >> 24) {
            0x01 => "LWLock",
            0x03 => "Lock",
            0x04 => "BufferPin",
            0x06 => "Client",
            0x08 => "IPC",
            0x09 => "Timeout",
            0x0A => "IO",
            _ => "",
        }
    }
}

/// `None` while it runs or could. `event_type` is what the server says, if it does.
pub fn wait_of<'a>(pid: i32, role: ProcessRole, event_type: impl FnOnce() -> &'a str) -> Option<Wait> {
    Some(match read(pid, "stat", |text| text.rsplit_once(") ")?.1.chars().next())? {
        'R' => return None,
        'D' => Wait::Disk,
        _ => match event_type() {
            "LWLock" | "Lock" | "BufferPin" => Wait::Lock,
            "Client" => Wait::Client,
            "IO" => Wait::Disk,
            "IPC" if role != ProcessRole::Standalone => Wait::Interconnect,
            "" => Asleep::of(pid).and_then(|it| it.judge(pid, role)).unwrap_or(Wait::Other),
            _ => Wait::Other,
        },
    })
}
