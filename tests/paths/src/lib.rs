//! Where `cargo xtask` installs things, and where the tests look for them.

mod digest;

use std::{env, path::PathBuf, process::Command, sync::LazyLock};

pub use digest::ebpf_sources_digest;

/// The installation that `YAGPCC_TEST_POSTGRES` names, with its major version.
static CHOSEN: LazyLock<Option<(u32, PathBuf)>> = LazyLock::new(|| {
    let prefix = PathBuf::from(env::var_os("YAGPCC_TEST_POSTGRES")?);
    let said =
        Command::new(prefix.join("bin/postgres")).arg("--version").output().expect("it has a server").stdout;
    let major = String::from_utf8_lossy(&said).split([' ', '.']).find_map(|word| word.parse().ok());
    Some((major.expect("it has a version"), prefix))
});

/// The major version to start when a test asks for `major`. Tests that are written for any version ask for 15,
/// and get the one that `YAGPCC_TEST_POSTGRES` names.
pub fn in_place_of(major: u32) -> u32 {
    match &*CHOSEN {
        Some((chosen, _)) if major == 15 => *chosen,
        _ => major,
    }
}

/// The directory of installed tools. It is outside the checkout, because the servers run as a user who may not be able to enter it.
pub fn directory() -> PathBuf {
    env::var_os("YAGPCC_DEV_TOOLS").map_or_else(|| "/var/cache/yagpcc-dev".into(), PathBuf::from)
}

/// The installation of that major version: the distribution's if there is one.
pub fn postgres_prefix(major: u32) -> PathBuf {
    let packaged = PathBuf::from(format!("/usr/lib/postgresql/{major}"));
    if let Some((_, prefix)) = CHOSEN.as_ref().filter(|chosen| chosen.0 == major) {
        prefix.clone()
    } else if major == 15 && packaged.join("bin/postgres").exists() {
        packaged
    } else {
        directory().join(format!("postgresql-{major}"))
    }
}

/// The Greenplum installation that `GPHOME` names.
pub fn greenplum_home() -> Option<PathBuf> {
    env::var_os("GPHOME").filter(|path| !path.is_empty()).map(PathBuf::from)
}

/// The name of upstream's extension, and of its library.
pub const UPSTREAM_EXTENSION: &str = "yagp_hooks_collector";

/// Whether the installation that `GPHOME` names has upstream's extension.
pub fn has_upstream_extension() -> bool {
    greenplum_home().is_some_and(|home| home.join(format!("lib/postgresql/{UPSTREAM_EXTENSION}.so")).exists())
}

pub fn grpcurl() -> PathBuf {
    directory().join("grpcurl/bin/grpcurl")
}

/// Debian 11's PostgreSQL 13 for arm64, which is only read.
pub fn arm64_postgres() -> PathBuf {
    directory().join("postgres-13-arm64")
}

pub fn prometheus() -> PathBuf {
    directory().join("prometheus/usr/bin/prometheus")
}

pub fn promtool() -> PathBuf {
    directory().join("prometheus/usr/bin/promtool")
}

/// A Python that has OpenTelemetry's own protobuf classes, and gRPC.
pub fn otlp_python() -> PathBuf {
    directory().join("otlp-receiver/bin/python")
}

/// The distribution's Python, which has the distribution's psycopg. The one on the `PATH` may be another.
pub const PYTHON: &str = "/usr/bin/python3";

/// The distribution's pgJDBC.
pub const JDBC_DRIVER: &str = "/usr/share/java/postgresql.jar";

/// The commit of the last release, whose agents this version must share a cluster with.
pub const LAST_RELEASE: &str = "83c0c4c";

/// Where the agent of [`LAST_RELEASE`] is, once `cargo xtask test` has built it.
pub fn released_agent() -> PathBuf {
    directory().join(format!("yagpcc-{LAST_RELEASE}"))
}
