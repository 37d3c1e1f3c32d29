//! A PID namespace and a mount namespace, as a container has.

use std::{
    fs::{self, File},
    process::{Child, Command},
    thread,
};

use nix::sched::{CloneFlags, setns, unshare};

use crate::eventually;

/// Runs `work` on a thread of its own, which may change its namespaces or its filters for good.
pub fn apart<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    thread::scope(|scope| scope.spawn(work).join()).unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

/// Whatever runs in it is killed when it is dropped.
pub struct Container {
    keeper: Child,
}

impl Container {
    pub fn start() -> Self {
        let options = ["--pid", "--fork", "--kill-child", "--mount-proc", "sleep", "infinity"];
        let keeper = Command::new("unshare").args(options).spawn().expect("util-linux is installed");
        eventually("its first process", || {
            let first = fs::read_to_string(format!("/proc/{0}/task/{0}/children", keeper.id())).ok()?;
            (fs::read_to_string(format!("/proc/{}/comm", first.trim())).ok()? == "sleep\n").then_some(())
        });
        Self { keeper }
    }

    /// The processes that `work` starts are in it. It cannot start threads.
    pub fn inside<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        let open = |name| File::open(format!("/proc/{}/ns/{name}", self.keeper.id())).expect("it is running");
        let pids = open("pid_for_children");
        let mounts = open("mnt");
        apart(|| {
            unshare(CloneFlags::CLONE_FS).expect("we are root");
            setns(pids, CloneFlags::CLONE_NEWPID).expect("we are root");
            setns(mounts, CloneFlags::CLONE_NEWNS).expect("we are root");
            work()
        })
    }

    pub fn shell(&self, script: &str) {
        let status = self.inside(|| Command::new("sh").args(["-ec", script]).status());
        assert!(status.is_ok_and(|status| status.success()), "`{script}` failed");
    }
}

impl Drop for Container {
    fn drop(&mut self) {
        // Both fail if it has ended already.
        let _ = self.keeper.kill();
        let _ = self.keeper.wait();
    }
}
