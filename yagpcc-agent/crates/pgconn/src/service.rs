//! libpq's connection service files, which give a name to a group of settings.

use std::{
    fs,
    path::{Path, PathBuf},
};

use crate::keys;

/// Looks up an environment variable.
pub type Environment<'a> = &'a dyn Fn(&str) -> Option<String>;

/// Where the builds of libpq from Debian, from the PostgreSQL project's RPMs and from Red Hat look.
const SYSTEM_DIRECTORIES: [&str; 3] = ["/etc/postgresql-common", "/etc/sysconfig/pgsql", "/etc"];

/// A service's keys and values, in the file's order.
type ServiceSettings = Vec<(&'static str, String)>;

/// The files to search, in order. One that `PGSERVICEFILE` names is listed even if it does not exist.
fn files(environment: Environment) -> Vec<PathBuf> {
    let personal = match environment("PGSERVICEFILE") {
        Some(path) => Some(path.into()),
        None => std::env::home_dir().map(|home| home.join(".pg_service.conf")).filter(|path| path.exists()),
    };
    let directories = match environment("PGSYSCONFDIR") {
        Some(directory) => vec![PathBuf::from(directory)],
        None => SYSTEM_DIRECTORIES.map(PathBuf::from).into(),
    };
    let system = directories.into_iter().map(|directory| directory.join("pg_service.conf"));
    personal.into_iter().chain(system.filter(|path| path.exists())).collect()
}

/// The settings of the service in one file, or `None` if the file does not define it.
fn read(path: &Path, service: &str) -> Result<Option<ServiceSettings>, String> {
    let bytes = fs::read(path).map_err(|error| format!("cannot read {}: {error}", path.display()))?;
    let text = encoding_rs::UTF_8.decode(&bytes).0;
    let heading = format!("[{service}]");
    let mut lines = text.lines().map(str::trim).enumerate();
    if !lines.any(|(_, line)| line.starts_with(&heading)) {
        return Ok(None);
    }
    let mut settings = ServiceSettings::new();
    for (index, line) in lines.take_while(|(_, line)| !line.starts_with('[')) {
        if line.is_empty() || line.starts_with('#') {
            continue;
        }
        // The line itself is not shown, since it may hold a password.
        let invalid = |why: &str| format!("{}, line {}: {why}", path.display(), index + 1);
        if line.starts_with("ldap") {
            return Err(invalid("LDAP look-ups are not supported"));
        }
        let (name, value) = line.split_once('=').ok_or_else(|| invalid("it is not key=value"))?;
        let key = keys::find(name).ok_or_else(|| invalid("its key is not one of libpq's"))?;
        if key.name == "service" {
            return Err(invalid("a service cannot name another"));
        }
        settings.push((key.name, value.into()));
    }
    Ok(Some(settings))
}

/// The settings from the first file that defines the service. The error is a sentence for the user.
pub fn look_up(service: &str, environment: Environment) -> Result<ServiceSettings, String> {
    let files = files(environment);
    for path in &files {
        if let Some(settings) = read(path, service)? {
            return Ok(settings);
        }
    }
    if files.is_empty() {
        return Err("there is no service file; name one with PGSERVICEFILE".into());
    }
    let searched: Vec<_> = files.iter().map(|path| path.display().to_string()).collect();
    Err(format!("it is not defined in {}", searched.join(" or ")))
}
