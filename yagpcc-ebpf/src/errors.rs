//! Errors that end a statement, at every level.
//!
//! | Uprobe | Yields |
//! |---|---|
//! | `EmitErrorReport` | `ERROR`; before it, `OBSERVED` at `sampled`, or else `INTERRUPTED` if it is fatal |
//! | `disable_all_timeouts`, at `sampled` | The same, unless it is fatal |
//!
//! Neither runs for an error that gets caught. The first also runs for each notice and each line of the log, so a busy
//! server may have to do without it. A backend calls the second only as it recovers from an error, just before the first.

use aya_ebpf::{macros::uprobe, programs::ProbeContext};
use aya_log_ebpf::debug;
use yagpcc_common::{Memory, Probe, Server, flag, kind, occasion, request, role};

use crate::{
    backend::Backend,
    emit::{Draft, with_draft},
    executors,
    memory::{User, field},
    sampled,
};

/// The `ErrorData` that the server is handling.
pub struct PendingError {
    address: u64,
    fatal: bool,
}

impl PendingError {
    /// `None` for a mere notice.
    #[inline(always)]
    pub fn read(server: &Server) -> Option<Self> {
        let depth = u32::try_from(User.value::<i32>(server.error_depth)?).ok()?;
        let address = field(server.error_stack, depth.wrapping_mul(server.error_size));
        let level = User.value::<u32>(field(address, server.error_level))?;
        (level >= server.level_error).then_some(Self { address, fatal: level > server.level_error })
    }

    #[inline(always)]
    pub fn describe(&self, backend: &mut Backend, draft: &mut Draft) {
        let sqlstate = User.value::<u32>(field(self.address, backend.server.error_sqlstate));
        draft.record.args[0] = sqlstate.unwrap_or(0).into();
        if self.fatal {
            draft.record.flags |= flag::FATAL;
        }
        draft.read_text(backend, User.pointer(field(self.address, backend.server.error_message)));
    }
}

#[uprobe]
fn error(context: ProbeContext) {
    let Some(mut backend) = Backend::current(Probe::Error) else { return };
    let Some(error) = PendingError::read(backend.server) else { return };
    let is_reported = core::mem::take(&mut backend.process.has_reported_error) != 0;
    if is_reported && !error.fatal && sampled::is_sampled() {
        return;
    }
    if error.fatal {
        debug!(&context, "backend {} is ending on a fatal error", backend.pid);
    }
    report(&mut backend, &error);
}

#[uprobe]
fn recovery(_: ProbeContext) {
    let Some(mut backend) = Backend::current(Probe::Recovery) else { return };
    if sampled::is_sampled()
        && let Some(error) = PendingError::read(backend.server)
    {
        backend.process.has_reported_error = 1;
        report(&mut backend, &error);
    }
}

#[inline(always)]
fn report(backend: &mut Backend, error: &PendingError) {
    if !sampled::is_client(backend) && backend.process.role != role::EXECUTOR {
        return;
    }
    if backend.process.request == request::LONE {
        backend.process.request = request::SETTLED;
    }
    executors::note_count(backend);
    executors::note_slice(backend);
    with_draft(backend, |backend, draft| {
        if error.fatal || sampled::is_sampled() {
            report_interrupted(backend, draft);
        }
        draft.begin(backend, kind::ERROR);
        error.describe(backend, draft);
        draft.send(backend);
    });
}

/// At `lean` a statement is described when its round trip ends, which a dying backend's never does.
#[inline(always)]
pub fn report_interrupted(backend: &mut Backend, draft: &mut Draft) {
    let status = &backend.server.status;
    if backend.process.role != role::CLIENT {
        return;
    }
    if sampled::is_sampled() {
        sampled::report(backend, draft, occasion::FAILURE);
        return;
    }
    if backend.process.traced != 0
        || !draft.read_status(backend)
        || draft.status(status.pid) as u32 == 0
        || draft.status(status.state) as u32 != status.running_state
    {
        return;
    }
    draft.begin(backend, kind::INTERRUPTED);
    draft.record.args[0] = backend.process.received_at;
    draft.read_text_or_copy(backend, User.pointer(backend.server.debug_query_string));
    draft.send(backend);
}
