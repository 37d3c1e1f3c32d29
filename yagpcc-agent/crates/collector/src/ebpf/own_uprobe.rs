//! A uprobe that traps in one process only.

use std::{ffi::CString, fs, io, os::unix::ffi::OsStrExt, path::Path};

use perf_event::{Builder, Counter, events::Software};

const EVENT_TYPE: &str = "/sys/bus/event_source/devices/uprobe/type";

/// Puts a uprobe at that offset of a file, for the thread `pid`, or with 0 for the calling one. It counts once it
/// is enabled, and goes when it is dropped.
pub fn open(path: &Path, offset: u64, pid: i32) -> io::Result<Counter> {
    let path = CString::new(path.as_os_str().as_bytes())?;
    // The crate's own type for uprobes is not one that its builder takes.
    let mut builder = Builder::new(Software::DUMMY);
    let attributes = builder.attrs_mut();
    attributes.type_ = fs::read_to_string(EVENT_TYPE)?.trim().parse().map_err(io::Error::other)?;
    attributes.config = 0;
    attributes.uprobe_path = path.as_ptr() as u64;
    attributes.probe_offset = offset;
    builder.observe_pid(pid).build()
}
