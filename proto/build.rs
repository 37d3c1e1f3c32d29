//! Compiles the .proto files with `protox`, so that building needs no `protoc`.

use std::{env, error::Error, fs, path::PathBuf};

use prost::Message;

const FILES: [&str; 15] = [
    "agent_master/yagpcc_action_service.proto",
    "agent_master/yagpcc_get_service.proto",
    "agent_segment/yagpcc_control_service.proto",
    "agent_segment/yagpcc_get_service.proto",
    "agent_segment/yagpcc_set_service.proto",
    "cluster/v1/master.proto",
    "ext/v1/agent.proto",
    "ext/v1/cluster.proto",
    "ext/v1/history.proto",
    "ext/v1/plan.proto",
    "ext/v1/profile.proto",
    "ext/v1/rule_hit.proto",
    "ext/v1/rules.proto",
    "ext/v1/transactions.proto",
    "ext/v1/waits.proto",
];

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=api");
    let descriptors = protox::compile(FILES, ["api"])?;
    let out = PathBuf::from(env::var("OUT_DIR")?);
    fs::write(out.join("descriptors.bin"), descriptors.encode_to_vec())?;
    tonic_prost_build::configure()
        // These are large, and few sessions have them.
        .boxed(".yagpcc.SessionInfo.lock_wait")
        .boxed(".yagpcc.QueryStat.lock_wait")
        .boxed(".yagpcc.SessionState.progress")
        .boxed(".yagpcc.QueryStat.progress")
        .codec_path("crate::codec::Codec")
        .compile_fds(descriptors)?;
    Ok(())
}
