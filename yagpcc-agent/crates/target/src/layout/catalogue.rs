//! The layouts that are known: those that `--layout` names, those that `yagpcc layout` has saved, and the built-in ones.

use std::{
    fs, io,
    path::{Path, PathBuf},
    time::SystemTime,
};

use xxhash_rust::xxh3::xxh3_64;
use yagpcc_os::{files::write_whole, state_directory::SYSTEM_STATE_DIRECTORY};

use super::{
    build::Build,
    facts::{Layout, LayoutError},
};
use crate::product::Family;

const BUILT_IN: [&str; 9] = [
    include_str!("../../layouts/greenplum-9.4.toml"),
    include_str!("../../layouts/greenplum-12.toml"),
    include_str!("../../layouts/postgresql-12.toml"),
    include_str!("../../layouts/postgresql-13.toml"),
    include_str!("../../layouts/postgresql-14.toml"),
    include_str!("../../layouts/postgresql-15.toml"),
    include_str!("../../layouts/postgresql-16.toml"),
    include_str!("../../layouts/postgresql-17.toml"),
    include_str!("../../layouts/postgresql-18.toml"),
];

/// The directory of saved layouts, inside the state directory.
const SAVED_DIRECTORY: &str = "layouts";

/// Every known layout.
#[derive(Clone, Debug)]
pub struct Layouts {
    given: Vec<Layout>,
    built_in: Vec<Layout>,
    /// Its saved layouts are read each time that a server is inspected.
    state_directory: Option<PathBuf>,
}

fn shell_word(path: &Path) -> String {
    let text = path.to_string_lossy().replace(char::is_control, "?");
    shlex::try_quote(&text).unwrap_or_default().into_owned()
}

impl Layouts {
    /// The built-in layouts, and those in these files.
    pub fn load(files: &[PathBuf]) -> Result<Self, LayoutError> {
        Ok(Self {
            given: files.iter().map(|path| Layout::load(path)).collect::<Result<_, _>>()?,
            built_in: BUILT_IN.map(|text| toml::from_str(text).expect("built-in layouts are tested")).into(),
            state_directory: None,
        })
    }

    /// Adds the layouts that are saved in this state directory, now or later.
    #[must_use]
    pub fn with_saved_in(self, state_directory: &Path) -> Self {
        Self { state_directory: Some(state_directory.into()), ..self }
    }

    /// Saves the text of one build's layout, in place of any earlier one. Returns the file's path.
    pub fn save(state_directory: &Path, build: &str, text: &str) -> io::Result<PathBuf> {
        let directory = state_directory.join(SAVED_DIRECTORY);
        fs::create_dir_all(&directory)?;
        let path = directory.join(format!("{:016x}.toml", xxh3_64(build.as_bytes())));
        write_whole(&path, text)?;
        Ok(path)
    }

    fn saved_directory(&self) -> Option<PathBuf> {
        Some(self.state_directory.as_ref()?.join(SAVED_DIRECTORY))
    }

    /// When a layout was last saved or removed.
    pub fn changed_at(&self) -> Option<SystemTime> {
        fs::metadata(self.saved_directory()?).ok()?.modified().ok()
    }

    fn saved(&self) -> Vec<Layout> {
        let entries = self.saved_directory().and_then(|directory| fs::read_dir(directory).ok());
        let paths = entries.into_iter().flatten().flatten().map(|entry| entry.path());
        let mut paths: Vec<_> =
            paths.filter(|path| path.extension().is_some_and(|ending| ending == "toml")).collect();
        paths.sort();
        let load = |path: &PathBuf| Layout::load(path).inspect_err(|error| tracing::warn!("{error}")).ok();
        paths.iter().filter_map(load).collect()
    }

    /// The layout for any build of a version: one that `--layout` names, or else the built-in one.
    pub fn find(&self, product: &str, major: &str) -> Option<&Layout> {
        self.given.iter().chain(&self.built_in).find(|layout| layout.is_for_version(product, major))
    }

