//! What only SQL can tell or do on Greenplum: locks on segments, queues, groups and actions.

use ::procfs::process::Process;
use nix::sys::signal::Signal;
use tonic::Code;
use yagpcc_proto::{
    GetGpSessionsReq, MoveQueryToResourceGroupRequest, QueryKey, QueryStatus, SessionInfo,
    action_service_client::ActionServiceClient,
};
use yagpcc_tests::{
    Client, Launch, Postgres, eventually,
    greenplum::{UTILITY_MODE, by_version},
    signal,
};

use super::{cluster_tests, control_groups::ControlGroups, start, watch, with_tables};
use crate::{
    actions::{cancel, terminate},
    command_line::doctor,
    rig::{Described, Level, Rig},
};

cluster_tests! {
    together [a_lock_on_a_segment_names_its_holder, a_frozen_segment_stops_neither_listing_nor_cancelling, a_queued_statement_is_waiting, resource_groups_queue_and_take_moved_statements]
    detail: Detail, lean: Lean, procfs: Procfs,
}

cluster_tests! {
    together [a_holder_in_utility_mode_is_named_as_it_is_listed]
    at_detail: Detail,
}

cluster_tests! {
    together [doctor_tests_every_segment_and_wants_a_superuser]
    commands: Auto,
}

#[track_caller]
fn info_when(rig: &Rig, client: &Client, what: &str, wanted: impl Fn(&SessionInfo) -> bool) -> SessionInfo {
    eventually(what, || rig.agent.session(client.session)?.session_info.filter(&wanted))
}

const ROW_LOCKS: [&str; 1] = ["gp_enable_global_deadlock_detector = on"];
const UPDATE: &str = "update small set m = 0 where n = 1";

fn a_lock_on_a_segment_names_its_holder(level: Level) {
    let rig = start(level, &ROW_LOCKS);
    let (mut holder, mut waiter) = (rig.server.connect(), rig.server.connect());
    holder.run(&format!("begin; {UPDATE}"));
    waiter.start(UPDATE);
    let info = info_when(&rig, &waiter, "its blocker", |info| info.blocked_by_sess_id != 0);
    assert_eq!(
        (&*info.state, info.blocked_by_sess_id, &*info.locked_item, &*info.wait_mode),
        ("blocked", holder.session.into(), "transactionid", "ShareLock")
    );
    let waits = by_version("waiting", "(wait_event_type = 'Lock') is true");
    assert!(
        !holder.value::<bool>(&format!(
            "select ({waits})::text from pg_stat_activity where pid = {}",
            waiter.pid
        )),
        "only the segment knows"
    );

    terminate(&rig.agent, holder.session.into(), 0).unwrap();
    assert!(waiter.receive().error.is_none());
    info_when(&rig, &waiter, "it to be idle", |info| {
        info.state == "idle" && !info.waiting && info.blocked_by_sess_id == 0
    });
    let listed = rig.agent.list(GetGpSessionsReq::default()).unwrap().sessions_state;
    assert!(listed.iter().all(|it| it.session_info.as_ref().unwrap().state != "orphaned"), "{listed:?}");
}

fn a_holder_in_utility_mode_is_named_as_it_is_listed(level: Level) {
    let rig = start(level, &[]);
    let mut holder = rig.server.segments[0].connect_with(UTILITY_MODE).unwrap();
    let mut waiter = rig.server.connect();
    holder.run("begin; lock table small");
    waiter.start("select count(*) from small");
    let info = info_when(&rig, &waiter, "its blocker", |info| info.blocked_by_sess_id != 0);
    let blocker = rig.agent.session(info.blocked_by_sess_id.try_into().unwrap());
    assert_eq!(blocker.map(|session| session.session_info.unwrap().pid), Some(holder.pid.into()));
}

/// Stops a postmaster and its children until it is dropped.
struct Frozen(Vec<i32>);

impl Frozen {
    fn new(server: &Postgres) -> Self {
        signal(server.pid(), Signal::SIGSTOP);
        let children = Process::new(server.pid()).unwrap().task_main_thread().unwrap().children().unwrap();
        let pids: Vec<_> = children.into_iter().map(u32::cast_signed).chain([server.pid()]).collect();
        for &pid in &pids {
            signal(pid, Signal::SIGSTOP);
        }
        Self(pids)
    }
}

impl Drop for Frozen {
    fn drop(&mut self) {
        self.0.iter().for_each(|&pid| signal(pid, Signal::SIGCONT));
    }
}

fn a_frozen_segment_stops_neither_listing_nor_cancelling(level: Level) {
    let server = with_tables(Postgres::start_greenplum(&ROW_LOCKS));
    let [mut holder, mut on_segment, mut on_coordinator, mut admin] = [(); 4].map(|()| server.connect());
    let busy: usize = holder.value("select gp_segment_id from small where n = 1");
    holder.run(&format!("begin; {UPDATE}; select pg_advisory_lock(1)"));
    on_segment.start(UPDATE);
    eventually("the wait", || {
        (admin.value::<u32>("select count(*) from pg_locks where not granted") == 1).then_some(())
    });
    let frozen = Frozen::new(&server.segments[1 - busy]);

    // Even the agent's first connections must not need the segments.
    let rig = watch(level, server, "");
    info_when(&rig, &on_segment, "the wait on the segment", |info| info.state == "blocked");
    for _ in 0..4 {
        on_coordinator.start("select pg_advisory_lock(1)");
        info_when(&rig, &on_coordinator, "its blocker", |info| {
            info.blocked_by_sess_id == i64::from(holder.session)
        });
        cancel(&rig.agent, rig.running(&on_coordinator).key()).unwrap();
        assert_eq!(on_coordinator.receive().error.unwrap().0, "57014");
        info_when(&rig, &on_coordinator, "it to be idle", |info| info.state == "idle");
    }
    assert!(
        admin.value::<u32>("select count(*) from pg_stat_activity where application_name = 'yagpcc'") <= 4
    );
    drop(frozen);
    info_when(&rig, &on_segment, "the segments to answer", |info| {
        info.blocked_by_sess_id == i64::from(holder.session)
    });
}

