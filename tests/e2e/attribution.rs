//! Whom and what statements are charged to: application, client, role and tags.
//!
//! The reference is what `pg_stat_activity` and `current_user` tell the session itself.

use std::time::{Duration, Instant};

use nix::sys::signal::Signal;
use yagpcc_proto::{QueryInfo, QueryStat, ext::v1::ListCostliestQueriesRequest};
use yagpcc_tests::{
    Agent, Client, Postgres, eventually,
    message::{extended, query, sync},
    signal,
};

use crate::rig::{Described, Rig, Setup, assert_near, burn, seconds, tests_for};

tests_for! {
    together [a_pooled_connection_is_charged_rightly]
    detail_12: 12 Detail, lean_15: 15 Lean, portable_18: 18 Portable,
}

tests_for! {
    together [labels_and_prepared_sql_outlive_the_agent_and_follow_a_new_name]
    detail: 18 Detail, lean: 12 Lean, procfs: 15 Procfs,
}

tests_for! {
    together [estimates_are_divided_among_applications_roles_and_tags]
    sampled: 15 Sampled,
}

pub const ROLES: &str = "\
    create role reports; create role auditor; \
    create function as_auditor() returns name security definer language plpgsql as \
        $$ begin return (select usename from pg_user limit 1); end $$; \
    alter function as_auditor() owner to auditor";

const OWN_LABELS: &str =
    "select application_name, usename, current_user from pg_stat_activity where pid = pg_backend_pid()";

/// What a pool's clients do to their connection, one statement after the other.
const CHANGES: [&str; 24] = [
    "set application_name = 'billing'",
    "set application_name = 'b'",
    "select set_config('application_name', 'by function', false)",
    "set role reports",
    "select as_auditor()",
    "reset role",
    "begin",
    "set local application_name = 'local'",
    "set local role auditor",
    "commit",
    "begin",
    "set application_name = 'undone'",
    "savepoint inner_work",
    "set role reports",
    "rollback to inner_work",
    "rollback",
    "set session authorization auditor",
    "reset session authorization",
    "reset application_name",
    "set application_name = 'discarded'",
    "set role auditor",
    "discard all",
    "select set_config('application_name', 'failed', false)::int",
    "select 'the end'",
];

/// The application, the user and the role in effect.
fn labels(info: &QueryInfo) -> Vec<String> {
    [&info.application_name, &info.user_name, &info.role_name].map(Clone::clone).into()
}

/// Waits until the agent has the names of [`ROLES`], as a running agent has those of all but the newest roles.
pub fn await_roles(rig: &Rig) {
    let mut client = rig.server.connect();
    client.run("set session authorization auditor");
    eventually("the names of the roles", || {
        client.run("select 1");
        (rig.last(&mut client).info().role_name == "auditor").then_some(())
    });
}

/// Runs [`CHANGES`] with no pause. Each statement must have the labels that the server showed just before it.
pub fn check_changes(rig: &Rig) {
    let mut client = rig.server.connect();
    rig.since(&mut client);
    let mut expected = Vec::new();
    for (index, change) in CHANGES.into_iter().enumerate() {
        let forget_snapshot = "select pg_stat_clear_snapshot()";
        client.run(forget_snapshot);
        let shown = client.run(OWN_LABELS).rows.remove(0);
        let reply = client.exchange(&if index % 2 == 0 {
            [query(change), Vec::new()]
        } else {
            [extended(change), sync()]
        });
        assert_eq!(reply.error.is_some(), change.contains("failed"), "{change}: {:?}", reply.error);
        expected.extend([forget_snapshot, OWN_LABELS, change].map(|text| (text.to_owned(), shown.clone())));
    }
    let all = rig.all_since(&mut client);
    let top_level = all.iter().filter(|stat| stat.query_level == 0);
    let charged: Vec<_> = top_level.map(|stat| (stat.text().to_owned(), labels(stat.info()))).collect();
    assert_eq!(charged, expected);
    for step in all.iter().filter(|stat| stat.text().contains("from pg_user")) {
        assert_eq!(step.info().role_name, "reports", "a function's owner is not charged");
    }
}

