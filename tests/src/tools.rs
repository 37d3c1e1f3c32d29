//! Where `cargo xtask` installs things, and where the tests look for them.

use std::{env, path::PathBuf};

/// Outside the checkout, because the servers run as a user who may not be able to enter it.
pub fn directory() -> PathBuf {
    env::var_os("YAGPCC_DEV_TOOLS").map_or_else(|| "/var/cache/yagpcc-dev".into(), PathBuf::from)
}

/// The installation of that major version: the distribution's if there is one.
pub fn postgres_prefix(major: u32) -> PathBuf {
    let packaged = PathBuf::from(format!("/usr/lib/postgresql/{major}"));
    if major == 15 && packaged.join("bin/postgres").exists() {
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
