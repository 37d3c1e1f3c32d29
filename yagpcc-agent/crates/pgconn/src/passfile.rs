//! libpq's `.pgpass`.

use std::{fs, os::unix::fs::PermissionsExt, path::Path};

/// The password for this host, port, database and user.
pub fn look_up(path: &Path, wanted: [&str; 4]) -> Option<String> {
    let metadata = fs::metadata(path)
        .inspect_err(|error| tracing::warn!("cannot read {}: {error}", path.display()))
        .ok()?;
    if !metadata.is_file() || metadata.permissions().mode() & 0o077 != 0 {
        tracing::warn!("ignoring {}: a password file must be a plain file of mode 0600", path.display());
        return None;
    }
    find(&encoding_rs::UTF_8.decode(&fs::read(path).ok()?).0, wanted)
}

fn find(text: &str, wanted: [&str; 4]) -> Option<String> {
    text.lines().filter(|line| !line.starts_with('#')).find_map(|line| {
        let mut fields = vec![String::new()];
        let mut characters = line.chars();
        while let Some(character) = characters.next() {
            match character {
                ':' => fields.push(String::new()),
                '\\' => fields.last_mut()?.push(characters.next().unwrap_or('\\')),
                _ => fields.last_mut()?.push(character),
            }
        }
        let matches = fields.iter().zip(wanted).all(|(field, wanted)| field == "*" || field == wanted);
        fields.into_iter().nth(4).filter(|_| matches)
    })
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
        assert_eq!(look_up(file.path(), ["::1", "5432", "d", "u"]).unwrap(), "a:b\\");
        assert_eq!(look_up(file.path(), ["::1", "5433", "d", "u"]).unwrap(), "rest");
        fs::set_permissions(&file, fs::Permissions::from_mode(0o644)).unwrap();
        assert_eq!(look_up(file.path(), ["::1", "5432", "d", "u"]), None);
    }
}
