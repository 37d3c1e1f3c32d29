//! A process's memory as one pass sees it: each page is copied once, and the pass has a budget.

use std::cell::{Cell, RefCell};

use bytemuck::Pod;
use foldhash::HashMap;
use yagpcc_model::sql::Encoding;

use crate::Layout;

const PAGE: u64 = size_of::<[u64; 512]>() as u64;
/// These two keep a pass to some tens of milliseconds, whatever the memory holds.
const MAX_PAGES: usize = 3072;
const MAX_READS: u32 = 200_000;
const LONGEST_LIST: usize = 1 << 14;
/// Twice the server's longest identifier, which leaves room for what stands before one in a label.
const LONGEST_NAME: usize = 128;

type Fill<'a> = &'a dyn Fn(u64, &mut [u8]) -> bool;
type Page = Box<[u64; 512]>;

pub struct Image<'a> {
    fill: Fill<'a>,
    pub layout: &'a Layout,
    encoding: Encoding,
    pages: RefCell<HashMap<u64, Option<Page>>>,
    reads: Cell<u32>,
}

impl<'a> Image<'a> {
    pub fn new(fill: Fill<'a>, layout: &'a Layout, encoding: Encoding) -> Self {
        Self { fill, layout, encoding, pages: RefCell::default(), reads: Cell::new(0) }
    }

    /// Once it is, every read fails, and would pass for something that is absent.
    pub fn is_spent(&self) -> bool {
        self.reads.get() > MAX_READS
    }

    /// Gives `look` the bytes from `address` to the end of its page.
    fn with<T>(&self, address: u64, look: impl FnOnce(&[u8]) -> Option<T>) -> Option<T> {
        let (mut pages, start) = (self.pages.borrow_mut(), address / PAGE * PAGE);
        self.reads.set(if pages.len() > MAX_PAGES { u32::MAX } else { self.reads.get().saturating_add(1) });
        if self.is_spent() || start == 0 {
            return None;
        }
        let page = pages.entry(start).or_insert_with(|| {
            let mut page: Page = bytemuck::zeroed_box();
            (self.fill)(start, bytemuck::bytes_of_mut(&mut *page)).then_some(page)
        });
        look(&bytemuck::bytes_of(&**page.as_ref()?)[usize::try_from(address - start).ok()?..])
    }

    /// The server aligns its fields, so none crosses a page.
    pub fn at<T: Pod>(&self, address: u64) -> Option<T> {
        self.with(address, |bytes| Some(bytemuck::pod_read_unaligned(bytes.get(..size_of::<T>())?)))
    }

    /// `field` is its name in the layout.
    pub fn address(&self, base: u64, field: &str) -> Option<u64> {
        base.checked_add(self.layout.get(field)?.into())
    }

    pub fn get<T: Pod>(&self, base: u64, field: &str) -> Option<T> {
        self.at(self.address(base, field)?)
    }

    pub fn flag(&self, base: u64, field: &str) -> bool {
        self.get::<u8>(base, field).is_some_and(|flag| flag != 0)
    }

    /// `None` for a null pointer too.
    pub fn follow(&self, base: u64, field: &str) -> Option<u64> {
        self.get(base, field).filter(|&pointer| pointer != 0)
    }

    /// Whether the field holds the constant with that name.
    pub fn holds(&self, base: u64, field: &str, constant: &str) -> bool {
        self.layout.get(constant).is_some_and(|value| self.get(base, field) == Some(value))
    }

    /// The word for whichever of these constants the field holds.
    pub fn choose<'w>(&self, base: u64, field: &str, words: &[(&str, &'w str)]) -> Option<&'w str> {
        words.iter().find(|(constant, _)| self.holds(base, field, constant)).map(|it| it.1)
    }

    /// Up to `limit` bytes of a C string, and whether it goes on.
    pub fn bytes_of(&self, address: u64, limit: usize) -> Option<(Vec<u8>, bool)> {
        let (mut all, mut has_ended) = (Vec::new(), false);
        while !has_ended && all.len() <= limit {
            has_ended = self.with(address.checked_add(all.len() as u64)?, |bytes| {
                let end = memchr::memchr(0, bytes);
                all.extend(&bytes[..end.unwrap_or(bytes.len())]);
                Some(end.is_some())
            })?;
        }
        let is_cut = all.len() > limit;
        all.truncate(limit);
        Some((all, is_cut))
    }

    /// It stays on one line, whatever a user has put in it.
    pub fn name(&self, address: u64) -> Option<String> {
        let (bytes, is_cut) = self.bytes_of(address, LONGEST_NAME)?;
        Some(self.encoding.decode(&bytes, is_cut).replace(char::is_control, "\u{fffd}"))
    }

    pub fn array(&self, address: u64, count: i32) -> Option<Vec<u64>> {
        let count = usize::try_from(count).ok()?.min(LONGEST_LIST);
        (0..count as u64).map(|place| self.at(address.checked_add(8 * place)?)).collect()
    }

    /// The pointers in the `List` that the field leads to, which is linked before PostgreSQL 13.
    pub fn list(&self, base: u64, field: &str) -> Option<Vec<u64>> {
        let list = self.get(base, field)?;
        if list == 0 {
            return Some(Vec::new());
        }
        let length = self.get(list, "List.length")?;
        if let Some(elements) = self.get(list, "List.elements") {
            return self.array(elements, length);
        }
        let cells =
            std::iter::successors(self.follow(list, "List.head"), |&cell| self.follow(cell, "ListCell.next"));
        cells.take(usize::try_from(length).ok()?.min(LONGEST_LIST)).map(|cell| self.at(cell)).collect()
    }

    /// The first struct between these addresses whose `field` holds `pointer`, and that `is_it`.
    pub fn search(
        &self,
        within: std::ops::Range<u64>,
        field: &str,
        pointer: u64,
        is_it: impl Fn(u64) -> bool,
    ) -> Option<u64> {
        let (offset, mut from) = (self.layout.get(field)?, within.start);
        while from < within.end {
            let (hit, len) = self.with(from, |bytes| {
                let words = bytes.as_chunks().0;
                Some((words.iter().position(|&word| u64::from_ne_bytes(word) == pointer), words.len().max(1)))
            })?;
            from = from.checked_add(8 * hit.map_or(len, |place| place + 1) as u64)?;
            let candidate = hit.and_then(|_| (from - 8).checked_sub(offset.into()));
            if from <= within.end && candidate.is_some_and(&is_it) {
                return candidate;
            }
        }
        None
    }
}
