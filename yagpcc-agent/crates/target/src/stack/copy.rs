//! A thread's registers and stack at one moment.

use std::io::IoSliceMut;

use nix::{
    sys::uio::{RemoteIoVec, process_vm_readv},
    unistd::Pid,
};

use crate::process::Asleep;

/// How far below its stack pointer a leaf function may keep things.
const RED_ZONE_BYTES: u64 = 128;

/// The DWARF numbers of the registers that a function must leave as it found them.
#[cfg(target_arch = "x86_64")]
pub const PRESERVED: [u16; 6] = [3, 6, 12, 13, 14, 15];
#[cfg(target_arch = "aarch64")]
pub const PRESERVED: [u16; 11] = [19, 20, 21, 22, 23, 24, 25, 26, 27, 28, 29];

/// The registers that unwinding starts from. One that is not known is 0.
#[derive(Clone, Copy, Debug, Default)]
pub struct Registers {
    pub instruction: u64,
    pub stack: u64,
    pub frame: u64,
    /// ARM's link register.
    pub link: u64,
    /// Those in [`PRESERVED`], in that order.
    pub preserved: [u64; PRESERVED.len()],
}

/// A thread's registers, and its stack from the stack pointer upwards.
#[derive(Clone, Copy)]
pub struct StackCopy<'a> {
    pub(super) registers: Registers,
    pub(super) bytes: &'a [u8],
}

impl StackCopy<'_> {
    /// The word that the stack had at an address.
    pub(super) fn word(&self, address: u64) -> Option<u64> {
        let offset = usize::try_from(address.wrapping_sub(self.registers.stack)).ok();
        if let Some(&word) = offset.and_then(|offset| self.bytes.get(offset..)?.first_chunk()) {
            return Some(u64::from_ne_bytes(word));
        }
        // A leaf function's saved registers can lie below its stack pointer, and are not needed.
        (self.registers.stack.wrapping_sub(address) <= RED_ZONE_BYTES).then_some(0)
    }
}

/// The stack of a process that sleeps. It stands still, so it is read from outside, at no cost to the process.
pub struct SleepingStack {
    registers: Registers,
    bytes: Vec<u8>,
}

impl SleepingStack {
    /// Copies up to `max_bytes` of it. A partial read is the usual case, since most stacks are short.
    pub fn read(pid: i32, asleep: Asleep, max_bytes: u32) -> Option<Self> {
        let mut bytes = vec![0; max_bytes as usize];
        let remote = [RemoteIoVec { base: asleep.stack_pointer.try_into().ok()?, len: bytes.len() }];
        let len = process_vm_readv(Pid::from_raw(pid), &mut [IoSliceMut::new(&mut bytes)], &remote).ok()?;
        bytes.truncate(len);
        let registers = Registers {
            instruction: asleep.instruction,
            stack: asleep.stack_pointer,
            ..Registers::default()
        };
        Some(Self { registers, bytes })
    }

    pub fn as_copy(&self) -> StackCopy<'_> {
        StackCopy { registers: self.registers, bytes: &self.bytes }
    }
}
