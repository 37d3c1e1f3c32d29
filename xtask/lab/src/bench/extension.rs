//! How many of an extension's messages the agent takes, with a connection for each.

use std::{
    sync::atomic::AtomicBool,
    thread::sleep,
    time::{Duration, Instant},
};

use anyhow::Result;
use yagpcc_proto::QueryKey;
use yagpcc_tests::{
    Launch, cpu_seconds,
    extension::{Process, send},
};

use super::{ensure_not_interrupted, footprint::resident_mebibytes};

const SECONDS: u32 = 60;
const SESSIONS: u32 = 200;
/// A backend and four executors, with four events each.
const MESSAGES_PER_QUERY: u32 = 20;

pub fn run(per_second: u32, stop: &AtomicBool) -> Result<()> {
    let launch = Launch::watching([], "--collector extension");
    let socket = launch.home().join("frames.sock");
    let agent = launch.with("--extension-socket", &socket).start();
    let began = Instant::now();
    let cpu = cpu_seconds(agent.pid());
    let queries = per_second * SECONDS / MESSAGES_PER_QUERY;
    let mut unsent = 0;
    let mut resident = Vec::new();
    for number in 0..queries {
        ensure_not_interrupted(stop)?;
        let key = QueryKey {
            tmid: 1,
            ssid: (number % SESSIONS + 1).cast_signed(),
            ccnt: (number / SESSIONS * 2 + 2).cast_signed(),
        };
        let backend = Process::backend(key, &format!("select * from t where n = {number}"));
        // One in ten is slow enough to be kept, and stored, by itself.
        let elapsed = backend.elapsed / if number % 10 == 0 { 1 } else { 50 };
        let backend = Process { elapsed, submitted: std::time::SystemTime::now() - elapsed, ..backend };
        let own = backend.events();
        let executors = [0, 1, 2, 3].map(|segment| backend.executor(segment, 1, 1).events());
        let events = own[..2].iter().chain(executors.as_flattened()).chain(&own[2..]);
        unsent += events.filter(|event| send(&socket, event).is_err()).count();
        sleep((Duration::from_secs(SECONDS.into()) * number / queries).saturating_sub(began.elapsed()));
        if began.elapsed().as_secs() > resident.len() as u64 {
            resident.push(resident_mebibytes(&agent)?);
        }
    }
    let seconds = began.elapsed().as_secs_f64();
    let sent = u64::from(queries * MESSAGES_PER_QUERY);
    sleep(Duration::from_secs(1));
    let status = agent.status();
    let counts = status.extension.unwrap_or_default();
    println!(
        "| Messages/s | Sent | Lost | Queries missing | Agent's CPU | Memory at half time, and at most |\n|---|---|---|---|---|---|"
    );
    println!(
        "| {:.0} | {sent} | {} ({unsent} by their senders) | {} | {:.0}% of a core | {:.0} MiB, {:.0} MiB |",
        sent as f64 / seconds,
        sent - (counts.messages - counts.dropped),
        u64::from(queries).abs_diff(status.statements),
        (cpu_seconds(agent.pid()) - cpu) / seconds * 100.0,
        resident[resident.len() / 2],
        resident.iter().copied().fold(0.0, f64::max),
    );
    Ok(())
}
