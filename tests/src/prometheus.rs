//! A throwaway Prometheus that scrapes an agent, and a reader of the text that it scrapes.

use std::{
    collections::BTreeMap,
    fs::{self, File},
    io::{Read, Write},
    net::TcpStream,
    path::{Path, PathBuf},
    process::{Child, Command},
};

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::{Agent, eventually, free_port, tools};

/// A file that is shipped in `contrib`.
pub fn contrib(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../contrib").join(name)
}

/// One sample of a scrape, or of a query's result.
#[derive(Clone, Debug)]
pub struct Sample {
    pub labels: BTreeMap<String, String>,
    pub value: f64,
}

/// One reply of `/metrics`.
#[derive(Debug)]
pub struct Scrape(pub String);

/// Reads `name="value",...` with the escapes of the text format.
fn parse_labels(mut text: &str) -> BTreeMap<String, String> {
    let mut labels = BTreeMap::new();
    while let Some((name, rest)) = text.split_once("=\"") {
        let mut value = String::new();
        let mut characters = rest.chars();
        loop {
            match characters.next().expect("the value has an end") {
                '"' => break,
                '\\' => value.extend(characters.next().map(|it| if it == 'n' { '\n' } else { it })),
                character => value.push(character),
            }
        }
        labels.insert(name.trim_start_matches(['{', ',']).to_owned(), value);
        text = characters.as_str();
    }
    labels
}

impl Scrape {
    /// The samples of the metric `yagpcc_NAME`.
    pub fn all(&self, name: &str) -> Vec<Sample> {
        let lines = self.0.lines().filter_map(|line| line.strip_prefix("yagpcc_")?.strip_prefix(name));
        let samples = lines.filter(|rest| rest.starts_with(['{', ' '])).map(|rest| {
            let (labels, value) = rest.rsplit_once(' ').expect("it has a value");
            Sample { labels: parse_labels(labels), value: value.parse().expect("it is a number") }
        });
        samples.collect()
    }

    /// The sample of a metric that has at most one.
    #[track_caller]
    pub fn only(&self, name: &str) -> Option<Sample> {
        let mut samples = self.all(name);
        assert!(samples.len() <= 1, "{samples:?}");
        samples.pop()
    }

    /// The value of the sample that has this value of a label.
    pub fn value_by(&self, name: &str, label: &str, value: &str) -> Option<f64> {
        self.all(name).iter().find(|sample| sample.labels[label] == value).map(|sample| sample.value)
    }
}

impl Agent {
    pub fn scrape(&self) -> Scrape {
        let reply = self.http("GET /metrics", &[], "");
        assert_eq!(reply.code, 200, "{reply:?}");
        Scrape(reply.body)
    }
}

/// It scrapes one agent twice a second, and runs until it is dropped.
pub struct Prometheus {
    process: Child,
    address: String,
    _home: TempDir,
}

impl Prometheus {
    /// Starts it with a scrape job of that name, and with the alerts in `rules`.
    pub fn start(agent: &Agent, job: &str, rules: &str) -> Self {
        let home = tempfile::tempdir().expect("a temporary directory");
        // YAML includes JSON.
        let config = json!({
            "global": { "scrape_interval": "500ms", "evaluation_interval": "500ms" },
            "rule_files": ["rules.yml"],
            "scrape_configs": [{ "job_name": job, "static_configs": [{ "targets": [agent.console()] }] }],
        });
        fs::write(home.path().join("prometheus.yml"), config.to_string()).expect("it is ours");
        fs::write(home.path().join("rules.yml"), rules).expect("it is ours");
        let address = format!("127.0.0.1:{}", free_port());
        let process = Command::new(tools::prometheus())
            .args(["--config.file=prometheus.yml", "--storage.tsdb.path=data"])
            .arg(format!("--web.listen-address={address}"))
            .current_dir(&home)
            .stderr(File::create(home.path().join("log")).expect("it is ours"))
            .spawn()
            .expect("`cargo xtask test` installs Prometheus");
        let prometheus = Self { process, address, _home: home };
        eventually("Prometheus to be ready", || {
            prometheus.request("GET /-/ready", "").filter(|it| it.0 == 200)
        });
        prometheus
    }

    /// Returns the reply's code and body, or `None` if it does not listen.
    fn request(&self, request: &str, form: &str) -> Option<(u16, String)> {
        let mut stream = TcpStream::connect(&self.address).ok()?;
        let headers =
            format!("Content-Type: application/x-www-form-urlencoded\r\nContent-Length: {}", form.len());
        stream.write_all(format!("{request} HTTP/1.0\r\n{headers}\r\n\r\n{form}").as_bytes()).ok()?;
        let mut reply = String::new();
        stream.read_to_string(&mut reply).ok()?;
        let (headers, body) = reply.split_once("\r\n\r\n")?;
        Some((headers.get(9..12)?.parse().ok()?, body.into()))
    }

    #[track_caller]
    fn call(&self, request: &str, form: &str) -> Value {
        let (code, body) = self.request(request, form).expect("Prometheus answers");
        assert_eq!(code, 200, "{body}");
        serde_json::from_str::<Value>(&body).expect("it is JSON")["data"].take()
    }

    /// Evaluates an expression now. It panics if Prometheus refuses that.
    #[track_caller]
    pub fn query(&self, expression: &str) -> Vec<Sample> {
        let encoded: Vec<_> = expression.bytes().map(|byte| format!("%{byte:02x}")).collect();
        let data = self.call("POST /api/v1/query", &format!("query={}", encoded.concat()));
        let samples = data["result"].as_array().expect("it is a vector").iter().map(|sample| Sample {
            labels: serde_json::from_value(sample["metric"].clone()).expect("labels are texts"),
            value: sample["value"][1].as_str().and_then(|value| value.parse().ok()).expect("it is a number"),
        });
        samples.collect()
    }

    /// The summary of the alert of that name, if it is pending or firing.
    pub fn alert(&self, name: &str) -> Option<String> {
        let data = self.call("GET /api/v1/alerts", "");
        let alert = data["alerts"].as_array()?.iter().find(|alert| alert["labels"]["alertname"] == name)?;
        alert["annotations"]["summary"].as_str().map(Into::into)
    }
}

impl Drop for Prometheus {
    fn drop(&mut self) {
        // It may have exited already.
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}
