//! Greenplum's own interconnect and motion counters, which cost nothing per packet or tuple.
//!
//! | Uprobe | Yields |
//! |---|---|
//! | `TeardownInterconnect` | `INTERCONNECT`, just before the server resets or frees the counters |

use aya_ebpf::{macros::uprobe, programs::ProbeContext};
use yagpcc_common::{Interconnect, Memory, Probe, ProbeSet, kind, role};

use crate::{
    backend::Backend,
    emit::{Draft, with_draft},
    executors,
    maps::generation,
    memory::{User, field},
};

#[uprobe]
fn teardown(context: ProbeContext) {
    let Some(backend) = Backend::current(Probe::Teardown) else { return };
    let is_left_to_twin = generation().probe_set() < ProbeSet::Statements && backend.is_focused();
    if !is_left_to_twin {
        on_teardown(backend, &context);
    }
}

#[inline(always)]
pub fn on_teardown(mut backend: Backend, context: &ProbeContext) {
    if role::takes_requests(backend.process.role) {
        executors::note_slice(&mut backend);
        let transport = context.arg(0).unwrap_or(0);
        with_draft(&mut backend, |backend, draft| report(backend, draft, transport, true));
    }
}

/// At a round trip's end. A portal's interconnect stays open until the portal is dropped, which in
/// a transaction happens during some later statement.
#[inline(always)]
pub fn report_open(backend: &mut Backend, draft: &mut Draft) {
    let layout = &backend.server.greenplum;
    if !layout.is_present() {
        return;
    }
    let is_client = backend.process.role == role::CLIENT;
    let mut node = if is_client { User.pointer(layout.open_interconnects) } else { 0 };
    if node == 0 && layout.counted_header == 0 {
        return;
    }
    for _ in 0..Interconnect::MAX_OPEN {
        report(backend, draft, User.pointer(node), false);
        node = User.pointer(field(node, backend.server.greenplum.next_interconnect));
        if node == 0 {
            break;
        }
    }
}

#[inline(always)]
fn report(backend: &mut Backend, draft: &mut Draft, transport: u64, is_closing: bool) {
    draft.begin_without_counters(backend, kind::INTERCONNECT);
    let interconnect = draft.payload_as::<Interconnect>();
    interconnect.read(&User, &backend.server.greenplum, transport);
    (interconnect.is_closing, interconnect.packets) = (is_closing.into(), backend.process.packets);
    draft.send(backend);
}
