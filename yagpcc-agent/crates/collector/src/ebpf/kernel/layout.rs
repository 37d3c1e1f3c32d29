//! Finds the offsets of the kernel's fields that the programs read.

use std::fs;

use yagpcc_common::{FileLayout, KernelLayout};

use super::btf::{BTF_PATH, Btf};
use crate::ebpf::error::EbpfError;

/// Where `struct pt_regs` keeps the number of the system call.
const SYSCALL_REGISTER: &str = if cfg!(target_arch = "aarch64") { "syscallno" } else { "orig_ax" };

/// Where it keeps the system call's first, second and fifth argument.
const ARGUMENT_REGISTERS: [&str; 3] =
    if cfg!(target_arch = "aarch64") { ["orig_x0", "regs[1]", "regs[4]"] } else { ["di", "si", "r8"] };

/// What is known of the running kernel.
#[derive(Clone, Copy, Debug)]
pub struct Kernel {
    pub layout: KernelLayout,
    /// It has `sock_send_length` and `sock_recv_length`, which came with Linux 6.3.
    pub has_socket_tracepoints: bool,
    /// What a profile needs in order to name the files of system calls, if it could be found.
    pub files: Option<FileLayout>,
}

impl Kernel {
    pub(crate) fn inspect() -> Result<Self, EbpfError> {
        let bytes = fs::read(BTF_PATH).map_err(|error| EbpfError::NoBtf(error.to_string()))?;
        let btf = Btf::parse(&bytes)?;
        let offset = |owner: &str, path: &str| btf.offset(owner, path);
        let task = |path| offset("task_struct", path);
        let signal = |path| offset("signal_struct", path);
        // They became per-CPU counters in Linux 6.2.
        let pages = |kind: u32| {
            offset("mm_struct", &format!("rss_stat[{kind}].count"))
                .or_else(|_| offset("mm_struct", &format!("rss_stat.count[{kind}]")))
        };
        let run_queue = || {
            Ok::<_, EbpfError>([
                task("se.cfs_rq")?,
                offset("cfs_rq", "rq")?,
                offset("rq", "clock")?,
                offset("rq", "clock_task")?,
            ])
        };
        let [task_cfs_rq, cfs_rq_rq, rq_clock, rq_clock_task] = run_queue().unwrap_or_default();
        let rq_to_steal = || {
            let steal = btf.per_cpu_offset("steal_time")? + offset("kvm_steal_time", "steal").ok()?;
            Some(steal.wrapping_sub(btf.per_cpu_offset("runqueues")?))
        };
        // The programs copy all seven I/O counters as one run. The option for the last needs that for the
        // first.
        let task_ioac = task("ioac.rchar")?;
        offset("task_io_accounting", "cancelled_write_bytes")?;
        let layout = KernelLayout {
            direct_loads: 1,
            task_pid: task("pid")?,
            task_exit_code: task("exit_code")?,
            task_sum_exec_runtime: task("se.sum_exec_runtime")?,
            task_exec_start: task("se.exec_start")?,
            task_cfs_rq,
            task_utime: task("utime")?,
            task_stime: task("stime")?,
            task_run_delay: task("sched_info.run_delay").unwrap_or(0),
            task_ioac,
            task_faults: [task("min_flt")?, task("maj_flt")?],
            task_signal: task("signal")?,
            task_mm: task("mm")?,
            task_thread_node: task("thread_node")?,
            task_children: task("children")?,
            task_last_child: task("children.prev")?,
            task_sibling: task("sibling")?,
            signal_ioac: signal("ioac.rchar")?,
            signal_thread_head: signal("thread_head")?,
            signal_times: [signal("sum_sched_runtime")?, signal("utime")?, signal("stime")?],
            signal_children_times: [signal("cutime")?, signal("cstime")?],
            signal_faults: [signal("min_flt")?, signal("maj_flt")?],
            signal_children_faults: [signal("cmin_flt")?, signal("cmaj_flt")?],
            cfs_rq_rq,
            rq_clock,
            rq_clock_task,
            rq_steal_seen: offset("rq", "prev_steal_time_rq").unwrap_or(0),
            rq_to_steal: rq_to_steal().unwrap_or(0),
            mm_total_vm: offset("mm_struct", "total_vm")?,
            mm_hiwater_vm: offset("mm_struct", "hiwater_vm")?,
            mm_rss: [pages(0)?, pages(1)?, pages(3)?],
            regs_syscall: offset("pt_regs", SYSCALL_REGISTER)?,
            regs_socket: offset("pt_regs", ARGUMENT_REGISTERS[0])?,
            regs_buffer: offset("pt_regs", ARGUMENT_REGISTERS[1])?,
            regs_peer: offset("pt_regs", ARGUMENT_REGISTERS[2])?,
            syscall_sendto: libc::SYS_sendto.try_into().unwrap_or(u32::MAX),
            syscall_recvfrom: libc::SYS_recvfrom.try_into().unwrap_or(u32::MAX),
        };
        let files = || {
            Ok::<_, EbpfError>(FileLayout {
                regs_first_argument: layout.regs_socket,
                task_files: task("files")?,
                files_table: offset("files_struct", "fdt")?,
                table_size: offset("fdtable", "max_fds")?,
                table_files: offset("fdtable", "fd")?,
                file_inode: offset("file", "f_inode")?,
                inode_number: offset("inode", "i_ino")?,
            })
        };
        Ok(Self {
            layout,
            files: files().ok(),
            has_socket_tracepoints: btf.has_tracepoint("sock_send_length"),
        })
    }

    /// Whether a probe can read CPU time to the nanosecond. Without the run queue's clocks, CPU time moves
    /// only when the scheduler runs.
    pub const fn has_exact_cpu_time(&self) -> bool {
        self.layout.task_cfs_rq != 0
    }
}
