//! Cancelling and terminating: the named target, and never another.

use tonic::{Code, Status};
use yagpcc_proto::{
    MoveQueryToResourceGroupRequest, QueryKey, QueryStatus, SessionKey, TerminateQueryRequest,
    TerminateResponse, TerminateResponseStatusCode, TerminateSessionRequest, TerminateSessionsRequest,
    action_service_client::ActionServiceClient,
};
use yagpcc_tests::{
    Agent, eventually,
    message::{extended, sync},
};

use crate::rig::{Described, Setup, printed, tests_for};

tests_for! {
    together [sessions_are_terminated_by_all_that_is_asked_of_them]
    bulk_lean: 15 Lean, bulk_procfs: 15 Procfs,
}

tests_for! {
    together [a_cancel_hits_only_the_statement_named, a_session_is_terminated_by_its_whole_key, a_full_server_can_still_be_acted_on]
    detail: 15 Detail, lean: 15 Lean, procfs: 15 Procfs, lean_12: 12 Lean, detail_18: 18 Detail,
}

fn outcome(reply: Result<TerminateResponse, Status>) -> Result<(), String> {
    let reply = reply.unwrap();
    assert_eq!(reply.status_text.is_empty(), reply.status_code() == TerminateResponseStatusCode::Success);
    if reply.status_code() == TerminateResponseStatusCode::Error { Err(reply.status_text) } else { Ok(()) }
}

pub fn try_cancel(agent: &Agent, key: QueryKey) -> Result<TerminateResponse, Status> {
    agent.call(
        ActionServiceClient::new(agent.channel.clone())
            .terminate_query(TerminateQueryRequest { query_key: Some(key) }),
    )
}

pub fn cancel(agent: &Agent, key: QueryKey) -> Result<(), String> {
    outcome(try_cancel(agent, key))
}

pub fn terminate(agent: &Agent, sess_id: i64, tm_id: i64) -> Result<(), String> {
    let request = TerminateSessionRequest { session_key: Some(SessionKey { sess_id, tm_id }) };
    outcome(agent.call(ActionServiceClient::new(agent.channel.clone()).terminate_session(request)))
}

fn a_cancel_hits_only_the_statement_named(setup: Setup) {
    let rig = setup.start_with(&[], "");
    let (mut client, mut gate) = (rig.server.connect(), rig.server.connect());
    gate.run("select pg_advisory_lock(1)");
    client.start("select pg_advisory_lock(1)");
    let first = rig.running(&client).key();

    // The session moves on, and the agent may not have noticed yet.
    client.send(&[extended("select pg_sleep(60)"), sync()].concat());
    gate.run("select pg_advisory_unlock(1)");
    client.receive();
    assert!(cancel(&rig.agent, first).unwrap_err().contains("not running"));
    let second = rig
        .session_when(&client, "the next statement", |s| s.running_query_level == 1 && s.key() != first)
        .key();
    for wrong in [
        first,
        QueryKey { ccnt: second.ccnt + 1, ..second },
        QueryKey { tmid: second.tmid - 1, ..second },
        QueryKey { ssid: 1, ..second },
    ] {
        assert!(cancel(&rig.agent, wrong).is_err(), "{wrong:?}");
    }
    assert_eq!(
        gate.value::<String>(&format!("select wait_event from pg_stat_activity where pid = {}", client.pid)),
        "PgSleep"
    );

    cancel(&rig.agent, QueryKey { tmid: 0, ..second }).unwrap();
    assert_eq!(client.receive().error.unwrap().0, "57014");
    assert_eq!(rig.stat_when(second, "its end", |stat| stat.completed).query_status(), QueryStatus::Canceled);
    assert!(cancel(&rig.agent, second).is_err());
    client.run("select 1");
    let audit = format!(
        "cancel of query 0-{}-{} by uid 0 (pid {}): done",
        second.ssid,
        second.ccnt,
        std::process::id()
    );
    assert!(rig.agent.log().contains(&audit));

    let move_to = |key, group: &str| {
        let request = MoveQueryToResourceGroupRequest { query_key: key, resource_group_name: group.into() };
        rig.agent
            .call(ActionServiceClient::new(rig.agent.channel.clone()).move_query_to_resource_group(request))
            .unwrap_err()
            .code()
    };
    assert_eq!(
        (move_to(Some(second), "admin_group"), move_to(None, "admin_group")),
        (Code::FailedPrecondition, Code::InvalidArgument)
    );
    for group in ["", "a'); drop table t; --", "a\"b", "a\0", &"x".repeat(64)] {
        assert_eq!(move_to(Some(second), group), Code::InvalidArgument, "{group}");
    }
}

