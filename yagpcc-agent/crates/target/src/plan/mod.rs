//! Reads the plans that a process is executing out of its memory, while it runs on.
//!
//! The memory can be anything, and can change between two reads. So every step is bounded, every
//! node must lead back to its executor, and a plan counts only if it reads the same twice.

mod contexts;
mod image;
mod motion;
#[cfg(test)]
mod tests;
mod titles;
mod tree;
mod walk;

use image::Image;
pub use tree::{Instruments, Tree};
use yagpcc_common::Memory;
use yagpcc_model::sql::Encoding;

use crate::Layout;

/// Enough of a statement to tell which it is.
const TEXT_BYTES: usize = 4096;

#[derive(Clone, Debug)]
pub struct Executing {
    pub query_desc: u64,
    /// The address of its statement's text.
    pub source: u64,
    /// The start of that text, and whether it goes on.
    pub text: (Vec<u8>, bool),
    /// It belongs to a portal, as a client's statement or a cursor does.
    pub is_portal: bool,
    pub tree: Tree,
}

pub struct Reader<'a, M> {
    pub memory: &'a M,
    pub layout: &'a Layout,
    pub encoding: Encoding,
}

impl<M: Memory> Reader<'_, M> {
    /// `top_context` is where the variable `TopMemoryContext` is.
    pub fn executing(&self, top_context: u64) -> Vec<Executing> {
        let fill = |address, into: &mut [u8]| self.memory.fill(address, into);
        let [first, second] = [(); 2].map(|()| Image::new(&fill, self.layout, self.encoding));
        let read = |image: &Image, query_desc, is_portal| {
            let source = image.follow(query_desc, "QueryDesc.sourceText")?;
            let (text, tree) = (image.bytes_of(source, TEXT_BYTES)?, walk::tree(image, query_desc)?);
            Some(Executing { query_desc, source, text, is_portal, tree })
        };
        let mut found: Vec<_> = contexts::executors(&first, top_context)
            .into_iter()
            .filter_map(|(query_desc, is_portal)| read(&first, query_desc, is_portal))
            .collect();
        found.retain(|it| {
            read(&second, it.query_desc, it.is_portal).is_some_and(|again| {
                (again.source, &again.text) == (it.source, &it.text) && again.tree.print() == it.tree.print()
            })
        });
        found
    }
}
