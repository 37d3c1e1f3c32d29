//! Wiring of the archive files, which only a master writes.

use std::{io, path::Path, pin::Pin};

use anyhow::{Result, anyhow};
use yagpcc_store::SharedStore;
use yagpcc_upstream::archive::{ArchiveFiles, ArchiveRules, ArchiveSource, Rotating};

use super::api;
use crate::config::Config;

/// A future that has the archive's thread write what is left, and waits for that.
pub type CloseArchive = Pin<Box<dyn Future<Output = ()>>>;

/// Opens the files, if any is to be written.
pub fn open(config: &Config) -> Result<Option<ArchiveFiles>> {
    let options = &config.archive;
    if !config.is_master() || options.paths().next().is_none() {
        return Ok(None);
    }
    let create = |path: &Path| {
        Rotating::create(path.into(), options.archive_max_size.as_u64())
            .map_err(|error| anyhow!("cannot write the archive file {}: {error}", path.display()))
    };
    Ok(Some(ArchiveFiles {
        queries: options.archive_queries.as_deref().map(create).transpose()?,
        segments: options.archive_segments.as_deref().map(create).transpose()?,
        sessions: options.archive_sessions.as_deref().map(create).transpose()?,
        sessions_every: options.archive_sessions_every,
    }))
}

/// The rules for statements, unless only sessions are archived.
fn rules(config: &Config) -> Option<ArchiveRules> {
    let options = &config.archive;
    if options.archive_queries.is_none() && options.archive_segments.is_none() {
        return None;
    }
    Some(ArchiveRules {
        min_duration: options.archive_min_duration,
        window: options.archive_window,
        delay: options.archive_delay,
        shapes_per_user: options.archive_shapes_per_user,
    })
}

/// Subscribes to the store, and starts the thread that writes the files.
pub fn start(config: &Config, files: ArchiveFiles, store: &SharedStore) -> io::Result<CloseArchive> {
    let hidden_users = config.replies.hidden_users.clone();
    let source = ArchiveSource::new(store.clone(), rules(config), api::identity(config), hidden_users);
    Ok(Box::pin(files.start(source)?))
}
