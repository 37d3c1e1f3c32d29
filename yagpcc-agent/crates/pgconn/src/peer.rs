//! Who is at the other end of a connection on this host. Any user can listen on a free port, or make
//! a socket in `/tmp`, and then ask for the password in clear text.

use std::{
    io,
    net::{Ipv4Addr, Ipv6Addr, SocketAddr},
};

use procfs::net::{TcpNetEntry, TcpState};
use tokio::net::{TcpStream, UnixStream};

/// Accounts from here on are people's, and those below are services'.
const FIRST_ORDINARY_UID: u32 = 1000;

/// The server that a connection is meant for.
#[derive(Clone, Copy, Debug)]
pub struct Expected<'a> {
    /// The server's owner.
    pub uid: u32,
    /// The port that the server itself listens on.
    pub port: u16,
    /// Users who may answer in its place.
    pub others: &'a [u32],
}

fn is_same_address(a: SocketAddr, b: SocketAddr) -> bool {
    a.port() == b.port() && a.ip().to_canonical() == b.ip().to_canonical()
}

/// The owners of the listeners that a connection from `ours` to `theirs` may have reached.
fn listener_owners(entries: &[TcpNetEntry], ours: SocketAddr, theirs: SocketAddr) -> Vec<u32> {
    // The addresses are in the order that the kernel chooses a listener in.
    let ip = theirs.ip().to_canonical();
    let mut candidates = vec![ip];
    let is_on_this_host = ip.is_loopback() || ip == ours.ip().to_canonical();
    if is_on_this_host {
        if ip.is_ipv4() {
            candidates.push(Ipv4Addr::UNSPECIFIED.into());
        }
        candidates.push(Ipv6Addr::UNSPECIFIED.into());
    }
    for candidate in candidates {
        let address = SocketAddr::new(candidate, theirs.port());
        let listeners = entries
            .iter()
            .filter(|entry| entry.state == TcpState::Listen && is_same_address(entry.local_address, address));
        let owners: Vec<_> = listeners.map(|entry| entry.uid).collect();
        if !owners.is_empty() {
            return owners;
        }
    }
    Vec::new()
}

/// The owners of a connection's other end. The kernel lists a connection under its listener until it is accepted.
fn owners(entries: &[TcpNetEntry], ours: SocketAddr, theirs: SocketAddr) -> Vec<u32> {
    let mut owners = listener_owners(entries, ours, theirs);
    for entry in entries {
        if is_same_address(entry.local_address, theirs) && is_same_address(entry.remote_address, ours) {
            owners.push(entry.uid);
        }
    }
    owners
}

fn tcp_sockets() -> io::Result<Vec<TcpNetEntry>> {
    let mut entries = procfs::net::tcp().map_err(io::Error::other)?;
    // A kernel without IPv6 has no such list.
    entries.extend(procfs::net::tcp6().unwrap_or_default());
    Ok(entries)
}

impl Expected<'_> {
    /// Whether this user may answer on this port. Root forwards containers' ports, and a pooler has a
    /// service's account and a port of its own.
    fn allows(self, uid: u32, port: u16) -> bool {
        uid == self.uid
            || uid == 0
            || (uid < FIRST_ORDINARY_UID && port != self.port)
            || self.others.contains(&uid)
    }

    /// The user at the other end of a Unix socket, if nothing may be sent to that user.
    pub(super) fn untrusted_on_socket(self, stream: &UnixStream, port: u16) -> io::Result<Option<u32>> {
        let uid = stream.peer_cred()?.uid();
        Ok(if self.allows(uid, port) { None } else { Some(uid) })
    }

    /// The user at the other end of a TCP connection, if that is on this host and nothing may be sent to that user.
    pub(super) async fn untrusted_on_port(self, stream: &TcpStream) -> io::Result<Option<u32>> {
        let ours = stream.local_addr()?;
        let theirs = stream.peer_addr()?;
        let find_owners = move || tcp_sockets().map(|entries| owners(&entries, ours, theirs));
        let owners = tokio::task::spawn_blocking(find_owners).await??;
        Ok(owners.into_iter().find(|&uid| !self.allows(uid, theirs.port())))
    }
}

#[cfg(test)]
mod tests {
    use std::net::{TcpListener, TcpStream};

    use super::*;

    #[test]
    fn a_listener_on_every_address_is_found_before_it_accepts() {
        let listener = TcpListener::bind("0.0.0.0:0").unwrap();
        let stream = TcpStream::connect(("127.0.1.1", listener.local_addr().unwrap().port())).unwrap();
        let mut listeners = procfs::net::tcp().unwrap();
        listeners.retain(|entry| entry.state == TcpState::Listen);
        let found = owners(&listeners, stream.local_addr().unwrap(), stream.peer_addr().unwrap());
        assert_eq!(found, [nix::unistd::geteuid().as_raw()]);
    }
}
