//! How the limit on open files is divided among the listeners.

/// The limit on open files is divided into this many shares.
const TOTAL_SHARES: usize = 64;

/// One place in this many is kept for new connections, however many clients have authenticated.
pub const NEW_CONNECTION_RESERVE: usize = 8;

/// How many connections one listener may hold.
#[derive(Clone, Copy)]
pub struct Quota {
    /// The listener, as the log names it.
    pub(crate) name: &'static str,
    max_connections: usize,
    /// The shares of the limit on open files that it may use, which binds when that limit is low.
    /// All listeners together leave a quarter for collecting.
    shares: usize,
}

impl Quota {
    pub const SOCKET: Self = Self { name: "yagpcc.sock", max_connections: 1152, shares: 4 };
    pub const SOCKET_FILE: Self = Self { name: "--socket-file", max_connections: 1152, shares: 8 };
    pub const API: Self = Self { name: "--listen", max_connections: 1152, shares: 8 };
    pub const CONSOLE: Self = Self { name: "--http", max_connections: 512, shares: 2 };
    pub const PING: Self = Self { name: "--ping", max_connections: 128, shares: 1 };
    pub const UPSTREAM: Self = Self { name: "--upstream-listen", max_connections: 128, shares: 1 };
    /// Room for two connections from each host, and for some that are about to be found dead.
    pub const CLUSTER: Self = Self { name: "--cluster-listen", max_connections: 14_336, shares: 24 };

    /// How many connections the listener may hold under a limit on open files.
    pub(crate) fn capacity(self, max_open_files: usize) -> usize {
        self.max_connections.min(max_open_files / TOTAL_SHARES * self.shares).max(NEW_CONNECTION_RESERVE)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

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
