//! The keys of upstream's configuration file, and what each means for this agent.
//!
//! A key is named by its path, such as `app.logging.level`, and a flag by its long name without the
//! dashes in front. Keys that have the same name as one of the agent's flags are not listed.

mod connection;
mod conversion;
mod tables;

pub use connection::{CONNECTION_SECTION, connection_dsn};
pub use conversion::{Conversion, Exposure, reaches_beyond_loopback};
pub use tables::{
    ARCHIVE_DEFAULTS, ARCHIVE_SECTIONS, DEFAULT_LISTEN_PORT, FlagDefault, LISTEN_PORT, NO_CLICKHOUSE,
    STARTUP_DEFAULTS, TRANSLATED_KEYS, TranslatedKey, WRITER_TARGETS, all_keys, why_ignored,
};
