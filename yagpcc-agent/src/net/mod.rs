//! What both ends of the API, the console and the cluster's protocol have in common.

pub mod listen;
mod tls;
mod token;

pub use tls::{TlsFiles, read_pem};
pub use token::{Bearer, Secret, new_token, presented};

pub fn root_cause(error: &(dyn std::error::Error + 'static)) -> String {
    std::iter::successors(Some(error), |&error| error.source()).last().unwrap_or(error).to_string()
}
