//! `plan_json` and `analyze_json`, against `EXPLAIN (FORMAT JSON)`.

use std::collections::BTreeSet;

use nix::sys::signal::Signal;
use serde_json::Value;
use yagpcc_proto::{GetGpSessionsReq, QueryStat};
use yagpcc_tests::eventually;

use super::plans::{AT_ONCE, TABLES, with_plan};
use crate::{
    rig::{Described, Level, Rig, Setup},
    turns::together,
};

/// Each sleeps in its executor.
pub const STATEMENTS: [&str; 10] = [
    "select * from \"Odd name\" \"its \"\"alias\"\"\" where NAP",
    "set enable_sort = off; select n from a where NAP order by n desc limit 3",
    "set enable_seqscan = off; select * from a where (n < 30 or m = 5) and NAP",
    "select m, count(*) from a x left join b using (m) where NAP group by m order by 2",
    "select * from b left join a on a.n < b.m where NAP",
    "select * from a where n > (select max(n) from b) and NAP",
    "select n, (select max(a.n) from a where a.m = b.m) from b where NAP",
    "select n from a where NAP except select n from b",
    "with c as (select * from b where NAP) select * from c x join c y on x.n = y.m",
    "update changed set m = a.m from a where a.n = changed.m and NAP",
];

/// The keys that we must have wherever EXPLAIN has them.
const REQUIRED: [&str; 15] = [
    "Node Type",
    "Relation Name",
    "Alias",
    "Index Name",
    "CTE Name",
    "Subplan Name",
    "Join Type",
    "Operation",
    "Command",
    "Startup Cost",
    "Total Cost",
    "Plan Rows",
    "Plan Width",
    "Senders",
    "Receivers",
];

/// Lists where a node and those below it differ from EXPLAIN's, in any key of ours but the `unknown` ones.
fn differences(ours: &Value, theirs: &Value, unknown: &[&str]) -> Vec<String> {
    let own_keys = ours.as_object().unwrap().keys().map(String::as_str);
    let keys = own_keys
        .chain(REQUIRED)
        .collect::<BTreeSet<_>>()
        .into_iter()
        .filter(|key| *key != "Plans" && !unknown.contains(key));
    let differs = |key: &&str| match (ours[key].as_f64(), theirs[key].as_f64()) {
        (Some(a), Some(b)) => (a - b).abs() > 1e-9,
        _ => ours[key] != theirs[key],
    };
    let describe = |key| format!("{key} of {}: {} and not {}", ours["Node Type"], ours[key], theirs[key]);
    let mut found: Vec<_> = keys.filter(differs).map(describe).collect();
    let children = |node: &Value| node["Plans"].as_array().cloned().unwrap_or_default();
    if children(ours).len() != children(theirs).len() {
        found.push(format!("the children of {}", ours["Node Type"]));
    }
    for (ours, theirs) in children(ours).iter().zip(&children(theirs)) {
        found.extend(differences(ours, theirs, unknown));
    }
    found
}

/// Starts each statement, compares its plan with EXPLAIN's, and returns the last. The `unknown` keys are not
/// compared.
pub fn compare_with_explain(rig: &Rig, statements: &[&str], unknown: &[&str]) -> QueryStat {
    let mut started = Vec::new();
    for both in statements {
        let both = both.replace("NAP", "pg_sleep(600) is not null");
        let (settings, sql) = both.rsplit_once("; ").unwrap_or(("", &both));
        let mut client = rig.server.connect();
        client.run(settings);
        let theirs: Value = client.value(&format!("explain (format json) {sql}"));
        started.push((client, sql.to_owned(), theirs));
    }
    for (client, sql, _) in &mut started {
        client.start(sql);
    }
    let mut all = Vec::new();
    let mut last = None;
    for (client, sql, theirs) in &started {
        let stat = with_plan(rig, client, "(cost=");
        let ours: Value = stat.info().plan_json.parse().unwrap();
        let found = differences(&ours[0]["Plan"], &theirs[0]["Plan"], unknown);
        if !found.is_empty() {
            all.push(format!("{sql}\n{}{}", stat.info().plan_text, found.join("\n")));
        }
        last = Some(stat);
    }
    assert!(all.is_empty(), "{}", all.join("\n\n"));
    last.unwrap()
}

#[test]
fn json_is_explains_in_memory_and_in_history_and_listings_have_none() {
    let _turn = together();
    let mut rig = Setup { major: 15, level: Level::Lean }.start_with(&[], AT_ONCE);
    let mut admin = rig.server.connect();
    admin.run(&format!("{TABLES} analyze"));

    let mut counted = rig.server.connect();
    counted.start("explain analyze select count(*) from b where n <= 123 or pg_sleep(600) is not null");
    eventually("its rows so far", || {
        let plans: Value = rig.running(&counted).info().analyze_json.parse().ok()?;
        (plans[0]["Plan"]["Plans"][0]["Actual Rows"] == 123).then_some(())
    });

    let parallel = "set parallel_setup_cost = 0; set min_parallel_table_scan_size = 0; \
        select m, count(*) from a where NAP group by m";
    let stat = compare_with_explain(&rig, &[&STATEMENTS[..], &[parallel]].concat(), &[]);
    assert_eq!(rig.agent.session(stat.key().ssid).unwrap().info().plan_json, stat.info().plan_json);
    let listed = rig.agent.list(GetGpSessionsReq::default()).unwrap();
    assert!(format!("{listed:?}").contains("Seq Scan") && !format!("{listed:?}").contains("Node Type"));

    admin.run(&format!("select pg_cancel_backend({})", stat.key().ssid));
    rig.stat_when(stat.key(), "its end", |it| it.completed);
    rig.agent = rig.agent.stop(Signal::SIGTERM).start();
    assert_eq!(rig.stat(stat.key()).info().plan_json, stat.info().plan_json);
}
