//! A server whose backend is in `libpostgres.so`, as Cloudberry's may be.

use std::{fs, path::Path, process::Command};

use object::{Object, ObjectSection, elf};
use yagpcc_proto::{SessionKey, ext::v1::start_profile_request::Target};
use yagpcc_tests::{Postgres, copy_program};

use super::check_main_job;
use crate::{
    investigating::profiles::{Folded, begin, profile_when, request, samples, stop},
    rig::{Described, Figures, Level, Rig, Setup, printed},
    turns::together,
};

const LAUNCHER: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/preload/launcher.c");

/// Writes a position-independent executable out as a library, by clearing the one flag that tells them apart.
fn write_as_library(executable: &Path, library: &Path) {
    let mut bytes = fs::read(executable).unwrap();
    let section = object::File::parse(&*bytes).unwrap().section_by_name(".dynamic").unwrap().file_range();
    let start = usize::try_from(section.unwrap().0).unwrap();
    let (words, _) = bytes[start..].as_chunks_mut::<8>();
    let (entries, _) = words.as_chunks_mut::<2>();
    let [_, flags] =
        entries.iter_mut().find(|[tag, _]| i64::from_ne_bytes(*tag) == elf::DT_FLAGS_1.0).unwrap();
    *flags = (u64::from_ne_bytes(*flags) & !elf::DF_1_PIE.0).to_ne_bytes();
    fs::write(library, bytes).unwrap();
}

/// Starts Debian's stripped server from a launcher of its own, and from the library in `libraries`, which is
/// by default its own directory.
fn start_linked(libraries: Option<&Path>) -> Postgres {
    let mut server = Postgres::create(15, &["work_mem = 64kB"]);
    let directory = server.directory().to_owned();
    let compile = |arguments: &[&str]| {
        printed(&Command::new("cc").args(arguments).current_dir(&directory).output().unwrap()).unwrap();
    };
    // The linker refuses the real library, though the loader takes it.
    compile(&["-shared", "-xc", "/dev/null", "-o", "libpostgres.so"]);
    let search = format!("-Wl,--no-as-needed,-rpath,{}", libraries.unwrap_or(&directory).display());
    compile(&[LAUNCHER, "-o", "postgres", "-L.", &search, "-lpostgres", "-ldl"]);
    if libraries.is_none() {
        write_as_library(&server.binaries.join("postgres"), &directory.join("libpostgres.so"));
    }
    server.executable = directory.join("postgres");
    server.launch();
    server
}

#[test]
fn two_launchers_of_one_library_have_each_statement_reported_once_and_whole() {
    let _turn = together();
    let server = start_linked(None);
    let other = start_linked(Some(server.directory()));
    let launch = Setup { major: 15, level: Level::Detail }.launch(&server, "--min-precise-duration 0s");
    let rig = Rig { agent: launch.also_watching(&other).start(), server };

    for server in [&rig.server, &other] {
        assert_eq!(check_main_job(&rig, server).quality().collector_level, "detail");
    }
    let mut client = rig.server.connect();
    client.run("select n from generate_series(1, 30000) n order by -n offset 29990");
    client.run("do $$ begin perform 1; end $$");
    let [sort, block, nested] = &rig.all_since(&mut client)[..] else { panic!("three statements were run") };
    assert!(sort.rows() == 10 && sort.spill().file_count > 0, "{sort:?}");
    assert_eq!([block.text(), nested.text()], ["do $$ begin perform 1; end $$", "SELECT 1"]);
    let limitations = format!("{:?}", rig.agent.status().servers);
    assert!(!limitations.contains("no symbol") && !limitations.contains("cannot fire"), "{limitations}");

    let session = SessionKey { sess_id: client.pid.into(), ..SessionKey::default() };
    let id = begin(&rig.agent, request(Target::SessionKey(session), 60)).unwrap();
    client.start("select count(md5(g::text)) from (select generate_series(1, 2000000000) g) x");
    profile_when(&rig.agent, id, |profile| samples(profile) >= 30);
    stop(&rig.agent, id);
    let whole = [";PostmasterMain;", ";PostgresMain;libpostgres.so+0x", ";standard_ExecutorRun;"];
    Folded::of(&rig.agent, id, false).assert_share("on CPU", &whole, 0.8);
}

/// At `lean` everything comes from `static` variables, which are found from the library's code.
#[test]
fn a_library_that_an_upgrade_has_replaced_is_still_read() {
    let _turn = together();
    let server = start_linked(None);
    copy_program(Path::new("/bin/true"), &server.directory().join("libpostgres.so"));
    let launch = Setup { major: 15, level: Level::Lean }.launch(&server, "--min-precise-duration 0s");
    let rig = Rig { agent: launch.start(), server };
    assert_eq!(check_main_job(&rig, &rig.server).quality().collector_level, "lean");
}
