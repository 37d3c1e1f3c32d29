//! `yagpcc doctor`: what works on this host, what does not, and what to do about it.

use std::io::{self, Write};

use anyhow::{Result, ensure};
use clap::Args;
use tonic::{Code, Status, transport::Endpoint};
use yagpcc_catalog::LoggedPolls;
use yagpcc_collector::{CollectorSettings, RequestedLevel, StartError, ebpf::Kernel};
use yagpcc_model::{ProblemKind, describe_server};
use yagpcc_os::state_directory::StateDirectory;
use yagpcc_present::text::one_line;
use yagpcc_proto::ext::v1::{
    ExtensionCounts, GetHistoryStatusRequest, GetStatusRequest, agent_client::AgentClient,
    history_client::HistoryClient,
};
use yagpcc_target::Search;

use crate::{
    config::Config,
    self_test,
    self_test::{Outcome, Rights, Tested},
    serve,
    serve::ServerOptions,
};

const AGENT_ANSWERS_WITHIN: std::time::Duration = std::time::Duration::from_secs(10);

#[derive(Args)]
pub struct Options {
    #[command(flatten)]
    servers: ServerOptions,
    #[command(flatten)]
    state: StateDirectory,
    /// Check this configuration file, and use what it says of the servers [default: ./yagpcc.yaml, if it is there]
    #[arg(long, env = "YAGPCC_CONFIG", value_name = "FILE")]
    config: Option<std::path::PathBuf>,
}

#[derive(Clone, Copy, PartialEq)]
enum Verdict {
    Fine,
    /// Works, with less than it could give.
    Off,
    Problem,
}
use Verdict::{Fine, Off, Problem};

#[derive(Default)]
struct Findings {
    text: Vec<String>,
    problems: usize,
}

impl Findings {
    fn heading(&mut self, heading: impl AsRef<str>) {
        self.text.push(format!("\n{}", one_line(heading.as_ref())));
    }

    fn add(&mut self, verdict: Verdict, finding: impl AsRef<str>) {
        self.problems += usize::from(verdict == Problem);
        let label = match verdict {
            Fine => "ok",
            Off => "off",
            Problem => "FAIL",
        };
        self.text.push(format!("  {label:<4}  {}", one_line(finding.as_ref())));
    }

    fn either(&mut self, fine: bool, if_fine: &str, verdict: Verdict, otherwise: &str) {
        if fine { self.add(Fine, if_fine) } else { self.add(verdict, otherwise) }
    }

    fn config(&mut self, config: &Config) {
        self.heading("Configuration");
        config.errors().into_iter().for_each(|error| self.add(Problem, error));
        if self.problems == 0 {
            match serve::Options::from_file(config)
                .map_err(anyhow::Error::from)
                .and_then(|options| options.check())
            {
                Ok(()) => self.add(Fine, format!("{} has no errors", config.path.display())),
                Err(error) => self.add(Problem, format!("{}: {error}", config.path.display())),
            }
        }
        config.warnings().into_iter().for_each(|warning| self.add(Off, warning));
    }

    fn print(&self) -> Result<()> {
        writeln!(io::stdout(), "{}", self.text.join("\n").trim_start())?;
        ensure!(self.problems == 0, "see the lines marked FAIL");
        Ok(())
    }

    fn kernel(&mut self, kernel: &Kernel) {
        self.add(Fine, "BTF is there, and the eBPF programs load");
        self.either(
            kernel.has_socket_tracepoints,
            "socket tracepoints",
            Off,
            "socket tracepoints: lean uses the system call ones, which cost more; Linux 6.3 has them",
        );
        self.either(
            kernel.layout.direct_loads != 0,
            "direct loads from the task",
            Off,
            "direct loads: each record costs more; Linux 5.11 has them",
        );
        self.either(
            kernel.has_exact_cpu_time(),
            "CPU time between timer ticks",
            Off,
            "CPU time between timer ticks: short statements' times are sampled; use a kernel with CONFIG_FAIR_GROUP_SCHED",
        );
    }

