//! Fills a file with records whose times are made up, through the writer's own code. It is for benchmarks.

use yagpcc_model::{HostCoverage, Importance, Moment, QueryRecord, SessionRecords, Timestamp};

use crate::{
    backend::{OpenMode, TrimOutcome},
    batch::Batch,
    error::{HistoryError, Result},
    events::{
        Event,
        sessions::{LogRow, SESSION_LOG, TRANSACTIONS, TransactionRow},
        waits::wait_events,
    },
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

    /// Writes some waits, transactions and logged statements.
    pub fn add_listings(&mut self, listings: &SessionRecords) -> Result<()> {
        let mut events: Vec<_> = listings.waits.iter().flat_map(wait_events).collect();
        for transaction in &listings.transactions {
            events.push(Event::new(&TRANSACTIONS, TransactionRow::of(transaction)));
        }
        for statement in &listings.statements {
            let importance = Importance::of(statement.ended.nanos_since(statement.started));
            events.push(Event::new(&SESSION_LOG, LogRow::of(statement, importance)));
        }
        self.0.write_events(&events)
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
