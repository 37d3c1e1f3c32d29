//! End-to-end tests: real servers, the real binary, real clients.

mod accuracy;
mod endings;
mod governor;
mod lifecycle;
mod nesting;
mod protocols;
mod rig;
mod texts;
