//! What is shown of a profile, beside its file.

use yagpcc_model::Metric;
use yagpcc_proto::ext::v1::{Profile, ProfileFormat, ProfileState, SystemCalls};

use crate::{Cell, units};

/// The file formats, by the ending of a file's name.
pub const FORMATS: [(&str, ProfileFormat); 3] =
    [(".svg", ProfileFormat::Svg), (".folded", ProfileFormat::Folded), (".pb.gz", ProfileFormat::Pprof)];

const MAX_ROWS: usize = 10;

const STATE_NAMES: [(ProfileState, &str); 4] = [
    (ProfileState::Starting, "starting"),
    (ProfileState::Running, "running"),
    (ProfileState::Done, "done"),
    (ProfileState::Failed, "failed"),
];

pub fn is_over(profile: &Profile) -> bool {
    matches!(profile.state(), ProfileState::Done | ProfileState::Failed)
}

/// One line about a running profile: its time, its samples and the states of its hosts.
pub fn progress(profile: &Profile) -> String {
    let mut states = Vec::new();
    for (state, name) in STATE_NAMES {
        let hosts = profile.hosts.iter().filter(|host| host.state() == state).count();
        if hosts != 0 {
            states.push(format!("{hosts} {name}"));
        }
    }
    format!(
        "{:.0} of {} s, {} samples; hosts: {}{}",
        profile.elapsed_seconds,
        profile.request.as_ref().map_or(0, |request| request.seconds),
        profile.hosts.iter().map(|host| host.samples).fold(0, u64::saturating_add),
        states.join(", "),
        if profile.attempts > 1 { format!("; attempt {}", profile.attempts) } else { String::new() },
    )
}

/// One line about a finished profile.
pub fn summary(profile: &Profile) -> String {
    let Profile { elapsed_seconds, on_cpu_samples, off_cpu_samples, lost, .. } = profile;
    let lost = if *lost == 0 { String::new() } else { format!(" {lost} samples or calls were lost.") };
    format!("{on_cpu_samples} samples on CPU and {off_cpu_samples} off, in {elapsed_seconds:.1} s.{lost}")
}

/// A line for each host that failed to take its part of the profile.
pub fn problems(profile: &Profile) -> impl Iterator<Item = String> {
    let failed = profile.hosts.iter().filter(|host| host.state() == ProfileState::Failed);
    failed.map(|host| format!("{} is missing: {}", host.name, host.error))
}

/// A titled table of what a profile found.
pub struct ProfileTable {
    pub title: &'static str,
    pub header: Vec<&'static str>,
    pub rows: Vec<Vec<Cell>>,
}

const CALL_HEADER: [&str; 6] = ["call", "count", "bytes", "time", "mean", "longest"];

/// The cells under [`CALL_HEADER`].
fn call_row(calls: &SystemCalls) -> Vec<Cell> {
    let time = |seconds| units::amount(Metric::Elapsed, seconds, 0);
    vec![
        Cell::text(&calls.name),
        Cell::count(calls.count),
        Cell::bytes(calls.bytes),
        time(calls.seconds),
        time(calls.seconds / calls.count.max(1) as f64),
        time(calls.longest_seconds),
    ]
}

fn hot_spots(profile: &Profile) -> ProfileTable {
    let samples = (profile.on_cpu_samples + profile.off_cpu_samples).max(1) as f64;
    let rows = profile.hot_spots.iter().take(MAX_ROWS).map(|spot| {
        let share = 100.0 * spot.samples as f64 / samples;
        vec![Cell::figure(format!("{share:.1}%"), share), Cell::text(&spot.state), Cell::elastic(&spot.place)]
    });
    ProfileTable {
        title: "Where the samples fell",
        header: vec!["share", "state", "function"],
        rows: rows.collect(),
    }
}

fn system_calls(profile: &Profile) -> ProfileTable {
    let rows = profile.calls.iter().take(MAX_ROWS).map(call_row);
    ProfileTable { title: "System calls", header: CALL_HEADER.into(), rows: rows.collect() }
}

fn io_by_file(profile: &Profile) -> ProfileTable {
    let rows = profile.files.iter().take(MAX_ROWS).map(|calls| {
        let mut row = call_row(calls);
        row.extend([Cell::count(calls.segindex), Cell::elastic(&calls.file)]);
        row
    });
    ProfileTable {
        title: "I/O by file",
        header: [&CALL_HEADER[..], &["segment", "file"]].concat(),
        rows: rows.collect(),
    }
}

/// The tables of a profile, leaving out those with no rows.
pub fn tables(profile: &Profile) -> impl Iterator<Item = ProfileTable> {
    [hot_spots(profile), system_calls(profile), io_by_file(profile)]
        .into_iter()
        .filter(|table| !table.rows.is_empty())
}
