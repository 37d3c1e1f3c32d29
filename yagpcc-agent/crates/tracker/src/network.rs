//! What a Greenplum process has sent and received, from readings of counters that the server
//! resets, frees and lets wrap.

use smallvec::SmallVec;
use yagpcc_common::{Interconnect, Packets};
use yagpcc_model::{Metric, MetricSet, Metrics, Quality};

use crate::{capabilities::GreenplumCapabilities, sample::NetworkSample};

/// How many statistics the UDP interconnect keeps. They are in the order of `MetricSet::INTERCONNECT`.
const STATISTICS: usize = 17;
/// How many of them, from the first, have 64 bits.
const WIDE_STATISTICS: usize = 6;

/// A motion layer's counters, in the server's order.
const MOTION: [Metric; 6] = [
    Metric::SentChunks,
    Metric::SentTotalBytes,
    Metric::SentTupleBytes,
    Metric::ReceivedChunks,
    Metric::ReceivedTotalBytes,
    Metric::ReceivedTupleBytes,
];
/// Where the counts of chunks are in [`MOTION`].
const CHUNK_COUNTS: [usize; 2] = [0, 3];
const CHUNK_HEADER_BYTES: u64 = 4;

/// What the probes count from the headers of datagrams, in a server whose own statistics cannot be found.
const FROM_HEADERS: [Metric; 7] = [
    Metric::SndPkt,
    Metric::Retransmits,
    Metric::StatusQueryMsg,
    Metric::RecvAck,
    Metric::RecvPkt,
    Metric::DisorderedPkt,
    Metric::DuplicatedPkt,
];
/// What headers tell only in part, since the receiver does not answer every such packet with a notice.
const PARTLY_FROM_HEADERS: MetricSet = MetricSet::of(&[Metric::DisorderedPkt, Metric::DuplicatedPkt]);

const MAX_LAYERS: usize = 32;

/// Adds a process's later traffic to its earlier. The merge rules are for different processes.
pub fn add_traffic(sum: &mut Metrics, more: &Metrics) {
    let most_connections = sum[Metric::ActiveConnections].max(more[Metric::ActiveConnections]);
    for metric in MetricSet::NETWORK.iter() {
        sum.add(metric, more[metric]);
    }
    sum[Metric::ActiveConnections] = most_connections;
}

/// One plan's motion counters, as last read.
#[derive(Clone, Copy, Debug)]
struct MotionLayer {
    /// The id of the interconnect that it was last read with.
    instance: u32,
    address: u64,
    ccnt: i32,
    motion: [u64; MOTION.len()],
    is_closed: bool,
}

/// Whether the last counts of every interconnect, which only a probe on its teardown sees, are in a sum.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Teardowns {
    AllSeen,
    MayBeMissed,
}

/// One process's motion and interconnect counters, and its traffic during the present statement.
#[derive(Debug)]
#[expect(clippy::struct_excessive_bools, reason = "they are independent facts")]
pub struct NetworkCounters {
    capabilities: GreenplumCapabilities,
    /// The traffic since the last [`Self::restart_sum`].
    sum: Metrics,
    layers: SmallVec<[MotionLayer; 1]>,
    /// The statistics as last read.
    statistics: [u64; STATISTICS],
    /// The counts of datagrams as last read.
    packets: [u32; FROM_HEADERS.len()],
    /// A motion layer has been read for this sum.
    has_layer: bool,
    /// A teardown has been seen for this sum.
    has_teardown: bool,
    /// Some reading was lost or made no sense.
    pub has_gap: bool,
    is_udp: bool,
}

fn wide_word(words: &[u32], index: usize) -> u64 {
    bytemuck::cast([words[2 * index], words[2 * index + 1]])
}

impl NetworkCounters {
    pub fn new(capabilities: GreenplumCapabilities) -> Self {
        Self {
            capabilities,
            sum: Metrics::default(),
            layers: SmallVec::new(),
            statistics: [0; STATISTICS],
            packets: [0; FROM_HEADERS.len()],
            has_layer: false,
            has_teardown: false,
            has_gap: false,
            is_udp: true,
        }
    }

    /// Applies a probe's reading, made while `gp_command_count` was `ccnt`, and returns what is new.
    pub fn on_probe(&mut self, interconnect: &Interconnect, ccnt: i32) -> Metrics {
        let mut increase = Metrics::default();
        self.count_packets(&interconnect.packets, &mut increase);
        self.is_udp = interconnect.is_udp != 0;
        let is_closing = interconnect.is_closing != 0;
        if interconnect.layer != 0 && self.is_plausible(interconnect) {
            self.read_layer(interconnect, ccnt, &mut increase);
        } else {
            self.has_gap |= is_closing;
        }
        if is_closing {
            // The server resets its statistics with each teardown.
            self.statistics = [0; STATISTICS];
            self.has_teardown = true;
        }
        add_traffic(&mut self.sum, &increase);
        increase
    }

