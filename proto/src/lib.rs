//! Messages, servers and clients generated from the files under `api/`.

#![allow(
    clippy::pedantic,
    clippy::allow_attributes_without_reason,
    unused_qualifications,
    reason = "generated code"
)]

mod codec;

tonic::include_proto!("yagpcc");

/// Services and messages that upstream does not have.
pub mod ext {
    pub mod v1 {
        tonic::include_proto!("yagpcc.ext.v1");
    }
}

/// What agents say to each other.
pub mod cluster {
    pub mod v1 {
        tonic::include_proto!("yagpcc.cluster.v1");
    }
}

/// Every file of the API as an encoded `FileDescriptorSet`, for reflection.
pub const DESCRIPTORS: &[u8] = tonic::include_file_descriptor_set!("descriptors");
