//! The pages. Each asks the API in the name of its caller, and makes HTML of the replies.

mod actions;
mod blocking;
mod breakdown;
mod history;
mod hosts;
mod overview;
mod plan;
mod profile;
mod query;
mod related;
mod resources;
mod rules;
mod sessions;
mod slices;

pub use actions::{cancel, confirm_cancel, confirm_terminate, terminate};
pub use blocking::blocking;
pub use history::history;
pub use hosts::hosts;
pub use overview::overview;
pub use profile::{download_profile, start_profile};
pub use query::query;
pub use rules::rules;
pub use sessions::{SessionList, sessions};
