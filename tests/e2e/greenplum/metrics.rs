//! Queues, and CPU time by segment and by shape, in `/metrics`.

use yagpcc_tests::{Agent, Client, Hook, Postgres, cpu_seconds, eventually, greenplum::by_version};

use super::{cluster_tests, control_groups::ControlGroups, hosts::spread, start, with_tables};
use crate::{
    console::{
        shipped::{Queues, check_names, check_panels, show_a_hit, start_prometheus, with_a_rule},
        workload::culprit,
    },
    rig::{Level, Rig, Setup},
};

cluster_tests! {
    together [a_resource_queue_has_its_length]
    detail: Detail, procfs: Procfs,
}

cluster_tests! {
    together [a_resource_group_has_its_length_and_every_panel_has_data]
    at_lean: Lean,
}

cluster_tests! {
    together [each_segment_has_its_cpu_time_with_one_agent_and_with_one_for_each_host]
    with_detail: Detail, with_lean: Lean,
}

/// Sorts on each segment until that spills, and then sleeps there.
const SPILL_AND_SLEEP: &str = "\
    select count(*) from (select rank() over (partition by n order by s) r from big) ranked \
    where pg_sleep(600 + r) is not null";

/// Gives the only place in `narrow` to one session, and checks the two that wait for it. Returns all three.
fn check_queue(rig: &Rig, kind: &str, wait: &str) -> [Client; 3] {
    let length = |queue| rig.agent.scrape().value_by("queue_length", "queue", queue);
    eventually("the empty queue", || (length("narrow") == Some(0.0)).then_some(()));
    let mut clients = [(); 3].map(|()| rig.server.try_connect("analyst", "postgres").unwrap());
    clients[0].run("set optimizer = off; set statement_mem = '1MB'");
    clients[0].start(SPILL_AND_SLEEP);
    rig.stat_when(rig.running(&clients[0]).query_key.unwrap(), "its segments", |stat| stat.slices == 2);
    for client in &mut clients[1..] {
        client.start("select count(*) from small");
    }
    let by_server = match kind {
        "queue" => "select rsqwaiters from pg_resqueue_status where rsqname = 'narrow'",
        _ => {
            "select num_queueing from pg_resgroup_get_status(null) s join pg_resgroup g on g.oid = s.groupid where rsgname = 'narrow'"
        }
    };
    let mut admin = rig.server.connect();
    eventually("both to be queued", || (admin.value::<u32>(by_server) == 2).then_some(()));
    let scrape = eventually("both in the queue", || {
        Some(rig.agent.scrape()).filter(|scrape| {
            scrape.value_by("queue_length", "queue", "narrow") == Some(2.0)
                && scrape.value_by("queue_longest_wait_seconds", "queue", "narrow") > Some(1.0)
        })
    });
    let queues = scrape.all("queue_length");
    assert!(queues.len() > 1 && queues.iter().all(|queue| queue.labels["kind"] == kind), "{queues:?}");
    assert_eq!(scrape.value_by("active_sessions", "wait", wait), Some(2.0));
    assert_eq!(scrape.only("longest_lock_wait_seconds").map(|longest| longest.value), Some(0.0));

    for figure in ["longest_statement", "oldest_transaction", "largest_spill"] {
        culprit(&rig.agent, figure, &clients[0], "ranked");
    }
    let files =
        rig.server.segments.iter().flat_map(|it| it.data().join("base/pgsql_tmp").read_dir().unwrap());
    let on_disk: u64 = files.map(|file| file.unwrap().metadata().unwrap().len()).sum();
    eventually(&format!("a spill of {on_disk} bytes"), || {
        rig.agent
            .scrape()
            .only("largest_spill_bytes")
            .filter(|spill| (spill.value - on_disk as f64).abs() < 1.0)
    });
    clients
}

fn a_resource_queue_has_its_length(level: Level) {
    let rig = start(level, &["gp_resource_manager = queue"]);
    let mut admin = rig.server.connect();
    admin.run("create resource queue narrow with (active_statements = 1)");
    admin.run("create role analyst login resource queue narrow; grant select on big, small to analyst");
    let [first, mut second, mut third] = check_queue(&rig, "queue", "ResourceQueue");
    admin.run(&format!("select pg_cancel_backend({})", first.pid));
    assert!(second.receive().error.is_none() && third.receive().error.is_none());
    eventually("the queue to be empty", || {
        (rig.agent.scrape().value_by("queue_length", "queue", "narrow") == Some(0.0)).then_some(())
    });
}

