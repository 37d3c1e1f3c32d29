//! Converts executors' work to the protocol's messages, and back.

mod decode;
pub mod encode;
mod quality;

pub use decode::Decoder;