    fn server(&mut self, index: usize, runs: &[Outcome]) {
        let Tested { info, connection, .. } = &runs[0].servers[index];
        self.heading(format!(
            "{} in {}, pid {}",
            describe_server(&info.version, info.segment),
            info.data_directory.display(),
            info.pid
        ));
        match connection {
            None => {}
            Some(Ok(rights)) if info.segment.is_some() && !rights.is_superuser => self.add(Problem, "the agent's role is no superuser, which on Greenplum it must be to see and end other users' sessions; pass a --dsn with one"),
            Some(Ok(rights)) if !rights.sees_everyone => self.add(Problem, "the agent's role cannot see other users' sessions; grant it pg_monitor and pg_signal_backend"),
            Some(Ok(_)) => self.add(Fine, "SQL connection, for sessions, locks and actions"),
            Some(Err(why)) => self.add(Problem, format!("no sessions, locks or actions: {why}")),
        }
        if let Some(Ok(Rights { dispatch_error: Some(why), .. })) = connection {
            self.add(Problem, format!("the cluster runs no statement, so the probes are not tested: {why}"));
        }
        if let Some(Ok(Rights { logged_polls: Some(logged), .. })) = connection {
            self.logged_polls(logged);
        }
        let is_exercised = if connection.is_some() {
            runs[0].servers[index].is_exercised()
        } else {
            info.probed && runs[0].servers.iter().any(Tested::has_dispatched)
        };
        if info.probed {
            self.add(Fine, "its layout matches its memory");
        }
        for run in runs.iter().filter(|_| is_exercised) {
            let level = run.status.level.name();
            self.either(
                run.servers.iter().any(|tested| tested.info.pid == info.pid && tested.seen),
                &format!("test statements were captured at {level}"),
                Problem,
                &format!("test statements were not captured at {level}; see the probes and the gaps below, or use --collector procfs"),
            );
        }
        for gap in &info.limitations {
            self.add(Off, format!("{}: {}; {}", gap.what, gap.why, gap.remedy));
        }
    }

    fn logged_polls(&mut self, logged: &LoggedPolls) {
        let megabytes = logged.bytes_a_day / 1_000_000;
        let commands: Vec<_> = logged
            .settings
            .iter()
            .map(|(name, value)| format!("alter role ROLE set {name} = '{value}'"))
            .collect();
        let commands = commands.join("; ");
        self.add(
            Off,
            format!(
                "quiet polls: the agent's role may not turn logging off, so its polls add about {megabytes} MB a day to the server's log; have a superuser run: {commands}"
            ),
        );
    }

    fn probes(&mut self, runs: &[Outcome]) {
        self.heading("Probes");
        let exercised = runs[0].servers.iter().any(Tested::is_exercised);
        let dispatched = runs[0].servers.iter().any(Tested::has_dispatched);
        for (index, probe) in runs[0].status.probes.iter().enumerate() {
            let name = format!("{:<24} {}", probe.name, probe.yields);
            match runs
                .iter()
                .filter_map(|run| run.status.probes.get(index))
                .map(|probe| probe.hits)
                .sum::<u64>()
            {
                0 if !exercised => {
                    self.add(Off, format!("{name}: not tested, for want of a server to run statements on"));
                }
                0 if probe.is_for_clusters && !dispatched => {
                    self.add(Off, format!("{name}: not tested, for want of a coordinator that dispatches"));
                }
                // A server may be set to start no parallel workers.
                0 if probe.name == "BecomeLockGroupMember" => {
                    self.add(Off, format!("{name}: did not fire; is max_parallel_workers 0?"));
                }
                0 => self.add(
                    Problem,
                    format!(
                        "{name}: never fired; the compiler may have inlined it, so try another --collector"
                    ),
                ),
                hits => self.add(Fine, format!("{name}: fired ({hits})")),
            }
        }
    }

