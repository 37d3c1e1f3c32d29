//! Applies upstream's keys and defaults, as [`config_keys`] translates them, and warns where the agent
//! will not do what upstream's did.

use yagpcc_upstream::config_keys::{
    self, ARCHIVE_DEFAULTS, ARCHIVE_SECTIONS, CONNECTION_SECTION, Conversion, DEFAULT_LISTEN_PORT, Exposure,
    FlagDefault, LISTEN_PORT, STARTUP_DEFAULTS, TRANSLATED_KEYS, TranslatedKey,
};

use super::{
    diagnostics::Diagnostic,
    keys::{FileKeys, KeyValues},
    resolver::OptionResolver,
};

/// Whose defaults apply to what the file leaves out.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum DefaultsOf {
    ThisAgent,
    /// Upstream's, because the agent was started with no command, as upstream's is.
    Upstream,
}

/// Sets the flags that the agent's own keys have left unset.
pub fn apply(resolver: &mut OptionResolver, keys: &FileKeys, defaults: DefaultsOf) {
    let exposure = if resolver.is_set("insecure") { Exposure::AsUpstream } else { Exposure::LoopbackOnly };
    apply_connection(resolver, keys);
    if let Some(port) = keys.get(LISTEN_PORT.key) {
        apply_listen_port(resolver, port, exposure);
    } else if defaults == DefaultsOf::Upstream && !resolver.is_set(LISTEN_PORT.flag) {
        let port = KeyValues::from_default(LISTEN_PORT.key, DEFAULT_LISTEN_PORT.to_string());
        apply_listen_port(resolver, &port, exposure);
    }
    for translated in TRANSLATED_KEYS {
        if let Some(given) = keys.get(translated.key) {
            apply_translated_key(resolver, translated, given, exposure);
        }
    }
    if defaults == DefaultsOf::Upstream {
        apply_defaults(resolver, STARTUP_DEFAULTS);
    }
    if ARCHIVE_SECTIONS.iter().any(|section| keys.line(section).is_some()) {
        apply_defaults(resolver, ARCHIVE_DEFAULTS);
    } else if defaults == DefaultsOf::Upstream {
        warn_of_missing_archive(resolver);
    }
}

fn apply_connection(resolver: &mut OptionResolver, keys: &FileKeys) {
    let Some(line) = keys.line(CONNECTION_SECTION) else { return };
    let dsn = config_keys::connection_dsn(|key| Some(&keys.get(key)?.values));
    resolver.apply("dsn", &KeyValues { key: CONNECTION_SECTION.into(), line: Some(line), values: vec![dsn] });
}

fn apply_listen_port(resolver: &mut OptionResolver, given: &KeyValues, exposure: Exposure) {
    let port = given.values.concat();
    let port = port.trim();
    let pull_port = resolver.value("upstream-listen").and_then(|address| address.rsplit(':').next());
    // Upstream's master pulls from this port, so the API cannot have it too.
    if pull_port == Some(port) {
        resolver.apply_converted(LISTEN_PORT.flag, given, |_| Ok("off".into()));
        return;
    }
    let opens_a_port = port.parse().is_ok_and(|number: u16| number != 0);
    if opens_a_port && exposure == Exposure::LoopbackOnly && !resolver.is_set(LISTEN_PORT.flag) {
        let text = format!(
            "upstream listens on every interface without authentication, and this agent on loopback with tokens; `insecure: true` restores \
             that, and `upstream_listen: \"0.0.0.0:{port}\"` only lets upstream's master pull from a segment's host"
        );
        resolver.diagnostics.warnings.push(Diagnostic::new(given.line, text));
    }
    apply_translated_key(resolver, &LISTEN_PORT, given, exposure);
}

fn apply_translated_key(
    resolver: &mut OptionResolver,
    translated: &TranslatedKey,
    given: &KeyValues,
    exposure: Exposure,
) {
    let &TranslatedKey { key, flag, conversion } = translated;
    let is_moved_to_loopback = conversion == Conversion::PublicAddress
        && exposure == Exposure::LoopbackOnly
        && given.values.iter().any(|address| config_keys::reaches_beyond_loopback(address));
    if is_moved_to_loopback && !resolver.is_set(flag) {
        let text = format!(
            "{key} is served on loopback only, since the console is there too; set `http` with TLS, or `insecure: true`"
        );
        resolver.diagnostics.warnings.push(Diagnostic::new(given.line, text));
    }
    resolver.apply_converted(flag, given, |text| conversion.convert(text, exposure));
}

fn apply_defaults(resolver: &mut OptionResolver, defaults: &[FlagDefault]) {
    for &FlagDefault { flag, value } in defaults {
        resolver.apply(flag, &KeyValues::from_default(flag, value));
    }
}

/// Warns a master that it writes no archive, which upstream's always does.
fn warn_of_missing_archive(resolver: &mut OptionResolver) {
    let is_master = resolver.value("role").is_some_and(|role| role.eq_ignore_ascii_case("master"));
    if is_master && !resolver.is_set("archive-queries") {
        resolver.diagnostics.warnings.push(Diagnostic::of_file(
            "upstream also writes queries.json, segments.json and sessions.json; `arch_config: {}` does that",
        ));
    }
}
