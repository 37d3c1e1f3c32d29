//! Reads aarch64 code, in which no instruction has a variable's whole address.
//!
//! `adrp` puts a page in a register, and later instructions add the rest. GCC also reaches all of a source
//! file's variables from one address, which can stay in a register throughout a function. So the values of
//! the registers are followed through the function, and the questions are answered from those.

mod operation;
mod paths;
mod values;

use yaxpeax_arm::armv8::a64::SizeCode;

use self::{
    operation::{Destination, INSTRUCTION_BYTES, Operation},
    values::{Registers, Value},
};
use super::{Code, Read, sole};
use crate::binary::object_file::ObjectFile;

/// The variable that a function with a protected stack reads first, here and not on x86-64.
pub const STACK_GUARD: &str = "__stack_chk_guard";
/// How many instructions before a call are searched for the store that clears its argument.
const ARGUMENT_INSTRUCTIONS: usize = 8;
/// The sizes that a stub in the PLT can have.
const STUB_BYTES: [usize; 2] = [24, 16];

/// One register's part in a load or a store.
struct Access {
    /// The place of its instruction in the function.
    at: usize,
    is_store: bool,
    width: u8,
    /// Where in memory it is.
    place: Value,
    /// What the register held before.
    held: Value,
}

/// One decoded function.
pub struct Function<'a> {
    file: &'a ObjectFile,
    start: u64,
    /// Each instruction, with the registers before it.
    code: Vec<(Operation, Registers)>,
}

/// Decodes the instructions at `start`, and gives each with the registers before it.
fn follow(start: u64, bytes: &[u8]) -> Vec<(Operation, Registers)> {
    let (words, _) = bytes.as_chunks::<INSTRUCTION_BYTES>();
    let address = |place: usize| start.wrapping_add((place * INSTRUCTION_BYTES) as u64);
    let operations: Vec<_> =
        words.iter().enumerate().map(|(place, &word)| Operation::decode(address(place), word)).collect();
    let registers = paths::before_each(start, &operations);
    operations.into_iter().zip(registers).collect()
}

pub fn second_arguments(start: u64, bytes: &[u8]) -> Vec<u64> {
    let argument = |(at, (operation, registers)): (usize, &(Operation, Registers))| match (
        operation,
        registers.after(at, operation).get(1),
    ) {
        (
            Operation::SetAddress { to: 1, .. } | Operation::AddConstant { to: 1, .. },
            Value::Address(address),
        ) => Some(address),
        _ => None,
    };
    follow(start, bytes).iter().enumerate().filter_map(argument).collect()
}

impl<'a> Function<'a> {
    pub fn new(file: &'a ObjectFile, start: u64, bytes: &[u8]) -> Self {
        Self { file, start, code: follow(start, bytes) }
    }

    fn accesses(&self) -> impl Iterator<Item = Access> {
        let transfers = self.code.iter().enumerate().filter_map(|(at, (operation, registers))| {
            let Operation::Transfer(transfer) = operation else { return None };
            Some((at, transfer, registers))
        });
        transfers.flat_map(|(at, transfer, registers)| {
            registers.places(transfer).map(move |(register, place)| Access {
                at,
                is_store: transfer.is_store,
                width: transfer.width,
                place,
                held: registers.get(register),
            })
        })
    }

    /// The variable of the server's own that an access is to.
    fn variable(&self, access: &Access) -> Option<u64> {
        let Value::Address(address) = access.place else { return None };
        let is_guard = self.file.symbol(STACK_GUARD).is_some_and(|guard| guard.address == address);
        (!is_guard && !self.file.linkage.is_in_got(address)).then_some(address)
    }

    /// The address of the first element of the one zeroed array from which it loads this many bytes.
    fn loaded_element(&self, width: u8) -> Option<u64> {
        let loads = self.accesses().filter(|access| !access.is_store && access.width == width);
        let (at, element) = sole(loads.filter_map(|access| match access.place {
            Value::Element(address) if self.file.is_zeroed(address) => Some((access.at, address)),
            _ => None,
        }))?;
        // A constant that has gone into the index would be missing from the address.
        let displaces_index = self.code[..at].iter().enumerate().any(|(place, (operation, registers))| {
            let Operation::AddConstant { to, .. } = *operation else { return false };
            matches!(registers.after(place, operation).get(to), Value::Displaced(_))
        });
        (!displaces_index).then_some(element)
    }

    /// The function of the same file that the PLT stub at `address` leads to.
    fn stub_target(&self, address: u64) -> Option<u64> {
        let bytes = STUB_BYTES.into_iter().find_map(|size| self.file.bytes(address, size))?;
        let stub = Function::new(self.file, address, &bytes);
        let (register, registers) = stub.code.iter().find_map(|(operation, registers)| match operation {
            Operation::Jump(Destination::In(register)) => Some((*register, registers)),
            _ => None,
        })?;
        registers.function_in(register, &self.file.linkage)
    }

