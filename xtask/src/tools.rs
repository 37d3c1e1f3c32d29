//! Installs what the other tasks need, saying so first.

use std::{
    collections::BTreeSet,
    fs,
    path::{Path, PathBuf},
    process::{Command, Stdio},
    sync::atomic::{AtomicBool, Ordering},
};

use anyhow::{Context, Result, ensure};
use tempfile::TempDir;
use yagpcc_paths::{directory, postgres_prefix};

use crate::shell::{as_root, cargo, is_root, output, run};

/// The Rust that compiles the eBPF crate, and the LLVM that reads its bitcode. They are pinned so
/// that the committed objects are the same wherever they are rebuilt.
const BPF_TOOLCHAIN: [&str; 3] = ["rust=1.95.0", "rust-src=1.95.0", "llvmdev=22"];
const BPF_LINKER: &str = "0.13.0";
/// Enterprise Linux 7's, and the oldest that Rust supports.
pub const OLDEST_GLIBC: &str = "2.17";
const MICROMAMBA: &str = "https://github.com/mamba-org/micromamba-releases/releases/download/2.3.3-0";

fn announce(what: &str) {
    eprintln!("==> Installing {what}");
}

fn succeeds(program: &str, args: &[&str]) -> bool {
    Command::new(program)
        .args(args)
        .stdout(Stdio::null())
        .stderr(Stdio::null())
        .status()
        .is_ok_and(|s| s.success())
}

pub fn refresh_packages() -> Result<()> {
    static IS_FRESH: AtomicBool = AtomicBool::new(false);
    if IS_FRESH.swap(true, Ordering::Relaxed) {
        Ok(())
    } else {
        run(as_root("apt-get").args(["update", "-qq"]))
    }
}

/// Installs those of the Debian or Ubuntu packages that are missing.
pub fn packages(names: &[&str]) -> Result<()> {
    let installed = |name: &str| {
        let status =
            Command::new("dpkg-query").args(["--show", "--showformat=${db:Status-Status}", name]).output();
        status.is_ok_and(|status| status.stdout == b"installed")
    };
    let missing: Vec<_> = names.iter().copied().filter(|name| !installed(name)).collect();
    if missing.is_empty() {
        return Ok(());
    }
    announce(&format!("with apt-get: {}", missing.join(" ")));
    refresh_packages()?;
    run(as_root("apt-get")
        .args(["install", "-qq", "--yes", "--no-install-recommends"])
        .args(missing)
        .env("DEBIAN_FRONTEND", "noninteractive")
        .stdout(Stdio::null()))
}

/// The tools directory, which the servers' unprivileged user must be able to read.
pub fn writable_directory() -> Result<PathBuf> {
    let directory = directory();
    if !directory.exists() {
        let owner = nix::unistd::getuid().to_string();
        run(as_root("install").args(["-d", "-m", "755", "-o", &owner]).arg(&directory))?;
    }
    Ok(directory)
}

fn micromamba() -> Result<PathBuf> {
    if succeeds("micromamba", &["--version"]) {
        return Ok("micromamba".into());
    }
    let path = writable_directory()?.join("micromamba");
    if !path.exists() {
        packages(&["curl", "ca-certificates"])?;
        let platform = if cfg!(target_arch = "aarch64") { "aarch64" } else { "64" };
        let url = format!("{MICROMAMBA}/micromamba-linux-{platform}");
        announce(&format!("{url} as {}", path.display()));
        let partial = path.with_extension("partial");
        run(Command::new("curl")
            .args(["--fail", "--location", "--silent", "--show-error", &url, "--output"])
            .arg(&partial))?;
        run(Command::new("chmod").arg("755").arg(&partial))?;
        fs::rename(partial, &path)?;
    }
    Ok(path)
}

/// An environment of conda-forge packages. It counts as installed once it is marked with them.
fn conda(prefix: &Path, specs: &[&str]) -> Result<()> {
    let marker = prefix.join(".installed");
    let wanted = specs.join(" ");
    if fs::read_to_string(&marker).is_ok_and(|installed| installed == wanted) {
        return Ok(());
    }
    let micromamba = micromamba()?;
    writable_directory()?;
    announce(&format!("from conda-forge into {}: {wanted}", prefix.display()));
    let options =
        ["create", "--yes", "--quiet", "--override-channels", "--channel", "conda-forge", "--prefix"];
    run(Command::new(micromamba).args(options).arg(prefix).args(specs))?;
    Ok(fs::write(marker, wanted)?)
}

