//! `cargo xtask package`: a .deb, an .rpm and a tarball.

use std::{
    env::consts::ARCH,
    fs,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result, ensure};
use tempfile::TempDir;
use xtask::{
    shell::{self, output, step, target_directory, workspace},
    tools::{self, OLDEST_GLIBC},
};

use crate::build;

const VERSION: &str = env!("CARGO_PKG_VERSION");
const SUMMARY: &str = "Per-query costs on PostgreSQL and Greenplum";
const DESCRIPTION: &str =
    "An eBPF agent that shows the CPU, I/O, memory and spill of every query, live and per segment.";
const CONFIG: &str = "etc/yagpcc/yagpcc.yaml";

/// The files as they are installed.
struct Tree {
    root: TempDir,
    files: Vec<String>,
}

fn source(name: &str) -> Result<String> {
    Ok(fs::read_to_string(workspace().join(name))?)
}

fn write(path: &Path, contents: impl AsRef<[u8]>, mode: u32) -> Result<()> {
    fs::create_dir_all(path.parent().context("it has a directory")?)?;
    fs::write(path, contents)?;
    Ok(fs::set_permissions(path, fs::Permissions::from_mode(mode))?)
}

impl Tree {
    fn new(binary: &Path) -> Result<Self> {
        let printed = |arguments: &[&str]| output(Command::new(binary).args(arguments));
        let texts = [
            (CONFIG, source("packaging/yagpcc.yaml")?),
            ("usr/lib/systemd/system/yagpcc.service", source("packaging/yagpcc.service")?),
            ("usr/share/man/man1/yagpcc.1", printed(&["man"])?),
            ("usr/share/bash-completion/completions/yagpcc", printed(&["completions", "bash"])?),
            ("usr/share/fish/vendor_completions.d/yagpcc.fish", printed(&["completions", "fish"])?),
            // Debian's zsh looks in the first, and Enterprise Linux's in the second.
            ("usr/share/zsh/vendor-completions/_yagpcc", printed(&["completions", "zsh"])?),
            ("usr/share/zsh/site-functions/_yagpcc", printed(&["completions", "zsh"])?),
            ("usr/share/doc/yagpcc/copyright", source("LICENSE")?),
            ("usr/share/yagpcc/prometheus-alerts.yml", source("contrib/prometheus-alerts.yml")?),
            ("usr/share/yagpcc/grafana-dashboard.json", source("contrib/grafana-dashboard.json")?),
        ];
        let mut tree = Self { root: tempfile::tempdir()?, files: vec!["usr/bin/yagpcc".into()] };
        write(&tree.root.path().join(&tree.files[0]), fs::read(binary)?, 0o755)?;
        for (name, text) in texts {
            // A DSN may hold a password.
            write(&tree.root.path().join(name), text, if name == CONFIG { 0o600 } else { 0o644 })?;
            tree.files.push(name.into());
        }
        let directories = ["-type", "d", "-exec", "chmod", "755", "{}", "+"];
        shell::run(Command::new("find").arg(tree.root.path()).args(directories))?;
        Ok(tree)
    }

    /// Builds the tarball. It has no entries for directories, so that unpacking it at `/` changes none that exist.
    fn tarball(&self, into: &Path) -> Result<PathBuf> {
        let path = into.join(format!("yagpcc-{VERSION}-linux-{ARCH}.tar.gz"));
        let mut tar = Command::new("tar");
        tar.args(["--create", "--gzip", "--owner=0", "--group=0", "--file"]).arg(&path);
        shell::run(tar.args(&self.files).current_dir(&self.root)).map(|()| path)
    }

