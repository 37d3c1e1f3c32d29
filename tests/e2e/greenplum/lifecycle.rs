//! Gangs, coordinators and segments that fail, and an agent that starts late.

use nix::sys::signal::Signal;
use yagpcc_proto::{QueryKey, QueryStatus};
use yagpcc_tests::{Postgres, cpu_seconds, eventually, greenplum::by_version, signal};

use super::{ENDLESS, cluster_tests, costs::processes, figure, start, watch, with_tables};
use crate::{
    actions::{cancel, terminate},
    rig::{Described, Figures, Level, Rig, Setup, assert_near},
};

cluster_tests! {
    together [a_session_that_loses_its_gang_goes_on_under_its_new_id, after_a_crash_an_old_key_names_no_new_query, executors_that_outlive_their_session_are_orphans, an_executor_that_outlives_its_postmaster_is_shown_and_counted, a_query_older_than_the_agent_is_followed]
    detail: Detail, lean: Lean, procfs: Procfs,
}

cluster_tests! {
    together [a_mirror_is_watched_once_it_is_promoted, a_segment_that_is_not_watched_is_named, a_login_under_way_casts_no_doubt_on_the_layout]
    segments: Lean,
}

const SLEEP: &str = "select pg_sleep(600) from small";
/// Long enough for a poll to find it on every segment.
const NAP: &str = "select pg_sleep(1.2) from gp_dist_random('gp_id')";

fn running_everywhere(rig: &Rig, client: &mut yagpcc_tests::Client) -> QueryKey {
    client.start(SLEEP);
    let key = rig.running(client).key();
    eventually("both segments", || {
        (rig.agent.query(key).unwrap().segment_query_metrics.len() == 3).then_some(())
    });
    key
}

fn a_session_that_loses_its_gang_goes_on_under_its_new_id(level: Level) {
    let rig = start(level, &[]);
    let mut client = rig.server.connect();
    let (old_id, key) = (client.session, running_everywhere(&rig, &mut client));
    signal(rig.executors(old_id)[0].pid.try_into().unwrap(), Signal::SIGTERM);
    assert!(client.receive().error.is_some());
    let ended = rig.stat_when(key, "its end", |stat| stat.completed);
    assert!(level == Level::Procfs || ended.query_status() == QueryStatus::Error, "{ended:?}");

    // The agent must notice while the session is still idle.
    client.session = rig
        .server
        .connect()
        .value(&format!("select sess_id from pg_stat_activity where pid = {}", client.pid));
    assert!(client.session > old_id);
    rig.session_when(&client, "its new id", |session| {
        session.session_info.as_ref().unwrap().pid == i64::from(client.pid)
    });
    let next = rig.finished(&mut client, NAP);
    assert!(next.key().ssid == client.session && next.key().ccnt <= 2 && next.slices == 2, "{next:?}");
    eventually("the old id to go", || rig.agent.session(old_id).is_none().then_some(()));
    assert_eq!((rig.stat(key).text(), rig.stat(key).slices), (SLEEP, 2));
}

fn after_a_crash_an_old_key_names_no_new_query(level: Level) {
    let mut rig = start(level, &[]);
    // An id that the agent's own connections are unlikely to get when ids start over.
    let mut client = std::iter::repeat_with(|| rig.server.connect()).find(|it| it.session > 25).unwrap();
    let old = running_everywhere(&rig, &mut client);
    eventually("a later second", || {
        (std::time::UNIX_EPOCH.elapsed().unwrap().as_secs() > old.tmid.cast_unsigned().into()).then_some(())
    });
    signal(client.pid, Signal::SIGKILL);
    rig.stat_when(old, "its end", |stat| stat.completed);

    let connect = || eventually("the recovery", || rig.server.try_connect("postgres", "postgres").ok());
    let mut heir = std::iter::repeat_with(connect).find(|it| it.session >= old.ssid).unwrap();
    heir.start("select pg_sleep(600)");
    let new = rig.running(&heir).key();
    assert!(new.tmid > old.tmid && rig.stat(QueryKey { tmid: 0, ..new }).key() == new, "{old:?} and {new:?}");
    assert!(
        cancel(&rig.agent, old).is_err() && terminate(&rig.agent, new.ssid.into(), old.tmid.into()).is_err()
    );

    // The old statement's executors sleep on, under the same id and count as the new one. Greenplum 7 ends them.
    let left = by_version(2, 0);
    let orphans = eventually("its orphans", || {
        Some(rig.executors(old.ssid)).filter(|all| all.len() == left && all.iter().all(|it| it.orphan))
    });
    assert!(
        orphans.iter().all(|it| it.session_key.unwrap().tm_id == i64::from(old.tmid) && it.ccnt != 0),
        "{orphans:?}"
    );
    let [old, new] = [old, new].map(|key| rig.stat(key));
    assert_eq!(
        [(old.text(), old.completed, old.slices), (new.text(), new.completed, new.slices)],
        [(SLEEP, true, 2), ("select pg_sleep(600)", false, 1)]
    );
    let mut other = connect();
    assert_eq!(rig.finished(&mut other, NAP).slices, 2);

    // An agent that did not see the crash finds the same epoch.
    rig.agent = rig.agent.stop(Signal::SIGKILL).start();
    assert_eq!(rig.running(&heir).key(), new.key());
}

