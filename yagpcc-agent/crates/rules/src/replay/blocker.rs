//! Makes a case of a root blocker, from the stored waits behind it.

use std::{ops::Range, sync::Arc};

use yagpcc_history::{Filter, HistoryError, Reader, RootBlocker, WaitSessions};
use yagpcc_model::{Bound, LockWait, Owner, RecordedWait, SessionKey, Timestamp};

use super::case::{Case, Figure};
use crate::definition::{Measure, Rule};

const MAX_WAITS: usize = 2000;

fn is_for_lock(wait: &RecordedWait) -> bool {
    ![LockWait::RESOURCE_QUEUE, LockWait::RESOURCE_GROUP].contains(&&*wait.lock_type)
}

pub fn case_of_blocker(reader: &mut Reader, rule: &Rule, root: &RootBlocker) -> Result<Case, HistoryError> {
    let blocker = &root.blocker;
    let session = SessionKey { id: blocker.session, epoch: root.epoch };
    let filter = Filter { period: root.during.clone(), ..Filter::default() };
    let waits =
        reader.waits(&filter, WaitSessions { waiter: None, blocker: Some(session) }, true, MAX_WAITS)?;
    let spans = waits.iter().filter(|wait| is_for_lock(wait)).flat_map(|wait| &wait.blockers);
    let behind_it =
        spans.filter(|span| span.blocker.is_same(blocker)).filter_map(|span| span.root_during.clone());
    let Crowd { most_at_once, longest } = Crowd::of(behind_it.collect());

    let totals = reader.session_totals(session, root.during.end)?;
    // The server's own processes have no user. A blocker that was idle may have had no statement to act on.
    let was_idle = blocker.state.starts_with("idle");
    let may_be_spared = (was_idle || root.lock_type == "advisory") && rule.is_about_statements();
    let is_as_live = !blocker.user.is_empty() && !may_be_spared;
    let figure = |value| Figure { is_as_live, ..Figure::known(value, Bound::Exact) };
    let mut figures = vec![
        (Measure::Blocks, figure(most_at_once), None),
        (Measure::BlockingTime, figure(longest.end.nanos_since(longest.start)), Some(longest.start)),
    ];
    if let Some(began) = blocker.transaction_start {
        figures.push((Measure::TransactionAge, figure(root.during.end.nanos_since(began)), Some(began)));
    }
    let owner = Owner {
        user: blocker.user.clone(),
        application: blocker.application.clone(),
        database: totals.map(|totals| totals.owner.database.clone()).unwrap_or_default(),
        ..Owner::default()
    };
    let case = Case {
        key: blocker.statement.as_ref().map_or(session.query(0), |statement| statement.key),
        owner: Arc::new(owner),
        sql: blocker.statement.as_ref().map(|statement| statement.sql.clone()).unwrap_or_default(),
        query: None,
        ended: root.during.end,
        figures,
    };
    // The figures of the statement that took the lock are not of the time when its session was idle.
    if was_idle && rule.is_about_statements() { Ok(case) } else { case.look_up(reader) }
}

/// The waits behind one blocker, taken together.
struct Crowd {
    most_at_once: u64,
    /// The longest time in which someone always waited.
    longest: Range<Timestamp>,
}

impl Crowd {
    fn of(waits: Vec<Range<Timestamp>>) -> Self {
        let mut changes: Vec<_> =
            waits.into_iter().flat_map(|wait| [(wait.start, 1), (wait.end, -1)]).collect();
        changes.sort_unstable();
        let mut crowd = Self { most_at_once: 0, longest: Timestamp(0)..Timestamp(0) };
        let mut waiting = 0_i64;
        let mut since = Timestamp(0);
        for (time, change) in changes {
            if waiting == 0 {
                since = time;
            }
            waiting += change;
            crowd.most_at_once = crowd.most_at_once.max(waiting.try_into().unwrap_or(0));
            if time.since(since) > crowd.longest.end.since(crowd.longest.start) {
                crowd.longest = since..time;
            }
        }
        crowd
    }
}
