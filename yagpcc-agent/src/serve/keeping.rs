//! The flags that say where history goes, and for how long.

use std::{path::Path, time::Duration};

use anyhow::{Result, bail, ensure};
use bytesize::ByteSize;
use clap::Args;
use yagpcc_history::{HistorySettings, Location};
use yagpcc_model::duration;
use yagpcc_pgconn::Dsn;

const FILE_NAME: &str = "history.db";
const MAX_FILE: ByteSize = ByteSize::gib(1);
const MAX_WAREHOUSE: ByteSize = ByteSize::gib(100);

#[derive(Args)]
#[command(next_help_heading = "History")]
pub struct HistoryOptions {
    /// Where a master stores finished statements: a file's path, a postgres:// URL, or off [default: history.db in the state directory]
    #[arg(long, env = "YAGPCC_HISTORY", hide_env_values = true, value_name = "URL")]
    history: Option<String>,
    /// In a database, the schema for this cluster's tables
    #[arg(long, env = "YAGPCC_HISTORY_SCHEMA", default_value = "yagpcc", value_name = "NAME", value_parser = schema)]
    history_schema: String,
    /// What is older is deleted: 12h, 30d or 6months, for example
    #[arg(long, env = "YAGPCC_HISTORY_RETENTION", default_value = "30d", value_name = "TIME", value_parser = retention)]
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

/// A slip here would delete everything, as `6m` or `6ms` for six months would.
fn retention(text: &str) -> Result<Duration, String> {
    let retention = duration::parse_long(text).map_err(|error| error.to_string())?;
    if retention < Duration::from_secs(1) {
        return Err(
            "it is 1s at least; write months in full, as in 6months, or to store nothing, pass --history off"
                .into(),
        );
    }
    Ok(retention)
}

fn schema(name: &str) -> Result<String, &'static str> {
    let is_plain = name.starts_with(|c: char| c.is_ascii_alphabetic())
        && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
    (is_plain && name.len() < 64)
        .then(|| name.to_ascii_lowercase())
        .ok_or("it is a letter and then up to 62 letters, digits and _")
}

impl HistoryOptions {
    fn location(&self, state: &Path) -> Result<Location> {
        Ok(match self.history.as_deref().map(str::trim) {
            None => Location::File(state.join(FILE_NAME)),
            Some(off) if off.eq_ignore_ascii_case("off") => Location::Off,
            Some(url) if url.starts_with("postgres://") || url.starts_with("postgresql://") => {
                let dsn = Dsn::for_warehouse(url, |name| std::env::var(name).ok())
                    .map_err(|why| anyhow::anyhow!("--history: {why}"))?;
                Location::Warehouse(Box::new(dsn), self.history_schema.clone())
            }
            Some(path) if path.starts_with(['/', '.']) => {
                let path = std::path::absolute(path)?;
                ensure!(!path.is_dir(), "--history {} is a directory; name a file in it", path.display());
                ensure!(
                    path.parent().is_some_and(|it| it.is_dir() || it == state),
                    "--history {} is in no directory that exists",
                    path.display()
                );
                Location::File(path)
            }
            // It may be a mistyped URL, with a password in it.
            Some(_) => bail!("--history is off, a postgres:// URL, or a path that starts with / or ."),
        })
    }

    /// Only a master has anything to store.
    pub fn settings(&self, is_master: bool, state: &Path, hostname: &str) -> Result<HistorySettings> {
        let location = if is_master { self.location(state)? } else { Location::Off };
        let usual = if matches!(location, Location::Warehouse(..)) { MAX_WAREHOUSE } else { MAX_FILE };
        let max_size = self.history_max_size.unwrap_or(usual);
        // A slip here would delete everything.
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
}
