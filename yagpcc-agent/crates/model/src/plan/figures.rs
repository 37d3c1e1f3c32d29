//! What one process has been found to have done at each node of its plan, and the bytes in which that travels.
//!
//! A *chunk* has one process's figures. It is varints: the command count, the segment's index + 1, and the length of the
//! rest. The rest has for each node its id + 1, a word with a bit for each [`Figure`] that it has, and those figures.

use std::ops::Index;

use prost::encoding::encode_varint;

use crate::{Wait, take_varint};

/// The most bytes that are kept for one statement. Past that, only those of its latest plan are.
const MAX_BYTES: usize = 4 << 20;

/// The id under which a process has what it did in none of the nodes, such as sending rows to the client.
pub const OUTSIDE_NODES: i32 = -1;

/// A count that the server keeps as floating point, or that has been worked out as such.
#[expect(clippy::cast_possible_truncation, clippy::cast_sign_loss, reason = "the cast saturates")]
pub const fn whole(count: f64) -> u64 {
    count as u64
}

/// One thing that is known of a node. Agents send these by their numbers and history stores them so, and new ones
/// go at the end. Times are in nanoseconds and sizes in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Figure {
    /// The bits of its [`NodeMark`]s.
    Marks,
    Cpu,
    /// The rows that it has returned or written, in all its loops.
    Rows,
    /// How many loops those rows are of.
    Loops,
    /// How far it has got, in the unit of [`Self::Total`].
    Done,
    Total,
    /// How much longer it will take at the pace that it has had.
    Remaining,
    /// The rows that a scan has read, before its filter.
    RowsRead,
    /// The size of all that a scan has to read.
    Size,
    TableRows,
    TableBytes,
    IndexRows,
    IndexBytes,
    /// A hash table's batches, a sort's runs, or a scan's partitions.
    Parts,
    PartsDone,
    Memory,
    /// The memory beyond which it spills.
    MemoryLimit,
    /// The memory that would have held what it has taken in so far.
    MemoryWanted,
    SpillBytes,
    /// What a motion has received.
    MotionBytes,
    DiskWait,
    LockWait,
    InterconnectWait,
    ClientWait,
    OtherWait,
    /// The part of [`Self::Cpu`] that is an estimate of what came before the first sample.
    EarlyCpu,
}

impl Figure {
    pub const COUNT: usize = Self::EarlyCpu as usize + 1;

    pub const fn of_wait(wait: Wait) -> Self {
        match wait {
            Wait::Disk => Self::DiskWait,
            Wait::Lock => Self::LockWait,
            Wait::Interconnect => Self::InterconnectWait,
            Wait::Client => Self::ClientWait,
            Wait::Other => Self::OtherWait,
        }
    }
}

/// A fact about a node in one process. Its number is its bit in [`Figure::Marks`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NodeMark {
    /// A reading has found that it has no more to do.
    Finished,
    /// Its process has ended its part since the last reading.
    Ended,
    /// The latest sample found the process in it.
    Current,
    /// Its rows are worked out from its position, and not counted.
    RowsEstimated,
    /// Its counts of rows, loops and reads lack what came before the first reading.
    CountsPartial,
    /// It is a motion, and the process sends its rows.
    Sends,
    /// What it has read is a share of what its whole slice has.
    ReadsEstimated,
}

/// One node's figures in one process. A figure that is not known is absent, which is not the same as 0.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct NodeFigures {
    present: u32,
    values: [u64; Figure::COUNT],
}

impl Index<Figure> for NodeFigures {
    type Output = u64;

    /// The figure, or 0 if it is absent.
    fn index(&self, figure: Figure) -> &u64 {
        &self.values[figure as usize]
    }
}

impl NodeFigures {
    pub fn get(&self, figure: Figure) -> Option<u64> {
        (self.present >> figure as usize & 1 != 0).then_some(self[figure])
    }

    pub const fn set(&mut self, figure: Figure, value: u64) {
        self.present |= 1 << figure as usize;
        self.values[figure as usize] = value;
    }

