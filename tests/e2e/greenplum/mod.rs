//! A real Greenplum cluster. `cargo xtask test` runs these when `GPHOME` is set.

mod attribution;
mod audit;
mod blocking;
mod catalog;
mod console;
mod control_groups;
mod costs;
mod credentials;
mod forks;
mod history;
mod hosts;
mod investigating;
mod keys;
mod lifecycle;
mod live_plans;
mod load;
mod metrics;
mod network;
mod optimizers;
mod plans;
mod politeness;
mod prepared;
mod programs;
mod real_extension;
mod releases;
mod replay;
mod resources;
mod restarts;
mod rules;
mod spans;
mod steps;
mod texts;
mod upstream;
mod waits;

use yagpcc_model::Metric;
use yagpcc_proto::{
    GpMetrics, QueryKey, QueryStat,
    ext::v1::{Executor, GetQuerySlicesRequest, ListExecutorsRequest, QuerySlices},
};
use yagpcc_tests::{Client, Postgres, eventually};
use yagpcc_wire::from_wire;

use crate::rig::{Described, Level, Rig, Setup};

/// As [`tests_for`](crate::rig::tests_for), for each named level.
macro_rules! cluster_tests {
    ($turn:ident $tests:tt $($module:ident: $level:ident),+ $(,)?) => {
        $(cluster_tests!(@one $turn $module $level $tests);)+
    };
    (@one $turn:ident $module:ident $level:ident [$($test:ident),+ $(,)?]) => {
        mod $module {$(
            #[test]
            #[ignore = "needs a Greenplum installation in GPHOME"]
            fn $test() {
                let _turn = $crate::turns::$turn();
                super::$test($crate::rig::Level::$level);
            }
        )+}
    };
}
use cluster_tests;

const TABLES: &str = "\
    create table big as select n, n % 1000 as m, md5(n::text) as s from generate_series(1, 200000) n distributed by (n); \
    create table small (n int, m int) distributed by (n); insert into small select n, n from generate_series(1, 100) n; analyze";

/// Three slices, of which two send their whole table.
const JOIN: &str = "select count(*) from big a join big b on a.s = b.s";

/// It gathers rows for hours.
const ENDLESS: &str = "select sum(g) from (select generate_series(1, 100000) g from big limit 1e12) x";

/// With every statement kept one by one.
fn watch(level: Level, server: Postgres, arguments: &str) -> Rig {
    let agent =
        Setup { major: 0, level }.launch(&server, &format!("--min-precise-duration 0s {arguments}")).start();
    agent.wait_for_first_poll();
    Rig { agent, server }
}

fn with_tables(server: Postgres) -> Postgres {
    server.connect().run(TABLES);
    server
}

fn start(level: Level, settings: &[&str]) -> Rig {
    watch(level, with_tables(Postgres::start_greenplum(settings)), "")
}

/// A metric by the name that `data_quality` and the log's reader use.
#[expect(clippy::large_types_passed_by_value, reason = "that is how messages hold it")]
fn figure(metrics: Option<GpMetrics>, name: &str) -> u64 {
    from_wire(metrics.as_ref())[*Metric::ALL.iter().find(|metric| metric.name() == name).unwrap()]
}

impl Rig {
    fn slices(&self, key: QueryKey) -> QuerySlices {
        let request = GetQuerySlicesRequest { query_key: Some(key), slice_ids: Vec::new() };
        self.agent.call(self.agent.ext().get_query_slices(request)).unwrap()
    }

    fn executors(&self, session: i32) -> Vec<Executor> {
        let request = ListExecutorsRequest { sess_id: session.into(), only_orphans: false };
        self.agent.call(self.agent.ext().list_executors(request)).unwrap().executors
    }

    /// Runs a statement, which may fail, and returns it once nothing of it is on its way. Unlike a
    /// marker statement, this works at the procfs level too.
    #[track_caller]
    fn finished(&self, client: &mut Client, sql: &str) -> QueryStat {
        client.start(sql);
        client.receive();
        self.ended(client, sql)
    }

    #[track_caller]
    fn ended(&self, client: &Client, sql: &str) -> QueryStat {
        let key =
            self.session_when(client, "its end", |it| it.text() == sql && it.info().end_time.is_some()).key();
        eventually("its executors to be idle", || {
            self.executors(client.session).iter().all(|it| it.ccnt == 0).then_some(())
        });
        self.stat(key)
    }
}
