//! Whose servers are watched. Any local user can run something that looks like a server, and root
//! would then read its files and its memory, and believe its figures. So the owner decides, before
//! anything of the process is opened.

use std::{
    collections::BTreeSet,
    fs, io,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use nix::unistd::{Uid, User, geteuid};

use super::Search;
use crate::files::write_whole;

const USUAL_OWNERS: [&str; 2] = ["postgres", "gpadmin"];
const FIRST_OWNERS_FILE: &str = "first-owners";

#[derive(Clone, Debug, Default)]
pub struct Admission {
    /// With any, only their servers are watched, whoever owns them.
    pub data_directories: Vec<PathBuf>,
    /// Names and uids. A name is looked up each time, since installing a server makes its account.
    pub users: Vec<String>,
}

impl Admission {
    /// The usual accounts, our own, and the one that `sudo` was run from.
    pub fn usual_owners() -> Vec<String> {
        let ours = [Some(geteuid().to_string()), std::env::var("SUDO_UID").ok()].into_iter().flatten();
        USUAL_OWNERS.into_iter().map(String::from).chain(ours).collect()
    }

    /// With no `users`, the usual ones.
    pub fn new(data_directories: Vec<PathBuf>, users: &[String]) -> Self {
        let users = if users.is_empty() {
            Self::usual_owners()
        } else {
            users.iter().map(|it| it.trim().into()).collect()
        };
        Self { data_directories, users }
    }

    /// Adds the owners of the servers that ran when this state directory was first used. That is how a
    /// server in a container, or under a name of its own, needs no flag. With `is_given`, flags have said
    /// whose servers to watch, and then nobody is ever taken on trust.
    pub fn add_first_owners(
        &mut self,
        state_directory: &Path,
        is_given: bool,
        may_record: bool,
    ) -> io::Result<()> {
        let is_given = is_given || !self.data_directories.is_empty();
        let running = || {
            let search = if is_given { Search::default() } else { Search::among(self) };
            let strangers = search.strangers.iter().filter(|it| it.has_data_directory()).map(|it| it.uid);
            search.found.iter().map(|it| it.uid).chain(strangers).collect()
        };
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

    /// No server runs as root, so what does is a program that a user has merely named like one.
    pub fn admits(&self, uid: u32) -> bool {
        let is_named = || {
            let user = User::from_uid(Uid::from_raw(uid)).ok().flatten();
            user.is_some_and(|user| self.users.contains(&user.name))
        };
        let owns = |directory| fs::metadata(directory).is_ok_and(|it| it.uid() == uid);
        uid != 0
            && if self.data_directories.is_empty() {
                self.users.contains(&uid.to_string()) || is_named()
            } else {
                self.data_directories.iter().any(owns)
            }
    }
}

fn first_owners(
    state: &Path,
    may_record: bool,
    running: impl FnOnce() -> BTreeSet<u32>,
) -> io::Result<BTreeSet<u32>> {
    let file = state.join(FIRST_OWNERS_FILE);
    let failed =
        |why: &dyn std::fmt::Display| io::Error::other(format!("cannot use {}: {why}", file.display()));
    match fs::read(&file) {
        Ok(bytes) => {
            let uids: Result<_, _> =
                encoding_rs::UTF_8.decode(&bytes).0.split_whitespace().map(str::parse).collect();
            uids.map_err(|_| failed(&"it holds a uid on each line"))
        }
        Err(error) if error.kind() == io::ErrorKind::NotFound => {
            // Of several, any could be an impostor. But an agent that kept no such file has watched them all.
            let (mut owners, is_upgrade) = (running(), state.join("keys").exists());
            if owners.len() > 1 && !is_upgrade {
                owners.clear();
            }
            if may_record {
                let lines: Vec<_> = owners.iter().map(|uid| format!("{uid}\n")).collect();
                write_whole(&file, &lines.concat()).map_err(|error| failed(&error))?;
            }
            Ok(owners)
        }
        Err(error) if error.kind() == io::ErrorKind::PermissionDenied && !may_record => Ok(BTreeSet::new()),
        Err(error) => Err(failed(&error)),
    }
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
        }
    }

    #[test]
    fn users_go_by_name_or_number_and_root_is_none() {
        let nobody = User::from_name("nobody").unwrap().unwrap().uid.as_raw();
        let named = Admission::new(Vec::new(), &["nobody", " 61001", "root"].map(String::from));
        assert_eq!([nobody, 61_001, 61_002, 0].map(|uid| named.admits(uid)), [true, true, false, false]);
        assert!(!Admission::new(Vec::new(), &[]).admits(nobody));
        assert!(!Admission::new(vec!["/".into()], &["nobody".into()]).admits(nobody));
    }
}
