//! Rows of `slices`.

use std::{collections::BTreeMap, sync::Arc};

use yagpcc_model::{
    CommandRange, Distribution, ExecutorId, Metrics, PackedSlices, SegmentKey, SliceStats, SliceUpdate,
    Statement, StatementStatus,
};
use yagpcc_store::QueryRecord;

use super::{STATUSES, Stored, figures, named, start, status_name};
use crate::value::{Row, Value};

/// One for each process and slice; the client's backend is slice -1, with pid 0.
pub fn slice_rows<'a>(
    statement: &Statement,
    host: impl Fn(SegmentKey) -> &'a str,
) -> impl Iterator<Item = Vec<Value<'a>>> {
    let shares = statement.slices_by_process(|id, slice| (id.segment.dbid, id.pid, slice, id.segment.index));
    shares.into_iter().map(move |((dbid, pid, slice, index), share)| {
        let mut row = start(statement.observed, statement.key);
        row.extend([dbid, pid, slice, index].map(Value::from));
        row.extend([
            host(SegmentKey { index, dbid }).into(),
            status_name(share.status).into(),
            share.began.into(),
            share.observed.into(),
        ]);
        row.extend(figures(&share.metrics));
        row
    })
}

/// Puts a statement's rows in `slices` back together.
#[derive(Default)]
pub struct Parts {
    own: Option<(SegmentKey, Metrics)>,
    block: PackedSlices,
    hosts: BTreeMap<SegmentKey, String>,
}

impl Parts {
    pub fn read(&mut self, mut row: Row) {
        let (_ended, _key, [dbid, pid, slice, index]) =
            (row.time(), row.key(), [(); 4].map(|()| row.number()));
        let segment = SegmentKey { index, dbid };
        self.hosts.insert(segment, row.text());
        let status = named(&STATUSES, &row.text()).unwrap_or(StatementStatus::Done);
        let share =
            SliceStats { slice, status, began: row.time(), observed: row.time(), metrics: row.metrics() };
        if slice < 0 {
            self.own = Some((segment, share.metrics));
        } else {
            self.block.push(ExecutorId { segment, pid }, &share);
        }
    }

    pub fn complete(self, stored: &mut Stored) {
        let (QueryRecord::Precise(whole), Some((coordinator, metrics))) = (&stored.found, self.own) else {
            return;
        };
        let mut statement = Statement {
            metrics,
            distribution: Some(Distribution::new(coordinator, CommandRange::NONE)),
            ..Statement::clone(whole)
        };
        statement.amend(0, &SliceUpdate::Finished(Arc::new(self.block)));
        (stored.in_parts, stored.hosts) = (Some(Arc::new(statement)), self.hosts);
    }
}
