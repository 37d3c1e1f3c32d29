//! Decides where each uprobe goes in one executable, or that it cannot fire there.
//!
//! An exported function keeps its symbol even if nothing calls it any more. With link-time
//! optimization the compiler may copy it into its callers, clone it for some of them, or split it
//! into a header, which it copies, and a body. So a probe goes on a function's entry only if the
//! callers that matter are seen to go there. Otherwise it goes on the body, or on something that
//! every copy has to do.

use iced_x86::{FlowControl, Instruction, Mnemonic, OpKind, Register};
use yagpcc_common::{Probe, SiteKind};

use super::{
    Binary,
    code::{Code, extent, target_outside, writes_any, writes_outside_stack},
    probe_points::{Caller, ProbePoint},
};

const ENDBR64: [u8; 4] = [0xf3, 0x0f, 0x1e, 0xfa];

/// glibc before 2.33 exports only the last two.
const STAT_FUNCTIONS: [&str; 4] = ["stat", "stat64", "__xstat", "__xstat64"];

/// An instruction that takes a uprobe.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Site {
    pub kind: SiteKind,
    /// From the start of the file, which is how uprobes name it.
    pub offset: u64,
    /// The kernel emulates a push, and steps through the others at twice the cost.
    pub is_single_stepped: bool,
}

/// The sites of one probe, or why it cannot fire.
pub type Placement = Result<Vec<Site>, String>;

const fn is_push(code: &[u8]) -> bool {
    matches!(code, [0x50..=0x57, ..] | [0x41, 0x50..=0x57, ..])
}

fn site(binary: &Binary, kind: SiteKind, address: u64) -> Option<Site> {
    let is_single_stepped = !is_push(&binary.bytes(address, 2)?);
    Some(Site { kind, offset: binary.file_offset(address)?, is_single_stepped })
}

fn sites(binary: &Binary, kind: SiteKind, addresses: &[u64]) -> Option<Vec<Site>> {
    addresses.iter().map(|&address| site(binary, kind, address)).collect()
}

/// The site at the start of a function. `endbr64` changes nothing, so a push after it does as well, for less.
fn entry(binary: &Binary, function: u64) -> Option<Vec<Site>> {
    let start = binary.bytes(function, ENDBR64.len() + 2)?;
    let skipped = if start.strip_prefix(&ENDBR64).is_some_and(is_push) { ENDBR64.len() } else { 0 };
    sites(binary, SiteKind::Entry, &[function.checked_add(skipped as u64)?])
}

fn is_indirect(instruction: &Instruction) -> bool {
    matches!(instruction.flow_control(), FlowControl::IndirectCall | FlowControl::IndirectBranch)
}

struct Placer<'a, 'elf> {
    binary: &'a Binary,
    code: &'a Code<'elf>,
    point: &'a ProbePoint,
}

impl Placer<'_, '_> {
    fn address(&self, name: &str) -> Option<u64> {
        self.binary.symbol(name).ok().map(|symbol| symbol.address)
    }

    /// Whether `caller` calls `targets` from at least `wanted` places; `None` if its code is not there to read.
    fn has_calls(&self, caller: &Caller, targets: &[u64], wanted: usize) -> Option<bool> {
        let root = self.address(caller.function)?;
        self.code.bounds(root)?;
        let wrapper = self.point.wrapper.and_then(|name| self.address(name));
        let mut found = 0;
        let mut functions = self.code.walk(root, wrapper);
        Some(functions.any(|function| {
            found += self.code.calls_from(function).iter().filter(|target| targets.contains(target)).count();
            found >= wanted
        }))
    }

    /// The first caller that has some way round all of `targets`.
    fn bypassing_caller(&self, targets: &[u64]) -> Option<&Caller> {
        self.point.callers.iter().find(|caller| self.has_calls(caller, targets, caller.calls) == Some(false))
    }

    /// The body of a split function, if callers go there directly. The function must be a mere header:
    /// one that either does nothing, or calls the body with the probed arguments as they came.
    fn split_body(&self, function: u64) -> Option<u64> {
        let header = self.code.function(function)?;
        let bounds = extent(&header);
        let mut targets = header.iter().filter_map(|instruction| target_outside(instruction, &bounds));
        let body = targets.next()?;
        if targets.any(|other| other != body) || self.code.is_exported(body) {
            return None;
        }
        let has_effects = header.iter().any(|instruction| {
            is_indirect(instruction)
                || writes_outside_stack(instruction)
                || writes_any(instruction, self.point.arguments)
        });
        if has_effects || self.code.bounds(body)?.start != body {
            return None;
        }
        let is_called =
            self.point.callers.iter().any(|caller| self.has_calls(caller, &[body], 1) == Some(true));
        is_called.then_some(body)
    }

