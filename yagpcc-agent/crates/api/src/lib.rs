//! The gRPC services, and who may call them.
//!
//! A service copies what it needs out of the store, lets go of the lock, and then builds its reply.

mod actions;
mod api;
mod auth;
mod counters;
mod databases;
mod enforcer;
mod health;
mod hosts;
mod join;
mod listeners;
mod listing;
mod requests;
mod routes;
mod services;
mod shapes;

pub use api::Api;
pub use auth::{AccessControl, COOKIE_SECONDS, Caller, ConsoleUrl, Right, Tokens};
pub use counters::StatementCounters;
pub use enforcer::enforce_rules;
pub use health::Health;
pub use join::JoinListener;
pub use listeners::Listeners;
pub use listing::{PageKey, Walk};
pub use requests::{MAX_REQUEST_BYTES, Reply};
pub use routes::GuardedRoutes;
pub use shapes::{ShapeCost, ShapeCounters, ShapeSeries};