    pub fn add(&mut self, figure: Figure, value: u64) {
        self.set(figure, self[figure].saturating_add(value));
    }

    /// Sets the rows that it has returned in one loop.
    pub const fn set_rows(&mut self, rows: u64) {
        self.set(Figure::Rows, rows);
        self.set(Figure::Loops, 1);
    }

    pub fn forget_rows(&mut self) {
        for figure in [Figure::Rows, Figure::Loops] {
            self.present &= !(1 << figure as usize);
            self.values[figure as usize] = 0;
        }
    }

    pub fn set_position(&mut self, done: u64, total: u64) {
        self.set(Figure::Done, done.min(total));
        self.set(Figure::Total, total);
    }

    /// The part of its work that is done, from 0 to 1.
    pub fn fraction(&self) -> Option<f64> {
        let total = self.get(Figure::Total).filter(|&total| total != 0)?;
        Some((self[Figure::Done] as f64 / total as f64).min(1.0))
    }

    pub fn mark(&mut self, mark: NodeMark) {
        self.set(Figure::Marks, self[Figure::Marks] | 1 << mark as u8);
    }

    pub fn unmark(&mut self, mark: NodeMark) {
        self.set(Figure::Marks, self[Figure::Marks] & !(1 << mark as u8));
    }

    pub fn has(&self, mark: NodeMark) -> bool {
        self[Figure::Marks] >> mark as u8 & 1 != 0
    }

    pub const fn is_empty(&self) -> bool {
        self.present == 0
    }

    fn places(&self) -> impl Iterator<Item = usize> + use<> {
        let present = self.present;
        (0..Figure::COUNT).filter(move |place| present >> place & 1 != 0)
    }

    /// Combines each figure that `other` has with this one's by `rule`. The marks of both are kept.
    pub fn combine(&mut self, other: &Self, rule: impl Fn(u64, u64) -> u64) {
        let marks = self[Figure::Marks] | other[Figure::Marks];
        for place in other.places() {
            self.values[place] = rule(self.values[place], other.values[place]);
        }
        self.values[Figure::Marks as usize] = marks;
        self.present |= other.present;
    }

    fn pack(&self, into: &mut Vec<u8>) {
        encode_varint(self.present.into(), into);
        for place in self.places() {
            encode_varint(self.values[place], into);
        }
    }

    /// Reads the figures at the start of `bytes`. Those that a newer agent has added are passed over.
    fn unpack(bytes: &mut &[u8]) -> Option<Self> {
        let mut figures = Self::default();
        let mut left = take_varint(bytes)?;
        while left != 0 {
            let place = left.trailing_zeros() as usize;
            left &= left - 1;
            let value = take_varint(bytes)?;
            if let Some(slot) = figures.values.get_mut(place) {
                *slot = value;
                figures.present |= 1 << place;
            }
        }
        Some(figures)
    }
}

/// One process's figures for one plan.
#[derive(Clone, Copy)]
pub struct Chunk<'a> {
    /// The command count that the plan was dispatched with, or 0 for a backend's own and its workers'.
    pub ccnt: i32,
    /// The segment's index, or -1 on the coordinator and on PostgreSQL.
    pub segment: i32,
    bytes: &'a [u8],
}

impl<'a> Chunk<'a> {
    /// Each node's id and figures. They end at any that is malformed.
    pub fn nodes(self) -> impl Iterator<Item = (i32, NodeFigures)> + use<'a> {
        let mut rest = self.bytes;
        std::iter::from_fn(move || {
            let id = i32::try_from(take_varint(&mut rest)?).ok()? - 1;
            Some((id, NodeFigures::unpack(&mut rest)?))
        })
    }
}

/// The figures of any number of processes, as chunks. They may have come from another host, and hold anything.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct NodeReadings(pub Vec<u8>);

