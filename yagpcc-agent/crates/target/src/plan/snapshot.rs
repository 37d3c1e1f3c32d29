//! A process's memory as one pass sees it: pages are copied whole and kept, and the pass has a budget.

use std::cell::{Cell, RefCell};

use bytemuck::Pod;
use foldhash::HashMap;
use yagpcc_model::sql::{Encoding, TextEnding};

use crate::{layout::Layout, process::Fill};

const PAGE: u64 = size_of::<[u64; 512]>() as u64;
/// The most pages that a pass holds. When it has that many, it starts afresh.
const MAX_KEPT_PAGES: usize = 1024;
/// The most pages that a pass copies. With [`MAX_READS`], it keeps a pass to some tenths of a second,
/// whatever the memory holds. A scan of 10,000 partitions fits in both.
const MAX_COPIES: u32 = 100_000;
/// The most reads that a pass makes, of new pages or of copied ones.
const MAX_READS: u32 = 1_000_000;
/// The most items that are read of a list or an array.
pub const MAX_LIST_LENGTH: usize = 1 << 15;
/// The most that is read of a name: twice the server's longest identifier, which leaves room for what
/// stands before one in a label.
const MAX_NAME_BYTES: usize = 128;

type MemoryPage = Box<[u64; 512]>;
/// The pointers in a `List`, each of which is `None` if it cannot be read.
pub type ListItems<'a> = Box<dyn Iterator<Item = Option<u64>> + 'a>;

/// The pages that one pass has copied. Its methods name fields as the layout does, such as `Plan.plan_rows`.
pub struct MemorySnapshot<'a> {
    /// The process's memory as it is now.
    memory: Fill<'a>,
    pub layout: &'a Layout,
    pub encoding: Encoding,
    /// Each page that has been asked for, by its address; `None` if it could not be read.
    pages: RefCell<HashMap<u64, Option<MemoryPage>>>,
    reads: Cell<u32>,
    copies: Cell<u32>,
}

impl<'a> MemorySnapshot<'a> {
    pub fn new(memory: Fill<'a>, layout: &'a Layout, encoding: Encoding) -> Self {
        Self {
            memory,
            layout,
            encoding,
            pages: RefCell::default(),
            reads: Cell::new(0),
            copies: Cell::new(0),
        }
    }

    /// Whether the pass has used up its budget. Every read then fails, and would pass for something that is absent.
    pub fn is_over_budget(&self) -> bool {
        self.reads.get() > MAX_READS || self.copies.get() > MAX_COPIES
    }

    /// Gives `look` the bytes from `address` to the end of its page.
    fn with_page<T>(&self, address: u64, look: impl FnOnce(&[u8]) -> Option<T>) -> Option<T> {
        let mut pages = self.pages.borrow_mut();
        if pages.len() > MAX_KEPT_PAGES {
            pages.clear();
        }
        self.reads.set(self.reads.get().saturating_add(1));
        let start = address / PAGE * PAGE;
        if self.is_over_budget() || start == 0 {
            return None;
        }
        let page = pages.entry(start).or_insert_with(|| {
            self.copies.set(self.copies.get() + 1);
            let mut page: MemoryPage = bytemuck::zeroed_box();
            (self.memory)(start, bytemuck::bytes_of_mut(&mut *page)).then_some(page)
        });
        look(&bytemuck::bytes_of(&**page.as_ref()?)[usize::try_from(address - start).ok()?..])
    }

    /// The value at an address. The server aligns its fields, so none crosses a page.
    pub fn at<T: Pod>(&self, address: u64) -> Option<T> {
        self.with_page(address, |bytes| Some(bytemuck::pod_read_unaligned(bytes.get(..size_of::<T>())?)))
    }

    /// The bytes at an address, of which there may be few.
    pub fn bytes(&self, address: u64, length: usize) -> Option<Vec<u8>> {
        let mut bytes = Vec::with_capacity(length);
        while bytes.len() < length {
            self.with_page(address.checked_add(bytes.len() as u64)?, |page| {
                bytes.extend(&page[..page.len().min(length - bytes.len())]);
                Some(())
            })?;
        }
        Some(bytes)
    }

    /// The value at an offset that no layout has.
    pub fn past<T: Pod>(&self, base: u64, offset: u64) -> Option<T> {
        self.at(base.checked_add(offset)?)
    }

    /// The items of the array in the field `array`, of which the field `count` says how many there are.
    pub fn counted<T: Pod>(&self, base: u64, array: &str, count: &str) -> Option<Vec<T>> {
        self.values(self.get(base, array)?, self.get(base, count)?)
    }

    /// The items of the array at `address`.
    pub fn values<T: Pod>(&self, address: u64, count: i32) -> Option<Vec<T>> {
        let count = usize::try_from(count).ok()?.min(MAX_LIST_LENGTH);
        (0..count).map(|index| self.past(address, (size_of::<T>() * index) as u64)).collect()
    }

    /// Whether the node at an address has that tag.
    pub fn is(&self, node: u64, tag: &str) -> bool {
        self.layout.get(tag).is_some_and(|tag| self.at(node) == Some(tag))
    }

