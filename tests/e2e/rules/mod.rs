//! Rules on a real PostgreSQL.
//!
//! A near miss that depends on time is judged by the client's own clock: on a slow machine it may come to meet its rule,
//! but it may never be hit before it has.

mod conditions;
mod guards;
mod notifications;
mod profiles;
mod replay;
mod restarts;
mod steering;

use std::{
    fs::{self, Permissions},
    os::unix::fs::PermissionsExt,
    path::PathBuf,
    time::{Duration, Instant},
};

use nix::sys::signal::Signal;
use yagpcc_proto::ext::v1::{ListRulesRequest, ListRulesResponse, RuleHit, rules_client::RulesClient};
use yagpcc_tests::{Agent, Client, Hook, Launch, Postgres, eventually, give_away, message, signal};

use crate::rig::{Rig, Setup};

pub const CANCELED: &str = "57014";
pub const TERMINATED: &str = "57P01";
/// It ends only if something stops it, well after any test has given up.
pub const NAP: &str = "select pg_sleep(60)";

fn file_of(launch: &Launch) -> PathBuf {
    launch.home().join("rules.yaml")
}

/// Gives an agent this configuration file.
pub fn with_file(launch: Launch, text: &str) -> Launch {
    let path = file_of(&launch);
    fs::write(&path, text).unwrap();
    fs::set_permissions(&path, Permissions::from_mode(0o600)).unwrap();
    if launch.is_unprivileged() {
        give_away(&path);
    }
    launch.with("--config", path)
}

/// The line of a file that leads to a receiver.
pub fn webhook_line(hook: &Hook) -> String {
    format!("webhook: http://127.0.0.1:{}/hook\n", hook.port)
}

pub fn watch(setup: Setup, server: Postgres, arguments: &str, file: &str) -> Rig {
    let agent = with_file(setup.launch(&server, arguments), file).start();
    agent.wait_for_first_poll();
    Rig { agent, server }
}

fn start(setup: Setup, file: &str) -> Rig {
    watch(setup, Postgres::start(setup.major, &[]), "", file)
}

/// Replaces the file, and waits until the agent has taken or refused it.
pub fn reload(agent: &Agent, text: &str) {
    let count =
        || agent.log().matches("SIGHUP: reloaded").count() + agent.log().matches("stay as they were").count();
    let before = count();
    fs::write(file_of(&agent.launch), text).unwrap();
    signal(agent.pid(), Signal::SIGHUP);
    eventually("the reload", || (count() > before).then_some(()));
}

pub fn listed(agent: &Agent) -> ListRulesResponse {
    let request = ListRulesRequest { limit: 1000, ..ListRulesRequest::default() };
    agent.call(RulesClient::new(agent.channel.clone()).list_rules(request)).unwrap()
}

/// The hits on a client's session, the oldest first.
pub fn hits_on(agent: &Agent, client: &Client) -> Vec<RuleHit> {
    listed(agent).hits.into_iter().rev().filter(|hit| hit.pid == i64::from(client.pid)).collect()
}

#[track_caller]
pub fn hit_of(agent: &Agent, client: &Client, rule: &str) -> RuleHit {
    eventually(&format!("a hit of {rule}"), || {
        hits_on(agent, client).into_iter().find(|hit| hit.rule == rule)
    })
}

pub fn connect(server: &Postgres, application: &str) -> Client {
    server.connect_with(&format!("-c application_name={application} -c statement_timeout=90s")).unwrap()
}

/// The SQLSTATE that a client's statement ends with, or nothing for a success.
pub fn ending(client: &mut Client) -> String {
    client.receive().error.map(|(code, _)| code).unwrap_or_default()
}

/// Runs a statement that must be left alone unless it has lasted for `threshold`.
#[track_caller]
pub fn near_miss(client: &mut Client, sql: &str, threshold: Duration) {
    let began = Instant::now();
    let error = client.exchange(&[message::query(sql)]).error;
    assert!(
        error.is_none() || began.elapsed() >= threshold,
        "{sql} was stopped after {:?}: {error:?}",
        began.elapsed()
    );
}
