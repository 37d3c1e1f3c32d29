//! Makes the layouts that are built into the agent, or checks them.

use std::{
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Result, ensure};
use xtask::{
    shell::{step, workspace},
    tools,
};
use yagpcc_headers::Generated;
use yagpcc_paths::{greenplum_home, postgres_prefix};

const POSTGRES_VERSIONS: [u32; 7] = [12, 13, 14, 15, 16, 17, 18];

/// A built-in layout, as the server's headers give it now.
struct BuiltIn {
    file: PathBuf,
    text: String,
}

/// The text of the layout file for every build of the version that `pg_config` belongs to.
pub fn generate(pg_config: &Path) -> Result<String> {
    Ok(Generated::from_headers(pg_config)?.file_for_version())
}

/// Makes the layouts of these versions of PostgreSQL, and that of the Greenplum in `GPHOME` if that is set.
fn generate_all(postgres_versions: &[u32]) -> Result<Vec<BuiltIn>> {
    let mut all = Vec::new();
    for prefix in postgres_versions.iter().map(|&major| postgres_prefix(major)).chain(greenplum_home()) {
        let generated = Generated::from_headers(&prefix.join("bin/pg_config"))?;
        let name = format!("{}-{}.toml", generated.product, generated.major);
        let file = workspace().join("yagpcc-agent/crates/target/layouts").join(name);
        all.push(BuiltIn { file, text: generated.file_for_version() });
    }
    Ok(all)
}

pub fn check(postgres_versions: &[u32]) -> Result<()> {
    for BuiltIn { file, text } in generate_all(postgres_versions)? {
        ensure!(
            fs::read_to_string(&file)? == text,
            "{} is out of date; run `cargo xtask layouts`",
            file.display()
        );
    }
    Ok(())
}

pub fn rewrite() -> Result<()> {
    POSTGRES_VERSIONS.into_iter().try_for_each(tools::postgres_with_headers)?;
    for BuiltIn { file, text } in generate_all(&POSTGRES_VERSIONS)? {
        step(&format!("Writing {}", file.display()));
        fs::write(file, text)?;
    }
    if greenplum_home().is_none() {
        step("SKIPPED: Greenplum's layouts, since GPHOME is not set");
    }
    Ok(())
}
