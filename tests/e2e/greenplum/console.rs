//! The web console on Greenplum.

use yagpcc_present::units;
use yagpcc_proto::{QueryStat, ext::v1::HistoryFilter};
use yagpcc_tests::{Browser, eventually, network::isolate};

use super::{ENDLESS, JOIN, cluster_tests, start};
use crate::{
    history::list,
    rig::{Described, Figures, Level, assert_near},
};

cluster_tests! {
    together [the_heat_map_shows_the_skewed_segment, metrics_have_the_segments_work_for_a_session_that_has_gone]
    at_detail: Detail,
}

fn the_heat_map_shows_the_skewed_segment(level: Level) {
    isolate();
    let rig = start(level, &["statement_mem = 2MB"]);
    let (mut client, mut browser) = (rig.server.connect(), Browser::start());
    client.run("create table orders as select n, case when n % 50 = 0 then n else 7 end as customer, s from big distributed by (n)");
    let sql = "select o.customer, count(distinct md5(o.s || b.s))\nfrom orders o join big b on o.customer = b.n\ngroup by 1 order by 2 desc limit 10";
    let stat = rig.finished(&mut client, sql);
    client.start(ENDLESS);
    let url = |path: &str| format!("http://{}{path}", rig.agent.console());
    browser.open(&rig.agent.console_link(&[]), &["generate_series"]);
    browser.open(
        &url(&format!("/query/{}", units::key(stat.query_key))),
        &["Slices by segment", "Motion", "Packets"],
    );
    browser.photograph("greenplum-query");
    let outlined = browser.evaluate("document.querySelector('.skewed')?.title");
    assert!(
        outlined.as_str().unwrap().starts_with(&format!("segment {} on", stat.skew.unwrap().segindex)),
        "{outlined}"
    );
    browser.click("a[href$='heat=sent']");
    browser.wait_for(&["The highest sent"]);
    for (path, wanted) in [
        ("", "motion"),
        ("queries", "generate_series"),
        ("sessions", "active"),
        ("blocking", "Nobody"),
        ("history", "orders"),
        ("hosts", "Greenplum segment 1"),
    ] {
        browser.open(&url(&format!("/{path}")), &[wanted]);
        browser.photograph(&format!("greenplum-{}", if path.is_empty() { "overview" } else { path }));
    }
    assert!(browser.complaints.is_empty(), "{:?}", browser.complaints);
}

fn metrics_have_the_segments_work_for_a_session_that_has_gone(level: Level) {
    let rig = start(level, &[]);
    rig.server.connect().run("create role brief login superuser");
    let mut client = rig.server.try_connect("brief", "postgres").unwrap();
    client.run(JOIN);
    drop(client);
    let is_join = |stat: &QueryStat| stat.text() == JOIN;
    let stored = || list(&rig.agent, HistoryFilter::default(), "").into_iter().find(is_join);
    let cpu = eventually("the join to be stored", stored).cpu();
    let counted = eventually("its CPU to be counted", || {
        let text = rig.agent.http("GET /metrics", &[], "").body;
        let name = r#"yagpcc_cpu_seconds_total{database="postgres",user="brief"} "#;
        text.lines().find_map(|line| line.strip_prefix(name)?.parse().ok()).filter(|&counted| counted >= cpu)
    });
    assert_near("its CPU", counted, cpu, 0.1, 0.05);
}
