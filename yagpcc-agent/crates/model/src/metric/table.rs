//! The one declaration of every metric.

/// Hands the table of metrics to another macro. Merging, sorting, storing, sending and printing all follow from it.
///
/// A row has:
/// 1. the id, by which agents tell each other the metric;
/// 2. the variant of [`Metric`];
/// 3. its [`MetricGroup`], [`Unit`] and [`Merge`] rule;
/// 4. its column in history;
/// 5. its public name, which the API's quality marks and the command line use;
/// 6. its message and field in `GPMetrics`.
///
/// Ids, columns and public names are stored and sent, so they never change. A new row goes at the end.
#[macro_export]
macro_rules! for_each_metric {
    ($consumer:ident) => {
        $consumer! {
            0  Cpu                  Cpu          Nanoseconds Sum "cpu_ns" "runningTimeSeconds" system.running_time_seconds;
            1  UserCpu              Cpu          Nanoseconds Sum "user_cpu_ns" "userTimeSeconds" system.user_time_seconds;
            2  KernelCpu            Cpu          Nanoseconds Sum "kernel_cpu_ns" "kernelTimeSeconds" system.kernel_time_seconds;
            3  Rchar                Io           Bytes       Sum "rchar_bytes" "rchar" system.rchar;
            4  Wchar                Io           Bytes       Sum "wchar_bytes" "wchar" system.wchar;
            5  Syscr                Io           Count       Sum "syscr_count" "syscr" system.syscr;
            6  Syscw                Io           Count       Sum "syscw_count" "syscw" system.syscw;
            7  ReadBytes            Io           Bytes       Sum "read_bytes" "read_bytes" system.read_bytes;
            8  WriteBytes           Io           Bytes       Sum "write_bytes" "write_bytes" system.write_bytes;
            9  CancelledWriteBytes  Io           Bytes       Sum "cancelled_write_bytes" "cancelled_write_bytes" system.cancelled_write_bytes;
            10 Vsize                Memory       Bytes       Max "vsize_bytes" "vsize" system.vsize;
            11 Rss                  Memory       Pages       Max "rss_pages" "rss" system.rss;
            12 VmSize               Memory       Kibibytes   Max "vm_size_kb" "VmSizeKb" system.vm_size_kb;
            13 VmPeak               Memory       Kibibytes   Max "vm_peak_kb" "VmPeakKb" system.vm_peak_kb;
            14 PrivateBytes         Memory       Bytes       Max "private_bytes" "private_bytes" system.private_bytes;
            15 SharedHit            Buffers      Count       Sum "shared_hit_count" "shared_blks_hit" executor.shared_blks_hit;
            16 SharedRead           Buffers      Count       Sum "shared_read_count" "shared_blks_read" executor.shared_blks_read;
            17 SharedDirtied        Buffers      Count       Sum "shared_dirtied_count" "shared_blks_dirtied" executor.shared_blks_dirtied;
            18 SharedWritten        Buffers      Count       Sum "shared_written_count" "shared_blks_written" executor.shared_blks_written;
            19 LocalHit             Buffers      Count       Sum "local_hit_count" "local_blks_hit" executor.local_blks_hit;
            20 LocalRead            Buffers      Count       Sum "local_read_count" "local_blks_read" executor.local_blks_read;
            21 LocalDirtied         Buffers      Count       Sum "local_dirtied_count" "local_blks_dirtied" executor.local_blks_dirtied;
            22 LocalWritten         Buffers      Count       Sum "local_written_count" "local_blks_written" executor.local_blks_written;
            23 TempRead             Buffers      Count       Sum "temp_read_count" "temp_blks_read" executor.temp_blks_read;
            24 TempWritten          Buffers      Count       Sum "temp_written_count" "temp_blks_written" executor.temp_blks_written;
            25 BlockReadTime        Buffers      Nanoseconds Sum "block_read_time_ns" "blk_read_time" executor.blk_read_time;
            26 BlockWriteTime       Buffers      Nanoseconds Sum "block_write_time_ns" "blk_write_time" executor.blk_write_time;
            27 SpillFiles           Spill        Count       Sum "spill_files_count" "spill.fileCount" spill.file_count;
            28 SpillBytes           Spill        Bytes       Sum "spill_bytes" "spill.totalBytes" spill.total_bytes;
            29 Rows                 Statement    Count       Sum "rows_count" "ntuples" executor.ntuples;
            30 Elapsed              Statement    Nanoseconds Sum "elapsed_ns" "total" executor.total;
            31 StartupTime          Statement    Nanoseconds Sum "startup_time_ns" "startup_time" executor.startup_time;
            32 InheritedCalls       Inherited    Count       Sum "inherited_calls_count" "inherited_calls" executor.inherited_calls;
            33 InheritedTime        Inherited    Nanoseconds Sum "inherited_time_ns" "inherited_time" executor.inherited_time;
            34 NodeLoops            PlanNode     Count       Sum "node_loops_count" "nloops" executor.nloops;
            35 NodeTuples           PlanNode     Count       Sum "node_tuples_count" "tuplecount" executor.tuplecount;
            36 NodeFirstTuple       PlanNode     Nanoseconds Sum "node_first_tuple_ns" "firsttuple" executor.firsttuple;
            37 NodeStartup          PlanNode     Nanoseconds Sum "node_startup_ns" "startup" executor.startup;
            38 SentTotalBytes       Motion       Bytes       Sum "sent_total_bytes" "sent.total_bytes" sent.total_bytes;
            39 SentTupleBytes       Motion       Bytes       Sum "sent_tuple_bytes" "sent.tuple_bytes" sent.tuple_bytes;
            40 SentChunks           Motion       Count       Sum "sent_chunks_count" "sent.chunks" sent.chunks;
            41 ReceivedTotalBytes   Motion       Bytes       Sum "received_total_bytes" "received.total_bytes" received.total_bytes;
            42 ReceivedTupleBytes   Motion       Bytes       Sum "received_tuple_bytes" "received.tuple_bytes" received.tuple_bytes;
            43 ReceivedChunks       Motion       Count       Sum "received_chunks_count" "received.chunks" received.chunks;
            44 IcRecvQueueSize      Interconnect Count       Max "ic_recv_queue_size_count" "interconnect.total_recv_queue_size" interconnect.total_recv_queue_size;
            45 RecvQueueSizeSamples Interconnect Count       Sum "recv_queue_size_samples_count" "interconnect.recv_queue_size_counting_time" interconnect.recv_queue_size_counting_time;
            46 IcCapacity           Interconnect Count       Max "ic_capacity_count" "interconnect.total_capacity" interconnect.total_capacity;
            47 CapacitySamples      Interconnect Count       Sum "capacity_samples_count" "interconnect.capacity_counting_time" interconnect.capacity_counting_time;
            48 IcBuffers            Interconnect Count       Min "ic_buffers_count" "interconnect.total_buffers" interconnect.total_buffers;
            49 BufferSamples        Interconnect Count       Sum "buffer_samples_count" "interconnect.buffer_counting_time" interconnect.buffer_counting_time;
            50 ActiveConnections    Interconnect Count       Max "active_connections_count" "interconnect.active_connections_num" interconnect.active_connections_num;
            51 Retransmits          Interconnect Count       Sum "retransmits_count" "interconnect.retransmits" interconnect.retransmits;
            52 StartupCachedPkt     Interconnect Count       Sum "startup_cached_pkt_count" "interconnect.startup_cached_pkt_num" interconnect.startup_cached_pkt_num;
            53 Mismatch             Interconnect Count       Sum "mismatch_count" "interconnect.mismatch_num" interconnect.mismatch_num;
            54 CrcErrors            Interconnect Count       Sum "crc_errors_count" "interconnect.crc_errors" interconnect.crc_errors;
            55 SndPkt               Interconnect Count       Sum "snd_pkt_count" "interconnect.snd_pkt_num" interconnect.snd_pkt_num;
            56 RecvPkt              Interconnect Count       Sum "recv_pkt_count" "interconnect.recv_pkt_num" interconnect.recv_pkt_num;
            57 DisorderedPkt        Interconnect Count       Sum "disordered_pkt_count" "interconnect.disordered_pkt_num" interconnect.disordered_pkt_num;
            58 DuplicatedPkt        Interconnect Count       Sum "duplicated_pkt_count" "interconnect.duplicated_pkt_num" interconnect.duplicated_pkt_num;
            59 RecvAck              Interconnect Count       Sum "recv_ack_count" "interconnect.recv_ack_num" interconnect.recv_ack_num;
            60 StatusQueryMsg       Interconnect Count       Sum "status_query_msg_count" "interconnect.status_query_msg_num" interconnect.status_query_msg_num;
            61 ProcessTime          Times        Nanoseconds Sum "process_time_ns" "times.total" times.total;
            62 CpuWait              Times        Nanoseconds Sum "cpu_wait_ns" "times.cpu_wait" times.cpu_wait;
            63 DiskWait             Waits        Nanoseconds Sum "disk_wait_ns" "times.disk" times.disk;
            64 LockWait             Waits        Nanoseconds Sum "lock_wait_ns" "times.locks" times.locks;
            65 InterconnectWait     Waits        Nanoseconds Sum "interconnect_wait_ns" "times.interconnect" times.interconnect;
            66 ClientWait           Waits        Nanoseconds Sum "client_wait_ns" "times.client" times.client;
            67 MinorFaults          Faults       Count       Sum "minor_faults_count" "minor_faults" system.minor_faults;
            68 MajorFaults          Faults       Count       Sum "major_faults_count" "major_faults" system.major_faults;
            69 WalBytes             Wal          Bytes       Sum "wal_bytes" "wal_bytes" executor.wal_bytes;
            70 WalRecords           Wal          Count       Sum "wal_records_count" "wal_records" executor.wal_records;
        }
    };
}

