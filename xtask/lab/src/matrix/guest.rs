//! A virtual machine with one of Debian's kernels, systemd, PostgreSQL, the package and the tests.
//! Everything but the kernel is copied from this host. It has no network.

use std::{
    fs,
    os::unix::fs::symlink,
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use anyhow::{Context, Result};
use xtask::{
    shell::{self, output, workspace},
    tools,
};
use yagpcc_tests::{Postgres, tools::directory};

use super::Outcome;

/// Without KVM everything takes ten times as long, or more.
const PATIENCE: &str = "YAGPCC_TEST_PATIENCE=120";
const GIVEN_UP_AFTER: &str = "30m";
const PROGRAMS: [&str; 5] = [
    "/usr/lib/systemd/systemd",
    "/usr/lib/systemd/systemd-shutdown",
    "/usr/bin/systemctl",
    "/usr/bin/cp",
    "/usr/bin/sh",
];

/// Copies files to the same places under `root`, with the libraries that the programs and the agent there need.
fn copy_in(root: &Path, programs: &[PathBuf], data: &[PathBuf]) -> Result<()> {
    let needs = output(Command::new("ldd").args(programs).arg(root.join("usr/bin/yagpcc")))?;
    let libraries = needs.split_whitespace().filter(|word| word.starts_with('/') && !word.ends_with(':'));
    let mut all: Vec<_> = libraries.map(PathBuf::from).chain(programs.iter().chain(data).cloned()).collect();
    all.sort();
    all.dedup();
    for path in all {
        let copy = root.join(path.strip_prefix("/")?);
        fs::create_dir_all(copy.parent().context("it has a directory")?)?;
        shell::run(
            Command::new("cp")
                .args(["--archive", "--dereference", "--no-target-directory"])
                .args([&path, &copy]),
        )?;
    }
    Ok(())
}

fn fill(root: &Path, package: &Path, tests: &Path) -> Result<()> {
    for name in [
        "usr/bin",
        "usr/lib",
        "usr/lib64",
        "etc/systemd/system",
        "dev",
        "proc",
        "sys",
        "run",
        "tmp",
        "root",
        "var/lib",
    ] {
        fs::create_dir_all(root.join(name))?;
    }
    ["bin", "lib", "lib64"]
        .iter()
        .try_for_each(|name| symlink(Path::new("usr").join(name), root.join(name)))?;
    shell::run(Command::new("dpkg-deb").arg("--extract").args([package, root]))?;

    // It leaves a cluster behind to be copied, which saves the machine a minute of initdb.
    let template = Postgres::create(15, &[]).template.clone();
    let postgres = Path::new("/usr/lib/postgresql/15");
    let mut programs: Vec<_> = PROGRAMS.map(PathBuf::from).into();
    programs.extend([postgres.join("bin/postgres"), postgres.join("lib/plpgsql.so"), tests.into()]);
    let data = [
        "/usr/share/postgresql/15",
        "/usr/share/zoneinfo/Etc",
        "/etc/passwd",
        "/etc/group",
        "/etc/os-release",
    ];
    let mut data: Vec<_> = data.map(PathBuf::from).into();
    data.extend([template, workspace().join("tests/Cargo.toml")]);
    copy_in(root, &programs, &data)?;

    let units = root.join("etc/systemd/system");
    ["sysinit", "basic"]
        .iter()
        .try_for_each(|name| fs::write(units.join(format!("{name}.target")), "[Unit]\n"))?;
    let unit = format!(
        "[Unit]\nSuccessAction=poweroff-immediate\nFailureAction=poweroff-immediate\n\
         [Service]\nType=oneshot\nEnvironment=YAGPCC_TEST_BINARY=/usr/bin/yagpcc YAGPCC_DEV_TOOLS={} {PATIENCE}\n\
         ExecStart={} --ignored --test-threads=1 --color=never in_guest::\n",
        directory().display(),
        tests.display(),
    );
    fs::write(units.join("tests.service"), unit)?;
    shell::run(Command::new("chmod").arg("1777").arg(root.join("tmp")))
}

/// Runs the tests of `in_guest` there. It needs root, to keep the files' owners.
pub fn run(series: &str, package: &Path, tests: &Path) -> Result<Outcome> {
    let kernel = tools::guest_kernel(series)?;
    let work = tempfile::tempdir()?;
    let root = work.path().join("root");
    let disk = work.path().join("disk");
    fill(&root, package, tests)?;
    output(
        Command::new("mkfs.ext4").args(["-q", "-O", "^has_journal", "-d"]).args([&root, &disk]).arg("2G"),
    )?;
    let boot = "console=ttyS0 quiet panic=-1 mitigations=off root=/dev/nvme0n1 rw rootwait init=/usr/lib/systemd/systemd \
        systemd.unit=tests.service systemd.default_standard_output=tty systemd.show_status=no yagpcc.guest";
    let mut qemu = Command::new("timeout");
    qemu.args([
        "--foreground",
        GIVEN_UP_AFTER,
        "qemu-system-x86_64",
        "-nodefaults",
        "-display",
        "none",
        "-serial",
        "stdio",
    ])
    .args(["-no-reboot", "-accel", "tcg", "-smp", "2", "-m", "2G", "-append", boot, "-kernel"])
    .arg(&kernel)
    .args(["-drive", &format!("file={},format=raw,if=none,id=root,cache=unsafe", disk.display())])
    .args(["-device", "nvme,drive=root,serial=root"])
    .stdin(Stdio::null());
    let release = kernel.to_string_lossy().rsplit("vmlinuz-").next().unwrap_or_default().to_owned();
    Outcome::of(format!("Linux {release}"), &mut qemu)
}
