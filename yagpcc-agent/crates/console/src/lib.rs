//! The web console and `/metrics`. Pages are made here from the API's own replies, and a small script
//! fetches them again.

mod chart;
mod exposition;
mod guard;
mod layout;
mod listener;
mod metrics;
mod pages;
mod parts;
mod routes;
mod server_metrics;
mod visit;

pub use listener::Listener;
