//! Statements that run inside another one, as in a function or a trigger.
//!
//! | Uprobe | Yields |
//! |---|---|
//! | `standard_ExecutorStart` | `NESTED_START` |
//! | `standard_ExecutorEnd` | `NESTED_END` |
//! | `FreeQueryDesc` | `NESTED_END` on Greenplum, which waits for its segments inside `ExecutorEnd` |
//! | `standard_ProcessUtility` | `NESTED_UTILITY` |
//! | The instruction after a function's call of `ProcessUtility` | `UTILITY_RETURN` |
//! | `CopyErrorData` | `NESTED_CATCH` |
//!
//! The `standard_` functions open with an instruction that the kernel emulates, whereas their
//! wrappers open with one that it must single-step, at nearly four times the cost.

use aya_ebpf::{macros::uprobe, programs::ProbeContext};
use yagpcc_common::{Memory, Probe, ProbeGeneration, ProbeSet, flag, generator, kind};

use crate::{
    backend::Backend,
    emit::{self, Draft},
    errors::PendingError,
    maps::generation,
    memory::{User, field},
};

/// Defines the program that is attached for all processes.
macro_rules! program {
    ($name:ident, $probe:ident, $handler:ident) => {
        #[uprobe]
        fn $name(context: ProbeContext) {
            let under = generation();
            if let Some(backend) = following(Probe::$probe, under) {
                $handler(backend, &context, under);
            }
        }
    };
}

program!(nested_start, NestedStart, on_start);
program!(nested_end, NestedEnd, on_end);
program!(distributed_end, DistributedEnd, on_distributed_end);
program!(nested_utility, NestedUtility, on_utility);
program!(utility_return, UtilityReturn, on_utility_return);
program!(nested_catch, NestedCatch, on_catch);

#[inline(always)]
pub fn on_start(mut backend: Backend, context: &ProbeContext, under: ProbeGeneration) {
    let server = backend.server;
    let query_desc = context.arg(0).unwrap_or(0);
    let text = User.pointer(field(query_desc, server.query_desc_source_text));
    let stack = stack_pointer(context);
    emit(&mut backend, under, kind::NESTED_START, |backend, draft| {
        draft.record.args = [query_desc, stack, text];
        let greenplum = &server.greenplum;
        if greenplum.is_present() {
            let plan = User.pointer(field(query_desc, greenplum.query_desc_plan));
            draft.record.flags |= match greenplum.generator(&User, plan) {
                generator::GPORCA => flag::OPTIMIZED,
                generator::FALLBACK => flag::FELL_BACK,
                _ => 0,
            };
        }
        if text == User.pointer(server.debug_query_string) {
            draft.record.flags |= flag::OWN_PLAN;
            return;
        }
        if text == User.pointer(field(User.pointer(server.active_portal), server.portal_source_text)) {
            draft.record.flags |= flag::CURSOR;
        }
        draft.read_text(backend, text);
    });
}

#[inline(always)]
pub fn on_end(mut backend: Backend, context: &ProbeContext, under: ProbeGeneration) {
    let server = backend.server;
    let query_desc = context.arg(0).unwrap_or(0);
    let state = User.pointer(field(query_desc, server.query_desc_estate));
    let rows = User.value(field(state, server.estate_rows)).unwrap_or(0);
    emit(&mut backend, under, kind::NESTED_END, |_, draft| draft.record.args = [query_desc, rows, 0]);
}

#[inline(always)]
pub fn on_distributed_end(mut backend: Backend, context: &ProbeContext, under: ProbeGeneration) {
    let query_desc = context.arg(0).unwrap_or(0);
    let rows = User.value(field(query_desc, backend.server.greenplum.query_desc_rows)).unwrap_or(0);
    emit(&mut backend, under, kind::NESTED_END, |_, draft| draft.record.args = [query_desc, rows, 0]);
}

#[inline(always)]
pub fn on_utility(mut backend: Backend, context: &ProbeContext, under: ProbeGeneration) {
    let server = backend.server;
    let text = context.arg(1).unwrap_or(0);
    // Both are read first, since the verifier allows the context only at fixed offsets.
    let [third, fourth] = core::hint::black_box([context.arg::<u32>(2), context.arg(3)]);
    let origin = if server.utility_context_argument == 2 { third } else { fourth };
    if origin == Some(server.utility_subcommand) || text == User.pointer(server.debug_query_string) {
        return;
    }
    let stack = stack_pointer(context);
    emit(&mut backend, under, kind::NESTED_UTILITY, |backend, draft| {
        draft.record.args = [0, stack, text];
        draft.read_text(backend, text);
    });
}

#[inline(always)]
pub fn on_utility_return(mut backend: Backend, context: &ProbeContext, under: ProbeGeneration) {
    let stack = stack_pointer(context);
    emit(&mut backend, under, kind::UTILITY_RETURN, |_, draft| draft.record.args[0] = stack);
}

#[inline(always)]
pub fn on_catch(mut backend: Backend, context: &ProbeContext, under: ProbeGeneration) {
    let Some(error) = PendingError::read(backend.server) else { return };
    let stack = stack_pointer(context);
    emit(&mut backend, under, kind::NESTED_CATCH, |backend, draft| {
        error.describe(backend, draft);
        draft.record.args[1] = stack;
    });
}

/// Sends a record under the generation that let the program run. Under a later one, a start would pass for one
/// whose end is going to be reported.
#[inline(always)]
fn emit(
    backend: &mut Backend,
    under: ProbeGeneration,
    kind: u8,
    fill: impl FnOnce(&mut Backend, &mut Draft),
) {
    emit::emit(backend, kind, |backend, draft| {
        draft.record.generation = under;
        fill(backend, draft);
    });
}

/// Detaching takes a while, and the generation spares the records until then.
#[inline(always)]
fn following(probe: Probe, under: ProbeGeneration) -> Option<Backend> {
    let backend = Backend::current(probe).filter(|_| under.probe_set() == ProbeSet::Nested)?;
    if backend.process.traced != 0 || backend.is_focused() { Some(backend) } else { None }
}

/// With no return probes, this is how the agent tells a callee from a later sibling.
#[inline(always)]
fn stack_pointer(context: &ProbeContext) -> u64 {
    // SAFETY: a uprobe's context is the task's saved registers.
    let registers = unsafe { &*context.regs };
    #[cfg(bpf_target_arch = "x86_64")]
    return registers.rsp;
    #[cfg(bpf_target_arch = "aarch64")]
    return registers.sp;
}
