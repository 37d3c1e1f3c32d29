//! The `detail` level: the boundaries of top-level statements.
//!
//! | Uprobe | Yields |
//! |---|---|
//! | `pgstat_report_activity` | `LOGIN`, `BEGIN`, `ROUND_TRIP`, `DISPATCH_DONE` |
//! | `PortalRun` | `EXECUTE` |
//! | `EndCommand`; where the compiler has copied it, each place that sends a tag | `COMPLETE` |

use aya_ebpf::{macros::uprobe, programs::ProbeContext};
use yagpcc_common::{Memory, Probe, ProbeSet, Process, SOCKET_GRACE_NANOS, flushes, kind, role};

use crate::{
    backend::{Backend, enter_window},
    emit::{Draft, emit, with_draft},
    executors,
    handover::{self, Seen},
    labels,
    maps::{generation, window},
    memory::{User, field},
    round_trip, task, wire,
};

#[uprobe]
fn activity(context: ProbeContext) {
    let Some(mut backend) = Backend::current(Probe::Activity) else { return };
    // Probes come and go one by one, and the generation says when all are there. For an executor this one is enough.
    let generation = generation();
    let is_executor = backend.process.role == role::EXECUTOR;
    if generation.probe_set() == ProbeSet::Sampled || (generation.uprobe_spell() == 0 && !is_executor) {
        return;
    }
    enter_window(backend.process, window());
    let logging_in = backend.process.role == role::UNKNOWN;
    let is_followed =
        role::takes_requests(backend.process.role) || (logging_in && backend.find_status_entry());
    if !is_followed {
        return;
    }
    let state = context.arg::<u32>(0).unwrap_or(0);
    let text = context.arg::<u64>(1).unwrap_or(0);
    let is_running = state == backend.server.status.running_state && text != 0;
    if is_executor && is_running {
        return executors::run(&mut backend);
    }
    let unsent = if is_running { wire::unsent_end(backend.server).unwrap_or(0) } else { 0 };
    let has_lost_uprobes = backend.process.has_lost_uprobes(generation);
    if is_running && (has_lost_uprobes || has_answered_untraced(backend.process, unsent)) {
        return;
    }

    with_draft(&mut backend, |backend, draft| {
        if logging_in {
            backend.announce(draft);
        }
        if backend.process.role == role::EXECUTOR {
            if is_running {
                executors::run(backend);
            } else if !logging_in {
                executors::finish(backend, draft);
            }
        } else if is_running {
            backend.process.traced = generation.uprobe_spell();
            backend.process.flushed = flushes::UNSEEN;
            handover::mark_reply(backend, unsent, Seen::Message);
            labels::report_if_changed(backend, draft);
            draft.begin(backend, kind::BEGIN);
            draft.record.args[0] = backend.process.received_at;
            draft.record.args[1] = unsent;
            draft.read_text(backend, text);
            draft.send(backend);
        } else if !logging_in && backend.server.status.is_idle(state) {
            draft.read_status(backend);
            if has_lost_uprobes {
                handover::check_mark(backend, draft);
            }
            if !is_followed_by_sockets(backend.process) {
                // Without the socket hooks nobody knows whether the reply is still whole.
                backend.process.flushed = flushes::UNSEEN;
            }
            round_trip::finish(backend, draft, state, 0);
        }
    });
}

/// Whether the socket hooks have seen the present round trip begin, and are sure to be there still.
#[inline(always)]
fn is_followed_by_sockets(process: &Process) -> bool {
    let is_recent = process.traced == 0 && task::now().wrapping_sub(process.received_at) < SOCKET_GRACE_NANOS;
    is_recent || process.has_reported_parts()
}

/// Whether statements of the present round trip have run before the uprobes came. It then stays with the socket
/// hooks, since the first statement that uprobes saw would be charged with those.
#[inline(always)]
fn has_answered_untraced(process: &Process, unsent: u64) -> bool {
    const PARSE_COMPLETE_BYTES: u64 = 5;
    let has_answered = unsent > PARSE_COMPLETE_BYTES || process.flushed == flushes::SEEN;
    process.traced == 0 && process.received_at != 0 && has_answered
}

#[uprobe]
fn execute(context: ProbeContext) {
    let Some(mut backend) = Backend::current(Probe::Execute) else { return };
    if !backend.is_traced() {
        return executors::note_slice(&mut backend);
    }
    let row_limit = context.arg(1).unwrap_or(0);
    emit(&mut backend, kind::EXECUTE, |_, draft| draft.record.args[0] = row_limit);
}

#[uprobe]
fn complete(context: ProbeContext) {
    let Some(mut backend) = Backend::traced(Probe::Complete) else { return };
    let completion = context.arg(0).unwrap_or(0);
    with_draft(&mut backend, |backend, draft| {
        begin_completion(backend, draft);
        match backend.server.completion_rows {
            0 => draft.read_text(backend, completion),
            offset => draft.record.args[0] = User.value(field(completion, offset)).unwrap_or(0),
        }
        draft.send(backend);
    });
}

/// Starts a `COMPLETE` record, with the place of its tag in the reply.
#[inline(always)]
fn begin_completion(backend: &mut Backend, draft: &mut Draft) {
    labels::report_if_changed(backend, draft);
    draft.begin(backend, kind::COMPLETE);
    let unsent = wire::unsent_end(backend.server).unwrap_or(0);
    handover::mark_reply(backend, unsent, Seen::Tag);
    draft.record.args[1] = unsent;
}

/// The arguments are those of `pq_putmessage('C', tag, length)`.
#[uprobe]
fn command_tag(context: ProbeContext) {
    let Some(mut backend) = Backend::traced(Probe::Complete) else { return };
    let tag = context.arg(1).unwrap_or(0);
    with_draft(&mut backend, |backend, draft| {
        begin_completion(backend, draft);
        draft.read_text(backend, tag);
        draft.send(backend);
    });
}
