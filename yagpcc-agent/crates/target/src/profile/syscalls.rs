//! Loads the tracer of system calls, and reads what it has counted.

use std::{fs, os::unix::fs::MetadataExt, path::Path};

use anyhow::{Context, Result};
use aya::{
    Ebpf, EbpfLoader,
    maps::{Array, HashMap as BpfHashMap, MapData},
    programs::RawTracePoint,
};
use foldhash::HashMap;
use syscalls::Sysno;
use yagpcc_common::{CallKey, CallStats, FileLayout, TracedThread, call_kind};
use yagpcc_proto::ext::v1::SystemCalls;

const OBJECT: &[u8] = aya::include_bytes_aligned!("../../../../bpf/syscalls.o");

const CALLS_THAT_MOVE_BYTES: &str = "read write pread64 pwrite64 readv writev preadv pwritev preadv2 pwritev2 sendto recvfrom sendmsg recvmsg";
const CALLS_ON_FILES: &str = "fsync fdatasync sync_file_range fadvise64 fallocate ftruncate lseek";

/// Stands for the name of a file that was closed before it could be looked up.
const CLOSED: &str = "(closed)";

/// The attached eBPF programs that count some threads' system calls. Dropping it detaches them.
pub struct SyscallTracer {
    _programs: Ebpf,
    threads: BpfHashMap<MapData, u32, TracedThread>,
    calls: BpfHashMap<MapData, CallKey, CallStats>,
    last_read: HashMap<CallKey, LastReading>,
}

/// What was last read of one entry of the programs' table.
struct LastReading {
    stats: CallStats,
    /// The file's name, which is looked up once, when the entry is first seen.
    file: String,
}

/// The name of the file that some calls were made on, relative to the data directory if it is there.
/// It is empty for what is no file, such as a socket.
fn file_name(key: &CallKey) -> String {
    if key.inode == 0 {
        return String::new();
    }
    let process = Path::new("/proc").join(key.thread.to_string());
    let link = process.join(format!("fd/{}", key.descriptor));
    let Ok(path) = fs::read_link(&link) else { return CLOSED.into() };
    // The descriptor may have been reused since.
    if !fs::metadata(&link).is_ok_and(|file| file.ino() == key.inode) {
        return CLOSED.into();
    }
    if path.is_relative() {
        return String::new();
    }
    if path.iter().any(|part| part == "pgsql_tmp") {
        return "(temporary)".into();
    }
    let data_directory = fs::read_link(process.join("cwd")).unwrap_or_default();
    path.strip_prefix(data_directory).unwrap_or(&path).to_string_lossy().into()
}

impl SyscallTracer {
    pub fn attach(layout: &FileLayout) -> Result<Self> {
        let mut ebpf = EbpfLoader::new().btf(None).override_global("LAYOUT", layout, true).load(OBJECT)?;
        let mut map = |name| ebpf.take_map(name).context("a map is missing");
        let mut kinds = Array::try_from(map("KINDS")?)?;
        let threads = map("THREADS")?.try_into()?;
        let calls = map("CALLS")?.try_into()?;
        for (program, event) in [("call_entered", "sys_enter"), ("call_returned", "sys_exit")] {
            let program: &mut RawTracePoint =
                ebpf.program_mut(program).context("a program is missing")?.try_into()?;
            program.load()?;
            program.attach(event)?;
        }
        for (names, kind) in
            [(CALLS_THAT_MOVE_BYTES, call_kind::MOVES_BYTES), (CALLS_ON_FILES, call_kind::ON_FILE)]
        {
            for call in names.split(' ').filter_map(|name| name.parse::<Sysno>().ok()) {
                kinds.set(call.id().cast_unsigned(), kind, 0)?;
            }
        }
        Ok(Self { _programs: ebpf, threads, calls, last_read: HashMap::default() })
    }

    /// Starts counting a thread's calls.
    pub fn trace(&mut self, thread: i32) -> Result<()> {
        Ok(self.threads.insert(thread.cast_unsigned(), TracedThread::default(), 0)?)
    }

    /// Stops counting a thread's calls, and returns how many of them were lost.
    pub fn untrace(&mut self, thread: i32) -> u64 {
        let lost = self.threads.get(&thread.cast_unsigned(), 0).map_or(0, |thread| thread.lost);
        // It fails only if the thread is not there.
        let _ = self.threads.remove(&thread.cast_unsigned());
        lost
    }

    /// The calls that each thread has made since the last reading.
    pub fn read(&mut self) -> Vec<(i32, SystemCalls)> {
        let mut new_calls = Vec::new();
        for (key, now) in self.calls.iter().flatten() {
            let first_reading = || LastReading { stats: CallStats::default(), file: file_name(&key) };
            let LastReading { stats: before, file } = self.last_read.entry(key).or_insert_with(first_reading);
            if now.count == before.count {
                continue;
            }
            let nanos = now.nanos - before.nanos;
            let calls = SystemCalls {
                name: Sysno::new(key.number as usize)
                    .map_or_else(|| key.number.to_string(), |call| call.name().into()),
                file: file.clone(),
                segindex: 0,
                count: now.count - before.count,
                bytes: now.bytes - before.bytes,
                seconds: nanos as f64 / 1e9,
                // The entry's longest may be an earlier statement's.
                longest_seconds: now.longest.min(nanos) as f64 / 1e9,
            };
            new_calls.push((key.thread.cast_signed(), calls));
            *before = now;
        }
        new_calls
    }
}
