//! The real `yagpcc` binary, and blocking calls to its API.

use std::{
    env,
    fs::{self, File, Permissions},
    os::unix::{fs::PermissionsExt, process::CommandExt},
    path::{Path, PathBuf},
    process::{Child, Command, Output},
    sync::{Arc, LazyLock},
};

use nix::sys::signal::Signal;
use tempfile::TempDir;
use tokio::runtime::Runtime;
use tonic::{
    Response, Status,
    transport::{Channel, Endpoint},
};
use yagpcc_proto::{
    GetGpQueryReq, GetGpSessionReq, GetGpSessionsReq, GetGpSessionsResponse, QueryKey, QueryStat, SessionKey,
    SessionState, TotalQueryData,
    ext::v1::{
        AgentStatus, ClusterStatus, GetClusterRequest, GetHistoryStatusRequest, GetQueryPlanRequest,
        GetStatusRequest, HistoryStatus, Host, ListCostliestQueriesRequest, QueryPlan,
        agent_client::AgentClient, cluster_client::ClusterClient, history_client::HistoryClient,
    },
    get_gp_info_client::GetGpInfoClient,
};

use crate::{Postgres, eventually, signal, unprivileged_user};

/// A file that cargo has built with the same profile as the running test.
fn built_file(name: &str) -> PathBuf {
    let test = env::current_exe().expect("the test has a path");
    test.ancestors().nth(2).expect("a test is in PROFILE/deps").join(name)
}

/// The agent under test, which `cargo xtask` builds and names in `YAGPCC_TEST_BINARY`.
pub fn agent_binary() -> &'static Path {
    static BINARY: LazyLock<PathBuf> = LazyLock::new(|| {
        env::var_os("YAGPCC_TEST_BINARY").expect("no agent is named; run `cargo xtask test FILTER`").into()
    });
    &BINARY
}

/// How to start an agent. Every one is confined to the servers that it is given.
#[derive(Clone)]
pub struct Launch {
    pub binary: PathBuf,
    pub arguments: Vec<String>,
    pub environment: Vec<(String, String)>,
    data_directories: Vec<PathBuf>,
    unprivileged: bool,
    /// Whether it is told to take any free ports.
    listens: bool,
    home: Arc<TempDir>,
}

impl Launch {
    /// `arguments` are those after `serve`, separated by spaces.
    pub fn new(server: &Postgres, arguments: &str) -> Self {
        Self::watching(server.cluster(), arguments)
    }

