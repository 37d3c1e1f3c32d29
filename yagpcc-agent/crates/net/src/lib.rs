//! What both ends of the API, the console and the cluster's protocol have in common.
//!
//! [`listen`] binds and serves a port. Each listener holds at most its [`Quota`] of connections, and a
//! request learns of its connection through [`Peer`]. [`TlsFiles`] names the certificates of either end.
//! A client presents a token with [`Bearer`], and a server checks it against a [`Secret`].
//! [`http_client`] makes the client for the calls that the agent itself makes over HTTP.

mod connection;
mod error;
mod http_client;
mod limit;
pub mod listen;
mod quota;
mod throttle;
mod tls;
mod token;

pub use connection::Peer;
pub use error::root_cause;
pub use http_client::http_client;
pub use limit::Origin;
pub use quota::Quota;
pub use throttle::Throttle;
pub use tls::{TlsFiles, read_pem};
pub use token::{Bearer, Secret, new_token, presented};

/// The port on which agents join their master, unless another is named.
pub const CLUSTER_PORT: u16 = 1434;
