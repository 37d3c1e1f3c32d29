//! The gRPC services, and who may call them.

mod access;
mod actions;
mod agent;
mod archived;
mod cluster;
mod console_sessions;
mod errors;
mod fields;
mod filter;
mod health;
mod history;
mod history_requests;
mod info;
mod join;
mod listing;
mod page_token;
mod per_host;
mod ping;
mod profiles;
mod pull;
mod rows;
mod segments;
mod server;
mod sign_in;
mod stored;
mod totals;

use std::sync::Arc;

pub use access::{Caller, Right, Tokens};
pub use health::Health;
pub use join::JoinListener;
use parking_lot::{Mutex, RwLock};
pub use ping::PingListener;
pub use pull::PullListener;
pub use server::Listeners;
pub use sign_in::{COOKIE_SECONDS, ConsoleUrl, Links};
use yagpcc_catalog::Catalog;
use yagpcc_cluster::{ClusterNode, Records};
use yagpcc_collector::CollectorHandle;
use yagpcc_history::History;
use yagpcc_store::Store;

/// What the services answer from.
pub struct Api {
    pub store: Arc<RwLock<Store>>,
    pub collector: CollectorHandle,
    pub catalog: Arc<Catalog>,
    pub node: ClusterNode,
    pub history: Arc<History>,
    pub records: Arc<Mutex<Records>>,
    /// Of an extension's.
    pub max_message_bytes: usize,
    pub identity: AgentIdentity,
    pub hidden_users: Vec<String>,
    /// `None` lets anyone do anything.
    pub tokens: Option<Tokens>,
    pub page_key: PageKey,
    pub links: Links,
    pub health: Arc<Health>,
}

pub use page_token::{PageKey, Walk};

/// Where the agent says that it is.
#[derive(Clone, Debug, Default)]
pub struct AgentIdentity {
    pub cluster_id: String,
    pub hostname: String,
}

/// gRPC clients refuse a larger message by default.
const MAX_REPLY_BYTES: usize = 4 << 20;
