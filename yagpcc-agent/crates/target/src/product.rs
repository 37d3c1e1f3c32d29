//! How the server products differ, apart from their offsets and constants, which are in the layouts.
//!
//! A new version needs a layout, and an entry in [`PRODUCTS`] only if it behaves unlike the one before. Other
//! code asks a [`Product`] how it behaves, and never compares versions. What a server can show for itself,
//! such as its symbols and the columns of its views, is looked up and not listed here.

/// Every product, by family and then by version. An entry holds until the next one of its family.
const PRODUCTS: [Product; 4] = [POSTGRES_12, POSTGRES_15, GREENPLUM_6, GREENPLUM_7];

const POSTGRES_12: Product = Product {
    family: Family::Postgres,
    first_major: 12,
    epoch: EpochSource::PostmasterStart,
    sets_start_time_twice: false,
    has_wait_events: true,
    status_entries: StatusEntries::BackgroundProcessesToo,
    shutdown_sign: ShutdownSign::LockFile,
    session_settings: SessionSettings::SetBySuperuser,
    log_format: LogFormat::Plain,
};

const POSTGRES_15: Product =
    Product { first_major: 15, session_settings: SessionSettings::SetIfGranted, ..POSTGRES_12 };

const GREENPLUM_6: Product = Product {
    family: Family::Greenplum,
    first_major: 9,
    epoch: EpochSource::DistributedTimestamp,
    sets_start_time_twice: true,
    has_wait_events: false,
    status_entries: StatusEntries::ClientsOnly,
    shutdown_sign: ShutdownSign::WalWriterGone,
    session_settings: SessionSettings::LoginOptions,
    log_format: LogFormat::CsvWithTextTwice,
};

/// Cloudberry, which is made from a later PostgreSQL, behaves likewise.
const GREENPLUM_7: Product = Product {
    first_major: 12,
    epoch: EpochSource::SharedMemoryTime,
    has_wait_events: true,
    status_entries: StatusEntries::BackgroundProcessesToo,
    shutdown_sign: ShutdownSign::LockFile,
    log_format: LogFormat::Csv,
    ..GREENPLUM_6
};

/// The behaviour of some versions of one product.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Product {
    pub family: Family,
    /// The first version that behaves so, as the number before any dot in `PG_VERSION`.
    first_major: u32,
    pub epoch: EpochSource,
    /// The postmaster sets `PgStartTime` again after it has forked its logger.
    pub sets_start_time_twice: bool,
    pub has_wait_events: bool,
    pub status_entries: StatusEntries,
    pub shutdown_sign: ShutdownSign,
    pub session_settings: SessionSettings,
    pub log_format: LogFormat,
}

/// Whether a server stands alone or is part of a cluster.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Family {
    Postgres,
    /// Greenplum and its forks, which have a coordinator, segments and an interconnect.
    Greenplum,
}

/// Where the epoch comes from, which is `tmid` in a statement's key.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum EpochSource {
    PostmasterStart,
    /// The timestamp in the ids of distributed transactions, which changes with each crash recovery.
    DistributedTimestamp,
    /// The postmaster's start, or after a crash recovery the time at which that made new shared memory.
    SharedMemoryTime,
}

/// Which processes have a `PgBackendStatus`, against which a layout can be checked.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StatusEntries {
    BackgroundProcessesToo,
    /// Only backends that serve a client have an entry, so an idle server has none.
    ClientsOnly,
}

/// What shows that a shutdown has been asked for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ShutdownSign {
    /// `postmaster.pid` says "stopping".
    LockFile,
    /// The WAL writer has gone, and the checkpointer has not.
    WalWriterGone,
}

/// How the agent's own connections get their settings, such as those that keep its polls out of the log.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SessionSettings {
    /// The agent runs `SET`, since poolers refuse login options. Only a superuser may turn logging off.
    SetBySuperuser,
    /// The agent runs `SET`, and any role may turn logging off that has been granted the right to.
    SetIfGranted,
    /// The agent sends login options, since `SET` starts a process on every segment, and hangs if one of them does.
    LoginOptions,
}

/// How the server writes its log by default.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LogFormat {
    Plain,
    Csv,
    /// Each line has a statement's text in the message, and again in a column of its own.
    CsvWithTextTwice,
}

impl Family {
    /// The `product` of its layout files.
    pub(crate) const fn layout_name(self) -> &'static str {
        match self {
            Self::Postgres => "postgresql",
            Self::Greenplum => "greenplum",
        }
    }
}

impl Product {
    /// The entry for a server whose `PG_VERSION` says `major`. An older one than any gets the oldest.
    pub(crate) fn of(family: Family, major: &str) -> Self {
        let major: u32 = major.split('.').next().and_then(|number| number.parse().ok()).unwrap_or(0);
        let mut entries = PRODUCTS.into_iter().filter(|product| product.family == family);
        let oldest = entries.next().expect("every family has an entry");
        entries.rfind(|product| product.first_major <= major).unwrap_or(oldest)
    }

    pub fn is_greenplum(&self) -> bool {
        self.family == Family::Greenplum
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_version_gets_the_latest_entry_of_its_family_that_is_not_newer() {
        for (family, major, expected) in [
            (Family::Postgres, "9.4", POSTGRES_12),
            (Family::Postgres, "14", POSTGRES_12),
            (Family::Postgres, "15", POSTGRES_15),
            (Family::Postgres, "19", POSTGRES_15),
            (Family::Postgres, "nonsense", POSTGRES_12),
            (Family::Greenplum, "9.4", GREENPLUM_6),
            (Family::Greenplum, "12", GREENPLUM_7),
            (Family::Greenplum, "14", GREENPLUM_7),
        ] {
            assert_eq!(Product::of(family, major), expected, "{family:?} {major}");
        }
    }
}
