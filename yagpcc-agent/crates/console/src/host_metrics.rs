//! What `/metrics` says of each host's resources, and of the statements that run there.

use yagpcc_proto::{HostResources, RunningHostInfo, ext::v1 as ext};

use crate::exposition::Exposition;

/// A family's name, its help text, and where its figure is.
type Family<T> = (&'static str, &'static str, fn(&T) -> Option<f64>);

fn real(count: Option<u64>) -> Option<f64> {
    count.map(|count| count as f64)
}

const RESOURCES: [Family<HostResources>; 13] = [
    ("host_cpus", "The host's CPUs", |host| host.cpus.map(f64::from)),
    ("host_cpu_busy_seconds_total", "Their busy time since boot", |host| host.cpu_busy_seconds),
    ("host_cpu_busy_ratio", "Their busy share of the last 5 s", |host| host.cpu_busy),
    ("host_load1", "The load average over 1 minute", |host| Some(host.load_avg?.avg1)),
    ("host_load5", "The load average over 5 minutes", |host| Some(host.load_avg?.avg5)),
    ("host_load15", "The load average over 15 minutes", |host| Some(host.load_avg?.avg15)),
    ("host_memory_size_bytes", "The host's memory", |host| real(host.memory_total_bytes)),
    ("host_memory_available_bytes", "What programs could still get", |host| {
        real(host.memory_available_bytes)
    }),
    ("host_disk_read_bytes_total", "Bytes read from its disks since boot", |host| real(host.disk_read_bytes)),
    ("host_disk_written_bytes_total", "Bytes written to them", |host| real(host.disk_written_bytes)),
    ("host_disk_busy_ratio", "The busiest disk's busy share of the last 5 s", |host| host.disk_busy),
    ("host_data_size_bytes", "The fullest file system with a data directory", |host| {
        real(host.data_total_bytes)
    }),
    ("host_data_available_bytes", "The room that is left in it", |host| real(host.data_available_bytes)),
];

/// Returns a field's value if it is whole. A gauge cannot carry a mark, so any other gets no sample.
fn if_whole(host: &RunningHostInfo, field: &str, value: f64) -> Option<f64> {
    let quality = host.data_quality.as_ref()?;
    let is_marked = quality.missing.iter().chain(&quality.partial).any(|name| name == field);
    if is_marked { None } else { Some(value) }
}

const WORKLOAD: [Family<RunningHostInfo>; 6] = [
    ("host_sessions", "Sessions with a process on the host", |host| {
        if_whole(host, "total_sessions", host.total_sessions as f64)
    }),
    ("host_running_queries", "Running statements that have used the host", |host| {
        if_whole(host, "active_queries", host.active_queries as f64)
    }),
    ("host_running_slices", "Their slices that run there", |host| {
        if_whole(host, "active_slices", host.active_slices as f64)
    }),
    ("host_running_cpu_seconds", "The CPU time that they have used there", |host| {
        if_whole(host, "running_metrics", host.running_metrics.as_ref()?.cpu_seconds)
    }),
    ("host_running_private_bytes", "The private memory that they hold there", |host| {
        if_whole(host, "running_metrics", host.running_metrics.as_ref()?.private_bytes as f64)
    }),
    (
        "host_running_storage_bytes",
        "The bytes that they have read from storage or written for it there",
        |host| if_whole(host, "disk_usage", host.disk_usage as f64),
    ),
];

pub fn add_resources(out: &mut Exposition, hosts: &[ext::Host]) {
    for (name, help, figure) in RESOURCES {
        let samples = hosts
            .iter()
            .filter_map(|host| Some((&*host.name, figure(host.health.as_ref()?.resources.as_ref()?)?)));
        out.by_label(name, help, "host", samples);
    }
}

pub fn add_workload(out: &mut Exposition, hosts: &[RunningHostInfo]) {
    for (name, help, figure) in WORKLOAD {
        out.by_label(
            name,
            help,
            "host",
            hosts.iter().filter_map(|host| Some((&*host.host_name, figure(host)?))),
        );
    }
}
