//! `GetGPSessions` and `GetGPQueries`: filter, sort, page, select.

mod fields;
mod filter;
mod page;
mod page_token;
#[cfg(test)]
mod tests;

pub use page::Listing;
pub use page_token::{PageKey, Walk};
