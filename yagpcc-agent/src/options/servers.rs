//! Which servers are watched, and how the agent reaches them. `serve` and `doctor` share these options.

use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use clap::{Args, builder::BoolishValueParser};
use nix::unistd::User;
use yagpcc_collector::{Bounds, CollectorSettings, RequestedLevel};
use yagpcc_pgconn::Dsn;
use yagpcc_target::{Admission, Layouts};

#[derive(Args)]
pub struct ServerOptions {
    /// Connection for sessions, locks and actions, as a libpq URL or key=value pairs [default: the PG* variables, or else the server's socket as its owner]
    #[arg(long, env = "YAGPCC_DSN", hide_env_values = true, value_name = "URL")]
    dsn: Option<String>,
    /// Watch only the server with this data directory; repeatable [default: every server of a --server-user]
    #[arg(long = "data-dir", env = "YAGPCC_DATA_DIR", value_name = "DIR")]
    data_directories: Vec<PathBuf>,
    /// Whose servers are watched, as names or uids separated by commas [default: postgres, gpadmin, whoever starts the agent, and the sole owner of the servers that ran at its first start]
    #[arg(long, env = "YAGPCC_SERVER_USER", value_delimiter = ',', value_name = "USERS")]
    server_user: Vec<String>,
    /// How many of the servers' processes eBPF follows at once; further ones are polled
    #[arg(long, env = "YAGPCC_MAX_PROCESSES", default_value_t = yagpcc_common::Process::CAPACITY, value_name = "N", value_parser = clap::value_parser!(u32).range(16..=1 << 20))]
    max_processes: u32,
    /// Struct layout of a server that is not built in, from `yagpcc layout --output`; repeatable
    #[arg(long = "layout", env = "YAGPCC_LAYOUT", value_name = "FILE")]
    layouts: Vec<PathBuf>,
    /// Use only what Linux 5.8 has, whatever this kernel offers
    #[arg(long, env = "YAGPCC_PORTABLE_PROBES", value_parser = BoolishValueParser::new())]
    portable_probes: bool,
    /// On Greenplum, count interconnect packets from system calls, even where the server's own counters can be found
    #[arg(long, env = "YAGPCC_COUNT_PACKETS", value_parser = BoolishValueParser::new())]
    count_packets: bool,
}

/// What a command may do with the state directory's list of the owners trusted at the first start.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum FirstOwners {
    /// Read the list, and write it if this is the first start.
    Record,
    ReadOnly,
}

impl ServerOptions {
    /// The connection that `--dsn` and the `PG*` variables describe, if they describe one.
    pub fn dsn(&self) -> Result<Option<Dsn>> {
        let mut dsn = Dsn::new(self.dsn.as_deref(), |name| std::env::var(name).ok())?;
        if let Some(dsn) = &mut dsn {
            dsn.trusted = self.server_user.iter().filter_map(|user| uid_of(user.trim())).collect();
        }
        Ok(dsn)
    }

    /// The settings of a collector that watches these servers and keeps no state.
    pub fn collector_settings(
        &self,
        level: RequestedLevel,
        state_directory: &Path,
    ) -> Result<CollectorSettings> {
        // The loss of one disk must not leave the servers on the others unwatched.
        if let Some(first) = self.data_directories.first()
            && self.data_directories.iter().all(|path| matches!(path.try_exists(), Ok(false)))
        {
            bail!(
                "--data-dir {} does not exist; `show data_directory` in psql prints the right one",
                first.display()
            );
        }
        let layouts = Layouts::load(&self.layouts)?.with_saved_in(state_directory);
        Ok(CollectorSettings {
            portable: self.portable_probes,
            count_packets: self.count_packets,
            ..CollectorSettings::new(level, self.data_directories.clone(), layouts)
        })
    }

    /// Whose servers the collector may watch, and how many processes it may follow.
    ///
    /// The owners trusted at the first start count too, unless the options say which servers to watch.
    pub fn bounds(&self, state_directory: &Path, first_owners: FirstOwners) -> Result<Bounds> {
        let mut admission = Admission::new(self.data_directories.clone(), &self.server_user);
        let are_users_named = !self.server_user.is_empty();
        let may_record = first_owners == FirstOwners::Record;
        admission.add_first_owners(state_directory, are_users_named, may_record)?;
        Ok(Bounds { owners: admission.users, max_processes: self.max_processes })
    }
}

/// The uid of a user who is given by number or by name.
fn uid_of(user: &str) -> Option<u32> {
    if let Ok(uid) = user.parse() {
        return Some(uid);
    }
    let account = User::from_name(user).ok()??;
    Some(account.uid.as_raw())
}
