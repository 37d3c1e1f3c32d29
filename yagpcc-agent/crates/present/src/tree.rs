//! Who blocks whom.

use std::{cmp::Reverse, collections::BTreeSet};

use yagpcc_proto::{SessionFilter, SessionFilterEnum, SessionState};

pub fn id(session: &SessionState) -> i64 {
    session.session_key.unwrap_or_default().sess_id
}

fn blocker(session: &SessionState) -> i64 {
    session.session_info.as_ref().map_or(0, |info| info.blocked_by_sess_id)
}

pub fn blocked() -> Vec<SessionFilter> {
    vec![SessionFilter { field_name: SessionFilterEnum::SessionFilterState.into(), value: "blocked".into() }]
}

/// Matches the blockers that are not among them. `None` if there are none.
pub fn other_blockers(blocked: &[SessionState]) -> Option<Vec<SessionFilter>> {
    let (known, blockers): (BTreeSet<_>, BTreeSet<_>) =
        blocked.iter().map(|it| (id(it), blocker(it))).unzip();
    let filter = |id: &i64| SessionFilter {
        field_name: SessionFilterEnum::SessionFilterSessId.into(),
        value: id.to_string(),
    };
    Some(blockers.difference(&known).filter(|&&id| id != 0).map(filter).collect())
        .filter(|all: &Vec<_>| !all.is_empty())
}

/// Each session after its blocker, with its depth. A deadlock has no root, and starts at any member.
pub fn arrange(sessions: &[SessionState]) -> Vec<(&SessionState, usize)> {
    let (known, mut left): (BTreeSet<_>, Vec<_>) = sessions.iter().map(|it| (id(it), it)).unzip();
    left.sort_by_key(|it| Reverse((known.contains(&blocker(it)), id(it))));
    let (mut rows, mut next) = (Vec::new(), Vec::new());
    while let Some((session, depth)) = next.pop().or_else(|| Some((left.pop()?, 0))) {
        next.extend(left.extract_if(.., |it| blocker(it) == id(session)).map(|it| (it, depth + 1)));
        rows.push((session, depth));
    }
    rows
}

/// The lock that it waits for, in words.
pub fn wants(session: &SessionState) -> String {
    let waiting = session.session_info.as_ref().filter(|info| !info.wait_mode.is_empty());
    waiting
        .map(|info| format!("{} on {}", info.wait_mode.trim_end_matches("Lock"), info.locked_item))
        .unwrap_or_default()
}
