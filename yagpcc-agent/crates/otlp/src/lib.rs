//! Exports statements as OpenTelemetry spans.
//!
//! Start at [`SpanExport`]. A statement that the store keeps by itself waits in `pending` until its figures are
//! whole. Then `ancestors` and `context` give it its place in a trace, and `span` makes its span. That waits in
//! `queue` until `exporter` has sent it to the [`Endpoint`].

mod ancestors;
mod context;
mod endpoint;
mod export;
mod exporter;
mod http_client;
mod pending;
mod queue;
mod span;
#[cfg(test)]
mod tests;

pub use endpoint::{BadEndpoint, Endpoint, Protocol};
pub use export::SpanExport;
