//! What one transaction writes.

use std::{collections::BTreeMap, sync::Arc};

use yagpcc_model::{SegmentKey, Timestamp};
use yagpcc_store::{Attendance, BatchLimit, QueryRecord, Store};

use crate::{
    records,
    records::{Snapshot, Texts},
    value::Value,
};

#[derive(Default)]
pub struct Batch {
    /// By time, which is the order of the table.
    pub finished: Vec<(QueryRecord, Attendance)>,
    pub snapshots: Vec<Snapshot>,
    hosts: Arc<BTreeMap<SegmentKey, String>>,
    own_name: String,
}

impl Batch {
    pub fn take_from(store: &parking_lot::RwLock<Store>, own_name: &str, limit: BatchLimit) -> Self {
        let mut store = store.write();
        let mut finished = store.take_journal(own_name, limit);
        let segments = store.servers.iter().flat_map(|server| &server.segments);
        let hosts = Arc::new(segments.map(|segment| (segment.key, segment.host.clone())).collect());
        drop(store);
        finished.sort_by_key(|(found, _)| records::time_of(found));
        Self { finished, snapshots: Vec::new(), hosts, own_name: own_name.into() }
    }

    /// Takes the later half of its records out of it.
    pub fn split_off_half(&mut self) -> Self {
        let kept = self.len() / 2;
        let kept_finished = kept.min(self.finished.len());
        Self {
            finished: self.finished.split_off(kept_finished),
            snapshots: self.snapshots.split_off(kept - kept_finished),
            hosts: Arc::clone(&self.hosts),
            own_name: self.own_name.clone(),
        }
    }

    pub const fn len(&self) -> usize {
        self.finished.len() + self.snapshots.len()
    }

    /// The times that its rows are stored under.
    pub fn times(&self) -> impl Iterator<Item = Timestamp> {
        self.finished
            .iter()
            .map(|(found, _)| records::time_of(found))
            .chain(self.snapshots.iter().map(|it| it.taken))
    }

    /// Rows are made as they are written, since a large cluster's would not fit in memory together.
    pub fn statement_rows<'a>(&'a self, texts: &mut Texts<'a>) -> impl Iterator<Item = Vec<Value<'a>>> {
        self.finished.iter().map(|(found, attendance)| records::statement_row(found, attendance, texts))
    }

    pub fn slice_rows(&self) -> impl Iterator<Item = Vec<Value<'_>>> {
        let distributed = self.finished.iter().filter_map(|(found, _)| match found {
            QueryRecord::Precise(statement) if statement.distribution.is_some() => Some(statement),
            _ => None,
        });
        distributed.flat_map(|statement| {
            records::slice_rows(statement, |segment| self.hosts.get(&segment).unwrap_or(&self.own_name))
        })
    }

    pub fn session_rows<'a>(&'a self, texts: &mut Texts<'a>) -> impl Iterator<Item = Vec<Value<'a>>> {
        self.snapshots.iter().map(|snapshot| snapshot.row(texts))
    }

    /// A time after all of its rows, rounded up so that a text in steady use is seldom touched.
    pub fn texts_needed_until(&self, round_to_minutes: i64) -> Timestamp {
        Timestamp::at_minute(
            (self.times().max().unwrap_or_default().minute() / round_to_minutes + 1) * round_to_minutes,
        )
    }
}
