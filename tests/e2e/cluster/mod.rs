//! Real agents in network namespaces. Their reports need Greenplum, and are in `greenplum::hosts`.

mod admission;
mod members;
mod steering;

use yagpcc_tests::{
    Agent, Launch, Rollout,
    network::{OURS, OtherHost},
};

use crate::rig::printed;

pub const PORT: u16 = 1434;
/// A host that has been silent is blacklisted, and then on probation.
pub const JOINED: &[&str] = &["alive", "blacklisted", "probation"];

fn rollout() -> Rollout {
    Rollout::new(OURS[0], PORT)
}

fn idle() -> Launch {
    Launch::watching([], "--collector procfs")
}

/// Starts a segment's agent there, and waits for its first report, heartbeat and entry.
#[track_caller]
pub fn join(master: &Agent, host: &OtherHost, launch: Launch) -> Agent {
    let name = launch.arguments.iter().skip_while(|it| *it != "--hostname").nth(1).unwrap().clone();
    let (started, agent) = (std::time::Instant::now(), host.inside(|| launch.start()));
    yagpcc_tests::eventually("its first report", || {
        let host = master.host_when(&name, JOINED);
        host.lag_ms.filter(|&lag| {
            u128::from(lag) < started.elapsed().as_millis()
                && host.health.is_some()
                && !host.version.is_empty()
        })
    });
    agent
}
