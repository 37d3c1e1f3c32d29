//! Turns a file's keys into flags of `serve`, each checked by that flag's own parser.

use std::{collections::BTreeMap, error::Error};

use clap::{Arg, ArgAction, Command};
use yagpcc_pgconn::Dsn;

use super::{
    Config, Finding,
    document::Entry,
    keys::{Given, Keys},
    upstream::{self, Form},
};

const PAIRED: [[&str; 2]; 2] = [["tls-cert", "tls-key"], ["cluster-tls-cert", "cluster-tls-key"]];

struct Setting {
    key: String,
    /// 0 for one of upstream's defaults.
    line: usize,
    /// None if it switches the flag off.
    values: Vec<String>,
}

pub struct Translation<'a> {
    serve: &'a Command,
    /// The value that the command line or a variable gives a flag, which beats the file's.
    outside: &'a dyn Fn(&str) -> Option<String>,
    keys: Keys,
    settings: BTreeMap<&'a str, Setting>,
}

/// For a switch, whether the value turns it on; true for any other.
fn check(flag: &Arg, value: &str) -> Result<bool, String> {
    let alone = Arg::new("it")
        .long("it")
        .value_parser(flag.get_value_parser().clone())
        .ignore_case(flag.is_ignore_case_set());
    match Command::new("").arg(alone).try_get_matches_from(["", &format!("--it={value}")]) {
        Ok(matches) => Ok(matches.try_get_one("it").ok().flatten().copied().unwrap_or(true)),
        Err(_) if matches!(flag.get_action(), ArgAction::SetTrue) => Err("it is true or false".into()),
        Err(error) => Err(error.source().map_or_else(
            || {
                format!(
                    "it is one of {}",
                    flag.get_possible_values()
                        .iter()
                        .map(clap::builder::PossibleValue::get_name)
                        .collect::<Vec<_>>()
                        .join(", ")
                )
            },
            ToString::to_string,
        )),
    }
}

impl<'a> Translation<'a> {
    fn flags(serve: &'a Command) -> impl Iterator<Item = (&'a str, &'a Arg)> {
        serve
            .get_arguments()
            .filter_map(|flag| Some((flag.get_long()?, flag)))
            .filter(|(long, _)| !["config", "help"].contains(long))
    }

    fn value(&self, flag: &str) -> Option<String> {
        (self.outside)(flag)
            .or_else(|| self.settings.get(flag)?.values.first().cloned())
            .filter(|value| !value.is_empty())
    }

    /// Unless the flag has been set, since the calls go from the strongest key to the weakest.
    fn set(
        &mut self,
        long: &str,
        key: &str,
        given: &Given,
        translate: impl Fn(&str) -> Result<String, &'static str>,
    ) {
        let (long, flag) =
            Self::flags(self.serve).find(|it| it.0 == long).expect("the tables name our flags");
        let (line, mut values) = (given.line, Vec::new());
        if given.values.len() > 1 && !matches!(flag.get_action(), ArgAction::Append) {
            return self.keys.errors.push(Finding::at(line, format!("{key} takes one value, not a list")));
        }
        for text in &given.values {
            let checked = translate(text.trim())
                .map_err(String::from)
                .and_then(|value| Ok((!value.is_empty() && check(flag, &value)?).then_some(value)));
            match checked {
                Ok(value) => values.extend(value),
                Err(why) => {
                    self.keys.errors.push(Finding::at(line, format!("{key} cannot be {text:?}: {why}")));
                }
            }
        }
        match self.settings.get(long) {
            Some(stronger) if line != 0 => self
                .keys
                .warnings
                .push(Finding::at(line, format!("{key} has no effect: {} is set", stronger.key))),
            Some(_) => {}
            None => _ = self.settings.insert(long, Setting { key: key.into(), line, values }),
        }
    }

    fn set_defaults(&mut self, defaults: &[(&str, &str)]) {
        for (long, value) in defaults {
            self.set(long, long, &Given { line: 0, values: vec![(*value).into()] }, |text| Ok(text.into()));
        }
    }

    fn take_connection(&mut self) {
        if let Some(line) = self.keys.line("master_connection") {
            let given = |path: &str| self.keys.given.get(path).map(|it| &it.values[..]);
            self.set(
                "dsn",
                "master_connection",
                &Given { line, values: vec![upstream::dsn(given)] },
                |text| Ok(text.into()),
            );
        }
        if let Some(Setting { key, line, values }) = self.settings.get("dsn")
            && let Some(Err(error)) =
                values.first().map(|dsn| Dsn::new(Some(dsn), |name| std::env::var(name).ok()))
        {
            self.keys.errors.push(Finding::at(*line, format!("{key}: {error}")));
        }
    }