impl NodeReadings {
    /// The figures of one process, given with their nodes' ids.
    pub fn of(ccnt: i32, segment: i32, nodes: impl IntoIterator<Item = (i32, NodeFigures)>) -> Self {
        let mut bytes = Vec::new();
        for (id, figures) in nodes {
            let Ok(number) = u64::try_from(i64::from(id) + 1) else { continue };
            encode_varint(number, &mut bytes);
            figures.pack(&mut bytes);
        }
        let mut readings = Self::default();
        readings.push(Chunk { ccnt, segment, bytes: &bytes });
        readings
    }

    pub fn push(&mut self, chunk: Chunk) {
        if self.0.len() + chunk.bytes.len() > MAX_BYTES {
            let latest = Self(std::mem::take(&mut self.0));
            latest.chunks().filter(|kept| kept.ccnt == chunk.ccnt).for_each(|kept| self.push(kept));
        }
        if self.0.len() + chunk.bytes.len() > MAX_BYTES {
            return;
        }
        for number in [chunk.ccnt, chunk.segment.saturating_add(1)] {
            encode_varint(number.try_into().unwrap_or(0), &mut self.0);
        }
        encode_varint(chunk.bytes.len() as u64, &mut self.0);
        self.0.extend_from_slice(chunk.bytes);
    }

    #[inline]
    pub fn add(&mut self, other: &Self) {
        if !other.is_empty() {
            other.chunks().for_each(|chunk| self.push(chunk));
        }
    }

    pub fn chunks(&self) -> impl Iterator<Item = Chunk<'_>> + Clone {
        let mut rest = &self.0[..];
        std::iter::from_fn(move || {
            let ccnt = i32::try_from(take_varint(&mut rest)?).ok()?;
            let segment = i32::try_from(take_varint(&mut rest)?).ok()? - 1;
            let length = usize::try_from(take_varint(&mut rest)?).ok()?;
            Some(Chunk { ccnt, segment, bytes: rest.split_off(..length)? })
        })
    }

    /// The same figures after `change` has been made to those of each node.
    #[must_use]
    pub fn changed(&self, change: impl Fn(&mut NodeFigures)) -> Self {
        let mut all = Self::default();
        for chunk in self.chunks() {
            let nodes = chunk.nodes().map(|(id, mut figures)| {
                change(&mut figures);
                (id, figures)
            });
            all.add(&Self::of(chunk.ccnt, chunk.segment, nodes));
        }
        all
    }

    /// The same figures, of processes that have since ended their part.
    #[must_use]
    pub fn ended(&self) -> Self {
        self.changed(|figures| figures.mark(NodeMark::Ended))
    }

    pub const fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub const fn bytes(&self) -> usize {
        self.0.len()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn stored_bytes_keep_their_meaning_and_unknown_figures_are_passed_over() {
        // Node 3 has 0 rows, a wait, and the figure with the number 28. Node 4 has CPU time.
        let readings = NodeReadings(vec![7, 2, 12, 4, 0x84, 0x80, 0x80, 0x88, 1, 0, 9, 99, 5, 2, 6]);
        let chunk = readings.chunks().next().unwrap();
        let shown = |(id, figures): (i32, NodeFigures)| {
            (id, [Figure::Rows, Figure::OtherWait, Figure::Cpu].map(|figure| figures.get(figure)))
        };
        assert_eq!((chunk.ccnt, chunk.segment), (7, 1));
        assert_eq!(
            chunk.nodes().map(shown).collect::<Vec<_>>(),
            [(3, [Some(0), Some(9), None]), (4, [None, None, Some(6)])]
        );
    }

    #[test]
    fn a_loop_of_long_steps_keeps_its_latest_within_the_limit() {
        let mut figures = NodeFigures::default();
        figures.set(Figure::Cpu, u64::MAX);
        let mut all = NodeReadings::default();
        for ccnt in 1..=500 {
            all.add(&NodeReadings::of(ccnt, 0, (0..1000).map(|id| (id, figures))));
        }
        assert!(all.bytes() <= MAX_BYTES + 32 && all.chunks().any(|chunk| chunk.ccnt == 500));
    }
}
