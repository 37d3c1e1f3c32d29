//! A server with an agent on it, and ways to read the agent's replies.

use yagpcc_proto::{
    DataQuality, GpMetrics, MetricInstrumentation, QueryInfo, QueryKey, QueryStat, SessionState, SpillInfo,
    SystemStat, ext::v1::QueryPlan,
};
use yagpcc_tests::{Agent, Client, Launch, Postgres, eventually};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Level {
    Auto,
    Detail,
    Lean,
    /// `lean` with only what the oldest kernel has.
    Portable,
    Sampled,
    /// As the server's own user.
    Procfs,
}

#[derive(Clone, Copy, Debug)]
pub struct Setup {
    pub major: u32,
    pub level: Level,
}

/// Makes a test of each function for each named combination of server and level. `$turn` is
/// [`alone`](crate::turns::alone) or [`together`](crate::turns::together).
macro_rules! tests_for {
    ($turn:ident $tests:tt $($module:ident: $major:literal $level:ident),+ $(,)?) => {
        $(tests_for!(@one $turn $module $major $level $tests);)+
    };
    (@one $turn:ident $module:ident $major:literal $level:ident [$($test:ident),+ $(,)?]) => {
        mod $module {$(
            #[test]
            fn $test() {
                let _turn = $crate::turns::$turn();
                super::$test($crate::rig::Setup { major: yagpcc_tests::tools::in_place_of($major), level: $crate::rig::Level::$level });
            }
        )+}
    };
}
pub(crate) use tests_for;

impl Setup {
    pub const AUTO: Self = Self { major: 15, level: Level::Auto };

    pub fn is_detail(self) -> bool {
        self.level == Level::Detail
    }

    pub fn launch(self, server: &Postgres, arguments: &str) -> Launch {
        let collector = match self.level {
            Level::Auto | Level::Procfs => "auto",
            Level::Detail => "detail",
            Level::Lean => "lean",
            Level::Sampled => "sampled",
            Level::Portable => "lean --portable-probes",
        };
        let launch = Launch::new(server, &format!("--collector {collector} {arguments}"));
        if self.level == Level::Procfs { launch.unprivileged() } else { launch }
    }

    /// With every statement kept one by one.
    pub fn start(self, settings: &[&str]) -> Rig {
        self.start_with(settings, "--min-precise-duration 0s")
    }

    pub fn start_with(self, settings: &[&str], arguments: &str) -> Rig {
        let server = Postgres::start(self.major, settings);
        let agent = self.launch(&server, arguments).start();
        if self.level == Level::Procfs {
            agent.wait_for_first_poll();
        }
        Rig { agent, server }
    }
}

pub struct Rig {
    pub agent: Agent,
    pub server: Postgres,
}

impl Rig {
    /// Waits for the session to be as wanted.
    #[track_caller]
    pub fn session_when(
        &self,
        client: &Client,
        what: &str,
        wanted: impl Fn(&SessionState) -> bool,
    ) -> SessionState {
        eventually(what, || self.agent.session(client.session).filter(&wanted))
    }

    /// Waits for the session to be running something, and returns that.
    #[track_caller]
    pub fn running(&self, client: &Client) -> QueryStat {
        // The agent may not yet have seen the end of what came before it.
        let is_earlier = |text: &str| text.starts_with("set ") || client.finished.as_deref() == Some(text);
        let is_it = |stat: &QueryStat| !stat.completed && !is_earlier(stat.text());
        eventually("a running statement", || {
            let key = self.agent.session(client.session)?.running_queries_stack.first()?.query_key?;
            Some(self.stat(key)).filter(is_it)
        })
    }

    #[track_caller]
    pub fn stat(&self, key: QueryKey) -> QueryStat {
        self.agent.query(key).unwrap().query_stat.unwrap()
    }

    #[track_caller]
    pub fn stat_when(&self, key: QueryKey, what: &str, wanted: impl Fn(&QueryStat) -> bool) -> QueryStat {
        eventually(what, || Some(self.stat(key)).filter(&wanted))
    }

