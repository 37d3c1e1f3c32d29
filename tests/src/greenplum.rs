//! A throwaway Greenplum cluster on this host, from the installation that `GPHOME` names.

use std::{collections::BTreeMap, fs, os::unix::fs::symlink, process::Command, sync::LazyLock};

use nix::sys::signal::Signal;
pub use yagpcc_paths::greenplum_home as home;

pub use crate::postgres::UTILITY_MODE;
use crate::{Postgres, cpu_seconds_if_alive, eventually};

pub const SEGMENTS: i32 = 2;

/// What `gpinitsystem` sets. The rest, GPORCA and the logging collector included, are the server's defaults.
const COORDINATOR_SETTINGS: [&str; 3] =
    ["max_connections = 250", "shared_buffers = 128000kB", "log_statement = all"];
const SEGMENT_SETTINGS: [&str; 2] = ["max_connections = 750", "shared_buffers = 128000kB"];

/// The major versions of Greenplum.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Version {
    Six,
    Seven,
}

/// The version that `GPHOME` has.
pub fn version() -> Version {
    static VERSION: LazyLock<Version> = LazyLock::new(|| {
        let pg_config = home().expect("GPHOME names a Greenplum installation").join("bin/pg_config");
        let said = Command::new(pg_config).arg("--version").output().expect("it has pg_config").stdout;
        if said.starts_with(b"PostgreSQL 9.") { Version::Six } else { Version::Seven }
    });
    *VERSION
}

/// The first of these for Greenplum 6, and the second for Greenplum 7.
pub fn by_version<T>(on_six: T, on_seven: T) -> T {
    match version() {
        Version::Six => on_six,
        Version::Seven => on_seven,
    }
}

fn succeed(command: &mut Command) {
    let output = command.output().expect("the program runs");
    assert!(output.status.success(), "{command:?} failed: {}", String::from_utf8_lossy(&output.stderr));
}

fn node(dbid: i32, index: i32, settings: &[&str]) -> Postgres {
    let binaries = home().expect("GPHOME names a Greenplum installation").join("bin");
    assert!(binaries.join("postgres").exists(), "GPHOME has no bin/postgres");
    let content = format!("gp_contentid = {index}");
    let usual: &[&str] = if index < 0 { &COORDINATOR_SETTINGS } else { &SEGMENT_SETTINGS };
    let own = [&*content, by_version("checkpoint_segments = 8", "")];
    let mut node = Postgres::create_with(binaries, "greenplum", &[usual, &own, settings].concat());
    let role: &[&str] = if index < 0 { &["-c", "gp_role=utility"] } else { &["-c", "gp_role=execute"] };
    node.arguments = by_version(&[], role);
    fs::write(node.data().join("internal.auto.conf"), format!("gp_dbid = {dbid}\n")).expect("it is writable");
    crate::give_away(&node.data().join("internal.auto.conf"));
    node
}

impl Postgres {
    /// A coordinator that owns two segments, none of them started.
    pub fn create_greenplum(settings: &[&str]) -> Self {
        let mut coordinator = node(1, -1, settings);
        coordinator.segments = (0..SEGMENTS).map(|index| node(index + 2, index, settings)).collect();
        coordinator.launch();
        let mut client = coordinator.connect_with(UTILITY_MODE).expect("it takes connections");
        for (dbid, node) in (1..).zip(coordinator.cluster()) {
            let index = dbid - 2;
            let port = node.port;
            let data = node.data();
            client.run(&format!(
                "select gp_add_segment({dbid}::int2, ({index})::int2, 'p', 'p', 'n', 'u', {port}, 'localhost', '127.0.0.1', '{}')",
                data.display()
            ));
        }
        coordinator.stop(Signal::SIGINT);
        // This is what makes it dispatch.
        coordinator.arguments = by_version(&["-E"], &["-c", "gp_role=dispatch"]);
        coordinator
    }

    pub fn start_greenplum(settings: &[&str]) -> Self {
        let mut cluster = Self::create_greenplum(settings);
        cluster.launch_cluster();
        cluster
    }

    pub fn launch_cluster(&mut self) {
        self.segments.iter_mut().for_each(Self::launch);
        self.launch();
    }

    /// Starts only the coordinator, as `gpstart -m` does.
    pub fn launch_in_utility_mode(&mut self) {
        let usual = std::mem::replace(&mut self.arguments, &["-c", "gp_role=utility"]);
        self.launch();
        self.arguments = usual;
    }

    /// The epoch that the server itself would give a new session, before any crash.
    pub fn epoch(&self) -> i32 {
        self.connect().value(by_version(
            "begin; select max(split_part(distributed_id, '-', 1)) from gp_distributed_xacts",
            "select floor(extract(epoch from pg_postmaster_start_time()))",
        ))
    }

