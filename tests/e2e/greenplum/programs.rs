//! The programs of external tables count toward their statement, on segments and on the coordinator.

use yagpcc_proto::QueryStat;

use super::{cluster_tests, costs::processes, start};
use crate::{
    accuracy::programs::{HASHED_BYTES, check, gated_program},
    rig::{Described, Figures, Level},
};

cluster_tests! {
    together [an_external_table_includes_its_programs]
    detail: Detail, lean: Lean, procfs: Procfs,
}

fn an_external_table_includes_its_programs(level: Level) {
    let rig = start(level, &[]);
    let mut client = rig.server.connect();
    let source = gated_program(&rig.server, "echo 1");
    let sink = gated_program(&rig.server, "cat > /dev/null");
    let endless = gated_program(&rig.server, "yes 1");
    for sql in [
        format!("create external web table everywhere (n int) execute '{source}' format 'text'"),
        format!("create external web table here (n int) execute '{source}' on master format 'text'"),
        format!(
            "create writable external web table sink (n int) execute '{sink}' format 'text' distributed by (n)"
        ),
        format!("create external web table endless (n int) execute '{endless}' format 'text'"),
    ] {
        client.run(&sql);
    }
    rig.finished(&mut client, "select count(*) from small");
    let session = client.session;
    for (sql, programs) in [
        ("select count(*) from everywhere", 2.0),
        ("select count(*) from here", 1.0),
        ("insert into sink select n from small", 2.0),
    ] {
        check(&rig, &mut client, sql, programs, || processes(&rig, session));
    }

    // The server never waits for a program whose rows it has no more need of.
    // Only root may read the I/O of one that has exited, so the agent has to see it alive.
    let sql = "select * from endless limit 1";
    client.start(sql);
    let key = rig.session_when(&client, "it to run", |it| it.text() == sql).key();
    let has_first_half = |stat: &QueryStat| stat.system().rchar as f64 >= 4.0 * HASHED_BYTES;
    rig.stat_when(key, "the programs' first half", has_first_half);
    std::fs::write(rig.server.directory().join("gate"), "").unwrap();
    assert_eq!(client.receive().error, None);
    let stopped = rig.ended(&client, sql);
    assert!(has_first_half(&stopped), "{stopped:?}");
    let marks = if level == Level::Procfs { &stopped.quality().sampled } else { &stopped.quality().partial };
    assert!(marks.iter().any(|name| name == "runningTimeSeconds"), "{stopped:?}");
    if level != Level::Procfs {
        let next = rig.finished(&mut client, "select count(*) from small where n > 0");
        assert!(!next.quality().partial.iter().any(|name| name == "runningTimeSeconds"), "{next:?}");
        assert!((next.system().rchar as f64) < HASHED_BYTES, "{next:?}");
    }
}
