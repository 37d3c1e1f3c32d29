//! The agent in the place of upstream's. `greenplum::upstream` has what needs real segments.

mod archive;
mod configuration;
mod frames;
mod json_plans;
pub mod pulling;
mod source;

use std::path::PathBuf;

use yagpcc_proto::{QueryKey, QueryStat, SetQueryReq};
use yagpcc_tests::{Agent, Launch, eventually, extension};

pub const KEY: QueryKey = QueryKey { tmid: 1_700_000_000, ssid: 12, ccnt: 2 };

pub fn socket(launch: &Launch) -> PathBuf {
    launch.home().join("frames.sock")
}

pub fn listening(launch: Launch) -> Agent {
    let path = socket(&launch);
    launch.with("--extension-socket", path).start()
}

/// With no server, and the extension for its only source.
fn alone(arguments: &str) -> Agent {
    listening(Launch::watching([], &format!("--collector extension {arguments}")))
}

pub fn send<'a>(agent: &Agent, events: impl IntoIterator<Item = &'a SetQueryReq>) {
    for event in events {
        extension::send(&socket(&agent.launch), event).unwrap();
    }
}

#[track_caller]
fn stat_when(agent: &Agent, key: QueryKey, wanted: impl Fn(&QueryStat) -> bool) -> QueryStat {
    eventually("the statement to get there", || agent.query(key).ok()?.query_stat.filter(&wanted))
}
