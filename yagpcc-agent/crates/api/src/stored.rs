//! What history has kept, as the API's messages.

use tonic::Status;
use yagpcc_history::{Effort, HistoryError, Snapshot, Stored};
use yagpcc_model::QueryKey;
use yagpcc_proto as proto;
use yagpcc_wire::{time, to_wire};

use crate::{AgentIdentity, Api, errors::no_such_query, history::refusal, rows, rows::View, segments};

impl Api {
    /// For a key that is not in memory.
    pub(super) async fn recall(&self, key: QueryKey) -> Result<Stored, Status> {
        let sessions = self.store.read().meanings(key.session);
        let find = move |reader: &mut yagpcc_history::Reader| {
            sessions
                .into_iter()
                .find_map(|session| reader.find(session.query(key.ccnt)).transpose())
                .transpose()
        };
        match self.history.read(Effort::LookUp, find).await {
            Ok(Some(stored)) => Ok(stored),
            Ok(None) | Err(HistoryError::Refused(_)) => Err(no_such_query(key)),
            Err(error) => Err(refusal(&error)),
        }
    }
}

impl View<'_> {
    pub fn stored_stat(&self, stored: &Stored) -> proto::QueryStat {
        let mut stat = View { stored: Some(stored), ..*self }.stat_of(&stored.found);
        (stat.slices, stat.skew) = (rows::count(stored.slices), stored.skew.map(segments::skew_message));
        stat.time_breakdown.take_if(|_| stored.is_distributed);
        stat.query_info.get_or_insert_default().generator = yagpcc_wire::generator(stored.generator).into();
        stat
    }

    pub fn stored_query(&self, stored: &Stored) -> proto::TotalQueryData {
        View { stored: Some(stored), ..*self }.with_segments(&stored.in_parts(), self.stored_stat(stored))
    }
}

pub fn snapshot(snapshot: &Snapshot, place: &AgentIdentity) -> proto::SessionState {
    let (session, owner) = (snapshot.key.session, &snapshot.owner);
    proto::SessionState {
        time: Some(time(snapshot.taken)),
        cluster_id: place.cluster_id.clone(),
        hostname: place.hostname.clone(),
        session_key: Some(proto::SessionKey { sess_id: session.id.into(), tm_id: session.epoch.into() }),
        session_info: Some(proto::SessionInfo {
            pid: snapshot.pid.into(),
            database: owner.database.clone(),
            user: owner.user.clone(),
            application_name: snapshot.application.clone(),
            client_addr: snapshot.client_address.clone(),
            backend_start: snapshot.started.map(time),
            waiting: !snapshot.waiting_reason.is_empty(),
            waiting_reason: snapshot.waiting_reason.clone(),
            state: snapshot.state.clone(),
            blocked_by_sess_id: snapshot.blocked_by.unwrap_or(0).into(),
            wait_event: snapshot.wait_event.clone(),
            ..proto::SessionInfo::default()
        }),
        running_query: Some(yagpcc_wire::key(snapshot.key)),
        running_query_info: Some(rows::describe(&snapshot.sql, owner, usize::MAX)),
        total_metrics: Some(to_wire(&snapshot.total)),
        ..proto::SessionState::default()
    }
}