    /// The major version of PostgreSQL that the server is, or is made from.
    pub fn major(&self) -> u32 {
        self.layout.get("PG_MAJOR_NUM").unwrap_or(0)
    }

    pub fn is_greenplum(&self) -> bool {
        self.layout.has("T_Motion")
    }

    /// The address of a field of the struct at `base`.
    pub fn address(&self, base: u64, field: &str) -> Option<u64> {
        base.checked_add(self.layout.get(field)?.into())
    }

    /// The value of a field of the struct at `base`.
    pub fn get<T: Pod>(&self, base: u64, field: &str) -> Option<T> {
        self.at(self.address(base, field)?)
    }

    /// Whether a `bool` field can be read and is true.
    pub fn flag(&self, base: u64, field: &str) -> bool {
        self.get::<u8>(base, field).is_some_and(|flag| flag != 0)
    }

    /// The pointer in a field, unless it is null.
    pub fn follow(&self, base: u64, field: &str) -> Option<u64> {
        self.get(base, field).filter(|&pointer| pointer != 0)
    }

    /// Whether the field holds the constant with that name.
    pub fn holds(&self, base: u64, field: &str, constant: &str) -> bool {
        self.layout.get(constant).is_some_and(|value| self.get(base, field) == Some(value))
    }

    /// The word for whichever of these constants the field holds.
    pub fn choose<'w>(&self, base: u64, field: &str, words: &[(&str, &'w str)]) -> Option<&'w str> {
        words.iter().find(|(constant, _)| self.holds(base, field, constant)).map(|&(_, word)| word)
    }

    /// Up to `limit` bytes of a C string, and whether it goes on.
    pub fn string(&self, address: u64, limit: usize) -> Option<(Vec<u8>, bool)> {
        let mut text = Vec::new();
        let mut has_ended = false;
        while !has_ended && text.len() <= limit {
            has_ended = self.with_page(address.checked_add(text.len() as u64)?, |bytes| {
                let end = memchr::memchr(0, bytes);
                text.extend(&bytes[..end.unwrap_or(bytes.len())]);
                Some(end.is_some())
            })?;
        }
        let is_cut = text.len() > limit;
        text.truncate(limit);
        Some((text, is_cut))
    }

    /// Decodes a name. Control characters are replaced, so that it stays on one line whatever a user has put in it.
    pub fn name(&self, address: u64) -> Option<String> {
        let (bytes, is_cut) = self.string(address, MAX_NAME_BYTES)?;
        Some(self.encoding.decode(&bytes, TextEnding::from_cut(is_cut)).replace(char::is_control, "\u{fffd}"))
    }

    /// The pointers in the array at `address`.
    pub fn array(&self, address: u64, count: i32) -> Option<Vec<u64>> {
        self.values(address, count)
    }

    /// The length of the `List` that the field leads to.
    pub fn list_length(&self, base: u64, field: &str) -> Option<i32> {
        match self.get(base, field)? {
            0 => Some(0),
            list => self.get(list, "List.length"),
        }
    }

    /// Reads the `List` that the field leads to, as far as it is asked for. It is linked before PostgreSQL 13.
    pub fn items(&'a self, base: u64, field: &str) -> Option<ListItems<'a>> {
        let list = self.get(base, field)?;
        let length = usize::try_from(self.list_length(base, field)?).ok()?.min(MAX_LIST_LENGTH);
        if let Some(elements) = self.get::<u64>(list, "List.elements") {
            return Some(Box::new(
                (0..length as u64).map(move |index| self.at(elements.checked_add(8 * index)?)),
            ));
        }
        let cells =
            std::iter::successors(self.follow(list, "List.head"), |&cell| self.follow(cell, "ListCell.next"));
        Some(Box::new(cells.take(length).map(|cell| self.at(cell))))
    }

    /// The pointers in the `List` that the field leads to.
    pub fn list(&'a self, base: u64, field: &str) -> Option<Vec<u64>> {
        self.items(base, field)?.collect()
    }

    /// The integers in the `List` that the field leads to.
    pub fn integers(&'a self, base: u64, field: &str) -> Option<Vec<i32>> {
        self.items(base, field)?
            .map(|cell| Some(i32::from_ne_bytes(*cell?.to_ne_bytes().first_chunk()?)))
            .collect()
    }

    /// The first struct between these addresses that holds `pointer` at `offset`, and that `accepts` agrees to.
    pub fn search(
        &self,
        within: std::ops::Range<u64>,
        offset: u32,
        pointer: u64,
        accepts: impl Fn(u64) -> bool,
    ) -> Option<u64> {
        let mut from = within.start;
        while from < within.end {
            let (hit, words_in_page) = self.with_page(from, |bytes| {
                let words = bytes.as_chunks().0;
                Some((words.iter().position(|&word| u64::from_ne_bytes(word) == pointer), words.len()))
            })?;
            let Some(index) = hit else {
                from = from.checked_add(8 * words_in_page.max(1) as u64)?;
                continue;
            };
            from = from.checked_add(8 * (index as u64 + 1))?;
            let candidate = (from - 8).checked_sub(offset.into());
            if from <= within.end && candidate.is_some_and(&accepts) {
                return candidate;
            }
        }
        None
    }
}
