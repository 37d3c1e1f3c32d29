//! Upstream's master pulling from our agents, and an extension's events under the server's own counts.

use std::collections::BTreeMap;

use yagpcc_proto::{QueryKey, QueryStatus};
use yagpcc_tests::{
    Postgres, eventually,
    extension::{ANALYSIS, PLAN, Process},
};

use super::{JOIN, cluster_tests, hosts::spread, with_tables};
use crate::{
    rig::{Described, Figures, Level, Rig, Setup, printed},
    upstream::{
        listening,
        pulling::{OPEN, clearing, pull},
        send,
    },
};

cluster_tests! {
    together [pulling_takes_nothing_from_our_master, an_extensions_count_finds_its_statement]
    detail: Detail, lean: Lean,
}

cluster_tests! {
    together [beside_an_extension_one_plan_is_shown_with_its_counts]
    at_detail: Detail,
}

fn pulling_takes_nothing_from_our_master(level: Level) {
    let spread = spread(level, |mut launch, _| {
        launch.arguments.extend(OPEN.split(' ').map(Into::into));
        launch
    });
    let (rig, mut client) = (&spread.rig, spread.rig.server.connect());
    client.start(JOIN);
    // As upstream's master merges them: the latest of each record.
    let mut records = BTreeMap::new();
    let (key, ours) = eventually("both masters to have it whole", || {
        for (host, agent) in spread.hosts.iter().zip(&spread.segments) {
            let pulled = host
                .inside(|| pull(agent, clearing()))
                .into_iter()
                .filter(|it| it.query_key.unwrap().ssid == client.session);
            records.extend(
                pulled.map(|it| {
                    ((it.query_key.unwrap().ccnt, it.segment_key.unwrap().segindex, it.slice_id), it)
                }),
            );
        }
        let key = rig.agent.session(client.session)?.running_query?;
        let stat = rig
            .agent
            .query(key)
            .ok()?
            .query_stat
            .filter(|it| it.text() == JOIN && it.completed && it.quality().missing_hosts.is_empty())?;
        let ours: Vec<_> = rig.slices(stat.key()).slices.into_iter().filter(|it| it.slice_id > 0).collect();
        let is_pulled = |index, slice| {
            records
                .iter()
                .any(|(key, it)| (key.1, key.2, it.query_status()) == (index, slice, QueryStatus::Done))
        };
        ours.iter().all(|it| is_pulled(it.segment_key.unwrap().segindex, it.slice_id)).then_some((key, ours))
    });
    assert_eq!(ours.len(), 6);
    for slice in ours {
        // A key that is given out during planning is one below the count that segments get.
        let record = (key.ccnt..=key.ccnt + 1)
            .find_map(|ccnt| records.get(&(ccnt, slice.segment_key.unwrap().segindex, slice.slice_id)));
        let record = record.unwrap_or_else(|| panic!("{key:?} in {:?}", records.keys()));
        assert!(
            record.query_metrics == slice.metrics && slice.metrics.cpu() > 0.0,
            "{key:?}: {record:?} {slice:?}"
        );
    }
}

fn an_extensions_count_finds_its_statement(level: Level) {
    let server = with_tables(Postgres::start_greenplum(&[]));
    let rig = Rig {
        agent: listening(Setup { major: 0, level }.launch(&server, "--min-precise-duration 0s")),
        server,
    };
    let (mut client, mut holder) = (rig.server.connect(), rig.server.connect());
    holder.run("begin; lock small");
    // It gets its key while it is parsed, one below the count that the extension will see.
    client.start("select count(*) from small");
    let key = rig.running(&client).key();
    let backend = Process::backend(QueryKey { ccnt: 2, ..key }, "select count(*) from small");
    send(&rig.agent, backend.events().iter().chain(&backend.executor(0, 1, 50).events()));
    holder.run("commit");
    client.receive();
    let stat =
        rig.stat_when(key, "the extension's texts", |it| it.completed && it.info().analyze_text == ANALYSIS);
    assert!(stat.info().plan_text == PLAN && stat.cpu() < 1.0 && stat.spill().total_bytes == 0, "{stat:?}");
}

/// The extension has every plan instrumented, and sends what EXPLAIN VERBOSE prints for it.
fn beside_an_extension_one_plan_is_shown_with_its_counts(level: Level) {
    const SQL: &str =
        "select count(*) from small a join small b on a.m = b.n where pg_sleep(600) is not null";
    let server = with_tables(Postgres::start_greenplum(&["gp_enable_query_metrics = on"]));
    let launch = Setup { major: 0, level }.launch(&server, "--min-precise-duration 0s --plan-after 0s");
    let rig = Rig { agent: listening(launch), server };
    let mut client = rig.server.connect();
    let explained = client.run(&format!("explain verbose {SQL}")).rows.concat();
    let verbose: Vec<String> =
        explained.into_iter().take_while(|line| !line.starts_with("Optimizer")).collect();
    client.start(SQL);
    let key = eventually("its own plan with counts", || {
        Some(rig.running(&client)).filter(|it| it.text() == SQL && !it.info().analyze_text.is_empty())
    })
    .key();
    let [submit, mut start, ..] = Process::backend(key, SQL).events();
    start.query_info.as_mut().unwrap().plan_text = verbose.join("\n") + "\n";
    send(&rig.agent, &[submit, start]);
    rig.stat_when(key, "the extension's plan", |it| it.info().plan_text.contains("Output: "));

    let output = printed(&rig.agent.cli(&["query", &format!("0-{}-{}", key.ssid, key.ccnt)])).unwrap();
    let shown: Vec<&str> =
        output.split("\n\n").find(|part| part.contains("(cost=")).unwrap().lines().collect();
    assert_eq!(shown.len(), verbose.len(), "{output}");
    for (shown, explained) in shown.iter().zip(&verbose) {
        let counts = shown.strip_prefix(explained).unwrap_or_else(|| panic!("no `{explained}` in\n{output}"));
        assert_eq!(counts.contains("rows"), explained.contains("(cost="), "{output}");
    }
}