fn a_pooled_connection_is_charged_rightly(setup: Setup) {
    let rig = setup.start(&["log_hostname = on"]);
    let mut client = rig.server.connect();
    client.run(ROLES);
    await_roles(&rig);
    check_changes(&rig);

    // `SET ROLE` tells the name of a role that no poll has seen.
    client.run("begin; create role newest");
    client.run("set role newest");
    client.run("set application_name = 'etl password=hunter2'");
    client.run("select 1");
    let last = rig.last(&mut client);
    assert_eq!((&*last.info().role_name, &*last.info().client_addr), ("newest", ""));
    assert_eq!(last.info().application_name, "etl password=********");
    client.run("rollback");

    if setup.is_detail() {
        let parts = ["set application_name = 'a'", "select 1", "set application_name = 'b'", "select 2"];
        rig.since(&mut client);
        client.run(&parts.join("; "));
        client.exchange(&[parts.map(extended).concat(), sync()]);
        let all = rig.since(&mut client);
        let applications: Vec<_> = all.iter().map(|stat| &stat.info().application_name).collect();
        assert_eq!(applications, ["", "a", "a", "b", "b", "a", "a", "b"]);
    }

    let address = "select host(client_addr) from pg_stat_activity where pid = pg_backend_pid()";
    let printed =
        rig.server.tool("psql").args(["-XAtc", address, &rig.server.url()]).output().unwrap().stdout;
    let over_tcp =
        eventually("psql's statement", || costliest(&rig.agent).into_iter().find(|it| it.text() == address));
    assert_eq!(over_tcp.info().client_addr, String::from_utf8_lossy(&printed).trim());
    assert_eq!(over_tcp.info().application_name, "psql");

    check_names_that_are_used_again(&rig);
}

/// A session that has ended before the agent reads its records still has each `EXECUTE` under the SQL that it ran.
pub fn check_names_that_are_used_again(rig: &Rig) {
    let mut client = rig.server.connect();
    let session = client.session;
    signal(rig.agent.pid(), Signal::SIGSTOP);
    for column in ["first_sql", "second_sql"] {
        client.run(&format!("prepare p(int) as select $1 as {column}"));
        client.run("execute p(1)");
        client.run("deallocate p");
    }
    drop(client);
    signal(rig.agent.pid(), Signal::SIGCONT);
    let executed = eventually("both statements", || {
        let mut all = rig.agent.statements(session);
        all.retain(|stat| stat.text().starts_with("execute"));
        (all.len() == 2).then_some(all)
    });
    let texts: Vec<_> = executed.iter().map(Described::text).collect();
    assert_eq!(texts, ["first_sql", "second_sql"].map(|it| format!("execute p(1) /* select $1 as {it} */")));
    assert_ne!(executed[0].info().query_id, executed[1].info().query_id);
}

/// The top-level statements and the buckets that the agent holds.
fn costliest(agent: &Agent) -> Vec<QueryStat> {
    let request = ListCostliestQueriesRequest { limit: 10_000, ..ListCostliestQueriesRequest::default() };
    agent.call(agent.ext().list_costliest_queries(request)).unwrap().queries
}

fn shown_by_server(admin: &mut Client, column: &str, client: &Client) -> String {
    admin.value(&format!("select {column} from pg_stat_activity where pid = {}", client.pid))
}

