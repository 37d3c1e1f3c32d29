//! What the kernel says of a process's main thread: its state, its scheduling and its system call.

use std::{fs::File, io::Read};

/// Parses the start of a file in `/proc/PID`. The `procfs` crate's parsers cost more than reading these does.
fn parse_proc_file<T>(pid: i32, file: &str, parse: impl FnOnce(&str) -> Option<T>) -> Option<T> {
    let mut buffer = [0; 256];
    let len = File::open(format!("/proc/{pid}/{file}")).and_then(|mut file| file.read(&mut buffer)).ok()?;
    parse(&String::from_utf8_lossy(&buffer[..len]))
}

/// The scheduler's figures for the main thread, which stand still for as long as it sleeps.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Schedule {
    /// Nanoseconds on a run queue.
    pub queued: u64,
    /// How many times it has been given a CPU.
    timeslices: u64,
}

impl Schedule {
    pub fn of(pid: i32) -> Option<Self> {
        parse_proc_file(pid, "schedstat", |text| {
            let mut numbers = text.split_ascii_whitespace().skip(1).map(|number| number.parse().ok());
            Some(Self { queued: numbers.next()??, timeslices: numbers.next()?? })
        })
    }
}

/// Where the main thread is while it is off the run queues.
#[derive(Clone, Copy, Debug)]
pub struct Asleep {
    /// The number of the system call that it is in, or -1 outside any, as in a page fault.
    pub(super) syscall: i64,
    /// The first arguments of that call.
    pub(super) arguments: [u64; 5],
    pub stack_pointer: u64,
    pub instruction: u64,
}

impl Asleep {
    /// Reads `/proc/PID/syscall`; `None` if the process is running or gone.
    pub fn of(pid: i32) -> Option<Self> {
        parse_proc_file(pid, "syscall", |text| {
            let mut words = text.split_ascii_whitespace();
            let number = |word: Option<&str>| u64::from_str_radix(word?.strip_prefix("0x")?, 16).ok();
            let syscall = words.next()?.parse().ok()?;
            let instruction = number(words.next_back())?;
            let stack_pointer = number(words.next_back())?;
            Some(Self {
                syscall,
                arguments: [(); 5].map(|()| number(words.next()).unwrap_or(0)),
                stack_pointer,
                instruction,
            })
        })
    }
}

/// The letter for the process's state, such as `R` for runnable or `D` for uninterruptible sleep.
pub fn run_state(pid: i32) -> Option<char> {
    parse_proc_file(pid, "stat", |text| text.rsplit_once(") ")?.1.chars().next())
}
