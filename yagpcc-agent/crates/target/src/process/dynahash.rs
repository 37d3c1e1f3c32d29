//! Looks a key up in one of a backend's own hash tables, the `HTAB`s of `dynahash.c`.
//!
//! Their structs are in no header, so no layout has them. The offsets here hold from PostgreSQL 12 to 18
//! and in Greenplum 6 and 7, and a table that does not bear them out yields nothing.

use bytemuck::{Pod, Zeroable};

use super::memory::{Fill, c_string};

/// Where `HASHHDR` may have its [`BucketMasks`]. They follow one list of free entries before
/// PostgreSQL 9.6, and 32 lists since. In a backend's own table, all lists but the first are zeros.
const MASKS_OFFSETS: [u64; 2] = [40, 784];

/// The size of `HASHELEMENT`, which comes before each entry and starts with the link to the next one.
const ELEMENT_HEADER_BYTES: usize = 16;

/// The largest entry that is read.
const MAX_ENTRY_BYTES: usize = 1024;

/// The most entries that are read of one bucket. The server splits buckets so that they average one.
const MAX_CHAIN: usize = 64;

/// Where `HTAB` has its memory context.
pub const CONTEXT_OFFSET: u32 = 48;

/// The start of `HTAB`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Control {
    /// The address of the `HASHHDR`.
    header: u64,
    /// The address of an array of pointers to segments, each of which is an array of buckets.
    directory: u64,
    functions_and_context: [u64; 5],
    /// The address of the table's name.
    name: u64,
    flags: u64,
    key_size: u64,
    buckets_per_segment: u64,
}

/// The part of `HASHHDR` that maps a hash to a bucket.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct BucketMasks {
    max_bucket: u32,
    high_mask: u32,
    low_mask: u32,
    padding: u32,
    key_size: u64,
}

impl BucketMasks {
    /// Whether these are the masks of a table with keys of that size, and not some other bytes.
    fn are_plausible(self, key_size: u64) -> bool {
        let low_buckets = u64::from(self.low_mask) + 1;
        self.key_size == key_size
            && low_buckets.is_power_of_two()
            && u64::from(self.high_mask) + 1 == 2 * low_buckets
            && (self.low_mask..=self.high_mask).contains(&self.max_bucket)
    }

    /// The number of a hash's bucket. One that has not been split off yet is still part of the lower half.
    const fn bucket_of(self, hash: u32) -> u32 {
        if hash & self.high_mask <= self.max_bucket { hash & self.high_mask } else { hash & self.low_mask }
    }
}

/// How a table hashes and compares its keys.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum KeyKind {
    /// Up to their terminator.
    String,
    /// In their whole size.
    Bytes,
}

fn value<T: Pod>(memory: Fill, address: u64) -> Option<T> {
    let mut value = T::zeroed();
    memory(address, bytemuck::bytes_of_mut(&mut value)).then_some(value)
}

/// What a table must look like.
#[derive(Clone, Copy, Debug)]
pub struct TableShape {
    /// The name that the server gave it.
    pub name: &'static str,
    pub key_kind: KeyKind,
    /// The size of the key with which each entry starts, any terminator included.
    pub key_size: usize,
    /// How much of an entry is read.
    pub entry_size: usize,
}

/// The bucket in which a table has the entry for one key, if it has any.
pub struct Bucket<'a> {
    memory: Fill<'a>,
    shape: TableShape,
    key: &'a [u8],
    /// The address of the pointer to the bucket's first element.
    head: u64,
}

impl<'a> Bucket<'a> {
    /// Finds the key's bucket in the `HTAB` at `table`. A long key is cut, as the server cuts it.
    pub fn of(memory: Fill<'a>, table: u64, shape: TableShape, key: &'a [u8]) -> Option<Self> {
        let control: Control = value(memory, table)?;
        if control.key_size != shape.key_size as u64 || shape.entry_size > MAX_ENTRY_BYTES {
            return None;
        }
        let mut name = vec![0; shape.name.len() + 1];
        if !memory(control.name, &mut name) || c_string(&name) != shape.name.as_bytes() {
            return None;
        }
        let masks = MASKS_OFFSETS
            .into_iter()
            .filter_map(|offset| value::<BucketMasks>(memory, control.header.checked_add(offset)?))
            .find(|masks| masks.are_plausible(control.key_size))?;

        let terminator = usize::from(shape.key_kind == KeyKind::String);
        let key = &key[..key.len().min(shape.key_size.checked_sub(terminator)?)];
        let bucket = u64::from(masks.bucket_of(lookup3(key)?));
        let segment_number = bucket.checked_div(control.buckets_per_segment)?;
        let segment: u64 = value(memory, control.directory.checked_add(8 * segment_number)?)?;
        let head = segment.checked_add(8 * (bucket % control.buckets_per_segment))?;
        Some(Self { memory, shape, key, head })
    }