    fn rpm(&self, into: &Path) -> Result<PathBuf> {
        let work = tempfile::tempdir()?;
        let name = format!("yagpcc-{VERSION}-1.{ARCH}.rpm");
        let listed =
            |file: &String| format!("{}/{file}", if file == CONFIG { "%config(noreplace) " } else { "" });
        // Enterprise Linux 7 cannot unpack zstd.
        let spec = format!(
            "%global _binary_payload w6.gzdio\n%global __os_install_post %{{nil}}\n%global _build_id_links none\n\
             Name: yagpcc\nVersion: {VERSION}\nRelease: 1\nSummary: {SUMMARY}\nLicense: Apache-2.0\n\
             AutoReqProv: no\nRequires: glibc >= {OLDEST_GLIBC}\n\
             %description\n{DESCRIPTION}\n%install\ncp -a '{}'/. %{{buildroot}}\n%post\n{}%preun\n{}\
             %files\n%dir /etc/yagpcc\n%dir /usr/share/doc/yagpcc\n%dir /usr/share/yagpcc\n{}\n",
            self.root.path().display(),
            source("packaging/after-install.sh")?,
            source("packaging/before-remove.sh")?,
            self.files.iter().map(listed).collect::<Vec<_>>().join("\n"),
        );
        fs::write(work.path().join("yagpcc.spec"), spec)?;
        let macros = [
            ("_topdir", work.path()),
            ("_dbpath", work.path()),
            ("_rpmdir", into),
            ("_rpmfilename", Path::new(&name)),
        ];
        let macros = macros.map(|(name, value)| format!("--define={name} {}", value.display()));
        shell::run(
            Command::new("rpmbuild").args(["-bb", "--quiet", "yagpcc.spec"]).args(macros).current_dir(&work),
        )?;
        Ok(into.join(name))
    }

    /// Builds the .deb. It must come last, since it adds to the tree.
    fn deb(self, into: &Path, compression: &str) -> Result<PathBuf> {
        let architecture = if ARCH == "x86_64" { "amd64" } else { "arm64" };
        let control = format!(
            "Package: yagpcc\nVersion: {VERSION}\nArchitecture: {architecture}\nMaintainer: The yagpcc project\n\
             Section: database\nPriority: optional\nDepends: libc6 (>= {OLDEST_GLIBC}), libgcc-s1 | libgcc1\n\
             Description: {SUMMARY}\n {DESCRIPTION}\n"
        );
        let meta = self.root.path().join("DEBIAN");
        write(&meta.join("control"), control, 0o644)?;
        write(&meta.join("conffiles"), format!("/{CONFIG}\n"), 0o644)?;
        write(&meta.join("postinst"), source("packaging/after-install.sh")?, 0o755)?;
        write(&meta.join("prerm"), source("packaging/before-remove.sh")?, 0o755)?;
        fs::set_permissions(meta, fs::Permissions::from_mode(0o755))?;
        let path = into.join(format!("yagpcc_{VERSION}_{architecture}.deb"));
        output(
            Command::new("dpkg-deb")
                .args(["--root-owner-group", compression, "--build"])
                .args([self.root.path(), &path]),
        )?;
        Ok(path)
    }
}

/// Fails if the binary needs a newer glibc, or any library that a bare system lacks.
fn check_needs(binary: &Path) -> Result<()> {
    let headers = output(Command::new("objdump").arg("--private-headers").arg(binary))?;
    let numbers = |version: &str| version.split('.').map(str::parse).collect::<Result<Vec<u32>, _>>().ok();
    let newest = headers.split_whitespace().filter_map(|word| numbers(word.strip_prefix("GLIBC_")?)).max();
    ensure!(newest.is_some() && newest <= numbers(OLDEST_GLIBC), "the binary needs glibc {newest:?}");
    for library in headers.lines().filter_map(|line| line.trim().strip_prefix("NEEDED")) {
        let usual =
            ["libc.", "libm.", "libdl.", "librt.", "libpthread.", "libutil.", "libgcc_s.", "ld-linux"];
        ensure!(
            usual.iter().any(|start| library.trim().starts_with(start)),
            "the binary needs {}",
            library.trim()
        );
    }
    ensure!(
        !headers.contains("RPATH") && !headers.contains("RUNPATH"),
        "the binary looks for libraries where it was built"
    );
    Ok(())
}

/// A .deb of any build, left uncompressed, for the tests to install.
pub fn for_tests(binary: &Path) -> Result<PathBuf> {
    let into = target_directory().join("tmp");
    fs::create_dir_all(&into)?;
    Tree::new(binary)?.deb(&into, "-Znone")
}

/// Builds all three packages, and returns the path of the .deb.
pub fn run() -> Result<PathBuf> {
    tools::packages(&["binutils", "rpm"])?;
    let binary = build::release_agent()?;
    let into = target_directory().join("package");
    check_needs(&binary)?;
    fs::create_dir_all(&into)?;
    let tree = Tree::new(&binary)?;
    let made = [tree.tarball(&into)?, tree.rpm(&into)?, tree.deb(&into, "-Zxz")?];
    for path in &made {
        step(&format!("Wrote {}", path.display()));
    }
    Ok(made[2].clone())
}
