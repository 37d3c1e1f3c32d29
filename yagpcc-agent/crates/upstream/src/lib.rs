//! What only a replacement for the agent of open-gpdb/yagpcc ("upstream") needs.

pub mod archive;
pub mod config_keys;
pub mod extension;
pub mod ping;
pub mod pull;
