//! One agent for each postmaster, each in a network namespace, against one agent that sees them all.

use std::{
    sync::atomic::{AtomicBool, Ordering},
    thread,
    time::{Duration, SystemTime},
};

use nix::sys::signal::Signal;
use yagpcc_proto::{QueryKey, QueryStat, QueryStatus};
use yagpcc_tests::{
    Agent, Client, Launch, Postgres, Rollout, eventually,
    network::{OURS, OtherHost},
    signal,
};

use super::{ENDLESS, JOIN, cluster_tests, figure, watch, with_tables};
use crate::{
    cluster::{JOINED, PORT, join},
    rig::{Described, Figures, Level, Rig, assert_near, seconds},
};

cluster_tests! {
    alone [figures_are_those_of_a_single_agent_whatever_the_clocks]
    detail: Detail, lean: Lean,
}

cluster_tests! {
    alone [no_failure_loses_or_doubles_figures_unmarked, a_full_buffer_is_counted_and_marks_its_queries]
    under_load: Detail,
}

cluster_tests! {
    together [
        a_stopping_agent_follows_what_runs_and_delivers_it,
        a_promoted_mirror_and_a_promoted_standby_need_no_restart,
        polled_hosts_report_too,
    ]
    at_detail: Detail,
}

/// Counters that two agents must read alike.
pub const EXACT: [&str; 5] =
    ["sent.chunks", "sent.total_bytes", "received.chunks", "shared_blks_hit", "spill.totalBytes"];
const SHORT_JOIN: &str = "select count(*) from small a join small b on a.m = b.n + 1";

fn agent_for<'a>(servers: impl IntoIterator<Item = &'a Postgres>, level: Level) -> Launch {
    Launch::watching(servers, &format!("--min-precise-duration 0s --collector {level:?}"))
}

pub struct Spread {
    /// Its agent is the master.
    pub rig: Rig,
    pub hosts: [OtherHost; 2],
    pub segments: Vec<Agent>,
    pub reference: Agent,
    _files: Rollout,
}

/// `adapt` gets each segment's launch, and its number.
pub fn spread(level: Level, adapt: impl Fn(Launch, usize) -> Launch) -> Spread {
    spread_with_master(level, |launch| launch, adapt)
}

pub fn spread_with_master(
    level: Level,
    adapt_master: impl Fn(Launch) -> Launch,
    adapt: impl Fn(Launch, usize) -> Launch,
) -> Spread {
    let (hosts, rollout) = (OtherHost::connect(), Rollout::new(OURS[0], PORT));
    let Rig { agent: reference, server } = watch(level, with_tables(Postgres::start_greenplum(&[])), "");
    let master = adapt_master(rollout.master(agent_for([&server], level), "mdw")).start();
    assert_eq!(master.host_when("localhost", &["awaited", "no agent"]).segments.len(), 2);
    let launch =
        |n: usize| adapt(rollout.segment(agent_for([&server.segments[n]], level), &format!("sdw{n}")), n);
    let segments = [0, 1].map(|n| join(&master, &hosts[n], launch(n))).into();
    Spread { rig: Rig { agent: master, server }, hosts, segments, reference, _files: rollout }
}

fn complete(agent: &Agent, key: QueryKey) -> QueryStat {
    let stat = eventually(&format!("{key:?} to be known"), || agent.query(key).ok()?.query_stat);
    eventually(&format!("every host's part of {stat:?}"), || {
        agent.query(key).ok()?.query_stat.filter(|it| {
            // After an error, segments can still be at work.
            it.completed && it.quality().missing_hosts.is_empty() && it.quality().freshness_ms == 0
        })
    })
}

/// Runs a statement, which may fail, and returns it once the master has it whole.
pub fn run(master: &Agent, client: &mut Client, sql: &str) -> QueryStat {
    client.start(sql);
    client.receive();
    let ended = eventually("its end", || {
        master.session(client.session).filter(|it| {
            it.running_query_info.as_ref().is_some_and(|it| it.query_text == sql && it.end_time.is_some())
        })
    });
    complete(master, ended.key())
}

fn now() -> f64 {
    seconds(Some(SystemTime::now().into()))
}

