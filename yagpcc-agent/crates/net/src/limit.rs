//! How many connections a listener holds, and which one is closed when another arrives.
//!
//! No newcomer is turned away, because nobody can tell yet whether it has a token. When a listener is
//! full, it closes a connection that has not authenticated. Those are grouped by who opened them and
//! by whether they have sent a request, and the largest group loses its least recently used one. So a
//! flood displaces itself, and not another user, another host, or a health checker beside it.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, HashMap},
    fmt,
    net::{IpAddr, SocketAddr},
    sync::{Arc, Weak},
    time::{Duration, Instant},
};

use nix::sys::resource::{Resource, getrlimit};
use parking_lot::Mutex;

use crate::Throttle;

/// A connection that has sent no whole request this long after it was accepted is closed.
pub const FIRST_REQUEST_WITHIN: Duration = Duration::from_secs(10);

/// The limit on open files is divided into this many shares.
const SHARES: usize = 64;

/// One place in this many is kept for newcomers, however many clients have authenticated.
const KEPT_FOR_NEWCOMERS: usize = 8;

/// How many connections one listener may hold.
#[derive(Clone, Copy)]
pub struct Quota {
    /// The listener, as the log names it.
    name: &'static str,
    connections: usize,
    /// Under a low limit on open files it gets only these shares. A quarter of all is left for collecting.
    shares: usize,
}

impl Quota {
    pub const SOCKET: Self = Self { name: "yagpcc.sock", connections: 1152, shares: 4 };
    pub const SOCKET_FILE: Self = Self { name: "--socket-file", connections: 1152, shares: 8 };
    pub const API: Self = Self { name: "--listen", connections: 1152, shares: 8 };
    pub const CONSOLE: Self = Self { name: "--http", connections: 512, shares: 2 };
    pub const PING: Self = Self { name: "--ping", connections: 128, shares: 1 };
    pub const UPSTREAM: Self = Self { name: "--upstream-listen", connections: 128, shares: 1 };
    /// Two for each host, and some that are about to be found dead.
    pub const CLUSTER: Self = Self { name: "--cluster-listen", connections: 14_336, shares: 24 };

    fn capacity(self, max_open_files: usize) -> usize {
        self.connections.min(max_open_files / SHARES * self.shares).max(KEPT_FOR_NEWCOMERS)
    }
}

/// The other end of a connection.
#[derive(Clone, Copy, Debug)]
pub enum Origin {
    /// On a Unix socket.
    Local {
        uid: u32,
        pid: i32,
    },
    Remote(SocketAddr),
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Local { uid, pid } => write!(f, "uid {uid} (pid {pid})"),
            Self::Remote(address) => address.fmt(f),
        }
    }
}

/// What a connection has shown of itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Standing {
    /// It has sent no whole request.
    Silent,
    /// It has sent one, such as a health check.
    Anonymous,
    /// It is never closed to make room.
    Authenticated,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Group {
    User(u32, Standing),
    Host(IpAddr, Standing),
}

/// A connection that can be closed from another task.
pub trait Close: Send + Sync {
    fn close(&self);
}

struct Entry {
    origin: Origin,
    standing: Standing,
    /// The table's clock at its last request, or when it was accepted.
    last_used: u64,
    connection: Weak<dyn Close>,
}

impl Entry {
    const fn group(&self) -> Group {
        match self.origin {
            Origin::Local { uid, .. } => Group::User(uid, self.standing),
            Origin::Remote(address) => Group::Host(address.ip(), self.standing),
        }
    }

    fn close(&self) {
        if let Some(connection) = self.connection.upgrade() {
            connection.close();
        }
    }
}

/// Names a connection among its listener's.
pub type ConnectionId = u64;

#[derive(Default)]
struct Table {
    /// Counts connections and requests, and so puts them in order.
    clock: u64,
    entries: HashMap<ConnectionId, Entry>,
    /// The connections that have not authenticated, by `last_used`. No group is empty.
    groups: HashMap<Group, BTreeMap<u64, ConnectionId>>,
    authenticated: usize,
    evictions: Throttle,
    timeouts: Throttle,
}

