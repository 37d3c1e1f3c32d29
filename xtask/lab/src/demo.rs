//! `cargo xtask demo`: a throwaway server with the agent and a workload, and what the commands then show.

use std::{
    sync::atomic::{AtomicBool, Ordering},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use xtask::shell::{interrupted, step};
use yagpcc_proto::ext::v1::{ListCostliestQueriesRequest, agent_client::AgentClient};
use yagpcc_tests::{Agent, Client, Launch, Postgres, greenplum, message::query, tools::grpcurl};

const SCHEMA: &str = "
    create table customers as select id, 'customer ' || id as name, id % 40 as region from generate_series(1, 50000) id;
    create table orders as select id, 1 + id * 7 % 50000 as customer, md5(id::text) as note, id % 997 as amount
        from generate_series(1, 600000) id;
    alter table customers add primary key (id);
    create function region_total(wanted int) returns bigint language plpgsql as $$ begin
        return (select sum(amount) from orders join customers c on c.id = customer where region = wanted);
    end $$;
    analyze";

/// Each session's application name, its pause in milliseconds, and its statements, in which `#`
/// stands for a number that changes.
const WORKLOAD: [(&str, u64, &[&str]); 5] = [
    (
        "shop",
        10,
        &["select name from customers where id = #", "update customers set name = name where id = #"],
    ),
    (
        "reports",
        700,
        &[
            "select count(distinct note) from orders where amount <> #",
            "select region, sum(amount) from orders join customers c on c.id = customer group by 1",
            "select region_total(# % 40)",
        ],
    ),
    ("migration", 900, &["begin", "lock table orders in share mode", "select pg_sleep(2)", "commit"]),
    ("billing", 1000, &["update orders set amount = amount + 1 where id = #"]),
    ("typo", 3000, &["select sum(amount / (id - 500000)) from orders"]),
];

fn work(mut client: Client, (name, pause, statements): (&str, u64, &[&str]), stop: &AtomicBool) {
    client.run(&format!("set application_name = {name}"));
    for (round, statement) in
        (1_u32..).zip(statements.iter().cycle()).take_while(|_| !stop.load(Ordering::Relaxed))
    {
        // One of them fails on purpose.
        client.exchange(&[query(statement.replace('#', &(round * 7919 % 50_000).to_string()))]);
        thread::sleep(Duration::from_millis(pause));
    }
}

fn show(agent: &Agent, arguments: &[&str]) -> Result<()> {
    let output = agent.cli(arguments);
    ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    println!("\n$ yagpcc {}\n{}", arguments.join(" "), String::from_utf8_lossy(&output.stdout));
    Ok(())
}

fn print_things_to_try(agent: &Agent) -> Result<()> {
    let token = std::fs::read_to_string(agent.launch.state().join("read.token"))?;
    println!(
        "\nThe web console, while this runs (--seconds 600 leaves time to look around):\n\n  {}\n\n\
         Or try these in another terminal:\n\n  {} -plaintext -H 'authorization: Bearer {}' \
         -d '{{\"field\": [{{\"field_name\": \"TOTAL_RUNNINGTIMESECONDS\", \"order\": \"SORT_DESC\"}}], \"page_size\": 1}}' \
         {} yagpcc.GetGPInfo/GetGPSessions\n\n  sudo {} top --state-dir {}\n",
        agent.console_link(&[]),
        if grpcurl().exists() { grpcurl().display().to_string() } else { "grpcurl".into() },
        token.trim(),
        agent.address,
        agent.launch.binary.display(),
        agent.launch.state().display(),
    );
    Ok(())
}

pub fn run(seconds: u64) -> Result<()> {
    let stop = interrupted()?;
    let server = if greenplum::home().is_some() {
        step(
            "Starting a throwaway Greenplum cluster from GPHOME, with no extension, and the agent beside it",
        );
        Postgres::start_greenplum(&[
            "statement_mem = 4MB",
            "track_io_timing = on",
            "gp_enable_global_deadlock_detector = on",
        ])
    } else {
        step("Starting a throwaway PostgreSQL 15, with no extension, and the agent beside it");
        Postgres::start(15, &["work_mem = 2MB", "track_io_timing = on", "shared_buffers = 32MB"])
    };
    server.connect().run(SCHEMA);
    let agent = Launch::new(&server, "").start();
    let status = agent.status();
    step(&format!(
        "Collecting at {} ({}); running a workload for {seconds} s",
        status.collector_level, status.level_reason
    ));
    print_things_to_try(&agent)?;

    thread::scope(|scope| {
        for session in WORKLOAD {
            let client = server.connect();
            let stop = &*stop;
            scope.spawn(move || work(client, session, stop));
        }
        let started = Instant::now();
        while started.elapsed().as_secs() < seconds && !stop.load(Ordering::Relaxed) {
            thread::sleep(Duration::from_millis(100));
        }
        let shown = show(&agent, &["sessions"]);
        stop.store(true, Ordering::Relaxed);
        shown
    })?;
    show(&agent, &["queries", "--costliest", "10"])?;
    let costliest = agent.call(
        AgentClient::new(agent.channel.clone())
            .list_costliest_queries(ListCostliestQueriesRequest::default()),
    )?;
    if let Some(key) = costliest.queries.first().and_then(|stat| stat.query_key) {
        show(&agent, &["query", &format!("{}-{}-{}", key.tmid, key.ssid, key.ccnt)])?;
    }
    step("Stopping both, and deleting their files");
    agent.stop(nix::sys::signal::Signal::SIGTERM);
    Ok(())
}
