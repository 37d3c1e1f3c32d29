//! What a Greenplum process has sent and received, from readings of counters that the server
//! resets, frees and lets wrap.

use smallvec::SmallVec;
use yagpcc_common::{Interconnect, Packets};
use yagpcc_model::{Metric, MetricSet, Metrics, Quality};

use crate::{GreenplumTraits, Network};

/// In the server's order. The first six have 64 bits.
const STATISTICS: usize = 17;
const WIDE_STATISTICS: usize = 6;

const MOTION: [Metric; 6] = [
    Metric::SentChunks,
    Metric::SentTotalBytes,
    Metric::SentTupleBytes,
    Metric::ReceivedChunks,
    Metric::ReceivedTotalBytes,
    Metric::ReceivedTupleBytes,
];
const CHUNK_HEADER_BYTES: u64 = 4;

/// What headers tell exactly, and what they tell only in part: the receiver does not answer every
/// such packet with a notice.
const FROM_HEADERS: [Metric; 7] = [
    Metric::SndPkt,
    Metric::Retransmits,
    Metric::StatusQueryMsg,
    Metric::RecvAck,
    Metric::RecvPkt,
    Metric::DisorderedPkt,
    Metric::DuplicatedPkt,
];
const PARTLY_FROM_HEADERS: MetricSet = MetricSet::of(&[Metric::DisorderedPkt, Metric::DuplicatedPkt]);

const MAX_LAYERS: usize = 32;

/// Adds a process's later traffic to its earlier. The merge rules are for different processes.
pub fn accumulate(sum: &mut Metrics, more: &Metrics) {
    let most_connections = sum[Metric::ActiveConnections].max(more[Metric::ActiveConnections]);
    MetricSet::NETWORK.iter().for_each(|metric| sum.add(metric, more[metric]));
    sum[Metric::ActiveConnections] = most_connections;
}

/// One plan's motion counters, as last read.
#[derive(Clone, Copy, Debug)]
struct Layer {
    instance: u32,
    address: u64,
    ccnt: i32,
    motion: [u64; MOTION.len()],
    is_closed: bool,
}

#[derive(Debug)]
#[expect(clippy::struct_excessive_bools, reason = "they are independent facts")]
pub struct Traffic {
    traits: GreenplumTraits,
    /// Since the last [`Self::restart`].
    sum: Metrics,
    layers: SmallVec<[Layer; 1]>,
    statistics: [u64; STATISTICS],
    packets: [u32; FROM_HEADERS.len()],
    has_layer: bool,
    has_closed: bool,
    /// Some reading was lost or made no sense.
    pub has_gap: bool,
    is_udp: bool,
}

fn wide(words: &[u32], index: usize) -> u64 {
    bytemuck::cast([words[2 * index], words[2 * index + 1]])
}

impl Traffic {
    pub fn new(traits: GreenplumTraits) -> Self {
        Self {
            traits,
            sum: Metrics::default(),
            layers: SmallVec::new(),
            statistics: [0; STATISTICS],
            packets: [0; FROM_HEADERS.len()],
            has_layer: false,
            has_closed: false,
            has_gap: false,
            is_udp: true,
        }
    }

    /// Takes in a probe's reading, made while `gp_command_count` was `ccnt`, and returns what is new.
    pub fn record(&mut self, interconnect: &Interconnect, ccnt: i32) -> Metrics {
        let mut new = Metrics::default();
        self.count_packets(&interconnect.packets, &mut new);
        self.is_udp = interconnect.is_udp != 0;
        let is_closing = interconnect.is_closing != 0;
        if interconnect.layer != 0 && self.adds_up(interconnect) {
            self.read(interconnect, ccnt, &mut new);
        } else {
            self.has_gap |= is_closing;
        }
        if is_closing {
            (self.statistics, self.has_closed) = ([0; STATISTICS], true);
        }
        accumulate(&mut self.sum, &new);
        new
    }

