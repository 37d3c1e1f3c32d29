//! Gives a `Reporter` its files and its clock.

use std::{io, path::Path};

use yagpcc_model::{Sink, sql::Analyzer};
use yagpcc_tracker::Reporter;

use super::{ccnts::CcntFiles, checkpoints::CheckpointFile};
use crate::clock::measure_wall_clock;

/// A reporter whose statement numbers and checkpoints are kept in the state directory.
pub fn open_reporter(directory: &Path, analyzer: Analyzer, sink: Sink) -> io::Result<Reporter> {
    let ccnts = CcntFiles::open(&directory.join("keys"))?.into_allocator();
    let checkpoints = Box::new(CheckpointFile::open(&directory.join("running"))?);
    Ok(Reporter::new(analyzer, ccnts, checkpoints, measure_wall_clock(), sink))
}

/// A reporter that keeps nothing on disk, for a collector whose keys nobody sees twice.
pub fn transient_reporter(analyzer: Analyzer, sink: Sink) -> Reporter {
    let ccnts = CcntFiles::default().into_allocator();
    Reporter::new(analyzer, ccnts, Box::new(CheckpointFile::default()), measure_wall_clock(), sink)
}
