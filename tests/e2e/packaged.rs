//! The .deb, installed by dpkg. Layers over this host's directories, which only the test sees, take its files.

use std::{fs, os::unix::fs::PermissionsExt, path::Path, process::Command};

use nix::sched::{CloneFlags, unshare};
use yagpcc_tests::{Launch, Postgres, apart};

use crate::{
    faults::check_main_job,
    rig::{Described, Rig, printed},
    turns::together,
};

const CONFIG: &str = "/etc/yagpcc/yagpcc.yaml";

fn shell(script: &str) -> String {
    printed(&Command::new("sh").args(["-ec", script]).output().unwrap()).unwrap()
}

fn installed(work: impl FnOnce() + Send) {
    let package =
        std::env::var("YAGPCC_TEST_PACKAGE").expect("no .deb is built; `cargo xtask test` builds one");
    let (_turn, layers) = (together(), tempfile::tempdir().unwrap());
    apart(|| {
        unshare(CloneFlags::CLONE_NEWNS).unwrap();
        // With /run hidden, the package finds no systemd to tell.
        shell(&format!(
            "mount --make-rprivate /; mount -t tmpfs none /run; cd {}; mount -t tmpfs none .; cd \"$PWD\"; \
             for it in usr etc var/lib var/log; do mkdir -p $it/upper $it/work; \
             mount -t overlay none -o lowerdir=/$it,upperdir=$PWD/$it/upper,workdir=$PWD/$it/work /$it; done; \
             rm -f /etc/dpkg/dpkg.cfg.d/*; dpkg --no-triggers --install {package}",
            layers.path().display()
        ));
        work();
    });
}

fn unit_says(key: &str) -> Vec<String> {
    let unit = fs::read_to_string("/usr/lib/systemd/system/yagpcc.service").unwrap();
    let line = unit.lines().find_map(|line| line.strip_prefix(key)?.strip_prefix('=')).unwrap();
    line.split(' ').map(String::from).collect()
}

/// Makes it run the installed binary with these capabilities, and no way to more.
fn with_only(capabilities: &[String], command: &Command) -> Command {
    let kept: Vec<_> = capabilities.iter().map(|name| name.to_lowercase().replace("cap_", ",+")).collect();
    let mut limited = Command::new("/usr/bin/setpriv");
    limited.args(["--no-new-privs", "--inh-caps=-all", &format!("--bounding-set=-all{}", kept.concat())]);
    limited.arg(&unit_says("ExecStart")[0]).args(command.get_args()).current_dir("/").env_clear();
    limited.envs(command.get_envs().filter_map(|(name, value)| Some((name, value?))));
    limited
}

#[test]
fn the_package_does_the_main_job_with_its_units_capabilities_and_is_removed_whole() {
    installed(|| {
        let (server, capabilities) = (Postgres::start(15, &[]), unit_says("CapabilityBoundingSet"));
        assert_eq!(unit_says("ExecStart")[1..], ["serve", "--config", CONFIG]);
        let launch =
            Launch::new(&server, "--min-precise-duration 0s --collector detail").with("--config", CONFIG);
        let mut serve = with_only(&capabilities, &launch.subcommand("serve"));
        let rig = Rig { agent: launch.start_as(&mut serve), server };
        let held = procfs::process::Process::new(rig.agent.pid()).unwrap().status().unwrap().capeff;
        assert_eq!(held.count_ones() as usize, capabilities.len());
        assert_eq!(check_main_job(&rig, &rig.server).quality().collector_level, "detail");
        assert!(!rig.agent.log().contains("WARN"), "{}", rig.agent.log());

        assert!(fs::read_to_string("/usr/share/man/man1/yagpcc.1").unwrap().contains("YAGPCC SERVE"));
        assert!(
            shell("bash -c '. /usr/share/bash-completion/completions/yagpcc; complete -p yagpcc'")
                .contains("_yagpcc")
        );
        for name in ["prometheus-alerts.yml", "grafana-dashboard.json"] {
            let installed = fs::read(Path::new("/usr/share/yagpcc").join(name)).unwrap();
            assert_eq!(installed, fs::read(yagpcc_tests::prometheus::contrib(name)).unwrap());
        }
        shell("dpkg --no-triggers --purge yagpcc");
        assert!(!Path::new("/usr/bin/yagpcc").exists() && !Path::new("/etc/yagpcc").exists());
    });
}

#[test]
fn the_unit_has_no_capability_to_spare() {
    installed(|| {
        let (server, all) = (Postgres::start(15, &[]), unit_says("CapabilityBoundingSet"));
        // Peer authentication is what takes the owner's identity.
        fs::write(server.data().join("pg_hba.conf"), "local all all peer\n").unwrap();
        server.connect().run(&format!(
            "create role {} login superuser; select pg_reload_conf()",
            yagpcc_tests::unprivileged_user().name
        ));
        let doctor = Launch::new(&server, "").subcommand("doctor");
        let is_enough = |capabilities: &[String]| {
            printed(&with_only(capabilities, &doctor).output().unwrap())
                .is_ok_and(|said| said.contains("captured at detail"))
        };
        assert!(is_enough(&all));
        // Only profiles need that one.
        for spared in all.iter().filter(|name| *name != "CAP_SYSLOG") {
            let rest: Vec<_> = all.iter().filter(|name| *name != spared).cloned().collect();
            assert!(!is_enough(&rest), "{spared} is not needed");
        }
    });
}

#[test]
fn every_key_in_the_packaged_configuration_is_one_that_the_agent_takes() {
    let launch = Launch::watching([], "");
    let is_key = |line: &str| line.starts_with(char::is_alphabetic);
    let lines = include_str!("../../packaging/yagpcc.yaml")
        .lines()
        .map(|line| line.strip_prefix('#').filter(|it| is_key(it)).unwrap_or(line));
    let file = launch.home().join("all.yaml");
    fs::write(&file, lines.collect::<Vec<_>>().join("\n").replace("/var/lib/postgresql/15/main", "/absent"))
        .unwrap();
    fs::set_permissions(&file, fs::Permissions::from_mode(0o600)).unwrap();
    // Its keys and values are checked before the files that it names.
    let said =
        printed(&launch.command().arg("doctor").arg("--config").arg(&file).output().unwrap()).unwrap_err();
    assert!(said.contains("/absent does not exist") && !said.contains(", line"), "{said}");
}
