//! Which build of which product a server is, by the text with which its `version()` begins.

use std::sync::LazyLock;

use regex::{Regex, bytes};

use crate::product::Family;

/// Matches `PG_VERSION_STR` among an executable's constants.
static VERSION_STRING: LazyLock<bytes::Regex> = LazyLock::new(|| {
    bytes::Regex::new(r"(?-u)PostgreSQL [0-9][ -~]{1,300}?, compiled by [ -~]{1,200}?, [0-9]+-bit")
        .expect("it is tested")
});

/// Matches the version of a Greenplum that was built from its own repository. Forks change the name, or add to the number.
static STOCK_GREENPLUM: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(
        r"\(Greenplum Database [0-9]+\.[0-9]+\.[0-9]+(-beta\.[0-9]+)?(\+dev\.[0-9]+\.g[0-9a-f]+)? build ",
    )
    .expect("it is tested")
});

/// A server's `PG_VERSION_STR`, which is empty if its executable has none.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Build(pub(super) String);

impl Build {
    /// Finds it in an executable's read-only data.
    pub fn in_constants(constants: &[u8]) -> Self {
        let found = VERSION_STRING.find(constants);
        Self(found.map(|found| String::from_utf8_lossy(found.as_bytes()).into_owned()).unwrap_or_default())
    }

    /// Whether it may be read with the layout that is built in. PostgreSQL's packagers add to its version too, so
    /// there only the check of its node tags tells a fork.
    pub fn is_stock(&self, family: Family) -> bool {
        family == Family::Postgres || STOCK_GREENPLUM.is_match(&self.0)
    }

    /// Its product and version, without the platform and the compiler.
    pub fn name(&self) -> &str {
        let name = self.0.split(" on ").next().unwrap_or_default();
        if name.is_empty() { "a server that does not tell its version" } else { name }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const PLATFORM: &str =
        "on x86_64-pc-linux-gnu, compiled by gcc (Ubuntu 11.4.0-1ubuntu1~22.04) 11.4.0, 64-bit";

    #[test]
    fn only_greenplums_own_releases_are_stock() {
        for (product, is_stock) in [
            ("Greenplum Database 6.24.3 build commit:25d3498a Open Source", true),
            ("Greenplum Database 7.0.0-beta.4+dev.12.g0a7a356 build dev", true),
            ("Greenplum Database 6.25.3-mdb+yezzey+yagpcc-r+dev.40.gf0f10f9335 build dev-oss", false),
            ("Greenplum Database 6.27.5-WHPG build dev", false),
            ("Greenplum Database 6.27.1_arenadata57 build 1", false),
            ("Greengage Database 6.28.0 build 1", false),
            ("Apache Cloudberry 2.0.0-incubating build 1", false),
        ] {
            let version = format!("PostgreSQL 9.4.26 ({product}) {PLATFORM}");
            let build =
                Build::in_constants(format!("PostgreSQL 9\0?{version} compiled on May 1\0").as_bytes());
            assert_eq!((&build.0, build.is_stock(Family::Greenplum)), (&version, is_stock));
            assert_eq!(build.name(), format!("PostgreSQL 9.4.26 ({product})"));
        }
        assert!(!Build::in_constants(b"").is_stock(Family::Greenplum));
    }
}
