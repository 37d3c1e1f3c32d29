//! Whom and what statements are charged to on Greenplum.

use yagpcc_model::UNKNOWN_LABEL;
use yagpcc_proto::QueryInfo;
use yagpcc_tests::{Client, Postgres, eventually, greenplum::by_version};

use super::{cluster_tests, control_groups::ControlGroups, watch};
use crate::{
    attribution::{ROLES, await_roles, check_changes, check_names_that_are_used_again},
    rig::{Described, Level, Rig},
};

cluster_tests! {
    together [a_pooled_connection_is_charged_rightly]
    detail: Detail, lean: Lean,
}

cluster_tests! {
    together [a_statement_is_in_the_queue_of_its_role]
    at_lean: Lean, at_procfs: Procfs,
}

cluster_tests! {
    together [a_statement_is_in_the_group_of_its_transaction]
    at_detail: Detail,
}

fn a_pooled_connection_is_charged_rightly(level: Level) {
    let rig = watch(level, Postgres::start_greenplum(&[]), "");
    rig.server.connect().run(ROLES);
    await_roles(&rig);
    check_changes(&rig);
    check_names_that_are_used_again(&rig);
}

/// Starts a statement that lasts, and returns it with what `admin` gets for `sql` meanwhile. `PID` stands for its pid.
fn while_running(rig: &Rig, client: &mut Client, admin: &mut Client, sql: &str) -> (QueryInfo, String) {
    const SLEEP: &str = "select count(pg_sleep(600)) from one";
    client.start(SLEEP);
    let running = eventually("the statement", || Some(rig.running(client)).filter(|it| it.text() == SLEEP));
    // An agent that has just started has yet to read the names.
    rig.stat_when(running.key(), "its queue's name", |stat| stat.info().resource_queue != UNKNOWN_LABEL);
    let answer: String = admin.value(&sql.replace("PID", &client.pid.to_string()));
    admin.run(&format!("select pg_cancel_backend({})", client.pid));
    client.receive();
    (rig.stat_when(running.key(), "its end", |stat| stat.completed).info().clone(), answer)
}

const ONE_ROW: &str = "create table one as select 1 n distributed by (n); grant select on one to public";

fn a_statement_is_in_the_queue_of_its_role(level: Level) {
    const HELD_QUEUE: &str = "\
        select coalesce(max(rsqname::text), '') from pg_locks, pg_resqueue q \
        where locktype = 'resource queue' and objid = q.oid and pid = PID";
    let server = Postgres::start_greenplum(&["gp_resource_manager = queue"]);
    let mut admin = server.connect();
    admin.run(ONE_ROW);
    admin.run("create resource queue narrow with (active_statements = 1)");
    admin.run("create role reports resource queue narrow; create role analyst login in role reports");
    let rig = watch(level, server, "");

    let mut analyst = rig.server.try_connect("analyst", "postgres").unwrap();
    for (change, queue) in [("reset role", "pg_default"), ("set role reports", "narrow")] {
        analyst.run(change);
        let (info, held) = while_running(&rig, &mut analyst, &mut admin, HELD_QUEUE);
        assert_eq!([&*info.resource_queue, &held, &info.rsgname], [queue, queue, ""]);
    }

    // A session stays in its queue when its role is given another, and a superuser is in none.
    admin.run("alter role reports resource queue none");
    for (client, queue) in [(&mut analyst, "narrow"), (&mut rig.server.connect(), "")] {
        let (info, held) = while_running(&rig, client, &mut admin, HELD_QUEUE);
        assert_eq!([&*info.resource_queue, &held], [queue, queue]);
    }
}

fn a_statement_is_in_the_group_of_its_transaction(level: Level) {
    const GROUP: &str = "select group_of(pg_backend_pid())";
    let groups = ControlGroups::new();
    let server = Postgres::start_greenplum(&[groups.setting]);
    let mut admin = server.connect();
    admin.run(ONE_ROW);
    // A role does not see the group of a session that another has logged in to.
    admin.run(
        "create function group_of(int) returns text security definer language sql \
         as 'select rsgname::text from pg_stat_activity where pid = $1'",
    );
    let limits = by_version("cpu_rate_limit = 10, memory_limit = 15", "cpu_max_percent = 50");
    admin.run(&format!("create resource group narrow with (concurrency = 2, {limits})"));
    admin.run("create role reports resource group narrow; create role analyst login in role reports");
    let rig = watch(level, server, "");

    let mut analyst = rig.server.try_connect("analyst", "postgres").unwrap();
    eventually("the names of the groups", || {
        analyst.run("select 1");
        (rig.last(&mut analyst).info().rsgname == "default_group").then_some(())
    });
    let mut shown = Vec::new();
    for change in ["set application_name = 'job'", "set role reports", "begin", "reset role", "commit"] {
        analyst.run(change);
        analyst.run("select pg_stat_clear_snapshot()");
        shown.push(analyst.value::<String>(GROUP));
    }
    assert_eq!(shown, ["default_group", "narrow", "narrow", "narrow", "default_group"]);
    let all = rig.since(&mut analyst);
    let charged: Vec<_> =
        all.iter().filter(|it| it.text() == GROUP).map(|it| it.info().rsgname.clone()).collect();
    assert_eq!(charged, shown);

    // A poll that finds a statement in its group takes none of its other labels away.
    analyst.run("set role reports");
    let (info, group) =
        while_running(&rig, &mut analyst, &mut admin, &GROUP.replace("pg_backend_pid()", "PID"));
    assert_eq!([&*info.rsgname, &info.role_name, &info.application_name], [&*group, "reports", "job"]);
}
