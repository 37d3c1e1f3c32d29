//! Filters, paging and bad requests, over the wire.

use std::{
    collections::BTreeSet,
    io::{Read, Write},
    net::TcpStream,
    os::unix::net::UnixStream,
};

use nix::sys::resource::{Resource, getrlimit, setrlimit};
use prost::Message;
use tonic::Code;
use yagpcc_proto::{
    GetGpQueryReq, GetGpSessionReq, GetGpSessionsReq, QueryKey, SessionField, SessionFieldWrapper,
    SessionFilter, SessionFilterEnum as Kind, SortOrder,
};
use yagpcc_tests::{Agent, eventually};

use crate::rig::{Figures, Setup, burn, tests_for};

tests_for! {
    together [filters_are_or_within_a_type_and_and_between_types, a_walk_over_a_moving_metric_sees_each_row_once]
    detail: 15 Detail, lean: 15 Lean, procfs: 15 Procfs,
}

/// Filters, and which of the clients they should find.
type Case<'a> = (&'a [(Kind, &'a str)], &'a [usize]);

fn field(name: SessionField, order: SortOrder) -> SessionFieldWrapper {
    SessionFieldWrapper { field_name: name.into(), order: order.into() }
}

fn filtered(filters: &[(Kind, &str)]) -> GetGpSessionsReq {
    let filter = filters
        .iter()
        .map(|&(kind, value)| SessionFilter { field_name: kind.into(), value: value.into() })
        .collect();
    GetGpSessionsReq { filter, ..GetGpSessionsReq::default() }
}

fn ids(agent: &Agent, request: GetGpSessionsReq) -> Vec<i64> {
    agent
        .list(request)
        .unwrap()
        .sessions_state
        .iter()
        .map(|session| session.session_key.unwrap().sess_id)
        .collect()
}

fn filters_are_or_within_a_type_and_and_between_types(setup: Setup) {
    let rig = setup.start_with(&[], "--hostname db1");
    let mut first = rig.server.connect();
    first.run("create role ann login");
    first.run("create database shop");
    let mut clients = [
        first,
        rig.server.try_connect("ann", "shop").unwrap(),
        rig.server.try_connect("ann", "postgres").unwrap(),
    ];
    clients[0].run("set application_name = web; begin; select pg_advisory_lock(1)");
    clients[1].exchange(&[yagpcc_tests::message::query("begin; select 1 / 0")]);
    clients[2].start("select pg_advisory_lock(1)");
    let epoch = rig
        .session_when(&clients[2], "its blocker", |session| session.blocked_session_level == 1)
        .session_key
        .unwrap()
        .tm_id;

    // The poll that has found the blocker is not the one that reads the application's name.
    let by_application = || ids(&rig.agent, filtered(&[(Kind::SessionFilterApplicationName, "web")]));
    eventually("the application's name", || by_application().pop());

    let (id, epoch, other_epoch) = (clients[1].pid.to_string(), epoch.to_string(), (epoch - 1).to_string());
    let cases: [Case; 17] = [
        (&[(Kind::SessionFilterHost, "db1")], &[0, 1, 2]),
        (&[(Kind::SessionFilterHost, "db2")], &[]),
        (&[(Kind::SessionFilterUser, "ann")], &[1, 2]),
        (&[(Kind::SessionFilterUser, "ANN")], &[]),
        (&[(Kind::SessionFilterUser, "ann"), (Kind::SessionFilterDatabase, "postgres")], &[2]),
        (&[(Kind::SessionFilterDatabase, "shop"), (Kind::SessionFilterDatabase, "postgres")], &[0, 1, 2]),
        (&[(Kind::SessionFilterApplicationName, "web")], &[0]),
        (&[(Kind::SessionFilterClientHostname, "nowhere")], &[]),
        (&[(Kind::SessionFilterClientHostname, ""), (Kind::SessionFilterRsgname, "")], &[0, 1, 2]),
        (&[(Kind::SessionFilterRsgname, "admin_group")], &[]),
        (&[(Kind::SessionFilterState, "Idle In Transaction")], &[0]),
        (&[(Kind::SessionFilterState, "SESSION_STATUS_IDLE_TRANSACTION_ABORTED")], &[1]),
        (
            &[
                (Kind::SessionFilterState, "SESSION_STATUS_BLOCKED"),
                (Kind::SessionFilterState, "SESSION_STATUS_IDLE_TRANSACTION"),
            ],
            &[0, 2],
        ),
        (&[(Kind::SessionFilterSessId, &id)], &[1]),
        (&[(Kind::SessionFilterTmId, &epoch)], &[0, 1, 2]),
        (&[(Kind::SessionFilterTmId, "0")], &[0, 1, 2]),
        (&[(Kind::SessionFilterTmId, &other_epoch)], &[]),
    ];
    for (filters, expected) in cases {
        let mut expected: Vec<_> = expected.iter().map(|&index| i64::from(clients[index].pid)).collect();
        expected.sort_unstable();
        assert_eq!(ids(&rig.agent, filtered(filters)), expected, "{filters:?}");
    }
}

fn a_walk_over_a_moving_metric_sees_each_row_once(setup: Setup) {
    let rig = setup.start_with(&[], "");
    let mut clients: Vec<_> = (0..12).map(|_| rig.server.connect()).collect();
    eventually("every session", || (ids(&rig.agent, GetGpSessionsReq::default()).len() == 12).then_some(()));
    for order in [SortOrder::SortAsc, SortOrder::SortDesc] {
        let mut request = GetGpSessionsReq {
            field: vec![field(SessionField::TotalRunningtimeseconds, order)],
            page_size: 3,
            ..GetGpSessionsReq::default()
        };
        let (mut walked, mut newcomers) = (Vec::new(), Vec::new());
        loop {
            let page = rig.agent.list(request.clone()).unwrap();
            assert!(page.sessions_state.is_sorted_by_key(
                |s| s.total_metrics.cpu() * if order == SortOrder::SortAsc { 1.0 } else { -1.0 }
            ));
            walked.extend(page.sessions_state.iter().map(|session| session.session_key.unwrap().sess_id));
            if page.next_page_token.is_empty() {
                break;
            }
            request.page_token = page.next_page_token;
            // A row that was returned moves to the far end, or one that was not moves to the near end.
            let mover = clients
                .iter_mut()
                .find(|client| walked.contains(&client.pid.into()) == (order == SortOrder::SortAsc))
                .unwrap();
            mover.run(&burn(3_000_000));
            rig.session_when(mover, "it to move", |session| {
                session.total_metrics.cpu() > yagpcc_tests::cpu_seconds(mover.pid) - 0.01
            });
            newcomers.push(rig.server.connect());
        }
        assert_eq!(walked.len(), 12);
        assert_eq!(BTreeSet::from_iter(walked), clients.iter().map(|client| client.pid.into()).collect());
        drop(newcomers);
        eventually("the newcomers to go", || {
            (ids(&rig.agent, GetGpSessionsReq::default()).len() == 12).then_some(())
        });
    }
}

#[test]
fn a_reply_stays_under_four_mebibytes() {
    let _turn = crate::turns::together();
    let rig = Setup { level: crate::rig::Level::Detail, ..Setup::AUTO }.start_with(&[], "");
    let mut clients: Vec<_> = (0..50).map(|_| rig.server.connect()).collect();
    for client in &mut clients {
        client.run(&format!("select 1 where 1 in ({}1 + 1)", "1,".repeat(30_000)));
        rig.session_when(client, "its statement", |session| crate::rig::calls(session) == 1);
    }
    let (mut request, mut pages) =
        (GetGpSessionsReq { page_size: i64::MAX, ..GetGpSessionsReq::default() }, Vec::new());
    while pages.is_empty() || !request.page_token.is_empty() {
        let page = rig.agent.list(request.clone()).unwrap();
        assert!(page.encoded_len() < 4 << 20);
        pages.push(page.sessions_state.len());
        request.page_token = page.next_page_token;
    }
    assert!(pages.len() > 1 && pages.iter().sum::<usize>() == 50, "{pages:?}");
}

#[test]
fn bad_requests_get_their_status_and_harm_nobody() {
    let _turn = crate::turns::together();
    let rig = Setup::AUTO.start_with(&[], "");
    let (agent, clients) = (&rig.agent, [(); 2].map(|()| rig.server.connect()));
    eventually("both sessions", || agent.session(clients[1].pid));
    let default = GetGpSessionsReq::default;
    let token = agent.list(GetGpSessionsReq { page_size: 1, ..default() }).unwrap().next_page_token;
    let with_field = |field_name, order| GetGpSessionsReq {
        field: vec![SessionFieldWrapper { field_name, order }],
        ..default()
    };
    for (request, says) in [
        (GetGpSessionsReq { page_size: -1, ..default() }, "negative"),
        (GetGpSessionsReq { page_token: "101".into(), ..default() }, "page_token"),
        (GetGpSessionsReq { page_token: token, show_system: true, ..default() }, "page_token"),
        (GetGpSessionsReq { show_query_type: 9, ..default() }, "9 is not a RunningQueryType"),
        (with_field(41, 1), "41 is not a SessionField"),
        (with_field(0, 1), "no field_name"),
        (with_field(1, -3), "-3 is not a SortOrder"),
        (
            GetGpSessionsReq {
                filter: vec![SessionFilter { field_name: 10, value: String::new() }],
                ..default()
            },
            "10 is not",
        ),
        (filtered(&[(Kind::Unspecified, "x")]), "no field_name"),
        (filtered(&[(Kind::SessionFilterSessId, "12; drop")]), "whole number"),
        (filtered(&[(Kind::SessionFilterTmId, "")]), "whole number"),
    ] {
        let status = agent.list(request).unwrap_err();
        assert!(status.code() == Code::InvalidArgument && status.message().contains(says), "{status}");
    }
    let oversized = agent.list(filtered(&[(Kind::SessionFilterUser, &"x".repeat(2 << 20))])).unwrap_err();
    assert_eq!(oversized.code(), Code::OutOfRange);
    assert_eq!(
        agent.call(agent.info().get_gp_query(GetGpQueryReq::default())).unwrap_err().code(),
        Code::InvalidArgument
    );
    assert_eq!(
        agent.call(agent.info().get_gp_session(GetGpSessionReq::default())).unwrap_err().code(),
        Code::InvalidArgument
    );
    assert_eq!(
        agent.query(QueryKey { tmid: 0, ssid: clients[0].pid, ccnt: 9 }).unwrap_err().code(),
        Code::NotFound
    );

    // Even root's own flood of connections shuts out neither established clients nor new ones.
    let (_, most_files) = getrlimit(Resource::RLIMIT_NOFILE).unwrap();
    setrlimit(Resource::RLIMIT_NOFILE, most_files, most_files).unwrap();
    let flood: Vec<_> =
        (0..1200).map(|_| UnixStream::connect(agent.launch.state().join("yagpcc.sock")).unwrap()).collect();
    assert!(agent.cli(&["sessions"]).status.success());
    assert_eq!(ids(agent, default()).len(), 2);
    drop(flood);

    // An HTTP/2 client that greets, and then never reads or answers.
    let mut deaf = TcpStream::connect(&agent.address).unwrap();
    deaf.write_all(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\x04\0\0\0\0\0").unwrap();
    let mut garbage = TcpStream::connect(&agent.address).unwrap();
    garbage.write_all(&[0xff; 4096]).unwrap();
    assert_eq!(ids(agent, default()).len(), 2);
    deaf.set_read_timeout(Some(std::time::Duration::from_mins(1))).unwrap();
    deaf.read_to_end(&mut Vec::new()).expect("the agent hangs up on it");
}