    fn levels(&mut self, with_ebpf: bool, with_greenplum: bool) {
        self.heading("Metrics");
        match (with_greenplum, with_ebpf) {
            (true, true) => self.add(
                Off,
                "interconnect and motion at lean: they are as last sampled, and short statements have none",
            ),
            (true, false) => self.add(Off, "interconnect and motion: they need eBPF"),
            (false, _) => {}
        }
        if with_ebpf {
            self.add(Off, "startup_time, inherited_calls and inherited_time while at lean: they need uprobes; raise --overhead-budget, or use --collector detail");
            self.add(Off, "rows of a running INSERT, UPDATE or DELETE at lean: they come when it ends");
            self.add(Off, "rows of each plan node, nloops, tuplecount, firsttuple and startup, unless the server instruments the plan: use EXPLAIN ANALYZE, auto_explain.log_analyze or gp_enable_query_metrics");
        } else {
            self.add(Off, "CPU, I/O, memory and spill of statements are sampled, twice a second; session totals are exact");
            self.add(
                Off,
                "short statements, errors, rows, buffers, startup_time, nesting, plans and profiles: they need eBPF",
            );
        }
    }

    fn silent_agent(&mut self, error: &Status) {
        self.heading("The running agent");
        let why = error.message();
        if matches!(error.code(), Code::Unauthenticated | Code::PermissionDenied) {
            self.add(Off, format!("not checked: {why}"));
        } else {
            self.add(Problem, format!("it does not answer ({why}); see its log, and restart it"));
        }
    }

    async fn agent(&mut self, state: StateDirectory) {
        let Ok(endpoint) = Endpoint::from_shared(format!("unix:{}", state.socket().display())) else {
            return;
        };
        let Ok(connection) = endpoint.timeout(AGENT_ANSWERS_WITHIN).connect().await else { return };
        let status = match AgentClient::new(connection.clone()).get_status(GetStatusRequest {}).await {
            Ok(reply) => reply.into_inner(),
            Err(error) => return self.silent_agent(&error),
        };
        self.heading(format!("The running agent, version {}", status.version));
        self.add(Fine, format!("collecting at {}: {}", status.collector_level, status.level_reason));
        for problem in &status.problems {
            self.add(Problem, format!("on {}: {}", problem.host, problem.message));
        }
        if status.servers.iter().any(|server| server.audited_cpu_seconds > 0.0) && status.problems.is_empty()
        {
            let audited: f64 = status.servers.iter().map(|server| server.audited_cpu_seconds).sum();
            let lost: f64 = status.servers.iter().map(|server| server.unattributed_cpu_seconds).sum();
            self.add(
                Fine,
                format!(
                    "the audit has no findings; of {audited:.1} s of CPU, {lost:.1} s was in no statement"
                ),
            );
        }
        let [spent, budget] = [status.overhead, status.overhead_budget].map(|share| share * 100.0);
        self.add(
            Fine,
            format!(
                "{} statements so far; now using {spent:.2}% of the host's CPU, with a budget of {budget}%",
                status.statements
            ),
        );
        let dropped = format!(
            "{} records were dropped, so some statements are missing; give the agent more CPU",
            status.dropped_records
        );
        self.either(status.dropped_records == 0, "no records dropped", Off, &dropped);
        if let Some(counts) = status.extension.filter(|it| *it != ExtensionCounts::default()) {
            let ExtensionCounts { messages, dropped, skipped, refused } = counts;
            let text = format!(
                "the extension has sent {messages} events, of which {dropped} were dropped; {skipped} frames were skipped and {refused} refused"
            );
            self.add(if dropped + refused == 0 { Fine } else { Off }, text);
        }
        let history = HistoryClient::new(connection).get_history_status(GetHistoryStatusRequest {}).await;
        if let Some(history) = history.ok().map(tonic::Response::into_inner).filter(|it| it.location != "off")
        {
            self.either(
                history.error.is_empty(),
                &format!("history is kept in {}", history.location),
                Off,
                &format!("history: {}", history.error),
            );
        }
        let segments = status.servers.iter().flat_map(|server| &server.segments);
        let is_down = |key| {
            status
                .problems
                .iter()
                .any(|problem| problem.kind == ProblemKind::Down.name() && problem.segment_key == key)
        };
        for segment in
            segments.filter(|segment| segment.primary && !segment.watched && !is_down(segment.segment_key))
        {
            let index = segment.segment_key.unwrap_or_default().segindex;
            self.add(
                Off,
                format!(
                    "segment {index} on {} is not watched, so queries' figures lack its part; start an agent there, as `yagpcc cluster init` says",
                    segment.hostname
                ),
            );
        }
        if status.untracked_processes != 0 {
            self.add(
                Off,
                format!(
                    "{} processes found the table full, and are polled; raise --max-processes",
                    status.untracked_processes
                ),
            );
        }
    }
}

