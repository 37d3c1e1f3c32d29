//! How a DSN, a service file and the variables become settings.

use std::fs;

use crate::{dsn::Dsn, error::DsnError, ssl_settings::SslMode};

fn parse(text: &str) -> Result<Dsn, DsnError> {
    let environment = |name: &str| (name == "PGUSER").then(|| "from_environment".to_owned());
    Dsn::new(Some(text), environment).map(Option::unwrap)
}

#[test]
fn both_forms_give_the_same_settings() {
    for text in [
        "postgresql://:p%40%20'x@a:1,[::1],%2Ftmp:3/d?sslmode=VERIFY-FULL",
        "host=a,::1,/tmp port = 1,,3 password='p@ \\'x' DBNAME=d sslmode=verify-full\r\n",
    ] {
        let dsn = parse(text).unwrap();
        let hosts: Vec<_> = dsn.hosts.iter().map(|host| (&*host.name, host.port)).collect();
        assert_eq!(hosts, [("a", 1), ("::1", 5432), ("/tmp", 3)]);
        let settings = ["user", "password", "dbname"].map(|key| dsn.get(key).unwrap());
        assert_eq!((settings, dsn.ssl_mode), (["from_environment", "p@ 'x", "d"], SslMode::VerifyFull));
        assert!(!format!("{dsn:?}").contains("p@"));
    }
    assert!(Dsn::new(None, |_| None).unwrap().is_none());
}

#[test]
fn errors_name_the_cause_and_never_the_text() {
    for (text, expected) in [
        ("hunter2", "neither"),
        ("mysql://u:hunter2@h", "neither"),
        ("password='hunter2", "neither"),
        ("password=a hunter2=b", "number 2 is unknown"),
        ("postgres://u:hunter2/d", "port"),
        ("host=a,b,c port=1,2", "one for each host"),
        ("sslmode=hunter2", "verify-full"),
    ] {
        let error = parse(text).unwrap_err().to_string();
        assert!(error.contains(expected) && !error.contains("hunter2"), "{text}: {error}");
    }
}

/// `variables` are `NAME=value`, separated by spaces.
fn environment(variables: &str) -> impl Fn(&str) -> Option<String> {
    move |name| {
        variables.split(' ').find_map(|pair| pair.strip_prefix(name)?.strip_prefix('=')).map(Into::into)
    }
}

fn resolve(text: &str, variables: &str) -> Result<Dsn, DsnError> {
    Dsn::new(Some(text), environment(variables)).map(Option::unwrap)
}

#[test]
fn every_way_to_ask_for_tls_sets_the_mode() {
    for (text, variables, mode) in [
        ("", "", SslMode::Prefer),
        ("sslrootcert=system", "", SslMode::VerifyFull),
        ("", "PGSSLROOTCERT=system", SslMode::VerifyFull),
        ("", "PGREQUIRESSL=1", SslMode::Require),
        ("", "PGREQUIRESSL=0", SslMode::Prefer),
        ("", "PGREQUIRESSL=1 PGSSLMODE=allow", SslMode::Allow),
        ("requiressl=1", "PGSSLMODE=disable", SslMode::Require),
        ("postgres://h/d?ssl=true", "", SslMode::Require),
    ] {
        assert_eq!(resolve(text, variables).unwrap().ssl_mode, mode, "{text} {variables}");
    }
}

#[test]
fn what_cannot_be_honoured_is_refused_by_name() {
    for (text, variables, expected) in [
        ("sslrootcert=system sslmode=verify-ca", "", "verify-full with sslrootcert=system"),
        ("sslrootcert=system", "PGSSLMODE=prefer", "verify-full with sslrootcert=system"),
        ("sslnegotiation=direct", "", "require or stronger"),
        ("", "PGGSSENCMODE=require", "gssencmode (PGGSSENCMODE) is not supported"),
        ("", "PGSSLCERTMODE=require", "PGSSLCERTMODE"),
        ("", "PGMINPROTOCOLVERSION=3.2", "PGMINPROTOCOLVERSION"),
        ("", "PGSSLMAXPROTOCOLVERSION=TLSv1.1", "PGSSLMAXPROTOCOLVERSION"),
        ("", "PGCHANNELBINDING=hunter2", "PGCHANNELBINDING"),
        ("", "PGREQUIREAUTH=hunter2", "PGREQUIREAUTH"),
        ("ssl_min_protocol_version=tlsv1.3 ssl_max_protocol_version=TLSv1.2", "", "no less than"),
        ("target_session_attrs=hunter2", "", "read-write"),
        ("keepalives_idle=hunter2", "", "keepalives_idle"),
        ("replication=database", "", "replication is not supported"),
        ("sslpassword=hunter2", "", "sslpassword is not supported"),
        ("oauth_client_secret=hunter2", "", "oauth_client_secret is not supported"),
    ] {
        let error = resolve(text, variables).unwrap_err().to_string();
        assert!(error.contains(expected) && !error.contains("hunter2"), "{text} {variables}: {error}");
    }
}