    /// Applies a reading from outside, and returns what is new.
    pub fn on_sample(&mut self, sample: &NetworkSample, ccnt: i32) -> Metrics {
        let mut increase = Metrics::default();
        self.count_packets(&sample.packets, &mut increase);
        // The probe fires a moment before the server resets what it has read.
        if let Some(open) = &sample.open
            && !open.iter().any(|interconnect| self.is_closed(interconnect))
        {
            self.close_all_but(open);
            for interconnect in open {
                self.is_udp = interconnect.is_udp != 0;
                self.read_layer(interconnect, ccnt, &mut increase);
            }
        }
        add_traffic(&mut self.sum, &increase);
        increase
    }

    fn is_closed(&self, interconnect: &Interconnect) -> bool {
        self.layers.iter().any(|known| known.is_closed && known.instance == interconnect.instance)
    }

    /// Catches up with teardowns that no probe has reported.
    fn close_all_but(&mut self, open: &[Interconnect]) {
        for layer in &mut self.layers {
            if !layer.is_closed && open.iter().all(|interconnect| interconnect.instance != layer.instance) {
                layer.is_closed = true;
                self.statistics = [0; STATISTICS];
            }
        }
    }

    fn motion(&self, interconnect: &Interconnect) -> [u64; MOTION.len()] {
        let words = &interconnect.motion;
        std::array::from_fn(|index| {
            if self.capabilities.has_wide_motion { wide_word(words, index) } else { words[index].into() }
        })
    }

    fn wrapped(&self, number: u64) -> u64 {
        if self.capabilities.has_wide_motion { number } else { number & u64::from(u32::MAX) }
    }

    /// Whether the bytes are those of the tuples and the chunks' headers. If not, the memory has been freed
    /// or reused.
    fn is_plausible(&self, interconnect: &Interconnect) -> bool {
        self.motion(interconnect).as_chunks().0.iter().all(|&[chunks, bytes, tuples]| {
            self.wrapped(tuples.wrapping_add(chunks.wrapping_mul(CHUNK_HEADER_BYTES))) == bytes
        })
    }

    fn read_layer(&mut self, interconnect: &Interconnect, ccnt: i32, increase: &mut Metrics) {
        let instance = interconnect.instance;
        let address = interconnect.layer;
        let motion = self.motion(interconnect);
        // A plan's init plans each have an interconnect of their own, and share its motion counters.
        // Another plan at the same address has a later count, or, if that was read too early, fewer chunks.
        let has_only_grown =
            |known: &MotionLayer| CHUNK_COUNTS.iter().all(|&index| known.motion[index] <= motion[index]);
        let is_same = |known: &MotionLayer| {
            known.address == address
                && (known.instance == instance || (known.ccnt == ccnt && has_only_grown(known)))
        };
        let before = self
            .layers
            .iter()
            .position(is_same)
            .map_or([0; MOTION.len()], |place| self.layers.remove(place).motion);
        for ((metric, now), before) in MOTION.into_iter().zip(motion).zip(before) {
            // Readings come often enough that a counter wraps at most once between two.
            increase.add(metric, self.wrapped(now.wrapping_sub(before)));
        }
        if self.layers.len() == MAX_LAYERS {
            self.layers.remove(self.layers.iter().position(|known| known.is_closed).unwrap_or(0));
        }
        self.layers.push(MotionLayer {
            instance,
            address,
            ccnt,
            motion,
            is_closed: interconnect.is_closing != 0,
        });
        self.has_layer = true;
        if interconnect.has_statistics != 0 {
            self.read_statistics(&interconnect.statistics, increase);
        }
    }

    fn read_statistics(&mut self, words: &[u32], increase: &mut Metrics) {
        let mut now: [u64; STATISTICS] = std::array::from_fn(|index| {
            if index < WIDE_STATISTICS {
                wide_word(words, index)
            } else {
                words[WIDE_STATISTICS + index].into()
            }
        });
        let connections = std::mem::take(&mut now[WIDE_STATISTICS]);
        // A reset that nobody saw. After a wrap, too, this loses only what came since the last reading.
        let was_reset = now.iter().zip(self.statistics).any(|(&now, before)| now < before);
        for ((metric, now), before) in MetricSet::INTERCONNECT.iter().zip(now).zip(self.statistics) {
            increase.add(metric, if was_reset { now } else { now - before });
        }
        // A reset with another interconnect open makes the server's count go below zero.
        increase[Metric::ActiveConnections] = i32::try_from(connections).map_or(0, |_| connections);
        self.statistics = now;
    }

