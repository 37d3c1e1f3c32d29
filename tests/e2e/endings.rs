//! However a statement ends, it ends exactly once, and the next starts clean.

use nix::sys::signal::Signal;
use yagpcc_proto::{QueryStat, QueryStatus};
use yagpcc_tests::{
    Client, eventually,
    message::{bind, execute, extended, query, sync},
    signal,
};

use crate::rig::{Described, Figures, Rig, Setup, burn, calls, tests_for};

tests_for! {
    together [errors_carry_the_servers_message, cancels_and_timeouts_are_canceled, a_dying_backend_ends_its_statement, deep_recursion_unwinds]
    detail: 15 Detail, lean: 15 Lean,
    detail_12: 12 Detail, lean_18: 18 Lean,
}

/// The one statement since the last look, after checking that the one after it is untouched by it.
#[track_caller]
fn only_one(rig: &Rig, client: &mut Client) -> QueryStat {
    client.run("select 1");
    let mut statements = rig.since(client);
    let next = statements.pop().unwrap();
    assert_eq!(
        (next.text(), next.query_status(), &*next.message, next.rows()),
        ("select 1", QueryStatus::Done, "", 1)
    );
    assert!(next.cpu() < 0.01 && next.executor().inherited_calls == 0, "{next:?}");
    assert!(rig.agent.session(client.pid).unwrap().running_queries_stack.is_empty());
    assert_eq!(statements.len(), 1, "{statements:?}");
    statements.remove(0)
}

fn errors_carry_the_servers_message(setup: Setup) {
    let rig = setup.start(&[]);
    let mut client = rig.server.connect();
    client.run("create table t (n int unique deferrable initially deferred)");
    rig.since(&mut client);
    let late = format!("select 1 / (count - 2000000) from ({}) counted", burn(2_000_000));
    let deferred = "insert into t values (1), (1)";
    for (text, request) in [
        ("selec", query("selec")),
        (&late, query(&late)),
        ("select * from absent", [extended("select * from absent"), sync()].concat()),
        (deferred, [extended(deferred), sync()].concat()),
        // These two are refused before the server takes note of any text.
        ("", query(b"select '\xff'")),
        ("", [bind("absent"), execute(0), sync()].concat()),
    ] {
        let (sqlstate, message) = client.exchange(&[request]).error.unwrap();
        let failed = only_one(&rig, &mut client);
        assert_eq!(
            (failed.query_status(), failed.text(), &failed.sqlstate),
            (QueryStatus::Error, text, &sqlstate)
        );
        assert_eq!(failed.lacks("query_text"), text.is_empty());
        assert!(
            failed.message == message || (text.is_empty() && failed.message.starts_with(&message[..15])),
            "{failed:?}"
        );
        assert_eq!(failed.cpu() > 0.03, text == late);
    }

    client
        .run("do $$ begin raise warning 'only a warning'; perform 1 / 0; exception when others then end $$");
    assert_eq!(only_one(&rig, &mut client).query_status(), QueryStatus::Done);
}

fn cancels_and_timeouts_are_canceled(setup: Setup) {
    let rig = setup.start(&[]);
    let mut client = rig.server.connect();
    client.start("select pg_sleep(60)");
    let key = rig.running(&client).key();
    // A stopped backend cannot act on the signal, which shows the state in between.
    signal(client.pid, Signal::SIGSTOP);
    eventually("it to stop", || {
        (procfs::process::Process::new(client.pid).ok()?.stat().ok()?.state == 'T').then_some(())
    });
    rig.server.connect().run(&format!("select pg_cancel_backend({})", client.pid));
    rig.stat_when(key, "CANCELLING", |stat| stat.query_status() == QueryStatus::Cancelling);
    signal(client.pid, Signal::SIGCONT);
    client.receive();
    let canceled = only_one(&rig, &mut client);
    assert_eq!((canceled.key(), canceled.query_status()), (key, QueryStatus::Canceled));
    assert!(canceled.message.contains("user request"));

    client.run("set statement_timeout = '300ms'");
    rig.since(&mut client);
    client.exchange(&[extended("select pg_sleep(60)"), sync()]);
    let timed_out = only_one(&rig, &mut client);
    assert!(
        timed_out.query_status() == QueryStatus::Canceled && timed_out.message.contains("statement timeout")
    );
    assert!(timed_out.executor().total >= 0.29);
}

