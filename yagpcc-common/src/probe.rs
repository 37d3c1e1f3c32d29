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
    Login,
    Recovery,
    Tick,
}

impl Probe {
    pub const COUNT: usize = Self::Tick as usize + 1;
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
    /// Timer ticks, and the hooks of `Lean` for a window now and then.
    Sampled,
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
            0 => ProbeSet::Sampled,
            1 => ProbeSet::Lean,
            2 => ProbeSet::Statements,
            _ => ProbeSet::Nested,
        }
    }

    /// The generation as it applies to a server in which no probe set above `top` can be probed.
    #[must_use]
    pub const fn capped_at(self, top: ProbeSet) -> Self {
        if self.probe_set() as u32 > top as u32 { Self(self.0 & !3 | top as u32) } else { self }
    }

    /// A number for the present spell of uprobes on statements, or 0 if there are none. Equal numbers at two moments
    /// show that the uprobes have stayed between them.
    pub const fn uprobe_spell(self) -> u8 {
        if self.probe_set() as u32 > ProbeSet::Lean as u32 { (self.0 >> 2 & 0x7f) as u8 + 1 } else { 0 }
    }

    /// Above the two bits of the probe set, seven count the spells of uprobes, and the rest count all changes.
    #[must_use]
    pub const fn changed_to(self, probe_set: ProbeSet) -> Self {
        let ends_spell = self.uprobe_spell() != 0 && probe_set as u32 <= ProbeSet::Lean as u32;
        let step = 1 << 9 | (ends_spell as u32) << 2;
        Self((self.0 & !3).wrapping_add(step) | probe_set as u32)
    }
}

/// The socket hooks stay this long after the uprobes have come, for the round trips that are under way.
pub const SOCKET_GRACE_NANOS: u64 = 1_000_000_000;

/// The number of a stretch of time in which every round trip is seen. Equal windows at two moments prove that
/// no statement passed unseen between them. Above [`ProbeSet::Sampled`] one window stays open.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct Window(pub u32);

impl Window {
    /// Stands for the time between two windows.
    pub const CLOSED: Self = Self(u32::MAX);

    pub const fn is_open(self) -> bool {
        self.0 != Self::CLOSED.0
    }

    /// Whether every round trip has been seen since a moment that was in `earlier`.
    pub const fn continues(self, earlier: Self) -> bool {
        self.is_open() && self.0 == earlier.0
    }

    #[must_use]
    pub const fn next(self) -> Self {
        Self(self.0.wrapping_add(1) % Self::CLOSED.0)
    }
}

/// Indexes into the `SETTINGS` array, which the agent writes while the programs run.
pub mod setting {
    /// The present [`ProbeGeneration`](super::ProbeGeneration).
    pub const GENERATION: u32 = 0;
    /// The monotonic clock minus the scheduler's, in nanoseconds.
    pub const CLOCK_SKEW: u32 = 1;
    /// The present [`Window`](super::Window).
    pub const WINDOW: u32 = 2;
    pub const COUNT: u32 = 3;
}

/// What the programs have counted on one CPU.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct Stats {
    pub records: u64,
    pub round_trips: u64,
    /// The requests whose arrival a socket hook has noted.
    pub receives: u64,
    /// Includes hits by processes that are not watched, since those cost time too.
    pub hits: [u64; Probe::COUNT],
    /// How many round trips' records were timed, and the nanoseconds that making those took.
    pub timed: u64,
    pub timed_nanos: u64,
    pub dropped: u64,
    pub untracked: u64,
}
