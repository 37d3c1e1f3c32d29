//! The node that CPU time and waits are charged to. `cargo xtask bench plans` compares shares with EXPLAIN ANALYZE's.

use yagpcc_proto::ext::v1::QueryPlan;

use super::{
    plans::AT_ONCE,
    progress::{TABLES, begin, node},
};
use crate::rig::{Described, Figures, Rig, Setup, tests_for};

tests_for! {
    together [time_goes_to_the_node_that_takes_it]
    lean: 15 Lean, detail_12: 12 Detail, lean_18: 18 Lean,
}

/// The same expensive expression in several places, each with the title of the node that evaluates it.
pub const PLACES: [(&str, &str); 5] = [
    ("select max(short.m) from long join short on short.n = long.m where DEAR > 'a'", "Seq Scan on long"),
    ("select max(short.m) from long join short on short.n = long.m and DEAR > short.m::text", "Hash Join"),
    ("select max(DEAR) from long join short on short.n = long.m", "Aggregate"),
    // Two scans have the same function, and so have two joins.
    (
        "select count(*) from (select n from long x union all select n from long y where DEAR > 'a') both_",
        "Seq Scan on long",
    ),
    (
        "select count(*) from long join short x on x.n = long.m and DEAR > x.m::text left join short y on y.n = x.m + long.n",
        "Hash Join",
    ),
];

/// Runs each statement until it has been sampled for a while. Nearly all of that must be in the named node.
pub fn check_places(rig: &Rig, places: &[(&str, &str)]) {
    let mut admin = rig.server.connect();
    for (sql, title) in places {
        let mut client = begin(rig, &sql.replace("DEAR", "md5(repeat(s, 3000))"));
        let sampled = |plan: &QueryPlan| -> f64 {
            plan.nodes.iter().map(|node| node.cpu_seconds() - node.estimated_cpu_seconds).sum()
        };
        let key = rig.running(&client).key();
        let plan = rig.plan_when(key, "samples", |plan| sampled(plan) > 0.25);
        rig.plan_when(key, &format!("{title} to have had it all in {sql}"), |_| {
            node(&plan, title).cpu_seconds() - node(&plan, title).estimated_cpu_seconds > 0.8 * sampled(&plan)
        });
        let all: f64 = plan.nodes.iter().map(yagpcc_proto::ext::v1::PlanNode::cpu_seconds).sum();
        assert!(all <= rig.stat(key).cpu() + 0.1, "its nodes have {all} s, which is more than it has");
        admin.run(&format!("select pg_cancel_backend({})", client.pid));
        client.receive();
    }
}

fn time_goes_to_the_node_that_takes_it(setup: Setup) {
    let rig = setup.start_with(&["max_parallel_workers_per_gather = 0"], AT_ONCE);
    let mut holder = rig.server.connect();
    holder.run(&format!("{TABLES} analyze"));
    check_places(&rig, &PLACES);
    let parallel = "set max_parallel_workers_per_gather = 2; set parallel_leader_participation = off; PARALLEL \
        select max(DEAR) from long";
    check_places(&rig, &[(parallel, "Partial Aggregate")]);
    // A scan with no filter and no projection leaves none of the executor's own functions on the stack.
    holder.run("create function spin() returns setof int language plpgsql as 'begin loop end loop; end'");
    let bare =
        "select max(n) from (select * from generate_series(1, 2) n union all select * from spin()) both_";
    check_places(&rig, &[(bare, "Function Scan on spin")]);
    if holder.value::<String>("set jit = on; select pg_jit_available()") == "t" {
        let compiled = format!("set jit = on; set jit_above_cost = 0; {}", PLACES[1].0);
        check_places(&rig, &[(&compiled, PLACES[1].1)]);
    }

    holder.run("begin; delete from doomed where n = 500");
    let blocked = begin(&rig, "update doomed set m = 0");
    rig.plan_when(rig.running(&blocked).key(), "the update's wait", |plan| {
        node(plan, "Update").waits.is_some_and(|waits| waits.lock_seconds > 0.1)
            && node(plan, "Seq Scan").waits.is_none()
    });
}
