//! Turns upstream's section `master_connection` into a libpq connection string.

use std::fmt::Write;

pub const CONNECTION_SECTION: &str = "master_connection";
const DEFAULT_PORT: &str = "5432";

/// A key of the section, with libpq's name for it and upstream's default.
pub(super) struct SectionKey {
    pub key: &'static str,
    dsn_key: &'static str,
    default: &'static str,
}

pub(super) const CONNECTION_KEYS: &[SectionKey] = &[
    SectionKey { key: "master_connection.addrs", dsn_key: "host", default: "localhost:5432" },
    SectionKey { key: "master_connection.db", dsn_key: "dbname", default: "postgres" },
    SectionKey { key: "master_connection.user", dsn_key: "user", default: "gpadmin" },
    SectionKey { key: "master_connection.password", dsn_key: "password", default: "" },
    SectionKey { key: "master_connection.sslmode", dsn_key: "sslmode", default: "require" },
    SectionKey { key: "master_connection.sslrootcert", dsn_key: "sslrootcert", default: "" },
];

/// The connection string that the section describes. `values_of` gives a key's values, if the file has it.
pub fn connection_dsn<'a>(values_of: impl Fn(&str) -> Option<&'a [String]>) -> String {
    let has_system_roots =
        values_of("master_connection.sslrootcert").is_some_and(|values| values == ["system"]);
    let mut dsn = String::new();
    for &SectionKey { key, dsn_key, default } in CONNECTION_KEYS {
        let given = values_of(key).unwrap_or_default();
        let values = if given.iter().any(|value| !value.is_empty()) {
            given.iter().map(String::as_str).collect()
        } else if dsn_key == "sslmode" && has_system_roots {
            // libpq allows no weaker mode with the system's roots.
            vec!["verify-full"]
        } else {
            vec![default]
        };
        if dsn_key == "host" {
            push_addresses(&mut dsn, &values);
        } else if !values[0].is_empty() {
            push_parameter(&mut dsn, dsn_key, values[0]);
        }
    }
    dsn
}

/// Appends addresses of the form `HOST` or `HOST:PORT`, as libpq's two parallel lists.
fn push_addresses(dsn: &mut String, addresses: &[&str]) {
    let mut hosts = Vec::new();
    let mut ports = Vec::new();
    for address in addresses {
        let address = address.trim();
        // The last colon may be inside the brackets of an IPv6 address.
        let with_port = address.rsplit_once(':').filter(|(_, port)| !port.contains(']'));
        let (host, port) = with_port.unwrap_or((address, DEFAULT_PORT));
        hosts.push(host.trim_matches(['[', ']']));
        ports.push(port);
    }
    push_parameter(dsn, "host", &hosts.join(","));
    push_parameter(dsn, "port", &ports.join(","));
}

fn push_parameter(dsn: &mut String, key: &str, value: &str) {
    let escaped = value.replace('\\', "\\\\").replace('\'', "\\'");
    write!(dsn, "{key}='{escaped}' ").expect("writing to a string cannot fail");
}
