//! The hosts' calls, `yagpcc hosts`, the Hosts page and `/metrics`.

use std::{fs, process::Command};

use yagpcc_proto::{
    GetGpHostRunningQueriesReq, GetGpQueryRunningMatricsReq, GetHostStatReq, QueryKey,
    get_query_info_client::GetQueryInfoClient,
};
use yagpcc_tests::eventually;

use super::{Scene, host_queries, hosts, proc_figure, status_sum};
use crate::rig::{assert_near, printed};

/// The busy and the total ticks of all CPUs since boot.
fn cpu_ticks() -> (f64, f64) {
    let stat = fs::read_to_string("/proc/stat").unwrap();
    let ticks: Vec<f64> = stat.split_whitespace().skip(1).take(8).map(|it| it.parse().unwrap()).collect();
    let total: f64 = ticks.iter().sum();
    (total - ticks[3] - ticks[4], total)
}

/// The bytes that the disks have written since boot, from sysfs. `None` on a machine that shows no disk.
fn disks_written() -> Option<u64> {
    let devices = fs::read_dir("/sys/block").ok()?.map(|entry| entry.unwrap().path());
    let written = devices.filter(|path| path.join("device").exists()).map(|path| {
        let stat = fs::read_to_string(path.join("stat")).unwrap();
        512 * stat.split_whitespace().nth(6).unwrap().parse::<u64>().unwrap()
    });
    written.reduce(|a, b| a + b)
}

fn load5() -> f64 {
    fs::read_to_string("/proc/loadavg").unwrap().split(' ').nth(1).unwrap().parse().unwrap()
}

pub fn check_host(scene: &Scene) {
    let agent = &scene.rig.agent;
    let host = eventually("the first rates", || hosts(agent).pop().filter(|it| it.cpu_usage > 0.0));
    let pids = [scene.busy.pid, scene.idle.pid];
    assert_eq!((&*host.host_name, &*host.segindex, &*host.agent_state), ("db1", &[-1][..], "alive"));
    assert_eq!((host.total_sessions, host.active_queries, host.active_slices), (2, 1, 1), "{host:?}");
    assert!(scene.spill_bytes > 1 << 20 && host.spill_bytes == scene.spill_bytes, "{host:?}");
    assert_near("memory", host.memory_usage as f64, status_sum(pids, "VmRSS") as f64, 0.05, 0.0);
    assert_near("private memory", host.private_bytes as f64, status_sum(pids, "RssAnon") as f64, 0.05, 0.0);
    assert!(host.data_quality.as_ref().unwrap().missing.is_empty(), "{host:?}");

    let resources = host.resources.unwrap();
    let (busy_ticks, total_ticks) = cpu_ticks();
    let cpus =
        fs::read_to_string("/proc/stat").unwrap().lines().filter(|it| it.starts_with("cpu")).count() - 1;
    assert_eq!(resources.cpus() as usize, cpus);
    assert!(host.cpu_usage <= 1.0 && Some(host.cpu_usage) == resources.cpu_busy);
    // A reading is served for 15 s at most.
    assert_near("busy time", resources.cpu_busy_seconds(), busy_ticks / 100.0, 0.0, 15.0 * cpus as f64);
    assert_near("the load", host.avg5, load5(), 0.1, 1.0);
    assert_eq!(resources.memory_total_bytes().cast_signed(), proc_figure("meminfo", "MemTotal"));
    assert!((1..resources.memory_total_bytes()).contains(&resources.memory_available_bytes()));
    let written = disks_written();
    assert!(resources.disk_written_bytes <= written);
    assert_near("disks", resources.disk_written_bytes() as f64, written.unwrap_or(0) as f64, 0.0, 4e9);
    assert_eq!(resources.disk_busy.is_some(), written.is_some());
    let df = Command::new("df").args(["-B1", "--output=size"]).arg(scene.rig.server.data()).output().unwrap();
    assert!(printed(&df).unwrap().ends_with(&format!("{}\n", resources.data_total_bytes())), "{resources:?}");

    let stat = agent.call(GetQueryInfoClient::new(agent.channel.clone()).get_host_stat(GetHostStatReq {}));
    let stat = stat.unwrap();
    assert_near("CPU since boot", stat.cpu_usage.unwrap().cpu_usage, busy_ticks / total_ticks, 0.0, 0.02);
    assert_near("the load", stat.load_avg.unwrap().avg5, load5(), 0.1, 0.5);

    let rows = host_queries(agent, "db1");
    let keys: Vec<_> =
        rows.iter().map(|row| (row.query_key.unwrap().ssid, row.is_idle, &*row.state)).collect();
    assert_eq!(keys, [(scene.busy.pid, false, "active"), (scene.idle.pid, true, "idle")]);
    assert!(rows[0].query_text.contains("'********'") && !format!("{host:?}{rows:?}").contains("hush"));
    assert_eq!(rows[1].query_key.unwrap().ccnt, -1);
    let idle_rss = rows[1].runtime_metrics.as_ref().unwrap().vm_rss;
    assert_near("idle memory", idle_rss as f64, status_sum([scene.idle.pid], "VmRSS") as f64, 0.05, 0.0);
    assert!(rows[1].data_quality.as_ref().unwrap().missing.contains(&"userTimeSeconds".into()));
}