impl Spread {
    #[track_caller]
    pub fn assert_same(&self, ours: &QueryStat, counters: &[&str]) {
        self.assert_same_under([ours.key(); 2], counters);
    }

    /// Compares the master's statement under the first key with the reference's under the second.
    #[track_caller]
    fn assert_same_under(&self, [our_key, their_key]: [QueryKey; 2], counters: &[&str]) {
        let ours = self.rig.agent.query(our_key).unwrap();
        let theirs = self.reference.query(their_key).unwrap();
        assert_eq!(ours.segment_query_metrics.len(), theirs.segment_query_metrics.len(), "{ours:?}");
        // A probe cannot read a page that the kernel is moving, and then says so.
        let is_unread = |name: &str| {
            let mut marks = [&ours, &theirs]
                .into_iter()
                .flat_map(|it| &it.query_stat.as_ref().unwrap().quality().partial);
            name == "shared_blks_hit" && marks.any(|it| it == name)
        };
        for (a, b) in ours.segment_query_metrics.iter().zip(&theirs.segment_query_metrics) {
            let exact = |metrics| {
                counters
                    .iter()
                    .filter(|name| !is_unread(name))
                    .map(|name| figure(metrics, name))
                    .collect::<Vec<_>>()
            };
            assert_eq!(
                (a.segment_key, a.query_status, exact(a.segment_metrics)),
                (b.segment_key, b.query_status, exact(b.segment_metrics)),
                "{:?}",
                [&ours, &theirs].map(|it| it.query_stat.as_ref().map(|it| (it.key(), it.quality())))
            );
            assert_near("CPU", a.segment_metrics.cpu(), b.segment_metrics.cpu(), 0.03, 0.002);
            assert_near("the start", seconds(a.start_time), seconds(b.start_time), 0.0, 0.1);
        }
    }

    /// Waits until every host has reported all that has ended so far.
    pub fn settle(&self) {
        let asked = now();
        for name in ["sdw0", "sdw1"] {
            eventually("its reports", || {
                self.rig
                    .agent
                    .host_when(name, JOINED)
                    .lag_ms
                    .filter(|&lag| now() - lag as f64 / 1000.0 > asked + 0.5)
            });
        }
    }

    /// Runs short joins until `strike` has returned and the cluster is whole again. Of those that the
    /// master has, returns how many are complete, and so right, and how many are marked.
    fn under_load(mut self, strike: impl FnOnce(Self) -> Self) -> (Self, [usize; 2]) {
        let (mut client, over) = (self.rig.server.connect(), AtomicBool::new(false));
        let (session, master) = (client.session, self.rig.agent.pid());
        let count = thread::scope(|scope| {
            let load = scope.spawn(|| {
                let more = std::iter::repeat_with(|| thread::sleep(Duration::from_millis(20)))
                    .take_while(|()| !over.load(Ordering::Relaxed));
                more.map(|()| client.run(SHORT_JOIN)).count()
            });
            let struck = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
                self.settle();
                let recovered = strike(self);
                recovered.settle();
                recovered
            }));
            over.store(true, Ordering::Relaxed);
            (load.join().unwrap(), struck.unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
        });
        self = count.1;
        self.settle();
        let joins = |agent: &Agent| {
            agent.statements(session).into_iter().filter(|it| it.text() == SHORT_JOIN).collect::<Vec<_>>()
        };
        let (ours, theirs) = (joins(&self.rig.agent), joins(&self.reference));
        assert!(
            theirs.len() == count.0 && (ours.len() == count.0 || master != self.rig.agent.pid()),
            "{} of {}",
            ours.len(),
            count.0
        );
        let is_marked = |it: &QueryStat| {
            it.quality().partial.iter().any(|name| ["segments", "runningTimeSeconds"].contains(&&**name))
        };
        for stat in &ours {
            if is_marked(stat) {
                let whole = self.reference.query(stat.key()).unwrap().query_stat.unwrap();
                assert!(
                    figure(stat.total_query_metrics, "sent.chunks")
                        <= figure(whole.total_query_metrics, "sent.chunks"),
                    "{stat:?}"
                );
            } else {
                self.assert_same(stat, &EXACT);
            }
        }
        let marked = ours.iter().filter(|it| is_marked(it)).count();
        (self, [ours.len() - marked, marked])
    }

    fn restart(mut self, n: usize, how: Signal) -> Self {
        let launch = self.segments.remove(n).stop(how);
        self.segments.insert(n, join(&self.rig.agent, &self.hosts[n], launch));
        self
    }

    fn restart_master(mut self, how: Signal) -> Self {
        self.rig.agent = self.rig.agent.stop(how).start();
        self
    }
}

