//! libpq's password file, `.pgpass`, whose lines are `host:port:database:user:password`.

use std::{fs, os::unix::fs::PermissionsExt, path::Path};

/// The connection whose password is wanted.
#[derive(Clone, Copy)]
pub struct PasswordKey<'a> {
    pub host: &'a str,
    pub port: u16,
    pub database: &'a str,
    pub user: &'a str,
}

/// Looks up a password. As in libpq, a file that others can read is ignored.
pub fn look_up(path: &Path, key: PasswordKey) -> Option<String> {
    let metadata = fs::metadata(path)
        .inspect_err(|error| tracing::warn!("cannot read {}: {error}", path.display()))
        .ok()?;
    if !metadata.is_file() || metadata.permissions().mode() & 0o077 != 0 {
        tracing::warn!("ignoring {}: a password file must be a plain file of mode 0600", path.display());
        return None;
    }
    find(&encoding_rs::UTF_8.decode(&fs::read(path).ok()?).0, key)
}

/// The password on the first line whose other fields match.
fn find(text: &str, key: PasswordKey) -> Option<String> {
    let wanted = [key.host, &key.port.to_string(), key.database, key.user];
    for line in text.lines().filter(|line| !line.starts_with('#')) {
        let mut fields = split_fields(line);
        let is_match = fields.iter().zip(wanted).all(|(field, wanted)| field == "*" || field == wanted);
        if is_match && fields.len() > wanted.len() {
            return Some(fields.swap_remove(wanted.len()));
        }
    }
    None
}

/// Splits a line at its colons. A backslash makes the next character an ordinary one.
fn split_fields(line: &str) -> Vec<String> {
    let mut fields = Vec::new();
    let mut field = String::new();
    let mut characters = line.chars();
    while let Some(character) = characters.next() {
        match character {
            ':' => fields.push(std::mem::take(&mut field)),
            '\\' => field.push(characters.next().unwrap_or('\\')),
            _ => field.push(character),
        }
    }
    fields.push(field);
    fields
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_matching_line_of_a_private_file_wins() {
        let file = tempfile::NamedTempFile::new().unwrap();
        fs::write(
            &file,
            "\u{feff}\\:\\:1:5432:*:u:a\\:b\\\\\r\n#*:*:*:*:no\r\nshort:line\r\n*:*:*:*:rest\r\n",
        )
        .unwrap();
        let key = PasswordKey { host: "::1", port: 5432, database: "d", user: "u" };
        assert_eq!(look_up(file.path(), key).unwrap(), "a:b\\");
        assert_eq!(look_up(file.path(), PasswordKey { port: 5433, ..key }).unwrap(), "rest");
        fs::set_permissions(&file, fs::Permissions::from_mode(0o644)).unwrap();
        assert_eq!(look_up(file.path(), key), None);
    }
}
