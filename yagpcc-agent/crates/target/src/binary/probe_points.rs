//! The server's functions that are probed, and what its source code says of who calls them.

use iced_x86::Register;
use yagpcc_common::{Probe, ProbeSet};

use crate::product::Family;

/// The servers in which a function is probed.
#[derive(Clone, Copy, Debug)]
pub enum ProbedServers {
    All,
    Only(Family),
    /// The servers that have the function.
    Exporting,
}

/// An exported function that calls the probed one, itself or through `static` functions. A server
/// that does not have it is not held to it.
#[derive(Clone, Copy, Debug)]
pub struct KnownCaller {
    pub function: &'static str,
    /// The least number of places that it calls from, in any supported version.
    pub calls: usize,
}

/// What a server goes without if a probe cannot fire in it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Loss {
    Errors,
    Spill,
    Workers,
    /// Other probes do its job, later or at a higher cost.
    Nothing,
    /// Every set of probes above this one.
    SetsAbove(ProbeSet),
}

/// A function that takes a uprobe, and what is needed to check that the probe will fire.
#[derive(Clone, Copy, Debug)]
pub struct ProbePoint {
    pub probe: Probe,
    pub function: &'static str,
    pub servers: ProbedServers,
    /// The argument registers that the probe reads.
    pub arguments: &'static [Register],
    pub callers: &'static [KnownCaller],
    /// An exported function that the callers may go through.
    pub wrapper: Option<&'static str>,
    pub loss: Loss,
}

const fn caller(function: &'static str, calls: usize) -> KnownCaller {
    KnownCaller { function, calls }
}

/// Statements in PL/pgSQL go the way of `SPI_execute`, and those in SQL functions that of `fmgr_sql`.
const SPI: KnownCaller = caller("SPI_execute", 1);
const SQL_FUNCTIONS: KnownCaller = caller("fmgr_sql", 1);

const DETAIL: Loss = Loss::SetsAbove(ProbeSet::Lean);
const NESTING: Loss = Loss::SetsAbove(ProbeSet::Statements);

pub const PROBE_POINTS: [ProbePoint; 15] = [
    ProbePoint {
        probe: Probe::Error,
        function: "EmitErrorReport",
        servers: ProbedServers::All,
        arguments: &[],
        callers: &[caller("PostgresMain", 1), caller("errfinish", 1)],
        wrapper: None,
        loss: Loss::Errors,
    },
    ProbePoint {
        probe: Probe::TempFile,
        function: "pgstat_report_tempfile",
        servers: ProbedServers::All,
        arguments: &[Register::RDI],
        callers: &[caller("FileClose", 1), caller("PathNameDeleteTemporaryFile", 1)],
        wrapper: None,
        loss: Loss::Spill,
    },
    ProbePoint {
        probe: Probe::Worker,
        function: "BecomeLockGroupMember",
        servers: ProbedServers::Exporting,
        arguments: &[Register::RSI],
        callers: &[caller("ParallelWorkerMain", 1)],
        wrapper: None,
        loss: Loss::Workers,
    },
    ProbePoint {
        probe: Probe::Login,
        function: "BeginReportingGUCOptions",
        servers: ProbedServers::Exporting,
        arguments: &[],
        callers: &[caller("PostgresMain", 1)],
        wrapper: None,
        loss: Loss::Nothing,
    },
    ProbePoint {
        probe: Probe::Recovery,
        function: "disable_all_timeouts",
        servers: ProbedServers::Exporting,
        arguments: &[],
        callers: &[caller("PostgresMain", 1)],
        wrapper: None,
        loss: Loss::Nothing,
    },
    ProbePoint {
        probe: Probe::Activity,
        function: "pgstat_report_activity",
        servers: ProbedServers::All,
        arguments: &[Register::RDI, Register::RSI],
        // For Query, Parse, Bind and Execute, and on going idle.
        callers: &[caller("PostgresMain", 5)],
        wrapper: None,
        loss: DETAIL,
    },
    ProbePoint {
        probe: Probe::Execute,
        function: "PortalRun",
        servers: ProbedServers::All,
        arguments: &[Register::RSI],
        // For Query and for Execute.
        callers: &[caller("PostgresMain", 2)],
        wrapper: None,
        loss: DETAIL,
    },
    ProbePoint {
        probe: Probe::Complete,
        function: "EndCommand",
        servers: ProbedServers::All,
        arguments: &[Register::RDI],
        callers: &[caller("PostgresMain", 2)],
        wrapper: None,
        loss: DETAIL,
    },
    ProbePoint {
        probe: Probe::Teardown,
        function: "TeardownInterconnect",
        servers: ProbedServers::Exporting,
        arguments: &[Register::RDI],
        callers: &[caller("mppExecutorFinishup", 1), caller("mppExecutorCleanup", 1)],
        wrapper: None,
        loss: DETAIL,
    },
    ProbePoint {
        probe: Probe::NestedStart,
        function: "standard_ExecutorStart",
        servers: ProbedServers::All,
        arguments: &[Register::RDI],
        callers: &[SPI, SQL_FUNCTIONS, caller("PortalStart", 1)],
        wrapper: Some("ExecutorStart"),
        loss: NESTING,
    },
    ProbePoint {
        probe: Probe::NestedEnd,
        function: "standard_ExecutorEnd",
        servers: ProbedServers::Only(Family::Postgres),
        arguments: &[Register::RDI],
        callers: &[SPI, SQL_FUNCTIONS, caller("PortalCleanup", 1)],
        wrapper: Some("ExecutorEnd"),
        loss: NESTING,
    },
    ProbePoint {
        probe: Probe::DistributedEnd,
        function: "FreeQueryDesc",
        servers: ProbedServers::Only(Family::Greenplum),
        arguments: &[Register::RDI],
        callers: &[SPI, SQL_FUNCTIONS, caller("PortalCleanup", 1)],
        wrapper: None,
        loss: NESTING,
    },
    ProbePoint {
        probe: Probe::NestedUtility,
        function: "standard_ProcessUtility",
        servers: ProbedServers::All,
        arguments: &[Register::RSI, Register::RDX, Register::RCX],
        callers: &[SPI, SQL_FUNCTIONS],
        wrapper: Some("ProcessUtility"),
        loss: NESTING,
    },
    ProbePoint {
        probe: Probe::UtilityReturn,
        function: "standard_ProcessUtility",
        servers: ProbedServers::All,
        arguments: &[],
        // A compiler may give the entry points of SPI different copies of the function that they share.
        callers: &[SPI, caller("SPI_execute_plan_with_paramlist", 1), SQL_FUNCTIONS],
        wrapper: Some("ProcessUtility"),
        loss: NESTING,
    },
    ProbePoint {
        probe: Probe::NestedCatch,
        function: "CopyErrorData",
        servers: ProbedServers::All,
        arguments: &[],
        // Its callers are the languages' libraries, which can reach it only by its name.
        callers: &[],
        wrapper: None,
        loss: NESTING,
    },
];

/// Whether the placing of probes needs the symbol with this name.
pub fn needs_symbol(name: &str) -> bool {
    PROBE_POINTS.iter().any(|point| {
        point.function == name
            || point.wrapper == Some(name)
            || point.callers.iter().any(|caller| caller.function == name)
    })
}
