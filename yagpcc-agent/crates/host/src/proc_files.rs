//! The files of `/proc/PID` as the API's messages.

use procfs::process::{Io, Stat, Status};
use yagpcc_proto::{ProcIo, ProcStat, ProcStatus};
use yagpcc_wire::count;

fn narrow(number: impl TryInto<i32>) -> i32 {
    number.try_into().unwrap_or(i32::MAX)
}

/// Converts a size in KiB, which a process that is exiting no longer has.
fn bytes(kibibytes: Option<u64>) -> i64 {
    count(kibibytes.unwrap_or(0).saturating_mul(1024))
}

pub fn proc_stat(stat: Stat) -> ProcStat {
    ProcStat {
        pid: stat.pid.into(),
        comm: stat.comm,
        state: stat.state.into(),
        ppid: stat.ppid.into(),
        pgrp: stat.pgrp,
        session: stat.session,
        tty: stat.tty_nr,
        tpgid: stat.tpgid,
        flags: stat.flags.cast_signed(),
        min_flt: count(stat.minflt),
        cmin_flt: count(stat.cminflt),
        maj_flt: count(stat.majflt),
        cmaj_flt: count(stat.cmajflt),
        utime: count(stat.utime),
        stime: count(stat.stime),
        cutime: stat.cutime,
        cstime: stat.cstime,
        priority: narrow(stat.priority),
        nice: narrow(stat.nice),
        num_threads: narrow(stat.num_threads),
        starttime: count(stat.starttime),
        vsize: count(stat.vsize),
        rss: count(stat.rss),
        rss_limit: stat.rsslim.cast_signed(),
        // The kernel hides these addresses from other users, and so does the agent.
        start_code: 0,
        end_code: 0,
        start_stack: 0,
        processor: stat.processor.unwrap_or(0),
        rt_priority: stat.rt_priority.map_or(0, narrow),
        policy: stat.policy.map_or(0, narrow),
        delay_acct_blk_io_ticks: stat.delayacct_blkio_ticks.map_or(0, count),
        guest_time: stat.guest_time.map_or(0, count),
        cguest_time: stat.cguest_time.unwrap_or(0),
    }
}

/// Only the sizes that a sum over many processes needs.
pub fn brief_status(status: &Status) -> ProcStatus {
    ProcStatus {
        vm_peak: bytes(status.vmpeak),
        vm_rss: bytes(status.vmrss),
        rss_anon: bytes(status.rssanon),
        ..ProcStatus::default()
    }
}

pub fn proc_status(status: &Status) -> ProcStatus {
    let cpus = status.cpus_allowed_list.iter().flatten().flat_map(|&(first, last)| first..=last);
    ProcStatus {
        pid: status.pid.into(),
        name: status.name.clone(),
        tgid: status.tgid,
        ns_pids: status.nspid.iter().flatten().map(|&pid| pid.into()).collect(),
        vm_size: bytes(status.vmsize),
        vm_lck: bytes(status.vmlck),
        vm_pin: bytes(status.vmpin),
        vm_hwm: bytes(status.vmhwm),
        rss_file: bytes(status.rssfile),
        rss_shmem: bytes(status.rssshmem),
        vm_data: bytes(status.vmdata),
        vm_stk: bytes(status.vmstk),
        vm_exe: bytes(status.vmexe),
        vm_lib: bytes(status.vmlib),
        vm_pte: bytes(status.vmpte),
        vm_swap: bytes(status.vmswap),
        hugetlb_pages: bytes(status.hugetlbpages),
        voluntary_ctxt_switches: status.voluntary_ctxt_switches.map_or(0, count),
        non_voluntary_ctxt_switches: status.nonvoluntary_ctxt_switches.map_or(0, count),
        uids: [status.ruid, status.euid, status.suid, status.fuid].map(i64::from).into(),
        gids: [status.rgid, status.egid, status.sgid, status.fgid].map(i64::from).into(),
        cpus_allowed_list: cpus.map(i64::from).collect(),
        cap_inh: status.capinh.cast_signed(),
        cap_prm: status.capprm.cast_signed(),
        cap_eff: status.capeff.cast_signed(),
        cap_bnd: status.capbnd.map_or(0, u64::cast_signed),
        cap_amb: status.capamb.map_or(0, u64::cast_signed),
        ..brief_status(status)
    }
}

pub fn proc_io(io: Io) -> ProcIo {
    ProcIo {
        rchar: count(io.rchar),
        wchar: count(io.wchar),
        syscr: count(io.syscr),
        syscw: count(io.syscw),
        read_bytes: count(io.read_bytes),
        write_bytes: count(io.write_bytes),
        cancelled_write_bytes: count(io.cancelled_write_bytes),
    }
}
