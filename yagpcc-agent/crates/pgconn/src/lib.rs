//! Connecting to PostgreSQL by libpq's conventions: DSNs, services, variables, `.pgpass` and `sslmode`.

mod backend;
mod conninfo;
mod dial;
mod dsn;
mod keys;
mod listener;
mod passfile;
mod require_auth;
mod service;
mod session_attrs;
#[cfg(test)]
mod tests;
mod tls;

pub use backend::identify_backend;
pub use dial::{
    APPLICATION, CONNECT_TIMEOUT, DEFAULT_DATABASE, DialError, connect_anywhere, describe, is_busy, open,
    user_name,
};
pub use dsn::{Dsn, DsnError};
pub use listener::Expected;
