//! The plan of a statement over very many partitions.

use std::fmt::Write;

use super::plans::{AT_ONCE, explained, with_plan};
use crate::rig::{Described, Rig, Setup, assert_near, tests_for};

tests_for! {
    together [many_partitions_are_folded]
    at_lean: 15 Lean,
}

/// The number after `word` in a node's estimates.
fn estimate(line: &str, word: &str) -> f64 {
    let after = line.rsplit_once(word).unwrap().1;
    after.split(' ').next().unwrap().parse().unwrap()
}

/// Holds the plan of a scan of the table `wide`, which has a row in its first partition, to EXPLAIN's.
pub fn check_folded(rig: &Rig, partitions: usize) {
    let sql = "select count(*) from wide where pg_sleep(600 + n) is not null";
    let mut client = rig.server.connect();
    let theirs = explained(&mut client, sql);
    let is_node = |line: &&str| line.contains("(cost=");
    let (theirs, scans): (Vec<_>, Vec<_>) =
        theirs.lines().filter(is_node).partition(|line| !line.contains("Seq Scan"));
    assert_eq!(scans.len(), partitions);

    client.start(sql);
    let stat = with_plan(rig, &client, "(cost=");
    let (shown, folded) = stat.info().plan_text.trim_end().rsplit_once('\n').unwrap();
    assert!(
        shown.lines().filter(is_node).eq(theirs.into_iter().chain(scans[..3].iter().copied())),
        "{shown}"
    );
    let last =
        scans[partitions - 1].split_once("->  ").unwrap().1.split(' ').take(4).collect::<Vec<_>>().join(" ");
    assert!(folded.contains(&format!("  ... and {} more, up to {last}  (cost=", partitions - 3)), "{folded}");
    for word in ["..", "rows="] {
        let sum: f64 = scans[3..].iter().map(|scan| estimate(scan, word)).sum();
        assert_near(word, estimate(folded, word), sum, 0.001, 0.0);
    }
}

fn many_partitions_are_folded(setup: Setup) {
    const PARTITIONS: usize = 10_000;
    let rig = setup
        .start_with(&["max_locks_per_transaction = 512", "max_parallel_workers_per_gather = 0"], AT_ONCE);
    // Adding a partition takes longer for each that there is, and adding a child by inheritance does not.
    let mut script = String::from("create table wide (n int);");
    for child in 1..PARTITIONS {
        write!(script, "create unlogged table wide_{child} () inherits (wide);").unwrap();
    }
    rig.server.connect().run(&format!("{script} insert into wide values (1)"));
    check_folded(&rig, PARTITIONS);
}
