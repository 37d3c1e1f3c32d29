//! The web console, `/metrics` and the CSV routes. Pages are made here from the API's own replies, and a small
//! script fetches them again.
//!
//! A request goes from `listener` to `routes`, which applies the checks in `guard`, identifies the caller
//! and hands a `PageRequest` to one of the `pages`. The `layout` is put around what that returns. All HTML
//! is made by `maud`, which escapes users' text.

mod chart;
mod csv;
mod exposition;
mod guard;
mod host_metrics;
mod layout;
mod listener;
mod metrics;
mod page_request;
mod pages;
mod routes;
mod rule_metrics;
mod server_metrics;
mod span_metrics;
mod widgets;
mod workload_metrics;

pub use listener::Listener;
