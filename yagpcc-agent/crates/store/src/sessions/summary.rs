//! The facts about a session that a listing filters by.

use std::num::NonZeroU64;

use yagpcc_model::Login;

/// What a listing asks of every session. The texts lie behind pointers, each a cache miss, so
/// their hashes stand in for them here.
#[derive(Clone, Copy, Debug, Default)]
pub struct SessionSummary {
    pub user: u64,
    pub database: u64,
    pub application: u64,
    /// The hash of the state's name. A statement's report only clears it, which keeps that report cheap.
    pub(super) state: Option<NonZeroU64>,
    pub is_client: bool,
    pub(super) is_own: bool,
}

impl SessionSummary {
    pub(super) fn of(login: &Login) -> Self {
        Self {
            user: Self::hash(&login.owner.user),
            database: Self::hash(&login.owner.database),
            application: Self::hash(&login.application),
            state: None,
            is_client: login.backend_type == Login::CLIENT,
            is_own: false,
        }
    }

    pub fn hash(text: &str) -> u64 {
        xxhash_rust::xxh3::xxh3_64(text.as_bytes())
    }
}
