//! Turns a copy of a stack into the calls that it holds, by the `.eh_frame` of each module on it.

use std::{
    fs::File,
    ops::Range,
    sync::Arc,
    time::{Duration, Instant},
};

use foldhash::HashMap;
use framehop::{
    CacheNative, FrameAddress, MayAllocateDuringUnwind, UnwindRegsNative, Unwinder, UnwinderNative,
};
use procfs::process::{MMPermissions, MMapPath, MemoryMap, Process};

use super::{
    compiled,
    copy::{Registers, StackCopy},
    module::{FrameRules, Module, SectionBytes},
};
use crate::process::ProcessMemory;

const MAX_FRAMES: usize = 256;
/// How many values are tried for a frame pointer that is not known.
const MAX_FRAME_POINTER_GUESSES: usize = 8;
/// The function that a complete stack of a main thread has among its three outermost frames.
const START_FUNCTION: &str = "__libc_start_main";
/// The opcode of x86's `call` with a 32-bit distance.
const DIRECT_CALL: u8 = 0xe8;
/// The least time between two readings of a process's mappings. An unknown address may be in a library
/// that has just been loaded, or in expressions that have just been compiled.
const REMAP_INTERVAL: Duration = Duration::from_secs(1);

/// Where one call on a stack has got to.
#[derive(Clone, Copy)]
pub struct FramePosition {
    /// An address in its function.
    pub address: u64,
    pub stack_pointer: u64,
}

/// The result of unwinding a stack.
pub struct Backtrace {
    /// From the innermost out. Only the last can be in unknown code.
    pub frames: Vec<FramePosition>,
    /// Whether the outermost frame was reached.
    pub is_complete: bool,
}

type DeviceAndInode = ((i32, i32), u64);

/// What processes share, since they map the same files.
#[derive(Default)]
pub struct UnwindCache {
    modules: HashMap<DeviceAndInode, Arc<Module>>,
    rules: CacheNative<MayAllocateDuringUnwind>,
}

impl UnwindCache {
    /// The module that a process has mapped there. A failure is not remembered: a process that is
    /// exiting fails to show a file that the next one will.
    fn module(&mut self, pid: i32, map: &MemoryMap) -> Option<Arc<Module>> {
        let key = (map.dev, map.inode);
        if let Some(module) = self.modules.get(&key) {
            return Some(Arc::clone(module));
        }
        let module = Arc::new(open_module(pid, map)?);
        self.modules.insert(key, Arc::clone(&module));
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
    module: Arc<Module>,
}

impl MappedModule {
    fn name_at(&self, address: u64) -> String {
        self.module.name_at(address.wrapping_sub(self.bias))
    }

    fn start_of_function(&self, address: u64) -> Option<u64> {
        Some(self.module.start_of_function(address.wrapping_sub(self.bias))?.wrapping_add(self.bias))
    }
}

/// The code that one process has mapped. A module is read when a stack first leads into it.
pub struct AddressSpace {
    pid: i32,
    /// The mappings of code that are not among `modules` yet.
    unread: Vec<MemoryMap>,
    modules: Vec<MappedModule>,
    unwinder: UnwinderNative<SectionBytes, MayAllocateDuringUnwind>,
    mapped_at: Option<Instant>,
}

impl AddressSpace {
    pub fn new(pid: i32) -> Self {
        Self {
            pid,
            unread: Vec::new(),
            modules: Vec::new(),
            unwinder: UnwinderNative::new(),
            mapped_at: None,
        }
    }

    /// Reads every module now, so that stacks can be unwound after the process has exited.
    pub fn read_all(&mut self, cache: &mut UnwindCache) {
        self.remap();
        for map in std::mem::take(&mut self.unread) {
            self.read_module(&map, cache);
        }
    }

    /// Looks at the process's mappings again.
    fn remap(&mut self) {
        self.mapped_at = Some(Instant::now());
        let Ok(maps) = Process::new(self.pid).and_then(|process| process.maps()) else { return };
        // Each statement's compiled code can take the place of the last one's.
        for stale in self.modules.extract_if(.., |mapped| mapped.module.compiled_code.is_some()) {
            self.unwinder.remove_module(stale.range.start);
        }
        let is_code = |map: &&MemoryMap| map.perms.contains(MMPermissions::EXECUTE);
        if maps.iter().filter(is_code).any(|map| map.pathname == MMapPath::Anonymous) {
            for module in compiled::modules(self.pid, &maps.0) {
                self.add(module.compiled_code.clone().unwrap_or_default(), 0, Arc::new(module));
            }
        }
        let is_unread = |map: &&MemoryMap| {
            (map.inode != 0 || map.pathname == MMapPath::Vdso) && self.module_at(map.address.0).is_none()
        };
        self.unread = maps.iter().filter(is_code).filter(is_unread).cloned().collect();
    }

    fn read_module(&mut self, map: &MemoryMap, cache: &mut UnwindCache) {
        let range = map.address.0..map.address.1;
        if let Some(module) = cache.module(self.pid, map)
            && let Some(bias) = module.bias(&range, map.offset)
        {
            self.add(range, bias, module);
        }
    }

    fn add(&mut self, range: Range<u64>, bias: u64, module: Arc<Module>) {
        if self.modules.iter().all(|other| other.range.end <= range.start || range.end <= other.range.start) {
            self.unwinder.add_module(module.for_unwinder(range.clone(), bias));
            self.modules.push(MappedModule { range, bias, module });
        }
    }

