//! End-to-end tests: real servers, the real binary, real clients.

mod access;
mod accuracy;
mod actions;
mod cluster;
mod command_line;
mod connection;
mod endings;
mod faults;
mod governor;
mod greenplum;
mod history;
mod investigating;
mod lifecycle;
mod listing;
mod migrating;
mod nesting;
mod packaged;
mod polling;
mod protocols;
mod rig;
mod sessions;
mod terminal;
mod texts;
mod top;
mod turns;
mod web;
