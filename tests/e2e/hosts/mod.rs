//! A host's resources, sessions and processes, against `/proc` and SQL. `greenplum::resources` has clusters.

mod containers;
mod processes;
mod resources;

use std::fs;

use yagpcc_proto::{
    GetGpHostRunningQueriesReq, GetGpHostsRunningQueriesReq, RunningHostInfo, RunningQueryInfo,
};
use yagpcc_tests::{Agent, Client, eventually};

use crate::{
    rig::{Level, Rig, Setup},
    turns::together,
};

/// Writes temporary files, and keeps them while it sleeps.
const SPILL_AND_SLEEP: &str = "\
    select pg_sleep(600), 'password=hush' from (select n from generate_series(1, 400000) n order by -n offset 0) x";

pub fn hosts(agent: &Agent) -> Vec<RunningHostInfo> {
    let request = GetGpHostsRunningQueriesReq { costliest_queries: 10, skip_processes: false };
    agent.call(agent.info().get_gp_hosts_running_queries(request)).unwrap().hosts
}

pub fn host_queries(agent: &Agent, host: &str) -> Vec<RunningQueryInfo> {
    let request = GetGpHostRunningQueriesReq { host_name: host.into(), ..Default::default() };
    agent.call(agent.info().get_gp_host_running_queries(request)).unwrap().queries
}

/// The number after `name:` in a file under `/proc`, in bytes if it is a size.
pub fn proc_figure(path: &str, name: &str) -> i64 {
    let text = fs::read_to_string(format!("/proc/{path}")).unwrap();
    let value = text.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':')).unwrap().trim();
    match value.strip_suffix(" kB") {
        Some(kibibytes) => 1024 * kibibytes.parse::<i64>().unwrap(),
        None => value.parse().unwrap(),
    }
}

/// The sum of one line of `/proc/PID/status` over some processes.
pub fn status_sum(pids: impl IntoIterator<Item = i32>, name: &str) -> i64 {
    pids.into_iter().map(|pid| proc_figure(&format!("{pid}/status"), name)).sum()
}

/// A server with one session that holds temporary files, and one that is idle.
struct Scene {
    rig: Rig,
    busy: Client,
    idle: Client,
    /// The size of the files, as `pg_ls_tmpdir` has it.
    spill_bytes: i64,
    /// The CPU time of the busy session's statement, as the kernel has it.
    cpu_seconds: f64,
}

impl Scene {
    fn start(level: Level) -> Self {
        let arguments = "--hostname db1 --upstream-listen 127.0.0.1:0";
        let rig = Setup { major: 15, level }.start_with(&["work_mem = 64kB"], arguments);
        let mut busy = rig.server.connect();
        let mut idle = rig.server.connect();
        let cpu_before = yagpcc_tests::cpu_seconds(busy.pid);
        busy.start(SPILL_AND_SLEEP);
        let sleepers = "select count(*) from pg_stat_activity where wait_event = 'PgSleep'";
        eventually("its sleep", || (idle.value::<i32>(sleepers) == 1).then_some(()));
        let spill_bytes = idle.value("select sum(size) from pg_ls_tmpdir()");
        rig.session_when(&busy, "a poll of its sleep", |session| {
            session.session_info.as_ref().is_some_and(|info| info.wait_event == "PgSleep")
        });
        rig.session_when(&idle, "its rest", |session| session.running_queries_stack.is_empty());
        let cpu_seconds = yagpcc_tests::cpu_seconds(busy.pid) - cpu_before;
        Self { rig, busy, idle, spill_bytes, cpu_seconds }
    }
}

#[test]
fn with_probes_a_host_is_as_the_kernel_says() {
    let _turn = together();
    let mut scene = Scene::start(Level::Lean);
    resources::check_host(&scene);
    resources::check_statement(&scene);
    resources::check_clients(&scene);
    processes::check_named(&scene);
    processes::check_bad_requests(&scene);
    processes::check_workers(&mut scene);
}

#[test]
fn without_root_a_host_is_as_the_kernel_says() {
    let _turn = together();
    let scene = Scene::start(Level::Procfs);
    resources::check_host(&scene);
    processes::check_named(&scene);
}
