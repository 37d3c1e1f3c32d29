//! What the services answer from, and the look-ups that several of them share.

use std::{sync::Arc, time::Duration};

use tonic::Status;
use yagpcc_catalog::Catalog;
use yagpcc_cluster::{ClusterNode, Master};
use yagpcc_collector::CollectorHandle;
use yagpcc_history::{Effort, History, HistoryError, Reader};
use yagpcc_model::{
    AgentIdentity, ExtensionCounts, QueryContext, QueryDetails, QueryKey, SpanCounts, Timestamp,
};
use yagpcc_rules::Rules;
use yagpcc_store::SharedStore;

use crate::{
    auth::AccessControl,
    counters::StatementCounters,
    health::Health,
    listing::PageKey,
    requests::{history_refusal, no_such_query, refuse_ambiguous},
    shapes::ShapeCounters,
};

pub type ReadExtensionCounts = Box<dyn Fn() -> ExtensionCounts + Send + Sync>;

/// The parts of the agent that the services answer from. It implements each service's trait.
pub struct Api {
    pub store: SharedStore,
    pub collector: CollectorHandle,
    /// Tells what has become of the messages of the servers' extension.
    pub extension_counts: ReadExtensionCounts,
    pub catalog: Arc<Catalog>,
    pub node: ClusterNode,
    pub history: Arc<History>,
    pub counters: StatementCounters,
    pub rules: Arc<Rules>,
    pub shapes: ShapeCounters,
    pub health: Arc<Health>,
    pub access: AccessControl,
    pub identity: AgentIdentity,
    /// The users whose sessions are listed only with `show_system`.
    pub hidden_users: Vec<String>,
    /// How long a statement runs before its plan is read, or `None` if no plan is.
    pub plans_after: Option<Duration>,
    pub page_key: PageKey,
    /// `None` unless statements are exported as spans.
    pub span_counts: Option<Arc<SpanCounts>>,
}

impl Api {
    pub(crate) fn master(&self) -> Result<&Arc<Master>, Status> {
        match &self.node {
            ClusterNode::Master(master) => Ok(master),
            ClusterNode::Segment(_) => {
                Err(Status::failed_precondition("this is a segment's agent; ask the master"))
            }
        }
    }

    /// Finds a statement or its bucket in memory, or else in history.
    pub(crate) async fn find_query(&self, key: QueryKey) -> Result<(QueryDetails, QueryContext), Status> {
        refuse_ambiguous(&self.store.read(), key.session)?;
        if let Some(live) = self.live_query(key) {
            return Ok(live);
        }
        let stored = self.stored_query(key).await?;
        let context = self.store.read().query_context(stored.key.session, Timestamp::now());
        Ok((stored, context))
    }

    fn live_query(&self, key: QueryKey) -> Option<(QueryDetails, QueryContext)> {
        let store = self.store.read();
        let now = Timestamp::now();
        let record = store.query(key)?;
        let coverage = store.coverage_of(record.work_span(), &self.identity.hostname, now);
        let context = store.query_context(record.key().session, now);
        drop(store);
        Some((QueryDetails::of(&record, coverage), context))
    }

    async fn stored_query(&self, key: QueryKey) -> Result<QueryDetails, Status> {
        let sessions = self.store.read().servers().resolve(key.session);
        let find = move |reader: &mut Reader| {
            for session in sessions {
                if let Some(stored) = reader.find(session.query(key.ccnt))? {
                    return Ok(Some(stored));
                }
                if let Some(logged) = reader.find_logged(session.query(key.ccnt))? {
                    return Ok(Some(logged));
                }
            }
            Ok(None)
        };
        match self.history.read(Effort::LookUp, find).await {
            Ok(Some(stored)) => Ok(stored),
            Ok(None) | Err(HistoryError::Refused(_)) => Err(no_such_query(key)),
            Err(error) => Err(history_refusal(&error)),
        }
    }
}