    /// Itself, and then its segments.
    pub fn cluster(&self) -> impl Iterator<Item = &Self> {
        [self].into_iter().chain(&self.segments)
    }

    /// Makes the cluster run from its own copy of the executable, with no symbol table, which
    /// uprobes on the original do not reach.
    pub fn strip_executable(&mut self) {
        let copy = self.directory().join("bin/postgres");
        fs::create_dir(self.directory().join("bin")).expect("it is ours");
        for name in ["lib", "share"] {
            symlink(self.binaries.join("..").join(name), self.directory().join(name)).expect("it is ours");
        }
        succeed(Command::new("strip").arg("-o").arg(&copy).arg(self.binaries.join("postgres")));
        self.segments.iter_mut().for_each(|segment| segment.executable.clone_from(&copy));
        self.executable = copy;
    }

    /// A copy that follows it once it is started.
    fn replica(&self, dbid: i32, index: i32) -> Self {
        let replica = node(dbid, index, &[]);
        let rules = "host replication all samehost trust\nlocal all all trust\nhost all all samehost trust\n";
        fs::write(self.data().join("pg_hba.conf"), rules).expect("it is writable");
        succeed(self.tool("pg_ctl").args(["reload", "-D"]).arg(self.data()));
        let settings = fs::read(replica.data().join("postgresql.conf")).expect("it exists");
        fs::remove_dir_all(replica.data()).expect("it is ours");
        let method = by_version("--xlog-method=stream", "--wal-method=stream --create-slot");
        let options = format!(
            "-h 127.0.0.1 -R -c fast {method} --slot=internal_wal_replication_slot --target-gp-dbid {dbid} -D"
        );
        succeed(self.tool("pg_basebackup").args(options.split(' ')).arg(replica.data()));
        fs::write(replica.data().join("postgresql.conf"), settings).expect("it is writable");
        replica
    }

    /// Gives segment 0 a mirror, the last of `segments`, and waits until it is in step.
    pub fn add_mirror(&mut self) {
        let mut mirror = self.segments[0].replica(SEGMENTS + 2, 0);
        let mut client = self.connect();
        client.run(&format!(
            "select gp_add_segment_mirror(0::int2, 'localhost', '127.0.0.1', {}, '{}')",
            mirror.port,
            mirror.data().display()
        ));
        mirror.spawn();
        self.segments.push(mirror);
        eventually("the mirror to be in step", || {
            client.run("select gp_request_fts_probe_scan()");
            let in_step = "select count(*) from gp_segment_configuration where content = 0 and mode = 's' and status = 'u'";
            (client.value::<u32>(in_step) == 2).then_some(())
        });
    }

    /// A standby coordinator that is in step, with the next dbid.
    #[must_use]
    pub fn add_standby(&self) -> Self {
        let mut standby = self.replica(i32::try_from(self.segments.len()).expect("there are few") + 2, -1);
        let mut client = self.connect_with(UTILITY_MODE).expect("it takes connections");
        client.run(&format!(
            "select gp_add_master_standby('localhost', '127.0.0.1', '{}', {})",
            standby.data().display(),
            standby.port
        ));
        standby.arguments = self.arguments;
        standby.spawn();
        let has_replayed =
            by_version("replay_location = pg_current_xlog_location()", "replay_lsn = pg_current_wal_lsn()");
        let in_step = format!("select count(*) from pg_stat_replication where {has_replayed}");
        eventually("the standby to be in step", || (client.value::<u32>(&in_step) == 1).then_some(()));
        standby
    }

    pub fn promote(&self) {
        succeed(self.tool("pg_ctl").args(["promote", "-D"]).arg(self.data()));
        eventually("the promotion", || self.try_connect("postgres", "postgres").ok());
    }
}

/// Measures the CPU time of a session's processes, of which some may come and go: Greenplum 7 ends the idle readers
/// before each statement of the extended protocol, and after each utility command.
pub struct SessionCpu {
    session: i32,
    seconds_by_pid: BTreeMap<i32, f64>,
}

impl SessionCpu {
    pub const fn new(session: i32) -> Self {
        Self { session, seconds_by_pid: BTreeMap::new() }
    }

    /// The seconds that the processes which are alive have used since the last call.
    pub fn growth(&mut self, cluster: &Postgres) -> f64 {
        let token = format!(" con{} ", self.session);
        let children = cluster.cluster().flat_map(Postgres::children);
        let pids = children.filter(|(_, title)| title.contains(&token)).map(|(pid, _)| pid);
        let readings = pids.filter_map(|pid| Some((pid, cpu_seconds_if_alive(pid)?)));
        readings.map(|(pid, now)| now - self.seconds_by_pid.insert(pid, now).unwrap_or(0.0)).sum()
    }
}
