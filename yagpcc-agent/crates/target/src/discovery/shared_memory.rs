//! When a server last made its shared memory, which it does at its start and again in each crash recovery.
//!
//! Every server has one small System V segment. Its lock file names that, and the kernel tells anyone when it was made.

use std::{fs::File, os::fd::AsFd, thread};

use procfs::{Current, SharedMemorySegments};
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};

use super::{data_directory::DataDirectory, postmaster::Postmaster, proc::device_and_inode};
use crate::product::EpochSource;

/// The line of `postmaster.pid`, counted from 0, that has the segment's key and id.
const SEGMENT_LINE: usize = 6;

/// The System V segments that a process can see. Those of a container are listed only inside it.
fn segments_seen_by(pid: i32) -> Option<SharedMemorySegments> {
    let namespace = format!("/proc/{pid}/ns/ipc");
    let is_apart = device_and_inode(&namespace)
        .is_ok_and(|theirs| device_and_inode("/proc/self/ns/ipc").is_ok_and(|ours| ours != theirs));
    if !is_apart {
        return SharedMemorySegments::current().ok();
    }
    // A namespace belongs to a thread, so a short-lived one enters it.
    let list_inside = move || {
        let kind = Some(LinkNameSpaceType::InterProcessCommunication);
        move_into_link_name_space(File::open(namespace).ok()?.as_fd(), kind).ok()?;
        SharedMemorySegments::current().ok()
    };
    thread::Builder::new().name("ipc".into()).spawn(list_inside).ok()?.join().ok()?
}

impl Postmaster {
    /// Whether its epoch follows [`Self::shared_memory_time`]. A segment's own sessions are numbered by their pids,
    /// which a crash recovery does not start over.
    pub fn has_epoch_of_shared_memory(&self) -> bool {
        self.product.epoch == EpochSource::SharedMemoryTime
            && self.segment.is_some_and(|segment| segment.index < 0)
    }

    /// When it made the shared memory that it has now, in Unix seconds; `None` while it has none.
    pub fn shared_memory_time(&self) -> Option<i32> {
        let lock_file = DataDirectory::of_process(self.pid, self.uid).read("postmaster.pid").ok()?;
        let id: u64 = lock_file.lines().nth(SEGMENT_LINE)?.split_whitespace().nth(1)?.parse().ok()?;
        let segments = segments_seen_by(self.pid)?.0;
        let segment = segments.iter().find(|segment| segment.shmid == id && segment.cpid == self.pid)?;
        segment.ctime.try_into().ok()
    }
}
