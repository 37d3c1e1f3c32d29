//! The yagpcc agent. Data flows one way, from [`collect`], [`catalog`] and [`cluster`] through
//! [`store`] to [`history`], [`api`], [`archive`], [`cli`] and [`web`], and
//! imports point the other way, towards [`model`].
//!
//! The library exists for the binary, its tests and its benchmarks; programs use the gRPC API.

pub mod api;
pub mod archive;
pub mod catalog;
pub mod cli;
pub mod cluster;
pub mod collect;
mod daemon;
pub mod files;
mod heap;
pub mod history;
pub mod inspect;
pub mod libpq;
pub mod model;
pub mod net;
pub mod present;
mod state_directory;
pub mod store;
pub mod target;
pub mod web;
pub mod wire;
