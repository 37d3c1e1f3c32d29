//! What goes into the archive files, as the API's messages.

use yagpcc_model::{SessionKey, Timestamp};
use yagpcc_proto::{QueryInfo, QueryStat, SessionState, TotalQueryData};
use yagpcc_store::{QueryRecord, Sum};
use yagpcc_wire::time;

use crate::{Api, rows::View};

fn summed(view: &View, Sum { bucket, plan, end }: Sum) -> TotalQueryData {
    let nobody = SessionKey { id: 0, ..bucket.latest.session }.query(0);
    let stat = view.aggregated(if bucket.timing.calls == 1 { bucket.latest } else { nobody }, &bucket);
    let plan = plan.as_deref().cloned().unwrap_or_default();
    let query_info = stat.query_info.clone().map(|it| QueryInfo {
        plan_id: plan.id,
        plan_text: plan.text,
        template_plan_text: plan.template,
        ..it
    });
    TotalQueryData {
        query_stat: Some(QueryStat { query_info, end_time: Some(time(end)), ..stat }),
        segment_query_metrics: Vec::new(),
    }
}

impl Api {
    /// What is due by `now`, or with none everything, and how many statements have found no room so far.
    /// Messages are made one at a time, since a large cluster's would not fit in memory together.
    pub fn take_archived(&self, now: Option<Timestamp>) -> (impl Iterator<Item = TotalQueryData>, u64) {
        let ((statements, sums), dropped) =
            self.store.write().archive.as_mut().map(|it| (it.take(now), it.dropped)).unwrap_or_default();
        let statements = statements
            .into_iter()
            .map(QueryRecord::Precise)
            .map(|found| self.view(false, |view| view.with_segments(&found, view.stat_of(&found))));
        (statements.chain(sums.into_iter().map(|sum| self.view(false, |view| summed(view, sum)))), dropped)
    }

    /// Those that a listing shows, each with the oids of its database and its user.
    pub fn sessions_to_archive(&self) -> impl Iterator<Item = (SessionState, [i64; 2])> {
        let mut keys: Vec<_> = self
            .store
            .read()
            .sessions()
            .filter(|it| !it.is_system(&self.hidden_users))
            .map(|it| it.key)
            .collect();
        keys.sort_unstable();
        keys.into_iter().filter_map(|key| {
            self.view(false, |view| {
                let session = view.store.session(key)?;
                Some((
                    view.session(session),
                    session.activity.as_ref().map_or([0; 2], |row| [row.database_oid, row.user_oid]),
                ))
            })
        })
    }
}
