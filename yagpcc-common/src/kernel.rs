use bytemuck::{Pod, Zeroable};

/// Byte offsets into the running kernel's structs, taken from its BTF, and what it can do.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct KernelLayout {
    /// Non-zero if the verifier lets programs load from the current task directly (Linux 5.11).
    /// Otherwise each field costs a helper call.
    pub direct_loads: u32,

    pub task_pid: u32,
    pub task_exit_code: u32,
    pub task_sum_exec_runtime: u32,
    pub task_exec_start: u32,
    /// 0 without `CONFIG_FAIR_GROUP_SCHED`, which leaves no way to the run queue's clocks.
    pub task_cfs_rq: u32,
    pub task_utime: u32,
    pub task_stime: u32,
    /// 0 without `CONFIG_SCHED_INFO`.
    pub task_run_delay: u32,
    pub task_ioac: u32,
    /// The counts of minor and major page faults.
    pub task_faults: [u32; 2],
    pub task_signal: u32,
    pub task_mm: u32,
    pub task_thread_node: u32,
    /// The head of the list of its children, the link to the last of those, and its own node in such a list.
    pub task_children: u32,
    pub task_last_child: u32,
    pub task_sibling: u32,

    pub signal_ioac: u32,
    pub signal_thread_head: u32,
    /// The exact, user and kernel time of threads that have ended.
    pub signal_times: [u32; 3],
    /// The user and kernel time of the children that it has waited for, which add up to their exact time.
    pub signal_children_times: [u32; 2],
    /// The minor and major page faults of threads that have ended.
    pub signal_faults: [u32; 2],
    /// The minor and major page faults of the children that it has waited for.
    pub signal_children_faults: [u32; 2],
    pub cfs_rq_rq: u32,
    pub rq_clock: u32,
    pub rq_clock_task: u32,
    /// How much stolen time the scheduler has taken off. 0 without `CONFIG_PARAVIRT_TIME_ACCOUNTING`.
    pub rq_steal_seen: u32,
    /// The signed distance from a CPU's run queue to KVM's count of its stolen time, or 0.
    pub rq_to_steal: u32,
    pub mm_total_vm: u32,
    pub mm_hiwater_vm: u32,
    /// The counts of file, anonymous and shared pages.
    pub mm_rss: [u32; 3],

    pub regs_syscall: u32,
    /// The socket, the buffer and the peer's address, in `sendto` and `recvfrom`.
    pub regs_socket: u32,
    pub regs_buffer: u32,
    pub regs_peer: u32,
    pub syscall_sendto: u32,
    pub syscall_recvfrom: u32,
}
