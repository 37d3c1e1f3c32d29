//! Who blocks whom.

use std::{cmp::Reverse, collections::BTreeSet};

use yagpcc_proto::{
    SessionFilter, SessionFilterEnum, SessionState,
    ext::v1::{Blocker, BriefQuery},
};

use crate::{Cell, units, waits};

pub fn session_id(session: &SessionState) -> i64 {
    session.session_key.unwrap_or_default().sess_id
}

/// The id of the session that blocks this one, or 0. In a queue it is the one that has had its place longest.
fn blocker_id(session: &SessionState) -> i64 {
    let first_holder = waits::wait_of(session).and_then(|wait| wait.holders.first());
    let named = session.session_info.as_ref().map_or(0, |info| info.blocked_by_sess_id);
    first_holder.map_or(named, |holder| holder.sess_id)
}

/// The ids of all the sessions in this one's way.
fn holder_ids(session: &SessionState) -> impl Iterator<Item = i64> {
    let holders = waits::wait_of(session).into_iter().flat_map(|wait| &wait.holders);
    holders.map(|holder| holder.sess_id).chain([blocker_id(session)]).filter(|&id| id != 0)
}

/// A filter that matches the sessions that wait for a lock or in a queue, and some others that [`is_blocked`] tells apart.
pub fn blocked_filter() -> Vec<SessionFilter> {
    let field_name = SessionFilterEnum::SessionFilterState.into();
    ["blocked", "waiting"].map(|state| SessionFilter { field_name, value: state.into() }).into()
}

/// Whether a session waits for a lock or in a queue, and not for replication.
pub fn is_blocked(session: &SessionState) -> bool {
    session.session_info.as_ref().is_some_and(|info| info.waiting_reason != "replication")
}

/// A filter that matches the blockers that are not in `blocked` themselves. `None` if there are none, since
/// an empty filter would match every session.
pub fn missing_blockers_filter(blocked: &[SessionState]) -> Option<Vec<SessionFilter>> {
    let listed: BTreeSet<_> = blocked.iter().map(session_id).collect();
    let blockers: BTreeSet<_> = blocked.iter().flat_map(holder_ids).collect();
    let by_id = |id: &i64| SessionFilter {
        field_name: SessionFilterEnum::SessionFilterSessId.into(),
        value: id.to_string(),
    };
    let filter: Vec<_> = blockers.difference(&listed).map(by_id).collect();
    if filter.is_empty() { None } else { Some(filter) }
}

/// Orders sessions depth first, each after its blocker and with its depth in the tree. A deadlock has no
/// root, so one of its members stands in for one.
pub fn arrange(sessions: &[SessionState]) -> Vec<(&SessionState, usize)> {
    let listed: BTreeSet<_> = sessions.iter().map(session_id).collect();
    let mut unplaced: Vec<_> = sessions.iter().collect();
    // The real roots go to the end, to be popped first, lowest id first.
    unplaced.sort_by_key(|session| Reverse((listed.contains(&blocker_id(session)), session_id(session))));
    let mut rows = Vec::new();
    while let Some(root) = unplaced.pop() {
        let mut stack = vec![(root, 0)];
        while let Some((session, depth)) = stack.pop() {
            let waiters = unplaced.extract_if(.., |other| blocker_id(other) == session_id(session));
            stack.extend(waiters.map(|waiter| (waiter, depth + 1)));
            rows.push((session, depth));
        }
    }
    rows
}

/// Describes the lock that a session waits for; empty if it waits for none.
pub fn wanted_lock(session: &SessionState) -> String {
    waits::wait_of(session).map(waits::wanted).unwrap_or_default()
}

/// A session as one of `sessions` finds it in its way, with the statement that took the lock.
fn as_blocker<'a>(session: &SessionState, sessions: &'a [SessionState]) -> Option<&'a Blocker> {
    let mut holders = sessions.iter().filter_map(waits::wait_of).flat_map(|wait| &wait.holders);
    holders.find(|holder| holder.sess_id == session_id(session))
}

/// The statement that took the lock which others wait for, if that is not the one that the session's row shows.
pub fn earlier_locking_statement<'a>(
    session: &SessionState,
    sessions: &'a [SessionState],
) -> Option<&'a Blocker> {
    let shown = session.running_query_info.as_ref().map_or("", |info| &info.query_text);
    let is_other = |took: &BriefQuery| {
        took.query_key != session.running_query || (took.query_text != shown && !took.query_text_cut)
    };
    as_blocker(session, sessions).filter(|blocker| blocker.statement.as_ref().is_some_and(is_other))
}

/// The age of a session's transaction; empty outside one.
pub fn transaction_age(session: &SessionState) -> Cell {
    let start = session.session_info.as_ref().and_then(|info| info.xact_start);
    waits::seconds_between(start, session.time).map(units::seconds).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use yagpcc_proto::{SessionInfo, SessionKey};

    use super::*;

    #[test]
    fn only_blockers_that_are_not_listed_are_asked_for() {
        let missing = |waits: &[(i64, i64)]| {
            let session = |&(sess_id, blocked_by_sess_id): &(i64, i64)| SessionState {
                session_key: Some(SessionKey { sess_id, tm_id: 0 }),
                session_info: Some(SessionInfo { blocked_by_sess_id, ..SessionInfo::default() }),
                ..SessionState::default()
            };
            let filter = missing_blockers_filter(&waits.iter().map(session).collect::<Vec<_>>())?;
            Some(filter.into_iter().map(|term| term.value).collect::<Vec<_>>().join(" "))
        };
        assert_eq!(missing(&[(1, 2), (2, 5), (3, 5), (4, 9)]).as_deref(), Some("5 9"));
        assert_eq!(missing(&[(7, 8), (8, 7)]), None);
        assert_eq!(missing(&[(1, 0)]), None);
    }
}
