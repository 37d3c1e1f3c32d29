//! Turns a copy of a stack into function names, by the `.eh_frame` of each module on it.

use std::{
    fs::File,
    ops::Range,
    rc::Rc,
    time::{Duration, Instant},
};

use foldhash::HashMap;
use framehop::{CacheNative, MayAllocateDuringUnwind, UnwindRegsNative, Unwinder, UnwinderNative};
use procfs::process::{MMPermissions, MMapPath, MemoryMap, Process};

use super::{
    frames::KERNEL_SUFFIX,
    kernel::KernelSymbols,
    module::{Module, SectionBytes},
};
use crate::process::ProcessMemory;

/// How much of a stack is copied. The server's deepest plans need about half of it.
pub const MAX_STACK_BYTES: u32 = 32 << 10;
const MAX_FRAMES: usize = 256;
/// How many values are tried for a frame pointer that is not known.
const MAX_FRAME_POINTER_GUESSES: usize = 8;
/// How far below its stack pointer a leaf function may keep things.
const RED_ZONE_BYTES: u64 = 128;
/// The function that a complete stack of a main thread has among its three outermost frames.
const START_FUNCTION: &str = "__libc_start_main";
/// The opcode of x86's `call` with a 32-bit distance.
const DIRECT_CALL: u8 = 0xe8;
/// The least time between two readings of a process's mappings. An unknown address may be in a library
/// that has just been loaded, or in compiled expressions, which stay unknown.
const REMAP_INTERVAL: Duration = Duration::from_secs(1);

/// The registers that unwinding starts from.
#[derive(Clone, Copy, Debug, Default)]
pub struct Registers {
    pub instruction: u64,
    pub stack: u64,
    /// The frame pointer, or 0 if it is not known.
    pub frame: u64,
    /// ARM's link register, or 0 if there is none or it is not known.
    pub link: u64,
}

/// A thread's registers, and its stack from the stack pointer upwards.
#[derive(Clone, Copy)]
pub struct StackCopy<'a> {
    pub registers: Registers,
    pub bytes: &'a [u8],
}

impl StackCopy<'_> {
    /// The word that the stack had at an address.
    fn word(&self, address: u64) -> Option<u64> {
        let offset = usize::try_from(address.wrapping_sub(self.registers.stack)).ok();
        if let Some(&word) = offset.and_then(|offset| self.bytes.get(offset..)?.first_chunk()) {
            return Some(u64::from_ne_bytes(word));
        }
        // A leaf function's saved registers can lie below its stack pointer, and are not needed.
        (self.registers.stack.wrapping_sub(address) <= RED_ZONE_BYTES).then_some(0)
    }
}

/// The result of unwinding a stack.
struct Backtrace {
    /// An address in each frame's function, from the innermost out.
    addresses: Vec<u64>,
    /// Whether the outermost frame was reached.
    is_complete: bool,
}

type DeviceAndInode = ((i32, i32), u64);

/// What a capture's processes share, since they map the same files.
#[derive(Default)]
pub struct UnwindCache {
    modules: HashMap<DeviceAndInode, Rc<Module>>,
    rules: CacheNative<MayAllocateDuringUnwind>,
    pub kernel: Rc<KernelSymbols>,
}

impl UnwindCache {
    /// The module that a process has mapped there. A failure is not remembered: a process that is
    /// exiting fails to show a file that the next one will.
    fn module(&mut self, pid: i32, map: &MemoryMap) -> Option<Rc<Module>> {
        let key = (map.dev, map.inode);
        if let Some(module) = self.modules.get(&key) {
            return Some(Rc::clone(module));
        }
        let module = Rc::new(open_module(pid, map)?);
        self.modules.insert(key, Rc::clone(&module));
        Some(module)
    }
}

fn open_module(pid: i32, map: &MemoryMap) -> Option<Module> {
    let (start, end) = map.address;
    match &map.pathname {
        MMapPath::Path(path) => {
            // It leads to the very file that is mapped, even if that is deleted or in a container.
            let file = File::open(format!("/proc/{pid}/map_files/{start:x}-{end:x}")).ok()?;
            Module::open(path.file_name()?.to_string_lossy().trim_end_matches(" (deleted)"), file, pid)
        }
        MMapPath::Vdso => {
            let mut image = vec![0; usize::try_from(end - start).ok()?];
            ProcessMemory(pid).read(start, &mut image).ok()?;
            Module::in_memory("vdso", &image)
        }
        _ => None,
    }
}

/// A module's code in one process.
struct MappedModule {
    range: Range<u64>,
    /// What the loader has added to its linked addresses.
    bias: u64,
    module: Rc<Module>,
}

impl MappedModule {
    fn name_at(&self, address: u64) -> String {
        self.module.name_at(address.wrapping_sub(self.bias))
    }

    fn start_of_function(&self, address: u64) -> Option<u64> {
        Some(self.module.start_of_function(address.wrapping_sub(self.bias))?.wrapping_add(self.bias))
    }
}

/// The code that one process has mapped.
pub struct AddressSpace {
    pid: i32,
    modules: Vec<MappedModule>,
    unwinder: UnwinderNative<SectionBytes, MayAllocateDuringUnwind>,
    mapped_at: Instant,
}

impl AddressSpace {
    pub fn new(pid: i32, cache: &mut UnwindCache) -> Self {
        let mut space =
            Self { pid, modules: Vec::new(), unwinder: UnwinderNative::new(), mapped_at: Instant::now() };
        space.add_new_modules(cache);
        space
    }

