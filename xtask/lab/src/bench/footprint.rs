//! The agent's own CPU and memory, idle and under the most load that the machine can make.

use std::{
    sync::atomic::AtomicBool,
    thread::sleep,
    time::{Duration, Instant},
};

use anyhow::Result;
use yagpcc_tests::{Agent, Launch, Postgres, cpu_seconds};

use super::{Background, ensure_not_interrupted};

const IDLE: Duration = Duration::from_secs(20);
const LOADED_SECONDS: u32 = 70;

pub fn resident_mebibytes(agent: &Agent) -> Result<f64> {
    Ok(procfs::process::Process::new(agent.pid())?.status()?.vmrss.unwrap_or(0) as f64 / 1024.0)
}

/// CPU time, in percent of one core.
pub struct CpuUse {
    /// The agent's own CPU time.
    pub own: f64,
    /// The CPU time of the backends of the agent's connections.
    pub backends: f64,
}

/// Sleeps for `span`, and returns what the agent has cost meanwhile.
pub fn measure_cpu(agent: &Agent, server: &Postgres, span: Duration) -> CpuUse {
    let rows =
        server.connect().run("select pid from pg_stat_activity where application_name = 'yagpcc'").rows;
    let of_backends = || rows.iter().filter_map(|row| row[0].parse().ok()).map(cpu_seconds).sum::<f64>();
    let own_before = cpu_seconds(agent.pid());
    let backends_before = of_backends();
    sleep(span);
    let percent = |seconds: f64| seconds / span.as_secs_f64() * 100.0;
    CpuUse {
        own: percent(cpu_seconds(agent.pid()) - own_before),
        backends: percent(of_backends() - backends_before),
    }
}

pub fn run(arguments: &str, stop: &AtomicBool) -> Result<()> {
    let server = Postgres::start(15, &[]);
    // Under this budget an idle server is at `detail`, and a saturated one at `lean`, which takes the most memory.
    let agent = Launch::new(&server, &format!("--overhead-budget 20% {arguments}")).start();
    sleep(Duration::from_secs(2));
    println!("\n| The agent | Figure |\n|---|---|");
    let CpuUse { own, backends } = measure_cpu(&agent, &server, IDLE);
    println!("| Idle server: CPU | {own:.2}% of a core, and {backends:.2}% in its connections' backends |");
    println!("| Idle server: resident memory | {:.0} MiB |", resident_mebibytes(&agent)?);

    for (name, script) in [("one shape", "select :n"), ("a new shape each", "select 1 as c:n")] {
        let file = server.directory().join("script.sql");
        std::fs::write(&file, format!("\\set n random(1, 1000000000)\n{script};\n"))?;
        let _load =
            Background::spawn(server.tool("pgbench").args(["-n", "-c4", "-j2", "-T86400", "-f"]).arg(file))?;
        let started = Instant::now();
        let before = agent.status();
        let mut resident = Vec::new();
        for _ in 0..LOADED_SECONDS {
            ensure_not_interrupted(stop)?;
            sleep(Duration::from_secs(1));
            resident.push(resident_mebibytes(&agent)?);
        }
        let after = agent.status();
        println!(
            "| {:.0} statements/s, {name} | {} drops; {:.0} MiB after 10 s, {:.0} MiB after {LOADED_SECONDS} s, {:.0} MiB at most |",
            (after.statements - before.statements) as f64 / started.elapsed().as_secs_f64(),
            after.dropped_records - before.dropped_records,
            resident[9],
            resident[resident.len() - 1],
            resident.iter().copied().fold(0.0, f64::max),
        );
    }
    Ok(())
}
