//! The load of a cluster, by host.

use std::{
    thread::sleep,
    time::{Duration, SystemTime},
};

use nix::sys::signal::Signal;
use yagpcc_proto::ext::v1::{GetInterferenceRequest, HistoryFilter};
use yagpcc_tests::Postgres;

use super::{cluster_tests, hosts, watch};
use crate::{
    history::{
        incidents::{Hog, active_seconds, contention_for_cpu, during, load, moment, pin_to_first_cpu},
        wait_for,
    },
    rig::{Described, Figures, Level, assert_near},
};

cluster_tests! {
    alone [a_busy_segment_shows_on_its_host_with_the_program_that_slowed_it]
    lean: Lean,
}

cluster_tests! {
    together [a_wait_in_a_queue_is_in_the_load_under_the_queues_name, nobody_is_blamed_for_an_external_tables_program]
    at_detail: Detail,
}

fn a_busy_segment_shows_on_its_host_with_the_program_that_slowed_it(level: Level) {
    let mut spread = hosts::spread(level, |launch, _| launch);
    let mut client = spread.rig.server.connect();
    client.run(
        "create function spin_on(segment int) returns int immutable language plpgsql as $$ begin \
         while segment = 1 and clock_timestamp() < now() + interval '8 s' loop end loop; return 1; end $$",
    );
    client.run(
        "create function own_pid() returns int language plpgsql as $$ begin return pg_backend_pid(); end $$",
    );
    let on_segments = "select own_pid() from gp_dist_random('gp_id')";
    for row in client.run(on_segments).rows {
        pin_to_first_cpu(row[0].parse().unwrap());
    }
    let hog = Hog::start();
    let began = SystemTime::now();
    let stat = hosts::run(
        &spread.rig.agent,
        &mut client,
        "select spin_on(gp_segment_id) from gp_dist_random('gp_id')",
    );
    drop(hog);
    spread.rig.agent = spread.rig.agent.stop(Signal::SIGTERM).start();
    let agent = &spread.rig.agent;

    let own = HistoryFilter { query_ids: vec![stat.info().query_id], ..during(began, SystemTime::now()) };
    let by_host = load(agent, &own, "host,wait", 1);
    let waited = active_seconds(&by_host, "sdw1 CPU wait");
    assert_near("the CPU time", active_seconds(&by_host, "sdw1 CPU") - waited, stat.cpu(), 0.1, 1.2);
    assert_near("the wait for a CPU", waited, 8.0 - stat.cpu(), 0.1, 1.2);
    assert!(active_seconds(&by_host, "sdw0") < 0.5, "{by_host:?}");
    assert_near("the session's time", active_seconds(&by_host, ""), 8.0, 0.0, 1.5);
    let running = moment(agent, began + Duration::from_secs(5)).statements.remove(0);
    assert_eq!((running.query_key, &*running.waits[0].host), (Some(stat.key()), "sdw1"));

    let first = contention_for_cpu(agent, stat.key()).competitors.remove(0);
    assert!(first.process == Hog::NAME && first.host == "sdw1" && first.share > 0.5, "{first:?}");
}

fn a_wait_in_a_queue_is_in_the_load_under_the_queues_name(level: Level) {
    let rig = watch(level, Postgres::start_greenplum(&["gp_resource_manager = queue"]), "");
    rig.server
        .connect()
        .run("create table one as select 1 as n distributed randomly; grant select on one to public");
    rig.server.connect().run("create resource queue reports with (active_statements = 1)");
    rig.server.connect().run("create role analyst login resource queue reports");
    let [mut first, mut second] = [(); 2].map(|()| rig.server.try_connect("analyst", "postgres").unwrap());
    let began = SystemTime::now();
    first.start("select pg_sleep(6 * n) from one");
    sleep(Duration::from_secs(1));
    second.run("select count(*) as queued from one");
    wait_for(&rig.agent, "as queued", 1);
    let agent = rig.agent.stop(Signal::SIGTERM).start();

    let by_wait = load(&agent, &during(began, SystemTime::now()), "group,wait", 1);
    assert_near(
        "the wait in the queue",
        active_seconds(&by_wait, "reports ResourceQueue:reports"),
        5.0,
        0.0,
        1.5,
    );
}

fn nobody_is_blamed_for_an_external_tables_program(level: Level) {
    let rig = watch(level, Postgres::start_greenplum(&[]), "");
    let mut client = rig.server.connect();
    client.run("create external web table slow (line text) execute 'sleep 1.5; echo x' on all format 'text'");
    // The first run reads the catalogs and the shell from the disk.
    client.run("select * from slow");
    let stat = hosts::run(&rig.agent, &mut client, "select line from slow");
    assert!(stat.time_breakdown.unwrap().disk > 0.5, "the wait counts as one for the disk: {stat:?}");
    let request = GetInterferenceRequest { query_key: Some(stat.key()), limit: 0 };
    let found = rig.agent.call(rig.agent.history().get_interference(request)).unwrap().contentions;
    assert!(found.iter().all(|contention| contention.resource == "CPU"), "{found:?}");
}