fn executors_that_outlive_their_session_are_orphans(level: Level) {
    let rig = start(level, &[]);
    let mut client = rig.server.connect();
    rig.finished(&mut client, NAP);
    let (session, stuck) = (client.session, rig.executors(client.session).remove(1));
    let pid = stuck.pid.try_into().unwrap();
    assert!(
        processes(&rig, session).contains(&pid) && !stuck.orphan && stuck.segment_key.unwrap().segindex == 1
    );
    signal(pid, Signal::SIGSTOP);
    drop(client);

    let orphaned = eventually("an orphan", || {
        rig.agent.session(session).filter(|it| it.session_info.as_ref().unwrap().state == "orphaned")
    });
    let left = rig.executors(session);
    let refusal = terminate(&rig.agent, session.into(), 0);
    signal(pid, Signal::SIGCONT);
    assert!(orphaned.text() == NAP && refusal.unwrap_err().contains("ListExecutors"));
    assert_eq!(left, [yagpcc_proto::ext::v1::Executor { orphan: true, ..stuck }]);
    eventually("it to go", || {
        (rig.agent.session(session).is_none() && rig.executors(session).is_empty()).then_some(())
    });
}

/// A process that no postmaster is left to end.
struct KilledOnDrop(i32);

impl Drop for KilledOnDrop {
    fn drop(&mut self) {
        signal(self.0, Signal::SIGKILL);
    }
}

fn an_executor_that_outlives_its_postmaster_is_shown_and_counted(level: Level) {
    const BUSY_ON_SEGMENT_0: &str = "select count(*) from \
        (select generate_series(1, 1e10::int8 * (1 - gp_segment_id)) from gp_dist_random('gp_id')) x";
    let mut server = Postgres::start_greenplum(&["gp_fts_probe_retries = 1"]);
    server.add_mirror();
    let mut rig = watch(level, server, "");
    let mut client = rig.server.connect();
    client.start(BUSY_ON_SEGMENT_0);
    let (old_id, key) = (client.session, rig.running(&client).key());
    rig.stat_when(key, "some work", |stat| stat.cpu() > 0.3);
    let busy = KilledOnDrop(rig.executors(old_id)[0].pid.try_into().unwrap());

    // The failover ends the statement, and gives its session a new id.
    rig.server.segments[0].stop(Signal::SIGKILL);
    rig.server.connect().run("select gp_request_fts_probe_scan()");
    // Greenplum 7 hears of it only once it has cause to ask its segments.
    rig.server.connect().run(&by_version(String::new(), format!("select pg_cancel_backend({})", client.pid)));
    assert!(client.receive().error.is_some());
    let orphan = eventually("an orphan", || {
        rig.agent.session(old_id).filter(|it| it.session_info.as_ref().unwrap().state == "orphaned")
    });
    assert_eq!(orphan.text(), BUSY_ON_SEGMENT_0);

    drop(client);
    let at_the_close = cpu_seconds(busy.0);
    eventually("more work", || (cpu_seconds(busy.0) > at_the_close + 2.0).then_some(()));
    signal(busy.0, Signal::SIGSTOP);
    let counted = eventually("/metrics to have it", || {
        let metrics = rig.agent.http("GET /metrics", &[], "").body;
        let lines = metrics.lines().filter(|line| line.starts_with("yagpcc_cpu_seconds_total{"));
        let counted: f64 = lines.map(|line| line.rsplit_once(' ').unwrap().1.parse::<f64>().unwrap()).sum();
        (counted > cpu_seconds(busy.0) - 0.1).then_some(counted)
    });
    assert_near("CPU in /metrics", counted, cpu_seconds(busy.0), 0.0, 0.5);
}

