//! The flags of the archive files.

use std::{path::PathBuf, time::Duration};

use anyhow::{Result, anyhow};
use bytesize::ByteSize;
use clap::Args;
use yagpcc_model::duration;
use yagpcc_store::ArchiveRules;
use yagpcc_upstream::archive::{Files, Rotating};

#[derive(Args)]
#[command(next_help_heading = "Archive files, in upstream's shape")]
#[expect(clippy::struct_field_names, reason = "they are the flags' names")]
pub struct ArchiveOptions {
    /// On a master, append a line of JSON here for each long or failed statement, and each sum of short ones
    #[arg(long, env = "YAGPCC_ARCHIVE_QUERIES", value_name = "FILE")]
    archive_queries: Option<PathBuf>,
    /// The same for each segment of a long or failed statement
    #[arg(long, env = "YAGPCC_ARCHIVE_SEGMENTS", value_name = "FILE")]
    archive_segments: Option<PathBuf>,
    /// The same for each session, at intervals
    #[arg(long, env = "YAGPCC_ARCHIVE_SESSIONS", value_name = "FILE")]
    archive_sessions: Option<PathBuf>,
    /// That interval
    #[arg(long, env = "YAGPCC_ARCHIVE_SESSIONS_EVERY", default_value = "1m", value_name = "TIME", value_parser = interval)]
    archive_sessions_every: Duration,
    /// A file past this is renamed to end in .1, which replaces the one before
    #[arg(long, env = "YAGPCC_ARCHIVE_MAX_SIZE", default_value = "400MiB", value_name = "SIZE")]
    archive_max_size: ByteSize,
    /// Statements that succeed faster than this are summed
    #[arg(long, env = "YAGPCC_ARCHIVE_MIN_DURATION", default_value = "10m", value_name = "TIME", value_parser = duration::parse)]
    archive_min_duration: Duration,
    /// The time that each sum covers
    #[arg(long, env = "YAGPCC_ARCHIVE_WINDOW", default_value = "10m", value_name = "TIME", value_parser = interval)]
    archive_window: Duration,
    /// Past this many sums for one user, database and window, the rest share one
    #[arg(long, env = "YAGPCC_ARCHIVE_SHAPES_PER_USER", default_value_t = 2000, value_name = "COUNT")]
    archive_shapes_per_user: usize,
    /// How long a statement waits for its segments' reports before it is written
    #[arg(long, env = "YAGPCC_ARCHIVE_DELAY", default_value = "10s", value_name = "TIME", value_parser = duration::parse)]
    archive_delay: Duration,
}

fn interval(text: &str) -> Result<Duration, String> {
    let time = duration::parse(text).map_err(|error| error.to_string())?;
    Some(time).filter(|time| time.as_secs() > 0).ok_or_else(|| "it is 1s at least".into())
}

impl ArchiveOptions {
    pub fn paths(&self) -> impl Iterator<Item = &PathBuf> {
        [&self.archive_queries, &self.archive_segments, &self.archive_sessions].into_iter().flatten()
    }

    /// `None` if no statements are archived.
    pub fn rules(&self) -> Option<ArchiveRules> {
        self.archive_queries.as_ref().or(self.archive_segments.as_ref()).map(|_| ArchiveRules {
            min_duration: self.archive_min_duration,
            window: self.archive_window,
            delay: self.archive_delay,
            shapes_per_user: self.archive_shapes_per_user,
        })
    }

    pub fn open(&self) -> Result<Option<Files>> {
        let open = |path: &Option<PathBuf>| {
            let create = |path: &PathBuf| {
                Rotating::create(path.clone(), self.archive_max_size.as_u64())
                    .map_err(|error| anyhow!("cannot write the archive file {}: {error}", path.display()))
            };
            path.as_ref().map(create).transpose()
        };
        let files = Files {
            queries: open(&self.archive_queries)?,
            segments: open(&self.archive_segments)?,
            sessions: open(&self.archive_sessions)?,
            sessions_every: self.archive_sessions_every,
        };
        Ok(self.paths().next().map(|_| files))
    }
}