impl Table {
    fn tick(&mut self) -> u64 {
        self.clock += 1;
        self.clock
    }

    fn insert(&mut self, id: ConnectionId, entry: Entry) {
        if entry.standing == Standing::Authenticated {
            self.authenticated += 1;
        } else {
            self.groups.entry(entry.group()).or_default().insert(entry.last_used, id);
        }
        self.entries.insert(id, entry);
    }

    fn remove(&mut self, id: ConnectionId) -> Option<Entry> {
        let entry = self.entries.remove(&id)?;
        if entry.standing == Standing::Authenticated {
            self.authenticated -= 1;
        } else if let Some(members) = self.groups.get_mut(&entry.group()) {
            members.remove(&entry.last_used);
            if members.is_empty() {
                self.groups.remove(&entry.group());
            }
        }
        Some(entry)
    }

    /// Removes the least recently used connection of the largest group.
    fn evict(&mut self) -> Option<Entry> {
        let largest =
            self.groups.values().max_by_key(|members| (members.len(), Reverse(members.keys().next())))?;
        let id = *largest.values().next()?;
        self.remove(id)
    }
}

/// The open connections of one listener.
pub struct Limit {
    name: &'static str,
    capacity: usize,
    table: Mutex<Table>,
}

impl Limit {
    pub fn new(quota: Quota) -> Arc<Self> {
        let max_open_files = getrlimit(Resource::RLIMIT_NOFILE).map_or(0, |(soft, _)| soft);
        let capacity = quota.capacity(max_open_files.try_into().unwrap_or(usize::MAX));
        Arc::new(Self { name: quota.name, capacity, table: Mutex::default() })
    }

    /// Enters a new connection as silent, and closes another if there is no room for it.
    pub fn admit(&self, origin: Origin, connection: Weak<dyn Close>) -> ConnectionId {
        let mut table = self.table.lock();
        let evicted = if table.entries.len() < self.capacity { None } else { table.evict() };
        let id = table.tick();
        table.insert(id, Entry { origin, standing: Standing::Silent, last_used: id, connection });
        let Some(evicted) = evicted else { return id };
        let total = table.evictions.count(Instant::now());
        drop(table);

        evicted.close();
        if let Some(total) = total {
            tracing::warn!(
                "{} is at its limit of {} connections, so each new one displaces an idle one, such as that of {} ({total} so far)",
                self.name,
                self.capacity,
                evicted.origin
            );
        }
        id
    }

    /// Notes that a connection has been used, and raises its standing. An authenticated one that
    /// would take a newcomers' place stays anonymous: it is served, but can be closed to make room.
    pub fn raise(&self, id: ConnectionId, standing: Standing) {
        let mut table = self.table.lock();
        let Some(mut entry) = table.remove(id) else { return };
        let has_room = table.authenticated < self.capacity - self.capacity / KEPT_FOR_NEWCOMERS;
        let granted = if has_room { standing } else { Standing::Anonymous };
        entry.standing = entry.standing.max(granted);
        entry.last_used = table.tick();
        table.insert(id, entry);
    }

    /// Closes a connection whose time for a first request is up, unless it has sent one.
    pub fn close_if_silent(&self, id: ConnectionId) {
        let mut table = self.table.lock();
        if table.entries.get(&id).is_none_or(|entry| entry.standing != Standing::Silent) {
            return;
        }
        let Some(entry) = table.remove(id) else { return };
        let total = table.timeouts.count(Instant::now());
        drop(table);

        entry.close();
        if let Some(total) = total {
            tracing::info!(
                "{} closed a connection from {} that sent no request in {FIRST_REQUEST_WITHIN:?} ({total} so far)",
                self.name,
                entry.origin
            );
        }
    }

