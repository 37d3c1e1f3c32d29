//! Wiring of the archive files, which only a master writes.

use std::{io, path::Path, pin::Pin, sync::Arc};

use anyhow::{Result, anyhow};
use yagpcc_api::Api;
use yagpcc_store::{Archive, ArchiveRules};
use yagpcc_upstream::archive::{Files, Rotating};

use crate::config::Config;

/// A future that has the archive's thread write what is left, and waits for that.
pub type CloseArchive = Pin<Box<dyn Future<Output = ()>>>;

/// Opens the files, if any is to be written.
pub fn open(config: &Config) -> Result<Option<Files>> {
    let options = &config.archive;
    if !config.is_master() || options.paths().next().is_none() {
        return Ok(None);
    }
    let create = |path: &Path| {
        Rotating::create(path.into(), options.archive_max_size.as_u64())
            .map_err(|error| anyhow!("cannot write the archive file {}: {error}", path.display()))
    };
    Ok(Some(Files {
        queries: options.archive_queries.as_deref().map(create).transpose()?,
        segments: options.archive_segments.as_deref().map(create).transpose()?,
        sessions: options.archive_sessions.as_deref().map(create).transpose()?,
        sessions_every: options.archive_sessions_every,
    }))
}

/// The queue in which the store leaves statements for the archive, if statements are archived.
pub fn queue(config: &Config) -> Option<Archive> {
    let options = &config.archive;
    let has_statements = options.archive_queries.is_some() || options.archive_segments.is_some();
    if !config.is_master() || !has_statements {
        return None;
    }
    Some(Archive::new(ArchiveRules {
        min_duration: options.archive_min_duration,
        window: options.archive_window,
        delay: options.archive_delay,
        shapes_per_user: options.archive_shapes_per_user,
    }))
}

/// Starts the thread that writes the files.
pub fn start(files: Files, api: &Arc<Api>) -> io::Result<CloseArchive> {
    Ok(Box::pin(files.start(Arc::clone(api))?))
}