    /// The same for a reading from outside.
    pub fn sample(&mut self, network: &Network, ccnt: i32) -> Metrics {
        let mut new = Metrics::default();
        self.count_packets(&network.packets, &mut new);
        // The probe fires a moment before the server resets what it has read.
        let is_closed = |it: &Interconnect| {
            self.layers.iter().any(|known| known.is_closed && known.instance == it.instance)
        };
        if let Some(open) = network.open.as_ref().filter(|open| !open.iter().any(is_closed)) {
            for layer in self.layers.iter_mut().filter(|known| !known.is_closed) {
                if open.iter().all(|it| it.instance != layer.instance) {
                    (layer.is_closed, self.statistics) = (true, [0; STATISTICS]);
                }
            }
            for interconnect in open {
                self.is_udp = interconnect.is_udp != 0;
                self.read(interconnect, ccnt, &mut new);
            }
        }
        accumulate(&mut self.sum, &new);
        new
    }

    fn motion(&self, interconnect: &Interconnect) -> [u64; MOTION.len()] {
        let words = &interconnect.motion;
        std::array::from_fn(|index| {
            if self.traits.has_wide_motion { wide(words, index) } else { words[index].into() }
        })
    }

    fn wrapped(&self, number: u64) -> u64 {
        if self.traits.has_wide_motion { number } else { number & u64::from(u32::MAX) }
    }

    /// Bytes are the tuples' and the chunks' headers, unless the memory is not what it should be.
    fn adds_up(&self, interconnect: &Interconnect) -> bool {
        self.motion(interconnect).as_chunks().0.iter().all(|&[chunks, bytes, tuples]| {
            self.wrapped(tuples.wrapping_add(chunks.wrapping_mul(CHUNK_HEADER_BYTES))) == bytes
        })
    }

    fn read(&mut self, interconnect: &Interconnect, ccnt: i32, new: &mut Metrics) {
        let (instance, address, motion) =
            (interconnect.instance, interconnect.layer, self.motion(interconnect));
        // A plan's init plans each have an interconnect of their own, and share its motion counters.
        // Another plan at the same address has a later count, or, if that was read too early, fewer chunks.
        let has_only_grown = |known: &Layer| known.motion[0] <= motion[0] && known.motion[3] <= motion[3];
        let is_same = |known: &Layer| {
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
            new.add(metric, self.wrapped(now.wrapping_sub(before)));
        }
        if self.layers.len() == MAX_LAYERS {
            self.layers.remove(self.layers.iter().position(|known| known.is_closed).unwrap_or(0));
        }
        self.layers.push(Layer { instance, address, ccnt, motion, is_closed: interconnect.is_closing != 0 });
        self.has_layer = true;
        if interconnect.has_statistics != 0 {
            self.read_statistics(&interconnect.statistics, new);
        }
    }

    fn read_statistics(&mut self, words: &[u32], new: &mut Metrics) {
        let mut now: [u64; STATISTICS] = std::array::from_fn(|index| {
            if index < WIDE_STATISTICS { wide(words, index) } else { words[WIDE_STATISTICS + index].into() }
        });
        let connections = std::mem::take(&mut now[WIDE_STATISTICS]);
        // A reset that nobody saw. After a wrap, too, this loses only what came since the last reading.
        let was_reset = now.iter().zip(self.statistics).any(|(&now, before)| now < before);
        for ((metric, now), before) in MetricSet::INTERCONNECT.iter().zip(now).zip(self.statistics) {
            new.add(metric, if was_reset { now } else { now - before });
        }
        // A reset with another interconnect open makes the server's count go below zero.
        new[Metric::ActiveConnections] = i32::try_from(connections).map_or(0, |_| connections);
        self.statistics = now;
    }