/// Two statements of a role that may run one at a time.
fn first_and_second(rig: &Rig, reason: &str) -> (Client, Client, QueryKey) {
    let [mut first, mut second] = [(); 2].map(|()| rig.server.try_connect("analyst", "postgres").unwrap());
    first.start("select count(pg_sleep(0.2)) from big");
    let running = rig.running(&first).key();
    rig.stat_when(running, "its segments", |stat| stat.slices == 2);
    second.start("select count(*) from small");
    let info = info_when(rig, &second, "it to be queued", |info| info.waiting_reason == reason);
    assert_eq!((&*info.state, info.waiting, info.blocked_by_sess_id), ("waiting", true, 0));
    rig.stat_when(rig.running(&second).key(), "its status", |stat| {
        stat.query_status() == QueryStatus::Submit
    });
    (first, second, running)
}

fn move_query(rig: &Rig, key: QueryKey, group: &str) -> Result<(), Code> {
    let request = MoveQueryToResourceGroupRequest { query_key: Some(key), resource_group_name: group.into() };
    let moved = rig
        .agent
        .call(ActionServiceClient::new(rig.agent.channel.clone()).move_query_to_resource_group(request));
    moved.map_err(|status| status.code())
}

fn a_queued_statement_is_waiting(level: Level) {
    let rig = start(level, &["gp_resource_manager = queue"]);
    rig.server.connect().run("create resource queue narrow with (active_statements = 1)");
    rig.server
        .connect()
        .run("create role analyst login resource queue narrow; grant select on big, small to analyst");
    let (mut first, mut second, running) = first_and_second(&rig, "resqueue");
    assert_eq!(info_when(&rig, &second, "its queue", |info| info.waiting).locked_item, "narrow");
    assert_eq!(move_query(&rig, running, "any"), Err(Code::FailedPrecondition));
    cancel(&rig.agent, running).unwrap();
    assert!(first.receive().error.is_some() && second.receive().error.is_none());
    assert_eq!(
        rig.stat_when(running, "its end", |stat| stat.completed).query_status(),
        QueryStatus::Canceled
    );
}

fn resource_groups_queue_and_take_moved_statements(level: Level) {
    let groups = ControlGroups::new();
    let rig = start(level, &[groups.setting]);
    let mut admin = rig.server.connect();
    let limits = by_version("cpu_rate_limit = 10, memory_limit = 15", "cpu_max_percent = 50");
    admin.run(&format!("create resource group narrow with (concurrency = 1, {limits})"));
    admin.run(&format!("create resource group roomy with (concurrency = 5, {limits})"));
    admin.run("create role analyst login resource group narrow; grant select on big, small to analyst");
    // The agent's own role must not have to queue.
    admin.run("alter resource group admin_group set concurrency 1");
    admin.run("begin");

    let (first, mut second, running) = first_and_second(&rig, "resgroup");
    let wait = info_when(&rig, &second, "its wait", |info| info.lock_wait.is_some()).lock_wait.unwrap();
    let holders: Vec<_> = wait.holders.iter().map(|holder| holder.sess_id).collect();
    assert_eq!(
        (&*wait.lock_type, &*wait.relation, holders),
        ("resource group", "narrow", vec![first.session.into()])
    );
    rig.stat_when(running, "its group", |stat| stat.info().rsgname == "narrow");
    assert_eq!(move_query(&rig, running, "nowhere"), Err(Code::FailedPrecondition));
    assert_eq!(
        move_query(&rig, QueryKey { ccnt: running.ccnt + 50, ..running }, "roomy"),
        Err(Code::NotFound)
    );
    assert_eq!(move_query(&rig, running, "roomy"), Ok(()));
    assert!(second.receive().error.is_none());
    assert_eq!(
        admin.value::<String>(&format!("select rsgname from pg_stat_activity where pid = {}", first.pid)),
        "roomy"
    );
    rig.stat_when(running, "its new group", |stat| stat.info().rsgname == "roomy");
    info_when(&rig, &first, "its new group", |info| info.rsgname == "roomy");
}

fn doctor_tests_every_segment_and_wants_a_superuser(_: Level) {
    let server = Postgres::start_greenplum(&[]);
    let (healthy, report) = doctor(&Launch::new(&server, ""));
    assert!(healthy && report.matches("were captured at lean").count() == 3, "{report}");
    assert!(
        ["Greenplum coordinator in", "Greenplum segment 1 in", "motion counters: fired"]
            .iter()
            .all(|it| report.contains(it)),
        "{report}"
    );

    server.connect().run("create role watcher login");
    let dsn = format!("host={} port={} user=watcher", server.directory().display(), server.port);
    let (healthy, report) = doctor(&Launch::new(&server, "").with("--dsn", dsn));
    assert!(!healthy && report.contains("FAIL  the agent's role is no superuser"), "{report}");
}
