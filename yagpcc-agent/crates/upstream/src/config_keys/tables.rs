//! Which of upstream's keys stand for which flags, which have no effect, and upstream's defaults.

use super::{connection::CONNECTION_KEYS, conversion::Conversion};

/// A key of upstream's that sets one of the agent's flags.
pub struct TranslatedKey {
    pub key: &'static str,
    pub flag: &'static str,
    pub conversion: Conversion,
}

impl TranslatedKey {
    const fn new(key: &'static str, flag: &'static str, conversion: Conversion) -> Self {
        Self { key, flag, conversion }
    }
}

/// The API's port. It is apart from the other keys because its meaning depends on `upstream_listen`.
pub const LISTEN_PORT: TranslatedKey = TranslatedKey::new("listen_port", "listen", Conversion::PublicPort);
pub const DEFAULT_LISTEN_PORT: u16 = 1432;

/// The other keys that set a flag. Where two set the same flag, the earlier one here wins.
pub const TRANSLATED_KEYS: &[TranslatedKey] = &[
    TranslatedKey::new("writers.targets.max_file_size", "archive-max-size", Conversion::Unchanged),
    TranslatedKey::new("writers.targets.sessions_file", "archive-sessions", Conversion::Unchanged),
    TranslatedKey::new("writers.targets.segments_file", "archive-segments", Conversion::Unchanged),
    TranslatedKey::new("writers.targets.queries_file", "archive-queries", Conversion::Unchanged),
    TranslatedKey::new("arch_config.max_file_size", "archive-max-size", Conversion::Unchanged),
    TranslatedKey::new("arch_config.sessions_file", "archive-sessions", Conversion::Unchanged),
    TranslatedKey::new("arch_config.segments_file", "archive-segments", Conversion::Unchanged),
    TranslatedKey::new("arch_config.queries_file", "archive-queries", Conversion::Unchanged),
    TranslatedKey::new("segment_get_timeout_sec", "archive-delay", Conversion::Seconds),
    TranslatedKey::new("session_send_metric_interval", "archive-sessions-every", Conversion::GoDuration),
    TranslatedKey::new("max_short_queris_per_user", "archive-shapes-per-user", Conversion::Unchanged),
    TranslatedKey::new("short_agg_interval", "archive-window", Conversion::GoDuration),
    TranslatedKey::new("minimum_query_duration_sec", "archive-min-duration", Conversion::Seconds),
    TranslatedKey::new("app.logging.file", "log-file", Conversion::Unchanged),
    TranslatedKey::new("app.logging.level", "log-level", Conversion::Unchanged),
    TranslatedKey::new("app.instrumentation.addr", "http", Conversion::PublicAddress),
    TranslatedKey::new("ping_port", "ping", Conversion::LoopbackPort),
    TranslatedKey::new("uds_file", "extension-socket", Conversion::Unchanged),
];

/// The one key whose value is a list of sections.
pub const WRITER_TARGETS: &str = "writers.targets";

/// The value that a flag has by one of upstream's defaults.
pub struct FlagDefault {
    pub flag: &'static str,
    pub value: &'static str,
}

/// The defaults that apply when the agent is started as upstream's is, with no command.
pub const STARTUP_DEFAULTS: &[FlagDefault] = &[
    FlagDefault { flag: "role", value: "segment" },
    FlagDefault { flag: "extension-socket", value: "/tmp/yagpcc_agent_uds.sock" },
    FlagDefault { flag: "socket-file", value: "/tmp/yagpcc_agent.sock" },
    FlagDefault { flag: "ping", value: "[::1]:1435" },
    FlagDefault { flag: "hidden-users", value: "gpadmin,repl,monitor" },
];

/// The sections that turn the archive files on, even when they are empty.
pub const ARCHIVE_SECTIONS: &[&str] = &["arch_config", "writers"];

/// The defaults that apply when the file has one of the [`ARCHIVE_SECTIONS`].
pub const ARCHIVE_DEFAULTS: &[FlagDefault] = &[
    FlagDefault { flag: "archive-queries", value: "queries.json" },
    FlagDefault { flag: "archive-segments", value: "segments.json" },
    FlagDefault { flag: "archive-sessions", value: "sessions.json" },
];

/// Why anything about `clickhouse` has no effect.
pub const NO_CLICKHOUSE: &str =
    "nothing is written to ClickHouse; `history` can name a PostgreSQL or Greenplum database";