    /// Frees the place of a connection that has ended.
    pub fn release(&self, id: ConnectionId) {
        self.table.lock().remove(id);
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicBool, Ordering};

    use super::*;

    const CAPACITY: usize = 16;

    #[derive(Default)]
    struct Client(AtomicBool);

    impl Close for Client {
        fn close(&self) {
            self.0.store(true, Ordering::Relaxed);
        }
    }

    fn limit() -> Limit {
        Limit { name: "test", capacity: CAPACITY, table: Mutex::default() }
    }

    fn connect(limit: &Limit, uid: u32, standing: Standing) -> (ConnectionId, Arc<Client>) {
        let client = Arc::new(Client::default());
        let id = limit.admit(Origin::Local { uid, pid: 1 }, Arc::<Client>::downgrade(&client));
        if standing != Standing::Silent {
            limit.raise(id, standing);
        }
        (id, client)
    }

    fn is_open((_, client): &(ConnectionId, Arc<Client>)) -> bool {
        !client.0.load(Ordering::Relaxed)
    }

    #[test]
    fn a_flood_displaces_only_itself() {
        for flooding in [Standing::Silent, Standing::Anonymous] {
            let limit = limit();
            let unlike = if flooding == Standing::Silent { Standing::Anonymous } else { Standing::Silent };
            let others = [
                connect(&limit, 1, Standing::Authenticated),
                connect(&limit, 1, unlike),
                connect(&limit, 2, flooding),
            ];
            let flood: Vec<_> = (0..100).map(|_| connect(&limit, 1, flooding)).collect();
            assert!(others.iter().all(is_open));
            let (closed, open) = flood.split_at(100 - (CAPACITY - others.len()));
            assert!(!closed.iter().any(is_open) && open.iter().all(is_open));
        }
    }

    #[test]
    fn a_connection_in_use_outlasts_idle_ones_like_it() {
        let limit = limit();
        let scraper = connect(&limit, 1, Standing::Anonymous);
        for _ in 0..100 {
            connect(&limit, 1, Standing::Anonymous);
            limit.raise(scraper.0, Standing::Anonymous);
        }
        assert!(is_open(&scraper));
    }

    #[test]
    fn authenticated_clients_leave_room_for_newcomers() {
        let limit = limit();
        let clients: Vec<_> = (0..100).map(|_| connect(&limit, 1, Standing::Authenticated)).collect();
        // A later request that needs no token does not lower a standing.
        limit.raise(clients[0].0, Standing::Anonymous);
        let root = connect(&limit, 0, Standing::Authenticated);
        assert!(is_open(&root) && clients[..14].iter().all(is_open));
        assert_eq!(clients.iter().filter(|client| is_open(client)).count(), CAPACITY - 1);

        for (id, _) in clients.iter().chain([&root]) {
            limit.release(*id);
        }
        let table = limit.table.lock();
        assert_eq!((table.entries.len(), table.groups.len(), table.authenticated), (0, 0, 0));
    }

    #[test]
    fn only_a_silent_connection_times_out() {
        let limit = limit();
        let clients = [Standing::Silent, Standing::Anonymous, Standing::Authenticated]
            .map(|standing| connect(&limit, 1, standing));
        for (id, _) in &clients {
            limit.close_if_silent(*id);
        }
        assert_eq!(clients.each_ref().map(is_open), [false, true, true]);
    }

    #[test]
    fn all_listeners_together_leave_a_quarter_of_the_open_files() {
        let all = [
            Quota::SOCKET,
            Quota::SOCKET_FILE,
            Quota::API,
            Quota::CONSOLE,
            Quota::PING,
            Quota::UPSTREAM,
            Quota::CLUSTER,
        ];
        for max_open_files in [1024, 4096, 65_536] {
            let total: usize = all.iter().map(|quota| quota.capacity(max_open_files)).sum();
            assert!(total <= max_open_files / 4 * 3, "{total} of {max_open_files}");
        }
    }
}
