//! `/metrics`, against Prometheus's own checker and the kernel's own counter.

use std::{fs, process::Command};

use yagpcc_tests::{cpu_seconds, eventually, tools::promtool};

use crate::{
    rig::{Level, Setup, assert_near, burn, printed},
    turns::together,
};

#[test]
fn metrics_are_right_and_pass_promtool() {
    let (_turn, rig) = (together(), Setup { major: 15, level: Level::Lean }.start(&[]));
    let mut admin = rig.server.connect();
    admin.run("create role \"a\"\"b\\\nc\" login");
    let mut client = rig.server.try_connect("a\"b\\\nc", "postgres").unwrap();
    client.run(&burn(3_000_000));
    client.start("select 1 / 0");
    client.receive();
    let cpu = cpu_seconds(client.pid);
    drop(client);

    let value = |text: &str, name: &str| {
        text.lines()
            .find_map(|line| line.strip_prefix("yagpcc_")?.strip_prefix(name)?.trim().parse::<f64>().ok())
    };
    let its_cpu = r#"cpu_seconds_total{database="postgres",user="a\"b\\\nc"}"#;
    let scrape = || Some(rig.agent.http("GET /metrics", &[], "").body);
    let text = eventually("its CPU", || {
        scrape().filter(|text| {
            value(text, its_cpu) > Some(0.95 * cpu)
                && value(text, "statements_total{status=\"error\"}") == Some(1.0)
        })
    });
    assert_near("its CPU", value(&text, its_cpu).unwrap(), cpu, 0.05, 0.02);
    let counts = [
        "statement_duration_seconds_count",
        "statement_duration_seconds_bucket{le=\"3600\"}",
        "collector_level{level=\"lean\"}",
        "sessions{state=\"blocked\"}",
    ];
    assert!(
        counts
            .map(|name| value(&text, name))
            .iter()
            .zip([3.0..5.0, 3.0..5.0, 1.0..1.5, 0.0..0.5])
            .all(|(ours, right)| right.contains(&ours.unwrap())),
        "{text}"
    );
    assert!(value(&text, "statement_duration_seconds_bucket{le=\"0.01\"}") < value(&text, counts[0]));

    let file = rig.agent.launch.home().join("metrics");
    fs::write(&file, &text).unwrap();
    let check = |arguments: &[&str]| {
        printed(
            &Command::new(promtool())
                .args(arguments)
                .stdin(fs::File::open(&file).unwrap())
                .output()
                .expect("`cargo xtask test` installs promtool"),
        )
    };
    assert_eq!(check(&["check", "metrics"]), Ok(String::new()));
}
