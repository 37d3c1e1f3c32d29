//! The services that upstream's master calls on each host.

use tonic::{Code, transport::Channel};
use yagpcc_proto::{
    GetGpSessionsReq, GetInfoReq, GetQueriesInfoReq, QueryData, QueryKey, QueryStatus, ResetStatReq,
    SetQueryReq, agent_control_client::AgentControlClient, get_gp_info_client::GetGpInfoClient,
    get_query_info_client::GetQueryInfoClient, set_query_info_client::SetQueryInfoClient,
};
use yagpcc_tests::{Agent, Launch, eventually, extension::Process};

use super::{KEY, alone, send, stat_when};
use crate::{rig::Figures, turns::together};

pub const OPEN: &str = "--upstream-listen 127.0.0.1:0";

fn dial(agent: &Agent, address: &str) -> Channel {
    agent.runtime.block_on(Channel::from_shared(format!("http://{address}")).unwrap().connect()).unwrap()
}

pub fn open_port(agent: &Agent) -> Channel {
    dial(agent, agent.log().split_once("may pull from ").unwrap().1.split(',').next().unwrap())
}

pub fn pull(agent: &Agent, request: GetQueriesInfoReq) -> Vec<QueryData> {
    agent.call(GetQueryInfoClient::new(open_port(agent)).get_metric_queries(request)).unwrap().queries_data
}

pub fn clearing() -> GetQueriesInfoReq {
    GetQueriesInfoReq { clear_sent: true, ..GetQueriesInfoReq::default() }
}

#[test]
fn records_are_filtered_and_cleared_and_our_own_figures_stay() {
    let _turn = together();
    let (agent, early) = (alone(OPEN), Process::backend(KEY, "select 1"));
    let late = Process {
        key: QueryKey { ccnt: 4, ..KEY },
        submitted: early.submitted + 2 * early.elapsed,
        ..early.clone()
    };
    send(
        &agent,
        [early.clone(), early.executor(0, 1, 4), early.executor(1, 1, 6), late.clone()]
            .map(|it| it.events())
            .as_flattened(),
    );
    stat_when(&agent, late.key, |it| it.completed);
    let places = |request| -> Vec<_> {
        let place = |it: &QueryData| {
            (
                it.query_key.unwrap().ccnt,
                it.segment_key.unwrap().segindex,
                it.slice_id,
                it.query_metrics.system().rchar,
            )
        };
        pull(&agent, request)
            .iter()
            .inspect(|it| assert_eq!(it.query_status(), QueryStatus::Done))
            .map(place)
            .collect()
    };
    let (all, between) = (
        [(2, -1, -1, 2000), (2, 0, 1, 4000), (2, 1, 1, 6000), (4, -1, -1, 2000)],
        Some((late.submitted - late.elapsed / 2).into()),
    );
    let control = || AgentControlClient::new(open_port(&agent));
    let info = || agent.call(control().get_agent_info(GetInfoReq {})).unwrap();
    assert_eq!((&places(GetQueriesInfoReq::default())[..], info().queries_count), (&all[..], 2));
    assert_eq!(places(GetQueriesInfoReq { from_time: between, ..GetQueriesInfoReq::default() }), all[3..]);
    assert_eq!(
        places(GetQueriesInfoReq {
            filter_queries: vec![QueryKey { tmid: 5, ..late.key }, QueryKey::default()],
            ..GetQueriesInfoReq::default()
        }),
        all[3..]
    );
    assert_eq!(places(GetQueriesInfoReq { to_time: between, ..clearing() }), all[..3]);
    assert_eq!((&places(GetQueriesInfoReq::default())[..], info().queries_wiped_out), (&all[3..], 3));

    let before = info().reset_time;
    assert_eq!(agent.call(control().reset_stat(ResetStatReq {})).unwrap().error_text, "Ok");
    assert!(places(clearing()).is_empty() && info().queries_wiped_out == 0 && info().reset_time != before);
    assert_eq!(stat_when(&agent, KEY, |_| true).system().rchar, 12_000);
}

#[test]
fn a_backlog_comes_in_replies_that_a_client_takes() {
    let _turn = together();
    let agent = alone(OPEN);
    let keys: Vec<_> = (1..=12).map(|ccnt| QueryKey { ccnt, ..KEY }).collect();
    for &key in &keys {
        send(&agent, &Process::backend(key, &format!("select '{}'", "x".repeat(600_000))).events());
    }
    eventually("all of them", || (agent.status().statements == 12).then_some(()));
    let by_key = GetQueryInfoClient::new(open_port(&agent));
    assert_eq!(
        agent
            .call({ by_key }.get_metric_queries(GetQueriesInfoReq { filter_queries: keys, ..clearing() }))
            .unwrap_err()
            .code(),
        Code::ResourceExhausted
    );
    assert_eq!([(); 3].map(|()| pull(&agent, clearing()).len()), [7, 5, 0]);
}

#[test]
fn the_open_port_has_nothing_else_and_the_apis_asks_for_tokens() {
    let _turn = together();
    let agent = alone(OPEN);
    let (open, guarded) = (open_port(&agent), dial(&agent, &agent.address));
    let codes = [
        agent.call(GetGpInfoClient::new(open.clone()).get_gp_sessions(GetGpSessionsReq::default())).map(drop),
        agent.call(SetQueryInfoClient::new(open).set_metric_query(SetQueryReq::default())).map(drop),
        agent
            .call(GetQueryInfoClient::new(guarded.clone()).get_metric_queries(GetQueriesInfoReq::default()))
            .map(drop),
    ];
    assert_eq!(
        codes.map(|it| it.unwrap_err().code()),
        [Code::Unimplemented, Code::Unimplemented, Code::Unauthenticated]
    );
    let reader = yagpcc_net::Bearer::read(Some(&agent.launch.state().join("read.token"))).unwrap();
    let records = || GetQueryInfoClient::with_interceptor(guarded.clone(), reader.clone());
    agent.call(records().get_metric_queries(GetQueriesInfoReq::default())).unwrap();
    for denied in [
        agent.call(records().get_metric_queries(clearing())).map(drop),
        agent
            .call(
                AgentControlClient::with_interceptor(guarded.clone(), reader.clone())
                    .reset_stat(ResetStatReq {}),
            )
            .map(drop),
        agent
            .call(
                SetQueryInfoClient::with_interceptor(guarded.clone(), reader.clone())
                    .set_metric_query(SetQueryReq::default()),
            )
            .map(drop),
    ] {
        assert_eq!(denied.unwrap_err().code(), Code::PermissionDenied);
    }
    let plain = Launch::watching([], "--collector procfs").start();
    assert!(
        plain
            .call(GetQueryInfoClient::new(plain.channel.clone()).get_metric_queries(clearing()))
            .unwrap_err()
            .message()
            .contains("--upstream-listen")
    );
}