    /// Only these postmasters, which may be none.
    pub fn watching<'a>(servers: impl IntoIterator<Item = &'a Postgres>, arguments: &str) -> Self {
        let home = tempfile::Builder::new().prefix("yagpcc-").tempdir().expect("a temporary directory");
        fs::set_permissions(&home, Permissions::from_mode(0o755)).expect("it is ours");
        Self {
            binary: agent_binary().into(),
            arguments: arguments.split_whitespace().map(Into::into).collect(),
            environment: Vec::new(),
            data_directories: servers.into_iter().map(Postgres::data).collect(),
            listens: true,
            unprivileged: false,
            home: Arc::new(home),
        }
    }

    /// With no `--data-dir`, so the uid must be one that only the test's servers have.
    pub fn watching_user(uid: u32, arguments: &str) -> Self {
        Self::watching([], arguments).with("--server-user", uid.to_string())
    }

    /// For an agent that does not have the server's files at their own paths.
    #[must_use]
    pub fn watching_through_proc(mut self, server: &Postgres) -> Self {
        self.data_directories.push(format!("/proc/{}/cwd", server.pid()).into());
        self
    }

    #[must_use]
    pub fn also_watching(mut self, server: &Postgres) -> Self {
        self.data_directories.push(server.data());
        self
    }

    #[must_use]
    pub fn not_watching(mut self, server: &Postgres) -> Self {
        self.data_directories.retain(|directory| *directory != server.data());
        self
    }

    #[must_use]
    pub fn with(mut self, flag: &str, value: impl AsRef<Path>) -> Self {
        self.arguments.extend([flag.into(), value.as_ref().display().to_string()]);
        self
    }

    /// Only for a segment's agent, which has none, or in a network namespace.
    #[must_use]
    pub const fn on_default_ports(mut self) -> Self {
        self.listens = false;
        self
    }

    #[must_use]
    pub fn with_clock_ahead(mut self, seconds: i64) -> Self {
        let library = built_file("examples/libshifted_clock.so");
        assert!(library.exists(), "{} is not built; `cargo xtask test` builds it", library.display());
        self.environment.extend([
            ("LD_PRELOAD".into(), library.display().to_string()),
            ("CLOCK_SHIFT".into(), seconds.to_string()),
        ]);
        self
    }

    /// With a binary that users can run who cannot reach the checkout.
    #[must_use]
    pub fn reachable(mut self) -> Self {
        let copy = self.home().join("yagpcc");
        if fs::hard_link(&self.binary, &copy).is_err() {
            crate::copy_program(&self.binary, &copy);
        }
        self.binary = copy;
        self
    }

    /// As the server's own user.
    #[must_use]
    pub fn unprivileged(self) -> Self {
        crate::give_away(self.home());
        Self { unprivileged: true, ..self.reachable() }
    }

    pub const fn is_unprivileged(&self) -> bool {
        self.unprivileged
    }

    pub fn home(&self) -> &Path {
        self.home.path()
    }

    pub fn state(&self) -> PathBuf {
        self.home().join("state")
    }

    /// `yagpcc`, with nothing of our environment and this agent's state directory.
    pub fn command(&self) -> Command {
        let mut command = Command::new(&self.binary);
        command
            .env_clear()
            .env("HOME", self.home())
            .env("YAGPCC_STATE_DIR", self.state())
            .envs(self.environment.clone());
        if self.unprivileged {
            command.uid(unprivileged_user().uid.as_raw()).gid(unprivileged_user().gid.as_raw());
        }
        command.current_dir(self.home());
        command
    }

    /// `serve` or `doctor`, with the arguments.
    pub fn subcommand(&self, name: &str) -> Command {
        let mut command = self.command();
        command.arg(name).args(&self.arguments).envs(
            ["YAGPCC_LISTEN", "YAGPCC_HTTP"]
                .map(|name| (name, "127.0.0.1:0"))
                .into_iter()
                .filter(|_| self.listens),
        );
        let is_bounded = self.arguments.iter().any(|it| it == "--server-user" || it == "--data-dir");
        if self.data_directories.is_empty() && !is_bounded {
            command.arg("--data-dir").arg(self.home());
        }
        self.data_directories.iter().for_each(|directory| _ = command.arg("--data-dir").arg(directory));
        command
    }

    pub fn start(self) -> Agent {
        let mut serve = self.subcommand("serve");
        self.start_as(&mut serve)
    }

    /// `command` must confine it to the test's servers.
    pub fn start_as(self, command: &mut Command) -> Agent {
        self.start_by(command, Command::spawn)
    }

    pub fn start_by(
        self,
        command: &mut Command,
        spawn: impl FnOnce(&mut Command) -> std::io::Result<Child>,
    ) -> Agent {
        let log = self.home().join("log");
        let mut child = spawn(command.stderr(File::create(&log).expect("a log file")).process_group(0))
            .expect("yagpcc runs");
        let address = eventually("the agent to listen", || {
            let log = fs::read_to_string(&log).ok()?;
            assert!(child.try_wait().ok()?.is_none(), "the agent did not start:\n{log}");
            let places = log.split_once("listening on ")?.1.split_once('\n')?.0;
            Some(places.split_once(" and ").map_or("", |(tcp, _)| tcp).to_owned())
        });
        // It has a thread of its own, to answer the agent's pings between calls.
        let runtime = tokio::runtime::Builder::new_multi_thread()
            .worker_threads(1)
            .enable_all()
            .build()
            .expect("a runtime");
        let endpoint = Endpoint::from_shared(format!("unix:{}/yagpcc.sock", self.state().display()))
            .expect("a valid path");
        let channel = runtime.block_on(endpoint.connect()).expect("the agent answers");
        Agent { launch: self, address, child, channel, runtime }
    }
}

pub struct Agent {
    pub launch: Launch,
    /// Its TCP address, or else empty.
    pub address: String,
    child: Child,
    /// On the Unix socket.
    pub channel: Channel,
    pub runtime: Runtime,
}

impl Agent {
    pub fn pid(&self) -> i32 {
        self.child.id().cast_signed()
    }

    pub fn log(&self) -> String {
        fs::read_to_string(self.launch.home().join("log")).unwrap_or_default()
    }

    /// As Ctrl-Z does. It returns once the agent has detached and stopped.
    pub fn suspend(&self) {
        self.ask_to_suspend();
        eventually("the agent to stop", || self.is_suspended().then_some(()));
    }

    /// Begins a suspension, and does not wait for it.
    pub fn ask_to_suspend(&self) {
        signal(self.pid(), Signal::SIGTSTP);
    }

    pub fn is_suspended(&self) -> bool {
        procfs::process::Process::new(self.pid()).and_then(|it| it.stat()).is_ok_and(|stat| stat.state == 'T')
    }

    pub fn resume(&self) {
        signal(self.pid(), Signal::SIGCONT);
    }

