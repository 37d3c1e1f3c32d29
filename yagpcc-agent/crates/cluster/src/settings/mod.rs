//! The settings that `yagpcc cluster set` changes on every host, where they override the host's flags.

mod overrides;
mod tuner;
mod tuning;

pub use overrides::Overrides;
pub use tuner::Tuner;
pub use tuning::{SettingsError, Tuning, percentage};
