//! What both ends of the API, the console and the cluster's protocol have in common.

mod connection;
mod limit;
pub mod listen;
mod throttle;
mod tls;
mod token;

pub use connection::Peer;
pub use limit::{Origin, Quota};
pub use throttle::Throttle;
pub use tls::{TlsFiles, read_pem};
pub use token::{Bearer, Secret, new_token, presented};

/// The port on which agents join their master, unless another is named.
pub const CLUSTER_PORT: u16 = 1434;

pub fn root_cause(error: &(dyn std::error::Error + 'static)) -> String {
    std::iter::successors(Some(error), |&error| error.source()).last().unwrap_or(error).to_string()
}