    fn add_new_modules(&mut self, cache: &mut UnwindCache) {
        self.mapped_at = Instant::now();
        let Ok(maps) = Process::new(self.pid).and_then(|process| process.maps()) else { return };
        for map in maps {
            let range = map.address.0..map.address.1;
            let is_module = map.inode != 0 || map.pathname == MMapPath::Vdso;
            if !is_module
                || !map.perms.contains(MMPermissions::EXECUTE)
                || self.module_at(range.start).is_some()
            {
                continue;
            }
            let Some(module) = cache.module(self.pid, &map) else { continue };
            let Some(bias) = module.bias(&range, map.offset) else { continue };
            self.unwinder.add_module(module.for_unwinder(range.clone(), bias));
            self.modules.push(MappedModule { range, bias, module });
        }
    }

    fn module_at(&self, address: u64) -> Option<&MappedModule> {
        self.modules.iter().find(|mapped| mapped.range.contains(&address))
    }

    fn name_at(&self, address: u64) -> Option<String> {
        Some(self.module_at(address)?.name_at(address))
    }

    fn unwind(&self, stack: StackCopy, cache: &mut UnwindCache) -> Backtrace {
        let Registers { instruction, stack: stack_pointer, frame, link } = stack.registers;
        let first = if cfg!(target_arch = "aarch64") { link } else { instruction };
        let registers = UnwindRegsNative::new(first, stack_pointer, frame);
        let mut read_word = |address| stack.word(address).ok_or(());
        let mut frames = self.unwinder.iter_frames(instruction, registers, &mut cache.rules, &mut read_word);
        let mut addresses = Vec::new();
        loop {
            match frames.next() {
                Ok(Some(frame)) if addresses.len() < MAX_FRAMES => addresses.push(frame.address_for_lookup()),
                ending => return Backtrace { addresses, is_complete: matches!(ending, Ok(None)) },
            }
        }
    }

    fn reaches_start(&self, addresses: &[u64]) -> bool {
        let mut outermost = addresses.iter().rev().take(3);
        outermost.any(|&address| self.name_at(address).is_some_and(|name| name == START_FUNCTION))
    }

    /// Whether the instruction before `return_address` is a direct call of `function`.
    fn follows_call_of(&self, return_address: u64, function: u64) -> bool {
        let mut call = [0; 5];
        if ProcessMemory(self.pid).read(return_address.wrapping_sub(5), &mut call).is_err() {
            return false;
        }
        let [opcode, distance @ ..] = call;
        opcode == DIRECT_CALL
            && return_address.wrapping_add_signed(i32::from_le_bytes(distance).into()) == function
    }

    /// Unwinds a stack whose frame pointer is not known, past the function at `stuck`, which needs it.
    ///
    /// The kernel does not show a sleeper's frame pointer. But it points just below a return address,
    /// of a call to that function, from which the rest unwinds to the end.
    fn unwind_by_guessing(&self, stuck: u64, stack: StackCopy, cache: &mut UnwindCache) -> Option<Vec<u64>> {
        if !cfg!(target_arch = "x86_64") {
            return None;
        }
        let mapped = self.module_at(stuck)?;
        let function = mapped.start_of_function(stuck)?;
        let may_return_from_function = |address: u64| {
            // A call from another module goes through a table, and cannot be checked.
            self.module_at(address).is_some()
                && (!mapped.range.contains(&address) || self.follows_call_of(address, function))
        };
        let frame_pointers = (stack.registers.stack..).step_by(8);
        let words_above = stack.bytes.as_chunks().0.iter().skip(1).map(|&word| u64::from_ne_bytes(word));
        let guesses = frame_pointers
            .zip(words_above)
            .filter(|&(frame, above)| frame % 16 == 0 && may_return_from_function(above));
        for (frame, _) in guesses.take(MAX_FRAME_POINTER_GUESSES) {
            let registers = Registers { frame, ..stack.registers };
            let backtrace = self.unwind(StackCopy { registers, ..stack }, cache);
            if self.reaches_start(&backtrace.addresses) {
                return Some(backtrace.addresses);
            }
        }
        None
    }

    /// Unwinds a stack as far as it can be, with a new look at the mappings or a guessed frame pointer if need be.
    fn backtrace(&mut self, stack: StackCopy, cache: &mut UnwindCache) -> Backtrace {
        let mut backtrace = self.unwind(stack, cache);
        if self.mapped_at.elapsed() > REMAP_INTERVAL
            && backtrace.addresses.iter().any(|&address| self.module_at(address).is_none())
        {
            self.add_new_modules(cache);
            backtrace = self.unwind(stack, cache);
        }
        // Without its frame pointer, a function that is unwound by that passes for the outermost.
        if stack.registers.frame == 0 && !self.reaches_start(&backtrace.addresses) {
            match backtrace.addresses.last().and_then(|&stuck| self.unwind_by_guessing(stuck, stack, cache)) {
                Some(addresses) => backtrace = Backtrace { addresses, is_complete: true },
                None => backtrace.is_complete = false,
            }
        }
        backtrace
    }

    /// Makes a folded stack: `root`, the user frames from the outermost in, and then the kernel's.
    pub fn fold<'a>(
        &mut self,
        root: &str,
        stack: StackCopy,
        kernel_frames: impl Iterator<Item = &'a str>,
        cache: &mut UnwindCache,
    ) -> String {
        let Backtrace { addresses, is_complete } = self.backtrace(stack, cache);
        // Past code with no tables, the unwinder guesses.
        let mut frames: Vec<_> = addresses.iter().map_while(|&address| self.name_at(address)).collect();
        if frames.len() < addresses.len() {
            frames.push("[unknown code]".into());
        } else if !is_complete {
            frames.push("[cut short]".into());
        }
        frames.push(root.into());
        frames.reverse();
        frames.extend(kernel_frames.map(|name| [name, KERNEL_SUFFIX].concat()));
        frames.join(";")
    }
}
