//! Servers that the built-in layouts do not fit, and `yagpcc layout`.

use std::{
    fs::{self, Permissions},
    os::unix::fs::{MetadataExt, PermissionsExt},
    path::{Path, PathBuf},
    process::Command,
};

use object::{Object, ObjectSymbol};
use yagpcc_proto::ext::v1::Gap;
use yagpcc_target::Layouts;
use yagpcc_tests::{Launch, Postgres, agent_binary, eventually, give_away};

use crate::{
    command_line::{doctor, refusal},
    investigating::plans::{AT_ONCE, TABLES, explained, tree, with_plan},
    rig::{Described, Figures, Rig, printed},
};

/// Its joins come after the scans in the row of tags, and its limit is the last there.
const JOIN: &str = "select count(*) from a join b using (m) where pg_sleep(600 + a.n - b.n) is not null";

fn write_program(path: &Path, contents: impl AsRef<[u8]>) {
    fs::write(path, contents).unwrap();
    fs::set_permissions(path, Permissions::from_mode(0o755)).unwrap();
}

/// Replaces the one place in a file that has `old`.
pub fn edit(path: &Path, old: &str, new: &str) {
    let text = fs::read_to_string(path).unwrap();
    assert_eq!(text.matches(old).count(), 1, "{old} in {}", path.display());
    fs::write(path, text.replace(old, new)).unwrap();
}

/// Gives a server that runs from a copy of its executable a copy of its headers, and a `pg_config` that leads to
/// them. Returns their directory.
pub fn copy_headers(server: &Postgres) -> PathBuf {
    let original = server.binaries.join("pg_config");
    let headers = printed(&Command::new(&original).arg("--includedir-server").output().unwrap()).unwrap();
    let copy = server.directory().join("headers");
    assert!(Command::new("cp").args(["-RL", headers.trim()]).arg(&copy).status().unwrap().success());
    let script = format!(
        "#!/bin/sh\nif [ \"$1\" = --includedir-server ]; then echo {}; else exec {} \"$1\"; fi\n",
        copy.display(),
        original.display()
    );
    write_program(&server.executable.with_file_name("pg_config"), script);
    copy
}

/// What the coordinator, or the only server, goes without under this name.
pub fn gap(rig: &Rig, what: &str) -> Option<Gap> {
    let server = rig.agent.status().servers.into_iter().find(|it| it.pid == i64::from(rig.server.pid()))?;
    server.gaps.into_iter().find(|gap| gap.what.starts_with(what))
}

/// Runs the command that `doctor` gives for a layout, in a shell as it stands.
pub fn follow_doctors_advice(launch: &Launch) {
    let mut without_options = launch.clone();
    without_options.arguments.clear();
    let (_, report) = doctor(&without_options);
    let command = report.split('`').find_map(|quoted| quoted.strip_prefix("sudo yagpcc layout "));
    let script =
        format!("{} layout {}", agent_binary().display(), command.unwrap_or_else(|| panic!("{report}")));
    printed(&Command::new("sh").args(["-c", &script]).output().unwrap()).unwrap();
}

/// Waits until the agent reads plans, and holds that of a join to EXPLAIN's.
pub fn check_plans(rig: &Rig) {
    eventually("the layout to be taken up", || {
        (gap(rig, "plans").is_none() && gap(rig, "everything").is_none()).then_some(())
    });
    let mut client = rig.server.connect();
    let theirs = explained(&mut client, JOIN);
    client.start(JOIN);
    assert_eq!(tree(with_plan(rig, &client, "(cost=").info().plan_text.lines()), theirs);
    assert!(theirs.contains(" Join"), "{theirs}");
}