    /// Reads the key's entry as it is now.
    pub fn entry(&self) -> Option<Vec<u8>> {
        let mut element = vec![0; ELEMENT_HEADER_BYTES + self.shape.entry_size];
        let mut address = value(self.memory, self.head)?;
        for _ in 0..MAX_CHAIN {
            if address == 0 || !(self.memory)(address, &mut element) {
                break;
            }
            let (header, entry) = element.split_at(ELEMENT_HEADER_BYTES);
            let stored = entry.get(..self.shape.key_size)?;
            let stored = if self.shape.key_kind == KeyKind::String { c_string(stored) } else { stored };
            if stored == self.key {
                return Some(entry.to_vec());
            }
            address = u64::from_ne_bytes(*header.first_chunk()?);
        }
        None
    }
}

/// The hash that a little-endian server gives a string or an OID; `None` for one of 4 GiB.
///
/// It is Bob Jenkins's lookup3, but for its starting value and the place of the last bytes.
pub fn lookup3(key: &[u8]) -> Option<u32> {
    const START: u32 = 0x9e37_79b9 + 3_923_095;
    const BLOCK_ROTATIONS: [u32; 6] = [4, 6, 8, 16, 19, 4];
    const FINAL_ROTATIONS: [u32; 7] = [14, 11, 25, 16, 4, 14, 24];

    fn add(state: &mut [u32; 3], block: &[u8; 12]) {
        for (word, bytes) in state.iter_mut().zip(block.as_chunks().0) {
            *word = word.wrapping_add(u32::from_le_bytes(*bytes));
        }
    }

    let mut state = [START.wrapping_add(key.len().try_into().ok()?); 3];
    let (blocks, rest) = key.as_chunks();
    for block in blocks {
        add(&mut state, block);
        // Each step changes the first word, and then moves it to the end.
        for bits in BLOCK_ROTATIONS {
            let [first, second, third] = state;
            state = [second, third.wrapping_add(second), first.wrapping_sub(third) ^ third.rotate_left(bits)];
        }
    }

    // The last block is padded with zeros, and leaves out its ninth byte.
    let mut last = [0; 12];
    for (index, &byte) in rest.iter().enumerate() {
        last[index + usize::from(index >= 8)] = byte;
    }
    add(&mut state, &last);
    // Each step changes the third word, and then moves it to the middle.
    for bits in FINAL_ROTATIONS {
        let [first, second, third] = state;
        state = [second, (third ^ second).wrapping_sub(second.rotate_left(bits)), first];
    }
    Some(state[1])
}

#[cfg(test)]
mod tests {
    use yagpcc_common::Memory;

    use super::*;
    use crate::ProcessMemory;

    const SHAPE: TableShape =
        TableShape { name: "Table", key_kind: KeyKind::String, key_size: 8, entry_size: 16 };

    /// Looks a key up in a table in this process, after `damage` has had its way with it. The table has
    /// one bucket, whose one element has the key "only" and links to itself.
    fn look_up(key: &[u8], damage: fn(&mut Control, &mut BucketMasks)) -> Option<Vec<u8>> {
        fn address<T>(value: &T) -> u64 {
            std::ptr::from_ref(std::hint::black_box(value)) as u64
        }
        let mut element = [0, 0, u64::from_ne_bytes(*b"only\0\0\0\0"), u64::from_ne_bytes(*b"contents")];
        element[0] = address(&element);
        let segment = [address(&element)];
        let directory = [address(&segment)];
        let mut masks = BucketMasks { high_mask: 1, key_size: 8, ..Zeroable::zeroed() };
        let mut control = Control {
            header: address(&masks) - MASKS_OFFSETS[0],
            directory: address(&directory),
            name: address(b"Table\0"),
            key_size: 8,
            buckets_per_segment: 256,
            ..Zeroable::zeroed()
        };
        damage(&mut control, &mut masks);
        let memory = ProcessMemory(std::process::id().cast_signed());
        Bucket::of(&|address, into| memory.fill(address, into), address(&control), SHAPE, key)?.entry()
    }

    #[test]
    fn a_chain_without_an_end_is_given_up() {
        assert_eq!(look_up(b"only", |_, _| {}).unwrap(), b"only\0\0\0\0contents");
        assert_eq!(look_up(b"other", |_, _| {}), None);
    }

    #[test]
    fn another_table_or_a_damaged_one_yields_nothing() {
        let damages: [fn(&mut Control, &mut BucketMasks); 8] = [
            |control, _| control.name = c"Tables".as_ptr() as u64,
            |control, _| control.name = c"Cable".as_ptr() as u64,
            |control, _| control.key_size = 4,
            |control, _| control.buckets_per_segment = 0,
            |control, _| control.header = u64::MAX,
            |control, _| control.directory = u64::MAX,
            |_, masks| masks.low_mask = u32::MAX,
            |_, masks| masks.max_bucket = 2,
        ];
        for (index, damage) in damages.into_iter().enumerate() {
            assert_eq!(look_up(b"only", damage), None, "{index}");
        }
    }
}
