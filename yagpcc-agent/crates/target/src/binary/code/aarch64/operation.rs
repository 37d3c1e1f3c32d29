//! Reduces an aarch64 instruction to what it does with addresses.

use yaxpeax_arch::{Decoder, U8Reader};
use yaxpeax_arm::armv8::a64::{
    InstDecoder, Instruction, Opcode, Operand, SIMDSizeCode, ShiftStyle, SizeCode,
};

pub const INSTRUCTION_BYTES: usize = 4;
const NOP: u32 = 0xd503_201f;

/// A general register's number, or one of the two that follow.
pub type Register = usize;
pub const STACK_POINTER: Register = 31;
/// Stands for every register whose value is not followed: the zero register, and the vector registers.
pub const UNTRACKED: Register = 32;

/// A load or a store.
#[derive(Clone, Copy, Debug)]
pub struct Transfer {
    pub is_store: bool,
    pub register: Register,
    /// The second register of a pair, whose bytes follow those of the first.
    pub second: Option<Register>,
    /// How many bytes each register takes.
    pub width: u8,
    pub base: Register,
    pub index: Option<Index>,
    pub offset: i64,
    /// What is added to `base` afterwards.
    pub advance: i64,
}

/// A register that is added to an address.
#[derive(Clone, Copy, Debug)]
pub struct Index {
    pub register: Register,
    /// Whether it is shifted, extended or multiplied first.
    pub is_scaled: bool,
}

/// Where a call or a jump goes.
#[derive(Clone, Copy, Debug)]
pub enum Destination {
    Fixed(u64),
    In(Register),
}

#[derive(Clone, Copy, Debug)]
pub enum Operation {
    /// `adrp`, which gives the page of an address. A later instruction adds the rest.
    SetPage {
        to: Register,
        page: u64,
    },
    SetAddress {
        to: Register,
        address: u64,
    },
    SetNumber {
        to: Register,
        number: u64,
    },
    Copy {
        to: Register,
        from: Register,
    },
    AddConstant {
        to: Register,
        from: Register,
        amount: i64,
        size: SizeCode,
    },
    AddIndex {
        to: Register,
        base: Register,
        index: Index,
    },
    Transfer(Transfer),
    Call(Destination),
    Jump(Destination),
    /// A conditional jump.
    Branch(u64),
    Return,
    /// `nop`, with which code is padded.
    Nothing,
    /// Anything else, with a bit for each register that it may change.
    Other {
        changes: u64,
    },
}

/// The general register that an operand names.
fn general(operand: Operand) -> Option<Register> {
    match operand {
        Operand::Register(_, 31) | Operand::RegShift(_, _, _, 31) => Some(UNTRACKED),
        Operand::Register(_, number)
        | Operand::RegisterOrSP(_, number)
        | Operand::RegShift(_, _, _, number) => Some(number.into()),
        _ => None,
    }
}

fn constant(operand: Operand) -> Option<u32> {
    match operand {
        Operand::Immediate(value) => Some(value),
        Operand::ImmShift(value, shift) => u32::try_from(u64::from(value).checked_shl(shift.into())?).ok(),
        _ => None,
    }
}

fn index(operand: Operand) -> Option<Index> {
    let is_plain = matches!(
        operand,
        Operand::Register(SizeCode::X, _)
            | Operand::RegShift(ShiftStyle::LSL | ShiftStyle::UXTX, 0, SizeCode::X, _)
    );
    Some(Index { register: general(operand)?, is_scaled: !is_plain })
}

const fn width_of(register: Operand) -> Option<u8> {
    match register {
        Operand::SIMDRegister(SIMDSizeCode::B, _) => Some(1),
        Operand::SIMDRegister(SIMDSizeCode::H, _) => Some(2),
        Operand::SIMDRegister(SIMDSizeCode::S, _) | Operand::Register(SizeCode::W, _) => Some(4),
        Operand::SIMDRegister(SIMDSizeCode::D, _) | Operand::Register(SizeCode::X, _) => Some(8),
        Operand::SIMDRegister(SIMDSizeCode::Q, _) => Some(16),
        _ => None,
    }
}

fn transfer(instruction: &Instruction) -> Option<Transfer> {
    use Opcode::{
        LDP, LDPSW, LDR, LDRB, LDRH, LDRSB, LDRSH, LDRSW, LDUR, LDURB, LDURH, LDURSB, LDURSH, LDURSW, STP,
        STR, STRB, STRH, STUR, STURB, STURH,
    };
    let opcode = instruction.opcode;
    let [first, second, third, _] = instruction.operands;
    let width = match opcode {
        LDRB | LDRSB | LDURB | LDURSB | STRB | STURB => 1,
        LDRH | LDRSH | LDURH | LDURSH | STRH | STURH => 2,
        LDRSW | LDURSW | LDPSW => 4,
        LDR | LDUR | LDP | STR | STUR | STP => width_of(first)?,
        _ => return None,
    };
    let is_pair = matches!(opcode, LDP | LDPSW | STP);
    let mut transfer = Transfer {
        is_store: matches!(opcode, STR | STRB | STRH | STUR | STURB | STURH | STP),
        register: general(first).unwrap_or(UNTRACKED),
        second: is_pair.then(|| general(second).unwrap_or(UNTRACKED)),
        width,
        base: UNTRACKED,
        index: None,
        offset: 0,
        advance: 0,
    };
    match if is_pair { third } else { second } {
        Operand::RegPreIndex(base, offset, writes_back) => {
            transfer.base = base.into();
            transfer.offset = offset.into();
            transfer.advance = if writes_back { offset.into() } else { 0 };
        }
        Operand::RegPostIndex(base, advance) => {
            transfer.base = base.into();
            transfer.advance = advance.into();
        }
        Operand::RegRegOffset(base, register, size, style, amount) => {
            transfer.base = base.into();
            transfer.index = Some(index(Operand::RegShift(style, amount, size, register))?);
        }
        _ => return None,
    }
    Some(transfer)
}