    fn take_upstreams(&mut self, is_upstream: bool) {
        let is_open = self.value("insecure").is_some();
        let port_of = |address: &str| address.rsplit(':').next().map(str::to_owned);
        let pulled = self.value("upstream-listen").and_then(|address| port_of(&address));
        let mut port = self.keys.given.remove("listen_port");
        if is_upstream && port.is_none() && self.value("listen").is_none() {
            port = Some(Given { line: 0, values: vec![upstream::DEFAULT_PORT.to_string()] });
        }
        if let Some(port) = port {
            let number = port.values.concat();
            if Some(number.trim()) == pulled.as_deref() {
                self.set("listen", "listen_port", &port, |_| Ok("off".into()));
            } else {
                if !is_open
                    && self.value("listen").is_none()
                    && number.trim().parse().is_ok_and(|number: u16| number != 0)
                {
                    let text = format!(
                        "upstream listens on every interface without authentication, and this agent on loopback with tokens; `insecure: true` restores \
                         that, and `upstream_listen: \"0.0.0.0:{}\"` only lets upstream's master pull from a segment's host",
                        number.trim()
                    );
                    self.keys.warnings.push(Finding::at(port.line, text));
                }
                self.set("listen", "listen_port", &port, |text| Form::OpenPort.translate(text, is_open));
            }
        }
        for (key, long, form) in upstream::TRANSLATED.into_iter().rev() {
            let Some(given) = self.keys.given.remove(key) else { continue };
            let is_confined =
                |it: &String| it.rsplit_once(':').is_some_and(|(host, _)| !upstream::is_loopback(host));
            if form == Form::OpenAddress
                && !is_open
                && self.value(long).is_none()
                && given.values.iter().any(is_confined)
            {
                let text = format!(
                    "{key} is served on loopback only, since the console is there too; set `http` with TLS, or `insecure: true`"
                );
                self.keys.warnings.push(Finding::at(given.line, text));
            }
            self.set(long, key, &given, |text| form.translate(text, is_open));
        }
        if is_upstream {
            self.set_defaults(&upstream::DEFAULTS);
        }
        if self.keys.line("arch_config").or(self.keys.line("writers")).is_some() {
            self.set_defaults(&upstream::ARCHIVE_DEFAULTS);
        } else if is_upstream
            && self.value("archive-queries").is_none()
            && self.value("role").is_some_and(|role| role.eq_ignore_ascii_case("master"))
        {
            self.keys.warnings.push(Finding::at(0, "upstream also writes queries.json, segments.json and sessions.json; `arch_config: {}` does that"));
        }
    }

    /// With `is_upstream`, what the file leaves out has upstream's default.
    pub fn run(
        entries: &[Entry],
        serve: &'a Command,
        outside: &'a dyn Fn(&str) -> Option<String>,
        is_upstream: bool,
        into: &mut Config,
    ) {
        let key_of = |long: &str| long.replace('-', "_");
        let keys = Keys::sort(entries, Self::flags(serve).map(|(long, _)| key_of(long)));
        let mut this = Self { serve, outside, keys, settings: BTreeMap::new() };
        for (long, _) in Self::flags(serve) {
            if let Some(given) = this.keys.given.remove(&key_of(long)) {
                this.set(long, &key_of(long), &given, |text| Ok(text.into()));
            }
        }
        this.take_connection();
        this.take_upstreams(is_upstream);
        for (one, other) in PAIRED.into_iter().flat_map(|[a, b]| [(a, b), (b, a)]) {
            if let Some(setting) =
                this.settings.get(one).filter(|it| !it.values.is_empty() && this.value(other).is_none())
            {
                this.keys
                    .errors
                    .push(Finding::at(setting.line, format!("{} needs {}", setting.key, key_of(other))));
            }
        }
        for (long, flag) in Self::flags(serve).filter(|(long, _)| outside(long).is_none()) {
            let Some(setting) = this.settings.get(long) else { continue };
            let is_switch = matches!(flag.get_action(), ArgAction::SetTrue);
            let written = |value| if is_switch { format!("--{long}") } else { format!("--{long}={value}") };
            into.flags.extend(setting.values.iter().map(|value| (long.to_owned(), written(value))));
            into.unasked.extend(
                upstream::DEFAULTS.map(|it| it.0).into_iter().filter(|it| *it == long && setting.line == 0),
            );
        }
        into.warnings.append(&mut this.keys.warnings);
        into.errors.append(&mut this.keys.errors);
    }
}
