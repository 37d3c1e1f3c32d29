//! Temporary files, at every level.
//!
//! | Uprobe | Yields |
//! |---|---|
//! | `pgstat_report_tempfile` | The spill counters of later records |
//!
//! The server calls it as it deletes a file, with the size that `log_temp_files` prints.

use aya_ebpf::{macros::uprobe, programs::ProbeContext};
use yagpcc_common::Probe;

use crate::backend::Backend;

#[uprobe]
fn temp_file(context: ProbeContext) {
    let Some(Backend { process, .. }) = Backend::current(Probe::TempFile) else { return };
    process.spill_files += 1;
    process.spill_bytes = process.spill_bytes.wrapping_add(context.arg(0).unwrap_or(0));
}