fn figures_are_those_of_a_single_agent_whatever_the_clocks(level: Level) {
    let spread = spread(level, |launch, n| launch.with_clock_ahead([420, -240][n]));
    let (rig, mut client) = (&spread.rig, spread.rig.server.connect());
    let offsets =
        ["sdw0", "sdw1"].map(|name| rig.agent.host_when(name, JOINED).health.unwrap().clock_offset_ms);
    assert!((offsets[0] + 420_000).abs() < 1000 && (offsets[1] - 240_000).abs() < 1000, "{offsets:?}");
    let counters = if level == Level::Detail { &EXACT[..] } else { &EXACT[3..] };
    for (sql, status) in [
        (JOIN, QueryStatus::Done),
        ("set statement_mem = '2MB'", QueryStatus::Done),
        ("select count(*) from (select s from big group by 1) x", QueryStatus::Done),
        ("insert into small select m, n from big where n < 5000", QueryStatus::Done),
        ("do $$ begin perform count(*) from big; perform count(*) from small; end $$", QueryStatus::Done),
        ("select 1 / (n - 150001) from big order by 1", QueryStatus::Error),
    ] {
        let stat = run(&rig.agent, &mut client, sql);
        spread.settle();
        spread.assert_same(&stat, counters);
        let quality = stat.quality();
        assert_eq!(
            (stat.query_status(), quality.segments_expected, quality.segments_received, quality.freshness_ms),
            (status, 3, 3, 0)
        );
    }
    spread.settle();
    let [ours, theirs] = [&rig.agent, &spread.reference]
        .map(|agent| (agent.statements(client.session), agent.session(client.session).unwrap()));
    // A key is one lower if its agent has seen the statement being planned, and either one finds it.
    let found = ours.0.iter().map(|it| spread.reference.query(it.key()).unwrap().query_stat.unwrap().key());
    assert_eq!(found.collect::<Vec<_>>(), theirs.0.iter().map(Described::key).collect::<Vec<_>>());
    ours.0.iter().filter(|it| it.query_level > 0).for_each(|nested| spread.assert_same(nested, counters));
    assert_near("the session's CPU", ours.1.total_metrics.cpu(), theirs.1.total_metrics.cpu(), 0.03, 0.01);

    client.start(ENDLESS);
    let key = rig.running(&client).key();
    let live = rig.stat_when(key, "both segments, fresh", |it| {
        it.cpu() > 0.5
            && it.quality().missing_hosts.is_empty()
            && (1..2000).contains(&it.quality().freshness_ms)
    });
    eventually("both to run its slice", || {
        let slices = rig.slices(live.key()).slices;
        (slices.iter().filter(|it| it.slice_id == 1 && it.status() == QueryStatus::Start).count() == 2)
            .then_some(())
    });
    assert!(rig.executors(client.session).iter().filter(|it| it.ccnt == key.ccnt).count() == 2);
}

