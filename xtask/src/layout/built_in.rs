//! Makes the layouts that are built into the agent, or checks them.

use std::{fs, path::PathBuf};

use anyhow::{Result, ensure};
use xtask::{
    shell::{step, workspace},
    tools,
};
use yagpcc_paths::{greenplum_home, postgres_prefix};

use super::generate;

const POSTGRES_VERSIONS: [u32; 7] = [12, 13, 14, 15, 16, 17, 18];

/// A built-in layout, and the server that it is made from.
struct BuiltIn {
    file: PathBuf,
    pg_config: PathBuf,
}

/// The layouts of these versions of PostgreSQL, and Greenplum's if `GPHOME` is set.
fn list(postgres_versions: &[u32]) -> Vec<BuiltIn> {
    let built_in = |name: &str, prefix: PathBuf| BuiltIn {
        file: workspace().join(format!("yagpcc-agent/crates/target/layouts/{name}.toml")),
        pg_config: prefix.join("bin/pg_config"),
    };
    let postgres = postgres_versions
        .iter()
        .map(|&major| built_in(&format!("postgresql-{major}"), postgres_prefix(major)));
    postgres.chain(greenplum_home().map(|home| built_in("greenplum-9.4", home))).collect()
}

pub fn check(postgres_versions: &[u32]) -> Result<()> {
    for BuiltIn { file, pg_config } in list(postgres_versions) {
        let is_current = fs::read_to_string(&file)? == generate(&pg_config)?;
        ensure!(is_current, "{} is out of date; run `cargo xtask layouts`", file.display());
    }
    Ok(())
}

pub fn rewrite() -> Result<()> {
    POSTGRES_VERSIONS.into_iter().try_for_each(tools::postgres_with_headers)?;
    for BuiltIn { file, pg_config } in list(&POSTGRES_VERSIONS) {
        step(&format!("Writing {}", file.display()));
        fs::write(file, generate(&pg_config)?)?;
    }
    if greenplum_home().is_none() {
        step("SKIPPED: Greenplum's layout, since GPHOME is not set");
    }
    Ok(())
}
