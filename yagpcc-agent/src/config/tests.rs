//! What files, good and bad, resolve to.

use clap::{ArgAction, FromArgMatches};
use proptest::{collection::vec, prelude::*, test_runner::RngSeed};

use super::{ConfigFile, DefaultsOf, ExplicitValues, file::serve_command};
use crate::options::ServeOptions;

const MASTER: &str = "\
role: master
listen_port: 2432   # not the usual one
segment_pull_rate_sec: 3
minimum_query_duration_sec: 1.5
max_short_queris_per_user: 7
master_connection:
  addrs:
    - mdw:6432
    - \"[::1]\"
  password: 007 o'k
arch_config:
  max_file_size: 1024
app:
  logging: {level: debug}
redact_constants: true
hidden_users: [a, b]
";

fn read_with(bytes: impl AsRef<[u8]>, explicit: &ExplicitValues, defaults: DefaultsOf) -> ConfigFile {
    let temporary = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&temporary, bytes).unwrap();
    let mut file = ConfigFile::read(temporary.path(), explicit, defaults);
    file.path = "f".into();
    file
}

pub(super) fn read(bytes: impl AsRef<[u8]>) -> ConfigFile {
    read_with(bytes, &ExplicitValues::default(), DefaultsOf::ThisAgent)
}

/// What a file sets, written as the flags that would do the same. Its values must parse.
#[track_caller]
fn flags(file: &ConfigFile) -> Vec<String> {
    assert_eq!(file.errors(), [""; 0]);
    file.serve_options().unwrap();
    let mut flags = Vec::new();
    for option in serve_command().get_arguments() {
        let flag = option.get_long().unwrap();
        for value in file.by_flag.get(flag).iter().flat_map(|given| &given.values) {
            let is_switch = matches!(option.get_action(), ArgAction::SetTrue);
            flags.push(if is_switch { format!("--{flag}") } else { format!("--{flag}={value}") });
        }
    }
    flags.sort_unstable();
    flags
}

/// The options that a command line and a file give together.
fn resolve(arguments: &str, text: &str) -> Result<ServeOptions, clap::Error> {
    let matches = serve_command().ignore_errors(true).get_matches_from(arguments.split(' '));
    let file = read_with(text, &ExplicitValues::of(&serve_command(), &matches), DefaultsOf::ThisAgent);
    assert_eq!(file.errors(), [""; 0]);
    let matches = file.set_defaults(serve_command()).try_get_matches_from(arguments.split(' '))?;
    ServeOptions::from_arg_matches(&matches)
}

#[test]
fn a_flag_overrides_a_key_and_a_key_the_default() {
    let text = "cluster_id: file\nhidden_users: [a, 'b,c']\nredact_constants: yes\nplan_after: off";
    let options = resolve("serve", text).unwrap();
    assert_eq!(options.replies.cluster_id, "file");
    assert_eq!(options.replies.hidden_users, ["a", "b", "c"]);
    assert!(options.capture.redact_constants);
    assert_eq!(options.capture.plan_after, None);
    assert_eq!(options.cluster.host_group, "default");

    let options = resolve("serve --cluster-id flag --hidden-users d", text).unwrap();
    assert_eq!(options.replies.cluster_id, "flag");
    assert_eq!(options.replies.hidden_users, ["d"]);
}

#[test]
fn a_certificate_and_its_key_may_come_one_from_a_flag_and_one_from_the_file() {
    for (arguments, text) in [("serve --tls-cert a", "tls_key: b"), ("serve --tls-key b", "tls_cert: a")] {
        let options = resolve(arguments, text).unwrap();
        assert_eq!(options.security.tls().identity, Some(("a".into(), "b".into())));
    }
    assert!(resolve("serve --tls-cert a", "tls_key: ''").is_err());
    assert!(resolve("serve --cluster-tls-cert a", "tls_cert: a\ntls_key: b").is_err());
}

#[test]
fn upstreams_keys_and_ours_set_options() {
    let file = read(MASTER);
    assert_eq!(
        flags(&file),
        [
            "--archive-max-size=1024",
            "--archive-min-duration=1500ms",
            "--archive-queries=queries.json",
            "--archive-segments=segments.json",
            "--archive-sessions=sessions.json",
            "--archive-shapes-per-user=7",
            "--dsn=host='mdw,::1' port='6432,5432' dbname='postgres' user='gpadmin' password='007 o\\'k' sslmode='require'",
            "--hidden-users=a",
            "--hidden-users=b",
            "--listen=127.0.0.1:2432",
            "--log-level=debug",
            "--redact-constants",
            "--role=master",
        ]
    );
    let warnings = file.warnings();
    assert!(
        warnings.len() == 2 && warnings[0].contains("line 2") && warnings[0].contains("`insecure: true`"),
        "{warnings:?}"
    );
    assert!(warnings[1].starts_with("f, line 3: segment_pull_rate_sec has no effect"));
}

