//! The temporary files that a server has on disk now.

use std::{
    fs::{self, DirEntry},
    path::Path,
};

use foldhash::HashMap;
use xxhash_rust::xxh3::xxh3_64;

use crate::{model::Timestamp, target::Postmaster};

const PREFIX: &str = "pgsql_tmp";

/// Bounds the time that one look takes, whatever the directories hold.
const MAX_ENTRIES: usize = 20_000;

#[derive(Clone, Copy, Debug)]
pub struct SpillFile {
    /// Of its path, since inode numbers are reused at once.
    pub id: u64,
    pub bytes: u64,
    pub modified: Timestamp,
}

/// By the pid in their names, which for a parallel query's shared files is the leader's.
#[derive(Debug, Default)]
pub struct SpillFiles(HashMap<i32, Vec<SpillFile>>);

fn entries(directory: &Path) -> impl Iterator<Item = DirEntry> + use<> {
    fs::read_dir(directory).into_iter().flatten().flatten().take(MAX_ENTRIES)
}

/// From `pgsql_tmp1234.5`, or a directory `pgsql_tmp1234.5.fileset`.
fn owner(entry: &DirEntry) -> Option<i32> {
    entry.file_name().to_str()?.strip_prefix(PREFIX)?.split_once('.')?.0.parse().ok()
}

impl SpillFiles {
    pub fn list(postmaster: &Postmaster) -> Self {
        let tablespaces = entries(&postmaster.path("pg_tblspc")).flat_map(|link| entries(&link.path()));
        let parents = tablespaces.map(|version| version.path()).chain([postmaster.path("base")]);
        let named = parents
            .flat_map(|parent| entries(&parent.join(PREFIX)))
            .filter_map(|entry| Some((owner(&entry)?, entry)));
        let files = named.flat_map(|(pid, entry)| {
            let inside = entry.file_type().is_ok_and(|kind| kind.is_dir()).then(|| entries(&entry.path()));
            inside.into_iter().flatten().chain([entry]).map(move |entry| (pid, entry))
        });

        let mut listed = Self::default();
        for (pid, entry) in files.take(MAX_ENTRIES) {
            // A tablespace is a link that the server's owner can point anywhere.
            let is_own =
                |metadata: &fs::Metadata| std::os::unix::fs::MetadataExt::uid(metadata) == postmaster.uid;
            if let Some(metadata) =
                entry.metadata().ok().filter(|metadata| metadata.is_file() && is_own(metadata))
            {
                listed.0.entry(pid).or_default().push(SpillFile {
                    id: xxh3_64(entry.path().as_os_str().as_encoded_bytes()),
                    bytes: metadata.len(),
                    modified: metadata.modified().map(Timestamp::from).unwrap_or_default(),
                });
            }
        }
        listed
    }

    pub fn of(&self, pid: i32) -> &[SpillFile] {
        self.0.get(&pid).map_or(&[], Vec::as_slice)
    }
}
