//! Which archive files are written, and what goes into them.

use std::{
    collections::BTreeSet,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Result, ensure};
use bytesize::ByteSize;
use clap::Args;
use yagpcc_model::duration;

#[derive(Args)]
#[command(next_help_heading = "Archive files, in upstream's shape")]
#[expect(clippy::struct_field_names, reason = "they are the flags' names")]
pub struct ArchiveOptions {
    /// On a master, append a line of JSON here for each long or failed statement, and each sum of short ones
    #[arg(long, env = "YAGPCC_ARCHIVE_QUERIES", value_name = "FILE")]
    pub archive_queries: Option<PathBuf>,
    /// The same for each segment of a long or failed statement
    #[arg(long, env = "YAGPCC_ARCHIVE_SEGMENTS", value_name = "FILE")]
    pub archive_segments: Option<PathBuf>,
    /// The same for each session, at intervals
    #[arg(long, env = "YAGPCC_ARCHIVE_SESSIONS", value_name = "FILE")]
    pub archive_sessions: Option<PathBuf>,
    /// That interval
    #[arg(long, env = "YAGPCC_ARCHIVE_SESSIONS_EVERY", default_value = "1m", value_name = "TIME", value_parser = parse_interval)]
    pub archive_sessions_every: Duration,
    /// A file past this is renamed to end in .1, which replaces the one before
    #[arg(long, env = "YAGPCC_ARCHIVE_MAX_SIZE", default_value = "400MiB", value_name = "SIZE")]
    pub archive_max_size: ByteSize,
    /// Statements that succeed faster than this are summed
    #[arg(long, env = "YAGPCC_ARCHIVE_MIN_DURATION", default_value = "10m", value_name = "TIME", value_parser = duration::parse)]
    pub archive_min_duration: Duration,
    /// The time that each sum covers
    #[arg(long, env = "YAGPCC_ARCHIVE_WINDOW", default_value = "10m", value_name = "TIME", value_parser = parse_interval)]
    pub archive_window: Duration,
    /// Past this many sums for one user, database and window, the rest share one
    #[arg(long, env = "YAGPCC_ARCHIVE_SHAPES_PER_USER", default_value_t = 2000, value_name = "COUNT")]
    pub archive_shapes_per_user: usize,
    /// How long a statement waits for its segments' reports before it is written
    #[arg(long, env = "YAGPCC_ARCHIVE_DELAY", default_value = "10s", value_name = "TIME", value_parser = duration::parse)]
    pub archive_delay: Duration,
}

impl ArchiveOptions {
    /// The files that are to be written.
    pub fn paths(&self) -> impl Iterator<Item = &PathBuf> {
        [&self.archive_queries, &self.archive_segments, &self.archive_sessions].into_iter().flatten()
    }

    /// Checks that the files differ, and that each can be made. The state directory need not exist yet.
    pub fn validate(&self, state_directory: &Path) -> Result<()> {
        let mut seen = BTreeSet::new();
        for path in self.paths() {
            let path = std::path::absolute(path)?;
            ensure!(
                path.parent().is_some_and(|parent| parent.is_dir() || parent == state_directory),
                "the archive file {} is in no directory that exists",
                path.display()
            );
            ensure!(seen.insert(path.clone()), "{} is named for two archive files", path.display());
        }
        Ok(())
    }
}

fn parse_interval(text: &str) -> Result<Duration, String> {
    let interval = duration::parse(text).map_err(|error| error.to_string())?;
    if interval < Duration::from_secs(1) {
        return Err("it is 1s at least".into());
    }
    Ok(interval)
}
