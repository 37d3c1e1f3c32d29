use bytemuck::{Pod, Zeroable};

/// Every program that gets attached. The discriminant indexes [`Stats::hits`].
#[repr(u8)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Probe {
    Fork,
    Exec,
    Exit,
    Error,
    TempFile,
    Worker,
    SocketSend,
    SocketReceive,
    SyscallEnter,
    SyscallExit,
    Activity,
    Execute,
    Complete,
    NestedStart,
    NestedEnd,
    NestedUtility,
    UtilityReturn,
    NestedCatch,
    DistributedEnd,
    Teardown,
    PacketSend,
    PacketReceive,
}

impl Probe {
    pub const COUNT: usize = Self::PacketReceive as usize + 1;
}

/// What the registers hold where a uprobe is placed, and so which program reads them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SiteKind {
    /// The arguments of the probed function.
    Entry,
    /// The stack pointer of a function that the probed one has just returned to.
    AfterCall,
    /// The arguments with which a command's tag is sent to the client.
    CommandTag,
    /// The arguments of the C library's `stat`.
    Stat,
    /// The argument of the C library's `unlink`.
    Unlink,
}

/// How much is being captured, cheapest first.
#[repr(u8)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum ProbeSet {
    /// Round trips, from the backends' socket calls.
    Lean,
    /// Top-level statements, from uprobes.
    Statements,
    /// The statements inside them too.
    Nested,
}

/// A probe set and the number of changes that led to it. Equal generations at both ends of a statement
/// prove that the same probes saw all of it.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct ProbeGeneration(pub u32);

impl ProbeGeneration {
    pub const fn probe_set(self) -> ProbeSet {
        match self.0 & 3 {
            0 => ProbeSet::Lean,
            1 => ProbeSet::Statements,
            _ => ProbeSet::Nested,
        }
    }

    /// The generation as it applies to a server in which no probe set above `top` can be probed.
    #[must_use]
    pub const fn capped_at(self, top: ProbeSet) -> Self {
        if self.probe_set() as u32 > top as u32 { Self(self.0 & !3 | top as u32) } else { self }
    }

    #[must_use]
    pub const fn changed_to(self, probe_set: ProbeSet) -> Self {
        Self((self.0 & !3).wrapping_add(4) | probe_set as u32)
    }
}

/// Indexes into the `SETTINGS` array, which the agent writes while the programs run.
pub mod setting {
    /// The present [`ProbeGeneration`](super::ProbeGeneration).
    pub const GENERATION: u32 = 0;
    /// The monotonic clock minus the scheduler's, in nanoseconds.
    pub const CLOCK_SKEW: u32 = 1;
    pub const COUNT: u32 = 2;
}

/// What the programs have counted on one CPU.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct Stats {
    pub records: u64,
    pub round_trips: u64,
    /// Includes hits by processes that are not watched, since those cost time too.
    pub hits: [u64; Probe::COUNT],
    pub dropped: u64,
    pub untracked: u64,
}