    fn count_packets(&mut self, packets: &Packets, increase: &mut Metrics) {
        let Packets {
            sent,
            retransmitted,
            status_queries,
            acknowledgements,
            received,
            disordered,
            duplicated,
            ..
        } = *packets;
        let counts =
            [sent, retransmitted, status_queries, acknowledgements, received, disordered, duplicated];
        for ((metric, now), before) in FROM_HEADERS.into_iter().zip(counts).zip(&mut self.packets) {
            // A count from the table can be older than one from the ring.
            if let Ok(more) = u64::try_from(now.wrapping_sub(*before).cast_signed()) {
                increase.add(metric, more);
                *before = now;
            }
        }
    }

    pub const fn has_seen_teardown(&self) -> bool {
        self.has_teardown
    }

    pub const fn has_seen_layer(&self) -> bool {
        self.has_layer
    }

    pub fn copy_sum_to(&self, metrics: &mut Metrics) {
        for metric in MetricSet::NETWORK.iter() {
            metrics[metric] = self.sum[metric];
        }
    }

    /// Marks what the sum lacks.
    pub fn add_marks(&self, teardowns: Teardowns, quality: &mut Quality) {
        let counted =
            if self.capabilities.counts_packets { MetricSet::of(&FROM_HEADERS) } else { MetricSet::NONE };
        if teardowns == Teardowns::MayBeMissed || self.has_gap {
            let marks = if self.has_layer { &mut quality.partial } else { &mut quality.missing };
            *marks |= MetricSet::NETWORK.without(counted);
        }
        if !self.is_udp {
            quality.missing |= MetricSet::INTERCONNECT;
        } else if self.capabilities.counts_packets {
            quality.missing |= MetricSet::INTERCONNECT.without(counted);
            quality.partial |= PARTLY_FROM_HEADERS;
        }
    }

    /// Begins the next statement's sum.
    pub fn restart_sum(&mut self) {
        self.sum.clear(MetricSet::NETWORK);
        self.has_layer = false;
        self.has_teardown = false;
        self.has_gap = false;
    }

    /// Notes that no interconnect is open.
    pub fn forget_layers(&mut self) {
        self.layers.clear();
        self.statistics = [0; STATISTICS];
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::tests::GREENPLUM;

    fn network() -> NetworkCounters {
        NetworkCounters::new(GREENPLUM)
    }

    /// An interconnect that has sent this many chunks of 1,020 bytes, in as many packets.
    fn sent(instance: u32, chunks: u32, is_closing: bool) -> Interconnect {
        let mut interconnect = Interconnect {
            layer: 0x1000,
            instance,
            has_statistics: 1,
            is_udp: 1,
            is_closing: is_closing.into(),
            ..Interconnect::default()
        };
        interconnect.motion[..3].copy_from_slice(&[
            chunks,
            chunks.wrapping_mul(1024),
            chunks.wrapping_mul(1020),
        ]);
        interconnect.statistics[17] = chunks;
        interconnect
    }

    fn sample(network: &mut NetworkCounters, open: Interconnect, ccnt: i32) {
        network.on_sample(&NetworkSample { open: Some(vec![open]), packets: Packets::default() }, ccnt);
    }

    fn sums(network: &NetworkCounters) -> [u64; 3] {
        [Metric::SentChunks, Metric::SentTotalBytes, Metric::SndPkt].map(|metric| network.sum[metric])
    }

    #[test]
    fn bytes_go_on_past_four_gibibytes() {
        let mut network = network();
        for step in 1..10 {
            sample(&mut network, sent(1, step << 20, false), 2);
        }
        network.on_probe(&sent(1, 10 << 20, true), 2);
        assert_eq!(sums(&network), [10 << 20, 10 << 30, 10 << 20]);
    }

    #[test]
    fn a_sample_between_the_probe_and_the_reset_counts_nothing_twice() {
        let mut network = network();
        network.on_probe(&sent(1, 5, true), 2);
        sample(&mut network, sent(1, 5, false), 2);
        assert_eq!(sums(&network), [5, 5 << 10, 5]);
    }

    #[test]
    fn an_init_plan_shares_its_plans_motion_and_the_next_plan_does_not() {
        let mut network = network();
        network.on_probe(&sent(1, 5, true), 2);
        network.on_probe(&sent(2, 7, true), 2);
        assert_eq!(sums(&network), [7, 7 << 10, 12]);
        network.on_probe(&sent(3, 7, true), 3);
        sample(&mut network, sent(4, 9, false), 4);
        sample(&mut network, sent(5, 10, false), 5);
        assert_eq!(sums(&network), [33, 33 << 10, 38]);
    }

    #[test]
    fn counters_that_do_not_add_up_are_left_out_and_marked() {
        let mut network = network();
        let mut freed = sent(1, 5, true);
        let mut quality = Quality::default();
        freed.motion[1] = 0x7f7f_7f7f;
        network.on_probe(&freed, 2);
        network.add_marks(Teardowns::AllSeen, &mut quality);
        assert_eq!((sums(&network), quality.missing), ([0; 3], MetricSet::NETWORK));
    }
}
