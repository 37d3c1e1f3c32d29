//! The one declaration of every metric.

use std::{
    ops::{BitOr, BitOrAssign},
    sync::LazyLock,
};

use heck::ToSnakeCase;

/// Hands the table of metrics to another macro. A row is the variant, the public name, the unit,
/// the merge rule and the wire field. Merging, sorting, selecting and printing all follow from it.
///
/// Agents tell each other metrics by their places here, and history's columns have the variants'
/// names. So none is renamed, and new ones go at the end.
#[macro_export]
macro_rules! for_each_metric {
    ($consumer:ident) => {
        $consumer! {
            Cpu "runningTimeSeconds" Nanoseconds Sum system.running_time_seconds;
            UserCpu "userTimeSeconds" Nanoseconds Sum system.user_time_seconds;
            KernelCpu "kernelTimeSeconds" Nanoseconds Sum system.kernel_time_seconds;
            Rchar "rchar" Bytes Sum system.rchar;
            Wchar "wchar" Bytes Sum system.wchar;
            Syscr "syscr" Count Sum system.syscr;
            Syscw "syscw" Count Sum system.syscw;
            ReadBytes "read_bytes" Bytes Sum system.read_bytes;
            WriteBytes "write_bytes" Bytes Sum system.write_bytes;
            CancelledWriteBytes "cancelled_write_bytes" Bytes Sum system.cancelled_write_bytes;
            Vsize "vsize" Bytes Max system.vsize;
            Rss "rss" Pages Max system.rss;
            VmSize "VmSizeKb" Kibibytes Max system.vm_size_kb;
            VmPeak "VmPeakKb" Kibibytes Max system.vm_peak_kb;
            PrivateBytes "private_bytes" Bytes Max system.private_bytes;
            SharedHit "shared_blks_hit" Count Sum executor.shared_blks_hit;
            SharedRead "shared_blks_read" Count Sum executor.shared_blks_read;
            SharedDirtied "shared_blks_dirtied" Count Sum executor.shared_blks_dirtied;
            SharedWritten "shared_blks_written" Count Sum executor.shared_blks_written;
            LocalHit "local_blks_hit" Count Sum executor.local_blks_hit;
            LocalRead "local_blks_read" Count Sum executor.local_blks_read;
            LocalDirtied "local_blks_dirtied" Count Sum executor.local_blks_dirtied;
            LocalWritten "local_blks_written" Count Sum executor.local_blks_written;
            TempRead "temp_blks_read" Count Sum executor.temp_blks_read;
            TempWritten "temp_blks_written" Count Sum executor.temp_blks_written;
            BlockReadTime "blk_read_time" Nanoseconds Sum executor.blk_read_time;
            BlockWriteTime "blk_write_time" Nanoseconds Sum executor.blk_write_time;
            SpillFiles "spill.fileCount" Count Sum spill.file_count;
            SpillBytes "spill.totalBytes" Bytes Sum spill.total_bytes;
            Rows "ntuples" Count Sum executor.ntuples;
            Elapsed "total" Nanoseconds Sum executor.total;
            StartupTime "startup_time" Nanoseconds Sum executor.startup_time;
            InheritedCalls "inherited_calls" Count Sum executor.inherited_calls;
            InheritedTime "inherited_time" Nanoseconds Sum executor.inherited_time;
            NodeLoops "nloops" Count Sum executor.nloops;
            NodeTuples "tuplecount" Count Sum executor.tuplecount;
            NodeFirstTuple "firsttuple" Nanoseconds Sum executor.firsttuple;
            NodeStartup "startup" Nanoseconds Sum executor.startup;
            SentTotalBytes "sent.total_bytes" Bytes Sum sent.total_bytes;
            SentTupleBytes "sent.tuple_bytes" Bytes Sum sent.tuple_bytes;
            SentChunks "sent.chunks" Count Sum sent.chunks;
            ReceivedTotalBytes "received.total_bytes" Bytes Sum received.total_bytes;
            ReceivedTupleBytes "received.tuple_bytes" Bytes Sum received.tuple_bytes;
            ReceivedChunks "received.chunks" Count Sum received.chunks;
            IcRecvQueueSize "interconnect.total_recv_queue_size" Count Max interconnect.total_recv_queue_size;
            RecvQueueSizeSamples "interconnect.recv_queue_size_counting_time" Count Sum interconnect.recv_queue_size_counting_time;
            IcCapacity "interconnect.total_capacity" Count Max interconnect.total_capacity;
            CapacitySamples "interconnect.capacity_counting_time" Count Sum interconnect.capacity_counting_time;
            IcBuffers "interconnect.total_buffers" Count Min interconnect.total_buffers;
            BufferSamples "interconnect.buffer_counting_time" Count Sum interconnect.buffer_counting_time;
            ActiveConnections "interconnect.active_connections_num" Count Max interconnect.active_connections_num;
            Retransmits "interconnect.retransmits" Count Sum interconnect.retransmits;
            StartupCachedPkt "interconnect.startup_cached_pkt_num" Count Sum interconnect.startup_cached_pkt_num;
            Mismatch "interconnect.mismatch_num" Count Sum interconnect.mismatch_num;
            CrcErrors "interconnect.crc_errors" Count Sum interconnect.crc_errors;
            SndPkt "interconnect.snd_pkt_num" Count Sum interconnect.snd_pkt_num;
            RecvPkt "interconnect.recv_pkt_num" Count Sum interconnect.recv_pkt_num;
            DisorderedPkt "interconnect.disordered_pkt_num" Count Sum interconnect.disordered_pkt_num;
            DuplicatedPkt "interconnect.duplicated_pkt_num" Count Sum interconnect.duplicated_pkt_num;
            RecvAck "interconnect.recv_ack_num" Count Sum interconnect.recv_ack_num;
            StatusQueryMsg "interconnect.status_query_msg_num" Count Sum interconnect.status_query_msg_num;
            ProcessTime "times.total" Nanoseconds Sum times.total;
            CpuWait "times.cpu_wait" Nanoseconds Sum times.cpu_wait;
            DiskWait "times.disk" Nanoseconds Sum times.disk;
            LockWait "times.locks" Nanoseconds Sum times.locks;
            InterconnectWait "times.interconnect" Nanoseconds Sum times.interconnect;
            ClientWait "times.client" Nanoseconds Sum times.client;
        }
    };
}

