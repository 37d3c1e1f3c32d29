//! One file for each gRPC service, all of which [`Api`](crate::Api) implements.

mod actions;
mod agent;
mod agent_plan;
mod audit;
mod cluster;
mod history;
mod history_load;
mod history_related;
mod history_requests;
mod history_session;
mod history_tables;
mod history_waits;
mod info;
mod profiles;
mod rules;
