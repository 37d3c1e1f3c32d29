//! Makes the messages that the archive's lines are written from.

use std::sync::Arc;

use parking_lot::Mutex;
use yagpcc_model::{
    AgentIdentity, Level, Metric, QueryContext, QueryDetails, QueryRecord, SessionKey, StackEnd, Statement,
    Timestamp, Timing,
};
use yagpcc_proto::{SessionState, TotalQueryData};
use yagpcc_store::SharedStore;
use yagpcc_wire::{aggregated_metrics, query_data, query_stat, session_state, time};

use super::pending::{ArchiveRules, ArchiveSubscriber, Due, DueRecords, PendingArchive, WindowSum};

/// A session, with what upstream's file has and the API does not.
pub struct ArchivedSession {
    pub state: SessionState,
    pub database_oid: i64,
    pub user_oid: i64,
}

/// Where the archive's statements and sessions come from.
pub struct ArchiveSource {
    store: SharedStore,
    /// `None` if only sessions are archived.
    pending: Option<Arc<Mutex<PendingArchive>>>,
    identity: AgentIdentity,
    hidden_users: Vec<String>,
}

impl ArchiveSource {
    /// Subscribes to the store if there are `rules` for statements. Call it before anything is collected.
    pub fn new(
        store: SharedStore,
        rules: Option<ArchiveRules>,
        identity: AgentIdentity,
        hidden_users: Vec<String>,
    ) -> Self {
        let pending = rules.map(|rules| Arc::new(Mutex::new(PendingArchive::new(rules))));
        if let Some(pending) = &pending {
            store.subscribe(ArchiveSubscriber(Arc::clone(pending)));
        }
        Self { store, pending, identity, hidden_users }
    }

    /// How many statements have found no room so far.
    pub(super) fn dropped(&self) -> u64 {
        self.pending.as_ref().map_or(0, |pending| pending.lock().dropped())
    }

    /// Takes what is due. Messages are made one at a time, since a large cluster's would not fit in memory together.
    pub(super) fn take_due(&self, due: Due) -> impl Iterator<Item = TotalQueryData> {
        // While the store is locked for reading, it is not in the middle of a revision.
        let store = self.store.read();
        let records = self.pending.as_ref().map(|pending| pending.lock().take_due(due));
        drop(store);
        records.into_iter().flat_map(move |DueRecords { statements, sums }| {
            let statements = statements.into_iter().map(|statement| self.statement_message(statement));
            statements.chain(sums.into_iter().map(|sum| self.sum_message(sum)))
        })
    }

    fn describe(&self, record: &QueryRecord) -> (QueryDetails, QueryContext) {
        let store = self.store.read();
        let now = Timestamp::now();
        let coverage = store.coverage_of(record.work_span(), &self.identity.hostname, now);
        let context = store.query_context(record.key().session, now);
        drop(store);
        (QueryDetails::of(record, coverage), context)
    }

    fn statement_message(&self, statement: Arc<Statement>) -> TotalQueryData {
        let mut timing = Timing::default();
        timing.add_calls(statement.calls, statement.metrics[Metric::Elapsed]);
        let (query, context) = self.describe(&QueryRecord::Precise(statement));
        let mut message = query_data(&query, &context, &self.identity, Timestamp::now());
        // The files have only upstream's fields, of which this is the one that can count a batch's calls.
        if timing.calls > 1 {
            message.query_stat.get_or_insert_default().aggregated_metrics = Some(aggregated_metrics(&timing));
        }
        message
    }

    fn sum_message(&self, WindowSum { bucket, plan, end }: WindowSum) -> TotalQueryData {
        // A sum of several statements belongs to no session.
        let no_session = SessionKey { id: 0, ..bucket.latest_key.session };
        let is_one_statement = bucket.timing.calls == 1 && bucket.quality.level != Level::Sampled;
        let key = if is_one_statement { bucket.latest_key } else { no_session.query(0) };
        let start = bucket.start;
        let (query, context) = self.describe(&QueryRecord::Aggregated(key, Box::new(bucket)));
        let mut stat = query_stat(&query, &context, &self.identity, Timestamp::now());
        stat.start_time = Some(time(start));
        stat.end_time = Some(time(end));
        if let Some(plan) = plan {
            let info = stat.query_info.get_or_insert_default();
            info.plan_id = plan.id;
            info.plan_text.clone_from(&plan.text);
            info.template_plan_text.clone_from(&plan.template);
        }
        TotalQueryData { query_stat: Some(stat), segment_query_metrics: Vec::new() }
    }

    /// The sessions that a listing shows, in order.
    pub(super) fn sessions(&self) -> impl Iterator<Item = ArchivedSession> {
        let store = self.store.read();
        let listed = store.sessions().filter(|session| !session.is_system(&self.hidden_users));
        let mut keys: Vec<_> = listed.map(|session| session.key).collect();
        drop(store);
        keys.sort_unstable();
        keys.into_iter().filter_map(|key| self.session(key))
    }

    fn session(&self, key: SessionKey) -> Option<ArchivedSession> {
        let store = self.store.read();
        let now = Timestamp::now();
        let details =
            store.session_details(store.session(key)?, StackEnd::Outermost, &self.identity.hostname, now);
        drop(store);
        Some(ArchivedSession {
            database_oid: details.activity.as_ref().map_or(0, |row| row.database_oid),
            user_oid: details.activity.as_ref().map_or(0, |row| row.user_oid),
            state: session_state(details, &self.identity, now),
        })
    }
}
