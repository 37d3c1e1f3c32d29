//! The owners that are taken on trust, once, because their servers ran at the agent's first start.

use std::{collections::BTreeSet, fs, io, path::Path};

use yagpcc_os::files::write_whole;

use super::{admission::Admission, search::Search};

/// The file in the state directory that lists the trusted uids, one on each line.
const FIRST_OWNERS_FILE: &str = "first-owners";
/// An empty file that says that the list was once made. It tells a list that was deleted, to take
/// trust away, from one that never existed.
const MADE_MARK: &str = ".first-owners-made";

impl Admission {
    /// Admits the owners of the servers that ran when this state directory was first used. That is how a
    /// server in a container, or under an account of its own, needs no flag.
    ///
    /// With `is_given`, flags have said whose servers to watch, and nobody is ever taken on trust.
    /// Without `may_record`, nothing is written to the state directory.
    pub fn add_first_owners(
        &mut self,
        state_directory: &Path,
        is_given: bool,
        may_record: bool,
    ) -> io::Result<()> {
        let is_given = is_given || !self.data_directories.is_empty();
        let running = || if is_given { BTreeSet::new() } else { running_owners(self) };
        for uid in first_owners(state_directory, may_record, running)? {
            if !is_given && !self.admits(uid) {
                tracing::warn!(
                    "trusting the servers of uid {uid}, since one ran at the agent's first start; --server-user says whose to watch instead"
                );
                self.users.push(uid.to_string());
            }
        }
        Ok(())
    }
}

/// The owners of whatever looks like a server now, admitted or not.
fn running_owners(admission: &Admission) -> BTreeSet<u32> {
    let search = Search::among(admission);
    let mut owners: BTreeSet<_> = search.found.iter().map(|postmaster| postmaster.uid).collect();
    for process in search.untrusted {
        if process.has_data_directory() {
            owners.insert(process.uid);
        }
    }
    owners
}

/// Reads the list of first owners. At the first start it makes the list from `running`.
fn first_owners(
    state: &Path,
    may_record: bool,
    running: impl FnOnce() -> BTreeSet<u32>,
) -> io::Result<BTreeSet<u32>> {
    let file = state.join(FIRST_OWNERS_FILE);
    let mark = state.join(MADE_MARK);
    let failed =
        |why: &dyn std::fmt::Display| io::Error::other(format!("cannot use {}: {why}", file.display()));
    let owners = match fs::read(&file) {
        Ok(bytes) => {
            let uids: Result<_, _> =
                encoding_rs::UTF_8.decode(&bytes).0.split_whitespace().map(str::parse).collect();
            uids.map_err(|_| failed(&"it holds a uid on each line"))?
        }
        Err(error) if error.kind() == io::ErrorKind::NotFound && mark.exists() => BTreeSet::new(),
        Err(error) if error.kind() == io::ErrorKind::NotFound => {
            // Of several, any could be an impostor. But an agent that kept no such file has watched them all.
            let mut owners = running();
            let is_upgrade = state.join("keys").exists();
            if owners.len() > 1 && !is_upgrade {
                owners.clear();
            }
            if may_record {
                let lines: Vec<_> = owners.iter().map(|uid| format!("{uid}\n")).collect();
                write_whole(&file, &lines.concat()).map_err(|error| failed(&error))?;
            }
            owners
        }
        Err(error) if error.kind() == io::ErrorKind::PermissionDenied && !may_record => BTreeSet::new(),
        Err(error) => return Err(failed(&error)),
    };
    // On a full disk the agent must still start, and the next start tries again.
    if may_record && let Err(error) = fs::write(&mark, "") {
        tracing::warn!("cannot write {}: {error}", mark.display());
    }
    Ok(owners)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_first_start_takes_owners_on_trust() {
        for (is_upgrade, first, expected) in
            [(false, &[7][..], &[7][..]), (false, &[], &[]), (false, &[7, 8], &[]), (true, &[7, 8], &[7, 8])]
        {
            let state = tempfile::tempdir().unwrap();
            if is_upgrade {
                fs::create_dir(state.path().join("keys")).unwrap();
            }
            let owners = |may_record, running: &[u32]| {
                first_owners(state.path(), may_record, || running.iter().copied().collect())
                    .map(Vec::from_iter)
            };
            assert_eq!(owners(false, &[5]).unwrap(), [5], "a trial records nothing");
            assert_eq!([owners(true, first).unwrap(), owners(true, &[9]).unwrap()], [expected; 2]);

            fs::write(state.path().join(FIRST_OWNERS_FILE), "\u{feff}26\r\n70\r\n").unwrap();
            assert_eq!(owners(true, &[]).unwrap(), [26, 70]);
            fs::write(state.path().join(FIRST_OWNERS_FILE), "postgres").unwrap();
            assert!(owners(true, &[]).unwrap_err().to_string().contains("a uid on each line"));

            fs::remove_file(state.path().join(FIRST_OWNERS_FILE)).unwrap();
            assert!(owners(true, &[9]).unwrap().is_empty(), "deleting the list must not widen trust");
        }
    }
}
