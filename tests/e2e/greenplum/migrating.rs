//! Upstream's master pulling from our agents, and an extension's events under the server's own counts.

use std::collections::BTreeMap;

use yagpcc_proto::{QueryKey, QueryStatus};
use yagpcc_tests::{
    Postgres, eventually,
    extension::{ANALYSIS, PLAN, Process},
};

use super::{JOIN, cluster_tests, hosts::spread, with_tables};
use crate::{
    migrating::{
        listening,
        pulling::{OPEN, clearing, pull},
        send,
    },
    rig::{Described, Figures, Level, Rig, Setup},
};

cluster_tests! {
    together [pulling_takes_nothing_from_our_master, an_extensions_count_finds_its_statement]
    detail: Detail, lean: Lean,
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
            .filter(|it| it.completed && it.quality().missing_hosts.is_empty())?;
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
