//! Decides where each uprobe goes in one file, or that it cannot fire there.
//!
//! An exported function keeps its symbol even if nothing calls it any more. With link-time
//! optimization the compiler may copy it into its callers, clone it for some of them, or split it
//! into a header, which it copies, and a body. So a probe goes on a function's entry only if the
//! callers that matter are seen to go there. Otherwise it goes on the body, or on something that
//! every copy has to do.

use iced_x86::{FlowControl, Mnemonic, OpKind, Register};
use yagpcc_common::{Probe, SiteKind};

use super::{
    call_graph::CallGraph,
    code::x86::{
        branch_target, extent, is_indirect, relative_address, target_outside, writes_any,
        writes_outside_stack,
    },
    object_file::ObjectFile,
    probe_points::{KnownCaller, ProbePoint},
};

/// The instruction that starts a function in code with control-flow protection.
const ENDBR64: [u8; 4] = [0xf3, 0x0f, 0x1e, 0xfa];

/// The names of `stat` in libc. glibc before 2.33 exports only the last two.
const STAT_FUNCTIONS: [&str; 4] = ["stat", "stat64", "__xstat", "__xstat64"];

/// An instruction that takes a uprobe.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Site {
    pub kind: SiteKind,
    /// Its offset from the start of the file, which is how a uprobe names it.
    pub offset: u64,
    /// Whether the kernel steps through the instruction, at twice the cost. It emulates a push instead.
    pub is_single_stepped: bool,
}

/// The sites of one probe, or why it cannot fire.
pub type Placement = Result<Vec<Site>, String>;

const fn is_push(code: &[u8]) -> bool {
    matches!(code, [0x50..=0x57, ..] | [0x41, 0x50..=0x57, ..])
}

fn site(file: &ObjectFile, kind: SiteKind, address: u64) -> Option<Site> {
    let is_single_stepped = !is_push(&file.bytes(address, 2)?);
    Some(Site { kind, offset: file.file_offset(address)?, is_single_stepped })
}

fn sites(file: &ObjectFile, kind: SiteKind, addresses: &[u64]) -> Option<Vec<Site>> {
    addresses.iter().map(|&address| site(file, kind, address)).collect()
}

/// The site at the start of a function. `endbr64` changes nothing, so a push after it does as well, for less.
fn entry_sites(file: &ObjectFile, function: u64) -> Option<Vec<Site>> {
    let start = file.bytes(function, ENDBR64.len() + 2)?;
    let skipped = if start.strip_prefix(&ENDBR64).is_some_and(is_push) { ENDBR64.len() } else { 0 };
    sites(file, SiteKind::Entry, &[function.checked_add(skipped as u64)?])
}

/// Places one probe in one file.
struct Placer<'a, 'elf> {
    file: &'a ObjectFile,
    graph: &'a CallGraph<'a, 'elf>,
    point: &'a ProbePoint,
}

impl Placer<'_, '_> {
    fn address(&self, name: &str) -> Option<u64> {
        self.file.symbol(name).map(|symbol| symbol.address)
    }

    /// Whether `caller` calls `targets` from at least `wanted` places; `None` if its code is not there to read.
    fn has_calls(&self, caller: &KnownCaller, targets: &[u64], wanted: usize) -> Option<bool> {
        let root = self.address(caller.function)?;
        self.graph.bounds(root)?;
        let wrapper = self.point.wrapper.and_then(|name| self.address(name));
        let mut found = 0;
        for function in self.graph.walk(root, wrapper) {
            found += self.graph.calls_from(function).iter().filter(|target| targets.contains(target)).count();
            if found >= wanted {
                return Some(true);
            }
        }
        Some(false)
    }

    /// The first caller that has some way round all of `targets`.
    fn bypassing_caller(&self, targets: &[u64]) -> Option<&KnownCaller> {
        self.point.callers.iter().find(|caller| self.has_calls(caller, targets, caller.calls) == Some(false))
    }

    /// The body of a split function, if callers go there directly. The function must be a mere header:
    /// one that either does nothing, or calls the body with the probed arguments as they came.
    fn split_body(&self, function: u64) -> Option<u64> {
        let header = self.graph.function(function)?;
        let bounds = extent(&header);
        let mut targets =
            header.iter().filter_map(|instruction| target_outside(self.file, instruction, &bounds));
        let body = targets.next()?;
        if targets.any(|other| other != body) || self.graph.is_exported(body) {
            return None;
        }
        let has_effects = header.iter().any(|instruction| {
            is_indirect(instruction)
                || writes_outside_stack(instruction)
                || writes_any(instruction, self.point.arguments)
        });
        if has_effects || self.graph.bounds(body)?.start != body {
            return None;
        }
        let is_called =
            self.point.callers.iter().any(|caller| self.has_calls(caller, &[body], 1) == Some(true));
        is_called.then_some(body)
    }