    /// Ends it, and returns how to start it again with the same state.
    pub fn stop(mut self, how: Signal) -> Launch {
        signal(self.pid(), how);
        let status = self.child.wait().expect("it is our child");
        assert!(status.success() || how == Signal::SIGKILL, "the agent ended with {status}:\n{}", self.log());
        self.launch.clone()
    }

    /// Waits for it to end by itself, and returns its log.
    pub fn ended(mut self) -> String {
        let status = eventually("the agent to exit", || self.child.try_wait().ok()?);
        assert!(status.success(), "the agent ended with {status}");
        self.log()
    }

    /// A client command, such as `sessions`.
    pub fn cli(&self, arguments: &[&str]) -> Output {
        self.launch.command().args(arguments).output().expect("yagpcc runs")
    }

    pub fn call<T>(&self, call: impl Future<Output = Result<Response<T>, Status>>) -> Result<T, Status> {
        self.runtime.block_on(call).map(Response::into_inner)
    }

    pub fn info(&self) -> GetGpInfoClient<Channel> {
        GetGpInfoClient::new(self.channel.clone())
    }

    pub fn ext(&self) -> AgentClient<Channel> {
        AgentClient::new(self.channel.clone())
    }

    pub fn status(&self) -> AgentStatus {
        self.call(self.ext().get_status(GetStatusRequest {})).expect("the agent answers")
    }

    pub fn history(&self) -> HistoryClient<Channel> {
        HistoryClient::new(self.channel.clone())
    }

    pub fn history_status(&self) -> HistoryStatus {
        self.call(self.history().get_history_status(GetHistoryStatusRequest {})).expect("the agent answers")
    }

    pub fn cluster(&self) -> ClusterStatus {
        self.call(ClusterClient::new(self.channel.clone()).get_cluster(GetClusterRequest {}))
            .expect("the agent answers")
    }

    /// Waits for it to see that host in one of these states.
    #[track_caller]
    pub fn host_when(&self, name: &str, states: &[&str]) -> Host {
        let is_wanted = |host: &Host| host.name == name && states.contains(&&*host.state);
        eventually(&format!("{name} to be {states:?}"), || self.cluster().hosts.into_iter().find(is_wanted))
    }

    pub fn list(&self, request: GetGpSessionsReq) -> Result<GetGpSessionsResponse, Status> {
        self.call(self.info().get_gp_sessions(request))
    }

    /// Polling knows only the text of a statement that ended before this.
    pub fn wait_for_first_poll(&self) {
        let everything = GetGpSessionsReq { show_system: true, ..GetGpSessionsReq::default() };
        eventually("the first poll", || self.list(everything.clone()).ok()?.sessions_state.pop());
    }

    /// `None` if there is no such session.
    pub fn session(&self, pid: i32) -> Option<SessionState> {
        let request = GetGpSessionReq { session_key: Some(SessionKey { sess_id: pid.into(), tm_id: 0 }) };
        match self.call(self.info().get_gp_session(request)) {
            Err(status) if status.code() == tonic::Code::NotFound => None,
            reply => reply.expect("the agent answers").sessions_state,
        }
    }

    pub fn query(&self, key: QueryKey) -> Result<TotalQueryData, Status> {
        self.call(self.info().get_gp_query(GetGpQueryReq { query_key: Some(key) }))
            .map(|reply| reply.queries_data.unwrap_or_default())
    }

    pub fn plan(&self, key: QueryKey) -> QueryPlan {
        let request = GetQueryPlanRequest { query_key: Some(key), with_explain_json: false };
        self.call(self.ext().get_query_plan(request)).expect("the agent has the statement")
    }

    /// The session's statements that are held one by one, nested ones too, in order.
    pub fn statements(&self, pid: i32) -> Vec<QueryStat> {
        let request = ListCostliestQueriesRequest { limit: 10_000, nested: true, sess_id: pid.into() };
        let listed = self.call(self.ext().list_costliest_queries(request));
        let mut statements = listed.expect("the agent answers").queries;
        statements.sort_by_key(|statement| statement.query_key.map(|key| key.ccnt));
        // The numbers of statements that Greenplum does not count are apart from the others.
        if statements.last().and_then(|last| last.query_key).is_some_and(|key| key.ccnt > 1 << 30) {
            statements.sort_by_key(|statement| statement.start_time.map(|time| (time.seconds, time.nanos)));
        }
        statements
    }
}

impl Drop for Agent {
    fn drop(&mut self) {
        if matches!(self.child.try_wait(), Ok(None)) && self.child.kill().is_ok() {
            // The kernel takes a second to detach its probes, which nobody needs to wait for.
            let pid = nix::unistd::Pid::from_raw(self.pid());
            std::thread::spawn(move || nix::sys::wait::waitpid(pid, None));
        }
        if std::thread::panicking() {
            eprintln!("The agent's log:\n{}", self.log());
        }
    }
}
