//! Hosts and masters that fail.

use std::time::{Duration, Instant};

use nix::sys::signal::Signal;
use yagpcc_tests::{
    Rollout, eventually,
    network::{OURS, OtherHost},
    signal,
};

use super::{JOINED, PORT, idle, join, printed, rollout};
use crate::turns::together;

#[test]
fn a_killed_a_frozen_and_a_cut_off_host_are_shown_and_come_back() {
    let (_turn, hosts, rollout) = (together(), OtherHost::connect::<4>(), rollout());
    let master = rollout.master(idle(), "mdw").start();
    let [killed, frozen, _cut, sound] =
        [0, 1, 2, 3].map(|n| join(&master, &hosts[n], rollout.segment(idle(), &format!("sdw{n}"))));
    assert!(master.cluster().topics[0].entries == 5);

    let (struck, again) = (Instant::now(), killed.stop(Signal::SIGKILL));
    signal(frozen.pid(), Signal::SIGSTOP);
    hosts[2].set_link("down");
    let names = ["sdw0", "sdw1", "sdw2"];
    for name in &names {
        master.host_when(name, &["suspect", "failed"]);
    }
    assert!(struck.elapsed() < Duration::from_secs(10));
    for name in &names {
        assert!(master.host_when(name, &["failed"]).lag_ms > Some(4000));
    }
    let status = master.cluster();
    assert!(
        status.groups[0].available.iter().all(|host| !names.contains(&&**host))
            && status.subscribers.len() == 1
            && status.topics[0].entries == 2,
        "{status:?}"
    );
    let table = printed(&master.cli(&["cluster"])).unwrap();
    assert!(
        table.lines().any(|line| line.split_whitespace().take(2).eq(["sdw1", "failed"]))
            && table.contains("membership"),
        "{table}"
    );

    let _restarted = join(&master, &hosts[0], again);
    signal(frozen.pid(), Signal::SIGCONT);
    hosts[2].set_link("up");
    for name in &names {
        master.host_when(name, &["blacklisted", "probation"]);
    }
    eventually("every member to know of every other", || (sound.cluster().hosts.len() == 5).then_some(()));
    assert_eq!(master.host_when("sdw3", JOINED).health.unwrap().collector_level, "procfs");
}

#[test]
fn members_keep_their_view_while_they_find_a_restarted_master() {
    let (_turn, hosts, rollout) = (together(), OtherHost::connect::<2>(), rollout());
    let master = rollout.master(idle(), "mdw").start();
    let [quick, slow] = [0, 1].map(|n| join(&master, &hosts[n], rollout.segment(idle(), &format!("sdw{n}"))));
    let before = eventually("it to know everyone", || {
        Some(quick.cluster()).filter(|it| it.groups.first().is_some_and(|it| it.available.len() == 3))
    });

    signal(slow.pid(), Signal::SIGSTOP);
    let again = master.stop(Signal::SIGKILL);
    eventually("it to miss its master", || quick.cluster().master.is_empty().then_some(()));
    assert!(printed(&quick.cli(&["cluster"])).unwrap().contains("no master (10.77.0.1:1434: "));
    let master = again.start();
    eventually("it to have the new topic", || {
        master
            .cluster()
            .topics
            .first()
            .filter(|it| it.entries == 2 && it.oldest_version == it.version)
            .cloned()
    });
    let after = quick.cluster();
    assert!(
        after.recovering && (after.membership_version, after.hosts.len()) == (before.membership_version, 3),
        "{after:?}"
    );
    eventually("the grace to end", || (quick.cluster().hosts.len() == 2).then_some(()));
    signal(slow.pid(), Signal::SIGCONT);
    quick.host_when("sdw1", JOINED);
}

#[test]
fn a_second_master_takes_the_hosts_and_their_settings() {
    let (_turn, [host], rollout) = (together(), OtherHost::connect(), Rollout::new(&OURS.join(","), PORT));
    let master = |n: usize| {
        rollout
            .master(idle(), &format!("mdw{n}"))
            .with("--cluster-listen", format!("{}:{PORT}", OURS[n]))
            .start()
    };
    let (first, second) = (master(0), master(1));
    let segment = join(&first, &host, rollout.segment(idle(), "sdw").with_clock_ahead(-300));
    assert!(first.host_when("sdw", JOINED).health.unwrap().clock_offset_ms.abs_diff(300_000) < 5000);
    printed(&first.cli(&["cluster", "set", "overhead-budget=3%"])).unwrap();
    eventually("the setting to arrive", || segment.cluster().settings.remove("overhead-budget"));
    assert!(printed(&first.cli(&["cluster", "stop-agent", "mdw0"])).unwrap().contains("is the master"));
    first.ended();
    second.host_when("sdw", JOINED);
    assert_eq!(
        eventually("the setting to follow", || second.cluster().settings.remove("overhead-budget")),
        "3%"
    );
}