fn labels_and_prepared_sql_outlive_the_agent_and_follow_a_new_name(setup: Setup) {
    const STEPS: &str =
        "select pg_advisory_lock(1), set_config('application_name', 'step 2', false), pg_advisory_lock(2)";
    let server = Postgres::start(setup.major, &[]);
    let mut admin = server.connect();
    admin.run("create role reports; create role before login in role reports");
    admin.run("select pg_advisory_lock(1), pg_advisory_lock(2)");
    let mut client = server.try_connect("before", "postgres").unwrap();
    client.run(&format!("set application_name = 'nightly'; set role reports; prepare job as {STEPS}"));

    let agent = setup.launch(&server, "--min-precise-duration 0s").start();
    agent.wait_for_first_poll();
    let mut rig = Rig { agent, server };
    client.start("execute job");
    let key = rig.running(&client).key();
    let as_it_began = |stat: &QueryStat| {
        labels(stat.info()) == ["nightly", "before", "reports"]
            && stat.text() == format!("execute job /* {STEPS} */")
    };
    rig.stat_when(key, "its labels and its SQL", as_it_began);

    admin.run("select pg_advisory_unlock(1)");
    eventually("its next step", || {
        (shown_by_server(&mut admin, "application_name", &client) == "step 2").then_some(())
    });
    rig.agent = rig.agent.stop(Signal::SIGTERM).start();
    assert_eq!(rig.running(&client).key(), key);
    rig.stat_when(key, "its labels after a restart", as_it_began);
    admin.run("select pg_advisory_unlock(2)");
    assert!(client.receive().error.is_none());
    assert!(as_it_began(&rig.stat_when(key, "its end", |stat| stat.completed)));

    admin.run("alter role before rename to after; alter role reports rename to analysts");
    let user = shown_by_server(&mut admin, "usename", &client);
    rig.session_when(&client, "its new name", |session| session.session_info.as_ref().unwrap().user == user);
    client.start("select pg_sleep(600)");
    assert_eq!(labels(rig.running(&client).info()), ["step 2", "after", "analysts"]);
}

fn estimates_are_divided_among_applications_roles_and_tags(setup: Setup) {
    let server = Postgres::start(setup.major, &[]);
    let mut client = server.connect();
    client.run(ROLES);
    client.run(&format!("prepare work as {}", burn(20_000)));
    let agent = setup.launch(&server, "--overhead-budget 20%").start();
    agent.wait_for_first_poll();

    let began = seconds(Some(std::time::SystemTime::now().into()));
    let clock = Instant::now();
    let mut rounds = 0_u32;
    while rounds < 300 || clock.elapsed() < Duration::from_secs(3) {
        client.run("set application_name = 'web'; reset role");
        (0..3).for_each(|_| _ = client.run("execute work /*route='list'*/"));
        client.run("set application_name = 'batch'; set role reports");
        client.run("execute work /*route='export'*/");
        rounds += 1;
    }
    let ended = began + clock.elapsed().as_secs_f64();
    client.run("reset role");

    let calls = |stat: &QueryStat| stat.aggregated_metrics.unwrap().calls as f64;
    let buckets = eventually("the estimates", || {
        let mut buckets = costliest(&agent);
        buckets.retain(|stat| stat.info().template_query_text.starts_with("execute work /* select count("));
        let last_end = buckets.iter().map(|stat| seconds(stat.end_time)).fold(0.0, f64::max);
        (last_end > ended - 0.3).then_some(buckets)
    });
    let all: f64 = buckets.iter().map(calls).sum();
    let mut of_web = 0.0;
    for bucket in &buckets {
        let info = bucket.info();
        let found = [&*info.application_name, &info.role_name, &info.tags["route"]];
        assert!(matches!(found, ["web", "postgres", "list"] | ["batch", "reports", "export"]), "{found:?}");
        of_web += if found[0] == "web" { calls(bucket) } else { 0.0 };
        let times = [bucket.start_time, bucket.end_time].map(seconds);
        assert!(
            times.iter().all(|time| (began - 0.05..ended + 0.05).contains(time)),
            "{times:?} in {began}..{ended}"
        );
    }
    assert_near("the calls", all, 4.0 * f64::from(rounds), 0.25, 0.0);
    assert_near("the share of the web", of_web / all, 0.75, 0.0, 0.07);
}
