//! What the tracker is told.

use yagpcc_common::{Interconnect, ProbeGeneration};
use yagpcc_model::{Generator, Metric, MetricSet, Metrics, SegmentKey, Timestamp};

use crate::{
    Exchange, Survey,
    reading::{MEMORY, Reading},
    waits::Sleepers,
};

/// What can be measured on a backend's server.
#[derive(Clone, Copy, Debug, Default)]
pub struct Traits {
    pub missing: MetricSet,
    pub sampled: MetricSet,
    /// These may lack some process's share in any statement.
    pub partial: MetricSet,
    /// Errors go unseen, so a failure looks like a success.
    pub blind_to_errors: bool,
    /// Other processes read tables for the backends.
    pub delegates_reads: bool,
    /// An executor adds up the rows of all fetches, and not only of the last.
    pub sums_fetches: bool,
    pub greenplum: Option<GreenplumTraits>,
}

#[derive(Clone, Copy, Debug)]
pub struct GreenplumTraits {
    pub segment: SegmentKey,
    /// Motion counters have 64 bits, and not 32.
    pub has_wide_motion: bool,
    /// Datagrams are counted, for want of the server's own counters.
    pub counts_packets: bool,
}

/// A moment in a backend's life.
#[derive(Clone, Copy, Debug, Default)]
pub struct Mark {
    /// Monotonic nanoseconds.
    pub at: u64,
    pub mode: ProbeGeneration,
    pub reading: Reading,
    /// The buffer counters could not be read, and are those of the mark before.
    pub buffers_stale: bool,
    /// On Greenplum, `gp_session_id` and `gp_command_count`.
    pub session: i32,
    pub ccnt: i32,
    /// The pid of the newest child that it has not waited for; 0 if there is none, or no probe made this mark.
    pub newest_child: i32,
}

impl Mark {
    /// Whether it has started a program since `begin` and has not waited for it. What that program
    /// uses is in no counter of the process.
    pub const fn has_left_program_since(&self, begin: &Self) -> bool {
        self.newest_child != 0 && self.newest_child != begin.newest_child
    }

    #[inline]
    pub fn since(&self, begin: &Self) -> Metrics {
        self.reading.over(&begin.reading, self.at.saturating_sub(begin.at))
    }

    /// Takes from the mark before what was not read for this one.
    #[inline]
    pub fn complete_from(&mut self, before: &Self) {
        if self.reading[Metric::Vsize] == 0 {
            for metric in MEMORY {
                self.reading[metric] = before.reading[metric];
            }
        }
        // A probe reads the programs' time exactly, and `/proc` rounds it down.
        if self.reading.programs_cpu < before.reading.programs_cpu {
            self.reading[Metric::Cpu] = self.reading.own_cpu() + before.reading.programs_cpu;
            self.reading.programs_cpu = before.reading.programs_cpu;
        }
        if self.buffers_stale {
            MetricSet::BUFFERS.iter().for_each(|metric| self.reading[metric] = before.reading[metric]);
        }
    }
}

/// In the database's encoding; empty if it could not be read.
#[derive(Clone, Copy, Debug, Default)]
pub struct RawText<'a> {
    pub bytes: &'a [u8],
    pub cut: bool,
}

#[derive(Clone, Copy, Debug)]
pub struct RoundTrip<'a> {
    /// The last statement, unless a `Begin` had it.
    pub text: RawText<'a>,
    pub received: Option<u64>,
    pub activity_start: Option<Timestamp>,
    pub server_query_id: i64,
    pub exchange: Exchange,
}

/// An executor or a utility command starting inside the top-level statement.
#[derive(Clone, Copy, Debug)]
pub struct Plan<'a> {
    /// `None` for a utility command.
    pub query_desc: Option<u64>,
    pub stack_pointer: u64,
    pub text_address: u64,
    /// `None` if it is the top-level statement's own text.
    pub text: Option<RawText<'a>>,
    pub cursor: bool,
    /// `None` for a utility command.
    pub generator: Option<Generator>,
}

#[derive(Clone, Copy, Debug)]
pub enum Event<'a> {
    /// A Query, Parse, Bind or Execute message; they cannot be told apart.
    Begin {
        text: RawText<'a>,
        received: Option<u64>,
    },
    Execute {
        row_limit: u64,
    },
    Complete {
        rows: u64,
    },
    /// `trip` is `None` if it held no statement.
    Idle {
        trip: Option<RoundTrip<'a>>,
        in_transaction: bool,
    },
    Error {
        sqlstate: u64,
        message: RawText<'a>,
    },
    Interrupted {
        text: RawText<'a>,
        received: Option<u64>,
    },
    NestedStart(Plan<'a>),
    NestedEnd {
        query_desc: u64,
        rows: u64,
    },
    /// A nested utility command has returned to the function whose frame is at `stack_pointer`.
    UtilityReturn {
        stack_pointer: u64,
    },
    NestedCatch {
        sqlstate: u64,
        message: RawText<'a>,
        stack_pointer: u64,
    },
    Exit {
        wait_status: i32,
        received: Option<u64>,
        slice: i32,
    },
    /// An executor has answered a message from its coordinator.
    DispatchDone {
        received: Option<u64>,
        slice: i32,
    },
}

/// A backend as read from outside while it runs.
#[derive(Clone, Debug)]
pub struct Sample {
    pub mark: Mark,
    /// Files on disk now, and parallel workers and programs still alive: these end up in later marks.
    pub in_flight: Reading,
    /// `None` if it is idle.
    pub running: Option<Running>,
    /// `track_activities` is off, so the server does not say whether it is idle.
    pub untracked: bool,
}

#[derive(Clone, Debug, Default)]
pub struct Running {
    /// `None` if the tracker already has it.
    pub text: Option<(Vec<u8>, bool)>,
    pub received: Option<u64>,
    pub activity_start: Option<Timestamp>,
    pub server_query_id: i64,
    pub executing: bool,
    pub cancelling: bool,
    pub rows: Option<u64>,
    /// Its parallel workers' buffer counts are not in yet.
    pub has_workers: bool,
    pub network: Option<Network>,
    pub sleepers: Sleepers,
    /// `None` unless its plans were read this time.
    pub survey: Option<Survey>,
}

/// A Greenplum process's interconnects, as read from outside.
#[derive(Clone, Debug)]
pub struct Network {
    /// `None` if they could not be read this time.
    pub open: Option<Vec<Interconnect>>,
    pub packets: yagpcc_common::Packets,
}