fn a_dying_backend_ends_its_statement(setup: Setup) {
    let rig = setup.start(&[]);
    let last_words = |client: &Client| {
        eventually("the session to go", || rig.agent.session(client.pid).is_none().then_some(()));
        rig.agent
            .statements(client.pid)
            .iter()
            .map(|s| (s.text().to_owned(), s.query_status(), s.message.clone()))
            .collect::<Vec<_>>()
    };

    // Too brief for any sample to see it.
    let (mut brief, suicide) =
        (rig.server.connect(), "select pg_terminate_backend(pg_backend_pid()), pg_sleep(60)");
    let (_, message) = brief.exchange(&[query(suicide)]).error.unwrap();
    eventually("its statement", || rig.agent.statements(brief.pid).pop());
    assert_eq!(last_words(&brief), [(suicide.into(), QueryStatus::Error, message)]);

    let mut idle = rig.server.connect();
    idle.run("select 1");
    rig.session_when(&idle, "its statement", |session| calls(session) == 1);
    signal(idle.pid, Signal::SIGTERM);
    assert_eq!(last_words(&idle), [("select 1".into(), QueryStatus::Done, String::new())]);

    // The postmaster answers a kill by ending every other backend too.
    let (mut killed, mut bystander) = (rig.server.connect(), rig.server.connect());
    for client in [&mut killed, &mut bystander] {
        client.start("select pg_sleep(60)");
        rig.running(client);
    }
    signal(killed.pid, Signal::SIGKILL);
    assert_eq!(
        last_words(&killed),
        [("select pg_sleep(60)".into(), QueryStatus::Error, "the backend was killed by signal 9".into())]
    );
    assert_eq!(
        last_words(&bystander),
        [("select pg_sleep(60)".into(), QueryStatus::Error, "the backend exited with code 2".into())]
    );

    let mut recovered = eventually("crash recovery", || rig.server.try_connect("postgres", "postgres").ok());
    recovered.run("select 2");
    assert_eq!(only_one(&rig, &mut recovered).text(), "select 2");
}

fn deep_recursion_unwinds(setup: Setup) {
    let rig = setup.start(&[]);
    let mut client = rig.server.connect();
    client.run(
        "create function dive(depth int, divisor int) returns int language plpgsql as $$ begin \
         if depth = 0 then return 1 / divisor; end if; perform dive(depth - 1, divisor); return depth; end $$",
    );
    rig.since(&mut client);
    for (divisor, status) in [(1, QueryStatus::Done), (0, QueryStatus::Error)] {
        client.exchange(&[query(format!("select dive(100, {divisor})"))]);
        let top = only_one(&rig, &mut client);
        assert_eq!((top.query_status(), top.lacks("inherited_calls")), (status, !setup.is_detail()));

        let inside: Vec<_> = rig
            .agent
            .statements(client.pid)
            .into_iter()
            .filter(|s| s.key().ccnt > top.key().ccnt && s.query_level > 0)
            .collect();
        let levels: Vec<_> = inside
            .iter()
            .map(|stat| (stat.query_level, stat.query_status(), stat.executor().inherited_calls))
            .collect();
        let expected = (1..=100_i64)
            .map(|level| (level, status, (100 - level).cast_unsigned()))
            .filter(|_| setup.is_detail());
        assert_eq!(levels, expected.collect::<Vec<_>>());
        assert_eq!(top.executor().inherited_calls, inside.len() as u64);
    }
}
