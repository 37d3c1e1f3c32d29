//! Where an agent keeps its state, and where clients look for its socket.

use std::path::PathBuf;

use clap::Args;

/// The name of the agent's API socket in its state directory.
pub const SOCKET_NAME: &str = "yagpcc.sock";
/// The default state directory of root.
pub const SYSTEM_STATE_DIRECTORY: &str = "/var/lib/yagpcc";

#[derive(Args, Clone)]
pub struct StateDirectory {
    /// Holds the agent's socket, tokens and lock [default: /var/lib/yagpcc, or ~/.local/state/yagpcc without root]
    #[arg(long, global = true, env = "YAGPCC_STATE_DIR", value_name = "DIR")]
    state_dir: Option<PathBuf>,
}

impl StateDirectory {
    /// Where an agent run by this user keeps its state.
    pub fn own(&self) -> PathBuf {
        if let Some(directory) = &self.state_dir {
            return directory.clone();
        }
        user_state_directory().unwrap_or_else(|| SYSTEM_STATE_DIRECTORY.into())
    }

    /// The socket of this user's agent, or else of the system's.
    pub fn socket(&self) -> PathBuf {
        let own = self.own().join(SOCKET_NAME);
        if self.state_dir.is_some() || own.exists() {
            own
        } else {
            PathBuf::from(SYSTEM_STATE_DIRECTORY).join(SOCKET_NAME)
        }
    }
}

/// The default state directory of a user other than root. `None` for root, and for a user without a home.
fn user_state_directory() -> Option<PathBuf> {
    if nix::unistd::geteuid().is_root() {
        return None;
    }
    let base = match std::env::var_os("XDG_STATE_HOME") {
        Some(base) => PathBuf::from(base),
        None => std::env::home_dir()?.join(".local/state"),
    };
    Some(base.join("yagpcc"))
}
