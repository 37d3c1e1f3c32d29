//! Who is at the other end of a connection on this host. Any user can listen on a free port, or make
//! a socket in `/tmp`, and then ask for the password in clear text.

use std::{
    io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
};

use procfs::net::{TcpNetEntry, TcpState};
use tokio::net::{TcpStream, UnixStream};

/// Accounts from here on are people's, and those below are services'.
const FIRST_ORDINARY_UID: u32 = 1000;

/// The server that a connection is meant for.
#[derive(Clone, Copy, Debug)]
pub struct Expected<'a> {
    pub uid: u32,
    pub port: u16,
    /// Users who may answer in its place.
    pub others: &'a [u32],
}

/// The owners of the other end. The kernel lists a connection under its listener until it is accepted.
fn owners(entries: &[TcpNetEntry], ours: SocketAddr, theirs: SocketAddr) -> Vec<u32> {
    let is_at = |listed: SocketAddr, wanted: SocketAddr| {
        listed.port() == wanted.port() && listed.ip().to_canonical() == wanted.ip().to_canonical()
    };
    let listening_at = |ip: IpAddr| {
        let is_it = |it: &&TcpNetEntry| {
            it.state == TcpState::Listen && is_at(it.local_address, (ip, theirs.port()).into())
        };
        Some(entries.iter().filter(is_it).map(|it| it.uid).collect::<Vec<_>>())
            .filter(|uids| !uids.is_empty())
    };
    // In the order that the kernel chooses a listener in.
    let ip = theirs.ip().to_canonical();
    let wildcards = [Ipv4Addr::UNSPECIFIED.into(), Ipv6Addr::UNSPECIFIED.into()].into_iter();
    let wildcards = wildcards.filter(|any: &IpAddr| {
        (ip.is_loopback() || ip == ours.ip().to_canonical()) && (ip.is_ipv4() || any.is_ipv6())
    });
    let mut owners = [ip].into_iter().chain(wildcards).find_map(listening_at).unwrap_or_default();
    let accepted =
        entries.iter().filter(|it| is_at(it.local_address, theirs) && is_at(it.remote_address, ours));
    owners.extend(accepted.map(|it| it.uid));
    owners
}

impl Expected<'_> {
    /// Root forwards containers' ports, and a pooler has a service's account.
    fn allows(self, uid: u32, port: u16) -> bool {
        uid == self.uid
            || uid == 0
            || (uid < FIRST_ORDINARY_UID && port != self.port)
            || self.others.contains(&uid)
    }

    /// The user at the other end, if that one must not be talked to.
    pub(super) fn stranger_on_socket(self, stream: &UnixStream, port: u16) -> io::Result<Option<u32>> {
        Ok(Some(stream.peer_cred()?.uid()).filter(|&uid| !self.allows(uid, port)))
    }

    /// The same for TCP.
    pub(super) async fn stranger_on_port(self, stream: &TcpStream) -> io::Result<Option<u32>> {
        let (ours, theirs) = (stream.local_addr()?, stream.peer_addr()?);
        let list = move || {
            // A kernel without IPv6 has no such list.
            let entries =
                [procfs::net::tcp().map_err(io::Error::other)?, procfs::net::tcp6().unwrap_or_default()];
            io::Result::Ok(owners(&entries.concat(), ours, theirs))
        };
        Ok(tokio::task::spawn_blocking(list)
            .await??
            .into_iter()
            .find(|&uid| !self.allows(uid, theirs.port())))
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
        listeners.retain(|it| it.state == TcpState::Listen);
        let found = owners(&listeners, stream.local_addr().unwrap(), stream.peer_addr().unwrap());
        assert_eq!(found, [nix::unistd::geteuid().as_raw()]);
    }
}
