//! The web console and `/metrics`.

mod browsing;
mod csv_routes;
mod guards;
mod metrics;
