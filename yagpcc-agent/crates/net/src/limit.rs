//! A listener's open connections, and which one is closed when another arrives.
//!
//! No new connection is turned away, because nobody can tell yet whether it has a token. When a listener is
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

use crate::{
    quota::{NEW_CONNECTION_RESERVE, Quota},
    throttle::Throttle,
};

/// A connection that has sent no whole request this long after it was accepted is closed.
pub const FIRST_REQUEST_TIMEOUT: Duration = Duration::from_secs(10);

/// The other end of a connection.
#[derive(Clone, Copy, Debug)]
pub enum Origin {
    /// A process on a Unix socket.
    Local { uid: u32, pid: i32 },
    /// A TCP client.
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
pub enum TrustLevel {
    /// It has sent no whole request.
    Silent,
    /// It has sent a request without authenticating, such as a health check.
    Anonymous,
    /// It has proved who it is, and is never closed to make room.
    Authenticated,
}

/// Connections with one origin and one trust level, which displace each other first.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum EvictionGroup {
    User(u32, TrustLevel),
    Host(IpAddr, TrustLevel),
}

/// A connection that can be closed from another task.
pub trait Close: Send + Sync {
    fn close(&self);
}

/// What a limiter knows of one connection.
struct OpenConnection {
    origin: Origin,
    trust: TrustLevel,
    /// The table's clock at its last request, or when it was accepted.
    last_used: u64,
    connection: Weak<dyn Close>,
}

impl OpenConnection {
    const fn group(&self) -> EvictionGroup {
        match self.origin {
            Origin::Local { uid, .. } => EvictionGroup::User(uid, self.trust),
            Origin::Remote(address) => EvictionGroup::Host(address.ip(), self.trust),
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

/// A listener's connections, indexed for eviction.
#[derive(Default)]
struct ConnectionTable {
    /// Counts connections and requests, and so puts them in order.
    clock: u64,
    entries: HashMap<ConnectionId, OpenConnection>,
    /// The connections that have not authenticated, by `last_used`. No group is empty.
    groups: HashMap<EvictionGroup, BTreeMap<u64, ConnectionId>>,
    /// How many of the connections have authenticated.
    authenticated: usize,
    evictions: Throttle,
    timeouts: Throttle,
}

impl ConnectionTable {
    /// Advances the clock, and returns its new value.
    fn tick(&mut self) -> u64 {
        self.clock += 1;
        self.clock
    }

    fn insert(&mut self, id: ConnectionId, entry: OpenConnection) {
        if entry.trust == TrustLevel::Authenticated {
            self.authenticated += 1;
        } else {
            self.groups.entry(entry.group()).or_default().insert(entry.last_used, id);
        }
        self.entries.insert(id, entry);
    }

    fn remove(&mut self, id: ConnectionId) -> Option<OpenConnection> {
        let entry = self.entries.remove(&id)?;
        if entry.trust == TrustLevel::Authenticated {
            self.authenticated -= 1;
        } else if let Some(members) = self.groups.get_mut(&entry.group()) {
            members.remove(&entry.last_used);
            if members.is_empty() {
                self.groups.remove(&entry.group());
            }
        }
        Some(entry)
    }

    /// Removes the least recently used connection of the largest group. Of equal groups, the one with the
    /// oldest connection loses it.
    fn evict(&mut self) -> Option<OpenConnection> {
        let largest =
            self.groups.values().max_by_key(|members| (members.len(), Reverse(members.keys().next())))?;
        let id = *largest.values().next()?;
        self.remove(id)
    }
}

/// Keeps one listener's open connections within its quota.
pub struct ConnectionLimiter {
    name: &'static str,
    capacity: usize,
    table: Mutex<ConnectionTable>,
}

impl ConnectionLimiter {
    /// A limiter whose capacity is what the quota allows under the current limit on open files.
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
        table.insert(id, OpenConnection { origin, trust: TrustLevel::Silent, last_used: id, connection });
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

    /// Notes that a connection has been used, and raises its trust level. An authenticated one that
    /// would take a place reserved for new ones stays anonymous: it is served, but can be closed to
    /// make room.
    pub fn raise_trust(&self, id: ConnectionId, trust: TrustLevel) {
        let mut table = self.table.lock();
        let Some(mut entry) = table.remove(id) else { return };
        let has_room = table.authenticated < self.capacity - self.capacity / NEW_CONNECTION_RESERVE;
        let granted = if has_room { trust } else { TrustLevel::Anonymous };
        entry.trust = entry.trust.max(granted);
        entry.last_used = table.tick();
        table.insert(id, entry);
    }

    /// Closes a connection whose time for a first request is up, unless it has sent one.
    pub fn close_if_silent(&self, id: ConnectionId) {
        let mut table = self.table.lock();
        if table.entries.get(&id).is_none_or(|entry| entry.trust != TrustLevel::Silent) {
            return;
        }
        let Some(entry) = table.remove(id) else { return };
        let total = table.timeouts.count(Instant::now());
        drop(table);

        entry.close();
        if let Some(total) = total {
            tracing::info!(
                "{} closed a connection from {} that sent no request in {FIRST_REQUEST_TIMEOUT:?} ({total} so far)",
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
    struct FakeConnection(AtomicBool);

    impl Close for FakeConnection {
        fn close(&self) {
            self.0.store(true, Ordering::Relaxed);
        }
    }

    fn limit() -> ConnectionLimiter {
        ConnectionLimiter { name: "test", capacity: CAPACITY, table: Mutex::default() }
    }

    fn connect(
        limit: &ConnectionLimiter,
        uid: u32,
        trust: TrustLevel,
    ) -> (ConnectionId, Arc<FakeConnection>) {
        let client = Arc::new(FakeConnection::default());
        let id = limit.admit(Origin::Local { uid, pid: 1 }, Arc::<FakeConnection>::downgrade(&client));
        if trust != TrustLevel::Silent {
            limit.raise_trust(id, trust);
        }
        (id, client)
    }

    fn is_open((_, client): &(ConnectionId, Arc<FakeConnection>)) -> bool {
        !client.0.load(Ordering::Relaxed)
    }

    #[test]
    fn a_flood_displaces_only_itself() {
        for flooding in [TrustLevel::Silent, TrustLevel::Anonymous] {
            let limit = limit();
            let unlike =
                if flooding == TrustLevel::Silent { TrustLevel::Anonymous } else { TrustLevel::Silent };
            let others = [
                connect(&limit, 1, TrustLevel::Authenticated),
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
        let scraper = connect(&limit, 1, TrustLevel::Anonymous);
        for _ in 0..100 {
            connect(&limit, 1, TrustLevel::Anonymous);
            limit.raise_trust(scraper.0, TrustLevel::Anonymous);
        }
        assert!(is_open(&scraper));
    }

    #[test]
    fn authenticated_clients_leave_room_for_new_connections() {
        let limit = limit();
        let clients: Vec<_> = (0..100).map(|_| connect(&limit, 1, TrustLevel::Authenticated)).collect();
        // A later request that needs no token does not lower a trust level.
        limit.raise_trust(clients[0].0, TrustLevel::Anonymous);
        let root = connect(&limit, 0, TrustLevel::Authenticated);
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
        let clients = [TrustLevel::Silent, TrustLevel::Anonymous, TrustLevel::Authenticated]
            .map(|trust| connect(&limit, 1, trust));
        for (id, _) in &clients {
            limit.close_if_silent(*id);
        }
        assert_eq!(clients.each_ref().map(is_open), [false, true, true]);
    }
}
