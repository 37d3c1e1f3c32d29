//! Two servers in containers, whose pids mean other processes on the host.

use yagpcc_proto::{GetGpPidProcInfoReq, ListDatabasesReq, QueryKey};
use yagpcc_tests::{Container, Launch, Postgres, eventually};

use super::{host_queries, status_sum};
use crate::{rig::assert_near, turns::together};

#[test]
fn a_session_in_a_container_has_its_own_servers_process() {
    let _turn = together();
    let containers = [Container::start(), Container::start()];
    let servers = containers.each_ref().map(|container| {
        let mut server = Postgres::create(15, &[]);
        container.inside(|| server.launch());
        server
    });
    let agent = Launch::watching(&servers, "--collector procfs --hostname db1").start();
    let users = ["first", "second"];
    let clients = [0, 1].map(|index| {
        servers[index].connect().run(&format!("create role {} login", users[index]));
        servers[index].try_connect(users[index], "postgres").unwrap()
    });

    for ((server, client), user) in servers.iter().zip(&clients).zip(users) {
        let row = eventually("its session", || {
            host_queries(&agent, "db1").into_iter().find(|it| it.user_name == user)
        });
        let (host_pid, _) = server.children().into_iter().find(|(_, title)| title.contains(user)).unwrap();
        let memory = row.runtime_metrics.unwrap().vm_rss;
        assert_near("its memory", memory as f64, status_sum([host_pid], "VmRSS") as f64, 0.05, 0.0);

        let query_key = Some(QueryKey { ccnt: 0, ..row.query_key.unwrap() });
        let request = GetGpPidProcInfoReq { query_key, hostname: "db1".into(), ..Default::default() };
        let processes = agent.call(agent.info().get_gp_pid_proc_info(request)).unwrap().pid_proc_data;
        let pids: Vec<_> = processes.iter().map(|it| (it.pid, it.proc_stat.as_ref().unwrap().pid)).collect();
        assert!(client.pid != host_pid && pids == [(client.pid.into(), host_pid.into())], "{processes:?}");
    }

    let listed = agent.call(agent.info().list_databases(ListDatabasesReq {})).unwrap().databases;
    assert!(listed.len() == 2 && listed[0].data_directory != listed[1].data_directory, "{listed:?}");
}