fn a_resource_group_has_its_length_and_every_panel_has_data(level: Level) {
    let groups = ControlGroups::new();
    let server = with_tables(Postgres::start_greenplum(&[groups.setting]));
    let hook = Hook::start(None);
    let agent =
        with_a_rule(Setup { major: 0, level }.launch(&server, "--min-precise-duration 0s"), &hook).start();
    agent.wait_for_first_poll();
    let rig = Rig { agent, server };
    let prometheus = start_prometheus(&rig.agent);
    let mut admin = rig.server.connect();
    let limits = by_version("cpu_rate_limit = 10, memory_limit = 15", "cpu_max_percent = 50");
    admin.run(&format!("create resource group narrow with (concurrency = 1, {limits})"));
    admin.run("create role analyst login resource group narrow; grant select on big, small to analyst");
    let _clients = check_queue(&rig, "group", "ResourceGroup");

    let mut waiter = rig.server.connect();
    admin.run("begin; select pg_advisory_xact_lock(1)");
    waiter.start("select pg_advisory_lock(1)");
    culprit(&rig.agent, "longest_lock_wait", &waiter, "pg_advisory_lock");
    check_names(&rig.agent.scrape(), Queues::Present);
    eventually("a shape's CPU time to grow", || {
        admin.run(super::JOIN);
        prometheus.query("rate(yagpcc_shape_cpu_seconds_total[5m]) > 0").pop()
    });
    show_a_hit(&prometheus, &mut admin);
    check_panels(&prometheus, Queues::Present);
}

/// What a session's executors have used on each segment, by the kernel's counters.
fn used_on_segments(cluster: &Postgres, client: &Client) -> Vec<f64> {
    let token = format!(" con{} ", client.session);
    let on_segment = |segment: &Postgres| {
        let executors = segment.children().into_iter().filter(|(_, title)| title.contains(&token));
        executors.map(|(pid, _)| cpu_seconds(pid)).sum()
    };
    cluster.segments.iter().map(on_segment).collect()
}

/// The CPU time of segment 0, of segment 1, and of all shapes.
fn counted(agent: &Agent) -> [f64; 3] {
    let scrape = agent.scrape();
    let segment = |index| scrape.value_by("segment_cpu_seconds_total", "segment", index).unwrap();
    [segment("0"), segment("1"), scrape.all("shape_cpu_seconds_total").iter().map(|shape| shape.value).sum()]
}

fn each_segment_has_its_cpu_time_with_one_agent_and_with_one_for_each_host(level: Level) {
    let spread = spread(level, |launch, _| launch);
    let server = &spread.rig.server;
    let agents = [&spread.rig.agent, &spread.reference];
    let mut admin = server.connect();
    admin.run(
        "create function spin_then_sleep(segment int, seconds int) returns int language plpgsql as $$ begin \
         for round in 1..(1 + 2 * segment) * 3000000 loop segment := segment + 0; end loop; \
         perform pg_sleep(seconds); return 1; end $$",
    );
    let spin =
        |seconds| format!("select spin_then_sleep(gp_segment_id, {seconds}) from gp_dist_random('gp_id')");
    let mut client = server.connect();
    client.run("set gp_vmem_idle_resource_timeout = 0");
    let before = agents.map(counted);
    let check = |client: &Client, what: &str| {
        for (agent, before) in agents.into_iter().zip(before) {
            eventually(what, || {
                let used = used_on_segments(server, client);
                let expected = [used[0], used[1], used[0] + used[1]];
                let now = counted(agent);
                let is_near = |index: usize| {
                    (now[index] - before[index] - expected[index]).abs() < 0.03 * expected[index] + 0.1
                };
                (0..3).all(is_near).then_some(())
            });
        }
    };
    client.run(&spin(0));
    check(&client, "a statement that has ended");
    client.start(&spin(600));
    let is_asleep = |segment: &Postgres| {
        let mut executors =
            segment.children().into_iter().filter(|(_, title)| title.contains("MPPEXEC SELECT"));
        executors.any(|(pid, _)| {
            let call = std::fs::read_to_string(format!("/proc/{pid}/wchan")).unwrap_or_default();
            call.contains("poll")
        })
    };
    eventually("both to sleep", || server.segments.iter().all(is_asleep).then_some(()));
    check(&client, "a statement that runs");

    admin.run(&format!("select pg_cancel_backend({})", client.pid));
    assert!(client.receive().error.is_some());
    for agent in agents {
        super::hosts::run(agent, &mut client, "select count(*) from small");
    }
    check(&client, "the same statement after its end");

    let hosts = |agent: &Agent| {
        let segments = agent.scrape().all("segment_cpu_seconds_total");
        segments.iter().map(|segment| segment.labels["segment_host"].clone()).collect::<Vec<_>>()
    };
    assert_eq!(hosts(agents[0]), ["mdw", "sdw0", "sdw1"]);
}
