//! The agent's memory after a burst of work.

use procfs::process::Process;
use yagpcc_proto::GetGpSessionsReq;
use yagpcc_tests::{Agent, Launch, Postgres, eventually};

use crate::{rig::Described, turns::together};

const SESSIONS: usize = 60;
const TEXT_BYTES: usize = 60_000;
/// The two heaps beside the main one may each keep a free end of 1 MiB.
const MAX_KEPT_KIBIBYTES: u64 = 2560;

fn kibibytes(agent: &Agent) -> u64 {
    Process::new(agent.pid()).unwrap().status().unwrap().rssanon.unwrap()
}

#[test]
fn the_memory_of_long_texts_and_large_replies_is_given_back() {
    let (_turn, server) = (together(), Postgres::start(15, &[]));
    let agent = Launch::new(&server, "--collector detail --history off --min-precise-duration 1h").start();
    agent.wait_for_first_poll();
    let before = kibibytes(&agent);

    let mut crowd: Vec<_> = (0..SESSIONS).map(|_| server.connect()).collect();
    for client in &mut crowd {
        client.run(&format!("select '{}'", "x".repeat(TEXT_BYTES)));
    }
    let long_texts = || {
        let sessions = agent.list(GetGpSessionsReq::default()).unwrap().sessions_state;
        sessions.iter().filter(|session| session.text().len() > TEXT_BYTES).count()
    };
    eventually("the texts", || (long_texts() == SESSIONS).then_some(()));
    (0..20).for_each(|_| assert_eq!(long_texts(), SESSIONS));
    let is_given_back = || kibibytes(&agent) < before + MAX_KEPT_KIBIBYTES;
    assert!(!is_given_back(), "the burst is too small to tell");

    // It is made after the texts and outlives them, so no heap can simply shrink past them.
    let mut last = server.connect();
    last.run("select 1");
    drop(crowd);
    eventually("the sessions to end", || (long_texts() == 0).then_some(()));
    eventually("the memory to be given back", || is_given_back().then_some(()));
}
