//! The web console and `/metrics`.

mod browsing;
mod guards;
mod metrics;