fn a_session_is_terminated_by_its_whole_key(setup: Setup) {
    let rig = setup.start_with(&[], "");
    let (mut client, mut bystander) = (rig.server.connect(), rig.server.connect());
    let SessionKey { sess_id, tm_id } =
        rig.session_when(&client, "a row", |s| s.quality().stale.is_empty()).session_key.unwrap();
    let [own, checkpointer] =
        ["application_name = 'yagpcc'", "backend_type = 'checkpointer'"].map(|condition| {
            bystander.value(&format!("select min(pid) from pg_stat_activity where {condition}"))
        });
    for (id, epoch) in [
        (sess_id, tm_id - 1),
        (sess_id + (1 << 32), 0),
        (-1, 0),
        (0, 0),
        (rig.server.pid().into(), 0),
        (own, 0),
        (checkpointer, 0),
    ] {
        assert!(terminate(&rig.agent, id, epoch).is_err(), "{id} {epoch}");
    }
    client.run("select 1");

    terminate(&rig.agent, sess_id, tm_id).unwrap();
    assert_eq!(client.receive().error.unwrap().0, "57P01");
    eventually("it to go", || rig.agent.session(client.pid).is_none().then_some(()));
    assert!(terminate(&rig.agent, sess_id, tm_id).unwrap_err().contains("no such session"));
    bystander.run("select 1");
}

fn sessions_are_terminated_by_all_that_is_asked_of_them(setup: Setup) {
    let rig = setup.start_with(&[], "--hidden-users postgres");
    let mut admin = rig.server.connect();
    admin.run("create role ann login; create role bob login");
    admin.run("create database other");
    let logins =
        [("ann", "postgres"), ("ann", "postgres"), ("ann", "other"), ("bob", "other"), ("bob", "postgres")];
    let mut clients = logins.map(|(user, database)| rig.server.try_connect(user, database).unwrap());
    clients[0].start("select pg_sleep(60)");
    clients[4].start("select pg_sleep(61)");
    let query_id = [0, 4].map(|n| rig.running(&clients[n]).info().query_id)[0];
    for client in &clients {
        rig.session_when(client, "its row", |_| true);
    }
    let mut assert_left = |left: &[usize]| {
        let mut pids: Vec<_> = left.iter().map(|&n| clients[n].pid).collect();
        pids.sort_unstable();
        let sql = "select coalesce(array_agg(pid order by pid), '{}') from pg_stat_activity where usename in ('ann', 'bob')";
        let expected = format!("{pids:?}").replace('[', "{").replace(']', "}").replace(' ', "");
        eventually(&format!("only {left:?} to be left"), || {
            (admin.value::<String>(sql) == expected).then_some(())
        });
    };
    let call = |request| {
        rig.agent.call(ActionServiceClient::new(rig.agent.channel.clone()).terminate_sessions(request))
    };

    assert_eq!(call(TerminateSessionsRequest::default()).unwrap_err().code(), Code::InvalidArgument);
    let hidden =
        TerminateSessionsRequest { username: "postgres".into(), ..TerminateSessionsRequest::default() };
    assert!(
        call(hidden).unwrap().terminate_response.is_empty(),
        "neither a hidden user's sessions nor the agent's own"
    );
    let reply = call(TerminateSessionsRequest {
        username: "ann".into(),
        query_id,
        ..TerminateSessionsRequest::default()
    });
    let [only] = &reply.unwrap().terminate_response[..] else { panic!("one session matches") };
    assert_eq!(
        (only.status_code(), only.session_key.unwrap().sess_id),
        (TerminateResponseStatusCode::Success, clients[0].pid.into())
    );
    assert_left(&[1, 2, 3, 4]);

    let cli = |arguments: &[&str]| rig.agent.cli(&[&["terminate"], arguments].concat());
    for (arguments, code) in [
        (&["--user", "ann"][..], 6),
        (&["-y", "--user", "Ann"], 4),
        (&["-y", "--user", "", "--database", "other"], 1),
        (&["-y"], 2),
        (&["1", "--user", "ann"], 2),
    ] {
        assert_eq!(cli(arguments).status.code(), Some(code), "{arguments:?}");
    }
    assert_left(&[1, 2, 3, 4]);
    let shown = printed(&cli(&["--database", "other", "--yes"])).unwrap();
    assert!(shown.contains("of bob in other") && shown.contains("told to end: 2."), "{shown}");
    assert_left(&[1, 4]);
}

fn a_full_server_can_still_be_acted_on(setup: Setup) {
    let rig = setup.start_with(&["max_connections = 10", "superuser_reserved_connections = 0"], "");
    let mut client = rig.server.connect();
    rig.session_when(&client, "the agent to connect", |session| session.quality().stale.is_empty());
    let _others: Vec<_> =
        std::iter::from_fn(|| rig.server.try_connect("postgres", "postgres").ok()).collect();
    assert!(rig.server.log().contains("too many clients"));

    client.start("select pg_sleep(60)");
    cancel(&rig.agent, rig.running(&client).key()).unwrap();
    assert_eq!(client.receive().error.unwrap().0, "57014");
}
