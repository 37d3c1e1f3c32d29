//! Upstream's services of one host, by which its extension sends figures and its master pulls them.

mod listener;
mod records;
mod services;

pub use listener::PullListener;
pub use records::{PullRecords, with_records};
pub use services::HostServices;