fn a_query_older_than_the_agent_is_followed(level: Level) {
    let server = with_tables(Postgres::start_greenplum(&[]));
    let mut client = server.connect();
    client.start(ENDLESS);
    let rig = watch(level, server, "");
    let key = rig.running(&client).key();
    let live = rig.stat_when(key, "its segments", |stat| stat.slices >= 2 && stat.cpu() > 0.2);
    assert!(live.quality().is_partial && key.ccnt <= 3, "{live:?}");
    assert!(level == Level::Procfs || figure(live.total_query_metrics, "sent.chunks") > 0);
    cancel(&rig.agent, key).unwrap();
    client.receive();
    assert!(!rig.finished(&mut client, NAP).quality().partial.contains(&"runningTimeSeconds".into()));
}

fn a_mirror_is_watched_once_it_is_promoted(level: Level) {
    let mut server = with_tables(Postgres::start_greenplum(&["gp_fts_probe_retries = 1"]));
    server.add_mirror();
    let mut rig = watch(level, server, "");
    let dbids = |rig: &Rig| {
        let mut dbids: Vec<_> =
            rig.agent.status().servers.iter().map(|server| server.segment_key.unwrap().dbid).collect();
        dbids.sort_unstable();
        dbids
    };
    assert!(dbids(&rig) == [1, 2, 3] && rig.agent.log().contains("is a mirror"));

    rig.server.segments[0].stop(Signal::SIGQUIT);
    rig.server.connect().run("select gp_request_fts_probe_scan()");
    eventually("the promoted mirror", || (dbids(&rig) == [1, 3, 4]).then_some(()));
    let mut client = eventually("the cluster to work", || {
        let mut client = rig.server.connect();
        client
            .exchange(&[yagpcc_tests::message::query("select 1 from small")])
            .error
            .is_none()
            .then_some(client)
    });
    let key = rig.finished(&mut client, NAP).key();
    rig.stat_when(key, "the new topology", |stat| !stat.quality().partial.contains(&"segments".into()));
    let segments = rig.agent.query(key).unwrap().segment_query_metrics;
    assert!(segments.iter().map(|it| it.segment_key.unwrap().dbid).eq([1, 4, 3]), "{segments:?}");
}

fn a_segment_that_is_not_watched_is_named(level: Level) {
    let server = with_tables(Postgres::start_greenplum(&[]));
    let launch = Setup { major: 0, level }.launch(&server, "").not_watching(&server.segments[1]);
    let rig = Rig { agent: launch.start(), server };
    let key = rig.finished(&mut rig.server.connect(), NAP).key();
    let stat = rig.stat_when(key, "the topology", |stat| stat.quality().partial.contains(&"segments".into()));
    assert_eq!((stat.quality().segments_expected, stat.quality().segments_received), (2, 1));
    assert_eq!(stat.quality().missing_hosts, ["localhost"]);
    let status = rig.agent.status();
    let segments = status.servers.iter().flat_map(|server| &server.segments);
    assert!(
        segments.map(|it| (it.segment_key.unwrap().segindex, it.watched)).eq([
            (-1, true),
            (0, true),
            (1, false)
        ]),
        "{status:?}"
    );
}

fn a_login_under_way_casts_no_doubt_on_the_layout(level: Level) {
    let server = Postgres::start_greenplum(&[]);
    // The next backend gets this one's status entry, and leaves it as it is until it has logged in.
    let gone = server.connect().pid;
    eventually("the first backend to end", || ::procfs::process::Process::new(gone).is_err().then_some(()));
    let agent = std::thread::scope(|scope| {
        scope.spawn(|| server.connect_with("-c post_auth_delay=5").unwrap());
        std::thread::sleep(std::time::Duration::from_millis(500));
        Setup { major: 0, level }.launch(&server, "--min-precise-duration 0s").start()
    });
    let rig = Rig { agent, server };
    assert!(!rig.agent.log().contains("instead of probing"), "{}", rig.agent.log());
    let mut client = rig.server.connect();
    client.run("select 1");
    assert_eq!(rig.last(&mut client).quality().collector_level, "lean");
}
