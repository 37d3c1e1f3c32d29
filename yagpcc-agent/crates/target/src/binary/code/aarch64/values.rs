//! What the registers hold, as far as that is known, and how each instruction changes it.

use std::ops::Range;

use yaxpeax_arm::armv8::a64::SizeCode;

use super::operation::{Index, Operation, Register, STACK_POINTER, Transfer, UNTRACKED};
use crate::binary::linkage::Linkage;

/// The registers that a call may change: x0 to x18, and the link register.
const CHANGED_BY_CALLS: u64 = ((1 << 19) - 1) | 1 << 30;
/// The registers that a call preserves, but for the frame pointer.
const PRESERVED: Range<Register> = 19..29;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Value {
    Unknown,
    Number(u64),
    Address(u64),
    /// This address, plus an index that is not known.
    Element(u64),
    /// Something unknown, plus this constant.
    Displaced(i64),
    /// An address on the stack.
    Stack,
    /// What has been loaded from the pointer at this address, which may be a slot of the GOT.
    Loaded(u64),
    /// What the call with this place among the function's instructions has returned.
    Returned(usize),
}

impl Value {
    pub const fn plus(self, amount: i64) -> Self {
        match self {
            Self::Number(number) => Self::Number(number.wrapping_add_signed(amount)),
            Self::Address(address) => Self::Address(address.wrapping_add_signed(amount)),
            Self::Element(address) => Self::Element(address.wrapping_add_signed(amount)),
            Self::Displaced(earlier) => Self::Displaced(earlier.wrapping_add(amount)),
            Self::Stack => Self::Stack,
            Self::Unknown | Self::Loaded(_) | Self::Returned(_) => Self::Displaced(amount),
        }
    }
}

/// An address that a function has put aside on its stack, to use the register for something else.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Spill {
    /// Where it is, from the stack pointer.
    offset: i64,
    address: u64,
}

/// The value of every register.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Registers {
    values: [Value; STACK_POINTER],
    /// The latest spill of each of the registers that calls preserve.
    spills: [Option<Spill>; PRESERVED.end - PRESERVED.start],
}

impl Registers {
    pub const UNKNOWN: Self = Self { values: [Value::Unknown; _], spills: [None; _] };

    pub const fn get(&self, register: Register) -> Value {
        match register {
            STACK_POINTER => Value::Stack,
            UNTRACKED.. => Value::Unknown,
            _ => self.values[register],
        }
    }

    fn set(&mut self, register: Register, value: Value) {
        match register {
            STACK_POINTER => self.spills.fill(None),
            UNTRACKED.. => {}
            _ => self.values[register] = value,
        }
    }

    fn forget(&mut self, registers: u64) {
        for register in (0..=STACK_POINTER).filter(|register| registers & 1 << register != 0) {
            self.set(register, Value::Unknown);
        }
    }

    /// Keeps only the values that `other` has too.
    pub fn meet(mut self, other: &Self) -> Self {
        for (ours, theirs) in self.values.iter_mut().zip(&other.values) {
            if ours != theirs {
                *ours = Value::Unknown;
            }
        }
        for (ours, theirs) in self.spills.iter_mut().zip(&other.spills) {
            ours.take_if(|ours| Some(*ours) != *theirs);
        }
        self
    }

    fn sum(&self, base: Register, index: Index) -> Value {
        match (self.get(base), self.get(index.register)) {
            (base, Value::Number(number)) if !index.is_scaled => base.plus(number.cast_signed()),
            (Value::Stack, _) => Value::Stack,
            (Value::Address(address) | Value::Element(address), _) => Value::Element(address),
            (_, Value::Address(address)) if !index.is_scaled => Value::Element(address),
            _ => Value::Unknown,
        }
    }

    /// Where in memory each register of a load or a store goes.
    pub fn places(&self, transfer: &Transfer) -> impl Iterator<Item = (Register, Value)> + use<> {
        let base = transfer.index.map_or(self.get(transfer.base), |index| self.sum(transfer.base, index));
        let first = base.plus(transfer.offset);
        let second = transfer.second.map(|register| (register, first.plus(transfer.width.into())));
        [(transfer.register, first)].into_iter().chain(second)
    }

    /// Notes a store of `register` at this offset from the stack pointer.
    fn spill(&mut self, register: Register, offset: i64, width: u8) {
        for spill in &mut self.spills {
            spill.take_if(|spill| spill.offset < offset + i64::from(width) && offset < spill.offset + 8);
        }
        if let (Value::Address(address), 8) = (self.get(register), width)
            && PRESERVED.contains(&register)
        {
            self.spills[register - PRESERVED.start] = Some(Spill { offset, address });
        }
    }

    fn spilled_at(&self, offset: i64) -> Value {
        let spill = self.spills.iter().flatten().find(|spill| spill.offset == offset);
        spill.map_or(Value::Unknown, |spill| Value::Address(spill.address))
    }

    fn transfer(&mut self, transfer: &Transfer) {
        let is_in_frame = transfer.base == STACK_POINTER && transfer.index.is_none();
        let mut offset = transfer.offset;
        for (register, place) in self.places(transfer) {
            match (transfer.is_store, place, transfer.width) {
                (true, _, width) if is_in_frame => self.spill(register, offset, width),
                (true, Value::Stack, _) => self.spills.fill(None),
                (true, ..) => {}
                (false, _, 8) if is_in_frame => self.set(register, self.spilled_at(offset)),
                (false, Value::Address(address), 8) => self.set(register, Value::Loaded(address)),
                (false, ..) => self.set(register, Value::Unknown),
            }
            offset += i64::from(transfer.width);
        }
        if transfer.advance != 0 {
            self.set(transfer.base, self.get(transfer.base).plus(transfer.advance));
        }
    }

    /// The values after the operation that has this place in its function.
    pub fn after(mut self, place: usize, operation: &Operation) -> Self {
        match *operation {
            Operation::SetPage { to, page: address } | Operation::SetAddress { to, address } => {
                self.set(to, Value::Address(address));
            }
            Operation::SetNumber { to, number } => self.set(to, Value::Number(number)),
            Operation::Copy { to, from } => self.set(to, self.get(from)),
            Operation::AddConstant { to, from, amount, size: SizeCode::X } => {
                self.set(to, self.get(from).plus(amount));
            }
            Operation::AddConstant { to, amount, .. } => self.set(to, Value::Displaced(amount)),
            Operation::AddIndex { to, base, index } => self.set(to, self.sum(base, index)),
            Operation::Transfer(transfer) => self.transfer(&transfer),
            Operation::Call(_) => {
                self.forget(CHANGED_BY_CALLS);
                self.set(0, Value::Returned(place));
            }
            Operation::Other { changes } => self.forget(changes),
            Operation::Jump(_) | Operation::Branch(_) | Operation::Return | Operation::Nothing => {}
        }
        self
    }

    /// The function of the same file whose address has been loaded into `register` from the GOT.
    pub fn function_in(&self, register: Register, linkage: &Linkage) -> Option<u64> {
        let Value::Loaded(slot) = self.get(register) else { return None };
        linkage.got_target(slot)
    }
}
