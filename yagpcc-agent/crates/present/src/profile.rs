//! What is shown of a profile, beside its file.

use yagpcc_model::Metric;
use yagpcc_proto::ext::v1::{Profile, ProfileFormat, ProfileState, SystemCalls};

use crate::{Cell, units};

/// The endings of files' names.
pub const FORMATS: [(&str, ProfileFormat); 3] =
    [(".svg", ProfileFormat::Svg), (".folded", ProfileFormat::Folded), (".pb.gz", ProfileFormat::Pprof)];

const SHOWN_ROWS: usize = 10;

pub const fn state(state: ProfileState) -> &'static str {
    ["starting", "running", "done", "failed"][state as usize]
}

pub fn is_over(profile: &Profile) -> bool {
    matches!(profile.state(), ProfileState::Done | ProfileState::Failed)
}

pub fn progress(profile: &Profile) -> String {
    let hosts = |wanted| profile.hosts.iter().filter(|host| host.state() == wanted).count();
    let states = [ProfileState::Starting, ProfileState::Running, ProfileState::Done, ProfileState::Failed];
    let states: Vec<_> = states
        .into_iter()
        .filter(|&it| hosts(it) != 0)
        .map(|it| format!("{} {}", hosts(it), state(it)))
        .collect();
    format!(
        "{:.0} of {} s, {} samples; hosts: {}{}",
        profile.elapsed_seconds,
        profile.request.as_ref().map_or(0, |request| request.seconds),
        profile.hosts.iter().map(|host| host.samples).fold(0, u64::saturating_add),
        states.join(", "),
        if profile.attempts > 1 { format!("; attempt {}", profile.attempts) } else { String::new() },
    )
}

pub fn summary(profile: &Profile) -> String {
    let Profile { elapsed_seconds, on_cpu_samples, off_cpu_samples, lost, .. } = profile;
    let lost = if *lost == 0 { String::new() } else { format!(" {lost} samples or calls were lost.") };
    format!("{on_cpu_samples} samples on CPU and {off_cpu_samples} off, in {elapsed_seconds:.1} s.{lost}")
}

/// A line for each host that is missing.
pub fn problems(profile: &Profile) -> impl Iterator<Item = String> {
    let failed = profile.hosts.iter().filter(|host| host.state() == ProfileState::Failed);
    failed.map(|host| format!("{} is missing: {}", host.name, host.error))
}

pub struct Table {
    pub title: &'static str,
    pub header: Vec<&'static str>,
    pub rows: Vec<Vec<Cell>>,
}

/// Those that have any rows.
pub fn tables(profile: &Profile) -> impl Iterator<Item = Table> {
    let all = (profile.on_cpu_samples + profile.off_cpu_samples).max(1) as f64;
    let spots = profile.hot_spots.iter().map(|it| {
        let share = 100.0 * it.samples as f64 / all;
        vec![Cell::figure(format!("{share:.1}%"), share), Cell::text(&it.state), Cell::elastic(&it.place)]
    });
    let calls = |it: &SystemCalls| {
        let times = [it.seconds, it.seconds / it.count.max(1) as f64, it.longest_seconds]
            .map(|seconds| units::real(Metric::Elapsed, seconds, 0));
        [Cell::text(&it.name), Cell::count(it.count), Cell::bytes(it.bytes)]
            .into_iter()
            .chain(times)
            .collect::<Vec<_>>()
    };
    let files = profile
        .files
        .iter()
        .map(|it| [calls(it), vec![Cell::count(it.segindex), Cell::elastic(&it.file)]].concat());
    let of_calls = ["call", "count", "bytes", "time", "mean", "longest"];
    [
        Table {
            title: "Where the samples fell",
            header: vec!["share", "state", "function"],
            rows: spots.take(SHOWN_ROWS).collect(),
        },
        Table {
            title: "System calls",
            header: of_calls.into(),
            rows: profile.calls.iter().map(calls).take(SHOWN_ROWS).collect(),
        },
        Table {
            title: "I/O by file",
            header: [&of_calls[..], &["segment", "file"]].concat(),
            rows: files.take(SHOWN_ROWS).collect(),
        },
    ]
    .into_iter()
    .filter(|table| !table.rows.is_empty())
}
