//! The master's end of the protocol.
//!
//! [`MasterService`] passes each message to the [`Master`], which keeps what it knows of the hosts behind
//! one lock. Reports go on to a thread of their own, so that no heartbeat waits for the store.

mod agent;
mod hosts;
mod load;
mod receiver;
mod report_queue;
mod service;
mod status;
mod surveys;

pub use agent::Master;
#[cfg(test)]
pub use receiver::ReportReceiver;
pub use service::MasterService;
pub use surveys::ProcessDetail;
