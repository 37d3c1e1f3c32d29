//! Statements inside functions, at `detail`.

use yagpcc_proto::{GetGpQueriesReq, GetGpSessionsReq, QueryStatus, RunningQueryType};
use yagpcc_tests::message::{extended, sync};

use crate::rig::{Described, Figures, Setup, assert_near, burn, tests_for};

tests_for! {
    together [the_stack_is_live_and_parents_include_their_children, loops_utilities_and_caught_errors_keep_their_levels]
    detail: 15 Detail, detail_12: 12 Detail, detail_18: 18 Detail,
}

fn the_stack_is_live_and_parents_include_their_children(setup: Setup) {
    let rig = setup.start(&[]);
    let (mut client, mut gate) = (rig.server.connect(), rig.server.connect());
    let (work, wait, middle, top) =
        (burn(2_000_000), "select pg_advisory_lock(1)", "select inside()", "select outside()");
    client.run(&format!("create function inside() returns void language plpgsql as $$ begin execute '{work}'; execute '{wait}'; end $$"));
    client.run(&format!(
        "create function outside() returns void language plpgsql as $$ begin execute '{middle}'; end $$"
    ));
    rig.since(&mut client);
    let before =
        rig.session_when(&client, "the totals", |session| session.total_metrics.rows() == 1).total_metrics;
    gate.run(wait);
    client.send(&[extended(top), sync()].concat());

    let session = rig.session_when(&client, "the innermost statement", |session| session.text() == wait);
    let stack: Vec<_> = session
        .running_queries_stack
        .iter()
        .map(|d| (d.query_level, &*d.query_info.as_ref().unwrap().query_text))
        .collect();
    assert_eq!((stack, session.running_query_level), (vec![(0, top), (1, middle), (2, wait)], 3));
    assert_eq!(rig.stat(session.key()).parent_key, session.running_queries_stack[1].query_key);
    for (kind, text) in [
        (RunningQueryType::RqtUnspecified, top),
        (RunningQueryType::RqtTop, top),
        (RunningQueryType::RqtLast, wait),
    ] {
        let listed = rig
            .agent
            .list(GetGpSessionsReq { show_query_type: kind.into(), ..GetGpSessionsReq::default() })
            .unwrap();
        assert_eq!(
            listed.sessions_state.iter().find(|row| row.session_key == session.session_key).unwrap().text(),
            text
        );
    }
    let running =
        rig.agent.call(rig.agent.info().get_gp_queries(GetGpQueriesReq::default())).unwrap().sessions_state;
    assert_eq!(running.iter().map(Described::text).collect::<Vec<_>>(), [top]);
    assert_eq!(running[0].query_metrics.executor().inherited_calls, 3);

    gate.run("select pg_advisory_unlock(1)");
    client.receive();
    let all = rig.all_since(&mut client);
    assert_eq!(
        all.iter().map(|stat| (stat.text(), stat.rows())).collect::<Vec<_>>(),
        [(top, 1), (middle, 1), (&work, 1), (wait, 1)]
    );
    assert!(all[2].cpu() > 0.03 && all[1].cpu() >= all[2].cpu() && all[0].cpu() >= all[1].cpu());
    assert_near(
        "inherited time",
        all[0].executor().inherited_time,
        all[1..].iter().map(|stat| stat.executor().total).sum(),
        0.0,
        1e-6,
    );
    let after =
        rig.session_when(&client, "the totals", |session| session.total_metrics.rows() == 3).total_metrics;
    assert_near(
        "the session's CPU, which counts nested work once",
        after.cpu() - before.cpu(),
        all[0].cpu(),
        0.0,
        0.005,
    );
}

fn loops_utilities_and_caught_errors_keep_their_levels(setup: Setup) {
    let rig = setup.start(&[]);
    let mut client = rig.server.connect();
    client.run(
        "do $$ declare r record; begin
            execute 'create table t as select generate_series(1, 2) n';
            for r in execute 'select n from t' loop execute 'update t set n = n'; end loop;
            begin execute 'select 1 / (n - 2) from t'; exception when others then execute 'select 1'; end;
            execute 'do $i$ begin execute ''select 2''; end $i$';
            execute 'analyze t';
            if true then execute 'select 3'; end if;
        end $$",
    );
    let all = rig.all_since(&mut client);
    let found: Vec<_> = all[1..]
        .iter()
        .map(|stat| (stat.query_level, stat.text(), stat.query_status() == QueryStatus::Done))
        .collect();
    let expected = [
        (1, "create table t as select generate_series(1, 2) n", true),
        (1, "select n from t", true),
        (1, "update t set n = n", true),
        (1, "update t set n = n", true),
        (1, "select 1 / (n - 2) from t", false),
        (1, "select 1", true),
        (1, "do $i$ begin execute 'select 2'; end $i$", true),
        (2, "select 2", true),
        (1, "analyze t", true),
        (1, "select 3", true),
    ];
    assert_eq!(found, expected);
    assert_eq!((all[0].query_status(), all[0].executor().inherited_calls), (QueryStatus::Done, 10));
    assert_eq!((all[3].rows(), &*all[5].message), (2, "division by zero"));
    assert_eq!(all[1].rows(), 2);

    // A step ends when it returns, and a cursor has none of what runs while it is open.
    client.run("create function in_sql() returns void language sql as 'analyze t; analyze pg_am'");
    rig.since(&mut client);
    client.run(
        "do $$ declare r record; slept text; begin
            for r in select n from t loop
                analyze t;
                slept := pg_sleep(0.2);
                perform pg_sleep(0.2);
            end loop;
            perform in_sql();
            truncate t;
            slept := pg_sleep(0.2);
        end $$",
    );
    let all = rig.all_since(&mut client);
    let levels: Vec<_> = all.iter().map(|stat| stat.query_level).collect();
    assert_eq!(levels, [0, 1, 1, 1, 1, 1, 1, 2, 2, 1], "{all:?}");
    assert!(all.iter().all(|stat| !stat.quality().partial.iter().any(|name| name == "total")), "{all:?}");
    let steps: Vec<_> = all.iter().filter(|stat| stat.query_level == 1).collect();
    let seconds: Vec<_> = steps.iter().map(|stat| stat.executor().total).collect();
    // The cursor has the assignments in its loop, and no step has the last one.
    assert!(seconds[1..].iter().sum::<f64>() <= all[0].executor().total - 0.6, "{seconds:?} of {:?}", all[0]);
    assert!(seconds.iter().sum::<f64>() <= all[0].executor().total - 0.2, "{seconds:?} of {:?}", all[0]);
    assert!(steps.iter().map(|stat| stat.cpu()).sum::<f64>() <= all[0].cpu());
}
