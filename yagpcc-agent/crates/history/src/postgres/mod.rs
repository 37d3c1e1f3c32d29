//! The backend that keeps history in a warehouse: PostgreSQL or Greenplum, with a partition for each day in UTC.

mod connection;
mod encoding;
mod errors;
mod masking;
mod partitions;
mod schema;
mod server;
mod trim;
mod warehouse;
mod write;

pub use server::WarehouseServer;
pub use warehouse::Warehouse;
