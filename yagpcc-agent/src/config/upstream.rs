//! Upstream's keys, and the flags that they stand for. Those that are also the name of a flag are not here.

/// How a value becomes the flag's.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Form {
    Same,
    /// A number of seconds.
    Seconds,
    /// Go's, in which a bare number is nanoseconds.
    Duration,
    /// A port on every interface, or 0 for none.
    OpenPort,
    /// A port on `[::1]`, or 0 for none.
    LocalPort,
    /// `HOST:PORT`, in which no host means every interface.
    OpenAddress,
}

/// Where two keys have the same flag, the later one here wins.
pub const TRANSLATED: [(&str, &str, Form); 19] = [
    ("listen_port", "listen", Form::OpenPort),
    ("uds_file", "extension-socket", Form::Same),
    ("ping_port", "ping", Form::LocalPort),
    ("app.instrumentation.addr", "http", Form::OpenAddress),
    ("app.logging.level", "log-level", Form::Same),
    ("app.logging.file", "log-file", Form::Same),
    ("minimum_query_duration_sec", "archive-min-duration", Form::Seconds),
    ("short_agg_interval", "archive-window", Form::Duration),
    ("max_short_queris_per_user", "archive-shapes-per-user", Form::Same),
    ("session_send_metric_interval", "archive-sessions-every", Form::Duration),
    ("segment_get_timeout_sec", "archive-delay", Form::Seconds),
    ("arch_config.queries_file", "archive-queries", Form::Same),
    ("arch_config.segments_file", "archive-segments", Form::Same),
    ("arch_config.sessions_file", "archive-sessions", Form::Same),
    ("arch_config.max_file_size", "archive-max-size", Form::Same),
    ("writers.targets.queries_file", "archive-queries", Form::Same),
    ("writers.targets.segments_file", "archive-segments", Form::Same),
    ("writers.targets.sessions_file", "archive-sessions", Form::Same),
    ("writers.targets.max_file_size", "archive-max-size", Form::Same),
];

/// Each with the DSN's key for it, and its default.
pub const CONNECTION: [(&str, &str, &str); 6] = [
    ("master_connection.addrs", "host", "localhost:5432"),
    ("master_connection.db", "dbname", "postgres"),
    ("master_connection.user", "user", "gpadmin"),
    ("master_connection.password", "password", ""),
    ("master_connection.sslmode", "sslmode", "require"),
    ("master_connection.sslrootcert", "sslrootcert", ""),
];

/// The flags that upstream's defaults set when the agent is started as upstream's is.
pub const DEFAULTS: [(&str, &str); 5] = [
    ("role", "segment"),
    ("extension-socket", "/tmp/yagpcc_agent_uds.sock"),
    ("socket-file", "/tmp/yagpcc_agent.sock"),
    ("ping", "[::1]:1435"),
    ("hidden-users", "gpadmin,repl,monitor"),
];
pub const DEFAULT_PORT: u16 = 1432;

/// Those that `arch_config` or `writers` sets by being there.
pub const ARCHIVE_DEFAULTS: [(&str, &str); 3] = [
    ("archive-queries", "queries.json"),
    ("archive-segments", "segments.json"),
    ("archive-sessions", "sessions.json"),
];

/// Keys, separated by spaces, and why they have no effect.
pub const IDLE: [(&str, &str); 13] = [
    ("uds_buffer", "frames are read whole, up to max_message_size"),
    ("debug_port debug_minutes", "there is no Go runtime to profile"),
    (
        "app.app_name app.prometheus app.sentry app.instrumentation.shutdown_timeout segment_log_work_amount",
        "the agent has its log and /metrics, and pushes nothing",
    ),
    (
        "master_connection.max_open_conn master_connection.max_idle_conn master_connection.statement_timeout",
        "the agent has three connections, whose statements time out after 5 s",
    ),
    (
        "master_connection_tries master_connection_first_tries ignore_database_error",
        "the agent goes on collecting, and reconnects, however long the database is down",
    ),
    (
        "clear_deleted_sessions session_refresh_interval queries_refresh_interval stat_activity_durability_sec config_cache_durability_sec",
        "sessions, statements and segments are followed as they change",
    ),
    (
        "segment_pull_rate_sec segment_pull_threads segment_connect_timeout_sec custom_segment_list",
        "nothing is pulled; segments' agents join the master, as `yagpcc cluster init` sets up",
    ),
    ("max_outer_message_size", "a reply is 4 MiB at most"),
    (
        "arch_config.archiver_processes arch_config.archiver_queue_size arch_config.sessions_queue_size arch_config.queries_queue_size \
         arch_config.segments_queue_size writers.batch_interval writers.write_timeout writers.batch_queue_size",
        "the archive files are written each second, from a queue of fixed size",
    ),
    (
        "min_free_percent connector_enabled arch_config.plan_detail_file arch_config.plan_detail_queue_size",
        "upstream does not use it either",
    ),
    (
        "procfs_enabled procfs_refresh_interval extended_procfs_stat",
        "running statements always have live figures; `collector` says from where",
    ),
    (
        "csv_port ui_port extensions_cache_ttl_sec",
        "the console is at `http`, and the commands have --format csv",
    ),
    ("clickhouse", CLICKHOUSE),
];

