//! The temporary files that a server has on disk now.

use std::{
    fs::{self, DirEntry},
    os::unix::fs::MetadataExt,
    path::Path,
};

use foldhash::HashMap;
use xxhash_rust::xxh3::xxh3_64;
use yagpcc_model::Timestamp;
use yagpcc_target::Postmaster;
use yagpcc_tracker::SpillTotals;

const PREFIX: &str = "pgsql_tmp";

/// Bounds the time that one look takes, whatever the directories hold.
const MAX_ENTRIES: usize = 20_000;

/// One temporary file.
#[derive(Clone, Copy, Debug)]
pub struct SpillFile {
    /// A hash of its path, since inode numbers are reused at once.
    pub id: u64,
    pub bytes: u64,
    pub modified: Timestamp,
}

/// Whom a file's name says it belongs to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum SpillOwner {
    /// The process with this pid, as its server sees it. A parallel query's shared files are its leader's.
    Process(i32),
    /// The Greenplum statement that has a shared scan.
    Statement { session: i32, ccnt: i32 },
}

/// One listing of a server's temporary files.
#[derive(Debug, Default)]
pub struct SpillFiles(HashMap<SpillOwner, Vec<SpillFile>>);

/// The files that polling has seen one owner have.
#[derive(Debug, Default)]
pub struct SpillHistory {
    /// The size of each file that is there, by its id.
    present: HashMap<u64, u64>,
    /// The files that are gone, as last seen.
    deleted: SpillTotals,
}

impl SpillHistory {
    /// Applies a new listing, and returns the totals of all files so far.
    pub fn update<'a>(&mut self, files: impl Iterator<Item = &'a SpillFile>) -> SpillTotals {
        let before = std::mem::replace(&mut self.present, files.map(|file| (file.id, file.bytes)).collect());
        for (id, bytes) in before {
            if !self.present.contains_key(&id) {
                self.deleted += SpillTotals { files: 1, bytes };
            }
        }
        self.deleted + SpillTotals { files: self.present.len() as u64, bytes: self.present.values().sum() }
    }

    pub const fn deleted(&self) -> SpillTotals {
        self.deleted
    }

    pub fn has_files(&self) -> bool {
        !self.present.is_empty()
    }
}

fn entries(directory: &Path) -> impl Iterator<Item = DirEntry> + use<> {
    fs::read_dir(directory).into_iter().flatten().flatten().take(MAX_ENTRIES)
}

/// Reads the statement from the name of a shared scan's file, which is `SIRW_SESSION_COUNT_1` after any prefix.
fn shared_scan_owner(name: &str) -> Option<SpillOwner> {
    let name = name.strip_prefix(PREFIX).unwrap_or(name).trim_start_matches('_');
    let mut numbers = name.strip_prefix("SIRW_")?.split('_').map(str::parse);
    Some(SpillOwner::Statement { session: numbers.next()?.ok()?, ccnt: numbers.next()?.ok()? })
}

/// Reads the process from `pgsql_tmp1234.5`, or from a directory `pgsql_tmp1234.5.fileset`. Greenplum 6 has
/// `pgsql_tmp_Sort_1_1234.5` for the former, and Greenplum 7 `pgsql_tmpHashJoin1234.5`.
fn owner(name: &str) -> Option<SpillOwner> {
    let (before_counter, _) = name.strip_prefix(PREFIX)?.split_once('.')?;
    let pid = before_counter.rsplit(|character: char| !character.is_ascii_digit()).next()?;
    pid.parse().ok().map(SpillOwner::Process)
}

impl SpillFiles {
    pub fn list(postmaster: &Postmaster) -> Self {
        let tablespaces = entries(&postmaster.path("pg_tblspc")).flat_map(|link| entries(&link.path()));
        let parents = tablespaces.map(|version| version.path()).chain([postmaster.path("base")]);
        let named = parents
            .flat_map(|parent| entries(&parent.join(PREFIX)))
            .map(|entry| (entry.file_name().to_str().and_then(owner), entry));
        let files = named.flat_map(|(owner, entry)| {
            let mut inside = None;
            if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
                inside = Some(entries(&entry.path()));
            }
            // Greenplum 7 has all sessions' shared scans in one directory, which is named after whoever made it.
            inside.into_iter().flatten().chain([entry]).filter_map(move |entry| {
                Some((entry.file_name().to_str().and_then(shared_scan_owner).or(owner)?, entry))
            })
        });

        let mut listed = Self::default();
        for (owner, entry) in files.take(MAX_ENTRIES) {
            // A tablespace is a link that the server's owner can point anywhere.
            if let Ok(metadata) = entry.metadata()
                && metadata.is_file()
                && metadata.uid() == postmaster.uid
            {
                listed.0.entry(owner).or_default().push(SpillFile {
                    id: xxh3_64(entry.path().as_os_str().as_encoded_bytes()),
                    bytes: metadata.len(),
                    modified: metadata.modified().map(Timestamp::from).unwrap_or_default(),
                });
            }
        }
        listed
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn of(&self, owner: SpillOwner) -> &[SpillFile] {
        self.0.get(&owner).map_or(&[], Vec::as_slice)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_products_names_give_their_owners() {
        for name in [
            "pgsql_tmp1234.5",
            "pgsql_tmp1234.5.fileset",
            "pgsql_tmp_Sort_1_1234.5",
            "pgsql_tmpHashJoin1234.5",
            "pgsql_tmpslice1_tuplestore1234.5",
        ] {
            assert_eq!(
                (owner(name), shared_scan_owner(name)),
                (Some(SpillOwner::Process(1234)), None),
                "{name}"
            );
        }
        for name in ["pgsql_tmp_SIRW_7_12_0", "SIRW_7_12_0.0"] {
            assert_eq!(
                shared_scan_owner(name),
                Some(SpillOwner::Statement { session: 7, ccnt: 12 }),
                "{name}"
            );
        }
        assert_eq!(owner("pgsql_tmpSort.5"), None);
    }
}
