//! Which statements have one `query_id`, and what can be done with it.

use crate::rig::{Described, Setup, printed, tests_for};

tests_for! {
    together [a_job_keeps_its_shapes_and_a_block_is_terminated_by_its_own]
    lean: 15 Lean,
}

fn a_job_keeps_its_shapes_and_a_block_is_terminated_by_its_own(setup: Setup) {
    let rig = setup.start(&[]);
    let mut client = rig.server.connect();
    // The long insert and the long list are more than this level reads of a text.
    for (suffix, rows) in [("8f31c207aa90", 1), ("1798268992", 3), ("c0ffee", 0), ("7", 300), ("2000", 417)] {
        let row = |row: usize| ["(1, null, true)", "(-2, '2026-01-01'::date, default)"][row % 2];
        let values: Vec<_> = (0..=rows).map(row).collect();
        let dates = vec!["'2026-01-01'::date"; rows + 1];
        for sql in [
            "begin".into(),
            format!("savepoint sp_{suffix}"),
            format!("create temp table stage_{suffix} (n int, d date, b bool)"),
            format!("insert into stage_{suffix} values {}", values.join(", ")),
            format!("delete from stage_{suffix} where d in ({})", dates.join(", ")),
            "commit".into(),
        ] {
            client.run(&sql);
        }
    }
    let statements = rig.since(&mut client);
    let mut templates: Vec<_> = statements.iter().map(|stat| &*stat.info().template_query_text).collect();
    templates.sort_unstable();
    templates.dedup();
    templates.retain(|template| !template.ends_with("/* cut */"));
    assert_eq!(
        templates,
        [
            "begin",
            "commit",
            "create temp table stage_$n(n int, d date, b bool)",
            "delete from stage_$n where d in ($1, ...)",
            "insert into stage_$n values ($1, $2, $3)",
            "savepoint sp_$n",
        ]
    );
    let id = |at: usize| statements[at].info().query_id;
    assert_eq!((id(21), id(22)), (id(27), id(28)), "a text's shape does not depend on where it is cut");

    let mut other = rig.server.connect();
    client.start("do $$ begin perform pg_sleep(60); end $$");
    other.start("do $$ begin perform pg_sleep_for('1 min'); end $$");
    let (block, other_block) = (rig.running(&client), rig.running(&other));
    let query_id = block.info().query_id.to_string();
    let shown = printed(&rig.agent.cli(&["terminate", "--query-id", &query_id, "--yes"])).unwrap();
    assert!(shown.contains("told to end: 1."), "{shown}");
    rig.stat_when(block.key(), "the block's end", |stat| stat.completed);
    assert!(!rig.stat(other_block.key()).completed);
}
