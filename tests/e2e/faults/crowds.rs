//! Very many connections.

use std::{fs, path::Path, thread, time::Duration};

use aya::maps::{HashMap, Map, MapData, MapInfo};
use procfs::process::Process;
use yagpcc_tests::{Agent, Launch, Postgres, eventually};

use crate::{
    rig::{Described, Rig, printed},
    turns::together,
};

/// Its entries in the kernel's table of processes, its descriptors, and its kibibytes of memory.
fn holdings(agent: &Agent) -> (usize, usize, u64) {
    let described = fs::read_dir(format!("/proc/{}/fdinfo", agent.pid())).unwrap().flatten();
    let id_in =
        |text: String| text.lines().find_map(|line| line.strip_prefix("map_id:")?.trim().parse().ok());
    let mut maps = described.filter_map(|it| id_in(fs::read_to_string(it.path()).ok()?));
    let table = maps.find(|&id| MapInfo::from_id(id).unwrap().name() == b"PROCESSES").unwrap();
    let table = Map::HashMap(MapData::from_id(table).unwrap());
    let table = HashMap::<_, u32, [u8; size_of::<yagpcc_common::Process>()]>::try_from(table).unwrap();
    let process = Process::new(agent.pid()).unwrap();
    // The counters of a polled process stay open while it works, as the server's own do now and then.
    let is_of_live_process = |path: &Path| path.starts_with("/proc") && path.exists();
    let open = fs::read_dir(format!("/proc/{}/fd", agent.pid())).unwrap().flatten();
    let (polled, others): (Vec<_>, Vec<_>) =
        open.filter_map(|it| fs::read_link(it.path()).ok()).partition(|path| is_of_live_process(path));
    assert!(polled.len() <= 3 * 8, "{polled:?}");
    (table.keys().count(), others.len(), process.status().unwrap().rssanon.unwrap())
}

fn listed(agent: &Agent) -> usize {
    let all = agent.call(agent.info().get_total_sessions_stat(yagpcc_proto::GetTotalSessionsReq {})).unwrap();
    #[expect(clippy::cast_possible_truncation, clippy::cast_sign_loss, reason = "it is a count")]
    all.sessions_stat.iter().filter(|it| it.state == "idle").map(|it| it.count as usize).sum()
}

/// In two like halves, of which the second must leave the agent as the first did.
fn check_crowds(short: u64, idle: usize) {
    let _turn = together();
    let (_, most) = nix::sys::resource::getrlimit(nix::sys::resource::Resource::RLIMIT_NOFILE).unwrap();
    nix::sys::resource::setrlimit(nix::sys::resource::Resource::RLIMIT_NOFILE, most, most).unwrap();
    let server = Postgres::start(15, &[&format!("max_connections = {}", idle + 50)]);
    // Each level has its own number of descriptors.
    let agent = Launch::new(&server, "--collector detail").start();
    agent.wait_for_first_poll();
    let (entries, descriptors, _) =
        eventually("its connections", || (listed(&agent) == 3).then(|| holdings(&agent)));
    let half = |seen: u64| {
        let crowd: Vec<_> = (0..idle).map(|_| server.connect()).collect();
        eventually("every idle session", || (listed(&agent) == idle + 3).then_some(()));
        assert!(holdings(&agent).0 >= entries + idle);
        drop(crowd);
        thread::scope(|scope| {
            for _ in 0..2 {
                scope.spawn(|| (0..short / 4).for_each(|_| _ = server.connect().run("select 1")));
            }
        });
        eventually("every statement", || (agent.status().statements >= seen).then_some(()));
        eventually("all to be let go", || {
            // History opens its files a moment after the start.
            Some(holdings(&agent))
                .filter(|now| now.0 == entries && now.1 <= descriptors + 4 && listed(&agent) == 3)
        })
    };
    let (first, second, status) = (half(short / 2), half(short), agent.status());
    println!("table entries, descriptors and KiB: {first:?} at half time, {second:?} at the end");
    // The newest 100,000 short statements are remembered by key.
    assert!(second.1 <= first.1 && second.2 < first.2 + 4096, "{first:?}, and then {second:?}");
    // The first statements of its own three connections may have been counted.
    assert!((short..=short + 3).contains(&status.statements) && status.dropped_records == 0, "{status:?}");
}

#[test]
fn thousands_of_connections_leave_nothing_behind() {
    check_crowds(2000, 200);
}

mod in_full {
    #[test]
    #[ignore = "it takes minutes and 8 GiB; `cargo xtask matrix` runs it"]
    fn a_hundred_thousand_connections_leave_nothing_behind() {
        super::check_crowds(100_000, 5000);
    }
}

#[test]
fn a_full_table_is_reported_and_the_rest_are_polled() {
    let (_turn, server) = (together(), Postgres::start(15, &[]));
    let rig = Rig { agent: Launch::new(&server, "--max-processes 16 --collector detail").start(), server };
    let mut crowd: Vec<_> = (0..20).map(|_| rig.server.connect()).collect();
    eventually("it to be counted and logged", || {
        (rig.agent.status().untracked_processes >= 5 && rig.agent.log().contains("raise --max-processes"))
            .then_some(())
    });
    let mut doctor = rig.agent.launch.clone();
    doctor.arguments.clear();
    let said = printed(&doctor.subcommand("doctor").output().unwrap()).unwrap();
    assert!(said.contains("found the table full"), "{said}");
    for (place, level) in [(0, "detail"), (19, "procfs")] {
        crowd[place].start("select pg_sleep(600)");
        assert_eq!(rig.running(&crowd[place]).quality().collector_level, level);
    }
}

#[test]
fn no_probe_is_taken_for_silent_when_the_agents_own_backend_finds_the_table_full() {
    let (_turn, server) = (together(), Postgres::start(15, &[]));
    let _crowd: Vec<_> = (0..20).map(|_| server.connect()).collect();
    let agent = Launch::new(&server, "--max-processes 16 --collector detail").start();
    agent.wait_for_first_poll();
    // The audit reports a silent probe well within this time.
    thread::sleep(Duration::from_secs(15));
    let log = agent.log();
    assert!(log.contains("raise --max-processes"), "{log}");
    assert!(!log.contains("has not fired"), "{log}");
}
