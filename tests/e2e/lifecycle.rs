//! Servers, backends and agents that come and go, and an agent that falls behind.

use nix::sys::signal::Signal;
use yagpcc_proto::{GetGpQueriesReq, QueryKey, QueryStatus};
use yagpcc_tests::{Postgres, cpu_seconds, eventually, signal};

use crate::rig::{Described, Figures, Rig, Setup, assert_near, burn, calls, seconds, tests_for};

tests_for! {
    together [
        backends_older_than_the_agent_are_followed,
        a_restarted_server_is_followed_under_a_new_epoch,
        a_server_that_restarts_at_once_is_never_there_twice,
        a_restarted_agent_reuses_no_key,
        a_full_ring_counts_its_drops_and_totals_catch_up,
        short_connections_are_all_counted,
    ]
    detail: 15 Detail, lean: 15 Lean,
}

tests_for! {
    alone [a_suspended_agent_detaches_and_invents_nothing]
    suspended_detail: 15 Detail, suspended_lean: 15 Lean,
}

fn backends_older_than_the_agent_are_followed(setup: Setup) {
    let server = Postgres::start(setup.major, &[]);
    let (mut idle, mut busy) = (server.connect(), server.connect());
    idle.run(&burn(1_000_000));
    idle.run("begin; select pg_advisory_lock(1)");
    busy.start("select pg_advisory_lock(1)");
    eventually("it to wait", || {
        (server.connect().value::<u32>("select count(*) from pg_locks where not granted") == 1).then_some(())
    });
    let rig = Rig { agent: setup.launch(&server, "--min-precise-duration 0s").start(), server };

    let session = rig.session_when(&idle, "its state", |s| {
        s.session_info.as_ref().unwrap().state == "idle in transaction"
    });
    assert_eq!((session.text(), calls(&session)), ("begin; select pg_advisory_lock(1)", 0));
    assert_near("CPU from before the agent", session.total_metrics.cpu(), cpu_seconds(idle.pid), 0.02, 0.001);
    let waiting = rig.running(&busy);
    assert!(waiting.text() == "select pg_advisory_lock(1)" && waiting.quality().is_partial, "{waiting:?}");

    idle.run("select pg_advisory_unlock(1)");
    busy.receive();
    let [released, finished] = [&mut idle, &mut busy].map(|client| rig.since(client));
    assert_eq!(
        (released.len(), finished.len(), finished[0].key(), finished[0].rows()),
        (1, 1, waiting.key(), 1)
    );
    assert!(released[0].cpu() < 0.01 && !released[0].quality().is_partial);
}

fn a_restarted_server_is_followed_under_a_new_epoch(setup: Setup) {
    let (server, other) = (Postgres::create(setup.major, &[]), Postgres::start(12, &[]));
    let mut rig = Rig {
        agent: setup.launch(&server, "--min-precise-duration 0s").also_watching(&other).start(),
        server,
    };
    let mut keys = Vec::new();
    for how in [Signal::SIGTERM, Signal::SIGQUIT] {
        rig.server.launch();
        eventually("both servers", || {
            (rig.agent
                .status()
                .servers
                .iter()
                .filter(|server| server.pid == i64::from(rig.server.pid()))
                .count()
                == 1)
                .then_some(())
        });
        for server in [&other, &rig.server] {
            let mut client = server.connect();
            let started: i32 =
                client.value("select floor(extract(epoch from pg_postmaster_start_time())), pg_sleep(0.6)");
            let key = rig.last(&mut client).key();
            assert_eq!(key, QueryKey { tmid: started, ssid: client.pid, ccnt: 1 });
            assert_eq!(rig.stat(QueryKey { tmid: 0, ..key }).key(), key);
            keys.push(key);
        }
        // A smart shutdown waits for every connection, the agent's too.
        rig.server.stop(how);
        eventually("one server", || (rig.agent.status().servers.len() == 1).then_some(()));
    }
    assert_ne!(keys[1].tmid, keys[3].tmid);
    assert_eq!(rig.stat(keys[1]).query_status(), QueryStatus::Done);
}

fn a_server_that_restarts_at_once_is_never_there_twice(setup: Setup) {
    let mut rig = setup.start(&[]);
    for restarts in 1..=3 {
        rig.server.stop(Signal::SIGQUIT);
        rig.server.launch();
        let pid = i64::from(rig.server.pid());
        let listed = eventually("the new server", || {
            let pids: Vec<_> = rig.agent.status().servers.iter().map(|server| server.pid).collect();
            pids.contains(&pid).then_some(pids)
        });
        assert_eq!(listed, [pid]);
        let log = rig.agent.log();
        let (before_it_was_found, _) = log.split_once(&format!(", pid {pid}\n")).unwrap();
        assert_eq!(before_it_was_found.matches("has stopped").count(), restarts);
    }
}

