//! Loads the tracer of system calls, and reads what it has counted.

use std::{fs, os::unix::fs::MetadataExt, path::Path};

use anyhow::{Context, Result};
use aya::{
    Ebpf, EbpfLoader,
    maps::{Array, HashMap as Table, MapData},
    programs::RawTracePoint,
};
use foldhash::HashMap;
use syscalls::Sysno;
use yagpcc_common::{CallKey, CallStats, FileLayout, TracedThread, call_kind};
use yagpcc_proto::ext::v1::SystemCalls;

const OBJECT: &[u8] = aya::include_bytes_aligned!("../../../../bpf/syscalls.o");

const MOVE_BYTES: &str = "read write pread64 pwrite64 readv writev preadv pwritev preadv2 pwritev2 sendto recvfrom sendmsg recvmsg";
const ON_FILES: &str = "fsync fdatasync sync_file_range fadvise64 fallocate ftruncate lseek";

/// Detaches when it is dropped.
pub struct Tracer {
    _programs: Ebpf,
    threads: Table<MapData, u32, TracedThread>,
    calls: Table<MapData, CallKey, CallStats>,
    /// What was last read of each entry, and its file's name.
    known: HashMap<CallKey, (CallStats, String)>,
}

/// Empty for what is no file, as a socket is.
fn file_name(key: &CallKey) -> String {
    let process = Path::new("/proc").join(key.thread.to_string());
    let link = process.join(format!("fd/{}", key.descriptor));
    let path =
        fs::read_link(&link).ok().filter(|_| fs::metadata(&link).is_ok_and(|file| file.ino() == key.inode));
    match path {
        _ if key.inode == 0 => String::new(),
        None => "(closed)".into(),
        Some(path) if path.is_relative() => String::new(),
        Some(path) if path.iter().any(|part| part == "pgsql_tmp") => "(temporary)".into(),
        Some(path) => {
            let data_directory = fs::read_link(process.join("cwd")).unwrap_or_default();
            path.strip_prefix(data_directory).unwrap_or(&path).to_string_lossy().into()
        }
    }
}

impl Tracer {
    pub fn attach(layout: &FileLayout) -> Result<Self> {
        let mut ebpf = EbpfLoader::new().btf(None).override_global("LAYOUT", layout, true).load(OBJECT)?;
        let mut map = |name| ebpf.take_map(name).context("a map is missing");
        let (mut kinds, threads, calls) =
            (Array::try_from(map("KINDS")?)?, map("THREADS")?.try_into()?, map("CALLS")?.try_into()?);
        for (program, event) in [("call_entered", "sys_enter"), ("call_returned", "sys_exit")] {
            let program: &mut RawTracePoint =
                ebpf.program_mut(program).context("a program is missing")?.try_into()?;
            program.load()?;
            program.attach(event)?;
        }
        for (names, kind) in [(MOVE_BYTES, call_kind::MOVES_BYTES), (ON_FILES, call_kind::ON_FILE)] {
            for call in names.split(' ').filter_map(|name| name.parse::<Sysno>().ok()) {
                kinds.set(call.id().cast_unsigned(), kind, 0)?;
            }
        }
        Ok(Self { _programs: ebpf, threads, calls, known: HashMap::default() })
    }

    pub fn follow(&mut self, thread: i32) -> Result<()> {
        Ok(self.threads.insert(thread.cast_unsigned(), TracedThread::default(), 0)?)
    }

    /// Returns how many of its calls were lost.
    pub fn leave(&mut self, thread: i32) -> u64 {
        let lost = self.threads.get(&thread.cast_unsigned(), 0).map_or(0, |thread| thread.lost);
        // It fails only if the thread is not there.
        let _ = self.threads.remove(&thread.cast_unsigned());
        lost
    }

    /// The calls that each thread has made since the last reading.
    pub fn read(&mut self) -> Vec<(i32, SystemCalls)> {
        let mut news = Vec::new();
        for (key, now) in self.calls.iter().flatten() {
            let (before, file) =
                self.known.entry(key).or_insert_with(|| (CallStats::default(), file_name(&key)));
            if now.count != before.count {
                let calls = SystemCalls {
                    name: Sysno::new(key.number as usize)
                        .map_or_else(|| key.number.to_string(), |call| call.name().into()),
                    file: file.clone(),
                    segindex: 0,
                    count: now.count - before.count,
                    bytes: now.bytes - before.bytes,
                    seconds: (now.nanos - before.nanos) as f64 / 1e9,
                    // The entry's longest may be an earlier statement's.
                    longest_seconds: now.longest.min(now.nanos - before.nanos) as f64 / 1e9,
                };
                news.push((key.thread.cast_signed(), calls));
                *before = now;
            }
        }
        news
    }
}
