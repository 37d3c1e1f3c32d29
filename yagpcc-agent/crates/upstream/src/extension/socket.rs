//! Reads frames from the extension's socket. A sender connects once for each message, never waits for
//! us, and drops what we do not take, so this has a thread of its own and waits for nobody either.

use std::{
    io,
    os::{
        fd::{AsFd, AsRawFd},
        unix::net::{UnixListener, UnixStream},
    },
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

use nix::{
    errno::Errno,
    poll::{PollFd, PollFlags, poll},
    sys::socket::{MsgFlags, getsockopt, recv, sockopt::PeerCredentials},
};
use yagpcc_net::Throttle;

use super::inbox::Inbox;

/// Limits on the connections that have not ended. Past either, the one that has been silent longest is
/// closed.
const MAX_OPEN: usize = 256;
const MAX_BUFFERED_BYTES: usize = 64 << 20;
const MAX_SILENCE: Duration = Duration::from_mins(1);

const READ_BYTES: usize = 256 << 10;
const MAX_ACCEPTS_PER_PASS: usize = 256;
/// Lets connections gather, and their senders finish, so that each does not cost a wake-up or two.
const BETWEEN_PASSES: Duration = Duration::from_millis(1);

struct SenderConnection {
    /// `None` once it has ended.
    stream: Option<UnixStream>,
    pid: i32,
    unread: Vec<u8>,
    heard: Instant,
}

struct SocketReader {
    inbox: Arc<Inbox>,
    max_message_bytes: usize,
    scratch: Vec<u8>,
    evictions: Throttle,
}

impl SocketReader {
    /// Queues the connection's whole frames.
    fn deliver(&self, connection: &mut SenderConnection) {
        match self.inbox.offer_frames(&connection.unread, self.max_message_bytes, connection.pid) {
            Ok(consumed) => drop(connection.unread.drain(..consumed)),
            Err(error) => self.close(connection, &error.to_string()),
        }
    }

    /// Closes a connection. If it has left a part of a frame, that is refused for the reason `why`.
    fn close(&self, connection: &mut SenderConnection, why: &str) {
        if connection.stream.take().is_some() && !std::mem::take(&mut connection.unread).is_empty() {
            self.inbox.refuse(connection.pid, why);
        }
    }

    /// Reads twice, for a frame and the end after it, and no more, so that an endless sender holds up nobody.
    fn read(&mut self, connection: &mut SenderConnection) {
        for _ in 0..2 {
            let Some(stream) = &connection.stream else { return };
            match recv(stream.as_raw_fd(), &mut self.scratch, MsgFlags::MSG_DONTWAIT) {
                Err(Errno::EAGAIN | Errno::EINTR) => return,
                Ok(0) | Err(_) => self.close(connection, "it was cut short"),
                Ok(count) => {
                    connection.unread.extend_from_slice(&self.scratch[..count]);
                    connection.heard = Instant::now();
                    self.deliver(connection);
                }
            }
        }
    }

    /// Forgets the connections that have ended, and closes those that are stalled or over a limit.
    fn make_room(&mut self, open: &mut Vec<SenderConnection>) {
        loop {
            open.retain(|connection| connection.stream.is_some());
            let bytes: usize = open.iter().map(|connection| connection.unread.len()).sum();
            let is_full = open.len() > MAX_OPEN || bytes > MAX_BUFFERED_BYTES.max(2 * self.max_message_bytes);
            match open.iter_mut().min_by_key(|connection| connection.heard) {
                Some(oldest) if is_full || oldest.heard.elapsed() > MAX_SILENCE => {
                    if is_full && let Some(total) = self.evictions.count(Instant::now()) {
                        tracing::warn!(
                            "--extension-socket is at its limit, so each new connection displaces an idle one, such as that of pid {} ({total} so far)",
                            oldest.pid
                        );
                    }
                    self.close(oldest, "its sender has stalled");
                }
                _ => return,
            }
        }
    }

    /// Waits until something happens, and reads the connections that are ready.
    fn read_ready(&mut self, listener: &UnixListener, open: &mut [SenderConnection]) {
        let streams = open.iter().filter_map(|connection| connection.stream.as_ref()).map(AsFd::as_fd);
        let mut watched: Vec<_> =
            streams.chain([listener.as_fd()]).map(|fd| PollFd::new(fd, PollFlags::POLLIN)).collect();
        // An interrupted wait means only that it is time to look.
        let _ = poll(&mut watched, 5000_u16);
        let ready: Vec<_> = watched.iter().map(|fd| fd.any().unwrap_or(true)).collect();
        for (connection, is_ready) in open.iter_mut().zip(ready) {
            if is_ready {
                self.read(connection);
            }
        }
    }

    /// Accepts and reads the connections that wait, and returns how many there were.
    fn accept_waiting(&mut self, listener: &UnixListener, open: &mut Vec<SenderConnection>) -> usize {
        let mut accepted = 0;
        for stream in listener.incoming().map_while(Result::ok).take(MAX_ACCEPTS_PER_PASS) {
            let pid = getsockopt(&stream, PeerCredentials).map_or(0, |peer| peer.pid());
            // A process has written one message before it connects for the next.
            for earlier in open.iter_mut().filter(|connection| connection.pid == pid) {
                self.read(earlier);
            }
            let connection =
                SenderConnection { stream: Some(stream), pid, unread: Vec::new(), heard: Instant::now() };
            self.read(open.push_mut(connection));
            self.make_room(open);
            accepted += 1;
        }
        accepted
    }

    fn run(mut self, listener: &UnixListener) -> ! {
        let mut open = Vec::new();
        loop {
            self.read_ready(listener, &mut open);
            self.make_room(&mut open);
            if self.accept_waiting(listener, &mut open) < MAX_ACCEPTS_PER_PASS {
                thread::sleep(BETWEEN_PASSES);
            }
        }
    }
}

/// Starts a thread that reads the socket until the agent exits.
pub fn listen(listener: UnixListener, inbox: Arc<Inbox>, max_message_bytes: usize) -> io::Result<()> {
    listener.set_nonblocking(true)?;
    let reader = SocketReader {
        inbox,
        max_message_bytes,
        scratch: vec![0; READ_BYTES],
        evictions: Throttle::default(),
    };
    thread::Builder::new().name("extension".into()).spawn(move || reader.run(&listener)).map(drop)
}
