//! Whose servers are watched. Any local user can run something that looks like a server, and root
//! would then read its files and its memory, and believe its figures. So the owner decides, before
//! anything of the process is opened.

use std::{fs, os::unix::fs::MetadataExt, path::PathBuf};

use nix::unistd::{Uid, User, geteuid};

/// The accounts that PostgreSQL's and Greenplum's packages make.
const USUAL_OWNERS: [&str; 2] = ["postgres", "gpadmin"];

/// The rule for which servers are watched: those of some data directories, or else of some users.
#[derive(Clone, Debug, Default)]
pub struct Admission {
    /// If there are any, only these directories' servers are watched, whoever owns them.
    pub data_directories: Vec<PathBuf>,
    /// The admitted users, by name or uid. A name is looked up each time, since installing a server
    /// makes its account.
    pub users: Vec<String>,
}

impl Admission {
    /// The usual accounts, our own, and the one that `sudo` was run from.
    pub fn usual_owners() -> Vec<String> {
        let mut owners = Vec::from(USUAL_OWNERS.map(String::from));
        owners.push(geteuid().to_string());
        owners.extend(std::env::var("SUDO_UID").ok());
        owners
    }

    /// Admits `users`, or the usual owners if there are none.
    pub fn new(data_directories: Vec<PathBuf>, users: &[String]) -> Self {
        let users = if users.is_empty() {
            Self::usual_owners()
        } else {
            users.iter().map(|user| user.trim().into()).collect()
        };
        Self { data_directories, users }
    }

    /// Whether this user's servers may be watched.
    pub fn admits(&self, uid: u32) -> bool {
        // No server runs as root, so what does is a program that a user has merely named like one.
        if uid == 0 {
            return false;
        }
        if !self.data_directories.is_empty() {
            let is_owned = |directory| fs::metadata(directory).is_ok_and(|metadata| metadata.uid() == uid);
            return self.data_directories.iter().any(is_owned);
        }
        if self.users.contains(&uid.to_string()) {
            return true;
        }
        let user = User::from_uid(Uid::from_raw(uid)).ok().flatten();
        user.is_some_and(|user| self.users.contains(&user.name))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn users_go_by_name_or_number_and_root_is_none() {
        let nobody = User::from_name("nobody").unwrap().unwrap().uid.as_raw();
        let named = Admission::new(Vec::new(), &["nobody", " 61001", "root"].map(String::from));
        assert_eq!([nobody, 61_001, 61_002, 0].map(|uid| named.admits(uid)), [true, true, false, false]);
        assert!(!Admission::new(Vec::new(), &[]).admits(nobody));
        assert!(!Admission::new(vec!["/".into()], &["nobody".into()]).admits(nobody));
    }
}
