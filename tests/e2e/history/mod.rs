//! History, in a file and in PostgreSQL. `greenplum::history` runs some of these with Greenplum.

pub mod faults;
pub mod files;
pub mod floods;
pub mod incidents;
pub mod questions;
pub mod reshape;
pub mod upgrades;

use yagpcc_proto::{
    QueryStat, TotalQueryData,
    ext::v1::{Group, GroupQueriesRequest, HistoryFilter, ListQueriesRequest},
};
use yagpcc_tests::{Agent, Launch, Postgres, eventually};

use crate::rig::Rig;

/// Makes a test of each function with a file, and another with a warehouse of its own.
macro_rules! history_tests {
    ($turn:ident [$($test:ident),+ $(,)?]) => {$(
        mod $test {
            #[test]
            fn in_a_file() {
                let _turn = $crate::turns::$turn();
                super::$test(None);
            }

            #[test]
            fn in_postgres() {
                let _turn = $crate::turns::$turn();
                super::$test(Some(&yagpcc_tests::Postgres::start(12, &[])));
            }
        }
    )+};
}
use history_tests;

pub fn storing_in(launch: Launch, warehouse: Option<&Postgres>) -> Launch {
    warehouse.into_iter().fold(launch, |launch, warehouse| launch.with("--history", warehouse.url()))
}

/// Statements of 40 ms and more are kept one by one.
fn start(warehouse: Option<&Postgres>, arguments: &str) -> Rig {
    let server = Postgres::start(15, &[]);
    let launch = Launch::new(&server, &format!("--collector detail --min-precise-duration 40ms {arguments}"));
    Rig { agent: storing_in(launch, warehouse).start(), server }
}

fn with_text(text: &str) -> HistoryFilter {
    HistoryFilter { text: text.into(), ..HistoryFilter::default() }
}

#[track_caller]
pub fn list(agent: &Agent, filter: HistoryFilter, order_by: &str) -> Vec<QueryStat> {
    let request = ListQueriesRequest {
        filter: Some(filter),
        order_by: order_by.into(),
        limit: 1000,
        page_token: String::new(),
    };
    agent.call(agent.history().list_queries(request)).unwrap().queries
}

#[track_caller]
fn groups(agent: &Agent, request: GroupQueriesRequest) -> Vec<Group> {
    agent.call(agent.history().group_queries(request)).unwrap().groups
}

/// How many stored statements have this in their text.
#[track_caller]
pub fn calls(agent: &Agent, text: &str) -> u64 {
    let request = GroupQueriesRequest { filter: Some(with_text(text)), ..GroupQueriesRequest::default() };
    groups(agent, request).iter().map(|group| group.totals.as_ref().unwrap().calls).sum()
}

#[track_caller]
pub fn wait_for(agent: &Agent, text: &str, count: u64) {
    eventually(&format!("{count} of `{text}` to be stored"), || (calls(agent, text) >= count).then_some(()));
    assert_eq!(calls(agent, text), count, "{:?}", agent.history_status());
}

/// Without what history does not keep: nanoseconds of times, and what the session is doing now.
pub fn lasting(mut data: TotalQueryData) -> TotalQueryData {
    let stat = data.query_stat.as_mut().unwrap();
    let info = stat.query_info.as_mut().unwrap();
    (stat.session_state, stat.collect_time) = (String::new(), None);
    let of_segments = data.segment_query_metrics.iter_mut().flat_map(|it| {
        it.collect_time = None;
        [&mut it.start_time, &mut it.end_time]
    });
    let own = [
        &mut stat.start_time,
        &mut stat.end_time,
        &mut info.submit_time,
        &mut info.start_time,
        &mut info.end_time,
    ];
    own.into_iter().chain(of_segments).flatten().for_each(|time| time.nanos -= time.nanos % 1000);
    data
}