fn control(instruction: &Instruction, address: u64) -> Option<Operation> {
    let fixed = instruction.operands.iter().find_map(|operand| match operand {
        Operand::PCOffset(offset) => Some(address.wrapping_add_signed(*offset)),
        _ => None,
    });
    let in_register = general(instruction.operands[0]).map(Destination::In);
    match instruction.opcode {
        Opcode::BL => Some(Operation::Call(Destination::Fixed(fixed?))),
        Opcode::BLR => Some(Operation::Call(in_register?)),
        Opcode::B => Some(Operation::Jump(Destination::Fixed(fixed?))),
        Opcode::BR => Some(Operation::Jump(in_register?)),
        Opcode::Bcc(_) | Opcode::BCcc(_) | Opcode::CBZ | Opcode::CBNZ | Opcode::TBZ | Opcode::TBNZ => {
            Some(Operation::Branch(fixed?))
        }
        Opcode::RET | Opcode::RETAA | Opcode::RETAB => Some(Operation::Return),
        _ => None,
    }
}

fn arithmetic(instruction: &Instruction, address: u64) -> Option<Operation> {
    let [first, second, third, fourth] = instruction.operands;
    let (Operand::Register(size, _) | Operand::RegisterOrSP(size, _)) = first else { return None };
    let to = general(first)?;
    let is_wide = size == SizeCode::X;
    Some(match (instruction.opcode, second) {
        (Opcode::ADRP, Operand::PCOffset(offset)) => {
            Operation::SetPage { to, page: (address & !0xfff).wrapping_add_signed(offset) }
        }
        (Opcode::ADR, Operand::PCOffset(offset)) => {
            Operation::SetAddress { to, address: address.wrapping_add_signed(offset) }
        }
        (Opcode::MOVZ, _) => Operation::SetNumber { to, number: constant(second)?.into() },
        // This is how `mov` is encoded.
        (Opcode::ORR, Operand::Register(_, 31)) if is_wide => {
            Operation::Copy { to, from: index(third).filter(|index| !index.is_scaled)?.register }
        }
        (Opcode::ADD, _) if constant(third).is_none() && is_wide => {
            Operation::AddIndex { to, base: general(second)?, index: index(third)? }
        }
        (Opcode::ADD, _) => {
            Operation::AddConstant { to, from: general(second)?, amount: constant(third)?.into(), size }
        }
        (Opcode::SUB, _) => {
            Operation::AddConstant { to, from: general(second)?, amount: -i64::from(constant(third)?), size }
        }
        (Opcode::MADD | Opcode::SMADDL | Opcode::UMADDL, _) if is_wide => {
            let index = Index { register: general(second)?, is_scaled: true };
            Operation::AddIndex { to, base: general(fourth)?, index }
        }
        _ => return None,
    })
}

/// The registers that an instruction of no interest may change: its first operand, or if it reaches memory,
/// any that it names.
fn changed_by(instruction: &Instruction) -> u64 {
    let base_of = |operand: &Operand| match *operand {
        Operand::RegPreIndex(base, ..)
        | Operand::RegPostIndex(base, _)
        | Operand::RegPostIndexReg(base, _) => Some(base),
        _ => None,
    };
    let bits = |operand: &Operand| match *operand {
        Operand::RegisterPair(_, first) => 3 << first,
        other => general(other).map_or(0, |register| 1 << register),
    };
    let operands = &instruction.operands;
    match operands.iter().find_map(base_of) {
        Some(base) => operands.iter().map(bits).fold(1 << base, |all, more| all | more),
        None if matches!(instruction.opcode, Opcode::CCMP | Opcode::CCMN) => 0,
        None => bits(&operands[0]),
    }
}

impl Operation {
    /// Decodes the instruction at `address`. One that is not known may change any register.
    pub fn decode(address: u64, bytes: [u8; INSTRUCTION_BYTES]) -> Self {
        if u32::from_le_bytes(bytes) == NOP {
            return Self::Nothing;
        }
        let Ok(instruction) = InstDecoder::default().decode(&mut U8Reader::new(&bytes)) else {
            return Self::Other { changes: u64::MAX };
        };
        control(&instruction, address)
            .or_else(|| transfer(&instruction).map(Self::Transfer))
            .or_else(|| arithmetic(&instruction, address))
            .unwrap_or_else(|| Self::Other { changes: changed_by(&instruction) })
    }
}
