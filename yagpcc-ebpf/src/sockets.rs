//! The `lean` level: round trips from a backend's own socket calls, with no trap.
//!
//! | Raw tracepoint | Before Linux 6.3 | Yields |
//! |---|---|---|
//! | `sock_recv_length` | `sys_exit` | When the round trip began; `REQUEST_PART`; `OBSERVED`, once in a window |
//! | `sock_send_length` | `sys_enter` | `LOGIN`, `UNSEEN_FLUSH`, `REPLY_PART`, `ROUND_TRIP`, `DISPATCH_DONE` |
//!
//! These fire for the whole host, so each rejects other processes before anything else, and then
//! every socket but the client's.

use aya_ebpf::{macros::raw_tracepoint, programs::RawTracePointContext};
use yagpcc_common::{Probe, Stats, flushes, occasion, request, role};

use crate::{
    backend::{Backend, enter_window, watched_main_thread},
    emit::{Draft, with_draft},
    executors, handover, labels,
    maps::{generation, hit, kernel, window},
    memory::kernel_field,
    requests, round_trip, sampled, task, wire,
};

#[raw_tracepoint]
fn socket_receive(context: RawTracePointContext) {
    let Some(stats) = hit(Probe::SocketReceive) else { return };
    let len = context.arg::<i32>(1);
    if len > 0 {
        receiving(stats, len.cast_unsigned().into(), || Some(context.arg(0)));
    }
}

#[raw_tracepoint]
fn syscall_exit(context: RawTracePointContext) {
    let Some(stats) = hit(Probe::SyscallExit) else { return };
    let len = context.arg::<i64>(1);
    if len > 0 {
        receiving(stats, len.cast_unsigned(), || {
            let number = kernel_field(context.arg(0), kernel(|k| &k.regs_syscall));
            if number == Some(kernel(|k| &k.syscall_recvfrom)) { descriptor(context.arg(0)) } else { None }
        });
    }
}

#[raw_tracepoint]
fn socket_send(context: RawTracePointContext) {
    let Some(stats) = hit(Probe::SocketSend) else { return };
    sending(stats, context.arg::<i32>(1).max(0).cast_unsigned().into(), || Some(context.arg(0)));
}

#[raw_tracepoint]
fn syscall_enter(context: RawTracePointContext) {
    let Some(stats) = hit(Probe::SyscallEnter) else { return };
    if context.arg::<u32>(1) == kernel(|k| &k.syscall_sendto) {
        sending(stats, 0, || descriptor(context.arg(0)));
    }
}

/// Never 0, which stands for a socket that is not known.
#[inline(always)]
fn descriptor(registers: u64) -> Option<u64> {
    kernel_field::<u32>(registers, kernel(|k| &k.regs_socket)).map(|fd| u64::from(fd) + 1)
}

/// The server's own start time will not do: Execute resets it, and so hides a wait in Bind.
#[inline(always)]
fn receiving(stats: &'static mut Stats, len: u64, socket: impl FnOnce() -> Option<u64>) -> Option<()> {
    let window = window();
    if !window.is_open() {
        return None;
    }
    let (pid, process) = watched_main_thread().filter(|(_, it)| role::takes_requests(it.role))?;
    let has_lost_uprobes =
        process.traced != 0 && process.window == window && process.has_lost_uprobes(generation());
    let is_in_round_trip = has_lost_uprobes || (process.received_at != 0 && process.window == window);
    if is_in_round_trip && !has_lost_uprobes && !request::is_streamed(process.request) {
        return None;
    }
    socket().filter(|&socket| process.socket == 0 || process.socket == socket)?;
    let mut backend = Backend::new(pid, process, stats)?;
    if backend.process.role == role::EXECUTOR {
        backend.process.window = window;
        if backend.process.received_at == 0 {
            backend.process.received_at = task::now();
            backend.stats.receives += 1;
            executors::receive(&mut backend);
        }
        return None;
    }
    if enter_window(backend.process, window) && !sampled::observe(&mut backend, occasion::REQUEST) {
        // The window has opened in the middle of this request.
        return None;
    }
    if has_lost_uprobes {
        with_draft(&mut backend, handover::take_over);
    } else if !is_in_round_trip {
        backend.process.received_at = task::now();
        backend.stats.receives += 1;
        backend.process.request = requests::kind_of(&backend, len);
        backend.process.record_len = 0;
        if labels::are_in_doubt(&backend) {
            with_draft(&mut backend, labels::report_if_changed);
        }
    }
    match backend.process.request {
        request::LONG => requests::report_part(&mut backend, len, 0),
        request::ENCRYPTED if is_in_round_trip => requests::on_encrypted_receive(&mut backend, len),
        _ => {}
    }
    None
}

#[inline(always)]
fn sending(stats: &'static mut Stats, len: u64, socket: impl FnOnce() -> Option<u64>) -> Option<()> {
    let window = window();
    if !window.is_open() {
        return None;
    }
    let (pid, process) = watched_main_thread()?;
    let socket = socket()?;
    let is_foreign = process.socket != 0 && process.socket != socket;
    if is_foreign && process.slice_wanted == 0 {
        return None;
    }
    enter_window(process, window);
    let mut backend = Backend::new(pid, process, stats)?;
    let logging_in = backend.process.role == role::UNKNOWN;
    if is_foreign {
        executors::note_slice(&mut backend);
    } else if role::takes_requests(backend.process.role) || (logging_in && backend.find_status_entry()) {
        replying(&mut backend, Draft::of_send_hook()?, socket, len);
    }
    None
}

#[inline(always)]
fn replying(backend: &mut Backend, draft: &mut Draft, socket: u64, len: u64) {
    let (status, logging_in) = (&backend.server.status, backend.process.role == role::UNKNOWN);
    let readable = draft.read_status(backend);
    let state = draft.status(status.state) as u32;
    if !readable || !status.is_idle(state) {
        if !readable && !logging_in {
            backend.process.flushed = flushes::UNSEEN;
        } else if backend.process.role == role::CLIENT {
            wire::on_flush(backend, draft);
        }
        return executors::note_slice(backend);
    }
    if logging_in {
        // During authentication the entry still shows the state of its last owner.
        if draft.status(status.pid) as u32 != 0 {
            backend.announce(draft);
        }
    } else if backend.process.role == role::EXECUTOR {
        if backend.process.received_at != 0 {
            executors::finish(backend, draft);
        }
    } else if backend.process.received_at != 0
        || backend.process.traced != 0
        || draft.status(status.activity_start).cast_signed() != backend.process.activity_start
    {
        if backend.process.traced != 0 && backend.process.has_lost_uprobes(generation()) {
            handover::check_mark(backend, draft);
            backend.process.flushed = flushes::SEEN;
        }
        round_trip::finish(backend, draft, state, len);
    }
    if backend.process.socket == 0 && wire::is_sending_ready(backend) {
        backend.process.socket = socket;
    }
}
