//! Which processes are watched, at every level.
//!
//! | Hook | Yields |
//! |---|---|
//! | Raw tracepoint `sched_process_exec` | `SERVER_STARTING` |
//! | Raw tracepoint `sched_process_fork` | An entry for each child of a postmaster; no record |
//! | Raw tracepoint `sched_process_exit` | `EXIT`; after a kill, `INTERRUPTED` |
//! | Uprobe `BecomeLockGroupMember` | `WORKER` |

use aya_ebpf::{
    bindings::BPF_RB_FORCE_WAKEUP,
    helpers::{bpf_get_current_comm, bpf_get_current_pid_tgid, generated::bpf_get_current_task},
    macros::{raw_tracepoint, uprobe},
    programs::{ProbeContext, RawTracePointContext},
};
use aya_log_ebpf::warn;
use yagpcc_common::{Probe, Process, kind, role};

use crate::{
    backend::{Backend, is_main_thread},
    emit::{emit, with_draft},
    errors::report_interrupted,
    maps::{PROCESSES, RECORDS, hit, kernel},
    memory::kernel_field,
    task,
};

#[raw_tracepoint]
fn exec(_: RawTracePointContext) {
    hit(Probe::Exec);
    // "postgres" or "postmaster". The agent checks properly.
    if let Ok([b'p', b'o', b's', b't', b'g' | b'm', b'r' | b'a', ..]) = bpf_get_current_comm() {
        let record = [kind::SERVER_STARTING.into(), (bpf_get_current_pid_tgid() >> 32) as u32];
        // With a full ring the agent's periodic search finds the server.
        let _ = RECORDS.output::<[u32; 2]>(record, BPF_RB_FORCE_WAKEUP.into());
    }
}

#[raw_tracepoint]
fn fork(context: RawTracePointContext) {
    let Some(parent) = Backend::current(Probe::Fork) else { return };
    if parent.process.role != role::POSTMASTER {
        return;
    }
    let Some(pid) = kernel_field::<u32>(context.arg(1), kernel(|k| &k.task_pid)) else { return };
    let child = Process { born: task::now(), server: parent.process.server, ..Process::default() };
    if PROCESSES.insert(pid, child, 0).is_err() {
        parent.stats.untracked += 1;
        if parent.stats.untracked.is_power_of_two() {
            warn!(&context, "no room to watch process {}, which is polled; raise --max-processes", pid);
        }
    }
}

#[raw_tracepoint]
fn exit(_: RawTracePointContext) {
    let Some(mut backend) = Backend::current(Probe::Exit) else { return };
    if !is_main_thread() {
        return;
    }
    if backend.process.role != role::UNKNOWN && backend.process.role != role::BACKGROUND {
        // SAFETY: takes no arguments.
        let status = kernel_field::<u32>(unsafe { bpf_get_current_task() }, kernel(|k| &k.task_exit_code))
            .unwrap_or(0);
        with_draft(&mut backend, |backend, draft| {
            if status != 0 {
                report_interrupted(backend, draft);
            }
            draft.begin(backend, kind::EXIT);
            draft.record.args =
                [status.into(), backend.process.received_at, backend.process.slice.cast_unsigned().into()];
            draft.send(backend);
        });
    }
    // It was there a moment ago, and nothing else removes it.
    let _ = PROCESSES.remove(backend.pid);
}

#[uprobe]
fn worker(context: ProbeContext) {
    let Some(mut backend) = Backend::current(Probe::Worker) else { return };
    backend.process.role = role::PARALLEL_WORKER;
    let leader = context.arg::<u32>(1).unwrap_or(0);
    emit(&mut backend, kind::WORKER, |_, draft| draft.record.args[0] = leader.into());
}