/// Whether the distribution packages that major version.
fn is_packaged(major: u32) -> bool {
    succeeds("apt-cache", &["show", &format!("postgresql-{major}")])
}

/// Installs PostgreSQL: the distribution's stripped build of 15 if it has one, since that is what users run,
/// and otherwise conda-forge's.
pub fn postgres(major: u32) -> Result<()> {
    if major == 15 {
        if !is_packaged(major) && !postgres_prefix(major).exists() {
            refresh_packages()?;
        }
        if is_packaged(major) {
            return packages(&["postgresql-15"]);
        }
    }
    conda(&directory().join(format!("postgresql-{major}")), &[&format!("postgresql={major}")])
}

/// Installs PostgreSQL with the server's headers, which conda-forge's builds always have.
pub fn postgres_with_headers(major: u32) -> Result<()> {
    postgres(major)?;
    if major == 15 && is_packaged(major) {
        packages(&["postgresql-server-dev-15", "libkrb5-dev", "libssl-dev"])?;
    }
    Ok(())
}

pub fn grpcurl() -> Result<()> {
    conda(&directory().join("grpcurl"), &["grpcurl"])
}

/// Installs what the tests' receiver of spans runs on.
pub fn otlp_receiver() -> Result<()> {
    let specs = ["python=3.11", "opentelemetry-proto=1.45", "grpcio=1.83", "types-protobuf"];
    conda(&directory().join("otlp-receiver"), &specs)
}

/// Installs psycopg 3 and pgJDBC, with Python and a Java compiler.
pub fn drivers() -> Result<()> {
    packages(&["python3-psycopg", "libpostgresql-jdbc-java", "default-jdk-headless"])
}

/// Where apt looks for packages.
pub enum Archive {
    /// The sources that this host is set up with.
    Host,
    /// Other sources on this host's Debian mirror, with their lists in a directory of their own.
    Private(TempDir),
}

impl Archive {
    pub fn host() -> Result<Self> {
        refresh_packages().map(|()| Self::Host)
    }

    /// `source` is a line of sources.list, in which `$(REPO_URI)` and `$(RELEASE)` stand for the host's own.
    pub fn on_debian_mirror(source: &str) -> Result<Self> {
        refresh_packages()?;
        let lines = output(Command::new("apt-get").args([
            "indextargets",
            "--format",
            source,
            "Identifier: Packages",
            "Label: Debian",
        ]))?;
        let lines: BTreeSet<_> = lines.split_inclusive('\n').collect();
        ensure!(!lines.is_empty(), "apt on this host has no Debian mirror");
        let state = tempfile::tempdir()?;
        fs::write(state.path().join("sources.list"), lines.into_iter().collect::<String>())?;
        fs::create_dir(state.path().join("lists"))?;
        let archive = Self::Private(state);
        run(archive.command("apt-get").args(["update", "-qq"]))?;
        Ok(archive)
    }

    /// `program` is apt-get or apt-cache.
    pub fn command(&self, program: &str) -> Command {
        let mut command = Command::new(program);
        command.arg("-oAPT::Sandbox::User=root");
        if let Self::Private(state) = self {
            let state = state.path().display();
            command.args([
                format!("-oDir::Etc::SourceList={state}/sources.list"),
                "-oDir::Etc::SourceParts=-".into(),
                format!("-oDir::State::Lists={state}/lists"),
                format!("-oDir::Cache={state}"),
            ]);
        }
        command
    }
}

/// For a package whose installing would start a server, or change how this host boots.
pub fn unpack(archive: &Archive, name: &str, prefix: &Path) -> Result<()> {
    let work = tempfile::tempdir_in(writable_directory()?)?;
    announce(&format!("with apt-get, unpacked into {}: {name}", prefix.display()));
    run(archive.command("apt-get").args(["download", "-qq", name]).current_dir(&work))?;
    let package = fs::read_dir(&work)?.next().context("apt-get downloaded nothing")??;
    run(Command::new("dpkg").arg("--extract").args([package.path(), work.path().join("files")]))?;
    Ok(fs::rename(work.path().join("files"), prefix)?)
}

