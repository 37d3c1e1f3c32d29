//! The `sampled` level: looks at a backend whose cost does not grow with the rate of statements.
//!
//! | Hook | Yields |
//! |---|---|
//! | A `cpu-clock` event on each CPU | `OBSERVED`, for the backend that it interrupts |
//! | Uprobe `BeginReportingGUCOptions` | `LOGIN`, which no socket hook is there to see |

use aya_ebpf::{
    macros::{perf_event, uprobe},
    programs::{PerfEventContext, ProbeContext},
};
use yagpcc_common::{Memory, Probe, ProbeSet, flag, flushes, kind, occasion, role};

use crate::{
    backend::{Backend, is_main_thread},
    emit::{Draft, with_draft},
    maps::generation,
    memory::User,
};

#[perf_event]
fn tick(_: PerfEventContext) {
    let Some(mut backend) = Backend::current(Probe::Tick) else { return };
    if is_sampled() && is_main_thread() && is_client(&mut backend) {
        observe(&mut backend, occasion::TICK);
    }
}

#[uprobe]
fn login(_: ProbeContext) {
    let Some(mut backend) = Backend::current(Probe::Login) else { return };
    if is_sampled() && backend.process.role == role::UNKNOWN && backend.find_status_entry() {
        with_draft(&mut backend, Backend::announce);
    }
}

#[inline(always)]
pub fn is_sampled() -> bool {
    generation().probe_set() == ProbeSet::Sampled
}

/// Whether it is a client's backend. One whose login was missed is announced once it runs a statement.
#[inline(always)]
pub fn is_client(backend: &mut Backend) -> bool {
    // `MyProcPort` and `am_walsender` are final by the time that there is a statement.
    if backend.process.role == role::UNKNOWN
        && User.pointer(backend.server.debug_query_string) != 0
        && backend.find_status_entry()
    {
        with_draft(backend, Backend::announce);
    }
    backend.process.role == role::CLIENT
}

/// Reports what the backend is doing, and returns whether it is idle.
#[inline(always)]
pub fn observe(backend: &mut Backend, occasion: u64) -> bool {
    let mut is_idle = false;
    with_draft(backend, |backend, draft| is_idle = report(backend, draft, occasion));
    is_idle
}

/// Like [`observe`], with a draft that is at hand.
#[inline(always)]
pub fn report(backend: &mut Backend, draft: &mut Draft, occasion: u64) -> bool {
    let server = backend.server;
    if !draft.read_status(backend) || draft.status(server.status.pid) as u32 == 0 {
        return false;
    }
    let state = draft.status(server.status.state) as u32;
    let is_idle = server.status.is_idle(state);
    let activity_start = draft.status(server.status.activity_start).cast_signed();
    if !is_idle && state != server.status.running_state {
        return false;
    }
    draft.begin(backend, kind::OBSERVED);
    draft.record.changes = draft.changes();
    draft.record.args[0] = occasion;
    draft.record.args[1] = activity_start.cast_unsigned();
    if server.status.query_id != 0 {
        draft.record.args[2] = draft.status(server.status.query_id);
    }
    if is_idle {
        draft.record.flags |= flag::IDLE;
        if state != server.status.idle_state {
            draft.record.flags |= flag::IN_TRANSACTION;
        }
    } else if User.pointer(server.active_portal) != 0 {
        draft.record.flags |= flag::EXECUTING;
    }
    if occasion == occasion::REQUEST {
        if is_idle {
            backend.process.activity_start = activity_start;
            backend.process.flushed = flushes::NONE;
        }
    } else if activity_start == backend.process.observed_start && occasion != occasion::FAILURE {
        draft.record.flags |= flag::SAME_TEXT;
    } else {
        backend.process.observed_start = activity_start;
        // The whole text is there only while a message is being worked on.
        let whole = if is_idle { 0 } else { User.pointer(server.debug_query_string) };
        draft.read_text_or_copy(backend, whole);
    }
    draft.send(backend);
    is_idle
}
