//! The table of hosts and their resources, and the table of the statements that use them.

use yagpcc_model::{Metric, SessionKey, Timestamp};
use yagpcc_proto::{DataQuality, RunningHostInfo, RunningQueryInfo};

use crate::{Cell, Mark, MarkedMetrics, units};

/// The names of [`host_figures`], as the command line has them.
pub const HOST_FIGURES: [&str; 12] = [
    "cpu%",
    "load",
    "mem%",
    "mem_free",
    "read/s",
    "write/s",
    "io%",
    "disk_free",
    "sessions",
    "queries",
    "private",
    "spill",
];

/// The names of [`query_figures`], as the command line has them.
pub const QUERY_FIGURES: [&str; 6] = ["time", "cpu", "private", "disk_read", "disk_written", "spill"];

fn percent(share: Option<f64>) -> Cell {
    share.map_or_else(Cell::missing, |share| Cell::figure(format!("{:.0}", share * 100.0), share * 100.0))
}

fn bytes(bytes: i64) -> Cell {
    Cell::bytes(bytes.try_into().unwrap_or(0))
}

/// Gives a cell the marks that `quality` has for the field with this name.
fn marked(cell: Cell, name: &str, quality: &DataQuality) -> Cell {
    let lists = |names: &[String]| names.iter().any(|listed| listed == name);
    if lists(&quality.missing) {
        return Cell::missing();
    }
    cell.marked_if(lists(&quality.sampled), Mark::Sampled).marked_if(lists(&quality.partial), Mark::Partial)
}

/// A host's resources, and then what its sessions hold.
pub fn host_figures(host: &RunningHostInfo) -> [Cell; 12] {
    let resources = host.resources.unwrap_or_default();
    let quality = host.data_quality.clone().unwrap_or_default();
    let size = |bytes: Option<u64>| bytes.map_or_else(Cell::missing, Cell::bytes);
    let rate =
        |rate: Option<f64>| rate.map_or_else(Cell::missing, |rate| units::amount(Metric::ReadBytes, rate, 0));
    let memory = resources.memory_available_bytes.zip(resources.memory_total_bytes);
    [
        percent(resources.cpu_busy),
        resources
            .load_avg
            .map_or_else(Cell::missing, |load| Cell::figure(format!("{:.2}", load.avg1), load.avg1)),
        percent(memory.map(|(available, total)| 1.0 - available as f64 / total as f64)),
        size(resources.memory_available_bytes),
        rate(resources.disk_read_bytes_per_second),
        rate(resources.disk_written_bytes_per_second),
        percent(resources.disk_busy),
        size(resources.data_available_bytes),
        marked(Cell::count(host.total_sessions), "total_sessions", &quality),
        marked(Cell::count(host.active_queries), "active_queries", &quality),
        marked(bytes(host.private_bytes), "private_bytes", &quality),
        marked(bytes(host.spill_bytes), "spill_bytes", &quality),
    ]
}

/// The key of a row's statement, or for an idle session, the session's.
pub fn query_key(query: &RunningQueryInfo) -> String {
    let key = query.query_key.unwrap_or_default();
    if query.is_idle {
        return format!("{}-{}", key.tmid, key.ssid);
    }
    SessionKey { id: key.ssid, epoch: key.tmid }.query(key.ccnt).to_string()
}

/// What one session has used on one host. An idle one has only its memory and its temporary files.
pub fn query_figures(query: &RunningQueryInfo) -> [Cell; 6] {
    let runtime = query.runtime_metrics.clone().unwrap_or_default();
    let io = runtime.proc_io.unwrap_or_default();
    let marks = MarkedMetrics::new(None, query.data_quality.as_ref(), 0);
    let figure = |metric, cell: Cell| {
        if MarkedMetrics::is_missing(metric, marks.quality, false) {
            Cell::missing()
        } else {
            marks.marked(metric, cell)
        }
    };
    let of_statement = |metric, cell| if query.is_idle { Cell::figure("", "") } else { figure(metric, cell) };
    let submitted = query.submit_time.and_then(|time| std::time::SystemTime::try_from(time).ok());
    let elapsed = submitted.map(|submitted| Timestamp::now().since(submitted.into()).as_secs_f64());
    [
        elapsed.map_or_else(|| Cell::figure("", ""), |seconds| units::amount(Metric::Elapsed, seconds, 0)),
        of_statement(Metric::Cpu, units::amount(Metric::Cpu, runtime.cpu_seconds, 0)),
        figure(Metric::PrivateBytes, bytes(runtime.private_bytes)),
        of_statement(Metric::ReadBytes, bytes(io.read_bytes)),
        of_statement(Metric::WriteBytes, bytes(io.write_bytes)),
        figure(Metric::SpillBytes, bytes(runtime.proc_spill.map_or(0, |spill| spill.size))),
    ]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_a_host_has_not_told_is_never_zero() {
        let missing = ["private_bytes", "spill_bytes"].map(String::from).into();
        let quality = DataQuality { missing, ..DataQuality::default() };
        let host = RunningHostInfo { total_sessions: 3, data_quality: Some(quality), ..Default::default() };
        let shown = host_figures(&host).map(|cell| cell.readable);
        assert_eq!(shown.join(" "), "? ? ? ? ? ? ? ? 3 0 ? ?");
    }
}
