//! A fork is not read with Greenplum's layout, and gets its own with one command.

use std::fs;

use yagpcc_tests::{Postgres, eventually};

use super::cluster_tests;
use crate::{
    forks::{check_plans, copy_headers, edit, follow_doctors_advice, gap},
    investigating::plans::{AT_ONCE, TABLES},
    rig::{Level, Rig, Setup},
};

cluster_tests! {
    together [a_fork_is_polled_until_it_has_its_own_layout]
    at_detail: Detail,
}

const STOCK: &str = "(Greenplum Database ";
const FORK: &str = "(Greengage Database ";

fn a_fork_is_polled_until_it_has_its_own_layout(level: Level) {
    let mut server = Postgres::create_greenplum(&[]);
    server.strip_executable();
    let name = regex::bytes::Regex::new(&regex::escape(STOCK)).unwrap();
    let renamed = name.replace_all(&fs::read(&server.executable).unwrap(), FORK.as_bytes()).into_owned();
    fs::write(&server.executable, renamed).unwrap();
    edit(&copy_headers(&server).join("pg_config.h"), STOCK, FORK);
    server.launch_cluster();
    server.connect().run(&format!("{TABLES} analyze"));

    let launch = Setup { major: 0, level }.launch(&server, AT_ONCE);
    let rig = Rig { agent: launch.clone().start(), server };
    rig.agent.wait_for_first_poll();
    let lacking = gap(&rig, "everything that needs eBPF").unwrap();
    assert!(lacking.why.contains("no layout for PostgreSQL") && lacking.why.contains(FORK), "{lacking:?}");
    assert!(rig.agent.status().servers.iter().all(|server| server.collector_level == "procfs"));

    follow_doctors_advice(&launch);
    check_plans(&rig);
    eventually("every server to be probed", || {
        rig.agent.status().servers.iter().all(|server| server.collector_level == "detail").then_some(())
    });
}