/// Metrics that are measured together, and so are usually all exact or all marked.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MetricGroup {
    Cpu,
    /// The kernel's I/O counters.
    Io,
    Memory,
    /// The server's `pgBufferUsage`.
    Buffers,
    Spill,
    /// The rows and the times of the statement as a whole.
    Statement,
    /// The statements that ran inside this one.
    Inherited,
    /// The server's instrumentation of the plan's top node.
    PlanNode,
    /// Greenplum's tuples between slices.
    Motion,
    /// Greenplum's packets between slices.
    Interconnect,
    /// How long the processes worked for the statement, and waited for a CPU.
    Times,
    /// What the processes slept for.
    Waits,
    /// The kernel's counts of page faults.
    Faults,
    /// The server's `pgWalUsage`.
    Wal,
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
    ($(
        $id:literal $variant:ident $group:ident $unit:ident $merge:ident
        $column:literal $name:literal $message:ident.$field:ident;
    )*) => {
        /// One figure of a statement's cost. `metric as usize` is its id.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Metric { $($variant = $id),* }

        impl Metric {
            /// Every metric, in the order of their ids.
            pub const ALL: &[Self] = &[$(Self::$variant),*];

            /// Its public name, as in `userTimeSeconds`.
            pub const fn name(self) -> &'static str {
                match self { $(Self::$variant => $name),* }
            }

            /// Its column in history's tables, as in `user_cpu_ns`.
            pub const fn column(self) -> &'static str {
                match self { $(Self::$variant => $column),* }
            }

            pub const fn group(self) -> MetricGroup {
                [$(MetricGroup::$group),*][self as usize]
            }

            pub const fn unit(self) -> Unit {
                [$(Unit::$unit),*][self as usize]
            }

            pub const fn merge(self) -> Merge {
                [$(Merge::$merge),*][self as usize]
            }
        }

        $(const _: () = assert!(Metric::ALL[$id] as usize == $id, "ids count up from 0, with no gap");)*

        /// Merges every metric by its rule. It is spelled out per metric, so that it compiles to straight vector code.
        pub(super) fn merge_all(into: &mut [u64; Metric::COUNT], from: &[u64; Metric::COUNT]) {
            $(into[$id] = Merge::$merge.apply(into[$id], from[$id]);)*
        }
    };
}
for_each_metric!(declare);

