//! Upstream's extension, open-gpdb/yagp_hooks_collector, as a rival on Greenplum.
//!
//! It stays loaded, and each session switches it by its setting. Its messages go to a socket whose reader throws
//! them away, so what an agent would spend on them is not part of its cost.

use std::{
    io::{self, Read},
    net::Shutdown,
    os::unix::net::{UnixListener, UnixStream},
    path::PathBuf,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering},
    },
    thread,
};

use anyhow::Result;
use tempfile::TempDir;
use yagpcc_tests::{Client, Postgres, eventually, give_away, tools::UPSTREAM_EXTENSION};

use super::comparison::Rival;

/// The backend and the one executor of a single-row query each report its submission, start, end and completion.
const MESSAGES_PER_QUERY: u64 = 8;

/// Turns the extension on and off in the clients' sessions.
#[derive(Clone, Default)]
pub struct Switch {
    is_wanted: Arc<AtomicBool>,
    sessions_on: Arc<AtomicU64>,
}

impl Switch {
    /// Opens a session that follows the switch, with the extension off. A server without the extension accepts the
    /// setting too.
    pub fn connect(&self, cluster: &Postgres, user: &str) -> Result<Session> {
        // The extension stays off for good in a process whose first statement finds it off. So the session starts
        // with it on, and runs a statement on every segment.
        let mut client = cluster.connect_as(user, "-c yagpcc.enable=on")?;
        client.run("select count(*) from gp_dist_random('gp_id')");
        client.run("set yagpcc.enable = off");
        Ok(Session { client, switch: self.clone(), is_on: false })
    }

    /// Returns when all the sessions, of which there are `sessions`, have changed their setting.
    fn set(&self, is_wanted: bool, sessions: u64) {
        self.is_wanted.store(is_wanted, Ordering::Relaxed);
        let expected = if is_wanted { sessions } else { 0 };
        eventually("the sessions to switch the extension", || {
            (self.sessions_on.load(Ordering::Acquire) == expected).then_some(())
        });
    }
}

/// A client that keeps its setting in step with the switch. A reload of the configuration could reach a query's
/// processes at different points of it, so the setting is changed between queries.
pub struct Session {
    client: Client,
    switch: Switch,
    is_on: bool,
}

impl Session {
    /// How many statements [`Switch::connect`] sends.
    pub const OPENING_STATEMENTS: u64 = 2;

    pub fn run(&mut self, sql: &str) {
        let is_wanted = self.switch.is_wanted.load(Ordering::Relaxed);
        if is_wanted != self.is_on {
            self.client.run(&format!("set yagpcc.enable = {is_wanted}"));
            self.is_on = is_wanted;
            if is_wanted {
                self.switch.sessions_on.fetch_add(1, Ordering::Release);
            } else {
                self.switch.sessions_on.fetch_sub(1, Ordering::Release);
            }
        }
        self.client.run(sql);
    }
}

pub struct UpstreamExtension {
    switch: Switch,
    sessions: u64,
    directory: TempDir,
    /// The messages that have come since it was last switched.
    messages: Arc<AtomicU64>,
    messages_while_on: u64,
    /// This is `None` before its first turn, since sessions send messages as they open.
    messages_while_off: Option<u64>,
}

impl UpstreamExtension {
    /// Starts the reader of its messages, which lasts as long as the process. That many `sessions` must be
    /// sending queries whenever it is switched.
    pub fn listen(switch: Switch, sessions: u64) -> Result<Self> {
        let directory = tempfile::Builder::new().prefix("yagpcc-").tempdir()?;
        let extension = Self {
            switch,
            sessions,
            directory,
            messages: Arc::default(),
            messages_while_on: 0,
            messages_while_off: None,
        };
        let listener = UnixListener::bind(extension.socket())?;
        give_away(extension.directory.path());
        give_away(&extension.socket());
        let messages = Arc::clone(&extension.messages);
        thread::spawn(move || {
            // Each message comes on a connection of its own.
            let has_message =
                |stream: &mut UnixStream| io::copy(stream, &mut io::sink()).is_ok_and(|bytes| bytes > 0);
            for mut stream in listener.incoming().map_while(Result::ok) {
                messages.fetch_add(has_message(&mut stream).into(), Ordering::Relaxed);
            }
        });
        Ok(extension)
    }

    fn socket(&self) -> PathBuf {
        self.directory.path().join("messages.sock")
    }

    /// Waits for the reader to catch up, and returns how many messages have come since the last call.
    fn take_messages(&self) -> u64 {
        // The reader takes connections in order, so it closes this empty one after it has counted the others.
        let wait = || {
            let mut stream = UnixStream::connect(self.socket())?;
            stream.shutdown(Shutdown::Write)?;
            stream.read_to_end(&mut Vec::new())
        };
        wait().expect("the reader is running");
        self.messages.swap(0, Ordering::Relaxed)
    }

    /// How many messages it has sent outside its turns, from the first of them on. It must be off.
    pub fn stray_messages(self) -> u64 {
        self.messages_while_off.map_or(0, |earlier| earlier + self.take_messages())
    }

    /// The lines for every postmaster's `postgresql.conf`.
    pub fn settings(&self) -> [String; 3] {
        [
            format!("shared_preload_libraries = '{UPSTREAM_EXTENSION}'"),
            format!("yagpcc.uds_path = '{}'", self.socket().display()),
            "yagpcc.enable = off".to_owned(),
        ]
    }
}

impl Rival for UpstreamExtension {
    fn name(&self) -> &'static str {
        "Upstream's extension"
    }

    fn switch_on(&mut self) {
        let messages = self.take_messages();
        self.messages_while_off = Some(self.messages_while_off.map_or(0, |earlier| earlier + messages));
        self.switch.set(true, self.sessions);
    }

    fn switch_off(&mut self) {
        self.switch.set(false, self.sessions);
        self.messages_while_on += self.take_messages();
    }

    fn seen(&mut self) -> u64 {
        self.messages_while_on / MESSAGES_PER_QUERY
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    fn send(extension: &UpstreamExtension, messages: u64, length: usize) -> io::Result<()> {
        (0..messages).try_for_each(|_| UnixStream::connect(extension.socket())?.write_all(&vec![0; length]))
    }

    #[test]
    fn the_reader_counts_messages_and_not_connections() -> Result<()> {
        let extension = UpstreamExtension::listen(Switch::default(), 0)?;
        for length in [0, 10, 1 << 20] {
            send(&extension, 1, length)?;
        }
        assert_eq!(extension.take_messages(), 2);
        Ok(())
    }

    #[test]
    fn messages_in_its_turns_are_queries_and_later_ones_are_strays() -> Result<()> {
        let mut extension = UpstreamExtension::listen(Switch::default(), 0)?;
        send(&extension, 100, 1)?;
        for strays in [MESSAGES_PER_QUERY, 1] {
            extension.switch_on();
            send(&extension, 3 * MESSAGES_PER_QUERY, 1)?;
            extension.switch_off();
            send(&extension, strays, 1)?;
        }
        assert_eq!(extension.seen(), 6);
        assert_eq!(extension.stray_messages(), MESSAGES_PER_QUERY + 1);
        Ok(())
    }
}
