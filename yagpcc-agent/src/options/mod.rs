//! The options of `serve` and `doctor`, in one struct for each area.
//!
//! An option is declared once, as a field: its flag, environment variable, default, parser and help.
//! The configuration file takes its keys from the same declarations. A field's doc comment is its
//! text in `--help`, and the order of the fields is the order there.

mod api;
mod archive;
mod capture;
mod cluster;
mod doctor;
mod history;
mod log;
mod otlp;
mod parsers;
mod serve;
mod servers;
mod upstream;

pub use self::{
    api::{DEFAULT_CONSOLE_ADDRESS, ListenOptions, ReplyOptions},
    archive::ArchiveOptions,
    capture::CaptureOptions,
    cluster::{ClusterOptions, ClusterSecurity, Role},
    doctor::DoctorOptions,
    history::HistoryOptions,
    log::{LogLevel, LogOptions},
    otlp::OtlpOptions,
    parsers::AddressOrOff,
    serve::ServeOptions,
    servers::{FirstOwners, ServerOptions},
    upstream::UpstreamOptions,
};
