//! The `lean` level: round trips from a backend's own socket calls, with no trap.
//!
//! | Raw tracepoint | Before Linux 6.3 | Yields |
//! |---|---|---|
//! | `sock_recv_length` | `sys_exit` | When the round trip began; no record |
//! | `sock_send_length` | `sys_enter` | `LOGIN`, `ROUND_TRIP`, `DISPATCH_DONE` |
//!
//! These fire for the whole host, so each rejects other processes before anything else, and then
//! every socket but the client's.

use aya_ebpf::{macros::raw_tracepoint, programs::RawTracePointContext};
use yagpcc_common::{Probe, role};

use crate::{
    backend::{Backend, is_main_thread, watched},
    emit::{Draft, with_draft},
    executors,
    maps::{hit, kernel},
    memory::kernel_field,
    round_trip, task,
};

#[raw_tracepoint]
fn socket_receive(context: RawTracePointContext) {
    if context.arg::<i32>(1) > 0 {
        receiving(Probe::SocketReceive, || Some(context.arg(0)));
    }
}

#[raw_tracepoint]
fn syscall_exit(context: RawTracePointContext) {
    if context.arg::<i64>(1) > 0 {
        receiving(Probe::SyscallExit, || {
            let number = kernel_field(context.arg(0), kernel(|k| &k.regs_syscall));
            descriptor(context.arg(0)).filter(|_| number == Some(kernel(|k| &k.syscall_recvfrom)))
        });
    }
}

#[raw_tracepoint]
fn socket_send(context: RawTracePointContext) {
    sending(Probe::SocketSend, || Some(context.arg(0)));
}

#[raw_tracepoint]
fn syscall_enter(context: RawTracePointContext) {
    if context.arg::<u32>(1) == kernel(|k| &k.syscall_sendto) {
        sending(Probe::SyscallEnter, || descriptor(context.arg(0)));
    }
}

/// Never 0, which stands for a socket that is not known.
#[inline(always)]
fn descriptor(registers: u64) -> Option<u64> {
    kernel_field::<u32>(registers, kernel(|k| &k.regs_socket)).map(|fd| u64::from(fd) + 1)
}

/// The server's own start time will not do: Execute resets it, and so hides a wait in Bind.
#[inline(always)]
fn receiving(probe: Probe, socket: impl FnOnce() -> Option<u64>) -> Option<()> {
    let stats = hit(probe).filter(|_| is_main_thread())?;
    let (pid, process) = watched().filter(|(_, it)| it.received_at == 0 && role::takes_requests(it.role))?;
    socket().filter(|&socket| process.socket == 0 || process.socket == socket)?;
    process.received_at = task::now();
    if process.role == role::EXECUTOR {
        executors::receive(&mut Backend::new(pid, process, stats)?);
    }
    None
}

#[inline(always)]
fn sending(probe: Probe, socket: impl FnOnce() -> Option<u64>) -> Option<()> {
    let stats = hit(probe).filter(|_| is_main_thread())?;
    let (pid, process) = watched()?;
    let socket = socket()?;
    let is_foreign = process.socket != 0 && process.socket != socket;
    if is_foreign && process.slice_wanted == 0 {
        return None;
    }
    let mut backend = Backend::new(pid, process, stats)?;
    let logging_in = backend.process.role == role::UNKNOWN;
    if is_foreign {
        executors::note_slice(&mut backend);
    } else if role::takes_requests(backend.process.role) || (logging_in && backend.find_status_entry()) {
        with_draft(
            &mut backend,
            #[inline(always)]
            |backend, draft| replying(backend, draft, socket),
        );
    }
    None
}

#[inline(always)]
fn replying(backend: &mut Backend, draft: &mut Draft, socket: u64) {
    let (status, logging_in) = (&backend.server.status, backend.process.role == role::UNKNOWN);
    let readable = draft.read_status(backend);
    let state = draft.status(status.state) as u32;
    if !readable || !status.is_idle(state) {
        backend.process.flushed = u8::from(!logging_in);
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
        round_trip::finish(backend, draft, state);
    }
    if backend.process.socket == 0 && round_trip::is_sending_ready(backend) {
        backend.process.socket = socket;
    }
}