/// A server whose tags differ has no plans and says why, until it has its own layout.
fn check_other_tags(server: Postgres, shifted_tag: &str) {
    server.connect().run(&format!("{TABLES} analyze"));
    let launch = Launch::new(&server, &format!("--collector detail {AT_ONCE}"));
    let mut rig = Rig { agent: launch.clone().start(), server };
    let lacking = eventually("the gap", || gap(&rig, "plans"));
    assert!(lacking.why.contains(shifted_tag), "{lacking:?}");

    let mut client = rig.server.connect();
    client.start(JOIN);
    let stat = rig.stat_when(rig.running(&client).key(), "a few samples", |it| it.executor().total > 0.7);
    assert_eq!((&*stat.info().plan_text, &*stat.quality().collector_level), ("", "detail"));
    assert!(stat.cpu() > 0.0 && stat.lacks("ntuples") && !stat.lacks("shared_blks_hit"), "{stat:?}");

    follow_doctors_advice(&launch);
    check_plans(&rig);
    rig.agent = rig.agent.stop(nix::sys::signal::Signal::SIGTERM).start();
    check_plans(&rig);
}

/// Makes `make_limit` give its node the next tag.
#[cfg(target_arch = "x86_64")]
fn shift_limit(executable: &Path) {
    let tag = Layouts::load(&[]).unwrap().find("postgresql", "15").unwrap().get("T_Limit").unwrap();
    let mut bytes = fs::read(executable).unwrap();
    let file = object::File::parse(&*bytes).unwrap();
    let function = file.dynamic_symbols().find(|symbol| symbol.name() == Ok("make_limit")).unwrap();
    // Its code is linked at its offset in the file.
    let start = usize::try_from(function.address()).unwrap();
    let place = start + bytes[start..].windows(4).position(|window| window == tag.to_le_bytes()).unwrap();
    bytes[place..place + 4].copy_from_slice(&(tag + 1).to_le_bytes());
    let patched = executable.with_extension("patched");
    write_program(&patched, bytes);
    yagpcc_tests::copy_program(&patched, executable);
}

#[test]
#[cfg(target_arch = "x86_64")]
fn a_server_with_other_tags_has_plans_only_with_its_own_layout() {
    let _turn = crate::turns::together();
    let mut server = Postgres::create(15, &[]);
    server.copy_executable();
    shift_limit(&server.executable);
    let nodes = copy_headers(&server).join("nodes/nodes.h");
    edit(&nodes, "\tT_NestLoopParam,\n", "");
    edit(&nodes, "\tT_Limit,\n", "\tT_NestLoopParam,\n\tT_Limit,\n");
    server.launch();
    check_other_tags(server, "T_Limit");
}

/// `cargo xtask matrix shifted-tags` builds the server, and runs this.
#[test]
#[ignore = "needs a server that was built with one more tag"]
fn in_matrix_a_server_that_was_built_with_shifted_tags() {
    check_other_tags(Postgres::start(15, &[]), "T_Agg");
}

#[test]
fn a_layout_is_made_without_roots_rights_and_a_bad_request_is_explained() {
    let _turn = crate::turns::together();
    let directory = tempfile::tempdir().unwrap();
    give_away(directory.path());
    let layout = |pg_config: &Path| {
        let mut command = Command::new(agent_binary());
        command.arg("layout").arg(pg_config).args(["--output", "-"]).env("SECRET", "root's");
        command
    };

    let spy = directory.path().join("pg_config");
    let trace = directory.path().join("trace");
    write_program(&spy, format!("#!/bin/sh\necho \"[$SECRET]\" > {}\necho /nowhere\n", trace.display()));
    assert!(refusal(&mut layout(&spy)).contains("headers are not in /nowhere"));
    assert_eq!(
        (fs::read_to_string(&trace).unwrap(), fs::metadata(&trace).unwrap().uid()),
        ("[]\n".into(), 65_534)
    );

    let real = yagpcc_tests::tools::postgres_prefix(18).join("bin/pg_config");
    assert!(refusal(&mut layout(real.parent().unwrap())).contains("is no program"));
    assert!(refusal(&mut layout(&real.with_file_name("absent"))).contains("No such file"));
    assert!(refusal(&mut layout(Path::new("/bin/true"))).contains("as pg_config does"));
    assert!(refusal(layout(&real).env("PATH", "/nowhere")).contains("install gcc"));
}