/// Installs QEMU and one of Debian's kernels, and returns the path of the kernel.
pub fn guest_kernel(series: &str) -> Result<PathBuf> {
    ensure!(cfg!(target_arch = "x86_64"), "the virtual machines need an x86-64 host");
    packages(&["qemu-system-x86", "e2fsprogs", "systemd"])?;
    let prefix = directory().join(format!("linux-{series}"));
    if !prefix.exists() {
        let archive = match series {
            "5.10" => Archive::on_debian_mirror("deb $(REPO_URI) bullseye main")?,
            _ => Archive::host()?,
        };
        // The package without a series in its name is that of the release's own kernel.
        let package = match series {
            "5.10" | "6.1" => "linux-image-cloud-amd64".into(),
            _ => format!("linux-image-{series}-cloud-amd64"),
        };
        let depends = output(archive.command("apt-cache").args(["depends", &package]))?;
        let image = depends
            .split_whitespace()
            .find(|word| word.starts_with(&format!("linux-image-{series}.")))
            .with_context(|| format!("apt has no Linux {series}; it has on Debian 12"))?;
        unpack(&archive, image, &prefix)?;
    }
    let mut files = fs::read_dir(prefix.join("boot"))?.flatten().map(|entry| entry.path());
    files.find(|path| path.to_string_lossy().contains("/vmlinuz-")).context("the package has no kernel")
}

/// Installs an assembler for aarch64, and the executable alone of Debian 11's PostgreSQL for that architecture.
pub fn arm64_samples() -> Result<()> {
    packages(&["binutils-aarch64-linux-gnu"])?;
    let executable = yagpcc_paths::arm64_postgres();
    if executable.exists() {
        return Ok(());
    }
    let work = tempfile::tempdir_in(writable_directory()?)?;
    let archive = Archive::on_debian_mirror("deb [arch=arm64 target=Packages] $(REPO_URI) bullseye main")?;
    unpack(&archive, "postgresql-13:arm64", &work.path().join("package"))?;
    Ok(fs::rename(work.path().join("package/usr/lib/postgresql/13/bin/postgres"), executable)?)
}

pub fn promtool() -> Result<()> {
    let prefix = directory().join("prometheus");
    if prefix.exists() {
        return Ok(());
    }
    unpack(&Archive::host()?, "prometheus", &prefix)
}

/// A C compiler and linker that use nothing of glibc past [`OLDEST_GLIBC`].
pub fn compiler_for_old_glibc() -> Result<PathBuf> {
    let prefix = directory().join("glibc");
    let architecture = std::env::consts::ARCH;
    let platform = if architecture == "x86_64" { "linux-64" } else { "linux-aarch64" };
    conda(&prefix, &[&format!("gcc_impl_{platform}=14"), &format!("sysroot_{platform}={OLDEST_GLIBC}")])?;
    let compiler = prefix.join(format!("bin/{architecture}-conda-linux-gnu-gcc"));
    // As it comes, it makes each program look for libraries in this directory first.
    let specs = PathBuf::from(output(Command::new(&compiler).arg("-print-file-name=specs"))?.trim());
    let kept =
        fs::read_to_string(&specs)?.replace(&format!("%{{!static:-rpath {}/lib}}", prefix.display()), "");
    // It may be a hard link into micromamba's cache.
    fs::remove_file(&specs)?;
    fs::write(specs, kept)?;
    Ok(compiler)
}

/// A way to build the distribution's PostgreSQL 15 from its source. The server is stripped afterwards.
struct Recipe {
    /// The installation's name in the tools directory.
    name: &'static str,
    /// A shell command that changes the source first.
    change: &'static str,
    compiler_flags: &'static str,
    linker_flags: &'static str,
    /// A shell command that fails unless the flags took effect on `$server`, which still has its symbols.
    proof: &'static str,
}

/// PostgreSQL 15 that loads at a fixed address, as Enterprise Linux's servers do.
pub fn postgres_without_pie() -> Result<PathBuf> {
    build_postgres(&Recipe {
        name: "postgresql-without-pie",
        change: "",
        compiler_flags: "-fno-pie",
        linker_flags: "-no-pie",
        proof: r#"readelf --file-header "$server" | grep --quiet 'Type: *EXEC'"#,
    })
}

/// PostgreSQL 15 with link-time optimization and branch protection, as Ubuntu and Enterprise Linux 9 build it.
pub fn postgres_with_lto() -> Result<PathBuf> {
    build_postgres(&Recipe {
        name: "postgresql-with-lto",
        change: "",
        compiler_flags: "-O2 -flto -fcf-protection",
        linker_flags: "",
        proof: r#"nm "$server" | grep --quiet '[.]lto_priv[.]'"#,
    })
}

/// PostgreSQL 15 with a new tag before those of the joins, which is where open-gpdb has added one to Greenplum's.
pub fn postgres_with_shifted_tags() -> Result<PathBuf> {
    build_postgres(&Recipe {
        name: "postgresql-with-shifted-tags",
        change: r"sed --in-place 's/^\tT_NestLoop,/\tT_Added, T_NestLoop,/' src/include/nodes/nodes.h",
        compiler_flags: "-O1",
        linker_flags: "",
        proof: "grep --quiet T_Added src/include/nodes/nodes.h",
    })
}