impl Metric {
    /// Those that people are shown first, with their short names.
    pub const COMMON: [(&str, Self); 6] = [
        ("time", Self::Elapsed),
        ("cpu", Self::Cpu),
        ("read", Self::Rchar),
        ("written", Self::Wchar),
        ("spill", Self::SpillBytes),
        ("rows", Self::Rows),
    ];

    /// Its name in history's tables: the variant's and the unit's, as in `user_cpu_ns`.
    pub fn column(self) -> &'static str {
        static COLUMNS: LazyLock<Vec<String>> = LazyLock::new(|| {
            let column = |metric: &Metric| {
                let words = format!("{metric:?}").to_snake_case();
                let unit = ["ns", "bytes", "kb", "pages", "count"][metric.unit() as usize];
                if words.ends_with(&format!("_{unit}")) { words } else { format!("{words}_{unit}") }
            };
            Metric::ALL.iter().map(column).collect()
        });
        &COLUMNS[self as usize]
    }

    /// By its short name, its public one or its column's, in any case.
    pub fn named(name: &str) -> Option<Self> {
        let long = Self::ALL.iter().flat_map(|&metric| [(metric.name(), metric), (metric.column(), metric)]);
        Self::COMMON
            .into_iter()
            .chain(long)
            .find(|known| known.0.eq_ignore_ascii_case(name.trim()))
            .map(|known| known.1)
    }
}

/// What a metric counts. On the wire, nanoseconds become seconds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unit {
    Nanoseconds,
    Bytes,
    Kibibytes,
    Pages,
    Count,
}

/// How the figures of several processes, segments or statements become one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Merge {
    Sum,
    Max,
    /// The least of those that are not zero: a process that sent nothing has no minimum.
    Min,
}

impl Merge {
    #[inline]
    pub fn apply(self, a: u64, b: u64) -> u64 {
        match self {
            // Server memory can hold anything, and must not be able to overflow a sum into a panic.
            Self::Sum => a.wrapping_add(b),
            Self::Min if a != 0 && b != 0 => a.min(b),
            Self::Max | Self::Min => a.max(b),
        }
    }
}

macro_rules! declare {
    ($($variant:ident $name:literal $unit:ident $merge:ident $group:ident.$field:ident;)*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Metric { $($variant),* }

        impl Metric {
            pub const ALL: &[Self] = &[$(Self::$variant),*];

            pub const fn name(self) -> &'static str {
                match self { $(Self::$variant => $name),* }
            }

            pub const fn unit(self) -> Unit {
                [$(Unit::$unit),*][self as usize]
            }

            pub const fn merge(self) -> Merge {
                [$(Merge::$merge),*][self as usize]
            }
        }

        /// Spelled out per metric, so that it compiles to straight vector code.
        pub(super) fn merge_all(into: &mut [u64; Metric::COUNT], from: &[u64; Metric::COUNT]) {
            $({
                let index = Metric::$variant as usize;
                into[index] = Merge::$merge.apply(into[index], from[index]);
            })*
        }
    };
}
for_each_metric!(declare);