    #[track_caller]
    pub fn plan_when(&self, key: QueryKey, what: &str, wanted: impl Fn(&QueryPlan) -> bool) -> QueryPlan {
        /// Prints the last plan that was not as wanted, if the test fails.
        struct LastSeen<'a>(&'a Agent, QueryKey);
        impl Drop for LastSeen<'_> {
            fn drop(&mut self) {
                if std::thread::panicking() {
                    let key = yagpcc_present::units::key(Some(self.1));
                    eprintln!("{}", printed(&self.0.cli(&["plan", &key])).unwrap_or_else(|error| error));
                }
            }
        }
        let _seen = LastSeen(&self.agent, key);
        eventually(what, || Some(self.agent.plan(key)).filter(|plan| !plan.nodes.is_empty() && wanted(plan)))
    }

    /// Everything that the session has run since the last call, nested statements too. A marker
    /// statement proves that nothing is still on its way.
    #[track_caller]
    pub fn all_since(&self, client: &mut Client) -> Vec<QueryStat> {
        static MARKERS: std::sync::atomic::AtomicU32 = std::sync::atomic::AtomicU32::new(0);
        let marker =
            format!("select 'marker {}'", MARKERS.fetch_add(1, std::sync::atomic::Ordering::Relaxed));
        client.run(&marker);
        let mut all = eventually("the marker statement", || {
            Some(self.agent.statements(client.session))
                .filter(|all| all.last().is_some_and(|last| last.completed && last.text() == marker))
        });
        all.pop();
        all.split_off(
            all.iter().rposition(|stat| stat.text().starts_with("select 'marker")).map_or(0, |at| at + 1),
        )
    }

    /// The top-level ones of those.
    #[track_caller]
    pub fn since(&self, client: &mut Client) -> Vec<QueryStat> {
        self.all_since(client).into_iter().filter(|stat| stat.query_level == 0).collect()
    }

    /// The last of those.
    #[track_caller]
    pub fn last(&self, client: &mut Client) -> QueryStat {
        self.since(client).pop().expect("a statement was run")
    }
}

/// Takes the `Option`s out of the way.
pub trait Figures {
    fn metrics(&self) -> GpMetrics;

    fn system(&self) -> SystemStat {
        self.metrics().system_stat.unwrap()
    }

    fn executor(&self) -> MetricInstrumentation {
        self.metrics().instrumentation.unwrap()
    }

    fn spill(&self) -> SpillInfo {
        self.metrics().spill.unwrap()
    }

    fn cpu(&self) -> f64 {
        self.system().running_time_seconds
    }

    fn rows(&self) -> u64 {
        self.executor().ntuples
    }
}

impl Figures for Option<GpMetrics> {
    fn metrics(&self) -> GpMetrics {
        self.unwrap()
    }
}

impl Figures for QueryStat {
    fn metrics(&self) -> GpMetrics {
        self.total_query_metrics.unwrap()
    }
}

pub trait Described {
    fn info(&self) -> &QueryInfo;
    fn quality(&self) -> &DataQuality;
    fn key(&self) -> QueryKey;

    fn text(&self) -> &str {
        &self.info().query_text
    }

    fn lacks(&self, name: &str) -> bool {
        self.quality().missing.iter().any(|missing| missing == name)
    }
}

impl Described for QueryStat {
    fn info(&self) -> &QueryInfo {
        self.query_info.as_ref().unwrap()
    }

    fn quality(&self) -> &DataQuality {
        self.data_quality.as_ref().unwrap()
    }

    fn key(&self) -> QueryKey {
        self.query_key.unwrap()
    }
}

impl Described for SessionState {
    fn info(&self) -> &QueryInfo {
        self.running_query_info.as_ref().unwrap()
    }

    fn quality(&self) -> &DataQuality {
        self.data_quality.as_ref().unwrap()
    }

    fn key(&self) -> QueryKey {
        self.running_query.unwrap()
    }
}

/// How many top-level statements the session has finished.
pub fn calls(session: &SessionState) -> i64 {
    session.aggregated_metrics.unwrap().calls
}

pub fn seconds(time: Option<prost_types::Timestamp>) -> f64 {
    time.map(|time| time.seconds as f64 + f64::from(time.nanos) / 1e9).unwrap()
}

#[track_caller]
pub fn assert_near(what: &str, ours: f64, reference: f64, share: f64, slack: f64) {
    assert!(
        (ours - reference).abs() <= reference * share + slack,
        "{what}: we say {ours}, the reference says {reference}"
    );
}

/// Keeps a CPU busy for about a tenth of a second per million.
pub fn burn(rows: u32) -> String {
    format!("select count(*) from (select generate_series(1, {rows})) numbers")
}

/// What a command printed, on either stream, if it succeeded or else.
pub fn printed(output: &std::process::Output) -> Result<String, String> {
    let text = String::from_utf8_lossy(&[&output.stdout[..], &output.stderr].concat()).into_owned();
    if output.status.success() { Ok(text) } else { Err(text) }
}
