//! Connecting to PostgreSQL by libpq's conventions: DSNs, variables, `.pgpass` and `sslmode`.

mod dial;
mod dsn;
mod listener;
mod passfile;
mod tls;

pub use dial::{
    APPLICATION, CONNECT_TIMEOUT, DEFAULT_DATABASE, DialError, connect_anywhere, describe, is_busy, open,
    user_name,
};
pub use dsn::{Dsn, DsnError};
pub use listener::Expected;
