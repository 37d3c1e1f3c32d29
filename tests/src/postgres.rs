//! A PostgreSQL server, or one postmaster of a Greenplum cluster, in a temporary directory.

use std::{
    fs::{self, File, Permissions},
    io::Write,
    os::unix::{
        fs::{MetadataExt, PermissionsExt},
        process::CommandExt,
    },
    path::{Path, PathBuf},
    process::{Child, Command},
};

use nix::{
    sys::signal::Signal,
    unistd::{User, geteuid},
};
use procfs::process::Process;
use tempfile::TempDir;

use crate::{
    Client, eventually, free_port, signal,
    tools::{self, postgres_prefix},
};

/// The option with which one postmaster of a Greenplum cluster takes a connection by itself.
pub const UTILITY_MODE: &str = "-c gp_session_role=utility";

/// Whom servers run as, since they refuse to run as root.
pub fn unprivileged_user() -> User {
    let user = if geteuid().is_root() { User::from_name("nobody") } else { User::from_uid(geteuid()) };
    user.ok().flatten().expect("the user exists")
}

/// Makes that user the file's owner.
pub fn give_away(path: &Path) {
    let user = unprivileged_user();
    std::os::unix::fs::chown(path, Some(user.uid.as_raw()), Some(user.gid.as_raw()))
        .expect("it is ours to give");
}

pub struct Postgres {
    pub binaries: PathBuf,
    /// The new cluster that its data directory is a copy of.
    pub template: PathBuf,
    /// The uid and the gid that it runs as.
    owner: (u32, u32),
    /// The server's own executable, or its name among the other programs.
    pub executable: PathBuf,
    pub(crate) arguments: &'static [&'static str],
    pub(crate) is_greenplum: bool,
    /// For a Greenplum coordinator, the rest of its cluster.
    pub segments: Vec<Self>,
    directory: TempDir,
    pub port: u16,
    postmaster: Option<Child>,
}

impl Postgres {
    /// A new cluster, not yet started. Its superuser is `postgres`, and it trusts everyone.
    pub fn create(major: u32, settings: &[&str]) -> Self {
        let binaries = postgres_prefix(major).join("bin");
        assert!(
            binaries.join("postgres").exists(),
            "PostgreSQL {major} is not installed; `cargo xtask test` installs it"
        );
        Self::create_with(
            binaries,
            &major.to_string(),
            &[&["autovacuum = off", "jit = off"], settings].concat(),
        )
    }

    pub(crate) fn create_with(binaries: PathBuf, name: &str, settings: &[&str]) -> Self {
        let directory = tempfile::Builder::new().prefix("yagpcc-").tempdir().expect("a temporary directory");
        fs::set_permissions(&directory, Permissions::from_mode(0o755)).expect("it is ours");
        let port = free_port();
        let user = unprivileged_user();
        let built = fs::metadata(binaries.join("postgres")).expect("it is installed").mtime();
        let server = Self {
            binaries,
            template: tools::directory().join(format!("cluster-{name}-{built}")),
            owner: (user.uid.as_raw(), user.gid.as_raw()),
            executable: "postgres".into(),
            arguments: &[],
            is_greenplum: name == "greenplum",
            segments: Vec::new(),
            directory,
            port,
            postmaster: None,
        };
        give_away(server.directory());

        server.copy_template();
        let sockets = format!("unix_socket_directories = '{}'", server.directory().display());
        let fixed = [&format!("port = {port}"), &sockets, "listen_addresses = '127.0.0.1'", "fsync = off"];
        server.configure(&[&fixed, settings].concat());
        server
    }

    /// `initdb` takes most of a second, so its result is kept for as long as the server is not upgraded.
    fn copy_template(&self) {
        let template = &self.template;
        let copy = |from: &Path, to: &Path| {
            assert!(Command::new("cp").arg("-a").args([from, to]).status().is_ok_and(|s| s.success()));
        };
        if template.exists() {
            return copy(template, &self.data());
        }
        let options = ["-N", "--auth=trust", "--username=postgres", "--encoding=UTF8", "--locale=C", "-D"];
        let mut initdb = self.tool("initdb");
        if self.is_greenplum {
            initdb.arg("--data-checksums");
        }
        let made = initdb.args(options).arg(self.data()).output().expect("initdb runs");
        assert!(made.status.success(), "initdb failed: {}", String::from_utf8_lossy(&made.stderr));
        if let Ok(staging) = tempfile::tempdir_in(tools::directory()) {
            copy(&self.data(), &staging.path().join("data"));
            // Another process may have been quicker.
            let _ = fs::rename(staging.path().join("data"), template);
        }
    }

    pub fn start(major: u32, settings: &[&str]) -> Self {
        let mut server = Self::create(major, settings);
        server.launch();
        server
    }

    /// Makes it run from a copy of the executable, which uprobes on the original do not reach.
    pub fn copy_executable(&mut self) {
        self.executable = self.directory().join("postgres");
        crate::copy_program(&self.binaries.join("postgres"), &self.executable);
    }

    /// Makes it run as that uid, which needs no account.
    pub fn give_to(&mut self, uid: u32) {
        let given =
            Command::new("chown").args(["-R", &format!("{uid}:{uid}")]).arg(self.directory()).status();
        assert!(given.is_ok_and(|status| status.success()));
        self.owner = (uid, uid);
    }

    /// Appends to `postgresql.conf`.
    pub fn configure(&self, settings: &[&str]) {
        let mut file =
            File::options().append(true).open(self.data().join("postgresql.conf")).expect("it exists");
        writeln!(file, "{}", settings.join("\n")).expect("it is writable");
    }