/// Keys that are accepted and have no effect, all for the same reason.
struct IgnoredKeys {
    keys: &'static [&'static str],
    reason: &'static str,
}

const IGNORED_KEYS: &[IgnoredKeys] = &[
    IgnoredKeys { keys: &["uds_buffer"], reason: "frames are read whole, up to max_message_size" },
    IgnoredKeys { keys: &["debug_port", "debug_minutes"], reason: "there is no Go runtime to profile" },
    IgnoredKeys {
        keys: &[
            "app.app_name",
            "app.prometheus",
            "app.sentry",
            "app.instrumentation.shutdown_timeout",
            "segment_log_work_amount",
        ],
        reason: "the agent has its log and /metrics, and pushes nothing",
    },
    IgnoredKeys {
        keys: &[
            "master_connection.max_open_conn",
            "master_connection.max_idle_conn",
            "master_connection.statement_timeout",
        ],
        reason: "the agent has three connections, whose statements time out after 5 s",
    },
    IgnoredKeys {
        keys: &["master_connection_tries", "master_connection_first_tries", "ignore_database_error"],
        reason: "the agent goes on collecting, and reconnects, however long the database is down",
    },
    IgnoredKeys {
        keys: &[
            "clear_deleted_sessions",
            "session_refresh_interval",
            "queries_refresh_interval",
            "stat_activity_durability_sec",
            "config_cache_durability_sec",
        ],
        reason: "sessions, statements and segments are followed as they change",
    },
    IgnoredKeys {
        keys: &[
            "segment_pull_rate_sec",
            "segment_pull_threads",
            "segment_connect_timeout_sec",
            "custom_segment_list",
        ],
        reason: "nothing is pulled; segments' agents join the master, as `yagpcc cluster init` sets up",
    },
    IgnoredKeys { keys: &["max_outer_message_size"], reason: "a reply is 4 MiB at most" },
    IgnoredKeys {
        keys: &[
            "arch_config.archiver_processes",
            "arch_config.archiver_queue_size",
            "arch_config.sessions_queue_size",
            "arch_config.queries_queue_size",
            "arch_config.segments_queue_size",
            "writers.batch_interval",
            "writers.write_timeout",
            "writers.batch_queue_size",
        ],
        reason: "the archive files are written each second, from a queue of fixed size",
    },
    IgnoredKeys {
        keys: &[
            "min_free_percent",
            "connector_enabled",
            "arch_config.plan_detail_file",
            "arch_config.plan_detail_queue_size",
        ],
        reason: "upstream does not use it either",
    },
    IgnoredKeys {
        keys: &["procfs_enabled", "procfs_refresh_interval", "extended_procfs_stat"],
        reason: "running statements always have live figures; `collector` says from where",
    },
    IgnoredKeys { keys: &["csv_port", "ui_port"], reason: "the console and the /csv/ routes are at `http`" },
    IgnoredKeys {
        keys: &["extensions_cache_ttl_sec"],
        reason: "a database's extensions are kept for a minute",
    },
    IgnoredKeys { keys: &["clickhouse"], reason: NO_CLICKHOUSE },
];

/// The reason why a key has no effect, if it is such a key.
pub fn why_ignored(key: &str) -> Option<&'static str> {
    IGNORED_KEYS.iter().find(|group| group.keys.contains(&key)).map(|group| group.reason)
}

/// Every key that only upstream has, whether or not it has an effect.
pub fn all_keys() -> impl Iterator<Item = &'static str> {
    let translated = TRANSLATED_KEYS.iter().map(|translated| translated.key);
    let connection = CONNECTION_KEYS.iter().map(|connection| connection.key);
    let ignored = IGNORED_KEYS.iter().flat_map(|group| group.keys.iter().copied());
    [LISTEN_PORT.key].into_iter().chain(translated).chain(connection).chain(ignored)
}

#[cfg(test)]
mod tests {
    use super::all_keys;

    #[test]
    fn the_manual_has_every_key_of_upstreams() {
        let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../../../docs/migrating.md");
        let manual = std::fs::read_to_string(path).unwrap();
        for key in all_keys() {
            let last_word = key.rsplit('.').next().unwrap();
            assert!(manual.contains(&format!("{last_word}`")), "{key}");
        }
    }
}