    /// The function that the instruction at this place calls, or jumps to.
    fn callee(&self, at: usize) -> Option<u64> {
        let (Operation::Call(destination) | Operation::Jump(destination), registers) = &self.code[at] else {
            return None;
        };
        let size = (self.code.len() * INSTRUCTION_BYTES) as u64;
        match *destination {
            Destination::In(register) => registers.function_in(register, &self.file.linkage),
            Destination::Fixed(stub) if self.file.linkage.is_in_plt(stub) => {
                self.stub_target(stub).or(Some(stub))
            }
            Destination::Fixed(target) => (target.wrapping_sub(self.start) >= size).then_some(target),
        }
    }
}

impl Code for Function<'_> {
    fn reads(&self) -> Vec<Read> {
        let loads = self.accesses().filter(|access| !access.is_store);
        loads
            .filter_map(|load| Some(Read { address: self.variable(&load)?, width: load.width.into() }))
            .collect()
    }

    fn writes(&self) -> Vec<u64> {
        self.accesses().filter(|access| access.is_store).filter_map(|store| self.variable(&store)).collect()
    }

    fn callees(&self) -> Vec<u64> {
        (0..self.code.len()).filter_map(|at| self.callee(at)).collect()
    }

    fn addresses_taken(&self) -> Vec<u64> {
        let taken = |(at, (operation, registers)): (usize, &(Operation, Registers))| {
            let to = match *operation {
                Operation::SetAddress { to, .. } | Operation::AddConstant { to, .. } => to,
                Operation::Transfer(transfer) if !transfer.is_store => transfer.register,
                _ => return None,
            };
            match registers.after(at, operation).get(to) {
                Value::Address(address) => Some(address),
                Value::Loaded(slot) => self.file.linkage.got_target(slot),
                _ => None,
            }
        };
        self.code.iter().enumerate().filter_map(taken).collect()
    }

    fn field_offsets(&self) -> Vec<u64> {
        let mut offsets = Vec::new();
        for access in self.accesses() {
            if let Value::Displaced(offset) = access.place
                && let Ok(offset) = u64::try_from(offset)
            {
                // A vector register can carry two fields.
                offsets.extend((offset..offset + u64::from(access.width)).step_by(8));
            }
        }
        offsets
    }

    fn first_fields_set(&self) -> Vec<u32> {
        let constant = |access: Access| match (access.place, access.held) {
            (Value::Displaced(0), Value::Number(number)) if access.is_store => u32::try_from(number).ok(),
            _ => None,
        };
        self.accesses().filter(|access| access.width >= 4).filter_map(constant).collect()
    }

    fn subtrahends(&self) -> Vec<u32> {
        let subtrahend = |(operation, _): &(Operation, Registers)| match *operation {
            Operation::AddConstant { amount, size: SizeCode::W, .. } => u32::try_from(-amount).ok(),
            _ => None,
        };
        self.code.iter().filter_map(subtrahend).collect()
    }

    fn indexed_bytes(&self) -> Option<u64> {
        self.loaded_element(1)
    }

    fn array_with_returned_field(&self, field: u64) -> Option<u64> {
        self.loaded_element(4)?.checked_sub(field)
    }

    fn variable_handed_to(&self, callee: u64) -> Option<u64> {
        let stores: Vec<_> = self.accesses().filter(|access| access.is_store).collect();
        let calls = (0..self.code.len()).filter(|&at| self.callee(at) == Some(callee));
        sole(calls.filter_map(|call| {
            let Value::Loaded(variable) = self.code[call].1.get(0) else { return None };
            let before_call = call.saturating_sub(ARGUMENT_INSTRUCTIONS)..call;
            let clears =
                |store: &Access| before_call.contains(&store.at) && self.variable(store) == Some(variable);
            stores.iter().any(clears).then_some(variable)
        }))
    }

    fn allocation_stored_in(&self, allocator: u64, size: u32) -> Option<u64> {
        let asks_for_size = |(operation, registers): &(Operation, Registers)| {
            matches!(operation, Operation::Call(_)) && registers.get(1) == Value::Number(size.into())
        };
        let call = (0..self.code.len())
            .find(|&at| self.callee(at) == Some(allocator))
            .or_else(|| self.code.iter().position(asks_for_size))?;
        let stores = self.accesses().filter(|access| access.is_store && access.held == Value::Returned(call));
        sole(stores.filter_map(|store| self.variable(&store)))
    }

    fn cut_at_return(&mut self) {
        if let Some(end) = self.code.iter().position(|(operation, _)| matches!(operation, Operation::Return))
        {
            self.code.truncate(end);
        }
    }
}
