//! Every probe: its program, what it attaches to, and when it is wanted.

use yagpcc_common::{Probe, ProbeSet, SiteKind};
use yagpcc_target::Binary;

const COMMAND_TAG: &str = "command_tag";
const FILE_STAT: &str = "file_stat";
const FILE_UNLINK: &str = "file_unlink";

/// The programs that stand in for a hook's own, in a server whose compiler has inlined its function.
pub const SUBSTITUTES: [&str; 3] = [COMMAND_TAG, FILE_STAT, FILE_UNLINK];

/// The programs that are attached for one process, each with the probe that it is the twin of.
pub const FOCUS_PROGRAMS: [(Probe, &str); 8] = [
    (Probe::Activity, "focus_activity"),
    (Probe::Teardown, "focus_teardown"),
    (Probe::NestedStart, "focus_nested_start"),
    (Probe::NestedEnd, "focus_nested_end"),
    (Probe::DistributedEnd, "focus_distributed_end"),
    (Probe::NestedUtility, "focus_nested_utility"),
    (Probe::UtilityReturn, "focus_utility_return"),
    (Probe::NestedCatch, "focus_nested_catch"),
];

/// The hooks that are attached and detached together.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum HookGroup {
    /// Raw tracepoints on processes' lives, always attached.
    Lifecycle,
    /// Uprobes on rare events, at every level.
    Rare,
    /// The raw tracepoints of `lean`.
    Sockets,
    /// What `lean` uses on a kernel that has no socket tracepoints.
    Syscalls,
    /// The uprobes that a probe set of `detail` adds.
    Detail(ProbeSet),
    /// Raw tracepoints that count Greenplum's datagrams, while some server needs that.
    Packets,
    /// The uprobes of `sampled`, which stand in for hooks that it cannot afford.
    StandIns,
    /// The timer of `sampled`.
    Ticks,
}

/// One probe.
#[derive(Clone, Copy, Debug)]
pub struct Hook {
    pub probe: Probe,
    pub program: &'static str,
    /// A tracepoint, or a function of the server.
    pub point: &'static str,
    pub group: HookGroup,
    /// What goes unmeasured without it.
    pub yields: &'static str,
}

impl Hook {
    pub const fn is_uprobe(&self) -> bool {
        matches!(self.group, HookGroup::Rare | HookGroup::StandIns | HookGroup::Detail(_))
    }

    /// Whether a uprobe is of use in that server. It is not if another one of its probe set cannot fire.
    pub fn applies_to(&self, binary: &Binary) -> bool {
        let is_out_of_reach =
            matches!(self.group, HookGroup::Detail(probe_set) if probe_set > binary.max_probe_set());
        !is_out_of_reach && !binary.sites(self.probe).is_empty()
    }

    /// The program that reads the registers at that kind of site.
    pub const fn program_at(&self, site: SiteKind) -> &'static str {
        match site {
            SiteKind::Entry | SiteKind::AfterCall => self.program,
            SiteKind::CommandTag => COMMAND_TAG,
            SiteKind::Stat => FILE_STAT,
            SiteKind::Unlink => FILE_UNLINK,
        }
    }
}

const fn hook(
    probe: Probe,
    program: &'static str,
    point: &'static str,
    group: HookGroup,
    yields: &'static str,
) -> Hook {
    Hook { probe, program, point, group, yields }
}

const STATEMENTS: HookGroup = HookGroup::Detail(ProbeSet::Statements);
const NESTED: HookGroup = HookGroup::Detail(ProbeSet::Nested);

/// Every hook, in the order of [`Probe`].
#[rustfmt::skip]
pub const HOOKS: [Hook; Probe::COUNT] = [
    hook(Probe::Fork, "fork", "sched_process_fork", HookGroup::Lifecycle, "new backends"),
    hook(Probe::Exec, "exec", "sched_process_exec", HookGroup::Lifecycle, "new servers"),
    hook(Probe::Exit, "exit", "sched_process_exit", HookGroup::Lifecycle, "ends of backends"),
    hook(Probe::Error, "error", "EmitErrorReport", HookGroup::Rare, "errors and cancels"),
    hook(Probe::TempFile, "temp_file", "pgstat_report_tempfile", HookGroup::Rare, "spill"),
    hook(Probe::Worker, "worker", "BecomeLockGroupMember", HookGroup::Rare, "parallel workers"),
    hook(Probe::SocketSend, "socket_send", "sock_send_length", HookGroup::Sockets, "ends of round trips"),
    hook(Probe::SocketReceive, "socket_receive", "sock_recv_length", HookGroup::Sockets, "starts of round trips"),
    hook(Probe::SyscallEnter, "syscall_enter", "sys_enter", HookGroup::Syscalls, "ends of round trips"),
    hook(Probe::SyscallExit, "syscall_exit", "sys_exit", HookGroup::Syscalls, "starts of round trips"),
    hook(Probe::Activity, "activity", "pgstat_report_activity", STATEMENTS, "statements and their texts"),
    hook(Probe::Execute, "execute", "PortalRun", STATEMENTS, "startup_time"),
    hook(Probe::Complete, "complete", "EndCommand", STATEMENTS, "rows"),
    hook(Probe::NestedStart, "nested_start", "standard_ExecutorStart", NESTED, "nested statements"),
    hook(Probe::NestedEnd, "nested_end", "standard_ExecutorEnd", NESTED, "ends of nested statements"),
    hook(Probe::NestedUtility, "nested_utility", "standard_ProcessUtility", NESTED, "nested utility commands"),
    hook(Probe::UtilityReturn, "utility_return", "ProcessUtility", NESTED, "ends of nested utility commands"),
    hook(Probe::NestedCatch, "nested_catch", "CopyErrorData", NESTED, "errors caught in functions"),
    hook(Probe::DistributedEnd, "distributed_end", "FreeQueryDesc", NESTED, "ends of nested statements"),
    hook(Probe::Teardown, "teardown", "TeardownInterconnect", STATEMENTS, "final interconnect and motion counters"),
    hook(Probe::PacketSend, "packet_send", "sys_enter", HookGroup::Packets, "packets sent"),
    hook(Probe::PacketReceive, "packet_receive", "sys_exit", HookGroup::Packets, "packets received"),
    hook(Probe::Login, "login", "BeginReportingGUCOptions", HookGroup::StandIns, "logins between windows"),
    hook(Probe::Recovery, "recovery", "disable_all_timeouts", HookGroup::StandIns, "errors among many messages"),
    hook(Probe::Tick, "tick", "cpu-clock", HookGroup::Ticks, "samples of running statements"),
];

pub const fn hook_of(probe: Probe) -> &'static Hook {
    &HOOKS[probe as usize]
}

/// The functions that the uprobes attach to.
pub fn probed_functions() -> Vec<&'static str> {
    HOOKS.iter().filter(|hook| hook.is_uprobe()).map(|hook| hook.point).collect()
}
