//! Uprobes that are attached for one process, which runs a slow statement while the host is too busy to
//! have them everywhere. They trap in no other process.
//!
//! | Uprobe | Yields |
//! |---|---|
//! | `pgstat_report_activity` | The end of the statement at `sampled`: `ROUND_TRIP`, or `OBSERVED` within a request |
//! | `TeardownInterconnect` | As in `interconnect.rs` |
//! | Those of `nested.rs` | As there |
//!
//! Each acts only while its twin for all processes does not, so nothing is reported twice.

use aya_ebpf::{macros::uprobe, programs::ProbeContext};
use yagpcc_common::{Probe, ProbeGeneration, ProbeSet, flushes, occasion, role};

use crate::{
    backend::{Backend, enter_window},
    emit::{wake_agent, with_draft},
    interconnect,
    maps::{FOCUSED, generation, window},
    nested, round_trip, sampled,
};

/// The current backend, if it is in focus and the probe set is below `twin`.
#[inline(always)]
fn focused(probe: Probe, under: ProbeGeneration, twin: ProbeSet) -> Option<Backend> {
    Backend::current(probe).filter(|backend| under.probe_set() < twin && backend.is_focused())
}

#[uprobe]
fn focus_activity(context: ProbeContext) {
    let Some(mut backend) = focused(Probe::Activity, generation(), ProbeSet::Lean) else { return };
    if backend.process.role != role::CLIENT {
        return;
    }
    let state = context.arg::<u32>(0).unwrap_or(0);
    if !backend.server.status.is_idle(state) {
        sampled::observe(&mut backend, occasion::NEXT_MESSAGE);
        return;
    }
    let window = window();
    enter_window(backend.process, window);
    if !window.is_open() {
        backend.process.flushed = flushes::UNSEEN;
    }
    with_draft(&mut backend, |backend, draft| {
        draft.read_status(backend);
        round_trip::finish(backend, draft, state, 0);
    });
    // The agent detaches the probes when it finds the statement ended.
    let _ = FOCUSED.remove(backend.pid);
    wake_agent();
}

#[uprobe]
fn focus_teardown(context: ProbeContext) {
    if let Some(backend) = focused(Probe::Teardown, generation(), ProbeSet::Statements) {
        interconnect::on_teardown(backend, &context);
    }
}

/// Defines the twin of one of the programs on nested statements.
macro_rules! nested_twin {
    ($name:ident, $probe:ident, $handler:ident) => {
        #[uprobe]
        fn $name(context: ProbeContext) {
            let under = generation();
            if let Some(backend) = focused(Probe::$probe, under, ProbeSet::Nested) {
                nested::$handler(backend, &context, under);
            }
        }
    };
}

nested_twin!(focus_nested_start, NestedStart, on_start);
nested_twin!(focus_nested_end, NestedEnd, on_end);
nested_twin!(focus_distributed_end, DistributedEnd, on_distributed_end);
nested_twin!(focus_nested_utility, NestedUtility, on_utility);
nested_twin!(focus_utility_return, UtilityReturn, on_utility_return);
nested_twin!(focus_nested_catch, NestedCatch, on_catch);
