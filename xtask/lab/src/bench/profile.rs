//! Time added to a statement by a profile at 99 Hz.
//!
//! Two like backends run each statement in turn on one CPU, one profiled and one not, and change
//! places half way.

use std::{sync::atomic::AtomicBool, time::Instant};

use anyhow::{Result, ensure};
use nix::{
    sched::{CpuSet, sched_setaffinity},
    unistd::Pid,
};
use yagpcc_proto::{
    SessionKey,
    ext::v1::{
        ProfileRequest, ProfileState, StartProfileRequest, profiles_client::ProfilesClient,
        start_profile_request::Target,
    },
};
use yagpcc_tests::{Launch, Postgres, cpu_seconds, eventually};

use super::{
    ensure_not_interrupted,
    long_queries::timed,
    statistics::{median, percent_with_interval},
};

const WORKLOADS: [(&str, &str, bool); 3] = [
    ("Scan", "select count(*) from t where filler like '%abc%'", false),
    ("Spilling sort", "select id from t where id < 60000 order by filler offset 59999", false),
    ("The same, with `--syscalls`", "select id from t where id < 60000 order by filler offset 59999", true),
];

pub fn run(rounds: usize, arguments: &str, stop: &AtomicBool) -> Result<()> {
    let server = Postgres::start(
        15,
        &["shared_buffers = 256MB", "work_mem = 1MB", "max_parallel_workers_per_gather = 0"],
    );
    let agent = Launch::new(&server, arguments).start();
    let mut clients = [server.connect(), server.connect()];
    clients[0].run("create table t as select id, md5(id::text) as filler from generate_series(1, 300000) id");
    clients[0].run("vacuum analyze");
    let mut first_cpu = CpuSet::new();
    first_cpu.set(0)?;
    clients.iter().try_for_each(|client| sched_setaffinity(Pid::from_raw(client.pid), &first_cpu))?;
    let profiles = || ProfilesClient::new(agent.channel.clone());

    println!("\n| Workload | Not profiled | A profile adds | Agent's CPU while it runs |\n|---|---|---|---|");
    for (name, sql, syscalls) in WORKLOADS {
        let mut plain = Vec::new();
        let mut halves = [Vec::new(), Vec::new()];
        let mut cpu = 0.0;
        let mut busy = 0.0;
        for half in &mut halves {
            clients.reverse();
            let [profiled, other] = &mut clients;
            let target = Some(Target::SessionKey(SessionKey { sess_id: profiled.pid.into(), tm_id: 0 }));
            let request =
                StartProfileRequest { target, seconds: 300, syscalls, ..StartProfileRequest::default() };
            let handle = ProfileRequest { id: agent.call(profiles().start_profile(request))?.id };
            eventually("its first samples", || {
                timed(profiled, sql);
                agent.call(profiles().get_profile(handle)).ok().filter(|it| it.hosts[0].samples > 20)
            });
            let mut last = timed(other, sql);
            let began = Instant::now();
            for _ in 0..rounds.max(1) {
                ensure_not_interrupted(stop)?;
                let before = cpu_seconds(agent.pid());
                let time = timed(profiled, sql);
                cpu += cpu_seconds(agent.pid()) - before;
                busy += time;
                let next = timed(other, sql);
                half.push(time / std::mem::replace(&mut last, next).midpoint(next) - 1.0);
                plain.push(next);
            }
            let at_least = began.elapsed().as_secs_f64() * 99.0 / 3.0;
            agent.call(profiles().stop_profile(handle))?;
            let done = eventually("its end", || {
                agent.call(profiles().get_profile(handle)).ok().filter(|it| it.state() == ProfileState::Done)
            });
            ensure!(
                done.on_cpu_samples as f64 > at_least,
                "the profile has only {} samples",
                done.on_cpu_samples
            );
        }
        let added: Vec<_> =
            halves[0].iter().zip(&halves[1]).map(|(first, second)| first.midpoint(*second)).collect();
        println!(
            "| {name} | {:.0} ms | {} | {:.1}% of a core |",
            median(&plain) * 1000.0,
            percent_with_interval(&added),
            100.0 * cpu / busy
        );
    }
    Ok(())
}
