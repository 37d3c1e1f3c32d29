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
    IN_KERNEL,
    kernel::KernelNames,
    module::{Bytes, Module},
};
use crate::ProcessMemory;

const MAX_FRAMES: usize = 256;
const OUTERMOST: &str = "__libc_start_main";
/// The opcode of x86's `call` with a 32-bit distance.
const DIRECT_CALL: u8 = 0xe8;
/// An unknown address may be in a library that has just been loaded, or in compiled expressions, which stay unknown.
const MAP_AGAIN_AFTER: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, Default)]
pub struct Registers {
    pub instruction: u64,
    pub stack: u64,
    /// These two are 0 where they are not known; x86 has no `link`.
    pub frame: u64,
    pub link: u64,
}

type DeviceAndInode = ((i32, i32), u64);

/// What a capture's processes share.
#[derive(Default)]
pub struct Libraries {
    modules: HashMap<DeviceAndInode, Option<Rc<Module>>>,
    rules: CacheNative<MayAllocateDuringUnwind>,
    pub kernel: Rc<KernelNames>,
}

fn open(pid: i32, map: &MemoryMap) -> Option<Module> {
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

/// One process's code.
pub struct Space {
    pid: i32,
    /// Each with its bias.
    modules: Vec<(Range<u64>, u64, Rc<Module>)>,
    unwinder: UnwinderNative<Bytes, MayAllocateDuringUnwind>,
    mapped_at: Instant,
}

impl Space {
    pub fn new(pid: i32, libraries: &mut Libraries) -> Self {
        let mut space =
            Self { pid, modules: Vec::new(), unwinder: UnwinderNative::new(), mapped_at: Instant::now() };
        space.map(libraries);
        space
    }

    fn map(&mut self, libraries: &mut Libraries) {
        self.mapped_at = Instant::now();
        for map in Process::new(self.pid).and_then(|process| process.maps()).into_iter().flatten() {
            let range = map.address.0..map.address.1;
            let is_file = map.inode != 0 || map.pathname == MMapPath::Vdso;
            if is_file && map.perms.contains(MMPermissions::EXECUTE) && self.module_at(range.start).is_none()
            {
                let key = (map.dev, map.inode);
                // A process that is exiting fails to show a file that the next one will.
                let module = libraries.modules.entry(key).or_default();
                *module = module.take().or_else(|| open(self.pid, &map).map(Rc::new));
                if let Some((module, bias)) =
                    module.as_ref().and_then(|it| Some((it, it.bias(&range, map.offset)?)))
                {
                    self.unwinder.add_module(module.unwinding(range.clone(), bias));
                    self.modules.push((range, bias, Rc::clone(module)));
                }
            }
        }
    }

    fn module_at(&self, address: u64) -> Option<&(Range<u64>, u64, Rc<Module>)> {
        self.modules.iter().find(|module| module.0.contains(&address))
    }

    /// From the innermost frame out, and whether the outermost was reached.
    fn addresses(&self, at: Registers, stack: &[u8], libraries: &mut Libraries) -> (Vec<u64>, bool) {
        let mut word = |address: u64| {
            let bytes = usize::try_from(address.wrapping_sub(at.stack))
                .ok()
                .and_then(|place| stack.get(place..)?.first_chunk());
            // A leaf function's saved registers can lie below its stack pointer, and are not needed.
            bytes
                .copied()
                .map(u64::from_ne_bytes)
                .or((at.stack.wrapping_sub(address) <= 128).then_some(0))
                .ok_or(())
        };
        let first = if cfg!(target_arch = "aarch64") { at.link } else { at.instruction };
        let registers = UnwindRegsNative::new(first, at.stack, at.frame);
        let (mut frames, mut all) = (
            self.unwinder.iter_frames(at.instruction, registers, &mut libraries.rules, &mut word),
            Vec::new(),
        );
        loop {
            match frames.next() {
                Ok(Some(frame)) if all.len() < MAX_FRAMES => all.push(frame.address_for_lookup()),
                ending => return (all, matches!(ending, Ok(None))),
            }
        }
    }

    fn reaches_outermost(&self, addresses: &[u64]) -> bool {
        let is_it = |&at: &u64| {
            self.module_at(at).is_some_and(|(_, bias, it)| it.name_at(at.wrapping_sub(*bias)) == OUTERMOST)
        };
        addresses.iter().rev().take(3).any(is_it)
    }

    /// The kernel does not show a sleeper's frame pointer, and the function at `stuck` is unwound by it. It
    /// lies below a return address, of a call to that function, from which the rest unwinds to the end.
    fn past_frame_pointer(
        &self,
        stuck: u64,
        at: Registers,
        stack: &[u8],
        libraries: &mut Libraries,
    ) -> Option<Vec<u64>> {
        let (range, bias, module) = self.module_at(stuck).filter(|_| cfg!(target_arch = "x86_64"))?;
        let start = module.start_of_function(stuck.wrapping_sub(*bias))?.wrapping_add(*bias);
        let calls_it = |back: u64| {
            let mut call = [0; 5];
            let is_direct = ProcessMemory(self.pid).read(back.wrapping_sub(5), &mut call).is_ok()
                && call[0] == DIRECT_CALL;
            let [_, distance @ ..] = call;
            // A call from another module goes through a table.
            !range.contains(&back)
                || (is_direct && back.wrapping_add_signed(i32::from_le_bytes(distance).into()) == start)
        };
        let words = (at.stack..)
            .step_by(8)
            .zip(stack.as_chunks().0.iter().skip(1).map(|&word| u64::from_ne_bytes(word)));
        let frames = words
            .filter(|&(frame, back)| frame % 16 == 0 && self.module_at(back).is_some() && calls_it(back));
        frames
            .take(8)
            .map(|(frame, _)| self.addresses(Registers { frame, ..at }, stack, libraries).0)
            .find(|all| self.reaches_outermost(all))
    }

    /// The frames from the outermost in, with semicolons between, `root` before them and the `kernel`'s after.
    pub fn fold<'a>(
        &mut self,
        root: &str,
        (at, stack): (Registers, &[u8]),
        kernel: impl Iterator<Item = &'a str>,
        libraries: &mut Libraries,
    ) -> String {
        let (mut addresses, mut is_whole) = self.addresses(at, stack, libraries);
        if self.mapped_at.elapsed() > MAP_AGAIN_AFTER
            && addresses.iter().any(|&it| self.module_at(it).is_none())
        {
            self.map(libraries);
            (addresses, is_whole) = self.addresses(at, stack, libraries);
        }
        // Without its frame pointer, a function that is unwound by that passes for the outermost.
        if at.frame == 0 && !self.reaches_outermost(&addresses) {
            let whole =
                addresses.last().and_then(|&stuck| self.past_frame_pointer(stuck, at, stack, libraries));
            (is_whole, addresses) = (whole.is_some(), whole.unwrap_or(addresses));
        }
        let name = |&address: &u64| {
            self.module_at(address).map(|(_, bias, module)| module.name_at(address.wrapping_sub(*bias)))
        };
        // Past code with no tables, the unwinder guesses.
        let mut names: Vec<_> = addresses.iter().map_while(name).collect();
        if names.len() < addresses.len() {
            names.push("[unknown code]".into());
        } else if !is_whole {
            names.push("[cut short]".into());
        }
        let frames = [root.into()].into_iter().chain(names.into_iter().rev());
        frames.chain(kernel.map(|name| [name, IN_KERNEL].concat())).collect::<Vec<_>>().join(";")
    }
}
