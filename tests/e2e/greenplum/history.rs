//! Greenplum's statements in history, and history in Greenplum.

use nix::sys::signal::Signal;
use yagpcc_proto::ext::v1::QuerySlices;
use yagpcc_tests::{Postgres, eventually, greenplum_log::Logs};

use super::{JOIN, cluster_tests, watch, with_tables};
use crate::{
    history::{faults, floods, incidents, lasting, questions, reshape, upgrades, wait_for},
    rig::{Described, Level},
};

cluster_tests! {
    together [segments_and_slices_survive_a_restart, greenplum_answers_as_a_warehouse, a_flood_erases_no_slow_statement_in_greenplum, writing_history_leaves_the_logs_alone]
    at_detail: Detail,
}

cluster_tests! {
    alone [greenplum_loses_as_little_as_a_file]
    as_warehouse: Detail,
}

fn segments_and_slices_survive_a_restart(level: Level) {
    let mut server = with_tables(Postgres::start_greenplum(&[]));
    for arguments in [String::new(), format!("--history {}", server.url())] {
        let mut rig = watch(level, server, &arguments);
        let mut client = rig.server.connect();
        let keys = [JOIN, "select 1 / (n - 150001) from big"].map(|sql| rig.finished(&mut client, sql).key());
        rig.finished(&mut client, "select 1");
        let without_times = |mut it: QuerySlices| {
            it.slices.iter_mut().for_each(|it| (it.start_time, it.end_time) = (None, None));
            it
        };
        let answers = |rig: &crate::rig::Rig| {
            keys.map(|key| (lasting(rig.agent.query(key).unwrap()), without_times(rig.slices(key))))
        };
        let live = answers(&rig);
        rig.agent = rig.agent.stop(Signal::SIGTERM).start();
        assert!(live[0].1.slices.len() >= 7);
        assert_eq!(answers(&rig), live);
        server = rig.server;
    }
    let mut client = server.connect();
    assert_eq!(client.value::<u32>("select count(distinct gp_segment_id) from yagpcc.statements"), 2);
    let days = "select count(*) from pg_class where relname like 'slices_1_prt_d2%' and relkind = 'r'";
    eventually("a partition for the day", || (client.value::<u32>(days) > 0).then_some(()));
    questions::check_no_feedback(&Postgres::start_greenplum(&[]), "detail");
}

fn writing_history_leaves_the_logs_alone(level: Level) {
    let server = Postgres::start_greenplum(&[]);
    let arguments = format!("--history {}", server.url());
    let rig = watch(level, server, &arguments);
    let mut client = rig.server.connect();
    let mut logs = Logs::default();
    for round in 1..=3 {
        client.run("select pg_sleep(0.1)");
        wait_for(&rig.agent, "pg_sleep(0.1)", round);
        let lines = logs.new_lines(&rig.server);
        // A connection can be quietened only once it knows its server.
        let is_set_up =
            |message: &str| message.contains("pg_stat_get_activity") || message.contains("set_config");
        let others: Vec<_> = lines
            .iter()
            .filter(|line| line.session != client.session && !is_set_up(&line.message))
            .map(|line| &line.message)
            .collect();
        assert!(round == 1 || others.is_empty(), "{others:#?}");
    }
    assert!(!rig.server.log().contains("ERROR"));
}

fn greenplum_answers_as_a_warehouse(_: Level) {
    let warehouse = Postgres::start_greenplum(&[]);
    questions::statements_are_listed_ranked_and_grouped(Some(&warehouse));
    warehouse.connect().run("drop schema yagpcc cascade");
    questions::a_key_answers_the_same_after_restarts(Some(&warehouse));
    warehouse.connect().run("drop schema yagpcc cascade");
    questions::what_got_slower_is_found_and_what_is_old_goes(Some(&warehouse));
    warehouse.connect().run("drop schema yagpcc cascade");
    questions::a_change_of_plan_is_shown(Some(&warehouse));
    warehouse.connect().run("drop schema yagpcc cascade");
    upgrades::check_warehouse_upgrades(&warehouse);
    warehouse.connect().run("drop schema yagpcc cascade");
    upgrades::check_frozen_schemas(&warehouse);
    warehouse.connect().run("drop schema yagpcc cascade");
    reshape::check_renaming(&warehouse);
    warehouse.connect().run("drop schema yagpcc cascade");
    incidents::check_pile_up(Level::Detail, Some(&warehouse));
    warehouse.connect().run("drop schema yagpcc cascade");
    floods::check_bad_rows(&warehouse);
}

fn a_flood_erases_no_slow_statement_in_greenplum(_: Level) {
    floods::a_flood_is_counted_exactly_and_erases_no_slow_statement(Some(&Postgres::start_greenplum(&[])));
}

fn greenplum_loses_as_little_as_a_file(_: Level) {
    faults::a_kill_loses_two_seconds_at_most_and_a_stop_nothing(Some(&Postgres::start_greenplum(&[])));
}
