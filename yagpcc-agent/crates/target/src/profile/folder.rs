//! Makes a folded stack, which is a line of function names, of each copy of a stack.

use std::rc::Rc;

use super::{frames::KERNEL_SUFFIX, kernel::KernelSymbols};
use crate::stack::{AddressSpace, Backtrace, StackCopy, UnwindCache};

/// How much of a stack is copied. The server's deepest plans need about half of it.
pub const MAX_STACK_BYTES: u32 = 32 << 10;

/// What a capture's processes share in order to have their stacks folded.
#[derive(Default)]
pub struct StackFolder {
    pub cache: UnwindCache,
    pub kernel: Rc<KernelSymbols>,
}

impl StackFolder {
    /// Joins `root`, the user frames from the outermost in, and then the kernel's.
    pub fn fold<'a>(
        &mut self,
        space: &mut AddressSpace,
        root: &str,
        stack: StackCopy,
        kernel_frames: impl Iterator<Item = &'a str>,
    ) -> String {
        let Backtrace { frames, is_complete } = space.backtrace(stack, &mut self.cache);
        let mut names: Vec<_> = frames.iter().map_while(|frame| space.name_at(frame.address)).collect();
        if names.len() < frames.len() {
            names.push("[unknown code]".into());
        } else if !is_complete {
            names.push("[cut short]".into());
        }
        names.push(root.into());
        names.reverse();
        names.extend(kernel_frames.map(|name| [name, KERNEL_SUFFIX].concat()));
        names.join(";")
    }
}