fn no_failure_loses_or_doubles_figures_unmarked(level: Level) {
    let (spread, [whole, marked]) = spread(level, |launch, _| launch).under_load(|spread| {
        signal(spread.segments[0].pid(), Signal::SIGSTOP);
        spread.rig.agent.host_when("sdw0", &["failed"]);
        signal(spread.segments[0].pid(), Signal::SIGCONT);
        spread
    });
    assert!(whole > 30 && marked == 0, "frozen: {whole} and {marked}");

    let (spread, [whole, marked]) = spread.under_load(|spread| {
        spread.hosts[1].set_link("down");
        spread.rig.agent.host_when("sdw1", &["failed"]);
        let mut client = spread.rig.server.connect();
        client.run(SHORT_JOIN);
        let key = spread.rig.last(&mut client).key();
        drop(client);
        thread::sleep(Duration::from_secs(24));
        let cut_off = spread.rig.stat(key);
        assert!(
            cut_off.quality().missing_hosts == ["sdw1"] && cut_off.quality().freshness_ms > 24_000,
            "{cut_off:?}"
        );
        spread.hosts[1].set_link("up");
        spread.assert_same(&complete(&spread.rig.agent, key), &EXACT);
        spread
    });
    assert!(whole > 200 && marked == 0, "cut off: {whole} and {marked}");
    let [earlier, theirs] = [&spread.rig.agent, &spread.reference].map(|agent| {
        let joins = agent.statements(0).into_iter().filter(|it| it.text() == SHORT_JOIN);
        let mut keys: Vec<_> = joins.map(|it| it.key()).collect();
        keys.sort_by_key(|key| (key.ssid, key.ccnt));
        keys
    });
    assert_eq!(earlier.len(), theirs.len());

    let (spread, [whole, marked]) = spread.under_load(|spread| spread.restart(0, Signal::SIGKILL));
    assert!(whole > 10 && marked > 0, "killed: {whole} and {marked}");
    let (spread, [whole, _]) = spread.under_load(|spread| spread.restart_master(Signal::SIGKILL));
    assert!(whole > 10, "the master killed: {whole}");
    // What the master before it had, late parts too, it has from history.
    assert!(earlier.len() > 300);
    for (ours, theirs) in earlier.into_iter().zip(theirs) {
        // A key is one lower in an agent that saw the statement being planned, and history knows no other.
        assert!(ours.ssid == theirs.ssid && ours.ccnt.abs_diff(theirs.ccnt) <= 1, "{ours:?}, {theirs:?}");
        complete(&spread.rig.agent, ours);
        spread.assert_same_under([ours, theirs], &EXACT);
    }
    let (_, [whole, marked]) = spread.under_load(|spread| {
        let spread = spread.restart_master(Signal::SIGTERM);
        spread.settle();
        spread.restart(0, Signal::SIGTERM).restart(1, Signal::SIGTERM)
    });
    assert!(whole > 10 && marked > 0, "all restarted: {whole} and {marked}");
}

fn a_full_buffer_is_counted_and_marks_its_queries(level: Level) {
    let (spread, [whole, marked]) = spread(level, |launch, _| launch.with("--report-buffer", "1KiB"))
        .under_load(|spread| {
            spread.hosts[0].set_link("down");
            let own = || spread.segments[0].host_when("sdw0", JOINED).health.unwrap();
            eventually("an overflow", || (own().overflowed > 100).then_some(()));
            spread.hosts[0].set_link("up");
            spread
        });
    let overflowed =
        ["sdw0", "sdw1"].map(|name| spread.rig.agent.host_when(name, JOINED).health.unwrap().overflowed);
    assert!(
        whole > 10 && marked >= 50 && overflowed[0] > 100 && overflowed[1] == 0,
        "{whole}, {marked}, {overflowed:?}"
    );
}

fn a_stopping_agent_follows_what_runs_and_delivers_it(level: Level) {
    let mut spread =
        spread(level, |launch, _| launch.with("--shutdown-grace", "60s").with("--shutdown-deadline", "120s"));
    let (patient, hurried, rig) = (spread.segments.remove(0), spread.segments.remove(0), &spread.rig);
    let (mut client, mut gate) = (rig.server.connect(), rig.server.connect());
    client.start(ENDLESS);
    let key = rig.running(&client).key();
    eventually("both segments", || {
        (rig.agent.query(key).unwrap().segment_query_metrics.len() == 3).then_some(())
    });

    let said = rig.agent.cli(&["cluster", "stop-agent", "sdw1", "--deadline", "6s"]);
    assert!(
        String::from_utf8_lossy(&said.stdout).contains("1 executors running") && !said.status.success(),
        "{said:?}"
    );
    assert!(hurried.ended().contains("stopping with 1 executors still running"));
    signal(patient.pid(), Signal::SIGTERM);
    // A host's state comes with its membership, and its health with its next report.
    let shutdown = eventually("its health", || rig.agent.host_when("sdw0", &["quiescing"]).health?.shutdown);
    assert_eq!(shutdown.running_executors, 1);
    gate.run(&format!("select pg_cancel_backend({})", client.pid));
    client.receive();
    assert!(!patient.ended().contains("stopping with"));

    let [ours, theirs] = [&rig.agent, &spread.reference].map(|agent| {
        eventually("its end", || {
            agent.query(key).ok().filter(|it| {
                it.query_stat.as_ref().unwrap().completed && it.segment_query_metrics[1].end_time.is_some()
            })
        })
    });
    let [a, b] = [&ours, &theirs].map(|it| it.segment_query_metrics[1].segment_metrics.cpu());
    assert_near("the CPU of the patient one's segment", a, b, 0.01, 0.002);
    assert_eq!(ours.query_stat.unwrap().quality().missing_hosts, ["localhost"]);
    assert_eq!(rig.agent.host_when("localhost", &["no agent"]).segments.len(), 2);
}

