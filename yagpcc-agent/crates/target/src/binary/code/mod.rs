//! What a function's machine code does with variables and other functions, whatever the architecture.
//!
//! Every address is as linked. A slot of the GOT is never taken for a variable, and a call through the PLT
//! counts as a call of the function itself.

pub mod aarch64;
pub mod x86;

use object::Architecture;

use super::object_file::{ObjectFile, Symbol};

/// The most that is decoded of a function. `PostgresMain`, the largest that is asked about, has a third of it.
const MAX_FUNCTION_BYTES: u64 = 128 << 10;
/// The most that is decoded of a function that only reads a variable or two.
const MAX_ACCESSOR_BYTES: u64 = 48;

/// A read of a variable that has a fixed address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Read {
    pub address: u64,
    /// How many bytes are read.
    pub width: usize,
}

/// One decoded function. Lists are in the order of the instructions.
pub trait Code {
    fn reads(&self) -> Vec<Read>;

    /// The addresses of the variables that it assigns to.
    fn writes(&self) -> Vec<u64>;

    /// The functions that it calls, or ends by jumping to.
    fn callees(&self) -> Vec<u64>;

    /// The addresses that it takes, as C's `&` does.
    fn addresses_taken(&self) -> Vec<u64>;

    /// The offsets at which it reaches into memory from pointers, other than into its stack.
    fn field_offsets(&self) -> Vec<u64>;

    /// The constants that it stores in the first 32 bits of what pointers lead to, other than in its stack.
    fn first_fields_set(&self) -> Vec<u32>;

    /// The constants that it subtracts from integers of 32 bits.
    fn subtrahends(&self) -> Vec<u32>;

    /// The one array of bytes that it indexes. The array must start out as zeros.
    fn indexed_bytes(&self) -> Option<u64>;

    /// The array of structs from one of which it returns the 32 bits at the offset `field`.
    fn array_with_returned_field(&self, field: u64) -> Option<u64>;

    /// The one variable that it clears, and whose old value it passes to `callee`.
    fn variable_handed_to(&self, callee: u64) -> Option<u64>;

    /// The variable in which it stores what `allocator` returns. If that function is inlined, the call is
    /// told by its second argument, `size`.
    fn allocation_stored_in(&self, allocator: u64, size: u32) -> Option<u64>;

    /// Drops whatever follows its first return.
    fn cut_at_return(&mut self);
}

impl dyn Code + '_ {
    /// The address of the first variable of this width that it reads.
    pub fn first_read(&self, width: usize) -> Option<u64> {
        self.reads().into_iter().find(|read| read.width == width).map(|read| read.address)
    }
}

/// Decodes a function; `None` if its bytes cannot be read, or are of an unknown architecture.
pub fn decode(file: &ObjectFile, function: Symbol) -> Option<Box<dyn Code + '_>> {
    let bytes = file.bytes(function.address, usize::try_from(function.size.min(MAX_FUNCTION_BYTES)).ok()?)?;
    match file.architecture {
        Architecture::X86_64 => Some(Box::new(x86::Function::new(file, function.address, &bytes))),
        Architecture::Aarch64 => Some(Box::new(aarch64::Function::new(file, function.address, &bytes))),
        _ => None,
    }
}

/// Decodes a function that has no branches, and no symbol to give its size.
pub fn decode_accessor(file: &ObjectFile, address: u64) -> Option<Box<dyn Code + '_>> {
    let mut code = decode(file, Symbol { address, size: MAX_ACCESSOR_BYTES })?;
    code.cut_at_return();
    Some(code)
}

/// The addresses that the code at `start` puts where a function takes its second argument.
pub fn second_arguments(architecture: Architecture, start: u64, bytes: &[u8]) -> Vec<u64> {
    match architecture {
        Architecture::X86_64 => x86::second_arguments(start, bytes),
        Architecture::Aarch64 => aarch64::second_arguments(start, bytes),
        _ => Vec::new(),
    }
}

/// The one value among these, however often it comes. With two, another function has been inlined.
pub fn sole<T: PartialEq>(values: impl IntoIterator<Item = T>) -> Option<T> {
    let mut values = values.into_iter();
    let first = values.next()?;
    values.all(|other| other == first).then_some(first)
}