    fn count_packets(&mut self, packets: &Packets, new: &mut Metrics) {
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
                new.add(metric, more);
                *before = now;
            }
        }
    }

    /// For an executor's finished message. `is_hooked` says that teardowns are being reported now,
    /// which they may not have been when the one of a known interconnect came.
    pub const fn is_whole(&self, is_hooked: bool) -> bool {
        self.has_closed || (is_hooked && !self.has_layer)
    }

    /// Puts the sum in `metrics`. `is_whole` says that no teardown can have gone unseen.
    pub fn report(&self, is_whole: bool, metrics: &mut Metrics, quality: &mut Quality) {
        MetricSet::NETWORK.iter().for_each(|metric| metrics[metric] = self.sum[metric]);
        self.judge(is_whole, quality);
    }

    pub fn judge(&self, is_whole: bool, quality: &mut Quality) {
        let counted = if self.traits.counts_packets { MetricSet::of(&FROM_HEADERS) } else { MetricSet::NONE };
        if !is_whole || self.has_gap {
            let marks = if self.has_layer { &mut quality.partial } else { &mut quality.missing };
            *marks |= MetricSet::NETWORK.without(counted);
        }
        if !self.is_udp {
            quality.missing |= MetricSet::INTERCONNECT;
        } else if self.traits.counts_packets {
            quality.missing |= MetricSet::INTERCONNECT.without(counted);
            quality.partial |= PARTLY_FROM_HEADERS;
        }
    }

    /// Begins the next statement's sum.
    pub fn restart(&mut self) {
        self.sum.clear(MetricSet::NETWORK);
        (self.has_layer, self.has_closed, self.has_gap) = (false, false, false);
    }

    /// Takes in that no interconnect is open.
    pub fn forget_layers(&mut self) {
        self.layers.clear();
        self.statistics = [0; STATISTICS];
    }
}

#[cfg(test)]
mod tests {
    use yagpcc_model::SegmentKey;

    use super::*;

    fn traffic() -> Traffic {
        Traffic::new(GreenplumTraits {
            segment: SegmentKey::COORDINATOR,
            has_wide_motion: false,
            counts_packets: false,
        })
    }

    /// One that has sent this many chunks of 1,020 bytes, in as many packets.
    fn sent(instance: u32, chunks: u32, is_closing: bool) -> Interconnect {
        let mut it = Interconnect {
            layer: 0x1000,
            instance,
            has_statistics: 1,
            is_udp: 1,
            is_closing: is_closing.into(),
            ..Interconnect::default()
        };
        it.motion[..3].copy_from_slice(&[chunks, chunks.wrapping_mul(1024), chunks.wrapping_mul(1020)]);
        it.statistics[17] = chunks;
        it
    }

    fn sample(traffic: &mut Traffic, open: Interconnect, ccnt: i32) {
        traffic.sample(&Network { open: Some(vec![open]), packets: Packets::default() }, ccnt);
    }

    fn sums(traffic: &Traffic) -> [u64; 3] {
        [Metric::SentChunks, Metric::SentTotalBytes, Metric::SndPkt].map(|metric| traffic.sum[metric])
    }

    #[test]
    fn bytes_go_on_past_four_gibibytes() {
        let mut traffic = traffic();
        (1..10).for_each(|step| sample(&mut traffic, sent(1, step << 20, false), 2));
        traffic.record(&sent(1, 10 << 20, true), 2);
        assert_eq!(sums(&traffic), [10 << 20, 10 << 30, 10 << 20]);
    }

    #[test]
    fn a_sample_between_the_probe_and_the_reset_counts_nothing_twice() {
        let mut traffic = traffic();
        traffic.record(&sent(1, 5, true), 2);
        sample(&mut traffic, sent(1, 5, false), 2);
        assert_eq!(sums(&traffic), [5, 5 << 10, 5]);
    }

    #[test]
    fn an_init_plan_shares_its_plans_motion_and_the_next_plan_does_not() {
        let mut traffic = traffic();
        traffic.record(&sent(1, 5, true), 2);
        traffic.record(&sent(2, 7, true), 2);
        assert_eq!(sums(&traffic), [7, 7 << 10, 12]);
        traffic.record(&sent(3, 7, true), 3);
        sample(&mut traffic, sent(4, 9, false), 4);
        sample(&mut traffic, sent(5, 10, false), 5);
        assert_eq!(sums(&traffic), [33, 33 << 10, 38]);
    }

    #[test]
    fn counters_that_do_not_add_up_are_left_out_and_marked() {
        let (mut traffic, mut freed, mut quality) = (traffic(), sent(1, 5, true), Quality::default());
        freed.motion[1] = 0x7f7f_7f7f;
        traffic.record(&freed, 2);
        traffic.judge(true, &mut quality);
        assert_eq!((sums(&traffic), quality.missing), ([0; 3], MetricSet::NETWORK));
    }
}