impl Metric {
    pub const COUNT: usize = Self::ALL.len();
    pub const LAST: Self = Self::ALL[Self::COUNT - 1];

    /// The metrics that people are shown first, with their short names.
    pub const COMMON: [(&str, Self); 6] = [
        ("time", Self::Elapsed),
        ("cpu", Self::Cpu),
        ("read", Self::Rchar),
        ("written", Self::Wchar),
        ("spill", Self::SpillBytes),
        ("rows", Self::Rows),
    ];

    /// Finds a metric by its short name, its public name or its column, in any case.
    pub fn named(name: &str) -> Option<Self> {
        let long_names =
            Self::ALL.iter().flat_map(|&metric| [(metric.name(), metric), (metric.column(), metric)]);
        let mut names = Self::COMMON.into_iter().chain(long_names);
        let (_, metric) = names.find(|(known, _)| known.eq_ignore_ascii_case(name.trim()))?;
        Some(metric)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn released_metrics_keep_their_ids_names_and_columns() {
        let released = include_str!("released.txt");
        let present = Metric::ALL
            .iter()
            .map(|metric| format!("{} {} {}", *metric as usize, metric.name(), metric.column()));
        let present: Vec<_> = present.take(released.lines().count()).collect();
        assert_eq!(present, released.lines().collect::<Vec<_>>());
    }

    #[test]
    fn every_name_and_column_finds_its_own_metric() {
        for &metric in Metric::ALL {
            assert_eq!(Metric::named(metric.name()), Some(metric));
            assert_eq!(Metric::named(&metric.column().to_uppercase()), Some(metric));
        }
    }
}
