//! The control groups that Greenplum's resource groups need, of whichever version this machine has.

use std::{
    fs::{self, File},
    os::fd::AsRawFd,
    path::{Path, PathBuf},
};

use ::procfs::process::Process;
use nix::{
    mount::{MsFlags, mount},
    sched::{CloneFlags, unshare},
};
use yagpcc_tests::{
    eventually, give_away,
    greenplum::{Version, version},
};

const MOUNT_POINT: &str = "/sys/fs/cgroup";
const VERSION_1_CONTROLLERS: [&str; 4] = ["cpu", "cpuacct", "cpuset", "memory"];

/// Greenplum wants a group named `gpdb` at the root of each hierarchy. For this thread and what it starts, those
/// roots become groups of the test's own.
pub struct ControlGroups {
    /// The setting that has the server use them.
    pub setting: &'static str,
    /// The name of the test's own groups.
    name: String,
    /// The directory that each of those is in.
    parents: Vec<File>,
    /// The group of version 2 that this process came from.
    home: Option<File>,
}

/// A path through a directory that was opened before anything was mounted over it.
fn through(directory: &File) -> PathBuf {
    format!("/proc/self/fd/{}", directory.as_raw_fd()).into()
}

fn make_group(parent: &Path, name: &str) -> PathBuf {
    let group = parent.join(name);
    fs::create_dir(&group).unwrap();
    for setting in ["cpuset.cpus", "cpuset.mems"] {
        if let Ok(value) = fs::read(parent.join(setting)) {
            fs::write(group.join(setting), value).unwrap();
        }
    }
    give_away(&group);
    for entry in fs::read_dir(&group).unwrap() {
        give_away(&entry.unwrap().path());
    }
    group
}

fn remove_group(group: &Path) -> std::io::Result<()> {
    for entry in fs::read_dir(group)?.flatten().filter(|entry| entry.path().is_dir()) {
        remove_group(&entry.path())?;
    }
    fs::remove_dir(group)
}

impl ControlGroups {
    pub fn new() -> Self {
        unshare(CloneFlags::CLONE_NEWNS | CloneFlags::CLONE_FS).unwrap();
        mount(None::<&str>, "/", None::<&str>, MsFlags::MS_REC | MsFlags::MS_PRIVATE, None::<&str>).unwrap();
        let name = format!("yagpcc-test-{}", nix::unistd::gettid());
        let mut groups =
            Self { setting: "gp_resource_manager = group", name, parents: Vec::new(), home: None };
        let own_groups = Process::myself().unwrap().cgroups().unwrap().0;
        for group in &own_groups {
            if group.controllers.iter().any(|name| VERSION_1_CONTROLLERS.contains(&&**name)) {
                let root = Path::new(MOUNT_POINT).join(group.controllers.join(","));
                groups.add_version_1(&root, &root.join(group.pathname.trim_start_matches('/')));
            }
        }
        if groups.parents.is_empty() {
            assert_eq!(
                version(),
                Version::Seven,
                "Greenplum 6 needs version 1 control groups, and this machine has none"
            );
            groups
                .add_version_2(&Path::new(MOUNT_POINT).join(own_groups[0].pathname.trim_start_matches('/')));
        }
        groups
    }

    fn mount_over(&mut self, root: &Path, parent: &Path) {
        self.parents.push(File::open(parent).unwrap());
        mount(Some(&parent.join(&self.name)), root, None::<&str>, MsFlags::MS_BIND, None::<&str>).unwrap();
    }

    fn add_version_1(&mut self, root: &Path, parent: &Path) {
        make_group(&make_group(parent, &self.name), "gpdb");
        self.mount_over(root, parent);
    }

    /// A server may move itself only between groups below one that it owns, so this process goes there first.
    fn add_version_2(&mut self, home: &Path) {
        let root = Path::new(MOUNT_POINT);
        let delegate = |group: &Path| {
            fs::write(group.join("cgroup.subtree_control"), "+cpu +cpuset +io +memory +pids").unwrap();
        };
        delegate(root);
        let own = make_group(root, &self.name);
        delegate(&own);
        make_group(&own, "gpdb");
        fs::write(make_group(&own, "test").join("cgroup.procs"), "0").unwrap();
        self.home = Some(File::open(home).unwrap());
        self.setting = "gp_resource_manager = 'group-v2'";
        self.mount_over(root, root);
    }
}

impl Drop for ControlGroups {
    fn drop(&mut self) {
        if let Some(home) = &self.home {
            fs::write(through(home).join("cgroup.procs"), "0").unwrap();
        }
        for parent in &self.parents {
            let group = through(parent).join(&self.name);
            eventually("the servers to leave their control groups", || remove_group(&group).ok());
        }
    }
}
