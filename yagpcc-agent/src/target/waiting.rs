//! Whether a server's process is asleep, and what for.

use std::{fs, fs::File, io::Read};

use yagpcc_common::Memory;

use super::ProcessMemory;
use crate::model::Wait;

/// Greenplum 6 waits for rows on its latch, with this timeout in milliseconds.
const INTERCONNECT_TIMEOUT: u64 = 250;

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
    arguments: [u64; 3],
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
                arguments: [(); 3].map(|()| number(words.next()).unwrap_or(0)),
                stack_pointer,
                instruction,
            })
        })
    }

    /// For a sleep that the server has no event for. Greenplum 6 has none at all.
    fn judge(self, pid: i32, is_greenplum: bool) -> Option<Wait> {
        let [first, _, third] = self.arguments;
        let file = |descriptor: u64| fs::read_link(format!("/proc/{pid}/fd/{descriptor}")).ok();
        let polls_socket =
            || Some(file(ProcessMemory(pid).value::<u32>(first)?.into())?.to_str()?.starts_with("socket:"));
        Some(match syscalls::Sysno::new(self.syscall.try_into().ok()?)?.name() {
            // A file system may sleep interruptibly. A pipe to a program has no path.
            "read" | "write" | "pread64" | "pwrite64" if file(first)?.is_absolute() => Wait::Disk,
            _ if !is_greenplum => Wait::Other,
            "semop" | "semtimedop" => Wait::Lock,
            // Its other sockets do not block.
            "recvfrom" | "sendto" => Wait::Client,
            "poll" | "ppoll" if third == INTERCONNECT_TIMEOUT || polls_socket()? => Wait::Interconnect,
            "select" | "pselect6" if first != 0 => Wait::Interconnect,
            "futex" => Wait::Interconnect,
            _ => Wait::Other,
        })
    }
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
pub fn wait_of<'a>(pid: i32, is_greenplum: bool, event_type: impl FnOnce() -> &'a str) -> Option<Wait> {
    Some(match read(pid, "stat", |text| text.rsplit_once(") ")?.1.chars().next())? {
        'R' => return None,
        'D' => Wait::Disk,
        _ => match event_type() {
            "LWLock" | "Lock" | "BufferPin" => Wait::Lock,
            "Client" => Wait::Client,
            "IO" => Wait::Disk,
            "IPC" if is_greenplum => Wait::Interconnect,
            "" => Asleep::of(pid).and_then(|it| it.judge(pid, is_greenplum)).unwrap_or(Wait::Other),
            _ => Wait::Other,
        },
    })
}