    /// The layouts that this server may be read with, the best first. A fork never gets a built-in one.
    pub(crate) fn candidates(&self, family: Family, major: &str, build: &Build) -> Vec<Layout> {
        let built_in = if build.is_stock(family) { &self.built_in[..] } else { &[] };
        let mut all = [&self.given, &self.saved(), built_in].concat();
        all.retain(|layout| layout.is_for_version(family.layout_name(), major) && layout.is_for_build(build));
        all
    }

    /// What an administrator does to get a layout for the server that runs this executable.
    pub(crate) fn remedy_for(&self, executable: &Path) -> String {
        let sudo = if nix::unistd::geteuid().is_root() { "sudo " } else { "" };
        let pg_config = shell_word(&executable.with_file_name("pg_config"));
        let state_option = match &self.state_directory {
            Some(directory) if directory != Path::new(SYSTEM_STATE_DIRECTORY) => {
                format!(" --state-dir {}", shell_word(&std::path::absolute(directory).unwrap_or_default()))
            }
            _ => String::new(),
        };
        format!("run `{sudo}yagpcc layout {pg_config}{state_option}`")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn load(contents: impl AsRef<[u8]>) -> Result<Layouts, LayoutError> {
        let file = tempfile::NamedTempFile::new().unwrap();
        fs::write(&file, contents).unwrap();
        Layouts::load(&[file.path().into()])
    }

    #[test]
    fn a_file_saved_on_windows_overrides_the_built_in_one() {
        let text = "\u{feff}product = \"PostgreSQL\"\r\nmajor = \"15\"\r\n[facts]\r\nERROR = 99\r\n";
        let utf16: Vec<u8> = text.encode_utf16().flat_map(u16::to_le_bytes).collect();
        for layouts in [load(text).unwrap(), load(utf16).unwrap()] {
            assert_eq!(layouts.find("postgresql", "15").unwrap().get("ERROR"), Some(99));
            assert_eq!(layouts.find("postgresql", "12").unwrap().get("ERROR"), Some(20));
        }
    }

    #[test]
    fn a_bad_file_is_refused_with_its_line() {
        let error = load("product = \"x\"\nmajor = \"1\"\n[facts]\nERROR = -1\n").unwrap_err().to_string();
        assert!(error.contains("line 4"), "{error}");
        assert!(matches!(Layouts::load(&["/dev/zero".into()]), Err(LayoutError::TooLarge(_))));
    }

    #[test]
    fn a_fork_gets_only_the_layout_of_its_own_build() {
        let state = tempfile::tempdir().unwrap();
        let layouts = Layouts::load(&[]).unwrap().with_saved_in(state.path());
        let [stock, fork, upgraded] =
            ["Greenplum Database 6.24.3", "Greengage Database 6.28.0", "Greengage Database 6.29.0"]
                .map(|product| Build(format!("PostgreSQL 9.4.26 ({product} build 1) on x86_64")));
        let errors = |build| {
            let candidates = layouts.candidates(Family::Greenplum, "9.4", build);
            candidates.iter().map(|layout| layout.get("ERROR").unwrap()).collect::<Vec<_>>()
        };
        assert_eq!((errors(&fork), layouts.changed_at()), (vec![], None));

        let text =
            format!("product = \"greenplum\"\nmajor = \"9.4\"\nbuild = {:?}\n[facts]\nERROR = 99\n", fork.0);
        let saved = Layouts::save(state.path(), &fork.0, &text).unwrap();
        fs::write(saved.with_file_name("damaged.toml"), "[").unwrap();
        assert_eq!([&stock, &fork, &upgraded].map(errors), [vec![20], vec![99], vec![]]);
        assert!(layouts.changed_at().is_some());
    }

    #[test]
    fn a_path_stays_one_word_of_the_command() {
        let layouts = Layouts::load(&[]).unwrap().with_saved_in(Path::new(SYSTEM_STATE_DIRECTORY));
        let remedy = layouts.remedy_for(Path::new("/opt/my db; $(reboot)/bin/postgres"));
        assert!(remedy.ends_with("yagpcc layout '/opt/my db; $(reboot)/bin/pg_config'`"), "{remedy}");
    }
}
