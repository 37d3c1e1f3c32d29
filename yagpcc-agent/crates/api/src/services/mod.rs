//! One file for each gRPC service, all of which [`Api`](crate::Api) implements.

mod actions;
mod agent;
mod audit;
mod cluster;
mod history;
mod history_load;
mod history_requests;
mod info;
mod profiles;