    /// Where one function is about to call `PqCommMethods->putmessage('C', tag, length)`. It is `None`
    /// if some such call has no instruction before it at which the tag is certain to be in its register.
    fn tag_sends_in(&self, function: u64, methods: u64) -> Option<Vec<u64>> {
        let code = self.graph.function(function).unwrap_or_default();
        let is_methods =
            |address| address == methods || self.file.linkage.got_target(address) == Some(methods);
        let uses_methods = code.iter().filter_map(relative_address).any(is_methods);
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
            if call.mnemonic() == Mnemonic::Call && branch_target(self.file, call).is_some() {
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

    /// The sites where a command tag is sent, which stand in for `EndCommand`. Every copy of that
    /// function sends the tag, through a pointer that no compiler can see past.
    fn tag_send_sites(&self, end_command: u64) -> Option<Vec<Site>> {
        let methods = self.address("PqCommMethods")?;
        let mut found = Vec::new();
        for function in self.graph.walk(self.address("PostgresMain")?, Some(end_command)) {
            found.extend(self.tag_sends_in(function, methods)?);
        }
        if found.is_empty() {
            return None;
        }
        sites(self.file, SiteKind::CommandTag, &found)
    }

    /// The sites in the PLT stubs of these libc functions, if the probed function's callers go through them.
    /// Code that was compiled with `-fno-plt` does not, even where the file has a stub.
    fn libc_call_sites(&self, kind: SiteKind, names: &[&str]) -> Option<Vec<Site>> {
        let jumps = self.graph.plt_stubs(names);
        let starts: Vec<_> =
            jumps.iter().flat_map(|&jump| [jump, jump.wrapping_sub(ENDBR64.len() as u64)]).collect();
        if self.bypassing_caller(&starts).is_some() {
            return None;
        }
        sites(self.file, kind, &jumps)
    }

    /// The sites that stand in for `pgstat_report_tempfile`. The server learns a temporary file's size
    /// with `stat`, and then deletes it with `unlink`.
    fn file_deletion_sites(&self) -> Option<Vec<Site>> {
        let mut found = self.libc_call_sites(SiteKind::Stat, &STAT_FUNCTIONS)?;
        found.extend(self.libc_call_sites(SiteKind::Unlink, &["unlink"])?);
        Some(found)
    }

    /// The instruction after each of the callers' calls of `function` or of its wrapper. A probe there
    /// sees the return without touching the stack, as a return probe would. A call that is not found
    /// costs only that: the tracker then infers the end, and marks it.
    fn return_sites(&self, function: u64) -> Vec<Site> {
        let wrapper = self.point.wrapper.and_then(|name| self.address(name));
        let is_probed = |target: u64| target == function || Some(target) == wrapper;
        let mut found = Vec::new();
        for root in self.point.callers.iter().filter_map(|caller| self.address(caller.function)) {
            for reached in self.graph.walk(root, None) {
                if !self.graph.calls_from(reached).iter().copied().any(is_probed) {
                    continue;
                }
                let code = self.graph.function(reached).unwrap_or_default();
                for (call, next) in code.iter().zip(code.iter().skip(1)) {
                    let calls_it = call.mnemonic() == Mnemonic::Call
                        && branch_target(self.file, call).is_some_and(is_probed);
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
        sites(self.file, SiteKind::AfterCall, &found).unwrap_or_default()
    }

    fn place(&self, function: u64) -> Placement {
        if self.point.probe == Probe::UtilityReturn {
            return Ok(self.return_sites(function));
        }
        // The header of this one tests `track_counts`, and spill is measured whatever that says.
        let body = if self.point.probe == Probe::TempFile { None } else { self.split_body(function) };
        let entries: Vec<_> = body.into_iter().chain([function]).collect();
        let Some(caller) = self.bypassing_caller(&entries) else {
            return entry_sites(self.file, body.unwrap_or(function)).ok_or_else(|| unreadable(self.point));
        };
        let substitute = match self.point.probe {
            Probe::TempFile => self.file_deletion_sites(),
            Probe::Complete => self.tag_send_sites(function),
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

/// Finds the sites of a probe on functions that are called only through pointers, and so cannot be inlined.
pub fn place_on_entries(file: &ObjectFile, point: &ProbePoint, functions: &[u64]) -> Placement {
    let sites: Option<Vec<_>> = functions.iter().map(|&function| entry_sites(file, function)).collect();
    Ok(sites.ok_or_else(|| unreadable(point))?.concat())
}

/// Finds the sites of one probe, whose function is at the address `function` of `file`.
///
/// Without a call graph nothing can be checked. The probe then goes on the function's entry or, if it
/// is for a return, nowhere. Nor is a caller in another file checked: it can only call by name.
pub fn place(file: &ObjectFile, graph: Option<&CallGraph>, point: &ProbePoint, function: u64) -> Placement {
    match graph {
        Some(graph) => Placer { file, graph, point }.place(function),
        None if point.probe == Probe::UtilityReturn => Ok(Vec::new()),
        None => entry_sites(file, function).ok_or_else(|| unreadable(point)),
    }
}
