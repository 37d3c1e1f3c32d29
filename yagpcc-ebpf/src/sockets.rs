//! The `lean` level: round trips from a backend's own socket calls, with no trap.
//!
//! | Raw tracepoint | Before Linux 6.3 | Yields |
//! |---|---|---|
//! | `sock_recv_length` | `sys_exit` | When the round trip began; no record |
//! | `sock_send_length` | `sys_enter` | `LOGIN`, `ROUND_TRIP` |
//!
//! These fire for the whole host, so each rejects other processes before anything else.

use aya_ebpf::{helpers::bpf_probe_read_kernel, macros::raw_tracepoint, programs::RawTracePointContext};
use yagpcc_common::{Probe, Process, role};

use crate::{
    backend::{Backend, watched},
    emit::with_draft,
    maps::{hit, kernel},
    memory::field,
    round_trip, task,
};

#[raw_tracepoint]
fn socket_receive(context: RawTracePointContext) {
    if context.arg::<i32>(1) > 0
        && let Some(process) = awaiting_request(Probe::SocketReceive)
    {
        process.received_at = task::now();
    }
}

#[raw_tracepoint]
fn syscall_exit(context: RawTracePointContext) {
    if context.arg::<i64>(1) > 0
        && let Some(process) = awaiting_request(Probe::SyscallExit)
    {
        let number = field(context.arg(0), kernel(|k| &k.regs_syscall));
        // SAFETY: the helper checks the address.
        if unsafe { bpf_probe_read_kernel(number as *const u32) } == Ok(kernel(|k| &k.syscall_recvfrom)) {
            process.received_at = task::now();
        }
    }
}

#[raw_tracepoint]
fn socket_send(_: RawTracePointContext) {
    sending(Probe::SocketSend);
}

#[raw_tracepoint]
fn syscall_enter(context: RawTracePointContext) {
    if context.arg::<u32>(1) == kernel(|k| &k.syscall_sendto) {
        sending(Probe::SyscallEnter);
    }
}

/// The server's own start time will not do: Execute resets it, and so hides a wait in Bind.
#[inline(always)]
fn awaiting_request(probe: Probe) -> Option<&'static mut Process> {
    hit(probe)?;
    let (_, process) = watched()?;
    (process.received_at == 0 && process.role == role::CLIENT).then_some(process)
}

#[inline(always)]
fn sending(probe: Probe) {
    let Some(mut backend) = Backend::current(probe) else { return };
    let logging_in = backend.process.role == role::UNKNOWN;
    if backend.process.role != role::CLIENT && !(logging_in && backend.find_status_entry()) {
        return;
    }
    with_draft(
        &mut backend,
        #[inline(always)]
        |backend, draft| {
            let status = &backend.server.status;
            let readable = draft.read_status(backend);
            let state = draft.status(status.state) as u32;
            if !readable || !status.is_idle(state) {
                backend.process.flushed = u8::from(!logging_in);
            } else if logging_in {
                // During authentication the entry still shows the state of its last owner.
                if draft.status(status.pid) as u32 != 0 {
                    backend.announce(draft);
                }
            } else if backend.process.received_at != 0
                || backend.process.traced != 0
                || draft.status(status.activity_start).cast_signed() != backend.process.activity_start
            {
                round_trip::finish(backend, draft, state);
            }
        },
    );
}
