//! A server's files as they are loaded in its postmaster.

use std::sync::Arc;

use yagpcc_common::Memory;

use crate::{
    binary::{Address, Binary, Statics},
    layout::{Lacking, Layout},
    process::ProcessMemory,
    product::Product,
};

/// The remedy for a variable that has no symbol and cannot be found from the code.
pub const USE_UNSTRIPPED: &str = "run a server binary that still has its symbol table";

/// Finds a running server's variables, and reads them in its postmaster.
pub struct LoadedServer {
    pub binary: Arc<Binary>,
    pub product: Product,
    pub layout: Layout,
    /// What to do if that layout does not fit.
    pub layout_remedy: String,
    /// What the loader has added to the linked addresses of each of the binary's files.
    pub load_addresses: Vec<u64>,
    pub memory: ProcessMemory,
}

impl LoadedServer {
    /// Turns an address as linked into one in the server's processes.
    pub fn relocate(&self, address: Address) -> u64 {
        address.linked.wrapping_add(self.load_addresses[address.file])
    }

    /// A symbol's address in the server's processes.
    pub fn address(&self, symbol: &str) -> Result<u64, Lacking> {
        Ok(self.relocate(self.binary.address(symbol)?))
    }

    /// A global's value in the postmaster.
    pub fn global<T: bytemuck::Pod>(&self, symbol: &str) -> Option<T> {
        self.memory.value(self.address(symbol).ok()?)
    }

    pub fn statics(&self) -> Statics<'_> {
        Statics { binary: &self.binary, layout: &self.layout }
    }
}
