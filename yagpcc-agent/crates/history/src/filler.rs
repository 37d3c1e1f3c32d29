//! Fills a file with records whose times are made up, through the writer's own code. It is for benchmarks.

use yagpcc_model::{HostCoverage, Moment, QueryRecord, Timestamp};

use crate::{
    backend::{OpenMode, TrimOutcome},
    batch::Batch,
    error::{HistoryError, Result},
    settings::{HistorySettings, Location},
    sqlite::HistoryFile,
    writer::Database,
};

pub struct Filler(Database);

impl Filler {
    pub fn open(settings: &HistorySettings) -> Result<Self> {
        let Location::File(path) = &settings.location else { return Err(HistoryError::off()) };
        Ok(Self(Database::new(Box::new(HistoryFile::open(path, settings, OpenMode::Write)?), settings)))
    }

    /// Writes some records and moments, and then does all that the writer would have done by `now`.
    pub fn add(&mut self, records: Vec<QueryRecord>, moments: &[Moment], now: Timestamp) -> Result<()> {
        let mut batch = Batch::default();
        batch.finished.extend(records.into_iter().map(|record| (record, HostCoverage::default())));
        self.0.write(&batch)?;
        self.0.write_moments(moments)?;
        while !self.0.roll_up(now)? {}
        while self.0.trim(now)?.outcome != TrimOutcome::Done {}
        Ok(())
    }
}
