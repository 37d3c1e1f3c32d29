//! Every connection key that libpq has up to version 18, and what the agent does with it.

use KeySupport::{Choice, Limited, NoEffect, Number, Refused, Text};

/// What the agent does with a key's value. A `&str` is the reason that the user is given.
#[derive(Clone, Copy)]
pub enum KeySupport {
    /// It is honoured, and checked where it is used.
    Text,
    /// It is honoured, and is a whole number.
    Number,
    /// It is honoured, and is one of these.
    Choice(&'static [&'static str]),
    /// These values are honoured, and libpq's others are refused.
    Limited(&'static [&'static str], &'static str),
    /// It cannot make a connection less safe, so it gets a warning.
    NoEffect(&'static str),
    /// It cannot be honoured, so it is an error.
    Refused(&'static str),
}

/// One of libpq's connection keys.
pub struct ConnectionKey {
    pub name: &'static str,
    /// The variable that stands in for it.
    pub variable: Option<&'static str>,
    pub support: KeySupport,
}

const fn key(name: &'static str, variable: &'static str, support: KeySupport) -> ConnectionKey {
    ConnectionKey { name, variable: Some(variable), support }
}

const fn dsn_only(name: &'static str, support: KeySupport) -> ConnectionKey {
    ConnectionKey { name, variable: None, support }
}

const NO_GSSAPI: &str = "the agent has no GSSAPI";
const NO_OAUTH: &str = "the agent cannot log in by OAuth";
const NO_SCRAM_KEYS: &str = "give the password instead";

pub const KEYS: &[ConnectionKey] = &[
    // Where to connect, and as whom.
    key("service", "PGSERVICE", Text),
    key("host", "PGHOST", Text),
    key("hostaddr", "PGHOSTADDR", Text),
    key("port", "PGPORT", Text),
    key("dbname", "PGDATABASE", Text),
    key("user", "PGUSER", Text),
    key(
        "target_session_attrs",
        "PGTARGETSESSIONATTRS",
        Choice(&["any", "read-write", "read-only", "primary", "standby", "prefer-standby"]),
    ),
    key("load_balance_hosts", "PGLOADBALANCEHOSTS", Choice(&["disable", "random"])),
    // The session.
    key("options", "PGOPTIONS", Text),
    key("application_name", "PGAPPNAME", Text),
    dsn_only("fallback_application_name", Text),
    key("client_encoding", "PGCLIENTENCODING", NoEffect("the agent chooses its own encoding")),
    dsn_only("replication", Limited(&["0", "false", "off", "no"], "the agent needs an ordinary session")),
    key("min_protocol_version", "PGMINPROTOCOLVERSION", Limited(&["3.0"], "the agent speaks only 3.0")),
    key("max_protocol_version", "PGMAXPROTOCOLVERSION", Choice(&["3.0", "3.2", "latest"])),
    // The socket.
    key("connect_timeout", "PGCONNECT_TIMEOUT", Number),
    dsn_only("keepalives", Number),
    dsn_only("keepalives_idle", Number),
    dsn_only("keepalives_interval", Number),
    dsn_only("keepalives_count", Number),
    dsn_only("tcp_user_timeout", Number),
    // Authentication.
    key("password", "PGPASSWORD", Text),
    key("passfile", "PGPASSFILE", Text),
    key("require_auth", "PGREQUIREAUTH", Text),
    key("requirepeer", "PGREQUIREPEER", Text),
    key("channel_binding", "PGCHANNELBINDING", Choice(&["disable", "prefer", "require"])),
    dsn_only("scram_client_key", Refused(NO_SCRAM_KEYS)),
    dsn_only("scram_server_key", Refused(NO_SCRAM_KEYS)),
    dsn_only("oauth_issuer", Refused(NO_OAUTH)),
    dsn_only("oauth_client_id", Refused(NO_OAUTH)),
    dsn_only("oauth_client_secret", Refused(NO_OAUTH)),
    dsn_only("oauth_scope", Refused(NO_OAUTH)),
    key(
        "gssencmode",
        "PGGSSENCMODE",
        Limited(&["disable", "prefer"], "the agent has no GSSAPI, so it must be disable or prefer"),
    ),
    key("krbsrvname", "PGKRBSRVNAME", NoEffect(NO_GSSAPI)),
    key("gsslib", "PGGSSLIB", NoEffect(NO_GSSAPI)),
    key("gssdelegation", "PGGSSDELEGATION", NoEffect(NO_GSSAPI)),
    // TLS.
    key(
        "sslmode",
        "PGSSLMODE",
        Choice(&["disable", "allow", "prefer", "require", "verify-ca", "verify-full"]),
    ),
    key("sslnegotiation", "PGSSLNEGOTIATION", Choice(&["postgres", "direct"])),
    key("sslrootcert", "PGSSLROOTCERT", Text),
    key("sslcrl", "PGSSLCRL", Text),
    key("sslcrldir", "PGSSLCRLDIR", Text),
    key("sslcert", "PGSSLCERT", Text),
    key("sslkey", "PGSSLKEY", Text),
    key("sslcertmode", "PGSSLCERTMODE", Limited(&["disable", "allow"], "it must be disable or allow")),
    dsn_only("sslpassword", Refused("give an sslkey that is not encrypted")),
    key("sslsni", "PGSSLSNI", Choice(&["0", "1"])),
    key(
        "ssl_min_protocol_version",
        "PGSSLMINPROTOCOLVERSION",
        Choice(&["TLSv1", "TLSv1.1", "TLSv1.2", "TLSv1.3"]),
    ),
    key(
        "ssl_max_protocol_version",
        "PGSSLMAXPROTOCOLVERSION",
        Limited(&["TLSv1.2", "TLSv1.3"], "it must be TLSv1.2 or TLSv1.3"),
    ),
    key("sslcompression", "PGSSLCOMPRESSION", NoEffect("the agent never compresses")),
    dsn_only("sslkeylogfile", Refused("the agent does not write out its TLS keys")),
];

pub fn find(name: &str) -> Option<&'static ConnectionKey> {
    KEYS.iter().find(|key| key.name.eq_ignore_ascii_case(name))
}

/// The variables that give a key its value.
pub fn variables() -> impl Iterator<Item = &'static str> {
    KEYS.iter().filter_map(|key| key.variable).chain(["PGREQUIRESSL"])
}

/// A key's name with its variable's, since the user may have set either.
pub fn describe(name: &str) -> String {
    match find(name).and_then(|key| key.variable) {
        Some(variable) => format!("{name} ({variable})"),
        None => name.into(),
    }
}

/// The choice that `value` spells, in any case.
pub fn choose(choices: &[&'static str], value: &str) -> Option<&'static str> {
    choices.iter().copied().find(|choice| choice.eq_ignore_ascii_case(value))
}
