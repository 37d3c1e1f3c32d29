//! Where `cargo xtask` installs things, and where the tests look for them.

use std::{env, path::PathBuf, process::Command, sync::LazyLock};

/// The installation that `YAGPCC_TEST_POSTGRES` names, with its major version.
static CHOSEN: LazyLock<Option<(u32, PathBuf)>> = LazyLock::new(|| {
    let prefix = PathBuf::from(env::var_os("YAGPCC_TEST_POSTGRES")?);
    let said =
        Command::new(prefix.join("bin/postgres")).arg("--version").output().expect("it has a server").stdout;
    let major = String::from_utf8_lossy(&said).split([' ', '.']).find_map(|word| word.parse().ok());
    Some((major.expect("it has a version"), prefix))
});

/// Tests that are written for any version ask for 15, and get the chosen one.
pub fn in_place_of(major: u32) -> u32 {
    CHOSEN.as_ref().filter(|_| major == 15).map_or(major, |chosen| chosen.0)
}

/// Outside the checkout, because the servers run as a user who may not be able to enter it.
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

pub fn grpcurl() -> PathBuf {
    directory().join("grpcurl/bin/grpcurl")
}

pub fn promtool() -> PathBuf {
    directory().join("prometheus/usr/bin/promtool")
}
