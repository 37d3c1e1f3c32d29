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

use super::{
    Inbox,
    frames::{self, Frame},
};

/// Of connections that have not ended. Past either limit, the one that has been silent longest is closed.
const MAX_OPEN: usize = 256;
const MAX_BUFFERED_BYTES: usize = 64 << 20;
const SILENT_AT_MOST: Duration = Duration::from_mins(1);

const READ_BYTES: usize = 256 << 10;
const ACCEPTS_PER_PASS: usize = 256;
/// Lets connections gather, and their senders finish, so that each does not cost a wake-up or two.
const BETWEEN_PASSES: Duration = Duration::from_millis(1);

struct Connection {
    /// `None` once it has ended.
    stream: Option<UnixStream>,
    pid: i32,
    unread: Vec<u8>,
    heard: Instant,
}

struct Reader {
    inbox: Arc<Inbox>,
    limit: usize,
    scratch: Vec<u8>,
    evictions: Throttle,
}

impl Reader {
    fn deliver(&self, connection: &mut Connection) {
        let mut taken = 0;
        loop {
            match frames::first(&connection.unread[taken..], self.limit) {
                Ok(Some((frame, size))) => {
                    taken += size;
                    match frame {
                        // The inbox counts what it does not take.
                        Frame::Event(request) => _ = self.inbox.offer(*request, connection.pid, None),
                        Frame::Skipped => self.inbox.skip(),
                    }
                }
                Ok(None) => return drop(connection.unread.drain(..taken)),
                Err(error) => return self.refuse(connection, &error.to_string()),
            }
        }
    }

    fn refuse(&self, connection: &mut Connection, why: &str) {
        if connection.stream.take().is_some() && !std::mem::take(&mut connection.unread).is_empty() {
            self.inbox.refuse(connection.pid, why);
        }
    }

    /// Twice, for a frame and the end after it, and no more, so that an endless sender holds up nobody.
    fn read(&mut self, connection: &mut Connection) {
        for _ in 0..2 {
            let Some(stream) = &connection.stream else { return };
            match recv(stream.as_raw_fd(), &mut self.scratch, MsgFlags::MSG_DONTWAIT) {
                Err(Errno::EAGAIN | Errno::EINTR) => return,
                Ok(0) | Err(_) => self.refuse(connection, "it was cut short"),
                Ok(count) => {
                    connection.unread.extend_from_slice(&self.scratch[..count]);
                    connection.heard = Instant::now();
                    self.deliver(connection);
                }
            }
        }
    }

    fn make_room(&mut self, open: &mut Vec<Connection>) {
        loop {
            open.retain(|it| it.stream.is_some());
            let bytes: usize = open.iter().map(|it| it.unread.len()).sum();
            let is_full = open.len() > MAX_OPEN || bytes > MAX_BUFFERED_BYTES.max(2 * self.limit);
            match open.iter_mut().min_by_key(|it| it.heard) {
                Some(oldest) if is_full || oldest.heard.elapsed() > SILENT_AT_MOST => {
                    if is_full && let Some(total) = self.evictions.count(Instant::now()) {
                        tracing::warn!(
                            "--extension-socket is at its limit, so each new connection displaces an idle one, such as that of pid {} ({total} so far)",
                            oldest.pid
                        );
                    }
                    self.refuse(oldest, "its sender has stalled");
                }
                _ => return,
            }
        }
    }

    fn run(mut self, listener: &UnixListener) -> ! {
        let mut open = Vec::<Connection>::new();
        loop {
            let streams = open.iter().filter_map(|it| it.stream.as_ref()).map(AsFd::as_fd);
            let mut watched: Vec<_> =
                streams.chain([listener.as_fd()]).map(|fd| PollFd::new(fd, PollFlags::POLLIN)).collect();
            // An interrupted wait means only that it is time to look.
            let _ = poll(&mut watched, 5000_u16);
            let ready: Vec<_> = watched.iter().map(|it| it.any().unwrap_or(true)).collect();
            open.iter_mut().zip(ready).filter(|(_, is_ready)| *is_ready).for_each(|(it, _)| self.read(it));
            self.make_room(&mut open);

            let mut accepted = 0;
            for stream in listener.incoming().map_while(Result::ok).take(ACCEPTS_PER_PASS) {
                let pid = getsockopt(&stream, PeerCredentials).map_or(0, |peer| peer.pid());
                // A process has written one message before it connects for the next.
                open.iter_mut().filter(|it| it.pid == pid).for_each(|earlier| self.read(earlier));
                self.read(open.push_mut(Connection {
                    stream: Some(stream),
                    pid,
                    unread: Vec::new(),
                    heard: Instant::now(),
                }));
                self.make_room(&mut open);
                accepted += 1;
            }
            if accepted < ACCEPTS_PER_PASS {
                thread::sleep(BETWEEN_PASSES);
            }
        }
    }
}

/// Reads until the agent exits. `limit` is the size of the largest message.
pub fn listen(listener: UnixListener, inbox: Arc<Inbox>, limit: usize) -> io::Result<()> {
    listener.set_nonblocking(true)?;
    let reader = Reader { inbox, limit, scratch: vec![0; READ_BYTES], evictions: Throttle::default() };
    thread::Builder::new().name("extension".into()).spawn(move || reader.run(&listener)).map(drop)
}
