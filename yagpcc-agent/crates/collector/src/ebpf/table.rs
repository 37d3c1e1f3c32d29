//! The kernel's table of watched processes.

use std::{
    io,
    os::fd::{AsFd, AsRawFd},
};

use aya::maps::{HashMap, IterableMap, MapData};
use yagpcc_common::Process;

const BPF_NOEXIST: u64 = 1;
const BPF_MAP_LOOKUP_BATCH: libc::c_long = 24;
const BATCH: u32 = 1024;

/// The `batch` member of `union bpf_attr`.
#[repr(C)]
#[derive(Default)]
struct BatchAttributes {
    in_batch: u64,
    out_batch: u64,
    keys: u64,
    values: u64,
    count: u32,
    map_fd: u32,
    elem_flags: u64,
    flags: u64,
}

/// The map in which the programs keep their state for each process, with buffers for reading it in batches.
pub struct ProcessTable {
    map: HashMap<MapData, u32, Process>,
    pids: Vec<u32>,
    entries: Vec<Process>,
}

impl ProcessTable {
    pub fn new(map: HashMap<MapData, u32, Process>) -> Self {
        Self { map, pids: vec![0; BATCH as usize], entries: vec![Process::default(); BATCH as usize] }
    }

    /// Enters a process. Returns false if it is already there, or the table is full.
    pub fn add(&mut self, pid: i32, process: Process) -> bool {
        self.map.insert(pid.cast_unsigned(), process, BPF_NOEXIST).is_ok()
    }

    /// Whether another process fits. The map does not say, so this tries an entry that no process can have.
    pub fn has_room(&mut self) -> bool {
        const NO_PROCESS: i32 = -1;
        let has_room = self.add(NO_PROCESS, Process::default());
        self.remove(NO_PROCESS);
        has_room
    }

    pub fn contains(&self, pid: i32) -> bool {
        self.get(pid).is_some()
    }

    pub fn get(&self, pid: i32) -> Option<Process> {
        self.map.get(&pid.cast_unsigned(), 0).ok()
    }

    pub fn remove(&mut self, pid: i32) {
        // Its exit hook may have been quicker.
        let _ = self.map.remove(&pid.cast_unsigned());
    }

    /// Every entry, in a system call per thousand. aya would take two for each, and start over
    /// whenever a process exits meanwhile.
    #[expect(unsafe_code, reason = "aya has no batch look-up")]
    pub fn all(&mut self) -> io::Result<foldhash::HashMap<i32, Process>> {
        let mut all = foldhash::HashMap::default();
        let mut position = 0_u64;
        let mut started = false;
        loop {
            let cursor = (&raw mut position) as u64;
            let mut attributes = BatchAttributes {
                in_batch: if started { cursor } else { 0 },
                out_batch: cursor,
                keys: self.pids.as_mut_ptr() as u64,
                values: self.entries.as_mut_ptr() as u64,
                count: BATCH,
                map_fd: self.map.map().fd().as_fd().as_raw_fd().cast_unsigned(),
                ..BatchAttributes::default()
            };
            // SAFETY: both buffers hold `BATCH` of the map's keys and values, whose sizes aya has
            // checked, and everything pointed to outlives the call.
            let result = unsafe {
                libc::syscall(
                    libc::SYS_bpf,
                    BPF_MAP_LOOKUP_BATCH,
                    &raw mut attributes,
                    size_of::<BatchAttributes>(),
                )
            };
            let error = if result == 0 { None } else { Some(io::Error::last_os_error()) };
            let read = self.pids.iter().zip(&self.entries).take(attributes.count as usize);
            all.extend(read.map(|(pid, entry)| (pid.cast_signed(), *entry)));
            match error {
                None => started = true,
                Some(error) if error.kind() == io::ErrorKind::NotFound => return Ok(all),
                Some(error) => return Err(error),
            }
        }
    }
}
