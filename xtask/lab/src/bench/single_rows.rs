//! Throughput lost on a Greenplum cluster's single-row queries, to the agent and to upstream's extension.

use std::{
    sync::atomic::{AtomicBool, Ordering},
    thread,
};

use anyhow::{Result, anyhow};
use xtask::task::OverheadOptions;
use yagpcc_tests::{
    Postgres,
    tools::{UPSTREAM_EXTENSION, has_upstream_extension},
};

use super::{
    alternation::{Timeline, now},
    comparison::{self, Load, Rival},
    upstream_extension::{Session, Switch, UpstreamExtension},
};

const TABLE: &str =
    "create table small as select n, n as m from generate_series(1, 100) n distributed by (n); analyze";
const CLIENTS: u64 = 4;

/// Sets a flag when it goes out of scope, so that the clients stop after a panic too.
struct SetOnDrop<'a>(&'a AtomicBool);

impl Drop for SetOnDrop<'_> {
    fn drop(&mut self) {
        self.0.store(true, Ordering::Relaxed);
    }
}

struct SingleRows<'a> {
    cluster: &'a Postgres,
    extension: Switch,
}

impl SingleRows<'_> {
    /// Sends queries until `is_over`, and returns when each ended.
    fn query(mut client: Session, is_over: &AtomicBool) -> Vec<u64> {
        let mut ends = Vec::new();
        while !is_over.load(Ordering::Relaxed) {
            client.run(&format!("select m from small where n = {}", 1 + ends.len() % 100));
            ends.push(now());
        }
        ends
    }
}

impl Load for SingleRows<'_> {
    fn run(&self, user: &str, meanwhile: &mut dyn FnMut() -> Result<()>) -> Result<Timeline> {
        let clients =
            (0..CLIENTS).map(|_| self.extension.connect(self.cluster, user)).collect::<Result<Vec<_>>>()?;
        let is_over = &AtomicBool::new(false);
        thread::scope(|scope| {
            let ending = SetOnDrop(is_over);
            let threads: Vec<_> =
                clients.into_iter().map(|client| scope.spawn(move || Self::query(client, is_over))).collect();
            meanwhile()?;
            drop(ending);
            let mut ends = Vec::new();
            for thread in threads {
                ends.extend(thread.join().map_err(|_| anyhow!("a client has failed"))?);
            }
            Ok(Timeline::new(ends))
        })
    }

    fn statements(&self, transactions: u64) -> u64 {
        transactions + CLIENTS * Session::OPENING_STATEMENTS
    }
}

/// Prints the table, and returns the checks that failed.
pub fn run(options: &OverheadOptions, stop: &AtomicBool) -> Result<Vec<String>> {
    let switch = Switch::default();
    let mut extension =
        has_upstream_extension().then(|| UpstreamExtension::listen(switch.clone(), CLIENTS)).transpose()?;
    // GPORCA would spend most of the time on planning, which would flatter every monitor.
    let mut settings = vec!["shared_buffers = 256MB".to_owned(), "optimizer = off".to_owned()];
    settings.extend(extension.iter().flat_map(UpstreamExtension::settings));
    let cluster = Postgres::start_greenplum(&settings.iter().map(String::as_str).collect::<Vec<_>>());
    cluster.connect().run(TABLE);

    comparison::print_heading();
    let load = SingleRows { cluster: &cluster, extension: switch };
    let rival = extension.as_mut().map(|extension| extension as &mut dyn Rival);
    let workload = format!("Greenplum, single rows, {CLIENTS} clients");
    let mut failures = comparison::run(&workload, &cluster, &load, rival, options, stop)?;
    if let Some(extension) = extension {
        let name = extension.name();
        let strays = extension.stray_messages();
        if strays > 0 {
            failures.push(format!("{workload}, {name}: it sent {strays} messages while it was off"));
        }
    } else {
        println!(
            "\nSKIPPED: UPSTREAM'S EXTENSION IS NOT IN THIS TABLE, since GPHOME has no lib/postgresql/{UPSTREAM_EXTENSION}.so"
        );
    }
    Ok(failures)
}
