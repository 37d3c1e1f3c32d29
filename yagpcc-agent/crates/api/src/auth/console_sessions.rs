//! The browsers that are signed in to the console. A file keeps the list through a restart.
//!
//! It lists the cookies that are good, not those that have ended, so losing any of it can only sign
//! browsers out. Each line has a session's right, its expiry in Unix seconds, and its id.

use std::{
    fmt,
    fs::{self, File},
    io,
    path::{Path, PathBuf},
};

use parking_lot::Mutex;
use yagpcc_os::files::write_whole;

use super::right::Right;

const FILE_NAME: &str = "console-sessions";
/// Past this, the oldest ends. Each right has its own limit, so that no reader can sign an admin out.
const MAX_SESSIONS_PER_RIGHT: usize = 1024;

/// A browser that is signed in.
pub struct ConsoleSession {
    pub id: String,
    pub right: Right,
    /// When it ends, in Unix seconds.
    pub expires: i64,
}

impl ConsoleSession {
    fn parse(line: &str) -> Option<Self> {
        let mut words = line.split(' ');
        let right = match words.next()? {
            "read" => Right::Read,
            "admin" => Right::Admin,
            _ => return None,
        };
        let expires = words.next()?.parse().ok()?;
        Some(Self { id: words.next()?.into(), right, expires })
    }
}

impl fmt::Display for ConsoleSession {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let right = match self.right {
            Right::Read => "read",
            Right::Admin => "admin",
        };
        writeln!(f, "{right} {} {}", self.expires, self.id)
    }
}

pub struct ConsoleSessions {
    /// Oldest first.
    sessions: Mutex<Vec<ConsoleSession>>,
    /// Locked while the file is written, so that an older list never replaces a newer one.
    path: Mutex<PathBuf>,
}

impl ConsoleSessions {
    pub fn load(state_directory: &Path) -> Self {
        let path = state_directory.join(FILE_NAME);
        let text = fs::read_to_string(&path).unwrap_or_else(|error| {
            if error.kind() != io::ErrorKind::NotFound {
                tracing::warn!(
                    "browsers must sign in again, since {} cannot be read: {error}",
                    path.display()
                );
            }
            String::new()
        });
        Self {
            sessions: Mutex::new(text.lines().filter_map(ConsoleSession::parse).collect()),
            path: Mutex::new(path),
        }
    }

    /// Whether such a session is signed in. An id is a keyed hash that no caller can choose, so
    /// the time that comparing takes tells nothing.
    pub fn contains(&self, id: &str, right: Right, now: i64) -> bool {
        self.sessions
            .lock()
            .iter()
            .any(|session| session.id == id && session.right == right && session.expires > now)
    }

    pub fn add(&self, new: ConsoleSession, now: i64) {
        let mut sessions = self.sessions.lock();
        sessions.retain(|session| session.expires > now);
        let has_same_right = |session: &ConsoleSession| session.right == new.right;
        if sessions.iter().filter(|session| has_same_right(session)).count() >= MAX_SESSIONS_PER_RIGHT
            && let Some(oldest) = sessions.iter().position(has_same_right)
        {
            sessions.remove(oldest);
        }
        sessions.push(new);
        drop(sessions);
        if let Err(error) = self.save(&self.path.lock()) {
            tracing::warn!(
                "a browser has signed in only until the next restart, since {FILE_NAME} cannot be written: {error}"
            );
        }
    }

    /// Ends a session. It fails if the file still has it.
    pub fn remove(&self, id: &str) -> io::Result<()> {
        self.sessions.lock().retain(|session| session.id != id);
        let path = self.path.lock();
        let Err(write_error) = self.save(&path) else { return Ok(()) };
        // A file can be deleted even on a full disk.
        match fs::remove_file(&*path) {
            Err(error) if error.kind() != io::ErrorKind::NotFound => {
                let why = format!(
                    "a restart would bring the cookie back, since {} cannot be changed ({error}); delete it first",
                    path.display()
                );
                tracing::error!("a browser has signed out, but {why}");
                Err(io::Error::new(error.kind(), why))
            }
            _ => {
                tracing::warn!(
                    "a restart will sign every browser out, since {FILE_NAME} cannot be written: {write_error}"
                );
                Ok(())
            }
        }
    }

    fn save(&self, path: &Path) -> io::Result<()> {
        let text: String = self.sessions.lock().iter().map(ConsoleSession::to_string).collect();
        write_whole(path, &text)?;
        // Without this, a loss of power could bring the old file back.
        File::open(path.parent().unwrap_or(path))?.sync_all()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_session_ends_when_it_expires_or_is_the_oldest_of_too_many_with_its_right() {
        let directory = tempfile::tempdir().unwrap();
        let readers: Vec<_> =
            (0..MAX_SESSIONS_PER_RIGHT).map(|number| format!("read 100 r{number}")).collect();
        let text = format!("admin 100 a\nadmin 50 expired\ndamaged\n{}", readers.join("\n"));
        fs::write(directory.path().join(FILE_NAME), text).unwrap();

        let sessions = ConsoleSessions::load(directory.path());
        assert!(
            sessions.contains("expired", Right::Admin, 49) && !sessions.contains("expired", Right::Admin, 50)
        );
        assert!(!sessions.contains("r1", Right::Admin, 50));
        sessions.add(ConsoleSession { id: "new".into(), right: Right::Read, expires: 150 }, 50);

        let sessions = ConsoleSessions::load(directory.path());
        assert_eq!(["r0", "r1", "new"].map(|id| sessions.contains(id, Right::Read, 50)), [false, true, true]);
        assert!(sessions.contains("a", Right::Admin, 50));
        assert_eq!(sessions.sessions.lock().len(), MAX_SESSIONS_PER_RIGHT + 1);
    }

    #[test]
    fn signing_out_fails_aloud_if_the_file_cannot_be_changed() {
        let directory = tempfile::tempdir().unwrap();
        fs::create_dir(directory.path().join(FILE_NAME)).unwrap();
        let sessions = ConsoleSessions::load(directory.path());
        sessions.add(ConsoleSession { id: "a".into(), right: Right::Admin, expires: 1 }, 0);
        assert!(sessions.contains("a", Right::Admin, 0));
        assert!(sessions.remove("a").unwrap_err().to_string().contains("a restart would bring"));
        assert!(!sessions.contains("a", Right::Admin, 0));
    }
}
