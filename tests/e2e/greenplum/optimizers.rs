//! Which optimizer made a plan, against what the server says, and what is shown of append-optimized tables.

use nix::sys::signal::Signal;
use yagpcc_present::units::key;
use yagpcc_proto::PlanGenerator;
use yagpcc_tests::{Postgres, greenplum_log::Logs};

use super::{cluster_tests, start, watch, with_tables};
use crate::{
    command_line::printed,
    history::wait_for,
    rig::{Described, Figures, Level},
};

cluster_tests! {
    together [a_fallback_from_gporca_is_shown]
    detail: Detail, lean: Lean,
}

cluster_tests! {
    together [buffers_are_said_to_leave_out_append_optimized_tables]
    at_detail: Detail,
}

/// Long enough for a sample to find it at `lean`.
const PLAIN: &str = "select count(*) from small where n > 1 or pg_sleep(1 + n - n) is null";
/// GPORCA does not plan a query that reads the catalog.
const WITH_CATALOG: &str =
    "select count(*) from small, pg_am where amname = 'btree' and (n > 1 or pg_sleep(1 + n - n) is null)";

/// Its interconnect is closed before it sends anything to the client.
const WRITE: &str = "create table counted as select count(*) from small, pg_am \
    where amname = 'btree' and (n > 1 or pg_sleep(1 + n - n) is null) distributed randomly";
/// GPORCA gives up on this one too, and plans the statement in the function.
const CALL: &str = "select plain() from pg_am where amname = 'btree'";

fn a_fallback_from_gporca_is_shown(level: Level) {
    let server = with_tables(Postgres::start_greenplum(&["optimizer_log_failure = all"]));
    let mut rig = watch(level, server, "--plan-after 0s");
    let mut logs = Logs::default();
    let mut client = rig.server.connect();
    client.run(&format!(
        "create function plain() returns bigint language plpgsql as $$ declare found bigint; \
         begin {PLAIN} into found; return found; end $$"
    ));
    let mut shown = Vec::new();
    for (optimizer, sql, generator, words) in [
        ("on", PLAIN, PlanGenerator::Optimizer, "GPORCA"),
        ("on", WITH_CATALOG, PlanGenerator::Planner, "Postgres planner, after GPORCA fell back"),
        ("on", WRITE, PlanGenerator::Planner, "Postgres planner, after GPORCA fell back"),
        ("on", CALL, PlanGenerator::Planner, "Postgres planner, after GPORCA fell back"),
        ("off", WITH_CATALOG, PlanGenerator::Planner, "Postgres planner"),
    ] {
        client.run(&format!("set optimizer = {optimizer}"));
        logs.new_lines(&rig.server);
        let stat = rig.finished(&mut client, sql);
        let lines = logs.new_lines(&rig.server);
        let fell_back = lines.iter().any(|line| line.message.contains("failed to produce plan"));
        assert_eq!(
            (stat.info().generator(), stat.info().optimizer_fell_back),
            (generator, fell_back),
            "{sql}"
        );
        shown.push((key(stat.query_key), format!("Optimizer      {words}\n")));
    }
    // After a restart they come from history.
    for _ in 0..2 {
        for (key, line) in &shown {
            let page = printed(&rig, &["query", key]);
            assert!(page.contains(line), "{line} is not in {page}");
        }
        rig.agent = rig.agent.stop(Signal::SIGTERM).start();
    }
}

fn buffers_are_said_to_leave_out_append_optimized_tables(level: Level) {
    let rig = start(level, &[]);
    let mut client = rig.server.connect();
    client.run("create table appended with (appendonly = true) as select * from big distributed by (n)");
    rig.finished(&mut client, "select count(s) from appended");
    let stat = rig.finished(&mut client, "select max(s) from appended");
    let blocks = stat.executor().shared_blks_hit + stat.executor().shared_blks_read;
    assert!(stat.system().rchar > 8 << 20 && blocks < 100, "{stat:?}");

    wait_for(&rig.agent, "select max(s) from appended", 1);
    let note = "append-optimized tables are read and written without buffers";
    let key = key(stat.query_key);
    for arguments in [&["query", &key][..], &["history", "top", "--sort", "shared_blks_hit"]] {
        let output = rig.agent.cli(arguments);
        assert!(crate::rig::printed(&output).unwrap().contains(note), "{arguments:?}");
    }
    assert!(
        rig.agent.http(&format!("GET /query/{key}"), &[&rig.agent.bearer("read")], "").body.contains(note)
    );
}