fn build_postgres(recipe: &Recipe) -> Result<PathBuf> {
    let prefix = directory().join(recipe.name);
    if prefix.join("bin/pgbench").exists() && prefix.join("lib/pg_stat_statements.so").exists() {
        return Ok(prefix);
    }
    packages(&["bison", "bzip2", "flex", "libssl-dev", "make"])?;
    announce(&format!("from the source of postgresql-15 into {}", prefix.display()));
    let work = tempfile::tempdir()?;
    let sources = Archive::on_debian_mirror("deb-src $(REPO_URI) $(RELEASE) main")?;
    run(sources
        .command("apt-get")
        .args(["source", "-qq", "--download-only", "postgresql-15"])
        .current_dir(&work))?;
    let script = r#"
        tar --extract --strip-components=1 --file postgresql-15_*.orig.tar.bz2
        eval "$4"
        ./configure --quiet --prefix="$0" --without-readline --without-zlib --with-ssl=openssl LDFLAGS_EX="$2"
        export COPT="$1"
        make --silent --jobs="$(nproc)"
        server=src/backend/postgres
        eval "$3"
        make --silent --directory=contrib/auto_explain install
        make --silent --directory=contrib/pg_stat_statements install
        make --silent --directory=contrib/pgcrypto install
        make --silent install
        strip "$0/bin/postgres""#;
    run(Command::new("sh")
        .args(["-ec", script])
        .arg(&prefix)
        .args([recipe.compiler_flags, recipe.linker_flags, recipe.proof, recipe.change])
        .current_dir(&work))?;
    Ok(prefix)
}

pub fn cargo_deny() -> Result<PathBuf> {
    let prefix = directory().join("cargo-deny");
    conda(&prefix, &["cargo-deny=0.19"]).map(|()| prefix.join("bin/cargo-deny"))
}

/// It checks the console's script and its styles.
pub fn deno() -> Result<PathBuf> {
    let prefix = directory().join("deno");
    conda(&prefix, &["deno=2.8"]).map(|()| prefix.join("bin/deno"))
}

/// Returns the directory that has ruff and mypy.
pub fn python_linters() -> Result<PathBuf> {
    let prefix = directory().join("python-linters");
    conda(&prefix, &["ruff=0.16", "mypy=2.3"]).map(|()| prefix.join("bin"))
}

/// Returns the program of cargo-nextest: the one on the `PATH`, or else conda-forge's.
pub fn nextest() -> Result<PathBuf> {
    if succeeds("cargo-nextest", &["--version"]) {
        return Ok("cargo-nextest".into());
    }
    let prefix = directory().join("cargo-nextest");
    conda(&prefix, &["cargo-nextest=0.9"])?;
    Ok(prefix.join("bin/cargo-nextest"))
}

pub fn rust_components() -> Result<()> {
    for (subcommand, component) in [("fmt", "rustfmt"), ("clippy", "clippy")] {
        if !succeeds(env!("CARGO"), &[subcommand, "--version"]) {
            announce(&format!("with rustup: {component}"));
            run(Command::new("rustup").args(["component", "add", component]))?;
        }
    }
    Ok(())
}

/// The directories that hold the eBPF crate's compiler and its linker.
pub fn bpf_toolchain() -> Result<[PathBuf; 2]> {
    let rust = directory().join("rust-bpf");
    let linker = directory().join(format!("bpf-linker-{BPF_LINKER}"));
    conda(&rust, &BPF_TOOLCHAIN)?;
    if !linker.join("bin/bpf-linker").exists() {
        announce(&format!("with cargo into {}: bpf-linker {BPF_LINKER}", linker.display()));
        run(cargo()
            .args([
                "install",
                "bpf-linker",
                "--version",
                BPF_LINKER,
                "--locked",
                "--debug",
                "--no-default-features",
            ])
            .args(["--features", "llvm-22", "--root"])
            .arg(&linker)
            .env("LLVM_PREFIX", &rust)
            .env("RUSTFLAGS", format!("-Clink-arg=-Wl,-rpath,{}/lib", rust.display())))?;
    }
    Ok([rust.join("bin"), linker.join("bin")])
}

/// Says why sudo is about to ask for a password.
pub fn explain_sudo() {
    if !is_root() {
        eprintln!("==> Loading eBPF programs needs root, so the next step runs through sudo");
    }
}
