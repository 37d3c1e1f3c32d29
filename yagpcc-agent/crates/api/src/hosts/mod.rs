//! What runs on each host: `GetGPHostsRunningQueries`, `GetGPHostRunningQueries` and `GetGpPidProcInfo`.
//!
//! A statement's figures come from the store, and a host's resources from its heartbeats. What only `/proc`
//! knows, such as the memory of idle processes, is asked of each host's agent during the call.

mod host_list;
mod host_queries;
mod offset_page;
mod placement;
mod processes;
mod rows;

pub use host_list::list_hosts;
pub use host_queries::list_host_queries;
pub use processes::list_processes;
