//! A receiver of OpenTelemetry spans that shares no code with the agent. Its program is in `tests/receiver`.

use std::{
    collections::BTreeMap,
    fs,
    process::{Child, Command, Stdio},
};

use serde::Deserialize;
use serde_json::Value;
use tempfile::NamedTempFile;

use crate::{Certificates, eventually, tools::otlp_python};

const PROGRAM: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/receiver/otlp_receiver.py");

/// A span as the receiver has decoded it. Its ids are in hexadecimal, and its times in Unix nanoseconds.
#[derive(Clone, Debug, Deserialize)]
pub struct ReceivedSpan {
    pub name: String,
    pub kind: String,
    pub status: String,
    pub trace_id: String,
    pub span_id: String,
    /// It is empty for a trace's root.
    pub parent_id: String,
    pub trace_state: String,
    pub start: u64,
    pub end: u64,
    pub attributes: Value,
    pub resource: Value,
    /// Every field of the span, in protobuf's text format.
    pub whole: String,
    /// The path and the query of the HTTP request that brought it.
    pub path: String,
    /// That request's headers, with names in lower case.
    pub headers: BTreeMap<String, String>,
}

impl ReceivedSpan {
    /// A metric, by its column in history. `None` if the span leaves it out.
    pub fn cost(&self, column: &str) -> Option<u64> {
        self.attributes[format!("yagpcc.cost.{column}")].as_u64()
    }
}

pub struct OtlpReceiver {
    /// Its port on loopback.
    pub port: u16,
    child: Child,
    output: NamedTempFile,
}

impl OtlpReceiver {
    /// Starts a receiver of `grpc` or `http`, which answers its first `busy_requests` with "try again".
    pub fn start(protocol: &str, busy_requests: u32, tls: Option<&Certificates>) -> Self {
        let output = NamedTempFile::new().expect("a temporary file");
        let mut child = Command::new(otlp_python())
            .args([PROGRAM, protocol, &busy_requests.to_string()])
            .args(tls.into_iter().flat_map(|tls| [&tls.certificate, &tls.key]))
            .stdin(Stdio::piped())
            .stdout(output.reopen().expect("it is ours"))
            .spawn()
            .expect("`cargo xtask test` has installed its Python");
        let port = eventually("the receiver to listen", || {
            assert!(child.try_wait().ok()?.is_none(), "the receiver did not start");
            fs::read_to_string(&output).ok()?.split_once('\n')?.0.parse().ok()
        });
        Self { port, child, output }
    }

    /// The spans that it has accepted so far.
    pub fn spans(&self) -> Vec<ReceivedSpan> {
        let output = fs::read_to_string(&self.output).expect("it is ours");
        let lines = output.split_inclusive('\n').skip(1).filter(|line| line.ends_with('\n'));
        lines.map(|line| serde_json::from_str(line).expect("each line is a span")).collect()
    }

    /// Waits for a span with that name, and returns the first.
    #[track_caller]
    pub fn span(&self, name: &str) -> ReceivedSpan {
        eventually(&format!("the span {name}"), || self.spans().into_iter().find(|span| span.name == name))
    }
}

impl Drop for OtlpReceiver {
    fn drop(&mut self) {
        // It may have exited already.
        let _ = self.child.kill();
        let _ = self.child.wait();
        if std::thread::panicking() {
            let names: Vec<_> = self.spans().into_iter().map(|span| span.name).collect();
            eprintln!("The receiver's spans: {names:?}");
        }
    }
}
