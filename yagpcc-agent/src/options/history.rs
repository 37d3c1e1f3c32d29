//! Where history is stored, and for how long.

use std::{path::Path, time::Duration};

use anyhow::{Result, anyhow, bail, ensure};
use bytesize::ByteSize;
use clap::Args;
use yagpcc_history::{HistorySettings, Location};
use yagpcc_model::duration;
use yagpcc_pgconn::Dsn;

use super::{cluster::Role, parsers::is_off};

const DEFAULT_FILE_NAME: &str = "history.db";
const DEFAULT_MAX_FILE_SIZE: ByteSize = ByteSize::gib(1);
const DEFAULT_MAX_WAREHOUSE_SIZE: ByteSize = ByteSize::gib(100);
/// PostgreSQL's limit on the length of a name, in bytes.
const MAX_SCHEMA_LENGTH: usize = 63;

#[derive(Args)]
#[command(next_help_heading = "History")]
pub struct HistoryOptions {
    /// Where a master stores finished statements: a file's path, a postgres:// URL, or off [default: history.db in the state directory]
    #[arg(long, env = "YAGPCC_HISTORY", hide_env_values = true, value_name = "URL")]
    history: Option<String>,
    /// In a database, the schema for this cluster's tables
    #[arg(long, env = "YAGPCC_HISTORY_SCHEMA", default_value = "yagpcc", value_name = "NAME", value_parser = parse_schema)]
    history_schema: String,
    /// What is older is deleted: 12h, 30d or 6months, for example
    #[arg(long, env = "YAGPCC_HISTORY_RETENTION", default_value = "30d", value_name = "TIME", value_parser = parse_retention)]
    history_retention: Duration,
    /// Past this, the least valuable records are deleted [default: 1GiB in a file, 100GiB in a database]
    #[arg(long, env = "YAGPCC_HISTORY_MAX_SIZE", value_name = "SIZE")]
    history_max_size: Option<ByteSize>,
    /// Nothing is written to a file whose disk has less than this free [default: a twentieth of it, 1GiB at most]
    #[arg(long, env = "YAGPCC_HISTORY_MIN_FREE", value_name = "SIZE")]
    history_min_free: Option<ByteSize>,
    /// How often the sessions that are in use are stored; 0s for never
    #[arg(long, env = "YAGPCC_HISTORY_SESSIONS_EVERY", default_value = "1m", value_name = "TIME", value_parser = duration::parse)]
    history_sessions_every: Duration,
}

impl HistoryOptions {
    /// Validates the options and fills in their defaults. Only a master stores anything.
    pub fn settings(&self, role: Role, state_directory: &Path, hostname: &str) -> Result<HistorySettings> {
        let location = match role {
            Role::Master => self.location(state_directory)?,
            Role::Segment => Location::Off,
        };
        let is_warehouse = matches!(location, Location::Warehouse(..));
        let default_max_size = if is_warehouse { DEFAULT_MAX_WAREHOUSE_SIZE } else { DEFAULT_MAX_FILE_SIZE };
        let max_size = self.history_max_size.unwrap_or(default_max_size);
        // A size that lacks its unit would delete everything.
        ensure!(
            max_size >= ByteSize::mb(1),
            "--history-max-size is 1MB at least, with its unit; to store nothing, pass --history off"
        );
        Ok(HistorySettings {
            location,
            retention: self.history_retention,
            max_bytes: max_size.as_u64(),
            min_free_bytes: self.history_min_free.map(|size| size.as_u64()),
            snapshot_every: self.history_sessions_every,
            hostname: hostname.into(),
        })
    }

    fn location(&self, state_directory: &Path) -> Result<Location> {
        let Some(text) = self.history.as_deref().map(str::trim) else {
            return Ok(Location::File(state_directory.join(DEFAULT_FILE_NAME)));
        };
        if is_off(text) {
            Ok(Location::Off)
        } else if text.starts_with("postgres://") || text.starts_with("postgresql://") {
            let dsn = Dsn::for_warehouse(text, |name| std::env::var(name).ok())
                .map_err(|error| anyhow!("--history: {error}"))?;
            Ok(Location::Warehouse(Box::new(dsn), self.history_schema.clone()))
        } else if text.starts_with(['/', '.']) {
            file_location(text, state_directory)
        } else {
            // The text is not quoted, since it may be a mistyped URL with a password in it.
            bail!("--history is off, a postgres:// URL, or a path that starts with / or .")
        }
    }
}

/// Checks that a file can be made at this path. The state directory need not exist yet.
fn file_location(path: &str, state_directory: &Path) -> Result<Location> {
    let path = std::path::absolute(path)?;
    ensure!(!path.is_dir(), "--history {} is a directory; name a file in it", path.display());
    ensure!(
        path.parent().is_some_and(|parent| parent.is_dir() || parent == state_directory),
        "--history {} is in no directory that exists",
        path.display()
    );
    Ok(Location::File(path))
}

/// Parses a retention strictly, because `6m` or `6ms` written for six months would delete everything.
fn parse_retention(text: &str) -> Result<Duration, String> {
    let retention = duration::parse_long(text).map_err(|error| error.to_string())?;
    if retention < Duration::from_secs(1) {
        return Err(
            "it is 1s at least; write months in full, as in 6months, or to store nothing, pass --history off"
                .into(),
        );
    }
    Ok(retention)
}

/// Accepts only a name of plain characters, and folds it to lower case as the server would.
fn parse_schema(name: &str) -> Result<String, &'static str> {
    let is_plain = name.starts_with(|first: char| first.is_ascii_alphabetic())
        && name.chars().all(|character| character.is_ascii_alphanumeric() || character == '_');
    if !is_plain || name.len() > MAX_SCHEMA_LENGTH {
        return Err("it is a letter and then up to 62 letters, digits and _");
    }
    Ok(name.to_ascii_lowercase())
}
