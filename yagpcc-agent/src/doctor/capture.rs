//! Checks what can be captured on this host: the kernel's features, each server, and each probe.

use anyhow::Result;
use yagpcc_catalog::LoggedPolls;
use yagpcc_collector::{Bounds, CollectorSettings, RequestedLevel, StartError, ebpf::Kernel};
use yagpcc_model::{ProblemKind, ServerInfo, describe_server};
use yagpcc_pgconn::Dsn;
use yagpcc_target::Search;

use super::{
    checklist::Checklist,
    self_test::{ConnectionTest, SelfTest, SessionFacts, TestedServer},
};
use crate::options::{DoctorOptions, FirstOwners};

pub async fn check(list: &mut Checklist, options: &DoctorOptions) -> Result<()> {
    let dsn = options.servers.dsn()?;
    let settings = options.servers.collector_settings(RequestedLevel::Procfs, &options.state.own())?;
    let bounds = options.servers.bounds(&options.state.own(), FirstOwners::ReadOnly)?;
    let tests = test_each_level(list, &bounds, &settings, dsn.as_ref()).await?;
    // What does not depend on the level is read from the first test.
    let first = &tests[0];

    if let Some(kernel) = &first.kernel {
        report_kernel(list, kernel);
    }
    for server in &first.servers {
        report_server(list, server, &tests);
    }
    let search = Search::among(&bounds.admission(&settings));
    report_untrusted_servers(list, &search);
    if first.servers.is_empty() {
        list.heading("Servers");
        let absent = "no running PostgreSQL or Greenplum server found; start one, or check --data-dir";
        list.fail(search.why_out_of_reach().as_deref().unwrap_or(absent));
    } else {
        report_stopped_servers(list, first);
        if first.kernel.is_some() {
            report_probes(list, &tests);
        }
    }
    report_missing_metrics(list, first);
    Ok(())
}

/// Runs the self-test at both eBPF levels, or at `procfs` alone if eBPF cannot be used.
async fn test_each_level(
    list: &mut Checklist,
    bounds: &Bounds,
    settings: &CollectorSettings,
    dsn: Option<&Dsn>,
) -> Result<Vec<SelfTest>> {
    let at = |requested_level| CollectorSettings { requested_level, ..settings.clone() };
    let mut tests = Vec::new();
    for level in [RequestedLevel::Detail, RequestedLevel::Lean] {
        match SelfTest::run(bounds, at(level), dsn).await {
            Ok(test) => tests.push(test),
            Err(error) => {
                let Some(StartError::Ebpf(why)) = error.downcast_ref() else { return Err(error) };
                list.off(format!("eBPF, so the agent falls back to procfs: {why}"));
                return Ok(vec![SelfTest::run(bounds, at(RequestedLevel::Procfs), dsn).await?]);
            }
        }
    }
    Ok(tests)
}

fn report_kernel(list: &mut Checklist, kernel: &Kernel) {
    list.ok("BTF is there, and the eBPF programs load");
    if kernel.has_socket_tracepoints {
        list.ok("socket tracepoints");
    } else {
        list.off("socket tracepoints: lean uses the system call ones, which cost more; Linux 6.3 has them");
    }
    if kernel.layout.direct_loads != 0 {
        list.ok("direct loads from the task");
    } else {
        list.off("direct loads: each record costs more; Linux 5.11 has them");
    }
    if kernel.has_exact_cpu_time() {
        list.ok("CPU time between timer ticks");
    } else {
        list.off("CPU time between timer ticks: short statements' times are sampled; use a kernel with CONFIG_FAIR_GROUP_SCHED");
    }
}

fn report_server(list: &mut Checklist, server: &TestedServer, tests: &[SelfTest]) {
    let info = &server.info;
    let product = describe_server(&info.version, info.segment);
    list.heading(format!("{product} in {}, pid {}", info.data_directory.display(), info.pid));
    match &server.connection {
        ConnectionTest::ThroughCoordinator => {}
        ConnectionTest::Connected(session) => report_session(list, info, session),
        ConnectionTest::Failed(why) => list.fail(format!("no sessions, locks or actions: {why}")),
    }
    if info.probed {
        list.ok("its layout matches its memory");
    }
    let ran_statements = match server.connection {
        ConnectionTest::ThroughCoordinator => info.probed && tests[0].has_dispatched(),
        _ => server.ran_statements(),
    };
    if ran_statements {
        for test in tests {
            report_captured_statements(list, info, test);
        }
    }
    for limitation in &info.limitations {
        list.off(format!("{}: {}; {}", limitation.what, limitation.why, limitation.remedy));
    }
}

