//! The web console and `/metrics`.

mod browsing;
mod csv_routes;
mod guards;
mod metrics;
pub mod shipped;
pub mod workload;