    /// One of the server's programs, as its user and pointed at it.
    pub fn tool(&self, name: impl AsRef<Path>) -> Command {
        let mut command = Command::new(self.binaries.join(name));
        command.uid(self.owner.0).gid(self.owner.1).current_dir(self.directory()).env_clear();
        // glibc's malloc settings pass through, so that a benchmark can make the server keep the memory that it frees.
        command.envs(std::env::vars().filter(|(name, _)| name.starts_with("MALLOC_")));
        command
            .env("PGHOST", self.directory())
            .env("PGPORT", self.port.to_string())
            .env("PGUSER", "postgres");
        // A copy of the executable does not find the libraries beside the original.
        if self.is_greenplum || self.executable.is_absolute() {
            command.env("LD_LIBRARY_PATH", self.binaries.join("../lib"));
        }
        command
    }

    /// Starts it, and does not wait for it.
    pub fn spawn(&mut self) {
        let log =
            File::options().create(true).append(true).open(self.directory().join("log")).expect("a log file");
        // Its own process group keeps a Ctrl-C from reaching it before we do.
        let postmaster = self
            .tool(&self.executable)
            .arg("-D")
            .arg(self.data())
            .args(self.arguments)
            .stderr(log)
            .process_group(0)
            .spawn();
        self.postmaster = Some(postmaster.expect("postgres runs"));
    }

    pub fn launch(&mut self) {
        self.spawn();
        eventually("the server to start", || {
            let exited = self.postmaster.as_mut()?.try_wait().ok()?;
            assert!(exited.is_none(), "the server did not start:\n{}", self.log());
            let is_dispatcher = self.arguments.iter().any(|it| ["-E", "gp_role=dispatch"].contains(it));
            self.connect_with(if self.is_greenplum && !is_dispatcher { UTILITY_MODE } else { "" }).ok()
        });
    }

    /// SIGTERM is a smart shutdown, SIGINT a fast one and SIGQUIT an immediate one.
    pub fn stop(&mut self, how: Signal) {
        if let Some(mut postmaster) = self.postmaster.take() {
            signal(postmaster.id().cast_signed(), how);
            eventually("the server to stop", || postmaster.try_wait().ok()?);
        }
    }

    pub fn pid(&self) -> i32 {
        self.postmaster.as_ref().expect("it is running").id().cast_signed()
    }

    /// Holds its socket, its log and its data directory.
    pub fn directory(&self) -> &Path {
        self.directory.path()
    }

    pub fn data(&self) -> PathBuf {
        self.directory().join("data")
    }

    /// What it has written to standard error, and then what Greenplum's logging collector has.
    pub fn log(&self) -> String {
        let mut bytes = fs::read(self.directory().join("log")).unwrap_or_default();
        bytes.extend(crate::greenplum_log::collected(self));
        String::from_utf8_lossy(&bytes).into_owned()
    }

    pub const fn is_running(&self) -> bool {
        self.postmaster.is_some()
    }

    /// The postmaster's children, each with its title.
    pub fn children(&self) -> Vec<(i32, String)> {
        let listed = Process::new(self.pid()).and_then(|it| it.task_main_thread()?.children());
        let with_title = |pid: i32| Some((pid, Process::new(pid).ok()?.cmdline().ok()?.join(" ")));
        listed.unwrap_or_default().into_iter().map(u32::cast_signed).filter_map(with_title).collect()
    }

    pub fn try_connect(&self, user: &str, database: &str) -> std::io::Result<Client> {
        let mut client = Client::connect(&self.socket(), user, database, "")?;
        if self.is_greenplum {
            client.session = client.value("show gp_session_id");
        }
        Ok(client)
    }

    /// With settings as in `PGOPTIONS`, and no statement run.
    pub fn connect_with(&self, options: &str) -> std::io::Result<Client> {
        self.connect_as("postgres", options)
    }

    /// Like [`Self::connect_with`], for any user.
    pub fn connect_as(&self, user: &str, options: &str) -> std::io::Result<Client> {
        Client::connect(&self.socket(), user, "postgres", options)
    }

    /// A connection of which the server logs nothing, and which starts nothing on a segment.
    pub fn connect_quietly(&self) -> Client {
        let quiet = "-c log_statement=none -c log_duration=off -c log_min_duration_statement=-1";
        let mode = if self.is_greenplum { UTILITY_MODE } else { "" };
        self.connect_with(&format!("{quiet} {mode}")).expect("the server takes connections")
    }

    pub fn url(&self) -> String {
        format!("postgres://postgres@127.0.0.1:{}/postgres", self.port)
    }

    fn socket(&self) -> PathBuf {
        self.directory().join(format!(".s.PGSQL.{}", self.port))
    }

    pub fn connect(&self) -> Client {
        self.try_connect("postgres", "postgres").expect("the server takes connections")
    }

    /// Runs pgbench to its end, and returns what it printed.
    pub fn pgbench(&self, arguments: &str) -> String {
        let output = self.tool("pgbench").args(arguments.split_whitespace()).output().expect("pgbench runs");
        assert!(
            output.status.success(),
            "pgbench {arguments} failed: {}",
            String::from_utf8_lossy(&output.stderr)
        );
        String::from_utf8_lossy(&output.stdout).into_owned()
    }
}

impl Drop for Postgres {
    fn drop(&mut self) {
        self.stop(Signal::SIGQUIT);
    }
}