pub async fn run(options: Options, config: Option<Config>) -> Result<()> {
    let mut findings = Findings::default();
    let system = nix::sys::utsname::uname()?;
    findings.heading(format!(
        "yagpcc {} on Linux {}, {}",
        env!("CARGO_PKG_VERSION"),
        system.release().display(),
        system.machine().display()
    ));
    findings.either(
        nix::unistd::geteuid().is_root(),
        "running as root",
        Off,
        "not root: only your own servers can be watched; use sudo",
    );

    if let Some(config) = &config {
        findings.config(config);
        // Without the file, nothing says which servers may be probed.
        if findings.problems != 0 {
            return findings.print();
        }
        findings.heading("Kernel");
    }

    let (dsn, mut runs) = (options.servers.dsn()?, Vec::new());
    let settings = options.servers.settings(RequestedLevel::Procfs)?;
    let bounds = options.servers.bounds(&options.state.own(), false)?;
    for choice in [RequestedLevel::Detail, RequestedLevel::Lean] {
        match self_test::run(
            &bounds,
            CollectorSettings { requested_level: choice, ..settings.clone() },
            dsn.as_ref(),
        )
        .await
        .map_err(anyhow::Error::downcast)
        {
            Ok(run) => runs.push(run),
            Err(Ok(StartError::Ebpf(why))) => {
                findings.add(Off, format!("eBPF, so the agent falls back to procfs: {why}"));
                runs = vec![self_test::run(&bounds, settings.clone(), dsn.as_ref()).await?];
                break;
            }
            Err(other) => return Err(other.map_or_else(|error| error, Into::into)),
        }
    }
    if let Some(kernel) = &runs[0].kernel {
        findings.kernel(kernel);
    }
    (0..runs[0].servers.len()).for_each(|index| findings.server(index, &runs));
    let search = Search::among(&bounds.admission(&settings));
    if !search.strangers.is_empty() {
        findings.heading("Not watched");
        search.strangers.iter().for_each(|stranger| findings.add(Off, stranger.to_string()));
    }
    let down: Vec<_> =
        runs[0].status.problems.iter().filter(|problem| problem.kind == ProblemKind::Down).collect();
    if !down.is_empty() && !runs[0].servers.is_empty() {
        findings.heading("Not running");
        for problem in down {
            findings.add(Problem, &problem.message);
        }
    }
    if runs[0].servers.is_empty() {
        findings.heading("Servers");
        let absent = "no running PostgreSQL or Greenplum server found; start one, or check --data-dir";
        findings.add(Problem, search.why_out_of_reach().as_deref().unwrap_or(absent));
    } else if runs[0].kernel.is_some() {
        findings.probes(&runs);
    }
    findings
        .levels(runs[0].kernel.is_some(), runs[0].servers.iter().any(|tested| tested.info.segment.is_some()));
    findings.agent(options.state).await;
    findings.print()
}
