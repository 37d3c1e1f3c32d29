//! Recovers what each function on a stack holds in its registers, which is how a function is tied to its arguments.

use std::{ops::Range, sync::Arc};

use super::{
    copy::{PRESERVED, StackCopy},
    module::FrameRules,
    unwind::{AddressSpace, Backtrace},
};

/// The most of a frame that is searched. A larger one is mostly some buffer.
const MAX_SEARCHED_BYTES: u64 = 512;

/// How surely a value that a frame has is the function's own, from the surest down.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Holding {
    /// It has put it in a register.
    Loaded,
    /// It is in a register, where its caller had it too.
    Inherited,
    /// It is among its local variables, where an earlier call may have left it.
    Stored,
}

type Preserved = [u64; PRESERVED.len()];

/// One function call on a stack.
pub struct UnwoundFrame {
    /// The address of the function.
    pub function: u64,
    rules: Arc<FrameRules>,
    registers: Preserved,
    callers_registers: Preserved,
    /// Its part of the stack.
    extent: Range<u64>,
}

impl UnwoundFrame {
    /// The function's name, or an empty one if stripping has taken that.
    pub fn name(&self) -> &str {
        &self.rules.name
    }

    /// The values that it holds, apart from those that it only keeps safe for its caller.
    pub fn values<'a>(&'a self, stack: StackCopy<'a>) -> impl Iterator<Item = (u64, Holding)> + 'a {
        let in_registers =
            self.registers.into_iter().zip(self.callers_registers).map(|(own, callers)| {
                (own, if own == callers { Holding::Inherited } else { Holding::Loaded })
            });
        let is_saved =
            |address| self.rules.saved.iter().flatten().any(|&offset| self.slot(offset) == address);
        let end = self.extent.end.min(self.extent.start.saturating_add(MAX_SEARCHED_BYTES));
        let locals = (self.extent.start..end).step_by(8).filter(move |&address| !is_saved(address));
        in_registers.chain(locals.filter_map(move |address| Some((stack.word(address)?, Holding::Stored))))
    }

    const fn slot(&self, offset: i64) -> u64 {
        self.extent.end.wrapping_add_signed(offset)
    }
}

impl AddressSpace {
    /// The calls in a backtrace of `stack`, from the innermost out.
    pub fn frames(&self, backtrace: &Backtrace, stack: StackCopy) -> Vec<UnwoundFrame> {
        let mut frames = Vec::with_capacity(backtrace.frames.len());
        let mut registers = stack.registers.preserved;
        for [inner, outer] in backtrace.frames.array_windows() {
            let Some((function, rules)) = self.rules_at(inner.address) else { break };
            let extent = inner.stack_pointer..outer.stack_pointer;
            let mut frame = UnwoundFrame { function, rules, registers, callers_registers: registers, extent };
            for (register, saved) in registers.iter_mut().zip(frame.rules.saved) {
                if let Some(offset) = saved {
                    *register = stack.word(frame.slot(offset)).unwrap_or(0);
                }
            }
            frame.callers_registers = registers;
            frames.push(frame);
        }
        frames
    }
}