fn a_promoted_mirror_and_a_promoted_standby_need_no_restart(level: Level) {
    let (hosts, rollout) = (OtherHost::connect::<2>(), Rollout::new(&OURS.join(","), PORT));
    let mut server =
        with_tables(Postgres::start_greenplum(&["gp_fts_probe_timeout = 2", "gp_fts_probe_retries = 1"]));
    server.add_mirror();
    let standby = server.add_standby();
    let master = |n: usize, beside| {
        rollout
            .master(agent_for([beside], level), &format!("mdw{n}"))
            .with("--cluster-listen", format!("{}:{PORT}", OURS[n]))
            .start()
    };
    let (waiting, first) = (master(0, &standby), master(1, &server));
    let _early = join(&first, &hosts[0], rollout.segment(agent_for([&server.segments[0]], level), "sdw0"));
    let _added = join(&first, &hosts[1], rollout.segment(agent_for(&server.segments[1..], level), "sdw1"));
    assert!(waiting.cluster().role == "standby" && waiting.cluster().subscribers.is_empty());
    let dbids = |master: &Agent, server: &Postgres| {
        let stat = run(master, &mut server.connect(), JOIN);
        master
            .query(stat.key())
            .unwrap()
            .segment_query_metrics
            .iter()
            .map(|it| it.segment_key.unwrap().dbid)
            .collect::<Vec<_>>()
    };
    assert_eq!(dbids(&first, &server), [1, 2, 3]);

    server.segments[0].stop(Signal::SIGQUIT);
    let mut client = server.connect_with("").unwrap();
    eventually("the mirror's promotion", || {
        client.run("select gp_request_fts_probe_scan()");
        (first.host_when("sdw1", JOINED).segments.len() == 2).then_some(())
    });
    server.connect().run(SHORT_JOIN);
    assert_eq!(dbids(&first, &server), [1, 4, 3]);

    server.stop(Signal::SIGINT);
    standby.promote();
    eventually("the hosts to move", || {
        (waiting.cluster().hosts.iter().map(|it| it.segments.len()).eq([1, 0, 2])).then_some(())
    });
    assert_eq!(dbids(&waiting, &standby), [5, 4, 3]);
}

fn polled_hosts_report_too(level: Level) {
    let spread = spread(level, |launch, _| launch);
    let (rig, mut client) = (&spread.rig, spread.rig.server.connect());
    assert!(rig.agent.cli(&["cluster", "set", "collector=procfs"]).status.success());
    for name in ["sdw0", "sdw1"] {
        eventually("the new level", || {
            rig.agent.host_when(name, JOINED).health.filter(|it| it.collector_level == "procfs")
        });
    }
    spread.settle();
    let stat = run(
        &rig.agent,
        &mut client,
        "select count(*), count(case when a.n <= 8 then pg_sleep(0.6) end) from big a join big b on a.s = b.s",
    );
    let whole = spread.reference.query(stat.key()).unwrap().query_stat.unwrap();
    assert!(
        stat.quality().collector_level == "procfs"
            && stat.slices >= 2
            && (0.3..1.05).contains(&(stat.cpu() / whole.cpu())),
        "{stat:?}"
    );
}