    /// Where one function is about to call `PqCommMethods->putmessage('C', tag, length)`. It is `None`
    /// if some such call has no instruction before it at which the tag is certain to be in its register.
    fn tag_sends_in(&self, function: u64, methods: u64) -> Option<Vec<u64>> {
        let code = self.code.function(function).unwrap_or_default();
        let uses_methods = code.iter().any(|instruction| {
            instruction.is_ip_rel_memory_operand() && instruction.ip_rel_memory_address() == methods
        });
        let mut found = Vec::new();
        for (index, load) in code.iter().enumerate() {
            let loads_message_type = load.mnemonic() == Mnemonic::Mov
                && load.op0_register() == Register::EDI
                && load.op1_kind() == OpKind::Immediate32
                && load.immediate32() == u32::from(b'C');
            if !uses_methods || !loads_message_type {
                continue;
            }
            let rest = &code[index..];
            let call_index = rest.iter().position(|next| next.flow_control() != FlowControl::Next)?;
            let call = &rest[call_index];
            if call.flow_control() == FlowControl::Call {
                continue;
            }
            // The call itself takes no probe, since the kernel's stepping would leave a shadow stack behind.
            let last = &rest[call_index - 1];
            let between = load.next_ip()..=last.ip();
            let is_shared = code.iter().any(|jump| between.contains(&jump.near_branch_target()));
            if !is_indirect(call) || is_shared || writes_any(last, &[Register::RSI]) {
                return None;
            }
            found.push(last.ip());
        }
        Some(found)
    }

    /// Every copy of `EndCommand` sends the tag, through a pointer that no compiler can see past.
    fn tag_sends(&self, end_command: u64) -> Option<Vec<Site>> {
        let methods = self.address("PqCommMethods")?;
        let mut found = Vec::new();
        for function in self.code.walk(self.address("PostgresMain")?, Some(end_command)) {
            found.extend(self.tag_sends_in(function, methods)?);
        }
        if found.is_empty() {
            return None;
        }
        sites(self.binary, SiteKind::CommandTag, &found)
    }

    /// The stubs of these library functions, if the probed function's callers go through them.
    /// Code that was compiled with `-fno-plt` does not, even where the executable has a stub.
    fn library_calls(&self, kind: SiteKind, names: &[&str]) -> Option<Vec<Site>> {
        let jumps = self.code.library_stubs(names);
        let starts: Vec<_> =
            jumps.iter().flat_map(|&jump| [jump, jump.wrapping_sub(ENDBR64.len() as u64)]).collect();
        if self.bypassing_caller(&starts).is_some() {
            return None;
        }
        sites(self.binary, kind, &jumps)
    }

    /// The server learns a temporary file's size with `stat`, and then deletes it with `unlink`.
    fn file_deletions(&self) -> Option<Vec<Site>> {
        let mut found = self.library_calls(SiteKind::Stat, &STAT_FUNCTIONS)?;
        found.extend(self.library_calls(SiteKind::Unlink, &["unlink"])?);
        Some(found)
    }

    /// The instruction after each of the callers' calls of `function` or of its wrapper. A probe there
    /// sees the return without touching the stack, as a return probe would. A call that is not found
    /// costs only that: the tracker then infers the end, and marks it.
    fn after_calls(&self, function: u64) -> Vec<Site> {
        let wrapper = self.point.wrapper.and_then(|name| self.address(name));
        let is_probed = |target: u64| target == function || Some(target) == wrapper;
        let mut found = Vec::new();
        for root in self.point.callers.iter().filter_map(|caller| self.address(caller.function)) {
            for reached in self.code.walk(root, None) {
                if !self.code.calls_from(reached).iter().copied().any(is_probed) {
                    continue;
                }
                let code = self.code.function(reached).unwrap_or_default();
                for (call, next) in code.iter().zip(code.iter().skip(1)) {
                    let calls_it =
                        call.flow_control() == FlowControl::Call && is_probed(call.near_branch_target());
                    // A call takes no probe, since the kernel's stepping would leave a shadow stack behind.
                    let takes_probe =
                        matches!(next.flow_control(), FlowControl::Next | FlowControl::UnconditionalBranch);
                    if calls_it && takes_probe {
                        found.push(next.ip());
                    }
                }
            }
        }
        found.sort_unstable();
        found.dedup();
        sites(self.binary, SiteKind::AfterCall, &found).unwrap_or_default()
    }

    fn place(&self, function: u64) -> Placement {
        if self.point.probe == Probe::UtilityReturn {
            return Ok(self.after_calls(function));
        }
        // The header of this one tests `track_counts`, and spill is measured whatever that says.
        let body = if self.point.probe == Probe::TempFile { None } else { self.split_body(function) };
        let entries: Vec<_> = body.into_iter().chain([function]).collect();
        let Some(caller) = self.bypassing_caller(&entries) else {
            return entry(self.binary, body.unwrap_or(function)).ok_or_else(|| unreadable(self.point));
        };
        let substitute = match self.point.probe {
            Probe::TempFile => self.file_deletions(),
            Probe::Complete => self.tag_sends(function),
            _ => None,
        };
        substitute.ok_or_else(|| {
            format!(
                "the probe on {} cannot fire, because the compiler has given {} a copy of that function",
                self.point.function, caller.function
            )
        })
    }
}

fn unreadable(point: &ProbePoint) -> String {
    format!("the code of {} cannot be read", point.function)
}

/// Without `code` nothing can be checked, and the probe goes on the function's entry, or for a return, nowhere.
pub fn place(binary: &Binary, code: Option<&Code>, point: &ProbePoint) -> Placement {
    let function = binary.symbol(point.function).map_err(|lacking| lacking.0)?.address;
    match code {
        Some(code) => Placer { binary, code, point }.place(function),
        None if point.probe == Probe::UtilityReturn => Ok(Vec::new()),
        None => entry(binary, function).ok_or_else(|| unreadable(point)),
    }
}
