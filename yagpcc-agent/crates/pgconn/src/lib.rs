//! Connecting to PostgreSQL by libpq's conventions: DSNs, services, variables, `.pgpass` and `sslmode`.
//!
//! A [`Dsn`] is resolved once, from its text, its service and the `PG*` variables. [`open`] then connects
//! to one of its hosts, and [`connect_anywhere`] to the first that suits. The protocol is tokio-postgres's.

mod attempt;
mod backend;
mod connect;
mod conninfo;
mod dsn;
mod error;
mod hosts;
mod keys;
mod passfile;
mod peer;
mod require_auth;
mod service;
mod session_attrs;
mod settings;
mod ssl_settings;
#[cfg(test)]
mod tests;
mod tls;

pub use attempt::user_name;
pub use backend::identify_backend;
pub use connect::{CONNECT_TIMEOUT, connect_anywhere, open};
pub use dsn::{DEFAULT_DATABASE, Dsn};
pub use error::{DialError, DsnError, describe, is_busy};
pub use peer::Expected;