fn a_restarted_agent_reuses_no_key(setup: Setup) {
    let Rig { mut agent, mut server } = setup.start(&[]);
    let (mut client, mut used) = (server.connect(), Vec::new());
    for how in [Signal::SIGKILL, Signal::SIGTERM, Signal::SIGKILL] {
        let rig = Rig { agent, server };
        client.run("select 1");
        let key = rig.last(&mut client).key();
        // History may have the old ones, as what they were.
        let began = |key| Some(seconds(rig.agent.query(key).ok()?.query_stat?.start_time));
        assert!(
            used.iter().all(|old: &QueryKey| old.ccnt < key.ccnt && began(*old) < began(key)),
            "{key:?} after {used:?}"
        );
        used.push(key);

        client.start("select pg_sleep(0.05)");
        let launch = rig.agent.stop(how);
        assert!(client.receive().error.is_none(), "the agent's end must fail no statement");
        (agent, server) = (launch.start(), rig.server);
    }
}

fn a_full_ring_counts_its_drops_and_totals_catch_up(setup: Setup) {
    let rig = setup.start(&[]);
    let [mut flood, mut victim, mut doomed] = [(); 3].map(|()| rig.server.connect());
    flood.run("select pg_advisory_lock(1)");
    let keys = [(&mut victim, "select pg_advisory_lock(1)"), (&mut doomed, "select pg_sleep(60)")].map(
        |(client, sql)| {
            client.start(sql);
            rig.running(client).key()
        },
    );

    signal(rig.agent.pid(), Signal::SIGSTOP);
    (0..30_000).for_each(|_| _ = flood.run("select 1"));
    flood.run("select pg_advisory_unlock(1)");
    victim.receive();
    victim.run(&burn(2_000_000));
    signal(doomed.pid, Signal::SIGTERM);
    doomed.receive();
    let mut newcomer = rig.server.connect();
    signal(rig.agent.pid(), Signal::SIGCONT);

    for key in keys {
        let ended = rig.stat_when(key, "a statement whose end was lost to end", |stat| stat.completed);
        assert!(ended.lacks("status") && ended.quality().is_partial, "{ended:?}");
    }
    for client in [&flood, &victim] {
        let caught_up = |session: &yagpcc_proto::SessionState| {
            (session.total_metrics.cpu() / cpu_seconds(client.pid) - 1.0).abs() < 0.01
        };
        let session = rig.session_when(client, "the totals to catch up", caught_up);
        assert!(session.quality().lost_records > 0 && session.quality().is_partial);
    }
    let flooded = rig.agent.session(flood.pid).unwrap();
    let dropped = eventually("the drops to be counted", || {
        Some(rig.agent.status().dropped_records).filter(|&count| count > 0)
    });
    assert!(dropped >= flooded.quality().lost_records && calls(&flooded) < 30_000);
    assert!(setup.is_detail() || calls(&flooded) + flooded.quality().lost_records.cast_signed() == 30_002);
    assert!(
        rig.agent
            .call(rig.agent.info().get_gp_queries(GetGpQueriesReq::default()))
            .unwrap()
            .sessions_state
            .is_empty()
    );

    eventually("a session whose login was lost", || rig.agent.session(newcomer.pid));
    for client in [&mut victim, &mut newcomer] {
        client.run("select 2");
        let next = rig.last(client);
        assert!(
            next.text() == "select 2" && next.cpu() > 0.0 && next.cpu() < 0.01 && !next.quality().is_partial,
            "{next:?}"
        );
    }
    assert!(rig.agent.session(doomed.pid).is_none());
}

fn short_connections_are_all_counted(setup: Setup) {
    let rig = setup.start_with(&[], "");
    let mut last = 0;
    for _ in 0..200 {
        let mut client = rig.server.connect();
        client.run("select 'brief' as one_of_two_hundred");
        last = client.pid;
    }
    eventually("every statement", || {
        let listed =
            String::from_utf8(rig.agent.cli(&["queries", "--costliest", "100", "--format", "csv"]).stdout)
                .unwrap();
        let counts = listed
            .lines()
            .filter(|line| line.contains("one_of_two_hundred"))
            .map(|line| line.split(',').nth(2).unwrap().parse::<u32>().unwrap());
        (counts.sum::<u32>() == 200).then_some(())
    });
    eventually("the sessions to go", || rig.agent.session(last).is_none().then_some(()));
}

fn a_suspended_agent_detaches_and_invents_nothing(setup: Setup) {
    let rig = setup.start(&[]);
    let (mut client, mut gate) = (rig.server.connect(), rig.server.connect());
    gate.run("select pg_advisory_lock(1)");
    client.start("select pg_advisory_lock(1)");
    let key = rig.running(&client).key();

    rig.agent.suspend();
    gate.run("select pg_advisory_unlock(1)");
    client.receive();
    client.run(&burn(1_000_000));
    (0..30_000).for_each(|_| _ = client.run("select 1"));
    rig.agent.resume();

    assert!(rig.stat_when(key, "the statement that ended meanwhile", |stat| stat.completed).lacks("status"));
    rig.session_when(&client, "the totals", |session| {
        session.total_metrics.cpu() > cpu_seconds(client.pid) - 0.001
    });
    client.run("select 2");
    let next = rig.last(&mut client);
    assert!(next.text() == "select 2" && next.cpu() < 0.01 && next.executor().total < 0.1, "{next:?}");
    let status = rig.agent.status();
    assert!(
        status.dropped_records == 0 && status.probes.iter().all(|probe| probe.hits < 10_000),
        "{status:?}"
    );
}