#[test]
fn a_demand_without_a_dsn_is_refused() {
    for variable in ["PGCHANNELBINDING", "PGGSSENCMODE", "PGSSLCERTMODE", "PGREQUIREAUTH", "PGREQUIREPEER"] {
        let error = Dsn::new(None, environment(&format!("{variable}=require"))).unwrap_err();
        assert_eq!(error, DsnError::NeedsDsn(variable));
    }
    assert!(Dsn::new(None, environment("PGCHANNELBINDING=prefer PGSSLMODE=require")).unwrap().is_none());
}

#[test]
fn what_has_no_effect_gets_a_warning() {
    assert_eq!(resolve("host=/tmp requirepeer=a target_session_attrs=any", "").unwrap().warnings, [""; 0]);
    for (text, variables, expected) in [
        ("host=h requirepeer=a", "", "requirepeer"),
        ("target_session_attrs=primary", "", "target_session_attrs"),
        ("", "PGKRBSRVNAME=a", "PGKRBSRVNAME"),
        ("", "PGTZ=UTC", "PGTZ"),
    ] {
        let warnings = resolve(text, variables).unwrap().warnings;
        assert!(matches!(&warnings[..], [only] if only.contains(expected)), "{warnings:?}");
    }
}

#[test]
fn the_warehouse_names_the_variables_that_it_does_not_take() {
    let variables = environment("PGPASSWORD=p PGSERVICE=s PGPASSFILE=/f PGSSLMODE=require PGSSLCERT=/c");
    let dsn =
        Dsn::for_warehouse("postgres://h?sslcert=/own&target_session_attrs=primary", variables).unwrap();
    assert_eq!(["password", "service", "passfile"].map(|key| dsn.get(key)), [None, None, Some("/f")]);
    assert_eq!(dsn.warnings, ["--history does not take PGSSLMODE; put what it needs in its URL"]);
}

#[test]
fn a_service_ranks_between_the_dsn_and_the_variables() {
    let directory = tempfile::tempdir().unwrap();
    let personal = directory.path().join("personal");
    let own = "\u{feff}[a]\r\n # why\r\n host=own \r\nhost=later\r\nport=1\r\npassword=x=y\r\n\r\n[ab]\r\nuser=other\r\n";
    fs::write(&personal, own).unwrap();
    let system = "[a]\nuser=system\n[b]\nhost=system\n[nested]\nservice=a\n[typo]\nhunter2=1\n[bare]\nhunter2\n[ldap]\nldap://h";
    fs::write(directory.path().join("pg_service.conf"), system).unwrap();
    let files = format!("PGSERVICEFILE={} PGSYSCONFDIR={}", personal.display(), directory.path().display());

    let dsn =
        resolve("service=a port=2", &format!("{files} PGSERVICE=b PGHOST=variable PGUSER=variable")).unwrap();
    let settings = ["host", "port", "user", "password"].map(|key| dsn.get(key).unwrap());
    assert_eq!(settings, ["own", "2", "variable", "x=y"]);

    let by_variable = Dsn::new(None, environment(&format!("{files} PGSERVICE=b"))).unwrap().unwrap();
    assert_eq!(by_variable.get("host"), Some("system"));
    let warehouse = Dsn::for_warehouse("postgres://?service=b", environment(&files)).unwrap();
    assert_eq!(warehouse.get("host"), Some("system"));

    for (service, expected) in [
        ("hunter2", "not defined in"),
        ("nested", "line 6: a service cannot"),
        ("typo", "line 8: its key"),
        ("bare", "line 10: it is not key=value"),
        ("ldap", "LDAP"),
    ] {
        let error = resolve(&format!("service={service}"), &files).unwrap_err().to_string();
        assert!(error.contains(expected) && !error.contains("hunter2"), "{error}");
    }
    let error = resolve("service=a", "PGSERVICEFILE=/absent").unwrap_err().to_string();
    assert!(error.contains("cannot read /absent"), "{error}");
}
