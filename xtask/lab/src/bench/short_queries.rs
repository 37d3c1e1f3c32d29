//! Throughput lost under pgbench, to the agent and to `pg_stat_statements` with `pg_stat_kcache`.

use std::{fs, sync::atomic::AtomicBool};

use anyhow::Result;
use xtask::task::{OverheadOptions, Part};
use yagpcc_tests::{Client, Postgres};

use super::{
    allowed_cpus,
    comparison::{self, Rival},
    pgbench::{Pgbench, Script},
};

const WORKLOADS: [(Part, &str, Script); 4] = [
    (Part::Simple, "`pgbench -S`, simple", Script::built_in("-S -M simple", 1)),
    (Part::Prepared, "`pgbench -S`, prepared", Script::built_in("-S -M prepared", 1)),
    (Part::TpcB, "TPC-B, simple", Script::built_in("-M simple", 7)),
    (Part::Shapes, "`pgbench -S` with a new shape each", Script::custom("-M simple -f shapes.sql", 1)),
];

/// The peer ignores aliases, and so has it easier.
const SHAPES: &str = "\\set aid random(1, 1000000)\n\\set n random(1, 1000000000)\n\
    select abalance as c:n from pgbench_accounts where aid = :aid;\n";

/// The two extensions that the agent is compared with. They stay loaded, and are switched by their own settings.
struct Peer {
    admin: Client,
    /// Whether query ids are computed even while the peer is off. A prepared statement gets its id once, and the
    /// extensions skip one that has none.
    keeps_ids: bool,
}

impl Peer {
    fn set(&mut self, track: &str, ids: &str) {
        for (name, value) in
            [("pg_stat_statements.track", track), ("pg_stat_kcache.track", track), ("compute_query_id", ids)]
        {
            self.admin.run(&format!("alter system set {name} = '{value}'"));
        }
        self.admin.run("select pg_reload_conf()");
    }
}

impl Rival for Peer {
    fn name(&self) -> &'static str {
        "pg_stat_statements and pg_stat_kcache"
    }

    fn switch_on(&mut self) {
        self.set("top", "on");
    }

    fn switch_off(&mut self) {
        self.set("none", if self.keeps_ids { "on" } else { "off" });
    }

    fn seen(&mut self) -> u64 {
        self.admin.value(
            "select coalesce(sum(calls), 0) from pg_stat_statements join pg_stat_kcache() using (queryid)",
        )
    }
}

/// Prints the table, and returns the checks that failed.
pub fn run(
    wanted: &dyn Fn(Part) -> bool,
    options: &OverheadOptions,
    stop: &AtomicBool,
) -> Result<Vec<String>> {
    let workloads: Vec<_> = WORKLOADS.into_iter().filter(|workload| wanted(workload.0)).collect();
    let mut failures = Vec::new();
    if workloads.is_empty() {
        return Ok(failures);
    }
    let preload = "shared_preload_libraries = 'pg_stat_statements, pg_stat_kcache'";
    let server = Postgres::start(
        15,
        &[preload, "shared_buffers = 1GB", "max_wal_size = 20GB", "checkpoint_timeout = 1h"],
    );
    server.pgbench("-i -q -s 10");
    fs::write(server.directory().join("shapes.sql"), SHAPES)?;
    server.connect().run("create extension pg_stat_statements; create extension pg_stat_kcache");

    comparison::print_heading();
    for (part, name, script) in workloads {
        let mut peer = Peer { admin: server.connect(), keeps_ids: part == Part::Prepared };
        peer.switch_off();
        peer.admin.run("select pg_stat_statements_reset(), pg_stat_kcache_reset()");
        let load = Pgbench { server: &server, script, cpus: allowed_cpus()?, is_pinned: !options.unpinned };
        failures.extend(comparison::run(name, &server, &load, Some(&mut peer), options, stop)?);
    }
    Ok(failures)
}
