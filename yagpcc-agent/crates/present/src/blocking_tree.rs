//! Who blocks whom.

use std::{cmp::Reverse, collections::BTreeSet};

use yagpcc_proto::{SessionFilter, SessionFilterEnum, SessionState};

pub fn session_id(session: &SessionState) -> i64 {
    session.session_key.unwrap_or_default().sess_id
}

/// The id of the session that blocks this one, or 0.
fn blocker_id(session: &SessionState) -> i64 {
    session.session_info.as_ref().map_or(0, |info| info.blocked_by_sess_id)
}

/// A filter that matches the sessions that wait for a lock.
pub fn blocked_filter() -> Vec<SessionFilter> {
    vec![SessionFilter { field_name: SessionFilterEnum::SessionFilterState.into(), value: "blocked".into() }]
}

/// A filter that matches the blockers that are not in `blocked` themselves. `None` if there are none, since
/// an empty filter would match every session.
pub fn missing_blockers_filter(blocked: &[SessionState]) -> Option<Vec<SessionFilter>> {
    let listed: BTreeSet<_> = blocked.iter().map(session_id).collect();
    let blockers: BTreeSet<_> = blocked.iter().map(blocker_id).filter(|&id| id != 0).collect();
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
    match &session.session_info {
        Some(info) if !info.wait_mode.is_empty() => {
            format!("{} on {}", info.wait_mode.trim_end_matches("Lock"), info.locked_item)
        }
        _ => String::new(),
    }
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
