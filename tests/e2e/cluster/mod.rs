//! Real agents in network namespaces. Their reports need Greenplum, and are in `greenplum::hosts`.

mod admission;
mod members;
mod steering;

use yagpcc_tests::{
    Agent, Launch, Rollout,
    network::{OURS, OtherHost},
};

pub const PORT: u16 = 1434;
/// A host that has been silent is blacklisted, and then on probation.
pub const JOINED: &[&str] = &["alive", "blacklisted", "probation"];

fn rollout() -> Rollout {
    Rollout::new(OURS[0], PORT)
}

fn idle() -> Launch {
    Launch::watching([], "--collector procfs")
}

/// Starts a segment's agent there, and waits for its first report.
#[track_caller]
pub fn join(master: &Agent, host: &OtherHost, launch: Launch) -> Agent {
    let name = launch.arguments.iter().skip_while(|it| *it != "--hostname").nth(1).unwrap().clone();
    let (started, agent) = (std::time::Instant::now(), host.inside(|| launch.start()));
    yagpcc_tests::eventually("its first report", || {
        master.host_when(&name, JOINED).lag_ms.filter(|&lag| u128::from(lag) < started.elapsed().as_millis())
    });
    agent
}

/// What a command printed, on either stream, if it succeeded or else.
fn printed(output: &std::process::Output) -> Result<String, String> {
    let text = String::from_utf8_lossy(&[&output.stdout[..], &output.stderr].concat()).into_owned();
    if output.status.success() { Ok(text) } else { Err(text) }
}