fn report_session(list: &mut Checklist, info: &ServerInfo, session: &SessionFacts) {
    if info.is_greenplum() && !session.is_superuser {
        list.fail("the agent's role is no superuser, which on Greenplum it must be to see and end other users' sessions; pass a --dsn with one");
    } else if !session.sees_everyone {
        list.fail(
            "the agent's role cannot see other users' sessions; grant it pg_monitor and pg_signal_backend",
        );
    } else {
        list.ok("SQL connection, for sessions, locks and actions");
    }
    if let Some(why) = &session.dispatch_error {
        list.fail(format!("the cluster runs no statement, so the probes are not tested: {why}"));
    }
    if let Some(logged) = &session.logged_polls {
        report_logged_polls(list, logged);
    }
}

fn report_logged_polls(list: &mut Checklist, logged: &LoggedPolls) {
    let megabytes = logged.bytes_a_day / 1_000_000;
    let commands: Vec<_> = logged
        .settings
        .iter()
        .map(|(name, value)| format!("alter role ROLE set {name} = '{value}'"))
        .collect();
    let commands = commands.join("; ");
    list.off(format!(
        "quiet polls: the agent's role may not turn logging off, so its polls add about {megabytes} MB a day to the server's log; have a superuser run: {commands}"
    ));
}

fn report_captured_statements(list: &mut Checklist, info: &ServerInfo, test: &SelfTest) {
    let level = test.status.level.name();
    if test.servers.iter().any(|server| server.info.pid == info.pid && server.was_captured) {
        list.ok(format!("test statements were captured at {level}"));
    } else {
        list.fail(format!(
            "test statements were not captured at {level}; see the probes and the gaps below, or use --collector procfs"
        ));
    }
}

fn report_untrusted_servers(list: &mut Checklist, search: &Search) {
    if !search.untrusted.is_empty() {
        list.heading("Not watched");
    }
    for untrusted in &search.untrusted {
        list.off(untrusted.to_string());
    }
}

fn report_stopped_servers(list: &mut Checklist, test: &SelfTest) {
    let stopped: Vec<_> =
        test.status.problems.iter().filter(|problem| problem.kind == ProblemKind::Down).collect();
    if !stopped.is_empty() {
        list.heading("Not running");
    }
    for problem in stopped {
        list.fail(&problem.message);
    }
}

/// Says of each probe whether it fired, at any level.
fn report_probes(list: &mut Checklist, tests: &[SelfTest]) {
    list.heading("Probes");
    let first = &tests[0];
    let ran_statements = first.servers.iter().any(TestedServer::ran_statements);
    for (index, probe) in first.status.probes.iter().enumerate() {
        let name = format!("{:<24} {}", probe.name, probe.yields);
        let hits: u64 =
            tests.iter().filter_map(|test| test.status.probes.get(index)).map(|probe| probe.hits).sum();
        if hits > 0 {
            list.ok(format!("{name}: fired ({hits})"));
        } else if !ran_statements {
            list.off(format!("{name}: not tested, for want of a server to run statements on"));
        } else if probe.is_for_clusters && !first.has_dispatched() {
            list.off(format!("{name}: not tested, for want of a coordinator that dispatches"));
        } else if probe.name == "BecomeLockGroupMember"
            && first.servers.iter().all(|it| it.info.is_greenplum())
        {
            list.ok(format!("{name}: not needed, since Greenplum starts none"));
        } else if probe.name == "BecomeLockGroupMember" {
            // A server may be set to start no parallel workers.
            list.off(format!("{name}: did not fire; is max_parallel_workers 0?"));
        } else {
            list.fail(format!(
                "{name}: never fired; the compiler may have inlined it, so try another --collector"
            ));
        }
    }
}

/// Lists the metrics that this host lacks, always or at some levels.
fn report_missing_metrics(list: &mut Checklist, test: &SelfTest) {
    list.heading("Metrics");
    let has_greenplum = test.servers.iter().any(|server| server.info.is_greenplum());
    if test.kernel.is_some() {
        if has_greenplum {
            list.off(
                "interconnect and motion of short statements at lean: they are as last sampled, if at all",
            );
        }
        list.off("startup_time, inherited_calls and inherited_time while at lean or sampled: they need uprobes; raise --overhead-budget, or use --collector detail");
        list.off("rows of a running INSERT, UPDATE or DELETE at lean: they come when it ends");
        list.off("rows of each plan node, nloops, tuplecount, firsttuple and startup, unless the server instruments the plan: use EXPLAIN ANALYZE, auto_explain.log_analyze or gp_enable_query_metrics");
    } else {
        if has_greenplum {
            list.off("interconnect and motion: they need eBPF");
        }
        list.off(
            "CPU, I/O, memory and spill of statements are sampled, twice a second; session totals are exact",
        );
        list.off("short statements, errors, rows, buffers, WAL, startup_time, nesting, plans and profiles: they need eBPF");
    }
}
