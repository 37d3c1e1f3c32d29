//! Turns the work of a Greenplum statement's processes into rows of `slices`, and back.

use std::{borrow::Cow, collections::BTreeMap, sync::Arc};

use yagpcc_model::{
    Execution, ExecutorId, Metrics, PackedSlices, SegmentKey, SliceStats, SliceUpdate, Statement,
};

use super::names::{parse_status, status_name};
use crate::tables::SliceRow;

/// Makes a row for each process and slice, in the order of the table's key.
pub fn slice_rows<'a>(
    statement: &Statement,
    host_of: impl Fn(SegmentKey) -> &'a str,
) -> impl Iterator<Item = SliceRow<'a>> {
    let slices = statement
        .processes()
        .slices_by_process(|id, slice| (id.segment.dbid, id.pid, slice, id.segment.index));
    slices.into_iter().map(move |((dbid, pid, slice, segindex), stats)| SliceRow {
        ended: statement.observed,
        key: statement.key,
        dbid,
        pid,
        slice,
        segindex,
        host: host_of(SegmentKey { index: segindex, dbid }).into(),
        status: status_name(stats.status).into(),
        began: stats.began,
        observed: stats.observed,
        metrics: Cow::Owned(stats.metrics),
    })
}

/// A statement's rows of `slices`, being put back together.
#[derive(Default)]
pub struct StoredSlices {
    /// The coordinator, and the figures of the client's backend there.
    backend: Option<(SegmentKey, Metrics)>,
    executors: PackedSlices,
    hosts: BTreeMap<SegmentKey, String>,
}

impl StoredSlices {
    pub fn add(&mut self, row: SliceRow) {
        let segment = SegmentKey { index: row.segindex, dbid: row.dbid };
        self.hosts.insert(segment, row.host.into_owned());
        let metrics = row.metrics.into_owned();
        if row.slice < 0 {
            self.backend = Some((segment, metrics));
            return;
        }
        let status = parse_status(&row.status);
        let stats =
            SliceStats { slice: row.slice, status, began: row.began, observed: row.observed, metrics };
        self.executors.push(ExecutorId { segment, pid: row.pid }, &stats);
    }

    /// Gives a stored statement its segments' figures and hosts.
    pub fn attach_to(self, execution: &mut Execution) {
        let Some((coordinator, metrics)) = self.backend else { return };
        let processes = &mut execution.processes;
        processes.coordinator = coordinator;
        processes.backend.metrics = metrics;
        processes.work.apply(0, &SliceUpdate::Finished(Arc::new(self.executors)));
        execution.stored_hosts = self.hosts;
    }
}