#[test]
fn a_file_reads_alike_however_it_was_saved() {
    let windows = format!("\u{feff}{}", MASTER.replace('\n', "\r\n"));
    for variant in [
        windows.clone().into_bytes(),
        windows.encode_utf16().flat_map(u16::to_le_bytes).collect(),
        [b"---\n# caf\xe9\n", MASTER.as_bytes(), b"...\n"].concat(),
        MASTER.replace("2432", "\"2432\"").replace("1024", "'1024'").replace("true", "\"Yes\"").into(),
        MASTER.replace("listen_port", "Listen-Port").replace("hidden_users", "HIDDEN_USERS").into(),
        MASTER
            .replace(
                "  logging: {level: debug}",
                "  logging:\n    <<: {level: info}\n    level: &it debug\n  app_name: *it",
            )
            .into(),
    ] {
        assert_eq!(flags(&read(&variant)), flags(&read(MASTER)), "{}", String::from_utf8_lossy(&variant));
    }
}

#[test]
fn every_error_comes_at_once_with_its_line() {
    let text = "rol: master\nlisten_port: 70000\nmax_short_queries_per_user: 5\ninsecure: maybe\napp:\n  level: info\ncollector: fast\n\
        collector: lean\narch_config: yes\nmaster_connection: {sslmode: always, password: hush}\ntls_cert: a.pem\nshort_agg_interval: 600\n\
        cluster_id: [a, b]\n";
    let expected = [
        "line 1: rol is no key; the nearest is role",
        "line 2: listen_port cannot be \"70000\": a port",
        "line 3: max_short_queries_per_user is no key; the nearest is max_short_queris_per_user",
        "line 4: insecure cannot be \"maybe\": it is true or false",
        "line 6: app.level is no key; the nearest is app.logging.level",
        "line 7: collector cannot be \"fast\": it is one of auto, detail",
        "line 8: collector is also on line 7",
        "line 9: arch_config is a section",
        "line 10: master_connection: the DSN's sslmode",
        "line 11: tls_cert needs tls_key",
        "line 12: short_agg_interval cannot be \"600\": it is 1s at least",
        "line 13: cluster_id takes one value",
    ];
    let errors = read(text).errors();
    assert!(
        errors.len() == expected.len()
            && errors.iter().zip(expected).all(|(ours, part)| ours.contains(part) && !ours.contains("hush")),
        "{errors:#?}"
    );
}

#[test]
fn what_is_no_configuration_is_refused() {
    let laughs: String = (1..20)
        .map(|n| format!("a{n}: &a{n} [{}]\n", format!("*a{}, ", n - 1).repeat(9)))
        .collect::<Vec<_>>()
        .concat();
    for (text, cause) in [
        ("role: master\n\tlisten_port: [".into(), "not YAML"),
        ("- role".into(), "lines such as"),
        ("#".repeat(2 << 20), "over 1 MiB"),
        (format!("a: {}{}", "[".repeat(100), "]".repeat(100)), "levels deep"),
        (format!("a0: &a0 x\n{laughs}"), "values"),
    ] {
        assert!(read(&text).errors().concat().contains(cause), "{cause}");
    }
    assert!(read(b"cluster_id: caf\xe9").errors()[0].contains("not in UTF-8"));
}

#[test]
fn started_as_upstream_it_has_upstreams_defaults_and_opens_only_what_it_is_told_to() {
    let segment = |text: &str, explicit: &[(&str, &str)]| {
        let explicit =
            ExplicitValues(explicit.iter().map(|&(flag, value)| (flag.into(), value.into())).collect());
        flags(&read_with(text, &explicit, DefaultsOf::Upstream)).join(" ")
    };
    assert_eq!(
        segment("", &[]),
        "--extension-socket=/tmp/yagpcc_agent_uds.sock --hidden-users=gpadmin,repl,monitor --listen=127.0.0.1:1432 --ping=[::1]:1435 \
         --role=segment --socket-file=/tmp/yagpcc_agent.sock"
    );
    assert_eq!(
        segment(
            "{uds_file: '', socket_file: '', ping_port: 0, listen_port: 0, hidden_users: []}",
            &[("role", "master")]
        ),
        "--listen=off"
    );
    let has_ipv6 = std::path::Path::new("/proc/net/if_inet6").exists();
    let open = format!("--listen={}:1432", if has_ipv6 { "[::]" } else { "0.0.0.0" });
    assert!(
        segment("insecure: on", &[]).contains(&open) && segment("", &[("insecure", "true")]).contains(&open)
    );
    assert!(!segment("insecure: on", &[("insecure", "")]).contains(&open));
    assert!(segment("{listen_port: 1432, upstream_listen: '0.0.0.0:1432'}", &[]).contains("--listen=off"));
    assert!(segment("app: {instrumentation: {addr: ':1433'}}", &[]).contains("--http=127.0.0.1:1433"));
    let writers = "arch_config: {queries_file: a}\nwriters:\n  targets:\n  - {type: clickhouse, addrs: [x]}\n  - {enabled: true, queries_file: b}";
    assert!(segment(writers, &[]).contains("--archive-queries=b --archive-segments=segments.json"));
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(9), failure_persistence: None, cases: 64, ..ProptestConfig::default() })]

    #[test]
    fn a_mangled_file_gives_errors_or_values_that_parse(cuts in vec((0..MASTER.len(), 0..9_usize, "[ \n:&*\\[{'\"#a-]{0,3}"), 1..4)) {
        let mut text = MASTER.to_owned();
        for (at, length, insert) in cuts {
            text.replace_range(at.min(text.len())..(at + length).min(text.len()), &insert);
        }
        let file = read(text);
        if file.errors().is_empty() {
            flags(&file);
        }
    }
}
