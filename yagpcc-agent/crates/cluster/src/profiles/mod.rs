//! Runs a profile as a job on many hosts.
//!
//! The [`ProfileRegistry`] makes a [`Job`] for each profile, and a driver to see it through. The driver
//! makes up to three attempts. Each attempt leaves an assignment with the master's [`CaptureDispatcher`],
//! where every host's [`CaptureWorker`] fetches its orders and leaves its news.

mod attempt;
mod dispatcher;
mod driver;
mod job;
mod registry;
mod results;
mod scope;
mod worker;

pub use dispatcher::CaptureDispatcher;
pub use driver::ProfiledCluster;
pub use job::Job;
pub use registry::ProfileRegistry;
pub use scope::ProfileTarget;
pub use worker::CaptureWorker;
