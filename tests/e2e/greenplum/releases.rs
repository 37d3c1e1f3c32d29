//! Clusters in the middle of an upgrade, with agents of this version and of the last release.

use yagpcc_proto::QueryStat;
use yagpcc_tests::{
    Launch,
    greenplum::{Version, version},
    tools::released_agent,
};

use super::{
    JOIN, cluster_tests,
    hosts::{EXACT, Spread, run, spread, spread_with_master},
};
use crate::rig::{Described, Figures, Level};

cluster_tests! {
    together [a_released_segment_agent_reports_to_this_master, this_segment_agent_reports_to_a_released_master]
    at_detail: Detail,
}

fn released(mut launch: Launch) -> Launch {
    launch.binary = released_agent();
    if version() == Version::Seven {
        // It has no built-in layout for this version.
        let layout =
            concat!(env!("CARGO_MANIFEST_DIR"), "/../yagpcc-agent/crates/target/layouts/greenplum-12.toml");
        launch = launch.with("--layout", layout);
    }
    assert!(launch.binary.exists(), "{} is not built; `cargo xtask test` builds it", launch.binary.display());
    launch
}

/// Runs a join, and checks that the master has each segment's figures as one agent that sees them all does.
fn checked_join(spread: &Spread) -> QueryStat {
    let mut client = spread.rig.server.connect();
    client.run("set statement_mem = '2MB'");
    let stat = run(&spread.rig.agent, &mut client, JOIN);
    spread.settle();
    spread.assert_same(&stat, &EXACT);
    assert!(stat.quality().segments_received == 3 && stat.spill().total_bytes > 0, "{stat:?}");
    assert!(!stat.quality().partial.iter().any(|name| name == "runningTimeSeconds"), "{stat:?}");
    stat
}

fn a_released_segment_agent_reports_to_this_master(level: Level) {
    let spread = spread(level, |launch, number| if number == 0 { released(launch) } else { launch });
    let stat = checked_join(&spread);
    let segments = spread.rig.agent.query(stat.key()).unwrap().segment_query_metrics;
    let has_faults: Vec<_> =
        segments.iter().map(|it| it.segment_metrics.system().minor_faults != 0).collect();
    assert_eq!(has_faults, [true, false, true]);
    assert!(stat.quality().partial.iter().any(|name| name == "minor_faults"), "{stat:?}");
    assert!(stat.lacks("wal_bytes") || stat.quality().partial.contains(&"wal_bytes".into()), "{stat:?}");
}

fn this_segment_agent_reports_to_a_released_master(level: Level) {
    let spread = spread_with_master(level, released, |launch, _| launch);
    let stat = checked_join(&spread);
    assert_eq!(stat.system().minor_faults, 0, "the master is one that does not know the metric");
}