pub const CLICKHOUSE: &str =
    "nothing is written to ClickHouse; `history` can name a PostgreSQL or Greenplum database";

pub fn idle() -> impl Iterator<Item = (&'static str, &'static str)> {
    IDLE.into_iter().flat_map(|(keys, why)| keys.split(' ').map(move |key| (key, why)))
}

/// As Go listens on `:PORT`.
pub fn every_interface(port: u16) -> String {
    let has_ipv6 = std::path::Path::new("/proc/net/if_inet6").exists();
    format!("{}:{port}", if has_ipv6 { "[::]" } else { "0.0.0.0" })
}

fn port(text: &str) -> Result<u16, &'static str> {
    if text == "http" { Ok(80) } else { text.parse().map_err(|_| "a port is a number up to 65535") }
}

impl Form {
    /// Empty for none. Unless `is_open`, what upstream offered to other hosts stays on loopback.
    pub fn translate(self, text: &str, is_open: bool) -> Result<String, &'static str> {
        let on = |port| if is_open { every_interface(port) } else { format!("127.0.0.1:{port}") };
        Ok(match self {
            Self::Seconds => {
                let time = text
                    .parse()
                    .ok()
                    .and_then(|seconds| std::time::Duration::try_from_secs_f64(seconds).ok());
                format!("{}ms", time.ok_or("it is a number of seconds")?.as_millis())
            }
            Self::Duration if text.parse::<u64>().is_ok() => format!("{text}ns"),
            Self::Same | Self::Duration => text.into(),
            Self::OpenPort => Some(port(text)?).filter(|&port| port != 0).map_or("off".into(), on),
            Self::LocalPort => Some(port(text)?)
                .filter(|&port| port != 0)
                .map(|port| format!("[::1]:{port}"))
                .unwrap_or_default(),
            Self::OpenAddress if text.is_empty() => String::new(),
            Self::OpenAddress => match text.rsplit_once(':').ok_or("write it as HOST:PORT")? {
                (host, number) if !host.is_empty() && (is_open || is_loopback(host)) => {
                    format!("{host}:{}", port(number)?)
                }
                (_, number) => on(port(number)?),
            },
        })
    }
}

pub fn is_loopback(host: &str) -> bool {
    host.eq_ignore_ascii_case("localhost")
        || host.trim_matches(['[', ']']).parse().is_ok_and(|ip: std::net::IpAddr| ip.is_loopback())
}

/// `given` has the values of a key of [`CONNECTION`], if the file has it.
pub fn dsn<'a>(given: impl Fn(&str) -> Option<&'a [String]>) -> String {
    let pair =
        |key: &str, value: &str| format!("{key}='{}' ", value.replace('\\', "\\\\").replace('\'', "\\'"));
    let mut dsn = String::new();
    let has_system_roots = given("master_connection.sslrootcert").is_some_and(|values| values == ["system"]);
    for (path, key, default) in CONNECTION {
        // No weaker mode may be used with the system's roots.
        let default = if key == "sslmode" && has_system_roots { "verify-full" } else { default };
        let values: Vec<_> = given(path)
            .filter(|it| it.iter().any(|it| !it.is_empty()))
            .map_or(vec![default], |it| it.iter().map(|it| &**it).collect());
        if key == "host" {
            let split = |address: &'a str| {
                address
                    .trim()
                    .rsplit_once(':')
                    .filter(|(_, port)| !port.contains(']'))
                    .unwrap_or((address.trim(), "5432"))
            };
            let (hosts, ports): (Vec<_>, Vec<_>) = values
                .into_iter()
                .map(split)
                .map(|(host, port)| (host.trim_matches(['[', ']']), port))
                .unzip();
            dsn += &(pair(key, &hosts.join(",")) + &pair("port", &ports.join(",")));
        } else if !values[0].is_empty() {
            dsn += &pair(key, values[0]);
        }
    }
    dsn
}
