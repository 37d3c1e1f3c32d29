//! The temporary files that a server has on disk now.

use std::{
    fs::{self, DirEntry},
    path::Path,
};

use foldhash::HashMap;
use xxhash_rust::xxh3::xxh3_64;
use yagpcc_model::Timestamp;
use yagpcc_target::Postmaster;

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

/// Whom a file's name says it belongs to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Owner {
    /// For a parallel query's shared files, the leader.
    Process(i32),
    /// The session and the count of a shared scan on Greenplum.
    Statement(i32, i32),
}

#[derive(Debug, Default)]
pub struct SpillFiles(HashMap<Owner, Vec<SpillFile>>);

/// The files that polling has seen one owner have.
#[derive(Debug, Default)]
pub struct SpillTally {
    present: HashMap<u64, u64>,
    /// The count and the bytes of those that are gone, as last seen.
    gone: [u64; 2],
}

impl SpillTally {
    /// Returns the count and the bytes of all so far.
    pub fn update<'a>(&mut self, files: impl Iterator<Item = &'a SpillFile>) -> [u64; 2] {
        let before = std::mem::replace(&mut self.present, files.map(|file| (file.id, file.bytes)).collect());
        for (_, bytes) in before.iter().filter(|(id, _)| !self.present.contains_key(id)) {
            self.gone = [self.gone[0] + 1, self.gone[1] + bytes];
        }
        [self.gone[0] + self.present.len() as u64, self.gone[1] + self.present.values().sum::<u64>()]
    }

    pub const fn gone(&self) -> [u64; 2] {
        self.gone
    }

    pub fn has_files(&self) -> bool {
        !self.present.is_empty()
    }
}

fn entries(directory: &Path) -> impl Iterator<Item = DirEntry> + use<> {
    fs::read_dir(directory).into_iter().flatten().flatten().take(MAX_ENTRIES)
}

/// From `pgsql_tmp1234.5` or a directory `pgsql_tmp1234.5.fileset`; on Greenplum from
/// `pgsql_tmp_Sort_1_1234.5` or `pgsql_tmp_SIRW_SESSION_COUNT_1`.
fn owner(name: &str) -> Option<Owner> {
    let name = name.strip_prefix(PREFIX)?;
    if let Some(shared) = name.strip_prefix("_SIRW_") {
        let mut numbers = shared.split('_').map(str::parse);
        return Some(Owner::Statement(numbers.next()?.ok()?, numbers.next()?.ok()?));
    }
    name.split_once('.')?.0.rsplit('_').next()?.parse().ok().map(Owner::Process)
}

impl SpillFiles {
    pub fn list(postmaster: &Postmaster) -> Self {
        let tablespaces = entries(&postmaster.path("pg_tblspc")).flat_map(|link| entries(&link.path()));
        let parents = tablespaces.map(|version| version.path()).chain([postmaster.path("base")]);
        let named = parents
            .flat_map(|parent| entries(&parent.join(PREFIX)))
            .filter_map(|entry| Some((owner(entry.file_name().to_str()?)?, entry)));
        let files = named.flat_map(|(owner, entry)| {
            let inside = entry.file_type().is_ok_and(|kind| kind.is_dir()).then(|| entries(&entry.path()));
            inside.into_iter().flatten().chain([entry]).map(move |entry| (owner, entry))
        });

        let mut listed = Self::default();
        for (owner, entry) in files.take(MAX_ENTRIES) {
            // A tablespace is a link that the server's owner can point anywhere.
            let is_own =
                |metadata: &fs::Metadata| std::os::unix::fs::MetadataExt::uid(metadata) == postmaster.uid;
            if let Some(metadata) =
                entry.metadata().ok().filter(|metadata| metadata.is_file() && is_own(metadata))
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

    pub fn of(&self, owner: Owner) -> &[SpillFile] {
        self.0.get(&owner).map_or(&[], Vec::as_slice)
    }
}