/// Checks the running statement's figures wherever they are served, and the paging of the host's rows.
pub fn check_statement(scene: &Scene) {
    let agent = &scene.rig.agent;
    let row = eventually("its whole CPU time", || {
        let row = host_queries(agent, "db1").remove(0);
        (row.runtime_metrics.as_ref()?.cpu_seconds > 0.9 * scene.cpu_seconds).then_some(row)
    });
    let matrix = |key| {
        let request = GetGpQueryRunningMatricsReq { query_key: Some(key) };
        agent.call(agent.info().get_gp_query_running_matrics(request)).unwrap()
    };
    let running = matrix(QueryKey { tmid: 0, ssid: scene.busy.pid, ccnt: 0 });
    assert_eq!((&*running.slice_id, &*running.segindex), (&[-1][..], &[-1][..]));
    assert!(matrix(QueryKey { tmid: 0, ssid: scene.idle.pid, ccnt: 0 }).cell_metrics.is_empty());
    assert!(matrix(QueryKey { tmid: 0, ssid: scene.busy.pid, ccnt: 999 }).cell_metrics.is_empty());
    assert_eq!(agent.session(scene.idle.pid).unwrap().runtime_metrics, None);
    let host = hosts(agent).remove(0);
    for used in [
        &row.runtime_metrics,
        &running.cell_metrics[0].runtime_metrics,
        &agent.session(scene.busy.pid).unwrap().runtime_metrics,
        &host.costliest_queries[0].runtime_metrics,
        &host.running_metrics,
    ] {
        let used = used.as_ref().unwrap();
        assert_eq!(used.state, "active");
        assert_near("CPU ticks", (used.utime + used.stime) as f64, 100.0 * scene.cpu_seconds, 0.1, 2.0);
        assert_near("memory", used.vm_rss as f64, status_sum([scene.busy.pid], "VmRSS") as f64, 0.2, 0.0);
        let written = proc_figure(&format!("{}/io", scene.busy.pid), "wchar");
        assert_near("writes", used.proc_io.unwrap().wchar as f64, written as f64, 0.05, 0.0);
        assert!(used.proc_spill.unwrap().size >= scene.spill_bytes / 2, "{used:?}");
    }

    let page = |page_token: &str| {
        let request = GetGpHostRunningQueriesReq {
            host_name: "db1".into(),
            page_size: 1,
            page_token: page_token.into(),
        };
        let page = agent.call(agent.info().get_gp_host_running_queries(request)).unwrap();
        (page.queries.iter().map(|row| row.is_idle).collect::<Vec<_>>(), page.next_page_token)
    };
    assert_eq!(
        [page(""), page("1"), page("7")],
        [(vec![false], "1".into()), (vec![true], String::new()), (vec![], String::new())]
    );
}

pub fn check_clients(scene: &Scene) {
    let agent = &scene.rig.agent;
    let table = printed(&agent.cli(&["hosts"])).unwrap();
    assert!(table.contains("db1  alive") && table.contains("select pg_sleep(600)"), "{table}");
    let csv = printed(&agent.cli(&["hosts", "--format", "csv"])).unwrap();
    assert!(csv.lines().count() == 2 && csv.contains(&format!(",{},", scene.spill_bytes)), "{csv}");
    let sessions = printed(&agent.cli(&["hosts", "db1"])).unwrap();
    assert!(sessions.lines().nth(2).unwrap().contains(&format!("-{} ", scene.idle.pid)), "{sessions}");
    assert_eq!(agent.cli(&["hosts", "db2"]).status.code(), agent.cli(&["query", "1-1-1"]).status.code());

    let page = agent.http("GET /hosts", &[&agent.bearer("read")], "").body;
    assert!(page.contains("Free memory") && page.contains("select pg_sleep(600)"), "{page}");

    let metrics = agent.http("GET /metrics", &[], "").body;
    let value = |name: &str| {
        let start = format!("yagpcc_host_{name}{{host=\"db1\"}} ");
        let value = metrics.lines().find_map(|line| line.strip_prefix(&start)?.parse::<f64>().ok());
        value.unwrap_or_else(|| panic!("no {start} in {metrics}"))
    };
    assert_near("memory", value("memory_size_bytes"), proc_figure("meminfo", "MemTotal") as f64, 0.0, 0.0);
    assert_near("sessions", value("sessions"), 2.0, 0.0, 0.0);
    assert_near("queries", value("running_queries"), 1.0, 0.0, 0.0);
    assert_near("their CPU", value("running_cpu_seconds"), scene.cpu_seconds, 0.1, 0.01);
    assert!(!metrics.contains("pg_sleep"));
}