    fn module_at(&self, address: u64) -> Option<&MappedModule> {
        self.modules.iter().find(|mapped| mapped.range.contains(&address))
    }

    /// Whether an address is in a module, which is read now if it has not been.
    fn knows(&mut self, address: u64, cache: &mut UnwindCache) -> bool {
        if self.module_at(address).is_some() {
            return true;
        }
        if let Some(place) =
            self.unread.iter().position(|map| (map.address.0..map.address.1).contains(&address))
        {
            let map = self.unread.swap_remove(place);
            self.read_module(&map, cache);
        }
        self.module_at(address).is_some()
    }

    pub fn name_at(&self, address: u64) -> Option<String> {
        Some(self.module_at(address)?.name_at(address))
    }

    /// The address of the function that holds an address, with its rules there.
    pub(super) fn rules_at(&self, address: u64) -> Option<(u64, Arc<FrameRules>)> {
        let mapped = self.module_at(address)?;
        let rules = mapped.module.rules_at(address.wrapping_sub(mapped.bias))?;
        Some((rules.start.wrapping_add(mapped.bias), rules))
    }

    fn unwind(&mut self, stack: StackCopy, cache: &mut UnwindCache) -> Backtrace {
        let Registers { instruction, stack: stack_pointer, frame, link, .. } = stack.registers;
        let first = if cfg!(target_arch = "aarch64") { link } else { instruction };
        let mut registers = UnwindRegsNative::new(first, stack_pointer, frame);
        let mut read_word = |address| stack.word(address).ok_or(());
        let mut frames = Vec::new();
        let mut next = Some(FrameAddress::from_instruction_pointer(instruction));
        while let Some(frame) = next.filter(|_| frames.len() < MAX_FRAMES) {
            let address = frame.address_for_lookup();
            frames.push(FramePosition { address, stack_pointer: registers.sp() });
            // In code with no tables, the unwinder would guess.
            if !self.knows(address, cache) {
                break;
            }
            match self.unwinder.unwind_frame(frame, &mut registers, &mut cache.rules, &mut read_word) {
                Ok(Some(returns_to)) => next = FrameAddress::from_return_address(returns_to),
                Ok(None) => return Backtrace { frames, is_complete: true },
                Err(_) => break,
            }
        }
        Backtrace { frames, is_complete: false }
    }

    fn reaches_start(&self, backtrace: &Backtrace) -> bool {
        let mut outermost = backtrace.frames.iter().rev().take(3);
        outermost.any(|frame| self.name_at(frame.address).is_some_and(|name| name == START_FUNCTION))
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
    fn unwind_by_guessing(
        &mut self,
        stuck: u64,
        stack: StackCopy,
        cache: &mut UnwindCache,
    ) -> Option<Backtrace> {
        if !cfg!(target_arch = "x86_64") {
            return None;
        }
        let mapped = self.module_at(stuck)?;
        let function = mapped.start_of_function(stuck)?;
        let may_return_from_function = |address: u64| {
            // A call from another module goes through a table, and cannot be checked.
            let is_unread = self.unread.iter().any(|map| (map.address.0..map.address.1).contains(&address));
            (is_unread || self.module_at(address).is_some())
                && (!mapped.range.contains(&address) || self.follows_call_of(address, function))
        };
        let frame_pointers = (stack.registers.stack..).step_by(8);
        let words_above = stack.bytes.as_chunks().0.iter().skip(1).map(|&word| u64::from_ne_bytes(word));
        let guesses = frame_pointers
            .zip(words_above)
            .filter(|&(frame, above)| frame % 16 == 0 && may_return_from_function(above));
        let guesses: Vec<_> = guesses.take(MAX_FRAME_POINTER_GUESSES).collect();
        for (frame, _) in guesses {
            let registers = Registers { frame, ..stack.registers };
            let backtrace = self.unwind(StackCopy { registers, ..stack }, cache);
            if self.reaches_start(&backtrace) {
                return Some(Backtrace { is_complete: true, ..backtrace });
            }
        }
        None
    }

    /// Whether a backtrace may have ended early because the process has mapped other code since the last look.
    fn may_be_outdated(&self, backtrace: &Backtrace) -> bool {
        let is_in_doubt = |frame: &FramePosition| {
            self.module_at(frame.address).is_none_or(|mapped| mapped.module.compiled_code.is_some())
        };
        !backtrace.is_complete
            && self.mapped_at.is_none_or(|at| at.elapsed() > REMAP_INTERVAL)
            && backtrace.frames.iter().any(is_in_doubt)
    }

    /// Unwinds a stack as far as it can be, with a new look at the mappings or a guessed frame pointer if need be.
    pub fn backtrace(&mut self, stack: StackCopy, cache: &mut UnwindCache) -> Backtrace {
        let mut backtrace = self.unwind(stack, cache);
        if self.may_be_outdated(&backtrace) {
            self.remap();
            backtrace = self.unwind(stack, cache);
        }
        // Without its frame pointer, a function that is unwound by that passes for the outermost.
        if stack.registers.frame == 0 && !self.reaches_start(&backtrace) {
            let stuck = backtrace.frames.last().map(|frame| frame.address);
            match stuck.and_then(|stuck| self.unwind_by_guessing(stuck, stack, cache)) {
                Some(whole) => backtrace = whole,
                None => backtrace.is_complete = false,
            }
        }
        backtrace
    }
}