impl Metric {
    pub const COUNT: usize = Self::ALL.len();
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct MetricSet(u128);

// In 64 bits the last one stands for the sampled waits, which always have the same marks.
const _: () = assert!(MetricSet::WAITS.0 == MetricSet::ALL.0 >> 63 << 63);

impl MetricSet {
    pub const NONE: Self = Self(0);
    pub const ALL: Self = Self((1 << Metric::COUNT) - 1);
    pub const CPU: Self = Self::range(Metric::Cpu, Metric::KernelCpu);
    pub const CPU_SPLIT: Self = Self::range(Metric::UserCpu, Metric::KernelCpu);
    pub const IO: Self = Self::range(Metric::Rchar, Metric::CancelledWriteBytes);
    pub const MEMORY: Self = Self::range(Metric::Vsize, Metric::PrivateBytes);
    pub const BUFFERS: Self = Self::range(Metric::SharedHit, Metric::BlockWriteTime);
    pub const SPILL: Self = Self::range(Metric::SpillFiles, Metric::SpillBytes);
    pub const INHERITED: Self = Self::range(Metric::InheritedCalls, Metric::InheritedTime);
    /// What only the server's per-node instrumentation knows.
    pub const PLAN_NODE: Self = Self::range(Metric::NodeLoops, Metric::NodeStartup);
    /// Motion and interconnect, which a single server does not have.
    pub const NETWORK: Self = Self::range(Metric::SentTotalBytes, Metric::StatusQueryMsg);
    pub const MOTION: Self = Self::range(Metric::SentTotalBytes, Metric::ReceivedChunks);
    pub const INTERCONNECT: Self = Self::NETWORK.without(Self::MOTION);
    /// Where the processes' time went when they were not on a CPU.
    pub const TIMES: Self = Self::range(Metric::ProcessTime, Metric::ClientWait);
    /// The kernel knows how long a process has slept, and only samples tell what for.
    pub const WAITS: Self = Self::range(Metric::DiskWait, Metric::ClientWait);
    /// What the processes on Greenplum's segments add to. Rows and times are the coordinator's alone.
    pub const PER_PROCESS: Self = Self(Self::COUNTERS.0 | Self::MEMORY.0 | Self::NETWORK.0 | Self::TIMES.0);
    /// Everything that is a difference between two readings of a process's counters.
    pub const COUNTERS: Self = Self(Self::CPU.0 | Self::IO.0 | Self::BUFFERS.0 | Self::SPILL.0);

    const fn range(first: Metric, last: Metric) -> Self {
        Self((2 << last as u32) - (1 << first as u32))
    }

    pub const fn from_bits(bits: u64) -> Self {
        Self(bits as u128 | if bits >> 63 == 0 { 0 } else { Self::WAITS.0 })
    }

    /// As it is stored and sent.
    #[expect(clippy::cast_possible_truncation, reason = "bit 63 stands for those after it")]
    pub const fn bits(self) -> u64 {
        self.0 as u64
    }

    pub const fn of(metrics: &[Metric]) -> Self {
        match metrics {
            [] => Self::NONE,
            [first, rest @ ..] => Self(1 << *first as u32 | Self::of(rest).0),
        }
    }

    pub const fn contains(self, metric: Metric) -> bool {
        self.0 >> metric as u32 & 1 != 0
    }

    pub const fn is_empty(self) -> bool {
        self.0 == 0
    }

    #[must_use]
    pub const fn without(self, other: Self) -> Self {
        Self(self.0 & !other.0)
    }

    #[must_use]
    pub const fn within(self, other: Self) -> Self {
        Self(self.0 & other.0)
    }

    /// In the order of declaration.
    pub fn iter(self) -> impl Iterator<Item = Metric> {
        let mut rest = self.0;
        std::iter::from_fn(move || {
            let metric = *Metric::ALL.get(rest.trailing_zeros() as usize)?;
            rest &= rest - 1;
            Some(metric)
        })
    }
}

impl From<Metric> for MetricSet {
    fn from(metric: Metric) -> Self {
        Self(1 << metric as u32)
    }
}

impl<T: Into<Self>> BitOr<T> for MetricSet {
    type Output = Self;

    fn bitor(self, other: T) -> Self {
        Self(self.0 | other.into().0)
    }
}

impl<T: Into<Self>> BitOrAssign<T> for MetricSet {
    fn bitor_assign(&mut self, other: T) {
        *self = *self | other;
    }
}
