//! `cargo xtask record-frames`: the frames that upstream's extension sends from a real Greenplum cluster, and
//! beside them what the server says of the same statements.

use std::{
    fs,
    io::Read,
    os::unix::net::UnixListener,
    sync::mpsc::{self, Receiver},
    thread,
    time::Duration,
};

use anyhow::{Context, Result};
use base64::{Engine, prelude::BASE64_STANDARD};
use xtask::shell::{step, workspace};
use yagpcc_tests::{
    Postgres, give_away,
    real_extension::{self, RECORDED_FRAMES, RECORDED_WORKLOAD},
};

/// Far longer than a frame that has been sent takes to arrive.
const PATIENCE: Duration = Duration::from_secs(30);

/// Reads what each connection sends, which is one frame, in the order of the connections.
fn receive(listener: UnixListener) -> Receiver<Vec<u8>> {
    let (sender, frames) = mpsc::channel();
    thread::spawn(move || {
        for mut stream in listener.incoming().map_while(Result::ok) {
            let mut frame = Vec::new();
            if stream.read_to_end(&mut frame).is_err() || sender.send(frame).is_err() {
                return;
            }
        }
    });
    frames
}

pub fn run() -> Result<()> {
    step("Recording upstream's extension in a throwaway cluster");
    let mut cluster = Postgres::create_greenplum(&[]);
    let socket = cluster.directory().join("frames.sock");
    let frames = receive(UnixListener::bind(&socket)?);
    give_away(&socket);
    real_extension::launch(&mut cluster, &socket);
    let (workload, _client) = real_extension::run_workload(&cluster);

    let mut lines = String::new();
    for _ in 0..workload.frames {
        let frame =
            frames.recv_timeout(PATIENCE).context("the extension has counted more frames than came")?;
        BASE64_STANDARD.encode_string(frame, &mut lines);
        lines.push('\n');
    }
    let traces = workspace().join("tests/traces");
    fs::write(traces.join(RECORDED_FRAMES), lines)?;
    Ok(fs::write(traces.join(RECORDED_WORKLOAD), serde_json::to_string_pretty(&workload)? + "\n")?)
}
